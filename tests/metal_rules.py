"""Run MLX's CPU backend as if it were Metal, and note what Metal would not survive.

A second CPU stream plays the GPU, so the package takes the branches that it takes on a Mac. Each
graph is inspected before it is evaluated.
"""

import contextlib
import ctypes
import io
import math
import re
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import mlx.core as mx
import mlx_vlm  # noqa: F401  (It makes its streams on import.)
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models import gated_delta, rwkv7
from support import let_array_be_patched

CPU_ONLY = {"Cholesky", "Inverse", "LUF", "QRF", "SVD", "Eig", "Eigh"}
DISPATCH_FLOP = 1e12
SCALED = {
    1: ("BATCH_TOKENS", "PASS_TOKENS", "RUN_ROWS", "TWO_SIDED_ROWS", "STRIP", "RIDGE_STRIP"),
    2: ("CHUNK", "WHOLE", "RUN", "LOGITS", "EXPERT_HESSIANS"),
    3: ("DISPATCH",),
}
"""The package's limits, by how many lengths each is a product of."""
_UNSCALED = re.compile(r"(scalar|timing)\.py")
"""A group and the forecast's timed product are the same size for any model."""
_EVALUATE = {
    mx: ("eval", "async_eval", "save_safetensors"),
    mx.array: ("item", "tolist", "__bool__", "__float__", "__int__"),
    np: ("array", "asarray"),
}
_CPU, _GPU = mx.default_stream(mx.cpu), mx.new_stream(mx.cpu)
_CPU_INDEX = int(re.search(r"(\d+)\)$", repr(_CPU))[1])


@contextlib.contextmanager
def metal(shrunk=1, tf32=False):
    """Gives the set of faults, each with its place in the package.

    The model is `shrunk` times as narrow as the one that it stands for, so the package's limits
    are made as much smaller.
    """
    faults, cpu = set(), mx.cpu
    let_array_be_patched()

    def fault(text):
        faults.add(f"{text}, at {_place()}")

    def inspecting(evaluate):
        def inspected(*args, **kwargs):
            if arrays := [x for _, x in tree_flatten(args) if isinstance(x, mx.array)]:
                for text in _graph_faults(arrays):
                    fault(text)
            return evaluate(*args, **kwargs)

        return inspected

    def counting(product, first=0):
        def counted(*args, **kwargs):
            if tf32:
                args = (*args[:first], *map(_tf32, args[first:]))
            result = product(*args, **kwargs)
            flop = 2 * result.size * args[first].shape[-1] * shrunk**3
            if flop > DISPATCH_FLOP and shrunk > 1 and not _UNSCALED.search(_place()):
                fault("a dispatch is too long")
            return result

        return counted

    changes = [(o, n, inspecting(getattr(o, n))) for o, names in _EVALUATE.items() for n in names]
    changes += [
        (mx.array, "__matmul__", counting(mx.array.__matmul__)),
        (mx, "matmul", counting(mx.matmul)),
        (mx, "addmm", counting(mx.addmm, 1)),
        (mx, "cpu", _CPU),
        (
            mx,
            "default_device",
            lambda: _CPU if mx.default_stream(cpu) == _CPU else mx.Device(mx.gpu),
        ),
        (mx, "device_info", lambda: {"max_recommended_working_set_size": 10**10}),
        (mx, "set_wired_limit", lambda limit: 0),
        (mx.metal, "is_available", lambda: True),
        (gated_delta, "gated_delta_kernel", _without_gradient(gated_delta.gated_delta_ops)),
        (rwkv7, "wkv7_kernel", _without_gradient(_wkv7)),
    ]
    ours = [module for name, module in sys.modules.items() if name.startswith("mlx_polar.")]
    for power, names in SCALED.items():
        for name in names:
            homes = [module for module in ours if hasattr(module, name)]
            assert homes, f"The package has no {name}."
            changes += [(m, name, math.ceil(getattr(m, name) / shrunk**power)) for m in homes]
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(patch.object(*change))
        stack.enter_context(mx.stream(_GPU))
        yield faults


def _place():
    frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_stack(None)]
    return " < ".join(f"{Path(file).name}:{line}" for file, line in frames if "/mlx_polar/" in file)


def _graph_faults(arrays):
    mx.export_to_dot(dot := io.StringIO(), *arrays)
    text = dot.getvalue()
    names = dict(re.findall(r'\{ (\d+) \[label ="(\w+)"', text))
    on_cpu = {node for node in names if names[node] == "Load" or _stream(node) == _CPU_INDEX}
    if on_cpu and len(on_cpu) < len(names):
        makers = {array: node for node, array in re.findall(r'\n(\d+) -> "(\w+)"', text)}
        for array, node in re.findall(r'\n"(\w+)" -> (\d+)', text):
            if node not in on_cpu and makers.get(array) in on_cpu:
                yield "the GPU waits for " + ("a file" if "Load" in names.values() else "the CPU")
    for node in names.keys() - on_cpu:
        if names[node] in CPU_ONLY:
            yield f"Metal has no {names[node]}"
    if mx.default_device() == mx.gpu and names and any(x.dtype == mx.float64 for x in arrays):
        yield "Metal has no float64"


def _stream(node):
    """A node's name is its primitive's address, and the stream's index follows the vtable."""
    return ctypes.c_int.from_address(int(node) + ctypes.sizeof(ctypes.c_void_p)).value


def _tf32(x):
    """With 10 bits after the leading one."""
    return (x.view(mx.uint32) & 0xFFFFE000).view(mx.float32) if x.dtype == mx.float32 else x


def _without_gradient(operations):
    def kernel(*args):
        arrays = [x for x in args if x is not None]
        function = mx.custom_function(lambda *arrays: operations(*arrays))
        function.vjp(_no_gradient)
        return function(*arrays)

    return kernel


def _no_gradient(*args):
    raise ValueError("[Primitive::vjp] Not implemented for CustomKernel.")


def _wkv7(*args):
    with patch.object(mx.metal, "is_available", lambda: False):
        return rwkv7.Rwkv7TimeMixing._wkv7(SimpleNamespace(), *args)
