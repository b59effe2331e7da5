"""How a conversion's time and memory grow with ten times the blocks, and ten times the tokens."""

import tempfile
from pathlib import Path

import harness
import tiny_models

CASES = [(4, 8), (40, 8), (4, 80)]


def main() -> None:
    parser = harness.parser(__doc__, text=False)
    parser.add_argument("--calibration", type=Path, required=True)
    args, rows = parser.parse_args(), []
    for blocks, samples in CASES:
        with tempfile.TemporaryDirectory() as name:
            shape = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": blocks}
            source = tiny_models.save(Path(name) / "source", "llama", **shape)
            options = ["--calibration", args.calibration, "--num-samples", samples]
            cost = harness.timed(harness.command("ours", source, Path(name) / "out", options))
        rows.append({"Blocks": blocks, "Tokens": f"{512 * samples:,}"})
        rows[-1] |= {"Seconds": f"{cost.seconds:.0f}", "Peak GB": f"{cost.peak_bytes / 1e9:.2f}"}
    harness.table(rows)


if __name__ == "__main__":
    main()
