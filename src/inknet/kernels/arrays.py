"""Aligned, zero-padded storage for kernels, and the partitioning of index ranges."""

from itertools import pairwise
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from inknet._utils.typing import Array, FloatArray
from inknet.kernels.jit.runtime import get_misalignment
from inknet.kernels.jit.simd import LANES

CACHE_LINE_FLOATS = 16
_FLOAT_BYTES = 4
_MAX_SHARD_COUNT = 8


def round_up(count: int, multiple: int = LANES) -> int:
    """Round `count` up to a multiple of `multiple`."""
    return -(-count // multiple) * multiple


def allocate_aligned(*shape: int) -> FloatArray:
    """Return contiguous zeros that start on a cache line and are followed by a spare line."""
    size = prod(shape)
    buffer = np.zeros(size + 2 * CACHE_LINE_FLOATS, np.float32)
    start = get_misalignment(buffer, CACHE_LINE_FLOATS * _FLOAT_BYTES) // _FLOAT_BYTES
    return buffer[start : start + size].reshape(shape)


def compute_row_stride(column_count: int) -> int:
    """Return the floats per row: an odd number of cache lines, which avoids conflict misses."""
    if column_count <= CACHE_LINE_FLOATS:
        return round_up(column_count)
    return (-(-column_count // CACHE_LINE_FLOATS) | 1) * CACHE_LINE_FLOATS


def allocate_matrix(*shape: int) -> FloatArray:
    """Return zeros whose last two axes are padded with more zeros to a multiple of LANES.

    Kernels read and write this padding, and so need no code for partial vectors.
    """
    *stack_shape, row_count, column_count = shape
    padded = allocate_aligned(*stack_shape, round_up(row_count), compute_row_stride(column_count))
    return padded[..., :row_count, :column_count]


def copy_to_matrix(values: Array) -> FloatArray:
    """Return a float32 copy of `values` in the layout of `allocate_matrix`."""
    matrix = allocate_matrix(*values.shape)
    matrix[...] = values
    return matrix


def get_flat_view(rows: FloatArray) -> FloatArray:
    """Return a 1-D view of `rows` that includes their padding and one vector after them."""
    size = len(rows) * rows.strides[0] // _FLOAT_BYTES + LANES
    return as_strided(rows, (size,), (_FLOAT_BYTES,))


def split_evenly(count: int, max_slice_count: int, multiple: int = LANES) -> list[slice]:
    """Split `range(count)` into at most `max_slice_count` even slices that start at multiples."""
    unit_count = -(-count // multiple)
    slice_count = min(max_slice_count, unit_count)
    boundaries = [
        min(count, (unit_count * index + slice_count // 2) // slice_count * multiple)
        for index in range(slice_count + 1)
    ]
    return [slice(start, stop) for start, stop in pairwise(boundaries)]


def choose_shard_count(maximum: int) -> int:
    """Round `maximum` down to 1, 2, 4 or 8, which the usual thread counts divide evenly."""
    return 1 << min(_MAX_SHARD_COUNT, max(1, maximum)).bit_length() - 1


def split_into_chunks(indices: slice, chunk_size: int) -> list[slice]:
    """Split `indices` into slices of `chunk_size`; the last may be shorter."""
    starts = range(indices.start, indices.stop, chunk_size)
    return [slice(start, min(start + chunk_size, indices.stop)) for start in starts]
