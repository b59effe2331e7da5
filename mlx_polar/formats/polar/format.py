"""How Polar layers are chosen, written and loaded."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import mlx.core as mx

from ...errors import PolarError
from ...model.layers import Kept
from ...quant.chunks import Tensors
from ...quant.grids.grid import Grid
from ...quant.grids.lloyd_max import LloydMax
from ...quant.hadamard import block_size
from ...quant.quantized import Quantized
from ..format import Format
from . import loading, specification

_LARGEST_GROUP = 256


class PolarFormat(Format):
    name, group_size, stores_scales = "polar", 128, True
    model_file, own_floats = specification.MODEL_FILE_NAME, (".norms", ".channel_scales")
    verify = staticmethod(specification.verify)
    install, accept = staticmethod(loading.install), staticmethod(loading.accept)
    prepare, mode = staticmethod(loading.prepare), staticmethod(loading.mode)

    def check_source(self, config: dict) -> None:
        if (file := config.get("model_file")) not in (None, self.model_file):
            raise PolarError(
                f"The Polar format needs an architecture from mlx-lm, not {file}. "
                "Choose another format."
            )

    def grids(
        self, width: int, bits: Sequence[int], group_size: int | None, dtype: mx.Dtype
    ) -> list[Grid]:
        sizes = [block_size(width, group_size)] if group_size else range(32, _LARGEST_GROUP + 1, 32)
        return [LloydMax(b, size) for b in bits for size in sizes if width % size == 0]

    def tensors(self, layer: Quantized) -> Tensors:
        if layer.channel_scales is None:
            return layer.tensors
        return layer.tensors | {"channel_scales": layer.channel_scales.astype(mx.float16)}

    def describe(
        self, folder: Path, config: dict, grids: Mapping[str, Grid], kept: Mapping[str, Kept]
    ) -> dict:
        names = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
        layers = {
            path: {"group_size": grid.group_size, "bits": grid.bits}
            | {"channel_scales": f"{path}.channel_scales" in names}
            for path, grid in grids.items()
        }
        (folder / specification.MODEL_FILE_NAME).write_text(specification.MODEL_FILE_TEXT)
        own = {"version": specification.VERSION, "layers": layers}
        own["checksums"] = specification.checksums(folder)
        return config | {"model_file": self.model_file, "polar": own}

    def claims(self, config: dict) -> bool:
        named = "polar" in config or config.get("model_file") == self.model_file
        return named and specification.layers(config) is not None

    def undescribe(self, config: dict) -> dict:
        return super().undescribe(
            {k: config[k] for k in config if k not in ("polar", "model_file")}
        )
