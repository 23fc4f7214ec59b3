"""Decodes RVL, a lossless code for depth images (Wilson, Fast Lossless Depth Image Compression, 2017).

The data is a sequence of variable-length integers. Each run has a count of zero pixels, a count of non-zero pixels,
and for each non-zero pixel its zigzag-encoded difference from the previous one.

It is written by hand because the transport's decoder is C++ that needs ROS, and bags must be readable without ROS.
"""

import numpy as np

from kod_proposals.core.array_types import DepthImage, IntArray
from kod_proposals.core.jit import kernel

NIBBLES_PER_WORD = 8
VALUE_BITS_PER_NIBBLE = 3
VALUE_MASK = 0b0111
CONTINUATION_FLAG = 0b1000
MAX_VALUE_SHIFT = 30  # Prevents an overflow on corrupt data.


def decode_rvl(data: bytes, width: int, height: int) -> DepthImage | None:
    """Decode `data` as a (height, width) uint16 image. Return None if it does not have exactly that many pixels."""
    words = np.frombuffer(data, "<u4", len(data) // 4).astype(np.int64)
    pixels = np.zeros((height, width), np.uint16)
    is_complete = _decode_runs(_decode_integers(words), pixels.ravel())
    return pixels if is_complete else None


@kernel
def _decode_integers(words: IntArray) -> IntArray:
    """Decode the variable-length integers in 32-bit `words`, whose most significant nibble comes first."""
    integers = np.empty(NIBBLES_PER_WORD * len(words), np.int64)
    integer_count = 0
    value = 0
    value_shift = 0
    for word in words:
        for nibble_shift in range(4 * (NIBBLES_PER_WORD - 1), -1, -4):
            nibble = word >> nibble_shift
            value |= (nibble & VALUE_MASK) << min(value_shift, MAX_VALUE_SHIFT)
            value_shift += VALUE_BITS_PER_NIBBLE
            if not nibble & CONTINUATION_FLAG:
                integers[integer_count] = value
                integer_count += 1
                value = 0
                value_shift = 0
    return integers[:integer_count]


@kernel
def _decode_runs(integers: IntArray, pixels: IntArray) -> bool:
    """Write the runs into the flat, zeroed `pixels`, and return whether they fill it exactly."""
    read_index = 0
    write_index = 0
    depth = 0
    while write_index < len(pixels) and read_index + 2 <= len(integers):
        write_index += integers[read_index]
        run_length = integers[read_index + 1]
        read_index += 2
        if write_index + run_length > len(pixels) or read_index + run_length > len(integers):
            return False
        for zigzag in integers[read_index : read_index + run_length]:
            depth += -(zigzag + 1) // 2 if zigzag & 1 else zigzag // 2
            pixels[write_index] = depth
            write_index += 1
        read_index += run_length
    return write_index == len(pixels)
