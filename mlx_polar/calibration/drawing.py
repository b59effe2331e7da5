"""Draw varied pictures for a model to write about, so that calibration needs no download."""

import textwrap

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from .openings import CODE, PROSE, QUESTIONS

Random = np.random.Generator
_SIZES = [(640, 320), (576, 192), (320, 640), (640, 480), (768, 192), (448, 448), (224, 672)]


def draw(number: int, seed: int) -> Image.Image:
    """Kinds and shapes take turns. Half are scenes, which are nearest to photographs."""
    kinds = [_scene, _page, _scene, _chart, _texture, _scene, _screen, _shapes]
    random = np.random.default_rng([seed, number])
    return kinds[number % len(kinds)](_SIZES[number % len(_SIZES)], random)


def _colour(random: Random, low: int = 0, high: int = 256) -> tuple[int, ...]:
    return tuple(random.integers(low, high, 3).tolist())


def _noise(size: tuple[int, int], random: Random, slope: float) -> np.ndarray:
    """Unit noise (height, width) whose amplitude falls as frequency^-slope, as in photographs."""
    frequency = np.hypot(np.fft.fftfreq(size[1])[:, None], np.fft.rfftfreq(size[0]))
    spectrum = np.fft.rfft2(random.normal(size=size[::-1])) / (frequency + 2 / max(size)) ** slope
    values = np.fft.irfft2(spectrum, size[::-1])
    return (values - values.mean()) / values.std()


def _texture(size: tuple[int, int], random: Random) -> Image.Image:
    grain = _noise(size, random, random.uniform(0.6, 1.8))
    if random.random() < 0.4:  # Stripes, as of wood, fur or cloth.
        y, x = np.mgrid[: size[1], : size[0]]
        grain = np.sin((x * random.normal() + y * random.normal()) / 9 + 2 * grain)
    tint = _noise(size, random, 2)[..., None] * random.normal(0, 12, 3)
    base = random.uniform(40, 200) + random.normal(0, 30, 3)
    pixels = base + tint + grain[..., None] * random.uniform(8, 35)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _scene(size: tuple[int, int], random: Random) -> Image.Image:
    """Sky, ground and textured objects that hide one another: the dead leaves model."""
    picture, (width, height) = _texture(size, random), size
    fade = np.linspace(0, 1, height)[:, None, None] * np.ones((1, width, 1))
    sky = (1 - fade) * np.array([90, 140, 220]) + fade * random.uniform(180, 255)
    skyline = fade[..., 0] < random.uniform(-0.2, 0.5) + 0.05 * _noise(size, random, 2)[0]
    picture.paste(Image.fromarray(sky.astype(np.uint8)), mask=Image.fromarray(skyline))
    for scale in np.geomspace(0.5, 0.04, 24) * min(size):
        mask = Image.new("L", size)
        _shape(ImageDraw.Draw(mask), size, scale, 255, random)
        shadow = mask.filter(ImageFilter.GaussianBlur(float(scale) / 6)).point(lambda v: v // 2)
        picture.paste((0, 0, 0), (3, 6), shadow)
        picture.paste(_texture(size, random), mask=mask.filter(ImageFilter.GaussianBlur(0.8)))
    return picture


def _shape(
    pen: ImageDraw.ImageDraw, size: tuple, scale: float, fill: int | tuple, random: Random
) -> None:
    centre, reach = random.uniform(0, size), scale * random.uniform(0.3, 1, 2)
    if (kind := random.integers(3)) < 2:
        (pen.ellipse, pen.rectangle)[kind]([*(centre - reach), *(centre + reach)], fill)
    else:
        angles = np.sort(random.uniform(0, 2 * np.pi, random.integers(3, 9)))
        pen.polygon((centre + reach * np.c_[np.cos(angles), np.sin(angles)]).ravel().tolist(), fill)


def _shapes(size: tuple[int, int], random: Random) -> Image.Image:
    picture = Image.new("RGB", size, _colour(random, 200))
    for _ in range(random.integers(2, 8)):
        _shape(ImageDraw.Draw(picture), size, min(size) / 4, _colour(random), random)
    return picture


def _page(size: tuple[int, int], random: Random) -> Image.Image:
    picture, points = Image.new("RGB", size, _colour(random, 235)), int(random.integers(13, 20))
    pen, text = ImageDraw.Draw(picture), " ".join(random.choice(PROSE + QUESTIONS, 30))
    pen.text(
        (16, 10), str(random.choice(PROSE)), _colour(random, 0, 120), ImageFont.load_default(24)
    )
    lines = textwrap.fill(text, int(1.9 * size[0] / points))
    pen.multiline_text((16, 48), lines, "black", ImageFont.load_default(points))
    return picture


def _chart(size: tuple[int, int], random: Random) -> Image.Image:
    picture, font, (width, height) = (
        Image.new("RGB", size, "white"),
        ImageFont.load_default(13),
        size,
    )
    pen, values = ImageDraw.Draw(picture), random.integers(10, 99, random.integers(4, 10))
    places = np.linspace(60, width - 40, len(values))
    tops, half = (height - 30) - values * (height - 70) / 100, width / len(values) / 4
    pen.line([(30, 20), (30, height - 30), (width - 10, height - 30)], "black", 2)
    pen.text(
        (50, 4), str(random.choice(["Revenue", "Rainfall", "Visitors"])) + " by year", "black", font
    )
    for year, (x, top, value) in enumerate(zip(places, tops, values, strict=True), 2015):
        pen.rectangle([x - half, top, x + half, height - 31], _colour(random))
        pen.text((x, top - 4), str(value), "black", font, "mb")
        pen.text((x, height - 24), str(year), "black", font, "mt")
    pen.line(np.c_[places, tops + random.normal(0, 15, len(tops))].ravel().tolist(), "red", 3)
    return picture


def _screen(size: tuple[int, int], random: Random) -> Image.Image:
    dark, font = random.random() < 0.5, ImageFont.load_default(14)
    picture = Image.new("RGB", size, "#202228" if dark else "#f4f4f6")
    pen, ink = ImageDraw.Draw(picture), "#ddd" if dark else "#222"
    pen.rectangle([0, 0, size[0], 28], _colour(random, 60, 200))
    pen.text((10, 6), "File   Edit   View   Help", "white", font)
    for top, label in zip(range(44, size[1], 44), ["Open", "Save", "Run", "Cancel"], strict=False):
        pen.rounded_rectangle([10, top, 84, top + 30], 6, _colour(random, 60, 200))
        pen.text((47, top + 15), label, "white", font, "mm")
    pen.multiline_text((100, 44), "\n".join(random.choice(CODE, 10)), ink, font)
    return picture
