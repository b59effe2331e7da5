"""Measure each layer's sensitivity, and spend a size target's bits where they matter most."""

import dataclasses

import mlx.core as mx

from ..calibration import sensitivity as measuring
from ..calibration.allocation import allocate
from ..calibration.plan import Plan
from ..calibration.streams import Stream
from ..model.network import batches
from ..model.rotation import Rotation
from ..model.survey import Survey
from ..progress import Progress, log
from .job import Job
from .samples import Samples

SENSITIVITY_TOKENS = 16_384
SENSITIVITY_BYTES = 4e9
"""Disk for the blocks' inputs during the backward pass."""


def choose_bits(job: Job, survey: Survey, rotation: Rotation | None, samples: Samples) -> Plan:
    """The plan of least predicted KL that meets the size target, if there is one."""
    choices = job.choices
    files = ["costs", *(f"outputs{index}" for index in range(len(survey.outputs)))]
    if job.options.measured and job.finished(files) < len(files):
        _measure(job, survey, rotation, samples.calibration)
    if not job.options.sized:
        return choices.smallest
    costs = {path: costs.tolist() for path, costs in job.work.load("costs").items()}
    sizes = {path: [choices.size(path, g) for g in grids] for path, grids in choices.grids.items()}
    fixed = choices.total(choices.smallest) - sum(map(min, sizes.values()))
    picks = allocate(sizes, costs, choices.limit - fixed, choices.limit // 200)
    log.info(f"Predicted KL {sum(costs[path][picks[path]] for path in picks):.4f}")
    return Plan({path: grids[picks[path]] for path, grids in choices.grids.items()}, choices.kept)


def _measure(job: Job, survey: Survey, rotation: Rotation | None, tokens: mx.array) -> None:
    """Store the predicted KL of each layer's choices, and each block's output Hessians."""
    network = job.network(rotation)
    depth, length = len(network.blocks), tokens.shape[1]
    most = min(SENSITIVITY_TOKENS, SENSITIVITY_BYTES / (4 * survey.width * depth))
    count = min((len(tokens) + 1) // 2, most / length)
    every = list(enumerate(batches(tokens[: max(int(count), 1)], measuring.BATCH_TOKENS)))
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
    sensitivity = measuring.Sensitivity(stream, job.choices.grids, job.ranks)
    sensitivity.head(job.options.seed)
    network.release(survey.head)
    for index, block in reversed(list(enumerate(network.blocks))):
        network.load(block)
        job.work.save(f"outputs{index}", sensitivity.block(index))
        network.release(block)
        progress.advance(4)
    job.work.save("costs", sensitivity.finish())
    stream.work.remove("*")
