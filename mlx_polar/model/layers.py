"""One float32 view of every kind of quantizable layer, however its weight is stored."""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.mla import MultiLinear, QuantizedMultiLinear
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from ..errors import PolarError
from ..quant import polar
from ..quant.chunks import ALL, Reader, Tensors, join, remembered, runs
from ..quant.grids import Grid, Mxfp4
from ..quant.quantized import Quantized, by_runs
from . import experts, polar_layers

_KINDS = {
    stored: kinds[0]
    for kinds in [
        (nn.Linear, nn.QuantizedLinear, polar_layers.PolarLinear),
        (nn.Embedding, nn.QuantizedEmbedding, polar_layers.PolarEmbedding),
        (SwitchLinear, QuantizedSwitchLinear, polar_layers.PolarSwitchLinear),
        (MultiLinear, QuantizedMultiLinear, polar_layers.PolarMultiLinear),
    ]
    for stored in kinds
}


def is_layer(module: nn.Module) -> bool:
    """A subclass may compute something else, so only the exact classes count."""
    return type(module) in _KINDS


class Layer(nn.Module):
    """Stands in for a layer. Its weight is behind `read`; its only parameter is its bias."""

    def __init__(self, stored: nn.Module):
        super().__init__()
        self.kind = _KINDS[type(stored)]
        self.read = _reader(stored)
        self._stored: Callable[[], Any] | None = stored.parameters
        self.shape: tuple[int, ...] = self.read(ALL).shape
        self.mxfp4: Callable[[], Tensors] | None = None
        """Gives the stored tensors, if they are experts in MXFP4."""
        if self.is_routed and getattr(stored, "mode", None) == Mxfp4.mode:
            self.mxfp4 = lambda: {"weight": stored.weight, "scales": stored.scales}
        self._loaded = False
        self.in_runs = False
        """Whether calls go through `project`, which is not lazy."""
        if "bias" in stored:
            self.bias = stored.bias

    @property
    def size(self) -> int:
        return math.prod(self.shape)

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
        if self.in_runs:
            return self.project(x)
        if self.is_routed and self._loaded:
            # This evaluates the router's choice, which a mere sketch of the model must not.
            y = experts.apply(self.read, x, args[0])
            return y + self.bias[args[0][..., None]] if "bias" in self else y
        plain = nn.Module()
        plain.weight = self.weight
        if "bias" in self:
            plain.bias = self.bias
        return self.kind.__call__(plain, x, *args, **kwargs)

    def as_linear(self, x: mx.array) -> mx.array:
        return self.project(x) if self.in_runs else x @ self.weight.T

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

    def rounded(
        self, grid: Grid, rounding: Callable[[mx.array], Tensors] | None = None
    ) -> Quantized:
        """Quantize the weight without knowing its inputs."""
        if isinstance(grid, Mxfp4) and self.mxfp4:
            return Quantized(grid, self.mxfp4())
        return by_runs(self, grid, rounding)

    def change(self, rewrite: Callable[[mx.array], mx.array]) -> None:
        """Pass the weight through a function that treats each row by itself."""
        read = self.read
        self.read = lambda index: rewrite(read(index))

    def load(self, remember: bool = True) -> None:
        """Read the stored tensors. A run of calls is quicker if it remembers their floats."""
        if self._stored is not None:
            mx.eval(self._stored())
            self.read = remembered(self.read, self.shape) if remember else self.read
            self._stored, self._loaded = None, True

    def release(self) -> None:
        """Let the weight go. Graphs can still be built through the layer, on zeros."""
        self.read = mx.broadcast_to(mx.array(0.0), self.shape).__getitem__
        self._stored, self.mxfp4, self._loaded = None, None, False


def _reader(stored: nn.Module) -> Reader:
    if stored.get("global_scale") is not None:
        raise PolarError(
            "NVFP4 experts with a global scale cannot be read. Use the original model."
        )

    def read(index: slice | mx.array) -> mx.array:
        weight = stored.weight[index]
        if isinstance(stored, polar_layers.PolarLayer):
            norms, scales = stored.norms[index], stored.get("channel_scales")
            return polar.dequantize(weight, norms, stored.group_size, stored.bits, scales)
        if "scales" not in stored:
            return weight.astype(mx.float32)
        layout = {"group_size": stored.group_size, "bits": stored.bits, "mode": stored.mode}
        if stored.mode != "affine":
            return mx.dequantize(weight, stored.scales[index], **layout, dtype=mx.float32)
        scales, biases = (stored[name][index].astype(mx.float32) for name in ("scales", "biases"))
        return mx.dequantize(weight, scales, biases, **layout)

    return read
