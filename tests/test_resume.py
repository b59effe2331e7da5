import logging
import multiprocessing
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import mlx_lm
import numpy as np
import pytest
import tiny_models
from polar_fixtures import edit_weights
from support import QUICK, digests, stock_kl

import mlx_polar
from mlx_polar import PolarError

SCRIPT = """
import sys
import mlx_polar
convert = mlx_polar.convert
import transformers.models.auto.tokenization_auto
print("ready", flush=True)
convert(sys.argv[1], sys.argv[2], **eval(sys.argv[3]))
"""


def start(source, out, settings, **options):
    command = [sys.executable, "-c", SCRIPT, str(source), str(out), repr(settings)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


@pytest.fixture
def when_logged():
    """Call a function when the converter logs some words."""
    log, filters = logging.getLogger("mlx_polar"), []

    def arrange(words, action):
        def watch(record):
            if words in record.getMessage():
                log.removeFilter(watch)
                action()
            return True

        filters.append(watch)
        log.addFilter(watch)

    log.setLevel(logging.INFO)
    yield arrange
    log.setLevel(logging.NOTSET)
    for watch in filters:
        log.removeFilter(watch)


def interrupt():
    raise KeyboardInterrupt


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    """A source, its work after one block, the settings, and the digests of the whole result."""
    folder, settings = (
        tmp_path_factory.mktemp("work"),
        {"bits": 2, "embed_bits": 4, "effort": "high", **QUICK},
    )
    source = tiny_models.save(folder / "source", "qwen2", tie_word_embeddings=True)
    stop = mock.patch("mlx_polar.calibration.sequential.Calibrator.drift", lambda *_: interrupt())
    with mock.patch.dict("os.environ", MLX_POLAR_CACHE=str(folder / "cache")):
        assert mlx_polar.convert(source, folder / "whole", **settings)["rotated"]
        with stop, pytest.raises(KeyboardInterrupt):
            mlx_polar.convert(source, folder / "out", **settings)
    return source, folder / ".out.partial", settings, digests(folder / "whole")


def test_twenty_kills_leave_no_output_and_resume_to_the_same_bytes(tmp_path):
    source = tiny_models.save(tmp_path / "source", "llama", num_hidden_layers=3)
    # Forked from a server that has done the imports, which take longer than the conversion.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["mlx_polar.conversion.convert", "transformers.models.auto.tokenization_auto"]
    )

    def begin(out):
        process = context.Process(target=mlx_polar.convert, args=(source, out), kwargs=QUICK)
        process.start()
        return process

    whole, began = begin(tmp_path / "whole"), time.monotonic()
    whole.join()
    seconds = time.monotonic() - began
    assert whole.exitcode == 0
    expected, random, kills = digests(tmp_path / "whole"), np.random.default_rng(0), 0
    while kills < 20:
        process = begin(out := tmp_path / "out")
        time.sleep(random.uniform(0, seconds))
        process.kill()
        process.join()
        if out.exists():  # It finished first.
            seconds *= 0.9
        else:
            assert process.exitcode == -signal.SIGKILL
            kills += 1
            mlx_polar.convert(source, out, **QUICK)
            assert not (tmp_path / ".out.partial").exists()
        assert digests(out) == expected
        shutil.rmtree(out)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"target_bpw": 4.6}),
        ("qwen2", {"format": "polar", "bits": 2}),
        ("gemma4_text", {"method": "rdq"}),
    ],
)
def test_ctrl_c_resumes_after_the_last_block(model_type, settings, tmp_path, when_logged, caplog):
    tied = {"tie_word_embeddings": model_type != "llama"}
    source = tiny_models.save(tmp_path / "source", model_type, **tied)
    mlx_polar.convert(source, tmp_path / "whole", **settings, **QUICK)
    when_logged("block 1/", interrupt)
    with pytest.raises(KeyboardInterrupt):
        mlx_polar.convert(source, tmp_path / "out", **settings, **QUICK)
    caplog.clear()
    mlx_polar.convert(source, tmp_path / "out", **settings, **QUICK)
    assert "Resuming after 1 of" in caplog.text and "Sampling" not in caplog.text
    assert digests(tmp_path / "out") == digests(tmp_path / "whole")


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("part1.safetensors", lambda file: file.write_bytes(file.read_bytes()[:-999] + bytes(999))),
        ("part0.safetensors", lambda file: file.write_bytes(b"")),
        ("drifted/hidden0-0.safetensors", lambda file: file.write_bytes(file.read_bytes()[:999])),
        ("clean/entry-0.safetensors", Path.unlink),
        ("tokens.safetensors", lambda file: file.write_bytes(bytes(file.stat().st_size))),
        ("sensitivity-*-1.safetensors", Path.unlink),
        ("tilt.safetensors", Path.unlink),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_work_is_done_again_to_the_same_bytes(
    pattern, damage, interrupted, tmp_path, cache
):
    source, work, settings, expected = interrupted
    shutil.copytree(work.with_name("cache"), cache, dirs_exist_ok=True)
    copy = shutil.copytree(work, tmp_path / ".out.partial")
    [file] = (file for folder in (copy, cache) for file in folder.glob(f"*/{pattern}"))
    damage(file)
    mlx_polar.convert(source, tmp_path / "out", **settings)
    assert digests(tmp_path / "out") == expected


