"""The calibration data: the user's text, or the model's own."""

import functools
import hashlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from ..calibration import sampler
from ..calibration.corpus import Corpus
from ..calibration.openings import CODE, PROSE
from ..calibration.pictures import Picture
from ..calibration.tokens import encode, leading_tokens, with_start
from ..checkpoint.checkpoint import Checkpoint
from ..model.vision import Prompt
from ..options import Options
from ..progress import log
from . import towers
from .job import Job


@dataclass(frozen=True)
class Samples:
    """Tokens (count, length), and encoded prompts with images."""

    calibration: mx.array
    held_back: mx.array
    prompts: Sequence[Prompt] = ()
    held_back_prompts: Sequence[Prompt] = ()

    @functools.cached_property
    def distinct(self) -> int:
        """The calibration tokens that do not repeat another together with the three before it."""
        windows = np.lib.stride_tricks.sliding_window_view(np.array(self.calibration).ravel(), 4)
        return len(np.unique(windows, axis=0))


@dataclass(frozen=True)
class Given:
    """What `--calibration` holds."""

    text: Samples | None
    pictures: Sequence[Picture]

    @property
    def digest(self) -> str:
        text = self.text and [self.text.calibration.tolist(), self.text.held_back.tolist()]
        images = [
            zlib.crc32(image.tobytes()) for picture in self.pictures for image in picture.images
        ]
        chats = [(picture.turns, picture.answer) for picture in self.pictures]
        return hashlib.sha256(repr([text, images, chats]).encode()).hexdigest()


def calibration_data(job: Job, given: Given) -> Samples:
    """The model writes whatever the user did not give."""
    samples = given.text or _from_model(job)
    if not job.probe:
        return samples
    prompts = towers.prompts(job, given.pictures, samples.calibration.size)
    held_back, rest = prompts[: towers.HELD_BACK], prompts[towers.HELD_BACK :]
    return replace(samples, prompts=rest, held_back_prompts=held_back)


def probe_tokens(source: Checkpoint) -> mx.array:
    texts = [" ".join(PROSE), "\n".join(CODE)]
    return mx.array([encode(source.tokenizer, text)[:64] for text in texts])


def vocabulary_tokens(source: Checkpoint, count: int) -> mx.array:
    """Up to about `count` different tokens, the special ones among them, in short windows."""
    tokenizer, start = source.tokenizer, leading_tokens(source.tokenizer)
    size = min(len(tokenizer.get_vocab()), source.meta.layers[source.meta.head].shape[0])
    ids = np.random.default_rng(0).permutation(size)[:count]
    ids = np.r_[[i for i in tokenizer.all_special_ids[:64] if i < size], ids].astype(np.int32)
    return mx.array(with_start(np.resize(ids, (-(-len(ids) // 31), 31)), start))


def held_back_count(samples: int) -> int:
    """Calibration validates its fits on the first. Only the final check sees the others."""
    return 1 + min(4, samples // 8 + 1)


def from_corpus(corpus: Corpus, source: Checkpoint, options: Options) -> Samples:
    wanted = options.sample_count + held_back_count(options.sample_count)
    rows = corpus.samples(source.tokenizer, wanted, options.sequence_length, options.seed)
    source.meta.check_tokens(mx.array(rows))
    spare = wanted - options.sample_count if len(rows) == wanted else held_back_count(len(rows) - 1)
    if rows.shape != (wanted, options.sequence_length):
        log.info(f"{corpus.file} gives only {len(rows) - spare} x {rows.shape[1]} tokens")
    return Samples(mx.array(rows[:-spare]), mx.array(rows[-spare:]))


def _from_model(job: Job) -> Samples:
    options, ranks = job.options, job.ranks
    wanted = options.sample_count + held_back_count(options.sample_count)
    if not job.cached("tokens"):
        shape = (-(-wanted // ranks.size), options.sequence_length)
        rows = sampler.write(
            job.source, shape, options.seed * ranks.size + ranks.rank, job.sampling_dtype
        )
        job.cache.save("tokens", {"tokens": ranks.gather(mx.array(rows)).reshape(-1, shape[1])})
    tokens = job.cache.load("tokens")["tokens"]
    return Samples(tokens[: options.sample_count], tokens[options.sample_count : wanted])
