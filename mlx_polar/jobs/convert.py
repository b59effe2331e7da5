"""Quantize a model."""

import contextlib
import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import mlx.core as mx

from .. import __version__, machine
from ..calibration import plan as planning
from ..calibration.corpus import Corpus
from ..calibration.team import Team
from ..checkpoint import hub, writer
from ..checkpoint.card import write_card
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.workspace import Workspace, check_output, publish, scratch_workspace, workspace
from ..errors import PolarError
from ..model.survey import Survey, survey
from ..options import Options
from ..progress import gigabytes, log
from . import forecast, passes, preflight, preparation, verdict
from .conversion import Conversion


def convert(model: str | Path, mlx_path: str | Path = "mlx_model", **settings: Any) -> dict:
    """Quantize `model`, a folder or a hub id, into the new folder `mlx_path`.

    The settings are the fields of `Options`: the command's options, such as `bits=4`. The result
    has `size_bytes`, `bpw`, each quantized layer's layout in `layers`, the names of the
    `unquantized` ones and, after calibration, `kl` and `top1` on so many held-back `tokens`.
    Progress goes to the logger "mlx_polar". Anything refused raises `PolarError`.
    """
    options = Options(**settings)
    out = check_output(mlx_path)
    corpus = Corpus.read(options.calibration) if options.calibration else None
    source, options = preflight.open_source(model, out, options)
    samples = corpus and preparation.from_corpus(corpus, source, options)
    dtype = preflight.output_dtype(source, options)
    size = planning.expected_bytes(source.outline, options, dtype)
    forecast.check(forecast.forecast(source, options, size), options, out)

    team = Team()
    with machine.working(2**28), _workspace(out, source, options, corpus, team) as work:
        job = Conversion(source, options, dtype, team, work)
        if options.calibrated:
            found = survey(
                source.network, preparation.probe_tokens(source), options.format == "affine"
            )
            job = _with_safe_dtype(job, found)
        choices = planning.choices(source.outline, options, job.dtype)
        plan = planning.smallest(source.outline, choices)
        if options.calibrated and (options.sized or not options.dry_run):
            samples = samples or preparation.from_model(job, found)
            job = job.rotated(preparation.rotation(job, found, plan, samples))
            if options.measured:
                costs = preparation.measure(job, found, choices, samples)
                plan = preparation.fit(job, choices, costs) if options.sized else plan
        report = _describe(job, plan)
        if options.dry_run:
            return report

        streams = []
        if samples:
            job = passes.enter(job, found, plan, samples)
            streams = passes.calibrate(job, found, plan, samples)
        else:
            passes.round_plainly(job, plan)
        if team.rank:
            return report

        folder = _assemble(job, plan)
        report |= verdict.judge(job, folder, samples.held_back if samples else None, streams)
        write_card(folder, source.name, options, report)
        publish(folder, out)
    if options.upload_repo:
        hub.upload(out, options.upload_repo)
    return report | {"path": str(mlx_path)}


def _workspace(
    out: Path, source: Checkpoint, options: Options, corpus: Corpus | None, team: Team
) -> contextlib.AbstractContextManager[Workspace]:
    """Work is resumed only if everything that decides the result is the same."""
    text = corpus and hashlib.sha256(corpus.text.encode()).hexdigest()
    settings = dataclasses.asdict(options) | {"calibration": text, "upload_repo": None}
    identity = [__version__, mx.__version__, machine.chip(), team.size, source.identity, settings]
    return scratch_workspace() if options.dry_run else workspace(out, identity, team.rank)


def _with_safe_dtype(job: Conversion, found: Survey) -> Conversion:
    if job.dtype != mx.float16 or not preparation.overflows_float16(found):
        return job
    peak = f"Activations reach {found.peak:,.0f}, too near the end of float16"
    if job.options.dtype:
        raise PolarError(f"{peak}. Use --dtype bfloat16.")
    log.info(f"{peak}, so the output is bfloat16")
    return dataclasses.replace(job, dtype=mx.bfloat16)


def _describe(job: Conversion, plan: planning.Plan) -> dict:
    network = job.source.outline
    size = planning.total_bytes(network, plan, job.dtype)
    unquantized = [path for path in network.layers if plan and path not in plan]
    if unquantized:
        log.info(f"Left unquantized, by their width or the model's wish: {', '.join(unquantized)}")
    if job.options.sized:
        log.info(f"The plan takes {gigabytes(size)}")
    return {
        "size_bytes": size,
        "bpw": 8 * size / network.size,
        "layers": {p: {"bits": g.bits, "group_size": g.group_size} for p, g in plan.items()},
        "unquantized": unquantized,
        "ignored": job.source.ignored,
        "rotated": job.rotation is not None,
        **dict.fromkeys(("path", "kl", "top1", "tokens")),
    }


def _assemble(job: Conversion, plan: planning.Plan) -> Path:
    folder, source = job.work.staging(), job.source
    writer.write_shards(folder, [job.work.file(part) for part in job.parts], source.outline.size)
    writer.write_config(folder, source, job.options.format, plan, job.dtype)
    writer.copy_files(folder, source)
    changes = job.rotation.changes if job.rotation else ()
    writer.write_changes(folder, [*writer.read_changes(source.folder), *changes])
    return folder
