import json
import shutil
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import tiny_models
from polar_fixtures import edit_config, edit_weights
from support import (
    QUICK,
    TOKENS,
    config_of,
    digests,
    own_text,
    stock_kl,
    stock_logits,
    weight_bytes,
)

import mlx_polar
from mlx_polar import PolarError
from mlx_polar.checkpoint import writer
from mlx_polar.conversion import check
from mlx_polar.quant.quantized import Quantized


@pytest.fixture
def source(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "source")


def layout(folder):
    return {name: (x.shape, x.dtype) for name, x in mx.load(folder / "model.safetensors").items()}


def test_cec_has_far_less_error_than_plain_rounding(llama, converted):
    """On new text of the model's own. On random tokens, which it never writes, a little less."""
    for tokens, share in [(own_text(llama), 0.4), (TOKENS, 0.95)]:
        cec, rtn = (stock_kl(llama, converted / name, tokens) for name in ("cec", "rtn"))
        assert cec < share * rtn


def test_rtn_is_stock_and_cec_has_the_same_tensors(llama, converted, tmp_path):
    mlx_lm.convert(str(llama), str(tmp_path / "stock"), quantize=True)
    assert layout(converted / "cec") == layout(tmp_path / "stock")
    np.testing.assert_array_equal(stock_logits(converted / "rtn"), stock_logits(tmp_path / "stock"))
    ours, stock = config_of(converted / "cec"), config_of(tmp_path / "stock")
    assert ours["quantization"] == ours["quantization_config"] == stock["quantization"]
    assert mlx_lm.generate(*mlx_lm.load(str(converted / "cec")), "Hello", max_tokens=4)


def test_the_same_seed_gives_the_same_bytes_and_another_does_not(llama, converted, tmp_path):
    for seed in (0, 1):
        mlx_polar.convert(llama, tmp_path / str(seed), seed=seed, **QUICK)
    assert digests(tmp_path / "0") == digests(converted / "cec")
    assert (
        digests(tmp_path / "1")["model.safetensors"] != digests(tmp_path / "0")["model.safetensors"]
    )


@pytest.mark.parametrize("format", ["affine", "polar"])
@pytest.mark.parametrize("method", ["awq", "rdq"])
def test_the_scale_search_protects_loud_channels(method, format, source, tmp_path):
    def loud(weights):
        for name in [name for name in weights if name.endswith("layernorm.weight")]:
            weights[name] = weights[name] * mx.where(mx.arange(128) % 32 == 0, 4, 0.3).astype(
                mx.bfloat16
            )

    edit_weights(source, loud)
    settings = {"format": format, "group_size": 64, "embed_bits": 8}
    mlx_polar.convert(source, tmp_path / "a", method=method, **settings, **QUICK)
    mlx_polar.convert(source, tmp_path / "b", method="rtn", **settings)
    found, plain = (stock_kl(source, tmp_path / name, trust_remote_code=True) for name in "ab")
    assert found < 0.8 * plain


def test_the_report_is_true_and_on_the_card(llama, tmp_path):
    with mock.patch.object(check, "_compare", wraps=check._compare) as compare:
        report = mlx_polar.convert(llama, tmp_path / "out", bits=3, embed_bits=6, **QUICK)
    count = sum(x.size for x in mx.load(llama / "model.safetensors").values())
    assert report["size_bytes"] == weight_bytes(tmp_path / "out")
    assert report["bpw"] == pytest.approx(8 * report["size_bytes"] / count)
    held_back = np.array(compare.call_args.args[2])[1:, :-1]
    assert report["tokens"] == held_back.size
    assert report["kl"] == pytest.approx(stock_kl(llama, tmp_path / "out", held_back), rel=0.01)
    quantization = config_of(tmp_path / "out")["quantization"]
    assert quantization["bits"] == 3
    assert quantization["lm_head"]["bits"] == quantization["model.embed_tokens"]["bits"] == 6
    card = (tmp_path / "out" / "README.md").read_text()
    assert f"{report['kl']:.4f}" in card and "--bits 3" in card and str(llama.parent) not in card


def test_names_stay_text_on_the_card(llama, tmp_path):
    pins = {"v_pro[j;\n# <script>`x`]": 6}
    mlx_polar.convert(llama, tmp_path / "out", method="rtn", layer_bits=pins)
    card = (tmp_path / "out" / "README.md").read_text()
    assert "--layer-bits 'v_pro[j;\n    # <script>`x`]=6'" in card


