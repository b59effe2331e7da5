"""The format against references that share no code with it."""

import base64
import json
import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import scipy
from mlx_lm.models import llama
from polar_fixtures import TOKENS, VERSION_1, VERSION_2, edit_config, edit_weights
from safetensors.numpy import load_file

from mlx_polar import PolarError, load
from mlx_polar.formats import FORMATS
from mlx_polar.options import BITS
from mlx_polar.quant.hadamard import rotate
from mlx_polar.quant.lloyd_max import codebook
from mlx_polar.quant.packing import pack, unpack

# J. Max, "Quantizing for minimum distortion" (1960), table I: the positive output levels.
MAX_LEVELS = {
    1: [0.7980],
    2: [0.4528, 1.510],
    3: [0.2451, 0.7560, 1.344, 2.152],
    4: [0.1284, 0.3881, 0.6568, 0.9424, 1.256, 1.618, 2.069, 2.733],
}
UP = "model.layers.0.mlp.up_proj"
VERSIONS = pytest.mark.parametrize("folder", [VERSION_1, VERSION_2], ids=["1", "2"])
LOADERS = pytest.mark.parametrize(
    "loader", [load, lambda path: mlx_lm.load(path, trust_remote_code=True)], ids=["ours", "stock"]
)


def rotation(size):
    power = size & -size
    fourier = scipy.linalg.dft(size // power)
    return np.kron(fourier.real - fourier.imag, scipy.linalg.hadamard(power)) / np.sqrt(size)


def centroids(bits):
    normal = scipy.stats.norm

    def step(c):
        edges = np.r_[0, (c[1:] + c[:-1]) / 2, np.inf]
        return np.diff(normal.pdf(edges)) / np.diff(normal.sf(edges)) - c

    start = normal.ppf(0.5 + (np.arange(2 ** (bits - 1)) + 0.5) / 2**bits) * np.sqrt(3)
    half = scipy.optimize.fsolve(step, start)
    return np.r_[-half[::-1], half]


def codes_of(words, bits):
    stream = np.unpackbits(words.view(np.uint8), axis=-1, bitorder="little")
    return stream.reshape(*words.shape[:-1], -1, bits) @ 2 ** np.arange(bits)


def windows_of(words, bits, ring):
    rings = np.unpackbits(words.view(np.uint8), axis=-1, bitorder="little").reshape(-1, ring * bits)
    places = (np.arange(1, ring + 1)[:, None] * bits - 10 + np.arange(10)) % (ring * bits)
    return (rings[:, places] @ 2 ** np.arange(10)).reshape(*words.shape[:-1], -1)


def reference_logits(folder):
    """Dequantize in float64 as docs/polar-format.md says, then run mlx-lm's own Llama."""
    config = json.loads((folder / "config.json").read_text())
    tensors = load_file(folder / "model.safetensors")
    for path, layer in config["polar"]["layers"].items():
        bits, size = layer["bits"], layer["group_size"]
        norms = tensors.pop(f"{path}.norms").astype(np.float64)
        if "window" in layer:
            table = np.frombuffer(base64.b64decode(config["polar"]["codebooks"][str(bits)]), "<f2")
            values = table[windows_of(tensors[f"{path}.weight"], bits, 32 if size % 64 else 64)]
        else:
            values = centroids(bits)[codes_of(tensors[f"{path}.weight"], bits)]
        blocks = values.reshape(*norms.shape, size) * norms[..., None] / np.sqrt(size)
        scales = tensors.pop(f"{path}.channel_scales", 1)
        tensors[f"{path}.weight"] = (blocks @ rotation(size)).reshape(values.shape) / scales
    model = llama.Model(llama.ModelArgs.from_dict(config))
    model.load_weights([(name, mx.array(w, mx.float32)) for name, w in tensors.items()])
    with mx.stream(mx.cpu):
        return np.array(model(TOKENS))


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "copy")


@pytest.mark.parametrize("size", [32, 64, 128, 96, 192, 576])
def test_rotation_is_hartley_times_hadamard(size):
    x = np.random.default_rng(0).normal(size=(3, 2, size))
    with mx.stream(mx.cpu):
        rotated = rotate(mx.array(x.reshape(3, -1), mx.float32), size)
    np.testing.assert_allclose(rotated, (x @ rotation(size)).reshape(3, -1), atol=1e-5)


