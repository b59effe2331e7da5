"""Two-sided rounding: error also passes from row to row, through the output-side statistics.

The cost of an error E is tr(A E H Eᵀ), where A is the covariance of the output's gradients:
the Kronecker-factored Hessian of YAQA (Tseng et al., 2025).
"""

from collections.abc import Callable

import mlx.core as mx

from .chunks import Tensors, join, runs
from .gptq import factorize
from .grids.grid import Grid

DAMPING = 0.1


def round_two_sided(
    weight: mx.array,
    outputs: mx.array,
    grid: Grid,
    round_rows: Callable[[mx.array], Tensors],
    batches: int,
) -> Tensors:
    """Round weight (rows, n) in batches of rows, the most sensitive first. `outputs` is A.

    `round_rows` and the result have a batch axis of length 1.
    """
    mx.eval(outputs)
    # A row's error is in proportion to its size, so work on rows of size 1.
    size = weight.square().mean(-1, keepdims=True).sqrt() + 1e-20
    relative = size / size.max()
    factor = factorize((outputs * relative * relative.T)[None], len(weight), DAMPING)
    order, upper = factor.order[0], factor.upper[0]
    rest, size, parts = weight[order], size[order], []
    for own in runs((len(weight),), -(-len(weight) // batches)):
        rows, rest = mx.split(rest, [own.stop - own.start])
        parts.append(round_rows(rows[None]))
        if len(rest):
            inverse = mx.linalg.tri_inv(upper[own, own], upper=True, stream=mx.cpu)
            mx.eval(inverse)
            passed = (inverse @ upper[own, own.stop :]).T * size[own.stop :] / size[own].T
            rest = rest - passed @ (rows - grid.dequantize(parts[-1])[0])
    return {name: x[:, mx.argsort(order)] for name, x in join(parts, 1).items()}
