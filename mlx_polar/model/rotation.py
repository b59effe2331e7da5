"""Rotate the residual stream by rewriting weights, which costs nothing at run time.

The rotation spreads outlying weights over all channels, as PolarQuant's does. RMS normalization
commutes with it once each norm's gain has moved into the layers that read the norm.

A tied embedding E cannot take the last norm's gain g, as it also writes the stream. So the stream
is scaled by √g too: then E·√g serves at both ends. That changes only each token's RMS, and hardly
that if the few channels that sway the RMS stay as they are. The caller measures what is left.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import mlx.core as mx

from ..quant.basis import Basis, Change
from ..quant.chunks import ALL, Reader, runs
from .layers import Layer
from .network import Network
from .wiring import Call, agree

KEPT_CHANNELS = 8


@dataclass(frozen=True)
class Rotation:
    """How to rewrite each module that touches the stream. A guess, until logits confirm it."""

    changes: tuple[Change, ...]
    """Applied in turn."""
    embeddings: list[str]
    norms: dict[str, mx.array]
    """Each norm's new weight."""
    readers: dict[str, mx.array]
    """The gain that each layer or router takes over from its norm."""
    writers: list[str]
    head_gain: mx.array | None
    """What the last norm multiplies by, if the head is tied and so cannot take that over."""

    def apply(self, network: Network) -> Network:
        """Rewrite a network, lazily."""
        for path in self.embeddings:
            _rewrite(network, path, self._stream)
        for path, gain in self.readers.items():
            _rewrite(network, path, functools.partial(self._reader, gain))
        for path, weight in self.norms.items():
            network.modules[path].weight = weight
        for path in self.writers:
            layer = network.layers[path]
            layer.read = functools.partial(self._written, layer.read, layer.is_routed)
            if "bias" in layer:
                layer.bias = self._stream(layer.bias)
        return network

    def then(self, change: Change) -> "Rotation":
        return dataclasses.replace(self, changes=(*self.changes, change))

    def _stream(self, h: mx.array) -> mx.array:
        return functools.reduce(lambda x, change: change.stream(x), self.changes, h)

    def _reader(self, gain: mx.array, weight: mx.array) -> mx.array:
        return functools.reduce(lambda x, change: change.reader(x), self.changes, weight * gain)

    def _written(self, read: Reader, routed: bool, index: slice | mx.array) -> mx.array:
        columns = read(index if routed else ALL).swapaxes(-1, -2)
        return self._stream(columns).swapaxes(-1, -2)[ALL if routed else index]


def find_rotation(
    network: Network, embeddings: Iterable[str], blocks: list[list[Call]], biases: bool
) -> Rotation | None:
    """Sort the calls that probing recorded into norms, readers and writers, if they all fit.

    `biases` says whether the format has one for each group.
    """
    head = network.head
    embeddings, width = sorted(embeddings), network.layers[head].shape[-1]
    norms: dict[str, tuple[Call, float]] = {}
    readers: dict[str, str] = {}
    writers = []
    for calls in blocks:
        normed: dict[str, mx.array] = {}
        for call in calls:
            weight = network.modules[call.path].weight
            if weight.shape == (width,) and call.input.shape[-1] == width:
                if (offset := _offset(weight, call)) is None:
                    return None
                norms[call.path], normed[call.path] = (call, offset), call.output.reshape(-1, width)
            elif weight.ndim > 1 and (norm := _read_from(call.input, normed)):
                readers[call.path] = norm
            elif call.path in network.layers and weight.shape[-2] == width:
                writers.append(call.path)
    plain = all(network.layers[path].shape[-1] == width for path in embeddings)
    if not plain or head not in readers or set(readers.values()) != set(norms):
        return None

    gains = {path: network.modules[path].weight + offset for path, (_, offset) in norms.items()}
    shares = {path: _shares(call.input) for path, (call, _) in norms.items()}
    tied, last = head in embeddings, readers[head]
    scales, kept = _tied_scales(gains[last], shares.values()) if tied else (mx.ones(width), [])
    basis = _basis(network.layers[head], scales, kept, biases)
    weights = {path: mx.full(width, 1.0 - offset) for path, (_, offset) in norms.items()}
    # Scaling the stream raises a typical token's RMS by this much, so the gain makes up for it.
    gains = {path: gains[path] * mx.median(shares[path] @ scales**2).sqrt() for path in norms}
    head_gain = gains[readers.pop(head)] / scales**2 if tied else None
    if head_gain is not None:
        weights[last] = head_gain - norms[last][1]
    mx.eval(weights, gains)
    taken = {path: gains[norm] for path, norm in readers.items()}
    return Rotation((basis,), embeddings, weights, taken, writers, head_gain)


def _tied_scales(gain: mx.array, shares: Iterable[mx.array]) -> tuple[mx.array, list[int]]:
    """√g, and the channels to leave alone: where g is not positive, or it sways the RMS most."""
    ratio = gain / mx.median(gain)
    sway = sum(share.var(0) for share in shares) * (ratio - 1) ** 2
    fixed = ratio < 1e-3
    count = max(KEPT_CHANNELS, fixed.sum().item())
    kept = mx.argsort(-mx.where(fixed, mx.inf, sway))[:count]
    ratio[kept] = 1.0
    return ratio.sqrt(), kept.tolist()


def _basis(head: Layer, scales: mx.array, kept: list[int], biases: bool) -> Basis:
    """Keep some channels, and turn the head's mean row, often half its energy, to where it is free.

    That is all ones if group biases can absorb it, or else one channel, whose scale can.
    """
    total, channels = mx.zeros(scales.size), mx.arange(scales.size)
    for rows in runs(head.shape):
        total += head.read(rows).sum(0)
        mx.eval(total)
    axes = [(channels == channel) * 1.0 for channel in kept]
    mixed = mx.ones(scales.size) - sum(axes)
    home = mixed if biases else (channels == mixed.argmax()) * 1.0
    return Basis.of(scales, [*zip(axes, axes, strict=True), (total * scales * mixed, home)])


def _shares(x: mx.array) -> mx.array:
    """Each channel's share of each token's energy, (tokens, n)."""
    energy = x.reshape(-1, x.shape[-1]).square() + 1e-30
    return energy / energy.sum(-1, keepdims=True)


def _offset(weight: mx.array, call: Call) -> float | None:
    """0 or 1 for an RMS norm that multiplies by offset + weight, and None for anything else."""
    for offset in (0.0, 1.0):
        expected = call.input * (weight + offset)
        length = (call.output * expected).sum(-1) / (expected.square().sum(-1) + 1e-30)
        if agree(call.output, expected * length[..., None]):
            return offset
    return None


def _read_from(x: mx.array, normed: dict[str, mx.array]) -> str | None:
    """The norm that made x. Experts get its tokens in another order."""
    token = x.reshape(-1, x.shape[-1])[0]
    alike = {path: rows for path, rows in normed.items() if rows.shape[-1] == token.size}
    return next((path for path, rows in alike.items() if (rows == token).all(-1).any()), None)


def _rewrite(network: Network, path: str, change: Callable[[mx.array], mx.array]) -> None:
    module = network.modules[path]
    if path in network.layers:
        module.change(change)
    else:
        module.weight = change(module.weight)
