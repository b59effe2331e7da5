"""How much memory a model's weights and caches take, from shapes alone."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache


def cache_bytes(model: nn.Module, tokens: int) -> int:
    """The size of the model's cache after `tokens` tokens."""
    cache = make_prompt_cache(model)
    model(mx.array([[0]]), cache=cache)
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
