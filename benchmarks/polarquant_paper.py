"""The PolarQuant paper's ablation, at 2 to 5 bits."""

import math
import subprocess
from pathlib import Path

import harness
import mlx.core as mx

from mlx_polar.checkpoint.checkpoint import Checkpoint
from mlx_polar.measure.texts import Text, windows
from mlx_polar.model.network import Network
from mlx_polar.model.scoring import Opener, score
from mlx_polar.quant.hadamard import block_size, rotate

BITS = (2, 3, 4, 5)


def absmax(source: Checkpoint, bits: int, rotated: bool) -> Opener:
    """The source with symmetric integers, scaled by each block's largest weight."""

    def rounded(weight: mx.array) -> mx.array:
        size = block_size(weight.shape[-1])
        blocks = mx.unflatten(rotate(weight, size) if rotated else weight, -1, (-1, size))
        step = mx.abs(blocks).max(-1, keepdims=True) / (2 ** (bits - 1) - 1) + 1e-30
        weight = (mx.round(blocks / step) * step).flatten(-2)
        return rotate(weight, size) if rotated else weight

    def network() -> Network:
        result = source.network()
        for layer in result.layers.values():
            layer.change(rounded)
        return result

    return network


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--calibration", type=Path, required=True, help="the text for AWQ")
    args = parser.parse_args()
    folder, source = harness.folder_for(args), Checkpoint(args.model)
    awq = [
        "--method",
        "awq",
        "--format",
        "polar",
        "--calibration",
        args.calibration,
        "--num-samples",
        4,
    ]

    def made(name: str, *options: object, model: str | Path = args.model) -> Opener | None:
        try:
            return Checkpoint(harness.make("ours", model, folder / name, options)).network
        except subprocess.CalledProcessError:
            return None  # The converter refuses a result that is no better than a blind guess.

    models = {("Unquantized", ""): source.network}
    for bits in BITS:
        models["Absmax", bits] = absmax(source, bits, False)
        models["Rotation, absmax", bits] = absmax(source, bits, True)
        models["PolarQuant", bits] = made(
            f"polarquant-{bits}", "--method", "polarquant", "--bits", bits
        )
        models["PolarQuant + AWQ", bits] = made(f"polar-awq-{bits}", *awq, "--bits", bits)
    models["PolarQuant + AWQ", "mixed"] = made("polar-awq-mixed", *awq, "--recipe", "polar-mixed")
    models["Q5, then INT4", 4] = made("q5-int4", "--method", "rtn", model=folder / "polarquant-5")
    models["INT4 directly", 4] = made("rtn-4", "--method", "rtn")

    cut = windows(Text.open(args.text), [source], args.sequence_length, None, args.windows)
    working = {key: model for key, model in models.items() if model}
    results = dict(
        zip(working, score([*working.values()], source.network, cut.tokens), strict=True)
    )
    rows = []
    for key in models:
        found = results.get(key)
        figures = (
            (f"{math.exp(found.loss.mean()):.5g}", f"{found.kl.mean():.3f}")
            if found
            else ("refused", "")
        )
        rows.append(
            dict(zip(("Method", "Bits", "Perplexity", "KL"), (*key, *figures), strict=True))
        )
    harness.table(rows)


if __name__ == "__main__":
    main()
