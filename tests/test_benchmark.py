"""The benchmark, and what it knows of the machine."""

import importlib
import json
import weakref

import mlx.core as mx
import pytest
import tiny_models
from polar_fixtures import VERSION_1, edit_config

from mlx_polar import PolarError, machine
from mlx_polar.model.sizes import cache_bytes

job = importlib.import_module("mlx_polar.measure.benchmark")
QUICK = {"prompt_tokens": 8, "generation_tokens": 4, "repeats": 1}


def test_models_take_turns_alone_in_memory(tmp_path, monkeypatch):
    folder = tiny_models.save(tmp_path, "llama")
    edit_config(folder, lambda c: c.update(eos_token_id=list(range(320))))
    load, order, alive = job.load, [], []

    def watched(path, **options):
        assert not any(reference() is not None for reference in alive)
        loaded = load(path, **options)
        order.append(path)
        alive.append(weakref.ref(loaded[0]))
        return loaded

    monkeypatch.setattr(job, "load", watched)
    rows = job.benchmark([folder, VERSION_1], **QUICK | {"repeats": 2}, mode="packed")
    assert order == [folder, VERSION_1] * 2
    assert json.loads(json.dumps(rows)) == rows
    assert [row["mode"] for row in rows] == [None, "packed"]
    for row in rows:
        assert row["generation_tokens"] == 4 and row["fits_16gb_mac"]
        assert row["peak_bytes"] > row["weight_bytes"] > 0
        for key in job.TIMINGS:
            assert 0 < row[f"{key}_min"] < row[key] < row[f"{key}_max"]


def test_the_fit_follows_the_context_and_counts_packed_weights():
    (row,) = job.benchmark(str(VERSION_1), **QUICK, context=10**8)
    assert row["mode"] == "expanded" and not row["fits_16gb_mac"]
    counted = row["needed_bytes"] - row["cache_bytes"] - row["working_bytes"]
    assert counted < (VERSION_1 / "model.safetensors").stat().st_size < row["weight_bytes"]


@pytest.mark.parametrize(
    ("model_type", "growing"), [("llama", 2), ("gemma3_text", 1), ("qwen3_5", 1)]
)
def test_only_full_attention_grows_with_the_context(model_type, growing):
    model, _ = tiny_models.build(model_type, num_hidden_layers=2, head_dim=32)
    # Keys and values, for 2 heads of 32, in 2 bytes each.
    assert cache_bytes(model, 2000) - cache_bytes(model, 1000) == growing * 1000 * 256


@pytest.mark.parametrize("name", ["prompt_tokens", "generation_tokens", "repeats", "context"])
def test_sizes_are_checked(name):
    with pytest.raises(PolarError, match=name):
        job.benchmark(VERSION_1, **{name: 0})


def test_the_memory_limit_is_the_devices_or_else_the_containers(tmp_path, monkeypatch):
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 7})
    assert machine.memory_limit() == 7
    monkeypatch.setattr(mx, "device_info", dict)
    monkeypatch.setattr(machine, "_CGROUP_LIMITS", [limit := tmp_path / "memory.max"])
    limit.write_text("1000\n")
    assert machine.memory_limit() == 1000
    limit.write_text("max\n")
    assert 10**9 < machine.memory_limit() < 10**14


@pytest.mark.skipif(mx.default_device() == mx.gpu, reason="a GPU runs them")
def test_half_precision_experts_on_a_cpu_give_one_line(tmp_path):
    with pytest.raises(PolarError, match="MLX cannot run"):
        job.benchmark(tiny_models.save(tmp_path, "qwen3_moe"), prompt_tokens=4, repeats=1)
