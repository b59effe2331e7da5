"""Rotate the residual stream by rewriting weights, which costs nothing at run time.

The rotation spreads outlying weights over all channels, as in QuaRot. RMS normalization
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

from ..machine import on_cpu
from ..quant.basis import Basis, Change
from ..quant.chunks import runs
from .layers import Layer
from .network import Network
from .vision import VisionLanguage
from .wiring import Call, agree, among

KEPT_CHANNELS = {True: 8, False: 24}
"""At least, by whether the format has group biases. One with channel scales can afford more."""
_KEPT_SHARE, _KEPT_ENERGY = 1 / 32, 1 / 8
"""More are kept up to these shares of the embedding. A loud one widens its groups' ranges."""
_LAST_NORM = 25
"""An error in the last norm's RMS changes the temperature, and so costs this much more."""


@dataclass(frozen=True)
class Rotation:
    """How to rewrite each module that touches the stream. A guess, until a run confirms it."""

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

    @on_cpu
    def apply(self, network: Network) -> Network:
        """Rewrite a network, lazily."""
        for path in self.embeddings:
            _rewrite(network, path, self._stream)
        for path, gain in self.readers.items():
            _rewrite(network, path, functools.partial(self._reader, gain))
        network.update({f"{path}.weight": weight for path, weight in self.norms.items()})
        for path in self.writers:
            network.layers[path].change_outputs(self._stream)
        if isinstance(network.model, VisionLanguage):
            network.model.change_features(self._stream)
        return network

    def then(self, change: Change) -> Rotation:
        return dataclasses.replace(self, changes=(*self.changes, change))

    def _stream(self, h: mx.array) -> mx.array:
        return functools.reduce(lambda x, change: change.stream(x), self.changes, h)

    def _reader(self, gain: mx.array, weight: mx.array) -> mx.array:
        return functools.reduce(lambda x, change: change.reader(x), self.changes, weight * gain)


class Roles:
    """Sorts the calls that probing records into norms, readers and writers."""

    def __init__(self, network: Network, embeddings: Iterable[str]):
        self.network, self.embeddings = network, sorted(embeddings)
        self.width, self.tied = network.layers[network.head].shape[-1], network.head in embeddings
        self.offsets: dict[str, float | None] = {}
        self.shares: dict[str, mx.array] = {}
        self.readers: dict[str, str] = {}
        self.writers: list[str] = []

    def add(self, calls: list[Call]) -> None:
        """Take in one block's calls."""
        normed: dict[str, mx.array] = {}
        for call in calls:
            weight = self.network.modules[call.path].weight
            if weight.shape == (self.width,) and call.input.shape[-1] == self.width:
                self.offsets[call.path] = _offset(weight, call)
                normed[call.path] = call.output.reshape(-1, self.width)
                if self.tied:
                    self.shares[call.path] = _shares(call.input)
            elif weight.ndim > 1 and (norm := _read_from(call.input, normed)):
                self.readers[call.path] = norm
            elif call.path in self.network.layers and weight.shape[-2] == self.width:
                self.writers.append(call.path)

    def rotation(self, biases: bool) -> Rotation | None:
        """The rotation, if the roles fit one. `biases`: whether the format has one a group."""
        network, head, readers = self.network, self.network.head, dict(self.readers)
        offsets = {path: offset for path, offset in self.offsets.items() if offset is not None}
        plain = all(network.layers[path].shape[-1] == self.width for path in self.embeddings)
        if (
            not plain
            or head not in readers
            or not {*readers.values()} == {*offsets} == {*self.offsets}
        ):
            return None
        gains = {path: network.modules[path].weight + offsets[path] for path in offsets}
        weights = {path: mx.full(self.width, 1.0 - offsets[path]) for path in offsets}
        scales, head_gain = mx.ones(self.width), None
        kept: list[int] = []
        network.load(head, remember=False)
        mean, squares = _column_moments(network.layers[head])
        if self.tied:
            last = readers.pop(head)
            sway = sum(s.var(0) * (_LAST_NORM if p == last else 1) for p, s in self.shares.items())
            energy = squares / (squares - mean.square()).sum()
            if biases:  # Without channel scales, a loud channel must sway more to be kept.
                sway = sway / mx.maximum(energy * self.width, 1)
            scales, kept = _tied_scales(gains[last], sway, energy, KEPT_CHANNELS[biases])
            # The scales raise a typical token's RMS by this much, so each gain makes up for it.
            for path, share in self.shares.items():
                gains[path] = gains[path] * mx.median(share @ scales**2).sqrt()
            head_gain = gains[last] / scales**2
            weights[last] = head_gain - offsets[last]
        mx.eval(weights, gains)
        basis = _basis(mean, scales, kept, biases)
        taken = {path: gains[norm] for path, norm in readers.items()}
        return Rotation((basis,), self.embeddings, weights, taken, self.writers, head_gain)


def _column_moments(head: Layer) -> mx.array:
    """The mean and the mean square of each column, (2, n)."""
    total = mx.zeros((2, head.shape[1]))
    for weight in map(head.read, runs(head.shape)):
        mx.eval(total := total + mx.stack([weight.sum(0), weight.square().sum(0)]))
    return total / head.shape[0]


def _tied_scales(
    gain: mx.array, sway: mx.array, energy: mx.array, least: int
) -> tuple[mx.array, list[int]]:
    """√g, and the channels to leave alone: where g is not positive, or it sways the RMS most."""
    ratio = gain / mx.median(gain)
    sway = sway * (ratio - 1) ** 2
    fixed = ratio < 1e-3
    order = mx.argsort(-mx.where(fixed, mx.inf, sway))
    cheap = energy[order[: int(_KEPT_SHARE * len(gain))]].cumsum() <= _KEPT_ENERGY
    kept = order[: max(least, fixed.sum().item(), cheap.sum().item())]
    ratio[kept] = 1.0
    return ratio.sqrt(), kept.tolist()


def _basis(mean: mx.array, scales: mx.array, kept: list[int], biases: bool) -> Basis:
    """Keep some channels, and turn the head's mean row, often half its energy, to where it is free.

    That is all ones if group biases can absorb it, or else one channel, whose scale can.
    """
    channels = mx.arange(scales.size)
    axes = [(channels == channel) * 1.0 for channel in kept]
    mixed = mx.ones(scales.size) - sum(axes)
    home = mixed if biases else (channels == mixed.argmax()) * 1.0
    return Basis.of(scales, [*zip(axes, axes, strict=True), (mean * scales * mixed, home)])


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
    """The norm that made x."""
    return next((path for path, rows in normed.items() if among(x, rows)), None)


def _rewrite(network: Network, path: str, change: Callable[[mx.array], mx.array]) -> None:
    if path in network.layers:
        network.layers[path].change(change)
    else:
        network.update({f"{path}.weight": change(network.modules[path].weight)})
