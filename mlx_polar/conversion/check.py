"""Check a finished checkpoint as stock mlx-lm reloads it. A broken one is an error."""

from collections.abc import Sequence
from pathlib import Path

import mlx.core as mx
import numpy as np

from ..calibration.plan import Plan
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.source import has_text_model
from ..errors import PolarError
from ..model.network import Network, sketch
from ..model.peaks import FLOAT16_MAX, Overflow
from ..model.scoring import last_stream, relative_error, score, score_answers, standard_error
from ..model.vision import Prompt
from ..progress import log
from ..quant.chunks import Tensors
from .job import Job
from .samples import Samples

FIGURES = ("kl", "kl_error", "rtn_kl", "rtn_kl_error", "top1", "tokens")
IMAGE_FIGURES = ("image_kl", "image_kl_error", "image_rtn_kl", "image_rtn_kl_error")
_RUN = 32
"""Tokens that count as one sample of a standard error, if that leaves eight samples."""


class WorseThanPlain(Exception):
    """Calibration did harm. The arguments are its KL and plain rounding's."""


def check(
    job: Job, folder: Path, plan: Plan, samples: Samples | None, streams: Sequence[mx.array]
) -> dict:
    """The checkpoint's figures. A broken one's work is deleted: it would only break again."""
    try:
        result = _reload(job, folder)
        size = {"size_bytes": result.nbytes, "bpw": 8 * result.nbytes / job.source.meta.size}
        if samples is None:
            return size
        figures = size | _compare(job, result, samples.held_back, plan, streams)
        return figures | _compare_on_images(job, result, samples.held_back_prompts, plan)
    except Overflow:
        raise
    except PolarError:
        job.work.clear()
        raise


def _reload(job: Job, folder: Path) -> Checkpoint:
    """Load the checkpoint, and make sure that loading changes nothing and that it can run."""
    result = Checkpoint(
        folder,
        trust_remote_code=job.source.trust_remote_code,
        as_shipped=True,
        towers=job.source.towers,
    )
    if job.source.towers and has_text_model(result.config):
        _check_text_model(job, folder)
    if lost := sorted(set(result.ignored) - set(job.source.ignored)):
        raise _broken(f"mlx-lm would run it without {lost[0]}")
    written: Tensors = {}
    for part in job.parts:
        written |= {name: x for name, x in mx.load(job.work.file(part)).items() if x.ndim <= 1}
    for name in written.keys() & result.meta.parameters().keys():
        if not mx.array_equal(result.meta.tensor(name), written[name], stream=mx.cpu):
            raise _broken(f"mlx-lm changes {name} each time it loads this type of model")
    sketch(result.model(), f"quantized {result.meta.name}", length=2)
    return result


def _compare(
    job: Job, result: Checkpoint, tokens: mx.array, plan: Plan, streams: Sequence[mx.array]
) -> dict[str, float]:
    """`FIGURES` on held-back tokens, but for the first row, which `streams` carried."""
    log.info("Checking the result")
    if streams:
        clean, drifted = streams
        found = relative_error(last_stream(result.network(), tokens[:1]), clean)
        if not found <= 2 * (expected := relative_error(drifted, clean)) + 0.02:
            raise _broken(
                f"its last block is {found:.0%} off, where calibration saw {expected:.0%}"
            )

    def plainly_rounded() -> Network:
        return job.source.network().rounded(plan.grids)

    ours, plain = score([result.network, plainly_rounded], job.source.network, tokens[1:])
    if ours.peak > FLOAT16_MAX:
        raise Overflow(ours.peak)
    kl, rtn_kl = float(ours.kl.mean()), float(plain.kl.mean())
    margin = max(3 * _error(ours.kl - plain.kl), 0.1 * rtn_kl)
    if streams and kl - rtn_kl > margin:
        raise WorseThanPlain(kl, rtn_kl)
    if not np.isfinite(kl) or kl > max(ours.blind_kl.mean(), 1):
        raise _broken(f"its KL of {kl:.3g} is no better than a blind guess. Give it more bits")
    figures = kl, _error(ours.kl), rtn_kl, _error(plain.kl), float(ours.top1.mean()), ours.kl.size
    return dict(zip(FIGURES, figures, strict=True))


def _compare_on_images(job: Job, result: Checkpoint, prompts: Sequence[Prompt], plan: Plan) -> dict:
    if not prompts:
        return {}
    models = [result.network, lambda: job.source.network().rounded(plan.grids)]
    ours, plain = (scores.kl for scores in score_answers(models, job.source.network, prompts))
    if not ours.mean() <= 2 * plain.mean() + 3 * _error(ours) + 0.01:
        raise _broken(
            f"on images its KL is {ours.mean():.3g}, and plain rounding's {plain.mean():.3g}"
        )
    figures = float(ours.mean()), _error(ours), float(plain.mean()), _error(plain)
    return dict(zip(IMAGE_FIGURES, figures, strict=True))


def _check_text_model(job: Job, folder: Path) -> None:
    """mlx-lm must load a vision-language checkpoint too, as it did the source."""
    result = Checkpoint(folder, trust_remote_code=job.source.trust_remote_code, as_shipped=True)
    sketch(result.model(), f"quantized {result.meta.name}", length=2)


def _error(values: np.ndarray) -> float:
    run = max(min(_RUN, values.size // 8), 1)
    return standard_error(values, np.diff([*range(0, values.size, run), values.size]))


def _broken(reason: str) -> PolarError:
    return PolarError(f"The result is broken, so nothing was written: {reason}.")
