"""Two-sided rounding: error also passes from row to row, through the output-side statistics.

The cost of an error E is tr(A E H Eᵀ), where A is the covariance of the output's gradients:
the Kronecker-factored Hessian of YAQA (Tseng et al., 2025).

Rows go in batches, the most sensitive first. A batch can round a tile of columns as soon as the
batch before it has, so all of them advance together as a wavefront, each one tile behind the last.
"""

import mlx.core as mx
import numpy as np

from .chunks import Tensors
from .gptq import Factor, factorize, stored
from .grids.grid import Grid

DAMPING = 0.1


def round_two_sided(
    weight: mx.array, outputs: mx.array, factor: Factor, grid: Grid, trials: int, batches: int
) -> Tensors:
    """`gptq.round_weight` for one weight (1, rows, n). `outputs` is A."""
    (_, rows, n), size = weight.shape, grid.group_size
    tiles, spare = n // size, -rows % batches
    weight = mx.pad(weight[0], [(0, spare), (0, 0)])
    order, passed = _row_feedback(weight, mx.pad(outputs, (0, spare)), batches)
    weight = mx.unflatten(mx.contiguous(weight[order].T)[factor.order[0]], 0, (tiles, size))
    lower = mx.unflatten(factor.upper[0], 1, (tiles, size)).transpose(1, 2, 0)
    own, costs = _diagonal_blocks(factor.upper[0], tiles).swapaxes(1, 2), factor.costs[0]
    errors, front = mx.zeros((batches, tiles, size, len(order) // batches)), weight[:0]
    places, results = [], []
    for shift in range(1 - batches, tiles):
        # Batch i is at tile i + shift. The last batch leads.
        first, stop = max(shift, 0), min(shift + batches, tiles)
        at, who = slice(first, stop), slice(first - shift, stop - shift)
        tile, batch = np.r_[at], np.r_[who]
        front = mx.concatenate([front[int(shift > 0) :], weight[shift + batches - 1 : stop]])
        aims = mx.unflatten(front, 2, (batches, -1))[mx.arange(len(batch)), :, mx.array(batch)]
        fed = lower[at, :, : stop * size] @ errors[who, :stop].flatten(1, 2)
        new, *rounded = grid.round_tile(aims - fed, own[at], costs.reshape(-1, size)[at], trials)
        front = mx.addmm(front, fed + own[at] @ new, passed[who], alpha=-1)
        mx.eval(front, rounded)  # Nothing reads `errors` now, so it is updated in place.
        errors[mx.array(batch), mx.array(tile)] = new
        places.append(tile * batches + batch)
        results.append(rounded)
    back, unsorted = mx.array(np.argsort(np.concatenate(places))), mx.argsort(order)[:rows]

    def columns(*parts: mx.array) -> mx.array:
        x = mx.unflatten(mx.concatenate(parts)[back], 0, (tiles, batches))
        return x.swapaxes(1, 2).reshape(1, -1, len(order))

    return {
        name: x[:, unsorted]
        for name, x in stored(list(map(columns, *results, strict=True)), factor, grid).items()
    }


def _row_feedback(weight: mx.array, outputs: mx.array, batches: int) -> tuple[mx.array, mx.array]:
    """The rows, least sensitive first, and what each batch's error takes from all of them."""
    # A row's error is in proportion to its size, so work on rows of size 1.
    size = weight.square().mean(-1).sqrt() + 1e-20
    relative = size / size.max()
    factor = factorize((outputs * relative * relative[:, None])[None], len(weight), DAMPING)
    order, upper = factor.order[0], factor.upper[0]
    mx.eval(blocks := _diagonal_blocks(upper, batches))
    mx.eval(inverses := mx.linalg.tri_inv(blocks, upper=True, stream=mx.cpu))
    passed = (inverses @ mx.unflatten(upper, 0, (batches, -1))).flatten(0, 1)
    batch = mx.arange(len(order)) // (len(order) // batches)
    passed = mx.where(batch[:, None] < batch, passed * size[order] / size[order, None], 0)
    return order[::-1], mx.unflatten(mx.contiguous(passed[::-1, ::-1]), 0, (batches, -1))


def _diagonal_blocks(matrix: mx.array, count: int) -> mx.array:
    size, each = len(matrix) // count, mx.arange(count)
    return matrix.reshape(count, size, count, size)[each, :, each]
