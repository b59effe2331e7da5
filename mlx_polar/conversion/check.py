"""Check a finished checkpoint as mlx-lm reloads it. A broken one is an error."""

from pathlib import Path

import mlx.core as mx
import numpy as np

from ..checkpoint.checkpoint import Checkpoint
from ..errors import PolarError
from ..model.network import sketch
from ..model.scoring import last_stream, relative_error, score
from ..progress import log
from ..quant.chunks import Tensors
from .job import Job


def check(job: Job, folder: Path, held_back: mx.array | None, streams: list[mx.array]) -> dict:
    """The checkpoint's figures. A broken one's work is deleted: it would only break again."""
    try:
        result = _reload(job, folder)
        size = {"size_bytes": result.nbytes, "bpw": 8 * result.nbytes / job.source.meta.size}
        return size if held_back is None else size | _compare(job, result, held_back, streams)
    except PolarError:
        job.work.clear()
        raise


def _reload(job: Job, folder: Path) -> Checkpoint:
    """Load the checkpoint, and make sure that loading changes nothing and that it can run."""
    result = Checkpoint(folder, trust_remote_code=job.source.trust_remote_code)
    written: Tensors = {}
    for part in job.parts:
        written |= {name: x for name, x in job.work.load(part).items() if x.ndim <= 1}
    for name in written.keys() & result.meta.parameters().keys():
        if not mx.array_equal(result.meta.tensor(name), written[name]):
            raise _broken(f"mlx-lm changes {name} each time it loads this type of model")
    sketch(result.model(), f"quantized {result.meta.name}", length=2)
    return result


def _compare(
    job: Job, result: Checkpoint, tokens: mx.array, streams: list[mx.array]
) -> dict[str, float]:
    """KL and top-1 agreement on held-back tokens, whose first row `streams` carried."""
    log.info("Checking the result")
    clean, drifted = streams
    found = relative_error(last_stream(result.network(), tokens[:1]), clean)
    expected = relative_error(drifted, clean)
    if not found <= 2 * expected + 0.02:
        raise _broken(f"its last block is {found:.0%} off, where calibration saw {expected:.0%}")
    [scores] = score([result.network], job.source.network, tokens)
    kl = float(scores.kl.mean())
    if not np.isfinite(kl) or kl > max(scores.blind_kl.mean(), 1):
        raise _broken(f"its KL of {kl:.3g} is no better than a blind guess. Give it more bits")
    return {"kl": kl, "top1": float(scores.top1.mean()), "tokens": scores.kl.size}


def _broken(reason: str) -> PolarError:
    return PolarError(f"The result is broken, so nothing was written: {reason}.")
