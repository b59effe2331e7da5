import itertools
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from mlx_polar import PolarError
from mlx_polar.calibration.allocation import allocate
from mlx_polar.measure.parity_cases import gptq
from mlx_polar.model import kernels
from mlx_polar.quant import linalg
from mlx_polar.quant.basis import Basis, Tilt
from mlx_polar.quant.gptq import factorize, round_weight
from mlx_polar.quant.grids.affine import Affine
from mlx_polar.quant.grids.lloyd_max import LloydMax
from mlx_polar.quant.grids.trellis import Trellis
from mlx_polar.quant.two_sided import DAMPING, round_two_sided

GRIDS = [Affine(bits, 64, mx.bfloat16) for bits in (2, 3, 4, 5, 6, 8)] + [
    LloydMax(3, 64),
    LloydMax(5, 96),
]


def covariance(n, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(4 * n, n)) @ (np.eye(n) + 0.3 * random.normal(size=(n, n)))
    return (x.T @ x).astype(np.float32)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def solve(weight, hessian, grid, trials=3):
    """Weights (batch, rows, n) and Hessians (batch, n, n)."""
    factor = factorize(grid.hessian(mx.array(hessian)), grid.group_size, 0.05)
    return round_weight(grid.basis(mx.array(weight)), factor, grid, trials)


def cost(grid, tensors, weight, hessian, outputs=None):
    error = np.array(grid.dequantize(tensors)).reshape(weight.shape) - weight
    return (error @ hessian * (error if outputs is None else outputs @ error)).sum()


@pytest.mark.parametrize("seed", range(3))
def test_feedback_equals_the_float64_textbook_solver_over_several_groups(seed):
    weight, hessian, grid = (
        normal(32, 256, seed=seed),
        covariance(256, seed),
        Affine(4, 64, mx.float32),
    )
    damped = hessian.astype(np.float64) + 0.05 * hessian.diagonal().mean() * np.eye(256)
    found = np.array(grid.dequantize(solve(weight[None], hessian[None], grid, trials=1)))[0]
    same_rows = np.abs(found - gptq(weight.astype(np.float64), damped)).max(1) < 1e-4
    assert same_rows.mean() > 0.9  # A near tie may fall the other way in float32.


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_feedback_beats_the_range_search_which_beats_plain_rounding(grid):
    weight, hessian = normal(64, 192), covariance(192, 1)
    fed = cost(grid, solve(weight[None], hessian[None], grid), weight, hessian)
    searched = cost(grid, grid.round_alone(mx.array(weight)), weight, hessian)
    plain = cost(grid, grid.nearest(mx.array(weight)), weight, hessian)
    assert fed < 0.8 * searched < 0.8 * plain


def test_each_expert_of_a_batch_is_rounded_as_if_alone():
    weights, grid = normal(3, 16, 128), Affine(4, 32, mx.float16)
    hessians = np.stack([covariance(128, seed) for seed in range(3)])
    together = solve(weights, hessians, grid)["weight"]
    for expert in range(3):
        alone = solve(weights[expert][None], hessians[expert][None], grid)["weight"][0]
        assert (together[expert] == alone).mean() > 0.95


@pytest.mark.parametrize("grid", [Affine(4, 64, mx.float16), LloydMax(4, 64)], ids=str)
def test_zero_and_constant_groups_come_back(grid):
    weight = normal(4, 128)
    weight[0], weight[1, :64] = 0, 0.25 * isinstance(grid, Affine)
    found = np.array(grid.dequantize(grid.round_alone(mx.array(weight))))
    np.testing.assert_allclose(found[:2, :64], weight[:2, :64], atol=1e-4)
    assert mx.isfinite(
        grid.dequantize(solve(weight[None], np.zeros((1, 128, 128), "f"), grid))
    ).all()


