"""Pictures with a chat about each: drawn, from a folder of images, or from a data set's rows."""

import heapq
import io
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy from PIL import Image, ImageOps

from ..errors import PolarError, one_line
from . import records, rows
from .openings import ABOUT_IMAGES
lazy from .drawing import draw

_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".heic", ".avif"}
MOST = 256
"""No more than this many of a user's pictures are read."""
LONGEST_EDGE = 768
"""Larger pictures are scaled down, as some processors make a token of every 28 pixels."""


@dataclass(frozen=True)
class Picture:
    images: list[Any]
    turns: list[dict]
    """The chat, up to a user's turn."""
    answer: str | None = None
    """If there is none, the model writes it."""


def drawn(seed: int) -> Iterator[Picture]:
    return (Picture([draw(number, seed)], _question(number)) for number in itertools.count())


def image_files(name: str | Path) -> list[Path]:
    """The images in a folder and those below it, unless it holds a data set."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return [folder] if folder.suffix.lower() in _SUFFIXES else []
    files = sorted(f for f in folder.rglob("*") if not f.name.startswith("."))
    return (
        []
        if records.splits(folder, "train")
        else [f for f in files if f.suffix.lower() in _SUFFIXES]
    )


def read(name: str | Path, seed: int) -> list[Picture]:
    """A user's pictures in random order. A text has none."""
    keys = random.Random(seed)
    if files := image_files(name):
        chosen = keys.sample(files, min(len(files), MOST))
        return [Picture([_open(file, str(file))], _question(n)) for n, file in enumerate(chosen)]
    file = records.locate(name, "train")
    seeing = ((place, row) for place, row in records.records(file) if place and _images(row))
    pictures = []
    for place, row in heapq.nsmallest(MOST, seeing, key=lambda _: keys.random()):
        images = [_open(image, f"{file}, {place}", file.parent) for image in _images(row)]
        chat = rows.document(row)
        *turns, last = (
            chat["messages"] if isinstance(chat, dict) else [*_question(0), {"content": chat}]
        )
        asked = last.get("role") == "user"
        pictures.append(Picture(images, turns + [last] * asked, None if asked else last["content"]))
    return pictures


def _question(number: int) -> list[dict]:
    return [{"role": "user", "content": ABOUT_IMAGES[number % len(ABOUT_IMAGES)]}]


def _images(row: Any) -> list:
    """Under `images` or `image` as mlx-vlm's trainer has them, or in the parts of a turn."""
    if found := row.get("images") or row.get("image"):
        return found if isinstance(found, list) else [found]
    contents = [turn.get("content") for turn in row.get("messages") or []]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    return [part["image"] for part in parts if isinstance(part, dict) and part.get("image")]


def _open(image: Any, place: str, home: Path = Path()) -> Any:
    """A path, or Parquet's bytes. Nothing is fetched from a URL."""
    if isinstance(image, dict):
        image = io.BytesIO(image["bytes"]) if image.get("bytes") else image.get("path")
    name = "an image" if isinstance(image, io.BytesIO) else str(image)
    try:
        with Image.open(
            image if isinstance(image, io.BytesIO) else home / Path(name).expanduser()
        ) as opened:
            opened.thumbnail((LONGEST_EDGE, LONGEST_EDGE))
            return ImageOps.exif_transpose(opened).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        where = "" if place == name else f" ({place})"
        raise PolarError(f"Cannot read {name}{where} as an image: {one_line(error)}.") from error
