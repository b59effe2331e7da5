"""Write tiny random-weight checkpoints that stock mlx-lm loads.

The `NAMED` types are written in the Hugging Face tensor layout, the others in mlx-lm's own.
As on the hub, gpt_oss has MXFP4 experts; pass `quantization_config=None` for float ones.
MLX multiplies float experts on the CPU in float32 only: to run an unquantized mixture of experts
there, pass `dtype="float32"` or call `set_dtype` on the loaded model.
"""

import copy
import functools
import json
import math
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from hf_layouts import LAYOUTS, to_hugging_face
from mlx.utils import tree_flatten
from tiny_configs import BOS, EOS, Config, config, module
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

NAMED = tuple(LAYOUTS)

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message['role'] }}: {{ message['content'] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)

# Modules whose own norm class starts at ones, yet multiplies by 1 + weight.
OFFSET_NORMS = {"gemma", "gemma2", "gemma3_text", "nemotron", "recurrent_gemma"}
# Types that leave the 1 / sqrt(head_dim) of attention to the gain of the key norm.
UNSCALED_ATTENTION = ("gemma3n", "gemma4")
FLOAT32 = ("A_log", "e_score_correction_bias")
HEADS = ("lm_head", "model.embed_out", "output", "lm_head.linear")


def _draw(
    rng: np.random.Generator, name: str, owner: nn.Module, initial: mx.array, model_type: str
) -> np.ndarray:
    """Random values for one parameter, sized to keep the activations near one."""
    shape = initial.shape
    path, _, leaf = name.rpartition(".")
    if leaf == "A_log":
        return np.log(rng.uniform(0.05, 2.0, shape))
    if "bias" in leaf:
        return rng.normal(0, 0.1, shape)
    if isinstance(owner, nn.Embedding):
        # Gemma scales its embeddings up, so a larger tied table would only predict the input.
        scale = 1.1 if "gemma" in model_type else 2.0
        return rng.normal(0, scale / math.sqrt(shape[-1]), shape)
    if isinstance(owner, nn.Conv1d):
        return rng.normal(0, math.prod(shape[1:]) ** -0.5, shape)
    if sum(size > 1 for size in shape) > 1 and not mx.all(initial == 1).item():
        scale = 2.0 if path.removeprefix("language_model.") in HEADS else 1.0
        return rng.normal(0, scale / math.sqrt(shape[-1]), shape)
    if not shape:
        return np.array(initial.item())
    home = type(owner).__module__.rpartition(".")[2]
    offset = home in OFFSET_NORMS and "Norm" in type(owner).__name__
    constant = mx.all(initial == initial.flatten()[0]).item()
    neutral = initial.flatten()[0].item() if constant and not offset else 0.0
    gain = neutral + rng.uniform(-0.4, 0.4, shape)
    if model_type.startswith(UNSCALED_ATTENTION) and path.endswith(".k_norm"):
        return gain / math.sqrt(shape[-1])
    return gain


def build(
    model_type: str, *, seed: int = 0, dtype: str = "bfloat16", **overrides: Any
) -> tuple[nn.Module, Config]:
    """The model that loading the checkpoint of `save` gives, and its config."""
    settings = config(model_type, **overrides)
    source = module(model_type)
    model = source.Model(source.ModelArgs.from_dict(copy.deepcopy(settings)))
    if model_type in ("gemma3", "gemma3_text") and settings["tie_word_embeddings"]:
        # Gemma 3 ties its head when `sanitize` finds none.
        getattr(model, "language_model", model).sanitize({})

    owners = dict(model.named_modules())
    rng = np.random.default_rng(seed)
    weights = []
    for name, initial in sorted(tree_flatten(model.parameters()), key=lambda item: item[0]):
        if mx.issubdtype(initial.dtype, mx.floating):
            owner = owners.get(name.rpartition(".")[0], model)
            values = mx.array(_draw(rng, name, owner, initial, model_type).astype(np.float32))
            kept = name.endswith(FLOAT32)
            weights.append((name, values if kept else values.astype(getattr(mx, dtype))))
    model.load_weights(weights, strict=False)

    if model_type == "gpt_oss" and settings["quantization_config"]:
        nn.quantize(
            model,
            32,
            4,
            mode="mxfp4",
            class_predicate=lambda path, _: path.endswith("_proj") and ".experts." in path,
        )
    model.eval()
    return model, settings


@functools.cache
def _tokenizer_json() -> str:
    """A byte-level tokenizer in which a byte's id is its value."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable}
    vocabulary |= {chr(256 + index): byte for index, byte in enumerate(others)}
    tokenizer = Tokenizer(models.BPE(vocabulary | {"<s>": BOS, "</s>": EOS}, []))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return tokenizer.to_str()


def save_tokenizer(folder: Path) -> None:
    """Write the byte-level tokenizer and its chat template."""
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "</s>",
        "unk_token": None,
        "clean_up_tokenization_spaces": False,
    }
    (folder / "tokenizer.json").write_text(_tokenizer_json(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


def save(
    folder: str | Path, model_type: str, *, seed: int = 0, dtype: str = "bfloat16", **overrides: Any
) -> Path:
    """Write a checkpoint of `model_type` to `folder`. Overrides are fields of its config."""
    model, settings = build(model_type, seed=seed, dtype=dtype, **overrides)
    weights = dict(tree_flatten(model.parameters()))
    if model_type in NAMED:
        weights = to_hugging_face(weights, settings)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(
        str(folder / "model.safetensors"),
        weights,
        metadata={"format": "pt" if model_type in NAMED else "mlx"},
    )
    (folder / "config.json").write_text(json.dumps({**settings, "torch_dtype": dtype}, indent=2))
    save_tokenizer(folder)
    return folder
