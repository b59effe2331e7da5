"""Measure each layer's sensitivity, and spend a size target's bits where they matter most."""

import dataclasses
from collections.abc import Mapping

import mlx.core as mx

from ..calibration import sensitivity as measuring
from ..calibration.allocation import allocate
from ..calibration.plan import Choices, Plan
from ..calibration.sensitivity import noise
from ..calibration.streams import Stream
from ..machine import smallest_mac
from ..model.rotation import Rotation
from ..model.sizes import running_bytes
from ..model.survey import Survey
from ..progress import Progress
from .job import Job
from .prediction import Predictor

SENSITIVITY_TOKENS = 16_384
SENSITIVITY_BYTES = 4e9
"""Disk for the blocks' inputs during the backward pass."""
TABLE_BPW = (2.5, 3.0, 3.5, 4.0, 4.5, 5.0, 5.5, 6.0)


def choose_bits(
    choices: Choices, sensitivities: Mapping[str, float], limit: int, steps: int = 2**17
) -> Plan:
    """The plan of least predicted KL within a size. Sizes are counted in so many steps."""
    sizes = {path: [choices.size(path, g) for g in grids] for path, grids in choices.grids.items()}
    costs = {
        p: [sensitivities.get(p, 0) * noise(g) for g in grids] for p, grids in choices.grids.items()
    }
    fixed = choices.total(choices.smallest) - sum(map(min, sizes.values()))
    picks = allocate(sizes, costs, limit - fixed, limit // 200, steps)
    return Plan({path: grids[picks[path]] for path, grids in choices.grids.items()}, choices.kept)


def size_table(job: Job, predict: Predictor) -> list[dict]:
    """What a range of size targets would give."""
    network, options = (
        job.source.meta,
        dataclasses.replace(job.options.without_sizes(), target_bpw=8),
    )
    dtype = mx.bfloat16 if job.dtype == mx.float32 and not options.dtype else job.dtype
    choices = Choices(network, options, job.format, dtype, job.choices.towers)
    least, rows = choices.total(choices.smallest), []
    running = running_bytes(job.source.model(), job.options.context_tokens)
    for bpw in (bpw for bpw in TABLE_BPW if bpw * network.size / 8 >= least):
        size = int(bpw * network.size / 8)
        kl = predict(choose_bits(choices, predict.sensitivities, size, 2**13))
        rows.append(
            {"bpw": bpw, "size_bytes": size, "kl": kl, "mac_gb": smallest_mac(size + running)}
        )
    return rows


def measure(
    job: Job, survey: Survey, rotation: Rotation | None, tokens: mx.array, name: str
) -> None:
    """Cache each layer's sensitivity under `name`, and each block's output Hessians beside it."""
    network = job.network(rotation)
    depth, length = len(network.blocks), tokens.shape[1]
    most = min(SENSITIVITY_TOKENS, SENSITIVITY_BYTES / (4 * survey.width * depth))
    count = min((len(tokens) + 1) // 2, most / length)
    tokens = tokens[: max(int(count), job.ranks.size)]
    every = list(enumerate(job.ranks.batches(tokens, measuring.BATCH_TOKENS)))
    stream = Stream(job.work.within("backward"), network, survey, dict(job.ranks.share(every)))
    progress = Progress("Measuring each layer's sensitivity", 5 * depth)
    for path in network.outer_layers:
        if path != survey.head:
            network.load(path)
    stream.enter()
    for index, block in enumerate(network.blocks):
        network.load(block)
        stream.advance(index)
        network.release(block)
        progress.advance(1)

    stream = dataclasses.replace(stream, network=(network := job.network(rotation)))
    sensitivity = measuring.Sensitivity(stream, job.choices.grids.keys(), job.ranks)
    sensitivity.head(job.options.seed)
    network.release(survey.head)
    for index, block in reversed(list(enumerate(network.blocks))):
        network.load(block)
        job.cache.save(f"{name}-{index}", sensitivity.block(index))
        network.release(block)
        progress.advance(4)
    job.cache.save(name, sensitivity.finish())
    stream.work.remove("*")
