"""The kernels' text against the pure-MLX path: as C++ on any host, and on Metal if there is one."""

import ctypes
import functools
import shutil
import subprocess

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models.mla import MultiLinear
from mlx_lm.models.switch_layers import SwitchLinear
from polar_fixtures import VERSION_2, error

from mlx_polar import load
from mlx_polar.formats.polar import kernel, loading
from mlx_polar.formats.polar.layers import packed_class
from mlx_polar.options import BITS
from mlx_polar.quant import trellis
from mlx_polar.quant.grids.lloyd_max import LloydMax
from mlx_polar.quant.grids.trellis import Trellis

GRIDS = [(LloydMax, bits) for bits in BITS] + [(Trellis, bits) for bits in trellis.BITS]

# Lanes run one by one, from last to first, so that lane 0 sees the whole of each SIMD sum. A
# shuffle reads what its partner left in the last round, so all five are right after six rounds.
SHIM = """
using uint = unsigned; using ushort = unsigned short; using size_t = unsigned long; using T = float;
struct uint3 { uint x, y, z; };
namespace metal {
uint min(uint a, uint b) { return a < b ? a : b; }
float rsqrt(float v) { return 1 / __builtin_sqrtf(v); }
float totals[8], slots[8][32];
uint call, lane;
float simd_sum(float v) { return totals[call++] += v; }
float simd_shuffle_xor(float v, ushort span) {
    slots[call][lane] = v;
    return slots[call++][lane ^ span];
}
}
%(constants)s
void kernel(%(buffers)s, uint3 thread_position_in_grid, uint thread_index_in_simdgroup) {
%(source)s
}
extern "C" void run(%(buffers)s, uint lanes, uint tiles, uint items) {
    using namespace metal;
    for (uint z = 0; z < items; ++z) for (uint y = 0; y < tiles; ++y) for (int n = 6; n--;) {
        for (float& total : totals) total = 0;
        for (lane = lanes; lane--;) { call = 0; kernel(%(names)s, {lane, y, z}, lane); }
    }
}
"""


@pytest.fixture(scope="module")
def on_host(tmp_path_factory):
    """A stand-in for what `mx.fast.metal_kernel` returns."""
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")

    @functools.cache
    def compiled(text):
        file = tmp_path_factory.mktemp("kernel") / "kernel.so"
        command = ["c++", "-std=c++17", "-w", "-shared", "-fPIC", "-x", "c++", "-", "-o", file]
        subprocess.run(command, input=text, text=True, check=True)
        return ctypes.CDLL(file).run

    def launch(source, names, *, inputs, template, grid, threadgroup, output_shapes, output_dtypes):
        assert grid[0] == threadgroup[0] == 32
        floats = [mx.issubdtype(x.dtype, mx.floating) for x in inputs]
        arrays = [
            x.astype(mx.float32 if f else mx.uint32) for x, f in zip(inputs, floats, strict=True)
        ]
        buffers = [
            f"const {'float' if f else 'uint'}* {n}" for n, f in zip(names, floats, strict=True)
        ]
        parts = {
            "constants": "".join(f"constexpr int {k} = {v:d};" for k, v in template if k != "T"),
            "buffers": ", ".join([*buffers, "float* out"]),
            "names": ", ".join([*names, "out"]),
            "source": source,
        }
        size = np.prod(output_shapes[0])
        out = np.full(size + 8, np.nan, np.float32)
        compiled(SHIM % parts)(*(np.ascontiguousarray(a).ctypes for a in [*arrays, out]), *grid)
        assert np.isnan(out[size:]).all()
        return [mx.array(out[:size].reshape(output_shapes[0])).astype(output_dtypes[0])]

    return {
        "_rotate": functools.partial(launch, kernel.ROTATE, kernel.ROTATE_INPUTS),
        "_matvec": functools.partial(launch, kernel.MATVEC, kernel.MATVEC_INPUTS),
    }


@pytest.fixture(autouse=True)
def unchecked():
    (forget := kernel._agrees.cache_clear)()
    yield
    forget()


@pytest.fixture(params=["host", "metal"])
def launches(request, monkeypatch):
    """Put the kernels in use, and list their launches."""
    if request.param == "metal" and not kernel._on_metal():
        pytest.skip("needs Metal")
    own = request.getfixturevalue("on_host") if request.param == "host" else dict(vars(kernel))
    seen = []
    monkeypatch.setattr(kernel, "_on_metal", lambda: True)
    for name in ("_rotate", "_matvec"):
        monkeypatch.setattr(kernel, name, lambda n=name, **k: seen.append(n) or own[n](**k))
    return seen


