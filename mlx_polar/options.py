"""The options of a conversion, checked before any work. This module does not import MLX."""

import copy
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .errors import PolarError

METHODS = ("cec", "rdq", "awq", "rtn", "polarquant")
FORMATS = ("affine", "polar", "dense")
BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)
DTYPES = ("float16", "bfloat16", "float32")
EFFORTS = ("normal", "high")
RECIPES = ("polar-mixed",)
MAX_SEQUENCE_LENGTH = 32_768
MAX_TOKENS = 2**22
_BY_METHOD: Any = None
"""A default that depends on the method, and is filled in at once."""


@dataclass(frozen=True)
class Options:
    """Keyword arguments of `convert`; docs/commands.md explains each."""

    method: str = "cec"
    format: str = _BY_METHOD
    bits: int = _BY_METHOD
    group_size: int = _BY_METHOD
    embed_bits: int | None = None
    layer_bits: Mapping[str, int] = field(default_factory=dict)
    recipe: str | None = None
    target_bpw: float | None = None
    max_size: int | str | None = None
    effort: str = "normal"
    rotate: bool = True
    dtype: str | None = None
    calibration: str | Path | None = None
    num_samples: int = _BY_METHOD
    sequence_length: int = 512
    seed: int = 0
    revision: str | None = None
    trust_remote_code: bool = False
    dry_run: bool = False
    upload_repo: str | None = None

    def __post_init__(self) -> None:
        choices: dict[str, tuple] = {
            "method": METHODS,
            "format": (*FORMATS, None),
            "bits": (*BITS, None),
            "group_size": (*GROUP_SIZES, None),
            "embed_bits": (*BITS, None),
            "recipe": (*RECIPES, None),
            "effort": EFFORTS,
            "dtype": (*DTYPES, None),
        }
        for name, allowed in choices.items():
            _check_choice(flag(name), getattr(self, name), allowed)
        for pattern, bits in self.layer_bits.items():
            _check_choice(f"--layer-bits {pattern}", bits, BITS)
        self._check_combinations()

        samples = 128 if self.effort == "high" else 64
        paper = self.method == "polarquant"
        self._default("format", "polar" if paper else "affine")
        self._default("bits", 5 if paper else 4)
        self._default("group_size", 128 if self.format == "polar" or self.method == "rdq" else 64)
        self._default("num_samples", 32 if self.method == "rdq" else samples)
        if isinstance(self.max_size, str):
            object.__setattr__(self, "max_size", _parse_size(self.max_size))
        self._check_numbers()

    @property
    def calibrated(self) -> bool:
        return self.method in ("cec", "rdq", "awq") and self.format != "dense"

    @property
    def sized(self) -> bool:
        """Whether bits are chosen for each layer to meet a size."""
        return self.target_bpw is not None or self.max_size is not None

    @property
    def measured(self) -> bool:
        """Whether the conversion needs each layer's sensitivity."""
        return self.sized or self.effort == "high"

    def with_length(self, sequence_length: int) -> "Options":
        shorter = copy.copy(self)
        object.__setattr__(shorter, "sequence_length", sequence_length)
        return shorter

    def _default(self, name: str, value: Any) -> None:
        if getattr(self, name) is None:
            object.__setattr__(self, name, value)

    def _check_combinations(self) -> None:
        def given(*names: str) -> list[str]:
            defaults: tuple = (None, {}, "normal")
            return [flag(name) for name in names if getattr(self, name) not in defaults]

        def refuse(flags: list[str], reason: str) -> None:
            if flags:
                raise PolarError(f"{flags[0]} does not go with {reason}.")

        widths = given("bits", "recipe", "target_bpw", "max_size")
        tuning = given("target_bpw", "max_size", "effort")
        if widths:
            refuse(widths[1:], f"{widths[0]}: each sets the bits")
        if self.sized:
            refuse(given("group_size"), f"{widths[0]}, which chooses the group sizes")
        if self.format == "dense":
            layout = given("group_size", "embed_bits", "layer_bits", "calibration")
            layout += [f"--method {self.method}"] * (self.method not in ("cec", "rtn"))
            refuse(widths + tuning + layout, "--format dense, which quantizes nothing")
        if self.method != "cec":
            refuse(tuning, f"--method {self.method}; it needs --method cec")
        if not self.calibrated:
            refuse(given("calibration"), f"--method {self.method}, which does not calibrate")

    def _check_numbers(self) -> None:
        ranges = {
            "sequence_length": (8, MAX_SEQUENCE_LENGTH),
            "num_samples": (1, MAX_TOKENS // max(self.sequence_length, 1)),
            "seed": (0, 2**32 - 1),
        }
        for name, (low, high) in ranges.items():
            check_range(flag(name), getattr(self, name), low, high)
        for name in ("target_bpw", "max_size"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise PolarError(f"{flag(name)} must be a positive number, not {value}.")


def check_range(name: str, value: Any, low: int, high: int) -> None:
    if not isinstance(value, int) or not low <= value <= high:
        raise PolarError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}.")


def _check_choice(name: str, value: Any, allowed: tuple) -> None:
    if value not in allowed:
        names = ", ".join(str(choice) for choice in allowed if choice is not None)
        raise PolarError(f"{name} must be one of {names}, not {value!r}.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([KMGT])(I?))?B?", text.strip().upper())
    if not match:
        raise PolarError(f"--max-size must be a size such as 4.8GB or 700MB, not {text!r}.")
    power = " KMGT".index(match[2] or " ")
    return round(float(match[1]) * (1024 if match[3] else 1000) ** power)
