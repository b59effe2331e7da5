"""GPTQ (Frantar et al., 2022): rounding with error feedback, for any grid.

It minimizes tr(E H Eᵀ) for the error E of weights (batch, rows, n), given the Hessians H
(batch, n, n) of their inputs. The batch is a layer's experts, or one.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from .chunks import Tensors
from .grids.grid import Grid
from .linalg import damped, inverse_factor


@dataclass(frozen=True)
class Factor:
    """The Cholesky factor of H⁻¹, which passes each column's error to those after it."""

    order: mx.array
    """(batch, n): the columns in the order of rounding. A group's columns stay together."""
    upper: mx.array
    """(batch, n, n), unit upper triangular: column j loses error_i · upper[i, j]."""
    costs: mx.array
    """(batch, n): what a unit of squared error in each column costs, once passed on."""


def factorize(
    hessian: mx.array, group_size: int, damping: float | mx.array, act_order: bool = True
) -> Factor:
    """Order groups, and their columns, by falling diag H (act-order), and factorize H⁻¹ = UᵀU."""
    batch, n, _ = hessian.shape
    diagonal = mx.diagonal(hessian, 0, 1, 2).reshape(batch, -1, group_size)
    order = (
        mx.argsort(-diagonal, axis=-1)
        if act_order
        else mx.zeros(diagonal.shape, mx.uint32) + mx.arange(group_size)
    )
    order = order + mx.arange(0, n, group_size)[:, None]
    order = _take(order, mx.argsort(-diagonal.sum(-1), axis=-1)).reshape(batch, n)
    mx.eval(hessian)  # In one graph, every copy of it would be held at once.
    upper = inverse_factor(
        damped(mx.take_along_axis(_take(hessian, order), order[:, None], 2), damping)
    )
    pivots = mx.diagonal(upper, 0, 1, 2)
    result = Factor(order, upper / pivots[..., None], pivots**-2)
    mx.eval(result.order, result.upper, result.costs)
    return result


def round_weight(weight: mx.array, factor: Factor, grid: Grid, trials: int) -> Tensors:
    """Round weights (batch, rows, n), which are in the grid's basis like the factor's Hessian."""
    rounding = functools.partial(grid.round_tile, trials=trials)
    return round_tiles(weight, factor, grid, lambda group, *tile: rounding(*tile))


def round_tiles(weight: mx.array, factor: Factor, grid: Grid, rounding: Callable) -> Tensors:
    """`rounding` is like `Grid.round_tile`, and is first told which group (batch, 1) it has."""
    size, order, lower, tiles = grid.group_size, factor.order, factor.upper.swapaxes(1, 2), []

    def round_tile(tile: mx.array, own: slice) -> mx.array:
        group = order[:, own][:, :1] // size
        errors, *rounded = rounding(group, tile, lower[:, own, own], factor.costs[:, own])
        tiles.append(rounded)
        # Queueing each tile keeps the device busy and the graph short.
        mx.async_eval(errors, rounded)
        return errors

    sweep(round_tile, size, _take(weight.swapaxes(1, 2), order), lower)
    return stored([mx.concatenate(x, axis=1) for x in zip(*tiles, strict=True)], factor, grid)


def stored(rounded: list[mx.array], factor: Factor, grid: Grid) -> Tensors:
    """Pack the codes and parameters of all tiles, (batch, column, row) in the order of rounding."""
    (codes, *parameters), order, size = rounded, factor.order, grid.group_size
    columns, groups = mx.argsort(order, axis=-1), mx.argsort(order[:, ::size], axis=-1)
    parts = _take(codes, columns), *(_take(x, groups) for x in parameters)
    return grid.store(*(part.swapaxes(1, 2) for part in parts))


def sweep(solve: Callable, width: int, x: mx.array, lower: mx.array, start: int = 0) -> mx.array:
    """The errors of the columns x (batch, column, row), which are numbered from `start`.

    `solve(part, columns)` gives those of `width` columns. Halving makes each update one product.
    """
    stop = start + x.shape[1]
    if stop - start == width:
        return solve(x, slice(start, stop))
    middle = start + x.shape[1] // width // 2 * width
    first, x = mx.split(x, [middle - start], axis=1)
    errors = sweep(solve, width, first, lower, start)
    del first
    x = mx.addmm(x, lower[:, middle:stop, start:middle], errors, alpha=-1)
    return mx.concatenate([errors, sweep(solve, width, x, lower, middle)], axis=1)


def _take(x: mx.array, index: mx.array) -> mx.array:
    """Reorder axis 1 of each member of the batch."""
    return mx.contiguous(x)[mx.arange(x.shape[0])[:, None], index]
