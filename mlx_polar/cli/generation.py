"""mlx_lm.generate's command line, for checkpoints of every format."""

import importlib
import sys
from collections.abc import Sequence

from mlx_lm import generate

from ..checkpoint.loader import load
from ..model.intercept import replaced

__all__ = ["generate", "main"]


def main(argv: Sequence[str] | None = None) -> None:
    """Run `mlx_lm.generate` with these arguments and this package's `load`."""
    # mlx_lm's function of the same name hides the module from an import statement.
    stock = importlib.import_module("mlx_lm.generate")
    arguments = ["mlx_polar.generate", *(sys.argv[1:] if argv is None else argv)]
    # Its `main` takes neither arguments nor a loader.
    with replaced([(stock, "load", load), (sys, "argv", arguments)]):
        stock.main()
