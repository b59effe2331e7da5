"""Damped factorizations of Hessians (..., n, n)."""

import copy
from collections.abc import Callable

import mlx.core as mx

from ..errors import PolarError
from .chunks import join, runs

DISPATCH = 2**38
"""Multiplications in one product. macOS kills a GPU command that holds up the display."""


STRIP, RIDGE_STRIP = 192, 2048
"""Symmetric and triangular products go in strips. Narrower ones would not repay their launches."""
Gram = list[mx.array]
"""xᵀx is symmetric, so only strips of rows from the diagonal on are computed and summed."""


def product(left: mx.array, right: mx.array) -> mx.array:
    """left (..., n) @ right (n, m), lazily, in as many dispatches as it needs."""
    if left.size * right.shape[1] <= DISPATCH:
        return left @ right
    columns = runs((right.shape[1], left.size), DISPATCH)
    return mx.concatenate([left @ right[:, own] for own in columns], -1)


def gram(x: mx.array, total: Gram | None = None) -> Gram:
    """xᵀx for rows x (count, n), added to `total`."""
    n = x.shape[1]
    pairs = [(x[:, own].T, x[:, own.start :]) for own in _strips(n)]
    if total is None:
        return [left @ right for left, right in pairs]
    return [mx.addmm(strip, *pair) for strip, pair in zip(total, pairs, strict=True)]


def symmetric(total: Gram) -> mx.array:
    """The whole matrix."""
    n = total[0].shape[1]
    matrix = mx.zeros((n, n))
    for own, strip in zip(_strips(n), total, strict=True):
        matrix[own.start :, own] = strip.T
        matrix[own, own.start :] = strip
        mx.eval(matrix)
    return matrix


def _strips(n: int) -> list[slice]:
    return runs((n,), max(STRIP, n // 16))


def mean_diagonal(hessian: mx.array) -> mx.array:
    """(..., 1, 1), and never zero."""
    return mx.maximum(mx.diagonal(hessian, 0, -2, -1).mean(-1), 1e-30)[..., None, None]


def damped(hessian: mx.array, damping: float | mx.array) -> mx.array:
    """H / mean(diag H) + damping·I. Its condition number is at most 1 + n/damping."""
    mx.eval(hessian)
    return _with_diagonal(hessian / mean_diagonal(hessian), lambda diagonal: diagonal + damping)


def shrunk(hessian: mx.array, amount: mx.array) -> mx.array:
    """H + amount·diag H. Few tokens say more of a channel's size than of its correlations."""
    mx.eval(result := _with_diagonal(copy.copy(hessian), lambda diagonal: diagonal * (1 + amount)))
    return result


def _with_diagonal(matrix: mx.array, change: Callable[[mx.array], mx.array]) -> mx.array:
    """In place, if nothing else holds the matrix."""
    mx.eval(diagonal := change(mx.diagonal(matrix, 0, -2, -1)))
    index = mx.arange(matrix.shape[-1])
    matrix[..., index, index] = diagonal
    return matrix


def inverse_factor(matrix: mx.array) -> mx.array:
    """The upper triangular U with UᵀU = matrix⁻¹, for a damped matrix.

    Factorizing the matrix in reverse order gives U⁻¹, so the matrix itself is never inverted and
    float32 is enough.
    """
    matrix = mx.contiguous(matrix[..., ::-1, ::-1])
    mx.eval(matrix)
    diagonal = mx.diagonal(matrix, 0, -2, -1) * 1
    matrix = mx.linalg.cholesky(matrix, stream=mx.cpu)
    mx.eval(matrix, diagonal)
    # MLX returns garbage, silently, for a matrix that is not positive definite.
    if not mx.allclose(mx.einsum("...ij,...ij->...i", matrix, matrix), diagonal, rtol=1e-2):
        raise PolarError("The calibration statistics are not finite and positive definite.")
    matrix = mx.linalg.tri_inv(matrix, stream=mx.cpu)
    mx.eval(matrix)
    matrix = mx.contiguous(matrix[..., ::-1, ::-1])
    mx.eval(matrix)
    return matrix


def ridge(target: mx.array, hessian: mx.array, damping: float | mx.array) -> mx.array:
    """target·(H + damping·mean(diag H)·I)⁻¹."""
    upper = inverse_factor(damped(hessian, damping))
    size, strips = mean_diagonal(hessian), runs(upper.shape[-1:], RIDGE_STRIP)

    def solved(rows: slice) -> dict[str, mx.array]:
        """Both products skip the factor's zeros."""
        x = target[..., rows, :] / size
        halves = [x[..., s.start :] @ upper[..., s, s.start :].swapaxes(-1, -2) for s in strips]
        x = mx.concatenate(halves, -1)
        return {
            "rows": mx.concatenate([x[..., : s.stop] @ upper[..., : s.stop, s] for s in strips], -1)
        }

    parts = map(solved, runs((target.shape[-2], upper.size), DISPATCH))
    result = join(parts, -2)["rows"]
    mx.eval(result)
    return result


def unit_lower_inverse(matrix: mx.array) -> mx.array:
    """(I + the strictly lower triangle)⁻¹, for a size 2^k, by joining diagonal blocks in pairs.

    `tri_inv` has no gradient and runs on the CPU, and the series in powers is unstable.
    """
    size = matrix.shape[-1]
    index, inverse = mx.arange(size), mx.eye(size)
    for level in range(size.bit_length() - 1):
        block = index >> level
        corner = (block[:, None] == block + 1) & (block % 2 == 0)
        inverse = inverse - inverse @ (matrix * corner) @ inverse
    return inverse
