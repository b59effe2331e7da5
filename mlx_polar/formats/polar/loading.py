"""Put Polar layers in a model, and hold their weights packed or expanded."""

import functools
import logging
import math
import os
import statistics
import timeit
from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from ...errors import PolarError
from ...machine import memory_limit
from ...options import MODES
from ...progress import gigabytes, log
from . import specification
from .layers import PolarLayer, PolarLinear, PolarSwitchLinear, packed_class

# The share of memory that expanded weights may take. The rest is for the cache and the prompt.
EXPANDED_SHARE = 0.6
_TIMED_WEIGHTS = 2**27


def install(model: nn.Module, config: dict) -> set[str]:
    modules, layers = dict(model.named_modules()), specification.layers(config)
    codebook = functools.cache(functools.partial(specification.codebook, config))
    for path, settings in layers.items():
        packed = packed_class(dense := modules.get(path))
        if not packed or modules[path].weight.shape[-1] % settings["group_size"]:
            raise PolarError(f"config.json is damaged: {path} cannot be Polar with {settings}.")
        bits, size, scaled = (settings[key] for key in ("bits", "group_size", "channel_scales"))
        layer = packed(dense, bits, size, scaled, codebook(bits) if "window" in settings else None)
        model.update_modules(tree_unflatten([(path, layer)]))
    return set(layers)


def _polar_layers(model: nn.Module) -> list[tuple[str, PolarLayer]]:
    return [(path, m) for path, m in model.named_modules() if isinstance(m, PolarLayer)]


def accept(model: nn.Module, config: dict) -> None:
    """Check the Polar tensors' dtypes, and give their layers that of the model's other floats."""
    others = dict(tree_flatten(model.parameters()))
    layers = _polar_layers(model)
    stored = {"weight": mx.uint32, "norms": mx.float16, "channel_scales": mx.float16}
    for path, layer in layers:
        for name in stored.keys() & layer.keys():
            if others.pop(f"{path}.{name}").dtype != stored[name]:
                raise PolarError(f"The checkpoint is damaged: {path}.{name} is not {stored[name]}.")
    floats = [w.dtype for w in others.values() if mx.issubdtype(w.dtype, mx.floating)]
    named = config.get("dtype") or config.get("torch_dtype") or "float16"
    dtype = statistics.mode(floats) if floats else getattr(mx, named)
    for _, layer in layers:
        layer.compute_in(dtype)


def mode(model: nn.Module) -> str:
    return "packed" if _polar_layers(model) else "expanded"


def _expanded_is_quicker(layers: list[PolarLayer]) -> bool:
    """Time one token through some linear layers, enough of them not to stay in a cache."""
    sample: list[PolarLayer] = []
    for layer in layers:
        if (
            isinstance(layer, PolarLinear)
            and sum(math.prod(m.shape) for m in sample) < _TIMED_WEIGHTS
        ):
            sample.append(layer)
    if not any(layer.has_kernel() for layer in sample):
        return True  # Without the kernel, packed weights are decoded again for each token.
    inputs = [mx.ones((1, layer.shape[-1]), layer.dtype) for layer in sample]
    packed = decoding_seconds(sample, inputs)
    return decoding_seconds([layer.expand() for layer in sample], inputs) < packed


def decoding_seconds(layers: Sequence[nn.Module], inputs: Sequence[mx.array]) -> float:
    mx.eval([layer.parameters() for layer in layers])
    mx.eval(inputs)
    run = [functools.partial(layer, x) for layer, x in zip(layers, inputs, strict=True)]
    return min(timeit.repeat(lambda: mx.eval([call() for call in run]), number=1, repeat=5))


def prepare(model: nn.Module, mode: str, adapted: bool = False) -> None:
    """Expand the Polar layers or ready them to run packed, and say which."""
    if mode == "auto" and (mode := os.environ.get("MLX_POLAR_MODE") or mode) not in MODES:
        raise PolarError(f"MLX_POLAR_MODE must be auto, packed or expanded, not {mode!r}.")
    if adapted and mode == "packed":
        raise PolarError("Adapters need expanded weights. Leave the mode at auto.")
    mode = "expanded" if adapted else mode
    layers = _polar_layers(model)
    packed = sum(w.nbytes for _, w in tree_flatten(model.parameters()))
    expanded = packed + sum(
        math.prod(m.shape) * m.dtype.size - m.weight.nbytes - m.norms.nbytes for _, m in layers
    )
    free = memory_limit() - mx.get_active_memory()
    chosen = mode
    if mode == "auto":
        # On the CPU, MLX multiplies dense experts in float32 only.
        runs = mx.default_device() == mx.gpu or not any(
            isinstance(m, PolarSwitchLinear) and m.dtype != mx.float32 for _, m in layers
        )
        fits = runs and expanded <= EXPANDED_SHARE * free
        chosen = "expanded" if fits and _expanded_is_quicker([m for _, m in layers]) else "packed"
    # Python shows warnings even where logging is not set up.
    log.log(
        logging.WARNING if mode == "auto" else logging.INFO,
        f"Polar weights are held {chosen} ({gigabytes(packed)} packed, {gigabytes(expanded)} "
        f"expanded, {gigabytes(free)} available). MLX_POLAR_MODE=packed or expanded chooses.",
    )
    while layers:
        # Popping lets go of each layer's codes as soon as it is expanded.
        path, layer = layers.pop()
        if chosen == "packed":
            layer.has_kernel()
        else:
            mx.eval(layer.parameters())
            dense = layer.expand()
            mx.eval(dense.parameters())
            model.update_modules(tree_unflatten([(path, dense)]))
