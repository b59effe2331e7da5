"""The gated delta rule as matrix products over chunks of tokens.

Off Metal, and on it whenever gradients are needed, mlx-lm runs the rule a token at a time. That is
slow, and a backward pass then holds every token's state: gigabytes at Qwen3.5-9B's width.
"""

import mlx.core as mx
from mlx_lm.models.gated_delta import gated_delta_ops as _by_tokens

from ..quant.linalg import unit_lower_inverse

_CHUNK = 32


def by_chunks(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    g: mx.array,
    beta: mx.array,
    state: mx.array | None = None,
    mask: mx.array | None = None,
) -> tuple[mx.array, mx.array]:
    """mlx-lm's `gated_delta_ops`: the outputs (batch, length, heads, n) and the last state."""
    length, dtype = q.shape[1], q.dtype
    if length == 1 or g.ndim > 3 or state is None or mask is not None:
        return _by_tokens(q, k, v, g, beta, state, mask)
    q, k = (mx.repeat(x, v.shape[2] // x.shape[2], 2) for x in (q, k))
    logs = mx.log(mx.maximum(g, 1e-30))
    # Padding neither decays the state nor writes to it.
    q, k, v, logs, beta = map(_chunks, (q, k, v, logs[..., None], beta[..., None]))

    # How much is left at token i of the chunk's first state, and of what token j wrote.
    so_far, before = mx.tri(_CHUNK), mx.tri(_CHUNK, k=-1)
    kept, decay = mx.exp(so_far @ logs), mx.exp(so_far @ (logs * before)) * so_far
    # Each token writes beta times what the state, with the earlier writes, misses of its value.
    writes = unit_lower_inverse(beta * decay * (k @ k.swapaxes(-1, -2))) * beta.swapaxes(-1, -2)
    parts = [writes @ v, writes @ (k * kept), q * kept, decay * (q @ k.swapaxes(-1, -2))]
    parts += [k * decay[..., -1, :, None], kept[..., -1:, :]]

    outputs = []
    for chunk in zip(*(mx.split(x, len(q)) for x in parts), strict=True):
        values, recall, queries, reads, keys, fade = (x.squeeze(0) for x in chunk)
        written = values - recall @ state.swapaxes(-1, -2)
        outputs.append(queries @ state.swapaxes(-1, -2) + reads @ written)
        state = state * fade + written.swapaxes(-1, -2) @ keys
    return mx.concatenate(outputs, 2)[:, :, :length].swapaxes(1, 2).astype(dtype), state


def _chunks(x: mx.array) -> mx.array:
    """(batch, length, heads, n) to (chunk, batch, heads, token, n), padded with zeros."""
    if missing := -x.shape[1] % _CHUNK:
        x = mx.pad(x, [(0, 0), (0, missing), (0, 0), (0, 0)])
    x = mx.unflatten(x.astype(mx.float32), 1, (-1, _CHUNK))
    return mx.contiguous(x.transpose(1, 0, 3, 2, 4))
