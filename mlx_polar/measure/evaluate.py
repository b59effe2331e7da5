"""Perplexity, and distance from a reference, for any models that mlx-lm loads."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .. import machine
from ..checkpoint.checkpoint import Checkpoint, open_all
from ..errors import PolarError
from ..model.scoring import Scores, score, standard_error
from ..progress import Progress
from . import plots
from .texts import Text, Windows, check_windows, windows


def evaluate(
    models: Sequence[str | Path] | str | Path,
    reference: str | Path | None = None,
    *,
    text: str | Path | None = None,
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
    opened = Text.open(text)
    checkpoints = open_all(models, trust_remote_code, as_shipped=True)
    truth = open_all(reference, trust_remote_code) if reference else []
    cut = windows(opened, truth + checkpoints, sequence_length, stride, num_samples)

    progress = Progress(f"Scoring {cut.scored.sum():,} tokens of {opened.name}", 1)
    with machine.working():
        networks = [checkpoint.network for checkpoint in checkpoints]
        open_truth = truth[0].network if truth else None
        scores = score(networks, open_truth, cut.tokens, cut.scored, progress.advance)
    protocol = {
        "reference": truth[0].name if truth else None,
        "text": opened.name,
        "sequence_length": cut.tokens.shape[1],
        "stride": cut.stride,
        "windows": len(cut.tokens),
        "tokens": int(cut.scored.sum()),
    }
    rows = [
        _row(*pair, cut, bool(truth)) | protocol for pair in zip(checkpoints, scores, strict=True)
    ]
    if plot:
        plots.kl_against_size(rows, plot)
    return rows


def _row(checkpoint: Checkpoint, scores: Scores, cut: Windows, compared: bool) -> dict:
    scores.check_range(checkpoint.name)
    if not np.isfinite(scores.loss).all():
        raise PolarError(f"{checkpoint.name} gives logits that are not finite.")
    perplexity = math.exp(min(scores.loss.mean(), 700))
    distance = {
        "kl": float(scores.kl.mean()),
        "kl_error": _standard_error(scores.kl, cut),
        "kl_p99": float(np.percentile(scores.kl, 99)),
        "top1": float(scores.top1.mean()),
    }
    return {
        "model": checkpoint.name,
        "size_bytes": checkpoint.nbytes,
        "bpw": 8 * checkpoint.nbytes / checkpoint.meta.size,
        "ppl": perplexity,
        "ppl_error": perplexity * _standard_error(scores.loss, cut),
        **(distance if compared else dict.fromkeys(distance)),
    }


def _standard_error(values: np.ndarray, cut: Windows) -> float:
    """Tokens of one window are correlated, so windows are the samples if there are several."""
    counts = cut.scored.sum(1) if len(cut.scored) > 1 else np.ones(len(values), int)
    return standard_error(values, counts)
