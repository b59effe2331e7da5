"""The model card: where a checkpoint came from, how it was made and how good it is."""

import dataclasses
import json
import shlex
import textwrap
from pathlib import Path

from .. import __version__
from ..formats.format import Format
from ..options import Options, flag
from ..progress import gigabytes

_NOT_RECIPE = ("dry_run", "upload_repo")


def write_card(folder: Path, model: str, options: Options, format: Format, report: dict) -> None:
    """Local paths are cut to their last part, as the card may be published."""
    local = Path(model).expanduser().exists()
    name = Path(model).expanduser().resolve().name if local else model
    header = {
        "library_name": "mlx",
        "pipeline_tag": "text-generation",
        "tags": ["mlx", "mlx-polar"],
    }
    header |= {} if local else {"base_model": model}
    figures = {"Size": gigabytes(report["size_bytes"]), "Bits per weight": f"{report['bpw']:.3f}"}
    if report["kl"] is not None:
        for key, words in {"kl": "KL from the source", "rtn_kl": "Plain rounding's KL"}.items():
            figures[f"{words}, nats a token"] = f"{report[key]:.4f} ± {report[f'{key}_error']:.4f}"
        if report["image_kl"] is not None:
            figures["KL on descriptions of held-back images"] = f"{report['image_kl']:.4f}"
        figures["Top-1 agreement with the source"] = f"{report['top1']:.1%}"
        figures["Held-back tokens that these come from"] = f"{report['tokens']:,}"
    runner = "mlx_polar" if format.model_file else "mlx_lm"
    sections = [
        "---\n" + "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items()) + "---",
        f"# An MLX model in the {format.name} format",
        f"Made with mlx-polar {__version__}:",
        _code(["mlx_polar.convert", "--model", name, *_arguments(options)]),
        "| | |\n| --- | --- |\n" + "\n".join(f"| {k} | {v} |" for k, v in figures.items()),
        *(
            f"Unlike transformers, mlx-lm runs it without {setting}."
            for setting in report["ignored"]
        ),
        *["Calibration did not help this model, so its weights are plainly rounded."]
        * (options.calibrated and not report["calibrated"]),
        "To run it:",
        f'    {runner}.generate --model THIS_MODEL --prompt "Hello"',
    ]
    (folder / "README.md").write_text("\n\n".join(sections) + "\n", "utf-8")


def _arguments(options: Options) -> list[str]:
    values = dataclasses.asdict(options)
    if options.calibration:
        values["calibration"] = Path(options.calibration).name
    arguments = []
    for pattern, bits in (values.pop("layer_bits") or {}).items():
        arguments += ["--layer-bits", f"{pattern}={bits}"]
    for name, value in values.items():
        if name not in _NOT_RECIPE and options.given(name):
            arguments += [flag(name)] if isinstance(value, bool) else [flag(name), str(value)]
    return arguments


def _code(words: list[str]) -> str:
    """An indented block, which no character in a name can end."""
    return textwrap.indent(shlex.join(words), "    ", lambda line: True)
