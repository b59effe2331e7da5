"""How much memory a model's weights, caches and activations take, from shapes alone."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from .intercept import replaced
from .network import Network, sketch

_PROMPT_STEP = 2048
"""mlx-lm feeds a prompt this many tokens at a time."""


def cache_bytes(model: nn.Module, tokens: int) -> int:
    """The size of the model's cache after `tokens` tokens."""
    sketch(model, type(model).__module__, cache=(cache := make_prompt_cache(model)))
    total = 0
    for part in (part for layer in cache for part in getattr(layer, "caches", [layer])):
        size = nbytes(part.state)
        # Keys and values grow up to their window, if any; a recurrent state does not grow.
        if isinstance(keys := getattr(part, "keys", None), mx.array):
            size = size * min(tokens, getattr(part, "max_size", tokens)) // keys.shape[-2]
        total += size
    return total


def nbytes(tree: Any) -> int:
    return sum(leaf.nbytes for _, leaf in tree_flatten(tree) if isinstance(leaf, mx.array))


def working_bytes(model: nn.Module, context: int) -> int:
    """About the activations of one step of a prompt, in 16 bits. It uses the model up."""
    tokens, network = min(context, _PROMPT_STEP), Network(model)
    layers = [network.layers[path] for block in network.blocks for path in network.layers_in(block)]
    # Gate, up, their product and its input are alive together.
    widest = max(x.active // min(x.shape[-2:]) for x in layers)
    return 2 * tokens * 4 * widest + 2 * tokens * context * unfused_heads(network)


def unfused_heads(network: Network) -> int:
    """The most heads of one block whose scores Metal writes out: it fuses only some widths."""
    found = [0]

    def attention(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
        found.append(q.shape[1] * (q.shape[-1] not in (64, 80, 128) or q.shape[-1] != v.shape[-1]))
        return mx.zeros((*q.shape[:-1], v.shape[-1]), q.dtype)

    with replaced([(mx.fast, "scaled_dot_product_attention", attention)]):
        sketch(network.model, network.name, length=2)
    return max(found)


def running_bytes(model: nn.Module, context: int) -> int:
    """What generation needs beside the weights. It uses the model up."""
    return cache_bytes(model, context) + working_bytes(model, context)