def test_two_sided_rounding_lowers_the_two_sided_cost():
    weight = normal(96, 128) * np.exp(normal(96, 1, seed=1) / 2)
    hessian, outputs, grid = covariance(128, 2), covariance(96, 3), Affine(4, 64, mx.float32)

    factor = factorize(mx.array(hessian[None]), 64, 0.01)
    both = round_two_sided(mx.array(weight[None]), mx.array(outputs), factor, grid, 3, 8)
    one = round_weight(mx.array(weight[None]), factor, grid, 3)
    assert cost(grid, both, weight, hessian, outputs) < 0.8 * cost(
        grid, one, weight, hessian, outputs
    )


@pytest.mark.parametrize("grid", [Affine(4, 32, mx.float32), Trellis(3, 64)], ids=str)
@pytest.mark.parametrize(("rows", "batches"), [(24, 3), (22, 8)])
def test_the_wavefront_equals_rounding_the_batches_in_turn(grid, rows, batches):
    weight, outputs = normal(rows, 192) * np.exp(normal(rows, 1, seed=1) / 2), covariance(rows, 3)
    factor = factorize(mx.array(covariance(192, 2)[None]), grid.group_size, 0.01, grid.act_order)
    found = round_two_sided(mx.array(weight[None]), mx.array(outputs), factor, grid, 3, batches)

    size, height = np.sqrt((weight**2).mean(1)), -(-rows // batches)
    costs = outputs.astype(np.float64) * np.outer(size, size)
    order = np.argsort(-costs.diagonal())
    costs += DAMPING * costs.trace() / (height * batches) * np.eye(rows)
    rest, expected = weight.astype(np.float64), np.zeros(weight.shape)
    for start in range(0, rows, height):
        own, later = order[start : start + height], order[start + height :]
        tensors = round_weight(mx.array(rest[None, own], mx.float32), factor, grid, 3)
        expected[own] = grid.basis(grid.dequantize(tensors))[0]
        error = (expected[own] - rest[own]) / size[own, None]
        pull = costs[np.ix_(later, own)] @ error
        rest[later] -= size[later, None] * np.linalg.solve(costs[np.ix_(later, later)], pull)
    same = np.isclose(grid.basis(grid.dequantize(found))[0], expected, atol=1e-3)
    assert same.mean() > 0.95  # A tie may fall either way.


@pytest.mark.parametrize("n", [5, 192, 700])
def test_a_hessian_summed_in_strips_equals_the_whole_product(n):
    x = normal(40, n)
    found = linalg.symmetric(linalg.gram(mx.array(x[25:]), linalg.gram(mx.array(x[:25]))))
    np.testing.assert_allclose(found, x.astype(np.float64).T @ x, atol=1e-4)


@pytest.mark.parametrize("n", [96, 2100])
def test_ridge_equals_float64(n):
    target, hessian = normal(8, n), covariance(n, 0)
    damped = hessian.astype(np.float64) + 0.1 * hessian.diagonal().mean() * np.eye(n)
    found = np.array(linalg.ridge(mx.array(target), mx.array(hessian), 0.1))
    np.testing.assert_allclose(found @ damped, target, atol=1e-3)


def test_a_matrix_that_is_not_positive_definite_is_refused():
    with pytest.raises(PolarError, match="positive definite"):
        linalg.inverse_factor(mx.array([[1.0, 2.0], [2.0, 1.0]]))


@pytest.mark.parametrize("width", [64, 96, 576])
def test_a_basis_is_invisible_to_its_readers_and_makes_its_moves(width):
    axis, mean = mx.eye(width)[3], mx.array(normal(width)) * (1 - mx.eye(width)[3])
    scales = mx.exp(mx.array(normal(width, seed=1)) / 4)
    basis = Basis.of(scales, [(axis, axis), (mean, 1 - axis)])
    h, weight = mx.array(normal(5, width, seed=2)), mx.array(normal(7, width, seed=3))
    np.testing.assert_allclose(basis.stream(h) @ basis.reader(weight).T, h @ weight.T, atol=1e-3)
    np.testing.assert_allclose(basis.back(basis.stream(h)), h, atol=1e-4)
    np.testing.assert_allclose(basis.stream(h)[:, 3], (h * scales)[:, 3], atol=1e-4)
    moved = basis.stream(mean / scales)
    np.testing.assert_allclose(moved / moved[0], 1 - axis, atol=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_allocation_equals_brute_force(seed):
    random = np.random.default_rng(seed)
    sizes = {name: random.integers(10, 99, 3).tolist() for name in "abcde"}
    costs = {name: [random.uniform(1, 9) / size**2 for size in sizes[name]] for name in sizes}
    room = sum(map(min, sizes.values())) + 80

    def total(table, picks):
        return sum(table[name][pick] for name, pick in zip(sizes, picks, strict=True))

    fitting = [p for p in itertools.product(range(3), repeat=5) if total(sizes, p) <= room]
    chosen = allocate(sizes, costs, room, room)
    assert tuple(chosen[name] for name in sizes) == min(fitting, key=lambda p: total(costs, p))


@pytest.mark.parametrize(("length", "past"), [(300, 0), (1, 40), (5, 40)])
def test_the_cpu_attention_and_its_gradient_equal_float64(length, past):
    q = normal(2, 6, length, 16) * 3
    k, v = (normal(2, 2, length + past, 16, seed=seed) for seed in (1, 2))

    def exact(q, k, v):
        k, v = (np.repeat(x.astype(np.float64), 3, 1) for x in (k, v))
        odds = np.exp(q @ k.swapaxes(2, 3) / 4) * np.tri(length, length + past, past)
        return odds / odds.sum(-1, keepdims=True) @ v

    def ours(*qkv):
        return kernels.attention(*qkv, scale=0.25, mask="causal")

    [found], gradients = mx.vjp(ours, [*map(mx.array, (q, k, v))], [mx.array(q)])
    np.testing.assert_allclose(found, exact(q, k, v), atol=1e-3)
    for which, gradient in enumerate(gradients):
        step = normal(*gradient.shape, seed=3).astype(np.float64) * 1e-5
        ends = [
            [x + sign * step if i == which else x for i, x in enumerate((q, k, v))]
            for sign in (1, -1)
        ]
        change = ((exact(*ends[0]) - exact(*ends[1])) * q).sum() / 2
        assert (np.array(gradient) * step).sum() == pytest.approx(change, rel=2e-3)


def test_the_cpu_swiglu_and_its_gradient_equal_mlx():
    inputs = [mx.linspace(-60, 60, 1201), mx.array(normal(1201))]
    expected = mx.vjp(lambda gate, x: gate * mx.sigmoid(gate) * x, inputs, inputs[1:])
    found = mx.vjp(kernels.swiglu, inputs, inputs[1:])
    for ours, theirs in zip(sum(found, []), sum(expected, []), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=1e-5)


def test_the_tilt_is_the_weighted_ridge_regression_of_the_heads_error():
    random = np.random.default_rng(0)
    head, gain, counts = normal(200, 32), np.exp(normal(32, seed=1) / 4), random.poisson(2, 200)
    rounded = 1.05 * head + 0.1 * normal(200, 32, seed=2)
    share = (counts / counts.sum() + 0.3 / 200)[:, None] / 1.3
    error, rows = (x * gain - (x * gain * share).sum(0) for x in (head - rounded, rounded))
    gram = (rows * share).T @ rows
    expected = (error * share).T @ rows @ np.linalg.inv(gram + 0.1 * gram.trace() / 32 * np.eye(32))
    expected += np.eye(32)
    expected = expected * 32**0.5 / np.linalg.norm(expected) - np.eye(32)

    weight = SimpleNamespace(shape=head.shape, read=mx.array(head).__getitem__)
    floats = (mx.array(x, mx.float32) for x in (gain, counts))
    tilt = Tilt.fit(weight, mx.array(rounded).__getitem__, *floats)
    found = np.array(tilt.stream(mx.eye(32))) - np.eye(32)
    assert np.linalg.norm(found - expected) < 0.12 * np.linalg.norm(expected)  # It is in 4 bits.
    stream = mx.array(normal(64, 32, seed=3))
    assert abs(mx.linalg.norm(tilt.stream(stream)) / mx.linalg.norm(stream) - 1) < 0.01
    np.testing.assert_allclose(tilt.back(tilt.stream(mx.eye(32))), np.eye(32), atol=1e-5)
