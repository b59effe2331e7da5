"""Fold a channel scale into the module that produces the channel."""

from collections.abc import Mapping
from dataclasses import dataclass

import mlx.core as mx

_FOLDED_PEAK = 4096
"""A sixteenth of float16's range."""


@dataclass(frozen=True)
class Fold:
    """Channel j of a stage's input is proportional to output `rows[j]` of `producer`."""

    producer: str
    rows: mx.array
    width: int
    """The number of the producer's outputs."""
    offset: float | None
    """A norm multiplies by `offset` + weight. None for a linear layer."""
    sharers: tuple[str, ...] = ()
    """Later stages' layers that read it too, and so take the same scales: a router's experts."""

    def pool(self, values: mx.array) -> mx.array:
        """Average values (..., n) over channels that share a row, as query heads share values."""
        return self.per_row(values)[..., self.rows]

    def per_row(self, values: mx.array) -> mx.array:
        """Values (..., n) to their mean by row (..., width), and 1 outside the fold."""
        order = mx.argsort(self.rows)
        sharing = (self.rows == self.rows[0]).sum().item()
        result = mx.ones((*values.shape[:-1], self.width))
        means = mx.unflatten(values[..., order], -1, (-1, sharing)).mean(-1)
        result[..., self.rows[order][::sharing]] = means
        return result

    def bounded(self, scales: mx.array, inputs: mx.array, outputs: mx.array) -> mx.array:
        """Raise scales (n,) so that they make no activation large that was not.

        `inputs` (n,) are the channels' peaks, and `outputs` (width,) the producer's.
        """
        peaks = outputs.at[self.rows].maximum(inputs)[self.rows]
        return mx.maximum(scales, mx.minimum(peaks / _FOLDED_PEAK, 1))

    def storable(
        self, scales: mx.array, tensors: Mapping[str, mx.array], dtype: mx.Dtype
    ) -> mx.array:
        """The scales nearest to `scales` (n,) after which a norm's weight fits `dtype` exactly."""
        if self.offset is None:
            return scales
        gain = tensors[f"{self.producer}.weight"] + self.offset
        stored = (gain / self.per_row(scales) - self.offset).astype(dtype).astype(mx.float32)
        exact = (gain / (stored + self.offset))[..., self.rows]
        # A gain at or near zero, or past the range of the type, stays as it is.
        return mx.where(mx.abs(exact / scales - 1) < 0.5, exact, 1.0)

    def apply(self, scales: mx.array, tensors: Mapping[str, mx.array]) -> dict[str, mx.array]:
        """The producer's floats that change when its channels are divided by `scales` (n,)."""
        divisor, changed = self.per_row(scales), {}
        for name, offset in {"weight": self.offset or 0.0, "bias": 0.0}.items():
            if (key := f"{self.producer}.{name}") in tensors:
                value = tensors[key].astype(mx.float32) + offset
                by = divisor[..., None] if name == "weight" and self.offset is None else divisor
                changed[key] = (value / by - offset).astype(tensors[key].dtype)
        return changed
