"""Read a folder's config and shards, and refuse by name what cannot be read rightly."""

import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path

import mlx.core as mx
from mlx_lm.utils import _get_classes, load_config
from safetensors import SafetensorError, safe_open

from .. import formats
from ..errors import PolarError
from ..formats.format import SHARDS
from ..quant.chunks import Tensors
from . import download, vision
from .translation.config import translate
from .translation.tensors import decode_fp8

_USE_ORIGINAL = "Use the unquantized model that it was made from."
_FP8 = "F8_E4M3"


def preview(model: str | Path, revision: str | None, trust_remote_code: bool) -> dict:
    """A model's config. One that cannot be read is refused before its weights are fetched."""
    folder = download.locate(model, revision, weights=False)
    config = read_config(folder, trust_remote_code)
    unseen = _foreign(config) and not any(folder.glob(SHARDS))
    if unseen and (dtypes := download.remote_dtypes(model, revision)):
        check_quantization(model, config, dtypes)
    return config


def read_config(folder: Path, trust_remote_code: bool = False, translated: bool = True) -> dict:
    """config.json, once it is known to describe a model that mlx-lm or mlx-vlm has."""
    file = folder / "config.json"
    if not file.is_file():
        raise PolarError(f"{folder} has no config.json. {_other_format(folder)}")
    try:
        config = load_config(folder)
        model_type = config["model_type"]
    except (ValueError, OSError) as error:
        raise PolarError(f"{file} is not valid JSON ({error}). Download it again.") from error
    except (KeyError, TypeError) as error:
        raise PolarError(f"{file} has no model_type, so it is no mlx-lm model.") from error

    if not formats.stored_in(config).model_file and config.get("model_file"):
        if not trust_remote_code:
            raise PolarError(
                f"{folder} runs its own code ({config['model_file']}). "
                "Read that file, then pass --trust-remote-code."
            )
        return config
    config = translate(config) if translated else config
    if not (has_text_model(config) or (vision.claims_tower(config) and vision.has_type(config))):
        raise PolarError(
            f"mlx-lm has no model of type {model_type!r}. If it is new, upgrade mlx-lm."
        )
    return config


def has_text_model(config: dict) -> bool:
    """Whether mlx-lm has the type."""
    try:
        return bool(config.get("model_file") or _get_classes(config))
    except ValueError, AttributeError:
        return False


def has_draft_head(folder: Path, config: dict) -> bool:
    """Whether there are tensors for multi-token prediction: named so, or past the last block."""
    depth = (config | (config.get("text_config") or {})).get("num_hidden_layers")
    extra = re.compile(rf"(^|\.)(mtp|nextn)\w*\.|^model\.(language_model\.)?layers\.{depth}\.")
    return any(map(extra.search, tensors(folder)))


def context_length(config: dict) -> int:
    """The longest sequence that a config allows. Scaled rotary positions have no hard end."""
    config = config | (config.get("text_config") or {})
    longest = config.get("n_positions") or config.get("max_position_embeddings")
    return longest if longest and not config.get("rope_scaling") else sys.maxsize


def shards(folder: Path) -> list[Path]:
    """The weight files that transformers would read. Others may be left from an earlier save."""
    present = {file.name for file in folder.glob(SHARDS)}
    if not present:
        raise PolarError(f"{folder} has no {SHARDS}. {_other_format(folder)}")
    index = folder / "model.safetensors.index.json"
    try:
        named = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else ()
    except (ValueError, KeyError, TypeError) as error:
        raise PolarError(f"{index} is damaged. Download it again.") from error
    numbered = [name for name in present if re.search(r"-of-\d+\.", name)]
    if "model.safetensors" in present and numbered and "model.safetensors" not in named:
        return [folder / "model.safetensors"]
    # An index that names none of the shards was copied from another model; mlx-lm ignores it.
    if present.intersection(named):
        wanted = {name for name in named if Path(name).match(SHARDS)}
        if missing := sorted(wanted - present):
            raise PolarError(f"{folder} lacks {', '.join(missing)}. Download the model again.")
        return [folder / name for name in sorted(wanted)]
    count = re.search(r"-of-(\d+)\.", min(present))
    if count and not named and len(present) < int(count[1]):
        raise PolarError(
            f"{folder} has {len(present)} of {int(count[1])} shards. Download the rest."
        )
    return [folder / name for name in sorted(present)]


