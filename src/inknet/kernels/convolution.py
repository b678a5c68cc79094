"""Direct convolution as an implicit GEMM, max pooling, and their gradients.

An image is one row of floats in (height, width, depth) order, where `depth` is the channel count
rounded up to whole vectors. Offset tables hold indices into such a row, so the kernels need no
notion of stride, padding or window shape.
"""

from inknet._utils.typing import FloatArray, IntArray
from inknet.kernels.jit.runtime import kernel
from inknet.kernels.jit.simd import (
    LANES,
    REGISTER_COUNT,
    Vector,
    add_outer_product,
    broadcast_tile,
    get_tile_offsets,
    inline,
    load,
    load_scalar,
    load_strided,
    make_wide_zeros,
    map_column_blocks,
    maximum,
    store,
    store_scalar,
    where_less,
    zeros,
)

PANEL_WIDTH = 2 * LANES  # Columns of `b` that one register tile of `implicit_gemm` covers.
TILE_ROWS = 6 if REGISTER_COUNT == 16 else 8
_TAIL_ROWS = 4  # The shortest tile whose accumulators hide the FMA latency.
_ROW_BLOCK = 24 * TILE_ROWS  # Rows of `a` that stay in the cache while every panel uses them.
_PATCH_REGISTERS = 10  # Registers of a filter that the sparse gradient keeps loaded.

STORE, ACCUMULATE, ADD_BIAS, ADD_BIAS_RELU = range(4)  # Epilogues of `implicit_gemm`.


@inline
def _multiply_tile(
    a: FloatArray,
    row_offsets: tuple[int, ...],
    k_offsets: IntArray,
    panel: FloatArray,
    epilogue: int,
    bias: FloatArray,
    out: FloatArray,
    out_offsets: IntArray,
    zero_vector: Vector,
) -> None:
    """Compute one register tile: `len(row_offsets)` rows by the width of `zero_vector`."""
    tile = broadcast_tile(zero_vector, row_offsets)
    for k in range(len(k_offsets)):
        factors = load(panel, (k, 0), zero_vector)
        tile = add_outer_product(tile, a, row_offsets, load_scalar(k_offsets, k), factors)
    for row in range(len(tile)):
        if row < len(out_offsets):
            offset, sums = load_scalar(out_offsets, row), tile[row]
            if epilogue == ACCUMULATE:
                sums += load(out, offset, zero_vector)
            elif epilogue != STORE:
                sums += load(bias, 0, zero_vector)
                if epilogue == ADD_BIAS_RELU:
                    sums = maximum(sums, zero_vector)
            store(out, offset, sums)


@kernel
def implicit_gemm(
    a: FloatArray,
    row_offsets: IntArray,
    k_offsets: IntArray,
    b: FloatArray,
    column_count: int,
    epilogue: int,
    bias: FloatArray,
    out: FloatArray,
    out_offsets: IntArray,
) -> None:
    """Multiply a batch of matrices whose elements are located by offset tables.

    Each sum runs in order of k, so a result does not depend on the other rows of the call.

    Parameters
    ----------
    a : (batch, floats)
        The left matrix is `a[batch, row_offsets[:, None] + k_offsets]`.
    row_offsets : (rows,)
    k_offsets : (k,)
    b : (batch, panels, k, PANEL_WIDTH)
        The right matrix, in panels of columns.
    column_count
        Columns of the result. Whole vectors are written.
    epilogue
        STORE, ACCUMULATE (add to `out`), ADD_BIAS or ADD_BIAS_RELU.
    bias : (column_count,)
        Read only by the last two epilogues.
    out : (batch, panels, floats)
        A row's part of a panel starts at `out[batch, panel, out_offsets[row]]`.
    out_offsets : (rows,)
    """
    last_row = len(row_offsets) - 1
    for batch in range(len(out)):
        left = a[batch]
        for first_row in range(0, last_row + 1, _ROW_BLOCK):
            stop_row = min(first_row + _ROW_BLOCK, last_row + 1)
            for index in range(out.shape[1]):
                panel, target, row = b[batch, index], out[batch, index], first_row
                panel_bias = bias[index * PANEL_WIDTH :]
                is_narrow = column_count - index * PANEL_WIDTH <= LANES
                while row < stop_row:
                    remaining = stop_row - row
                    operands = k_offsets, panel, epilogue, panel_bias, target, out_offsets[row:]
                    if is_narrow:
                        offsets = get_tile_offsets(row_offsets, row, last_row, TILE_ROWS)
                        _multiply_tile(left, offsets, *operands, zeros())
                        row += TILE_ROWS
                    elif remaining <= _TAIL_ROWS or TILE_ROWS < remaining <= 2 * _TAIL_ROWS:
                        tail_offsets = get_tile_offsets(row_offsets, row, last_row, _TAIL_ROWS)
                        _multiply_tile(left, tail_offsets, *operands, make_wide_zeros(2))
                        row += _TAIL_ROWS
                    else:
                        offsets = get_tile_offsets(row_offsets, row, last_row, TILE_ROWS)
                        _multiply_tile(left, offsets, *operands, make_wide_zeros(2))
                        row += TILE_ROWS


