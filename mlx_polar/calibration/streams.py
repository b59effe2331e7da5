"""A residual stream over the calibration tokens, kept on disk and advanced a block at a time."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from ..model.blocks import BlockInputs, enter, refill, run_block, stream_of
from ..model.intercept import Handler, intercept
from ..model.network import Network, arrays_in
from ..model.survey import Survey
from ..model.wiring import silence
from ..quant.chunks import Reader, remembered
from ..quant.quantized import Quantized

BATCH_TOKENS = 2048


@dataclass(frozen=True)
class Stream:
    """The state of each batch before each block, in one file. Memory holds one batch."""

    folder: Path
    network: Network
    survey: Survey
    tokens: Mapping[int, mx.array]
    weights: Mapping[str, Reader] = field(default_factory=dict)
    """What this stream uses instead of the network's own weights."""
    keep: Sequence[str] = ()
    """The layers whose inputs are stored once seen, so that later stages start from there."""

    def using(self, layers: Mapping[str, Quantized]) -> "Stream":
        """The same stream, through these quantized layers too."""
        shapes = {path: self.network.layers[path].shape for path in layers}
        readers = {path: remembered(layer.read, shapes[path]) for path, layer in layers.items()}
        return replace(self, weights={**self.weights, **readers})

    def enter(self) -> None:
        """Run and store what precedes the first block."""
        self.folder.mkdir(exist_ok=True)
        for batch, tokens in self.tokens.items():
            with self.network.using(self.weights):
                entry = enter(self.network, tokens)
            mx.save_safetensors(self.entry_file(batch), entry)

    def inputs(self, index: int, batch: int, hidden: mx.array | None = None) -> BlockInputs:
        """What precedes block `index`, with `hidden` in place of the stream if given."""
        if hidden is None and index:
            hidden = self.hidden(index - 1, batch)

        def output(earlier: int) -> Any:
            template = self.survey.outputs[earlier]
            count = len(arrays_in(template))
            sides = mx.load(self._file(f"sides{earlier}", batch)) if count > 1 else {}
            return refill(template, [hidden, *(sides[str(i)] for i in range(1, count))])

        return BlockInputs(self.tokens[batch], mx.load(self.entry_file(batch)), output)

    def hidden(self, index: int, batch: int) -> mx.array:
        """The stream after block `index`."""
        return self._read(f"hidden{index}", batch)

    def run(
        self,
        index: int,
        batch: int,
        watched: Iterable[str] = (),
        silent: Iterable[str] = (),
        hidden: mx.array | None = None,
    ) -> tuple[Any, dict[str, tuple]]:
        """A block's lazy output, and the arguments of the watched layers."""
        kept, seen = {p for p in self.keep if self._file(f"input-{p}", batch).exists()}, {}
        known = {path: self._read(f"input-{path}", batch) for path in kept}

        def handler(path: str) -> Handler:
            def watch(call: Callable, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
                seen[path] = (known.get(path, copy.copy(x)), *args)
                return call(*seen[path], **kwargs)

            return watch

        layers = self.network.layers
        handlers = [(layers[path], handler(path)) for path in {*watched, *known}]
        handlers += [(layers[path], silence) for path in silent]
        with self.network.using(self.weights), intercept(handlers):
            output = run_block(self.network, index, self.inputs(index, batch, hidden))
        for path in sorted({*self.keep}.intersection(watched) - kept):
            self._write(f"input-{path}", batch, seen[path][0])
        return output, seen

    def advance(self, index: int) -> None:
        """Run block `index` on every batch and store its output."""
        for batch in self.tokens:
            output, _ = self.run(index, batch, self.keep)
            mx.eval(arrays_in(output))
            self._write(f"hidden{index}", batch, stream_of(output))
            if sides := {str(i): x for i, x in enumerate(arrays_in(output)) if i}:
                mx.save_safetensors(self._file(f"sides{index}", batch), sides)

    def gradient(self, batch: int) -> mx.array:
        """Where a backward pass has got to."""
        return self._read("gradient", batch)

    def store_gradient(self, batch: int, gradient: mx.array) -> None:
        self._write("gradient", batch, gradient)

    def forget(self, index: int) -> None:
        """Delete the stream after block `index`."""
        for batch in self.tokens:
            self._file(f"hidden{index}", batch).unlink(missing_ok=True)

    def forget_inputs(self) -> None:
        for file in self.folder.glob("input-*"):
            file.unlink()

    def entry_file(self, batch: int) -> Path:
        return self._file("entry", batch)

    def _read(self, name: str, batch: int) -> mx.array:
        value = mx.load(self._file(name, batch))["value"]
        mx.eval(value)
        return value

    def _write(self, name: str, batch: int, value: mx.array) -> None:
        mx.eval(value)
        mx.save_safetensors(self._file(name, batch), {"value": value})

    def _file(self, name: str, batch: int) -> Path:
        return self.folder / f"{name}-{batch}.safetensors"