def tensors(folder: Path) -> dict[str, tuple[Path, str]]:
    """Each tensor's shard and safetensors dtype, by name."""
    found: dict[str, tuple[Path, str]] = {}
    for file in shards(folder):
        try:
            with safe_open(file, "numpy") as shard:
                dtypes = {name: shard.get_slice(name).get_dtype() for name in shard.offset_keys()}
        except (SafetensorError, OSError) as error:
            if file.is_file() and file.stat().st_size < 1024 and b"git-lfs" in file.read_bytes():
                raise PolarError(f"{file} is a Git LFS pointer. Run `git lfs pull`.") from error
            raise PolarError(
                f"{file} is truncated or damaged ({error}). Download it again."
            ) from error
        if twice := min(dtypes.keys() & found.keys(), default=None):
            raise PolarError(
                f"{twice} is in both {found[twice][0]} and {file.name}. Remove the stale shard."
            )
        found |= {name: (file, dtype) for name, dtype in dtypes.items()}
    return found


def read_weights(folder: Path, config: dict) -> Tensors:
    """Every tensor, lazily, with FP8 decoded unless mlx-lm runs it as it is."""
    weights = {name: w for file in shards(folder) for name, w in mx.load(file).items()}
    packed = [name for name, (_, dtype) in tensors(folder).items() if dtype == _FP8]
    if not packed or config.get("quantization") or _mlx_lm_reads(_foreign(config)):
        return weights
    return decode_fp8(weights, packed, config | {"quantization_config": _foreign(config)})


def check_quantization(name: str | Path, config: dict, dtypes: Mapping[str, str]) -> bool:
    """Whether `read_weights` gives plain floats, whatever quantization the config claims."""
    kinds = {dtype for key, dtype in dtypes.items() if "weight" in key or "_proj" in key}
    foreign, floats = _foreign(config), {"F64", "F32", "F16", "BF16"}
    if kinds <= floats and foreign.get("quant_method") != "bitnet":
        return True
    if config.get("quantization") or _mlx_lm_reads(foreign):
        return False
    if kinds <= floats | {_FP8, "F8_E8M0"}:
        return True
    if foreign or any(kind.startswith("F8") for kind in kinds):
        method = foreign.get("quant_method", "an unnamed method")
        raise PolarError(
            f"{name} is quantized with {method}, in a form that mlx-lm cannot read. {_USE_ORIGINAL}"
        )
    return False


def _foreign(config: dict) -> dict:
    """The settings of another library's quantization."""
    stated = {**(config.get("text_config") or {}), **config}.get("quantization_config")
    return {} if config.get("quantization") else stated or {}


def _other_format(folder: Path) -> str:
    if (folder / "adapter_config.json").exists():
        return "It holds only an adapter: give it as --adapter-path, and its base model as --model."
    if any(folder.glob("*.gguf")):
        return f"It holds GGUF, which mlx-lm cannot read. {_USE_ORIGINAL}"
    if any(file.suffix in (".bin", ".pt", ".pth") for file in folder.glob("*")):
        return "It holds PyTorch weights: save them as safetensors with `save_pretrained`."
    return "Give a Hugging Face or MLX model in safetensors; GGUF and PyTorch files are not read."


def _mlx_lm_reads(quantization: dict) -> bool:
    """mlx-lm ignores methods it does not know, reads GPTQ as AWQ, and assumes some sizes."""
    match quantization:
        case {"quant_method": "awq"}:
            layout = str(quantization.get("version", "gemm")).lower()
            return quantization.get("bits", 4) == 4 and layout == "gemm"
        case {"quant_method": "compressed-tensors", "format": "pack-quantized"}:
            groups = [group["weights"] for group in quantization.get("config_groups", {}).values()]
            return all((w.get("num_bits"), w.get("group_size")) == (4, 32) for w in groups)
        case {"quant_method": "compressed-tensors", "format": layout}:
            return layout in ("nvfp4-pack-quantized", "mxfp4-pack-quantized")
        case {"quant_method": "modelopt"}:
            return quantization.get("quantization", quantization).get("quant_algo") == "NVFP4"
        case {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [32, 32]}:
            return True
    return quantization.get("quant_method") in ("bitnet", "mxfp4", "mxfp8")
