"""How a model's texts and chats begin."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np


@functools.lru_cache(8)
def leading_tokens(tokenizer: Any) -> tuple[int, ...]:
    """The BOS token, if the tokenizer or the chat template starts texts with it.

    Some templates start every turn with the token that is named BOS. That is no start of a text.
    """
    bos = tokenizer.bos_token_id
    if tokenizer.encode("a")[:1] == [bos]:
        return (bos,)
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    tokens = try_chat(tokenizer, turns) or []
    return (bos,) if tokens[:1] == [bos] and tokens.count(bos) == 1 else ()


def with_start(rows: np.ndarray, start: Iterable[int]) -> np.ndarray:
    return np.hstack([np.tile(np.array(start, np.int32), (len(rows), 1)), rows])


def encode(tokenizer: Any, text: str) -> list[int]:
    """A document, from its start."""
    tokens, start = tokenizer.encode(text, verbose=False), [*leading_tokens(tokenizer)]
    return tokens if tokens[: len(start)] == start else start + tokens


def chat(tokenizer: Any, turns: list[dict], **options: Any) -> list[int]:
    """A chat through the template. Some templates take only a list of parts as content."""
    try:
        return tokenizer.apply_chat_template(turns, return_dict=False, **options)
    except Exception:  # A template can raise anything.
        parts = [t | {"content": [{"type": "text", "text": t["content"]}]} for t in turns]
        return tokenizer.apply_chat_template(parts, return_dict=False, **options)


def try_chat(tokenizer: Any, turns: list[dict]) -> list[int] | None:
    """A prompt for the next turn, if the model has a template that takes these turns."""
    try:
        return chat(tokenizer, turns, add_generation_prompt=True)
    except Exception:
        return None
