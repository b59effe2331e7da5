"""Decide whether to rotate the residual stream."""

import functools
from collections.abc import Mapping

import mlx.core as mx

from ..formats import FORMATS
from ..model.network import Network
from ..model.rotation import Rotation
from ..model.scoring import last_stream, relative_error, score
from ..model.survey import Survey
from ..progress import log
from ..quant.grids.grid import Grid
from .job import Job
from .samples import Samples

ROTATION_SHARE = 0.015
"""A rotation may cost this share of plain rounding's KL. It gains at least twice that."""


def rotated(job: Job, rotation: Rotation | None) -> Network:
    """A new network of the model to be quantized."""
    return rotation.apply(job.source.network()) if rotation else job.source.network()


def choose_rotation(job: Job, survey: Survey, samples: Samples) -> Rotation | None:
    """The survey's rotation, if it is exact or, for a tied head, slight beside rounding."""
    options, found, tokens = job.options, survey.rotation, samples.calibration[:2, :256]
    if not found or job.choices.kept or not options.rotate or not options.algorithm.gptq:
        return None
    if found.head_gain is None:
        expected = found.changes[0].stream(last_stream(job.source.network(), tokens))
        error = relative_error(last_stream(rotated(job, found), tokens), expected)
        return found if job.ranks.sum(mx.array(error)) < 1e-3 else None

    bpw = 8 * job.choices.limit / job.source.meta.size or options.uniform_bits + 0.5
    bits = int(min(max(bpw, 2), 6))
    [grid] = FORMATS["affine"].grids(32, [bits], 32, mx.float32)
    plain = dict.fromkeys(job.choices.grids, grid)
    models = [lambda: rotated(job, found), lambda: rounded(job.source.network(), plain)]
    scores = score(models, job.source.network, tokens)
    changed, kl = job.ranks.sum(mx.array([s.kl.mean() for s in scores])).tolist()
    # Each bit quarters the error.
    if not changed <= ROTATION_SHARE * kl * 4 ** (bits + 0.5 - bpw) + 1e-6:
        return None
    log.info(f"Rotating the residual stream, which alone costs a KL of {max(changed, 0):.5f}")
    return found


def rounded(network: Network, grids: Mapping[str, Grid]) -> Network:
    """Round a network's layers to the nearest codes, lazily."""

    def nearest(grid: Grid, weight: mx.array) -> mx.array:
        return grid.dequantize(grid.nearest(weight))

    for path, grid in grids.items():
        network.layers[path].change(functools.partial(nearest, grid))
    return network
