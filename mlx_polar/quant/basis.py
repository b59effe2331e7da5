"""Changes of basis for the residual stream, h → hM."""

import functools
from dataclasses import dataclass

import mlx.core as mx

from .chunks import Reader, Weight, runs
from .hadamard import rotate, signs
from .linalg import ridge


@dataclass(frozen=True)
class Basis:
    """M = diag(scales)·Q. Q is a randomized Hadamard transform, then Householder reflections.

    It takes O(n log n) to apply.
    """

    scales: mx.array
    """(n,)"""
    left: mx.array
    right: mx.array
    """(n, r) and (r, n): the product of r reflections is I − left·right."""

    @classmethod
    def of(cls, scales: mx.array, moves: list[tuple[mx.array, mx.array]]) -> Basis:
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


@dataclass(frozen=True)
class Tilt:
    """M = I + a small dense matrix, which is held in 4 bits to keep its file small."""

    words: mx.array
    scales: mx.array
    biases: mx.array

    @classmethod
    def fit(cls, head: Weight, rounded: Reader, gain: mx.array, counts: mx.array) -> Tilt:
        """The tilt after which a rounded head, behind a norm's `gain`, is nearest to the exact one.

        Rows count by their tokens' `counts`, so the errors of frequent tokens all but vanish.
        """
        n = gain.size
        share = (counts / counts.sum() + 0.3 / counts.size) / 1.3
        gram, mean = mx.zeros((2 * n, n)), mx.zeros(2 * n)
        for rows in runs(head.shape):
            both = mx.concatenate([head.read(rows) - rounded(rows), rounded(rows)], 1)
            both = both * mx.tile(gain, 2)
            gram = mx.addmm(gram, (both * share[rows, None]).T, both[:, n:])
            mean = mean + share[rows] @ both
            mx.eval(gram, mean)
        # What all logits have in common makes no difference.
        cross, gram = mx.split(gram - mx.outer(mean, mean[n:]), 2)
        matrix = mx.eye(n) + ridge(cross, gram, 0.1)
        # The norms would undo a change of size, and the layers behind them would not know.
        size = (matrix.square().sum() / n).sqrt()
        return cls(*mx.quantize(matrix / size - mx.eye(n), 32, 4))

    def stream(self, h: mx.array) -> mx.array:
        return h @ self._matrices[0]

    def reader(self, weight: mx.array) -> mx.array:
        return weight @ self._matrices[1].T

    def back(self, h: mx.array) -> mx.array:
        return h @ self._matrices[1]

    @functools.cached_property
    def _matrices(self) -> tuple[mx.array, mx.array]:
        matrix = mx.eye(len(self.words)) + mx.dequantize(
            self.words, self.scales, self.biases, 32, 4
        )
        mx.eval(matrix)
        inverse = mx.linalg.inv(matrix, stream=mx.cpu)
        mx.eval(inverse)
        return matrix, inverse


Change = Basis | Tilt


def _unit(x: mx.array) -> mx.array:
    return x / mx.maximum(mx.linalg.norm(x), 1e-30)
