"""Round a changed weight on the grid that it already has, so that only the change is rounded."""

import mlx.core as mx

from ..model.layers import Layer, Ranges
from ..quant.chunks import Tensors, join, runs
from ..quant.gptq import Factor, round_tiles
from ..quant.grids.grid import Grid
from ..quant.quantized import Quantized


def refit(weight: mx.array, factor: Factor, grid: Grid, ranges: list[mx.array]) -> Tensors:
    """GPTQ on weights (batch, rows, n), under stored scales and biases (batch, rows, groups)."""
    floats = _floats(ranges)

    def rounding(group: mx.array, *tile: mx.array) -> tuple[mx.array, ...]:
        scale, offset = (mx.take_along_axis(x, group[:, None], 2).swapaxes(1, 2) for x in floats)
        return grid.scalar.round_among(*tile, (scale, offset))

    return round_tiles(weight, factor, grid, rounding)


def nearest(layer: Layer, grid: Grid, stored: Ranges) -> Quantized:
    """The nearest codes, for a layer whose inputs are unknown."""

    def rounded(rows: slice) -> Tensors:
        scale, offset = _floats([stored.scales[rows], stored.biases[rows]])
        groups = mx.unflatten(layer.read(rows), -1, (-1, grid.group_size))
        codes = grid.scalar.code((groups - offset[..., None]) / scale[..., None])
        return grid.store(codes.flatten(-2), scale, offset)

    return Quantized(grid, join(map(rounded, runs(layer.shape))))


def _floats(ranges: list[mx.array]) -> tuple[mx.array, mx.array]:
    """A constant group has a scale of zero."""
    scale, offset = (x.astype(mx.float32) for x in ranges)
    return mx.where(scale == 0, 1e-30, scale), offset
