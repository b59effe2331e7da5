"""A tiny config.json for every model type in mlx-lm.

A config is `COMMON`, cut down to the fields that the type's arguments take, plus the type's
entry in `DIFFERENCES`. A tuple is a per-block pattern, repeated to the number of blocks.
"""

import dataclasses
import importlib
import itertools
import json
import pkgutil
from types import ModuleType
from typing import Any

import mlx_lm.models
from mlx_lm.utils import MODEL_REMAPPING

Config = dict[str, Any]

BOS, EOS = 256, 257
SLIDING, FULL = "sliding_attention", "full_attention"

UNSUPPORTED = {
    "bitnet": "multiplies its ternary weights with a Metal kernel",
    "muse_spark": "normalizes its queries and keys with a Metal kernel",
    "olmo": "needs the ai2-olmo package, and exits on import without it",
    "phi3small": "writes to fixed logits above 100,000, which corrupts memory in a small model",
    "prism_hadamard_qwen35": "exists only as a packed 2-bit checkpoint, with no float form",
}

ROPE = {"rope_type": "default", "rope_theta": 10000.0}
SCALED_ROPE = {**ROPE, "llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 256}
YARN = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}
KDA = {"kda_layers": [1], "num_heads": 2, "head_dim": 64, "short_conv_kernel_size": 4}

# fmt: off
COMMON: Config = {
    "vocab_size": 320, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5, "rope_theta": 10000.0, "rope_scaling": None,
    "partial_rotary_factor": 0.5, "tie_word_embeddings": False, "attention_bias": False,
    "mlp_bias": False, "use_bias": False, "use_qk_norm": True, "sliding_window": 16,
    "layer_types": (SLIDING, FULL), "sliding_window_pattern": 2, "query_pre_attn_scalar": 32,
    "rope_local_base_freq": 10000.0, "final_logit_softcapping": 30.0,
    # Scalar multipliers.
    "logits_scaling": 1.25, "attention_multiplier": 0.125, "embedding_multiplier": 2.0,
    "residual_multiplier": 0.75, "logit_scale": 0.75, "output_multiplier": 0.75,
    "dim_model_base": 96, "scale_depth": 1.25, "scale_emb": 2.0,
    # Experts.
    "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64,
    "num_shared_experts": 1, "first_k_dense_replace": 1, "moe_layer_freq": 1, "n_group": 1,
    "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 1.5,
    "decoder_sparse_step": 1, "mlp_only_layers": [],
    # Latent attention and its indexer.
    "q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32,
    "v_head_dim": 32, "index_head_dim": 64, "index_n_heads": 2, "index_topk": 16,
    # Recurrent and convolutional blocks.
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32,
    "linear_value_head_dim": 32, "full_attention_interval": 2, "layer_group_size": 2,
    "group_norm_size": 2, "conv_kernel": 4, "conv_L_cache": 3, "conv_bias": False,
    "use_conv_bias": True, "state_size": 32, "time_step_rank": 64, "n_groups": 1,
    "mamba_n_heads": 4, "mamba_d_head": 64, "mamba_expand": 2, "mamba_proj_bias": False,
}

