"""Packed decoding on Metal: one launch scales and rotates the input, and one multiplies."""

import functools
import math

import mlx.core as mx

from ...progress import log
from ...quant import hadamard, polar, trellis
from ...quant.packing import pack

TILE = 4

# Inputs are only indexed, never aliased: MLX chooses their address space by their size.

# A block's rotation is `outer` ⊗ H₃₂. A SIMD group makes one run of 32 outputs: each lane sums
# over the block's runs, and five butterflies across the lanes apply H₃₂.
ROTATE_INPUTS = ["x", "scales", "outer"]
ROTATE = """
    constexpr uint RUNS = GROUP / 32;
    const uint lane = thread_index_in_simdgroup;
    const uint run = thread_position_in_grid.y;
    const size_t start = size_t(thread_position_in_grid.z) * WIDTH;

    float value = 0.0f;
    for (uint other = 0; other < RUNS; ++other) {
        const uint column = (run / RUNS * RUNS + other) * 32 + lane;
        const float scale = SCALED ? float(scales[column]) : 1.0f;
        value += outer[run % RUNS * RUNS + other] * float(x[start + column]) / scale;
    }
    for (ushort span = 1; span < 32; span *= 2) {
        const float partner = metal::simd_shuffle_xor(value, span);
        value = (lane & span) ? partner - value : partner + value;
    }
    out[start + run * 32 + lane] = value * metal::rsqrt(32.0f);
"""

# A SIMD group takes TILE rows of one product. Each of its 32 lanes takes every 32nd run of 32
# codes, which is BITS whole words under one norm, and holds that run's inputs in registers. The
# first windows of a run reach back into the last word of the run before it in its ring.
MATVEC_INPUTS = ["x", "words", "norms", "table", "choice", "bias"]
MATVEC = """
    constexpr uint RUNS = WIDTH / 32;
    const uint lane = thread_index_in_simdgroup;
    const uint first = thread_position_in_grid.y * TILE;
    const size_t item = thread_position_in_grid.z;
    const size_t base = CHOSEN ? size_t(choice[item]) * ROWS : 0;

    float sums[TILE] = {0.0f};
    for (uint run = lane; run < RUNS; run += 32) {
        float values[32];
        #pragma clang loop unroll(full)
        for (uint j = 0; j < 32; ++j) values[j] = x[item / REPEAT * WIDTH + run * 32 + j];

        #pragma clang loop unroll(full)
        for (uint r = 0; r < TILE; ++r) {
            const size_t row = base + metal::min(first + r, uint(ROWS - 1));
            const uint before = RING == 64 ? run ^ 1u : run;
            uint held[BITS + 2] = {0u};
            if (WINDOW > BITS) held[0] = words[(row * RUNS + before) * BITS + BITS - 1];
            #pragma clang loop unroll(full)
            for (uint j = 0; j < BITS; ++j) held[j + 1] = words[(row * RUNS + run) * BITS + j];

            float partial = 0.0f;
            #pragma clang loop unroll(full)
            for (uint j = 0; j < 32; ++j) {
                const uint bit = 32 + (j + 1) * BITS - WINDOW, word = bit / 32, shift = bit % 32;
                uint window = held[word] >> shift;
                if (shift + WINDOW > 32) window |= held[word + 1] << (32 - shift);
                partial += values[j] * table[window & ((1u << WINDOW) - 1u)];
            }
            sums[r] += partial * float(norms[row * (WIDTH / GROUP) + run / (GROUP / 32)]);
        }
    }
    for (uint r = 0; r < TILE; ++r) {
        const float total = metal::simd_sum(sums[r]) * metal::rsqrt(float(GROUP));
        if (lane == 0 && first + r < ROWS) {
            const float offset = BIASED ? float(bias[base + first + r]) : 0.0f;
            out[item * ROWS + first + r] = T(total + offset);
        }
    }
"""

_rotate = mx.fast.metal_kernel("polar_rotate", ROTATE_INPUTS, ["out"], ROTATE)
_matvec = mx.fast.metal_kernel("polar_matvec", MATVEC_INPUTS, ["out"], MATVEC)


