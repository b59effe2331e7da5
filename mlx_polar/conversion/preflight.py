"""The checks that come before a conversion's download and its long work."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
from huggingface_hub.constants import HF_HUB_CACHE

from .. import blas, machine
from ..calibration import pictures
from ..calibration.corpus import Corpus
from ..calibration.plan import Choices
from ..calibration.ranks import Ranks
from ..checkpoint import download, draft_head, hub, source
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.loader import warn_ignored
from ..checkpoint.workspace import check_disk, check_output, scratch_workspace, workspace
from ..checkpoint.writer import read_changes
from ..errors import PolarError
from ..formats import FORMATS, Format
from ..model.peaks import SAFE, Overflow, forward_peak
from ..options import Options
from ..progress import log
from . import forecast, towers
from .job import Job
from .samples import Given, from_corpus, vocabulary_tokens


@contextlib.contextmanager
def start(model: str | Path, mlx_path: str | Path, options: Options) -> Iterator[tuple[Job, Given]]:
    """The job in its workspace, and the user's calibration data."""
    format = FORMATS[options.format or options.algorithm.format]
    options, out = format.check(options), check_output(mlx_path)
    data = options.calibration
    corpus = Corpus(data, "train") if data and not pictures.image_files(data) else None
    checkpoint, options = _open_source(model, out, options, format)
    if data and not corpus and not checkpoint.towers:
        raise PolarError(f"{data} holds only images, and the output takes none.")
    given = Given(
        from_corpus(corpus, checkpoint, options) if corpus else None,
        pictures.read(data, options.seed) if data and checkpoint.towers else [],
    )
    with machine.working(2**28):
        dtype, ranks = _output_dtype(checkpoint, options), Ranks()
        probe = towers.probe(checkpoint) if options.calibrated else None
        sized = (
            towers.tower_grids(checkpoint, probe, format, dtype) if probe and options.sized else {}
        )
        choices = Choices(checkpoint.meta, options, format, dtype, sized)
        forecast.check(
            forecast.forecast(checkpoint, options, choices.expected_bytes()), options, out
        )
        # Work is resumed only if everything that decides the result is the same.
        settings = dataclasses.asdict(options) | {"calibration": given.digest, "upload_repo": None}
        identity = [checkpoint.identity, ranks.size, settings]
        with (
            scratch_workspace() if options.dry_run else workspace(out, identity, ranks.rank) as work
        ):
            yield Job(checkpoint, options, format, out, choices, ranks, work, probe), given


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

    checkpoint = _open_whole(model, options, format)
    read_changes(checkpoint.folder)
    warn_ignored(checkpoint.name, checkpoint.ignored)
    for flag in options.idle():
        log.warning(f"{flag} has no effect with --method {options.method}.")
    if options.revision and Path(model).expanduser().exists():
        log.warning("--revision has no effect with a folder.")
    if options.mtp:
        draft_head.check(checkpoint.folder, out)
    elif source.has_draft_head(checkpoint.folder, config):
        log.info("The source's MTP draft head is dropped. --mtp keeps it.")
    if options.calibrated and not blas.FAST and mx.default_device() == mx.cpu:
        log.warning(blas.ADVICE)
    return checkpoint, options


def _open_whole(model: str | Path, options: Options, format: Format) -> Checkpoint:
    """With its towers, unless they are not wanted or mlx-vlm cannot read them."""
    open_source = functools.partial(Checkpoint, model, options.revision, options.trust_remote_code)
    checkpoint = open_source()
    reason = "--text-only" if options.text_only else format.model_file and f"--format {format.name}"
    if checkpoint.towers and reason:
        raise PolarError(f"Only mlx-vlm has this type of model, so it cannot take {reason}.")
    if checkpoint.has_tower and not checkpoint.towers:
        try:
            if not reason:
                return open_source(towers=True)
            log.info(
                f"The source also takes images. With {reason} the output is its text model alone."
            )
        except PolarError as error:
            log.warning(
                f"mlx-vlm cannot read the source, so the output is its text model alone. {error}"
            )
    return checkpoint


def _output_dtype(checkpoint: Checkpoint, options: Options) -> mx.Dtype:
    """The source's, unless float16 overflows. A size target has no bytes to spare for float32."""
    dtype = mx.bfloat16 if options.sized and checkpoint.dtype == mx.float32 else checkpoint.dtype
    dtype = getattr(mx, options.dtype) if options.dtype else dtype
    if dtype != mx.float16 or (options.dry_run and not options.sized):
        return dtype
    # A model that already runs in float16 gets a short look if it is only to be rounded.
    count = 8192 if options.calibrated or checkpoint.dtype != dtype else 512
    peak = forward_peak(checkpoint.network(), vocabulary_tokens(checkpoint, count))[1]
    if not peak > SAFE:
        return dtype
    if options.dtype:
        raise Overflow(peak)
    log.info(f"{Overflow(peak).reason}, so the output is bfloat16")
    return mx.bfloat16
