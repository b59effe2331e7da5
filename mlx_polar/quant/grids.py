"""Grids: how a format describes one group of weights, and rounds to that description.

A group stands for `scale·level + offset`. The solver sees groups as (batch, column, row) arrays,
and candidate scales and offsets as (batch, candidate, row).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import mlx.core as mx

from . import polar
from .chunks import Tensors
from .hadamard import rotate
from .lloyd_max import codebook, nearest
from .packing import pack

Candidates = tuple[mx.array, mx.array]
Fit = Callable[[Candidates], Candidates]
"""Keeps each row's best candidate under nearest rounding."""


@dataclass(frozen=True)
class Affine:
    """MLX's stock format: evenly spaced levels, with a scale and a bias for each group."""

    bits: int
    group_size: int
    dtype: mx.Dtype
    mode: ClassVar[str] = "affine"

    def nbytes(self, shape: tuple[int, ...]) -> int:
        size = math.prod(shape)
        return size * self.bits // 8 + size // self.group_size * 2 * self.dtype.size

    def basis(self, x: mx.array) -> mx.array:
        """Move the last axis to the basis that is rounded, or back."""
        return x

    def nearest(self, weight: mx.array) -> Tensors:
        """Plain rounding, the same bytes as `mlx_lm.convert` gives."""
        parts = mx.quantize(weight.astype(self.dtype), self.group_size, self.bits)
        return dict(zip(("weight", "scales", "biases"), parts, strict=True))

    def dequantize(self, tensors: Tensors) -> mx.array:
        scales, biases = (tensors[name].astype(mx.float32) for name in ("scales", "biases"))
        return mx.dequantize(tensors["weight"], scales, biases, self.group_size, self.bits)

    def candidates(self, group: mx.array, fit: Fit, trials: int) -> Candidates:
        """Shrink the range for nearest rounding, then offer trials² ranges around the result."""
        low, high = group.min(-2, keepdims=True), group.max(-2, keepdims=True)
        step = (high - low) / (2**self.bits - 1)
        shrinks = mx.linspace(0, 0.72, 5) if trials > 3 else mx.linspace(0.1, 0.7, 3)
        step, low = fit(self._ranges(low, high, step, shrinks))
        moves = mx.linspace(-1, 1, trials) * min(0.4, (trials - 1) / 8)
        return self._ranges(low, low + step * (2**self.bits - 1), step, moves)

    def level(self, z: mx.array) -> mx.array:
        """The level nearest to z."""
        top = 2**self.bits - 1
        # This is round(clip(z, 0, top)) in operations that the CPU backend vectorizes.
        return ((mx.abs(z) - mx.abs(z - top) + (top + 1)) / 2).astype(mx.int32).astype(mx.float32)

    def code(self, z: mx.array) -> mx.array:
        """That level's number, as uint8."""
        return (mx.clip(z, 0, 2**self.bits - 1) + 0.5).astype(mx.uint8)

    def storable(self, scale: mx.array, offset: mx.array) -> Candidates:
        scale = mx.maximum(scale, mx.maximum(mx.abs(offset) * 1e-5, 1e-7))
        scale, offset = (x.astype(self.dtype).astype(mx.float32) for x in (scale, offset))
        return scale, offset

    def store(self, codes: mx.array, scale: mx.array, offset: mx.array) -> Tensors:
        """Codes (..., n), and scales and offsets (..., groups), as the checkpoint holds them."""
        return {
            "weight": pack(codes, self.bits),
            "scales": scale.astype(self.dtype),
            "biases": offset.astype(self.dtype),
        }

    def _ranges(self, low: mx.array, high: mx.array, step: mx.array, moves: mx.array) -> Candidates:
        low = low + step * mx.repeat(moves, moves.size)[:, None]
        high = high - step * mx.tile(moves, moves.size)[:, None]
        return self.storable((high - low) / (2**self.bits - 1), low)


@dataclass(frozen=True)
class Mxfp4(Affine):
    """Stock MXFP4. Nothing is rounded to it: experts that come so, as gpt-oss's do, stay so."""

    mode: ClassVar[str] = "mxfp4"

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * 17 // 32

    def dequantize(self, tensors: Tensors) -> mx.array:
        return mx.dequantize(tensors["weight"], tensors["scales"], mode=self.mode, dtype=mx.float32)


@dataclass(frozen=True)
class Polar:
    """Lloyd-Max levels after a Hadamard rotation, with one float16 norm for each group."""

    bits: int
    group_size: int

    def nbytes(self, shape: tuple[int, ...]) -> int:
        size = math.prod(shape)
        return size * self.bits // 8 + size // self.group_size * 2

    def basis(self, x: mx.array) -> mx.array:
        return rotate(x, self.group_size)

    def nearest(self, weight: mx.array) -> Tensors:
        words, norms = polar.quantize(weight, self.group_size, self.bits)
        return {"weight": words, "norms": norms}

    def dequantize(self, tensors: Tensors) -> mx.array:
        return polar.dequantize(tensors["weight"], tensors["norms"], self.group_size, self.bits)

    def candidates(self, group: mx.array, fit: Fit, trials: int) -> Candidates:
        """Multiples of the group's RMS."""
        factors = (mx.linspace(0.8, 1.2, 32) if trials > 3 else mx.linspace(0.88, 1.2, 6))[:, None]
        scale = group.square().mean(-2, keepdims=True).sqrt() * factors
        return self.storable(scale, mx.zeros_like(scale))

    def level(self, z: mx.array) -> mx.array:
        return codebook(self.bits)[self.code(z)]

    def code(self, z: mx.array) -> mx.array:
        return nearest(z, self.bits)

    def storable(self, scale: mx.array, offset: mx.array) -> Candidates:
        root = math.sqrt(self.group_size)
        norm = mx.maximum(scale * root, 1e-7).astype(mx.float16)
        return norm.astype(mx.float32) / root, offset

    def store(self, codes: mx.array, scale: mx.array, offset: mx.array) -> Tensors:
        norms = (scale * math.sqrt(self.group_size)).astype(mx.float16)
        return {"weight": pack(codes, self.bits), "norms": norms}


Grid = Affine | Polar
