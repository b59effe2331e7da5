"""Let a model write calibration text."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from ..model.intercept import replaced
from ..model.kernels import softmax_terms, substitutes
from ..model.vision import Prompt
from .openings import DOCUMENTS, QUESTIONS
from .tokens import encode, try_chat


def openings(tokenizer: Any, random: np.random.Generator) -> Iterator[list[int]]:
    """Tokenized openings without end, each used once before any is used again."""
    chats = (try_chat(tokenizer, [{"role": "user", "content": text}]) for text in QUESTIONS)
    encoded = [*(encode(tokenizer, text) for text in DOCUMENTS), *filter(None, chats)]
    for _ in itertools.count():
        yield from (encoded[i] for i in random.permutation(len(encoded)))


def write(
    model: nn.Module,
    tokenizer: Any,
    shape: tuple[int, int],
    batch_size: int,
    seed: int,
    on_step: Callable[[float], None],
) -> np.ndarray:
    """Sample tokens (samples, length) at temperature 1.

    Rows move in step, so nothing is padded: a row is fed its opening a token at a time while
    others sample, and starts another opening when its text ends.
    """
    random = np.random.default_rng(seed)
    starts, ends = openings(tokenizer, random), set(tokenizer.eos_token_ids)
    tokens, kernels = np.zeros(shape, np.int32), substitutes(model)
    for first in range(0, shape[0], batch_size):
        rows = tokens[first : first + batch_size]
        pending = [list(next(starts)) for _ in rows]
        cache, drawn = make_prompt_cache(model), [0] * len(rows)
        for position in range(shape[1]):
            for row, queue in enumerate(pending):
                if not queue:
                    queue += [drawn[row], *(next(starts) if drawn[row] in ends else [])]
                rows[row, position] = queue.pop(0)
            with replaced(kernels):
                logits = model(mx.array(rows[:, position : position + 1]), cache=cache)
            terms = softmax_terms(logits[:, -1].astype(mx.float32))[0]
            drawn = draw(terms, mx.array(random.random(len(rows)), mx.float32)).tolist()
            on_step(len(rows) / tokens.size)
    return tokens


def draw(odds: mx.array, uniform: mx.array) -> mx.array:
    """One token a row in proportion to `odds` (rows, vocabulary), given `uniform` (rows,)."""
    total = mx.cumsum(odds, axis=-1)
    return mx.argmax(total >= uniform[:, None] * total[:, -1:], axis=-1)


def answer(model: nn.Module, prompt: Prompt, ends: set[int], count: int, seed: int) -> list[int]:
    """Sample up to `count` tokens after an encoded prompt, at temperature 1."""
    cache = make_prompt_cache(model)
    tokens: list[int] = []
    given: mx.array | Prompt = prompt
    with replaced(substitutes(model)):
        for uniform in np.random.default_rng(seed).random(count):
            terms = softmax_terms(model(given, cache=cache)[:, -1].astype(mx.float32))[0]
            given = draw(terms, mx.array([uniform], mx.float32))[None]
            tokens.append(given.item())
            if tokens[-1] in ends:
                break
    return tokens
