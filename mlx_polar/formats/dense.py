"""Plain floats, for tools that read no MLX quantization."""

import dataclasses

from ..options import SIZES, Options, refuse
from .format import Format


class DenseFormat(Format):
    name = "dense"

    def check(self, options: Options) -> Options:
        flags = options.given(*SIZES, "effort", "calibration")
        flags += [f"--method {options.method}"] * (options.method not in ("cec", "rtn"))
        refuse(flags, "--format dense, which quantizes nothing")
        return dataclasses.replace(options, method="rtn")
