"""RDQ's tables at 3 and 4 bits, and the correlation of drift with log-perplexity."""

from pathlib import Path

import harness

import mlx_polar


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--calibration", type=Path, required=True, help="the text for awq and rdq")
    parser.add_argument("--num-samples", type=int, default=32, help="for awq and rdq")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    folder, text = harness.folder_for(args), ["--calibration", args.calibration]
    recipes = {"cec-3": ["--bits", 3, "--embed-bits", 4], "cec-4": []}
    for bits in (3, 4):
        for method in ("rtn", "awq", "rdq"):
            options = ["--method", method, "--bits", bits, "--embed-bits", 4, "--group-size", 128]
            calibrated = [*text, "--num-samples", args.num_samples] if method != "rtn" else []
            recipes[f"{method}-{bits}-g128"] = options + calibrated
    made = [harness.make("ours", args.model, folder / name, o) for name, o in recipes.items()]

    report = mlx_polar.drift(
        made,
        args.model,
        text=args.text,
        sequence_length=args.sequence_length,
        num_samples=args.windows,
        plot=args.plot,
    )
    harness.table(
        [
            {"Recipe": name, "Perplexity": f"{row['ppl']:.2f}"}
            | {"Total drift KL": f"{row['total_drift_kl']:.3f}"}
            | {"Blocks not normal": f"{row['not_normal']:.0%}"}
            | {"Variance growth": f"{row['variance_growth']:.0f}x"}
            for name, row in zip(recipes, report["models"], strict=True)
        ]
    )
    print(f"r = {report['correlation']:.3f}")


if __name__ == "__main__":
    main()
