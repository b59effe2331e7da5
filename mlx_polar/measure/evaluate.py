"""Perplexity, and distance from a reference, for any models that mlx-lm loads."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .. import machine
from ..calibration import pictures, sampler
from ..checkpoint.checkpoint import Checkpoint, open_all
from ..errors import PolarError
from ..model.scoring import Opener, Scores, score, score_answers, standard_error
from ..model.vision import Prompt
from ..progress import Progress
from . import plots
from .texts import Text, check_windows, windows


def evaluate(
    models: Sequence[str | Path] | str | Path,
    reference: str | Path | None = None,
    *,
    text: str | Path | None = None,
    images: str | Path | None = None,
    sequence_length: int | None = None,
    stride: int | None = None,
    num_samples: int | None = None,
    plot: str | Path | None = None,
    trust_remote_code: bool = False,
) -> list[dict]:
    """One dict a model; docs/commands.md lists the keys. Everything is computed in float32."""
    check_windows(sequence_length, stride, num_samples)
    if plot:
        if reference is None:
            raise PolarError("--plot draws KL, which needs --reference.")
        plots.check_plot(plot)
    if images and (text or stride):
        raise PolarError("--images does not go with --text or --stride.")
    data = pictures.read(images, 0)[: num_samples or None] if images else Text.open(text)
    if not data:
        raise PolarError(f"{images} holds no images.")
    checkpoints = open_all(models, trust_remote_code, as_shipped=True, towers=bool(images))
    truth = open_all(reference, trust_remote_code, towers=bool(images)) if reference else []
    with machine.working():
        if isinstance(data, Text):
            cut = windows(data, truth + checkpoints, sequence_length, stride, num_samples)
            progress = Progress(f"Scoring {cut.scored.sum():,} tokens of {data.name}", 1)
            scores = score(*_openers(checkpoints, truth), cut.tokens, cut.scored, progress.advance)
            counts, name = cut.scored.sum(1), data.name
            length, stride = cut.tokens.shape[1], cut.stride
        else:
            name, length = str(images), sequence_length or sampler.ANSWER_TOKENS
            prompts = _described(data, truth + checkpoints, length)
            scores = score_answers(*_openers(checkpoints, truth), prompts)
            counts = np.array([prompt.size - prompt.answer for prompt in prompts])
    protocol = {
        "reference": truth[0].name if truth else None,
        "text": name,
        "sequence_length": length,
        "stride": stride,
        "windows": len(counts),
        "tokens": int(counts.sum()),
    }
    # Tokens of one window are correlated, so windows are the samples if there are several.
    counts = counts if len(counts) > 1 else np.ones(counts[0], int)
    rows = [
        _row(*pair, counts, bool(truth)) | protocol
        for pair in zip(checkpoints, scores, strict=True)
    ]
    if plot:
        plots.kl_against_size(rows, plot)
    return rows


def _openers(
    checkpoints: list[Checkpoint], truth: list[Checkpoint]
) -> tuple[list[Opener], Opener | None]:
    return [checkpoint.network for checkpoint in checkpoints], truth[0].network if truth else None


def _described(
    images: list[pictures.Picture], models: list[Checkpoint], length: int
) -> list[Prompt]:
    """The first model describes each picture that comes without an answer."""
    for model in (model for model in models if not model.towers):
        raise PolarError(f"{model.name} has no vision tower, so it cannot be scored on images.")
    progress, prompts = Progress(f"Describing {len(images)} images", len(images)), []
    for prompt in sampler.describe(models[0], images, length, 0, models[0].dtype):
        prompts.append(dataclasses.replace(prompt, features={}))
        progress.advance()
    return prompts


def _row(checkpoint: Checkpoint, scores: Scores, counts: np.ndarray, compared: bool) -> dict:
    scores.check_range(checkpoint.name)
    if not np.isfinite(scores.loss).all():
        raise PolarError(f"{checkpoint.name} gives logits that are not finite.")
    perplexity = math.exp(min(scores.loss.mean(), 700))
    distance = {
        "kl": float(scores.kl.mean()),
        "kl_error": standard_error(scores.kl, counts),
        "kl_p99": float(np.percentile(scores.kl, 99)),
        "top1": float(scores.top1.mean()),
    }
    return {
        "model": checkpoint.name,
        "size_bytes": checkpoint.nbytes,
        "bpw": 8 * checkpoint.nbytes / checkpoint.meta.size,
        "ppl": perplexity,
        "ppl_error": perplexity * standard_error(scores.loss, counts),
        **(distance if compared else dict.fromkeys(distance)),
    }
