"""Any mlx-lm model as blocks and layers, run in float32 with one block in memory at a time."""

import functools
import statistics
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map, tree_unflatten
from mlx_lm.models.cache import make_prompt_cache

from ..errors import PolarError
from ..machine import on_cpu
from ..quant.chunks import Reader, Tensors, runs
from ..quant.grids.grid import Grid
from .intercept import intercept, replaced
from .kernels import substitutes
from .layers import Layer, kind_of
from .vision import Prompt, towers

PASS_TOKENS = 8192
"""Tokens in one `forward`, which reads every weight from disk."""
OnBlock = Callable[[int, Any], None]
"""Is shown each block's index and output, before the block is released."""


class Network:
    """Takes over a lazily loaded model. Weights are read on first use and dropped by `release`.

    A released weight is gone, so each pass over the model opens a new `Network`.
    """

    @on_cpu
    def __init__(self, model: nn.Module, own_floats: tuple[str, ...] = ()):
        """`own_floats` are the endings of tensors whose dtype is not the model's."""
        self.model = model
        self.name = getattr(model, "model_type", type(model).__module__.rpartition(".")[2])
        stored = {path: m for path, m in model.named_modules() if kind_of(m)}
        seeing = {p for p in stored if p.split(".")[0] in towers(model)}
        self.tower_layers = {path for path in seeing if kind_of(stored[path]) is nn.Linear}
        stored = {p: m for p, m in stored.items() if p in self.tower_layers or p not in seeing}
        rule = getattr(model, "quant_predicate", None) or (lambda path, module: True)
        self.rules = {path: path not in seeing and rule(path, m) for path, m in stored.items()}
        """What the model wants for each layer: True, False, or its own bits and group size."""
        self.dtypes = {name: p.dtype for name, p in tree_flatten(model.parameters())}
        """As stored."""
        floats = [t for n, t in self.dtypes.items() if not n.endswith(own_floats)]
        self.dtype = statistics.mode(
            [t for t in floats if mx.issubdtype(t, mx.floating)] or [mx.float16]
        )
        """The type of most of its floats, in which mlx-lm runs it."""
        self.layers = {path: Layer(stored[path]) for path in sorted(stored)}
        self.modules: dict[str, nn.Module] = dict(model.named_modules()) | self.layers
        for path, layer in self.layers.items():
            parent, _, name = path.rpartition(".")
            holder = functools.reduce(_child, parent.split("."), model) if parent else model
            holder[int(name) if isinstance(holder, list) else name] = layer
        model.set_dtype(mx.float32)
        paths = {id(module): path for path, module in self.modules.items()}
        self.blocks = [paths[id(block)] for block in model.layers]
        prefixes = tuple(f"{block}." for block in self.blocks)
        self.outer_layers = [p for p in self.layers if not (p.startswith(prefixes) or p in seeing)]
        """The embeddings, the head, and whatever else the language model has outside its blocks."""
        self.outer_tensors = [name for name in self.parameters() if not name.startswith(prefixes)]
        """The tensors outside the blocks, apart from the layers' weights."""
        self.kernels = substitutes(model)

    @functools.cached_property
    def size(self) -> int:
        """The number of weights."""
        others = sum(p.size for p in self.parameters().values())
        return others + sum(layer.size for layer in self.layers.values())

    @property
    def channels(self) -> float:
        """The widest input of a block's layers. An expert's counts more, as it sees few tokens."""
        layers = [self.layers[path] for block in self.blocks for path in self.layers_in(block)]
        return max((layer.shape[-1] * layer.size / layer.active for layer in layers), default=0)

    def layers_in(self, block: str) -> list[str]:
        return sorted(path for path in self.modules_in(block) if path in self.layers)

    def modules_in(self, block: str) -> dict[str, nn.Module]:
        named = self.modules[block].named_modules()
        return {f"{block}.{name}": module for name, module in named if name}

    def parameters(self, path: str = "") -> Tensors:
        """Every tensor under a module but the layers' weights, by full name."""
        prefix = path and f"{path}."
        return {prefix + name: p for name, p in tree_flatten(self.modules[path].parameters())}

    def tensors_in(self, block: str) -> list[str]:
        """The names of a block's layers and other tensors."""
        return [*self.layers_in(block), *self.parameters(block)]

    def tensor(self, name: str) -> mx.array:
        return functools.reduce(_child, name.split("."), self.model)

    def stored_dtype(self, name: str, dtype: mx.Dtype) -> mx.Dtype:
        """A tensor's type in a checkpoint of `dtype`. A model can ask to keep some as they are."""
        casts = getattr(self.model, "cast_predicate", None) or (lambda name: True)
        own = self.dtypes[name]
        return dtype if mx.issubdtype(own, mx.floating) and casts(name) else own

    def update(self, tensors: Tensors) -> None:
        if tensors:
            self.model.update(tree_unflatten(list(tensors.items())))

    def load(self, path: str, remember: bool = True) -> None:
        """Read a module's weights now: a GPU command that waits for the disk is killed."""
        mx.eval(self.parameters(path))
        for layer in self._layers_at(path):
            self.layers[layer].load(remember)

    def release(self, path: str, parameters: bool = True) -> None:
        """Let go of a module's layers' weights, and of its other tensors unless told not to."""
        if parameters:
            module = self.modules[path]
            module.update(tree_map(mx.zeros_like, module.parameters()))
        for layer in self._layers_at(path):
            self.layers[layer].release()

    def release_entry(self, entry: Tensors, but: str = "") -> set[str]:
        """Release the layers that made a `BlockInputs.entry`, and give their paths."""
        paths = {key.partition("#")[0] for key in entry}
        for path in paths - {but}:
            self.release(path, parameters=False)
        return paths

    def check_finite(self, names: Iterable[str]) -> None:
        """Refuse a NaN or an infinity in the named layers and tensors."""
        for name in names:
            if name in self.layers:
                self.load(name, remember=False)
                for rows in runs(self.layers[name].shape):
                    check_finite({f"{name}.weight": self.layers[name].read(rows)})
            else:
                check_finite({name: self.tensor(name)})

    def rounded(self, grids: Mapping[str, Grid]) -> Network:
        """Round these layers to the nearest codes, lazily."""

        def nearest(grid: Grid, weight: mx.array) -> mx.array:
            return grid.dequantize(grid.nearest(weight))

        for path, grid in grids.items():
            self.layers[path].change(functools.partial(nearest, grid.scalar))
        return self

    def using(self, weights: Mapping[str, Reader]) -> AbstractContextManager:
        """Build graphs with other weights in some layers."""
        return replaced((self.layers[path], "read", read) for path, read in weights.items())

    @functools.cached_property
    def route(self) -> list[str]:
        """The blocks and outer layers in the order of their calls."""
        route: list[str] = []

        def note(path: str, call: Callable, *args: Any, **kwargs: Any) -> Any:
            route.append(path)
            return call(*args, **kwargs)

        paths = [*self.outer_layers, *self.blocks]
        with intercept((self.modules[path], functools.partial(note, path)) for path in paths):
            logits = self._sketch()
        if route[-1] not in self.layers or self.layers[route[-1]].shape[0] != logits.shape[-1]:
            raise PolarError(
                f"{self.name} does not make its logits with a layer that can be quantized."
            )
        return route

    @property
    def head(self) -> str:
        """The path of the layer that makes the logits."""
        return self.route[-1]

    @property
    def shares_caches(self) -> bool:
        """Whether some blocks may read other blocks' keys and values out of the cache."""
        return len(make_prompt_cache(self.model)) < len(self.blocks)

    def check_tokens(self, tokens: mx.array) -> None:
        """MLX does not check an embedding's bounds."""
        rows = max(self.layers[path].shape[0] for path in self.outer_layers)
        if (top := tokens.max().item()) >= rows:
            raise PolarError(f"The tokenizer gives id {top}, but the model has only {rows} tokens.")

    def forward(
        self, tokens: mx.array | Prompt, on_block: OnBlock | None = None, cached: bool = True
    ) -> mx.array:
        """The model's own pass, tokens (batch, length) to the head's input (batch, length, n).

        It releases every weight but the head's. It has a cache only if the model may need one.
        """
        self.check_tokens(tokens.tokens if isinstance(tokens, Prompt) else tokens)
        ahead, hidden = self.route[::-1], []

        def visit(path: str, call: Callable, *args: Any, **kwargs: Any) -> Any:
            ahead.remove(path)
            if path == self.head and path not in ahead:
                hidden.append(args[0])
                return call(*args, **kwargs)
            self.load(path)
            output = call(*args, **kwargs)
            mx.eval(arrays_in(output))
            if on_block and path not in self.layers:
                on_block(self.blocks.index(path), output)
            if path not in ahead:
                self.release(path)
            return output

        cache = make_prompt_cache(self.model) if cached and self.shares_caches else None
        handlers = [(self.modules[path], functools.partial(visit, path)) for path in set(ahead)]
        with intercept(handlers), replaced(self.kernels):
            self.model(tokens, cache=cache)
        mx.eval(hidden)
        return hidden[0]

    def load_encoders(self) -> None:
        """Read the towers, and the embeddings among which their features go."""
        for path in [
            *towers(self.model),
            *(p for p in self.outer_layers if self.layers[p].is_embedding),
        ]:
            self.load(path, remember=False)

    def encode(self, prompt: Prompt) -> Prompt:
        """Run the towers on a prompt's images."""
        self.load_encoders()
        with replaced(self.kernels):
            return self.model.encode(prompt)

    def finish(self, raw: mx.array) -> mx.array:
        """What the model does to its head's output (tokens, vocabulary): a scale or a cap."""
        left = self.route.count(self.head)

        def head(call: Callable, x: mx.array) -> mx.array:
            nonlocal left
            left -= 1
            return call(x) if left else raw[None]

        with intercept([(self.layers[self.head], head)]):
            return self._sketch()[0]

    def logits(self, hidden: mx.array) -> mx.array:
        """The head's input (tokens, n) to logits (tokens, vocabulary)."""
        self.load(self.head)
        return self.finish(self.layers[self.head].project(hidden))

    def _sketch(self) -> mx.array:
        """Zeros stand in for the weights, which may have been released."""
        zeros = {p: mx.broadcast_to(0.0, x.shape).__getitem__ for p, x in self.layers.items()}
        with self.using(zeros):
            return sketch(self.model, self.name)

    def _layers_at(self, path: str) -> list[str]:
        return [path] if path in self.layers else self.layers_in(path)


