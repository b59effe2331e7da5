"""Find how a block is wired by probing it, so that no architecture needs a table."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .blocks import Run, stream_of
from .folds import Fold
from .intercept import Handler, intercept
from .network import Network, arrays_in

TOLERANCE = 1e-3


@dataclass(frozen=True)
class Stage:
    """The layers that read one input."""

    layers: tuple[str, ...]
    gain: float = 0.0
    """If the stage is one layer whose output is added to the residual stream, the factor on it.

    For experts it is the mean sum of a token's routing weights.
    """
    fold: Fold | None = None

    def moved(self, old: str, new: str) -> Stage:
        """The same stage in another block."""

        def move(*paths: str) -> tuple[str, ...]:
            return tuple(new + path.removeprefix(old) for path in paths)

        if fold := self.fold:
            fold = dataclasses.replace(
                fold, producer=move(fold.producer)[0], sharers=move(*fold.sharers)
            )
        return Stage(move(*self.layers), self.gain, fold)


@dataclass(frozen=True)
class Call:
    path: str
    input: mx.array
    output: Any


def silence(call: Callable, *args: Any, **kwargs: Any) -> mx.array:
    """A handler that gives zeros, so that nothing which only feeds the layer is computed."""
    return mx.zeros(call(*args, **kwargs).shape)


def agree(found: mx.array, expected: mx.array, size: mx.array | None = None) -> bool:
    """Whether two arrays are equal, token by token, up to float32's noise on `size`."""
    if found.shape != expected.shape:
        return False
    found, expected = mx.atleast_1d(found.astype(mx.float32), expected.astype(mx.float32))
    norm = functools.partial(mx.linalg.norm, axis=-1)
    allowed = TOLERANCE * norm(expected if size is None else size) + 1e-6 * norm(expected)
    return bool((norm(found - expected) <= allowed).all())


def among(x: mx.array, rows: mx.array) -> bool:
    """Whether the first token of x is one of these. Experts get their tokens in another order."""
    token = x.reshape(-1, x.shape[-1])[0]
    return rows.shape[-1] == token.size and bool((rows == token).all(-1).any())


