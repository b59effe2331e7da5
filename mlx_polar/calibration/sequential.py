"""Quantize a model in order, each layer on the output of the quantized layers before it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import mlx.core as mx

from ..methods import Method
from ..model.network import PASS_TOKENS, Network, batches
from ..model.peaks import SAFE, Overflow, Peaks
from ..model.scoring import relative_error
from ..model.wiring import Stage
from ..quant.linalg import gram, symmetric
from ..quant.quantized import Quantized, by_runs
from . import refit
from .expert_statistics import expert_statistics
from .solver import Solver
from .statistics import HELD_BACK, Observer, Statistics
from .streams import Stream

KEPT_BYTES = 8e9
"""Disk for what layers take and give. What does not fit is computed again when it is needed."""


@dataclass(frozen=True)
class Calibrator:
    method: Method
    clean: Stream
    drifted: Stream
    batches: Sequence[int]
    solver: Solver

    def early_head(self, open_network: Callable[[], Network]) -> dict[str, Quantized]:
        """The head, unless it is the last stage or is rounded without statistics."""
        path, survey = self.clean.survey.head, self.clean.survey
        if path in survey.last or path not in self.solver.grids or not self.method.gptq:
            return {}
        statistics = self._final_states(open_network)
        self.clean.network.load(path)
        return self.solver.gptq([path], None, [statistics])

    def block(self, index: int) -> dict[str, Quantized]:
        """Quantize a block stage by stage and advance both streams. One past the last: the head."""
        network, stages = self.clean.network, self.clean.survey.stages[index]
        inner, grids = index < len(network.blocks), self.solver.grids
        staged = {path for stage in stages for path in stage.layers}
        others = set(network.layers_in(network.blocks[index]) if inner else []) - staged
        solved = {path: self.alone(path) for path in sorted(others & grids.keys())}
        clean, drifted = self._keeping(stages)
        drifted = drifted.using(solved)
        narrow = inner and self.solver.dtype == mx.float16
        peaks = Peaks(network, network.blocks[index : index + 1]) if narrow else None
        if inner:
            clean.advance(index, peaks)
        solver = replace(self.solver, peaks=peaks and peaks.shared(self.solver.ranks.max))
        for stage in stages:
            if paths := [path for path in stage.layers if path in grids]:
                observer = Observer(clean, drifted, index, self.batches, solver.ranks)
                layers = self._stage(solver, observer, stage, paths)
                solved, drifted = solved | layers, drifted.using(layers)
                if stage.fold and (scales := layers[paths[0]].channel_scales) is not None:
                    shared = dict.fromkeys(stage.fold.sharers, scales)
                    solver = replace(solver, folded={**solver.folded, **shared})
            if stage.layers[0] in clean.settled:
                drifted = replace(drifted, settled=[*drifted.settled, stage.layers[0]])
        if inner:
            drifted.advance(index, peaks)
        if peaks and (peak := peaks.shared(solver.ranks.max).largest) > SAFE:
            raise Overflow(peak)
        return solved

    def alone(self, path: str) -> Quantized:
        """A layer that is rounded without statistics."""
        grid, layer = self.solver.grids[path], self.solver.network.layers[path]
        if stored := self.solver.ranges.get(path):
            return refit.nearest(layer, grid, stored)
        return by_runs(layer, grid, grid.round_alone if self.method.gptq else None)

    def drift(self, index: int) -> float:
        """The typical relative error of the stream after a block, on the held-back samples."""
        return relative_error(*(s.hidden(index, HELD_BACK) for s in (self.drifted, self.clean)))

    def _stage(self, solver: Solver, observer: Observer, stage: Stage, paths: list[str]) -> dict:
        fold, gptq = stage.fold, self.method.gptq
        if fold and not {*stage.layers, *fold.sharers} <= {*(solver.grids if gptq else paths)}:
            fold = None  # Every layer that reads the channels must take their scales.
        routed = solver.network.layers[paths[0]].is_routed
        if gptq:
            runs = (
                expert_statistics(observer, stage) if routed else map(observer.statistics, [stage])
            )
            return solver.gptq(paths, fold, runs)
        # The papers scale only the layers that follow a norm, unless scales can be stored.
        scalable = solver.format.stores_scales or (fold and fold.offset is not None)
        if not scalable or routed:
            return {path: self.alone(path) for path in paths}
        stream = getattr(observer, self.method.streams[0])
        return solver.search(paths, fold, *observer.inputs(stream, stage))

    def _final_states(self, open_network: Callable[[], Network]) -> Statistics:
        """The Hessian of the head's clean inputs. One pass, or 8 tokens a channel, is plenty."""
        own = [self.clean.tokens[batch] for batch in self.batches]
        texts = [tokens for tokens in own if isinstance(tokens, mx.array)]
        x = mx.zeros((1, self.clean.network.layers[self.clean.survey.head].shape[-1]))
        if texts:
            tokens = mx.concatenate(texts[: (len(texts) + 1) // 2])
            x = open_network().forward(batches(tokens, min(PASS_TOKENS, 8 * x.size))[0])
        counts = mx.array([x.size / x.shape[-1], sum(tokens.size for tokens in texts)])
        hessian, (seen, total) = self.solver.ranks.sum([gram(x.flatten(0, -2)), counts])
        # The tilt will change these inputs, and a tied head is an input too, whose Hessian is I.
        return Statistics(symmetric(hessian)[None], share=seen / total, damping=0.1)

    def _keeping(self, stages: list[Stage]) -> tuple[Stream, Stream]:
        """Both streams, keeping what enters and leaves a branch's last layer to compute it once."""
        count = sum(tokens.size for s in (self.clean, self.drifted) for tokens in s.tokens.values())
        room = KEPT_BYTES / (4 * count)  # In channels of both streams.
        keep: dict[str, list[str]] = {"settled": [], "drifted": [], "clean": []}
        for stage in stages:
            *experts, rows, n = (layer := self.clean.network.layers[stage.layers[0]]).shape
            if len(stage.layers) > 1 or rows != self.clean.survey.width:
                continue
            sizes = {"settled": rows * (stage is not stages[-1]), "drifted": n / 2}
            sizes["clean"] = n / 2 * (not stage.gain)
            # Of experts, the clean stream keeps only what it gets on the drifted routes.
            for name, size in ({"drifted": layer.active / rows} if experts else sizes).items():
                if 0 < size <= room:
                    keep[name].append(stage.layers[0])
                    room -= size
        self.clean.forget_kept()
        self.drifted.forget_kept()
        clean = replace(self.clean, keep=keep["clean"], settled=keep["settled"])
        return clean, replace(self.drifted, keep=keep["drifted"])
