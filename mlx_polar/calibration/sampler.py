"""Choose what samples the calibration text: the model, a rounded copy, or a small stand-in."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.generate import wired_limit

from ..checkpoint.checkpoint import Checkpoint
from ..machine import memory_limit, on_cpu
from ..model.intercept import replaced
from ..model.kernels import substitutes
from ..model.layers import kind_of
from ..model.network import Network
from ..model.sizes import cache_bytes, nbytes
from ..model.vision import TEXT, Prompt, remembering
from ..progress import Progress, log
from . import sampling
from .pictures import Picture
from .tokens import leading_tokens, with_start

STAND_IN = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MEDIA_TOKEN = r"(image|video|audio|vision_start)_token_(id|index)"
"""An answer must not hold these, as they stand for inputs."""
ANSWER_TOKENS = 192


@dataclass(frozen=True)
class Sampler:
    """`bits` is None for the model as it is. `nbytes` is None if no copy of it fits."""

    bits: int | None
    nbytes: float | None

    @property
    def room(self) -> float:
        """Memory for the caches of one batch. Each step of a batch reads every weight."""
        return max(2e9, 0.6 * memory_limit() - (self.nbytes or 0))

    def batch_size(self, model: nn.Module, shape: tuple[int, int]) -> int:
        """Equal batches whose caches fit. A cache grows in steps of 256 tokens."""
        each = cache_bytes(model, 256 * math.ceil(shape[1] / 256))
        most = max(1, min(132, int(self.room / (1 + each))))
        return math.ceil(shape[0] / math.ceil(shape[0] / most))


def choose(source: Checkpoint) -> Sampler:
    # It holds more than its files if they are in FP8, or an adapter is fused into quantized layers.
    return fitting(source.meta.size, nbytes(source.model().parameters()))


def fitting(weights: int, held: int) -> Sampler:
    """For a model of so many weights, which takes `held` bytes as it is."""
    whole, room = 4 * weights if mx.default_device() == mx.cpu else held, memory_limit()
    if whole <= 0.4 * room:
        return Sampler(None, whole)
    for bits in (4, 3):
        if (size := min(weights * (bits + 0.5) / 8, held)) <= 0.6 * room:
            return Sampler(bits, size)
    return Sampler(None, None)


def write(source: Checkpoint, shape: tuple[int, int], seed: int, dtype: mx.Dtype) -> np.ndarray:
    """Tokens (samples, length). A GPU computes them in `dtype`."""
    sampler = choose(source)
    if sampler.nbytes is None:
        log.info(f"No copy of this model fits in memory, so {STAND_IN} writes the text.")
        return _borrowed(source, shape, seed)
    by = f"a {sampler.bits}-bit copy of the model" if sampler.bits else "the model"
    model = resident(source, dtype)
    progress = Progress(f"Sampling {shape[0]} x {shape[1]} tokens from {by}", 1)
    batch_size = sampler.batch_size(model, shape)
    with wired_limit(model):
        return sampling.write(model, source.tokenizer, shape, batch_size, seed, progress.advance)


def _borrowed(source: Checkpoint, shape: tuple[int, int], seed: int) -> np.ndarray:
    """The stand-in's text, in the source's tokens."""
    stand_in, start = Checkpoint(STAND_IN), leading_tokens(source.tokenizer)
    tokens: list[int] = []
    count, length = shape[0], shape[1] - len(start)
    while len(tokens) < count * length:
        for row in write(stand_in, (count, 512), seed + len(tokens), stand_in.dtype).tolist():
            text = stand_in.tokenizer.decode(row, skip_special_tokens=True)
            tokens += source.tokenizer.encode(text, add_special_tokens=False)
    return with_start(np.array(tokens[: count * length], np.int32).reshape(count, length), start)


def resident(source: Checkpoint, dtype: mx.Dtype) -> nn.Module:
    """The model in memory, read and rounded a layer at a time."""
    model, bits = source.model(), choose(source).bits

    def wanted(path: str, module: nn.Module) -> bool:
        plain = kind_of(module) and hasattr(module, "to_quantized")
        return bool(plain and source.meta.rules.get(path)) and module.weight.shape[-1] % 64 == 0

    # The largest go first, while there is most room for them.
    paths = sorted(
        source.meta.layers.keys() - source.meta.tower_layers,
        key=lambda path: source.meta.layers[path].size,
    )
    if dtype != source.dtype and not source.format.own_floats:
        on_cpu(model.set_dtype)(dtype)
    originals = {path: m.parameters() for path, m in model.named_modules() if kind_of(m)}
    if bits:
        nn.quantize(model, 64, bits, class_predicate=wanted)
    modules = dict(model.named_modules())
    for path in reversed(paths):
        mx.eval(originals.pop(path))
        mx.eval(modules[path].parameters())
    mx.eval(model.get(TEXT, model).parameters())
    if mx.default_device() == mx.cpu:
        # There only float32 products are quick.
        layers = Network(model).layers
        for layer in (layers[path] for path in paths):
            # In one graph, MLX would unpack many of a rounded copy's layers at once.
            layer.load(remember=bits is None, in_runs=bits is not None and len(layer.shape) == 2)
    return model


def describe(
    source: Checkpoint, pictures: Iterable[Picture], length: int, seed: int, dtype: mx.Dtype
) -> Iterator[Prompt]:
    """Each picture with its answer of up to `length` tokens, encoded.

    If no copy of the model fits in memory, a picture without an answer gets a stock phrase.
    """
    fits, tokenizer = choose(source).nbytes is not None, source.tokenizer
    if fits:
        mx.eval((model := resident(source, dtype)).parameters())
    else:
        (network := source.network()).load_encoders()
        model = network.model
    marks = {v for k, v in source.config.items() if re.fullmatch(_MEDIA_TOKEN, k)}
    ends = {*tokenizer.eos_token_ids, *marks}
    for number, picture in enumerate(pictures):
        prompt = source.processor.prompt(picture.images, picture.turns)
        with remembering(model), replaced(substitutes(model)):
            if picture.answer is None and fits:
                tokens = sampling.answer(model, model.encode(prompt), ends, length, seed + number)
                tokens[-1] = tokenizer.eos_token_id if tokens[-1] in marks else tokens[-1]
            else:
                text = picture.answer or "The image shows"
                tokens = tokenizer.encode(text, add_special_tokens=False)[:length]
            prompt = model.encode(prompt.continued(tokens))
        yield prompt
