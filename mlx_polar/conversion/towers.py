"""What a conversion does about images: its samples, its rotation and its towers' bits."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import mlx.core as mx

from ..calibration import pictures, sampler
from ..calibration.pictures import Picture
from ..checkpoint.checkpoint import Checkpoint
from ..errors import one_line
from ..formats import Format
from ..model import vision
from ..model.intercept import replaced
from ..model.rotation import Rotation
from ..model.scoring import relative_error
from ..model.vision import ImageProbe, Prompt
from ..progress import Progress, log
from ..quant.chunks import Tensors
from ..quant.grids.grid import Grid
from .job import Job

IMAGE_SHARE = 0.5
"""Tokens in samples with images, for each token of text."""
HELD_BACK = 2
_HARMLESS = 0.02
"""This relative error in the image features is a fifth of what 4 bits add to the stream."""


def probe(source: Checkpoint) -> ImageProbe | None:
    """What a small picture shows, if the source has towers and a processor that works."""
    if not source.towers:
        return None
    picture, network = next(itertools.islice(pictures.drawn(0), 4, None)), source.network()
    try:
        prompt = source.processor.prompt(picture.images, picture.turns)
        network.load_encoders()
        with replaced(network.kernels):
            return vision.probe(network.model, prompt)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        log.warning(
            f"mlx-vlm cannot show this model a picture: {one_line(error)}. "
            "So its towers are kept as they are, and calibration sees only text."
        )
        return None


def tower_grids(
    source: Checkpoint, seen: ImageProbe, format: Format, dtype: mx.Dtype
) -> dict[str, Grid]:
    """8 bits for the vision tower's layers, if that hardly changes what it writes."""
    network = source.network()
    grids = {
        path: format.grids(width, [8], 64, dtype)[0]
        for path in sorted(network.tower_layers - {*seen.writers})
        if (width := network.layers[path].shape[-1]) % 32 == 0 and "audio" not in path
    }
    error = relative_error(vision.image_rows(network.rounded(grids).encode(seen.prompt)), seen.rows)
    verdict = "So it is rounded" if error < _HARMLESS else "So it stays in floats"
    log.info(f"At 8 bits the tower's output is {error:.1%} off. {verdict}")
    return grids if error < _HARMLESS else {}


def with_towers(job: Job, rotation: Rotation) -> Rotation | None:
    """The rotation with the towers' writers in it, if a picture shows that to be all it takes."""
    if not job.source.towers:
        return rotation
    if not job.probe or any("audio" in name for name in vision.towers(job.source.meta.model)):
        log.info("No rotation, as not every input to the residual stream can be checked")
        return None
    rotation = dataclasses.replace(rotation, writers=[*rotation.writers, *job.probe.writers])
    found = vision.image_rows(job.network(rotation).encode(job.probe.prompt))
    expected = rotation.changes[0].stream(job.probe.rows)
    errors = mx.linalg.norm(found - expected, axis=-1) / mx.linalg.norm(expected, axis=-1)
    if errors.max() < 1e-3:
        return rotation
    log.info("No rotation, as it cannot be folded into what writes images to the residual stream")
    return None


def prompts(job: Job, given: Sequence[Picture], text_tokens: int) -> list[Prompt]:
    """Encoded samples with images. The first `HELD_BACK` keep their pixels."""
    store = job.work if given else job.cache  # A user's pictures are not kept.
    count = store.load("pictures")["count"].item() if store.has("pictures") else 1
    names = [f"picture{number}" for number in range(count)]
    if job.finished(["pictures", *names], store) <= count:
        names = []
        for prompt in _described(job, given, IMAGE_SHARE * text_tokens):
            store.save(f"picture{len(names)}", _flat(prompt, pixels=len(names) < HELD_BACK))
            names.append(f"picture{len(names)}")
        store.save("pictures", {"count": mx.array(len(names))})
    return [_prompt(store.load(name)) for name in names]


def _described(job: Job, given: Sequence[Picture], tokens: float) -> Iterator[Prompt]:
    options, progress = job.options, Progress("Writing about pictures", tokens)
    length = min(sampler.ANSWER_TOKENS, options.sequence_length // 2)
    # A few of the user's pictures are all calibrated on, and drawn ones are held back.
    drawn = pictures.drawn(options.seed)
    spare = itertools.islice(drawn, HELD_BACK * (0 < len(given) <= 4 * HELD_BACK))
    chosen = itertools.chain(spare, given or drawn)
    described = sampler.describe(job.source, chosen, length, options.seed, job.sampling_dtype)
    for number, prompt in enumerate(described):
        yield prompt
        if number >= HELD_BACK:
            progress.advance(min(prompt.size, tokens - progress.done))
            if progress.done >= tokens:
                return


def _flat(prompt: Prompt, pixels: bool) -> Tensors:
    inputs = {k: x if pixels or "pixel" not in k else mx.zeros(1) for k, x in prompt.inputs.items()}
    parts = {"inputs": inputs, "features": prompt.features}
    named = {f"{part}.{name}": x for part in parts for name, x in parts[part].items()}
    return named | {"tokens": prompt.tokens, "answer": mx.array(prompt.answer)}


def _prompt(flat: Tensors) -> Prompt:
    inputs, features = (
        {name.removeprefix(part): x for name, x in flat.items() if name.startswith(part)}
        for part in ("inputs.", "features.")
    )
    return Prompt(flat["tokens"], inputs, flat["answer"].item(), features)
