"""Tiny random models that transformers builds, saves and runs: the truth about a source.

Their settings are those of `tiny_configs` wherever transformers has the field, so few are at their
defaults. This needs torch.
"""

import copy
import dataclasses
import itertools
from pathlib import Path

import numpy as np
import tiny_configs
import tiny_models
import torch
import transformers
from mlx_lm.utils import MODEL_REMAPPING
from tiny_configs import BOS, EOS, FULL, MHA, SLIDING, TIED
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

BASE = 300.0
"""A rotary base so far from any default that a few tokens show whether it was read."""
FIXED_BASES = {"olmo3": BASE, "recurrent_gemma": 10000.0}
"""mlx-lm takes one base for all of OLMo 3's blocks, and none for RecurrentGemma's."""
TOKENS = np.random.default_rng(0).integers(0, 250, (1, 40))
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    "llama3": {
        "rope_type": "llama3",
        "factor": 4.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 128,
    },
}
# Types that `AutoModelForCausalLM` makes of a vision-language model.
TEXT_TYPES = ("qwen3_5_text", "qwen3_5_moe_text", "gemma3n_text")
UNTRIED = {
    "gemma3n": "Its tower needs timm. `gemma3n_text` is tried",
    "minimax": "transformers' is MiniMax-Text-01, and mlx-lm's is M2. `minimax_m2` is tried",
    "pixtral": "To transformers it is a tower alone. `llava` is tried",
    "step3p5": "transformers has its config, but no model of it alone",
}

LINEAR = "linear_attention"
# fmt: off
# Transformers' own choice of these depends on the other settings.
LEFT_TO_TRANSFORMERS = {"rope_theta", "rope_scaling", "partial_rotary_factor", "layer_types"}
VISION = {
    "depth": 1, "num_hidden_layers": 1, "hidden_size": 32, "embed_dim": 32, "intermediate_size": 32,
    "num_heads": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16,
    "out_hidden_size": 128, "image_size": 28, "patch_size": 14, "deepstack_visual_indexes": [0],
    "vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32,
}
WINDOWS = {"layer_types": (SLIDING, FULL)}
HYBRID = {"layer_types": (LINEAR, FULL)}
MROPE = {"rope_parameters": {"rope_theta": BASE, "mrope_section": [4, 6, 6]}}
DIFFERENCES: dict[str, dict] = {
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "glm4_moe_lite", "minicpm3", "mistral4"], MHA),
    **dict.fromkeys(["afmoe", "exaone4", "exaone_moe", "olmo3"], WINDOWS),
    **dict.fromkeys(["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid"], HYBRID),
    **{f"qwen{kind}_text": MROPE for kind in ("2_vl", "2_5_vl", "3_vl", "3_vl_moe")},
    # mlx-lm's models of these types are always tied.
    **dict.fromkeys(["cohere", "gemma", "gemma2"], TIED),
    # With few heads, the indexer's scores tie at zero.
    **dict.fromkeys(["deepseek_v32", "glm_moe_dsa"], MHA | {"index_n_heads": 32}),
    "bailing_hybrid": MHA | HYBRID,
    "cohere2": WINDOWS | TIED,
    "gemma3_text": WINDOWS | {"final_logit_softcapping": None},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": BASE},
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "falcon_h1": {"mamba_d_ssm": 256, "lm_head_multiplier": 0.75},
    "glm": {"partial_rotary_factor": 1.0},
    "gemma3n_text": tiny_configs.DIFFERENCES["gemma3n_text"] | WINDOWS | TIED,
    "gemma4_text": tiny_configs.DIFFERENCES["gemma4_text"] | WINDOWS,
    "gemma4_unified_text": {"global_head_dim": 64, **WINDOWS},
    "gpt2": {"n_inner": None, **TIED},
    "gpt_neox": {"intermediate_size": 512},
    "gptj": {"rotary_dim": 16, "n_inner": None},
    "granitemoehybrid": {"layer_types": ("mamba", "attention"), "position_embedding_type": "rope"},
    "jamba": tiny_configs.DIFFERENCES["jamba"],
    "kimi_linear": MHA | HYBRID | {"linear_num_heads": 2, "q_lora_rank": None},
    "lfm2": {"layer_types": ("conv", FULL), **TIED},
    "lfm2_moe": {"layer_types": ("conv", FULL), **TIED},
    "llama4_text": {"num_experts_per_tok": 1, "num_hidden_layers": 4},
    "longcat_flash": MHA | {"zero_expert_num": 1},
    "mamba2": {"head_dim": 64},
    "muse_glimmer": {"projector_hidden_size": 32, "out_hidden_size": 128},
    "minimax_m3_vl_text": {"rotary_dim": 16},
    "nanochat": {"final_logit_softcapping": 15.0},
    "nemotron_h": {"hybrid_override_pattern": "M*-E"},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "num_key_value_heads": 1},
}
# fmt: on


