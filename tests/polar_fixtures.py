"""Small checkpoints for the loader's tests, made without the converter."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_polar.checkpoint.loader import open_model
from mlx_polar.formats.polar import specification
from mlx_polar.formats.polar.layers import packed_class
from mlx_polar.quant import polar

VERSION_1 = Path(__file__).parent / "data" / "polar-v1"
VERSION_2 = VERSION_1.with_name("polar-v2")
TOKENS = mx.array([[256, 72, 101, 108, 108, 111]])


def encode(weight: mx.array, group_size: int, bits: int, scaled: bool) -> dict[str, mx.array]:
    """The tensors of one Polar layer, if `scaled` with channel scales of both signs."""
    width = weight.shape[-1]
    scales = (mx.linspace(0.5, 2, width) * mx.sign(mx.arange(width) % 3 - 0.5)).astype(mx.float16)
    words, norms = polar.quantize(weight * scales if scaled else weight, group_size, bits)
    return {"weight": words, "norms": norms} | ({"channel_scales": scales} if scaled else {})


def make_polar(source: Path, folder: Path, widths: tuple[int, ...] = (8,)) -> Path:
    """Write `source` as a Polar checkpoint. Layers take `widths` in turn; half are scaled."""
    model, config = open_model(source)
    weights, layers = dict(tree_flatten(model.parameters())), {}
    for path, module in sorted(model.named_modules()):
        if packed_class(module) and (width := module.weight.shape[-1]) % 32 == 0:
            bits, scaled = widths[len(layers) % len(widths)], len(layers) % 2 == 0
            group_size = 32 if width % 64 == 0 and scaled else width
            layers[path] = {"bits": bits, "group_size": group_size, "channel_scales": scaled}
            tensors = encode(module.weight, group_size, bits, scaled)
            weights |= {f"{path}.{name}": tensor for name, tensor in tensors.items()}
    shutil.copytree(source, folder)
    mx.save_safetensors(folder / "model.safetensors", weights, {"format": "mlx"})
    own = {"version": 1, "layers": layers, "checksums": specification.checksums(folder)}
    config |= {"model_file": specification.MODEL_FILE_NAME, "polar": own}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    (folder / specification.MODEL_FILE_NAME).write_text(specification.MODEL_FILE_TEXT)
    return folder


def edit_config(folder: Path, change) -> None:
    """Apply `change` to the config in place."""
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_weights(folder: Path, change) -> None:
    """Apply `change` to the dictionary of tensors in place."""
    weights = mx.load(folder / "model.safetensors")
    change(weights)
    mx.eval(weights)
    mx.save_safetensors(folder / "model.safetensors", weights)


def error(actual: mx.array, expected: mx.array) -> float:
    """The norm of the difference over the norm of `expected`."""
    assert actual.shape == expected.shape
    expected = expected.astype(mx.float32)
    return (mx.linalg.norm(actual - expected) / mx.linalg.norm(expected)).item()
