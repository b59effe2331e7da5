"""The checks that come before a conversion's download and its long work."""

from pathlib import Path

import mlx.core as mx
from huggingface_hub.constants import HF_HUB_CACHE

from .. import blas
from ..checkpoint import download, hub, polar_format, source
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.loader import describe_ignored
from ..checkpoint.workspace import check_disk
from ..errors import PolarError
from ..options import Options
from ..progress import log


def open_source(model: str | Path, out: Path, options: Options) -> tuple[Checkpoint, Options]:
    """Fetch the source, and fit the default sequence length to it."""
    config = source.preview(model, options.revision, options.trust_remote_code)
    if options.format == "polar":
        polar_format.describe(config, {})
    if (config.get("quantization_config") or {}).get("quant_method") == "bitnet":
        raise PolarError(f"{model} is a BitNet model, whose weights already have under 2 bits.")
    longest = source.context_length(config)
    if options.calibrated and options.sequence_length > longest:
        if options.sequence_length != Options.sequence_length:
            raise PolarError(f"--sequence-length is past this model's limit of {longest:,}.")
        options = options.with_length(longest)
    if options.upload_repo:
        hub.check_upload(options.upload_repo)
    if size := download.download_bytes(model, options.revision):
        check_disk(Path(HF_HUB_CACHE), size, "set HF_HOME to another disk")
        # The least that the output can take, twice over while it is assembled.
        check_disk(out, size / 8, "put --mlx-path on another disk")

    checkpoint = Checkpoint(model, options.revision, options.trust_remote_code)
    if checkpoint.ignored:
        log.warning(describe_ignored(checkpoint.config, checkpoint.ignored))
    if "vision_config" in config and not checkpoint.sees:
        log.info("The source also takes images. The output is its text model alone.")
    if options.calibrated and not blas.FAST and mx.default_device() == mx.cpu:
        log.warning(blas.ADVICE)
    return checkpoint, options


def output_dtype(checkpoint: Checkpoint, options: Options) -> mx.Dtype:
    """The source's, as with mlx-lm. But a size target has no bytes to spare for float32."""
    if options.dtype:
        return getattr(mx, options.dtype)
    return mx.float16 if options.sized and checkpoint.dtype == mx.float32 else checkpoint.dtype
