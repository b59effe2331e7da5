"""Layers that keep Polar codes packed and rotate their inputs instead."""

import math
from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.mla import MultiLinear
from mlx_lm.models.switch_layers import SwitchLinear

from ...model.layers import PackedLayer
from ...quant import polar
from ...quant.chunks import CHUNK, runs
from ...quant.hadamard import rotate
from ...quant.lloyd_max import codebook
from . import kernel

# The kernel reads a matrix once for each input, so past this many it is cheaper to decode it.
KERNEL_INPUTS = 16


class PolarLayer(PackedLayer):
    """Weights (..., rows, n) held as `weight` words, `norms` and perhaps `channel_scales`.

    It takes its shapes and bias from the layer it replaces. `dtype` is that of the model. A
    trellis layer has its codebook as `table`.
    """

    def __init__(
        self,
        dense: nn.Module,
        bits: int,
        group_size: int,
        channel_scales: bool,
        table: mx.array | None = None,
    ) -> None:
        super().__init__()
        *rows, width = dense.weight.shape
        self.bits, self.group_size, self.dtype = bits, group_size, dense.weight.dtype
        self._table = codebook(bits) if table is None else table
        self.weight = mx.zeros((*rows, width * bits // 32), mx.uint32)
        self.norms = mx.zeros((*rows, width // group_size), mx.float16)
        if channel_scales:
            self.channel_scales = mx.ones(width, mx.float16)
        if "bias" in dense:
            self.bias = dense.bias
        self.freeze()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense weights."""
        return (*self.norms.shape[:-1], self.norms.shape[-1] * self.group_size)

    def expand(self) -> nn.Module:
        """The stock layer with these weights in `dtype`. It is lazy if they fit in one chunk."""
        words, norms = self.weight.flatten(0, -2), self.norms.flatten(0, -2)
        chunks = self._chunks(words)
        if len(chunks) == 1:
            weight = self._dequantize(words, norms).astype(self.dtype)
        else:
            # Metal kills a command that waits long for a file.
            mx.eval(self.parameters())
            weight = mx.zeros((len(words), self.shape[-1]), self.dtype)
            for rows in chunks:
                weight[rows] = self._dequantize(words[rows], norms[rows])
                mx.eval(weight)
        dense = self.kind(*[1] * len(self.shape))
        dense.pop("bias", None)
        dense.weight = weight.reshape(self.shape)
        if "bias" in self:
            dense.bias = self.bias
        dense.train(self.training)
        return dense

    def read(self, index: slice | mx.array) -> mx.array:
        return self._dequantize(self.weight[index], self.norms[index])

    def has_kernel(self) -> bool:
        return kernel.usable(self.group_size, self.bits, self._table.size)

    def compute_in(self, dtype: mx.Dtype) -> None:
        self.dtype = dtype

    def _dequantize(self, words: mx.array, norms: mx.array) -> mx.array:
        scales = self.get("channel_scales")
        return polar.dequantize(words, norms, self.group_size, self.bits, scales, self._table)

    def _unscale(self, x: mx.array) -> mx.array:
        return x.astype(mx.float32) / self.channel_scales if "channel_scales" in self else x

    def _chunks(self, words: mx.array) -> list[slice]:
        return runs((words.shape[-2], *words.shape[:-2], self.shape[-1]), CHUNK)

    def _map_chunks(
        self, use: Callable[[mx.array, slice], mx.array], words: mx.array, norms: mx.array
    ) -> list[mx.array]:
        """Call `use` with each chunk's rotated float32 weights (..., chunk, n) and its rows."""
        results: list[mx.array] = []
        for rows in self._chunks(words):
            chunk = [words[..., rows, :], norms[..., rows, :]]
            if results:
                # One chunk is alive at a time, yet logits that nobody reads are never computed.
                chunk = mx.depends(chunk, results[-1:])
            results.append(
                use(
                    polar.rotated(chunk[0], chunk[1], self.group_size, self.bits, self._table), rows
                )
            )
        return results

    def _matmul(
        self, x: mx.array, choice: mx.array | None = None, sorted_indices: bool = False
    ) -> mx.array:
        """x (..., m, n) times the transposed matrices that `choice` (...) picks, plus the bias."""
        words, norms, bias = self.weight, self.norms, self.get("bias")
        matrices = math.prod(words.shape[:-2])
        batch = mx.broadcast_shapes(x.shape[:-1], () if choice is None else (*choice.shape, 1))
        if 0 < math.prod(batch) <= KERNEL_INPUTS * matrices and self.has_kernel():
            turned = kernel.rotate(x, self.get("channel_scales"), self.group_size)
            return kernel.matvec(turned, words, norms, self._table, choice, bias, x.dtype)

        dtype, x = x.dtype, rotate(self._unscale(x), self.group_size)
        if bias is not None:
            bias = (bias if choice is None else bias[choice][..., None, :]).astype(dtype)
        if choice is not None and choice.size < matrices:
            words, norms, choice = words[choice], norms[choice], None

        def product(weight: mx.array, _: slice) -> mx.array:
            weight = weight.swapaxes(-1, -2)
            if choice is None:
                return (x @ weight).astype(dtype)
            y = mx.gather_mm(x, weight, rhs_indices=choice, sorted_indices=sorted_indices)
            return y.astype(dtype)

        y = mx.concatenate(self._map_chunks(product, words, norms), axis=-1)
        return y if bias is None else y + bias


class PolarLinear(PolarLayer):
    kind = nn.Linear

    def __call__(self, x: mx.array) -> mx.array:
        return self._matmul(x)


class PolarEmbedding(PolarLayer):
    kind = nn.Embedding

    def __call__(self, tokens: mx.array) -> mx.array:
        return self.read(tokens).astype(self.dtype)

    def as_linear(self, x: mx.array) -> mx.array:
        return self._matmul(x)


class PolarSwitchLinear(PolarLayer):
    kind = SwitchLinear

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        return self._matmul(x, indices, sorted_indices)


class PolarMultiLinear(PolarLayer):
    kind = MultiLinear

    def __call__(self, x: mx.array, transpose: bool = True) -> mx.array:
        """(..., heads, m, n) to (..., heads, m, rows), or the reverse without `transpose`."""
        if transpose:
            return self._matmul(x, mx.arange(len(self.weight)))
        parts = self._map_chunks(lambda w, rows: x[..., rows] @ w, self.weight, self.norms)
        return self._unscale(rotate(sum(parts), self.group_size)).astype(x.dtype)


def packed_class(module: nn.Module | None) -> type[PolarLayer] | None:
    """The class that can stand in for `module`. A subclass has none: it may compute otherwise."""
    return next((cls for cls in PolarLayer.__subclasses__() if cls.kind is type(module)), None)
