"""Each command's options: the keyword arguments of its function, which has the defaults."""

import argparse
from collections.abc import Callable
from typing import Any

from .. import options
from ..methods import METHODS

SUMMARIES = {
    "convert": "Quantize a model.",
    "generate": "Run a checkpoint of any format, with mlx_lm.generate's options.",
    "evaluate": "Measure perplexity, and KL from a reference.",
    "drift": "Show block by block where a model departs from its reference.",
    "benchmark": "Measure loading, generation speed and memory.",
    "parity": "Check that this device computes what the CPU does.",
}


def parser(command: str) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        f"mlx_polar.{command}", description=SUMMARIES[command], argument_default=argparse.SUPPRESS
    )
    declare = {
        "convert": _convert,
        "evaluate": _evaluate,
        "drift": _drift,
        "benchmark": _benchmark,
        "parity": _parity,
    }
    declare[command](result)
    if command != "parity":
        trust = "Let a model or tokenizer run its own code."
        result.add_argument("--trust-remote-code", action="store_true", help=trust)
    result.add_argument("--json", action="store_true", help="Print the result as JSON.")
    return result


def generate_parser() -> argparse.ArgumentParser:
    """Only for `--help`: mlx-lm's own parser, which reads the options, takes seconds to import."""
    result = argparse.ArgumentParser(
        "mlx_polar.generate",
        description=SUMMARIES["generate"],
        epilog="`mlx_lm.generate --help` lists the rest.",
        allow_abbrev=False,
    )
    result.add_argument("--model", help="A hub id or a folder.")
    result.add_argument("--prompt", help="The message, or - to read it from standard input.")
    result.add_argument("--max-tokens", metavar="N", help="The most to generate.")
    return result


def _convert(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", "--hf-path", required=True, help="A hub id or a folder.")
    add("--revision", help="The hub model's branch, tag or commit.")
    add("--adapter-path", metavar="FOLDER", help="An mlx-lm or PEFT LoRA adapter to fuse first.")
    add("--mlx-path", help="The new folder to write (default: mlx_model).")
    add(
        "--method",
        choices=METHODS,
        help="cec (cascaded error compensation, the default) is the most accurate. rtn and "
        "polarquant do not calibrate and take seconds. rdq and awq are the published methods.",
    )
    add(
        "--format",
        choices=options.FORMATS,
        help="affine (default) runs in stock mlx-lm. polar is smaller and needs this package. "
        "dense writes a quantized source as plain floats.",
    )
    add("--effort", choices=options.EFFORTS, help="high takes longer for less error.")
    add("--no-rotate", dest="rotate", action="store_false", help="Keep the source's hidden states.")
    add("--text-only", action="store_true", help="Leave out a vision-language model's towers.")
    add("--mtp", action="store_true", help="Also write the source's draft head, as MLX_PATH-mtp.")
    add("--dtype", choices=options.DTYPES, help="For scales and norms (default: the source's).")
    add("--dry-run", action="store_true", help="Print the plan, and what other sizes would give.")
    add("--upload-repo", metavar="REPO", help="Publish the result under this hub id.")

    add = parser.add_argument_group("size").add_argument
    add(
        "-q", "--quantize", action=_Ignored, nargs=0, help="As for mlx_lm.convert. It is always on."
    )
    add(
        "--bits",
        "--q-bits",
        type=int,
        choices=options.BITS,
        help="Default: 4, or 5 for polarquant.",
    )
    add(
        "--group-size",
        "--q-group-size",
        type=int,
        choices=options.GROUP_SIZES,
        help="Weights that share a scale (default: 64; 128 for rdq; up to 768 for polar).",
    )
    add("--embed-bits", type=int, choices=options.BITS, help="For the embedding and the head.")
    add("--target-bpw", type=float, metavar="BPW", help="Choose each layer's bits to average this.")
    add("--max-size", metavar="SIZE", help="The same, for weights of at most, say, 4.8GB.")
    add(
        "--fit",
        nargs="?",
        const=True,
        metavar="MEMORY",
        help="The same, for the best model that runs here, or on a Mac with, say, 24GB.",
    )
    _number(add, "--context", "Tokens that must fit beside the weights (default: 4096).")
    add(
        "--layer-bits",
        action=_Pins,
        nargs="+",
        metavar="PATTERN=BITS",
        help="Pin the layers whose paths match, as in v_proj=6 or 'layers.0.*=8'.",
    )
    add("--recipe", choices=options.RECIPES, help="The PolarQuant paper's mixed widths.")

    add = parser.add_argument_group("calibration").add_argument
    add(
        "--calibration",
        metavar="FILE",
        help="Text, JSON, Parquet, or a folder of data or images (default: the model's own).",
    )
    _number(
        add, "--num-samples", "Default: 48 to 128 by the model's width; twice that at high effort."
    )
    _number(add, "--sequence-length", "Tokens in a sample (default: 512).")
    _number(add, "--seed", "Default: 0.")


def _evaluate(parser: argparse.ArgumentParser) -> None:
    _compared(parser, required=False)
    parser.add_argument("--images", metavar="DIR", help="Score descriptions of these, not a text.")
    _number(parser.add_argument, "--stride", "Tokens between windows (default: their length).")
    _number(parser.add_argument, "--num-samples", "Windows, spread evenly (default: all).")


def _drift(parser: argparse.ArgumentParser) -> None:
    _compared(parser, required=True)
    _number(parser.add_argument, "--num-samples", "Windows, spread evenly (default: 8).")


def _benchmark(parser: argparse.ArgumentParser) -> None:
    add = _models(parser)
    _number(add, "--prompt-tokens", "Default: 512.")
    _number(add, "--generation-tokens", "Default: 128.")
    _number(add, "--repeats", "Default: 3.")
    _number(add, "--context", "Tokens that must fit beside the model (default: 4096).")
    add("--mode", choices=options.MODES, help="How Polar weights are held.")


def _parity(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save", metavar="FILE", help="Write this device's results.")
    parser.add_argument("--compare", metavar="FILE", help="Also check against saved results.")


def _compared(parser: argparse.ArgumentParser, required: bool) -> None:
    add = _models(parser)
    add("--reference", metavar="SOURCE", required=required, help="The unquantized model.")
    add("--text", metavar="FILE", help="Default: WikiText-2's test split, from the hub.")
    add("--plot", metavar="FILE", help="Draw the result to a .png, .svg or .pdf file.")
    _number(add, "--sequence-length", "Tokens in a window (default: 512).")


def _models(parser: argparse.ArgumentParser) -> Callable:
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "required": True, "metavar": "MODEL"}
    parser.add_argument("--model", dest="models", help="Hub ids or folders.", **many)
    return parser.add_argument


def _number(add: Callable, flag: str, help: str) -> None:
    add(flag, type=int, metavar="N", help=help)


class _Ignored(argparse.Action):
    def __call__(self, *args: Any, **options: Any) -> None:
        pass


class _Pins(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        pins = vars(namespace).setdefault(self.dest, {})
        for value in values:
            pattern, _, bits = value.rpartition("=")
            if not pattern or not bits.isdecimal():
                raise argparse.ArgumentError(self, f"expected PATTERN=BITS, not {value!r}")
            pins.pop(pattern, None)  # The last match wins, so a repeat goes to the end.
            pins[pattern] = int(bits)
