"""Quicker attention and SwiGLU for MLX's Linux CPU backend, whose `exp` is not vectorized.

There `exp` takes more time than all of a small model's matrix products. Other devices use MLX's
own kernels.
"""

import functools
import inspect
import sys
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gated_delta

from . import recurrence

_TILE = 128
_stock_attention = mx.fast.scaled_dot_product_attention


def _slow_exp() -> bool:
    return sys.platform == "linux" and mx.default_device() == mx.cpu


def _series(x: mx.array) -> mx.array:
    """exp(x) for x ≤ 0 as exp(x/64)^64: products and sums only. Relative error under 1e-5."""
    y = mx.where(x < -40, -40.0, x) / 64
    power = 1 + y * (1 + y * (1 / 2 + y * (1 / 6 + y * (1 / 24 + y * (1 / 120 + y / 720)))))
    for _ in range(6):
        power = power * power
    return power


@functools.partial(mx.compile, shapeless=True)
def _shifted_series(x: mx.array, top: mx.array) -> mx.array:
    return _series(x - top)


@mx.custom_function
def _shifted_exp(x: mx.array, top: mx.array) -> mx.array:
    return _shifted_series(x, top)


@_shifted_exp.vjp
def _(primals: Any, cotangent: mx.array, output: mx.array) -> tuple[mx.array, mx.array]:
    return cotangent * output, mx.zeros_like(primals[1])


def softmax_terms(x: mx.array) -> tuple[mx.array, mx.array]:
    """exp(x − top) and top, the maximum over the last axis."""
    top = mx.stop_gradient(x.max(-1, keepdims=True))
    return (_shifted_exp(x, top) if _slow_exp() else mx.exp(x - top)), top


@functools.partial(mx.compile, shapeless=True)
def _sigmoid(x: mx.array) -> mx.array:
    size = mx.abs(x)
    return 0.5 + (1 / (1 + _series(-size)) - 0.5) * (x / (size + 1e-30))


@mx.custom_function
def swiglu(gate: mx.array, x: mx.array) -> mx.array:
    return _sigmoid(gate) * gate * x


@swiglu.vjp
def _(primals: Any, cotangent: mx.array, output: mx.array) -> tuple[mx.array, mx.array]:
    gate, x = primals
    sigmoid = _sigmoid(gate)
    return cotangent * (sigmoid * x + output * (1 - sigmoid)), cotangent * sigmoid * gate


def attention(
    q: mx.array, k: mx.array, v: mx.array, *, scale: float, mask: Any = None, **extra: Any
) -> mx.array:
    """Attention a tile of queries at a time, which also skips most scores that are masked."""
    batch, heads, length, _ = q.shape
    unusual = isinstance(mask, mx.array) or extra.get("sinks") is not None
    if unusual or k.shape[0] != batch or not length:
        return _stock_attention(q, k, v, scale=scale, mask=mask, **extra)
    repeats, past = heads // k.shape[1], k.shape[2] - length
    tiles = []
    for start in range(0, length, _TILE):
        stop = min(start + _TILE, length)
        seen = past + stop if mask else k.shape[2]
        queries = (q[:, :, start:stop] * scale).reshape(batch, k.shape[1], -1, q.shape[-1])
        scores = queries @ k[:, :, :seen].swapaxes(-1, -2)
        if mask:
            ahead = mx.arange(seen) > mx.arange(past + start, seen)[:, None]
            scores = scores + mx.tile(ahead.astype(q.dtype) * -1e30, (repeats, 1))
        terms, _ = softmax_terms(scores)
        mixed = terms @ v[:, :, :seen] / terms.sum(-1, keepdims=True)
        tiles.append(mixed.reshape(batch, heads, stop - start, -1))
    return mx.concatenate(tiles, axis=2)


def _is_stock(function: Any) -> bool:
    """Whether it is the SwiGLU of mlx-lm or of mlx-vlm."""
    homes = (sys.modules.get(f"{library}.models.activations") for library in ("mlx_lm", "mlx_vlm"))
    return any(function is home.swiglu for home in homes if home)


def substitutes(model: nn.Module) -> list[tuple[Any, str, Any]]:
    """What `intercept.replaced` needs for a model to use these functions, where they pay."""
    found: list[tuple[Any, str, Any]] = [(gated_delta, "gated_delta_ops", recurrence.by_chunks)]
    if _slow_exp():
        homes = {inspect.getmodule(cls) for m in model.modules() for cls in type(m).__mro__}
        users = [home for home in homes if _is_stock(getattr(home, "swiglu", None))]
        found += [(mx.fast, "scaled_dot_product_attention", attention)]
        found += [(home, "swiglu", swiglu) for home in users]
    return found
