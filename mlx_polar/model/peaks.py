"""The largest activations. We compute in float32, but a checkpoint runs in its own dtype."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import mlx.core as mx

from ..errors import PolarError
from .intercept import intercept
from .network import Network, arrays_in

FLOAT16_MAX = 65504.0
SAFE = 0.6 * FLOAT16_MAX
"""Leaves a margin for tokens that were not seen."""


class Overflow(PolarError):
    """Activations come too near the end of float16."""

    def __init__(self, peak: float):
        self.reason = f"Activations reach {peak:,.0f}, too near the end of float16"
        super().__init__(f"{self.reason}. Use --dtype bfloat16.")


class Peaks:
    """Each channel's largest size, at the input and the output of the modules in some blocks."""

    def __init__(self, network: Network, blocks: Iterable[str]):
        self.modules = {
            path: module
            for block in blocks
            for path, module in {block: network.modules[block], **network.modules_in(block)}.items()
            if path == block or path in network.layers or "weight" in module
        }
        self.inputs: dict[str, mx.array] = {}
        self.outputs: dict[str, mx.array] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with intercept((m, functools.partial(self._note, p)) for p, m in self.modules.items()):
            yield
        self.settle()

    def settle(self) -> None:
        """Evaluate what was noted, which lets the activations go."""
        mx.eval(self.inputs, self.outputs)

    def shared(self, maximum: Callable[[dict], dict]) -> Peaks:
        """A copy with the maximum over the ranks."""
        result = copy.copy(self)
        result.inputs, result.outputs = maximum(self.inputs), maximum(self.outputs)
        return result

    @property
    def largest(self) -> float:
        return (
            mx.stack([x.max() for x in [*self.inputs.values(), *self.outputs.values()]])
            .max()
            .item()
        )

    def _note(self, path: str, call: Callable, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        for table, values in ((self.inputs, args), (self.outputs, output)):
            for x in (x for x in arrays_in(values)[:1] if x.dtype == mx.float32 and x.ndim):
                peak = mx.abs(x).reshape(-1, x.shape[-1]).max(0)
                seen = table.get(path, peak)
                table[path] = mx.maximum(peak, seen if seen.shape == peak.shape else seen.max())
        return output


def forward_peak(network: Network, tokens: mx.array, on_block: Callable | None = None) -> tuple:
    """`Network.forward`'s result, and the largest activation on the way."""
    peaks = Peaks(network, network.route and network.blocks)  # The route is traced unwatched.

    def settle(index: int, output: Any) -> None:
        peaks.settle()
        if on_block:
            on_block(index, output)

    with peaks.watching():
        hidden = network.forward(tokens, settle)
    return hidden, max(peaks.largest, mx.abs(hidden).max().item())
