"""Finding and checking checkpoints. The hub is always a mock."""

import json
import resource
import struct
from types import SimpleNamespace
from unittest.mock import Mock

import mlx.core as mx
import numpy as np
import pytest
import tiny_models
from huggingface_hub import errors as hub
from huggingface_hub.utils import filter_repo_objects
from polar_fixtures import edit_config, error
from support import QUICK

import mlx_polar
from mlx_polar import PolarError
from mlx_polar.checkpoint import download as downloading
from mlx_polar.checkpoint import source
from mlx_polar.checkpoint.loader import open_model

SMALL = {"config.json", "tokenizer.model", "merges.txt", "chat_template.jinja", "LICENSE"}
SMALL |= {"model.safetensors.index.json", "additional_chat_templates/tools.jinja"}
SHARDS = {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"}
UNWANTED = {"pytorch_model.bin", "model.gguf", "consolidated.safetensors", "onnx/model.onnx"}
UNWANTED |= {"onnx/config.json", "original/model.safetensors", "model/fp32.safetensors"}
RESPONSE = Mock(headers={})


@pytest.fixture
def folder(tmp_path):
    return tiny_models.save(tmp_path, "llama")


@pytest.fixture
def download(monkeypatch):
    monkeypatch.setattr(downloading, "snapshot_download", mock := Mock(return_value="snapshot"))
    return mock


def refused(message, function, *arguments):
    with pytest.raises(PolarError, match=message) as caught:
        function(*arguments)
    assert "\n" not in str(caught.value)


def store_as_fp8(folder, name, suffix, scale, block):
    """Store one weight as E4M3 under scales of this block size, and return its value."""
    shard = folder / "model.safetensors"
    weights = mx.load(shard)
    value = weights[name]
    spread = np.kron(np.atleast_2d(scale), np.ones(block))[: value.shape[0], : value.shape[1]]
    weights[name] = mx.to_fp8(value / mx.array(spread, mx.float32))
    weights[name + suffix] = mx.array(scale, mx.float32)
    weights[name.replace("weight", "input_scale")] = mx.array(1.0)
    mx.eval(weights)
    mx.save_safetensors(shard, weights)
    data = shard.read_bytes()
    end = 8 + struct.unpack_from("<Q", data)[0]
    header = data[8:end].replace(b'"U8"', b'"F8_E4M3"')
    shard.write_bytes(struct.pack("<Q", len(header)) + header + data[end:])
    return value


def test_a_folder_needs_no_hub(download, folder):
    assert downloading.locate(str(folder)) == folder
    assert downloading.download_bytes(folder) == 0
    refused("is a file", downloading.locate, folder / "config.json")
    download.assert_not_called()


@pytest.mark.parametrize(("weights", "expected"), [(False, SMALL), (True, SMALL | SHARDS)])
def test_only_what_is_needed_is_fetched(download, weights, expected):
    downloading.locate("owner/name", "v1", weights=weights)
    options = download.call_args.kwargs
    patterns = {key: options[key] for key in ("allow_patterns", "ignore_patterns")}
    assert set(filter_repo_objects(SMALL | SHARDS | UNWANTED, **patterns)) == expected
    assert options["revision"] == "v1"


def test_download_bytes_counts_what_is_not_cached(download):
    sizes = [(5, True), (7, False), (11, True)]
    download.return_value = [SimpleNamespace(file_size=n, will_download=new) for n, new in sizes]
    assert downloading.download_bytes("owner/name") == 16


def test_a_cache_without_the_licence_serves_offline(download, folder):
    incomplete = hub.LocalEntryNotFoundError("offline")
    incomplete.snapshot_path = str(folder)
    download.side_effect = incomplete
    assert downloading.locate("owner/name") == folder
    assert downloading.download_bytes("owner/name") == 0
    (folder / "model.safetensors").unlink()
    assert downloading.locate("owner/name", weights=False) == folder
    refused("cannot be reached", downloading.locate, "owner/name")


@pytest.mark.parametrize("function", [downloading.locate, downloading.download_bytes])
@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (hub.GatedRepoError("403", response=RESPONSE), "gated.*hf auth login"),
        (hub.RepositoryNotFoundError("404", response=RESPONSE), "spelling"),
        (hub.RevisionNotFoundError("404", response=RESPONSE), "no revision 'v9'"),
        (hub.HFValidationError("bad"), "no folder"),
        (hub.LocalEntryNotFoundError("offline"), "cannot be reached"),
        (OSError("No space\nleft"), "No space left"),
    ],
)
def test_hub_failures_say_what_to_do(download, function, failure, message):
    download.side_effect = failure
    refused(message, function, "owner/name", "v9")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "no model_type"),
        ("{}", "no model_type"),
        ('{"model_type": "novel"}', "'novel'.*upgrade"),
        ('{"model_type": "cache"}', "'cache'"),
        ('{"model_type": "novel", "model_file": "own.py"}', "own.py.*--trust-remote-code"),
    ],
)
def test_a_bad_config_is_refused(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    refused(message, source.read_config, tmp_path)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("settings", "readable"),
    [
        ({"quant_method": "awq", "bits": 4, "version": "GEMM"}, True),
        ({"quant_method": "mxfp4"}, True),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, False),
        ({"quant_method": "gptq", "bits": 4}, False),
        ({"quant_method": "bitsandbytes"}, False),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, False),
        ({"quant_method": "compressed-tensors", "format": "float-quantized"}, False),
        (
            {
                "quant_method": "compressed-tensors",
                "format": "pack-quantized",
                "config_groups": {"a": {"weights": {"num_bits": 8, "group_size": 32}}},
            },
            False,
        ),
    ],
)
def test_foreign_quantization_is_refused_before_the_download(
    tmp_path, nested, settings, readable, download, monkeypatch
):
    entry = {"quantization_config": settings}
    config = {"model_type": "llama"} | ({"text_config": entry} if nested else entry)
    (tmp_path / "config.json").write_text(json.dumps(config))
    download.return_value = str(tmp_path)
    monkeypatch.setattr(downloading, "remote_dtypes", lambda *_: {"up_proj.qweight": "I32"})
    if readable:
        assert source.preview("owner/name", None, False)["model_type"] == "llama"
    else:
        refused(settings["quant_method"], mlx_polar.convert, "owner/name", tmp_path / "out")
    assert all("model*.safetensors" not in c.kwargs["allow_patterns"] for c in download.mock_calls)