@pytest.mark.parametrize("bits", MAX_LEVELS)
def test_codebooks_match_maxs_table(bits):
    np.testing.assert_allclose(codebook(bits)[2 ** (bits - 1) :], MAX_LEVELS[bits], atol=6e-4)


@pytest.mark.parametrize("bits", range(2, 9))
def test_codebooks_solve_the_centroid_condition(bits):
    np.testing.assert_allclose(codebook(bits), centroids(bits), atol=1e-6)


@pytest.mark.parametrize("bits", BITS)
def test_codes_are_one_little_endian_bit_stream(bits):
    codes = np.random.default_rng(0).integers(2**bits, size=(2, 3, 96), dtype=np.uint8)
    words = pack(mx.array(codes), bits)
    np.testing.assert_array_equal(codes_of(np.array(words), bits), codes)
    np.testing.assert_array_equal(unpack(words, bits), codes)


@VERSIONS
def test_the_logits_are_those_of_the_specification(folder):
    expected = np.load(folder / "logits.npy")
    np.testing.assert_allclose(reference_logits(folder), expected, atol=1e-4)


@LOADERS
@pytest.mark.parametrize("mode", ["packed", "expanded"])
@VERSIONS
def test_each_version_keeps_its_logits(folder, loader, mode, monkeypatch):
    monkeypatch.setenv("MLX_POLAR_MODE", mode)
    model, _ = loader(folder)
    assert ("norms" in model.model.embed_tokens) == (mode == "packed")
    with mx.stream(mx.cpu):
        np.testing.assert_allclose(model(TOKENS), np.load(folder / "logits.npy"), atol=1e-4)


@LOADERS
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["polar"].update(version=3), "version 3.*Upgrade"),
        (lambda c: c["polar"]["layers"][UP].update(window=10), UP),
        (lambda c: c.pop("polar"), "lacks a version"),
        (lambda c: c["polar"]["layers"][UP].update(bits=7), UP),
        (lambda c: c["polar"]["layers"][UP].update(group_size=96), UP),
        (lambda c: c["polar"]["layers"][UP].update(offset=1), UP),
        (lambda c: c["polar"]["layers"][UP].update(bits=8), f"shape.*{UP}.weight"),
        (lambda c: c["polar"]["layers"].pop(UP), f"{UP}.norms"),
        (lambda c: c["polar"]["layers"].update(nowhere=c["polar"]["layers"][UP]), "nowhere"),
    ],
)
def test_a_newer_or_damaged_config_is_refused(loader, copy, change, message):
    edit_config(copy, change)
    with pytest.raises(PolarError, match=message):
        loader(copy)


@LOADERS
def test_a_flipped_bit_is_refused(loader, copy):
    data = bytearray((copy / "model.safetensors").read_bytes())
    data[-100] ^= 1
    (copy / "model.safetensors").write_bytes(data)
    with pytest.raises(PolarError, match="model.safetensors is damaged"):
        loader(copy)


@LOADERS
def test_a_truncated_shard_is_refused(loader, copy):
    shard = copy / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises((PolarError, RuntimeError), match="model.safetensors|truncated|incomplete"):
        loader(copy)


@LOADERS
def test_words_of_another_dtype_are_refused(loader, copy):
    edit_config(copy, lambda c: c["polar"].pop("checksums"))
    edit_weights(copy, lambda w: w.update({f"{UP}.weight": w[f"{UP}.weight"].view(mx.float32)}))
    with pytest.raises(PolarError, match=f"{UP}.weight is not"):
        loader(copy)


def test_a_cut_codebook_is_refused(tmp_path):
    copy = shutil.copytree(VERSION_2, tmp_path / "copy")
    edit_config(copy, lambda c: c["polar"]["codebooks"].update({"3": "AAAA"}))
    with pytest.raises(PolarError, match="3-bit codebook"):
        load(copy)


def test_a_loader_that_ignores_the_model_file_fails():
    with pytest.raises(ValueError, match="not in model"):
        mlx_lm.load(VERSION_1, model_config={"model_file": None})


def test_another_quantization_is_dropped_and_custom_code_is_refused():
    polar = FORMATS["polar"]
    config = json.loads((VERSION_1 / "config.json").read_text())
    config |= {"quantization": {}, "text_config": {"quantization_config": {}, "width": 1}}
    plain = polar.undescribe(config)
    assert config.keys() - plain.keys() == {"quantization", "model_file", "polar"}
    assert plain["text_config"] == {"width": 1}
    with pytest.raises(PolarError, match="own.py"):
        polar.check_source({"model_file": "own.py"})
