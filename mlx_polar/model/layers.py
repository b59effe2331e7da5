"""One float32 view of every kind of quantizable layer, however its weight is stored."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.mla import MultiLinear, QuantizedMultiLinear
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from ..errors import PolarError
from ..quant.chunks import ALL, Reader, Tensors, join, remembered, runs
from ..quant.linalg import product
from . import experts

# By module and name, as mlx-vlm has its own copies of mlx-lm's layers.
_KINDS = {
    (stored.__module__.rpartition(".")[2], stored.__name__): kinds[0]
    for kinds in [
        (nn.Linear, nn.QuantizedLinear),
        (nn.Embedding, nn.QuantizedEmbedding),
        (SwitchLinear, QuantizedSwitchLinear),
        (MultiLinear, QuantizedMultiLinear),
    ]
    for stored in kinds
}


class PackedLayer(nn.Module):
    """A layer of a format that MLX does not have."""

    kind: ClassVar[type]
    """The stock layer that it stands for."""

    def read(self, index: slice | mx.array) -> mx.array:
        """The float32 weights at an index into their first axis."""
        raise NotImplementedError


@dataclass(frozen=True)
class Kept:
    """Experts that come in MXFP4, as gpt-oss's do, and can be written as they are."""

    layout: dict
    tensors: Tensors


@dataclass(frozen=True)
class Ranges:
    """The grid of a layer that comes in MLX's affine quantization."""

    bits: int
    group_size: int
    scales: mx.array
    biases: mx.array


def kind_of(module: nn.Module) -> type | None:
    """The float layer that a module is. A subclass may compute something else, so it is none."""
    if isinstance(module, PackedLayer):
        return module.kind
    return _KINDS.get((type(module).__module__.rpartition(".")[2], type(module).__name__))


class Layer(nn.Module):
    """Stands in for a layer. Its weight is behind `read`; its only parameter is its bias."""

    def __init__(self, stored: nn.Module):
        super().__init__()
        self.kind: Any = kind_of(stored)
        self.read: Reader = stored.read if isinstance(stored, PackedLayer) else _reader(stored)
        self._stored: Callable[[], Any] | None = stored.parameters
        self.shape: tuple[int, ...] = self.read(ALL).shape
        self.kept: Kept | None = None
        if self.is_routed and getattr(stored, "mode", None) == "mxfp4":
            layout = {"group_size": stored.group_size, "bits": stored.bits, "mode": stored.mode}
            self.kept = Kept(layout, {"weight": stored.weight, "scales": stored.scales})
        self.ranges: Ranges | None = None
        if getattr(stored, "mode", None) == "affine":
            self.ranges = Ranges(stored.bits, stored.group_size, stored.scales, stored.biases)
        self._loaded = self._in_runs = False
        if "bias" in stored:
            self.bias = stored.bias

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def active(self) -> int:
        """About how many of its weights a token meets: it takes some eight experts."""
        return self.size // self.shape[0] * min(self.shape[0], 8) if self.is_routed else self.size

    @property
    def weight(self) -> mx.array:
        return self.read(ALL)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":  # Gemma 3n clips some weights as it runs.
            name, value = "read", value.__getitem__
        super().__setattr__(name, value)

    @property
    def is_embedding(self) -> bool:
        return self.kind is nn.Embedding

    @property
    def is_routed(self) -> bool:
        """Whether it is a stack of experts, called with the index of each input's expert."""
        return self.kind is SwitchLinear

    @property
    def is_per_head(self) -> bool:
        return self.kind is MultiLinear

    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        if self.is_embedding:
            return self.read(x)
        if self._in_runs:
            return self.project(x)
        if self.is_routed and self._loaded:
            # This evaluates the router's choice, which a mere sketch of the model must not.
            y = experts.apply(self, x, args[0])
            return y + self.bias[args[0][..., None]] if "bias" in self else y
        if self.kind is nn.Linear:
            y = product(x, self.weight.T)
            return y + self.bias if "bias" in self else y
        plain = nn.Module()
        plain.weight = self.weight
        if "bias" in self:
            plain.bias = self.bias
        return self.kind.__call__(plain, x, *args, **kwargs)

    def as_linear(self, x: mx.array) -> mx.array:
        return self.project(x) if self._in_runs else x @ self.weight.T

    def project(self, x: mx.array) -> mx.array:
        """The layer's product, (..., n) to (..., rows), evaluated a run of rows at a time."""
        y = join(({"y": x @ self.read(rows).T} for rows in runs(self.shape)), -1)["y"]
        return y + self.bias if "bias" in self else y

    def pull(self, gradient: mx.array) -> mx.array:
        """The gradient (..., rows) of `project`'s output, taken back to its input."""
        total = mx.zeros(self.shape[-1])
        for rows in runs(self.shape):
            total = total + gradient[..., rows] @ self.read(rows)
            mx.eval(total)
        return total

    def change(self, rewrite: Callable[[mx.array], mx.array]) -> None:
        """Pass the weight through a function that treats each row by itself."""
        read = self.read
        self.read = lambda index: rewrite(read(index))

    def change_outputs(self, rewrite: Callable[[mx.array], mx.array]) -> None:
        """Pass the layer's outputs (..., rows) through a linear map."""
        read = self.read

        def rewritten(index: slice | mx.array) -> mx.array:
            columns = read(index if routed else ALL).swapaxes(-1, -2)
            return rewrite(columns).swapaxes(-1, -2)[ALL if routed else index]

        self.read, routed = rewritten, self.is_routed
        if "bias" in self:
            self.bias = rewrite(self.bias)

    def load(self, remember: bool = True, in_runs: bool = False) -> None:
        """Read the stored tensors. A run of calls is quicker if it remembers their floats.

        With `in_runs`, calls go through `project`, which is not lazy.
        """
        if self._stored is not None:
            mx.eval(self._stored())
            self._loaded, self._in_runs = True, in_runs
            if remember:
                self.read, self._stored = remembered(self.read, self.shape), None

    def release(self) -> None:
        """Let the weight go."""
        self.read, self._loaded = _released, False
        self._stored = self.kept = self.ranges = None


def _released(index: slice | mx.array) -> mx.array:
    raise RuntimeError("This layer's weight was released. Each pass needs a new Network.")


def _reader(stored: nn.Module) -> Reader:
    if stored.get("global_scale") is not None:
        raise PolarError(
            "NVFP4 experts with a global scale cannot be read. Use the original model."
        )

    def read(index: slice | mx.array) -> mx.array:
        weight = stored.weight[index]
        if "scales" not in stored:
            return weight.astype(mx.float32)
        layout = {"group_size": stored.group_size, "bits": stored.bits, "mode": stored.mode}
        if stored.mode != "affine":
            return mx.dequantize(weight, stored.scales[index], **layout, dtype=mx.float32)
        scales, biases = (stored[name][index].astype(mx.float32) for name in ("scales", "biases"))
        return mx.dequantize(weight, scales, biases, **layout)

    return read
