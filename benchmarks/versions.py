"""The default conversion, sampling included, beside that of an earlier commit."""

import subprocess
import tempfile
from pathlib import Path

import harness


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("commit")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, root = Path(name), harness.HERE.parent
        archive = subprocess.check_output(["git", "-C", root, "archive", args.commit, "mlx_polar"])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        outs = {folder / f"default-{args.commit}": folder, folder / "default-now": root}
        # `python -m` takes the package in the current folder.
        costs = [
            harness.timed(harness.command("ours", args.model, out.resolve(), []), home)
            for out, home in outs.items()
        ]
        rows = harness.scores(args, [*outs])
    harness.table(
        [
            {"Version": out.name, "Seconds": f"{cost.seconds:.0f}", "KL": f"{row['kl']:.4f}"}
            | {"Speed": f"{costs[0].seconds / cost.seconds:.2f}"}
            for out, cost, row in zip(outs, costs, rows, strict=True)
        ]
    )


if __name__ == "__main__":
    main()
