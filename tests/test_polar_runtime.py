"""Packed and expanded Polar models, in this package and under stock mlx-lm."""

import json
import logging
import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
import urllib.request

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest
import tiny_models
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.mla import MultiLinear
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.tuner.utils import linear_to_lora_layers
from polar_fixtures import TOKENS, VERSION_1, encode, error, make_polar

from mlx_polar import PolarError, load
from mlx_polar.cli import generation
from mlx_polar.formats.polar import layers as polar_layers
from mlx_polar.formats.polar import loading

ARGUMENTS = ["--model", str(VERSION_1), "--prompt", "Hello", "--max-tokens", "6"]
ARGUMENTS += ["--ignore-chat-template", "--verbose", "false"]
STOCK = [sys.executable, "-m", "mlx_lm"]


def packed(dense, scaled=True):
    layer = polar_layers.packed_class(dense)(dense, 8, 32, scaled)
    return layer.update(encode(dense.weight, 32, 8, scaled))


def is_packed(model):
    return any(isinstance(module, polar_layers.PolarLayer) for module in model.modules())


def switch():
    layer = SwitchLinear(64, 21, 5)
    layer.bias = mx.random.normal(layer.bias.shape)
    return layer


@pytest.fixture(scope="module")
def completion():
    return mlx_lm.generate(*load(VERSION_1), "Hello", max_tokens=6)


@pytest.mark.parametrize("chunk", [2**20, 640])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(
    ("make", "shape", "call"),
    [
        (lambda: nn.Linear(64, 21), (2, 20, 64), lambda m, x: m(x)),
        (lambda: nn.Embedding(21, 64), (2, 20, 64), lambda m, x: m.as_linear(x)),
        (lambda: nn.Embedding(21, 64), (), lambda m, _: m(mx.array([[20, 0, 3]]))),
        (switch, (1, 1, 1, 64), lambda m, x: m(x, mx.array([[4, 1]]))),
        (switch, (6, 1, 64), lambda m, x: m(x, mx.array([0, 0, 1, 3, 4, 4]), sorted_indices=True)),
        (lambda: MultiLinear(64, 21, 3), (2, 3, 5, 64), lambda m, x: m(x)),
        (lambda: MultiLinear(64, 21, 3), (2, 1, 5, 21), lambda m, x: m(x, transpose=False)),
    ],
)
def test_layers_compute_what_they_replace(monkeypatch, chunk, scaled, make, shape, call):
    monkeypatch.setattr(polar_layers, "CHUNK", chunk)
    dense, x = make(), mx.random.normal(shape)
    layer = packed(dense, scaled)
    assert type(layer.expand()) is type(dense)
    assert error(call(layer, x), call(dense, x)) < 0.03
    assert error(call(layer, x), call(layer.expand(), x)) < 2e-3
    layer.dtype = mx.bfloat16
    assert call(layer, x.astype(mx.bfloat16)).dtype == layer.expand().weight.dtype == mx.bfloat16


@pytest.mark.parametrize("expand", [False, True])
def test_a_large_layer_never_exists_in_float32(monkeypatch, expand):
    monkeypatch.setattr(polar_layers, "CHUNK", 2**14)
    with mx.stream(mx.cpu):
        layer = polar_layers.PolarLinear(nn.Linear(256, 4096, bias=False), 4, 128, False)
        layer.dtype, x = mx.float16, mx.ones((20, 256), mx.float16)
        mx.eval(layer.parameters(), x)
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(layer.expand().weight if expand else layer(x))
    assert mx.get_peak_memory() - before < (3 if expand else 1) * 256 * 4096


@pytest.mark.parametrize(
    "model_type",
    ["qwen2", "gemma3_text", "gpt2", "qwen3_moe", "qwen3_5", "deepseek_v3", "baichuan_m1"],
)
def test_packed_and_expanded_agree_with_the_source(tmp_path, model_type):
    source = tiny_models.save(tmp_path / "source", model_type, dtype="float32")
    folder = make_polar(source, tmp_path / "polar")

    def logits(model):
        cache = make_prompt_cache(model)
        steps = [model(tokens, cache=cache) for tokens in (TOKENS[:, :-1], TOKENS[:, -1:])]
        return mx.concatenate(steps, axis=1)

    original, _ = mlx_lm.load(source)
    small, large = (load(folder, mode=mode)[0] for mode in ("packed", "expanded"))
    assert type(small) is type(original) and is_packed(small) and not is_packed(large)
    assert error(logits(small), logits(large)) < 5e-3
    # Rounding can send a token to another expert, so judge the typical token.
    errors = map(error, logits(small)[0], logits(original)[0], strict=True)
    assert statistics.median(errors) < 0.06


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("mode", ["packed", "expanded"])
def test_the_model_keeps_its_dtype(tmp_path, dtype, mode):
    source = tiny_models.save(tmp_path / "source", "llama", dtype=dtype)
    model, _ = load(make_polar(source, tmp_path / "polar"), mode=mode)
    assert model(TOKENS).dtype == getattr(mx, dtype)


