"""The fused matrix-vector product for packed decoding on Metal."""

import functools
import math

import mlx.core as mx

from ...progress import log
from ...quant import polar
from ...quant.lloyd_max import codebook

TILE = 4
INPUTS = ["x", "words", "norms", "centroids", "choice"]

# A SIMD group takes TILE rows of one product. Each of its 32 lanes takes every 32nd run of 32
# codes, which is BITS whole words under one norm, and holds that run's inputs in registers.
# Inputs are only indexed, never aliased: MLX chooses their address space by their size.
SOURCE = """
    constexpr uint RUNS = WIDTH / 32;
    const uint lane = thread_index_in_simdgroup;
    const uint first = thread_position_in_grid.y * TILE;
    const size_t item = thread_position_in_grid.z;
    const size_t base = size_t(choice[item]) * ROWS;

    float sums[TILE] = {0.0f};
    for (uint run = lane; run < RUNS; run += 32) {
        float values[32];
        #pragma clang loop unroll(full)
        for (uint j = 0; j < 32; ++j) values[j] = x[item * WIDTH + run * 32 + j];

        #pragma clang loop unroll(full)
        for (uint r = 0; r < TILE; ++r) {
            const size_t row = base + metal::min(first + r, uint(ROWS - 1));
            uint held[BITS + 1] = {0u};
            #pragma clang loop unroll(full)
            for (uint j = 0; j < BITS; ++j) held[j] = words[(row * RUNS + run) * BITS + j];

            float partial = 0.0f;
            #pragma clang loop unroll(full)
            for (uint j = 0; j < 32; ++j) {
                const uint word = j * BITS / 32, shift = j * BITS % 32;
                uint code = held[word] >> shift;
                if (shift + BITS > 32) code |= held[word + 1] << (32 - shift);
                partial += values[j] * centroids[code & ((1u << BITS) - 1u)];
            }
            sums[r] += partial * float(norms[row * (WIDTH / GROUP) + run / (GROUP / 32)]);
        }
    }
    for (uint r = 0; r < TILE; ++r) {
        const float total = metal::simd_sum(sums[r]) * metal::rsqrt(float(GROUP));
        if (lane == 0 && first + r < ROWS) out[item * ROWS + first + r] = total;
    }
"""

_kernel = mx.fast.metal_kernel("polar_matvec", INPUTS, ["out"], SOURCE)


def matvec(
    x: mx.array, words: mx.array, norms: mx.array, choice: mx.array, group_size: int, bits: int
) -> mx.array:
    """Multiply each rotated float32 input by the matrix chosen for it, giving float32 (v, rows).

    x is (v, n), words ([matrices,] rows, n·bits/32), norms ([matrices,] rows, n/group_size) and
    choice (v,), in uint32.
    """
    (count, width), rows = x.shape, words.shape[-2]
    sizes = {"BITS": bits, "GROUP": group_size, "WIDTH": width, "ROWS": rows, "TILE": TILE}
    return _kernel(
        inputs=[x, words, norms, codebook(bits), choice],
        template=list(sizes.items()),
        grid=(32, math.ceil(rows / TILE), count),
        threadgroup=(32, 2, 1),
        output_shapes=[(count, rows)],
        output_dtypes=[mx.float32],
    )[0]


def usable(group_size: int, bits: int) -> bool:
    """Whether the default device runs the kernel, and gets the right answer with it."""
    return _on_metal() and _agrees(group_size, bits)


def _on_metal() -> bool:
    return mx.default_device() == mx.gpu and mx.metal.is_available()


@functools.cache
def _agrees(group_size: int, bits: int) -> bool:
    # Wide enough for some lanes to take a second run, and with a partial tile of rows.
    width = group_size * (1024 // group_size + 1)
    values = mx.random.normal((3, 2 * TILE + 1, width), key=mx.random.key(0))
    words, norms = polar.quantize(values[:2], group_size, bits)
    x, choice = values[2, :3], mx.array([1, 0, 1], mx.uint32)
    # Not a matmul, which some chips round to TF32.
    expected = (polar.rotated(words, norms, group_size, bits)[choice] * x[:, None]).sum(-1)
    try:
        if mx.allclose(matvec(x, words, norms, choice, group_size, bits), expected, atol=1e-2):
            return True
        problem = "gives wrong results"
    except RuntimeError as error:
        problem = f"does not run ({error})"
    log.warning(
        f"The {bits}-bit Polar kernel {problem}, so decoding takes the slower pure-MLX path."
    )
    return False
