"""Work on a large array in runs of rows, so that it never exists whole in float32."""

import math
from collections.abc import Callable, Iterable
from typing import Protocol

import mlx.core as mx

CHUNK = 2**24
"""Values in one run: 67 MB in float32."""
WHOLE = 2**26
"""A weight of up to this many values may be held whole in float32: 268 MB."""

Tensors = dict[str, mx.array]
Reader = Callable[[slice | mx.array], mx.array]
"""Gives a weight's float32 values, lazily, at an index into its first axis."""
ALL = slice(None)


class Weight(Protocol):
    """A weight that is read in runs."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def read(self) -> Reader: ...


def runs(shape: tuple[int, ...], limit: int | None = None) -> list[slice]:
    """Equal runs of the first axis that hold about `limit` values or fewer: by default `CHUNK`."""
    step = math.ceil(shape[0] / math.ceil(math.prod(shape) / (limit or CHUNK)))
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def join(parts: Iterable[Tensors], axis: int = 0) -> Tensors:
    """Evaluate each part as it comes, and concatenate them name by name."""
    done = []
    for part in parts:
        mx.eval(part)
        done.append(part)
    return {name: mx.concatenate([part[name] for part in done], axis) for name in done[0]}


def remembered(read: Reader, shape: tuple[int, ...]) -> Reader:
    """Keep a costly reader's result from its first use on, if that is small."""
    return read(ALL).__getitem__ if math.prod(shape) <= WHOLE else read