@pytest.mark.parametrize("function", [source.read_config, source.tensors])
@pytest.mark.parametrize(
    ("file", "message"), [("model.gguf", "holds GGUF"), ("pytorch_model.bin", "holds PyTorch")]
)
def test_other_formats_are_named(tmp_path, function, file, message):
    (tmp_path / file).touch()
    refused(message, function, tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
    ],
)
def test_a_damaged_shard_is_named(folder, damage, message):
    shard = folder / "model.safetensors"
    shard.write_bytes(damage(shard.read_bytes()))
    refused(f"model.safetensors is {message}", source.tensors, folder)


def test_many_shards_convert_and_too_many_are_refused(llama, tmp_path):
    weights, many = mx.load(llama / "model.safetensors"), tmp_path / "many"
    llama.copy(many).joinpath("model.safetensors").unlink()
    (many / "model.safetensors.index.json").unlink(missing_ok=True)
    for number, (name, weight) in enumerate(weights.items()):
        mx.save_safetensors(many / f"model-{number}.safetensors", {name: weight})
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (3 * len(weights), most))
    assert mlx_polar.convert(many, tmp_path / "out", **QUICK)["kl"] < 0.2

    for number in range(len(weights), 513):
        (many / f"model-{number}.safetensors").touch()
    with pytest.raises(PolarError, match="513 shards"):
        mlx_polar.convert(many, tmp_path / "refused")


def test_a_missing_shard_is_named_but_a_stale_index_is_ignored(folder):
    first, second = sorted(SHARDS)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": first, "b": second}}))
    source.tensors(folder)
    (folder / "model.safetensors").rename(folder / first)
    refused(f"lacks {second}", source.tensors, folder)
    index.write_text("{")
    refused("index.json is damaged", source.tensors, folder)
    index.unlink()
    refused("1 of 2 shards", source.tensors, folder)


def test_a_stale_shard_is_named(folder):
    mx.save_safetensors(folder / "model-old.safetensors", {"model.norm.weight": mx.ones(1)})
    refused("model.norm.weight is in both", source.tensors, folder)


@pytest.mark.parametrize("model_type", ["llama", "ministral3", "deepseek_v3"])
@pytest.mark.parametrize(
    ("settings", "suffix", "shape", "block"),
    [
        ({"quant_method": "fp8", "weight_block_size": [96, 96]}, "_scale_inv", (3, 2), (96, 96)),
        ({"quant_method": "fp8", "weight_block_size": None}, "_scale_inv", (), (256, 128)),
        ({"quant_method": "compressed-tensors", "format": "float"}, "_scale", (256, 1), (1, 128)),
    ],
)
def test_fp8_is_decoded(tmp_path, model_type, settings, suffix, shape, block):
    folder, name = tiny_models.save(tmp_path, model_type), "model.layers.0.mlp.up_proj.weight"
    scale = np.random.default_rng(0).uniform(0.002, 0.02, shape)
    value = store_as_fp8(folder, name, suffix, scale, block)
    edit_config(folder, lambda c: c.update(quantization_config=settings))
    model, config = open_model(folder)
    assert error(model.layers[0].mlp.up_proj.weight, value) < 0.05
    assert "quantization_config" not in config


def test_fp8_without_a_scale_is_refused(folder):
    store_as_fp8(folder, "model.layers.0.mlp.up_proj.weight", "_other", np.ones(()), (256, 128))
    refused("up_proj.weight is in FP8, but has no scale", open_model, folder)
