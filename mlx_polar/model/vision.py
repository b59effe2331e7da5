"""An mlx-vlm model behind mlx-lm's interface, with a prompt's images encoded ahead of time."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten
lazy from mlx_vlm.models.base import InputEmbeddingsFeatures
lazy from mlx_vlm.models.cache import make_prompt_cache

from ..quant.chunks import Tensors
from .intercept import intercept, replaced

TEXT = "language_model"
"""Every other child of an mlx-vlm model is a tower or a projector."""
_IMAGE_TOKENS = "image_tokens"


@dataclass(frozen=True)
class Prompt:
    """A sample with images."""

    tokens: mx.array
    """(1, length)"""
    inputs: Tensors
    """What else the processor gave: pixels, grids and token types."""
    answer: int
    """The place of the answer's first token."""
    features: Tensors = field(default_factory=dict)
    """What `encode` made of it."""

    @property
    def size(self) -> int:
        return self.tokens.size

    def continued(self, answer: list[int]) -> Prompt:
        """The prompt with more tokens of text, to be encoded again."""
        pad = [(0, 0), (0, len(answer))]
        inputs = {
            name: mx.pad(x, pad) if x.shape == self.tokens.shape else x
            for name, x in self.inputs.items()
        }
        tokens = mx.concatenate([self.tokens, mx.array([answer], self.tokens.dtype)], 1)
        return Prompt(tokens, inputs, self.answer)


@dataclass(frozen=True)
class ImageProbe:
    prompt: Prompt
    rows: mx.array
    """Its `image_rows`."""
    writers: list[str]
    """The towers' linear layers whose outputs are among those rows."""


class VisionLanguage(nn.Module):
    """Is mixed into an mlx-vlm model's class. A call takes tokens or an encoded `Prompt`."""

    def __call__(self, x: mx.array | Prompt, cache: Any = None) -> mx.array:
        if isinstance(x, Prompt) or cache is None:
            self._restart()
        if not isinstance(x, Prompt):
            return self[TEXT](x, cache=cache).logits
        features = {name: self._in_stream(name, value) for name, value in x.features.items()}
        text = self.get_input_embeddings(x.tokens, None).inputs_embeds
        images = features.pop(_IMAGE_TOKENS)
        features["inputs_embeds"] = mx.where(images, features["inputs_embeds"], text).astype(
            text.dtype
        )
        known = InputEmbeddingsFeatures(**features)
        inputs = {name: mx.zeros(1) if "pixel" in name else v for name, v in x.inputs.items()}
        with replaced([(type(self), "get_input_embeddings", lambda *args, **kwargs: known)]):
            return super().__call__(x.tokens, mask=None, cache=cache, **inputs).logits

    @property
    def layers(self) -> list:
        """Idefics2's own property is broken."""
        return self[TEXT].layers

    def make_cache(self) -> list:
        self._restart()
        return make_prompt_cache(self[TEXT])

    def encode(self, prompt: Prompt) -> Prompt:
        """Run the towers."""
        found = self.get_input_embeddings(prompt.tokens, **prompt.inputs).to_dict()
        features = {
            name: mx.stack(value) if isinstance(value, list) else value
            for name, value in found.items()
            if value is not None
        }
        text = self.get_input_embeddings(prompt.tokens, None).inputs_embeds
        features[_IMAGE_TOKENS] = (features["inputs_embeds"] != text).any(-1, keepdims=True)
        mx.eval(features)
        return Prompt(prompt.tokens, prompt.inputs, prompt.answer, features)

    def change_features(self, change: Callable[[mx.array], mx.array]) -> None:
        """Take prompts that were encoded before the stream's basis was changed."""
        self._change = change

    def tie(self, head: str, embedding: str) -> None:
        """Use the embedding in place of a head that mlx-vlm overwrites with it at each load."""
        parent, _, name = embedding.rpartition(".")
        holder = dict(self.named_modules())[parent]
        self.update_modules(tree_unflatten([(head, _Tied(lambda: holder[name]))]))
        self._copies = {embedding: head}.items()

    def _restart(self) -> None:
        """Qwen's models would reuse the positions of the last prompt."""
        self[TEXT]._position_ids = self[TEXT]._rope_deltas = None

    def _in_stream(self, name: str, value: mx.array) -> mx.array:
        change = getattr(self, "_change", None)
        return change(value) if change and name.endswith("_embeds") else value


class _Tied(nn.Module):
    def __init__(self, embedding: Callable[[], nn.Module]):
        super().__init__()
        self.embedding = embedding

    def __call__(self, x: mx.array) -> mx.array:
        return self.embedding().as_linear(x)


def copies(model: nn.Module) -> dict[str, str]:
    """The layers that must be written a second time, and under which path."""
    return dict(getattr(model, "_copies", ()))


def adapt(model: nn.Module) -> nn.Module:
    own: type = type(model)
    object.__setattr__(model, "__class__", _mixed(own))
    return model


def towers(model: nn.Module) -> dict[str, nn.Module]:
    """The towers and projectors, by name."""
    children = model.items() if isinstance(model, VisionLanguage) else ()
    return {name: m for name, m in children if name != TEXT and isinstance(m, nn.Module)}


def image_rows(prompt: Prompt) -> mx.array:
    """All that an encoded prompt's images write to the residual stream, as rows (count, n)."""
    embeds, mask = prompt.features["inputs_embeds"], prompt.features[_IMAGE_TOKENS]
    places = mx.array([i for i, is_image in enumerate(mask.flatten().tolist()) if is_image])
    if not places.size:
        raise ValueError("the prompt has no place for it")
    deeper = [x for name, x in prompt.features.items() if name.endswith("visual_embeds")]
    return mx.concatenate([embeds[0, places], *(x.flatten(0, -2) for x in deeper)])


def probe(model: nn.Module, prompt: Prompt) -> ImageProbe:
    outputs: Tensors = {}

    def record(path: str, call: Callable, x: mx.array) -> mx.array:
        outputs[path] = copy.copy(y := call(x))
        return y

    width = model.get_input_embeddings(prompt.tokens[:, :1], None).inputs_embeds.shape[-1]
    layers = [
        (module, functools.partial(record, path))
        for name, tower in towers(model).items()
        for inner, module in tower.named_modules()
        if getattr(module, "kind", None) is nn.Linear and module.shape[0] == width
        for path in [f"{name}.{inner}".rstrip(".")]
    ]
    with intercept(layers):
        rows = image_rows(model.encode(prompt))
    units = _unit(rows)
    firsts = {path: _unit(y.reshape(-1, width)[0]) for path, y in outputs.items()}
    return ImageProbe(
        prompt, rows, sorted(p for p, y in firsts.items() if (units @ y).max() > 1 - 1e-4)
    )


def remembering(model: nn.Module) -> Any:
    """A context in which each tower runs once, for one prompt that is encoded twice."""
    memory: dict[tuple, Any] = {}

    def once(name: str, call: Callable, *args: Any, **kwargs: Any) -> Any:
        arrays = [x for _, x in tree_flatten([args, kwargs]) if isinstance(x, mx.array)]
        key = (name, *((x.shape, x.sum().item()) for x in arrays))
        if key not in memory:
            memory[key] = call(*args, **kwargs)
        return memory[key]

    return intercept((m, functools.partial(once, name)) for name, m in towers(model).items())


@functools.cache
def _mixed(cls: type) -> type:
    return type(cls.__name__, (VisionLanguage, cls), {"__module__": cls.__module__})


def _unit(x: mx.array) -> mx.array:
    return x / (mx.linalg.norm(x, axis=-1, keepdims=True) + 1e-30)