# Other names that some types use for a field of COMMON.
ALIASES = {
    "vocab_size": "num_vocab vocab_size_per_layer_input",
    "hidden_size": "n_embd d_model model_dim hidden_dim block_dim",
    "intermediate_size": "n_inner ffn_hidden_size intermediate_size_mlp"
                         " dense_intermediate_size",
    "num_hidden_layers": "n_layer n_layers num_layers num_transformer_layers",
    "num_attention_heads": "n_head n_heads num_heads swa_num_attention_heads",
    "num_key_value_heads": "n_kv_heads num_kv_heads num_attention_groups swa_num_key_value_heads",
    "head_dim": "kv_channels hidden_size_per_head swa_head_dim swa_v_head_dim",
    "max_position_embeddings": "n_ctx n_positions block_size model_max_length",
    "rms_norm_eps": "norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon",
    "rope_theta": "rotary_emb_base swa_rope_theta",
    "sliding_window": "sliding_window_size attention_window_size attention_chunk_size"
                      " loop_window_size",
    "num_experts": "num_local_experts n_routed_experts moe_num_experts",
    "num_experts_per_tok": "moe_topk moe_top_k moe_k num_experts_per_token",
    "num_shared_experts": "n_shared_experts num_shared_expert moe_num_shared_experts",
    "moe_intermediate_size": "shared_expert_intermediate_size moe_shared_expert_intermediate_size"
                             " shared_intermediate_size expert_ffn_hidden_size share_expert_dim",
    "first_k_dense_replace": "num_dense_layers moe_layer_start_index",
    "conv_kernel": "linear_conv_kernel_dim mamba_d_conv conv1d_width",
    "use_conv_bias": "mamba_conv_bias",
    "state_size": "ssm_state_size mamba_d_state",
    "n_groups": "mamba_n_groups",
    "mamba_n_heads": "mamba_num_heads",
    "mamba_d_head": "mamba_head_dim",
}

NO_WINDOW: Config = {"layer_types": None, "sliding_window": None}
MHA: Config = {"num_key_value_heads": 4}
TIED: Config = {"tie_word_embeddings": True}
NOAUX: Config = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
LONGCAT: Config = {
    "attention_method": "MLA", "zero_expert_type": "identity", "zero_expert_num": 1,
    "mla_scale_q_lora": True, "mla_scale_kv_lora": True,
}
QWEN3_5: Config = {"rope_parameters": {**ROPE, "partial_rotary_factor": 0.5}}

