"""Fuse a LoRA or DoRA adapter into a model's weights, lazily, so a layer at a time."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from ..errors import PolarError, one_line
from ..model.layers import Layer, kind_of
from ..quant.chunks import Tensors

_PEFT_PART = re.compile(
    r"(.*)\.(lora_A|lora_B|lora_embedding_[AB]|lora_magnitude_vector)(\.weight)?"
)


class Adapter:
    """PEFT's are fused into the tensors as transformers names them, and mlx-lm's into its model."""

    def __init__(self, path: str | Path):
        self.folder = Path(path).expanduser()
        try:
            self.config = json.loads((self.folder / "adapter_config.json").read_bytes())
            self.peft = "peft_type" in self.config
            self.file = self.folder / (
                "adapter_model.safetensors" if self.peft else "adapters.safetensors"
            )
            self.names = [name.removeprefix("base_model.model.") for name in mx.load(self.file)]
        except (OSError, ValueError, RuntimeError, TypeError) as error:
            raise PolarError(
                f"{path} is not an mlx-lm or PEFT adapter: {one_line(error)}."
            ) from error
        if self.peft and self.config["peft_type"] != "LORA":
            raise PolarError(
                f"{path} is a {self.config['peft_type']} adapter. Only LoRA can be fused."
            )
        if str(self.config.get("init_lora_weights")).startswith(
            ("pissa", "olora", "corda", "loftq")
        ):
            raise PolarError(f"{path} was trained on a changed base. Merge it with PEFT first.")

    def fuse_tensors(self, weights: Tensors) -> Tensors:
        if not self.peft:
            return weights
        fused, layers = dict(weights), defaultdict[str, Tensors](dict)
        for name, tensor in mx.load(self.file).items():
            name = name.removeprefix("base_model.model.").replace(".base_layer.", ".")
            if match := _PEFT_PART.fullmatch(name):
                layers[match[1]][match[2]] = tensor.astype(mx.float32)
            else:  # A module that was trained whole.
                fused[
                    name
                    if name == "lm_head.weight" and name not in weights
                    else self._find(name, weights)
                ] = tensor
        for path, parts in layers.items():
            weight = fused[name := self._find(f"{path}.weight", fused)]
            embeds = "lora_embedding_A" in parts
            a, b = (parts[f"lora_{'embedding_' * embeds}{side}"] for side in "AB")
            alphas = self.config.get("alpha_pattern") or {}
            own = (alphas[key] for key in alphas if re.fullmatch(rf"(.*\.)?({key})", path))
            rank = math.sqrt(len(a)) if self.config.get("use_rslora") else len(a)
            change = next(own, self.config.get("lora_alpha", 8)) / rank * b @ a
            turned = embeds or (self.config.get("fan_in_fan_out") and "lm_head" not in path)
            total = self._sum(
                path, weight.T if turned else weight, change, parts.get("lora_magnitude_vector")
            )
            fused[name] = (total.T if turned else total).astype(weight.dtype)
        return fused

    def fuse_modules(self, model: nn.Module) -> None:
        """A quantized layer becomes a float32 one, so that no small change is rounded away."""
        if self.peft:
            return
        tensors, modules = mx.load(self.file), dict(model.named_modules())
        scale = self.config.get("lora_parameters", {}).get("scale", 20.0)
        for path in [name.removesuffix(".lora_a") for name in tensors if name.endswith(".lora_a")]:
            if path not in modules or not kind_of(modules[path]):
                raise self._misfit(path)
            layer = Layer(stored := modules[path])
            a, b = (tensors.pop(f"{path}.lora_{side}").astype(mx.float32) for side in "ab")
            change = b @ a if layer.is_routed else a @ b if layer.is_embedding else (a @ b).T
            total = self._sum(path, layer.weight, scale * change, tensors.pop(f"{path}.m", None))
            dense = layer.kind(*[1] * total.ndim)
            dense.pop("bias", None)
            dense.weight = total.astype(
                stored.weight.dtype if type(stored) is layer.kind else mx.float32
            )
            if "bias" in stored:
                dense.bias = stored.bias
            model.update_modules(tree_unflatten([(path, dense)]))
        own = dict(tree_flatten(model.parameters()))
        for name in (n for n, x in tensors.items() if n not in own or own[n].shape != x.shape):
            raise self._misfit(name)
        model.load_weights(list(tensors.items()), strict=False)

    def _sum(
        self, path: str, weight: mx.array, change: mx.array, sizes: mx.array | None
    ) -> mx.array:
        """DoRA also gives each row's norm."""
        if weight.shape != change.shape:
            raise self._misfit(path)
        total = weight + change
        return (
            total if sizes is None else total * (sizes / mx.linalg.norm(total, axis=-1))[..., None]
        )

    def _find(self, name: str, weights: Tensors) -> str:
        """transformers nests a model under other names in memory than in its files."""

        def inner(name: str) -> str:
            return re.sub(r"^((model|language_model|transformer)\.)*", "", name)

        found = [name] if name in weights else [key for key in weights if inner(key) == inner(name)]
        if len(found) != 1:
            raise self._misfit(name)
        return found[0]

    def _misfit(self, name: str) -> PolarError:
        return PolarError(
            f"The adapter {self.folder} was not made for this model: {name} does not fit."
        )
