"""Compare the settings that decide a model's function with what mlx-lm's model took of them."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.rope_utils import initialize_rope

from ...errors import PolarError
from .config import FULL, LINEAR, SLIDING, text_settings, values

# Settings of the function that leave no trace in the tensors' shapes.
_DECIDING = re.compile(
    r"hidden_act.*|activation_function|.*softcap.*|clip_qkv|swiglu_(limit|alpha)|norm_topk_prob"
    r"|num_experts_per_tok|.*_multiplier|routed_scaling_factor|rope_interleave|scale_attn_.*"
    r"|use_parallel_residual|attention_chunk_size"
)
_ROTARY_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")


class _Replaced(str):
    """A setting for which the model has another value."""


def ignored_settings(model: nn.Module, config: dict, strict: bool) -> list[str]:
    """What mlx-lm's model leaves out. If `strict`, what it has put in its place is refused."""
    if (known := text_settings(config)) is None:
        return []
    read, usual, taken = values(known), values(type(known)()), _arguments(model)
    ignored = [*_rotary(model, read), *_windows(model, read), *_own(config, read)]
    for key in sorted(filter(_DECIDING.fullmatch, read)):
        names = [key, known.attribute_map.get(key)]
        if read[key] != usual.get(key) and taken.keys().isdisjoint(names):
            ignored.append(f"{key} = {read[key]}")
    for wrong in (setting for setting in ignored if strict and isinstance(setting, _Replaced)):
        raise PolarError(
            f"MLX's {read['model_type']} cannot be given {wrong}, so it would compute "
            "something else. If mlx-lm or mlx-vlm has a newer version, upgrade it."
        )
    return list(dict.fromkeys(map(str, ignored)))


def _arguments(model: nn.Module) -> dict[str, Any]:
    """The fields of the arguments that the model's modules hold."""
    held = [x for module in model.modules() for x in vars(module).values()]
    return {k: v for x in held if dataclasses.is_dataclass(x) for k, v in vars(x).items()}


def _rotary(model: nn.Module, read: dict) -> Iterator[str]:
    settings, kinds = read.get("rope_parameters") or {}, read.get("layer_types")
    for index, block in enumerate(model.layers):
        rope = settings.get(kinds[index], settings) if kinds and index < len(kinds) else settings
        if not rope or not rope.get("rope_theta") or rope.get("rope_type") not in _ROTARY_KINDS:
            continue
        kind, share = rope["rope_type"], rope.get("partial_rotary_factor", 1)
        base, built = rope["rope_theta"], [p for m in block.modules() for p in _periods(m)]
        if built and kind != "proportional" and "qk_rope_head_dim" not in read:
            head = read.get("head_dim") or read["hidden_size"] // read["num_attention_heads"]
            if int(head * share) // 2 not in [found.size for found in built]:
                yield f"the rotary share, partial_rotary_factor = {share}"
        for found in built:
            [scaled] = _periods(
                initialize_rope(2 * found.size, base, False, rope | {"type": kind}, 1)
            )
            [plain] = _periods(nn.RoPE(2 * found.size, base=base))
            if mx.allclose(found, scaled, rtol=1e-3):
                yield from _scaling_details(rope)
            elif mx.allclose(found, plain, rtol=1e-3):
                yield f"the rotary scaling ({kind})"
            else:
                yield _Replaced(f"its rotary base of {base:,.0f}, with {kind} scaling")


def _scaling_details(rope: dict) -> Iterator[str]:
    if rope["rope_type"] == "longrope" and rope["short_factor"] != rope["long_factor"]:
        yield "the rotary short_factor, so short prompts get long_factor too"
    if rope["rope_type"] == "yarn" and rope.get("truncate") is False:
        yield "the rotary setting truncate = false"
    if rope["rope_type"] != "default" and rope.get("attention_factor"):
        yield "the rotary attention_factor"


def _periods(module: nn.Module) -> list[mx.array]:
    """The tokens for each radian of each pair of channels, if the module is a rotary embedding."""
    if isinstance(module, nn.RoPE):
        return [module.base ** (mx.arange(0, module.dims, 2) / module.dims) / module.scale]
    return [mx.abs(x) for name, x in module.items() if name.endswith("_freqs")]


def _windows(model: nn.Module, read: dict) -> Iterator[str]:
    """A block's cache shows what kind of block mlx-lm built."""
    window, caches = read.get("sliding_window"), make_prompt_cache(model)
    bounded = 0 < (window or 0) < (read.get("max_position_embeddings") or math.inf)
    kinds = read.get("layer_types") or [SLIDING] * len(caches)
    sizes = [getattr(cache, "max_size", None) for cache in caches]
    if bounded and SLIDING in kinds and not any(sizes):
        yield f"the sliding window of {window:,} tokens"
    elif "layer_types" in read:
        for kind, cache, size in zip(kinds, caches, sizes, strict=False):
            # The two libraries differ on whether MiMo's window counts the query.
            off = abs((size or 0) - (window or 0) * (kind == SLIDING)) > 1
            if bounded and kind in (SLIDING, FULL) and off:
                yield _Replaced("its order of sliding windows")
            if kind == LINEAR and hasattr(cache, "keys") and len(kinds) == len(caches):
                yield _Replaced("its order of linear attention")


def _own(config: dict, read: dict) -> Iterator[str]:
    """Differences in the code of mlx-lm's models, which the sweep against transformers found."""
    if config["model_type"] == "jamba" and read["num_experts"] > 1:
        yield "the router's own probabilities, which it renormalizes"