def model_types() -> list[str]:
    """The types that both transformers and mlx-lm have."""
    known = {*tiny_configs.model_types(), *MODEL_REMAPPING, *TEXT_TYPES}
    return sorted(name for name in known if name in CONFIG_MAPPING and name not in UNTRIED)


def config(model_type: str, scaling: str | None = None, outer: dict | None = None, **overrides):
    """Overrides reach a nested `text_config`, and `outer` the config around it."""
    cls = CONFIG_MAPPING[model_type]
    fields = {field.name for field in dataclasses.fields(cls)}
    chosen = DIFFERENCES.get(model_type, {}) | (outer or {})
    if "text_config" in fields:
        default = cls()
        nested = {"text_config": config(default.text_config.model_type, scaling, **overrides)}
        if default.vision_config is not None or "vision_config" in chosen:
            tower = default.vision_config or cls.sub_configs["vision_config"]()
            small = {key: value for key, value in VISION.items() if hasattr(tower, key)}
            nested["vision_config"] = type(tower)(**small | chosen.get("vision_config", {}))
        tied = getattr(nested["text_config"], "tie_word_embeddings", False)
        return cls(**chosen | nested, tie_word_embeddings=tied)

    values = {k: v for k, v in tiny_configs.COMMON.items() if k not in LEFT_TO_TRANSFORMERS}
    values |= {"head_dim": 32, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
    values |= (chosen := chosen | overrides)
    for key, aliases in tiny_configs.ALIASES.items():
        values = dict.fromkeys(aliases.split() if key in values else [], values.get(key)) | values
    settings = {}
    for key in (fields & values.keys()) | chosen.keys():
        value = values[key]
        if isinstance(value, tuple):
            value = list(itertools.islice(itertools.cycle(value), values["num_hidden_layers"]))
        settings[key] = copy.deepcopy(value)
    result = cls(**settings)
    if (rope := getattr(result, "rope_parameters", None)) and "rope_parameters" not in overrides:
        by_layer = [part for part in rope.values() if isinstance(part, dict)]
        for number, part in enumerate(by_layer or [rope], 1):
            part["rope_theta"] = FIXED_BASES.get(model_type, BASE * number**2)
        if scaling:
            (rope.get(FULL) or rope).update(SCALINGS[scaling])
    return result


def build(model_type: str, scaling: str | None = None, **overrides):
    """No weight is constant, and the activations stay near one."""
    settings = config(model_type, scaling, **overrides)
    torch.manual_seed(0)
    model = _auto(settings).from_config(settings, dtype=torch.float32)
    tensors = [*model.named_parameters()]
    tensors += [(name, x) for name, x in model.named_buffers() if name.endswith("_bias")]
    for name, x in tensors:
        if sum(size > 1 for size in x.shape) > 1 and "A_log" not in name:
            x.data.normal_(0, 0.3 if "conv" in name.split(".")[-2] else 0.06)
        elif x.is_floating_point():
            x.data += 0.15 * torch.randn_like(x)
        if model_type.startswith(tiny_models.UNSCALED_ATTENTION) and ".k_norm." in name:
            x.data /= x.numel() ** 0.5
    return model.eval()


def save(folder: Path, model_type: str, scaling: str | None = None, **overrides) -> Path:
    """Plain `save_pretrained`, with the byte-level tokenizer."""
    transformers.logging.disable_progress_bar()
    build(model_type, scaling, **overrides).save_pretrained(folder)
    tiny_models.save_tokenizer(folder)
    return folder


def logits(folder: Path, tokens: np.ndarray = TOKENS) -> np.ndarray:
    """What transformers computes from a folder, in float32."""
    settings = transformers.AutoConfig.from_pretrained(folder)
    model, problems = _auto(settings).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not problems["missing_keys"] and not problems["mismatched_keys"], problems
    with torch.no_grad():
        return model(input_ids=torch.tensor(tokens), use_cache=False).logits.numpy()


def _auto(settings):
    sees = hasattr(settings, "vision_config") or settings.model_type == "mistral4"
    return AutoModelForImageTextToText if sees else AutoModelForCausalLM