def rotate(x: mx.array, scales: mx.array | None, group_size: int) -> mx.array:
    """`hadamard.rotate(x / scales, group_size)`, in float32."""
    width, outer = x.shape[-1], _outer(group_size // 32)
    return _rotate(
        inputs=[x, outer if scales is None else scales, outer],
        template=[("GROUP", group_size), ("WIDTH", width), ("SCALED", scales is not None)],
        grid=(32, width // 32, x.size // width),
        threadgroup=(32, 1, 1),
        output_shapes=[x.shape],
        output_dtypes=[mx.float32],
    )[0]


def matvec(
    x: mx.array,
    words: mx.array,
    norms: mx.array,
    table: mx.array,
    choice: mx.array | None,
    bias: mx.array | None,
    dtype: mx.Dtype,
) -> mx.array:
    """Rotated inputs (..., m, n) times the matrices that `choice` (...) picks: (..., m, rows).

    words are ([matrices,] rows, n·bits/32), norms ([matrices,] rows, n/group_size), and bias
    ([matrices,] rows).
    """
    width, rows, batch = x.shape[-1], words.shape[-2], x.shape[:-1]
    if choice is not None:
        batch = mx.broadcast_shapes(batch, (*choice.shape, 1))
        choice = mx.broadcast_to(choice[..., None], batch)
        # A token's experts follow one another and read one input, which then needs no copy.
        if x.shape[:-1] != (*batch[:-2], 1, 1):
            x = mx.broadcast_to(x, (*batch, width))
    count, group_size = math.prod(batch), width // norms.shape[-1]
    sizes = {"BITS": words.shape[-1] * 32 // width, "WINDOW": table.size.bit_length() - 1}
    sizes |= {"RING": trellis.ring_size(group_size), "GROUP": group_size, "WIDTH": width}
    sizes |= {"ROWS": rows, "TILE": TILE, "REPEAT": count * width // x.size}
    given = {"CHOSEN": choice is not None, "BIASED": bias is not None}
    return _matvec(
        inputs=[x, words, norms, table, *(words if v is None else v for v in (choice, bias))],
        template=[*sizes.items(), *given.items(), ("T", dtype)],
        grid=(32, math.ceil(rows / TILE), count),
        threadgroup=(32, 2, 1),
        output_shapes=[(*batch, rows)],
        output_dtypes=[dtype],
    )[0]


def usable(group_size: int, bits: int, entries: int) -> bool:
    """Whether the default device runs the kernels rightly, for a table of so many entries."""
    return _on_metal() and _agrees(group_size, bits, entries)


def _on_metal() -> bool:
    return mx.default_device() == mx.gpu and mx.metal.is_available()


@functools.cache
def _outer(runs: int) -> mx.array:
    return hadamard.rotate(mx.eye(runs), runs)


@functools.cache
def _agrees(group_size: int, bits: int, entries: int) -> bool:
    # Wide enough for some lanes to take a second run, and with a partial tile of rows.
    width, key = group_size * (1024 // group_size + 1), mx.random.key(0)
    codes = mx.random.randint(0, 2**bits, (2, 2 * TILE + 1, width), mx.uint8, key)
    words, norms = pack(codes, bits), codes[..., ::group_size].astype(mx.float16) / 2**bits + 1
    x, table = (mx.random.normal(shape, key=key) for shape in [(3, 1, width), (entries,)])
    choice, scales = mx.array([1, 0, 1], mx.uint32), mx.linspace(1, 2, width).astype(mx.float16)
    # Not a matmul, which some chips round to TF32.
    weight = polar.rotated(words, norms, group_size, bits, table)[choice]
    expected = (weight * hadamard.rotate(x / scales, group_size)).sum(-1)[:, None]
    try:
        found = matvec(rotate(x, scales, group_size), words, norms, table, choice, None, x.dtype)
        if mx.allclose(found, expected, atol=2e-2):
            return True
        problem = "gives wrong results"
    except RuntimeError as error:
        problem = f"does not run ({error})"
    log.warning(
        f"The {bits}-bit Polar kernel {problem}, so decoding takes the slower pure-MLX path."
    )
    return False
