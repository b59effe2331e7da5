"""The package's imports and habits, as docs/architecture.md states them."""

import ast
import dataclasses
import importlib.util
import re
from pathlib import Path

import pytest

import mlx_polar
from mlx_polar.options import Options

ROOT = Path(mlx_polar.__file__).parent
FILES = sorted(ROOT.rglob("*.py"))
ORDER = ["cli", "measure", "conversion", "calibration", "checkpoint", "formats", "model", "quant"]


def imports(file):
    package = ".".join(file.relative_to(ROOT.parent).parent.parts)
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def floor(name):
    return ORDER.index(name) if name in ORDER else len(ORDER)


def test_imports_point_down():
    upward = [
        (file.name, name)
        for file in FILES
        for name in imports(file)
        if name.startswith("mlx_polar.")
        and file not in (ROOT / "__main__.py", ROOT / "__init__.py")
        and floor(name.split(".")[1]) < floor(file.relative_to(ROOT).parts[0])
    ]
    assert not upward


def test_only_formats_knows_a_format():
    """`parity` tests each grid by name, and options and methods name the formats for users."""
    particular = re.compile(r"formats\.(affine|polar|dense)|grids\.(?!grid\.|scalar\.)")
    asks = re.compile(r"""(==|!=) ["'](affine|polar|dense)["']|["']polar["'] (not )?in""")
    mlx_mode = re.compile(r'mode(", None\))? [!=]= "affine"')  # How a source's layer is stored.
    found = [
        file.name
        for file in FILES
        if not {"formats", "grids"} & {*file.parts} and "parity" not in file.name
        if any(map(particular.search, imports(file)))
        or asks.search(mlx_mode.sub("", file.read_text("utf-8")))
    ]
    assert not found


@pytest.mark.parametrize(
    "habit", ["unittest", "export_to_dot", "sys.modules.items", "import torch"]
)
def test_the_package_does_without(habit):
    assert not [file.name for file in FILES if habit in file.read_text("utf-8")]


def test_options_can_be_copied_with_a_change():
    high = dataclasses.replace(Options(target_bpw=4.0), effort="high")
    assert (high.target_bpw, high.thorough, Options().thorough) == (4.0, True, False)
