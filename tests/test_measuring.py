import json
import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tiny_models
from support import QUICK, log_softmax, prose, stock_logits, weight_bytes

import mlx_polar.cli
from mlx_polar import PolarError
from mlx_polar.model import scoring
from mlx_polar.quant import hadamard

BOS = 256


def byte_windows(file, length, stride):
    data = list(file.read_bytes())
    starts = range(0, len(data) - length + 2, stride)
    return np.array([[BOS, *data[start : start + length - 1]] for start in starts])


@pytest.fixture
def short_text(tmp_path):
    (tmp_path / "short.txt").write_text(prose(12), "utf-8")
    return tmp_path / "short.txt"


def test_evaluate_equals_stock_logits_in_float64(llama, converted, short_text):
    folders = [converted / "cec", converted / "rtn"] * 2 + [llama]
    rows = mlx_polar.evaluate(folders, llama, text=short_text, sequence_length=64)
    tokens = byte_windows(short_text, 64, 63)
    p = log_softmax(stock_logits(llama, tokens))[:, :-1]
    for row, folder in zip(rows, folders, strict=True):
        q = log_softmax(stock_logits(folder, tokens))[:, :-1]
        kl, loss = (np.exp(p) * (p - q)).sum(-1), -np.take_along_axis(q, tokens[:, 1:, None], -1)
        expected = {
            "ppl": np.exp(loss.mean()),
            "kl": kl.mean(),
            "kl_error": kl.mean(1).std(ddof=1) / len(kl) ** 0.5,
            "kl_p99": np.percentile(kl, 99),
            "top1": (p.argmax(-1) == q.argmax(-1)).mean(),
            "tokens": kl.size,
            "size_bytes": weight_bytes(folder),
        }
        assert {key: row[key] for key in expected} == pytest.approx(expected, rel=3e-3, abs=1e-6)


@pytest.mark.parametrize("model_type", ["gemma2", "granite", "qwen3_5_moe", "iquestloopcoder"])
def test_sliding_windows_score_each_token_once(model_type, short_text, tmp_path):
    source = tiny_models.save(tmp_path / "source", model_type)
    [row] = mlx_polar.evaluate(source, text=short_text, sequence_length=64, stride=16)
    tokens = byte_windows(short_text, 64, 16)
    q = log_softmax(stock_logits(source, tokens))[:, :-1]
    loss = -np.take_along_axis(q, tokens[:, 1:, None], -1)[..., 0]
    once = np.concatenate([loss[0], loss[1:, -16:].ravel()])
    assert (row["tokens"], row["kl"]) == (once.size, None)
    assert row["ppl"] == pytest.approx(np.exp(once.mean()), rel=1e-3)


def test_the_batch_size_changes_nothing(llama, converted, short_text, monkeypatch):
    def measure():
        return mlx_polar.evaluate(converted / "rtn", llama, text=short_text, sequence_length=32)[0]

    whole = measure()
    monkeypatch.setattr(scoring, "PASS_TOKENS", 100)
    monkeypatch.setattr(scoring, "_HELD_WEIGHTS", 0)
    for key, value in measure().items():
        assert value == (
            pytest.approx(whole[key], rel=1e-4) if type(value) is float else whole[key]
        )


def test_different_vocabularies_are_refused(llama, short_text, tmp_path):
    other = shutil.copytree(llama, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text("utf-8"))
    tokenizer["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(PolarError, match="different vocabularies"):
        mlx_polar.evaluate(other, llama, text=short_text)


def test_the_default_text_is_wikitext_from_the_hub(llama, short_text, tmp_path, monkeypatch):
    with pytest.raises(PolarError, match="--text"):
        mlx_polar.evaluate(llama)
    lines = prose(12).splitlines()
    pyarrow.parquet.write_table(pyarrow.table({"text": lines}), tmp_path / "test.parquet")
    monkeypatch.setattr(
        "mlx_polar.measure.texts.hf_hub_download", lambda *a, **k: tmp_path / "test.parquet"
    )
    short_text.write_text("\n\n".join(lines), "utf-8")
    [default], [given] = (mlx_polar.evaluate(llama, text=text) for text in (None, short_text))
    assert default == given | {"text": "WikiText-2 test"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stride": 65, "sequence_length": 64}, "--stride"),
        ({"sequence_length": 4096}, "limit of 512"),
        ({"num_samples": 0}, "--num-samples"),
        ({"plot": "a.png"}, "--reference"),
    ],
)
def test_bad_evaluation_settings(settings, message, llama, short_text):
    with pytest.raises(PolarError, match=message):
        mlx_polar.evaluate(llama, text=short_text, **settings)


