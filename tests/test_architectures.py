import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import sweep
import tiny_models
from polar_fixtures import edit_weights
from support import QUICK, TOKENS, config_of, own_text, stock_kl, stock_logits

import mlx_polar
from mlx_polar.checkpoint.checkpoint import Checkpoint
from mlx_polar.model.survey import surveyed as survey


def surveyed(folder):
    return survey(Checkpoint(folder).network, mx.array(TOKENS[:2]))


def wiring(folder):
    """The first block's stages as (layers, gain, the fold's producer), by their last names."""

    def last(path):
        return path.rpartition(".")[2]

    return [
        ([*map(last, s.layers)], round(s.gain, 2), s.fold and last(s.fold.producer))
        for s in surveyed(folder).stages[0]
    ]


@pytest.mark.parametrize("model_type", tiny_models.NAMED)
def test_named_types_convert_in_both_formats_better_than_plain_rounding(model_type, tmp_path):
    result = sweep.try_type(model_type, tmp_path)
    assert max(result["affine"], result["polar"]) < 0.9 * result["rtn"] < 0.15


@pytest.mark.parametrize(
    "model_type", ["qwen3_5_moe", "gemma4_text", "deepseek_v3", "gpt2", "lfm2"]
)
def test_a_size_target_works_on_unusual_types(model_type, tmp_path):
    source = tiny_models.save(tmp_path / "source", model_type)
    plain = mlx_polar.convert(source, tmp_path / "rtn", method="rtn")
    sized = mlx_polar.convert(source, tmp_path / "sized", max_size=plain["size_bytes"], **QUICK)
    assert 0.99 * plain["size_bytes"] <= sized["size_bytes"] <= plain["size_bytes"]
    assert stock_kl(source, tmp_path / "sized") < 0.7 * stock_kl(source, tmp_path / "rtn")


def test_llama_wiring(llama):
    assert wiring(llama) == [
        (["q_proj", "k_proj", "v_proj"], 0, "input_layernorm"),
        (["o_proj"], 1, "v_proj"),
        (["gate_proj", "up_proj"], 0, "post_attention_layernorm"),
        (["down_proj"], 1, "up_proj"),
    ]


@pytest.mark.parametrize(
    ("model_type", "gains", "folds"),
    [
        ("gpt2", [0, 1, 0, 1], ["ln_1", "c_attn", "ln_2", None]),
        (
            "phi3",
            [0, 1, 0, 1],
            ["input_layernorm", "qkv_proj", "post_attention_layernorm", "gate_up_proj"],
        ),
        (
            "granite",
            [0, 0.75, 0, 0.75],
            ["input_layernorm", "v_proj", "post_attention_layernorm", "up_proj"],
        ),
        (
            "gemma2",
            [0, 0, 0, 0],
            ["input_layernorm", "v_proj", "pre_feedforward_layernorm", "up_proj"],
        ),
        ("olmo2", [0, 0, 0, 0], [None, "v_proj", None, "up_proj"]),
    ],
)
def test_only_true_folds_and_writers_are_found(model_type, gains, folds, tmp_path):
    _, *found = zip(*wiring(tiny_models.save(tmp_path, model_type)), strict=True)
    assert found == [tuple(gains), tuple(folds)]


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5", "qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_the_rotation_of_an_untied_model_is_exact(model_type, tmp_path):
    source = Checkpoint(tiny_models.save(tmp_path, model_type))
    network = surveyed(tmp_path).rotation.apply(source.network())
    found = network.logits(network.forward(mx.array(TOKENS)).flatten(0, 1))
    errors = np.abs(np.array(found) - stock_logits(tmp_path).reshape(found.shape)).max(1)
    assert np.quantile(errors, 0.9) < 2e-3


@pytest.mark.parametrize("model_type", ["gemma2", "olmo2", "gpt2"])
def test_no_rotation_where_it_would_change_the_function(model_type, tmp_path):
    source = tiny_models.save(tmp_path / "source", model_type)
    assert not mlx_polar.convert(source, tmp_path / "out", **QUICK)["rotated"]


