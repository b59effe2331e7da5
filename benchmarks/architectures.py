"""Convert a tiny model of every type in mlx-lm, and write the table of supported models.

Each is calibrated in both formats at 6 bits, reloaded by `mlx_lm.load`, and compared with its
source. A conversion is wrong if its logits are much further off than plain rounding's.
"""

import argparse
import sys
import tempfile
import textwrap
from pathlib import Path

# isort: split
import harness  # noqa: F401  (loads a fast BLAS, and finds the tiny models)
import mlx_lm
import sweep
import tiny_configs


def page(results: dict[str, dict]) -> str:
    def names(chosen: list[str]) -> str:
        return textwrap.fill(", ".join(f"`{name}`" for name in chosen) + ".", 100)

    good = [name for name, r in results.items() if r.get("wrong") is False]
    refused = [f"| `{name}` | {r['refused']} |" for name, r in results.items() if "refused" in r]
    untried = [f"| `{name}` | It {reason}. |" for name, reason in tiny_configs.UNSUPPORTED.items()]
    return f"""# Supported models

`python benchmarks/architectures.py --write docs/models.md` writes this page. It builds each model
type of mlx-lm {mlx_lm.__version__} tiny, with random weights, calibrates it in both formats,
reloads it with stock mlx-lm and compares its logits with the source's.

## Calibrated: {len(good)} types

With the residual rotation:

{names([name for name in good if results[name]["rotated"]])}

Without it, because it would change what these tiny models compute. A real tied model is measured
on its own and may still get it:

{names([name for name in good if not results[name]["rotated"]])}

## Refused

| Type | Message |
| --- | --- |
{chr(10).join(refused)}

## Not tried

| Type | Why no tiny model runs on a CPU |
| --- | --- |
{chr(10).join(untried)}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="default: all")
    parser.add_argument("--write", type=Path, metavar="FILE", help="where to write the page")
    args = parser.parse_args()
    results = {}
    for model_type in args.types or tiny_configs.model_types():
        with tempfile.TemporaryDirectory() as folder:
            try:
                results[model_type] = sweep.try_type(model_type, Path(folder))
            except Exception as error:  # A crash is a wrong result too, and the sweep goes on.
                results[model_type] = {"wrong": True, "crash": repr(error)}
        print(model_type, results[model_type], flush=True)
    if wrong := [name for name, result in results.items() if result.get("wrong")]:
        sys.exit(f"Converted wrongly: {', '.join(wrong)}")
    if args.write:
        args.write.write_text(page(results))


if __name__ == "__main__":
    main()
