"""Convert one tiny model of a type, and compare what stock mlx-lm makes of the result."""

from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import tiny_models
from mlx_lm.models.cache import make_prompt_cache

import mlx_polar

TEXT = b"The quick brown fox jumps over the lazy dog, and then it runs far away again."
SETTINGS = {"bits": 6, "num_samples": 8, "sequence_length": 32}
EXPORTS = {"dense": {"format": "dense"}, "8-bit": SETTINGS | {"bits": 8}}


def logits(folder: Path, tokens: np.ndarray | None = None) -> mx.array:
    model, _ = mlx_lm.load(str(folder), trust_remote_code=True)
    model.set_dtype(mx.float32)
    return model(
        mx.array([list(TEXT)] if tokens is None else tokens), cache=make_prompt_cache(model)
    )[0]


def distance(folder: Path, expected: mx.array, tokens: np.ndarray | None = None) -> float:
    """The median over tokens, since a router's choice can flip for a few."""
    return relative_error(logits(folder, tokens), expected)


def relative_error(found, expected) -> float:
    errors = np.linalg.norm(np.array(found) - np.array(expected), axis=-1)
    return float(np.median(errors / np.linalg.norm(np.array(expected), axis=-1)))


def try_type(model_type: str, folder: Path, formats: tuple[str, ...] = ("affine", "polar")) -> dict:
    """The error of plain rounding and of each format, or the reason for a refusal."""
    source = tiny_models.save(folder / "source", model_type, dtype="float32")
    expected, result = logits(source), {}
    try:
        mlx_polar.convert(source, folder / "rtn", method="rtn", bits=SETTINGS["bits"])
        result["rtn"] = distance(folder / "rtn", expected)
        for name in formats:
            report = mlx_polar.convert(source, folder / name, format=name, **SETTINGS)
            result[name] = distance(folder / name, expected)
            result["rotated"] = result.get("rotated") or report["rotated"]
    except mlx_polar.PolarError as error:
        return result | {"refused": str(error)}
    worst = max(result[name] for name in formats)
    return result | {"wrong": not worst < min(1.5 * result["rtn"], 0.3)}


def try_saved(source: Path, folder: Path) -> dict:
    """The same against transformers, for a folder that it saved.

    The float export must agree closely and an 8-bit conversion roughly, unless the converter
    names what mlx-lm ignores.
    """
    import transformers_models

    tokens = transformers_models.TOKENS
    expected = mx.array(transformers_models.logits(source)[0])
    try:
        ignored = mlx_polar.convert(source, folder / "dense", format="dense")["ignored"]
    except mlx_polar.PolarError as error:
        return {"refused": str(error)}
    try:
        mlx_polar.convert(source, folder / "8-bit", **SETTINGS | {"bits": 8})
    except mlx_polar.PolarError as error:
        if "--method rtn" not in str(error):
            raise
        mlx_polar.convert(source, folder / "8-bit", method="rtn", bits=8)
    errors = {name: distance(folder / name, expected, tokens) for name in ("dense", "8-bit")}
    agrees = errors["dense"] < 1e-3 and errors["8-bit"] < 0.06
    return errors | {"ignored": ignored, "wrong": not agrees and not ignored}


def try_tower(model_type: str, folder: Path) -> dict:
    """The same for a type that has no tiny processor: on text, and by the towers' tensors."""
    import transformers_models
    import vision_models

    tokens, shape = transformers_models.TOKENS, vision_models.OTHERS.get(model_type, {})
    try:
        source = transformers_models.save(folder / "source", model_type, **shape)
        expected = transformers_models.logits(source)[0]
    except Exception as error:  # Each config has its own checks.
        return {"unbuilt": repr(error)[:200]}
    result = {}
    for name, settings in EXPORTS.items():
        try:
            report = mlx_polar.convert(source, folder / name, **settings)
        except mlx_polar.PolarError as error:
            return {"refused": str(error).replace(str(source), "the source")}
        if not report["towers"]:
            return {"text_only": True}
        found = vision_models.stock_text_logits(folder / name, tokens)
        result[name] = relative_error(found, expected)
    had, has = (vision_models.tower_sums(f) for f in (source, folder / "8-bit"))
    agrees = result["dense"] < 0.01 and result["8-bit"] < 0.06
    return result | {"wrong": not (agrees and has and has <= had)}


def try_with_image(model_type: str, folder: Path) -> dict:
    """Stock mlx-vlm on the float export and on an 8-bit conversion, against transformers."""
    import vision_models

    source, result = vision_models.save(folder / "source", model_type), {}
    for name, settings in EXPORTS.items():
        try:
            report = mlx_polar.convert(source, folder / name, **settings)
        except mlx_polar.PolarError as error:
            return {"refused": str(error)}
        found, inputs = vision_models.stock_run(folder / name)
        expected = vision_models.true_logits(source, inputs)
        result[name] = relative_error(found[0, -20:], expected[0, -20:])
    right = result["dense"] < 0.01 and result["8-bit"] < 0.06 and report["image_kl"] is not None
    return result | {"rotated": report["rotated"], "wrong": not right}
