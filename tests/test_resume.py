import logging
import resource
import shutil
import signal
import subprocess
import sys
import time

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


def test_twenty_kills_leave_no_output_and_resume_to_the_same_bytes(tmp_path):
    source = tiny_models.save(tmp_path / "source", "llama", num_hidden_layers=3)
    whole = start(source, tmp_path / "whole", QUICK)
    whole.stdout.readline()
    began = time.monotonic()
    while not (tmp_path / "whole").exists() and whole.poll() is None:
        time.sleep(0.01)
    seconds = time.monotonic() - began
    assert whole.wait() == 0
    expected, random, kills = digests(tmp_path / "whole"), np.random.default_rng(0), 0
    while kills < 20:
        process = start(source, out := tmp_path / "out", QUICK)
        process.stdout.readline()
        time.sleep(random.uniform(0, seconds))
        process.kill()
        process.communicate()
        if out.exists():  # It finished first.
            seconds *= 0.9
        else:
            assert process.returncode == -signal.SIGKILL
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
    [("llama", "--target-bpw 4.6 --num-samples 40"), ("qwen3_moe", "--num-samples 8")],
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
