"""The kernel's text against the pure-MLX path: as C++ on any host, and on Metal if there is one."""

import ctypes
import shutil
import subprocess

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models.mla import MultiLinear
from mlx_lm.models.switch_layers import SwitchLinear
from polar_fixtures import encode, error

from mlx_polar.formats.polar import kernel as polar_kernel
from mlx_polar.formats.polar.layers import packed_class
from mlx_polar.options import BITS
from mlx_polar.quant import polar

# (bits, group size, width, rows). The widths give fewer runs than lanes, and more.
SHAPES = [(bits, *rest) for bits in BITS for rest in [(128, 1152, 9), (96, 192, 6)]]

# Lanes run one by one, from last to first, so that lane 0 sees the whole of each SIMD sum.
SHIM = """
#include <algorithm>
#include <cmath>
#include <cstddef>
using uint = unsigned;
struct uint3 { uint x, y, z; };
namespace metal {
using std::min;
float rsqrt(float v) { return 1 / std::sqrt(v); }
float totals[64];
int call;
float simd_sum(float v) { return totals[call++] += v; }
}
#define BUFFERS const float* x, const uint* words, const float* norms, const float* centroids, \\
    const uint* choice, float* out
template <int BITS, int GROUP, int WIDTH, int ROWS, int TILE>
void kernel(BUFFERS, uint3 thread_position_in_grid, uint thread_index_in_simdgroup) { %s }
#define ENTRY(name, ...) extern "C" void name(BUFFERS, uint lanes, uint tiles, uint items) { \\
    for (uint z = 0; z < items; ++z) for (uint y = 0; y < tiles; ++y) { \\
        std::fill_n(metal::totals, 64, 0.0f); \\
        for (uint lane = lanes; lane--;) { \\
            metal::call = 0; \\
            kernel<__VA_ARGS__>(x, words, norms, centroids, choice, out, {lane, y, z}, lane); \\
}}}
"""


def entry(sizes):
    return "_".join(map(str, ["matvec", *sizes]))


@pytest.fixture(scope="module")
def host_kernel(tmp_path_factory):
    """A stand-in for what `mx.fast.metal_kernel` returns."""
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    sizes = [(*shape, polar_kernel.TILE) for shape in SHAPES]
    entries = [f"ENTRY({entry(s)}, {', '.join(map(str, s))})" for s in sizes]
    file = tmp_path_factory.mktemp("kernel") / "kernel.so"
    command = ["c++", "-std=c++17", "-shared", "-fPIC", "-x", "c++", "-", "-o", file]
    text = "\n".join([SHIM % polar_kernel.SOURCE, *entries])
    subprocess.run(command, input=text, text=True, check=True)
    library = ctypes.CDLL(file)

    def kernel(*, inputs, template, grid, threadgroup, output_shapes, output_dtypes):
        assert [a.dtype for a in inputs] == [
            mx.float32,
            mx.uint32,
            mx.float16,
            mx.float32,
            mx.uint32,
        ]
        assert [name for name, _ in template] == ["BITS", "GROUP", "WIDTH", "ROWS", "TILE"]
        assert grid[0] == threadgroup[0] == 32 and output_dtypes == [mx.float32]
        arrays = [a.astype(mx.float32) if a.dtype == mx.float16 else a for a in inputs]
        size = np.prod(output_shapes[0])
        out = np.full(size + 8, np.nan, np.float32)
        pointers = [np.ascontiguousarray(a).ctypes for a in [*arrays, out]]
        library[entry(value for _, value in template)](*pointers, *grid)
        assert np.isnan(out[size:]).all()
        return [mx.array(out[:size].reshape(output_shapes[0]))]

    return kernel


@pytest.fixture(autouse=True)
def unchecked():
    polar_kernel._agrees.cache_clear()
    yield
    polar_kernel._agrees.cache_clear()


@pytest.fixture(params=["host", "metal"])
def calls(request, monkeypatch):
    """Put the kernel in use, and list its launches."""
    if request.param == "metal" and not polar_kernel._on_metal():
        pytest.skip("needs Metal")
    host = request.param == "host"
    kernel = request.getfixturevalue("host_kernel") if host else polar_kernel._kernel
    launches = []
    monkeypatch.setattr(polar_kernel, "_on_metal", lambda: True)
    monkeypatch.setattr(polar_kernel, "_kernel", lambda **k: launches.append(k) or kernel(**k))
    return launches


def packed(dense, bits=5, group_size=96):
    layer = packed_class(dense)(dense, bits, group_size, True)
    return layer.update(encode(dense.weight, group_size, bits, True))


@pytest.mark.parametrize(("bits", "group_size", "width", "rows"), SHAPES)
def test_matvec_matches_the_pure_path(calls, bits, group_size, width, rows):
    words, norms = polar.quantize(mx.random.normal((3, rows, width)), group_size, bits)
    x, choice = mx.random.normal((4, width)), mx.array([2, 0, 1, 2], mx.uint32)
    expected = (polar.rotated(words, norms, group_size, bits)[choice] * x[:, None]).sum(-1)
    assert error(polar_kernel.matvec(x, words, norms, choice, group_size, bits), expected) < 1e-5


@pytest.mark.parametrize(
    ("dense", "shape", "indices", "fused"),
    [
        (lambda: nn.Linear(192, 6), (192,), None, True),
        (lambda: nn.Linear(192, 6), (2, 3, 192), None, True),
        (lambda: nn.Linear(192, 6), (1, 17, 192), None, False),
        (lambda: SwitchLinear(192, 6, 4), (2, 1, 1, 1, 192), [[[3, 0]], [[1, 3]]], True),
        (lambda: SwitchLinear(192, 6, 4), (1, 1, 2, 1, 192), [[[3, 0]]], True),
        (lambda: MultiLinear(192, 6, 3), (2, 3, 2, 192), None, True),
        (lambda: MultiLinear(192, 6, 3), (2, 1, 2, 192), None, True),
    ],
)
def test_layers_decode_through_the_kernel(calls, monkeypatch, dense, shape, indices, fused):
    monkeypatch.setattr(polar_kernel, "_agrees", lambda *_: True)
    layer = packed(dense())
    inputs = [mx.random.normal(shape), *([mx.array(indices)] if indices else [])]
    assert error(layer(*inputs), layer.expand()(*inputs)) < 5e-3
    assert len(calls) == fused


@pytest.mark.parametrize("bits", BITS)
def test_the_check_accepts_the_kernel_once(calls, bits):
    assert polar_kernel.usable(128, bits) and polar_kernel.usable(128, bits)
    assert len(calls) == 1


def broken(**_):
    raise RuntimeError("no compiler")


@pytest.mark.parametrize(
    ("kernel", "message"),
    [(broken, "no compiler"), (lambda **k: [mx.zeros(k["output_shapes"][0])], "wrong results")],
)
def test_a_bad_kernel_is_reported_and_left_unused(monkeypatch, caplog, kernel, message):
    monkeypatch.setattr(polar_kernel, "_on_metal", lambda: True)
    monkeypatch.setattr(polar_kernel, "_kernel", kernel)
    layer, x = packed(nn.Linear(192, 6)), mx.random.normal((1, 192))
    assert error(layer(x), layer.expand()(x)) < 5e-3
    assert message in caplog.text
