"""Tiny vision-language models that transformers builds and saves, each with a processor."""

import json
import math
import re
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
import transformers
import transformers_models as saved
from mlx.utils import tree_map
from PIL import Image
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as WITH_IMAGES,
)

from mlx_polar.checkpoint.vision import has_type

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (7, 7, 3), np.uint8)).resize(
    (84, 56), Image.BICUBIC
)
NORMAL = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
# The byte-level tokenizer ends at 257, so a family's own tokens are 258 and on.
QWEN = {
    "tokens": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
    "image": "<|vision_start|><|image_pad|><|vision_end|>",
    "config": {"image_token_id": 258, "vision_start_token_id": 259, "vision_end_token_id": 260}
    | {"video_token_id": 261},
    "preprocessor": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 14, **NORMAL}
    | {"merge_size": 2, "temporal_patch_size": 2, "min_pixels": 784, "max_pixels": 12544},
}
SECTIONS = {"rope_theta": saved.BASE, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
PIXTRAL = {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 112}, **NORMAL}
SQUARE = {"size": {"height": 28, "width": 28}, **NORMAL}
# fmt: off
FAMILIES = {
    **dict.fromkeys(["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"], QWEN),
    "qwen2_vl": QWEN | {"vision": {"hidden_size": 128}},
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe"], QWEN | {"text": {"rope_parameters": SECTIONS}}),
    "gemma3": {
        "tokens": {"image_token": "<i>", "boi_token": "<start_of_image>", "eoi_token": "<e>"},
        "image": "<start_of_image>",
        "config": {"image_token_index": 258, "boi_token_index": 259, "eoi_token_index": 260,
                   "mm_tokens_per_image": 4},
        "text": {"tie_word_embeddings": True},
        "preprocessor": {"image_processor_type": "Gemma3ImageProcessor", **SQUARE},
        "processor": {"image_seq_length": 4},
    },
    "gemma4": {
        "tokens": {"image_token": "<|image|>", "boi_token": "<b>", "eoi_token": "<e>"},
        "image": "<|image|>",
        "config": {"image_token_id": 258, "boi_token_id": 259, "eoi_token_id": 260},
        "text": {"pad_token_id": 0},
        "vision": {"patch_size": 16, "position_embedding_size": 128},
        "processor": {"image_processor": {"max_soft_tokens": 70, "patch_size": 16}},
    },
    "mistral3": {
        "tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "image": "[IMG]",
        "config": {"image_token_index": 258},
        "text": {"sliding_window": None},
        "vision": {"image_size": 112},
        "preprocessor": PIXTRAL | {"patch_size": {"height": 14, "width": 14}},
        "processor": {"patch_size": 14, "spatial_merge_size": 2},
    },
    "idefics3": {
        "tokens": ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"],
        "image": "<image>",
        "config": {"image_token_id": 258, "scale_factor": 2, "pad_token_id": 257},
        "vision": {"image_size": 56},
        "preprocessor": {"image_processor_type": "Idefics3ImageProcessor", **NORMAL,
                         "do_image_splitting": False, "size": {"longest_edge": 56},
                         "max_image_size": {"longest_edge": 56}},
        "processor": {"image_seq_len": 4},
    },
}
IDS = {"image_token_id": 258, "video_token_id": 261}
HALF = SECTIONS | {"mrope_section": [2, 3, 3], "partial_rotary_factor": 0.5}
# What `transformers_models.save` needs for some of the types that have no processor here.
OTHERS = {
    **dict.fromkeys(["glm4v", "glm4v_moe"], {"rope_parameters": HALF}),
    **dict.fromkeys(["glm_ocr", "paddleocr_vl"], saved.MROPE),
    **dict.fromkeys(["qwen4", "qwen4_moe"], saved.HYBRID),
    "aya_vision": {"outer": {"alignment_intermediate_size": 128}, "logit_scale": 1.0},
    "cohere2_vision": {"logit_scale": 1.0},  # transformers leaves it out.
    "gemma4_unified": {"outer": {"vision_config": {"patch_size": 16}}, **saved.TIED},
    "idefics2": {"sliding_window": None},
    "lfm2_vl": {"outer": {"vision_config": {"vision_use_head": False}}},
    "minicpmv4_7": {"outer": IDS},
    "muse_glimmer": {"layer_rope_theta": [saved.BASE, 0]},
    "paligemma": {"use_bidirectional_attention": False},  # mlx-vlm's is causal on text alone.
}
# fmt: on
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{% if p.type == 'image' %}IMAGE{% else %}{{ p.text }}{% endif %}"
    "{% endfor %}{% endif %}{% endfor %}{% if add_generation_prompt %} assistant: {% endif %}"
)


