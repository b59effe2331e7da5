"""What each layer's error costs in KL, from one backward pass, a block at a time.

Labels are drawn from the model's own predictions, so squared gradients estimate the Hessian of
the KL. An error E in a layer then costs about ½·tr(A E H Eᵀ), where H is the covariance of its
inputs and A that of its output's gradients.
"""

import copy
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..model.blocks import run_block, stream_of
from ..model.intercept import intercept, replaced
from ..model.kernels import softmax_terms
from ..model.scoring import slices
from ..quant import two_sided
from ..quant.chunks import Tensors, runs
from ..quant.gptq import factorize
from ..quant.grids.grid import Grid
from ..quant.linalg import gram, product, shrunk, symmetric
from .ranks import Ranks
from .sampling import draw
from .streams import Stream

BATCH_TOKENS = 1024
TWO_SIDED_ROWS = 4096
"""Taller layers keep only the diagonal of A."""
UNCANCELLED = 0.5
"""The share of an embedding's error that is left once the blocks have cancelled what they can."""
_SHRINKAGE = {"inputs": 1, "outputs": 3}
"""Times the channels for each token. Gradients are heavy-tailed, so fewer of their tokens count."""


class Sensitivity:
    """Measures on one clean stream, which it advances through the model and then walks back."""

    def __init__(self, stream: Stream, paths: Collection[str], ranks: Ranks):
        self.stream, self.paths, self.ranks = stream, paths, ranks
        self.count = ranks.sum(mx.array(float(sum(t.size for t in stream.tokens.values())))).item()
        self.costs: dict[str, mx.array] = defaultdict(lambda: mx.array(0.0))
        """Each layer's sensitivity: the predicted KL for a relative squared error of 1."""
        self.entry_energy: dict[str, mx.array] = defaultdict(lambda: mx.array(0.0))

    def head(self, seed: int) -> None:
        """Start the gradients at the logits."""
        network, path = self.stream.network, self.stream.survey.head
        layer, index = network.layers[path], len(network.blocks)
        network.load(path)
        sums = _zero_sums(layer.shape, two_sided=False)
        for batch in self.stream.tokens:

            def final(hidden: mx.array) -> mx.array:
                return self.stream.run(index, batch, [path], hidden=hidden)[1][path][0]

            hidden = self.stream.hidden(index - 1, batch)
            states = final(hidden)
            x, pulled = states.flatten(0, 1), []
            uniform = mx.random.uniform(shape=(len(x),), key=mx.random.key(seed + (batch << 32)))
            for part in slices(network, len(x)):
                raw = layer.project(x[part])
                logits = network.finish(raw)
                terms = softmax_terms(logits)[0]
                labels = draw(terms, uniform[part])[:, None] == mx.arange(logits.shape[-1])
                slope = terms / terms.sum(-1, keepdims=True) - labels
                [g] = mx.vjp(network.finish, [raw], [slope])[1]
                sums = _add(sums, x[part], g)
                pulled.append(layer.pull(g))
                mx.eval(sums, pulled)
            cotangent = mx.concatenate(pulled).reshape(states.shape)
            self.stream.store_gradient(batch, mx.vjp(final, [hidden], [cotangent])[1][0])
        if path in self.paths:
            self._price(path, sums)

    def block(self, index: int) -> Tensors:
        """Take the gradients back through a block. Gives A for its two-sided layers."""
        network, stages = self.stream.network, self.stream.survey.stages[index]
        paths = [p for p in network.layers_in(network.blocks[index]) if p in self.paths]
        # mlx-lm's Metal kernels have no gradient. Most give way in training mode.
        for module in network.modules_in(network.blocks[index]).values():
            module.train(not isinstance(module, nn.Dropout))
        staged = {path for stage in stages for path in stage.layers}
        sums = {}
        for path in staged.intersection(paths):
            *experts, rows, n = shape = network.layers[path].shape
            # The layers that widen into an MLP gain next to nothing from a second side.
            pays = not experts and (rows <= n or path in stages[0].layers)
            sums[path] = _zero_sums(shape, two_sided=pays and rows <= TWO_SIDED_ROWS)
        energy = {path: mx.array(0.0) for path in paths if path not in staged}
        for batch, tokens in self.stream.tokens.items():
            for path, x, y, g in self._backward(index, batch, paths):
                if path in sums:
                    x = mx.broadcast_to(x, (*g.shape[:-1], x.shape[-1]))
                    # The solver keeps a sample's first token, the sink, exact for next to nothing.
                    first = int(isinstance(tokens, mx.array) and x.shape[:2] == tokens.shape)
                    sums[path] = _add(sums[path], x[:, first:], g[:, first:])
                else:
                    energy[path] = energy[path] + _noise_energy(y, g)
            mx.eval(sums, energy, dict(self.entry_energy))
        sides = {path: self._price(path, sums.pop(path)) for path in sorted(sums)}
        self._price_plainly(self.ranks.sum(energy))
        return {path: outputs for path, outputs in sides.items() if outputs.ndim == 2}

    def finish(self) -> Tensors:
        """Every layer's sensitivity, the same on all ranks."""
        network = self.stream.network
        entry = {path: self.entry_energy[path] * UNCANCELLED for path in network.outer_layers}
        self._price_plainly(self.ranks.sum(entry))
        costs = {path: self.costs[path] for path in sorted(self.paths)}
        return {p: c / self.ranks.size for p, c in self.ranks.sum(costs).items()}

    def _price_plainly(self, energies: Mapping[str, mx.array]) -> None:
        """Price layers that are rounded without feedback, whose output gets plain noise."""
        for path in energies.keys() & self.paths:
            self.costs[path] = self.costs[path] + energies[path] / 2 / self.count

    def _backward(self, index: int, batch: int, paths: list[str]) -> list[tuple]:
        """Each layer call's path, input, output and gradient."""
        network, stream = self.stream.network, self.stream
        calls: list[tuple[str, mx.array, mx.array]] = []

        def run(hidden: mx.array, entry: Tensors, nudges: Sequence[mx.array]) -> mx.array:
            def nudge(
                path: str, call: Callable, x: mx.array, *args: Any, **kwargs: Any
            ) -> mx.array:
                y = call(x, *args, **kwargs)
                calls.append((path, copy.copy(x), copy.copy(y)))
                return y + nudges[len(calls) - 1] if nudges else y

            calls.clear()
            inputs = dataclasses.replace(stream.inputs(index, batch, hidden), entry=entry)
            with (
                intercept((network.layers[p], functools.partial(nudge, p)) for p in paths),
                replaced([(mx.metal, "is_available", lambda: False)]),
            ):
                return stream_of(run_block(network, index, inputs))

        hidden = stream.hidden(index - 1, batch) if index else mx.array(0.0)
        entry, cotangent = stream.inputs(0, batch).entry, stream.gradient(batch)
        run(hidden, entry, [])
        nudges = [mx.zeros(y.shape) for _, _, y in calls]
        loss = mx.grad(lambda *inputs: (run(*inputs) * cotangent).sum(), argnums=(0, 1, 2))
        to_hidden, to_entry, to_layers = loss(hidden, entry, nudges)
        mx.eval(to_hidden, to_layers, calls)
        stream.store_gradient(batch, to_hidden)
        for key, g in to_entry.items():
            path = key.partition("#")[0]
            self.entry_energy[path] = self.entry_energy[path] + _noise_energy(entry[key], g)
        return [(*call, g) for call, g in zip(calls, to_layers, strict=True)]

    def _price(self, path: str, sums: Tensors) -> mx.array:
        """Add the cost of what the later columns and rows cannot make up for. Gives A."""
        layer, held_back = self.stream.network.layers[path], sums.pop("held_back")
        sums = self.ranks.sum(sums)
        rows, columns = mx.zeros(layer.shape[-2]), mx.zeros(layer.shape[-1])
        for run in runs(layer.shape):
            weight = layer.read(run)
            # A row's mean goes into its groups' biases.
            squares = (weight - weight.mean(-1, keepdims=True)).square()
            squares = squares.sum(0) if layer.is_routed else squares
            rows[slice(None) if layer.is_routed else run] += squares.sum(-1)
            columns += squares.sum(0)
            mx.eval(rows, columns)
        variance = rows * len(rows) / layer.size
        # A head's few huge columns share their groups' step, so they cost no more than others.
        even = path == self.stream.survey.head
        columns = mx.ones_like(columns) if even else columns / (columns.mean() + 1e-30)
        cost = sums["mass"] / 2 / self.count
        for side, sizes in {"inputs": columns, "outputs": variance}.items():
            covariance = sums.pop(side)
            if isinstance(covariance, list):
                load = len(sizes) / self.count
                covariance = shrunk(symmetric(covariance), _SHRINKAGE[side] * load)
                cost *= _left_over(covariance, sizes, held_back[side])
            diagonal = mx.diag(covariance) if covariance.ndim == 2 else covariance
            mx.eval(cost := cost * (diagonal * sizes).sum() / (diagonal.sum() + 1e-30))
        self.costs[path] = self.costs[path] + cost
        return covariance


