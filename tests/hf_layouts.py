"""Turn mlx-lm's parameters back into the tensors of a Hugging Face checkpoint.

Each function inverts the `sanitize` of a model type, and adds samples of the tensors that
`sanitize` drops.
"""

import re
from collections.abc import Callable
from typing import Any

import mlx.core as mx

Weights = dict[str, mx.array]
Config = dict[str, Any]

QWEN3_5_OFFSET_NORMS = (
    ".input_layernorm.weight",
    ".post_attention_layernorm.weight",
    "model.norm.weight",
    ".q_norm.weight",
    ".k_norm.weight",
)


def _prefixes(weights: Weights, suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in weights if name.endswith(suffix)]


def _dummy(weights: Weights) -> mx.array:
    dtype = next(w.dtype for w in weights.values() if w.ndim == 2)
    return mx.sin(mx.arange(64 * 64)).reshape(64, 64).astype(dtype)


def _unchanged(weights: Weights, config: Config) -> Weights:
    return weights


def _split_experts(weights: Weights, config: Config) -> Weights:
    names = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    for projection, short in names.items():
        stored = short if config["model_type"] == "mixtral" else projection
        suffix = f".switch_mlp.{projection}.weight"
        for prefix in _prefixes(weights, suffix):
            for index, expert in enumerate(weights.pop(prefix + suffix)):
                weights[f"{prefix}.experts.{index}.{stored}.weight"] = expert
    return weights


def _fuse_experts(weights: Weights, source: str, target: str) -> None:
    for prefix in _prefixes(weights, f"{source}.gate_proj.weight"):
        gate, up, down = (
            weights.pop(f"{prefix}{source}.{name}_proj.weight") for name in ("gate", "up", "down")
        )
        weights[f"{prefix}{target}.gate_up_proj"] = mx.concatenate([gate, up], axis=-2)
        weights[f"{prefix}{target}.down_proj"] = down


def _torch_convolutions(weights: Weights, config: Config) -> Weights:
    convolution = re.compile(r"\.conv(1d)?\.weight$")
    return {
        name: w.swapaxes(1, 2) if convolution.search(name) else w for name, w in weights.items()
    }


def _nest_language_model(weights: Weights) -> Weights:
    return {
        name.replace("language_model.model.", "model.language_model."): w
        for name, w in weights.items()
    }


def _qwen3_5(weights: Weights, config: Config) -> Weights:
    _fuse_experts(weights, ".switch_mlp", ".experts")
    weights = {
        name.replace("language_model.lm_head.", "lm_head."): (
            w - 1 if name.endswith(QWEN3_5_OFFSET_NORMS) else w
        )
        for name, w in _torch_convolutions(weights, config).items()
    }
    dropped = ("model.visual.blocks.0.attn.proj.weight", "mtp.fc.weight")
    return _nest_language_model(weights) | dict.fromkeys(dropped, _dummy(weights))


def _gemma3(weights: Weights, config: Config) -> Weights:
    name = "vision_tower.vision_model.encoder.layers.0.mlp.fc1.weight"
    return weights | {name: _dummy(weights)}


def _gemma4_text(weights: Weights, config: Config) -> Weights:
    _fuse_experts(weights, ".experts.switch_glu", ".experts")
    # Blocks that reuse another block's keys and values still store their own projections.
    text = config.get("text_config", config)
    for prefix in _prefixes(weights, ".q_proj.weight"):
        if f"{prefix}.k_proj.weight" not in weights:
            query, gain = weights[f"{prefix}.q_proj.weight"], weights[f"{prefix}.q_norm.weight"]
            unused = query[: text["num_key_value_heads"] * gain.size]
            weights[f"{prefix}.k_proj.weight"] = weights[f"{prefix}.v_proj.weight"] = unused
            weights[f"{prefix}.k_norm.weight"] = gain
    return weights


def _gemma4(weights: Weights, config: Config) -> Weights:
    name = "model.vision_tower.patch_embedder.input_proj.weight"
    return _nest_language_model(_gemma4_text(weights, config)) | {name: _dummy(weights)}


def _deepseek_v3(weights: Weights, config: Config) -> Weights:
    for prefix in _prefixes(weights, ".embed_q.weight"):
        keys = weights.pop(f"{prefix}.embed_q.weight").swapaxes(1, 2)
        values = weights.pop(f"{prefix}.unembed_out.weight")
        weights[f"{prefix}.kv_b_proj.weight"] = mx.concatenate([keys, values], 1).flatten(0, 1)
    return _split_experts(weights, config)


def _gpt_oss(weights: Weights, config: Config) -> Weights:
    for prefix in _prefixes(weights, ".gate_proj.weight"):
        for part in ("weight", "scales", "bias"):
            if f"{prefix}.gate_proj.{part}" not in weights:
                continue
            gate, up, down = (
                weights.pop(f"{prefix}.{name}_proj.{part}") for name in ("gate", "up", "down")
            )
            interleaved = mx.stack([gate, up], axis=2).flatten(1, 2)
            for name, w in (("gate_up_proj", interleaved), ("down_proj", down)):
                if w.dtype == mx.uint32:
                    weights[f"{prefix}.{name}_blocks"] = mx.unflatten(
                        w.view(mx.uint8), -1, (-1, 16)
                    )
                else:
                    weights[f"{prefix}.{name}{'.' if part == 'weight' else '_'}{part}"] = w
    return weights


def _gpt2(weights: Weights, config: Config) -> Weights:
    conv1d = re.compile(r"\.c_(attn|proj|fc)\.weight$")
    weights = {
        name.removeprefix("model."): w.T if conv1d.search(name) else w
        for name, w in weights.items()
    }
    mask = mx.tri(config["n_positions"], dtype=weights["wte.weight"].dtype)[None, None]
    return weights | {f"h.{index}.attn.bias": mask for index in range(config["n_layer"])}


LAYOUTS: dict[str, Callable[[Weights, Config], Weights]] = {
    "llama": _unchanged,
    "mistral": _unchanged,
    "qwen2": _unchanged,
    "qwen3": _unchanged,
    "qwen3_moe": _split_experts,
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": _qwen3_5,
    "gemma2": _unchanged,
    "gemma3_text": _unchanged,
    "gemma3": _gemma3,
    "gemma4_text": _gemma4_text,
    "gemma4": _gemma4,
    "phi3": _unchanged,
    "olmo2": _unchanged,
    "mixtral": _split_experts,
    "deepseek_v3": _deepseek_v3,
    "gpt_oss": _gpt_oss,
    "lfm2": _torch_convolutions,
    "gpt2": _gpt2,
}


def to_hugging_face(weights: Weights, config: Config) -> Weights:
    """The tensors of a hub checkpoint that mlx-lm loads as `weights`."""
    return LAYOUTS[config["model_type"]](dict(weights), config)
