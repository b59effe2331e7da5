"""A folder's tensors under the names, and in the layout, that an mlx-lm model wants.

Each of mlx-lm's `sanitize` methods knows the layout of its model's first release. Fine-tunes come
in the others that transformers reads, so these steps go by the shapes that the model asks for.
"""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from ...errors import PolarError
from ...quant.chunks import Tensors

Shapes = dict[str, tuple[int, ...]]

_OUTER = r"(?:(?:model|language_model|text_model|transformer|backbone)\.)*"
HEAD = re.compile(_OUTER + r"(?:lm_head(?:\.linear)?|embed_out|output|head|ff_out)(?=\.q?weight)")
EMBEDDING = re.compile(
    _OUTER + r"(?:embed_tokens|embed_in|wte|(?:word_|tok_|token_)?embeddings?)(?=\.weight)"
)
_TOWER = re.compile(r"(model\.)?\w*(vision|visual|audio|projector)\w*\.")
_POOLER = re.compile(r"vision_tower\.vision_model\.head\.")
"""SigLIP's, which no language model reads."""
_BLOCK = re.compile(r"\.(\d+)\.")
_EXPERT = re.compile(r".*\.experts\.(\d+)\.(\w+)\.weight")
_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_RENAMED = {
    "gemma3n": {r"^model\.(?!language_model)": "model.language_model."},
    "gpt2": {r"^transformer\.": ""},
    "kimi_k25": {r"\.model\.blocks\.": ".model.layers."},
    "llama4": {r"^model\.(?!language_model)": "language_model.model."},
    "nanochat": {
        r"^model\.embed_tokens": "transformer.wte",
        r"^model\.layers": "transformer.h",
        r"self_attn\.([qkv])_proj": r"attn.c_\1",
        r"self_attn\.o_proj": "attn.c_proj",
        r"\.fc1\.": ".c_fc.",
        r"\.fc2\.": ".c_proj.",
    },
}
_ALIASES = {
    "attention_layer_norm": "input_layernorm",
    "feedforward_layer_norm": "post_attention_layernorm",
    "dense": "o_proj",
}
_BIASES = {
    "use_bias": r"(_proj|c_fc)\.bias",
    "attention_bias": r"(attn|attention)\.\w+\.bias",
    "lm_head_bias": r"lm_head\.bias",
}


def translate(
    weights: Tensors, model: nn.Module, config: dict, sanitize: Callable[[Tensors], Tensors]
) -> Tensors:
    """Lazily. `sanitize` is the model's own."""
    wanted = _shapes(model)
    if not (sees := any(map(_TOWER.match, wanted))):
        weights = {name: w for name, w in weights.items() if not _TOWER.match(name)}
    renames = {} if sees else _RENAMED.get(config["model_type"], {})
    if all(name.startswith("language_model.") for name in wanted):
        renames = renames | {
            r"^model\.language_model\.": "language_model.model.",
            r"^lm_head\.": "language_model.lm_head.",
        }
    if any(name.startswith("vision_tower.vision_model.") for name in wanted):
        # transformers 5 dropped this level of SigLIP and CLIP.
        renames = {r"^(model\.)?vision_tower\.(?!vision_model)": r"\1vision_tower.vision_model."}
    for old, new in renames.items():
        weights = {re.sub(old, new, name): w for name, w in weights.items()}
    weights = sanitize(_split_fused_experts(weights, wanted, config["model_type"]))
    weights = {n: w for n, w in weights.items() if n in wanted or not _POOLER.match(n)}
    wanted = _shapes(model)  # Gemma's `sanitize` removes a head that it does not find.
    weights = _match_head(_move_strays(_stack_experts(weights, wanted), wanted), wanted)
    return _add_zeros(_resplit_convolutions(weights, wanted), wanted, config)


def find(pattern: re.Pattern, names: Iterable[str]) -> str | None:
    """The first module path that `pattern` finds among tensor names."""
    return next((match[0] for match in map(pattern.match, names) if match), None)