def sketch(model: nn.Module, name: str, length: int = 1, cache: list | None = None) -> mx.array:
    """The graph of a pass. MLX is lazy: this checks shapes, and computes nothing."""
    try:
        # Some of mlx-vlm's models evaluate as they go, which would read every weight.
        with replaced((mx, call, lambda *arrays: None) for call in ("eval", "async_eval")):
            return model(mx.zeros((1, length), mx.int32), cache=cache or make_prompt_cache(model))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise PolarError(f"mlx-lm cannot run this {name} model: {error}.") from error


def batches(tokens: mx.array, limit: int) -> list[mx.array]:
    """Split samples (count, length) into batches of up to `limit` tokens, or of one sample."""
    step = max(1, limit // tokens.shape[1])
    return [tokens[start : start + step] for start in range(0, len(tokens), step)]


def check_finite(tensors: Tensors, advice: str = ". The model is damaged") -> None:
    for name, tensor in tensors.items():
        mx.eval(tensor)
        # Zero times anything but a finite number is NaN, and this is quicker than `isfinite`.
        if mx.isnan((tensor * 0).sum()):
            raise PolarError(f"{name} holds a NaN or an infinity{advice}.")


def arrays_in(tree: Any) -> list[mx.array]:
    """The arrays in a block's arguments or output. The first is the residual stream."""
    return [leaf for _, leaf in tree_flatten(tree) if isinstance(leaf, mx.array)]


def _child(holder: Any, name: str) -> Any:
    return holder[int(name) if isinstance(holder, list) else name]
