"""MLX's stock grid: evenly spaced levels, with a scale and a bias for each group."""

import math
from dataclasses import dataclass

import mlx.core as mx

from ..chunks import Tensors
from ..packing import pack
from .scalar import Candidates, Fit, ScalarGrid


@dataclass(frozen=True)
class Affine(ScalarGrid):
    dtype: mx.Dtype
    row_factors = ("scales", "biases")

    def nbytes(self, shape: tuple[int, ...]) -> int:
        size = math.prod(shape)
        return size * self.bits // 8 + size // self.group_size * 2 * self.dtype.size

    def nearest(self, weight: mx.array) -> Tensors:
        """Plain rounding, the same bytes as `mlx_lm.convert` gives."""
        parts = mx.quantize(weight.astype(self.dtype), self.group_size, self.bits)
        return dict(zip(("weight", "scales", "biases"), parts, strict=True))

    def dequantize(self, tensors: Tensors) -> mx.array:
        scales, biases = (tensors[name].astype(mx.float32) for name in self.row_factors)
        return mx.dequantize(tensors["weight"], scales, biases, self.group_size, self.bits)

    def candidates(self, tile: mx.array, fit: Fit, trials: int) -> Candidates:
        """Shrink the range for nearest rounding, then offer trials² ranges around the result."""
        low, high = tile.min(-2, keepdims=True), tile.max(-2, keepdims=True)
        step = (high - low) / (2**self.bits - 1)
        shrinks = mx.linspace(0, 0.72, 5) if trials > 3 else mx.linspace(0.1, 0.7, 3)
        step, low = fit(self._ranges(low, high, step, shrinks))
        moves = mx.linspace(-1, 1, trials) * min(0.4, (trials - 1) / 8)
        return self._ranges(low, low + step * (2**self.bits - 1), step, moves)

    def level(self, z: mx.array) -> mx.array:
        top = 2**self.bits - 1
        # This is round(clip(z, 0, top)) in operations that the CPU backend vectorizes.
        return ((mx.abs(z) - mx.abs(z - top) + (top + 1)) / 2).astype(mx.int32).astype(mx.float32)

    def code(self, z: mx.array) -> mx.array:
        return (mx.clip(z, 0, 2**self.bits - 1) + 0.5).astype(mx.uint8)

    def store(self, codes: mx.array, *parameters: mx.array) -> Tensors:
        scales, biases = (x.astype(self.dtype) for x in parameters)
        return {"weight": pack(codes, self.bits), "scales": scales, "biases": biases}

    def _ranges(self, low: mx.array, high: mx.array, step: mx.array, moves: mx.array) -> Candidates:
        low = low + step * mx.repeat(moves, moves.size)[:, None]
        high = high - step * mx.tile(moves, moves.size)[:, None]
        scale = mx.maximum((high - low) / (2**self.bits - 1), mx.maximum(mx.abs(low) * 1e-5, 1e-7))
        scale, low = (x.astype(self.dtype).astype(mx.float32) for x in (scale, low))
        return scale, low
