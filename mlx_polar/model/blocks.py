"""Run one block of any model, through the model's own forward pass.

Whatever comes before the block answers from memory, and the pass stops after it. Masks, positions
and embedding scales therefore come from the model itself.
"""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from ..quant.chunks import Tensors
from .intercept import Handler, intercept, replaced
from .network import Network, arrays_in
from .vision import Prompt

Run = Callable[[], Any]
"""Builds the lazy graph of one block on one batch, and returns the block's output."""


@dataclass(frozen=True)
class BlockInputs:
    """What the model has computed for one batch before some block."""

    tokens: mx.array | Prompt
    entry: Tensors
    """The outputs of the layers ahead of the first block: the embeddings."""
    output: Callable[[int], Any]
    """An earlier block's output, by index."""


class _Stop(Exception):
    pass


def enter(network: Network, tokens: mx.array | Prompt) -> Tensors:
    """Compute `BlockInputs.entry`."""
    entry: Tensors = {}

    def record(key: str, call: Callable, *args: Any) -> mx.array:
        network.load(key.partition("#")[0], remember=False)
        entry[key] = call(*args)
        return copy.copy(entry[key])

    def stop(*args: Any, **kwargs: Any) -> None:
        raise _Stop(None)

    first = network.modules[network.blocks[0]]
    _call(network, tokens, [*_numbered(network, record), (first, stop)])
    return entry


def run_block(network: Network, index: int, inputs: BlockInputs) -> Any:
    """A block's lazy output. The index after the last block's gives the logits."""

    def recall(key: str, call: Callable, *args: Any) -> mx.array:
        return copy.copy(inputs.entry[key]) if key in inputs.entry else call(*args)

    def earlier(position: int, *args: Any, **kwargs: Any) -> Any:
        return inputs.output(position)

    def current(call: Callable, *args: Any, **kwargs: Any) -> None:
        raise _Stop(call(*args, **kwargs))

    blocks = [network.modules[path] for path in network.blocks[: index + 1]]
    handlers = [
        (block, functools.partial(earlier, position) if position < index else current)
        for position, block in enumerate(blocks)
    ]
    return _call(network, inputs.tokens, [*_numbered(network, recall), *handlers])


def refill(template: Any, arrays: Iterable[mx.array]) -> Any:
    """A block's output like `template`, holding `arrays` in the order of `arrays_in`."""
    source = iter(arrays)
    # Models update arrays in place (h += ...), which must not reach the caller's.
    return tree_map(lambda x: copy.copy(next(source)) if isinstance(x, mx.array) else x, template)


def stream_of(output: Any) -> mx.array:
    """The residual stream in a block's output."""
    return arrays_in(output)[0]


def _numbered(network: Network, handler: Callable) -> list[tuple[Any, Handler]]:
    """Handlers for the outer layers that tell a layer's calls apart: `path#1`, `path#2`."""
    calls: Counter[str] = Counter()

    def number(path: str, call: Callable, *args: Any) -> mx.array:
        calls[path] += 1
        return handler(f"{path}#{calls[path]}", call, *args)

    return [
        (network.layers[path], functools.partial(number, path)) for path in network.outer_layers
    ]


def _call(network: Network, tokens: mx.array | Prompt, handlers: list[tuple[Any, Handler]]) -> Any:
    try:
        with intercept(handlers), replaced(network.kernels):
            return network.model(tokens)
    except _Stop as stop:
        return stop.args[0]
