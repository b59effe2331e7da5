"""How long a calibrated conversion takes: its work is counted, and the device's rates are timed."""

import functools
import math
import timeit
from collections.abc import Callable

import mlx.core as mx
import numpy as np

from ..calibration.sampler import Sampler
from ..formats.format import Format
from ..model.layers import Layer
from ..model.network import PASS_TOKENS, Network
from ..model.sizes import cache_bytes
from ..options import Options
from ..quant.linalg import inverse_factor
from .bits import SENSITIVITY_TOKENS
from .samples import held_back_count


def seconds(
    network: Network, inner: list[Layer], writer: Sampler, options: Options, format: Format
) -> float:
    """`inner` are the blocks' layers."""
    work = _work(network, inner, writer, options, format)
    return 5 + float(work @ rates(str(mx.default_device())))


def _work(
    network: Network, inner: list[Layer], writer: Sampler, options: Options, format: Format
) -> np.ndarray:
    """Its multiplications, values swept, launches and n³ factorized.

    The factors on the last three are fitted to real conversions on a CPU.
    """
    length, head = options.sequence_length, network.layers[network.head]
    tokens, held = options.sample_count * length, held_back_count(options.sample_count) * length
    active = sum(x.active for x in inner)
    squares = sum(x.active / x.shape[-2] * x.shape[-1] for x in inner)
    channels = sum(x.active / x.shape[-2] + x.active / x.shape[-1] for x in inner)
    layers = list(network.layers.values())

    def work(
        products: float = 0, values: float = 0, launches: float = 0, cubes: float = 0
    ) -> np.ndarray:
        return np.array([products, values, launches, cubes], float)

    values = 30 if any(x.is_routed for x in inner) else 16  # Experts' inputs are sorted and joined.
    forward, logits = work(active, values * channels), work(head.size, 12 * head.shape[0])
    read, hessians = work(0, 8 * network.size), work(0.6 * squares)
    factorized = work(cubes=0.6 * sum(x.size / x.shape[-2] * x.shape[-1] ** 2 for x in layers))
    total = 16 * read + (3 * (held - length) + 2500) * (forward + logits)  # The checks.
    if not options.algorithm.gptq:
        products = 11 * sum(x.size * x.shape[-1] for x in inner)
        return total + tokens * (2 * forward + hessians) + work(products, 300 * network.size)
    total += (tokens + length) * (2.5 * forward + hessians) + 2 * factorized
    total += min(tokens / 2, PASS_TOKENS, 8 * head.shape[-1]) * forward
    total += work(  # The rounding.
        2 * sum(x.size * x.shape[-1] for x in layers),
        format.rounding_passes[options.thorough] * network.size,
        5 * sum(x.shape[-1] for x in layers),
    )
    if options.measured:
        count = min(tokens / 2, SENSITIVITY_TOKENS)
        total += count * (3.5 * forward + 2 * logits + 2 * hessians) + factorized
    if not options.calibration:
        shape = ((tokens + held) // length, length)
        steps = length * math.ceil(shape[0] / writer.batch_size(network.model, shape))
        recalled = work(0, cache_bytes(network.model, length // 2) / 4)
        total += (tokens + held) * (forward + logits + recalled)
        total += steps * work(0, (writer.nbytes or 1e9) / 4, 5 * len(layers))
    return total


@functools.cache
def rates(device: str) -> np.ndarray:
    """The seconds that the default device takes for one of each kind of work in `_work`."""
    side = 2048 if mx.default_device() == mx.gpu else 768
    square, long = mx.eye(side), mx.ones(2 * side**2 * 8)
    return np.array(
        [
            _timed(square, lambda x: x @ square, 2) / side**3,
            _timed(long, lambda x: x + long, 4) / long.size,
            _timed(mx.ones(1), lambda x: x * x, 200),
            _timed(square, inverse_factor, 1) / side**3,
        ]
    )


def _timed(x: mx.array, step: Callable[[mx.array], mx.array], count: int) -> float:
    """The seconds that a step takes, at best, in a chain of so many."""

    def chain() -> None:
        mx.eval(functools.reduce(lambda y, _: step(y), range(count), x))

    return min(timeit.repeat(chain, number=1, repeat=4)) / count
