"""Convert a random model of Qwen3.5-9B's width and vocabulary, cut to a few blocks.

convert   the peak memory, and each block's time, products, launches and calls to `eval`
sampling  the peak memory of two steps of sampling from the 4-bit copy, as on a 16 GB Mac
"""

import argparse
import collections
import contextlib
import io
import json
import logging
import multiprocessing
import os
import re
import resource
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import harness
import mlx.core as mx
import support
import tiny_configs
import tiny_models
from mlx.utils import tree_flatten
lazy import vision_models

import mlx_polar
from mlx_polar import machine
from mlx_polar.calibration import pictures, sampler
from mlx_polar.calibration.sequential import Calibrator
from mlx_polar.checkpoint import vision
from mlx_polar.checkpoint.checkpoint import Checkpoint
from mlx_polar.measure.parity_speed import NINE_B

EXPERTS = {
    "hidden_size": 2048,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
}
TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
# These only describe memory differently, and launch nothing.
VIEWS = {"Broadcast", "Reshape", "Slice", "Split", "Transpose", "Squeeze", "ExpandDims", "Flatten"}
VIEWS |= {"Unflatten", "AsStrided", "StopGradient", "View", "Load"}
PRODUCTS = {"Matmul", "AddMM"}


def build(folder: Path, shape: dict, tower: bool) -> Path:
    """One shard for each large tensor, to need little memory, and one for all the rest."""
    model_type = "qwen3_5_moe" if "num_experts" in shape else "qwen3_5"
    shape = {name: value for name, value in shape.items() if name != "model_type"}
    config, module = tiny_configs.config(model_type, **shape), tiny_configs.module(model_type)
    if tower:
        config, initial = with_tower(folder, model_type, config["text_config"])
    else:
        initial = tree_flatten(module.Model(module.ModelArgs.from_dict(config)).parameters())
        folder.mkdir(parents=True)
        tiny_models.save_tokenizer(folder)
    pool = (mx.random.normal((2**26 + 2**12,), key=mx.random.key(0)) / 64).astype(mx.bfloat16)
    small = {}
    for number, (name, x) in enumerate(initial):
        if x.ndim > 1 and "conv" not in name:
            starts = range(number, number + -(-x.size // 2**26))
            x = mx.concatenate([pool[s : s + 2**26] for s in starts])[: x.size].reshape(x.shape)
        tensor, initial[number] = {name: x.astype(mx.bfloat16)}, None
        if x.size < 2**23:
            small |= tensor
        else:
            mx.save_safetensors(folder / f"model-{number}.safetensors", tensor)
    mx.save_safetensors(folder / "model-small.safetensors", small)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def with_tower(folder: Path, model_type: str, text: dict) -> tuple[dict, list]:
    """Save a tiny model's processor, and give the config and lazy tensors at full size."""
    vision_models.save(folder, model_type).joinpath("model.safetensors").unlink()
    file = folder / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_pixels": 2**24}))
    config = json.loads((folder / "config.json").read_text()) | {"dtype": "bfloat16"}
    rope = vision_models.SECTIONS | {"type": "default", "mrope_section": [11, 11, 10]}
    config["text_config"] = text | {"rope_parameters": rope, "partial_rotary_factor": 0.25}
    config["vision_config"] |= TOWER | {"out_hidden_size": text["hidden_size"]}
    package, settings = vision.architecture(config)
    return config, tree_flatten(package.Model(settings).parameters())


@contextlib.contextmanager
def product_share(row: dict) -> Iterator[None]:
    """Note the share of the time spent in OpenBLAS, as Linux's `perf` samples it."""
    with tempfile.NamedTemporaryFile() as data:
        record = ["perf", "record", "-q", "-F", "49", "-p", str(os.getpid()), "-o", data.name]
        with subprocess.Popen(record) as perf:
            try:
                yield
            finally:
                perf.send_signal(signal.SIGINT)
        report = ["perf", "report", "-q", "--stdio", "--sort", "dso", "-i", data.name]
        shares = re.findall(r"([\d.]+)%\s+libopenblas", subprocess.check_output(report, text=True))
    row["In matrix products"] = f"{sum(map(float, shares)):.0f}%"


def profile(source: Path, options: dict, perf: bool) -> None:
    """Convert, counting in each block. Walking the graphs takes time, which is left out."""
    counts: collections.Counter = collections.Counter()
    rows, flops = [], {}

    def pending(*trees):
        """The operations that are still to run, in order, each as its address and name."""
        started, graph = time.perf_counter(), io.StringIO()
        mx.export_to_dot(graph, *(x for _, x in tree_flatten(trees) if isinstance(x, mx.array)))
        found = re.findall(r'\{ (\d+) \[label ="(\w+)"', graph.getvalue())
        counts["overhead"] += time.perf_counter() - started
        return found

    def counting(own, kind):
        def evaluate(*trees):
            nodes = pending(*trees)
            counts.update({kind: 1, "launches": sum(name not in VIEWS for _, name in nodes)})
            counts["flop"] += sum(flops.pop(node, 0) for node, name in nodes if name in PRODUCTS)
            return own(*trees)

        return evaluate

    def noting(own, left):
        """Many products are never evaluated, so each is only noted until it is."""

        def multiply(*args, **kwargs):
            result = own(*args, **kwargs)
            for node in [node for node, name in pending(result) if name in PRODUCTS][-1:]:
                flops[node] = 2 * result.size * args[left].shape[-1]
            return result

        return multiply

    def block(calibrator, index):
        counts.clear()
        row = {"Block": "head" if index == len(calibrator.clean.network.blocks) else index + 1}
        with (
            product_share(row) if perf else contextlib.nullcontext(),
            patch.object(mx, "eval", counting(mx.eval, "eval")),
            patch.object(mx, "async_eval", counting(mx.async_eval, "async_eval")),
            patch.object(mx, "addmm", noting(mx.addmm, 1)),
            patch.object(mx.array, "__matmul__", noting(mx.array.__matmul__, 0)),
        ):
            started = time.perf_counter()
            result = own_block(calibrator, index)
            row["Seconds"] = f"{time.perf_counter() - started - counts['overhead']:.0f}"
        row["TFLOP"] = f"{counts['flop'] / 1e12:.2f}"
        rows.append(
            row | {name: f"{counts[name]:,}" for name in ("launches", "eval", "async_eval")}
        )
        logging.info(f"{rows[-1]}, peak so far {peak()}")
        return result

    own_block = Calibrator.block
    support.let_array_be_patched()
    with (
        patch.object(Calibrator, "block", block),
        patch.object(sampler, "ANSWER_TOKENS", 2),  # Each takes a CPU seconds.
        tempfile.TemporaryDirectory(dir=source.parent) as out,
    ):
        mlx_polar.convert(source, Path(out) / "out", **options)
    harness.table(rows)


def peak() -> str:
    resident = harness.peak_bytes(resource.getrusage(resource.RUSAGE_SELF))
    return f"{resident / 1e9:.2f} GB ({mx.get_peak_memory() / 1e9:.2f} of it MLX's arrays)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["convert", "sampling"])
    parser.add_argument("--calibration", type=Path)
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--num-samples", type=int, default=2)
    parser.add_argument("--vocabulary", type=int, default=NINE_B["vocab_size"])
    parser.add_argument("--interval", type=int, default=2, help="of attention; really 4 blocks")
    parser.add_argument("--experts", action="store_true", help="256 a block, at half the width")
    parser.add_argument("--tower", action="store_true", help="with its vision tower; needs torch")
    parser.add_argument("--target-bpw", type=float)
    parser.add_argument("--format")
    parser.add_argument("--perf", action="store_true", help="find the share of matrix products")
    parser.add_argument("--out", type=Path, default=harness.HERE / "out")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%X")
    shape = NINE_B | (EXPERTS if args.experts else {}) | {"num_hidden_layers": args.blocks}
    shape |= {"vocab_size": args.vocabulary, "full_attention_interval": args.interval}
    kind = ("experts" if args.experts else "wide") + "-tower" * args.tower
    source = args.out / f"{kind}-{args.blocks}-{args.vocabulary}-{args.interval}"
    if not source.exists():
        # Another process builds it, so that its memory does not count.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(build, (source, shape, args.tower))
    started = time.perf_counter()
    if args.task == "convert":
        options = {"calibration": args.calibration, "num_samples": args.num_samples}
        profile(source, options | {"target_bpw": args.target_bpw, "format": args.format}, args.perf)
    else:
        with (
            machine.working(2**28),
            patch.object(sampler, "memory_limit", lambda: machine.mac_working_set(16e9)),
        ):
            model = Checkpoint(source, towers=args.tower)
            sampler.write(model, (args.num_samples, 2), 0, mx.bfloat16)
            if args.tower:
                print(f"Before a picture: peak {peak()}")
                next(sampler.describe(model, pictures.drawn(0), 2, 0, mx.bfloat16))
    print(f"{time.perf_counter() - started:.0f} s, peak {peak()}")


if __name__ == "__main__":
    main()