def test_drift_equals_the_stock_blocks_outputs(llama, converted, short_text, tmp_path):
    def first_block(folder):
        model, _ = mlx_lm.load(str(folder))
        model.set_dtype(mx.float32)
        h = model.model.embed_tokens(mx.array(byte_windows(short_text, 64, 63)))
        return np.array(model.layers[0](h, "causal").flatten(0, 1)).astype(np.float64)

    folders, plot = [converted / "rtn", converted / "cec", llama], tmp_path / "drift.png"
    settings = {"text": short_text, "sequence_length": 64, "num_samples": 99, "plot": plot}
    report = mlx_polar.drift(folders, llama, **settings)
    plain, rotated, same = report["models"]
    p, q = first_block(llama), first_block(converted / "rtn")
    kl = np.log(p.std(0) / q.std(0)) + (q.var(0) + (q - p).mean(0) ** 2) / (2 * p.var(0)) - 0.5
    error = np.linalg.norm(q - p, axis=1) / np.linalg.norm(p, axis=1)
    found = [plain["blocks"][0][key] for key in ("drift_kl", "relative_error", "variance")]
    assert found == pytest.approx([kl.mean(), error.mean(), q.var()], rel=1e-3)
    assert (
        same["total_drift_kl"]
        == 0
        < rotated["total_relative_error"]
        < plain["total_relative_error"]
    )
    totals = [[row[key] for row in report["models"]] for key in ("total_drift_kl", "log_ppl")]
    assert report["correlation"] == pytest.approx(np.corrcoef(totals)[0, 1])
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_drift_undoes_a_tilt_and_follows_a_re_export(short_text, tmp_path):
    source = tiny_models.save(tmp_path / "source", "qwen2", tie_word_embeddings=True)
    assert mlx_polar.convert(source, tmp_path / "a", bits=2, embed_bits=4, **QUICK)["rotated"]
    mlx_polar.convert(tmp_path / "a", tmp_path / "b", format="dense")
    mlx_polar.convert(source, tmp_path / "c", bits=2, embed_bits=4, rotate=False, **QUICK)
    rows = mlx_polar.drift([tmp_path / name for name in "abc"], source, text=short_text)["models"]
    a, b, c = (row["total_relative_error"] for row in rows)
    assert a == pytest.approx(b, rel=0.02) and a == pytest.approx(c, rel=0.15)


def test_parity_passes_and_carries_results_between_machines(tmp_path):
    report = mlx_polar.parity(save=tmp_path / "a.json")
    assert report["passed"] and report["versions"]["mlx"] == mx.__version__
    assert [row["bits"] for row in report["decoding"] if row["speed"] > 0] == [4, 2, 3, 4]
    assert 10e9 < report["forecast"]["disk"] < 30e9
    saved = json.loads((tmp_path / "a.json").read_text())
    saved["results"]["solver"] = [1.1 * value for value in saved["results"]["solver"]]
    (tmp_path / "b.json").write_text("\ufeff" + json.dumps(saved), "utf-8")
    checks = mlx_polar.parity(compare=tmp_path / "b.json")["checks"]
    assert [(c["check"], c["against"][:5]) for c in checks if not c["passed"]] == [
        ("solver", "saved")
    ]
    with pytest.raises(PolarError, match="new file"):
        mlx_polar.parity(save=tmp_path / "a.json")
    (tmp_path / "c.json").write_text("[]")
    with pytest.raises(PolarError, match="not written by"):
        mlx_polar.parity(compare=tmp_path / "c.json")


def test_parity_fails_on_a_planted_error(monkeypatch, capsys):
    rotate = hadamard.rotate
    monkeypatch.setattr(hadamard, "rotate", lambda x, block: rotate(x, block) * 1.001)
    with pytest.raises(SystemExit) as stop:
        mlx_polar.cli.main(["parity"])
    assert stop.value.code == 1 and "MISMATCH" in capsys.readouterr().out