@functools.cache
def noise(grid: Grid) -> float:
    """A grid's relative squared error, measured on normal weights."""
    sample = mx.random.normal((2**16 // grid.group_size, grid.group_size), key=mx.random.key(0))
    error = (grid.dequantize(grid.round_alone(sample)) - sample).square().mean().item()
    # Error that is fed back widens the later weights, which tells at 2 and 3 bits.
    return error * (1 + 4 * error)


def _zero_sums(shape: tuple[int, ...], two_sided: bool) -> Tensors:
    rows, n = shape[-2:]
    outputs = gram(mx.zeros((1, rows))) if two_sided else mx.zeros(rows)
    return {"mass": mx.array(0.0), "inputs": gram(mx.zeros((1, n))), "outputs": outputs}


def _add(sums: Tensors, x: mx.array, g: mx.array) -> Tensors:
    """A token costs |g|²|x|². It shapes A and H by the root of that, which tames outliers."""
    x, g = x.reshape(-1, x.shape[-1]), g.reshape(-1, g.shape[-1])
    x_size, g_size = (mx.linalg.norm(v, axis=-1, keepdims=True) + 1e-15 for v in (x, g))
    # A token with huge activations is a single direction, which feedback protects for nothing.
    capped = mx.minimum(x_size, 5 * mx.median(x_size))
    x, x_size = x * (capped / x_size), capped
    x, g = x * (g_size / x_size).sqrt(), g * (x_size / g_size).sqrt()
    held_back, outputs = sums.get("held_back"), sums["outputs"]
    if held_back is None:
        held_back = {"inputs": mx.contiguous(x[::4]), "outputs": mx.contiguous(g[::4])}
        x, g = (v * (mx.arange(len(v)) % 4 > 0)[:, None] for v in (x, g))
    return {
        "held_back": held_back,
        "mass": sums["mass"] + (x_size * g_size).square().sum(),
        "inputs": gram(x, sums["inputs"]),
        "outputs": gram(g, outputs) if isinstance(outputs, list) else outputs + g.square().sum(0),
    }


def _left_over(covariance: mx.array, variance: mx.array, held_back: mx.array) -> mx.array:
    """The share of an error's cost that feedback leaves, on rows that the covariance never saw.

    On its own rows, feedback seems to gain even where there is nothing to gain.
    """
    root = (variance / (variance.max() + 1e-30)).sqrt()
    factor = factorize((covariance * root * root[:, None])[None], len(root), two_sided.DAMPING / 2)
    rows = (held_back * root)[:, factor.order[0]]
    return product(rows, factor.upper[0].T).square().sum() / (rows.square().sum() + 1e-30)


def _noise_energy(y: mx.array, g: mx.array) -> mx.array:
    return (y.square().mean(-1) * g.square().sum(-1)).sum()
