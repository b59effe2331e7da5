"""Opening checkpoints that are not Polar."""

import inspect
import json
from unittest.mock import Mock

import mlx.core as mx
import mlx_lm
import pytest
import tiny_models
from polar_fixtures import TOKENS, edit_config, edit_weights

from mlx_polar import PolarError, load
from mlx_polar.checkpoint.loader import open_model, open_tokenizer

TIED = "tie_word_embeddings"
NORM = "model.norm.weight"


@pytest.fixture
def folder(tmp_path):
    return tiny_models.save(tmp_path / "model", "llama")


def embedding(weights):
    return next(w for name, w in weights.items() if name.endswith("embed_tokens.weight"))


def test_load_is_mlx_lms_load(folder, tmp_path):
    ours, stock = (list(inspect.signature(f).parameters) for f in (load, mlx_lm.load))
    assert ours == [*stock, "mode"]
    mlx_lm.convert(str(folder), str(tmp_path / "q4"), quantize=True)
    for path in (folder, tmp_path / "q4"):
        options = {"return_config": True, "model_config": {"rope_theta": 50.0}}
        (a, _, config), (b, _, expected) = load(path, **options), mlx_lm.load(path, **options)
        assert type(a) is type(b) and config == config | expected
        assert mx.array_equal(a(TOKENS), b(TOKENS))


def test_open_model_reads_no_weights(folder):
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    open_model(folder)
    assert mx.get_peak_memory() - before < 20_000


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda w: w.pop(NORM), NORM),
        (lambda w: w.update({NORM: mx.ones(3)}), NORM),
        (lambda w: w.update({"model.extra": mx.ones(3)}), "model.extra"),
    ],
)
def test_wrong_tensors_are_named(folder, change, name):
    edit_weights(folder, change)
    with pytest.raises(PolarError, match=name) as caught:
        open_model(folder)
    assert "\n" not in str(caught.value)


def test_a_missing_setting_is_named(folder):
    edit_config(folder, lambda c: c.pop("hidden_size"))
    with pytest.raises(PolarError, match="hidden_size"):
        open_model(folder)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5", "gemma3_text"])
@pytest.mark.parametrize("declared", [True, False, None])
@pytest.mark.parametrize("head", ["own", "copy", "none"])
def test_the_head_is_the_one_shipped_or_else_the_embedding(tmp_path, model_type, declared, head):
    folder = tiny_models.save(tmp_path, model_type, tie_word_embeddings=False)
    if head == "none":
        edit_weights(folder, lambda w: w.pop("lm_head.weight"))
    if head != "own":
        expected = tiny_models.save(tmp_path / "expected", model_type, tie_word_embeddings=False)
        edit_weights(expected, lambda w: w.update({"lm_head.weight": embedding(w)}))
    if head == "copy":
        edit_weights(folder, lambda w: w.update({"lm_head.weight": embedding(w)}))
    logits = mlx_lm.utils.load_model(folder if head == "own" else expected)[0](TOKENS)

    def declare(config):
        for level in (config, config.get("text_config", {})):
            level.pop(TIED, None)
            level.update({} if declared is None else {TIED: declared})

    edit_config(folder, declare)
    model, config = open_model(folder)
    assert mx.array_equal(model(TOKENS), logits)
    has_head = any(path.endswith("lm_head") for path, _ in model.named_modules())
    assert config[TIED] == config.get("text_config", config)[TIED] == (not has_head)


def test_an_architecture_that_cannot_tie_copies_the_embedding(tmp_path):
    folder = tiny_models.save(tmp_path, "stablelm")
    edit_weights(folder, lambda w: w.pop("lm_head.weight"))
    model, config = open_model(folder)
    assert mx.array_equal(model.lm_head.weight, model.model.embed_tokens.weight)
    assert config[TIED] is False


def test_an_architecture_that_always_ties_takes_only_a_copy(tmp_path):
    folder = tiny_models.save(tmp_path, "gemma2")
    edit_weights(folder, lambda w: w.update({"lm_head.weight": embedding(w)}))
    assert open_model(folder)[1][TIED] is True
    edit_weights(folder, lambda w: w.update({"lm_head.weight": embedding(w) * 2}))
    with pytest.raises(PolarError, match="its own lm_head"):
        open_model(folder)


def test_a_model_file_runs_only_with_trust(folder):
    (folder / "own.py").write_text("from mlx_lm.models.llama import Model, ModelArgs")
    edit_config(folder, lambda c: c.update(model_type="novel", model_file="own.py"))
    with pytest.raises(PolarError, match="--trust-remote-code"):
        load(folder)
    assert load(folder, trust_remote_code=True)[0].model_type == "novel"


def test_the_tokenizer_has_every_eos(folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [10, 13]}))
    assert open_tokenizer(folder).eos_token_ids == {10, 13, 257}


def test_a_tokenizer_with_code_is_refused_without_a_prompt(folder, monkeypatch):
    monkeypatch.setattr("builtins.input", prompt := Mock())
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(PolarError, match="--trust-remote-code"):
        open_tokenizer(folder)
    prompt.assert_not_called()


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
def test_a_missing_tokenizer_is_refused(tmp_path, model_type):
    folder = tiny_models.save(tmp_path, model_type)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(PolarError, match="tokenizer.*missing or damaged"):
        open_tokenizer(folder)
