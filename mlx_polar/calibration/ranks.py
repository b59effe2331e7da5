"""The ranks that share a conversion under `mlx.launch`. Alone, every operation is the identity."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from ..errors import PolarError
from ..model.network import batches
from ..quant.chunks import Tensors


class Ranks:
    def __init__(self) -> None:
        self.group = mx.distributed.init()
        self.rank: int = self.group.rank()
        self.size: int = self.group.size()

    def share(self, items: Sequence) -> Sequence:
        return items[self.rank :: self.size]

    def batches(self, tokens: mx.array, limit: int) -> list[mx.array]:
        """At least one for each rank: a rank with none would have no sums to exchange."""
        if not (each := len(tokens) // self.size):
            raise PolarError(f"{self.size} ranks need at least as many calibration samples.")
        return batches(tokens, min(limit, each * tokens.shape[1]))

    def sum(self, tree: Any) -> Any:
        """Add up a tree of arrays over the ranks."""
        return self._exchange(mx.distributed.all_sum, tree)

    def gather(self, tree: Any) -> Any:
        """Stack each array of a tree over the ranks, on a new first axis."""
        return self._exchange(mx.distributed.all_gather, tree_map(lambda x: x[None], tree))

    def wait(self) -> None:
        """Until every rank has come this far."""
        self.sum(mx.array(0))

    def max(self, tree: Any) -> Any:
        return tree_map(lambda x: x.max(0), self.gather(tree))

    def first(self, tree: Any) -> Any:
        """The first rank's arrays. Different chips may round a tie differently."""
        return tree_map(lambda x: x[0], self.gather(tree))

    def by_rows(self, work: Callable[[mx.array], Tensors], weight: mx.array) -> Tensors:
        """`work(weight)` for weights (batch, rows, n), each rank doing a run of the rows."""
        if self.size == 1:
            return work(weight)
        rows = weight.shape[1]
        each = -(-rows // self.size)
        own = mx.minimum(mx.arange(each) + self.rank * each, rows - 1)
        parts = self.gather(work(weight[:, own]))
        return {name: mx.concatenate(list(x), axis=1)[:, :rows] for name, x in parts.items()}

    def _exchange(self, operation: Callable, tree: Any) -> Any:
        def exchange(x: mx.array) -> mx.array:
            # One at a time, so that the ranks agree on the order and the GPU never waits.
            mx.eval(x)
            x = operation(x, group=self.group, stream=mx.cpu)
            mx.eval(x)
            return x

        return tree if self.size == 1 else tree_map(exchange, tree)
