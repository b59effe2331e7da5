"""Quantize a model in order, each layer on the output of the quantized layers before it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from ..model.network import PASS_TOKENS, Network, batches
from ..model.scoring import relative_error
from ..model.survey import Survey
from ..model.wiring import Stage
from ..quant.chunks import remembered
from ..quant.feedback import round_alone
from ..quant.grids import Mxfp4
from ..quant.quantized import Quantized
from .solver import Solver
from .statistics import Observer, Statistics
from .streams import Stream

HELD_BACK = -1
"""The batch that both streams carry and no statistic sees."""
KEPT_BYTES = 4e9
"""Disk for stage inputs. One that does not fit is computed again when it is next needed."""


@dataclass(frozen=True)
class Calibrator:
    """`method` is "cec", "rdq" (scales from drifted inputs) or "awq" (from clean ones)."""

    method: str
    survey: Survey
    observer: Observer
    solver: Solver

    @property
    def network(self) -> Network:
        return self.solver.network

    @property
    def streams(self) -> tuple[Stream, Stream]:
        return self.observer.clean, self.observer.drifted

    def outer(self, open_network: Callable[[], Network]) -> dict[str, Quantized]:
        """The embeddings go first, so that the blocks cancel their error."""
        solved: dict[str, Quantized] = {}
        for path in sorted(set(self.network.outer) - set(self.survey.last)):
            self.network.load(path)
            if path not in self.solver.plan:
                continue
            if path == self.survey.head and self.method == "cec":
                solved |= self.solver.cec([path], None, self._final_states(open_network))
            else:
                solved[path] = self._alone(path)
        return solved

    def block(self, index: int) -> tuple[dict[str, Quantized], list[Stage]]:
        """Quantize a block stage by stage and advance both streams. One past the last: the head."""
        clean, drifted = self.streams
        plan, stages, inner = self.solver.plan, self.survey.stages[index], index < self._depth
        paths = self.network.layers_in(self.network.blocks[index]) if inner else []
        staged = [path for stage in stages for path in stage.layers]
        solved: dict[str, Quantized] = {}

        def use(layers: dict[str, Quantized]) -> None:
            solved.update(layers)
            for path, layer in layers.items():
                drifted.weights[path] = remembered(layer.read, self.network.layers[path].shape)

        use({path: self._alone(path) for path in paths if path in plan and path not in staged})
        self._choose_kept(stages)
        if inner:
            clean.advance(index)
        for stage in stages:
            later = staged[staged.index(stage.layers[-1]) + 1 :]
            if wanted := [path for path in stage.layers if path in plan]:
                use(self._stage(index, stage, wanted, later))
        if inner:
            drifted.advance(index)
        for stream in self.streams:
            stream.forget_inputs()
        for path in solved:
            del drifted.weights[path]
        return solved, stages

    def drift(self, index: int) -> float:
        """The typical relative error of the stream after a block, on the held-back samples."""
        clean, drifted = (stream.hidden(index, HELD_BACK) for stream in self.streams)
        return relative_error(drifted, clean)

    @property
    def _depth(self) -> int:
        return len(self.network.blocks)

    def _stage(self, index: int, stage: Stage, paths: list[str], later: list[str]) -> dict:
        observer, solver = self.observer, self.solver
        if self.network.layers[paths[0]].is_routed:
            if self.method != "cec" or any(isinstance(solver.plan[p], Mxfp4) for p in paths):
                return {path: self._alone(path) for path in paths}
            return solver.experts(paths, observer.experts(index, stage))
        fold = stage.fold if len(paths) == len(stage.layers) else None
        if self.method == "cec":
            return solver.cec(paths, fold, observer.drift(index, stage, later))
        # The papers scale only the layers that follow a norm, unless scales can be stored.
        fold = fold if fold and fold.offset is not None else None
        if not solver.can_scale(paths, fold):
            return {path: self._alone(path) for path in paths}
        stream = observer.drifted if self.method == "rdq" else observer.clean
        return solver.search(paths, fold, observer.inputs(stream, index, stage))

    def _alone(self, path: str) -> Quantized:
        grid = self.solver.plan[path]
        rounding = functools.partial(round_alone, grid=grid) if self.method == "cec" else None
        return self.network.layers[path].rounded(grid, rounding)

    def _final_states(self, open_network: Callable[[], Network]) -> Statistics:
        """The Hessian of a tied head's clean inputs. Half of the samples are plenty for it."""
        n = self.network.layers[self.survey.head].shape[-1]
        hessian, own = mx.zeros((n, n)), self.observer.batches
        chosen = [self.observer.clean.tokens[batch] for batch in own[: (len(own) + 1) // 2]]
        for tokens in batches(mx.concatenate(chosen), PASS_TOKENS) if chosen else []:
            x = open_network().forward(tokens).flatten(0, 1)
            hessian = mx.addmm(hessian, x.T, x)
            mx.eval(hessian)
        return Statistics(self.observer.team.sum(hessian))

    def _choose_kept(self, stages: list[Stage]) -> None:
        """Keep the inputs of the layers that end a branch, so that a branch is computed once."""
        (clean, drifted), room = self.streams, KEPT_BYTES
        for stage in stages:
            path = stage.layers[0]
            *experts, rows, n = self.network.layers[path].shape
            if experts or len(stage.layers) > 1 or rows != self.survey.width:
                continue
            for stream in [drifted] if stage is stages[-1] and stage.gain else [drifted, clean]:
                size = 4 * n * sum(tokens.size for tokens in stream.tokens.values())
                if size <= room:
                    stream.keep.add(path)
                    room -= size
