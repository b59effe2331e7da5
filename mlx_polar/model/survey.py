"""Short passes that learn a model's wiring and prove that it can run a block at a time."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from ..errors import PolarError
from .blocks import BlockInputs, enter, refill, run_block, stream_of
from .intercept import intercept
from .network import Network, arrays_in
from .rotation import Roles, Rotation
from .vision import towers
from .wiring import Probe, Stage, agree


@dataclass(frozen=True)
class Survey:
    """What calibration needs to know of a model."""

    head: str
    outputs: list[Any]
    """A specimen of each block's output."""
    stages: list[list[Stage]]
    """By block. A last list, for what follows the blocks, holds the head unless it is tied."""
    rotation: Rotation | None

    @property
    def last(self) -> list[str]:
        """The layers that are quantized after the blocks."""
        return [path for stage in self.stages[-1] for path in stage.layers]

    def without_last_fold(self) -> Survey:
        """The same, leaving the last norm's output as it is."""
        return replace(self, stages=[*self.stages[:-1], [Stage(s.layers) for s in self.stages[-1]]])

    def with_early_head(self) -> Survey:
        """The same, with the head quantized before the blocks even if it is not tied."""
        return replace(self, stages=[*self.stages[:-1], []])

    @property
    def width(self) -> int:
        return stream_of(self.outputs[0]).shape[-1]


def surveyed(open_network: Callable[[], Network], tokens: mx.array, biases: bool = True) -> Survey:
    """Probe a model with a few tokens (batch, length), or refuse it by name.

    `biases` is for the rotation: whether the format has one for each group.
    """
    network = open_network()
    refusal = PolarError(
        f"{network.name} does not simply run its blocks in turn, which calibration needs. "
        "Use --method rtn or --method polarquant."
    )
    if [path for path in network.route if path not in network.layers] != network.blocks:
        raise refusal
    outputs, hidden = _run_whole(open_network, tokens)
    if network.shares_caches and not agree(open_network().forward(tokens), hidden):
        raise refusal
    try:
        return _probe(network, tokens, outputs, hidden, biases)
    except (_Unlike, ValueError, TypeError, IndexError, AttributeError) as error:
        # The model's own code may raise anything when its blocks answer from memory.
        raise refusal from error


class _Unlike(Exception):
    """Block by block, the model computes something else than in one pass."""


def _probe(
    network: Network, tokens: mx.array, outputs: list[Any], hidden: mx.array, biases: bool
) -> Survey:
    head = network.head
    if not all(isinstance(x, mx.array | int | float | None) for _, x in tree_flatten(outputs)):
        raise _Unlike

    def output(index: int) -> Any:
        """Older blocks answer with the latest stream, as they will during calibration."""
        return refill(outputs[index], [latest, *arrays_in(outputs[index])[1:]])

    inputs = BlockInputs(tokens, enter(network, tokens), output)
    mx.eval(inputs.entry)
    entered = network.release_entry(inputs.entry, but=head)
    known: dict[tuple, tuple[str, list[Stage]]] = {}
    wiring: list[list[Stage]] = []
    roles = Roles(network, entered)
    for index, path in enumerate(network.blocks):
        network.load(path)
        run = functools.partial(run_block, network, index, inputs)
        probe = Probe(network, network.modules_in(path), run)
        if not all(map(agree, arrays_in(probe.output), arrays_in(outputs[index]), strict=True)):
            raise _Unlike
        # Blocks of one build share the search for folds, but each is put to the test.
        build = tuple((call.path.removeprefix(path), call.input.shape) for call in probe.calls)
        first, stages = known.get(build, (path, []))
        wiring.append(probe.stages([stage.moved(first, path) for stage in stages]))
        known[build] = path, wiring[-1]
        roles.add(probe.calls)
        latest = copy.copy(stream_of(probe.output))
        network.release(path, parameters=False)

    # With the head as the identity, the rest of the model can be probed without its logits.
    inner = tuple(f"{path}." for path in network.blocks)
    rest = {p: m for p, m in network.modules.items() if p and not f"{p}.".startswith(inner)}
    rest = {p: m for p, m in rest.items() if p.split(".")[0] not in towers(network.model)}
    rest = {p: m for p, m in rest.items() if p == head or p not in entered}
    with intercept([(network.layers[head], lambda call, x: x)]):
        run = functools.partial(run_block, network, len(network.blocks), inputs)
        probe = Probe(network, rest, run)
        wiring.append([Stage((head,), fold=s.fold) for s in probe.stages() if head in s.layers])
    if not agree(probe.calls[-1].input, hidden):
        raise _Unlike
    roles.add(probe.calls)
    return Survey(head, outputs, wiring, roles.rotation(biases))


def _run_whole(open_network: Callable[[], Network], tokens: mx.array) -> tuple[list[Any], mx.array]:
    """Check every weight, and give each block's output and the head's input."""
    network = open_network()
    network.check_finite(network.outer_tensors)
    for path in [*network.outer_layers, *network.tower_layers]:
        network.check_finite([path])
        network.release(path)
    network, outputs = open_network(), []

    def keep(index: int, output: Any) -> None:
        network.check_finite(network.tensors_in(network.blocks[index]))
        outputs.append(refill(output, arrays_in(output)))

    hidden = network.forward(tokens, keep, cached=False)
    if not mx.isfinite(hidden).all():
        raise PolarError(f"This {network.name} model's activations are not finite.")
    return outputs, hidden
