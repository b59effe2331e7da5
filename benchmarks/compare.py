"""KL against size: mlx-polar beside mlx-lm's quantizers and llama.cpp's.

Peers calibrate on --calibration, which must not be the text that is scored. By default
mlx-polar calibrates on the model's own writing. llama.cpp's programs must be on PATH, and `gguf`
installed. The conversations in chat.jsonl are model-written.
"""

import difflib
import fnmatch
import tarfile
from argparse import Namespace
from pathlib import Path

import harness
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

# name: (program, series in the plot, options).
RECIPES = {
    "cec-3": ("ours", "mlx-polar, --bits", "--bits 3 --embed-bits 4"),
    "cec-4": ("ours", "mlx-polar, --bits", ""),
    "target-3.0": ("ours", "mlx-polar, --target-bpw", "--target-bpw 3.0 --num-samples 16"),
    "target-high-3.51": ("ours", "mlx-polar, --target-bpw", "--target-bpw 3.51 --effort high"),
    "target-4.51": ("ours", "mlx-polar, --target-bpw", "--target-bpw 4.51 --num-samples 16"),
    "target-high-4.51": ("ours", "mlx-polar, --target-bpw", "--target-bpw 4.51 --effort high"),
    "target-5.9": ("ours", "mlx-polar, --target-bpw", "--target-bpw 5.9 --num-samples 16"),
    "target-3.5": ("ours", "mlx-polar, --target-bpw", "--target-bpw 3.5"),
    "target-4.5": ("ours", "mlx-polar, --target-bpw", "--target-bpw 4.5"),
    "cec-4-pinned": ("ours", "mlx-polar, --bits", "--layer-bits *_proj=4"),
    "polar-high-4.28": (
        "ours",
        "mlx-polar, Polar format",
        "--format polar --target-bpw 4.28 --effort high",
    ),
    **{
        f"polar-{bpw}": (
            "ours",
            "mlx-polar, Polar format",
            f"--format polar --target-bpw {bpw} --num-samples 16",
        )
        for bpw in (2.3, 3.0, 4.28)
    },
    **{f"rtn{b}": ("mlx-lm", "mlx_lm.convert", f"rtn --bits {b}") for b in (3, 4, 5, 6)},
    "gptq4": ("mlx-lm", "mlx_lm.gptq", "gptq --num-samples 32"),
    "awq3": ("mlx-lm", "mlx_lm.awq", "awq --bits 3 --num-samples 8"),
    "awq4": ("mlx-lm", "mlx_lm.awq", "awq --bits 4 --num-samples 8"),
    "dwq4": ("mlx-lm", "mlx_lm.dwq", "dwq --num-samples 32 --learning-rate 1e-4"),
    "awq3-dwq": ("mlx-lm", "mlx_lm.awq, then dwq", "dwq --num-samples 64 --learning-rate 5e-5"),
    "awq4-dwq": ("mlx-lm", "mlx_lm.awq, then dwq", "dwq --num-samples 64 --learning-rate 2e-5"),
    "gptq4-dwq": ("mlx-lm", "mlx_lm.gptq, then dwq", "dwq --num-samples 32 --learning-rate 2e-5"),
    **{
        f"dynamic{bpw}": (
            "mlx-lm",
            "mlx_lm.dynamic_quant",
            f"dynamic --num-samples 8 --target-bpw {bpw}",
        )
        for bpw in (4.6, 5.0)
    },
    **{
        f"{kind}-{embedding}": (
            "llama.cpp",
            "llama.cpp, imatrix",
            f"--type {kind} --embedding-type {embedding}",
        )
        for kind, embedding in [
            *(("IQ3_S", "iq4_nl"), ("IQ4_NL", "iq4_nl"), ("IQ4_NL", "q5_0"), ("IQ4_NL", "q8_0")),
            *(("Q5_K_S", "q5_1"), ("IQ3_XXS", "q6_k"), ("IQ3_S", "q6_k"), ("Q4_K_M", "q6_k")),
            *(("IQ4_XS", "q8_0"), ("IQ4_XS", "q6_k"), ("Q4_K_S", "q4_k")),
            *(("Q4_K_S", "q6_k"), ("IQ3_M", "q5_k"), ("IQ3_XS", "q6_k"), ("Q3_K_S", "q4_k")),
            ("IQ3_XXS", "q4_k"),
        ]
    },
}


def draw(rows: list[dict], title: str, file: Path) -> None:
    figure = Figure((9, 5.2), layout="constrained")
    axes = figure.subplots()
    for number, series in enumerate(dict.fromkeys(row["series"] for row in rows)):
        points = sorted((row["bpw"], row["kl"]) for row in rows if row["series"] == series)
        style = {"linewidth": 2.5} if "polar" in series else {"linewidth": 1, "linestyle": "--"}
        axes.plot(
            *zip(*points, strict=True), marker="osD^v<>PX*"[number % 10], label=series, **style
        )
    axes.set(yscale="log", title=title, xlabel="Bits per weight on disk")
    axes.set_ylabel("KL from the source, nats a token (lower is better)")
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.grid(alpha=0.3, which="both")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--calibration", type=Path, required=True, help="the peers' text")
    parser.add_argument("--same-samples", type=int, help="all calibrate on so many of that text")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--more-texts", action="store_true", help="source code, and chat.jsonl")
    parser.add_argument("names", nargs="+", help=f"globs for: {', '.join(RECIPES)}")
    args = parser.parse_args()
    if args.calibration.resolve() == args.text.resolve():
        parser.error("--calibration must not be the text that is scored")
    folder = harness.folder_for(args)

    def make(name: str) -> Path:
        program, _, options = RECIPES[name]
        words: list[object] = [*options.split()]
        if program != "ours" or args.same_samples:
            words += ["--calibration", args.calibration]
        if args.same_samples:
            words += ["--num-samples", args.same_samples]
        if program == "llama.cpp":
            words += ["--cache", folder / "gguf"]
        if name.endswith("-dwq"):
            words += ["--start", make(name.removesuffix("-dwq"))]
        return harness.make(program, args.model, folder / name, words)

    names = [name for name in RECIPES if any(fnmatch.fnmatch(name, glob) for glob in args.names)]
    if not names:
        parser.error("no recipe matches")
    checkpoints = [make(name) for name in names]
    rows = harness.scores(args, checkpoints)
    others = {}
    if args.more_texts:
        code = "".join(Path(module.__file__).read_text("utf-8") for module in (tarfile, difflib))
        (folder / "code.txt").write_text(code, "utf-8")
        for title, text in {
            "Code": folder / "code.txt",
            "Chat": harness.HERE / "chat.jsonl",
        }.items():
            others[title] = harness.scores(Namespace(**vars(args) | {"text": text}), checkpoints)
    rows = [row | {"name": n, "series": RECIPES[n][1]} for n, row in zip(names, rows, strict=True)]
    harness.table(
        [
            {"Recipe": r["name"], "Quantizer": r["series"], "bpw": f"{r['bpw']:.2f}"}
            | {"KL": f"{r['kl']:.4f}", "Top-1": f"{r['top1']:.1%}"}
            | {title: f"{scores[i]['kl']:.4f}" for title, scores in others.items()}
            for i, r in sorted(enumerate(rows), key=lambda pair: pair[1]["bpw"])
        ]
    )
    if args.plot:
        draw(rows, f"{Path(args.model).name} on {args.text.stem}", args.plot)


if __name__ == "__main__":
    main()
