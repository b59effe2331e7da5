"""The commands. Nothing heavy is imported until the arguments have been read."""

import argparse
import functools
import importlib
import json
import logging
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import PolarError, one_line
from . import arguments, tables
lazy from . import generation

package = importlib.import_module("mlx_polar")


def main(argv: Sequence[str] | None = None) -> None:
    """`mlx_polar COMMAND ...`"""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="mlx_polar",
        description="Quantize mlx-lm models, and measure the results.",
        epilog="Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in arguments.SUMMARIES.items():
        commands.add_parser(name, help=summary)
    if not words or words[0] not in arguments.SUMMARIES:
        parser.parse_args(words[:1] or ["--help"])
    run(words[0], words[1:])


def run(command: str, argv: Sequence[str] | None = None) -> None:
    """Results go to standard output; progress and errors to standard error."""
    log, handler = logging.getLogger("mlx_polar"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    resumes = " The same command goes on from here." * (command == "convert")
    try:
        if command == "generate":
            arguments.generate_parser().parse_known_args(argv)
            generation.main(argv)
            return
        settings = vars(arguments.parser(command).parse_args(argv))
        as_json = settings.pop("json", False)
        result = getattr(package, command)(**settings)
        show = getattr(tables, command)
        print(json.dumps(result, indent=2) if as_json else show(result, settings))
        if command == "parity" and not result["passed"]:
            sys.exit(1)
    except PolarError as error:
        sys.exit(f"mlx_polar.{command}: {error}")
    except RuntimeError as error:
        if not str(error).startswith("[METAL]"):
            raise
        sys.exit(f"mlx_polar.{command}: {one_line(error)}.{resumes}")
    except KeyboardInterrupt:
        log.info(f"Stopped.{resumes}")
        sys.exit(130)
    finally:
        log.removeHandler(handler)


convert = functools.partial(run, "convert")
generate = functools.partial(run, "generate")
evaluate = functools.partial(run, "evaluate")
drift = functools.partial(run, "drift")
parity = functools.partial(run, "parity")
benchmark = functools.partial(run, "benchmark")
