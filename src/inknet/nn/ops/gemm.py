"""Views and offset tables for the `implicit_gemm` kernel."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from inknet._utils.typing import FloatArray, IntArray
from inknet.kernels.convolution import PANEL_WIDTH, STORE, implicit_gemm
from inknet.kernels.jit.runtime import KernelCall

_NO_BIAS = np.zeros(0, np.float32)


def make_offsets(count: int, stride: int = 1) -> IntArray:
    """Return the table `[0, stride, 2 * stride, ...]` of length `count`."""
    return np.arange(count, dtype=np.int64) * stride


def count_panels(column_count: int) -> int:
    """Return the number of PANEL_WIDTH-column panels that cover `column_count` columns."""
    return -(-column_count // PANEL_WIDTH)


def view_as_panels(matrices: FloatArray) -> FloatArray:
    """View (batch, k, columns) as the kernel's `b`: (batch, panels, k, PANEL_WIDTH)."""
    batch_count, k, column_count = matrices.shape
    (batch_stride, k_stride, _), item_size = matrices.strides, matrices.itemsize
    return as_strided(
        matrices,
        (batch_count, count_panels(column_count), k, PANEL_WIDTH),
        (batch_stride, PANEL_WIDTH * item_size, k_stride, item_size),
    )


def view_as_rows(arrays: FloatArray) -> FloatArray:
    """View (batch, ...) as (batch, floats), where a row spans an item's memory, gaps included."""
    extents = zip(arrays.shape[1:], arrays.strides[1:], strict=True)
    float_count = 1 + sum((size - 1) * stride for size, stride in extents) // arrays.itemsize
    return as_strided(arrays, (len(arrays), float_count), (arrays.strides[0], arrays.itemsize))


def view_as_output(arrays: FloatArray, column_count: int) -> FloatArray:
    """View (batch, ...) as the kernel's `out`, for results whose columns are adjacent."""
    rows = view_as_rows(arrays)
    return as_strided(
        rows,
        (len(rows), count_panels(column_count), rows.shape[1]),
        (rows.strides[0], PANEL_WIDTH * rows.itemsize, rows.itemsize),
    )


def get_stride(array: FloatArray, axis: int) -> int:
    """Return the stride of `axis` in floats."""
    return int(array.strides[axis]) // array.itemsize


def bind_gemm(
    a: FloatArray,
    row_offsets: IntArray,
    k_offsets: IntArray,
    b: FloatArray,
    column_count: int,
    out: FloatArray,
    out_offsets: IntArray,
    epilogue: int = STORE,
    bias: FloatArray = _NO_BIAS,
) -> KernelCall:
    """Bind `implicit_gemm`, broadcasting any of `a`, `b` and `out` whose batch axis has size 1."""
    batch_count = max(len(a), len(b), len(out))
    a, b, out = (
        x
        if len(x) == batch_count
        else as_strided(x, (batch_count, *x.shape[1:]), (0, *x.strides[1:]))
        for x in (a, b, out)
    )
    return implicit_gemm(
        a, row_offsets, k_offsets, b, column_count, epilogue, bias, out, out_offsets
    )
