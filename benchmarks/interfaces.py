"""Time each feature from the command line and from Python. `--model tiny` uses a tiny Llama."""

import fnmatch
import sys
import tempfile
import time
from pathlib import Path

import harness
import mlx_lm
import tiny_models

import mlx_polar
from mlx_polar.options import flag


def features(model: str | Path, text: Path, out: Path) -> dict[str, tuple[str, dict]]:
    """Each feature's command and arguments. Later ones use what the first two wrote."""

    def convert(name: str, **options: object) -> tuple[str, dict]:
        return "convert", {"model": model, "mlx_path": out / name, **options}

    few = {"calibration": text, "num_samples": 4}
    scored = {"models": out / "rtn", "reference": model, "text": text, "num_samples": 4}
    short = {"prompt_tokens": 4, "generation_tokens": 4, "repeats": 1}
    return {
        "convert rtn": convert("rtn", method="rtn"),
        "convert polarquant": convert("q5", method="polarquant"),
        "convert dense": convert("dense", model=out / "q5", format="dense"),
        "convert awq": convert("awq", method="awq", **few),
        "convert rdq": convert("rdq", method="rdq", **few),
        "convert cec": convert("cec", **few),
        "convert cec, polar": convert("polar", format="polar", **few),
        "convert cec, target": convert("sized", target_bpw=4.5, **few),
        "generate, affine": ("generate", {"model": out / "rtn", "max_tokens": 4}),
        "generate, polar": ("generate", {"model": out / "q5", "max_tokens": 4}),
        "evaluate": ("evaluate", scored),
        "drift": ("drift", scored),
        "benchmark": ("benchmark", {"models": out / "rtn", **short}),
    }


def from_python(command: str, settings: dict) -> float:
    def generate(model: Path, max_tokens: int) -> None:
        mlx_lm.generate(*mlx_polar.load(model), "hello", max_tokens=max_tokens)

    function = generate if command == "generate" else getattr(mlx_polar, command)
    started = time.perf_counter()
    function(**settings)
    return time.perf_counter() - started


def from_shell(command: str, settings: dict) -> float:
    pairs = [("--model" if name == "models" else flag(name), v) for name, v in settings.items()]
    return harness.timed([sys.executable, "-m", "mlx_polar", command, *sum(pairs, ())]).seconds


def main() -> None:
    parser = harness.parser(__doc__, text=False)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument(
        "--skip", nargs="+", default=[], metavar="GLOB", help="features to leave out"
    )
    args, rows = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as name:
        model = (
            tiny_models.save(Path(name) / "tiny", "llama") if args.model == "tiny" else args.model
        )
        for interface, run in {"Command, s": from_shell, "Python, s": from_python}.items():
            for feature, call in features(model, args.text, Path(name) / run.__name__).items():
                if not any(fnmatch.fnmatch(feature, glob) for glob in args.skip):
                    rows.setdefault(feature, {"Feature": feature})[interface] = f"{run(*call):.1f}"
    harness.table([*rows.values()])


if __name__ == "__main__":
    main()
