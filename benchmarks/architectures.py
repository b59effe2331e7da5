"""Convert a tiny model of every type, and write the table of supported models.

`calibration` builds each of mlx-lm's types, calibrates it in both formats at 6 bits, and compares
it with plain rounding. `transformers` has transformers build and save each type that it shares
with mlx-lm, and compares the results' logits with its own. `vision` does that with an image, for
some of mlx-vlm's types, and `towers` without one for the rest. All but the first need torch.
Each sweep's results are kept, and `--write` makes the page from them.
"""

import argparse
import json
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterable
from pathlib import Path

import harness

# isort: split
import mlx_lm
import sweep
import tiny_configs
import transformers
import transformers_models
import vision_models

NEUTRAL = {
    "window": {"sliding_window": 4096},
    "norm_topk_prob": {"norm_topk_prob": False},
    "renormalizes": {"num_experts": 1, "num_experts_per_tok": 1},
    "truncate": {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}},
}
"""Settings under which what mlx-lm ignores makes no difference."""


def try_saved(model_type: str, folder: Path) -> dict:
    """With the tiny settings and then with YaRN. An ignored setting must hide no other fault."""

    def attempt(name: str, scaling: str | None = None, **settings: object) -> dict:
        source = transformers_models.save(folder / name, model_type, scaling, **settings)
        return sweep.try_saved(source, folder / f"{name}-out")

    result, settings = attempt("plain"), {}
    for word, neutral in NEUTRAL.items():
        settings |= neutral if word in str(result.get("ignored")) else {}
    if settings:
        again = attempt("neutral", **settings)
        result["wrong"] = again.get("wrong", True) or bool(again["ignored"])
    try:
        source = transformers_models.save(folder / "yarn", model_type, "yarn", **settings)
        transformers_models.logits(source)
    except Exception:  # transformers has no YaRN for this type.
        return result
    scaled = sweep.try_saved(source, folder / "yarn-out")
    ignored = [*result.get("ignored", []), *scaled.get("ignored", [])]
    return result | {"ignored": ignored, "wrong": result.get("wrong") or scaled.get("wrong", False)}


OUTCOMES = {
    "text_only": "mlx-vlm cannot read the tiny source: the text model is written, with a warning",
    "refused": "Refused with the cause: mlx-vlm cannot read the tiny source, or it needs `rtn`",
    "unbuilt": "transformers does not build it at the tiny settings",
}
SWEEPS: dict[str, tuple[Callable, Callable]] = {
    "calibration": (tiny_configs.model_types, sweep.try_type),
    "transformers": (transformers_models.model_types, try_saved),
    "vision": (lambda: [*vision_models.FAMILIES], sweep.try_with_image),
    "towers": (vision_models.other_types, sweep.try_tower),
}


def names(chosen: Iterable[str], width: int = 100) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in chosen), width, break_on_hyphens=False)


def rows(pairs: Iterable[tuple[str, str]]) -> str:
    """A row for each remark, with the types that it is about."""
    types: dict[str, list[str]] = {}
    for name, remark in pairs:
        types.setdefault(remark, []).append(name)
    return "\n".join(
        f"| {names(dict.fromkeys(t), 9999)} | {remark} |" for remark, t in types.items()
    )


def page(calibration: dict, transformers_: dict, vision: dict, towers: dict) -> str:
    good = [name for name, r in calibration.items() if r.get("wrong") is False]
    refused = [(n, r["refused"].replace(n, "It")) for n, r in calibration.items() if "refused" in r]
    untried = [(name, f"It {reason}") for name, reason in tiny_configs.UNSUPPORTED.items()]
    read = [name for name, r in transformers_.items() if r.get("wrong") is False]
    ignored = [(n, setting) for n, r in transformers_.items() for setting in r.get("ignored", [])]
    unread = [(n, r["refused"]) for n, r in transformers_.items() if "refused" in r]
    return f"""# Supported models

`benchmarks/architectures.py` writes this page, from tiny models with random weights, under mlx-lm
{mlx_lm.__version__} and transformers {transformers.__version__}.

## As transformers saves them: {len(read)} types

transformers builds each with settings away from their defaults, then again with YaRN, and saves it
with `save_pretrained`. Under stock mlx-lm, the float export's logits are within 0.1% of
transformers' own and an 8-bit conversion's within 6%, apart from the settings in the table below:

{names(read)}.

Some of mlx-lm's models leave out a setting, whatever the config says. If a source has it, the
converter and the card say so. These are the ones that the sweep met, with its tiny values:

| Types | mlx-lm runs them without |
| --- | --- |
{rows(ignored)}

| Not compared | Why |
| --- | --- |
{rows([*unread, *transformers_models.UNTRIED.items()])}

## With images

Saved by transformers and converted at 8 bits, these give transformers' logits on a prompt with an
image, to within 6% under stock mlx-vlm:

{names(name for name, r in vision.items() if r.get("wrong") is False)}.

The other types that transformers shares with mlx-vlm have no tiny processor, so they are tried
without an image. These give its logits on text, and keep their towers' tensors:

{names(name for name, r in towers.items() if r.get("wrong") is False)}.

| Other outcomes | Why |
| --- | --- |
{rows((name, OUTCOMES[key]) for name, r in towers.items() for key in OUTCOMES.keys() & r.keys())}

Types that only mlx-vlm has take the same path, and have not been tried.

## Calibrated: {len(good)} types

Each of mlx-lm's types is calibrated in both formats, reloaded by stock mlx-lm and compared with its
source. With the residual rotation:

{names(name for name in good if calibration[name]["rotated"])}.

Without it, because it would change what these tiny models compute. A real tied model is measured
on its own and may still get it:

{names(name for name in good if not calibration[name]["rotated"])}.

| Not calibrated | Why |
| --- | --- |
{rows([*refused, *untried])}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", nargs="?", choices=SWEEPS)
    parser.add_argument("types", nargs="*", help="default: all")
    parser.add_argument("--out", type=Path, default=harness.HERE / "out")
    parser.add_argument("--write", type=Path, metavar="FILE", help="where to write the page")
    args = parser.parse_args()
    args.out.mkdir(exist_ok=True)
    if args.sweep:
        (every, attempt), file = SWEEPS[args.sweep], args.out / f"{args.sweep}.json"
        results = json.loads(file.read_text()) if args.types and file.exists() else {}
        for model_type in args.types or every():
            with tempfile.TemporaryDirectory() as folder:
                try:
                    results[model_type] = attempt(model_type, Path(folder))
                except Exception as error:  # A crash is a wrong result too, and the sweep goes on.
                    results[model_type] = {"wrong": True, "crash": repr(error)}
            print(model_type, results[model_type], flush=True)
            file.write_text(json.dumps(results, sort_keys=True))
        if wrong := [name for name, result in results.items() if result.get("wrong")]:
            sys.exit(f"Converted wrongly: {', '.join(wrong)}")
    if args.write:
        args.write.write_text(
            page(*(json.loads((args.out / f"{n}.json").read_text()) for n in SWEEPS))
        )


if __name__ == "__main__":
    main()
