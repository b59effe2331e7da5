"""What the converter's tests share. Models are run by stock mlx-lm, and compared in float64."""

import ctypes
import hashlib
import json

import mlx.core as mx
import mlx_lm
import numpy as np

from mlx_polar.calibration import sampler
from mlx_polar.checkpoint.checkpoint import Checkpoint

QUICK = {"num_samples": 8, "sequence_length": 64}
TOKENS = np.random.default_rng(7).integers(0, 256, (8, 48))


def prose(lines=400, seed=0):
    """Lines of made-up words in three scripts."""
    random = np.random.default_rng(seed)
    letters = list("etaoinshrdlucmfwyp" * 3 + "éñßжя日本")
    words = ["".join(random.choice(letters, random.integers(2, 8))) for _ in range(500)]
    return "".join(" ".join(random.choice(words, 8)) + ".\n" for _ in range(lines))


def own_text(folder):
    """Tokens that a model writes from a seed that no conversion here uses."""
    return sampler.write(Checkpoint(folder), (8, 64), 99, mx.bfloat16)


def stock_logits(folder, tokens=TOKENS, **options):
    model, _ = mlx_lm.load(str(folder), **options)
    model.set_dtype(mx.float32)
    return np.array(model(mx.array(tokens))).astype(np.float64)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def stock_kl(source, folder, tokens=TOKENS, **options):
    p = log_softmax(stock_logits(source, tokens))
    return (np.exp(p) * (p - log_softmax(stock_logits(folder, tokens, **options)))).sum(-1).mean()


def digests(folder):
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    return {str(f.relative_to(folder)): hashlib.sha256(f.read_bytes()).hexdigest() for f in files}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def weight_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def let_array_be_patched():
    """MLX marks the type of its arrays as immutable. CPython keeps a type's flags in word 21."""
    flags = ctypes.c_ulong.from_address(id(mx.array) + 21 * ctypes.sizeof(ctypes.c_void_p))
    assert flags.value == mx.array.__flags__
    flags.value &= ~(1 << 8)
