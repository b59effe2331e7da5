"""Decide whether to rotate the residual stream, by what that does to the rounded model."""

import dataclasses

import mlx.core as mx

from ..calibration.plan import Choices
from ..checkpoint.checkpoint import Checkpoint
from ..formats import FORMATS
from ..model.rotation import Rotation
from ..model.scoring import score
from ..model.survey import Survey
from ..progress import log
from . import output, towers
from .job import Job
from .passes import Calibration
from .samples import Samples

ROTATION_SHARE = 0.015
"""A tied head's rotation is not exact, and may cost this share of plain rounding's KL."""
SUSPECT = 4
"""GPTQ makes up for a rotation under which plain rounding is up to this much the worse."""
_BITS, _TRIAL_SAMPLES = 4, 8


def choose_rotation(job: Job, survey: Survey, samples: Samples) -> Rotation | None:
    """The survey's rotation, if it keeps the model's function and does no harm."""
    options, found = job.options, survey.rotation
    if not found or job.choices.kept or options.keeps_hidden_states or not options.algorithm.gptq:
        return None
    if not (found := towers.with_towers(job, found)):
        return None
    if not job.finished(["rotation"]):
        job.work.save("rotation", {"chosen": mx.array(_helps(job, survey, found, samples))})
    return found if job.work.load("rotation")["chosen"] else None


def _helps(job: Job, survey: Survey, rotation: Rotation, samples: Samples) -> bool:
    [grid] = FORMATS["affine"].grids(32, [_BITS], 32, mx.float32)
    grids = dict.fromkeys(job.choices.grids.keys() - job.choices.towers.keys(), grid)
    models = [
        lambda: job.network(rotation),
        lambda: job.network(rotation).rounded(grids),
        lambda: job.network(None).rounded(grids),
    ]
    scores = score(models, job.source.network, samples.calibration[:2, :256])
    kls = job.ranks.sum(mx.array([s.kl.mean() for s in scores])) / job.ranks.size
    alone, rotated, plain = kls.tolist()
    bpw = 8 * job.choices.limit / job.source.meta.size or job.options.uniform_bits + 0.5
    # Each bit quarters the error.
    allowed = 0 if rotation.head_gain is None else ROTATION_SHARE * plain * 4 ** (_BITS + 0.5 - bpw)
    if not alone <= allowed + 1e-5:
        return False
    if rotated > SUSPECT * plain:
        log.info("The rotation spreads a loud channel, so calibration is tried with it and without")
        rotated, plain = (_trial(job, survey, choice, samples) for choice in (rotation, None))
        if rotated > 1.1 * plain:
            return False
    log.info(f"Rotating the residual stream, which alone costs a KL of {max(alone, 0):.5f}")
    return True


def _trial(job: Job, survey: Survey, rotation: Rotation | None, samples: Samples) -> float:
    """The KL of a whole calibration on a few samples."""
    options = dataclasses.replace(job.options, target_bpw=None, max_size=None, effort="normal")
    choices = Choices(job.source.meta, options, job.format, job.dtype, {})
    job = dataclasses.replace(job, options=options, choices=choices, work=job.work.within("trial"))
    few = Samples(samples.calibration[:_TRIAL_SAMPLES], samples.held_back)
    job.work.remove("*")
    calibration = Calibration(job, survey, choices.smallest, few)
    calibration.blocks(rotation := calibration.embedding(rotation))
    folder = output.assemble(job, choices.smallest, rotation)
    result = Checkpoint(folder, trust_remote_code=job.source.trust_remote_code)
    kl = score([result.network], job.source.network, samples.held_back)[0].kl.mean()
    job.work.clear()
    return job.ranks.sum(mx.array(kl)).item()