def test_the_sources_files_are_copied_and_nothing_else_is(source, tmp_path):
    (source / "LICENSE").write_bytes(b"\xef\xbb\xbfMine\r\n")
    (source / "generation_config.json").write_text('{"eos_token_id": [257, 10]}')
    private = {"notes.txt", "train.py", "LICENSE_KEY.txt", "customers.model"}
    for name in private:
        (source / name).write_text("private")
    before = digests(source)
    mlx_polar.convert(source, tmp_path / "out", method="rtn", trust_remote_code=True)
    copied = {name for name, _ in before.items() & digests(tmp_path / "out").items()}
    assert copied == before.keys() - {"config.json", "model.safetensors", *private}
    assert digests(source) == before
    assert mlx_lm.load(str(tmp_path / "out"))[1].eos_token_ids == {257, 10}


def test_trusted_code_is_copied_with_its_imports_and_home_paths_are_not(
    source, tmp_path, monkeypatch
):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    (source / "own.py").write_text(
        "from mlx_lm.models.llama import *\nif 0:\n    from .part import x"
    )
    (source / "part.py").write_text("x = 1")
    edit_config(source, lambda c: c.update(model_file="own.py", _name_or_path="/Users/ann/a"))
    settings = json.loads((source / "tokenizer_config.json").read_text())
    settings |= {"name_or_path": "/Users/ann/a", "tokenizer_file": "C:\\Users\\ann\\t.json"}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    mlx_polar.convert(source, out := tmp_path / "out", method="rtn", trust_remote_code=True)
    assert {file.name for file in out.glob("*.py")} == {"own.py", "part.py"}
    assert not [file for file in out.iterdir() if b"Users" in file.read_bytes()]


def test_the_index_names_only_the_outputs_shards(llama, converted, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 100_000)
    mlx_polar.convert(llama, tmp_path / "many", method="rtn")
    monkeypatch.undo()
    mlx_polar.convert(tmp_path / "many", tmp_path / "one", format="dense")
    for name, several in [("many", True), ("one", False)]:
        index = json.loads((tmp_path / name / "model.safetensors.index.json").read_text())
        files = list((tmp_path / name).glob("*.safetensors"))
        assert index["weight_map"] == {key: f.name for f in files for key in mx.load(f)}
        assert (len(files) > 1) == several
    np.testing.assert_array_equal(stock_logits(tmp_path / "many"), stock_logits(converted / "rtn"))


@pytest.mark.parametrize("out", ["source", "source/config.json", "full"])
def test_an_existing_output_is_refused_and_untouched(out, source, tmp_path):
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / ".hidden").write_text("mine")
    before = digests(tmp_path)
    with pytest.raises(PolarError, match="already exists"):
        mlx_polar.convert(source, tmp_path / out)
    assert digests(tmp_path) == before


def test_an_empty_folder_and_new_parents_are_fine(llama, tmp_path):
    (tmp_path / "empty").mkdir()
    for out in (tmp_path / "empty", tmp_path / "a" / "b"):
        mlx_polar.convert(llama, out, method="rtn")
        assert (out / "config.json").exists()


@pytest.mark.parametrize("claimed", [True, False])
def test_a_config_that_is_wrong_about_the_tie(claimed, tmp_path):
    honest = tiny_models.save(tmp_path / "honest", "llama", tie_word_embeddings=not claimed)
    source = shutil.copytree(honest, tmp_path / "source")
    edit_config(source, lambda config: config.update(tie_word_embeddings=claimed))
    mlx_polar.convert(source, tmp_path / "out", bits=8, **QUICK)
    assert config_of(tmp_path / "out")["tie_word_embeddings"] is not claimed
    assert stock_kl(honest, tmp_path / "out") < 0.003


def test_odd_widths_get_the_largest_group_that_fits_or_are_named(tmp_path, caplog):
    caplog.set_level("INFO", "mlx_polar")
    odd = {"hidden_size": 96, "intermediate_size": 80, "num_hidden_layers": 1}
    source = tiny_models.save(tmp_path / "source", "llama", **odd)
    report = mlx_polar.convert(source, tmp_path / "out", bits=8, group_size=128, **QUICK)
    assert report["layers"]["model.embed_tokens"]["group_size"] == 32
    assert report["unquantized"] == ["model.layers.0.mlp.down_proj"]
    assert "model.layers.0.mlp.down_proj" in caplog.text
    assert stock_kl(source, tmp_path / "out") < 0.003


