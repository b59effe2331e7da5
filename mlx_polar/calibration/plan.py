"""Which grids each layer may get, by the options and the model's own wishes."""

import fnmatch
import math
import re
from collections.abc import Mapping, Sequence

import mlx.core as mx

from ..errors import PolarError
from ..model.network import Network
from ..options import BITS, GROUP_SIZES, Options
from ..progress import gigabytes
from ..quant.grids import Affine, Grid, Mxfp4, Polar
from ..quant.hadamard import block_size

Plan = Mapping[str, Grid]
"""A layer that is not in it stays unquantized."""

_LARGEST_POLAR_GROUP = 256
_MLP = re.compile(r"mlp|feed_?forward|ffn|moe|expert")
_OUTPUT = re.compile(r"\.(down_proj|o_proj|out_proj|c_proj|w2|wo|fc2|dense|dense_4h_to_h)$")


def choices(network: Network, options: Options, dtype: mx.Dtype) -> dict[str, list[Grid]]:
    """One grid a layer, or with a size target all that it may have."""
    if options.format == "dense":
        return {}
    pins, vocabulary = _pins(network, options), _vocabulary_layers(network)
    result: dict[str, list[Grid]] = {}
    for path, layer in network.layers.items():
        rule, width = network.rules[path], layer.shape[-1]
        if width % 32 or not (rule or path in pins):
            continue
        own = rule if isinstance(rule, dict) else {}
        bits = pins.get(path) or own.get("bits") or (path in vocabulary and options.embed_bits)
        if not bits and options.recipe:
            bits = _mixed_bits(path, network, vocabulary)
        stock = options.format == "affine" and not options.sized
        if layer.mxfp4 and stock and (bits or options.bits) >= 4:
            result[path] = [Mxfp4(4, 32, dtype)]
            continue
        if options.format == "polar":
            sizes = [n for n in range(32, _LARGEST_POLAR_GROUP + 1, 32) if width % n == 0]
            fixed = block_size(width, options.group_size)
        else:
            sizes = [n for n in GROUP_SIZES if width % n == 0]
            fixed = block_size(width, own.get("group_size") or options.group_size)
        result[path] = [
            Polar(b, size) if options.format == "polar" else Affine(b, size, dtype)
            for b in ([bits] if bits else BITS if options.sized else [options.bits])
            for size in (sizes if options.sized and not own else [fixed])
        ]
    if not result:
        raise PolarError(f"No layer of this {network.name} has a width that 32 divides.")
    return result


def _pins(network: Network, options: Options) -> dict[str, int]:
    """A pattern is a glob for a layer's path or any run of its parts. The last match wins."""
    pins: dict[str, int] = {}
    for pattern, bits in options.layer_bits.items():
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
    outer = {path: network.layers[path] for path in network.outer}
    heights = {layer.shape[0] for layer in outer.values() if layer.is_embedding}
    return {path for path, layer in outer.items() if layer.shape[0] in heights}


def _mixed_bits(path: str, network: Network, vocabulary: set[str]) -> int:
    """PolarQuant's mixed widths. A tied embedding is the head too, and gets the head's."""
    if path in vocabulary:
        untied = not all(network.layers[other].is_embedding for other in vocabulary)
        return 5 if untied and network.layers[path].is_embedding else 6
    return (3 if _MLP.search(path) else 5) + bool(_OUTPUT.search(path))


def layer_bytes(network: Network, path: str, grid: Grid | None, dtype: mx.Dtype) -> int:
    """At most what a layer's weight takes on disk, with its entries in the file's header."""
    shape = network.layers[path].shape
    if grid is None:
        return math.prod(shape) * dtype.size + _entry_bytes(path)
    stored_scales = 2 * shape[-1] if isinstance(grid, Polar) else 0
    return grid.nbytes(shape) + stored_scales + 3 * _entry_bytes(path)


def total_bytes(network: Network, plan: Plan, dtype: mx.Dtype) -> int:
    """At most the size of the checkpoint's weight files."""
    others = sum(
        tensor.size * network.stored_dtype(name, dtype).size + _entry_bytes(name)
        for name, tensor in network.parameters().items()
    )
    return others + sum(layer_bytes(network, p, plan.get(p), dtype) for p in network.layers)


def smallest(network: Network, choices: Mapping[str, Sequence[Grid]]) -> Plan:
    return {
        path: min(grids, key=lambda grid: grid.nbytes(network.layers[path].shape))
        for path, grids in choices.items()
    }


def size_limit(network: Network, options: Options) -> int:
    """A size target in bytes."""
    return int(options.max_size or (options.target_bpw or 0) * network.size / 8)


def expected_bytes(network: Network, options: Options, dtype: mx.Dtype) -> int:
    """About the output's size. A target that no plan meets is refused."""
    least = total_bytes(network, smallest(network, choices(network, options, dtype)), dtype)
    if not options.sized:
        return least
    if size_limit(network, options) < least:
        bpw = math.ceil(800 * least / network.size) / 100
        raise PolarError(
            f"No plan meets that size. The smallest possible is {least:,} bytes "
            f"({gigabytes(least)}), or {bpw} bits per weight."
        )
    return min(size_limit(network, options), int(1.2 * network.size) + least)


def _entry_bytes(name: str) -> int:
    return len(name) + 88
