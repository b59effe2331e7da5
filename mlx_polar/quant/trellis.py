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
_EDGES = {mx.cpu: 2**21, mx.gpu: 2**23}
"""Edges in one step. Fewer are bound by launches. On a GPU a pass holds up to 0.5 GB."""
_FUSED = 4
"""Edges that one kernel compares, so that their costs never reach memory."""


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

    A ring must end in the state that it starts from. A free run over the ring turned by half finds
    that state, and then both ends are fixed to it.
    """
    states, half, parts = values.size >> bits, len(x) // 2, []
    for own in runs((x.shape[1], values.size), _EDGES[mx.default_device().type]):
        count = own.stop - own.start
        steps, edges = mx.split(mx.contiguous(x[:, own]), len(x)), _edges(values, states, count)
        costs = _forward(steps[-half:] + steps[:half], mx.zeros((states, count)), edges)
        seam = _back(steps[:half], costs[half:-1], costs[-1].argmin(0), values)[0] % states
        start = mx.where(mx.arange(states)[:, None] == seam, 0.0, 1e30)
        costs = _forward(steps[:-1], start, edges)
        parts.append(mx.stack(_back(steps, costs, seam, values)))
        mx.async_eval(parts[-1])
    return mx.concatenate(parts, 1)


def _edges(values: mx.array, states: int, count: int) -> list[mx.array]:
    """The values (branch, states / 4, count) of the edges whose windows end in 0, 1, 2 and 3."""
    ends = values.reshape(-1, states // _FUSED, _FUSED, 1).transpose(2, 0, 1, 3)
    edges = [mx.broadcast_to(end, (*end.shape[:2], count)) for end in ends]
    # The CPU backend vectorizes only over contiguous inputs.
    return [*map(mx.contiguous, edges)] if mx.default_device().type == mx.cpu else edges


def _forward(steps: list[mx.array], start: mx.array, edges: list[mx.array]) -> list[mx.array]:
    """The least cost (states, count) of reaching each state, before each step and at the end."""
    costs = [start]
    for x in steps:
        costs.append(_extend(costs[-1], x, edges))
    return costs


@mx.compile
def _extend(costs: mx.array, x: mx.array, edges: list[mx.array]) -> mx.array:
    states, count = costs.shape
    ends = mx.split(costs.reshape(-1, _FUSED * count), _FUSED, 1)
    totals = (end + (x - value).square() for end, value in zip(ends, edges, strict=True))
    # `mx.minimum` checks for NaN, which is slower.
    least = functools.reduce(lambda a, b: mx.where(a < b, a, b), totals)
    return least.reshape(states, -1, count).min(1)


def _back(
    steps: list[mx.array], costs: list[mx.array], state: mx.array, values: mx.array
) -> list[mx.array]:
    """The windows of the best path that ends in `state`. Only its own edges are compared."""
    states, path = len(costs[0]), []
    branches = mx.arange(values.size // states, dtype=mx.uint32)
    for x, before in zip(steps[::-1], costs[::-1], strict=True):
        window, state = _retrace(before, x, state, values.reshape(states, -1), branches)
        path.append(window)
    return path[::-1]


@mx.compile
def _retrace(
    costs: mx.array, x: mx.array, state: mx.array, values: mx.array, branches: mx.array
) -> tuple[mx.array, mx.array]:
    """The best edge into each ring's `state`, and the state that it leaves."""
    first, mask = state * len(branches), len(costs) - 1
    before = mx.take_along_axis(costs.T, (first[:, None] + branches) & mask, 1)
    window = first + (before + (x.T - values[state]).square()).argmin(1)
    return window, window & mask
