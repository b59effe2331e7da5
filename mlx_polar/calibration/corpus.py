"""A user's text as tokens. Memory follows the tokens that are wanted, not the file."""

import heapq
import itertools
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import PolarError, one_line
from . import records, rows
from .tokens import chat, encode, leading_tokens, with_start

WHOLE_CHARACTERS = 2**21
"""Text is tokenized this much at a time, which takes some 300 MB."""

Document = tuple[str, str | dict]
"""Its place in the file, and a text or a chat. A mere passage of a text has no place."""


class Corpus:
    """A file's documents, checked when it is opened and read again on demand."""

    def __init__(self, name: str | Path, split: str):
        self.file = records.locate(name, split)
        self.count = self.characters = 0
        empty, first_empty = 0, ""
        for place, document in self._read():
            self.count, self.characters = (
                self.count + bool(document),
                self.characters + _size(document),
            )
            if not document:
                empty, first_empty = empty + 1, first_empty or place
        if first_empty and empty > self.count:
            raise PolarError(f"{self.file}, {first_empty}, is empty, as are most of its rows.")
        if not self.count:
            raise PolarError(f"{self.file} is empty.")

    def samples(self, tokenizer: Any, count: int, length: int, seed: int) -> np.ndarray:
        """Up to `count` full sequences (count, length), packed from randomly chosen documents.

        A very short file gives three shorter ones.
        """
        start = [*leading_tokens(tokenizer)]
        length -= len(start)
        # More than is needed, so that samples come from many documents.
        wanted = 4 * count * length
        tokens: list[int] = []
        for place, document in self._drawn(8 * wanted, seed):
            if not place and not (document := str(document).strip() + "\n").strip():
                continue
            encoded = self._encode(tokenizer, place, _shortened(document, 8 * wanted))
            tokens += encoded if tokens or encoded[: len(start)] != start else encoded[len(start) :]
            if len(tokens) >= wanted:
                break
        if len(tokens) < 16:
            raise PolarError(f"{self.file} has only {len(tokens)} tokens, too few to calibrate on.")
        length = min(length, len(tokens) // 3)
        packed = np.array(tokens[: len(tokens) // length * length], np.int32).reshape(-1, length)
        return with_start(np.random.default_rng(seed).permutation(packed)[:count], start)

    def tokens(self, tokenizer: Any) -> np.ndarray:
        """The whole file, in order."""
        parts: list[np.ndarray] = []
        for place, group in itertools.groupby(self._documents(), lambda pair: pair[0]):
            while batch := [
                d for _, d in itertools.islice(group, WHOLE_CHARACTERS // records.PASSAGE)
            ]:
                document = batch[0] if place else "".join(map(str, batch))
                parts.append(np.array(self._encode(tokenizer, place, document), np.int32))
        return np.concatenate(parts)

    def excerpts(self, tokenizer: Any, count: int, length: int) -> list[np.ndarray]:
        """Runs of `length` tokens from `count` places spread evenly over a long file."""
        found, documents, position = [], self._documents(), 0
        for number in range(count):
            tokens: list[int] = []
            for place, document in documents:
                position += _size(document)
                if position > self.characters * number / count:
                    tokens += self._encode(tokenizer, place, _shortened(document, 32 * length))
                if len(tokens) >= length:
                    found.append(np.array(tokens[:length], np.int32))
                    break
        return found

    def _read(self) -> Iterator[Document]:
        for place, row in records.records(self.file):
            try:
                document = rows.document(row) if place else row
            except ValueError as error:
                raise PolarError(f"{self.file}, {place}, {error}.") from error
            if place and isinstance(document, str) and len(document) > WHOLE_CHARACTERS:
                starts = range(0, len(document), records.PASSAGE)
                yield from (("", document[i : i + records.PASSAGE]) for i in starts)
            elif place or self.count or str(document).strip():
                yield place, document

    def _documents(self) -> Iterator[Document]:
        return (pair for pair in self._read() if pair[1])

    def _drawn(self, characters: int, seed: int) -> list[Document]:
        """Documents in random order, about so many characters of them: reservoir sampling."""
        count = max(characters * self.count // self.characters, 16)
        keys = random.Random(seed)
        return heapq.nsmallest(count, self._documents(), key=lambda _: keys.random())

    def _encode(self, tokenizer: Any, place: str, document: str | dict) -> list[int]:
        # JSON can hold half of a surrogate pair, which no tokenizer takes.
        text = re.sub(
            "[\ud800-\udfff]", "\ufffd", json.dumps(document, ensure_ascii=False, default=str)
        )
        document = json.loads(text)
        if isinstance(document, str):
            if not place:
                return tokenizer.encode(document, add_special_tokens=False, verbose=False)
            tokens, end = encode(tokenizer, document), tokenizer.eos_token_id
            return tokens if end is None or tokens[-1:] == [end] else [*tokens, end]
        if not tokenizer.has_chat_template:
            raise PolarError(
                f"{self.file}, {place}, is a chat, but the model has no chat template. "
                'Use "text" rows or plain text.'
            )
        try:
            return chat(tokenizer, document["messages"], tools=document["tools"])
        except Exception as error:  # A template can raise anything.
            raise PolarError(
                f"{self.file}, {place}, does not fit the model's chat template: {one_line(error)}."
            ) from error


def _size(document: str | dict) -> int:
    if isinstance(document, str):
        return len(document)
    return sum(len(turn["content"]) + 1 for turn in document["messages"])


def _shortened(document: str | dict, characters: int) -> str | dict:
    if isinstance(document, str):
        return document[:characters]
    turns = []
    for turn in document["messages"]:
        if characters > 0:
            turns.append(turn | {"content": turn["content"][:characters]})
        characters -= len(turn["content"])
    return document | {"messages": turns}
