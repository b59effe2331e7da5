"""Predict a conversion's memory, disk and time, and refuse one that cannot fit."""

import math
from dataclasses import dataclass
from pathlib import Path

from ..calibration.expert_statistics import EXPERT_HESSIANS
from ..calibration.sampler import Sampler
from ..calibration.sensitivity import TWO_SIDED_ROWS
from ..calibration.sequential import KEPT_BYTES
from ..calibration.streams import BATCH_TOKENS
from ..checkpoint.workspace import check_disk, work_root
from ..errors import PolarError
from ..formats.format import Format
from ..machine import memory_limit
from ..model.layers import Layer
from ..model.network import Network
from ..model.sizes import unfused_heads
from ..options import Options
from ..progress import duration, gigabytes, log
from ..quant.chunks import WHOLE
from . import timing
from .bits import SENSITIVITY_BYTES

_PROGRAM = 0.9e9
"""Python, the libraries, MLX's buffer cache and the solver's run of rows."""


@dataclass(frozen=True)
class Forecast:
    memory: float
    disk: float
    seconds: float


def forecast(
    network: Network, nbytes: float, writer: Sampler, options: Options, format: Format, size: float
) -> Forecast:
    """`nbytes` is the source's size, and `size` the output's."""
    stored, written = nbytes / network.size, size / network.size  # Bytes a weight.
    blocks = [[network.layers[p] for p in network.layers_in(block)] for block in network.blocks]
    block = max(sum(layer.size for layer in layers) for layers in blocks)
    outer = [network.layers[path].size for path in network.outer_layers]
    vocabulary = max(outer) * stored + sum(outer) * written + max(outer) * written
    if not options.calibrated:
        memory = _PROGRAM + max(vocabulary, block * (stored + 2 * written))
        return Forecast(memory, 2 * size, 3 + network.size / 1e8)

    inner = [layer for layers in blocks for layer in layers]
    widest = max(layer.shape[-1] for layer in inner)
    width = next(network.layers[p].shape[-1] for p in network.outer_layers)
    tokens, length = options.sample_count * options.sequence_length, options.sequence_length
    batch = 4 * max(BATCH_TOKENS, length) * max(max(layer.shape[-2:]) for layer in inner) * 6
    # Each stream holds a small weight in float32, and makes a large one again when it is needed.
    held = (sum(x.size * (8 if x.size <= WHOLE else stored) for x in layers) for layers in blocks)
    in_block = max(held) + block * written + 8 * max(max(map(_matrix, inner)) - WHOLE, 0)
    experts = max(x.is_routed * x.shape[0] * x.shape[-1] ** 2 for x in inner)
    # Metal writes out the scores of some heads, and its `addmm` never works in place.
    batch += 8 * max(BATCH_TOKENS, length) * length * unfused_heads(network) + 4 * widest * width
    in_block += max(16 * widest**2, 8 * widest**2 + batch, 16 * min(experts, EXPERT_HESSIANS))
    if options.measured:
        in_block += 2 * max(sum(map(_matrix, layers)) for layers in blocks)
    memory = _PROGRAM + max(vocabulary + 16 * width**2, in_block)
    if not options.calibration:
        copy = writer.nbytes or 1e9
        memory = max(memory, _PROGRAM + copy + min(writer.room, 3 * copy))
    disk = 2 * size + 6 * 4 * tokens * width + min(KEPT_BYTES, 8 * tokens * (width + widest))
    if options.measured:
        sides = sum(4 * x.shape[-2] ** 2 for x in inner if x.shape[-2] <= TWO_SIDED_ROWS)
        disk += sides + min(SENSITIVITY_BYTES, 2 * tokens * width * len(blocks))
    return Forecast(memory, disk, timing.seconds(network, inner, writer, options, format))


def _matrix(layer: Layer) -> int:
    """The size of a layer's weight, or of one expert's."""
    return math.prod(layer.shape[-2:])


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
