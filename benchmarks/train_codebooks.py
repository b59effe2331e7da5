"""Train the trellis codebooks for N(0, 1) by Lloyd's algorithm, with Viterbi as its assignment."""

import argparse

from mlx_polar.quant import trellis

# isort: split
import mlx.core as mx
import numpy as np
from scipy.stats import norm

SIZE = 2**trellis.WINDOW
OVERSTEP = 1.7
"""Lloyd's own steps are needlessly short."""


def initial(bits: int, random: np.random.Generator) -> np.ndarray:
    """Normal quantiles, dealt so that the branches into and out of a state cover all strata."""
    windows, memory = np.arange(SIZE), trellis.WINDOW - bits
    oldest = windows % 2 ** min(bits, memory) << max(bits - memory, 0)
    strata = (windows >> memory) ^ oldest
    values = np.empty(SIZE)
    values[np.lexsort([random.random(SIZE), strata])] = norm.ppf((windows + 0.5) / SIZE)
    return 1.1 * values


def assign(values: np.ndarray, bits: int, x: np.ndarray) -> np.ndarray:
    return np.array(trellis.search(mx.array(x, mx.float32), mx.array(values, mx.float32), bits))


def train(bits: int, rounds: int, samples: int) -> np.ndarray:
    random = np.random.default_rng(bits)
    values = initial(bits, random)
    for number in range(rounds):
        x = random.normal(size=(64, samples // 64))
        windows = assign(values, bits, x).ravel()
        pull = np.bincount(windows, x.ravel() - values[windows], SIZE)
        # The last steps shrink, which averages out the noise of fresh samples.
        step = OVERSTEP * min(1, 5 * (1 - number / rounds))
        values += step * pull / (np.bincount(windows, minlength=SIZE) + 4)
    return values.astype(np.float16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=600)
    parser.add_argument("--samples", type=int, default=2**18, help="new ones in each round")
    parser.add_argument("--out", default=trellis.CODEBOOKS)
    args, books = parser.parse_args(), {}
    test = np.random.default_rng(0).normal(size=(64, 2**13))
    for bits in trellis.BITS:
        values = train(bits, args.rounds, args.samples)
        books[str(bits)] = mx.array(values)
        error = np.mean((values[assign(values, bits, test)] - test) ** 2)
        print(f"{bits} bits: squared error {error:.5f}", flush=True)
    mx.save_safetensors(args.out, books)


if __name__ == "__main__":
    main()
