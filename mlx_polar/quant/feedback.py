"""Rounding with error feedback (GPTQ), for any grid.

It minimizes tr(E H Eᵀ) for the error E of weights (batch, rows, n), given the Hessians H
(batch, n, n) of their inputs. The batch is a layer's experts, or one.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from .chunks import Tensors
from .grids import Candidates, Grid
from .linalg import damped, inverse_factor

_LEAF = 4
"""So few columns pass their errors on quicker in fused kernels than by matrix products."""


@dataclass(frozen=True)
class Feedback:
    """How the error of each column passes to those after it."""

    order: mx.array
    """(batch, n): the columns in the order of rounding. A group's columns stay together."""
    shares: mx.array
    """(batch, n, n), unit upper triangular: column j loses error_i · shares[i, j]."""
    costs: mx.array
    """(batch, n): what a unit of squared error in each column costs, once passed on."""


def feedback(hessian: mx.array, group_size: int, damping: float) -> Feedback:
    """Order groups, and columns within them, by falling diag H, and factorize H⁻¹ = UᵀU."""
    batch, n, _ = hessian.shape
    diagonal = mx.diagonal(hessian, 0, 1, 2).reshape(batch, -1, group_size)
    order = mx.argsort(-diagonal, axis=-1) + mx.arange(0, n, group_size)[:, None]
    order = _take(order, mx.argsort(-diagonal.sum(-1), axis=-1)).reshape(batch, n)
    mx.eval(hessian)  # In one graph, every copy of it would be held at once.
    upper = inverse_factor(
        damped(mx.take_along_axis(_take(hessian, order), order[:, None], 2), damping)
    )
    pivots = mx.diagonal(upper, 0, 1, 2)
    result = Feedback(order, upper / pivots[..., None], pivots**-2)
    mx.eval(result.order, result.shares, result.costs)
    return result


def round_with_feedback(weight: mx.array, plan: Feedback, grid: Grid, trials: int) -> Tensors:
    """Round weights (batch, rows, n), which are in the grid's basis like the plan's Hessian."""
    size, lower, groups = grid.group_size, plan.shares.swapaxes(1, 2), []

    def round_group(group: mx.array, own: slice) -> mx.array:
        costs = plan.costs[:, own]
        candidates = grid.candidates(group, functools.partial(_fit, grid, group, costs), trials)
        errors, *rounded = _best(grid, group, lower[:, own, own], costs, candidates)
        groups.append(rounded)
        # Queueing each group keeps the device busy and the graph short.
        mx.async_eval(errors, rounded)
        return errors

    _sweep(round_group, size, _take(weight.swapaxes(1, 2), plan.order), lower)
    codes, scale, offset = (mx.concatenate(parts, axis=1) for parts in zip(*groups, strict=True))
    columns, positions = mx.argsort(plan.order, axis=-1), mx.argsort(plan.order[:, ::size], axis=-1)
    parts = _take(codes, columns), _take(scale, positions), _take(offset, positions)
    return grid.store(*(part.swapaxes(1, 2) for part in parts))


def round_alone(weight: mx.array, grid: Grid) -> Tensors:
    """The range search and nearest rounding, for weights (..., n) whose inputs are unknown."""
    group = mx.contiguous(grid.basis(weight).reshape(-1, grid.group_size).T)[None]
    fit = functools.partial(_fit, grid, group, mx.ones(group.shape[:2]))
    scale, offset = fit(grid.candidates(group, fit, 1))
    codes = grid.code((group - offset) / scale)
    return grid.store(*(x[0].T.reshape(*weight.shape[:-1], -1) for x in (codes, scale, offset)))


def _fit(grid: Grid, group: mx.array, costs: mx.array, candidates: Candidates) -> Candidates:
    """Each row's best candidate under nearest rounding."""
    return _pick(_squared_miss(grid)(_units(group, candidates)), costs, candidates)[1]


def _best(
    grid: Grid, group: mx.array, lower: mx.array, costs: mx.array, candidates: Candidates
) -> tuple[mx.array, mx.array, mx.array, mx.array]:
    """Round a group with feedback under every candidate, and keep each row's best.

    Returns its errors and codes (batch, column, row), and its scale and offset.
    """
    leaf, z = _leaf(grid), _units(group, candidates)
    errors = _sweep(lambda part, own: leaf(part, lower[:, own, own]), _LEAF, z, lower)
    best, (scale, offset) = _pick(errors.square(), costs, candidates)
    errors = mx.unflatten(errors, 2, candidates[0].shape[1:])
    errors = mx.take_along_axis(errors, best[:, None], 2)[:, :, 0]
    return errors * scale, grid.code((group - offset) / scale - lower @ errors), scale, offset


def _units(group: mx.array, candidates: Candidates) -> mx.array:
    """A group in each candidate's units, as so many more rows: (batch, column, candidate·row)."""
    scale, offset = candidates
    return ((group[:, :, None] - offset[:, None]) / scale[:, None]).flatten(2)


def _pick(
    squares: mx.array, costs: mx.array, candidates: Candidates
) -> tuple[mx.array, Candidates]:
    """Each row's cheapest candidate and its number, from squared errors laid out as by `_units`."""
    scale, offset = candidates
    scores = (costs[:, None] @ squares).reshape(scale.shape) * scale.square()
    best = scores.argmin(1, keepdims=True)
    return best, (mx.take_along_axis(scale, best, 1), mx.take_along_axis(offset, best, 1))


def _sweep(solve: Callable, width: int, x: mx.array, lower: mx.array, start: int = 0) -> mx.array:
    """The errors of the columns x (batch, column, row), which are numbered from `start`.

    `solve(part, columns)` gives those of `width` columns. Halving makes each update one product.
    """
    stop = start + x.shape[1]
    if stop - start == width:
        return solve(x, slice(start, stop))
    middle = start + x.shape[1] // width // 2 * width
    first, x = mx.split(x, [middle - start], axis=1)
    errors = _sweep(solve, width, first, lower, start)
    del first
    x = mx.addmm(x, lower[:, middle:stop, start:middle], errors, alpha=-1)
    return mx.concatenate([errors, _sweep(solve, width, x, lower, middle)], axis=1)


@functools.cache
def _leaf(grid: Grid) -> Callable:
    def errors(z: mx.array, lower: mx.array) -> mx.array:
        done: list[mx.array] = []
        for j, column in enumerate(mx.split(z, _LEAF, axis=1)):
            for i, error in enumerate(done):
                column = column - lower[:, j : j + 1, i : i + 1] * error
            done.append(column - grid.level(column))
        return mx.concatenate(done, axis=1)

    return mx.compile(errors)


@functools.cache
def _squared_miss(grid: Grid) -> Callable:
    return mx.compile(lambda z: (z - grid.level(z)).square())


def _take(x: mx.array, index: mx.array) -> mx.array:
    """Reorder axis 1 of each member of the batch."""
    return mx.contiguous(x)[mx.arange(x.shape[0])[:, None], index]
