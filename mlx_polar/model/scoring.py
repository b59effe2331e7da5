"""Compare models' predictions token by token, without ever holding many tokens' logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from ..errors import PolarError
from .cpu import softmax_terms
from .network import PASS_TOKENS, Network, batches

Opener = Callable[[], Network]
SLICE = 256
"""Tokens whose logits exist at once."""
_HEADS = 4
"""Models whose heads are held together, to share the reference's probabilities."""


@dataclass(frozen=True)
class Scores:
    """One value for each scored token. The last three need a reference."""

    loss: np.ndarray
    kl: np.ndarray
    top1: np.ndarray
    blind_kl: np.ndarray
    """The KL that a uniform guess would get."""


def score(
    models: Sequence[Opener],
    reference: Opener | None,
    tokens: mx.array,
    scored: np.ndarray | None = None,
    on_pass: Callable[[float], None] = lambda share: None,
) -> list[Scores]:
    """Score the predictions of windows (count, length), where `scored` (count, length − 1) says.

    Each model makes one pass a batch, a block at a time. Only final hidden states are kept.
    """
    scored = np.ones((len(tokens), tokens.shape[1] - 1), bool) if scored is None else scored
    found: list[list[mx.array]] = [[] for _ in models]
    done = 0
    for batch in batches(tokens, PASS_TOKENS):
        wanted = mx.array(np.flatnonzero(scored[done : done + len(batch)]))
        done += len(batch)

        def run(open_network: Opener) -> tuple[Network, mx.array]:
            network = open_network()
            hidden = network.forward(batch)[:, :-1].flatten(0, 1)[wanted]
            on_pass(len(batch) / len(tokens) / (len(models) + (reference is not None)))
            return network, hidden

        targets, truth = batch[:, 1:].flatten()[wanted], reference and run(reference)
        for first in range(0, len(models), _HEADS):
            passes = [run(model) for model in models[first : first + _HEADS]]
            for start in range(0, wanted.size, SLICE):
                part = slice(start, start + SLICE)
                p = truth and _predict(truth[0], truth[1][part])
                for results, (network, hidden) in zip(found[first:], passes, strict=False):
                    results.append(_compare(p, _predict(network, hidden[part]), targets[part]))
                    mx.eval(results[-1])
    return [Scores(*np.array(mx.concatenate(results, axis=1), np.float64)) for results in found]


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
