"""Predict a conversion's memory, disk and time, and refuse one that cannot fit."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from ..calibration import author
from ..calibration.sensitivity import TWO_SIDED_ROWS
from ..calibration.sequential import KEPT_BYTES
from ..calibration.streams import BATCH_TOKENS
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.workspace import check_disk, work_root
from ..errors import PolarError
from ..machine import memory_limit
from ..options import Options
from ..progress import duration, gigabytes, log
from .preparation import SENSITIVITY_BYTES

_PROGRAM = 0.9e9
"""Python, the libraries, MLX's buffer cache and the solver's run of rows."""


@dataclass(frozen=True)
class Forecast:
    memory: float
    disk: float
    seconds: float


def forecast(source: Checkpoint, options: Options, size: float) -> Forecast:
    """`size` is the output's. The time counts matrix products, and takes the rest as equal."""
    network = source.outline
    stored, written = source.nbytes / network.size, size / network.size  # Bytes a weight.
    blocks = [[network.layers[p] for p in network.layers_in(block)] for block in network.blocks]
    block = max(sum(layer.size for layer in layers) for layers in blocks)
    outer = [network.layers[path].size for path in network.outer]
    vocabulary = max(outer) * stored + sum(outer) * written + max(outer) * written
    if not options.calibrated:
        memory = _PROGRAM + max(vocabulary, block * (stored + 2 * written))
        return Forecast(memory, 2 * size, 3 + network.size / 1e8)

    inner = [layer for layers in blocks for layer in layers]
    widest = max(layer.shape[-1] for layer in inner)
    width = next(network.layers[p].shape[-1] for p in network.outer)
    tokens, length = options.num_samples * options.sequence_length, options.sequence_length
    batch = 4 * max(BATCH_TOKENS, length) * max(max(layer.shape[-2:]) for layer in inner) * 6
    in_block = block * (stored + written) + 4 * max(layer.size for layer in inner) * 2
    in_block += max(16 * widest**2, 8 * widest**2 + batch)
    memory = _PROGRAM + max(vocabulary + 16 * width**2, in_block + 4 * block * options.measured)
    passes = 4.0 if options.method == "cec" else 2.0
    if not options.calibration:
        copy = author.choose(source).nbytes or 1e9
        memory = max(memory, _PROGRAM + copy + min(author.CACHE_BYTES, 3 * copy))
        passes += 2
    disk = 2 * size + 6 * 4 * tokens * width + min(KEPT_BYTES, 8 * tokens * (width + widest))
    if options.measured:
        sides = sum(4 * x.shape[-2] ** 2 for x in inner if x.shape[-2] <= TWO_SIDED_ROWS)
        disk += sides + min(SENSITIVITY_BYTES, 2 * tokens * width * len(blocks))
        passes += 3
    # Most experts rest, so count four of each stack.
    active = sum(math.prod(x.shape[-2:]) * (4 if x.is_routed else 1) for x in inner)
    # Rounding a weight takes as long as some 4,000 operations, besides its feedback.
    rounding = sum(x.size * (x.shape[-1] + 2000) for x in network.layers.values())
    products = 2 * (passes * tokens * active + rounding)
    return Forecast(memory, disk, 5 + 2 * products / _matmul_speed())


def check(predicted: Forecast, options: Options, out: Path) -> None:
    log.info(
        f"Expect about {gigabytes(predicted.memory)} of memory, {gigabytes(predicted.disk)} of "
        f"disk and {duration(predicted.seconds)}"
    )
    if predicted.memory > memory_limit():
        advice = "Use a machine with more memory."
        if options.calibrated:
            less = "--bits in place of a size, " * options.measured
            advice = f"Try {less}a shorter --sequence-length, or --method rtn, which needs least."
        raise PolarError(
            f"This needs about {gigabytes(predicted.memory)} of memory, and the device has "
            f"{gigabytes(memory_limit())}. {advice}"
        )
    if not options.dry_run:
        earlier = sum(f.stat().st_size for f in work_root(out).rglob("*") if f.is_file())
        advice = "put --mlx-path on another disk" + ", or lower --num-samples" * options.calibrated
        check_disk(out, max(predicted.disk - earlier, predicted.disk / 8), advice)


def _matmul_speed() -> float:
    """Operations a second in float32."""
    x = mx.ones((1024, 1024))
    mx.eval(x @ x)
    started = time.perf_counter()
    mx.eval(x @ x @ x)
    return 4 * 1024**3 / (time.perf_counter() - started)