def decode_fp8(weights: Tensors, names: Iterable[str], config: dict) -> Tensors:
    """Multiply out the named E4M3 tensors, which MLX reads as bytes, by their scales.

    A scale may cover a tensor, a row, or a block of the size that the config gives.
    """
    weights = dict(weights)
    settings = config.get("quantization_config") or {}
    groups = [group["weights"] for group in settings.get("config_groups", {}).values()]
    block = settings.get("weight_block_size") or (groups and groups[0].get("block_structure"))
    dtype = mx.float32 if config.get("dtype") == "float32" else mx.bfloat16
    for name in names:
        key = next((k for k in (f"{name}_scale_inv", f"{name}_scale") if k in weights), None)
        if key is None:
            raise PolarError(f"{name} is in FP8, but has no scale. Use the unquantized model.")
        weight, scale = mx.from_fp8(weights[name], mx.float32), weights.pop(key)
        # Bytes are powers of two (E8M0).
        scale = 2 ** (scale - 127.0) if scale.dtype == mx.uint8 else scale.astype(mx.float32)
        scale = scale.reshape(*scale.shape, *[1] * (weight.ndim - scale.ndim))
        for axis in (-2, -1):
            size, count = weight.shape[axis], scale.shape[axis]
            if count not in (1, size):
                step = block[axis] if block else size // count
                if -(-size // step) != count:
                    raise PolarError(f"{key} has shape {scale.shape}, which does not fit {name}.")
                scale = mx.take(scale, mx.arange(size) // step, axis)
        weights[name] = (weight * scale).astype(dtype)
    unused = ("activation_scale", "input_scale", "k_scale", "v_scale")
    return {name: w for name, w in weights.items() if not name.endswith(unused)}


def _shapes(model: nn.Module) -> Shapes:
    return {name: w.shape for name, w in tree_flatten(model.parameters())}


def _block(name: str) -> str | None:
    return (match := _BLOCK.search(name)) and match[1]


def _stacks(wanted: Shapes) -> dict[tuple[str | None, str], str]:
    """The name of each stack of experts, by its block and its projection."""
    return {
        (_block(name), name.split(".")[-2]): name
        for name, shape in wanted.items()
        if len(shape) == 3 and name.endswith("_proj.weight")
    }


def _split_fused_experts(weights: Tensors, wanted: Shapes, model_type: str) -> Tensors:
    """`gate_up_proj` and `down_proj` hold all experts, as (experts, rows, n) or transposed."""
    weights, stacks = dict(weights), _stacks(wanted)
    for name in [name for name in weights if name.endswith("experts.gate_up_proj")]:
        targets = [stacks.get((_block(name), f"{part}_proj")) for part in ("gate", "up", "down")]
        stem = name.removesuffix("gate_up_proj")
        if not (targets[2] and all(targets)) or "mtp" in name:
            continue
        both, down = weights.pop(name), weights.pop(f"{stem}down_proj")
        _, width, inner = wanted[targets[2]]
        if (both.shape[1:], down.shape[1:]) != ((2 * inner, width), (width, inner)):
            both, down = both.swapaxes(1, 2), down.swapaxes(1, 2)
        if model_type == "gpt_oss":  # Its own `sanitize` parts the interleaved rows.
            weights |= {f"{name}.weight": both, f"{stem}down_proj.weight": down}
        else:
            weights |= dict(zip(map(str, targets), [*mx.split(both, 2, 1), down], strict=True))
    return weights


def _stack_experts(weights: Tensors, wanted: Shapes) -> Tensors:
    """A tensor for each expert."""
    weights, stacks = dict(weights), _stacks(wanted)
    found: dict[str, dict[int, mx.array]] = defaultdict(dict)
    for match in filter(None, map(_EXPERT.fullmatch, weights.keys() - wanted.keys())):
        target = stacks.get((_block(match[0]), _PROJECTIONS.get(match[2], match[2])))
        if target and target not in weights:
            found[target][int(match[1])] = weights.pop(match[0])
    return weights | {
        name: mx.stack([experts[n] for n in sorted(experts)]) for name, experts in found.items()
    }


def _move_strays(weights: Tensors, wanted: Shapes) -> Tensors:
    """A tensor under another name or parent in its block, as `mlp` for `block_sparse_moe`."""

    def places(shapes: Shapes) -> dict[tuple, str]:
        found = defaultdict(list)
        for name, shape in shapes.items():
            ending = [_ALIASES.get(part, part) for part in name.split(".")[-2:]]
            found[_block(name), *ending, shape].append(name)
        return {place: names[0] for place, names in found.items() if place[0] and len(names) == 1}

    strays = places({name: w.shape for name, w in weights.items() if name not in wanted})
    missing = places({name: shape for name, shape in wanted.items() if name not in weights})
    moves = {strays[place]: missing[place] for place in strays.keys() & missing.keys()}
    return {moves.get(name, name): w for name, w in weights.items()}


def _match_head(weights: Tensors, wanted: Shapes) -> Tensors:
    """Drop the head or copy it from the embedding, for architectures that ignore the tie."""
    head, given = find(HEAD, wanted), find(HEAD, weights)
    if given and not head:
        return {name: w for name, w in weights.items() if not name.startswith(f"{given}.")}
    if given and head:
        return {re.sub(f"^{given}(?=\\.)", head, name): w for name, w in weights.items()}
    if head and (embedding := find(EMBEDDING, weights)):
        names = [name for name in weights if name.startswith(f"{embedding}.")]
        return weights | {head + name.removeprefix(embedding): weights[name] for name in names}
    return weights


def _resplit_convolutions(weights: Tensors, wanted: Shapes) -> Tensors:
    """transformers joins the convolutions of q, k and v, and saves them in equal thirds."""
    weights = dict(weights)
    for name in [name for name in wanted if name.endswith(".q_conv1d.weight")]:
        names = [name.replace("q_conv1d", f"{part}_conv1d") for part in "qkv"]
        if weights.keys() >= {*names} and weights[name].shape != wanted[name]:
            q, k, _ = (wanted[part][0] for part in names)
            parts = mx.split(mx.concatenate([weights[part] for part in names]), [q, q + k])
            weights |= dict(zip(names, parts, strict=True))
    return weights


def _add_zeros(weights: Tensors, wanted: Shapes, config: dict) -> Tensors:
    """mlx-lm has biases that a config can turn off, and Gemma 3n's unused keys and values."""
    text = config | (config.get("text_config") or {})
    patterns = [pattern for key, pattern in _BIASES.items() if text.get(key) is False]
    if config["model_type"] == "gemma3n":
        depth = text["num_hidden_layers"]
        sharing = range(depth - text["num_kv_shared_layers"], depth)
        patterns += [rf"\.{block}\.self_attn\.[kv]_" for block in sharing]
    absent = [n for n in wanted.keys() - weights.keys() if any(re.search(p, n) for p in patterns)]
    floats = (w.dtype for w in weights.values() if mx.issubdtype(w.dtype, mx.floating))
    dtype = statistics.mode(floats) if absent else None
    return weights | {name: mx.zeros(wanted[name], dtype) for name in absent}
