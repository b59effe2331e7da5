"""Quantize a model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..checkpoint import draft_head, hub
from ..model.peaks import Overflow
from ..options import Options
from ..progress import log
from . import bits, output, preflight
from .check import WorseThanPlain
from .job import Job
from .measurements import Measurements
from .passes import Calibration, round_plainly
from .preview import preview
from .samples import Given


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
        width = job.options.uniform_bits if report["layers"] else None
        draft_head.write(job.source.folder, job.out, width, job.options.group_size or 64)
    if job.options.upload_repo:
        hub.upload(job.out, job.options.upload_repo, job.source.name)
    return report | {"path": str(mlx_path)}


def _quantize(job: Job, given: Given) -> dict:
    options, plan, measured = job.options, job.choices.smallest, Measurements(job, given)
    if options.sized:
        plan = bits.choose_bits(job.choices, measured.sensitivities, job.choices.limit)
        log.info(f"Predicted KL {measured.predictor(plan):.4f}")
    if options.dry_run:
        return preview(job, plan, measured)
    if not options.calibrated:
        round_plainly(job, plan)
        return output.write(job, plan)

    calibration = Calibration(job, measured.survey, plan, measured.samples)
    rotation = calibration.embedding(measured.rotation)
    streams = calibration.blocks(rotation, measured.output_hessians)
    try:
        return output.write(job, plan, rotation, measured.samples, streams)
    except WorseThanPlain as worse:
        log.warning("Calibration gave a KL of %.3g, so plain rounding (%.3g) is used.", *worse.args)
        round_plainly(job := replace(job, work=job.work.within("plain")), plan)
        return output.write(job, plan, samples=measured.samples)
