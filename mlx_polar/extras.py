"""The optional libraries."""

import importlib
from types import ModuleType

from .errors import PolarError


def extra(name: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise PolarError(
            f"{purpose} needs {name.partition('.')[0]}. Install it, or mlx-polar's "
            'extra: pip install ".[measure]" in its folder.'
        ) from error
