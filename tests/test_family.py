"""From a dry run to several sizes: the cache, predictions, `--fit` and the card."""

import json
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import mlx.core as mx
import pytest
import tiny_models
from huggingface_hub import ModelCard
from support import QUICK, digests, own_text, prose, stock_kl, weight_bytes

import mlx_polar
from mlx_polar import PolarError, machine
from mlx_polar.calibration import sampler
from mlx_polar.checkpoint import cache as caching
from mlx_polar.checkpoint import card
from mlx_polar.checkpoint.checkpoint import Checkpoint
from mlx_polar.cli import arguments, main
from mlx_polar.conversion import bits, measurements
from mlx_polar.formats import FORMATS
from mlx_polar.model.sizes import running_bytes
from mlx_polar.options import Options


def forbid_measuring(monkeypatch):
    for module, name in ((sampler, "write"), (bits, "measure"), (measurements, "surveyed")):
        monkeypatch.setattr(module, name, lambda *args, **kwargs: pytest.fail("measured again"))


def test_a_dry_run_predicts_a_size_that_reuses_its_measurements(
    llama, tmp_path, cache, monkeypatch
):
    text = own_text(llama)
    mlx_polar.convert(llama, tmp_path / "fresh", target_bpw=4.5, **QUICK)
    shutil.rmtree(cache)
    sizes = mlx_polar.convert(llama, tmp_path / "none", dry_run=True, **QUICK)["sizes"]
    forbid_measuring(monkeypatch)
    mlx_polar.convert(llama, tmp_path / "again", target_bpw=4.5, **QUICK)
    assert digests(tmp_path / "again") == digests(tmp_path / "fresh")
    assert [row["kl"] for row in sizes] == sorted((row["kl"] for row in sizes), reverse=True)
    (row,) = (row for row in sizes if row["bpw"] == 4.5)
    assert row["size_bytes"] == pytest.approx(weight_bytes(tmp_path / "again"), rel=0.01)
    assert 0.5 < row["kl"] / stock_kl(llama, tmp_path / "again", text) < 2


@pytest.mark.parametrize("change", ["weights", "version", "seed"])
def test_measurements_serve_one_source_and_version(change, tmp_path, cache, monkeypatch):
    source, options = tiny_models.save(tmp_path / "source", "llama"), {"dry_run": True, **QUICK}
    mlx_polar.convert(source, tmp_path / "out", **options)
    if change == "weights":
        tiny_models.save(source, "llama", seed=1)
    elif change == "version":
        monkeypatch.setattr("mlx_polar.checkpoint.checkpoint.__version__", "99")
    else:
        options["seed"] = 1
    forbid_measuring(monkeypatch)
    with pytest.raises(pytest.fail.Exception, match="measured again"):
        mlx_polar.convert(source, tmp_path / "out", **options)


def test_the_users_text_is_not_kept(llama, text_file, tmp_path, cache):
    (other := tmp_path / "other.txt").write_text(prose(seed=1), "utf-8")
    for text in (text_file, other):
        mlx_polar.convert(llama, tmp_path / "out", dry_run=True, calibration=text, **QUICK)
    one, two = (
        [x for file in sorted(entry.glob("*.safetensors")) for x in mx.load(file).values()]
        for entry in cache.iterdir()
    )
    differing = [x for x, y in zip(one, two, strict=True) if not mx.array_equal(x, y)]
    assert differing and not [x for x in differing if mx.issubdtype(x.dtype, mx.integer)]


def test_the_cache_drops_what_was_used_longest_ago(cache, monkeypatch):
    monkeypatch.setattr(caching, "MAX_BYTES", 10_000)
    folders = {}
    for name in "abac":
        with caching.entry(name, None) as entry:
            entry.save("x", {"x": mx.zeros(1000)})
            folders[name] = entry.file("x")
    assert [name for name, file in folders.items() if file.exists()] == ["a", "c"]


def test_fit_fills_what_the_cache_and_the_activations_leave(llama, tmp_path, monkeypatch):
    room = weight_bytes(llama) // 4 + running_bytes(Checkpoint(llama).model(), 256)
    monkeypatch.setattr(machine, "mac_working_set", lambda memory: room * memory // 16 // 10**9)
    options = {"fit": "16GB", "dry_run": True, **QUICK}
    report = mlx_polar.convert(llama, tmp_path / "out", context=256, **options)
    assert 0.97 < report["size_bytes"] / (weight_bytes(llama) // 4) <= 1
    with pytest.raises(PolarError, match="Lower --context"):
        mlx_polar.convert(llama, tmp_path / "out", context=100_000, **options)


def test_mlx_lms_flags_work(llama, tmp_path, capsys):
    line = ["convert", "--hf-path", str(llama), "--mlx-path", str(tmp_path / "out"), "--json"]
    main([*line, "--method", "rtn", "-q", "--q-bits", "3", "--q-group-size", "32"])
    layers = json.loads(capsys.readouterr().out)["layers"]
    assert layers["model.layers.0.mlp.up_proj"] == {"bits": 3, "group_size": 32}


def test_a_card_inherits_the_licence_and_its_commands_parse(llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    front = "\ufeff---\r\nlicense: apache-2.0\r\nlanguage:\r\n- fr\r\n---\r\n# Tiny\r\n"
    (source / "README.md").write_bytes(front.encode())
    report = mlx_polar.convert(source, out := tmp_path / "out", **QUICK)
    local = ModelCard.load(out / "README.md")
    assert str(tmp_path) not in str(local) and local.data.base_model is None
    assert f"{report['kl']:.4f} ± {report['kl_error']:.4f} | {report['rtn_kl']:.4f}" in local.text

    checkpoint = Checkpoint(source)
    checkpoint.name = "owner/Tiny"
    options = Options(layer_bits={"*.v_proj": 6}, upload_repo="me/tiny")
    card.write_card(out, checkpoint, options, FORMATS["affine"], report)
    hub = ModelCard.load(out / "README.md")
    found = hub.data.license, hub.data.language, hub.data.base_model, hub.data.base_model_relation
    assert found == ("apache-2.0", ["fr"], "owner/Tiny", "quantized")
    lines = [shlex.split(line) for line in hub.text.splitlines() if line.startswith("    ")]
    recipe = arguments.parser("convert").parse_args([*lines[-1], "--mlx-path", "out"])
    assert recipe.layer_bits == options.layer_bits and "me/tiny" in lines[0]


def test_the_example_writes_three_sizes_with_cards(llama, tmp_path, monkeypatch):
    example = Path(__file__).parents[1] / "examples" / "publish_family.py"
    monkeypatch.setattr(sys, "argv", [str(example), str(llama), str(tmp_path)])
    runpy.run_path(str(example), run_name="__main__")
    folders = sorted(file.parent for file in tmp_path.glob("*/README.md"))
    small, medium, large = (stock_kl(llama, folder) for folder in folders)
    assert small > medium > large
