"""Make MLX's matrix products quick and exact. This must run before `mlx.core` is imported.

On Linux MLX's wheel bundles a BLAS that is 50 times slower than OpenBLAS. The dynamic linker binds
a symbol to the first global library that has it, so loading OpenBLAS first is enough.
"""

import contextlib
import ctypes
import os
import sys

ADVICE = (
    "MLX is using its own BLAS, which is 50 times slower than OpenBLAS. Install that (on Debian "
    "or Ubuntu: apt install libopenblas0-pthread), and import mlx_polar before mlx."
)


def _preload() -> bool:
    if sys.platform != "linux":
        return True
    with contextlib.suppress(OSError):
        early = "mlx.core" not in sys.modules or hasattr(ctypes.CDLL(None), "openblas_get_config")
        ctypes.CDLL("libopenblas.so.0", mode=ctypes.RTLD_GLOBAL)
        return early
    return False


FAST = _preload()
# CUDA and M5 would otherwise multiply float32 with 10 bits of precision.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
