import dataclasses
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from huggingface_hub.errors import RepositoryNotFoundError
from support import digests, stock_kl

from mlx_polar.checkpoint import hub
from mlx_polar.cli import arguments, main
from mlx_polar.options import Options

QUICK = ["--num-samples", "8", "--sequence-length", "64"]
SCRIPTS = Path(sys.executable).parent


def test_the_installed_command_converts_with_compiled_kernels(llama, converted, tmp_path):
    environment = {k: v for k, v in os.environ.items() if k != "MLX_DISABLE_COMPILE"}
    command = [
        SCRIPTS / "mlx_polar.convert",
        "--hf-path",
        llama,
        "--mlx-path",
        tmp_path / "o",
        *QUICK,
    ]
    run = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    assert "left" in run.stderr and "bits per weight" in run.stdout and "KL" in run.stdout
    expected = stock_kl(llama, converted / "cec")
    assert stock_kl(llama, tmp_path / "o") == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize("command", sorted(arguments.SUMMARIES))
def test_help_answers_without_importing_mlx(command):
    for start in ([SCRIPTS / f"mlx_polar.{command}"], ["-m", "mlx_polar", command]):
        line = [sys.executable, "-X", "importtime", *start, "--help"]
        run = subprocess.run(line, capture_output=True, text=True, check=True)
        assert "usage" in run.stdout and "mlx.core" not in run.stderr


def test_every_option_has_a_flag_and_is_in_the_manual():
    manual = (Path(__file__).parents[1] / "docs" / "commands.md").read_text("utf-8")
    flags = {action.dest for action in arguments.parser("convert")._actions}
    assert {field.name for field in dataclasses.fields(Options)} <= flags
    for command in arguments.SUMMARIES.keys() - {"generate"}:
        for action in arguments.parser(command)._actions[1:]:
            assert all(f"`{flag}" in manual for flag in action.option_strings)


def test_an_error_is_one_line(tmp_path):
    with pytest.raises(SystemExit, match=r"^mlx_polar.convert: .* has no config.json[^\n]*$"):
        main(["convert", "--model", str(tmp_path), "--mlx-path", str(tmp_path / "out")])


def test_a_metal_error_says_that_the_run_resumes(monkeypatch):
    error = RuntimeError("[METAL] Command buffer execution failed: Impacting Interactivity")
    monkeypatch.setattr("mlx_polar.convert", Mock(side_effect=error))
    with pytest.raises(SystemExit, match="Interactivity. The same command goes on"):
        main(["convert", "--model", "any"])


def test_a_dry_run_prints_the_plan(llama, tmp_path, capsys):
    out = str(tmp_path / "out")
    line = ["convert", "--model", str(llama), "--mlx-path", out, "--dry-run", *QUICK]
    main([*line, "--layer-bits", "lm_*=6"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["lm_head", "1", "6", "64"] in rows and ["mlp.up_proj", "2", "4", "64"] in rows
    assert [row[-2:] for row in rows if row[:1] == ["4.5"]] == [["8", "GB"]]
    assert not list(tmp_path.iterdir())


def test_measuring_commands_print_tables_json_and_plots(
    llama, converted, text_file, tmp_path, capsys
):
    models = ["--model", str(converted / "cec"), str(converted / "rtn")]
    against = ["--reference", str(llama), "--text", str(text_file), *QUICK]
    main(["evaluate", *models, *against, "--json", "--plot", str(tmp_path / "kl.svg")])
    rows = json.loads(capsys.readouterr().out)
    assert rows[0]["kl"] < rows[1]["kl"] and "<svg" in (tmp_path / "kl.svg").read_text("utf-8")
    main(["evaluate", *models, *against])
    table = capsys.readouterr().out
    assert f"{rows[0]['kl']:.4f} ±" in table and "504 tokens in 8 windows of 64, stride 63" in table
    main(["drift", *models, *against])
    assert "correlate at r =" in capsys.readouterr().out
    main(
        ["benchmark", *models, "--prompt-tokens", "8", "--generation-tokens", "4", "--repeats", "1"]
    )
    assert "Fits 16 GB" in capsys.readouterr().out


@pytest.mark.parametrize("held", [None, [".gitattributes"], ["pytorch_model.bin"], ["a.gguf"]])
def test_upload(held, llama, tmp_path, monkeypatch, capsys):
    sent, made = {}, []

    def files(repo):
        if held is None:
            raise RepositoryNotFoundError("404", response=Mock(headers={}))
        return held

    api = SimpleNamespace(
        create_repo=lambda repo, **options: made.append(options) or SimpleNamespace(repo_id=repo),
        list_repo_files=files,
        upload_folder=lambda repo_id, folder_path: sent.update({repo_id: digests(folder_path)}),
    )
    monkeypatch.setattr(hub, "HfApi", lambda: api)
    line = ["convert", "--model", str(llama), "--mlx-path", str(tmp_path / "out")]
    line += ["--method", "rtn", "--upload-repo", "me/tiny"]
    monkeypatch.setattr(hub, "get_token", lambda: None)
    with pytest.raises(SystemExit, match="hf auth login"):
        main(line)
    monkeypatch.setattr(hub, "get_token", lambda: "token")
    if held and held != [".gitattributes"]:
        with pytest.raises(SystemExit, match=f"already holds files, such as {held[0]}"):
            main(line)
        assert not sent and not list(tmp_path.iterdir())
    else:
        main(line)
        assert sent == {"me/tiny": digests(tmp_path / "out")} and made[0]["private"]
        assert "To publish it" in capsys.readouterr().err


@pytest.mark.parametrize("private", [True, False])
def test_only_a_public_source_gives_a_public_repository(private, tmp_path, monkeypatch):
    api = Mock(**{"model_info.return_value.private": private, "list_repo_files.return_value": []})
    monkeypatch.setattr(hub, "HfApi", lambda: api)
    monkeypatch.setattr(hub, "get_token", lambda: "token")
    hub.upload(tmp_path, "me/tiny", "owner/source")
    assert api.create_repo.call_args.kwargs["private"] is private


def test_the_last_pin_wins_and_idle_options_are_named(llama, tmp_path, capsys):
    line = ["convert", "--model", str(llama), "--mlx-path", str(tmp_path / "out"), "--dry-run"]
    line += ["--json", "--method", "rtn", "--seed", "1", "--revision", "v1"]
    main([*line, "--layer-bits", "v_proj=8", "*=3", "v_proj=6"])
    out, errors = capsys.readouterr()
    assert json.loads(out)["layers"]["model.layers.0.self_attn.v_proj"]["bits"] == 6
    assert "--seed has no effect" in errors and "--revision has no effect" in errors


def test_the_example_runs(llama, tmp_path, monkeypatch, capsys):
    example = Path(__file__).parents[1] / "examples" / "convert_and_chat.py"
    monkeypatch.setattr(sys, "argv", [str(example), str(llama), str(tmp_path / "out")])
    runpy.run_path(str(example), run_name="__main__")
    assert "bits per weight, KL 0." in capsys.readouterr().out
