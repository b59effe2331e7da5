"""What the steps of one conversion share, and how a finished part of the model is stored."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import mlx.core as mx

from ..calibration.plan import Plan
from ..calibration.team import Team
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.workspace import Workspace
from ..model.network import Network, check_finite
from ..model.rotation import Rotation
from ..model.wiring import Stage
from ..options import Options
from ..quant.chunks import Tensors, join, runs
from ..quant.grids import Polar
from ..quant.quantized import Quantized


@dataclass(frozen=True)
class Conversion:
    source: Checkpoint
    options: Options
    dtype: mx.Dtype
    team: Team
    work: Workspace
    rotation: Rotation | None = None

    def network(self) -> Network:
        """The model to be quantized: the source, rotated if that was chosen."""
        network = self.source.network()
        return self.rotation.apply(network) if self.rotation else network

    def rotated(self, rotation: Rotation | None) -> "Conversion":
        return dataclasses.replace(self, rotation=rotation)

    @property
    def parts(self) -> list[str]:
        """What comes before the blocks, each block, and what comes after."""
        return [f"part{number}" for number in range(len(self.source.outline.blocks) + 2)]

    def finished(self, names: Iterable[str]) -> int:
        """How many of these, from the first on, every rank has stored."""
        flags = [*(self.work.has(name) for name in names), False]
        return self.team.gather(mx.array(flags.index(False))).min().item()

    def store(
        self,
        number: int,
        network: Network,
        names: Iterable[str],
        solved: Mapping[str, Quantized],
        stages: Iterable[Stage] = (),
    ) -> None:
        """Save a part: the named layers and tensors, with the stages' channel scales folded in."""
        tensors: Tensors = {}
        for name in names:
            if name in solved:
                tensors |= _tensors(name, solved[name])
            elif name in network.layers:
                layer = network.layers[name]
                parts = ({"w": layer.read(r).astype(self.dtype)} for r in runs(layer.shape))
                tensors[f"{name}.weight"] = join(parts)["w"]
            else:
                tensors[name] = network.tensor(name)
        for stage in stages:
            first = solved.get(stage.layers[0])
            if (
                first
                and stage.fold
                and first.channel_scales is not None
                and not isinstance(first.grid, Polar)
            ):
                tensors |= stage.fold.apply(first.channel_scales, tensors)
        for name in tensors.keys() & names:
            tensors[name] = tensors[name].astype(network.stored_dtype(name, self.dtype))
        mx.eval(tensors)
        floats = {name: x for name, x in tensors.items() if mx.issubdtype(x.dtype, mx.floating)}
        check_finite(floats, f" as {self.dtype}. The source is damaged, or needs --dtype bfloat16")
        self.work.save(self.parts[number], tensors)

    def stored(self, number: int, plan: Plan, but: set[str]) -> dict[str, Quantized]:
        """The quantized layers of a part that has no folds."""
        layers: dict[str, Tensors] = {}
        for name, tensor in self.work.load(self.parts[number]).items():
            path, _, kind = name.rpartition(".")
            if path in plan and path not in but:
                layers.setdefault(path, {})[kind] = tensor
        mx.eval(layers)
        scales = {path: tensors.pop("channel_scales", None) for path, tensors in layers.items()}
        return {path: Quantized(plan[path], layers[path], scales[path]) for path in layers}


def _tensors(path: str, layer: Quantized) -> Tensors:
    tensors = dict(layer.tensors)
    if isinstance(layer.grid, Polar) and layer.channel_scales is not None:
        tensors["channel_scales"] = layer.channel_scales.astype(mx.float16)
    return {f"{path}.{name}": tensor for name, tensor in tensors.items()}
