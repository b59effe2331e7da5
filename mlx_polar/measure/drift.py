"""RDQ's diagnostics: how a model's residual stream departs from its reference's, block by block."""

import functools
import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from .. import machine
from ..checkpoint import writer
from ..checkpoint.checkpoint import Checkpoint, open_all
from ..errors import PolarError
from ..extras import extra
from ..model.blocks import stream_of
from ..model.scoring import relative_error, score
from ..progress import Progress
from ..quant.basis import Change
from . import plots
from .texts import Text, check_windows, windows

KS_VALUES = 5000
"""Values that each normality test draws. With millions, no real distribution would pass."""


def drift(
    models: Sequence[str | Path] | str | Path,
    reference: str | Path,
    *,
    text: str | Path | None = None,
    sequence_length: int | None = None,
    num_samples: int = 8,
    plot: str | Path | None = None,
    trust_remote_code: bool = False,
) -> dict:
    """Each model's `blocks` and totals under "models"; docs/commands.md defines the figures."""
    stats = extra("scipy.stats", "drift")
    check_windows(sequence_length, None, num_samples)
    if plot:
        plots.check_plot(plot)
    opened = Text.open(text)
    checkpoints = open_all(models, trust_remote_code, as_shipped=True)
    [truth] = open_all(reference, trust_remote_code)
    for checkpoint in checkpoints:
        if _build(checkpoint) != _build(truth):
            raise PolarError(f"{checkpoint.name} and {truth.name} differ in depth or width.")
        _check_basis(checkpoint, truth)
    cut = windows(opened, [truth, *checkpoints], sequence_length, None, num_samples)

    progress = Progress(
        f"Tracing {cut.tokens.size:,} tokens of {opened.name}", len(checkpoints) + 1
    )
    rows = []
    with machine.working(), tempfile.TemporaryDirectory() as folder:

        def file(batch: int, block: int) -> Path:
            return Path(folder) / f"{batch}-{block}.npy"

        _trace(truth, cut.tokens, lambda batch, block, h: mx.save(file(batch, block), h))
        progress.advance()
        for checkpoint in checkpoints:
            sums = [_Sums() for _ in truth.meta.blocks]
            loss = _trace(
                checkpoint,
                cut.tokens,
                lambda batch, block, h: sums[block].add(mx.load(file(batch, block)), h),
            )
            rows.append(_totals(checkpoint, [s.figures(stats) for s in sums], loss))
            progress.advance()

    totals, losses = ([row[key] for row in rows] for key in ("total_drift_kl", "log_ppl"))
    varied = len(set(totals)) > 1 and len(set(losses)) > 1
    report = {
        "reference": truth.name,
        "text": opened.name,
        "sequence_length": cut.tokens.shape[1],
        "tokens": cut.tokens.size,
        "models": rows,
        "correlation": float(stats.pearsonr(totals, losses).statistic) if varied else None,
    }
    if plot:
        plots.drift_by_block(report, plot)
    return report


class _Sums:
    """One block's moments by channel, in float64, and a sample of its values."""

    def __init__(self) -> None:
        self.count, self.moments = 0, np.zeros(())
        self.errors: list[np.ndarray] = []
        self.values: list[np.ndarray] = []

    def add(self, clean: mx.array, drifted: mx.array) -> None:
        p, q = (np.array(h).astype(np.float64) for h in (clean, drifted))
        self.count += len(p)
        self.moments = self.moments + np.stack([x.sum(0) for x in (p, p * p, q, q * q)])
        self.errors.append(np.linalg.norm(q - p, axis=1) / (np.linalg.norm(p, axis=1) + 1e-30))
        self.values.append(np.random.default_rng(0).choice(q.ravel(), KS_VALUES))

    def figures(self, stats: Any) -> dict:
        p_mean, p_square, q_mean, q_square = self.moments / self.count
        p_var, q_var = p_square - p_mean**2 + 1e-12, q_square - q_mean**2 + 1e-12
        kl = (np.log(p_var / q_var) + (q_var + (q_mean - p_mean) ** 2) / p_var - 1) / 2
        values = np.random.default_rng(0).choice(np.concatenate(self.values), KS_VALUES, False)
        test = stats.kstest(stats.zscore(values), "norm")
        return {
            "drift_kl": float(kl.mean()),
            "relative_error": float(np.concatenate(self.errors).mean()),
            "ks_statistic": float(test.statistic),
            "ks_p": float(test.pvalue),
            "variance": float(q_square.mean() - q_mean.mean() ** 2),
        }


def _trace(
    checkpoint: Checkpoint, tokens: mx.array, use: Callable[[int, int, mx.array], Any]
) -> float:
    """Show `use` each batch's stream (tokens, n) after each block, and give the mean loss.

    A rotated stream is turned back first, so that like is compared with like.
    """
    bases = writer.read_changes(checkpoint.folder)

    def on_block(batch: int, block: int, output: Any) -> None:
        use(batch, block, _turned_back(stream_of(output).flatten(0, -2), bases))

    return float(score([checkpoint.network], None, tokens, on_block=on_block)[0].loss.mean())


def _totals(checkpoint: Checkpoint, blocks: list[dict], loss: float) -> dict:
    return {
        "model": checkpoint.name,
        "ppl": math.exp(min(loss, 700)),
        "log_ppl": loss,
        "total_drift_kl": sum(block["drift_kl"] for block in blocks),
        "total_relative_error": sum(block["relative_error"] for block in blocks),
        "not_normal": float(np.mean([block["ks_p"] <= 0.05 for block in blocks])),
        "variance_growth": blocks[-1]["variance"] / blocks[0]["variance"],
        "blocks": blocks,
    }


def _check_basis(checkpoint: Checkpoint, truth: Checkpoint) -> None:
    """Turned back, a stream starts from about the reference's embeddings."""
    ours, theirs = (
        max((x for x in c.network().layers.values() if x.is_embedding), key=lambda x: x.shape[0])
        for c in (checkpoint, truth)
    )
    for embedding in (ours, theirs):
        embedding.load(remember=False)
    rows = ours.read(slice(0, 256))
    if rows.shape[-1] == truth.meta.layers[truth.meta.head].shape[-1]:
        rows = _turned_back(rows, writer.read_changes(checkpoint.folder))
        if relative_error(rows, theirs.read(slice(0, 256))) > 0.9:
            raise PolarError(
                f"The residual stream of {checkpoint.name} is not in the basis of {truth.name}'s. "
                f"If it was rotated, its {writer.BASIS_FILE} is missing."
            )


def _turned_back(h: mx.array, changes: Sequence[Change]) -> mx.array:
    return functools.reduce(lambda x, change: change.back(x), reversed(changes), h)


def _build(checkpoint: Checkpoint) -> list:
    network = checkpoint.meta
    return [[network.layers[p].shape for p in network.layers_in(b)] for b in network.blocks]
