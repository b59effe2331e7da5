"""Assemble a checkpoint's folder: shards, index, config and the source's own files."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_unflatten
from mlx_lm.utils import save_config

from ..errors import PolarError
from ..quant.basis import Basis, Change, Tilt
from ..quant.chunks import Tensors
from .checkpoint import Checkpoint
from .files import without_paths

SHARD_BYTES = 10**9
"""A shard is in memory while it is written."""
BASIS_FILE = "stream.basis"
_DRAFT_DEPTHS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers")


def write_shards(folder: Path, parts: list[Path], parameters: int) -> None:
    """Merge the parts into shards, and index them."""
    shards: list[list[Path]] = []
    for part in parts:
        if not shards or sum(p.stat().st_size for p in [*shards[-1], part]) > SHARD_BYTES:
            shards.append([])
        shards[-1].append(part)
    places: dict[str, str] = {}
    size = 0
    for number, members in enumerate(shards, 1):
        count = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        name = f"model{count}.safetensors"
        tensors: Tensors = dict(sorted(item for part in members for item in mx.load(part).items()))
        mx.save_safetensors(folder / name, tensors, {"format": "mlx"})
        places |= dict.fromkeys(tensors, name)
        size += sum(tensor.nbytes for tensor in tensors.values())
    metadata = {"total_size": size, "total_parameters": parameters}
    index = {"metadata": metadata, "weight_map": dict(sorted(places.items()))}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=4))


def write_config(
    folder: Path, source: Checkpoint, dtype: mx.Dtype, describe: Callable[[dict], dict]
) -> None:
    """The source's config, with the output's layout in place of its own."""
    config = _as_written(source.format.undescribe(source.config), str(dtype).rpartition(".")[2])
    save_config(
        describe(without_paths(config)), folder / "config.json", keep_vision_config=source.towers
    )


def write_changes(folder: Path, changes: Sequence[Change]) -> None:
    """Record how the residual stream's basis was changed. Only `drift` reads this."""
    if changes:
        arrays = {
            f"{number}.{field.name}": getattr(change, field.name)
            for number, change in enumerate(changes)
            for field in dataclasses.fields(change)
        }
        # Not named *.safetensors, as some loaders take every such file for weights.
        with (folder / BASIS_FILE).open("wb") as file:
            mx.save_safetensors(file, arrays)


def read_changes(folder: Path) -> list[Change]:
    if not (folder / BASIS_FILE).exists():
        return []
    try:
        stored = tree_unflatten(list(mx.load(folder / BASIS_FILE, format="safetensors").items()))
        mx.eval(stored)
        return [(Tilt if "words" in fields else Basis)(**fields) for fields in stored]
    except (RuntimeError, ValueError, TypeError) as error:
        raise PolarError(f"{folder / BASIS_FILE} is damaged. Download it again.") from error


def _as_written(config: dict, dtype: str) -> dict:
    """With the output's dtype, and no claim to a draft head."""
    changes = dict.fromkeys(("dtype", "torch_dtype"), dtype) | dict.fromkeys(_DRAFT_DEPTHS, 0)
    return {
        key: _as_written(value, dtype)
        if key.endswith("_config") and isinstance(value, dict)
        else changes.get(key, value)
        for key, value in config.items()
    }
