"""The report of a dry run."""

from ..calibration.plan import Plan
from . import bits, output
from .job import Job
from .measurements import Measurements


def preview(job: Job, plan: Plan, measured: Measurements) -> dict:
    """The plan and, for the method that can meet a size, what other sizes would give."""
    report = output.describe(job, plan)
    if not job.options.algorithm.gptq:
        return report | {"predicted_kl": None, "sizes": []}
    return report | {
        "rotated": measured.rotates,
        "predicted_kl": measured.predictor(plan),
        "sizes": bits.size_table(job, measured.predictor),
    }
