"""Trellis codes of rotated blocks, with a float16 norm a block."""

import math
from dataclasses import dataclass

import mlx.core as mx

from .. import polar, trellis
from ..chunks import Tensors
from ..gptq import sweep
from ..linalg import unit_lower_inverse
from .lloyd_max import LloydMax
from .scalar import cheapest, of_best


@dataclass(frozen=True)
class Trellis(LloydMax):
    """It has Lloyd-Max's layout, and rounds a ring of codes at a time."""

    act_order = False

    @property
    def scalar(self) -> LloydMax:
        return LloydMax(self.bits, self.group_size)

    def nearest(self, weight: mx.array) -> Tensors:
        blocks = mx.unflatten(self.basis(weight), -1, (-1, self.group_size))
        scale = self._scale(blocks, -1)
        rings = (blocks / scale).reshape(-1, trellis.ring_size(self.group_size))
        return self.store(self._round(rings.T)[0].T.reshape(weight.shape), scale[..., 0])

    round_alone = nearest

    def round_tile(
        self, tile: mx.array, lower: mx.array, costs: mx.array, trials: int
    ) -> tuple[mx.array, ...]:
        """Error is fed back between rings.

        Norms near the tile's own are all as good, but each gives other errors. The cheapest wins.
        """
        count = (trials + 1) // 2
        factors = 1.01 + 0.04 * (mx.arange(count) - (count - 1) / 2)
        scale, codes = self._scale(tile, 1, factors[:, None]), []

        def round_ring(z: mx.array, own: slice) -> mx.array:
            found = self._round(z.swapaxes(0, 1).flatten(1))
            ring, levels = (mx.unflatten(x, 1, (len(z), -1)).swapaxes(0, 1) for x in found)
            codes.append(ring)
            return unit_lower_inverse(lower[:, own, own]) @ (z - levels)

        z = (tile[:, :, None] / scale[:, None]).flatten(2)
        errors = sweep(round_ring, trellis.ring_size(self.group_size), z, lower)
        best = cheapest(errors.square(), costs, scale)
        scale = mx.take_along_axis(scale, best, 1)
        return of_best(errors, best) * scale, of_best(mx.concatenate(codes, 1), best), scale

    def dequantize(self, tensors: Tensors) -> mx.array:
        parts = tensors["weight"], tensors["norms"], self.group_size, self.bits
        return polar.dequantize(*parts, table=trellis.codebook(self.bits))

    def _scale(self, blocks: mx.array, axis: int, factors: mx.array | int = 1) -> mx.array:
        """Multiples of the blocks' RMS, as their norms will be stored."""
        norms = mx.maximum(mx.linalg.norm(blocks, axis=axis, keepdims=True) * factors, 1e-7)
        return norms.astype(mx.float16).astype(mx.float32) / math.sqrt(self.group_size)

    def _round(self, rings: mx.array) -> tuple[mx.array, mx.array]:
        """The codes and the levels of rings (ring, count)."""
        values = trellis.codebook(self.bits)
        windows = trellis.search(rings, values, self.bits)
        return (windows >> (trellis.WINDOW - self.bits)).astype(mx.uint8), values[windows]
