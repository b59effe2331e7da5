"""What a calibrated conversion learns of its source before it rounds.

Each is worked out when it is first needed, and what takes long is cached for other sizes.
"""

import functools
from pathlib import Path

import mlx.core as mx

from ..checkpoint.workspace import digest
from ..model import frozen
from ..model.rotation import Rotation
from ..model.survey import Survey, surveyed
from ..progress import log
from . import bits, rotation_choice, towers
from .job import Job
from .prediction import Predictor, flips
from .samples import Given, Samples, calibration_data, probe_tokens


class Measurements:
    def __init__(self, job: Job, given: Given):
        self.job, self.given = job, given

    @functools.cached_property
    def survey(self) -> Survey:
        """The stages, the folds, and the layers that write to the residual stream."""
        job, name = self.job, f"survey-{self.job.format.name}"
        if not job.cache.has(name):
            found = surveyed(job.source.network, probe_tokens(job.source), job.format.stock)
            job.cache.save(name, frozen.freeze(found))
        found = frozen.thaw(job.cache.load(name))
        return found.without_last_fold() if job.keeps_hidden_states else found

    @functools.cached_property
    def samples(self) -> Samples:
        self.survey  # noqa: B018  (A model that cannot be calibrated is refused before sampling.)
        return calibration_data(self.job, self.given)

    @functools.cached_property
    def rotates(self) -> bool:
        """Whether a rotation keeps the model's function, and does its rounding no harm."""
        job, name = self.job, self._effects
        if job.choices.kept or job.keeps_hidden_states or not job.options.algorithm.gptq:
            return False
        if not job.cached(name):
            job.cache.save(name, rotation_choice.effects(job, self._candidate, self.samples))
        if not (found := job.cache.load(name)) or not rotation_choice.is_slight(job, found):
            return False
        if rotation_choice.is_suspect(found):
            if not job.cached(name := f"trial-{name}") and self._candidate:
                passed = rotation_choice.survives_trial(
                    job, self.survey, self._candidate, self.samples
                )
                job.cache.save(name, {"passed": mx.array(passed)})
            if not job.cache.load(name)["passed"]:
                return False
        log.info(f"Rotating the residual stream, at a KL of {max(found['alone'].item(), 0):.5f}")
        return True

    @property
    def rotation(self) -> Rotation | None:
        return self._candidate if self.rotates else None

    @functools.cached_property
    def sensitivities(self) -> dict[str, float]:
        """The KL that a relative squared error of 1 in each layer would add."""
        job, name, depth = self.job, self._name, len(self.job.source.meta.blocks)
        if not job.cached(name, *(f"{name}-{index}" for index in range(depth))):
            bits.measure(job, self.survey, self.rotation, self.samples.calibration, name)
        return {path: value.item() for path, value in job.cache.load(name).items()}

    @property
    def predictor(self) -> Predictor:
        job, sensitivities = self.job, self.sensitivities
        if not job.cached(name := f"flips-{self._name}"):
            job.cache.save(name, {"flips": flips(job, self.samples.calibration)})
        floor = job.cache.load(self._effects)["alone"].item() if self.rotates else 0
        load = job.source.meta.channels / self.samples.distinct
        return Predictor(sensitivities, max(floor, 0), job.cache.load(name)["flips"].item(), load)

    @property
    def output_hessians(self) -> list[Path]:
        """Each block's file of them, for the layers that are rounded two-sided."""
        measured = self.job.options.measured and self.sensitivities
        blocks = range(len(self.job.source.meta.blocks) if measured else 0)
        return [self.job.cache.file(f"{self._name}-{index}") for index in blocks]

    @functools.cached_property
    def _candidate(self) -> Rotation | None:
        found = self.survey.rotation
        return found and towers.with_towers(self.job, found)

    @property
    def _effects(self) -> str:
        return f"rotation-{self.job.format.name}"

    @property
    def _name(self) -> str:
        job = self.job
        layers = sorted(job.choices.grids.keys() - job.choices.towers.keys())
        return f"sensitivity-{digest([job.format.name, self.rotates, layers])}"
