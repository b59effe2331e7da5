"""What makes a folder a Polar checkpoint."""

import base64
import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import numpy as np

from ...errors import PolarError
from ...options import BITS
from ...quant import trellis
from ..format import SHARDS

VERSION = 2
MODEL_FILE_NAME = "polar_model.py"
# Every checkpoint ever written holds this import, so its target must keep its name.
MODEL_FILE_TEXT = '''\
"""Lets mlx-lm run this Polar checkpoint. It needs the mlx-polar package."""

from mlx_polar.checkpoint.loader import model_file_classes

Model, ModelArgs = model_file_classes(__file__)
'''


def describe(layers: dict[str, dict], codebooks: dict[int, mx.array]) -> dict:
    """config["polar"], in the oldest version that can hold it."""
    if not codebooks:
        return {"version": 1, "layers": layers}
    texts = {
        str(bits): base64.b64encode(np.array(values).astype("<f2").tobytes()).decode()
        for bits, values in codebooks.items()
    }
    return {"version": 2, "layers": layers, "codebooks": texts}


def codebook(config: dict, bits: int) -> mx.array:
    """The trellis codebook that a checkpoint stores for a width."""
    try:
        stored = base64.b64decode(config["polar"]["codebooks"][str(bits)], validate=True)
        values = np.frombuffer(stored, "<f2", 2**trellis.WINDOW)
    except (KeyError, TypeError, ValueError) as error:
        raise PolarError(f"config.json is damaged: it lacks the {bits}-bit codebook.") from error
    return mx.array(values.astype(np.float32))


def layers(config: dict) -> dict[str, dict]:
    """The checked settings of each Polar layer."""
    match config.get("polar"):
        case {"version": int(version)} if version > VERSION:
            raise PolarError(
                f"This checkpoint has Polar format version {version}, and this mlx-polar reads "
                f"up to version {VERSION}. Upgrade mlx-polar."
            )
        case {"version": 1 | 2 as version, "layers": dict(found)}:
            for path, settings in found.items():
                if not _valid(settings, version):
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


def _valid(settings: object, version: int) -> bool:
    match settings:
        case {"bits": int(bits), "group_size": int(size), "channel_scales": bool(), **unknown}:
            coded = version > 1 and bits in trellis.BITS and unknown == {"window": trellis.WINDOW}
            return bits in BITS and size > 0 and size % 32 == 0 and (coded or not unknown)
    return False


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
