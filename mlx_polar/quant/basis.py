"""A change of basis for the residual stream, h → hM, that takes O(n log n) to apply."""

from dataclasses import dataclass

import mlx.core as mx

from .hadamard import rotate, signs


@dataclass(frozen=True)
class Basis:
    """M = diag(scales)·Q. Q is random signs, a Hadamard block of the whole width, then mirrors."""

    scales: mx.array
    """(n,)"""
    left: mx.array
    right: mx.array
    """(n, r) and (r, n): the product of r mirrors is I − left·right."""

    @classmethod
    def of(cls, scales: mx.array, moves: list[tuple[mx.array, mx.array]]) -> "Basis":
        """The basis whose Q takes the direction of each move's first vector to its second's.

        There is at least one move. The first vectors are orthogonal, and so are the second.
        """
        n = scales.size
        basis = cls(scales, mx.zeros((n, 1)), mx.zeros((1, n)))
        for start, end in moves:
            normal = _unit(_unit(basis._orthogonal(start)) - _unit(end))[None]
            column = 2 * (normal.T - basis.left @ (basis.right @ normal.T))
            left, right = mx.concatenate([basis.left, column], 1), [basis.right, normal]
            basis = cls(scales, left, mx.concatenate(right))
        mx.eval(basis.scales, basis.left, basis.right)
        return basis

    def stream(self, h: mx.array) -> mx.array:
        """hM, for vectors of the stream (..., n)."""
        return self._orthogonal(h * self.scales)

    def reader(self, weight: mx.array) -> mx.array:
        """The weights (..., n) that give from hM what `weight` gave from h."""
        return self._orthogonal(weight / self.scales)

    def back(self, h: mx.array) -> mx.array:
        """hM⁻¹."""
        h = h - h @ self.right.T @ self.left.T
        return rotate(h, h.shape[-1]) * signs(h.shape[-1]) / self.scales

    def _orthogonal(self, x: mx.array) -> mx.array:
        x = rotate(x * signs(x.shape[-1]), x.shape[-1])
        return x - x @ self.left @ self.right


def _unit(x: mx.array) -> mx.array:
    return x / mx.maximum(mx.linalg.norm(x), 1e-30)
