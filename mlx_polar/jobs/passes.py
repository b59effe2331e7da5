"""The passes over the model that store its parts. Each goes on from the last finished part."""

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
from ..quant.quantized import by_runs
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
            solved[path] = by_runs(network.layers[path], plan[path])
            network.layers[path].release()
        job.store(number, network, names, solved)
        for path in network.outer if number == 0 else network.blocks[number - 1 : number]:
            network.release(path, parameters=number > 0)
        progress.advance()


def calibrate(job: Conversion, survey: Survey, plan: Plan, samples: Samples) -> list[mx.array]:
    """Quantize block by block. Gives both streams' held-back states after the last block."""
    calibrator = _calibrator(job, survey, plan, samples)
    network, (clean, drifted) = calibrator.network, calibrator.streams
    depth, head = len(network.blocks), [path for s in survey.stages[-1] for path in s.layers]
    if done := job.finished(job.parts):
        log.info(f"Resuming after {min(done - 1, depth)} of {depth} blocks")
    else:
        log.info("Quantizing the embedding")
        solved = calibrator.outer(job.network)
        drifted.weights = {path: layer.read for path, layer in solved.items()}
        clean.enter()
        drifted.enter()
        job.store(0, network, [path for path in network.outer if path not in head], solved)
        del solved
    entered = network.release_entry(mx.load(clean.entry_file(HELD_BACK)))
    drifted.weights = {p: q.read for p, q in job.stored(0, plan, but=entered).items()}

    progress = Progress(f"Quantizing {depth} blocks", depth + 1 - max(done, 1))
    for index in range(max(done - 1, 0), depth):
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
    solver = Solver(network, plan, job.dtype, job.team, contexts, job.options.effort == "high", outputs)
    return Calibrator(method, survey, Observer(clean, drifted, list(own), job.team), solver)
