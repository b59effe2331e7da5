"""The passes over the model that store its parts. Each goes on from the last finished part."""

import dataclasses
import functools

import mlx.core as mx
import numpy as np

from ..calibration.plan import Plan
from ..calibration.sequential import HELD_BACK, Calibrator
from ..calibration.solver import Solver
from ..calibration.statistics import Observer
from ..calibration.streams import BATCH_TOKENS, Stream
from ..model.network import batches
from ..model.survey import Survey
from ..progress import Progress, log
from ..quant.basis import Tilt
from .conversion import Conversion
from .preparation import Samples, output_statistics


def round_plainly(job: Conversion, plan: Plan) -> None:
    """Round without calibration, a tensor at a time."""
    network = job.network()
    blocks = [network.tensors_in(block) for block in network.blocks]
    parts = [network.outer, *blocks, network.outside]
    done = job.finished(job.parts)
    progress = Progress("Rounding", len(parts) - done)
    for number, names in list(enumerate(parts))[done:]:
        solved = {}
        for path in (name for name in names if name in plan):
            network.layers[path].load(remember=False)
            network.check_finite([path])
            solved[path] = network.layers[path].rounded(plan[path])
            network.layers[path].release()
        job.store(number, network, names, solved)
        for path in network.outer if number == 0 else network.blocks[number - 1 : number]:
            network.release(path, parameters=number > 0)
        progress.advance()


def enter(job: Conversion, survey: Survey, plan: Plan, samples: Samples) -> Conversion:
    """Quantize the embeddings and start both streams, which may tilt to suit a tied head."""
    if job.finished(job.parts[:1]):
        return _tilted(job)
    log.info("Quantizing the embedding")
    calibrator, rotation = _calibrator(job, survey, plan, samples), job.rotation
    solved, head = calibrator.outer(job.network), calibrator.network.layers[survey.head]
    if rotation and rotation.head_gain is not None and survey.head in solved:
        counts = np.bincount(np.array(samples.calibration).ravel(), minlength=head.shape[0])
        rounded = solved[survey.head].read
        tilt = Tilt.fit(head, rounded, rotation.head_gain, mx.array(counts, mx.float32))
        job.work.save("tilt", dataclasses.asdict(tilt))
        del head
        job = _tilted(job)
        calibrator = _calibrator(job, survey, plan, samples)
    network, (clean, drifted) = calibrator.network, calibrator.streams
    paths = [path for path in network.outer if path not in survey.last]
    for path in paths:
        network.load(path)
    drifted.weights = {path: layer.read for path, layer in solved.items()}
    clean.enter()
    drifted.enter()
    job.store(0, network, paths, solved)
    return job


def calibrate(job: Conversion, survey: Survey, plan: Plan, samples: Samples) -> list[mx.array]:
    """Quantize block by block. Gives both streams' held-back states after the last block."""
    calibrator = _calibrator(job, survey, plan, samples)
    network, (clean, drifted) = calibrator.network, calibrator.streams
    depth, done, head = len(network.blocks), job.finished(job.parts), survey.last
    if done > 1:
        log.info(f"Resuming after {min(done - 1, depth)} of {depth} blocks")
    entered = network.release_entry(mx.load(clean.entry_file(HELD_BACK)))
    drifted.weights = {p: q.read for p, q in job.stored(0, plan, but=entered).items()}

    progress = Progress(f"Quantizing {depth} blocks", depth + 1 - done)
    for index in range(done - 1, depth):
        block = network.blocks[index]
        network.load(block)
        job.store(index + 1, network, network.tensors_in(block), *calibrator.block(index))
        network.release(block)
        job.finished(job.parts[index + 1 : index + 2])  # Waits for the other ranks.
        clean.forget(index - 1)
        drifted.forget(index - 1)
        progress.advance(1, f"block {index + 1}/{depth}, drift {calibrator.drift(index):.1%}")

    if done < len(job.parts):
        for path in head:
            log.info("Quantizing the head")
            network.load(path)
        job.store(depth + 1, network, [*head, *network.outside], *calibrator.block(depth))
    return [stream.hidden(depth - 1, HELD_BACK) for stream in calibrator.streams]


def _tilted(job: Conversion) -> Conversion:
    if job.rotation and job.work.has("tilt"):
        return job.rotated(job.rotation.then(Tilt(**job.work.load("tilt"))))
    return job


def _calibrator(job: Conversion, survey: Survey, plan: Plan, samples: Samples) -> Calibrator:
    network, method = job.network(), job.options.method
    own = dict(job.team.share(list(enumerate(batches(samples.calibration, BATCH_TOKENS)))))

    def stream(name: str, calibrates: bool) -> Stream:
        tokens = (own if calibrates else {}) | {HELD_BACK: samples.held_back[:1]}
        return Stream(job.work.folder / name, network, survey, tokens)

    clean, drifted = stream("clean", method != "rdq"), stream("drifted", method != "awq")
    # A token counts as new unless it repeats another together with the three before it.
    windows = np.lib.stride_tricks.sliding_window_view(np.array(samples.calibration).ravel(), 4)
    contexts = len(np.unique(windows, axis=0))
    outputs = functools.partial(output_statistics, job)
    solver = Solver(
        network, plan, job.dtype, job.team, contexts, job.options.effort == "high", outputs
    )
    return Calibrator(method, survey, Observer(clean, drifted, list(own), job.team), solver)
