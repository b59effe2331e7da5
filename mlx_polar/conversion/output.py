"""The report of a conversion, and its folder."""

import functools
import shutil
from collections.abc import Sequence
from pathlib import Path

from ..calibration.plan import Plan
from ..checkpoint import workspace, writer
from ..checkpoint.card import write_card
from ..checkpoint.files import copy_files
from ..model.rotation import Rotation
from ..model.vision import copies
from ..progress import gigabytes, log
from .check import FIGURES, IMAGE_FIGURES, check
from .job import Job
from .samples import Samples


def describe(job: Job, plan: Plan) -> dict:
    network, size = job.source.meta, job.choices.total(plan)
    layers = {p: {"bits": g.bits, "group_size": g.group_size} for p, g in plan.grids.items()}
    layers |= {
        p: {key: k.layout[key] for key in ("bits", "group_size")} for p, k in plan.kept.items()
    }
    unquantized = (
        sorted(network.layers.keys() - layers.keys() - network.tower_layers) if layers else []
    )
    if unquantized:
        log.info(f"Left unquantized, by their width or the model's wish: {', '.join(unquantized)}")
    if (extra := job.choices.wished / network.size) > 0.2:
        log.warning(
            f"mlx-lm asks more bits for some of this model's layers, which adds {extra:.1f} bits a "
            "weight. --target-bpw or --max-size spends them by measurement instead."
        )
    had = 8 * job.source.nbytes / network.size
    if layers and had + 0.1 < 8 * size / network.size < 9:
        log.warning(
            f"The source has only {had:.2f} bits per weight. More make the file larger, and bring "
            "back nothing: start from the unquantized model."
        )
    if job.options.sized:
        log.info(f"The plan takes {gigabytes(size)}")
    return {
        "size_bytes": size,
        "bpw": 8 * size / network.size,
        "layers": dict(sorted(layers.items())),
        "unquantized": unquantized,
        "ignored": job.source.ignored,
        "towers": job.source.towers,
        "rotated": False,
        "calibrated": False,
        **dict.fromkeys(("path", *FIGURES, *IMAGE_FIGURES)),
    }


def write(
    job: Job,
    plan: Plan,
    rotation: Rotation | None = None,
    samples: Samples | None = None,
    streams: Sequence = (),
) -> dict:
    """Assemble the stored parts, check the result, and make it the output. One rank does."""
    report = describe(job, plan) | {"calibrated": bool(streams), "rotated": rotation is not None}
    if job.ranks.rank == 0:
        folder = assemble(job, plan, rotation)
        report |= check(job, folder, plan, samples, streams)
        # The check ran the model's own code, if any. Its bytecode holds this machine's paths.
        shutil.rmtree(folder / "__pycache__", ignore_errors=True)
        write_card(folder, job.source, job.options, job.format, report)
        workspace.publish(folder, job.out)
    return report


def assemble(job: Job, plan: Plan, rotation: Rotation | None) -> Path:
    folder, source = job.work.staging(), job.source
    writer.write_shards(folder, [job.work.file(part) for part in job.parts], source.meta.size)
    twins = copies(source.meta.model)
    grids = {
        **plan.grids,
        **{twins[path]: plan.grids[path] for path in twins if path in plan.grids},
    }
    describe = functools.partial(job.format.describe, folder, grids=grids, kept=plan.kept)
    writer.write_config(folder, source, job.dtype, describe)
    copy_files(folder, source)
    changes = rotation.changes if rotation else ()
    writer.write_changes(folder, [*writer.read_changes(source.folder), *changes])
    return folder
