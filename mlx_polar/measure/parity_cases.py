"""The computations that `parity` runs, in MLX and again in float64 NumPy.

Rounding turns a last-bit difference into another code, so those cases compare each row's error
rather than the codes, and have looser tolerances.
"""

import json
import logging
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models import llama
from tokenizers import Tokenizer, models, pre_tokenizers

from ..calibration.openings import DOCUMENTS, QUESTIONS
from ..checkpoint.checkpoint import Checkpoint
from ..conversion.convert import convert
from ..model.scoring import score
from ..progress import log
from ..quant import hadamard, lloyd_max, trellis
from ..quant.gptq import factorize, round_weight
from ..quant.grids.affine import Affine
from ..quant.grids.lloyd_max import LloydMax
from ..quant.linalg import ridge

TOLERANCES = {
    "rotation": 1e-5,
    "affine grid": 1e-3,
    "polar grid": 1e-3,
    "trellis": 1e-3,
    "ridge": 1e-3,
    "solver": 0.02,
    "conversion": 0.15,
}
_SIZE, _TOP, _DAMPING, _TRELLIS_BITS = 64, 15, 0.05, 3
_CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "rms_norm_eps": 1e-5,
    "vocab_size": 256,
    "tie_word_embeddings": False,
}


def run(folder: Path) -> dict[str, np.ndarray]:
    """Every case, on the current device."""
    weight, hessian = (mx.array(x, mx.float32) for x in _inputs())
    affine, polar = Affine(4, _SIZE, mx.float32), LloydMax(4, _SIZE)
    solved = round_weight(weight[None], factorize(hessian[None], _SIZE, _DAMPING), affine, 1)
    error = affine.dequantize(solved)[0] - weight
    values = trellis.codebook(_TRELLIS_BITS)
    results = {
        "rotation": hadamard.rotate(weight, _SIZE)[:8],
        "affine grid": (affine.dequantize(affine.nearest(weight)) - weight).square().sum(-1),
        "polar grid": (polar.dequantize(polar.nearest(weight)) - weight).square().sum(-1),
        "trellis": (values[trellis.search(weight, values, _TRELLIS_BITS)] - weight).square().sum(0),
        "ridge": ridge(weight[:8], hessian, _DAMPING),
        "solver": (error @ hessian * error).sum(-1),
        "conversion": mx.array([_conversion(folder)]),
    }
    return {name: np.array(value).astype(np.float64) for name, value in results.items()}


def exact(folder: Path) -> dict[str, np.ndarray]:
    """The same in float64. The conversion's is the KL of the checkpoint that `run` left."""
    weight, hessian = _inputs()
    matrix = np.ones((1, 1))
    while len(matrix) < _SIZE:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]]) / np.sqrt(2)
    groups = weight.reshape(len(weight), -1, _SIZE)
    turned, levels = groups @ matrix, np.array(lloyd_max.codebook(4), np.float64)
    rms = np.linalg.norm(turned, axis=-1, keepdims=True).astype(np.float16) / np.float64(8)
    errors = np.abs(turned[..., None] - levels * rms[..., None]).min(-1)
    damped = hessian + _DAMPING * hessian.diagonal().mean() * np.eye(len(hessian))
    error = gptq(weight, damped) - weight
    return {
        "rotation": turned.reshape(weight.shape)[:8],
        "affine grid": ((_stock_rounding(groups) - groups) ** 2).sum((1, 2)),
        "polar grid": (errors**2).sum((1, 2)),
        "trellis": _ring_errors(weight),
        "ridge": weight[:8] @ np.linalg.inv(damped),
        "solver": (error @ hessian * error).sum(-1),
        "conversion": np.array([_stock_kl(folder)]),
    }


def gptq(weight: np.ndarray, damped: np.ndarray) -> np.ndarray:
    """The textbook solver at 4 bits, a column at a time, with our order and range search."""
    diagonal = damped.diagonal().reshape(-1, _SIZE)
    ranked = np.argsort(-diagonal.sum(1))
    order = np.concatenate([np.argsort(-diagonal[group]) + group * _SIZE for group in ranked])
    upper = np.linalg.cholesky(np.linalg.inv(damped[np.ix_(order, order)])).T
    rest, result = weight[:, order].copy(), np.zeros_like(weight)
    for j, column in enumerate(order):
        if j % _SIZE == 0:
            low, step = _range(rest[:, j : j + _SIZE], upper.diagonal()[j : j + _SIZE] ** -2)
        result[:, column] = np.clip(np.round((rest[:, j] - low) / step), 0, _TOP) * step + low
        rest[:, j:] -= np.outer(rest[:, j] - result[:, column], upper[j, j:] / upper[j, j])
    return result


