"""What a stage's inputs look like on the clean and the drifted stream, summed batch by batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import mlx.core as mx

from ..model.blocks import stream_of
from ..model.experts import routed
from ..model.wiring import Stage
from ..quant.chunks import runs
from .streams import Stream
from .team import Team

EXPERT_HESSIANS = 2**27
"""Values gathered in one pass over the batches."""


@dataclass
class Statistics:
    """Sums over tokens, which are rows here: x is the clean input and x̂ the drifted one."""

    hessian: mx.array
    """x̂ᵀx̂, (n, n)."""
    magnitude: mx.array | None = None
    """Σ|x̂|, (n,), for the scale search."""
    cross: mx.array | None = None
    """(x − x̂)ᵀx̂, (n, n), for a stage that does not write to the stream."""
    miss: mx.array | None = None
    """(y − ŷ)ᵀx̂, (rows, n), for one that does: y is the stream after the write."""


@dataclass(frozen=True)
class Observer:
    """Runs the calibration batches of one block up to a stage."""

    clean: Stream
    drifted: Stream
    batches: Sequence[int]
    team: Team

    def inputs(self, stream: Stream, index: int, stage: Stage) -> Statistics:
        """The statistics of one stream alone."""
        path = stage.layers[0]
        n = stream.network.layers[path].shape[-1]
        hessian, magnitude = mx.zeros((n, n)), mx.zeros(n)
        for batch in self.batches:
            x = _rows(stream.run(index, batch, [path])[1][path][0])
            hessian, magnitude = mx.addmm(hessian, x.T, x), magnitude + mx.abs(x).sum(0)
            mx.eval(hessian, magnitude)
        return Statistics(*self.team.sum([hessian, magnitude]))

    def drift(self, index: int, stage: Stage, later: Sequence[str]) -> Statistics:
        """The statistics of both streams. `later` are the layers of the stages still to come."""
        path = stage.layers[0]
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
        hessian, other = self.team.sum([hessian, other])
        return Statistics(hessian, miss=other) if stage.gain else Statistics(hessian, cross=other)

    def experts(self, index: int, stage: Stage) -> Iterator[tuple[slice, mx.array]]:
        """Runs of experts, with the Hessians (experts, n, n) of the drifted tokens routed to them.

        Each also gets the mean of them all, worth n tokens, which decides where tokens are few.
        """
        path = stage.layers[0]
        total, _, n = self.drifted.network.layers[path].shape
        pooled, count = mx.zeros((n, n)), mx.array(0.0)
        for run in runs((total, n, n), EXPERT_HESSIANS):
            own = dict.fromkeys(range(run.start, run.stop), mx.zeros((n, n)))
            for batch in self.batches:
                groups, _ = routed(*self.drifted.run(index, batch, [path])[1][path][:2])
                for expert in own.keys() & groups.keys():
                    own[expert] = mx.addmm(own[expert], groups[expert].T, groups[expert])
                if not run.start:
                    x = mx.concatenate(list(groups.values()))
                    pooled, count = mx.addmm(pooled, x.T, x), count + len(x)
                mx.eval(own, pooled)
            if not run.start:
                pooled, count = self.team.sum([pooled, count])
            hessians = self.team.sum(mx.stack(list(own.values()))) + pooled * (n / count)
            del own
            mx.eval(hessians)
            yield run, hessians


def _rows(x: mx.array) -> mx.array:
    return x.reshape(-1, x.shape[-1])
