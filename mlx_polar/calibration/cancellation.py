"""Cancel the drift: ridge regressions of the gap between the streams on a layer's input."""

from collections.abc import Sequence

import mlx.core as mx

from ..model.layers import Layer
from ..quant.chunks import ALL, Tensors
from ..quant.linalg import mean_diagonal, ridge
from .statistics import Statistics


def input_factor(stats: Statistics, load: mx.array) -> mx.array | None:
    """F, (batch, n, n): W + W·F makes of the drifted input what W makes of the clean one."""
    if stats.input_drift is None:
        return None
    own = stats.hessian if stats.shared_hessian is None else stats.shared_hessian
    factor = ridge(stats.input_drift, own, 0.02 + 2 * load[: len(own)])
    return mx.broadcast_to(_validated(factor, stats.held_back, "input_drift"), stats.hessian.shape)


def stream_term(stats: Statistics, layer: Layer, load: mx.array) -> mx.array | None:
    """What to add to a writer, (batch, rows, n). Its input says little of the stream's drift."""
    pull = 0.4 + 12 * load
    if stats.stream_drift is not None:
        # A token's experts average out one another's overfit, which no one of them can see.
        return ridge(stats.stream_drift, stats.hessian, pull)
    if stats.aims is None:
        return None
    # This is the ridge for aims − W·H, without that product.
    weight, [rows] = layer.read(ALL), stats.held_back
    term = ridge(stats.aims + pull * mean_diagonal(stats.hessian) * weight, stats.hessian, pull)
    gaps = rows | {"aims": rows["aims"] - rows["hessian"] @ weight.T}
    return _validated(term - weight, [gaps], "aims")


def _validated(fits: mx.array, held_back: Sequence[Tensors], name: str) -> mx.array:
    """The share of the fits that does best on held-back tokens. The rest is overfit."""
    guesses = mx.concatenate([rows["hessian"] @ fits[i].T for i, rows in enumerate(held_back)])
    gaps = mx.concatenate([rows[name] for rows in held_back])
    share = mx.clip((guesses * gaps).sum() / (guesses.square().sum() + 1e-30), 0, 1)
    mx.eval(fits := fits * share)
    return fits
