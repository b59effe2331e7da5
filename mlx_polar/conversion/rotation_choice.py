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
from ..quant.chunks import Tensors
from . import output
from .job import Job
from .passes import Calibration
from .samples import Samples

ROTATION_SHARE = 0.015
"""A tied head's rotation is not exact, and may cost this share of plain rounding's KL."""
SUSPECT = 4
"""GPTQ makes up for a rotation under which plain rounding is up to this much the worse."""
_BITS, _TRIAL_SAMPLES = 4, 8


def effects(job: Job, rotation: Rotation | None, samples: Samples) -> Tensors:
    """The KL of a rotation `alone`, and of plain rounding with it (`rotated`) and without."""
    if rotation is None:
        return {}
    [grid] = FORMATS["affine"].grids(32, [_BITS], 32, mx.float32)
    grids = dict.fromkeys(job.choices.grids.keys() - job.choices.towers.keys(), grid)
    models = {
        "alone": lambda: job.network(rotation),
        "rotated": lambda: job.network(rotation).rounded(grids),
        "plain": lambda: job.network(None).rounded(grids),
    }
    scores = score([*models.values()], job.source.network, samples.calibration[:2, :256])
    kls = job.ranks.sum(mx.array([s.kl.mean() for s in scores])) / job.ranks.size
    return dict(zip(models, kls, strict=True)) | {"exact": mx.array(rotation.head_gain is None)}


def is_slight(job: Job, found: Tensors) -> bool:
    """Whether the rotation by itself changes the model little, beside the rounding to come."""
    bpw = 8 * job.choices.limit / job.source.meta.size or job.options.uniform_bits + 0.5
    # Each bit quarters the error.
    share = 0 if found["exact"] else ROTATION_SHARE * 4 ** (_BITS + 0.5 - bpw)
    return bool(found["alone"] <= share * found["plain"] + 1e-5)


def is_suspect(found: Tensors) -> bool:
    return bool(found["rotated"] > SUSPECT * found["plain"])


def survives_trial(job: Job, survey: Survey, rotation: Rotation, samples: Samples) -> bool:
    log.info("The rotation spreads a loud channel, so calibration is tried with it and without")
    rotated, plain = (_trial(job, survey, choice, samples) for choice in (rotation, None))
    return rotated <= 1.1 * plain


def _trial(job: Job, survey: Survey, rotation: Rotation | None, samples: Samples) -> float:
    """The KL of a whole calibration at the default bits, on a few samples."""
    options = job.options.without_sizes()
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