def test_work_from_another_mlx_lm_is_not_resumed(interrupted, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "mlx_polar")
    source, work, settings, _ = interrupted
    for name, version in [("same", mlx_lm.__version__), ("newer", "9.9")]:
        caplog.clear()
        monkeypatch.setattr(mlx_lm, "__version__", version)
        shutil.copytree(work, tmp_path / f".{name}.partial")
        mlx_polar.convert(source, tmp_path / name, **settings)
        assert ("Resuming" in caplog.text) == (name == "same")


def test_the_other_ranks_keep_their_work_if_the_first_fails_to_assemble(llama, tmp_path):
    (script := tmp_path / "run.py").write_text(
        "import sys, mlx_polar\n"
        "from mlx_polar.conversion import output\n"
        "if sys.argv[1] == 'fail':\n"
        "    output.assemble = lambda *_: __import__('time').sleep(1) or sys.exit(1)\n"
        f"mlx_polar.convert({str(llama)!r}, {str(tmp_path / 'out')!r}, **{QUICK})\n"
    )
    launch = [shutil.which("mlx.launch", path=sys.exec_prefix + "/bin"), "-n", "2"]
    for port, mode in [("32700", "fail"), ("32710", "finish")]:
        line = [*launch, "--starting-port", port, "--", sys.executable, script, mode]
        subprocess.run(line, capture_output=True, timeout=240, stdin=subprocess.DEVNULL)
        assert bool(list(tmp_path.glob(".out.rank1.partial/*/part3.*"))) == (mode == "fail")
        assert (tmp_path / "out").exists() == (mode == "finish")


@pytest.mark.parametrize("other", ["options", "source", "text"])
def test_other_work_is_never_mixed_in(other, llama, text_file, tmp_path, when_logged):
    source = shutil.copytree(llama, tmp_path / "source")
    settings = {"calibration": shutil.copy(text_file, tmp_path / "text"), **QUICK}
    when_logged("block 1/", interrupt)
    with pytest.raises(KeyboardInterrupt):
        mlx_polar.convert(source, tmp_path / "out", **settings)
    if other == "options":
        settings["seed"] = 1
    elif other == "source":
        name = "model.layers.0.mlp.up_proj.weight"
        edit_weights(source, lambda weights: weights.update({name: -weights[name]}))
    else:
        (tmp_path / "text").write_bytes(text_file.read_bytes().upper())
    for name in ("out", "fresh"):
        mlx_polar.convert(source, tmp_path / name, **settings)
    assert digests(tmp_path / "out") == digests(tmp_path / "fresh")


def test_a_second_run_on_one_path_is_refused(llama, converted, tmp_path, when_logged):
    def intrude():
        with pytest.raises(PolarError, match="Another conversion"):
            mlx_polar.convert(llama, tmp_path / "out", method="rtn")
        (tmp_path / "refused").touch()

    when_logged("block 1/", intrude)
    mlx_polar.convert(llama, tmp_path / "out", **QUICK)
    assert (tmp_path / "refused").exists()
    assert digests(tmp_path / "out") == digests(converted / "cec")


@pytest.mark.parametrize(("method", "limit"), [("cec", 100_000), ("rtn", 150_000)])
def test_a_full_disk_is_an_error_and_the_work_resumes(method, limit, llama, converted, tmp_path):
    def shrink():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    process = start(llama, tmp_path / "out", {"method": method, **QUICK}, preexec_fn=shrink)
    assert b"If the disk is full" in process.communicate()[1]
    assert not (tmp_path / "out").exists()
    mlx_polar.convert(llama, tmp_path / "out", method=method, **QUICK)
    assert digests(tmp_path / "out") == digests(converted / method)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("llama", "--target-bpw 4.6 --num-samples 16"), ("qwen3_moe", "--num-samples 8")],
)
def test_two_ranks_give_the_same_quality(model_type, options, tmp_path):
    source = tiny_models.save(tmp_path / "source", model_type)
    convert = [sys.executable, "-m", "mlx_polar", "convert", "--model", str(source)]
    convert += [*options.split(), "--sequence-length", "64", "--mlx-path"]
    launch = [shutil.which("mlx.launch", path=sys.exec_prefix + "/bin"), "-n", "2"]
    port = 32400 + 10 * len(model_type)
    two = [*launch, "--starting-port", str(port), "--", *convert, str(tmp_path / "two")]
    run = subprocess.run(two, capture_output=True, text=True, timeout=240, stdin=subprocess.DEVNULL)
    assert "Rank 0 writes" in run.stdout, run.stderr
    subprocess.run([*convert, str(tmp_path / "one")], check=True, capture_output=True)
    one, two = (stock_kl(source, tmp_path / name) for name in ("one", "two"))
    assert two == pytest.approx(one, rel=0.2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["one", "source", "two"]
