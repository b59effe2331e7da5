"""Speed and memory of checkpoints, through mlx-lm's own generation."""

import gc
import statistics
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import mlx.core as mx
from mlx_lm import stream_generate

from .. import formats, machine
from ..checkpoint import download, source
from ..checkpoint.loader import load, open_model
from ..errors import PolarError, one_line
from ..model.sizes import cache_bytes, nbytes, working_bytes

TIMINGS = ("load_seconds", "first_token_seconds", "prompt_tps", "decode_tps")


def benchmark(
    models: Sequence[str | Path] | str | Path,
    *,
    prompt_tokens: int = 512,
    generation_tokens: int = 128,
    repeats: int = 3,
    context: int = 4096,
    mode: str = "auto",
    trust_remote_code: bool = False,
) -> list[dict]:
    """One row for each model: the median of each of `TIMINGS`, its `_min` and `_max`, and memory.

    The models take turns, so that a machine that warms up slows them all alike. Each turn loads
    one, warms it up, measures it and frees it. `needed_bytes` estimates the peak with `context`
    tokens in the cache. It counts Polar weights as packed unless `mode` is "expanded", since a
    small Mac would hold them so.
    """
    names = [models] if isinstance(models, str | Path) else list(models)
    sizes = {"prompt_tokens": prompt_tokens, "repeats": repeats, "context": context}
    for name, size in sizes.items():
        if size < 1:
            raise PolarError(f"{name} must be at least 1, not {size}.")
    if generation_tokens < 2:
        raise PolarError(f"generation_tokens must be at least 2, not {generation_tokens}.")
    for model in names:
        source.preview(model, None, trust_remote_code)
    folders = [download.locate(model) for model in names]
    stored = [nbytes(open_model(folder, trust_remote_code)[0].parameters()) for folder in folders]

    turns: list[list[dict]] = [[] for _ in folders]
    for _ in range(repeats):
        for folder, done in zip(folders, turns, strict=True):
            held = (done and done[0]["mode"]) or mode
            done.append(_turn(folder, prompt_tokens, generation_tokens, held, trust_remote_code))
            gc.collect()
            mx.clear_cache()

    rows = []
    for model, folder, stored_bytes, done in zip(names, folders, stored, turns, strict=True):
        row: dict = {"model": str(model), "chip": machine.chip(), **sizes}
        row |= max(done, key=lambda turn: turn["peak_bytes"])
        for key in TIMINGS:
            values = [turn[key] for turn in done]
            row |= {key: statistics.median(values)}
            row |= {f"{key}_min": min(values), f"{key}_max": max(values)}
        weights = row["weight_bytes"] if mode == "expanded" else stored_bytes
        lazy = open_model(folder, trust_remote_code)[0]
        row |= {
            "cache_bytes": cache_bytes(lazy, context),
            "working_bytes": working_bytes(lazy, context),
        }
        needed = weights + row["cache_bytes"] + row["working_bytes"]
        rows.append(
            row | {"needed_bytes": needed, "fits_16gb_mac": needed <= machine.mac_working_set(16e9)}
        )
    return rows


def _turn(folder: Path, prompt_tokens: int, generation_tokens: int, mode: str, trust: bool) -> dict:
    before, start = mx.get_active_memory(), time.perf_counter()
    model, tokenizer, config = load(folder, return_config=True, trust_remote_code=trust, mode=mode)
    load_seconds = time.perf_counter() - start

    tokenizer.eos_token_ids = ()
    prompt = mx.random.randint(0, tokenizer.vocab_size, (prompt_tokens,), key=mx.random.key(0))
    try:
        list(stream_generate(model, tokenizer, prompt, max_tokens=2))
    except RuntimeError as error:  # As for bfloat16 experts on a CPU.
        raise PolarError(f"MLX cannot run {folder} on this device: {one_line(error)}.") from error
    mx.reset_peak_memory()
    # Each response holds a vocabulary of log-probabilities, so keep only the last.
    (last,) = deque(stream_generate(model, tokenizer, prompt, generation_tokens), maxlen=1)
    peak, weights = mx.get_peak_memory() - before, nbytes(model.parameters())

    return {
        "mode": formats.stored_in(config).mode(model),
        "generation_tokens": last.generation_tokens,
        "load_seconds": load_seconds,
        "first_token_seconds": last.prompt_tokens / last.prompt_tps,
        "prompt_tps": last.prompt_tps,
        "decode_tps": last.generation_tps,
        "peak_bytes": peak,
        "weight_bytes": weights,
    }
