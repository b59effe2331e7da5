import re
import shutil

import mlx.core as mx
import numpy as np
import pytest
import tiny_configs
import tiny_models
from polar_fixtures import edit_weights
from support import QUICK, config_of, own_text, stock_kl, weight_bytes

import mlx_polar
from mlx_polar import PolarError
from mlx_polar.calibration import sensitivity
from mlx_polar.model.network import Network
from mlx_polar.options import Options


@pytest.mark.parametrize("format", ["affine", "polar"])
@pytest.mark.parametrize("target", [3.7, 5.2])
def test_the_result_lands_within_one_percent_under_the_target(target, format, llama, tmp_path):
    report = mlx_polar.convert(llama, tmp_path / "out", format=format, target_bpw=target, **QUICK)
    assert 0.99 * target <= report["bpw"] <= target
    assert report["size_bytes"] == weight_bytes(tmp_path / "out")


def test_bits_go_where_they_matter(llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    idle = "model.layers.1.mlp.down_proj"
    edit_weights(source, lambda w: w.update({f"{idle}.weight": w[f"{idle}.weight"] / 100}))
    uniform = mlx_polar.convert(source, tmp_path / "uniform", **QUICK)
    sized = mlx_polar.convert(source, tmp_path / "sized", max_size=uniform["size_bytes"], **QUICK)
    assert sized["layers"][idle]["bits"] == 2
    assert stock_kl(source, tmp_path / "sized") < 0.7 * stock_kl(source, tmp_path / "uniform")


def test_the_predicted_kl_is_near_the_truth(llama, tmp_path, caplog):
    caplog.set_level("INFO", "mlx_polar")
    mlx_polar.convert(llama, tmp_path / "out", target_bpw=5.6, num_samples=64, sequence_length=64)
    predicted = float(re.search(r"Predicted KL ([\d.]+)", caplog.text)[1])
    assert 0.4 < predicted / stock_kl(llama, tmp_path / "out", own_text(llama)) < 2


@pytest.mark.parametrize(("loud", "low", "high"), [(0, 1, 1.3), (3, 0.1, 0.2)])
def test_feedback_is_priced_by_what_it_gains_on_new_tokens(loud, low, high):
    """White noise has nothing to gain, though its few samples look correlated."""
    random = np.random.default_rng(0)
    rows = random.normal(size=(1024, 128)) + loud * random.normal(size=(1024, 1))
    seen, unseen = mx.split(mx.array(rows, mx.float32), [256])
    covariance = seen.T @ seen + 128 * mx.eye(128)
    assert low < sensitivity._left_over(covariance, mx.ones(128), unseen) < high


def test_high_effort_keeps_the_layout_and_lowers_the_error(llama, tmp_path):
    for effort in ("normal", "high"):
        mlx_polar.convert(
            llama, tmp_path / effort, effort=effort, num_samples=64, sequence_length=64
        )
    assert config_of(tmp_path / "high") == config_of(tmp_path / "normal")
    high, normal = (
        stock_kl(llama, tmp_path / name, own_text(llama)) for name in ("high", "normal")
    )
    assert high < 0.95 * normal


def test_an_impossible_target_names_a_size_that_works(llama, tmp_path):
    with pytest.raises(PolarError, match="smallest possible") as refusal:
        mlx_polar.convert(llama, tmp_path / "out", max_size="10KB")
    least = int(re.search(r"([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))
    report = mlx_polar.convert(llama, tmp_path / "out", max_size=least, dry_run=True, **QUICK)
    assert {layer["bits"] for layer in report["layers"].values()} == {2}


def test_a_dry_run_writes_nothing_and_gives_the_real_plan(llama, tmp_path):
    settings = {"target_bpw": 4.4, "layer_bits": {"v_proj": 8, "layers.0.mlp.*": 3}, **QUICK}
    planned = mlx_polar.convert(llama, tmp_path / "out", dry_run=True, **settings)["layers"]
    assert not list(tmp_path.iterdir())
    assert mlx_polar.convert(llama, tmp_path / "out", **settings)["layers"] == planned
    assert planned["model.layers.1.self_attn.v_proj"]["bits"] == 8
    assert planned["model.layers.0.mlp.up_proj"]["bits"] == 3


def test_a_pattern_that_matches_nothing_is_an_error(llama, tmp_path):
    with pytest.raises(PolarError, match="'v_prj' matches no layer"):
        mlx_polar.convert(llama, tmp_path / "out", layer_bits={"v_prj": 8})


@pytest.mark.parametrize(
    ("model_type", "shape", "samples"),
    [
        ("llama", {}, 48),
        ("llama", {"intermediate_size": 4864}, 80),
        ("llama", {"intermediate_size": 17408}, 128),
        ("qwen3_moe", {"hidden_size": 512, "num_experts": 64}, 64),
    ],
)
def test_the_default_samples_follow_the_width_and_the_experts(model_type, shape, samples):
    module = tiny_configs.module(model_type)
    model = module.Model(module.ModelArgs.from_dict(tiny_configs.config(model_type, **shape)))
    channels = Network(model).channels
    assert Options().suited_to(channels).sample_count == samples
    assert Options(effort="high").suited_to(channels).sample_count == 2 * samples
    assert Options(num_samples=5).suited_to(channels).sample_count == 5


def test_mlx_swift_finds_a_layers_bits_with_the_prefix_or_without(tmp_path):
    source = tiny_models.save(tmp_path / "source", "qwen3_5")
    mlx_polar.convert(source, tmp_path / "out", method="rtn", layer_bits={"down_proj": 8})
    layouts, path = config_of(tmp_path / "out")["quantization"], "model.layers.0.mlp.down_proj"
    assert layouts[path] == layouts[f"language_model.{path}"] and layouts[path]["bits"] == 8
    mlx_polar.convert(source, tmp_path / "plain", method="rtn")
    assert stock_kl(source, tmp_path / "out") < stock_kl(source, tmp_path / "plain")
