"""What grids share that round each weight by itself: the search for a group's range.

A group stands for `scale·level + offset`. Candidates for those are (batch, candidate, row).
"""

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..chunks import Tensors
from ..gptq import sweep

Candidates = tuple[mx.array, mx.array]
Fit = Callable[[Candidates], Candidates]
"""Keeps each row's best candidate under nearest rounding."""
_LEAF = 4
"""So few columns pass their errors on quicker in fused kernels than by matrix products."""


@dataclass(frozen=True)
class ScalarGrid(abc.ABC):
    bits: int
    group_size: int
    act_order = True

    @property
    def scalar(self) -> Any:
        return self

    @abc.abstractmethod
    def candidates(self, tile: mx.array, fit: Fit, trials: int) -> Candidates: ...

    @abc.abstractmethod
    def level(self, z: mx.array) -> mx.array:
        """The level nearest to z."""

    @abc.abstractmethod
    def code(self, z: mx.array) -> mx.array:
        """That level's number, as uint8."""

    @abc.abstractmethod
    def store(self, codes: mx.array, *parameters: mx.array) -> Tensors: ...

    def basis(self, weight: mx.array) -> mx.array:
        return weight

    def hessian(self, hessian: mx.array) -> mx.array:
        return hessian

    def round_alone(self, weight: mx.array) -> Tensors:
        tile = mx.contiguous(self.basis(weight).reshape(-1, self.group_size).T)[None]
        fit = functools.partial(self._fit, tile, mx.ones(tile.shape[:2]))
        scale, offset = fit(self.candidates(tile, fit, 1))
        parts = self.code((tile - offset) / scale), scale, offset
        return self.store(*(x[0].T.reshape(*weight.shape[:-1], -1) for x in parts))

    def round_tile(
        self, tile: mx.array, lower: mx.array, costs: mx.array, trials: int
    ) -> tuple[mx.array, ...]:
        candidates = self.candidates(tile, functools.partial(self._fit, tile, costs), trials)
        return self.round_among(tile, lower, costs, candidates)

    def round_among(
        self, tile: mx.array, lower: mx.array, costs: mx.array, candidates: Candidates
    ) -> tuple[mx.array, ...]:
        """Round with feedback under every candidate, and keep each row's best."""
        leaf, z = _leaf(self), _units(tile, candidates)
        errors = sweep(lambda part, own: leaf(part, lower[:, own, own]), _LEAF, z, lower)
        best, (scale, offset) = _pick(errors.square(), costs, candidates)
        errors = of_best(errors, best)
        return errors * scale, self.code((tile - offset) / scale - lower @ errors), scale, offset

    def _fit(self, tile: mx.array, costs: mx.array, candidates: Candidates) -> Candidates:
        return _pick(_squared_error(self)(_units(tile, candidates)), costs, candidates)[1]


def _units(tile: mx.array, candidates: Candidates) -> mx.array:
    """A tile in each candidate's units, as so many more rows: (batch, column, candidate·row)."""
    scale, offset = candidates
    return ((tile[:, :, None] - offset[:, None]) / scale[:, None]).flatten(2)


def cheapest(squares: mx.array, costs: mx.array, scale: mx.array) -> mx.array:
    """Each row's best candidate (batch, 1, row), from squared errors laid out as by `_units`."""
    scores = (costs[:, None] @ squares).reshape(scale.shape) * scale.square()
    return scores.argmin(1, keepdims=True)


def of_best(x: mx.array, best: mx.array) -> mx.array:
    """The best candidate's part of what is laid out as by `_units`: (batch, column, row)."""
    return mx.take_along_axis(mx.unflatten(x, 2, (-1, best.shape[2])), best[:, None], 2)[:, :, 0]


def _pick(
    squares: mx.array, costs: mx.array, candidates: Candidates
) -> tuple[mx.array, Candidates]:
    """Each row's cheapest candidate, after its number."""
    scale, offset = candidates
    best = cheapest(squares, costs, scale)
    return best, (mx.take_along_axis(scale, best, 1), mx.take_along_axis(offset, best, 1))


@functools.cache
def _leaf(grid: ScalarGrid) -> Callable:
    def errors(z: mx.array, lower: mx.array) -> mx.array:
        done: list[mx.array] = []
        for j, column in enumerate(mx.split(z, _LEAF, axis=1)):
            for i, error in enumerate(done):
                column = column - lower[:, j : j + 1, i : i + 1] * error
            done.append(column - grid.level(column))
        return mx.concatenate(done, axis=1)

    return mx.compile(errors)


@functools.cache
def _squared_error(grid: ScalarGrid) -> Callable:
    return mx.compile(lambda z: (z - grid.level(z)).square())
