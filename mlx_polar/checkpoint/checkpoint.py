"""A checkpoint that a job reads: checked once, opened for each pass."""

import functools
from collections.abc import Sequence
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.tokenizer_utils import TokenizerWrapper

from .. import formats
from ..errors import PolarError
from ..model.network import Network
from . import download, loader, source


class Checkpoint:
    """A source is read as transformers reads it. One that is `as_shipped` and in MLX's own
    quantization is read as stock mlx-lm reads it, since that is how it will be run."""

    def __init__(
        self,
        name: str | Path,
        revision: str | None = None,
        trust_remote_code: bool = False,
        as_shipped: bool = False,
    ):
        self.name, self.trust_remote_code = str(name), trust_remote_code
        self.format = formats.stored_in(source.preview(name, revision, trust_remote_code))
        self.folder = download.locate(name, revision)
        self._translated = not (as_shipped and self.format.stock)
        model, self.config = self._open()
        self.format.verify(self.folder, self.config)
        self.ignored = loader.check_settings(self.folder, model, strict=self._translated)
        """The settings that mlx-lm's model leaves out."""
        self.meta = Network(model, self.format.own_floats)
        """For paths and shapes, like a model on PyTorch's meta device. It is never run."""

    def model(self) -> nn.Module:
        """A new lazy model, as mlx-lm loads it."""
        return self._open()[0]

    def network(self) -> Network:
        return Network(self.model(), self.format.own_floats)

    def _open(self) -> tuple[nn.Module, dict]:
        return loader.open_model(self.folder, self.trust_remote_code, None, self._translated)

    @functools.cached_property
    def tokenizer(self) -> TokenizerWrapper:
        return loader.open_tokenizer(self.folder, self.trust_remote_code)

    @property
    def nbytes(self) -> int:
        """The size of the weight files."""
        return sum(file.stat().st_size for file in source.shards(self.folder))

    @property
    def dtype(self) -> mx.Dtype:
        return self.meta.dtype

    @property
    def has_tower(self) -> bool:
        """Whether mlx-lm keeps this model's vision tower."""
        return any("vision_tower" in path for path in self.meta.modules)

    @property
    def identity(self) -> list:
        """Changes whenever one of its files does."""
        read = (".safetensors", ".json", ".jinja", ".model", ".tiktoken", ".py")
        stats = {
            file.name: file.stat() for file in sorted(self.folder.iterdir()) if file.suffix in read
        }
        return [
            str(self.folder.resolve()),
            [(n, s.st_size, s.st_mtime_ns) for n, s in stats.items()],
        ]


def open_all(
    names: Sequence[str | Path] | str | Path, trust_remote_code: bool, as_shipped: bool = False
) -> list[Checkpoint]:
    every = [names] if isinstance(names, str | Path) else names
    if not every:
        raise PolarError("Name at least one model.")
    opened = [Checkpoint(name, None, trust_remote_code, as_shipped) for name in every]
    for checkpoint in opened:
        loader.warn_ignored(checkpoint.name, checkpoint.ignored)
    return opened
