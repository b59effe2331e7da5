"""The Hessians of a stage's inputs on the clean and the drifted stream, summed batch by batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from ..model.blocks import stream_of
from ..model.wiring import Stage
from ..quant.chunks import Tensors
from ..quant.linalg import gram, symmetric
from .ranks import Ranks
from .streams import Stream

HELD_BACK = -1
"""The batch that both streams carry and no sum includes."""
SINK_SHARE = 0.2
"""The mean first token counts as this share of all tokens. Every token attends to that sink."""


@dataclass(frozen=True)
class Statistics:
    """Sums over tokens, which are rows here: x is the clean input and x̂ the drifted one.

    The first axis is over some of a layer's experts, or has length 1.
    """

    hessian: mx.array
    """x̂ᵀx̂, (batch, n, n)."""
    input_drift: mx.array | None = None
    """(x − x̂)ᵀx̂, (batch, n, n), for a stage that does not write to the stream."""
    stream_drift: mx.array | None = None
    """(h − ĥ)ᵀx̂, (batch, rows, n), for experts that do: h is the stream before the write."""
    aims: mx.array | None = None
    """yᵀx̂, (1, rows, n), for a plain layer that does: y would make the stream the clean one."""
    shared_hessian: mx.array | None = None
    """(1, n, n), in place of `hessian` for an `input_drift` that all experts share."""
    share: mx.array | float = 1.0
    """(batch, 1): how much of the calibration tokens each Hessian rests on."""
    damping: float = 0.0
    """Is added to the solver's own."""
    experts: slice = field(default_factory=lambda: slice(0, 1))
    held_back: Sequence[Tensors] = ()
    """For each fit, rows to validate it on, under their sums' names: x̂ is "hessian"."""


@dataclass(frozen=True)
class Observer:
    """Runs the calibration batches of block `index` up to a stage."""

    clean: Stream
    drifted: Stream
    index: int
    batches: Sequence[int]
    ranks: Ranks

    def inputs(self, stream: Stream, stage: Stage) -> tuple[mx.array, mx.array]:
        """xᵀx and Σ|x| on one stream."""
        path = stage.layers[0]
        n = stream.network.layers[path].shape[-1]
        hessian, magnitude = gram(mx.zeros((1, n))), mx.zeros(n)
        for batch in self.batches:
            x = _rows(stream.run(self.index, batch, [path])[1][path][0])
            hessian, magnitude = gram(x, hessian), magnitude + mx.abs(x).sum(0)
            mx.eval(hessian, magnitude)
        return symmetric(self.ranks.sum(hessian)), self.ranks.sum(magnitude)

    def later(self, stage: Stage) -> list[str]:
        """The layers of the stages that are still to come."""
        staged = [path for stage in self.clean.survey.stages[self.index] for path in stage.layers]
        return staged[staged.index(stage.layers[-1]) + 1 :]

    def statistics(self, stage: Stage) -> Statistics:
        """Those of a stage without experts."""
        rows, n = self.clean.network.layers[stage.layers[0]].shape
        name, height = ("aims", rows) if stage.gain else ("input_drift", n)
        hessian, other = gram(mx.zeros((1, n))), mx.zeros((height, n))
        firsts, counts = mx.zeros(n + height), mx.zeros(2)
        for batch in self.batches:
            x, gap, length = self._observe(stage, batch)
            hessian, other = gram(x, hessian), mx.addmm(other, gap.T, x)
            first = mx.concatenate([x[::length], gap[::length]], 1)
            firsts, counts = firsts + first.sum(0), counts + mx.array([len(first), len(x)])
            mx.eval(hessian, other, firsts, counts)
        hessian, other, firsts, counts = self.ranks.sum([hessian, other, firsts, counts])
        x, gap = mx.split((firsts / counts[0] * (SINK_SHARE * counts[1]).sqrt())[None], [n], 1)
        mx.eval(hessian := gram(x, hessian), other := mx.addmm(other, gap.T, x)[None])
        x, gap, _ = self._observe(stage, HELD_BACK)
        mx.eval(held_back := [{"hessian": x, name: gap}])
        return Statistics(symmetric(hessian)[None], held_back=held_back, **{name: other})

    def _observe(self, stage: Stage, batch: int) -> tuple[mx.array, mx.array, int]:
        """Rows of x̂, of y or else x − x̂, and how many of them a sample has."""
        path, index, later = stage.layers[0], self.index, self.later(stage)
        # With the later layers silent, a block's output is the stream up to there.
        before, seen = self.drifted.run(index, batch, [path], [path, *later])
        x = _rows(seen[path][0])
        length = max(len(x) // len(stream_of(before)), 1)
        if not stage.gain:
            return x, _rows(self.clean.run(index, batch, [path])[1][path][0]) - x, length
        aim = self.clean.hidden(index, batch)
        aim = _rows(stream_of(self.clean.run(index, batch, [], later)[0]) if later else aim)
        # The few tokens with huge activations must not dominate.
        weight = mx.rsqrt(aim.square().mean(-1, keepdims=True) + 1e-12)
        bias = self.clean.network.layers[path].get("bias", 0)
        return x * weight, ((aim - _rows(stream_of(before))) / stage.gain - bias) * weight, length


def _rows(x: mx.array) -> mx.array:
    return x.reshape(-1, x.shape[-1])
