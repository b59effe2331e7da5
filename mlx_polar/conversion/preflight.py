"""The checks that come before a conversion's download and its long work."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
from huggingface_hub.constants import HF_HUB_CACHE

from .. import __version__, blas, machine
from ..calibration.corpus import Corpus
from ..calibration.plan import Choices
from ..calibration.ranks import Ranks
from ..checkpoint import download, hub, source
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.loader import describe_ignored
from ..checkpoint.workspace import check_disk, check_output, scratch_workspace, workspace
from ..errors import PolarError
from ..formats import FORMATS, Format
from ..options import Options
from ..progress import log
from . import forecast
from .job import Job
from .samples import Samples, from_corpus, probe_tokens


@contextlib.contextmanager
def start(
    model: str | Path, mlx_path: str | Path, options: Options
) -> Iterator[tuple[Job, Samples | None]]:
    """The job in its workspace, and the samples of the user's text if there is one."""
    format = FORMATS[options.format or options.algorithm.format]
    options, out = format.check(options), check_output(mlx_path)
    corpus = Corpus.read(options.calibration) if options.calibration else None
    checkpoint, options = _open_source(model, out, options, format)
    samples = from_corpus(corpus, checkpoint, options) if corpus else None
    with machine.working(2**28):
        dtype, ranks = _output_dtype(checkpoint, options), Ranks()
        choices = Choices(checkpoint.meta, options, format, dtype)
        forecast.check(
            forecast.forecast(checkpoint, options, choices.expected_bytes()), options, out
        )
        # Work is resumed only if everything that decides the result is the same.
        text = corpus and hashlib.sha256(corpus.text.encode()).hexdigest()
        settings = dataclasses.asdict(options) | {"calibration": text, "upload_repo": None}
        identity = [__version__, mx.__version__, machine.chip(), ranks.size, settings]
        identity.append(checkpoint.identity)
        with (
            scratch_workspace() if options.dry_run else workspace(out, identity, ranks.rank) as work
        ):
            yield Job(checkpoint, options, format, dtype, choices, ranks, work), samples


def _open_source(
    model: str | Path, out: Path, options: Options, format: Format
) -> tuple[Checkpoint, Options]:
    """Fetch the source, and fit the default sequence length to it."""
    config = source.preview(model, options.revision, options.trust_remote_code)
    format.check_source(config)
    if (config.get("quantization_config") or {}).get("quant_method") == "bitnet":
        raise PolarError(f"{model} is a BitNet model, whose weights already have under 2 bits.")
    longest = source.context_length(config)
    if options.calibrated and options.sequence_length > longest:
        if options.sequence_length != Options.sequence_length:
            raise PolarError(f"--sequence-length is past this model's limit of {longest:,}.")
        options = dataclasses.replace(options, sequence_length=longest)
    if options.upload_repo:
        hub.check_upload(options.upload_repo)
    if size := download.download_bytes(model, options.revision):
        check_disk(Path(HF_HUB_CACHE), size, "set HF_HOME to another disk")
        # The least that the output can take, twice over while it is assembled.
        check_disk(out, size / 8, "put --mlx-path on another disk")

    checkpoint = Checkpoint(model, options.revision, options.trust_remote_code)
    if checkpoint.ignored:
        log.warning(describe_ignored(checkpoint.config, checkpoint.ignored))
    if "vision_config" in config and not checkpoint.has_tower:
        log.info("The source also takes images. The output is its text model alone.")
    if options.calibrated and not blas.FAST and mx.default_device() == mx.cpu:
        log.warning(blas.ADVICE)
    return checkpoint, options


def _output_dtype(checkpoint: Checkpoint, options: Options) -> mx.Dtype:
    """The source's, as with mlx-lm. But a size target has no bytes to spare for float32."""
    dtype = mx.float16 if options.sized and checkpoint.dtype == mx.float32 else checkpoint.dtype
    dtype = getattr(mx, options.dtype) if options.dtype else dtype
    if dtype != mx.float16 or not options.calibrated:
        return dtype
    if (peak := checkpoint.network().peak(probe_tokens(checkpoint))) < 65504 * 0.6:
        return dtype
    reason = f"Activations reach {peak:,.0f}, too near the end of float16"
    if options.dtype:
        raise PolarError(f"{reason}. Use --dtype bfloat16.")
    log.info(f"{reason}, so the output is bfloat16")
    return mx.bfloat16
