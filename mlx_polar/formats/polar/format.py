"""How Polar layers are chosen, written and loaded."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import mlx.core as mx

from ...errors import PolarError
from ...model.layers import Kept
from ...options import Options
from ...quant import trellis
from ...quant.chunks import Tensors
from ...quant.grids.grid import Grid
from ...quant.grids.lloyd_max import LloydMax
from ...quant.grids.trellis import Trellis
from ...quant.hadamard import block_size
from ...quant.quantized import Quantized
from ..format import Format
from . import loading, specification

_WIDEST_BLOCK = 768


class PolarFormat(Format):
    name, stores_scales = "polar", True
    model_file, own_floats = specification.MODEL_FILE_NAME, (".norms", ".channel_scales")
    rounding_passes = (5000, 10_000)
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
        self,
        width: int,
        bits: Sequence[int],
        group_size: int | None,
        dtype: mx.Dtype,
        gptq: bool = False,
    ) -> list[Grid]:
        """A trellis gains little from small blocks, so it takes the widest. 8 bits has none."""
        if not gptq:
            return [LloydMax(b, block_size(width, group_size or 128)) for b in bits]
        sizes = [n for n in range(32, (group_size or _WIDEST_BLOCK) + 1, 32) if width % n == 0]
        size = max(sizes, key=lambda n: (trellis.ring_size(n), n))
        return [(Trellis if b in trellis.BITS else LloydMax)(b, size) for b in bits]

    def default_group_size(self, options: Options) -> int:
        return _WIDEST_BLOCK if options.algorithm.gptq else 128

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
            | ({"window": trellis.WINDOW} if isinstance(grid, Trellis) else {})
            for path, grid in grids.items()
        }
        (folder / specification.MODEL_FILE_NAME).write_text(specification.MODEL_FILE_TEXT)
        used = sorted({grid.bits for grid in grids.values() if isinstance(grid, Trellis)})
        own = specification.describe(layers, {bits: trellis.codebook(bits) for bits in used})
        own["checksums"] = specification.checksums(folder)
        return config | {"model_file": self.model_file, "polar": own}

    def claims(self, config: dict) -> bool:
        named = "polar" in config or config.get("model_file") == self.model_file
        return named and specification.layers(config) is not None

    def undescribe(self, config: dict) -> dict:
        return super().undescribe(
            {k: config[k] for k in config if k not in ("polar", "model_file")}
        )
