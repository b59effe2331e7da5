"""What the solver, the bit allocation and the formats ask of a grid."""

from collections.abc import Hashable
from typing import Any, Protocol

import mlx.core as mx

from ..chunks import Tensors


class Grid(Hashable, Protocol):
    """A tile is one group's columns, laid out as (batch, column, row)."""

    @property
    def bits(self) -> int: ...

    @property
    def group_size(self) -> int: ...

    @property
    def row_factors(self) -> tuple[str, ...]:
        """The stored tensors (rows, groups) to which a row is proportional."""

    @property
    def act_order(self) -> bool:
        """Whether a tile's columns may be rounded in any order."""

    @property
    def scalar(self) -> Any:
        """The grid of this size that rounds each weight by itself, for a quick baseline."""

    def nbytes(self, shape: tuple[int, ...]) -> int: ...

    def basis(self, weight: mx.array) -> mx.array:
        """Move the last axis to the basis that is rounded, or back."""

    def hessian(self, hessian: mx.array) -> mx.array:
        """Move Hessians (batch, n, n) to that basis."""

    def nearest(self, weight: mx.array) -> Tensors:
        """Plain rounding of weights (..., n)."""

    def round_alone(self, weight: mx.array) -> Tensors:
        """The best rounding of weights (..., n) whose inputs are unknown."""

    def round_tile(
        self, tile: mx.array, lower: mx.array, costs: mx.array, trials: int
    ) -> tuple[mx.array, ...]:
        """Round a tile with error feedback. More `trials` ask for a wider search.

        `lower` (batch, column, column) and `costs` (batch, column) are from `gptq.Factor`. Gives
        the errors to pass on, the codes, and each of the group's parameters as (batch, 1, row).
        """

    def store(self, codes: mx.array, *parameters: mx.array) -> Tensors:
        """Pack codes (..., n) and parameters (..., groups) as the checkpoint holds them."""

    def dequantize(self, tensors: Tensors) -> mx.array: ...
