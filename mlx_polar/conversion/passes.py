"""The passes over the model that store its parts. Each goes on from the last finished part."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np

from ..calibration.plan import Plan
from ..calibration.sequential import Calibrator
from ..calibration.solver import Solver
from ..calibration.statistics import HELD_BACK
from ..calibration.streams import BATCH_TOKENS, Stream
from ..model.network import Network
from ..model.rotation import Rotation
from ..model.survey import Survey
from ..progress import Progress, log
from ..quant.basis import Tilt
from ..quant.quantized import by_runs
from .job import Job
from .samples import Samples


def round_plainly(job: Job, plan: Plan) -> None:
    """Round without calibration, a tensor at a time."""
    network = job.source.network()
    blocks = [network.tensors_in(block) for block in network.blocks]
    parts = [network.outer_layers, *blocks, job.last_names]
    # MLX picks codes before it rounds their scale, which at 8 bits can move a weight half a step.
    exact = job.format.stock and job.options.bits == 8
    done = job.finished(job.parts)
    progress = Progress("Rounding", len(parts) - done)
    for number, names in list(enumerate(parts))[done:]:
        solved = {}
        for path in (name for name in names if name in plan.grids):
            network.check_finite([path])
            grid = plan.grids[path]
            solved[path] = by_runs(network.layers[path], grid, grid.round_alone if exact else None)
            network.layers[path].release()
        job.store(number, network, names, solved)
        for path in network.outer_layers if number == 0 else network.blocks[number - 1 : number]:
            network.release(path, parameters=number > 0)
        progress.advance()


@dataclass(frozen=True)
class Calibration:
    job: Job
    survey: Survey
    plan: Plan
    samples: Samples

    def embedding(self, rotation: Rotation | None) -> Rotation | None:
        """Quantize what precedes the blocks and start both streams. A rotation gains a tilt."""
        job = self.job
        if self._resumable():
            tilt = job.work.load("tilt")
            return rotation.then(Tilt(**tilt)) if rotation and tilt else rotation
        log.info("Quantizing the embedding")
        job.work.remove("part*")
        job.work.save("tilt", {})
        calibrator = self._calibrator(rotation)
        survey = calibrator.clean.survey
        solved = calibrator.early_head(lambda: job.network(rotation))
        if rotation and solved:
            head = calibrator.clean.network.layers[survey.head]
            gain = mx.ones(survey.width) if rotation.head_gain is None else rotation.head_gain
            counts = np.bincount(
                np.array(self.samples.calibration).ravel(), minlength=head.shape[0]
            )
            rounded = solved[survey.head].read
            fitted = Tilt.fit(head, rounded, gain, mx.array(counts, mx.float32))
            job.work.save("tilt", dataclasses.asdict(fitted))
            del head
            calibrator = self._calibrator(rotation := rotation.then(fitted))
        network = calibrator.clean.network
        paths = [path for path in network.outer_layers if path not in survey.last]
        for path in paths:
            if path not in solved or network.layers[path].is_embedding:
                network.load(path)
            if path not in solved and path in self.plan.grids:
                solved[path] = calibrator.alone(path)
        calibrator.clean.enter()
        calibrator.drifted.using(solved).enter()
        job.store(0, network, paths, solved)
        return rotation

    def blocks(
        self, rotation: Rotation | None, output_hessians: Sequence[Path] = ()
    ) -> list[mx.array]:
        """Quantize block by block, then the head. Gives both streams' last held-back states."""
        job, calibrator = self.job, self._calibrator(rotation)
        clean, network = calibrator.clean, calibrator.clean.network
        survey, depth, done = clean.survey, len(network.blocks), job.finished(job.parts)
        if done > 1:
            log.info(f"Resuming after {min(done - 1, depth)} of {depth} blocks")
        entered = network.release_entry(clean.inputs(0, HELD_BACK).entry)
        drifted = calibrator.drifted.using(job.stored(0, self.plan, but={*entered, survey.head}))

        def quantize(index: int, names: list[str]) -> None:
            outputs = mx.load(output_hessians[index]) if index < len(output_hessians) else {}
            mx.eval(outputs)
            solver = dataclasses.replace(calibrator.solver, output_hessians=outputs)
            solved = dataclasses.replace(calibrator, drifted=drifted, solver=solver).block(index)
            for path in job.choices.towers.keys() & names:
                network.load(path, remember=False)
                grid = self.plan.grids[path]
                solved[path] = by_runs(network.layers[path], grid, grid.round_alone)
            job.store(index + 1, network, names, solved, survey.stages[index])

        progress = Progress(f"Quantizing {depth} blocks", depth + 1 - done)
        for index, block in list(enumerate(network.blocks))[done - 1 :]:
            network.load(block)
            quantize(index, network.tensors_in(block))
            network.release(block)
            job.ranks.wait()
            clean.forget(index - 1)
            drifted.forget(index - 1)
            progress.advance(1, f"block {index + 1}/{depth}, drift {calibrator.drift(index):.1%}")

        if done < len(job.parts):
            for path in survey.last:
                log.info("Quantizing the head")
                network.load(path)
            quantize(depth, [*survey.last, *job.last_names])
        return [stream.hidden(depth - 1, HELD_BACK) for stream in (clean, drifted)]

    def _resumable(self) -> bool:
        """Only the latest streams are kept, so damage to an earlier part means starting again."""
        job, calibrator = self.job, self._calibrator(None)
        done = job.finished(["tilt", *job.parts]) - 1
        start = min(done - 1, len(self.survey.outputs))
        intact = done > 0 and calibrator.clean.intact(start) and calibrator.drifted.intact(start)
        return bool(job.ranks.gather(mx.array(int(intact))).all())

    def _calibrator(self, rotation: Rotation | None) -> Calibrator:
        job, tokens = self.job, self.samples.calibration
        network, method = job.network(rotation), job.options.algorithm
        # A rotated stream can be tilted to suit the rounded head, so then that goes first.
        survey = self.survey.with_early_head() if rotation else self.survey
        every = [*job.ranks.batches(tokens, BATCH_TOKENS), *self.samples.prompts]
        own = dict(job.ranks.share(list(enumerate(every))))

        def stream(name: str) -> Stream:
            chosen = (own if name in method.streams else {}) | {
                HELD_BACK: self.samples.held_back[:1]
            }
            return Stream(job.work.within(name), network, survey, chosen)

        stored = Network(job.source.base_model()).layers if job.refits else {}
        ranges = {path: layer.ranges for path, layer in stored.items() if layer.ranges}
        solver = Solver(
            network,
            self.plan.grids,
            job.format,
            job.dtype,
            job.ranks,
            self.samples.distinct,
            job.options.thorough,
            {},
            ranges,
        )
        return Calibrator(method, stream("clean"), stream("drifted"), list(own), solver)
