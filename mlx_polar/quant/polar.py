"""The Polar weight format: codes of rotated blocks, and one norm a block.

A code indexes the Lloyd-Max codebook or, with the codes before it, a trellis `table`.
"""

import math

import mlx.core as mx

from .hadamard import rotate
from .lloyd_max import codebook, nearest
from .packing import pack, unpack
from .trellis import ring_size, windows


def quantize(weight: mx.array, group_size: int, bits: int) -> tuple[mx.array, mx.array]:
    """PolarQuant. (..., n) to words (..., n·bits/32) and float16 norms (..., n/group_size)."""
    blocks = mx.unflatten(rotate(weight, group_size), -1, (-1, group_size))
    norms = mx.linalg.norm(blocks, axis=-1).astype(mx.float16)
    gain = math.sqrt(group_size) / mx.maximum(norms.astype(mx.float32), 1e-30)
    return pack(nearest(blocks * gain[..., None], bits).flatten(-2), bits), norms


def rotated(
    words: mx.array, norms: mx.array, group_size: int, bits: int, table: mx.array | None = None
) -> mx.array:
    """The float32 weights (..., n) in the rotated basis: multiply them by rotated inputs."""
    table = codebook(bits) if table is None else table
    indices = windows(unpack(words, bits), bits, ring_size(group_size), table.size.bit_length() - 1)
    blocks = mx.unflatten(table[indices], -1, (-1, group_size))
    return (blocks * (norms.astype(mx.float32) / math.sqrt(group_size))[..., None]).flatten(-2)


def dequantize(
    words: mx.array,
    norms: mx.array,
    group_size: int,
    bits: int,
    channel_scales: mx.array | None = None,
    table: mx.array | None = None,
) -> mx.array:
    """The float32 weights (..., n). The codes stand for weight·channel_scales, shape (n,)."""
    weight = rotate(rotated(words, norms, group_size, bits, table), group_size)
    return weight if channel_scales is None else weight / channel_scales.astype(mx.float32)
