"""What the steps of one conversion share, and how a finished part of the model is stored."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import mlx.core as mx

from ..calibration.plan import Choices, Plan
from ..calibration.ranks import Ranks
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.workspace import Workspace
from ..formats.format import Format
from ..model.network import Network, check_finite
from ..model.peaks import Overflow
from ..model.rotation import Rotation
from ..model.vision import ImageProbe, copies
from ..model.wiring import Stage
from ..options import Options
from ..progress import log
from ..quant.chunks import Tensors, join, runs
from ..quant.quantized import Quantized


@dataclass(frozen=True)
class Job:
    source: Checkpoint
    options: Options
    format: Format
    out: Path
    choices: Choices
    ranks: Ranks
    work: Workspace
    cache: Workspace
    """What other conversions of this source, on the same calibration data, can use too."""
    probe: ImageProbe | None
    """If the model takes pictures."""

    @property
    def dtype(self) -> mx.Dtype:
        return self.choices.dtype

    @property
    def sampling_dtype(self) -> mx.Dtype:
        """The source's, unless that overflows."""
        return mx.bfloat16 if self.source.dtype == mx.float16 != self.dtype else self.source.dtype

    @property
    def last_names(self) -> list[str]:
        """The tensors of the last part, apart from the head."""
        return [*sorted(self.source.meta.tower_layers), *self.source.meta.outer_tensors]

    @property
    def refits(self) -> bool:
        """Whether the source's own grid is kept, and only an adapter's change is rounded."""
        return self.choices.fixed.keys() > self.choices.towers.keys()

    @property
    def keeps_hidden_states(self) -> bool:
        """Whether the stream and the last norm's output must mean what they do in the source."""
        return self.options.mtp or not self.options.rotate or self.refits

    def cached(self, *names: str) -> bool:
        return self.finished(names, self.cache) == len(names)

    def network(self, rotation: Rotation | None) -> Network:
        """A new network of the model to be quantized."""
        return rotation.apply(self.source.network()) if rotation else self.source.network()

    def in_bfloat16(self, overflow: Overflow) -> Job:
        """The same job with float32's range, unless the user chose its dtype."""
        if self.options.dtype or self.ranks.size > 1:
            raise overflow
        log.info(f"{overflow.reason}, so the output is bfloat16")
        fixed = {
            path: self.format.grids(grid.group_size, [grid.bits], grid.group_size, mx.bfloat16)[0]
            for path, grid in self.choices.fixed.items()
        }
        choices = Choices(self.source.meta, self.options, self.format, mx.bfloat16, fixed)
        return replace(self, choices=choices, work=self.work.within("bfloat16"))

    @property
    def parts(self) -> list[str]:
        """What comes before the blocks, each block, and what comes after."""
        return [f"part{number}" for number in range(len(self.source.meta.blocks) + 2)]

    def finished(self, names: Iterable[str], work: Workspace | None = None) -> int:
        """How many of these, from the first on, every rank has stored."""
        flags = [*((work or self.work).has(name) for name in names), False]
        return self.ranks.gather(mx.array(flags.index(False))).min().item()

    def store(
        self,
        number: int,
        network: Network,
        names: Iterable[str],
        solved: Mapping[str, Quantized],
        stages: Iterable[Stage] = (),
    ) -> None:
        """Save a part: the named layers and tensors, with the stages' channel scales folded in."""
        layers, tensors = {name: solved[name] for name in names if name in solved}, {}
        for name in (name for name in names if name not in solved):
            if (layer := network.layers.get(name)) is None:
                tensors[name] = network.tensor(name)
            elif name in self.choices.kept and layer.kept:
                tensors |= {f"{name}.{key}": x for key, x in layer.kept.tensors.items()}
            else:
                network.load(name, remember=False)
                parts = ({"w": layer.read(r).astype(self.dtype)} for r in runs(layer.shape))
                tensors[f"{name}.weight"] = join(parts)["w"]
        mx.eval(tensors)
        for stage in () if self.format.stores_scales else stages:
            scales = solved[stage.layers[0]].channel_scales if stage.layers[0] in solved else None
            if (fold := stage.fold) and scales is not None:
                tensors |= fold.apply(scales, tensors)
                if fold.producer in layers:
                    layers[fold.producer] = layers[fold.producer].divide_rows(fold.per_row(scales))
        for name in tensors.keys() & names:
            tensors[name] = tensors[name].astype(network.stored_dtype(name, self.dtype))
        for path, quantized in layers.items():
            tensors |= {f"{path}.{key}": x for key, x in self.format.tensors(quantized).items()}
        for path, twin in copies(network.model).items():
            tensors |= {
                twin + k[len(path) :]: x for k, x in tensors.items() if k.startswith(f"{path}.")
            }
        mx.eval(tensors)
        floats = {name: x for name, x in tensors.items() if mx.issubdtype(x.dtype, mx.floating)}
        check_finite(floats, f" as {self.dtype}. The source is damaged, or needs --dtype bfloat16")
        self.work.save(self.parts[number], tensors)

    def stored(self, number: int, plan: Plan, but: set[str]) -> dict[str, Quantized]:
        """The quantized layers of a part that has no folds."""
        layers: dict[str, Tensors] = {}
        for name, tensor in self.work.load(self.parts[number]).items():
            path, _, kind = name.rpartition(".")
            if path in plan.grids and path not in but:
                layers.setdefault(path, {})[kind] = tensor
        scales = {path: tensors.pop("channel_scales", None) for path, tensors in layers.items()}
        return {path: Quantized(plan.grids[path], layers[path], scales[path]) for path in layers}
