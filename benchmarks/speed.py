"""Whole commands side by side: mlx-polar against mlx-lm, on one calibration file."""

import sys
import tempfile
from pathlib import Path

import harness

import mlx_polar


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--no-dwq", action="store_true", help="halves the time that this takes")
    args = parser.parse_args()
    text = ["--calibration", args.calibration, "--num-samples"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def line(program: str, name: str, *options: object) -> tuple[str, list[str]]:
            return name, harness.command(program, args.model, folder / name, options)

        stock = [sys.executable, "-m", "mlx_lm", "convert", "-q", "--model", args.model]
        tuning = ["--start", folder / "awq", "--learning-rate", 2e-5]
        commands = dict(
            [
                ("convert -q", [*stock, "--mlx-path", folder / "convert -q"]),
                line("ours", "rtn", "--method", "rtn"),
                line("ours", "polarquant", "--method", "polarquant"),
                line("ours", "cec", *text, 8),
                line("mlx-lm", "gptq", "gptq", *text, 8),
                line("mlx-lm", "awq", "awq", *text, 8),
                line("mlx-lm", "dwq", "dwq", *text, 64, *tuning),
            ]
        )
        if args.no_dwq:
            del commands["dwq"]
        costs = {}
        for name, words in commands.items():
            costs[name] = harness.timed(words)
            print(name, costs[name], file=sys.stderr)
        rows = harness.scores(args, [folder / name for name in commands])
        short = {"prompt_tokens": 2, "generation_tokens": 6}
        decoding = mlx_polar.benchmark([folder / "convert -q", folder / "cec"], **short)

    harness.table(
        [
            {"Command": name, "Seconds": f"{cost.seconds:.1f}"}
            | {"Peak GB": f"{cost.peak_bytes / 1e9:.2f}", "bpw": f"{row['bpw']:.2f}"}
            | {"KL": f"{row['kl']:.4f}"}
            for (name, cost), row in zip(costs.items(), rows, strict=True)
        ]
    )
    seconds = {name: cost.seconds for name, cost in costs.items()}
    ratios = {
        "awq's time over cec's": seconds["awq"] / seconds["cec"],
        "cec's time over gptq's": seconds["cec"] / seconds["gptq"],
        "cec's memory over gptq's": costs["cec"].peak_bytes / costs["gptq"].peak_bytes,
        "rtn's time over convert -q's": seconds["rtn"] / seconds["convert -q"],
        "polarquant's time over convert -q's": seconds["polarquant"] / seconds["convert -q"],
        "Decoding speed, cec over convert -q": decoding[1]["decode_tps"]
        / decoding[0]["decode_tps"],
    }
    if not args.no_dwq:
        ratios["awq's and dwq's time over cec's"] = (seconds["awq"] + seconds["dwq"]) / seconds[
            "cec"
        ]
    harness.table([{"Ratio": name, "Value": f"{value:.2f}"} for name, value in ratios.items()])


if __name__ == "__main__":
    main()
