"""What this machine is, and how much memory it offers."""

import contextlib
import functools
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import mlx.core as mx

from .errors import PolarError

_MACS = (8, 16, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512)
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_limit() -> int:
    """Bytes the device may use: Metal's recommended working set, a GPU's memory, or else RAM."""
    info = mx.device_info()
    if size := info.get("max_recommended_working_set_size") or info.get("total_memory"):
        return int(size)
    ram = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.exists()]
    return min([ram, *(int(limit) for limit in limits if limit.isdigit())])


def chip() -> str:
    """The name of the device that MLX computes on, such as "Apple M4"."""
    return str(mx.device_info().get("device_name") or platform.machine())


@contextlib.contextmanager
def working(spare_bytes: int = 2**30) -> Iterator[None]:
    """During a long job, keep a Mac awake and MLX from hoarding more than `spare_bytes`."""
    # CUDA and M5 would otherwise multiply float32 with 10 bits of precision.
    os.environ.setdefault("MLX_ENABLE_TF32", "0")
    awake = None
    if sys.platform == "darwin":
        awake = subprocess.Popen(["/usr/bin/caffeinate", "-i", "-w", str(os.getpid())])
    limit = mx.set_cache_limit(spare_bytes)
    try:
        yield
    finally:
        mx.set_cache_limit(limit)
        if awake:
            awake.terminate()
            awake.wait()


def on_cpu[**P, T](build: Callable[P, T]) -> Callable[P, T]:
    """For what derives tensors from unread ones: Metal kills GPU work that waits for the disk."""

    @functools.wraps(build)
    def built(*args: P.args, **kwargs: P.kwargs) -> T:
        with mx.stream(mx.cpu):
            return build(*args, **kwargs)

    return built


def mac_working_set(memory: float) -> int:
    """About what Metal lets the GPU use, on a Mac with so many bytes."""
    return int(memory * (2 / 3 if memory <= 36e9 else 3 / 4))


def smallest_mac(needed: float) -> int | None:
    """The least memory, in GB, of a Mac whose GPU can use this many bytes."""
    return next((size for size in _MACS if needed <= mac_working_set(size * 1e9)), None)


def check_precision() -> None:
    """MLX reads MLX_ENABLE_TF32 at its first product, so `working` may have set it too late."""
    x = mx.full((64, 64), 1 + 2**-14)
    if mx.abs((x @ mx.eye(64)) - x).max() > 2**-16:
        raise PolarError(
            "This process multiplies float32 with 10 bits of precision, too few to calibrate. "
            "Set MLX_ENABLE_TF32=0 in the environment before it starts."
        )