@pytest.mark.parametrize("method", ["cec", "rtn", "polarquant"])
@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
def test_a_nan_is_refused_by_name(name, method, source, tmp_path):
    def spoil(weights):
        flat = weights[name].flatten()
        flat[5] = mx.nan
        weights[name] = flat.reshape(weights[name].shape)

    edit_weights(source, spoil)
    with pytest.raises(PolarError, match=name):
        mlx_polar.convert(source, tmp_path / "out", method=method, **QUICK)
    assert not (tmp_path / "out").exists()


def test_a_wrong_fold_gives_an_error_and_no_checkpoint(llama, tmp_path, monkeypatch):
    divide = Quantized.divide_rows
    monkeypatch.setattr(Quantized, "divide_rows", lambda layer, by: divide(layer, by * 3))
    with pytest.raises(PolarError, match="broken"):
        mlx_polar.convert(llama, tmp_path / "out", **QUICK)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_packed_expanded_and_exported_polar_agree_and_feed_int4(model_type, tmp_path):
    source = tiny_models.save(tmp_path / "source", model_type, dtype="float32")
    mlx_polar.convert(source, tmp_path / "q5", method="polarquant")
    mlx_polar.convert(tmp_path / "q5", tmp_path / "dense", format="dense")
    assert not {"polar", "model_file", "quantization"} & config_of(tmp_path / "dense").keys()
    for mode in ("packed", "expanded"):
        logits = mlx_polar.load(tmp_path / "q5", mode=mode)[0](mx.array(TOKENS))
        np.testing.assert_allclose(logits, stock_logits(tmp_path / "dense"), atol=2e-3)
    for name in ("q5", "dense"):
        mlx_polar.convert(tmp_path / name, tmp_path / f"{name}-4", method="rtn", bits=4)
    np.testing.assert_array_equal(*(stock_logits(tmp_path / f"{n}-4") for n in ("q5", "dense")))
    tensors = mx.load(tmp_path / "q5" / "model.safetensors")
    assert (
        8 * (tensors["lm_head.weight"].nbytes + tensors["lm_head.norms"].nbytes)
        == 5.125 * 320 * 128
    )


def test_a_quantized_source_calibrates(converted, tmp_path):
    mlx_polar.convert(converted / "rtn", tmp_path / "out", bits=8, **QUICK)
    assert stock_kl(converted / "rtn", tmp_path / "out") < 0.003


def test_the_papers_mixed_widths(llama, tmp_path):
    report = mlx_polar.convert(llama, tmp_path / "out", method="polarquant", recipe="polar-mixed")
    bits = {path.rpartition(".")[2]: layer["bits"] for path, layer in report["layers"].items()}
    expected = {"gate": 3, "up": 3, "down": 4, "q": 5, "k": 5, "v": 5, "o": 6}
    assert bits == {f"{k}_proj": v for k, v in expected.items()} | {"embed_tokens": 5, "lm_head": 6}


def test_a_job_that_cannot_fit_is_refused_at_once(llama, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1000))
        with pytest.raises(PolarError, match="of disk.*--mlx-path"):
            mlx_polar.convert(llama, tmp_path / "out")
    monkeypatch.setattr("mlx_polar.conversion.forecast.memory_limit", lambda: 10**8)
    with pytest.raises(PolarError, match="of memory.*--method rtn"):
        mlx_polar.convert(llama, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 7}, "--bits"),
        ({"bits": 4.0}, "--bits"),
        ({"calibration": ""}, "--calibration is empty"),
        ({"method": "gptq"}, "--method"),
        ({"num_samples": 0}, "--num-samples"),
        ({"num_samples": 10**6}, "--num-samples"),
        ({"sequence_length": 0}, "--sequence-length"),
        ({"seed": -1}, "--seed"),
        ({"bits": 4, "target_bpw": 4.5}, "--target-bpw does not go with --bits"),
        ({"method": "rtn", "max_size": "1GB"}, "needs --method cec"),
        ({"method": "rtn", "calibration": "x"}, "does not calibrate"),
        ({"format": "dense", "bits": 4}, "quantizes nothing"),
        ({"max_size": "big"}, "4.8GB"),
        ({"target_bpw": float("nan")}, "positive"),
        ({"calibration": "absent.txt"}, "absent.txt"),
    ],
)
def test_bad_settings_are_refused_before_the_source_is_looked_for(settings, message, tmp_path):
    with pytest.raises(PolarError, match=message):
        mlx_polar.convert("no/such-model", tmp_path / "out", **settings)


def test_a_length_past_the_models_positions_is_refused(llama, tmp_path):
    with pytest.raises(PolarError, match="limit of 512"):
        mlx_polar.convert(llama, tmp_path / "out", sequence_length=513)
