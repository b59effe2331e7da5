"""Run a stack of experts a few at a time: whole, in float32, a stack takes a gigabyte."""

import math

import mlx.core as mx
import numpy as np

from ..quant.chunks import Weight, runs

_READS = 64
"""Each costs a few launches, and MLX may hold a third of them at once."""


def by_expert(choice: mx.array, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The order that sorts experts' numbers, and the bounds in it of the first `count` experts."""
    routes = np.array(choice).ravel()
    order = np.argsort(routes, kind="stable")
    return order, np.searchsorted(routes[order], np.arange(count + 1))


def routed(x: mx.array, choice: mx.array, count: int) -> tuple[dict[int, mx.array], mx.array]:
    """Share out inputs (..., 1, n) by their experts' numbers (...), which this evaluates.

    Returns each chosen expert's inputs (count, n), and each input's place among them all.
    """
    choice = mx.broadcast_to(choice, mx.broadcast_shapes(choice.shape, x.shape[:-2]))
    x = mx.broadcast_to(x.squeeze(-2), (*choice.shape, x.shape[-1])).reshape(-1, x.shape[-1])
    order, bounds = by_expert(choice, count)
    chosen = np.flatnonzero(np.diff(bounds))
    groups = mx.split(x[mx.array(order)], bounds[chosen[1:]].tolist())
    places = mx.array(np.argsort(order)).reshape(choice.shape)
    return dict(zip(chosen.tolist(), groups, strict=True)), places


def apply(stack: Weight, x: mx.array, choice: mx.array) -> mx.array:
    """Each input (..., 1, n) times its expert's weight: (..., 1, rows)."""
    (groups, places), read, outputs = routed(x, choice, stack.shape[0]), stack.read, []
    for run in runs(stack.shape, math.prod(stack.shape) // _READS):
        if chosen := [expert for expert in range(run.start, run.stop) if expert in groups]:

            def products(*inputs: mx.array, chosen: list[int] = chosen) -> list[mx.array]:
                weights = read(slice(chosen[0], chosen[-1] + 1))
                return [x @ weights[e - chosen[0]].T for x, e in zip(inputs, chosen, strict=True)]

            # A backward pass reads the weights again, and so does not hold them all.
            outputs += mx.checkpoint(products)(*(groups[expert] for expert in chosen))
    return mx.concatenate(outputs)[places[..., None]]
