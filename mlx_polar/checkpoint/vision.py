"""Open a vision-language checkpoint with mlx-vlm, which is imported only when it is needed."""

import copy
import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
lazy from mlx_vlm import utils
lazy from mlx_vlm.prompt_utils import apply_chat_template
lazy from mlx_vlm.utils import (
    get_model_type,
    load_image_processor,
    load_model,
    load_processor,
    prepare_inputs,
    should_add_special_tokens,
)

from ..errors import PolarError, one_line
from ..model.vision import Prompt, adapt
from ..quant.chunks import Tensors
from .translation.tensors import EMBEDDING, HEAD, find, translate

_TOWER = re.compile(r"vision|visual|image|vit\b", re.I)


def claims_tower(config: dict) -> bool:
    return any(_TOWER.search(key) and key.endswith("_config") and config[key] for key in config)


def has_tower(config: dict, tensors: Sequence[str]) -> bool:
    return claims_tower(config) and any(map(_TOWER.search, tensors))


def has_type(config: dict) -> bool:
    """Whether mlx-vlm has a model for this config."""
    name = str(get_model_type(config))
    return name.isidentifier() and importlib.util.find_spec(f"mlx_vlm.models.{name}") is not None


def load_stock(folder: Path) -> nn.Module:
    return adapt(load_model(folder, lazy=True))


def architecture(config: dict) -> tuple[Any, Any]:
    """mlx-vlm's package for a config, and the settings that its `Model` takes."""
    package, _ = utils.get_model_and_args(config)
    parts = ["text", "vision", "perceiver", "projector", "audio"]
    settings = package.ModelConfig.from_dict(config)
    return package, utils.update_module_configs(settings, package, config, parts)


def load_translated(folder: Path, config: dict, weights: Tensors) -> nn.Module:
    """The steps of mlx-vlm's `load_model`, on a config and tensors that were read for it."""
    config = {"text_config": config.get("llm_config", {}), "audio_config": {}} | copy.deepcopy(
        config
    )
    package, settings = architecture(config)
    model = package.Model(settings)

    def sanitize(weights: Tensors) -> Tensors:
        weights = utils.sanitize_weights(model, weights)
        for name, part in {"Vision": "vision", "Language": "text", "Audio": "audio"}.items():
            own = getattr(settings, f"{part}_config", None)
            if own is not None and hasattr(package, f"{name}Model"):
                weights = utils.sanitize_weights(getattr(package, f"{name}Model"), weights, own)
        return weights

    weights = translate(weights, model, config, sanitize)
    names = {*weights}
    model = adapt(
        utils.load_model_weights(model, config, weights, folder, lazy=True, declared_keys=names)
    )
    head, embedding = find(HEAD, weights), find(EMBEDDING, weights)
    if head and embedding and weights[f"{head}.weight"] is weights[f"{embedding}.weight"]:
        model.tie(head, embedding)
    return model


class Processor:
    """Turns images and a chat into a prompt, as `mlx_vlm.generate` does."""

    def __init__(self, folder: Path, config: dict, trust_remote_code: bool):
        self.config, options = config, {"trust_remote_code": trust_remote_code}
        try:
            self.own = load_processor(folder, False, **options)
            if (images := load_image_processor(folder, **options)) is not None:
                self.own.image_processor = images
        except Exception as error:  # transformers raises many kinds.
            raise PolarError(
                f"The processor of {folder} cannot be loaded: {one_line(error)}."
            ) from error
        if not hasattr(self.own, "image_processor"):
            raise PolarError(f"{folder} has no processor for images.")

    def prompt(self, images: Sequence[Any], turns: list[dict]) -> Prompt:
        try:
            text = apply_chat_template(self.own, self.config, turns, num_images=len(images))
            inputs = prepare_inputs(
                self.own,
                images=list(images),
                prompts=text,
                image_token_index=self.config.get("image_token_index"),
                add_special_tokens=should_add_special_tokens(self.config["model_type"], self.own),
            )
        except Exception as error:
            raise PolarError(
                f"The model's processor fails on an image: {one_line(error)}."
            ) from error
        inputs = {
            name: x for name, x in inputs.items() if x is not None and name != "attention_mask"
        }
        tokens = inputs.pop("input_ids").astype(mx.int32)
        return Prompt(tokens, inputs, tokens.shape[1])
