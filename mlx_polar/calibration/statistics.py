"""The Hessians of a stage's inputs on the clean and the drifted stream, summed batch by batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from ..model.blocks import stream_of
from ..model.experts import routed
from ..model.wiring import Stage
from ..quant.chunks import runs
from .ranks import Ranks
from .streams import Stream

EXPERT_HESSIANS = 2**27
"""Values gathered in one pass over the batches."""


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
    """(y − ŷ)ᵀx̂, (batch, rows, n), for one that does: y is the stream after the write."""
    experts: slice = field(default_factory=lambda: slice(0, 1))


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
        hessian, magnitude = mx.zeros((n, n)), mx.zeros(n)
        for batch in self.batches:
            x = _rows(stream.run(self.index, batch, [path])[1][path][0])
            hessian, magnitude = mx.addmm(hessian, x.T, x), magnitude + mx.abs(x).sum(0)
            mx.eval(hessian, magnitude)
        return self.ranks.sum((hessian, magnitude))

    def statistics(self, stage: Stage) -> Iterator[Statistics]:
        """Those of a plain stage, or of each run of a stage's experts."""
        if self.clean.network.layers[stage.layers[0]].is_routed:
            return self._experts(stage)
        return map(self._drift, [stage])

    def _drift(self, stage: Stage) -> Statistics:
        path, index = stage.layers[0], self.index
        staged = [path for stage in self.clean.survey.stages[index] for path in stage.layers]
        later = staged[staged.index(stage.layers[-1]) + 1 :]
        rows, n = self.clean.network.layers[path].shape
        hessian, other = mx.zeros((n, n)), mx.zeros((rows if stage.gain else n, n))
        for batch in self.batches:
            # With the later layers silent, a block's output is the stream just after this stage.
            after, seen = self.drifted.run(index, batch, [path], later)
            x = _rows(seen[path][0])
            if not stage.gain:
                gap = _rows(self.clean.run(index, batch, [path])[1][path][0]) - x
            else:
                aim = self.clean.hidden(index, batch)
                aim = _rows(stream_of(self.clean.run(index, batch, [], later)[0]) if later else aim)
                # The few tokens with huge activations must not dominate.
                weight = mx.rsqrt(aim.square().mean(-1, keepdims=True) + 1e-12)
                x, gap = x * weight, (aim - _rows(stream_of(after))) * (weight / stage.gain)
            hessian, other = mx.addmm(hessian, x.T, x), mx.addmm(other, gap.T, x)
            mx.eval(hessian, other)
        hessian, other = self.ranks.sum([hessian[None], other[None]])
        return Statistics(hessian, None, other) if stage.gain else Statistics(hessian, other)

    def _experts(self, stage: Stage) -> Iterator[Statistics]:
        """The Hessian of the drifted tokens routed to each expert.

        Each also gets the mean of them all, worth n tokens, which decides where tokens are few.
        """
        path = stage.layers[0]
        total, _, n = self.drifted.network.layers[path].shape
        pooled, count = mx.zeros((n, n)), mx.array(0.0)
        for run in runs((total, n, n), EXPERT_HESSIANS):
            own = dict.fromkeys(range(run.start, run.stop), mx.zeros((n, n)))
            for batch in self.batches:
                groups, _ = routed(*self.drifted.run(self.index, batch, [path])[1][path][:2])
                for expert in own.keys() & groups.keys():
                    own[expert] = mx.addmm(own[expert], groups[expert].T, groups[expert])
                if not run.start:
                    x = mx.concatenate(list(groups.values()))
                    pooled, count = mx.addmm(pooled, x.T, x), count + len(x)
                mx.eval(own, pooled)
            if not run.start:
                pooled, count = self.ranks.sum([pooled, count])
            hessians = self.ranks.sum(mx.stack(list(own.values()))) + pooled * (n / count)
            del own
            mx.eval(hessians)
            yield Statistics(hessians, experts=run)


def _rows(x: mx.array) -> mx.array:
    return x.reshape(-1, x.shape[-1])
