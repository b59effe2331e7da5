"""Quantize a model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..calibration.plan import Plan
from ..checkpoint import draft_head, hub
from ..model.peaks import Overflow
from ..model.survey import surveyed
from ..options import Options
from ..progress import log
from . import output, preflight
from .bits import choose_bits
from .check import WorseThanPlain
from .job import Job
from .passes import Calibration, round_plainly
from .rotation import choose_rotation
from .samples import Given, Samples, calibration_data, probe_tokens


def convert(model: str | Path, mlx_path: str | Path = "mlx_model", **settings: Any) -> dict:
    """Quantize `model`, a folder or a hub id, into the new folder `mlx_path`.

    The settings are the fields of `Options`: the command's options, such as `bits=4`.
    docs/python.md lists the result's keys. Progress goes to the logger "mlx_polar". Anything
    refused raises `PolarError`.
    """
    with preflight.start(model, mlx_path, Options(**settings)) as (job, given):
        try:
            report = _quantize(job, given)
        except Overflow as overflow:
            report = _quantize(job.in_bfloat16(overflow), given)
        job.ranks.wait()  # The other ranks keep their work until the first has written the output.
    if job.options.dry_run or job.ranks.rank:
        return report
    if job.options.mtp:
        bits = job.options.uniform_bits if report["layers"] else None
        draft_head.write(job.source.folder, job.out, bits, job.options.group_size or 64)
    if job.options.upload_repo:
        hub.upload(job.out, job.options.upload_repo, job.source.name)
    return report | {"path": str(mlx_path)}


def _quantize(job: Job, given: Given) -> dict:
    options, plan = job.options, job.choices.smallest
    if not options.calibrated or (options.dry_run and not options.sized):
        return _round_plainly(job, plan, None)

    # Probe the model for its stages, its folds and the layers that write to the residual stream.
    survey = surveyed(job.source.network, probe_tokens(job.source), job.format.stock)
    survey = survey.without_last_fold() if options.keeps_hidden_states else survey
    samples = calibration_data(job, given)
    rotation = choose_rotation(job, survey, samples)
    plan = choose_bits(job, survey, rotation, samples)
    if options.dry_run:
        return output.describe(job, plan, rotation)

    calibration = Calibration(job, survey, plan, samples)
    rotation = calibration.embedding(rotation)
    streams = calibration.blocks(rotation)
    try:
        return output.write(job, plan, rotation, samples, streams)
    except WorseThanPlain as worse:
        log.warning("Calibration gave a KL of %.3g, so plain rounding (%.3g) is used.", *worse.args)
        return _round_plainly(replace(job, work=job.work.within("plain")), plan, samples)


def _round_plainly(job: Job, plan: Plan, samples: Samples | None) -> dict:
    if job.options.dry_run:
        return output.describe(job, plan, None)
    round_plainly(job, plan)
    return output.write(job, plan, None, samples, [])
