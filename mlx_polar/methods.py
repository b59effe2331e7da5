"""What sets the methods apart. This module does not import MLX."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    streams: tuple[str, ...] = ()
    """The activations that it calibrates on: the "clean" ones, the "drifted" ones, or both."""
    gptq: bool = False
    """Whether it is the whole recipe, around GPTQ. Otherwise weights go to the nearest code."""
    format: str = "affine"
    bits: int = 4
    group_size: int | None = None
    num_samples: int = 64
    """By default. The whole recipe takes more for a wide model."""


METHODS = {
    # CEC is cascaded error compensation: each layer makes up for the error of those before it.
    "cec": Method(("clean", "drifted"), gptq=True, num_samples=48),
    "rdq": Method(("drifted",), group_size=128, num_samples=32),
    "awq": Method(("clean",)),
    "rtn": Method(),
    "polarquant": Method(format="polar", bits=5),
}
