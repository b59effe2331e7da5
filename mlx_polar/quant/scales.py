"""Channel scales s: round W·diag(s), and divide the layer's input by s."""

from collections.abc import Callable, Iterable, Sequence

import mlx.core as mx

from .chunks import Weight, runs
from .grids.grid import Grid
from .linalg import mean_diagonal

Pool = Callable[[mx.array], mx.array]
"""Averages over the channels that must share a scale."""


def balanced(
    hessian: mx.array, weights: Iterable[mx.array], damping: mx.array, power: float, pool: Pool
) -> mx.array:
    """s = d^power / c^(power + 1/8), (batch, n): d is the damped diag H, and c columns' squares.

    With error feedback a loud input needs less protection than AWQ's d^(1/4) gives it. `weights`
    are runs of rows (batch, rows, n).
    """
    total, rows = mx.zeros(hessian.shape[:2]), 0
    for weight in weights:
        squares = weight.square()
        total += ((1 / (squares.mean(-1) + 1e-30))[:, None] @ squares)[:, 0]
        rows += weight.shape[1]
        mx.eval(total)
    inputs = mx.diagonal(hessian, 0, 1, 2) / mean_diagonal(hessian)[:, 0] + damping
    return _centred(pool(inputs) ** power / pool(total / rows + 0.01) ** (power + 1 / 8))


def searched(
    hessian: mx.array,
    magnitude: mx.array,
    layers: Sequence[tuple[Weight, Grid]],
    pool: Pool,
) -> mx.array:
    """AWQ's search: s = mean|x|^alpha, with the alpha in 0, 0.1, ..., 1 of least output error."""
    magnitude = pool(magnitude) / (magnitude.mean() + 1e-30) + 1e-4
    options = mx.stack([_centred(magnitude ** (tenths / 10)) for tenths in range(11)])
    losses = mx.zeros(len(options))
    for weight, grid in layers:
        for rows in runs(weight.shape):
            values = weight.read(rows)
            for index, scales in enumerate(options):
                error = grid.dequantize(grid.nearest(values * scales)) / scales - values
                losses[index] += (error @ hessian * error).sum()
                mx.eval(losses)
    return options[losses.argmin()]


def _centred(scales: mx.array) -> mx.array:
    """Geometric mean 1, and well inside float16's range."""
    return mx.clip(scales / mx.exp(mx.log(scales).mean(-1, keepdims=True)), 1 / 64, 64)
