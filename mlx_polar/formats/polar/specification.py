"""What makes a folder a Polar checkpoint."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...errors import PolarError
from ...options import BITS
from ..format import SHARDS

VERSION = 1
MODEL_FILE_NAME = "polar_model.py"
# Every checkpoint ever written holds this import, so its target must keep its name.
MODEL_FILE_TEXT = '''\
"""Lets mlx-lm run this Polar checkpoint. It needs the mlx-polar package."""

from mlx_polar.checkpoint.loader import model_file_classes

Model, ModelArgs = model_file_classes(__file__)
'''


def layers(config: dict) -> dict[str, dict]:
    """The checked settings of each Polar layer."""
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
