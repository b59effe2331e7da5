"""A result must hold in the dtype that ships, and be no worse than the simple way."""

import math
import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import tiny_models
from polar_fixtures import edit_weights
from support import QUICK, TOKENS, config_of, own_text, stock_kl, stock_logits
from test_adapters import adapter_for

import mlx_polar
from mlx_polar import PolarError
from mlx_polar.calibration.solver import Solver
from mlx_polar.conversion import preflight

EVERY_TOKEN = mx.arange(258).reshape(6, -1)


def with_loud_neuron(folder, token, peak, dtype):
    """One neuron of the first block reaches about `peak` on one token, and rests on the others."""

    def change(w):
        block, axis = "model.layers.0.", mx.arange(128) == 7
        w["model.embed_tokens.weight"][:, 7] = 0
        w["model.embed_tokens.weight"][token, 7] = 200
        w[block + "self_attn.o_proj.weight"][7] = 0
        w[block + "post_attention_layernorm.weight"][7] = 1
        for name in ("gate", "up"):
            w[f"{block}mlp.{name}_proj.weight"][0] = axis * math.sqrt(peak / 128)
        w[block + "mlp.down_proj.weight"] *= 0.1
        w[block + "mlp.down_proj.weight"][:, 0] = 0.3 * mx.sign(mx.sin(mx.arange(128)))

    edit_weights(tiny_models.save(folder, "llama", dtype=dtype), change)
    return folder


def finite(folder):
    return bool(mx.isfinite(mlx_lm.load(str(folder))[0](EVERY_TOKEN)).all())


@pytest.mark.parametrize("rotate", [True, False])
def test_a_fold_does_not_push_a_loud_neuron_past_float16(rotate, tmp_path):
    source = with_loud_neuron(tmp_path / "source", 256, 30_000, "float16")
    mlx_polar.convert(source, tmp_path / "out", rotate=rotate, **QUICK)
    assert config_of(tmp_path / "out")["torch_dtype"] == "float16" and finite(tmp_path / "out")


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [("float16", QUICK), ("float16", {"method": "rtn"}), ("float32", {"target_bpw": 5, **QUICK})],
)
def test_one_rare_token_past_float16_gives_a_dtype_that_holds_it(dtype, settings, tmp_path):
    source = with_loud_neuron(tmp_path / "source", 201, 100_000, dtype)
    mlx_polar.convert(source, tmp_path / "out", **settings)
    assert finite(tmp_path / "out")
    with pytest.raises(PolarError, match="--dtype bfloat16"):
        mlx_polar.convert(source, tmp_path / "half", dtype="float16", **settings)


def test_an_overflow_that_only_the_calibration_text_shows(tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "vocabulary_tokens", lambda *_: mx.array([[1, 2, 3]]))
    source = with_loud_neuron(tmp_path / "source", 256, 100_000, "float16")
    mlx_polar.convert(source, tmp_path / "out", **QUICK)
    assert finite(tmp_path / "out")


def test_an_adapters_grid_is_kept_after_an_overflow(tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "vocabulary_tokens", lambda *_: mx.array([[1, 2, 3]]))
    source = with_loud_neuron(tmp_path / "source", 256, 100_000, "float16")
    mlx_lm.convert(str(source), str(base := tmp_path / "base"), quantize=True, q_bits=6)
    adapter = adapter_for(base, tmp_path / "adapter", 0)
    report = mlx_polar.convert(base, tmp_path / "out", adapter_path=adapter, **QUICK)
    assert finite(tmp_path / "out")
    assert {layer["bits"] for layer in report["layers"].values()} == {6}


def test_evaluate_says_that_a_model_overflows(text_file, tmp_path):
    source = with_loud_neuron(tmp_path / "source", ord("e"), 100_000, "float32")
    mlx_lm.convert(str(source), str(tmp_path / "half"), quantize=True, dtype="float16")
    assert not finite(tmp_path / "half")
    with pytest.raises(PolarError, match="half overflows its own dtype"):
        mlx_polar.evaluate(tmp_path / "half", source, text=text_file, num_samples=1)


@pytest.mark.parametrize(("size", "rotated"), [(10, True), (1000, False)])
def test_the_rotation_is_left_out_where_it_does_harm(size, rotated, llama, tmp_path):
    def loud(w):
        w["model.embed_tokens.weight"] /= w["model.embed_tokens.weight"].std()
        w["model.embed_tokens.weight"][:, 7] = size
        for name in (name for name in w if name.endswith("norm.weight")):
            w[name] *= math.sqrt(1 + size**2 / 128)
            w[name][7] = 1 / size

    edit_weights(source := shutil.copytree(llama, tmp_path / "source"), loud)
    options = QUICK | {"num_samples": 16}  # With fewer, the louder model is at the check's limit.
    assert mlx_polar.convert(source, tmp_path / "out", **options)["rotated"] == rotated
    mlx_polar.convert(source, tmp_path / "straight", rotate=False, **options)
    ours, straight = (stock_kl(source, tmp_path / n, own_text(source)) for n in ("out", "straight"))
    assert ours <= 1.1 * straight


def test_plain_rounding_is_scored_beside_the_result(llama, converted, text_file, tmp_path):
    report = mlx_polar.convert(llama, tmp_path / "out", num_samples=32, sequence_length=128)
    plain = stock_kl(llama, converted / "rtn", own_text(llama))
    assert report["rtn_kl"] == pytest.approx(plain, rel=0.3)
    assert 0 < report["kl_error"] < report["kl"] < report["rtn_kl"] - 3 * report["rtn_kl_error"]


def test_a_calibration_that_does_harm_gives_way_to_plain_rounding(
    llama, converted, tmp_path, monkeypatch, caplog
):
    round_rows = Solver._round_rows

    def noisy(self, factor, grid, weight):
        return round_rows(self, factor, grid, weight + 0.03 * mx.random.normal(weight.shape))

    monkeypatch.setattr(Solver, "_round_rows", noisy)
    assert not mlx_polar.convert(llama, tmp_path / "out", **QUICK)["calibrated"]
    np.testing.assert_array_equal(stock_logits(tmp_path / "out"), stock_logits(converted / "rtn"))
    assert "plain rounding" in caplog.text
    assert "plainly rounded" in (tmp_path / "out" / "README.md").read_text()


def test_at_8_bits_the_codes_suit_the_scales_as_they_are_stored(llama, tmp_path):
    mlx_lm.convert(str(llama), str(tmp_path / "stock"), quantize=True, q_bits=8)
    mlx_polar.convert(llama, tmp_path / "ours", method="rtn", bits=8)
    assert stock_kl(llama, tmp_path / "ours") < 0.8 * stock_kl(llama, tmp_path / "stock", TOKENS)


@pytest.mark.parametrize(("damage", "words"), [(b"", "is damaged"), (None, "is missing")])
def test_drift_needs_the_basis_of_a_rotated_stream(
    damage, words, llama, converted, text_file, tmp_path
):
    basis = shutil.copytree(converted / "cec", tmp_path / "copy") / "stream.basis"
    basis.unlink() if damage is None else basis.write_bytes(basis.read_bytes()[:-50])
    with pytest.raises(PolarError, match=f"stream.basis {words}"):
        mlx_polar.drift(tmp_path / "copy", llama, text=text_file)
