"""Codes as one little-endian bit stream in uint32 words, which is also MLX's own layout."""

import mlx.core as mx


def pack(codes: mx.array, bits: int) -> mx.array:
    """uint8 codes (..., n), with n a multiple of 32, to uint32 words (..., n·bits/32)."""
    # Eight codes are one uint64. Close the gaps between neighbours, then pairs, then fours.
    words = codes.view(mx.uint64)
    for span in (1, 2, 4):
        lanes = sum((2 ** (8 * span) - 1) << shift for shift in range(0, 64, 16 * span))
        low = words & mx.array(lanes, mx.uint64)
        words = low | ((words ^ low) >> (span * (8 - bits)))
    return words[..., None].view(mx.uint8)[..., :bits].flatten(-2).view(mx.uint32)


def unpack(words: mx.array, bits: int) -> mx.array:
    """The inverse of `pack`, for the widths that MLX has: 2, 3, 4, 5, 6 and 8 bits."""
    ones = mx.ones((*words.shape[:-1], words.shape[-1] // bits))
    return mx.dequantize(words, ones, mx.zeros_like(ones), 32, bits).astype(mx.uint8)
