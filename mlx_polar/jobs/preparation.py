"""What a calibrated conversion settles before it rounds: text, rotation and bits."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from ..calibration import author
from ..calibration import sensitivity as measuring
from ..calibration.allocation import allocate
from ..calibration.corpus import Corpus
from ..calibration.openings import CODE, PROSE
from ..calibration.plan import Plan, layer_bytes, size_limit, smallest, total_bytes
from ..calibration.streams import Stream
from ..checkpoint.checkpoint import Checkpoint
from ..model.network import Network, batches
from ..model.rotation import Rotation
from ..model.scoring import last_stream, relative_error, score
from ..model.survey import Survey
from ..options import Options
from ..progress import Progress, log
from ..quant.grids import Affine, Grid, Mxfp4
from .conversion import Conversion

SENSITIVITY_TOKENS = 16_384
SENSITIVITY_BYTES = 4e9
"""Disk for the blocks' inputs during the backward pass."""
ROTATION_SHARE = 0.015
"""A rotation may cost this share of plain rounding's KL. It gains at least twice that."""


@dataclass(frozen=True)
class Samples:
    """Tokens (count, length)."""

    calibration: mx.array
    held_back: mx.array


def probe_tokens(source: Checkpoint) -> mx.array:
    texts = [" ".join(PROSE), "\n".join(CODE)]
    return mx.array([source.tokenizer.encode(text)[:64] for text in texts])


def held_back_count(samples: int) -> int:
    return min(4, samples // 8 + 1)


def from_corpus(corpus: Corpus, source: Checkpoint, options: Options) -> Samples:
    wanted = options.num_samples + held_back_count(options.num_samples)
    rows = corpus.samples(source.tokenizer, wanted, options.sequence_length, options.seed)
    source.outline.check_tokens(mx.array(rows))
    spare = wanted - options.num_samples if len(rows) == wanted else held_back_count(len(rows) - 1)
    if rows.shape != (wanted, options.sequence_length):
        log.info(f"{corpus.file} gives only {len(rows) - spare} x {rows.shape[1]} tokens")
    return Samples(mx.array(rows[:-spare]), mx.array(rows[-spare:]))


def from_model(job: Conversion, survey: Survey) -> Samples:
    options, team = job.options, job.team
    wanted = options.num_samples + held_back_count(options.num_samples)
    if not job.finished(["tokens"]):
        shape = (-(-wanted // team.size), options.sequence_length)
        dtype = mx.bfloat16 if overflows_float16(survey) else job.source.dtype
        rows = author.write(job.source, shape, options.seed * team.size + team.rank, dtype)
        job.work.save("tokens", {"tokens": team.gather(mx.array(rows)).reshape(-1, shape[1])})
    tokens = job.work.load("tokens")["tokens"]
    mx.eval(tokens)
    return Samples(tokens[: options.num_samples], tokens[options.num_samples : wanted])


def overflows_float16(survey: Survey) -> bool:
    """The probe saw few tokens, so leave a margin."""
    return survey.peak > 65504 * 0.6


def rotation(job: Conversion, survey: Survey, plan: Plan, samples: Samples) -> Rotation | None:
    """The survey's rotation, if it is exact or, for a tied head, slight beside rounding."""
    options, found = job.options, survey.rotation
    untouched = any(isinstance(grid, Mxfp4) for grid in plan.values())
    if not found or untouched or not options.rotate or options.method != "cec":
        return None

    tokens, rotated = samples.calibration[:2, :256], job.rotated(found).network
    if found.head_gain is None:
        expected = found.changes[0].stream(last_stream(job.source.network(), tokens))
        error = job.team.sum(mx.array(relative_error(last_stream(rotated(), tokens), expected)))
        if exact := bool(error < 1e-3):
            log.info("Rotating the residual stream")
        return found if exact else None

    def rounded() -> Network:
        network, grid = job.source.network(), Affine(bits, 32, mx.float32)
        for layer in network.layers.values():
            if layer.shape[-1] % 32 == 0:
                layer.change(lambda weight: grid.dequantize(grid.nearest(weight)))
        return network

    outline = job.source.outline
    bpw = 8 * size_limit(outline, options) / outline.size if options.sized else options.bits + 0.5
    bits = int(min(max(bpw, 2), 6))
    scores = score([rotated, rounded], job.source.network, tokens)
    changed, plain = job.team.sum(mx.array([s.kl.mean() for s in scores])).tolist()
    # Each bit quarters the error.
    if not changed <= ROTATION_SHARE * plain * 4 ** (bits + 0.5 - bpw) + 1e-6:
        return None
    log.info(f"Rotating the residual stream, which alone costs a KL of {max(changed, 0):.5f}")
    return found


def measure(
    job: Conversion, survey: Survey, choices: Mapping[str, Sequence[Grid]], samples: Samples
) -> dict[str, list[float]]:
    """The predicted KL of each layer's choices. It also stores the output-side statistics."""
    if not job.finished(["costs"]):
        network, tokens = job.network(), samples.calibration
        depth, length = len(network.blocks), tokens.shape[1]
        most = min(SENSITIVITY_TOKENS, SENSITIVITY_BYTES / (4 * survey.width * depth))
        count = min((len(tokens) + 1) // 2, most / length)
        every = list(enumerate(batches(tokens[: max(int(count), 1)], measuring.BATCH_TOKENS)))
        stream = Stream(job.work.folder / "backward", network, survey, dict(job.team.share(every)))
        progress = Progress("Measuring each layer's sensitivity", 5 * depth)
        for path in network.outer:
            if path != survey.head:
                network.load(path)
        stream.enter()
        for index, block in enumerate(network.blocks):
            network.load(block)
            stream.advance(index)
            network.release(block)
            progress.advance(1)

        stream.network = network = job.network()
        sensitivity = measuring.Sensitivity(stream, choices, job.team)
        sensitivity.head(job.options.seed)
        network.release(survey.head)
        for index, block in reversed(list(enumerate(network.blocks))):
            network.load(block)
            for path, outputs in sensitivity.block(index).items():
                job.work.save(f"outputs-{path}", {"outputs": outputs})
            network.release(block)
            progress.advance(4)
        job.work.save("costs", sensitivity.finish())
        shutil.rmtree(stream.folder)
    return {path: costs.tolist() for path, costs in job.work.load("costs").items()}


def output_statistics(job: Conversion, path: str) -> mx.array | None:
    if not job.work.has(f"outputs-{path}"):
        return None
    outputs = job.work.load(f"outputs-{path}")["outputs"]
    mx.eval(outputs)
    return outputs


def fit(
    job: Conversion, choices: Mapping[str, Sequence[Grid]], costs: Mapping[str, list[float]]
) -> Plan:
    """The plan of least predicted KL that meets the size target."""
    network, limit = job.source.outline, size_limit(job.source.outline, job.options)
    sizes = {p: [layer_bytes(network, p, g, job.dtype) for g in choices[p]] for p in choices}
    fixed = total_bytes(network, smallest(network, choices), job.dtype) - sum(
        map(min, sizes.values())
    )
    picks = allocate(sizes, costs, limit - fixed, limit // 200)
    log.info(f"Predicted KL {np.sum([costs[p][picks[p]] for p in picks]):.4f}")
    return {path: choices[path][picks[path]] for path in choices}
