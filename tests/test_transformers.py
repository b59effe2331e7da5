"""Folders as transformers saves them. The truth is what transformers computes from them."""

import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import sweep
import transformers_models as saved
from polar_fixtures import edit_config
from support import config_of

import mlx_polar

NO_WINDOW = {"sliding_window": None}
FAMILIES = [
    ("llama", "llama3", {}),
    ("mistral", None, NO_WINDOW),
    ("mistral3", "yarn", NO_WINDOW),
    ("qwen2", "yarn", {}),
    ("qwen3", "linear", {}),
    ("qwen3_moe", None, {}),
    ("qwen3_5_moe", None, {}),
    ("qwen3_5_text", None, {}),
    ("qwen3_vl_moe", None, {}),
    ("gemma3", "linear", {}),
    ("gemma4", None, {}),
    ("granitemoe", None, {}),
    ("phi3", None, NO_WINDOW | {"partial_rotary_factor": 0.5}),
    ("deepseek_v3", "yarn", {}),
    ("gpt_oss", None, {"rope_parameters": saved.SCALINGS["yarn"] | {"rope_theta": saved.BASE}}),
    ("gpt2", None, {}),
]


@pytest.fixture(scope="module")
def fine_tune(tmp_path_factory):
    return saved.save(tmp_path_factory.mktemp("saved"), "llama", "llama3")


def agrees(source, out, expected=None):
    expected = saved.logits(source) if expected is None else expected
    mlx_polar.convert(source, out, format="dense")
    return sweep.distance(out, mx.array(expected[0]), saved.TOKENS) < 1e-3


@pytest.mark.parametrize(("model_type", "scaling", "settings"), FAMILIES, ids=lambda x: str(x)[:14])
def test_stock_mlx_lm_computes_from_the_output_what_transformers_does_from_the_source(
    model_type, scaling, settings, tmp_path
):
    source = saved.save(tmp_path / "source", model_type, scaling, **settings)
    result = sweep.try_saved(source, tmp_path)
    # mlx-vlm's Mistral has no YaRN, and the report of a checkpoint with towers is about mlx-vlm.
    assert result["ignored"] == ["the rotary scaling (yarn)"] * (model_type == "mistral3")
    assert result["dense"] < 1e-3 and result["8-bit"] < 0.06, result


def test_the_output_has_the_keys_that_other_loaders_read(fine_tune, tmp_path):
    assert "rope_theta" not in config_of(fine_tune)
    mlx_polar.convert(fine_tune, tmp_path / "out", format="dense")
    config = config_of(tmp_path / "out")
    assert (config["rope_theta"], config["rope_scaling"]["type"]) == (saved.BASE, "llama3")
    np.testing.assert_allclose(saved.logits(tmp_path / "out"), saved.logits(fine_tune), atol=1e-5)


def test_load_reads_it_rightly(fine_tune):
    found = mlx_polar.load(fine_tune)[0](mx.array(saved.TOKENS))
    np.testing.assert_allclose(found, saved.logits(fine_tune), atol=1e-4)


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe", "qwen3_vl_moe", "gemma3", "llava"])
def test_the_layout_that_transformers_holds_in_memory(model_type, tmp_path):
    settings = NO_WINDOW if model_type == "mixtral" else {}
    source = saved.save(tmp_path / "source", model_type, **settings)
    saved.build(model_type, **settings).save_pretrained(source, save_original_format=False)
    assert agrees(source, tmp_path / "out")


def test_older_shards_are_passed_over(tmp_path):
    model, source = saved.build("llama"), saved.save(tmp_path / "source", "llama")
    (source / "model.safetensors").unlink()
    model.save_pretrained(source, max_shard_size="500KB")
    expected = saved.logits(source)
    model.lm_head.weight.data *= -1
    model.save_pretrained(tmp_path / "older", max_shard_size="1MB")
    for shard in (tmp_path / "older").glob("model-*"):
        shutil.copy(shard, source)
    assert agrees(source, tmp_path / "out", expected)


@pytest.mark.parametrize("method", ["bitsandbytes", "awq", "mxfp4", "fp8"])
def test_floats_under_a_leftover_quantization_config(method, fine_tune, tmp_path):
    source = shutil.copytree(fine_tune, tmp_path / "source")
    edit_config(source, lambda c: c.update(quantization_config={"quant_method": method}))
    assert agrees(source, tmp_path / "out", saved.logits(fine_tune))
    assert "quantization_config" not in config_of(tmp_path / "out")


@pytest.mark.parametrize(
    ("model_type", "scaling", "settings", "words"),
    [
        ("qwen3_moe", "yarn", {}, "rotary scaling (yarn)"),
        ("mistral", None, {}, "sliding window of 16"),
        ("llama", None, {"hidden_act": "gelu"}, "hidden_act = gelu"),
        ("glm", None, {"partial_rotary_factor": 0.5}, "rotary share"),
    ],
)
def test_a_setting_that_mlx_lm_ignores_is_named_once_and_on_the_card(
    model_type, scaling, settings, words, tmp_path, caplog
):
    source = saved.save(tmp_path / "source", model_type, scaling, **settings)
    assert not agrees(source, tmp_path / "out")
    assert caplog.text.count(words) == 1
    assert words in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.parametrize(
    ("model_type", "change", "words"),
    [
        ("olmo3", lambda c: c["rope_parameters"]["full_attention"].update(rope_theta=9), "rotary"),
        (
            "cohere2",
            lambda c: c.update(layer_types=sorted(c["layer_types"])[::-1]),
            "order of sliding windows",
        ),
    ],
)
def test_a_setting_that_mlx_lm_would_get_wrong_is_refused(model_type, change, words, tmp_path):
    source = saved.save(tmp_path / "source", model_type, num_hidden_layers=4)
    edit_config(source, change)
    with pytest.raises(mlx_polar.PolarError, match=f"cannot be given its {words}"):
        mlx_polar.convert(source, tmp_path / "out", method="rtn")


def test_evaluate_scores_a_quantized_checkpoint_as_stock_mlx_lm_misreads_it(
    fine_tune, text_file, tmp_path, caplog
):
    mlx_lm.convert(str(fine_tune), str(tmp_path / "stock"), quantize=True, q_bits=8)
    mlx_polar.convert(fine_tune, tmp_path / "ours", method="rtn", bits=8)
    folders = [tmp_path / "stock", tmp_path / "ours"]
    stock, ours = mlx_polar.evaluate(folders, fine_tune, text=text_file, num_samples=1)
    assert stock["kl"] > 100 * ours["kl"]
    assert caplog.text.count("without its rotary base of 300") == 1
