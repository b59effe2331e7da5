"""A quantized weight, and the ways to get one that need no calibration."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from . import chunks
from .chunks import Tensors, Weight, join, runs
from .grids.grid import Grid


@dataclass(frozen=True)
class Quantized:
    """The tensors that stand for weight·diag(channel_scales)."""

    grid: Grid
    tensors: Tensors
    channel_scales: mx.array | None = None
    """(n,), or (experts, n)."""

    def read(self, index: slice | mx.array) -> mx.array:
        """The weight as the layer's unscaled input sees it."""
        weight = self.grid.dequantize({name: x[index] for name, x in self.tensors.items()})
        if (scales := self.channel_scales) is None:
            return weight
        return weight / (scales if scales.ndim == 1 else scales[index][:, None])

    def divide_rows(self, divisor: mx.array) -> Quantized:
        """The same codes, for the weight with each row divided by its entry of `divisor`."""
        factors = {name: self.tensors[name] for name in self.grid.row_factors}
        divided = {name: (x / divisor[..., None]).astype(x.dtype) for name, x in factors.items()}
        return Quantized(self.grid, self.tensors | divided, self.channel_scales)


def by_runs(
    weight: Weight,
    grid: Grid,
    rounding: Callable[[mx.array], Tensors] | None = None,
    scales: mx.array | None = None,
) -> Quantized:
    """Round a weight a run of rows at a time, by default to the nearest codes."""
    parts = (weight.read(rows) for rows in runs(weight.shape, chunks.CHUNK // 4))
    scaled = (part if scales is None else part * scales for part in parts)
    return Quantized(grid, join(map(rounding or grid.nearest, scaled)), scales)
