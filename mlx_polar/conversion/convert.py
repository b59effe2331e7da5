"""Quantize a model."""

from pathlib import Path
from typing import Any

from ..checkpoint import hub
from ..model.survey import surveyed
from ..options import Options
from . import output, preflight
from .bits import choose_bits
from .check import check
from .passes import Calibration, round_plainly
from .rotation import choose_rotation
from .samples import from_model, probe_tokens


def convert(model: str | Path, mlx_path: str | Path = "mlx_model", **settings: Any) -> dict:
    """Quantize `model`, a folder or a hub id, into the new folder `mlx_path`.

    The settings are the fields of `Options`: the command's options, such as `bits=4`.
    docs/python.md lists the result's keys. Progress goes to the logger "mlx_polar". Anything
    refused raises `PolarError`.
    """
    with preflight.start(model, mlx_path, Options(**settings)) as (job, samples):
        options, plan, rotation, streams = job.options, job.choices.smallest, None, []
        if options.calibrated:
            # Find the stages, the folds and the writers to the stream by probing the model.
            survey = surveyed(job.source.network, probe_tokens(job.source), job.format.stock)
            if options.sized or not options.dry_run:
                samples = samples or from_model(job)
                rotation = choose_rotation(job, survey, samples)
                plan = choose_bits(job, survey, rotation, samples)
        report = output.describe(job, plan, rotation)
        if options.dry_run:
            return report

        if samples:
            calibration = Calibration(job, survey, plan, samples)
            rotation = calibration.embedding(rotation)
            streams = calibration.blocks(rotation)
        else:
            round_plainly(job, plan)
        if job.ranks.rank:
            return report

        folder = output.assemble(job, plan, rotation)
        report |= check(job, folder, samples.held_back if samples else None, streams)
        out = output.publish(job, folder, report, mlx_path)
    if options.upload_repo:
        hub.upload(out, options.upload_repo)
    return report | {"path": str(mlx_path)}
