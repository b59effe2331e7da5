"""Find a checkpoint, and refuse by name one that mlx-lm would fail on or misread."""

import io
import json
import re
import sys
import textwrap
from pathlib import Path
from typing import Any

import mlx.core as mx
from huggingface_hub import errors as hub
from huggingface_hub import snapshot_download
from huggingface_hub.utils import tqdm
from mlx_lm.utils import _get_classes, load_config, load_model
from safetensors import SafetensorError, safe_open

from ..errors import PolarError
from . import polar_format
from .polar_format import SHARDS

_SMALL_FILES = [
    *("*.json", "*.py", "*.model", "*.tiktoken", "*.txt", "*.jinja"),
    *("LICEN[CS]E*", "NOTICE*", "USE_POLICY*"),
]
# Subfolders hold other formats of the same model, apart from further chat templates.
_SUBFOLDERS = [f"*/*.{suffix}" for suffix in ("json", "py", "model", "txt", "safetensors")]
_USE_ORIGINAL = "Use the unquantized model that it was made from."


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


def locate(model: str | Path, revision: str | None = None, *, weights: bool = True) -> Path:
    """The local folder of a path or a hub id. `weights=False` fetches only the small files."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise PolarError(f"{path} is a file. Give a folder with config.json and safetensors.")
    try:
        if weights:
            return Path(_snapshot(model, revision, [*_SMALL_FILES, SHARDS]))
        return Path(_snapshot(model, revision, _SMALL_FILES, tqdm_class=_NoBar))
    except PolarError as error:
        # Offline, a snapshot that another program fetched lacks files that we can do without.
        cached = getattr(error.__cause__, "snapshot_path", None)
        if cached and any(Path(cached).glob(SHARDS if weights else "config.json")):
            return Path(cached)
        raise


def download_bytes(model: str | Path, revision: str | None = None) -> int:
    """The bytes of weights that `locate` has still to fetch."""
    if Path(model).expanduser().exists():
        return 0
    try:
        files = _snapshot(model, revision, [SHARDS], dry_run=True, tqdm_class=_NoBar)
    except PolarError:
        # A dry run needs the hub. Without it the weights are cached, or this says why not.
        locate(model, revision)
        return 0
    return sum(file.file_size for file in files if file.will_download)


def read_config(folder: Path, trust_remote_code: bool = False) -> dict:
    """config.json as mlx-lm reads it, once it is known to describe a model that loads."""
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

    if polar_format.layers(config) is None and config.get("model_file"):
        if not trust_remote_code:
            raise PolarError(
                f"{folder} runs its own code ({config['model_file']}). "
                "Read that file, then pass --trust-remote-code."
            )
    else:
        try:
            _get_classes(config)
        except (ValueError, AttributeError) as error:
            raise PolarError(
                f"mlx-lm has no model of type {model_type!r}. If it is new, upgrade mlx-lm."
            ) from error

    foreign = {**(config.get("text_config") or {}), **config}.get("quantization_config")
    if foreign and not config.get("quantization") and not _mlx_lm_reads(foreign):
        method = foreign.get("quant_method", "an unnamed method")
        raise PolarError(
            f"{folder} is quantized with {method}, in a form that mlx-lm cannot read. "
            + _USE_ORIGINAL
        )
    return config


def context_length(config: dict) -> int:
    """The longest sequence that a config allows. Scaled rotary positions have no hard end."""
    config = config | (config.get("text_config") or {})
    longest = config.get("n_positions") or config.get("max_position_embeddings")
    return longest if longest and not config.get("rope_scaling") else sys.maxsize


def check_weights(folder: Path) -> None:
    """Check from their headers that the shards are all there, whole and readable."""
    present = {file.name for file in folder.glob(SHARDS)}
    if not present:
        raise PolarError(f"{folder} has no {SHARDS}. {_other_format(folder)}")
    index = folder / "model.safetensors.index.json"
    try:
        named = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else ()
    except (ValueError, KeyError, TypeError) as error:
        raise PolarError(f"{index} is damaged. Download it again.") from error
    # An index that names none of the shards was copied from another model; mlx-lm ignores it.
    if present.intersection(named) and (missing := sorted(set(named) - present)):
        raise PolarError(f"{folder} lacks {', '.join(missing)}. Download the model again.")
    count = re.search(r"-of-(\d+)\.", min(present))
    if count and not named and len(present) < int(count[1]):
        raise PolarError(
            f"{folder} has {len(present)} of {int(count[1])} shards. Download the rest."
        )
    if any(dtype.startswith("F8") for _, dtype in tensors(folder).values()):
        _check_fp8(folder)


def tensors(folder: Path) -> dict[str, tuple[Path, str]]:
    """Each tensor's shard and safetensors dtype, by name."""
    found: dict[str, tuple[Path, str]] = {}
    for file in sorted(folder.glob(SHARDS)):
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


def one_line(error: Exception) -> str:
    """Another library's message, cut to fit in one of ours."""
    return textwrap.shorten(str(error), 300, placeholder=" ...").rstrip(".")


def _snapshot(model: str | Path, revision: str | None, patterns: list[str], **options: Any) -> Any:
    try:
        return snapshot_download(
            str(model),
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=_SUBFOLDERS,
            **options,
        )
    except Exception as error:  # The hub's errors and its HTTP client's have no common base.
        raise PolarError(_hub_failure(model, revision, error)) from error


def _hub_failure(model: str | Path, revision: str | None, error: Exception) -> str:
    match error:
        case hub.HFValidationError():
            return f"There is no folder {model}, and it is not a hub id (owner/name)."
        case hub.GatedRepoError():
            return (
                f"{model} is gated. Accept its terms at https://huggingface.co/{model}, "
                "then run `hf auth login`."
            )
        case hub.RepositoryNotFoundError():
            return (
                f"There is no folder or hub model {model}. Check the spelling; "
                "if it is private, run `hf auth login`."
            )
        case hub.RevisionNotFoundError():
            return f"{model} has no revision {revision!r}. Give a branch, a tag or a commit."
        case hub.LocalEntryNotFoundError():
            return (
                f"{model} is not a folder or in the cache, and the hub cannot be reached. "
                "Check the spelling, the connection and HF_HUB_OFFLINE."
            )
    return f"Could not download {model}: {one_line(error)}. Run the command again to resume."


def _other_format(folder: Path) -> str:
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
    return quantization.get("quant_method") in ("bitnet", "mxfp4", "mxfp8", "fp8")


def _check_fp8(folder: Path) -> None:
    """MLX reads FP8 as bytes. Only some architectures decode them, so see whether this one does."""
    refusal = f"{folder} holds FP8 weights that mlx-lm does not dequantize. {_USE_ORIGINAL}"
    try:
        model, config = load_model(
            folder, lazy=True, strict=False, model_config={"model_file": None}
        )
    except (ValueError, RuntimeError, KeyError) as error:
        raise PolarError(refusal) from error
    weights = [module.weight for module in model.modules() if "weight" in module]
    # Some scale the raw bytes, which gives floats too. Only the graph tells those apart.
    mx.export_to_dot(graph := io.StringIO(), *weights)
    decoded = "quantization" in config or "FP8" in graph.getvalue()
    if not decoded or any(weight.dtype == mx.uint8 for weight in weights):
        raise PolarError(refusal)
