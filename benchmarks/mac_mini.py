"""Convert Qwen3.5-9B four ways, and compare their quality, speed and memory on this machine.

It needs about 60 GB of disk. Finished checkpoints are kept, so it can be stopped and run again.
"""

import argparse
from pathlib import Path

import harness

import mlx_polar


def main() -> None:
    parser = harness.parser(__doc__, text=False)
    parser.set_defaults(model="Qwen/Qwen3.5-9B")
    parser.add_argument("--text", type=Path, help="default: WikiText-2, from the hub")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128, help="to prompt with, and to generate")
    args: argparse.Namespace = parser.parse_args()
    folder = harness.folder_for(args)
    recipes = {
        "mlx-polar, 4 bits": (args.model, "cec-4", []),
        "Stock 4 bits": (args.model, "rtn-4", ["--method", "rtn"]),
        "PolarQuant Q5, packed": (args.model, "polarquant-5", ["--method", "polarquant"]),
        "Q5, then INT4": (folder / "polarquant-5", "q5-int4", ["--method", "rtn"]),
    }
    made = [harness.make("ours", model, folder / name, o) for model, name, o in recipes.values()]
    quality = mlx_polar.evaluate(made, args.model, text=args.text, num_samples=args.windows)
    lengths = {"prompt_tokens": args.tokens, "generation_tokens": args.tokens}
    speed = mlx_polar.benchmark(made, mode="packed", **lengths)
    rows = [
        (name, f"{q['size_bytes'] / 1e9:.2f}", f"{q['kl']:.4f}", f"{q['ppl']:.2f}")
        + (f"{s['decode_tps']:.1f}", f"{s['peak_bytes'] / 1e9:.2f}")
        for name, q, s in zip(recipes, quality, speed, strict=True)
    ]
    rows.append(("The paper's Q5, then INT4 (Qwen3.5-9B, Mac mini M4)", "", "", "", "19.7", "4.8"))
    print(f"{args.model} on {speed[0]['chip']}\n")
    header = ("Checkpoint", "GB on disk", "KL", "Perplexity", "Tokens/s", "Peak GB")
    harness.table([dict(zip(header, row, strict=True)) for row in rows])


if __name__ == "__main__":
    main()
