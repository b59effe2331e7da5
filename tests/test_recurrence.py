import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models import gated_delta

from mlx_polar.model import kernels, recurrence
from mlx_polar.model.intercept import replaced


def inputs(length, repeated=False):
    random = np.random.default_rng(length)
    q, k = random.normal(size=(2, 2, 1 if repeated else length, 2, 16))
    q, k = (np.broadcast_to(x, (2, length, 2, 16)) for x in (q, k))
    k = k / np.linalg.norm(k, axis=-1, keepdims=True)
    # Heads that never forget, forget slowly, forget quickly, and forget all at once.
    g = np.exp(-random.random((2, length, 4)) * [0, 0.1, 20, 300])
    beta = np.full_like(g, 0.99) if repeated else 2 * random.random(g.shape)
    v, state = random.normal(size=(2, length, 4, 8)), random.normal(size=(2, 4, 8, 16))
    return [mx.array(x, mx.float32) for x in (q, k, v, g, beta, state)]


@pytest.mark.parametrize(("length", "repeated"), [(2, False), (64, False), (75, False), (75, True)])
def test_chunks_give_what_mlx_lm_gives_token_by_token(length, repeated):
    q, k, v, g, beta, state = inputs(length, repeated)

    def gradients(rule):
        # Models learn the gate's logarithm, so that is the gradient that counts.
        def run(q, k, v, log, beta, state):
            return rule(q, k, v, mx.exp(log), beta, state)

        return sum(mx.vjp(run, [q, k, v, mx.log(g), beta, state], [v, state]), [])

    expected = gradients(gated_delta.gated_delta_ops)
    for ours, theirs in zip(gradients(recurrence.by_chunks), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * mx.abs(theirs).max().item())


def test_a_backward_pass_does_not_hold_a_state_for_each_token():
    x, gates = mx.ones((1, 512, 2, 128)) / 12, mx.zeros((1, 512, 2))

    def loss(x):
        rule = gated_delta.gated_delta_update
        return rule(x, x, x, gates, gates, mx.zeros(2), mx.zeros(2), use_kernel=False)[0].sum()

    with replaced(kernels.substitutes(nn.Module())):
        gradient = mx.grad(loss)(x)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(gradient)
    assert mx.get_peak_memory() - before < 512 * (2 * 128 * 128 * 4) / 2
