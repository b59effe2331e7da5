"""A survey as tensors, so that it can be stored. Unlike a pickle, reading one runs no code."""

import dataclasses
import json
from typing import Any

import mlx.core as mx
import numpy as np

from ..quant.basis import Basis
from ..quant.chunks import Tensors
from .folds import Fold
from .rotation import Rotation
from .survey import Survey
from .wiring import Stage

_CLASSES = {cls.__name__: cls for cls in (Survey, Stage, Fold, Rotation, Basis)}


def freeze(survey: Survey) -> Tensors:
    arrays: Tensors = {}

    def plain(x: Any) -> Any:
        if isinstance(x, mx.array):
            arrays[name := str(len(arrays))] = x
            return {"array": name}
        if dataclasses.is_dataclass(x):
            return {type(x).__name__: {name: plain(value) for name, value in vars(x).items()}}
        if isinstance(x, dict):
            return {"dict": {name: plain(value) for name, value in x.items()}}
        return {type(x).__name__: [*map(plain, x)]} if isinstance(x, list | tuple) else x

    text = json.dumps(plain(survey)).encode()
    return arrays | {"json": mx.array(np.frombuffer(text, np.uint8))}


def thaw(arrays: Tensors) -> Survey:
    def built(x: Any) -> Any:
        if not isinstance(x, dict):
            return x
        [(kind, content)] = x.items()
        if kind == "array":
            return arrays[content]
        if isinstance(content, list):
            return (list if kind == "list" else tuple)(map(built, content))
        return _CLASSES.get(kind, dict)(**{name: built(value) for name, value in content.items()})

    return built(json.loads(np.array(arrays["json"]).tobytes()))