@kernel
def max_pool(
    images: FloatArray,
    windows: IntArray,
    slopes: FloatArray,
    out: FloatArray,
    argmax_indices: FloatArray,
) -> None:
    """Take the maximum of each window.

    Parameters
    ----------
    images : (samples, floats)
    windows : (output pixels, window area)
        The offset of each window's pixels.
    slopes : (depth,)
        Read only with `argmax_indices`. A channel with a negative slope takes the minimum, which
        becomes the maximum once it is multiplied by the slope.
    out : (samples, output pixels, depth)
    argmax_indices : like `out`, or empty to skip them
        Receives the flat index into `windows` of each maximum, as a float.
    """
    area = windows.shape[1]
    for sample in range(len(out)):
        image = images[sample]
        for pixel in range(len(windows)):
            for channel in range(0, out.shape[2], LANES):
                best = load(image, load_scalar(windows, (pixel, 0)) + channel)
                if len(argmax_indices):
                    sign = where_less(load(slopes, channel), 0.0, -1.0, 1.0)
                    argmax = index = zeros() + pixel * area
                    best *= sign
                    for member in range(1, area):
                        value = load(image, load_scalar(windows, (pixel, member)) + channel)
                        value, index = value * sign, index + 1.0
                        argmax = where_less(best, value, index, argmax)
                        best = maximum(best, value)
                    best *= sign
                    store(argmax_indices, (sample, pixel, channel), argmax)
                else:
                    for member in range(1, area):
                        value = load(image, load_scalar(windows, (pixel, member)) + channel)
                        best = maximum(best, value)
                store(out, (sample, pixel, channel), best)


@kernel
def max_pool_backward(
    gradient: FloatArray, argmax_indices: FloatArray, windows: IntArray, out: FloatArray
) -> None:
    """Write each window's gradient to its maximum, and zero to its other pixels.

    Parameters
    ----------
    gradient, argmax_indices : (samples, output pixels, depth)
    windows : (output pixels, window area)
        As given to `max_pool`.
    out : (samples, floats)
        The gradient of the pooling's input.
    """
    area = windows.shape[1]
    for sample in range(len(out)):
        for pixel in range(len(windows)):
            for channel in range(0, gradient.shape[2], LANES):
                values = load(gradient, (sample, pixel, channel))
                distance = load(argmax_indices, (sample, pixel, channel)) - pixel * area
                for member in range(area):
                    offset = load_scalar(windows, (pixel, member)) + channel
                    store(out, (sample, offset), where_less(distance * distance, 0.5, values, 0.0))
                    distance -= 1.0


