"""The statistics of a stage of experts. An expert's error counts by its routing weight.

A *pair* is a token and one of its experts. mlx-lm sorts the pairs by expert before a layer sees
them, so what is known by token is carried to the pairs by the gradient of the block's output.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import mlx.core as mx

from ..model.blocks import stream_of
from ..model.experts import by_expert
from ..model.intercept import intercept
from ..model.wiring import Stage
from ..quant.chunks import CHUNK, Tensors, runs
from .statistics import HELD_BACK, Observer, Statistics

EXPERT_HESSIANS = 2**27
"""Values gathered in one pass over the batches."""


def expert_statistics(observer: Observer, stage: Stage) -> Iterator[Statistics]:
    """Those of each run of experts."""
    total, rows, n = observer.drifted.network.layers[stage.layers[0]].shape
    shared: Tensors = {}
    mx.eval(unseen := _observe(observer, stage, HELD_BACK))
    for run in runs((total, n, 2 * n + rows if stage.gain else n), EXPERT_HESSIANS):
        own: dict[int, Tensors] = {expert: {} for expert in range(run.start, run.stop)}
        masses = mx.zeros((total, 2))
        for batch in observer.batches:
            pairs, tokens = _observe(observer, stage, batch)
            choice, square = pairs["choice"], pairs["weight"].square()
            masses += (mx.arange(total)[:, None] == choice) @ mx.concatenate([square, square**2], 1)
            for expert, chosen in enumerate(_shared_out(pairs, run), run.start):
                own[expert] = _add(own[expert], chosen)
            if not run.start and not stage.gain:
                mass = shared.get("mass", 0) + mx.array(float(len(tokens["hessian"])))
                shared = _add(shared, tokens) | {"mass": mass}
            mx.eval(own, shared, masses)
        if not run.start:
            shared = observer.ranks.sum(shared)
        sums = {name: mx.stack([s[name] for s in own.values()]) for name in own[run.start]}
        sums |= {"mass": masses[run, 0], "square_mass": masses[run, 1]}
        del own
        count = sum(observer.drifted.tokens[batch].size for batch in observer.batches)
        count = observer.ranks.sum(mx.array(float(count)))
        stats = _statistics(observer.ranks.sum(sums), shared, count, run)
        del sums
        yield replace(stats, held_back=_shared_out(unseen[0], run) if stage.gain else unseen[1:])


def _statistics(sums: Tensors, shared: Tensors, count: mx.array, run: slice) -> Statistics:
    # The effective number of tokens under unequal weights (Kish).
    tokens = (sums["mass"].square() / (sums["square_mass"] + 1e-30))[:, None]
    hessian = sums["hessian"]
    if not shared:
        mx.eval(sums)
        share = (tokens + 1) / count
        return Statistics(
            hessian, sums["input_drift"], sums["stream_drift"], share=share, experts=run
        )
    # All experts read one input, so its Hessian is their prior. That is worth n tokens.
    n = hessian.shape[-1]
    hessian = hessian * (tokens / (sums["mass"][:, None] + 1e-30))[..., None]
    hessian = hessian + shared["hessian"] * (n / shared["mass"])
    mx.eval(hessian)
    drift = shared["input_drift"][None] if "input_drift" in shared else None
    return Statistics(hessian, drift, shared_hessian=shared["hessian"][None], experts=run)


def _shared_out(pairs: Tensors, run: slice) -> list[Tensors]:
    """The rows of each of these experts, for `_add`. One gather serves them all."""
    order, bounds = by_expert(pairs["choice"], run.stop)
    bounds = bounds[run.start :]
    chosen = mx.array(order[bounds[0] : bounds[-1]])
    rows = {name: x[chosen] for name, x in pairs.items() if name != "choice"}
    rows["hessian"] = rows.pop("x") * rows.pop("weight")
    spans = itertools.pairwise((bounds - bounds[0]).tolist())
    return [{name: x[slice(*span)] for name, x in rows.items()} for span in spans]


def _add(sums: Tensors, rows: Tensors) -> Tensors:
    """`rows` has the weighted x̂ as "hessian", and perhaps the gaps to regress on it."""
    x = rows["hessian"]
    return {k: mx.addmm(sums[k], y.T, x) if sums else y.T @ x for k, y in rows.items()}


def _observe(observer: Observer, stage: Stage, batch: int) -> tuple[Tensors, Tensors]:
    """Rows by pair, with each pair's "choice" of expert and its "weight", and by token."""
    clean, drifted, index, path = observer.clean, observer.drifted, observer.index, stage.layers[0]
    layers, later = drifted.network.layers, observer.later(stage)
    # The module that holds the stacks is called with the tokens and their experts.
    parent, calls = drifted.network.modules[path.rpartition(".")[0]], []

    def same_routes(call: Callable, *args: Any, **kwargs: Any) -> Any:
        """The clean stream takes the drifted one's routes, so a changed route is not noise."""
        calls.append([copy.copy(arg) for arg in args[:2]])
        return call(*args[:1], *calls[0][1:], *args[2:], **kwargs)

    if path in drifted.keep and layers[path].size > CHUNK:  # It may take several passes.
        clean = replace(clean, keep=[*clean.keep, path])
    with intercept([(parent, same_routes)]):
        (before, seen), (aim, exact) = (
            s.run(index, batch, [path], [path, *later]) for s in (drifted, clean)
        )
    x, choice = seen[path][:2]
    shape = mx.broadcast_shapes(choice.shape, x.shape[:-2])
    x, exact_x = (_rows(mx.broadcast_to(v, (*shape, *v.shape[-2:]))) for v in (x, exact[path][0]))
    pairs = {
        "x": x,
        "choice": mx.broadcast_to(choice, shape).flatten(),
        "weight": mx.ones((len(x), 1)),
    }
    tokens = {"hessian": x}
    if len(calls) == 2 and calls[0][0].shape[-1] == x.shape[-1]:
        ours, theirs = (_rows(call[0]) for call in calls)
        tokens = {"hessian": ours, "input_drift": theirs - ours}

    stages = [s for s in drifted.survey.stages[index] if s.layers[0] in (path, *later)]
    writer = next((s for s in stages if s.gain and layers[s.layers[0]].is_routed), None)
    if writer is None:
        return pairs, tokens
    silent, width = observer.later(writer), drifted.survey.width

    def block(outputs: mx.array) -> mx.array:
        """The block's output, which is linear in the experts' outputs."""
        with intercept([(layers[writer.layers[0]], lambda *args, **kwargs: outputs)]):
            return stream_of(drifted.run(index, batch, [], silent)[0])

    def to_pairs(values: mx.array) -> mx.array:
        """Each token's values times each of its routing weights."""
        return _rows(mx.vjp(block, [zeros], [mx.broadcast_to(values, after.shape)])[1][0])

    zeros, after = mx.zeros((*shape, 1, width)), clean.hidden(index, batch)
    # The few tokens with huge activations must not dominate.
    size = mx.rsqrt(after.square().mean(-1, keepdims=True) + 1e-12)
    pairs["weight"] = to_pairs(size)[:, :1]
    if stage.gain:
        # Each expert cancels its own input's drift, and its share of the stream's.
        total = (block(zeros + size.mean() ** -1) - stream_of(before)).mean(
            -1, keepdims=True
        ) * size.mean()
        gap = (stream_of(aim) - stream_of(before)) * size * total / (total.square() + 1e-12)
        pairs |= {"input_drift": (exact_x - x) * pairs["weight"], "stream_drift": to_pairs(gap)}
    return pairs, tokens


def _rows(x: mx.array) -> mx.array:
    return x.reshape(-1, x.shape[-1])
