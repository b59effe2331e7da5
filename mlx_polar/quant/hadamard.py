"""The blockwise Hadamard rotation."""

import functools
import hashlib
import math

import mlx.core as mx
import numpy as np


def block_size(width: int, limit: int = 128) -> int:
    """The largest power of two that divides `width`, up to `limit` (itself a power of two)."""
    return math.gcd(width, limit)


def rotate(x: mx.array, block: int) -> mx.array:
    """Rotate each run of `block` values on the last axis, in float32. It is its own inverse.

    For a power of two the matrix is Walsh-Hadamard's, normalized, in Sylvester order. For
    block = m·2^k with m odd it is the Kronecker product of the m-point Hartley matrix with that.
    """
    if x.shape[-1] % block:
        raise ValueError(f"A block of {block} does not divide a width of {x.shape[-1]}.")
    power = block & -block
    y = x.astype(mx.float32)
    if power > 1:
        y = mx.hadamard_transform(y.reshape(-1, power))
    if block > power:
        y = _hartley(block // power) @ y.reshape(-1, block // power, power)
    return y.reshape(x.shape)


@functools.cache
def signs(width: int) -> mx.array:
    """Pseudo-random ±1, shape (width,), the same on every machine and in every release."""
    digest = hashlib.shake_128(b"mlx-polar signs").digest(width)
    return mx.array(np.frombuffer(digest, np.uint8) % 2 * 2.0 - 1, mx.float32)


@functools.cache
def _hartley(size: int) -> mx.array:
    angle = 2 * np.pi * np.outer(np.arange(size), np.arange(size)) / size
    return mx.array((np.cos(angle) + np.sin(angle)) / math.sqrt(size), mx.float32)