@pytest.mark.parametrize(("spread", "rotated"), [(0.05, True), (1.5, False)])
def test_a_tied_model_is_rotated_only_if_that_costs_little(spread, rotated, tmp_path):
    source = tiny_models.save(tmp_path / "source", "llama", tie_word_embeddings=True)
    gain = np.exp(np.random.default_rng(0).uniform(-spread, spread, 128))
    gain[5] *= -1
    edit_weights(source, lambda w: w.update({"model.norm.weight": mx.array(gain, mx.bfloat16)}))
    report = mlx_polar.convert(source, tmp_path / "out", **QUICK)
    mlx_polar.convert(source, tmp_path / "rtn", method="rtn")
    assert report["rotated"] == rotated and config_of(tmp_path / "out")["tie_word_embeddings"]
    cec, rtn = (stock_kl(source, tmp_path / name, own_text(source)) for name in ("out", "rtn"))
    assert cec < 0.5 * rtn


@pytest.mark.parametrize("model_type", ["gemma3n", "iquestloopcoder"])
def test_a_type_that_cannot_be_calibrated_is_refused_by_name(model_type, tmp_path):
    source = tiny_models.save(tmp_path / "source", model_type)
    with pytest.raises(mlx_polar.PolarError, match=f"{model_type}.*--method rtn"):
        mlx_polar.convert(source, tmp_path / "out", **QUICK)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_experts_with_few_tokens_or_none_are_no_worse_than_plain_rounding(tmp_path):
    source = tiny_models.save(tmp_path / "source", "qwen3_moe", num_experts=32)
    mlx_polar.convert(source, tmp_path / "cec", num_samples=1, sequence_length=8)
    mlx_polar.convert(source, tmp_path / "rtn", method="rtn")
    assert stock_kl(source, tmp_path / "cec") < stock_kl(source, tmp_path / "rtn")


def test_a_vision_model_with_its_own_bits_becomes_a_consistent_text_model(tmp_path, caplog):
    caplog.set_level("INFO", "mlx_polar")
    source = tiny_models.save(tmp_path / "source", "qwen3_5_moe")
    mlx_polar.convert(source, tmp_path / "out", **QUICK)
    config = config_of(tmp_path / "out")
    assert "vision_config" in config_of(source) and "vision_config" not in config
    assert "text model alone" in caplog.text
    assert config["text_config"]["tie_word_embeddings"] is False
    router = config["quantization"]["language_model.model.layers.0.mlp.gate"]
    assert router == {"group_size": 64, "bits": 8, "mode": "affine"}
    assert not any("vis" in name for name in mx.load(tmp_path / "out" / "model.safetensors"))


def test_a_loader_that_changes_norms_each_time_gives_an_error_and_no_checkpoint(
    llama, tmp_path, monkeypatch
):
    def shifting(self, weights):
        return {name: w + 1 if w.ndim == 1 else w for name, w in weights.items()}

    monkeypatch.setattr("mlx_lm.models.llama.Model.sanitize", shifting)
    with pytest.raises(mlx_polar.PolarError, match="changes .*norm.* each time"):
        mlx_polar.convert(llama, tmp_path / "out", method="rtn")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("settings", [{"method": "rtn"}, {"effort": "high"}, {"bits": 3}])
def test_mxfp4_experts_are_rounded_again_only_to_shrink_them(settings, tmp_path):
    source = tiny_models.save(tmp_path / "source", "gpt_oss")
    mlx_polar.convert(source, tmp_path / "out", **settings, **QUICK)
    before, after = (
        mlx_lm.load(str(folder))[0].layers[1].mlp.experts.down_proj
        for folder in (source, tmp_path / "out")
    )
    if "bits" in settings:
        assert (after.mode, after.bits) == ("affine", 3)
    else:
        assert after.mode == "mxfp4" and mx.array_equal(after.weight, before.weight)
