"""A weight quantizer for mlx-lm models.

The functions are imported on first use, so that `--help` does not wait for MLX.
"""

import importlib
from typing import Any

from . import blas  # noqa: F401  (must run before MLX is imported)
from .errors import PolarError

__version__ = "0.4.0"

_HOMES = {
    "convert": "conversion.convert",
    "evaluate": "measure.evaluate",
    "drift": "measure.drift",
    "parity": "measure.parity",
    "benchmark": "measure.benchmark",
    "generate": "cli.generation",
    "load": "checkpoint.loader",
}
__all__ = ["PolarError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
