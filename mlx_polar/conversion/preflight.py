"""The checks that come before a conversion's download and its long work."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
from huggingface_hub.constants import HF_HUB_CACHE

from .. import blas, machine
from ..calibration import pictures, sampler
from ..calibration.corpus import Corpus
from ..calibration.plan import Choices
from ..calibration.ranks import Ranks
from ..checkpoint import cache, download, draft_head, hub, source
from ..checkpoint.adapter import Adapter
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.loader import warn_ignored
from ..checkpoint.workspace import check_disk, check_output, scratch_workspace, workspace
from ..checkpoint.writer import read_changes
from ..errors import PolarError
from ..formats import FORMATS, Format
from ..model.peaks import SAFE, Overflow, forward_peak
from ..model.sizes import running_bytes
from ..options import SIZES, Options, parse_size
from ..progress import gigabytes, log
from ..quant.grids.grid import Grid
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
    with machine.working(2**28), contextlib.ExitStack() as stack:
        if options.calibrated:
            machine.check_precision()
        dtype, ranks = _output_dtype(checkpoint, options), Ranks()
        probe = towers.probe(checkpoint) if options.calibrated else None
        fixed = _stored_grids(checkpoint, options, format, dtype)
        if probe and options.sized:
            fixed = towers.tower_grids(checkpoint, probe, format, dtype)
        choices = Choices(checkpoint.meta, options, format, dtype, fixed)
        size, writer = choices.expected_bytes(), sampler.choose(checkpoint)
        predicted = forecast.forecast(
            checkpoint.meta, checkpoint.nbytes, writer, options, format, size
        )
        forecast.check(predicted, options, out)
        # Work is taken up again only if everything that decides its result is the same.
        sampled = [checkpoint.identity, ranks.size, ranks.rank, given.digest]
        settings = dataclasses.asdict(options) | {"calibration": None, "upload_repo": None}
        own = (
            scratch_workspace()
            if options.dry_run
            else workspace(out, [sampled, settings], ranks.rank)
        )
        work = kept = stack.enter_context(own)
        if options.calibrated:
            sampled += [options.sample_count, options.sequence_length, options.seed]
            sampled += [writer, checkpoint.dtype == mx.float16 != dtype]
            kept = stack.enter_context(cache.entry(sampled, work))
        yield Job(checkpoint, options, format, out, choices, ranks, work, kept, probe), given


def _open_source(
    model: str | Path, out: Path, options: Options, format: Format
) -> tuple[Checkpoint, Options]:
    """Fetch the source, and fit the default sequence length to it."""
    adapter = Adapter(options.adapter_path) if options.adapter_path else None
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

    checkpoint = _open_whole(model, options, format, adapter)
    checkpoint.model()  # An adapter that does not fit is refused now.
    read_changes(checkpoint.folder)
    warn_ignored(checkpoint.name, checkpoint.ignored, checkpoint.towers)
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
    if options.context and not (options.fit or options.dry_run):
        log.warning("--context has no effect without --fit or --dry-run.")
    options = options.suited_to(checkpoint.meta.channels)
    return checkpoint, _fitted(checkpoint, options) if options.fit else options


def _fitted(checkpoint: Checkpoint, options: Options) -> Options:
    """`--fit` as a size."""
    named = isinstance(options.fit, str) and parse_size("--fit", options.fit)
    room = machine.mac_working_set(named) if named else machine.memory_limit()
    running = running_bytes(checkpoint.model(), options.context_tokens)
    share = f"{options.context_tokens:,} tokens take {gigabytes(running)} of {gigabytes(room)}"
    if running >= room:
        raise PolarError(f"{share}, which leaves nothing for the weights. Lower --context.")
    log.info(f"{share}, which leaves {gigabytes(room - running)} for the weights")
    return dataclasses.replace(options, fit=False, max_size=room - running)


def _stored_grids(
    checkpoint: Checkpoint, options: Options, format: Format, dtype: mx.Dtype
) -> dict[str, Grid]:
    """An adapter for a quantized source goes onto its grid, unless another is asked for."""
    layers = checkpoint.meta.layers
    ranges = {path: layer.ranges for path, layer in layers.items() if layer.ranges}
    same = format.stock and options.algorithm.gptq and not options.given(*SIZES, "effort", "dtype")
    if not (checkpoint.adapter and ranges and same):
        return {}
    log.info("The source's own grid is kept, and only the adapter's change is rounded")
    return {
        path: format.grids(layers[path].shape[-1], [r.bits], r.group_size, dtype)[0]
        for path, r in ranges.items()
    }


def _open_whole(
    model: str | Path, options: Options, format: Format, adapter: Adapter | None
) -> Checkpoint:
    """With its towers, unless they are not wanted or mlx-vlm cannot read them."""
    open_source = functools.partial(
        Checkpoint, model, options.revision, options.trust_remote_code, adapter=adapter
    )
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
    if dtype != mx.float16 or (options.dry_run and not options.algorithm.gptq):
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