def _range(group: np.ndarray, costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    moves = np.array(np.meshgrid(*[[0.1, 0.4, 0.7]] * 2)).reshape(2, -1, 1)
    whole = np.ptp(group, axis=1) / _TOP
    low, step = group.min(1) + moves[0] * whole, whole * (1 - moves.sum(0) / _TOP)
    z = (group - low[..., None]) / step[..., None]
    best = ((z - np.clip(np.round(z), 0, _TOP)) ** 2 @ costs * step**2).argmin(0)
    return low[best, range(len(group))], step[best, range(len(group))]


def _ring_errors(rings: np.ndarray) -> np.ndarray:
    """Each column's least squared error, by Viterbi's algorithm with every survivor's seam."""
    values = np.array(trellis.codebook(_TRELLIS_BITS), np.float64)
    states, each, half = values.size >> _TRELLIS_BITS, np.arange(rings.shape[1]), len(rings) // 2
    leaves = np.arange(values.size).reshape(states, -1) % states

    def step(costs: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        totals = costs[leaves] + (x - values.reshape(states, -1, 1)) ** 2
        return totals.min(1), np.take_along_axis(leaves, totals.argmin(1), 1)

    costs = np.zeros((states, len(each)))
    for x in rings[half:]:
        costs, _ = step(costs, x)
    seams = np.indices(costs.shape)[0]
    for x in rings[:half]:
        costs, before = step(costs, x)
        seams = seams[before, each]
    seam = seams[costs.argmin(0), each]
    costs = np.where(np.arange(states)[:, None] == seam, 0, np.inf)
    for x in rings:
        costs, _ = step(costs, x)
    return costs[seam, each]


def _stock_rounding(groups: np.ndarray) -> np.ndarray:
    """MLX starts its levels at the end of larger size, and stretches them to include zero."""
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    edge = np.where(-low > high, low, high)
    step = -edge / np.round(np.abs(edge) / ((high - low) / _TOP))
    return np.clip(np.round((groups - edge) / step), 0, _TOP) * step + edge


def _inputs() -> tuple[np.ndarray, np.ndarray]:
    """Weights (64, 192) and a Hessian of correlated inputs. `RandomState`'s stream is frozen."""
    random = np.random.RandomState(0)
    x = random.randn(768, 192) @ (np.eye(192) + 0.2 * random.randn(192, 192))
    x *= np.exp(0.5 * random.randn(192))
    weight, hessian = random.randn(64, 192).astype(np.float32), (x.T @ x).astype(np.float32)
    return weight.astype(np.float64), hessian.astype(np.float64)


def _conversion(folder: Path) -> float:
    """Convert a tiny random Llama, and give the result's KL."""
    (source := folder / "source").mkdir(parents=True)
    random = np.random.RandomState(0)
    shapes = sorted(tree_flatten(llama.Model(llama.ModelArgs.from_dict(_CONFIG)).parameters()))
    weights = {
        name: mx.array(random.randn(*x.shape) / 8 + (x.ndim == 1), mx.float32) for name, x in shapes
    }
    mx.save_safetensors(source / "model.safetensors", weights)
    (source / "config.json").write_text(json.dumps(_CONFIG))
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.save(str(source / "tokenizer.json"))
    (folder / "text").write_text("\n".join(DOCUMENTS + QUESTIONS), "utf-8")

    level = log.level
    try:
        log.setLevel(logging.WARNING)
        convert(source, folder / "result", calibration=folder / "text", sequence_length=64)
    finally:
        log.setLevel(level)
    pair = Checkpoint(folder / "result").network, Checkpoint(source).network
    return float(score([pair[0]], pair[1], _tokens())[0].kl.mean())


def _stock_kl(folder: Path) -> float:
    """From the logits of mlx-lm's own layers on the CPU."""
    with mx.stream(mx.cpu):
        logits = [Checkpoint(folder / name).model()(_tokens()) for name in ("source", "result")]
        p, q = (np.array(x[:, :-1]).astype(np.float64) for x in logits)
    p, q = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in (p, q))
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def _tokens() -> mx.array:
    return mx.array(np.random.RandomState(1).randint(0, 256, (16, 64)), mx.int32)
