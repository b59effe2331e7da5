"""Turn a stage's statistics into quantized layers: by the whole recipe, or by AWQ's search."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import mlx.core as mx

from ..formats.format import Format
from ..model.folds import Fold
from ..model.layers import Layer, Ranges
from ..model.network import Network
from ..model.peaks import Peaks
from ..quant import scales
from ..quant.chunks import ALL, Tensors, join, runs
from ..quant.gptq import Factor, factorize, round_weight
from ..quant.grids.grid import Grid
from ..quant.hadamard import signs
from ..quant.linalg import shrunk
from ..quant.quantized import Quantized, by_runs
from ..quant.two_sided import round_two_sided
from . import cancellation, refit
from .ranks import Ranks
from .statistics import Statistics

RUN = 2**26
"""Weights rounded at once, which takes 16 bytes each. A run costs a GPU two launches a column."""
RUN_ROWS = 16_384


@dataclass(frozen=True)
class _Problem:
    """Round each `target(path, batch, rows)`, (batch, rows, n), against Hessians (batch, n, n)."""

    target: Callable[[str, slice, slice], mx.array]
    hessian: mx.array
    damping: mx.array
    scales: mx.array | None
    """(batch, n)"""
    first_expert: int


@dataclass(frozen=True)
class Solver:
    network: Network
    grids: Mapping[str, Grid]
    format: Format
    dtype: mx.Dtype
    ranks: Ranks
    distinct_tokens: int
    """The calibration tokens that are not repeats. Fewer call for more damping."""
    thorough: bool
    output_hessians: Mapping[str, mx.array]
    """For the layers that are rounded two-sided."""
    ranges: Mapping[str, Ranges]
    """For the layers that must stay on the grid that the source has."""
    peaks: Peaks | None = None
    """Of the block's activations, if the checkpoint will compute in float16."""
    folded: Mapping[str, mx.array] = field(default_factory=dict)
    """The channel scales that an earlier stage has chosen for a layer's input."""

    def gptq(
        self, paths: list[str], fold: Fold | None, statistics: Iterable[Statistics]
    ) -> dict[str, Quantized]:
        """Cancel the drift, scale the channels, and round with error feedback."""
        parts: list[Mapping[str, Tensors]] = []
        chosen: list[mx.array] = []
        # Through `map`, statistics are freed once used: at 12,288 channels each is 0.6 GB.
        for problem in map(functools.partial(self._pose, paths, fold), statistics):
            chosen += [] if problem.scales is None else [problem.scales]
            batch, n, _ = problem.hessian.shape
            rows = sum(self.network.layers[path].shape[-2] for path in paths)
            for run in runs((batch, max(4 * rows, n), n), 2 * RUN):
                parts.append(self._round(paths, problem, run))
        solved, s = {}, mx.concatenate(chosen) if chosen else None
        if s is not None and (
            self.format.stores_scales or not self.network.layers[paths[0]].is_routed
        ):
            s = s[0]
        for path in paths:
            tensors = join(part[path] for part in parts)
            if not self.network.layers[path].is_routed:
                tensors = {name: x[0] for name, x in tensors.items()}
            solved[path] = Quantized(self.grids[path], tensors, s)
        return solved

    def search(
        self, paths: list[str], fold: Fold | None, hessian: mx.array, magnitude: mx.array
    ) -> dict[str, Quantized]:
        """AWQ's scale search, then nearest rounding."""
        pairs = [(self.network.layers[path], self.grids[path]) for path in paths]
        s = self._scales(
            paths[0], fold, functools.partial(scales.searched, hessian, magnitude, pairs)
        )
        return {path: by_runs(*pair, scales=s) for path, pair in zip(paths, pairs, strict=True)}

    def _pose(self, paths: list[str], fold: Fold | None, stats: Statistics) -> _Problem:
        layers, hessian, experts = self.network.layers, stats.hessian, stats.experts
        routed, n = layers[paths[0]].is_routed, hessian.shape[-1]
        # The channels for each token.
        load = n / (self.distinct_tokens * stats.share) + mx.zeros((len(hessian), 1))
        damping = 0.02 + 0.1 * load + stats.damping
        factor = cancellation.input_factor(stats, load)
        term = cancellation.stream_term(stats, layers[paths[0]], load)
        if routed and self.format.stores_scales:
            s = mx.ones((1, n))  # The format has one set for a whole stack.
        elif paths[0] in self.folded:
            s = self.folded[paths[0]]
        else:
            readers = [*paths, *(fold.sharers if fold else ())]
            weights = (x for p in readers for x in _runs_of(layers[p], experts if routed else None))
            # A trellis has no feedback within a ring, so the stream's loud channels need more.
            power = 3 / 16 if self.format.stores_scales and term is None else 1 / 8
            choose = functools.partial(scales.balanced, hessian, weights, 0.04 + 0.5 * load, power)
            s = self._scales(paths[0], fold, choose)
        if s is not None:
            # Random signs make the grid's Hadamard transform a randomized one.
            s = mx.broadcast_to(s * signs(n) if self.format.stores_scales else s, hessian.shape[:2])
            hessian = hessian / s[:, None] / s[..., None]
        # A writer's input is sparse, so fewer of its tokens count.
        hessian = shrunk(hessian, (0.6 if term is None else 2) * load)

        def target(path: str, batch: slice, rows: slice) -> mx.array:
            chosen = slice(experts.start + batch.start, experts.start + batch.stop)
            weight = layers[path].read(chosen)[:, rows] if routed else layers[path].read(rows)[None]
            weight = weight if factor is None else weight + weight @ factor[batch]
            weight = weight if term is None else weight + term[batch, rows]
            return weight if s is None else weight * s[batch, None]

        return _Problem(target, hessian, damping, s, experts.start)

    def _scales(self, path: str, fold: Fold | None, choose: Callable) -> mx.array | None:
        """The chosen scales as they can be stored or folded, or None if they can be neither."""
        if self.format.stores_scales:
            return choose(lambda values: values).astype(mx.float16).astype(mx.float32)
        if fold is None or self.ranges:
            return None
        s = choose(fold.pool)
        if self.peaks:
            s = fold.bounded(s, self.peaks.inputs[path], self.peaks.outputs[fold.producer])
        if fold.producer in self.grids and self.grids[fold.producer].bits == 8:
            # Rounding its scales again would cost an 8-bit layer more than its codes do.
            return 2 ** mx.round(mx.log2(s))
        return fold.storable(s, self.network.parameters(fold.producer), self.dtype)

    def _round(self, paths: list[str], problem: _Problem, batch: slice) -> dict[str, Tensors]:
        def read(path: str, rows: slice) -> mx.array:
            return problem.target(path, batch, rows)

        solved: dict[str, Tensors] = {}
        kinds = {path: (self.grids[path].group_size, self.grids[path].act_order) for path in paths}
        for size, act_order in sorted(set(kinds.values())):
            members = [path for path in paths if kinds[path] == (size, act_order)]
            hessian = self.grids[members[0]].hessian(problem.hessian[batch])
            factor = factorize(hessian, size, problem.damping[batch], act_order)
            for path in self.ranges.keys() & members:
                solved[path] = self._refit(path, factor, read, problem.first_expert + batch.start)
            solved |= self._round_layers([p for p in members if p not in self.ranges], factor, read)
        return solved

    def _round_layers(self, paths: list[str], factor: Factor, read: Callable) -> dict[str, Tensors]:
        solved: dict[str, Tensors] = {}
        stacks: dict[Grid, list[str]] = {}
        for path in paths:
            grid, outputs = self.grids[path], self.output_hessians.get(path)
            if outputs is None:
                stacks[grid] = [*stacks.get(grid, []), path]
                continue
            weight, batches = grid.basis(read(path, ALL)), min(max(len(outputs) // 32, 4), 16)
            tensors = round_two_sided(weight, outputs, factor, grid, self._trials, batches)
            solved[path] = self.ranks.first(tensors)
        # Layers with one input and one grid are rounded as one matrix.
        for grid, members in stacks.items():
            heights = [self.network.layers[path].shape[-2] for path in members]
            pieces = _stacked(members, heights, factor.order.size, read)
            tensors = join((self._round_rows(factor, grid, piece) for piece in pieces), 1)
            stops = itertools.accumulate(heights)
            for path, stop, height in zip(members, stops, heights, strict=True):
                solved[path] = {name: x[:, stop - height : stop] for name, x in tensors.items()}
        mx.eval(solved)
        return solved

    def _refit(self, path: str, factor: Factor, read: Callable, first: int) -> Tensors:
        stored, (batch, n), layer = self.ranges[path], factor.order.shape, self.network.layers[path]
        ranges = [
            x[first : first + batch] if layer.is_routed else x[None]
            for x in (stored.scales, stored.biases)
        ]
        parts = (
            refit.refit(read(path, rows), factor, self.grids[path], [x[:, rows] for x in ranges])
            for rows in runs((layer.shape[-2], batch * n), min(RUN, RUN_ROWS * n))
        )
        return join(parts, 1)

    def _round_rows(self, factor: Factor, grid: Grid, weight: mx.array) -> Tensors:
        work = functools.partial(round_weight, factor=factor, grid=grid, trials=self._trials)
        return self.ranks.by_rows(work, grid.basis(weight))

    @property
    def _trials(self) -> int:
        return 7 if self.thorough else 3


def _runs_of(layer: Layer, experts: slice | None) -> Iterator[mx.array]:
    """Some experts whole, or else all rows in runs: (batch, rows, n), lazily."""
    if experts:
        return map(layer.read, [experts])
    return (layer.read(rows).reshape(1, -1, layer.shape[-1]) for rows in runs(layer.shape))


def _stacked(paths: list[str], heights: list[int], n: int, read: Callable) -> Iterator[mx.array]:
    """Runs of rows of the layers, as if they were one above the other. A row has n values."""
    starts = [0, *itertools.accumulate(heights)]
    for run in runs((starts[-1], n), min(RUN, RUN_ROWS * n)):
        spans = zip(paths, starts, starts[1:], strict=False)
        pieces = [
            read(path, slice(max(run.start - low, 0), run.stop - low))
            for path, low, high in spans
            if low < run.stop and run.start < high
        ]
        yield mx.concatenate(pieces, 1)
