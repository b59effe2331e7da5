import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.switch_layers import SwitchLinear

from mlx_polar.model.layers import Layer


def loaded(experts, n, rows):
    mx.random.seed(0)
    stock = SwitchLinear(n, rows, experts, bias=True)
    stock.bias = mx.random.normal(stock.bias.shape)
    stock.set_dtype(mx.bfloat16)
    layer = Layer(stock)
    layer.load(remember=False)
    return stock, layer


@pytest.mark.parametrize(
    ("inputs", "choices"),
    [((2, 5, 1), (2, 5, 3)), ((2, 5, 3), (2, 5, 3)), ((5, 3), (1, 3)), ((1,), (1,))],
)
def test_experts_in_turn_and_their_gradient_equal_mlx_lm(inputs, choices):
    stock, layer = loaded(40, 32, 16)
    x, choice = mx.random.normal((*inputs, 1, 32)), mx.random.randint(0, 40, choices)
    pull = [mx.random.normal((*np.broadcast_shapes(inputs, choices), 1, 16))]
    found, expected = (mx.vjp(lambda x: f(x, choice), [x], pull) for f in (layer, stock))
    for ours, theirs in zip(sum(found, []), sum(expected, []), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_stack_of_experts_is_never_whole_in_float32():
    _, layer = loaded(256, 256, 256)
    x = mx.random.normal((256, 1, 256))
    gradient = mx.grad(lambda x: layer(x, mx.arange(256)).square().sum())(x)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(gradient)
    assert mx.get_peak_memory() - before < 4 * layer.size / 2
