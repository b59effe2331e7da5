"""Turn a stage's statistics into quantized layers."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import mlx.core as mx

from ..model.folds import Fold
from ..model.network import Network
from ..quant import scales
from ..quant.chunks import ALL, Tensors, join, runs
from ..quant.feedback import Feedback, feedback, round_with_feedback
from ..quant.grids import Grid, Polar
from ..quant.hadamard import signs
from ..quant.linalg import ridge
from ..quant.quantized import Quantized, by_runs
from ..quant.two_sided import round_two_sided
from .statistics import Statistics
from .team import Team

_RUN = 2**26
"""Weights rounded at once, which takes 16 bytes each. A run costs a GPU two launches a column."""
_RUN_ROWS = 16_384


@dataclass(frozen=True)
class Solver:
    network: Network
    plan: Mapping[str, Grid]
    dtype: mx.Dtype
    team: Team
    contexts: int
    """How many of the calibration tokens are not repeats. Fewer call for more caution."""
    thorough: bool
    outputs: Callable[[str], mx.array | None]
    """A layer's output-side statistics, if it has any."""

    def cec(self, paths: list[str], fold: Fold | None, stats: Statistics) -> dict[str, Quantized]:
        """Cancel the drift, scale the channels, and round with error feedback.

        It empties `stats` as it goes: at 12,288 channels each matrix is 0.6 GB.
        """
        layers, n = self.network.layers, stats.hessian.shape[-1]
        scarcity, writes = n / self.contexts, stats.miss is not None
        damping = 0.04 + 0.5 * scarcity
        correction = stats.miss if writes else stats.cross
        stats.cross = stats.miss = None
        if correction is not None:
            # A layer's input says much about its own drift, and little about the stream's.
            caution = 0.4 + 12 * scarcity if writes else 0.02 + 2 * scarcity
            correction = ridge(correction, stats.hessian, caution)

        def target(path: str, rows: slice) -> mx.array:
            weight = layers[path].read(rows)
            if correction is not None:
                weight = weight + (correction[rows] if writes else weight @ correction)
            return weight if s is None else weight * s

        weights = [layers[path] for path in paths]
        s = self._scales(
            paths, fold, lambda pool: scales.balanced(stats.hessian, weights, damping, pool)
        )
        if s is not None:
            if isinstance(self.plan[paths[0]], Polar):
                s = s * signs(n)  # Free, and no structure in the weights survives it.
            stats.hessian = stats.hessian / s / s[:, None]
            mx.eval(stats.hessian)

        solved: dict[str, Tensors] = {}
        for size in sorted({self.plan[path].group_size for path in paths}):
            members = [path for path in paths if self.plan[path].group_size == size]
            plan = self._feedback(stats.hessian[None], self.plan[members[0]], damping)
            solved |= self._round(members, plan, target)
        return {path: Quantized(self.plan[path], solved[path], s) for path in paths}

    def search(
        self, paths: list[str], fold: Fold | None, stats: Statistics
    ) -> dict[str, Quantized]:
        """AWQ's scale search, then nearest rounding."""
        pairs = [(self.network.layers[path], self.plan[path]) for path in paths]
        choose = functools.partial(scales.searched, stats.hessian, stats.magnitude, pairs)
        s = self._scales(paths, fold, choose)
        return {path: by_runs(*pair, scales=s) for path, pair in zip(paths, pairs, strict=True)}

    def experts(self, paths: list[str], hessians: Iterable[tuple[slice, mx.array]]) -> dict:
        """Round stacks of experts with error feedback, as many at once as memory allows."""
        _, rows, n = self.network.layers[paths[0]].shape
        parts: dict[str, list[Tensors]] = {path: [] for path in paths}
        for observed, hessian in hessians:
            for run in runs((len(hessian), max(rows, n), n), _RUN // 2):
                chosen = slice(observed.start + run.start, observed.start + run.stop)
                plan_for = functools.cache(lambda grid: self._feedback(hessian[run], grid, 0.1))
                for path in paths:
                    grid, weight = self.plan[path], self.network.layers[path].read(chosen)
                    parts[path].append(self._rows(plan_for(grid), grid, weight))
                    mx.eval(parts[path])
        return {path: Quantized(self.plan[path], join(parts[path])) for path in paths}

    def can_scale(self, paths: list[str], fold: Fold | None) -> bool:
        """Channel scales must be folded, except in the Polar format, which stores them."""
        return fold is not None or isinstance(self.plan[paths[0]], Polar)

    def _scales(self, paths: list[str], fold: Fold | None, choose: Callable) -> mx.array | None:
        """The chosen scales as they can be stored or folded, or None if they can be neither."""
        if not self.can_scale(paths, fold):
            return None
        if fold is None or isinstance(self.plan[paths[0]], Polar):
            return choose(lambda values: values).astype(mx.float16).astype(mx.float32)
        s = choose(fold.pool)
        if fold.producer in self.plan and self.plan[fold.producer].bits == 8:
            # Rounding its scales again would cost an 8-bit layer more than its codes do.
            return 2 ** mx.round(mx.log2(s))
        return fold.storable(s, self.network.parameters(fold.producer), self.dtype)

    def _feedback(self, hessian: mx.array, grid: Grid, damping: float) -> Feedback:
        if isinstance(grid, Polar):  # For other grids this would only cost a transposed copy.
            hessian = grid.basis(grid.basis(hessian).swapaxes(1, 2))
        return feedback(hessian, grid.group_size, damping)

    def _round(self, paths: list[str], plan: Feedback, target: Callable) -> dict[str, Tensors]:
        solved: dict[str, Tensors] = {}
        stacks: dict[Grid, list[str]] = {}
        for path in paths:
            grid, outputs = self.plan[path], self.outputs(path)
            if outputs is None:
                stacks[grid] = [*stacks.get(grid, []), path]
                continue
            rows = functools.partial(self._matrix, plan, grid)
            batches = 16 if self.thorough else 8
            solved[path] = round_two_sided(target(path, ALL), outputs, grid, rows, batches)
        # Layers with one input and one grid are rounded as one matrix.
        for grid, members in stacks.items():
            heights = [self.network.layers[path].shape[0] for path in members]
            pieces = _stacked(members, heights, plan.order.shape[1], target)
            tensors = join(self._matrix(plan, grid, piece) for piece in pieces)
            for path, stop, height in zip(
                members, itertools.accumulate(heights), heights, strict=True
            ):
                solved[path] = {name: x[stop - height : stop] for name, x in tensors.items()}
        mx.eval(solved)
        return solved

    def _matrix(self, plan: Feedback, grid: Grid, weight: mx.array) -> Tensors:
        return {name: x[0] for name, x in self._rows(plan, grid, weight[None]).items()}

    def _rows(self, plan: Feedback, grid: Grid, weight: mx.array) -> Tensors:
        trials = 7 if self.thorough else 3
        work = functools.partial(round_with_feedback, plan=plan, grid=grid, trials=trials)
        return self.team.by_rows(work, grid.basis(weight))


def _stacked(paths: list[str], heights: list[int], n: int, read: Callable) -> Iterator[mx.array]:
    """Runs of rows of the layers, as if they were one above the other."""
    starts = [0, *itertools.accumulate(heights)]
    for run in runs((starts[-1], n), min(_RUN, _RUN_ROWS * n)):
        spans = zip(paths, starts, starts[1:], strict=False)
        yield mx.concatenate(
            [
                read(path, slice(max(run.start - low, 0), run.stop - low))
                for path, low, high in spans
                if low < run.stop and run.start < high
            ]
        )
