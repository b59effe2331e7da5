"""Read a user's text: plain, or JSON Lines in mlx-lm's forms."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import PolarError

MAX_BYTES = 10**9
_PASSAGE = 8192
"""Plain text is tokenized in passages of about this many characters, and only as many as needed."""
_FORMS = 'an object with "text", "messages", or "prompt" and "completion"'


def read_text(file: str | Path) -> str:
    """A UTF-8 file's text, without a byte-order mark and with plain line ends."""
    path = Path(file).expanduser()
    try:
        if path.stat().st_size > MAX_BYTES:
            raise PolarError(f"{file} is over the limit of 1 GB. A few megabytes are enough.")
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise PolarError(f"Cannot read {file}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise PolarError(f"{file}, line {line}, is not UTF-8 text. Save it as UTF-8.") from error
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        raise PolarError(f"{file}, line {line}, is binary, not UTF-8 text. Save it as UTF-8.")
    if not text.strip():
        raise PolarError(f"{file} is empty.")
    return text


class Corpus:
    """A file's documents, checked when it is opened and tokenized on demand."""

    @classmethod
    def read(cls, file: str | Path) -> "Corpus":
        return cls(file, read_text(file))

    def __init__(self, file: str | Path, text: str):
        self.file, self.text = file, text
        self.rows: list[tuple[int, dict]] = []
        lines = [(n, line) for n, line in enumerate(self.text.split("\n"), 1) if line.strip()]
        named = Path(file).suffix.lower() in (".jsonl", ".ndjson", ".json")
        if named or _is_row(lines[0][1]):
            self.rows = [(number, self._parse(number, line)) for number, line in lines]

    def samples(self, tokenizer: Any, count: int, length: int, seed: int) -> np.ndarray:
        """Up to `count` full sequences (count, length), packed from randomly chosen documents.

        A very short file gives two shorter ones.
        """
        passages = [] if self.rows else _passages(self.text)
        start = leading_tokens(tokenizer)
        length -= len(start)
        tokens: list[int] = []
        for index in np.random.default_rng(seed).permutation(len(self.rows or passages)):
            if self.rows:
                document = self._encode(tokenizer, *self.rows[index])
            else:
                document = tokenizer.encode(
                    passages[index], add_special_tokens=False, verbose=False
                )
            tokens += document if tokens or document[: len(start)] != start else document[1:]
            # Plain text gives more than is needed, so that samples come from many passages.
            if len(tokens) >= count * length * (1 if self.rows else 4):
                break
        if len(tokens) < 16:
            raise PolarError(f"{self.file} has only {len(tokens)} tokens, too few to calibrate on.")
        length = min(length, len(tokens) // 2)
        rows = np.array(tokens[: len(tokens) // length * length], np.int32).reshape(-1, length)
        return with_start(np.random.default_rng(seed).permutation(rows)[:count], start)

    def tokens(self, tokenizer: Any) -> list[int]:
        """The whole file, in order."""
        if not self.rows:
            return tokenizer.encode(self.text, add_special_tokens=False, verbose=False)
        return [token for row in self.rows for token in self._encode(tokenizer, *row)]

    def _parse(self, number: int, line: str) -> dict:
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            raise PolarError(
                f"{self.file}, line {number}, is not valid JSON ({error.msg}). "
                f"Each line must be {_FORMS}."
            ) from error
        match row:
            case {"prompt": str(prompt), "completion": str(answer)}:
                turns = {"user": prompt, "assistant": answer}
                messages = [{"role": role, "content": text} for role, text in turns.items()]
                return {"messages": messages, "tools": row.get("tools")}
            case {"messages": [_, *_] as turns} if all(_is_turn(turn) for turn in turns):
                return row
            case {"text": str(text)} if "messages" not in row:
                return {"text": text}
        raise PolarError(f"{self.file}, line {number}, is not {_FORMS}.")

    def _encode(self, tokenizer: Any, number: int, row: dict) -> list[int]:
        if "messages" not in row:
            tokens, end = tokenizer.encode(row["text"], verbose=False), tokenizer.eos_token_id
            return tokens if end is None or tokens[-1:] == [end] else [*tokens, end]
        if not tokenizer.has_chat_template:
            raise PolarError(
                f"{self.file}, line {number}, is a chat, but the model has no chat template. "
                'Use "text" rows or plain text.'
            )
        try:
            return tokenizer.apply_chat_template(
                row["messages"], tools=row.get("tools"), return_dict=False
            )
        except Exception as error:  # A template can raise anything.
            raise PolarError(
                f"{self.file}, line {number}, does not fit the model's chat template: {error}"
            ) from error


def leading_tokens(tokenizer: Any) -> list[int]:
    """The BOS token in a list, if the tokenizer starts texts with it."""
    return [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]


def with_start(rows: np.ndarray, start: Iterable[int]) -> np.ndarray:
    return np.hstack([np.tile(np.array(start, np.int32), (len(rows), 1)), rows])


def _is_turn(turn: Any) -> bool:
    return isinstance(turn, dict) and "role" in turn


def _is_row(line: str) -> bool:
    try:
        row = json.loads(line)
    except json.JSONDecodeError:
        return False
    return isinstance(row, dict) and bool(row.keys() & {"text", "messages", "prompt"})


def _passages(text: str) -> list[str]:
    """Cut after a line where one ends nearby."""
    text, passages, start = text.strip() + "\n", [], 0
    while start < len(text):
        stop = text.find("\n", start + _PASSAGE, start + 2 * _PASSAGE) + 1 or start + 2 * _PASSAGE
        passages.append(text[start:stop])
        start = stop
    return passages
