"""Vision-language models and draft heads, against transformers and stock mlx-vlm."""

import json
import subprocess
import sys

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import sweep
import transformers_models as saved
import vision_models
from polar_fixtures import edit_config, edit_weights
from support import QUICK, config_of, digests, log_softmax

import mlx_polar
from mlx_polar import PolarError
from mlx_polar.calibration import drawing, pictures
from mlx_polar.checkpoint.checkpoint import Checkpoint
from mlx_polar.model import sizes, vision

pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return vision_models.save(tmp_path_factory.mktemp("qwen3_vl"), "qwen3_vl")


@pytest.fixture(scope="module")
def whole(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole") / "out"
    return out, mlx_polar.convert(source, out, **QUICK)


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number in range(3):
        drawing.draw(number, 7).save(folder / f"{number}.jpg")
    return folder


def stock_kl(source, folder):
    found, inputs = vision_models.stock_run(folder)
    p, q = (
        log_softmax(x.astype(np.float64))
        for x in (vision_models.true_logits(source, inputs), found)
    )
    return (np.exp(p) * (p - q)).sum(-1).mean()


@pytest.mark.parametrize(
    ("model_type", "rotated"),
    [("qwen3_5", True), ("qwen3_5_moe", True), ("qwen3_vl", True), ("mistral3", True)]
    + [("idefics3", True), ("gemma3", False), ("gemma4", False)],
)
def test_stock_mlx_vlm_gives_transformers_logits_on_a_picture(model_type, rotated, tmp_path):
    result = sweep.try_with_image(model_type, tmp_path)
    assert (result["wrong"], result["rotated"]) == (False, rotated), result


@pytest.mark.parametrize("model_type", ["idefics2", "llava_next"])
def test_a_type_that_only_mlx_vlm_has_keeps_its_text_and_its_tower(model_type, tmp_path):
    result = sweep.try_tower(model_type, tmp_path)
    assert result.get("wrong") is False, result


def test_a_forecast_reads_no_weights(tmp_path):
    """mlx-vlm's Qwen3.5 evaluates inside its recurrence."""
    model = Checkpoint(vision_models.save(tmp_path, "qwen3_5"), towers=True)
    before = mx.get_active_memory()
    assert sizes.unfused_heads(model.meta) == 4
    mx.synchronize()
    assert mx.get_active_memory() - before < 0.01 * model.nbytes


def test_the_tower_stays_in_floats_and_mlx_lm_still_loads_the_text_model(source, whole):
    out, report = whole
    assert not [
        name for name in mx.load(out / "model.safetensors") if "vision" in name and "scales" in name
    ]
    assert report["towers"] and not report["unquantized"]
    assert mlx_lm.generate(*mlx_lm.load(str(out)), "Hello", max_tokens=4)
    assert 0 < report["image_kl"] < report["image_rtn_kl"]
    assert f"{report['image_kl']:.4f}" in (out / "README.md").read_text()


def test_stock_mlx_vlm_generates_without_this_package(whole, photos):
    script = (
        "import sys; sys.modules['mlx_polar'] = None; from mlx_vlm.generate import main; main()"
    )
    options = [
        "--model",
        whole[0],
        "--image",
        photos / "0.jpg",
        "--prompt",
        "Hi",
        "--max-tokens",
        "3",
    ]
    subprocess.run([sys.executable, "-c", script, *options], check=True, capture_output=True)


def test_text_only_leaves_the_tower_out(source, tmp_path):
    report = mlx_polar.convert(source, out := tmp_path / "out", text_only=True, method="rtn")
    assert not report["towers"] and "vision_config" not in config_of(out)
    assert not any("vis" in name for name in mx.load(out / "model.safetensors"))
    assert "preprocessor_config.json" not in digests(out)


def test_a_writer_that_probing_misses_means_no_rotation(source, tmp_path, monkeypatch):
    find = vision.probe

    def all_but_one(*arguments):
        seen = find(*arguments)
        assert len(seen.writers) == 2  # The merger, and one for the first block.
        return vision.ImageProbe(seen.prompt, seen.rows, seen.writers[1:])

    monkeypatch.setattr(vision, "probe", all_but_one)
    assert not mlx_polar.convert(source, tmp_path / "out", bits=8, **QUICK)["rotated"]
    assert stock_kl(source, tmp_path / "out") < 1e-3


def test_without_a_processor_the_tower_is_kept_and_not_rotated(source, tmp_path):
    bare = saved.save(tmp_path / "bare", "mistral3", sliding_window=None)
    report = mlx_polar.convert(bare, tmp_path / "out", **QUICK)
    assert report["towers"] and not report["rotated"] and report["image_kl"] is None


def test_a_size_target_counts_the_tower_and_rounds_it(source, tmp_path):
    size = mlx_polar.convert(source, tmp_path / "rtn", method="rtn", dtype="bfloat16")["size_bytes"]
    report = mlx_polar.convert(source, tmp_path / "out", max_size=size, **QUICK)
    assert 0.99 * size <= report["size_bytes"] <= size
    assert {layer["bits"] for path, layer in report["layers"].items() if "vision" in path} == {8}
    assert stock_kl(source, tmp_path / "out") < stock_kl(source, tmp_path / "rtn")


def test_a_folder_of_images_and_rows_with_images(source, whole, photos, tmp_path):
    turns = [{"role": "user", "content": "What?"}, {"role": "assistant", "content": "Blots. " * 9}]
    rows = [{"images": [f"photos/{n}.jpg"], "messages": turns} for n in range(2)]
    rows.append({"image": str(photos / "2.jpg"), "question": "Why?", "answer": "Blots."})
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert [picture.answer[:6] for picture in pictures.read(file, 0)] == ["Blots."] * 3
    for data in (photos, file):
        mlx_polar.convert(source, out := tmp_path / f"{data.stem}-out", calibration=data, **QUICK)
        assert digests(out)["model.safetensors"] != digests(whole[0])["model.safetensors"]
    (photos / "1.jpg").write_text("no picture")
    for data, words in [(photos, "1.jpg as an image"), (file, r"1.jpg \(.*line 2\)")]:
        with pytest.raises(PolarError, match=words):
            mlx_polar.convert(source, tmp_path / "bad", calibration=data)


def test_evaluate_takes_images(source, whole, photos, llama, tmp_path):
    mlx_polar.convert(source, tmp_path / "rtn", method="rtn", bits=3)
    models = [source, whole[0], tmp_path / "rtn"]
    same, ours, plain = mlx_polar.evaluate(models, source, images=photos, sequence_length=24)
    assert abs(same["kl"]) < 1e-5 < ours["kl"] < plain["kl"] and ours["windows"] == 3
    assert plain["kl"] == pytest.approx(stock_kl(source, tmp_path / "rtn"), rel=0.5)
    with pytest.raises(PolarError, match="no vision tower"):
        mlx_polar.evaluate(llama, images=photos)


def test_mlx_vlm_is_imported_only_for_towers(llama, tmp_path):
    script = "import sys, mlx_polar; mlx_polar.convert(*sys.argv[1:], method='rtn')"
    script += "; assert 'mlx_vlm' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, llama, tmp_path / "out"], check=True)


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    """Qwen3.5 with an MTP head, whose block is a copy of the attention block."""
    source = vision_models.save(tmp_path_factory.mktemp("mtp"), "qwen3_5")

    def add(weights):
        block = "model.language_model.layers.1."
        own = {n.replace(block, "mtp.layers.0."): w for n, w in weights.items() if block in n}
        norms = ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
        weights |= own | {f"mtp.{name}.weight": mx.zeros(128) for name in norms}
        weights["mtp.fc.weight"] = mx.random.normal((128, 256), key=mx.random.key(0)) / 16

    edit_weights(source, add)
    edit_config(source, lambda c: c["text_config"].update(mtp_num_hidden_layers=1))
    return source


def test_without_the_option_the_head_is_dropped_and_not_claimed(with_head, tmp_path, caplog):
    caplog.set_level("INFO", "mlx_polar")
    mlx_polar.convert(with_head, tmp_path / "out", method="rtn")
    assert "MTP draft head is dropped" in caplog.text
    assert config_of(tmp_path / "out")["text_config"]["mtp_num_hidden_layers"] == 0


def test_the_head_drafts_for_our_checkpoint_as_well_as_for_a_plain_one(with_head, tmp_path):
    from mlx_vlm.utils import load_model

    def drafts(name):
        model, head = load_model(tmp_path / name), load_model(tmp_path / f"{name}-mtp")
        tokens = mx.array(saved.TOKENS)
        hidden = model.language_model(tokens, return_hidden=True).hidden_states[-1]
        logits = head.training_logits(tokens[:, 1:], hidden[:, :-1], mx.ones((1, 39)), model)
        return np.array(logits)

    runs = {"exact": {"format": "dense"}, "rtn": {"method": "rtn"}, "cec": QUICK}
    for name, settings in runs.items():
        mlx_polar.convert(with_head, tmp_path / name, mtp=True, **settings)
    ours, plain = (np.linalg.norm(drafts(name) - drafts("exact")) for name in ("cec", "rtn"))
    assert ours < 1.05 * plain


def test_mtp_needs_a_head(llama, tmp_path):
    with pytest.raises(PolarError, match="--mtp needs"):
        mlx_polar.convert(llama, tmp_path / "out", mtp=True)


def test_no_rotate_keeps_the_last_norms_output(llama, tmp_path):
    mlx_polar.convert(llama, tmp_path / "out", rotate=False, bits=8, **QUICK)
    states = [
        mlx_lm.load(str(f))[0].model(mx.array(saved.TOKENS)) for f in (llama, tmp_path / "out")
    ]
    assert mx.linalg.norm(states[1] - states[0]) < 0.05 * mx.linalg.norm(states[0])
