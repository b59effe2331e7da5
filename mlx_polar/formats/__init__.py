"""All that is particular to each format of checkpoint."""

from .affine import AffineFormat
from .dense import DenseFormat
from .format import Format
from .polar.format import PolarFormat

FORMATS: dict[str, Format] = {f.name: f for f in (PolarFormat(), AffineFormat(), DenseFormat())}


def stored_in(config: dict) -> Format:
    """The format of the checkpoint with this config."""
    return next(format for format in FORMATS.values() if format.claims(config))
