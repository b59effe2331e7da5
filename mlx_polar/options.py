"""The options of a conversion, checked before any work. This module does not import MLX."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .errors import PolarError
from .methods import METHODS, Method

FORMATS = ("affine", "polar", "dense")
BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)
DTYPES = ("float16", "bfloat16", "float32")
EFFORTS = ("normal", "high")
MODES = ("auto", "packed", "expanded")
RECIPES = ("polar-mixed",)
SIZES = (
    "bits",
    "recipe",
    "target_bpw",
    "max_size",
    "fit",
    "group_size",
    "embed_bits",
    "layer_bits",
)
"""The options that choose the layout."""
MAX_SEQUENCE_LENGTH = 32_768
MAX_TOKENS = 2**22
TOKENS_PER_CHANNEL, MOST_SAMPLES = 8, 128
"""By default. Scarcity adds about 1/k to the KL at k tokens a channel, and time grows with k."""


@dataclass(frozen=True)
class Options:
    """Keyword arguments of `convert`, as given. The properties fill in the defaults."""

    method: str = "cec"
    format: str | None = None
    bits: int | None = None
    group_size: int | None = None
    embed_bits: int | None = None
    layer_bits: Mapping[str, int] | None = None
    recipe: str | None = None
    target_bpw: float | None = None
    max_size: int | str | None = None
    fit: bool | str = False
    context: int | None = None
    adapter_path: str | Path | None = None
    effort: str = "normal"
    rotate: bool = True
    text_only: bool = False
    mtp: bool = False
    dtype: str | None = None
    calibration: str | Path | None = None
    num_samples: int | None = None
    sequence_length: int = 512
    seed: int = 0
    revision: str | None = None
    trust_remote_code: bool = False
    dry_run: bool = False
    upload_repo: str | None = None

    def __post_init__(self) -> None:
        choices: dict[str, tuple] = {
            "method": (*METHODS,),
            "format": (*FORMATS, None),
            "bits": (*BITS, None),
            "group_size": (*GROUP_SIZES, None),
            "embed_bits": (*BITS, None),
            "recipe": (*RECIPES, None),
            "effort": EFFORTS,
            "dtype": (*DTYPES, None),
        }
        for name, allowed in choices.items():
            check_choice(flag(name), getattr(self, name), allowed)
        for pattern, bits in (self.layer_bits or {}).items():
            check_choice(f"--layer-bits {pattern}", bits, BITS)
        if self.calibration == "":
            raise PolarError("--calibration is empty. Name a file, or leave the option out.")
        self._check_combinations()
        check_range("--sequence-length", self.sequence_length, 8, MAX_SEQUENCE_LENGTH)
        check_range("--num-samples", self.sample_count, 1, MAX_TOKENS // self.sequence_length)
        check_range("--context", self.context_tokens, 1, 2**24)
        if isinstance(self.fit, str):
            parse_size("--fit", self.fit)
        check_range("--seed", self.seed, 0, 2**32 - 1)
        for name, value in {"--target-bpw": self.target_bpw, "--max-size": self.max_bytes}.items():
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise PolarError(f"{name} must be a positive number, not {value!r}.")

    @property
    def algorithm(self) -> Method:
        return METHODS[self.method]

    @property
    def uniform_bits(self) -> int:
        return self.bits or self.algorithm.bits

    @property
    def sample_count(self) -> int:
        return self.algorithm.num_samples if self.num_samples is None else self.num_samples

    @property
    def max_bytes(self) -> int | None:
        return (
            parse_size("--max-size", self.max_size)
            if isinstance(self.max_size, str)
            else self.max_size
        )

    @property
    def context_tokens(self) -> int:
        return 4096 if self.context is None else self.context

    @property
    def calibrated(self) -> bool:
        return bool(self.algorithm.streams)

    @property
    def thorough(self) -> bool:
        return self.effort == "high"

    @property
    def sized(self) -> bool:
        """Whether bits are chosen for each layer to meet a size."""
        return self.target_bpw is not None or self.max_size is not None or bool(self.fit)

    @property
    def measured(self) -> bool:
        """Whether the conversion needs each layer's sensitivity."""
        return self.sized or self.thorough

    def suited_to(self, channels: float) -> Options:
        """With the default number of samples for a model whose Hessians have so many channels."""
        if self.num_samples is not None or not self.algorithm.gptq:
            return self
        count = 16 * math.ceil(TOKENS_PER_CHANNEL * channels / Options.sequence_length / 16)
        count = min(max(count, self.algorithm.num_samples), MOST_SAMPLES) * (1 + self.thorough)
        return replace(self, num_samples=min(count, MAX_TOKENS // self.sequence_length))

    def without_sizes(self) -> Options:
        """The same, with every choice of bits back at its default."""
        return replace(self, **{name: getattr(Options, name) for name in (*SIZES, "effort")})

    def given(self, *names: str) -> list[str]:
        """The flags of those options that are not at their defaults."""
        return [flag(n) for n in names if getattr(self, n) not in (getattr(Options, n), {})]

    def idle(self) -> list[str]:
        """The flags that were given, but that the method has no use for."""
        idle = [] if self.algorithm.gptq else self.given("rotate")
        return (
            idle if self.calibrated else idle + self.given("num_samples", "sequence_length", "seed")
        )

    def _check_combinations(self) -> None:
        if widths := self.given("bits", "recipe", "target_bpw", "max_size", "fit"):
            refuse(widths[1:], f"{widths[0]}: each sets the bits")
        if self.sized:
            refuse(self.given("group_size"), f"{widths[0]}, which chooses the group sizes")
        if not self.algorithm.gptq:
            tuning = self.given("target_bpw", "max_size", "fit", "effort")
            refuse(tuning, f"--method {self.method}; it needs --method cec")
        if not self.calibrated:
            refuse(self.given("calibration"), f"--method {self.method}, which does not calibrate")


def refuse(flags: list[str], reason: str) -> None:
    if flags:
        raise PolarError(f"{flags[0]} does not go with {reason}.")


def check_range(name: str, value: Any, low: int, high: int) -> None:
    if not isinstance(value, int) or not low <= value <= high:
        raise PolarError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}.")


def check_choice(name: str, value: Any, allowed: tuple) -> None:
    if not any(value == choice and type(value) is type(choice) for choice in allowed):
        names = ", ".join(str(choice) for choice in allowed if choice is not None)
        raise PolarError(f"{name} must be one of {names}, not {value!r}.")


def flag(name: str) -> str:
    return "--no-rotate" if name == "rotate" else "--" + name.replace("_", "-")


def parse_size(name: str, text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([KMGT])(I?))?B?", text.strip().upper())
    if not match:
        raise PolarError(f"{name} must be a size such as 4.8GB or 700MB, not {text!r}.")
    power = " KMGT".index(match[2] or " ")
    return round(float(match[1]) * (1024 if match[3] else 1000) ** power)