def test_auto_runs_half_precision_experts_on_any_device(tmp_path):
    source = tiny_models.save(tmp_path / "source", "qwen3_moe")
    model, _ = load(make_polar(source, tmp_path / "polar"))
    assert mx.isfinite(model(TOKENS)).all()


@pytest.mark.parametrize(("free", "held"), [(10**9, "expanded"), (10**5, "packed")])
def test_auto_chooses_by_what_fits_and_says_so(monkeypatch, caplog, free, held):
    monkeypatch.setattr(loading, "memory_limit", lambda: mx.get_active_memory() + free)
    with caplog.at_level(logging.WARNING):
        model, _ = load(VERSION_1)
    assert is_packed(model) == (held == "packed")
    assert f"held {held}" in caplog.text


def test_the_argument_beats_the_environment_and_both_are_checked(monkeypatch):
    monkeypatch.setenv("MLX_POLAR_MODE", "small")
    assert is_packed(load(VERSION_1, mode="packed")[0])
    with pytest.raises(PolarError, match="MLX_POLAR_MODE.*'small'"):
        load(VERSION_1)
    with pytest.raises(PolarError, match="mode.*'large'"):
        load(VERSION_1, mode="large")


def test_no_code_from_the_checkpoint_runs(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    (folder / "polar_model.py").write_text("raise SystemExit")
    for trust in (False, True):
        *_, config = load(folder, trust_remote_code=trust, return_config=True)
        assert config["model_file"] == "polar_model.py"


def test_adapters_apply_to_expanded_weights(tmp_path):
    model, _ = load(VERSION_1, mode="expanded")
    settings = {"rank": 2, "scale": 1.0, "dropout": 0.0}
    linear_to_lora_layers(model, 1, settings)
    adapters = {name: w + 0.1 for name, w in tree_flatten(model.parameters()) if "lora" in name}
    model.load_weights(list(adapters.items()), strict=False)
    mx.save_safetensors(tmp_path / "adapters.safetensors", adapters)
    config = {"num_layers": 1, "lora_parameters": settings}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert error(load(VERSION_1, adapter_path=tmp_path)[0](TOKENS), model(TOKENS)) < 1e-5
    with pytest.raises(PolarError, match="Adapters"):
        load(VERSION_1, adapter_path=tmp_path, mode="packed")


def test_generate_needs_no_flag(capsys, completion):
    generation.main(ARGUMENTS)
    assert capsys.readouterr().out == completion + "\n"


def test_stock_mlx_lm_refuses_without_the_flag():
    with pytest.raises(ValueError, match="trust_remote_code"):
        mlx_lm.load(VERSION_1)


def test_stock_generate(completion):
    command = [*STOCK, "generate", *ARGUMENTS, "--trust-remote-code"]
    result = subprocess.run(command, capture_output=True, check=True)
    assert result.stdout.decode() == completion + "\n"
    assert b"held expanded" in result.stderr


def test_stock_server(completion):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*STOCK, "server", "--model", VERSION_1, "--trust-remote-code"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    body = json.dumps({"prompt": "Hello", "max_tokens": 6, "temperature": 0.0}).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(command, env=os.environ | {"MLX_POLAR_MODE": "packed"}) as server:
        try:
            for _ in range(600):
                try:
                    reply = direct.open(f"http://127.0.0.1:{port}/v1/completions", body, 60)
                    break
                except urllib.error.URLError as failure:
                    assert isinstance(failure.reason, ConnectionRefusedError)
                    assert server.poll() is None
                    time.sleep(0.1)
            assert json.load(reply)["choices"][0]["text"] == completion
        finally:
            server.kill()


@pytest.mark.parametrize("load", ["mlx_polar.load(path)", "mlx_lm.load(path, trust_remote_code=1)"])
def test_loading_changes_no_setting_of_the_process(load):
    script = f"""
import logging, os, sys
import mlx.core as mx, mlx_lm

def settings():
    limit = mx.set_cache_limit(0)
    mx.set_cache_limit(limit)
    return dict(os.environ), limit, list(logging.root.handlers), mx.default_device()

from transformers import AutoTokenizer
AutoTokenizer.from_pretrained(path := sys.argv[1])
before = settings()
import mlx_polar
{load}
assert settings() == before
"""
    clean = {key: value for key, value in os.environ.items() if key != "MLX_ENABLE_TF32"}
    subprocess.run([sys.executable, "-c", script, VERSION_1], env=clean, check=True)
