"""Every command keeps Metal's rules, and each rule catches a planted fault."""

import mlx.core as mx
import numpy as np
import pytest
import tiny_models
import vision_models
from metal_rules import metal
from mlx_lm.models import gated_delta

import mlx_polar
from mlx_polar import PolarError
from mlx_polar.calibration import drawing
from mlx_polar.cli import main

pytestmark = pytest.mark.skipif(mx.default_device() == mx.gpu, reason="a GPU enforces its own")
FEW = {"num_samples": 2, "sequence_length": 16}
COMMANDS = [mlx_polar.convert, mlx_polar.evaluate, mlx_polar.drift, mlx_polar.benchmark]
"""Imported before their limits are patched."""


@pytest.fixture
def file(tmp_path):
    mx.save_safetensors(tmp_path / "w.safetensors", {"w": mx.eye(4)})
    return tmp_path / "w.safetensors"


def float64_sum(file):
    with mx.stream(mx.cpu):
        mx.eval(x := mx.ones(2, mx.float64))
    mx.eval(x + 1)


@pytest.mark.parametrize(
    ("planted", "message"),
    [
        (lambda file: mx.eval(mx.load(file)["w"] * 2), "waits for a file"),
        (lambda file: np.array(mx.load(file)["w"][:2]), "waits for a file"),
        (lambda file: bool(mx.load(file)["w"].any()), "waits for a file"),
        (lambda file: mx.add(mx.ones(2), 1, stream=mx.cpu).sum().item(), "waits for the CPU"),
        (lambda file: mx.eval(mx.linalg.cholesky(mx.eye(2))), "no Cholesky"),
        (float64_sum, "no float64"),
        (lambda file: mx.ones((200, 200)) @ mx.ones((200, 200)), "too long"),
    ],
)
def test_a_planted_fault_is_caught(planted, message, file):
    with metal(shrunk=40) as faults:
        planted(file)
    assert [message in fault for fault in faults] == [True]


def test_work_that_waits_for_nothing_passes(file):
    with metal(shrunk=40) as faults:
        with mx.stream(mx.cpu):
            mx.eval(w := mx.load(file)["w"] * 2)
        assert (w @ w).sum().item() == 16
    assert not faults


def test_a_kernel_has_no_gradient():
    x, gate = mx.ones((1, 2, 1, 32)), mx.ones((1, 2, 1))

    def loss(v):
        return gated_delta.gated_delta_update(x, x, v, gate, gate, mx.ones(1), mx.ones(1))[0].sum()

    assert mx.grad(loss)(x).shape == x.shape
    with metal(), pytest.raises(ValueError, match="CustomKernel"):
        mx.grad(loss)(x)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5", "qwen3_moe", "tower"])
def test_every_command_keeps_the_rules(model_type, tmp_path, text_file):
    source, texts = tmp_path / "source", {"text": text_file, **FEW}
    if model_type == "tower":
        vision_models.save(source, "qwen3_vl")
    else:
        tiny_models.save(
            source, model_type, dtype="float32", tie_word_embeddings=model_type == "llama"
        )
    recipes = {
        "sized": {"target_bpw": 6, "dtype": "float32", **FEW},
        "rtn": {"method": "rtn"},
        "polar": {"method": "polarquant"},
        "rdq": {"method": "rdq", **FEW},
    }
    if model_type == "tower":
        recipes["sized"]["target_bpw"] = 12
    with metal() as faults:
        for name, options in recipes.items():
            mlx_polar.convert(source, tmp_path / name, **options)
        mlx_polar.convert(tmp_path / "polar", tmp_path / "dense", method="rtn", format="dense")
        outputs = [tmp_path / "sized", tmp_path / "polar"]
        mlx_polar.evaluate(outputs, source, **texts)
        mlx_polar.drift(outputs, source, **texts)
        mlx_polar.benchmark(outputs, prompt_tokens=4, generation_tokens=2, repeats=1)
        main(["generate", "--model", str(outputs[1]), "--prompt", "a", "--max-tokens", "2"])
        if model_type == "tower":
            (photos := tmp_path / "photos").mkdir()
            drawing.draw(0, 7).save(photos / "0.jpg")
            mlx_polar.evaluate(outputs[0], source, images=photos)
    assert not faults, "\n".join(faults)


def test_a_size_target_needs_no_gradient_of_rwkv7s_kernel(tmp_path):
    source = tiny_models.save(tmp_path / "source", "rwkv7", dtype="float32")
    with metal() as faults:
        report = mlx_polar.convert(source, tmp_path / "out", target_bpw=9, **FEW)
    assert report["calibrated"] and not sorted(faults)


def test_no_dispatch_is_too_long_at_a_27b_models_widths(tmp_path, text_file):
    shape = {"hidden_size": 128, "intermediate_size": 448, "vocab_size": 6208}  # A fortieth.
    source = tiny_models.save(tmp_path / "source", "llama", dtype="float32", **shape)
    tokens = {"num_samples": 20, "sequence_length": 12}
    with metal(shrunk=40) as faults:
        mlx_polar.convert(source, tmp_path / "out", target_bpw=6, calibration=text_file, **tokens)
        mlx_polar.evaluate(tmp_path / "out", source, text=text_file, **tokens)
    assert not faults, "\n".join(faults)


def test_tf32_is_refused_by_its_variable(llama, tmp_path):
    with metal(tf32=True), pytest.raises(PolarError, match="MLX_ENABLE_TF32=0"):
        mlx_polar.convert(llama, tmp_path / "out", **FEW)
    assert not (tmp_path / "out").exists()
