"""What the benchmarks share: making checkpoints once, scoring them once, and timing commands."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import mlx_polar

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "tests"))  # For the tiny models.
SMOL = "HuggingFaceTB/SmolLM2-135M"
PROGRAMS = {
    "ours": ["-m", "mlx_polar", "convert"],
    "mlx-lm": [str(HERE / "peer_mlx_lm.py")],
    "llama.cpp": [str(HERE / "peer_llama_cpp.py")],
}


def parser(description: str | None, text: bool = True) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--model", default=SMOL, help="a hub id or a folder")
    result.add_argument("--out", type=Path, default=HERE / "out", help="kept, and reused next time")
    if text:
        result.add_argument("--text", type=Path, required=True, help="the text to score on")
        result.add_argument("--windows", type=int, default=16)
        result.add_argument("--sequence-length", type=int, default=512)
    return result


def folder_for(args: argparse.Namespace) -> Path:
    folder = args.out / Path(args.model).name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def command(program: str, model: str | Path, out: Path, options: Iterable[object]) -> list[str]:
    words = [*PROGRAMS[program], *options, "--model", model, "--mlx-path", out]
    return [sys.executable, *map(str, words)]


def make(program: str, model: str | Path, out: Path, options: Iterable[object]) -> Path:
    """Run a quantizer, unless its checkpoint is there already."""
    if not (out / "config.json").exists():
        subprocess.run(command(program, model, out, options), check=True, stdout=sys.stderr)
    return out


def scores(args: argparse.Namespace, checkpoints: Sequence[Path]) -> list[dict]:
    """`mlx_polar.evaluate`'s rows. llama.cpp's are unpacked to floats, so they bring their size."""
    protocol = f"{args.text.resolve()} {args.windows} x {args.sequence_length}"

    def known(checkpoint: Path) -> dict:
        file = checkpoint / "scores.json"
        return json.loads(file.read_text()) if file.exists() else {}

    if new := [checkpoint for checkpoint in checkpoints if protocol not in known(checkpoint)]:
        windows = {"num_samples": args.windows, "sequence_length": args.sequence_length}
        rows = mlx_polar.evaluate(new, args.model, text=args.text, **windows)
        for checkpoint, row in zip(new, rows, strict=True):
            if (peer := checkpoint / "peer.json").exists():
                row["bpw"] *= json.loads(peer.read_text())["bytes"] / row["size_bytes"]
            (checkpoint / "scores.json").write_text(json.dumps(known(checkpoint) | {protocol: row}))
    return [known(checkpoint)[protocol] for checkpoint in checkpoints]


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int
    """The process's peak resident memory."""


def timed(words: Sequence[object], folder: Path | None = None) -> Cost:
    """Run a whole command, quietly unless it fails."""
    started = time.perf_counter()
    cache = tempfile.TemporaryDirectory()  # So that no run gains from another's measurements.
    process = subprocess.Popen(
        [*map(str, words)],
        cwd=folder,
        env=os.environ | {"MLX_POLAR_CACHE": cache.name},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    cache.cleanup()
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{output}\nFailed: {words}")
    return Cost(time.perf_counter() - started, peak_bytes(usage))


def peak_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def table(rows: Sequence[Mapping[str, object]]) -> None:
    """Print a Markdown table."""
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    print("\n".join(f"| {' | '.join(map(str, line))} |" for line in lines), end="\n\n", flush=True)
