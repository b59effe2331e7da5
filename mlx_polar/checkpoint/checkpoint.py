"""A checkpoint that a job reads: checked once, opened for each pass."""

import functools
import statistics
from collections.abc import Sequence
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.tokenizer_utils import TokenizerWrapper

from .. import formats
from ..errors import PolarError
from ..model.network import Network
from . import download, loader, source
from .translation.guard import ignored_settings


class Checkpoint:
    def __init__(
        self, name: str | Path, revision: str | None = None, trust_remote_code: bool = False
    ):
        self.name, self.trust_remote_code = str(name), trust_remote_code
        source.preview(name, revision, trust_remote_code)
        self.folder = download.locate(name, revision)
        model, self.config = loader.open_model(self.folder, trust_remote_code)
        self.format = formats.stored_in(self.config)
        self.format.verify(self.folder, self.config)
        self.ignored = ignored_settings(model, source.read_config(self.folder, True, False))
        """The settings that mlx-lm's model leaves out."""
        self.meta = Network(model)
        """For paths and shapes, like a model on PyTorch's meta device. It is never run."""

    def model(self) -> nn.Module:
        """A new lazy model, as mlx-lm loads it."""
        return loader.open_model(self.folder, self.trust_remote_code)[0]

    def network(self) -> Network:
        return Network(self.model())

    @functools.cached_property
    def tokenizer(self) -> TokenizerWrapper:
        return loader.open_tokenizer(self.folder, self.trust_remote_code)

    @property
    def nbytes(self) -> int:
        """The size of the weight files."""
        return sum(file.stat().st_size for file in source.shards(self.folder))

    @property
    def dtype(self) -> mx.Dtype:
        """The type of most of its floats, the format's own aside."""
        own = self.format.own_floats
        types = [dtype for name, dtype in self.meta.dtypes.items() if not name.endswith(own)]
        return statistics.mode([t for t in types if mx.issubdtype(t, mx.floating)] or [mx.float16])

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


def open_all(names: Sequence[str | Path] | str | Path, trust_remote_code: bool) -> list[Checkpoint]:
    every = [names] if isinstance(names, str | Path) else names
    if not every:
        raise PolarError("Name at least one model.")
    return [Checkpoint(name, None, trust_remote_code) for name in every]
