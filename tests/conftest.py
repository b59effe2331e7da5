import os
import sys

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["TRANSFORMERS_VERBOSITY"] = "error"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
if sys.platform == "linux":
    # There each fused kernel takes g++ a second or two. test_cli.py runs a conversion with them.
    os.environ["MLX_DISABLE_COMPILE"] = "1"

import mlx_polar

# isort: split
import pytest
import tiny_models
from support import QUICK, prose


@pytest.fixture(scope="session", autouse=True)
def _no_users_cache(tmp_path_factory):
    os.environ["MLX_POLAR_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Each test starts with nothing measured."""
    monkeypatch.setenv("MLX_POLAR_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny untied Llama in bfloat16. Tests must not change it."""
    return tiny_models.save(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("text") / "text.txt"
    file.write_text(prose(), "utf-8")
    return file


@pytest.fixture(scope="session")
def converted(llama, tmp_path_factory):
    """The tiny Llama by the default method and by plain rounding."""
    folder = tmp_path_factory.mktemp("converted")
    for method in ("cec", "rtn"):
        mlx_polar.convert(llama, folder / method, method=method, **QUICK)
    return folder
