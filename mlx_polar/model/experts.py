"""Run a stack of experts one expert at a time: whole, in float32, a stack takes a gigabyte."""

import mlx.core as mx
import numpy as np

from ..quant.chunks import Reader


def routed(x: mx.array, choice: mx.array) -> tuple[dict[int, mx.array], mx.array]:
    """Share out inputs (..., 1, n) by their experts' numbers (...), which this evaluates.

    Returns each chosen expert's inputs (count, n), and each input's place among them all.
    """
    choice = mx.broadcast_to(choice, mx.broadcast_shapes(choice.shape, x.shape[:-2]))
    x = mx.broadcast_to(x.squeeze(-2), (*choice.shape, x.shape[-1])).reshape(-1, x.shape[-1])
    routes = np.array(choice).ravel()
    order = np.argsort(routes, kind="stable")
    chosen, starts = np.unique(routes[order], return_index=True)
    groups = mx.split(x[mx.array(order)], starts[1:].tolist())
    places = mx.array(np.argsort(order)).reshape(choice.shape)
    return dict(zip(chosen.tolist(), groups, strict=True)), places


def apply(read: Reader, x: mx.array, choice: mx.array) -> mx.array:
    """Each input (..., 1, n) times its expert's weight: (..., 1, rows)."""

    def product(expert: int, inputs: mx.array) -> mx.array:
        # A backward pass reads the weight again, and so does not hold them all.
        return mx.checkpoint(lambda x: x @ read(slice(expert, expert + 1))[0].T)(inputs)

    groups, places = routed(x, choice)
    return mx.concatenate([product(*group) for group in groups.items()])[places[..., None]]
