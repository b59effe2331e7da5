"""Compare models' predictions token by token, without ever holding many tokens' logits."""

import copy
import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from ..errors import PolarError
from ..quant.chunks import runs
from .blocks import stream_of
from .kernels import softmax_terms
from .layers import Layer
from .network import PASS_TOKENS, Network, batches
from .peaks import FLOAT16_MAX, forward_peak
from .vision import Prompt

Opener = Callable[[], Network]
LOGITS = 2**25
"""Logits that may exist at once."""
_HELD_WEIGHTS = 2e8
"""Models' heads are held together up to this size, to share the reference's probabilities."""


@dataclass(frozen=True)
class Scores:
    """One value for each scored token. The KLs and `top1` need a reference."""

    loss: np.ndarray
    kl: np.ndarray
    top1: np.ndarray
    blind_kl: np.ndarray
    """The KL that a uniform guess would get."""
    peak: float
    """The largest activation of a float16 model, and 0 for any other."""

    def check_range(self, name: str) -> None:
        if self.peak > FLOAT16_MAX:
            raise PolarError(
                f"{name} overflows its own dtype: activations reach {self.peak:,.0f} and float16 "
                "ends at 65,504, so mlx-lm gives NaN. Convert it with --dtype bfloat16."
            )


def score(
    models: Sequence[Opener],
    reference: Opener | None,
    tokens: mx.array,
    scored: np.ndarray | None = None,
    on_pass: Callable[[float], None] = lambda share: None,
    on_block: Callable[[int, int, Any], None] = lambda batch, index, output: None,
) -> list[Scores]:
    """Score the predictions of windows (count, length), where `scored` (count, length − 1) says.

    Each model makes one pass a batch, a block at a time. Only final hidden states are kept.
    """
    scored = np.ones((len(tokens), tokens.shape[1] - 1), bool) if scored is None else scored
    found: list[list[mx.array]] = [[] for _ in models]
    done, peaks = 0, [0.0] * len(models)
    for number, batch in enumerate(batches(tokens, PASS_TOKENS)):
        wanted = mx.array(np.flatnonzero(scored[done : done + len(batch)]))
        done += len(batch)

        def run(open_network: Opener, which: int | None = None) -> tuple[Network, mx.array]:
            network, shown = open_network(), functools.partial(on_block, number)
            if which is not None and network.dtype == mx.float16:
                hidden, peak = forward_peak(network, batch, shown)
                peaks[which] = max(peaks[which], peak)
            else:
                hidden = network.forward(batch, shown)
            on_pass(len(batch) / len(tokens) / (len(models) + (reference is not None)))
            return network, hidden[:, :-1].flatten(0, 1)[wanted]

        targets, truth = batch[:, 1:].flatten()[wanted], run(reference) if reference else None
        held: list[tuple[list[mx.array], Network, mx.array]] = []
        for which, (results, model) in enumerate(zip(found, models, strict=True)):
            held.append((results, *run(model, which)))
            if results is found[-1] or sum(_head(h[1]).size for h in held) > _HELD_WEIGHTS:
                _score_together(held, truth, targets)
                held.clear()
        del truth
    return [_scores(*pair) for pair in zip(found, peaks, strict=True)]


def standard_error(values: np.ndarray, counts: np.ndarray) -> float:
    """Of the mean. Nearby tokens are correlated, so the samples are runs of `counts` values."""
    sums = np.add.reduceat(values - values.mean(), np.cumsum(counts) - counts)
    return float(np.sqrt((sums**2).sum() * len(sums) / max(len(sums) - 1, 1)) / len(values))


def last_stream(network: Network, tokens: mx.array) -> mx.array:
    """The residual stream after the last block."""
    last: deque[mx.array] = deque(maxlen=1)
    network.forward(tokens, lambda index, output: last.append(copy.copy(stream_of(output))))
    return last[0]


def relative_error(found: mx.array, expected: mx.array) -> float:
    """The median over tokens of ‖found − expected‖ / ‖expected‖."""
    errors, sizes = (mx.linalg.norm(x, axis=-1) for x in (found - expected, expected))
    return mx.median(errors / (sizes + 1e-30)).item()


def slices(network: Network, tokens: int) -> list[slice]:
    """Runs of tokens whose logits may exist at once."""
    vocabulary = _head(network).shape[0]
    return runs((tokens, vocabulary), min(LOGITS, 256 * vocabulary))


def _head(network: Network) -> Layer:
    return network.layers[network.head]


def _score_together(held: list, truth: tuple[Network, mx.array] | None, targets: mx.array) -> None:
    for part in slices(held[0][1], targets.size):
        p = _predict(truth[0], truth[1][part]) if truth else None
        for results, network, hidden in held:
            results.append(_compare(p, _predict(network, hidden[part]), targets[part]))
            mx.eval(results[-1])


@dataclass(frozen=True)
class _Prediction:
    logits: mx.array
    terms: mx.array
    total: mx.array
    log_total: mx.array
    best: mx.array
    entropy: mx.array


def _predict(network: Network, hidden: mx.array) -> _Prediction:
    logits = network.logits(hidden)
    terms, top = softmax_terms(logits)
    total = terms.sum(-1)
    log_total = mx.log(total) + top[:, 0]
    entropy = log_total - (terms * logits).sum(-1) / total
    return _Prediction(logits, terms, total, log_total, logits.argmax(-1), entropy)


def _compare(p: _Prediction | None, q: _Prediction, targets: mx.array) -> mx.array:
    loss = q.log_total - mx.take_along_axis(q.logits, targets[:, None], -1)[:, 0]
    if p is None:
        return mx.stack([loss, *[mx.full(loss.shape, mx.nan)] * 3])
    if p.logits.shape != q.logits.shape:
        sizes = f"{p.logits.shape[-1]:,} and {q.logits.shape[-1]:,}"
        raise PolarError(f"The models have different vocabularies, of {sizes} tokens.")
    kl = (p.terms * (p.logits - q.logits)).sum(-1) / p.total - p.log_total + q.log_total
    return mx.stack([loss, kl, p.best == q.best, float(np.log(p.logits.shape[-1])) - p.entropy])


def score_answers(
    models: Sequence[Opener], reference: Opener | None, prompts: Sequence[Prompt]
) -> list[Scores]:
    """Score the answers to prompts with images, which each model encodes with its own towers."""
    found: list[list[mx.array]] = [[] for _ in models]
    for prompt in prompts:

        def run(open_network: Opener) -> tuple[Network, mx.array]:
            network = open_network()
            return network, network.forward(network.encode(prompt))[0, prompt.answer - 1 : -1]

        truth = run(reference) if reference else None
        for results, model in zip(found, models, strict=True):
            _score_together([(results, *run(model))], truth, prompt.tokens[0, prompt.answer :])
    return [_scores(results, 0) for results in found]


def _scores(results: list[mx.array], peak: float) -> Scores:
    loss, kl, top1, blind_kl = np.array(mx.concatenate(results, axis=1), np.float64)
    return Scores(loss, kl, top1, blind_kl, peak)
