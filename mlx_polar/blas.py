"""Make MLX's matrix products quick. This must run before `mlx.core` is imported.

On Linux MLX's wheel bundles a BLAS that is 50 times slower than OpenBLAS. The dynamic linker binds
a symbol to the first global library that has it, so loading OpenBLAS first is enough.
"""

import contextlib
import ctypes
import sys

ADVICE = (
    "MLX is using its own BLAS, which is 50 times slower than OpenBLAS. Install that (on Debian "
    "or Ubuntu: apt install libopenblas0-pthread), and import mlx_polar before mlx."
)


def _preload() -> bool:
    if sys.platform != "linux":
        return True
    if "mlx.core" not in sys.modules:
        with contextlib.suppress(OSError):
            ctypes.CDLL("libopenblas.so.0", mode=ctypes.RTLD_GLOBAL)
    return hasattr(ctypes.CDLL(None), "openblas_get_config")


FAST = _preload()