class Probe:
    """Experiments on one block, which `run` calls on a few tokens."""

    def __init__(self, network: Network, modules: dict[str, nn.Module], run: Run):
        self.network, self.run = network, run
        self.modules = {path: m for path, m in modules.items() if _has_weight(network, path, m)}
        self.calls: list[Call] = []
        self.output = self._with(
            {path: functools.partial(self._record, path) for path in self.modules}
        )
        mx.eval(arrays_in(self.output), [(call.input, call.output) for call in self.calls])

    def stages(self, guess: Sequence[Stage] = ()) -> list[Stage]:
        """The block's stages in order, with the folds of `guess` if they hold here too.

        A layer that is not called exactly once is in no stage.
        """
        paths = [call.path for call in self.calls]
        groups: list[list[Call]] = []
        for call in self.calls:
            layer = self.network.layers.get(call.path)
            if layer is None or layer.is_embedding or layer.is_per_head:
                continue
            if paths.count(call.path) == 1:
                same = (g for g in groups if self._same_input(g[0], call))
                if (group := next(same, None)) is None:
                    groups.append(group := [])
                group.append(call)
        stages = []
        for position, group in enumerate(groups):
            silent = [call.path for rest in groups[position + 1 :] for call in rest]
            stages.append(Stage(tuple(call.path for call in group), self._gain(group, silent)))
        folds = {stage.layers: stage.fold for stage in guess}
        guessed = [dataclasses.replace(stage, fold=folds.get(stage.layers)) for stage in stages]
        if guess and self._holds(guessed):
            return guessed
        for position, (stage, group) in enumerate(zip(stages, groups, strict=True)):
            later = [call for rest in groups[position + 1 :] for call in rest]
            sharers = tuple(call.path for call in later if among(call.input, group[0].input))
            found = (dataclasses.replace(fold, sharers=sharers) for fold in self._folds(group[0]))
            trials = (dataclasses.replace(stage, fold=fold) for fold in found)
            sound = (trial for trial in trials if self._holds([*stages[:position], trial]))
            stages[position] = next(sound, stage)
        return stages

    def _holds(self, stages: Iterable[Stage]) -> bool:
        """Whether the block computes the same after random scales go through the stages' folds."""
        handlers: dict[str, Handler] = {}
        tensors: dict[str, mx.array] = {}
        folds = [(stage, stage.fold) for stage in stages if stage.fold]
        for _, fold in folds:
            tensors |= self.network.parameters(fold.producer)
            if fold.producer in self.network.layers:
                tensors[f"{fold.producer}.weight"] = self.network.layers[fold.producer].weight
        own = dict(tensors)
        for stage, fold in folds:
            scales = fold.pool(2 ** _noise(fold.rows.shape))
            tensors |= fold.apply(scales, tensors)
            for path in stage.layers + fold.sharers:
                handlers[path] = lambda call, x, *args, s=scales, **kw: call(x * s, *args, **kw)
        weights = {
            path: tensors.pop(f"{path}.weight").__getitem__
            for path in self.network.layers.keys() & {fold.producer for _, fold in folds}
        }
        try:
            self.network.update(tensors)
            with self.network.using(weights):
                output = self._with(handlers)
        finally:
            self.network.update({name: own[name] for name in tensors})
        return all(map(agree, arrays_in(output), arrays_in(self.output), strict=True))

    def _with(self, handlers: dict[str, Handler]) -> Any:
        with intercept((self.modules[path], handler) for path, handler in handlers.items()):
            return self.run()

    def _record(self, path: str, call: Callable, *args: Any, **kwargs: Any) -> Any:
        x = copy.copy(arrays_in((args, kwargs))[0])
        output = call(*args, **kwargs)
        self.calls.append(Call(path, x, copy.copy(output)))
        return output

    def _same_input(self, one: Call, other: Call) -> bool:
        first, second = (self.network.layers[call.path] for call in (one, other))
        alike = first.shape[:-2] == second.shape[:-2]
        return alike and bool(mx.array_equal(one.input, other.input))

    def _gain(self, group: list[Call], later: list[str]) -> float:
        """Nudge the layer's output with the later layers silent, and see if the stream follows."""
        call = group[0]
        routed, stream = self.network.layers[call.path].is_routed, stream_of(self.output)
        fits = (
            call.output.shape[-1] == stream.shape[-1]
            if routed
            else call.output.shape == stream.shape
        )
        if len(group) > 1 or not fits:
            return 0.0
        quiet: dict[str, Handler] = dict.fromkeys(later, silence)
        base = stream_of(self._with(quiet))
        if routed:  # A token moves by the sum of its routing weights, which need not be constant.
            nudge = _noise(base.shape[-1:]) * base.square().mean().sqrt()
            moved = (
                stream_of(self._with(quiet | {call.path: lambda *_, **__: call.output + nudge}))
                - base
            )
            gains = (moved @ nudge / nudge.square().sum())[..., None]
            return (
                gains.mean().item()
                if gains.mean() > 0.01 and agree(moved, gains * nudge, nudge)
                else 0.0
            )
        nudge = _noise(base.shape) * base.square().mean(-1, keepdims=True).sqrt()
        moved = stream_of(self._with(quiet | {call.path: lambda *_: call.output + nudge})) - base
        gain = ((moved * nudge).sum() / nudge.square().sum()).item()
        return gain if abs(gain) > 0.01 and agree(moved, gain * nudge) else 0.0

    def _folds(self, reader: Call) -> Iterator[Fold]:
        """Mark each earlier module's outputs with distinct factors, and look for them in turn."""
        routed = self.network.layers[reader.path].is_routed
        x = reader.input.reshape(-1, reader.input.shape[-1])
        before = self.calls[: [call.path for call in self.calls].index(reader.path)]
        for call in reversed(before):
            linear = call.path in self.network.layers
            if not isinstance(call.output, mx.array) or not call.output.ndim:
                continue
            width = call.output.shape[-1]
            # Only a stack's own rows can take a scale for each expert.
            shape = self.modules[call.path].weight.shape
            if len(shape) != 1 + linear + routed or routed > linear or shape[routed] != width:
                continue
            for count in _spans(width, x.shape[-1], linear):
                marks = 1 + mx.maximum(mx.arange(count - width, count) + 1, 0) / count
                seen = self._input_when(reader.path, call.path, call.output * marks)
                factor = (seen.reshape(x.shape) * x).sum(0) / x.square().sum(0)
                rows = mx.round((factor - 1) * count - 1).astype(mx.int32) + width - count
                wanted = mx.repeat(mx.arange(width - count, width), x.shape[-1] // count)
                if mx.array_equal(mx.sort(rows), wanted):
                    offsets = [None] if linear else [0.0, 1.0]
                    yield from (Fold(call.path, rows, width, offset) for offset in offsets)

    def _input_when(self, reader: str, producer: str, output: mx.array) -> mx.array:
        seen = []

        def watch(call: Callable, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
            seen.append(copy.copy(x))
            return call(x, *args, **kwargs)

        self._with({producer: lambda *args, **kwargs: output, reader: watch})
        return seen[0]


def _has_weight(network: Network, path: str, module: nn.Module) -> bool:
    return path in network.layers or isinstance(module.get("weight"), mx.array)


def _spans(width: int, channels: int, linear: bool) -> list[int]:
    """How many of a producer's last outputs may feed the channels: all, or a fused layer's part."""
    counts = [width, width // 2, (width - channels) // 2] if linear else [width]
    return [count for count in counts if count > 0 and channels % count == 0]


def _noise(shape: tuple[int, ...]) -> mx.array:
    return mx.random.uniform(-1, 1, shape, key=mx.random.key(0))
