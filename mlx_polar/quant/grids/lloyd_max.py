"""PolarQuant's grid: Lloyd-Max levels after a Hadamard rotation, and a float16 norm a group."""

import math
from dataclasses import dataclass

import mlx.core as mx

from .. import polar
from ..chunks import Tensors
from ..hadamard import rotate
from ..lloyd_max import codebook, nearest
from ..packing import pack
from .scalar import Candidates, Fit, ScalarGrid


@dataclass(frozen=True)
class LloydMax(ScalarGrid):
    row_factors = ("norms",)

    def nbytes(self, shape: tuple[int, ...]) -> int:
        size = math.prod(shape)
        return size * self.bits // 8 + size // self.group_size * 2

    def basis(self, weight: mx.array) -> mx.array:
        return rotate(weight, self.group_size)

    def hessian(self, hessian: mx.array) -> mx.array:
        return self.basis(self.basis(hessian).swapaxes(1, 2))

    def nearest(self, weight: mx.array) -> Tensors:
        words, norms = polar.quantize(weight, self.group_size, self.bits)
        return {"weight": words, "norms": norms}

    def dequantize(self, tensors: Tensors) -> mx.array:
        return polar.dequantize(tensors["weight"], tensors["norms"], self.group_size, self.bits)

    def candidates(self, tile: mx.array, fit: Fit, trials: int) -> Candidates:
        """Multiples of the group's RMS."""
        factors = (mx.linspace(0.8, 1.2, 32) if trials > 3 else mx.linspace(0.88, 1.2, 6))[:, None]
        scale = tile.square().mean(-2, keepdims=True).sqrt() * factors
        root = math.sqrt(self.group_size)
        norm = mx.maximum(scale * root, 1e-7).astype(mx.float16)
        return norm.astype(mx.float32) / root, mx.zeros_like(scale)

    def level(self, z: mx.array) -> mx.array:
        return codebook(self.bits)[self.code(z)]

    def code(self, z: mx.array) -> mx.array:
        return nearest(z, self.bits)

    def store(self, codes: mx.array, *parameters: mx.array) -> Tensors:
        norms = (parameters[0] * math.sqrt(self.group_size)).astype(mx.float16)
        return {"weight": pack(codes, self.bits), "norms": norms}
