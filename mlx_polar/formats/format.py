"""What a format decides. The defaults suit one that stock mlx-lm loads by itself."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

from ..model.layers import Kept
from ..options import Options
from ..quant.chunks import Tensors
from ..quant.grids.grid import Grid
from ..quant.quantized import Quantized

SHARDS = "model*.safetensors"


class Format:
    name: str
    stores_scales = False
    """Whether channel scales are stored with their layer. If not, they must be folded."""
    stock = False
    """Whether it has MLX's own layers: with group biases, and MXFP4 for experts that come so."""
    model_file: str | None = None
    """The file through which stock mlx-lm loads it, if it needs one."""
    own_floats: tuple[str, ...] = ()
    """The endings of the tensors whose dtype is the format's, not the model's."""
    rounding_passes = (100, 400)
    """For the forecast: GPTQ's time, in passes over the weights, at normal and at high effort."""

    def check(self, options: Options) -> Options:
        """Refuse options that do not suit it, and give those to convert with."""
        return options

    def check_source(self, config: dict) -> None:
        """Refuse a model that it cannot hold."""

    def grids(
        self,
        width: int,
        bits: Sequence[int],
        group_size: int | None,
        dtype: mx.Dtype,
        gptq: bool = False,
    ) -> list[Grid]:
        """The grids for a layer of this width: with groups up to a size, or of every size.

        With `gptq` they will be rounded with error feedback, so a search can be afforded.
        """
        return []

    def default_group_size(self, options: Options) -> int:
        return 64

    def tensors(self, layer: Quantized) -> Tensors:
        """What it stores for a layer, by the last part of each name."""
        return layer.tensors

    def describe(
        self, folder: Path, config: dict, grids: Mapping[str, Grid], kept: Mapping[str, Kept]
    ) -> dict:
        """Add the layout to the config of a folder whose shards are written."""
        return config

    def claims(self, config: dict) -> bool:
        """Whether a checkpoint with this config is in the format."""
        return True

    def undescribe(self, config: dict) -> dict:
        """The config without any word of quantization."""
        text = config.get("text_config")
        config = {
            k: v for k, v in config.items() if k not in ("quantization", "quantization_config")
        }
        return config | ({"text_config": self.undescribe(text)} if text else {})

    def verify(self, folder: Path, config: dict) -> None:
        """Refuse damaged shards, if the format can tell."""

    def install(self, model: nn.Module, config: dict) -> set[str]:
        """Put the format's own layers in a new model, and give their paths."""
        return set()

    def accept(self, model: nn.Module, config: dict) -> None:
        """Check those layers once the weights are in."""

    def prepare(self, model: nn.Module, mode: str, adapted: bool = False) -> None:
        """Ready a loaded model to generate. `mode` is that of `load`."""

    def mode(self, model: nn.Module) -> str | None:
        """The mode that `prepare` chose."""
        return None