def packed(dense, kind=Trellis, bits=5, group_size=192):
    scales = mx.linspace(0.5, 2, dense.weight.shape[-1]).astype(mx.float16)
    table = trellis.codebook(bits) if kind is Trellis else None
    layer = packed_class(dense)(dense, bits, group_size, True, table)
    tensors = kind(bits, group_size).nearest(dense.weight * scales)
    return layer.update(tensors | {"channel_scales": scales})


def biased_experts(n, rows):
    layer = SwitchLinear(n, rows, 4)
    layer.bias = mx.random.normal(layer.bias.shape) / 4
    return layer


@pytest.mark.parametrize(("kind", "bits"), GRIDS)
@pytest.mark.parametrize(("group_size", "width"), [(384, 1152), (96, 192)])
def test_every_width_and_ring_for_dense_layers_and_experts(
    launches, monkeypatch, kind, bits, group_size, width
):
    """The widths give more runs than lanes, and fewer."""
    monkeypatch.setattr(kernel, "_agrees", lambda *_: True)
    x, choice = mx.random.normal((2, 1, 1, width)), mx.array([[3, 0], [1, 3]])
    for dense, inputs in [(nn.Linear(width, 9), [x]), (biased_experts(width, 6), [x, choice])]:
        layer = packed(dense, kind, bits, group_size)
        assert error(layer(*inputs), layer.expand()(*inputs)) < 2e-3
    assert launches == ["_rotate", "_matvec"] * 2


@pytest.mark.parametrize(
    ("dense", "shape", "indices", "fused"),
    [
        (lambda: nn.Linear(192, 6), (192,), None, True),
        (lambda: nn.Linear(192, 6, bias=False), (2, 3, 192), None, True),
        (lambda: nn.Linear(192, 6), (1, 17, 192), None, False),
        (lambda: biased_experts(192, 6), (2, 1, 1, 1, 192), [[[3, 0]], [[1, 3]]], True),
        (lambda: biased_experts(192, 6), (1, 1, 2, 1, 192), [[[3, 0]]], True),
        (lambda: MultiLinear(192, 6, 3), (2, 3, 2, 192), None, True),
        (lambda: MultiLinear(192, 6, 3), (2, 1, 2, 192), None, True),
    ],
)
def test_layers_decode_through_the_kernel(launches, monkeypatch, dense, shape, indices, fused):
    monkeypatch.setattr(kernel, "_agrees", lambda *_: True)
    layer = packed(dense())
    inputs = [mx.random.normal(shape), *([mx.array(indices)] if indices else [])]
    assert error(layer(*inputs), layer.expand()(*inputs)) < 5e-3
    assert len(launches) == 2 * fused


@pytest.mark.parametrize(("bits", "entries"), [(3, 8), (4, 1024), (8, 256)])
def test_the_check_accepts_the_kernel_once(launches, bits, entries):
    assert kernel.usable(128, bits, entries) and kernel.usable(128, bits, entries)
    assert len(launches) == 2


def broken(**_):
    raise RuntimeError("no compiler")


@pytest.mark.parametrize(
    ("fake", "message"),
    [(broken, "no compiler"), (lambda **k: [mx.zeros(k["output_shapes"][0])], "wrong results")],
)
def test_a_bad_kernel_is_reported_and_left_unused(monkeypatch, caplog, fake, message):
    monkeypatch.setattr(kernel, "_on_metal", lambda: True)
    monkeypatch.setattr(kernel, "_rotate", fake)
    monkeypatch.setattr(kernel, "_matvec", fake)
    layer, x = packed(nn.Linear(192, 6)), mx.random.normal((1, 192))
    assert error(layer(x), layer.expand()(x)) < 5e-3
    assert message in caplog.text


@pytest.mark.parametrize(("seconds", "held"), [([1, 2], "packed"), ([2, 1], "expanded")])
def test_auto_takes_the_quicker_where_both_fit(seconds, held, monkeypatch):
    monkeypatch.setattr(kernel, "usable", lambda *_: True)
    monkeypatch.setattr(loading.timeit, "repeat", lambda *a, **k: [seconds.pop(0)])
    assert loading.mode(load(VERSION_2)[0]) == held