@inline
def _list_nonzero_gradients(
    gradient: FloatArray,
    argmax_indices: FloatArray,
    patch_offsets: IntArray,
    channel: int,
    image_stride: int,
    entry_offsets: IntArray,
    entry_values: FloatArray,
) -> int:
    """List one channel's nonzero gradients and their patches' offsets, and return the count."""
    entry_count = 0
    for sample in range(len(gradient)):
        for pixel in range(gradient.shape[1]):
            value = load_scalar(gradient, (sample, pixel, channel))
            argmax = int(load_scalar(argmax_indices, (sample, pixel, channel)))
            offset = sample * image_stride + load_scalar(patch_offsets, argmax)
            # Branchless compaction: a branch on the value would be unpredictable.
            store_scalar(entry_values, entry_count, value)
            store_scalar(entry_offsets, entry_count, offset)
            entry_count += value != 0
    return entry_count


@inline
def _accumulate_patch_block(
    is_input_gradient: int,
    images: FloatArray,
    start: int,
    register_stride: int,
    entry_offsets: IntArray,
    entry_values: FloatArray,
    entry_count: int,
    filter_segment: FloatArray,
    column: int,
    zero_vector: Vector,
) -> None:
    """Apply every listed gradient to the block of a filter that starts at `column`."""
    start += column // LANES * register_stride
    block = load(filter_segment, column, zero_vector)
    if is_input_gradient:
        for entry in range(entry_count):
            offset = start + load_scalar(entry_offsets, entry)
            product = load_scalar(entry_values, entry) * block
            store(images, offset, load(images, offset, zero_vector) + product)
    else:
        for entry in range(entry_count):
            offset = start + load_scalar(entry_offsets, entry)
            patch = load_strided(images, offset, register_stride, zero_vector)
            block += load_scalar(entry_values, entry) * patch
        store(filter_segment, column, block)


@kernel
def accumulate_pooled_gradient(
    is_input_gradient: int,
    gradient: FloatArray,
    argmax_indices: FloatArray,
    patch_offsets: IntArray,
    filters: FloatArray,
    segments: IntArray,
    images: FloatArray,
    image_stride: int,
    group_size: int,
    entry_offsets: IntArray,
    entry_values: FloatArray,
) -> None:
    """Backpropagate through max pooling and the convolution before it.

    Only each window's maximum has a gradient, and ReLU zeroes many of those, so iterating over
    the nonzero ones costs a fraction of a GEMM.

    Parameters
    ----------
    is_input_gradient
        If true, add `gradient * filter` to each patch of `images`. Otherwise add
        `gradient * patch` to each of `filters`.
    gradient, argmax_indices : (samples, pooled pixels, depth)
    patch_offsets : (pooled pixels * window area,)
        The offset in an image of the patch that each value of `argmax_indices` refers to.
    filters : (channels, floats)
    segments : (segments, 4)
        The parts of a patch: offset in the patch, floats between its registers, length, and
        offset in a filter.
    images : (floats,)
        The convolution's inputs, or their gradient.
    image_stride
        Floats from one sample of `images` to the next.
    group_size
        Samples that are processed together, so that they stay in the cache.
    entry_offsets, entry_values : (group_size * pooled pixels + 1,)
        Scratch.
    """
    for group_index in range((len(gradient) + group_size - 1) // group_size):
        first_sample = group_index * group_size
        group = slice(first_sample, first_sample + group_size)
        for channel in range(len(filters)):
            entry_count = _list_nonzero_gradients(
                gradient[group],
                argmax_indices[group],
                patch_offsets,
                channel,
                image_stride,
                entry_offsets,
                entry_values,
            )
            for segment in range(len(segments)):
                map_column_blocks(
                    segments[segment, 2],
                    _PATCH_REGISTERS,
                    _accumulate_patch_block,
                    is_input_gradient,
                    images,
                    first_sample * image_stride + segments[segment, 0],
                    segments[segment, 1],
                    entry_offsets,
                    entry_values,
                    entry_count,
                    filters[channel, segments[segment, 3] :],
                )


@kernel
def fill_zeros(values: FloatArray) -> None:
    """Set `values`, of shape (rows, columns), to zero in whole vectors."""
    for row in range(len(values)):
        for column in range(0, values.shape[1], LANES):
            store(values, (row, column), zeros())