DIFFERENCES: dict[str, Config] = {
    "afm7": {"num_kv_reuse_layers": 1, "hidden_dim_scale_factor": 2.0},
    "apertus": {"post_norm": False, "qk_norm": True},
    "baichuan_m1": {"sliding_window_layers": [0], "conv_window": 2},
    "bailing_hybrid": MHA,
    "bailing_moe_v3": MHA,
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 10000.0},
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": {**MHA, "rope_scaling": YARN},
    "deepseek_v3": MHA,
    "deepseek_v32": MHA,
    "deepseek_v41": {
        "num_hidden_layers": 3, "head_dim": 64, "o_groups": 2, "o_lora_rank": 64,
        "compress_ratios": (0, 2, 2), "kv_source_layer_ids": [1], "index_source_layer_ids": [1],
    },
    "exaone4": {"sliding_window_pattern": "LG", "layer_types": (SLIDING, FULL)},
    "exaone_moe": {"is_moe_layer": (False, True)},
    "falcon_h1": {"mamba_d_ssm": 256, "lm_head_multiplier": 0.75},
    # transformers refuses the layer type "conv_mixer", so mlx_lm.load fails on such a model.
    "gear": {"layer_types": (SLIDING, FULL)},
    "gemma3_text": TIED,
    "gemma3n_text": {
        "num_hidden_layers": 4, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 64,
        "activation_sparsity_pattern": (0.5, 0.0), "altup_num_inputs": 4, "altup_active_idx": 0,
        "altup_coef_clip": 120.0, "altup_correct_scale": True, "laurel_rank": 64,
    },
    "gemma4_text": {
        **TIED, "num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 64,
        "hidden_size_per_layer_input": 64, "num_experts": None, "moe_intermediate_size": None,
    },
    "glm4_moe_lite": MHA,
    "glm_moe_dsa": {**MHA, **NOAUX, "rope_parameters": ROPE},
    "gpt2": MHA,
    "gpt_bigcode": {"num_key_value_heads": 1},
    "gpt_neox": {**MHA, "rotary_pct": 0.5},
    "gpt_oss": {"intermediate_size": 64, "quantization_config": {"quant_method": "mxfp4"}},
    "gptj": {"rotary_dim": 16},
    "granitemoehybrid": {"layer_types": ("mamba", "attention"), "intermediate_size": 64},
    "hunyuan": {
        "use_mixed_mlp_moe": True, "use_cla": True, "cla_share_factor": 2,
        "rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 1000.0},
    },
    "jamba": {
        "attn_layer_offset": 1, "attn_layer_period": 2, "expert_layer_offset": 1,
        "expert_layer_period": 2, "mamba_dt_rank": 64,
    },
    "kimi_k3_text": {
        **MHA, "linear_attn_config": KDA, "attn_res_block_size": 2,
        "routed_expert_hidden_size": 64,
    },
    "kimi_linear": {**MHA, "linear_attn_config": KDA},
    "lfm2": {
        "layer_types": ("conv", FULL), "block_multiple_of": 64, "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
    },
    "lfm2_moe": {"layer_types": ("conv", FULL), "use_expert_bias": True},
    "llama": NO_WINDOW,
    "llama4_moe_text": {"interleave_moe_layer_step": 2, "num_experts_per_tok": 1,
                        "num_hidden_layers": 4},
    "llama4_text": {"no_rope_layers": (1, 0)},
    "longcat_flash": LONGCAT,
    "longcat_flash_ngram": {
        **LONGCAT, "ngram_vocab_size_ratio": 1, "emb_neighbor_num": 3, "emb_split_num": 1,
    },
    "mamba2": {"head_dim": 64, "time_step_limit": [0.0, 100.0]},
    "mellum": {"rope_parameters": {SLIDING: ROPE, FULL: ROPE}},
    "mimo_v2_flash": {
        **NOAUX, "hybrid_layer_pattern": (0, 1), "moe_layer_freq": (0, 1),
        "add_swa_attention_sink_bias": True, "add_full_attention_sink_bias": False,
    },
    "minicpm3": {**MHA, "rope_scaling": {"original_max_position_embeddings": 512}},
    "minimax": {"rotary_dim": 16},
    "minimax_m3_text": {
        "moe_layer_freq": (0, 1), "layer_types": None, "sparse_attention_freq": (0, 1),
        "index_block_size": 8, "index_topk_blocks": 2,
    },
    "ministral3": {"rope_parameters": SCALED_ROPE},
    "mistral": NO_WINDOW,
    "mistral4": {**MHA, "rope_parameters": SCALED_ROPE},
    "nemotron": {"hidden_act": "relu2"},
    "nemotron-nas": {"block_configs": (
        {"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 2.0}},
        {"attention": {"replace_with_linear": True}, "ffn": {"replace_with_linear": True}},
    )},
    "nemotron_h": {
        "num_hidden_layers": 4, "hybrid_override_pattern": "M*-E", "layer_types": None,
    },
    "olmo_hybrid": {"layer_types": ("linear_attention", FULL), "linear_allow_neg_eigval": True},
    "openelm": {
        "ffn_dim_divisor": 64, "num_query_heads": (4,), "num_kv_heads": (2,),
        "ffn_multipliers": (1.0, 2.0),
    },
    "phimoe": {"original_max_position_embeddings": 512, "rope_scaling": {
        "type": "longrope", "short_factor": [1.0] * 16, "long_factor": [2.0] * 16,
        "short_mscale": 1.0, "long_mscale": 1.0,
    }},
    "phixtral": {"rotary_dim": 16},
    "plamo": {"n_shared_head": 2},
    "qwen": MHA,
    "qwen3_5_text": {**QWEN3_5, "num_experts": 0, "num_experts_per_tok": 0},
    "qwen3_5_moe_text": QWEN3_5,
    "recurrent_gemma": {
        "block_types": ["recurrent", "attention"], "logits_soft_cap": 30.0,
        "num_key_value_heads": 1,
    },
    "rwkv7": {f"{name}_low_rank_dim": 64 for name in ("a", "v", "gate", "decay")},
    "smollm3": {**NO_WINDOW, "no_rope_layer_interval": 2},
    "spark2_5": {"rope_parameters": {SLIDING: ROPE, FULL: ROPE}},
    "stablelm": {"use_qkv_bias": True},
    "step3p5": {"moe_layers_enum": "1"},
    "youtu_llm": MHA,
}
# fmt: on

