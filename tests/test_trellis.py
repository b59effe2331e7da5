import itertools

import mlx.core as mx
import numpy as np
import pytest
from support import QUICK, config_of, own_text, stock_kl
from test_solver import cost, covariance, normal

import mlx_polar
from mlx_polar.quant import trellis
from mlx_polar.quant.gptq import factorize, round_weight
from mlx_polar.quant.grids.trellis import Trellis


@pytest.mark.parametrize(("bits", "length"), [(2, 8), (3, 6), (4, 4), (5, 3), (6, 3)])
def test_the_search_equals_brute_force_among_the_rings_with_its_seam(bits, length):
    values, x = np.array(trellis.codebook(bits)), normal(length, 40, seed=bits)
    found = np.array(trellis.search(mx.array(x), mx.array(values), bits))
    codes = np.array([*itertools.product(range(2**bits), repeat=length)])
    stream = (codes[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    places = (np.arange(1, length + 1)[:, None] * bits - 10 + np.arange(10)) % (length * bits)
    rings = stream[:, places] @ 2 ** np.arange(10)
    seams = rings[:, 0] % 2 ** (10 - bits)
    for column, windows in zip(x.T, found.T, strict=True):
        rivals = rings[seams == windows[0] % 2 ** (10 - bits)]
        np.testing.assert_array_equal(
            windows, rivals[((values[rivals] - column) ** 2).sum(1).argmin()]
        )


@pytest.mark.parametrize(
    ("bits", "most"), [(2, 0.076), (3, 0.0191), (4, 0.005), (5, 0.00135), (6, 0.00038)]
)
def test_the_squared_error_on_a_normal_source(bits, most):
    grid, weight = Trellis(bits, 512), mx.array(normal(256, 512))
    assert (grid.dequantize(grid.nearest(weight)) - weight).square().mean() < most


@pytest.mark.parametrize("group_size", [96, 192])
def test_feedback_between_rings_equals_the_float64_block_solver(group_size):
    grid, weight, hessian = Trellis(3, group_size), normal(16, 384), covariance(384, 0)
    turned = grid.hessian(mx.array(hessian)[None])
    factor = factorize(turned, group_size, 0.05, grid.act_order)
    solved = round_weight(grid.basis(mx.array(weight))[None], factor, grid, 1)
    found = np.array(grid.basis(grid.dequantize(solved)))[0]

    order, ring = np.array(factor.order[0]), trellis.ring_size(group_size)
    damped = np.array(turned[0], np.float64) + 0.05 * hessian.diagonal().mean() * np.eye(384)
    damped, rest = (
        damped[np.ix_(order, order)],
        np.array(grid.basis(mx.array(weight)), np.float64)[:, order],
    )
    values, expected = np.array(trellis.codebook(3)), np.zeros_like(rest)
    for start in range(0, 384, ring):
        own, later = slice(start, start + ring), slice(start + ring, None)
        if start % group_size == 0:
            norms = np.linalg.norm(rest[:, start : start + group_size], axis=1, keepdims=True)
            scale = (1.01 * norms).astype(np.float16) / np.float64(group_size) ** 0.5
        rings = mx.array((rest[:, own] / scale).T, mx.float32)
        expected[:, own] = values[np.array(trellis.search(rings, mx.array(values), 3))].T * scale
        error = rest[:, own] - expected[:, own]
        rest[:, later] += error @ damped[own, later] @ np.linalg.inv(damped[later, later])
    assert (np.abs(found[:, order] - expected).max(1) < 1e-3).mean() > 0.8  # Near ties may differ.
    assert cost(grid, solved, weight, hessian) < 0.8 * cost(
        grid, grid.nearest(mx.array(weight)), weight, hessian
    )


@pytest.mark.parametrize("bits", trellis.BITS)
def test_the_layout_for_a_gpu_finds_the_same_rings(bits, monkeypatch):
    x, values = mx.array(normal(64, 24)), trellis.codebook(bits)
    expected = trellis.search(x, values, bits)
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    assert mx.array_equal(trellis.search(x, values, bits), expected)


def test_more_trial_norms_give_less_error():
    grid, weight, hessian = Trellis(3, 128), normal(128, 256), covariance(256, 0)
    factor = factorize(grid.hessian(mx.array(hessian)[None]), 128, 0.05, grid.act_order)
    one, two, four = (
        cost(
            grid, round_weight(grid.basis(mx.array(weight))[None], factor, grid, n), weight, hessian
        )
        for n in (1, 3, 7)
    )
    assert four < 0.98 * two and two < 0.98 * one


def test_rows_in_runs_and_rings_in_small_batches_give_the_same_codes(monkeypatch):
    grid, weight = Trellis(3, 128), mx.array(normal(48, 256))[None]
    factor = factorize(mx.array(covariance(256, 0))[None], 128, 0.05, grid.act_order)
    whole = round_weight(weight, factor, grid, 3)["weight"]
    monkeypatch.setattr(trellis, "_EDGES", dict.fromkeys(trellis._EDGES, 5 * 1024))
    parts = [round_weight(part, factor, grid, 3)["weight"] for part in mx.split(weight, 3, 1)]
    assert (mx.concatenate(parts, 1) == whole).all(-1).mean() > 0.9  # Near ties may differ.


def test_cec_writes_version_2_and_matches_the_stock_format_in_fewer_bits(
    llama, converted, tmp_path
):
    report = mlx_polar.convert(llama, tmp_path / "out", format="polar", **QUICK)
    mlx_polar.convert(llama, tmp_path / "paper", method="polarquant")
    versions = [config_of(tmp_path / name)["polar"]["version"] for name in ("out", "paper")]
    assert versions == [2, 1] and report["bpw"] < 4.45
    ours = stock_kl(llama, tmp_path / "out", own_text(llama), trust_remote_code=True)
    assert ours < 1.1 * stock_kl(llama, converted / "cec", own_text(llama))
