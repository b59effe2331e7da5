"""The model card. It may be published, so it names no local path or file."""

import contextlib
import dataclasses
import shlex
import textwrap
from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData

from .. import __version__
from ..formats.format import Format
from ..options import Options, flag
from ..progress import gigabytes
from .checkpoint import Checkpoint
from .source import has_text_model

_INHERITED = ("license", "license_name", "license_link", "language")
_NOT_RECIPE = ("method", "dry_run", "upload_repo", "calibration", "adapter_path", "context")


def write_card(
    folder: Path, source: Checkpoint, options: Options, format: Format, report: dict
) -> None:
    hub_id = None if Path(source.name).expanduser().exists() else source.name
    relation = "finetune" if source.adapter else "quantized"
    lineage: dict = {"base_model": hub_id, "base_model_relation": relation} if hub_id else {}
    lineage |= _inherited(source.folder)
    data = ModelCardData(
        library_name="mlx",
        pipeline_tag="image-text-to-text" if source.towers else "text-generation",
        tags=["mlx", "mlx-polar"],
        **lineage,
    )
    name = hub_id.rpartition("/")[2] if hub_id else f"A {source.meta.name} model"
    origin = f"[{hub_id}](https://huggingface.co/{hub_id})" if hub_id else "a local model"
    adapted = ", with an adapter fused into it," * bool(source.adapter)
    data_note = " and the maker's own calibration data" * bool(options.calibration)
    target = options.upload_repo or "."
    sections = [
        f"# {name} for MLX, at {report['bpw']:.1f} bits per weight",
        f"This is {origin}{adapted} in {gigabytes(report['size_bytes'])}.",
        *_quality(options, report),
        *(
            f"Unlike transformers, {_library(report)} runs it without {x}."
            for x in report["ignored"]
        ),
        "## Running it",
        _loaders(format, report) + " In this folder:" * (not options.upload_repo),
        _code(*_commands(source, format, target)),
        "## Adapters and drafters",
        *_adapters(source, options, format, report, target),
        "## How it was made",
        f"With mlx-polar {__version__}{data_note}, by `mlx_polar.convert` with these options:",
        _code(
            [
                *(["--model", hub_id] if hub_id else []),
                "--method",
                options.method,
                *_arguments(options),
            ]
        ),
    ]
    ModelCard(f"---\n{data.to_yaml()}\n---\n\n" + "\n\n".join(sections) + "\n").save(
        folder / "README.md"
    )


def _inherited(folder: Path) -> dict:
    with contextlib.suppress(Exception):  # A card may be missing, or its YAML broken in many ways.
        data = ModelCard((folder / "README.md").read_text("utf-8-sig"), True).data.to_dict()
        return {key: data[key] for key in _INHERITED if key in data}
    return {}


def _quality(options: Options, report: dict) -> list[str]:
    if report["kl"] is None:
        return []
    text = "the calibration data" if options.calibration else "the source's own writing"
    rows = {f"{report['tokens']:,} held-back tokens of {text}": ""}
    if report["image_kl"] is not None:
        rows["The source's descriptions of held-back images"] = "image_"
    lines = ["| On | This model | Plain rounding to the same layout |", "| --- | --- | --- |"]
    for words, kind in rows.items():
        cells = (
            f"{report[kind + k]:.4f} ± {report[f'{kind}{k}_error']:.4f}" for k in ("kl", "rtn_kl")
        )
        lines.append(f"| {words} | {' | '.join(cells)} |")
    fallback = ["Calibration did not help this model, so its weights are plainly rounded."]
    return [
        "KL from the source, in nats a token, with its standard error. Lower is better.",
        "\n".join(lines),
        f"Both rank the same token first {report['top1']:.1%} of the time.",
        *fallback * (not report["calibrated"]),
    ]


def _loaders(format: Format, report: dict) -> str:
    if format.model_file:
        return "It needs the mlx-polar package. LM Studio, Ollama and mlx-swift cannot load it."
    layouts = {tuple(layout.values()) for layout in report["layers"].values()}
    mixed = " Its layers differ in bits or groups, so Ollama cannot import it." * (len(layouts) > 1)
    return f"It is in MLX's own format, for stock {_library(report)} and what uses it.{mixed}"


def _library(report: dict) -> str:
    return "mlx-vlm" if report["towers"] else "mlx-lm"


def _commands(source: Checkpoint, format: Format, target: str) -> list[list[str]]:
    runner = "mlx_polar" if format.model_file else "mlx_lm"
    text = [f"{runner}.generate", "--model", target, "--prompt", "Why is the sky blue?"]
    image = [
        "mlx_vlm.generate",
        "--model",
        target,
        "--image",
        "photo.jpg",
        "--prompt",
        "Describe this.",
    ]
    return [text] * has_text_model(source.config) + [image] * source.towers


def _adapters(
    source: Checkpoint, options: Options, format: Format, report: dict, target: str
) -> list[str]:
    moved = "Calibration moved its weights, so an adapter made for the source does not fit it. "
    hidden = options.algorithm.gptq and options.rotate and not options.mtp
    moved += "Nor does a drafter that reads the source's hidden states. " * hidden
    moved *= report["calibrated"]
    advice = moved + "To fine-tune it, train on it and fuse with mlx-polar"
    if not (format.stock and has_text_model(source.config)):
        return [f"{moved}To fine-tune it, train on the source and convert with `--adapter-path`."]
    train = [
        "mlx_lm.lora",
        "--model",
        target,
        "--train",
        "--data",
        "data",
        "--adapter-path",
        "adapters",
    ]
    fuse = [
        "mlx_polar.convert",
        "--model",
        target,
        "--adapter-path",
        "adapters",
        "--mlx-path",
        "tuned",
    ]
    return [
        f"{advice}, which keeps its grid where `mlx_lm.fuse` rounds it again:",
        _code(train, fuse),
    ]


def _arguments(options: Options) -> list[str]:
    values, arguments = dataclasses.asdict(options), []
    for pattern, bits in (values.pop("layer_bits") or {}).items():
        arguments += ["--layer-bits", f"{pattern}={bits}"]
    for name, value in values.items():
        if name not in _NOT_RECIPE and options.given(name):
            arguments += [flag(name)] if isinstance(value, bool) else [flag(name), str(value)]
    return arguments


def _code(*commands: list[str]) -> str:
    """An indented block, which no character in a name can end."""
    return textwrap.indent("\n".join(map(shlex.join, commands)), "    ", lambda line: True)
