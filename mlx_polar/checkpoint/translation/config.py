"""config.json as transformers reads it, under the keys that mlx-lm reads.

mlx-lm's models mostly take the keys of transformers 4, and give a silent default to any that is
missing. The output gets the translated config, so stock loaders read it rightly too.
"""

import copy
import dataclasses
import functools
import json
import warnings
from collections.abc import Callable

from transformers import CONFIG_MAPPING, PreTrainedConfig

from ...errors import PolarError

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

# What AutoModelForCausalLM saves of a vision-language model, and the type that mlx-lm has it in.
_WRAPPED = {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe", "gemma3n_text": "gemma3n"}
_OUTER = ("token_id", "dtype", "transformers_version")
_NOT_SETTINGS = {field.name for field in dataclasses.fields(PreTrainedConfig)} | {
    *("_name_or_path", "output_attentions", "model_type", "tie_word_embeddings"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "rope_parameters"),
}


def translate(config: dict) -> dict:
    """The config with every setting spelled out."""
    config = copy.deepcopy(config)
    wrapper = _WRAPPED.get(config["model_type"])
    if config["model_type"] == "llama4_text" and config.get("moe_layers"):
        wrapper = "llama4"  # mlx-lm's own llama4_text has no experts.
    if config.get("architectures") == ["BailingHybridForCausalLM"]:
        config["architectures"] = ["BailingMoeV3ForCausalLM"]
    if wrapper:
        shared = [k for k in config if k.endswith(_OUTER) or "quantization" in k]
        config = {"model_type": wrapper, "text_config": config} | {k: config[k] for k in shared}
    known = text_settings(config)
    if not config.get("text_config"):
        return _translate_text(config, known)
    text = _translate_text(config["text_config"], known)
    # Gemma's outer default would replace a resized vocabulary.
    size = {"vocab_size": text["vocab_size"]} if "vocab_size" in text else {}
    config |= size | {"text_config": text}
    return _for_mlx_vlm(config) if known else config


def _for_mlx_vlm(config: dict) -> dict:
    """mlx-vlm too expects some settings where transformers 4 had them."""
    kind, tower, text = config["model_type"], config.get("vision_config"), config["text_config"]
    if tower and kind.startswith("qwen") and tower.get("model_type") == f"{kind}_vision":
        config = config | {"vision_config": tower | {"model_type": kind}}
    if kind in ("qwen2_vl", "qwen2_5_vl"):
        scaling = text["rope_scaling"] or {"type": "mrope"} | text.get("rope_parameters", {})
        return text | {"rope_scaling": scaling} | config
    if kind == "gemma3":
        own = {"rope_global_base_freq": text["rope_theta"]}
        own["mm_tokens_per_image"] = config.get("mm_tokens_per_image", 256)
        return config | {"text_config": text | own}
    return config


def text_settings(config: dict) -> PreTrainedConfig | None:
    """transformers' reading of the language model, unless the model is not one of its own."""
    own_code = "auto_map" in config and str(config.get("transformers_version", "4")) < "5"
    for_mlx_alone = config.keys().isdisjoint(("transformers_version", "architectures"))
    # To mlx-lm, "minimax" is MiniMax M2. To transformers it is MiniMax-Text-01.
    shared = config["model_type"] in CONFIG_MAPPING and config["model_type"] != "minimax"
    if own_code or for_mlx_alone or not shared:
        return None
    unread = ("dtype", "torch_dtype", "quantization_config", "vision_config", "audio_config")
    return _read(json.dumps({key: value for key, value in config.items() if key not in unread}))


@functools.lru_cache(16)
def _read(text: str) -> PreTrainedConfig | None:
    config = json.loads(text)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            known = CONFIG_MAPPING[config["model_type"]](**config).get_text_config()
    except Exception:  # It validates with errors of many kinds. Then only mlx-lm reads this model.
        return None
    return known if isinstance(known, PreTrainedConfig) else None


def values(known: PreTrainedConfig) -> dict:
    """Each setting under its name and its aliases."""
    found = known.to_dict()
    return found | {old: found[new] for old, new in known.attribute_map.items() if new in found}


def _translate_text(stated: dict, known: PreTrainedConfig | None) -> dict:
    if known is None:
        return _rotary(stated.get("rope_parameters"), stated) | stated
    read = values(known)
    defaults = {k: v for k, v in read.items() if k not in _NOT_SETTINGS and v is not None}
    config = defaults | stated | _rotary(read.get("rope_parameters"), stated)
    if stated.get("rope_parameters") and read.get("rope_parameters"):
        config["rope_parameters"] = read["rope_parameters"]
    if not config.get("head_dim") and {"hidden_size", "num_attention_heads"} <= config.keys():
        config["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    try:
        config = _IMPLIED.get(known.model_type, lambda c: {})(read | config) | config
        return config | _RESPELLED.get(known.model_type, lambda c: {})(config | read)
    except (KeyError, TypeError, ValueError) as error:
        raise PolarError(f"config.json lacks a setting of {known.model_type}: {error}.") from error


def _rotary(parameters: dict | None, stated: dict) -> dict:
    """The keys that `rope_parameters` replaced, unless it is given for each kind of block."""
    if not parameters or parameters.get("rope_theta") is None:
        return {}
    scaling = dict(parameters)
    keys = {k: scaling.pop(k) for k in ("rope_theta", "partial_rotary_factor") if k in scaling}
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if kind == "default":
        return keys | {"rope_scaling": stated.get("rope_scaling")}
    # Some of mlx-lm's models, and of mlx-swift's, look only for "type".
    return keys | {"rope_scaling": {"type": kind} | scaling}


def _by_block(c: dict, local_base: str | None) -> dict:
    """One rotary embedding for the blocks with full attention, and a base for the others."""
    rope = c["rope_parameters"]
    local = {local_base: rope[SLIDING]["rope_theta"]} if local_base else {}
    return _rotary(rope.get(FULL, rope), {}) | local


def _period(c: dict, key: str) -> dict:
    return {key: c["layer_types"].index(FULL) + 1} if FULL in c["layer_types"] else {}


def _sparse(c: dict) -> list[bool]:
    return [kind == "sparse" for kind in c["mlp_layer_types"]]


def _dense_blocks(c: dict) -> dict:
    return {"first_k_dense_replace": [*_sparse(c), True].index(True)}


def _gemma4(c: dict) -> dict:
    """transformers 5 lists the widths of the full-attention blocks one block at a time."""
    own: dict = next(iter((c.get("per_layer_config") or {}).values()), {})
    heads = own.get("num_key_value_heads")
    return {
        "global_head_dim": own.get("head_dim", c["head_dim"]),
        "hidden_size_per_layer_input": 0,
    } | ({"num_global_key_value_heads": heads} if heads else {})


def _rotary_dim(c: dict) -> dict:
    return {"rotary_dim": int(c["head_dim"] * c.get("partial_rotary_factor", 1))}


_SIGMOID_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_WHOLE_HEAD = {"partial_rotary_factor": 1.0}

# fmt: off
# What mlx-lm must be told, where transformers has it built in or under another name.
# A value that the file states is kept.
_IMPLIED: dict[str, Callable[[dict], dict]] = {
    "apertus": lambda c: {"mlp_bias": False, "post_norm": False, "qk_norm": True},
    "bailing_hybrid": lambda c: {
        "moe_shared_expert_intermediate_size": c["moe_intermediate_size"],
    },
    "ernie4_5_moe": lambda c: {"moe_capacity": []},
    "exaone_moe": lambda c: {"is_moe_layer": _sparse(c)},
    "gemma4_text": _gemma4,
    "gemma4_unified_text": _gemma4,
    "glm4_moe": lambda c: _WHOLE_HEAD,
    "glm4_moe_lite": _dense_blocks,
    "glm_moe_dsa": lambda c: _SIGMOID_ROUTER | {"moe_layer_freq": 1},
    "gpt2": lambda c: {"n_ctx": c["n_positions"]},
    "kimi_linear": lambda c: _dense_blocks(c) | {"rope_theta": 1e4, "linear_attn_config": {
        "kda_layers": [n for n, kind in enumerate(c["layer_types"], 1) if kind == LINEAR],
        "full_attn_layers": [n for n, kind in enumerate(c["layer_types"], 1) if kind == FULL],
        "num_heads": c["linear_num_heads"], "head_dim": c["linear_head_dim"],
        "short_conv_kernel_size": c["linear_conv_kernel_dim"],
    }},
    "lfm2": lambda c: {"block_dim": c["hidden_size"]},
    "longcat_flash": lambda c: {
        "attention_method": "MLA", "zero_expert_type": "identity",
        "mla_scale_q_lora": True, "mla_scale_kv_lora": True,
    },
    "mamba2": lambda c: {"intermediate_size": c["expand"] * c["hidden_size"]},
    "mimo_v2_flash": lambda c: _SIGMOID_ROUTER | _by_block(c, "swa_rope_theta") | {
        "hybrid_layer_pattern": [int(kind == SLIDING) for kind in c["layer_types"]],
        "moe_layer_freq": [*map(int, _sparse(c))], "n_shared_experts": None,
        "add_swa_attention_sink_bias": True, "add_full_attention_sink_bias": False,
        "sliding_window_size": c["sliding_window"], "layernorm_epsilon": c["rms_norm_eps"],
        "swa_num_attention_heads": c["num_attention_heads"], "swa_head_dim": c["head_dim"],
        "swa_num_key_value_heads": 2 * c["num_key_value_heads"], "swa_v_head_dim": c["v_head_dim"],
    },
    "minimax_m2": lambda c: _rotary_dim(c) | {"shared_intermediate_size": 0},
    "olmo_hybrid": lambda c: {"rope_theta": None},
    "qwen3_vl_moe_text": lambda c: {"norm_topk_prob": True},
    "solar_open": lambda c: _WHOLE_HEAD | {"intermediate_size": 0, "first_k_dense_replace": 0},
}
# What mlx-lm spells otherwise. Here transformers' reading replaces the file's value.
_RESPELLED: dict[str, Callable[[dict], dict]] = {
    "cohere2": lambda c: _period(c, "sliding_window_pattern"),
    "deepseek_v2": lambda c: {"rope_scaling": c["rope_scaling"] or {"type": "yarn", "factor": 1.0}},
    "exaone4": lambda c: {"sliding_window_pattern": c["sliding_window"] and "".join(
        "L" if kind == SLIDING else "G" for kind in c["layer_types"]
    )},
    "gemma3_text": lambda c: _by_block(c, "rope_local_base_freq")
    | _period(c, "sliding_window_pattern"),
    "gemma3n_text": lambda c: _by_block(c, "rope_local_base_freq"),
    "gpt_neox": lambda c: {
        "rotary_emb_base": c["rope_theta"], "rotary_pct": c["partial_rotary_factor"],
    },
    "granitemoehybrid": lambda c: {
        "layer_types": ["attention" if kind == FULL else "mamba" for kind in c["layer_types"]],
        "position_embedding_type": c["position_embedding_type"] or "nope",
    },
    "minicpm3": lambda c: {"rope_scaling": c["rope_scaling"] or {}},
    "minimax_m3_vl_text": _rotary_dim,
    "olmo3": lambda c: _by_block(c, None),
    "qwen3_5_moe_text": lambda c: _period(c, "full_attention_interval"),
    "qwen3_5_text": lambda c: _period(c, "full_attention_interval"),
    "qwen3_next": lambda c: _period(c, "full_attention_interval"),
}
# fmt: on