# Types that nest their language model in `text_config`: the type of that model.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma3n": "gemma3n_text",
    "gemma4": "gemma4_text",
    "kimi_k25": "deepseek_v3",
    "kimi_k3": "kimi_k3_text",
    "kimi_vl": "deepseek_v3",
    "lfm2-vl": "lfm2",
    "llama4": "llama4_moe_text",
    "minimax_m3_vl": "minimax_m3_text",
    "mistral3": "ministral3",
    "pixtral": "llama",
    "qwen2_vl": "qwen2",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}

# Where the arguments of the text types without a module of their own are defined.
TEXT_ARGS = {
    "gemma3n_text": ("gemma3n", "TextConfig"),
    "kimi_k3_text": ("kimi_k3", "TextArgs"),
    "llama4_moe_text": ("llama4", "TextArgs"),
    "minimax_m3_text": ("minimax_m3_vl", "TextArgs"),
    "qwen3_5_text": ("qwen3_5", "TextModelArgs"),
    "qwen3_5_moe_text": ("qwen3_5", "TextModelArgs"),
}

WITH_VISION = ("gemma3", "gemma4", "qwen3_5", "qwen3_5_moe")
OUTER_KEYS = {"vision_config", "quantization", "quantization_config", "architectures"}


def module(model_type: str) -> ModuleType:
    """The mlx-lm module that implements a model type."""
    return importlib.import_module(f"mlx_lm.models.{MODEL_REMAPPING.get(model_type, model_type)}")


def model_types() -> list[str]:
    """Every model type of the installed mlx-lm, and "mistral", less `UNSUPPORTED`."""
    names = {found.name for found in pkgutil.iter_modules(mlx_lm.models.__path__)} | {"mistral"}
    return sorted(name for name in names - UNSUPPORTED.keys() if hasattr(module(name), "Model"))


def _flat_config(model_type: str, overrides: Config) -> Config:
    home, name = TEXT_ARGS.get(model_type, (model_type, "ModelArgs"))
    fields = {field.name: field for field in dataclasses.fields(getattr(module(home), name))}
    chosen = {**DIFFERENCES.get(model_type, {}), **overrides}
    values = {**COMMON, **chosen}
    values.setdefault("head_dim", values["hidden_size"] // values["num_attention_heads"])
    for key, aliases in ALIASES.items():
        for alias in aliases.split():
            values.setdefault(alias, values[key])
    result = {"model_type": model_type}
    for key, value in values.items():
        if isinstance(value, tuple):
            value = list(itertools.islice(itertools.cycle(value), values["num_hidden_layers"]))
        if key in fields and value is None and fields[key].default is None:
            continue
        if key in fields or key in chosen:
            result[key] = value
    return result


def config(model_type: str, **overrides: Any) -> Config:
    """The config.json of a tiny model. Overrides reach a nested `text_config`."""
    if model_type in UNSUPPORTED:
        raise ValueError(f"{model_type} {UNSUPPORTED[model_type]}")
    if model_type in WRAPPERS:
        outer = {key: overrides.pop(key) for key in OUTER_KEYS & overrides.keys()}
        text = _flat_config(WRAPPERS[model_type], overrides)
        result = {"model_type": model_type, "text_config": text}
        result |= {key: text[key] for key in ("vocab_size", "tie_word_embeddings") if key in text}
        if model_type in WITH_VISION:
            result["vision_config"] = {"hidden_size": 64}
        result |= outer
    else:
        result = _flat_config(model_type, overrides)
    tokens = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
    # The round trip through JSON unshares the nested values, which mlx-lm modifies.
    return json.loads(json.dumps(tokens | result))
