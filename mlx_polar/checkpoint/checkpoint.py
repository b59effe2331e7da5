"""A checkpoint that a job reads: checked once, opened for each pass."""

import functools
import importlib.metadata
import resource
from collections.abc import Sequence
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import transformers
from mlx_lm.tokenizer_utils import TokenizerWrapper

from .. import __version__, formats
from ..errors import PolarError
from ..machine import chip, on_cpu
from ..model.network import Network
from ..model.vision import towers
from . import download, loader, source, vision
from .adapter import Adapter

MAX_SHARDS = 512
"""A lazy model keeps all its shards open, and a job holds about five such models at once."""


class Checkpoint:
    """A source is read as transformers reads it. One that is `as_shipped` and in MLX's own
    quantization is read as stock mlx-lm reads it, since that is how it will be run."""

    def __init__(
        self,
        name: str | Path,
        revision: str | None = None,
        trust_remote_code: bool = False,
        as_shipped: bool = False,
        towers: bool = False,
        adapter: Adapter | None = None,
    ):
        """It is opened with mlx-vlm if `towers` are wanted and it has them, or if mlx-lm cannot."""
        self.name, self.trust_remote_code, self.adapter = str(name), trust_remote_code, adapter
        self.format = formats.stored_in(config := source.preview(name, revision, trust_remote_code))
        self.folder = download.locate(name, revision)
        if (count := len(source.shards(self.folder))) > MAX_SHARDS:
            raise PolarError(
                f"{name} has {count:,} shards, and the limit is {MAX_SHARDS}. Save it in fewer."
            )
        # Importing mlx-lm sets the limit on open files to 2,048, which may be doubled.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8 * MAX_SHARDS), most))
        self._translated = not (as_shipped and self.format.stock)
        self.has_tower = vision.has_tower(config, [*source.tensors(self.folder)])
        self.towers = not source.has_text_model(config) or (towers and self.has_tower)
        """Whether the model is mlx-vlm's."""
        model, self.config = self._open()
        self.format.verify(self.folder, self.config)
        self.ignored = loader.check_settings(self.folder, model, strict=self._translated)
        """The settings that mlx-lm's model leaves out."""
        self.meta = Network(model, self.format.own_floats)
        """For paths and shapes, like a model on PyTorch's meta device. It is never run."""

    def model(self) -> nn.Module:
        """A new lazy model, as mlx-lm loads it."""
        model = self.base_model()
        if self.adapter:
            on_cpu(self.adapter.fuse_modules)(model)
        return model

    def base_model(self) -> nn.Module:
        """The same without an mlx-lm adapter."""
        return self._open()[0]

    def network(self) -> Network:
        """A new network, of which only the last norm and its like are read."""
        network = Network(self.model(), self.format.own_floats)
        seeing = towers(network.model)
        mx.eval([network.tensor(n) for n in network.outer_tensors if n.split(".")[0] not in seeing])
        return network

    def _open(self) -> tuple[nn.Module, dict]:
        return loader.open_model(
            self.folder, self.trust_remote_code, None, self._translated, self.towers, self.adapter
        )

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

    @functools.cached_property
    def processor(self) -> vision.Processor:
        return vision.Processor(self.folder, self.config, self.trust_remote_code)

    @property
    def identity(self) -> list:
        """Changes whenever one of its files does, or what would compute with it."""
        read = (".safetensors", ".json", ".jinja", ".model", ".tiktoken", ".py")
        folders = [self.folder, *([self.adapter.folder] if self.adapter else [])]
        stats = {
            f.absolute(): f.stat()
            for home in folders
            for f in sorted(home.iterdir())
            if f.suffix in read
        }
        return [
            [__version__, mx.__version__, mlx_lm.__version__, transformers.__version__, chip()],
            self.towers and importlib.metadata.version("mlx-vlm"),
            [(n, s.st_size, s.st_mtime_ns) for n, s in stats.items()],
        ]


def open_all(
    names: Sequence[str | Path] | str | Path,
    trust_remote_code: bool,
    as_shipped: bool = False,
    towers: bool = False,
) -> list[Checkpoint]:
    every = [names] if isinstance(names, str | Path) else names
    if not every:
        raise PolarError("Name at least one model.")
    opened = [Checkpoint(name, None, trust_remote_code, as_shipped, towers) for name in every]
    for checkpoint in opened:
        loader.warn_ignored(checkpoint.name, checkpoint.ignored, checkpoint.towers)
    return opened
