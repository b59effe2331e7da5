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
    upper = inverse_factor(damped(_take(_take(hessian, order).swapaxes(1, 2), order), damping))
    pivots = mx.diagonal(upper, 0, 1, 2)
    result = Feedback(order, upper / pivots[..., None], pivots**-2)
    mx.eval(result.order, result.shares, result.costs)
    return result


def round_with_feedback(weight: mx.array, plan: Feedback, grid: Grid, trials: int) -> Tensors:
    """Round weights (batch, rows, n), which are in the grid's basis like the plan's Hessian."""
    size, n = grid.group_size, weight.shape[-1]
    rest = _take(weight.swapaxes(1, 2), plan.order)
    groups = []
    for start in range(0, n, size):
        own = slice(start, start + size)
        group, shares, costs = rest[:, :size], plan.shares[:, own, own], plan.costs[:, own]
        scale, offset = grid.candidates(group, functools.partial(_fit, grid, group, costs), trials)
        levels, errors, scale, offset = _best(grid, group, shares, costs, scale, offset)
        groups.append((levels, scale, offset))
        if start + size < n:
            ahead = plan.shares[:, own, start + size :].swapaxes(1, 2)
            rest = mx.addmm(rest[:, size:], ahead, errors, alpha=-1)
        # A group is some 500 operations. Queueing it keeps the device busy and the graph short.
        mx.async_eval(rest, groups[-1])
    levels, scale, offset = (mx.concatenate(parts, axis=1) for parts in zip(*groups, strict=True))
    columns, positions = mx.argsort(plan.order, axis=-1), mx.argsort(plan.order[:, ::size], axis=-1)
    parts = _take(levels, columns), _take(scale, positions), _take(offset, positions)
    return grid.store(*(part.swapaxes(1, 2) for part in parts))


def round_alone(weight: mx.array, grid: Grid) -> Tensors:
    """The range search and nearest rounding, for weights (..., n) whose inputs are unknown."""
    group = mx.contiguous(grid.basis(weight).reshape(-1, grid.group_size).T)[None]
    fit = functools.partial(_fit, grid, group, mx.ones(group.shape[:2]))
    scale, offset = fit(grid.candidates(group, fit, 1))
    levels = grid.level((group - offset) / scale)
    return grid.store(*(x[0].T.reshape(*weight.shape[:-1], -1) for x in (levels, scale, offset)))


def _fit(grid: Grid, group: mx.array, costs: mx.array, candidates: Candidates) -> Candidates:
    """Each row's best candidate under nearest rounding."""
    scale, offset = candidates
    miss = _kernels(grid)[1]
    scores = [
        costs[:, None] @ miss(group, scale[:, k : k + 1], offset[:, k : k + 1])
        for k in range(scale.shape[1])
    ]
    best = mx.concatenate(scores, axis=1).argmin(1, keepdims=True)
    return mx.take_along_axis(scale, best, 1), mx.take_along_axis(offset, best, 1)


def _best(
    grid: Grid,
    group: mx.array,
    shares: mx.array,
    costs: mx.array,
    scale: mx.array,
    offset: mx.array,
) -> tuple[mx.array, mx.array, mx.array, mx.array]:
    """Round a group with every candidate, as so many more rows, and keep each row's best.

    Returns its levels and errors (batch, column, row), and its scale and offset.
    """
    batch, size, rows = group.shape
    z = ((group[:, :, None] - offset[:, None]) / scale[:, None]).reshape(batch, size, -1)
    errors = _sweep(_kernels(grid)[0], z, shares.swapaxes(1, 2), 0, size)
    scores = (costs[:, None] @ errors.square()).reshape(scale.shape) * scale.square()
    best = scores.argmin(1, keepdims=True)
    scale, offset = mx.take_along_axis(scale, best, 1), mx.take_along_axis(offset, best, 1)
    errors = mx.take_along_axis(errors.reshape(batch, size, -1, rows), best[:, None], 2)[:, :, 0]
    levels = grid.level((group - offset) / scale - shares.swapaxes(1, 2) @ errors)
    return levels, errors * scale, scale, offset


def _sweep(miss: Callable, z: mx.array, lower: mx.array, start: int, stop: int) -> mx.array:
    """The errors of columns start to stop. Halving them makes each update a matrix product."""
    if stop - start == 1:
        return miss(z)
    middle = (start + stop) // 2
    first, second = mx.split(z, [middle - start], axis=1)
    errors = _sweep(miss, first, lower, start, middle)
    second = mx.addmm(second, lower[:, middle:stop, start:middle], errors, alpha=-1)
    return mx.concatenate([errors, _sweep(miss, second, lower, middle, stop)], axis=1)


@functools.cache
def _kernels(grid: Grid) -> tuple[Callable, Callable]:
    def miss(z: mx.array) -> mx.array:
        return z - grid.level(z)

    def squared_miss(x: mx.array, scale: mx.array, offset: mx.array) -> mx.array:
        return (miss((x - offset) / scale) * scale).square()

    return mx.compile(miss), mx.compile(squared_miss)


def _take(x: mx.array, index: mx.array) -> mx.array:
    """Reorder axis 1 of each member of the batch."""
    return mx.contiguous(x)[mx.arange(x.shape[0])[:, None], index]
