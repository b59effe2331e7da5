"""A residual stream over the calibration tokens, kept on disk and advanced a block at a time."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx

from ..checkpoint.workspace import Workspace
from ..model.blocks import BlockInputs, enter, refill, run_block
from ..model.intercept import intercept
from ..model.network import Network, arrays_in
from ..model.peaks import Peaks
from ..model.survey import Survey
from ..model.vision import Prompt
from ..model.wiring import silence
from ..quant.chunks import Reader, Tensors, remembered
from ..quant.quantized import Quantized

BATCH_TOKENS = 2048


@dataclass(frozen=True)
class Stream:
    """The state of each batch before each block, in one file. Memory holds one batch."""

    work: Workspace
    network: Network
    survey: Survey
    tokens: Mapping[int, mx.array | Prompt]
    weights: Mapping[str, Reader] = field(default_factory=dict)
    """What this stream uses instead of the network's own weights."""
    keep: Sequence[str] = ()
    """The layers whose inputs are stored once seen, so that later stages start from there."""
    settled: Sequence[str] = ()
    """The layers that will not change again, whose outputs are stored likewise."""

    def using(self, layers: Mapping[str, Quantized]) -> Stream:
        """The same stream, through these quantized layers too."""
        shapes = {path: self.network.layers[path].shape for path in layers}
        readers = {path: remembered(layer.read, shapes[path]) for path, layer in layers.items()}
        return replace(self, weights={**self.weights, **readers})

    def enter(self) -> None:
        """Run and store what precedes the first block."""
        for batch, tokens in self.tokens.items():
            with self.network.using(self.weights):
                entry = enter(self.network, tokens)
            self.work.save(f"entry-{batch}", entry)

    def inputs(self, index: int, batch: int, hidden: mx.array | None = None) -> BlockInputs:
        """What precedes block `index`, with `hidden` in place of the stream if given."""
        if hidden is None and index:
            hidden = self.hidden(index - 1, batch)

        def output(earlier: int) -> Any:
            template = self.survey.outputs[earlier]
            count = len(arrays_in(template))
            sides = self._read(f"sides{earlier}", batch) if count > 1 else {}
            return refill(template, [hidden, *(sides[str(i)] for i in range(1, count))])

        return BlockInputs(self.tokens[batch], self._read("entry", batch), output)

    def hidden(self, index: int, batch: int) -> mx.array:
        """The stream after block `index`."""
        return self._read(f"hidden{index}", batch)["0"]

    def run(
        self,
        index: int,
        batch: int,
        watched: Iterable[str] = (),
        silent: Iterable[str] = (),
        hidden: mx.array | None = None,
    ) -> tuple[Any, dict[str, tuple]]:
        """A block's lazy output, and the arguments of the watched layers."""
        settled, seen, made = {*self.settled} - {*silent}, {}, {}
        outputs = self._kept("output", settled, batch)
        inputs = self._kept("input", {*self.keep} - ({*silent, *outputs} - {*watched}), batch)

        def watch(path: str, call: Callable, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
            seen[path] = (inputs.get(path, copy.copy(x)), *args)
            made[path] = outputs.get(path, call(*seen[path], **kwargs))
            return copy.copy(made[path])

        layers, paths = self.network.layers, {*watched, *inputs, *settled}
        handlers: list = [(layers[path], functools.partial(watch, path)) for path in paths]
        handlers += [(layers[path], silence) for path in silent]
        with self.network.using(self.weights), intercept(handlers):
            output = run_block(self.network, index, self.inputs(index, batch, hidden))
        for path in sorted({*self.keep}.intersection(watched) - {*inputs}):
            self.work.save(f"kept-input-{path}-{batch}", {"0": seen[path][0]}, lasting=False)
        for path in sorted(settled - {*outputs}):
            self.work.save(f"kept-output-{path}-{batch}", {"0": made[path]}, lasting=False)
        return output, seen

    def advance(self, index: int, peaks: Peaks | None = None) -> None:
        """Run block `index` on every batch and store its output. `peaks` watches."""
        for batch in self.tokens:
            with peaks.watching() if peaks else contextlib.nullcontext():
                output, _ = self.run(index, batch, {*self.keep} - {*self.weights})
                mx.eval(arrays := arrays_in(output))
            self.work.save(f"hidden{index}-{batch}", {"0": arrays[0]})
            if sides := {str(i): x for i, x in enumerate(arrays) if i}:
                self.work.save(f"sides{index}-{batch}", sides)

    def intact(self, index: int) -> bool:
        """Whether all is there that block `index` starts from."""
        sides = [f"sides{i}" for i in range(index) if len(arrays_in(self.survey.outputs[i])) > 1]
        names = ["entry", *sides, *[f"hidden{index - 1}"] * (index > 0)]
        return all(self.work.has(f"{name}-{batch}") for name in names for batch in self.tokens)

    def gradient(self, batch: int) -> mx.array:
        """Where a backward pass has got to."""
        return self._read("gradient", batch)["0"]

    def store_gradient(self, batch: int, gradient: mx.array) -> None:
        self.work.save(f"gradient-{batch}", {"0": gradient}, lasting=False)

    def forget(self, index: int) -> None:
        """Delete the stream after block `index`."""
        self.work.remove(f"hidden{index}-*")

    def forget_kept(self) -> None:
        self.work.remove("kept-*")

    def _kept(self, side: str, paths: Iterable[str], batch: int) -> Tensors:
        names = {path: f"kept-{side}-{path}" for path in paths}
        found = (path for path in names if self.work.file(f"{names[path]}-{batch}").exists())
        return {path: self._read(names[path], batch)["0"] for path in found}

    def _read(self, name: str, batch: int) -> Tensors:
        return self.work.load(f"{name}-{batch}")
