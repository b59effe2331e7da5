"""What a plan's KL will be, from each layer's sensitivity and what those leave out."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import mlx.core as mx

from ..calibration.plan import Plan
from ..calibration.sensitivity import noise
from ..formats import FORMATS
from ..model.scoring import score
from .job import Job


@dataclass(frozen=True)
class Predictor:
    sensitivities: Mapping[str, float]
    """The KL that a relative squared error of 1 in each layer would add."""
    floor: float
    """The KL of the rotation alone."""
    flips: float
    """Routes flip in proportion to the size of the error, not its square: they add flips·√KL."""
    load: float
    """The widest layer's channels for each calibration token."""

    def __call__(self, plan: Plan) -> float:
        kl = sum(self.sensitivities.get(path, 0) * noise(grid) for path, grid in plan.grids.items())
        kl *= 0.9 + min(self.load, 2)  # Fitted to the real models in docs/results.md.
        return self.floor + kl + self.flips * math.sqrt(kl)


def flips(job: Job, tokens: mx.array) -> mx.array:
    """`Predictor.flips`, from the KL of the blocks plainly rounded to two widths."""
    network = job.source.meta
    if not any(layer.is_routed for layer in network.layers.values()):
        return mx.array(0.0)
    paths = job.choices.grids.keys() - job.choices.towers.keys() - {*network.outer_layers}
    grids = FORMATS["affine"].grids(32, [4, 8], 32, mx.float32)
    models = [lambda g=g: job.source.network().rounded(dict.fromkeys(paths, g)) for g in grids]
    kls = mx.array([s.kl.mean() for s in score(models, job.source.network, tokens[:2])])
    (coarse, fine), ratio = (job.ranks.sum(kls) / job.ranks.size).tolist(), 15 / 255
    # coarse = s + f and fine = s·ratio² + f·ratio, where f = flips·√s.
    flipped = min(max((fine - coarse * ratio**2) / (ratio - ratio**2), 0), coarse / 2)
    return mx.array(flipped / math.sqrt(max(coarse - flipped, 1e-12)))
