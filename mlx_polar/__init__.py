"""A weight quantizer for mlx-lm models."""

__version__ = "0.6.0"

from . import blas  # noqa: F401  (must run before MLX is imported)
from .errors import PolarError

# Lazy, so that `--help` does not wait for MLX.
lazy from .checkpoint.loader import load
lazy from .cli.generation import generate
lazy from .conversion.convert import convert
lazy from .measure.benchmark import benchmark
lazy from .measure.drift import drift
lazy from .measure.evaluate import evaluate
lazy from .measure.parity import parity

__all__ = ["PolarError", "benchmark", "convert", "drift", "evaluate", "generate", "load", "parity"]
