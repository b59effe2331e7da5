"""Which grids each layer may get, by the options and the model's own wishes."""

import fnmatch
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import mlx.core as mx

from ..errors import PolarError
from ..formats.format import Format
from ..model.layers import Kept
from ..model.network import Network
from ..model.sizes import nbytes
from ..model.vision import copies
from ..options import BITS, Options
from ..progress import gigabytes
from ..quant.grids.grid import Grid

_NEGLIGIBLE = 0.005
"""A layer of up to this share of a block."""
_MLP = re.compile(r"mlp|feed_?forward|ffn|moe|expert")
_OUTPUT = re.compile(r"\.(down_proj|o_proj|out_proj|c_proj|w2|wo|fc2|dense|dense_4h_to_h)$")


@dataclass(frozen=True)
class Plan:
    """How each layer is stored. One that is in neither table stays in floats."""

    grids: Mapping[str, Grid]
    kept: Mapping[str, Kept]


class Choices:
    """One grid for each layer, or with a size target all that it may have, and their sizes."""

    def __init__(
        self,
        network: Network,
        options: Options,
        format: Format,
        dtype: mx.Dtype,
        fixed: Mapping[str, Grid],
    ):
        """`fixed` grids are not chosen here: a rounded tower's, or the source's own."""
        self.fixed = fixed
        self.towers = {path: fixed[path] for path in fixed.keys() & network.tower_layers}
        self.network, self.options, self.format, self.dtype = network, options, format, dtype
        self.grids: dict[str, list[Grid]] = {}
        self.kept: dict[str, Kept] = {}
        self.wished = 0
        """The bits that the model's own wishes add to `--bits`."""
        pins, vocabulary = _pins(network, options), _vocabulary_layers(network)
        usual = (
            options.group_size or options.algorithm.group_size or format.default_group_size(options)
        )
        for path, layer in network.layers.items():
            rule, width = network.rules[path], layer.shape[-1]
            if path in fixed:
                self.grids[path] = [fixed[path]]
            if (
                width % 32
                or not (rule or path in pins)
                or path in fixed
                or path in network.tower_layers
            ):
                continue
            own = rule if isinstance(rule, dict) else {}
            if options.sized and layer.size > _NEGLIGIBLE * network.size / len(network.blocks):
                own = {}  # Measurement outranks the model's wish, but for routers and their like.
            elif own and not options.sized and path not in pins:
                self.wished += layer.size * (
                    own.get("bits", options.uniform_bits) - options.uniform_bits
                )
            bits = pins.get(path) or own.get("bits") or (path in vocabulary and options.embed_bits)
            if not bits and options.recipe:
                bits = _mixed_bits(path, network, vocabulary)
            widths = [bits] if bits else BITS if options.sized else [options.uniform_bits]
            size = (
                None
                if options.sized and not own
                else format.stock and own.get("group_size") or usual
            )
            if layer.kept and format.stock and not options.sized and widths[0] >= 4:
                self.kept[path] = layer.kept
            elif grids := format.grids(width, widths, size, dtype, options.algorithm.gptq):
                self.grids[path] = grids
        if not self.grids and format.grids(32, BITS, 32, dtype):
            raise PolarError(f"No layer of this {network.name} has a width that 32 divides.")

    @property
    def smallest(self) -> Plan:
        least = {p: min(g, key=lambda grid: self.size(p, grid)) for p, g in self.grids.items()}
        return Plan(least, self.kept)

    @property
    def limit(self) -> int:
        """The size target in bytes."""
        return int(self.options.max_bytes or (self.options.target_bpw or 0) * self.network.size / 8)

    def size(self, path: str, grid: Grid | None) -> int:
        """At most what a layer's weight takes on disk, with its entries in the file's header."""
        return self._once(path, grid) * (1 + (path in copies(self.network.model)))

    def _once(self, path: str, grid: Grid | None) -> int:
        shape = self.network.layers[path].shape
        if path in self.kept:
            return nbytes(self.kept[path].tensors) + 3 * _entry_bytes(path)
        if grid is None:
            return math.prod(shape) * self.dtype.size + _entry_bytes(path)
        return (
            grid.nbytes(shape) + 2 * shape[-1] * self.format.stores_scales + 3 * _entry_bytes(path)
        )

    def total(self, plan: Plan) -> int:
        """At most the size of the checkpoint's weight files."""
        others = sum(
            tensor.size * self.network.stored_dtype(name, self.dtype).size + _entry_bytes(name)
            for name, tensor in self.network.parameters().items()
        )
        return others + sum(self.size(path, plan.grids.get(path)) for path in self.network.layers)

    def expected_bytes(self) -> int:
        """About the output's size. A target that no plan meets is refused."""
        least = self.total(self.smallest)
        if self.options.sized and self.limit < least:
            bpw = math.ceil(800 * least / self.network.size) / 100
            raise PolarError(
                f"No plan meets that size. The smallest possible is {least:,} bytes "
                f"({gigabytes(least)}), or {bpw} bits per weight."
            )
        return max(least, min(self.limit, int(1.2 * self.network.size) + least))


def _pins(network: Network, options: Options) -> dict[str, int]:
    """A pattern is a glob for a layer's path or any run of its parts. The last match wins."""
    pins: dict[str, int] = {}
    for pattern, bits in (options.layer_bits or {}).items():
        found = [path for path in network.layers if fnmatch.fnmatch(f".{path}.", f"*.{pattern}.*")]
        if not found:
            example = network.layers_in(network.blocks[0])[-1]
            raise PolarError(
                f"--layer-bits {pattern!r} matches no layer. Paths look like {example}."
            )
        pins |= dict.fromkeys(found, bits)
    return pins


def _vocabulary_layers(network: Network) -> set[str]:
    """The embeddings and the head."""
    outer = {path: network.layers[path] for path in network.outer_layers}
    heights = {layer.shape[0] for layer in outer.values() if layer.is_embedding}
    return {path for path, layer in outer.items() if layer.shape[0] in heights}


def _mixed_bits(path: str, network: Network, vocabulary: set[str]) -> int:
    """PolarQuant's mixed widths. A tied embedding is the head too, and gets the head's."""
    if path in vocabulary:
        untied = not all(network.layers[other].is_embedding for other in vocabulary)
        return 5 if untied and network.layers[path].is_embedding else 6
    return (3 if _MLP.search(path) else 5) + bool(_OUTPUT.search(path))


def _entry_bytes(name: str) -> int:
    return len(name) + 88
