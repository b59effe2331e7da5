"""Give MLX a fast BLAS on Linux, where its wheel bundles one that is 50 times slower.

The dynamic linker binds a symbol to the first global library that has it, so OpenBLAS must be
loaded before `mlx.core`. Importing `mlx_polar` does that.
"""

import contextlib
import ctypes
import sys


def preload() -> bool:
    """Load the system's OpenBLAS if there is one, and say whether MLX's products will be fast."""
    if sys.platform != "linux":
        return True
    with contextlib.suppress(OSError):
        ctypes.CDLL("libopenblas.so.0", mode=ctypes.RTLD_GLOBAL)
        return "mlx.core" not in sys.modules
    return False


FAST = preload()
