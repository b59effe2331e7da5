"""Trellis-coded quantization (Marcellin and Fischer, 1990) on QTIP's bit-shift trellis.

Codes of k bits form rings. Weight t is `codebook[w]`, where the window w is the 10 bits of its ring
that end with code t. A window is an edge of the trellis: it leaves the state in its low 10 − k
bits, and enters the state in its high 10 − k bits.
"""

import functools
from pathlib import Path

import mlx.core as mx

from .chunks import runs

WINDOW = 10
BITS = (2, 3, 4, 5, 6)
CODEBOOKS = Path(__file__).with_name("trellis_codebooks.safetensors")
"""benchmarks/train_codebooks.py writes it."""
_REACH = 16
"""The state at a ring's seam is settled by this many weights on each side of it."""
_EDGES = {mx.cpu: 2**18, mx.gpu: 2**22}
"""Edges in one step: on a CPU they stay in its cache."""


@functools.cache
def codebook(bits: int) -> mx.array:
    """The 1,024 values for N(0, 1), as float32."""
    values = mx.load(CODEBOOKS)[str(bits)].astype(mx.float32, stream=mx.cpu)
    mx.eval(values)
    return values


def ring_size(group_size: int) -> int:
    return 32 if group_size % 64 else 64


def windows(codes: mx.array, bits: int, ring: int, window: int) -> mx.array:
    """Each weight's index into the codebook, from the codes (..., n)."""
    depth = -(-window // bits)
    if depth == 1:
        return codes
    rings = mx.unflatten(codes, -1, (-1, ring)).astype(mx.uint16)
    joined: mx.array = sum(
        mx.roll(rings, age, -1) * 2 ** (bits * (depth - 1 - age)) for age in range(depth)
    )
    return (joined >> (bits * depth - window)).flatten(-2)


def search(x: mx.array, values: mx.array, bits: int) -> mx.array:
    """The windows (ring, count) of the rings nearest to the columns of x, by Viterbi's algorithm.

    A ring must end in the state that it starts from. A short free run across the seam finds that
    state, and then both ends are fixed to it.
    """
    states, reach, parts = values.size >> bits, min(_REACH, len(x) // 2), []
    for own in runs((x.shape[1], values.size), _EDGES[mx.default_device().type]):
        part = mx.contiguous(x[:, own])
        across = mx.concatenate([part[-reach:], part[:reach]])
        costs = _forward(across, mx.zeros((states, part.shape[1])), values)
        seam = _back(across[reach:], costs[reach:-1], costs[-1].argmin(0), values)[0] % states
        start = mx.where(mx.arange(states)[:, None] == seam, 0.0, 1e30)
        parts.append(_back(part, _forward(part, start, values)[:-1], seam, values))
        mx.async_eval(parts[-1])
    return mx.concatenate(parts, 1)


def _forward(x: mx.array, start: mx.array, values: mx.array) -> list[mx.array]:
    """The least cost (states, count) of reaching each state, before each step and at the end."""
    states, costs = len(start), [start]
    edges = values.reshape(-1, states, 1)
    for step in mx.split(x, len(x)):
        costs.append(_extend(costs[-1], step, edges).reshape(states, -1, x.shape[1]).min(1))
    return costs


def _back(x: mx.array, costs: list[mx.array], state: mx.array, values: mx.array) -> mx.array:
    """The windows of the best path that ends in `state`. Only its own edges are compared."""
    states, path = len(costs[0]), []
    branches = mx.arange(values.size // states, dtype=mx.uint32)[:, None]
    for step, before in zip(mx.split(x, len(x))[::-1], costs[::-1], strict=True):
        first = state * len(branches)
        edges = first + branches
        total = _extend(mx.take_along_axis(before, edges & (states - 1), 0), step, values[edges])
        path.append(first + total.argmin(0))
        state = path[-1] & (states - 1)
    return mx.stack(path[::-1])


@functools.partial(mx.compile, shapeless=True)
def _extend(costs: mx.array, x: mx.array, values: mx.array) -> mx.array:
    return costs + (x - values).square()
