"""Check `--format dense` and `evaluate` against Hugging Face transformers. This needs torch."""

import math
import tempfile
from pathlib import Path

import harness
import mlx.core as mx
import numpy as np
import tiny_models
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mlx_polar


def export_gap(source: str | Path, folder: Path) -> float:
    """The largest difference in logits between a packed Polar model and its export in torch."""
    mlx_polar.convert(source, folder / "q5", method="polarquant", dtype="float32")
    mlx_polar.convert(folder / "q5", folder / "dense", format="dense")
    model, problems = AutoModelForCausalLM.from_pretrained(
        folder / "dense", output_loading_info=True
    )
    if any(problems.values()):
        raise SystemExit(f"{source}: {problems}")
    tokens = [list(range(40, 52))]
    ours = np.array(mlx_polar.load(folder / "q5", mode="packed")[0](mx.array(tokens)))
    return float(np.abs(model(torch.tensor(tokens)).logits.numpy() - ours).max())


def perplexity(name: str, text: Path, length: int, stride: int) -> float:
    """From transformers' own loss, with the tokens that an earlier window scored masked out."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = torch.tensor(AutoTokenizer.from_pretrained(name).encode(text.read_text("utf-8")))
    total = count = 0
    for number, window in enumerate(ids.unfold(0, length, stride)):
        labels = window.clone()
        labels[: length - stride if number else 0] = -100
        scored = (labels[1:] != -100).sum().item()
        total += scored * model(window[None], labels=labels[None]).loss.item()
        count += scored
    return math.exp(total / count)


def main() -> None:
    parser = harness.parser(__doc__, text=False)
    parser.add_argument("--text", type=Path, required=True, help="a few thousand tokens")
    args, rows = parser.parse_args(), []
    torch.set_grad_enabled(False)
    for name in (args.model, "mistral", "qwen2", "qwen3"):
        with tempfile.TemporaryDirectory() as folder:
            source = name if name == args.model else tiny_models.save(Path(folder) / "tiny", name)
            rows.append({"Model": name, "Largest gap": f"{export_gap(source, Path(folder)):.1e}"})
    harness.table(rows)
    rows = []
    for stride in (512, 128):
        [row] = mlx_polar.evaluate(args.model, text=args.text, stride=stride)
        theirs = perplexity(args.model, args.text, 512, stride)
        rows.append({"Stride": stride, "Ours": f"{row['ppl']:.4f}", "Theirs": f"{theirs:.4f}"})
    harness.table(rows)


if __name__ == "__main__":
    main()
