"""A report on a device: whether it computes what the CPU and float64 do, and how quickly."""

import dataclasses
import json
import platform
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np

from .. import __version__, machine
from ..errors import PolarError
from . import parity_cases, parity_speed

FILE_VERSION = 2


def parity(*, save: str | Path | None = None, compare: str | Path | None = None) -> dict:
    """Check and time the default device. docs/python.md lists the result's keys.

    `save` writes this device's results to a new file; `compare` also checks against such a file.
    """
    if save and (Path(save).exists() or not Path(save).parent.is_dir()):
        raise PolarError(f"--save needs a new file in a folder that exists, not {save}.")
    references = dict([_read(Path(compare))] if compare else [])
    gpu = mx.default_device() == mx.gpu
    device = f"{machine.chip()} ({'GPU' if gpu else 'CPU'}, {platform.system()})"
    with machine.working(), tempfile.TemporaryDirectory() as folder:
        found = parity_cases.run(Path(folder) / "device")
        if gpu:
            with mx.stream(mx.cpu):
                references["CPU"] = parity_cases.run(Path(folder) / "cpu")
        references["float64"] = parity_cases.exact(Path(folder) / "device")
        decoding, forecast = parity_speed.decoding(), parity_speed.nine_b()

    checks = []
    for against, results in references.items():
        for name, tolerance in parity_cases.TOLERANCES.items():
            expected = results[name]
            difference = float(np.linalg.norm(found[name] - expected) / np.linalg.norm(expected))
            check = {"check": name, "against": against, "difference": difference}
            checks.append(check | {"tolerance": tolerance, "passed": difference <= tolerance})
    if save:
        results = {name: values.tolist() for name, values in found.items()}
        saved = {"version": FILE_VERSION, "device": device, "results": results}
        Path(save).write_text(json.dumps(saved))
    kernels = not (gpu and mx.metal.is_available()) or all(row["kernel"] for row in decoding)
    system = f"macOS {platform.mac_ver()[0]}" if sys.platform == "darwin" else platform.system()
    versions = {"mlx-polar": __version__, "mlx": mx.__version__, "mlx-lm": mlx_lm.__version__}
    return {
        "device": device,
        "gpu": gpu,
        "system": system,
        "memory_bytes": machine.memory_limit(),
        "versions": versions | {"Python": platform.python_version()},
        "checks": checks,
        "decoding": decoding,
        "forecast": dataclasses.asdict(forecast),
        "passed": kernels and all(check["passed"] for check in checks),
    }


def _read(file: Path) -> tuple[str, dict[str, np.ndarray]]:
    try:
        saved = json.loads(file.read_text("utf-8-sig"))
        results = {
            name: np.array(saved["results"][name], float) for name in parity_cases.TOLERANCES
        }
        if saved["version"] == FILE_VERSION:
            return f"saved: {saved['device']}", results
    except OSError as error:
        raise PolarError(f"Cannot read {file}: {error.strerror}.") from error
    except ValueError, KeyError, TypeError:
        pass
    raise PolarError(f"{file} was not written by this version's `parity --save`.")
