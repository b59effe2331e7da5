"""The text that `evaluate` and `drift` measure on, cut into windows."""

from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np
from huggingface_hub import hf_hub_download

from ..calibration.corpus import WHOLE_CHARACTERS, Corpus
from ..calibration.records import records
from ..calibration.tokens import leading_tokens, with_start
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.source import context_length
from ..errors import PolarError
from ..options import MAX_SEQUENCE_LENGTH, MAX_TOKENS, check_range

WIKITEXT = ("Salesforce/wikitext", "wikitext-2-raw-v1/test-00000-of-00001.parquet")
DEFAULT_LENGTH = 512


@dataclass(frozen=True)
class Text:
    """A user's file, or with None WikiText-2's test split. It is read and checked at once."""

    name: str
    corpus: Corpus | str

    @classmethod
    def open(cls, file: str | Path | None) -> Text:
        if file is not None:
            return cls(str(file), Corpus(file, "test"))
        try:
            path = hf_hub_download(*WIKITEXT, repo_type="dataset")
        except Exception as error:  # The hub's errors and its HTTP client's have no common base.
            raise PolarError(
                "Could not fetch WikiText-2 from the Hugging Face hub. Check the connection, or "
                "give a file of your own with --text."
            ) from error
        return cls("WikiText-2 test", "\n\n".join(row["text"] for _, row in records(Path(path))))


@dataclass(frozen=True)
class Windows:
    tokens: mx.array
    """(count, length)"""
    scored: np.ndarray
    """(count, length − 1): whether each prediction counts. No token counts twice."""
    stride: int


def check_windows(length: int | None, stride: int | None, count: int | None) -> None:
    if length is not None:
        check_range("--sequence-length", length, 2, MAX_SEQUENCE_LENGTH)
    if stride is not None:
        check_range("--stride", stride, 1, length or DEFAULT_LENGTH)
    if count is not None:
        check_range("--num-samples", count, 1, MAX_TOKENS)


def windows(
    text: Text, models: list[Checkpoint], length: int | None, stride: int | None, count: int | None
) -> Windows:
    """Full windows `stride` tokens apart, or `count` of them spread evenly. Nothing is padded.

    A model that needs a BOS token gets one at the start of each window, in place of its last token.
    """
    tokenizer = models[0].tokenizer
    for model in models[1:]:
        if model.tokenizer.get_vocab() != tokenizer.get_vocab():
            raise PolarError(
                f"{model.name} and {models[0].name} have different vocabularies, so their figures "
                "cannot be compared. Measure them apart."
            )
    longest = min(context_length(model.config) for model in models)
    if length and length > longest:
        raise PolarError(f"--sequence-length is past the model's limit of {longest:,}.")
    start, corpus = leading_tokens(tokenizer), text.corpus
    body = (length or min(DEFAULT_LENGTH, longest)) - len(start)
    if isinstance(corpus, str):
        tokens = np.array(tokenizer.encode(corpus, add_special_tokens=False, verbose=False))
    elif count and corpus.characters > max(WHOLE_CHARACTERS, 16 * count * body):
        tokens = np.concatenate(corpus.excerpts(tokenizer, count, body))
        stride = body
    else:
        tokens = corpus.tokens(tokenizer)
    if len(tokens) < min(length or 2, body):
        raise PolarError(f"{text.name} has {len(tokens)} tokens, too few for one window.")
    body = min(body, len(tokens))
    stride = min(stride or body, body)
    rows = np.lib.stride_tricks.sliding_window_view(tokens, body)[::stride]
    if count:
        rows = rows[:: max(1, len(rows) // count)][:count]
    rows = with_start(rows, start)
    scored = np.ones((len(rows), rows.shape[1] - 1), bool)
    scored[1:, : max(scored.shape[1] - stride, 0)] = False
    return Windows(mx.array(rows), scored, stride)
