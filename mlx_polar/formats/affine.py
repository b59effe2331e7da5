"""MLX's own quantization, which every MLX loader reads."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import mlx.core as mx

from ..model.layers import Kept
from ..model.vision import TEXT
from ..options import GROUP_SIZES
from ..quant.grids.affine import Affine
from ..quant.grids.grid import Grid
from ..quant.hadamard import block_size
from .format import Format


class AffineFormat(Format):
    name, stock = "affine", True

    def grids(
        self,
        width: int,
        bits: Sequence[int],
        group_size: int | None,
        dtype: mx.Dtype,
        gptq: bool = False,
    ) -> list[Grid]:
        sizes = [block_size(width, group_size)] if group_size else GROUP_SIZES
        return [Affine(b, size, dtype) for b in bits for size in sizes if width % size == 0]

    def describe(
        self, folder: Path, config: dict, grids: Mapping[str, Grid], kept: Mapping[str, Kept]
    ) -> dict:
        """Each layer that differs from the commonest gets all three keys: loaders infer none."""
        layouts = {
            path: {"group_size": grid.group_size, "bits": grid.bits, "mode": "affine"}
            for path, grid in grids.items()
        }
        common = max(every := list(layouts.values()), key=every.count)
        layouts |= {path: layer.layout for path, layer in kept.items()}
        others = {path: layouts[path] for path in sorted(layouts) if layouts[path] != common}
        # mlx-swift's text loaders take this prefix off the weights, but not off these keys.
        short = {path.removeprefix(f"{TEXT}."): layout for path, layout in others.items()}
        short = {path: short[path] for path in short if path not in layouts}
        return config | {"quantization": common | others | short}

    def claims(self, config: dict) -> bool:
        return bool(config.get("quantization"))
