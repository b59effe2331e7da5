"""Lloyd-Max codebooks: the scalar quantizers of least mean squared error for N(0, 1)."""

import functools
import math

import mlx.core as mx

_REACH = 5.0
"""Beyond the last cell edge at any width."""


@functools.cache
def codebook(bits: int) -> mx.array:
    """The 2**bits centroids in rising order, as float32, for 1 to 8 bits."""
    if not 1 <= bits <= 8:
        raise ValueError(f"Codebooks have 1 to 8 bits, not {bits}.")
    with mx.stream(mx.cpu):
        centroids = _positive_half(2 ** (bits - 1)).astype(mx.float32)
        centroids = mx.concatenate([-centroids[::-1], centroids])
        mx.eval(centroids)
    return centroids


def nearest(x: mx.array, bits: int) -> mx.array:
    """The index of the centroid nearest to each value, as uint8."""
    table = _table(bits)
    position = (mx.clip(x, -_REACH, _REACH * 0.99) + _REACH) * (table.size / 2 / _REACH)
    bins = position.astype(mx.uint32) & (table.size - 1)  # A NaN must not read past the table.
    return (table[bins] + position).astype(mx.uint8)


@functools.cache
def _table(bits: int) -> mx.array:
    """A lookup five times as quick as a search. Its bins are so narrow as to hold at most one
    cell edge, and table[bin] + position steps past a whole number exactly at that edge."""
    centroids, count = codebook(bits), 2 ** (bits + 2)
    edges = ((centroids[1:] + centroids[:-1]) / 2 + _REACH) * (count / 2 / _REACH)
    bins = mx.arange(count)
    return mx.clip(bins[:, None] + 1 - edges, 0, 1).sum(-1) - bins


def _positive_half(count: int) -> mx.array:
    """Solve c = E[x | x is nearest to c] by Newton's method, in float64.

    Lloyd's own iteration needs some 100,000 steps at 8 bits; this needs five.
    """
    # For many levels, the centroids are the quantiles of N(0, 3).
    c = math.sqrt(6) * mx.erfinv((mx.arange(count) + 0.5) / count).astype(mx.float64)
    for _ in range(8):
        edges = [0.0, *((c[1:] + c[:-1]) / 2).tolist(), 40.0]
        # MLX's erf and exp have only float32's precision.
        tail = mx.array([math.erfc(t / math.sqrt(2)) / 2 for t in edges], mx.float64)
        density = mx.array([math.exp(-t * t / 2) for t in edges], mx.float64) / math.tau**0.5
        t = mx.array(edges, mx.float64)
        mass = tail[:-1] - tail[1:]
        mean = (density[:-1] - density[1:]) / mass
        lower = density[:-1] * (mean - t[:-1]) / mass / 2 * (mx.arange(count) > 0)
        upper = density[1:] * (t[1:] - mean) / mass / 2
        slope = mx.diag(lower + upper - 1) + mx.diag(lower[1:], -1) + mx.diag(upper[:-1], 1)
        c = c - mx.linalg.inv(slope) @ (mean - c)
    return c
