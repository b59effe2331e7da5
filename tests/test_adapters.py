"""Fused adapters, against mlx-lm running them unfused and against PEFT's formula."""

import json
import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import tiny_models
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from support import QUICK, log_softmax, own_text, stock_logits

import mlx_polar
from mlx_polar import PolarError

EXACT = {"format": "dense", "dtype": "float32"}


def adapter_for(source, folder, size, kind="lora"):
    """As `mlx_lm.lora` saves one."""
    model, _ = mlx_lm.load(str(source))
    model.freeze()
    parameters = {"rank": 4, "scale": 10.0, "dropout": 0.0}
    mx.random.seed(0)
    linear_to_lora_layers(model, 2, parameters, use_dora=kind == "dora")
    tensors = {
        name: size * mx.random.normal(x.shape) if name.endswith("lora_b") else x
        for name, x in tree_flatten(model.trainable_parameters())
    }
    folder.mkdir()
    mx.save_safetensors(folder / "adapters.safetensors", tensors)
    config = {"fine_tune_type": kind, "num_layers": 2, "lora_parameters": parameters}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def kl(logits, others):
    p = log_softmax(logits)
    return (np.exp(p) * (p - log_softmax(others))).sum(-1).mean()


@pytest.mark.parametrize(
    ("family", "kind"), [("llama", "lora"), ("llama", "dora"), ("qwen3_moe", "lora")]
)
def test_mlx_lms_adapters_are_fused(family, kind, tmp_path):
    source = tiny_models.save(tmp_path / "source", family, dtype="float32")
    adapter = adapter_for(source, tmp_path / "adapter", 0.01, kind)
    mlx_polar.convert(source, tmp_path / "out", adapter_path=adapter, **EXACT)
    tuned = stock_logits(source, adapter_path=str(adapter))
    assert kl(tuned, stock_logits(tmp_path / "out")) < 1e-3 * kl(tuned, stock_logits(source))


@pytest.mark.parametrize(("rslora", "scale"), [(False, 16 / 4), (True, 16 / 2)])
def test_pefts_adapters_are_fused(rslora, scale, llama, tmp_path):
    merged, adapter = shutil.copytree(llama, tmp_path / "merged"), tmp_path / "adapter"
    weights, tensors = mx.load(llama / "model.safetensors"), {}
    mx.random.seed(0)
    for path in ("model.layers.0.self_attn.v_proj", "model.layers.1.mlp.down_proj"):
        rows, n = weights[f"{path}.weight"].shape
        a, b = 0.05 * mx.random.normal((4, n)), 0.05 * mx.random.normal((rows, 4))
        weights[f"{path}.weight"] += scale * b @ a
        tensors |= {f"base_model.model.{path}.lora_{k}.weight": x for k, x in (("A", a), ("B", b))}
    mx.save_safetensors(merged / "model.safetensors", weights)
    adapter.mkdir()
    mx.save_safetensors(adapter / "adapter_model.safetensors", tensors)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 16, "use_rslora": rslora}
    (adapter / "adapter_config.json").write_text(json.dumps(config), "utf-8-sig")
    mlx_polar.convert(llama, tmp_path / "out", adapter_path=adapter, **EXACT)
    tuned = stock_logits(merged)
    assert kl(tuned, stock_logits(tmp_path / "out")) < 1e-3 * kl(tuned, stock_logits(llama))


def test_an_adapter_of_zeros_gives_back_the_same_weights(converted, tmp_path):
    adapter = adapter_for(converted / "cec", tmp_path / "adapter", 0)
    mlx_polar.convert(converted / "cec", tmp_path / "out", adapter_path=adapter, **QUICK)
    before, after = (
        mx.load(f / "model.safetensors") for f in (converted / "cec", tmp_path / "out")
    )
    assert before.keys() == after.keys()
    assert not [name for name in before if not mx.array_equal(before[name], after[name])]


def test_a_qlora_adapter_survives_better_than_through_mlx_lms_fuse(llama, converted, tmp_path):
    base, text = converted / "cec", own_text(llama)
    adapter = adapter_for(base, tmp_path / "adapter", 0.002)
    mlx_polar.convert(base, tmp_path / "out", adapter_path=adapter, **QUICK)
    model, _ = mlx_lm.load(str(base), adapter_path=str(adapter))
    fused = [(name, m.fuse()) for name, m in model.named_modules() if hasattr(m, "fuse")]
    model.update_modules(tree_unflatten(fused))
    model.set_dtype(mx.float32)
    tuned = stock_logits(base, text, adapter_path=str(adapter))
    assert kl(tuned, stock_logits(tmp_path / "out", text)) < 0.7 * kl(
        tuned, np.array(model(mx.array(text)))
    )


def test_an_adapter_alone_or_for_another_model_is_refused(llama, tmp_path):
    adapter = adapter_for(llama, tmp_path / "adapter", 0.01)
    with pytest.raises(PolarError, match="--adapter-path"):
        mlx_polar.convert(adapter, tmp_path / "out")
    other = tiny_models.save(tmp_path / "other", "llama", intermediate_size=320)
    with pytest.raises(PolarError, match="not made for this model"):
        mlx_polar.convert(other, tmp_path / "out", adapter_path=adapter)
    with pytest.raises(PolarError, match="not an mlx-lm or PEFT adapter"):
        mlx_polar.convert(llama, tmp_path / "out", adapter_path=other)
