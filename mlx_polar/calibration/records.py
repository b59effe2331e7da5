"""Read a user's data a piece at a time: plain text, JSON Lines, a JSON array or Parquet."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ijson

from ..errors import PolarError, one_line
from ..extras import extra

MAX_BYTES = 10**9
PASSAGE = 8192
"""Plain text comes in passages of about this many characters."""
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".txt")
_KEYS = r"text|messages|prompt|conversations|instruction|question"
_NOT_TEXT = {
    b"%PDF-": "a PDF",
    b"{\\rtf": "RTF",
    b"\x1f\x8b": "compressed with gzip",
    b"PK\x03\x04": "a zip archive or a Word document",
    b"version https://git-lfs": "a Git LFS pointer (run `git lfs pull`)",
}

Record = tuple[str, Any]
"""Where it is, such as "line 3", and a row. A passage of plain text has no place."""


def locate(name: str | Path, split: str) -> Path:
    """The file itself, or in a folder the split's, such as train.jsonl."""
    path = Path(name).expanduser()
    if not path.is_dir():
        return path
    if not (found := splits(path, split)):
        raise PolarError(f"The folder {name} has no {split}.jsonl, .json, .parquet or .txt.")
    return min(found, key=lambda file: (file.stem != split, file))


def splits(folder: Path, split: str) -> list[Path]:
    files = (*folder.glob(f"{split}*"), *folder.glob(f"data/{split}*"))
    return [file for file in files if file.suffix in _SUFFIXES]


def records(file: Path) -> Iterator[Record]:
    try:
        if file.stat().st_size > MAX_BYTES:
            raise PolarError(f"{file} is over the limit of 1 GB. A few megabytes are enough.")
        with file.open("rb") as stream:
            head = stream.read(4096).removeprefix(codecs.BOM_UTF8).lstrip()
        for magic, kind in _NOT_TEXT.items():
            if head.startswith(magic):
                raise PolarError(f"{file} is not plain text: it is {kind}.")
        named = file.suffix.lower() in (".jsonl", ".ndjson", ".json")
        if head.startswith(b"PAR1"):
            yield from _parquet(file)
        elif head.startswith(b"[") and named:
            yield from _array(file)
        elif named or re.match(rf'{{([^\n]*, *)?"({_KEYS})" *:'.encode(), head):
            yield from _json_lines(file)
        else:
            yield from _passages(file)
    except OSError as error:
        raise PolarError(f"Cannot read {file}: {error.strerror or one_line(error)}.") from error


def _lines(file: Path, limit: int = -1) -> Iterator[tuple[int, str]]:
    """Numbered lines with plain ends and no byte-order mark, in pieces of `limit` characters."""
    number = 1
    with file.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
        while line := stream.readline(limit):
            if not line.isascii() and re.search("[\udc80-\udcff]", line):
                raise PolarError(f"{file}, line {number}, is not UTF-8 text. Save it as UTF-8.")
            if "\0" in line:
                raise PolarError(f"{file}, line {number}, is binary, not UTF-8 text.")
            yield number, line
            number += line.endswith("\n")


def _passages(file: Path) -> Iterator[Record]:
    """Each ends with a line, unless that is very long."""
    lines, size = [], 0
    for _, line in _lines(file, PASSAGE):
        lines.append(line)
        size += len(line) if size or line.strip() else 0
        if size >= PASSAGE:
            yield "", "".join(lines)
            lines, size = [], 0
    yield "", "".join(lines)


def _json_lines(file: Path) -> Iterator[Record]:
    for number, line in _lines(file):
        try:
            if not line.isspace():
                yield f"line {number}", json.loads(line)
        except json.JSONDecodeError as error:
            raise PolarError(f"{file}, line {number}, is not valid JSON ({error.msg}).") from error


def _array(file: Path) -> Iterator[Record]:
    number = 0
    try:
        with file.open("rb") as stream:
            stream.seek(3 * (stream.read(3) == codecs.BOM_UTF8))
            for number, row in enumerate(ijson.items(stream, "item", use_float=True), 1):
                yield f"row {number}", row
    except (ijson.JSONError, UnicodeError) as error:
        raise PolarError(f"{file}, row {number + 1}, is not valid JSON in UTF-8.") from error


def _parquet(file: Path) -> Iterator[Record]:
    try:
        batches = extra("pyarrow.parquet", "Parquet").ParquetFile(file).iter_batches(256)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"row {number}", row
    except ValueError as error:
        raise PolarError(f"Cannot read {file}: {one_line(error)}.") from error
