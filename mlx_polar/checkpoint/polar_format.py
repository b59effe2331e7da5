"""What makes a folder a Polar checkpoint. docs/polar-format.md is the specification."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..errors import PolarError

VERSION = 1
BITS = (2, 3, 4, 5, 6, 8)
SHARDS = "model*.safetensors"
MODEL_FILE_NAME = "polar_model.py"
# Every checkpoint ever written holds this import, so its target must keep its name.
MODEL_FILE_TEXT = '''\
"""Lets mlx-lm run this Polar checkpoint. It needs the mlx-polar package."""

from mlx_polar.checkpoint.loader import model_file_classes

Model, ModelArgs = model_file_classes(__file__)
'''


def describe(config: dict, layers: dict[str, dict]) -> dict:
    """The config of a Polar checkpoint of the model that `config` describes.

    `layers` maps each module path to its `bits`, `group_size` and `channel_scales` (a bool).
    """
    config = undescribe(config)
    if config.get("model_file"):
        raise PolarError(
            f"The Polar format needs an architecture from mlx-lm, not {config['model_file']}. "
            "Choose another format."
        )
    return {
        **config,
        "model_file": MODEL_FILE_NAME,
        "polar": {"version": VERSION, "layers": layers},
    }


def undescribe(config: dict) -> dict:
    """`config` without any word of quantization, Polar or other."""
    dropped = {"quantization", "quantization_config", "polar"}
    if "polar" in config:
        dropped.add("model_file")
    return {
        key: undescribe(value) if key == "text_config" and value else value
        for key, value in config.items()
        if key not in dropped
    }


def layers(config: dict) -> dict[str, dict] | None:
    """The checked settings of each Polar layer, or None for a checkpoint of another format."""
    if "polar" not in config and config.get("model_file") != MODEL_FILE_NAME:
        return None
    match config.get("polar"):
        case {"version": int(version)} if version > VERSION:
            raise PolarError(
                f"This checkpoint has Polar format version {version}, and this mlx-polar reads "
                f"up to version {VERSION}. Upgrade mlx-polar."
            )
        case {"version": 1, "layers": dict(found)}:
            for path, settings in found.items():
                if not _valid(settings):
                    raise PolarError(f"config.json is damaged: Polar layer {path} has {settings}.")
            return found
    raise PolarError('config.json is damaged: its "polar" entry lacks a version or the layers.')


def checksums(folder: Path) -> dict[str, str]:
    """Each shard's SHA-256 by file name, to be stored as config["polar"]["checksums"]."""
    files = sorted(folder.glob(SHARDS))
    with ThreadPoolExecutor() as pool:
        return dict(zip((file.name for file in files), pool.map(_sha256, files), strict=True))


def verify(folder: Path, config: dict) -> None:
    """Read every shard and compare it with its stored checksum, if the config has any."""
    if stored := config.get("polar", {}).get("checksums"):
        for name, _ in sorted(stored.items() ^ checksums(folder).items()):
            raise PolarError(
                f"{folder / name} is damaged: it does not match the checksums in config.json. "
                "Download or convert the model again."
            )


def _valid(settings: object) -> bool:
    match settings:
        case {"bits": int(bits), "group_size": int(size), "channel_scales": bool(), **unknown}:
            return bits in BITS and size > 0 and size % 32 == 0 and not unknown
    return False


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