def other_types() -> list[str]:
    """Those that both transformers and mlx-vlm have, and that have no processor here."""
    shared = (name for name in WITH_IMAGES if has_type({"model_type": name}))
    return sorted(
        name for name in shared if name not in {*FAMILIES, "mistral4"}
    )  # It has no tower.


def save(folder: Path, model_type: str, **text) -> Path:
    family = FAMILIES[model_type]
    outer = family["config"] | {"vision_config": family.get("vision", {})}
    saved.save(folder, model_type, outer=outer, **family.get("text", {}) | text)
    named, tokenizer = family["tokens"], transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([*(named.values() if isinstance(named, dict) else named)], True)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    files = {
        "tokenizer": settings | ({"extra_special_tokens": named} if type(named) is dict else {}),
        "preprocessor": family.get("preprocessor"),
        "processor": family.get("processor"),
    }
    for name, content in files.items():
        if content:
            (folder / f"{name}_config.json").write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("IMAGE", family["image"]))
    return folder


def stock_run(folder: Path) -> tuple[np.ndarray, dict]:
    """The logits of stock mlx-vlm on a prompt with a picture, in float32, and the inputs."""
    import mlx_vlm
    from mlx_vlm.prompt_utils import apply_chat_template
    from mlx_vlm.utils import prepare_inputs

    model, processor = mlx_vlm.load(str(folder))
    model.update(
        tree_map(
            lambda x: x.astype(mx.float32) if x.dtype == mx.bfloat16 else x, model.parameters()
        )
    )
    text = apply_chat_template(processor, model.config, "What is in this picture?", num_images=1)
    inputs = prepare_inputs(processor, images=[PICTURE], prompts=text)
    inputs.pop("attention_mask", None)
    return np.array(model(**inputs, mask=None).logits), inputs


def stock_text_logits(folder: Path, tokens: np.ndarray) -> np.ndarray:
    from mlx_vlm.models.cache import make_prompt_cache
    from mlx_vlm.utils import load_model

    model = load_model(folder).language_model
    return np.array(model(mx.array(tokens), cache=make_prompt_cache(model)).logits[0])


def tower_sums(folder: Path) -> set[tuple[int, float]]:
    """The size and sum of each tower's tensors, which no renaming or transposing changes."""
    tensors = mx.load(folder / "model.safetensors")
    own = (x for name, x in tensors.items() if re.search("vision|visual|projector", name))
    return {(x.size, math.fsum(x.flatten().tolist())) for x in own}


def true_logits(folder: Path, inputs: dict) -> np.ndarray:
    """transformers' logits for those inputs."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    given = {name: torch.tensor(np.array(value)) for name, value in inputs.items()}
    given = {name: x if x.is_floating_point() else x.long() for name, x in given.items()}
    is_image = (given["input_ids"] == 258).long()
    if model.config.model_type.startswith("qwen"):
        given["mm_token_type_ids"] = is_image
    if model.config.model_type == "gemma3":
        given["token_type_ids"] = is_image
    if model.config.model_type == "gemma4":  # transformers takes it in patches, with their places.
        patches = given["pixel_values"].unfold(2, 16, 16).unfold(3, 16, 16)
        places = np.mgrid[: patches.shape[2], : patches.shape[3]][::-1].reshape(2, -1).T
        given["pixel_values"] = patches.permute(0, 2, 3, 4, 5, 1).reshape(1, len(places), -1)
        given["image_position_ids"] = torch.tensor(places.copy())[None]
    with torch.no_grad():
        return model(**given, use_cache=False).logits.numpy()
