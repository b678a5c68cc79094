"""Kernels that load samples into a batch, transform images, and store results.

An image is one row of a matrix: `height` lines of `line_size = width * channel_count` floats,
channels last.
"""

import math

from inknet._utils.typing import Array, FloatArray, IntArray
from inknet.kernels.jit.runtime import kernel
from inknet.kernels.jit.simd import (
    LANES,
    Vector,
    clip,
    floor,
    gather,
    hash_uniform,
    inline,
    load,
    load_scalar,
    make_wide_zeros,
    mask_tail,
    masked_load,
    masked_store,
    prefetch,
    reduce_max,
    reduce_sum,
    store,
    store_scalar,
    where_less,
    zeros,
)

CONTROL_POINT_COUNT = 5  # Per axis of the grid that defines an elastic deformation.
_GRID_SIZE = CONTROL_POINT_COUNT * CONTROL_POINT_COUNT
# Scratch of `augment_images`: the grid's x and y displacements, then the draws for the affine
# transform and the flip, then the x and y displacements of the control columns in one line.
_AFFINE_OFFSET = 2 * _GRID_SIZE
_LINE_OFFSET = _AFFINE_OFFSET + 7
AUGMENT_SCRATCH_SIZE = 80

_CACHE_LINE_BYTES = 64
_LOAD_REGISTERS = 4
_LOAD_FLOATS = _LOAD_REGISTERS * LANES

_MIN_MASS = 1e-6  # Avoids a division by zero for a blank image.
_MIN_VARIANCE = 0.01  # In squared pixels; limits the slant of a single horizontal line.
_MAX_SLANT = 1.0  # 45°


@kernel
def load_rows(
    step: int,
    order: IntArray,
    samples: Array,
    shift: FloatArray,
    scale: FloatArray,
    out: FloatArray,
) -> None:
    """Compute `out = (samples[order[step]] - shift) * scale`.

    step: the step index.
    order: (step_count, row_count), sample indices. One out of range gives a row of zeros.
    samples: (sample_count, feature_count); uint8, float32 or float64, without padding.
    shift, scale: (feature_count,), padded with zeros.
    out: (row_count, feature_count).
    """
    feature_count = out.shape[1]
    tail = feature_count // _LOAD_FLOATS * _LOAD_FLOATS
    zero_vector = make_wide_zeros(_LOAD_REGISTERS)
    next_step = min(step + 1, len(order) - 1)
    for row in range(len(out)):
        sample = load_scalar(order, (step, row))
        if not 0 <= sample < len(samples):
            for column in range(0, feature_count, LANES):
                store(out, (row, column), zeros())
            continue
        next_sample = min(max(0, load_scalar(order, (next_step, row))), len(samples) - 1)
        for column in range(0, tail, _LOAD_FLOATS):
            for offset in range(0, _LOAD_FLOATS, _CACHE_LINE_BYTES // samples.itemsize):
                prefetch(samples, (next_sample, column + offset))
            values = load(samples, (sample, column), zero_vector)
            centered = values - load(shift, column, zero_vector)
            store(out, (row, column), centered * load(scale, column, zero_vector))
        for column in range(tail, feature_count, LANES):
            prefetch(samples, (next_sample, column))
            values = masked_load(samples, (sample, column), feature_count - column)
            centered = values - load(shift, column)
            store(out, (row, column), centered * load(scale, column))
        prefetch(samples, (next_sample, feature_count - 1))


@kernel
def load_rows_float64(
    step: int, order: IntArray, samples: Array, shift: Array, scale: FloatArray, out: FloatArray
) -> None:
    """Compute what `load_rows` does, but subtract a float64 `shift` before rounding to float32.

    step, order, samples, scale, out: as in `load_rows`.
    shift: (feature_count,) float64.
    """
    for row in range(len(out)):
        sample = load_scalar(order, (step, row))
        for column in range(out.shape[1]):
            centered = 0.0
            if 0 <= sample < len(samples):
                centered = load_scalar(samples, (sample, column)) - load_scalar(shift, column)
            store_scalar(out, (row, column), centered * load_scalar(scale, column))


@kernel
def store_rows(step: int, rows: FloatArray, out: FloatArray) -> None:
    """Copy one step's results into the array of all results.

    step: the step index.
    rows: (row_count, column_count); row i goes to `out[step * row_count + i]` if that exists.
    out: (sample_count, column_count), without padding.
    """
    first_row, column_count = step * len(rows), out.shape[1]
    for row in range(min(len(rows), len(out) - first_row)):
        for column in range(0, column_count, LANES):
            values = load(rows, (row, column))
            masked_store(out, (first_row + row, column), values, column_count - column)


@kernel
def store_argmax(step: int, rows: FloatArray, out: IntArray) -> None:
    """Store the index of each row's first maximum.

    step: the step index.
    rows: (row_count, column_count); row i goes to `out[step * row_count + i]`.
    out: (step_count * row_count,).
    """
    for row in range(len(rows)):
        best_column, maximum = 0, load_scalar(rows, (row, 0))
        for column in range(1, rows.shape[1]):
            value = load_scalar(rows, (row, column))
            best_column = column if value > maximum else best_column
            maximum = value if value > maximum else maximum
        store_scalar(out, step * len(rows) + row, best_column)


@inline
def _is_within(value: float, intervals: FloatArray, index: int) -> bool:
    lower, upper = load_scalar(intervals, (index, 0)), load_scalar(intervals, (index, 1))
    return bool((value >= lower) & (value <= upper))


@kernel
def screen_rows(step: int, rows: FloatArray, intervals: FloatArray, out: IntArray) -> None:
    """Store 1 for each row that has a non-finite value or violates `intervals`, and otherwise 0.

    step: the step index.
    rows: (row_count, column_count); row i goes to `out[step * row_count + i]`.
    intervals: (5, 2), closed intervals: those that must contain a row's minimum, maximum and
        first value, then those that must not contain its minimum and maximum.
    out: (step_count * row_count,).
    """
    column_count = rows.shape[1]
    tail = (column_count - 1) // (2 * LANES) * (2 * LANES)
    for row in range(len(rows)):
        first_value = load_scalar(rows, (row, 0))
        minimum = maximum = zeros() + first_value
        even_check = odd_check = zeros()  # Sums of 0 × value, which only finite values keep zero.
        for column in range(0, tail, 2 * LANES):
            even, odd = load(rows, (row, column)), load(rows, (row, column + LANES))
            lower, upper = where_less(even, odd, even, odd), where_less(odd, even, even, odd)
            minimum = where_less(lower, minimum, lower, minimum)
            maximum = where_less(maximum, upper, upper, maximum)
            even_check, odd_check = even_check + even * 0.0, odd_check + odd * 0.0
        for column in range(tail, column_count, LANES):
            values = mask_tail(load(rows, (row, column)), column_count - column, first_value)
            minimum = where_less(values, minimum, values, minimum)
            maximum = where_less(maximum, values, values, maximum)
            even_check += values * 0.0
        low = -reduce_max(0.0 - minimum)
        high = reduce_max(maximum) + reduce_sum(even_check + odd_check)
        is_included = (
            _is_within(low, intervals, 0)
            & _is_within(high, intervals, 1)
            & _is_within(first_value, intervals, 2)
        )
        is_excluded = _is_within(low, intervals, 3) | _is_within(high, intervals, 4)
        store_scalar(out, step * len(rows) + row, 0 if is_included and not is_excluded else 1)


@inline
def _copy_region(
    source: FloatArray,
    source_offset: int,
    source_stride: int,
    out: FloatArray,
    out_offset: int,
    out_stride: int,
    height: int,
    line_size: int,
) -> None:
    """Copy a rectangle between two flat images; see `copy_image_regions`."""
    for y in range(height):
        for x in range(0, line_size, LANES):
            values = masked_load(source, source_offset + y * source_stride + x, line_size - x)
            masked_store(out, out_offset + y * out_stride + x, values, line_size - x)


@kernel
def copy_image_regions(
    source: FloatArray,
    source_offset: int,
    source_stride: int,
    out: FloatArray,
    out_offset: int,
    out_stride: int,
    height: int,
    line_size: int,
) -> None:
    """Copy a rectangle of each image, which adds or removes padding.

    source, out: (image_count, floats per image).
    source_offset, out_offset: the index of the rectangle's first float in an image.
    source_stride, out_stride: the floats from one line of an image to the next.
    height, line_size: the rectangle's number of lines, and its floats per line.
    """
    for row in range(len(out)):
        _copy_region(
            source[row],
            source_offset,
            source_stride,
            out[row],
            out_offset,
            out_stride,
            height,
            line_size,
        )


@kernel
def deskew_images(
    images: FloatArray, height: int, channel_count: int, xs: FloatArray, lines: FloatArray
) -> None:
    """Shear each image horizontally, by at most 45°, so that its x and y are uncorrelated.

    images: (image_count, height * line_size), transformed in place. Zero is the background.
    height, channel_count: the dimensions of an image.
    xs: (line_size,), the pixel column of each float in a line.
    lines: scratch zeros with `height` rows, each a line and `height + 1` pixels on either side.
    """
    line_size, margin = len(xs), (height + 1) * channel_count
    for row in range(len(images)):
        image = images[row]
        m00 = m10 = m01 = m11 = m02 = zeros()  # Raw image moments: mpq = Σ x^p y^q intensity.
        for y in range(height):
            for x in range(0, line_size, LANES):
                values = masked_load(image, y * line_size + x, line_size - x)
                store(lines, (y, margin + x), values)
                intensity = where_less(values, 0.0, 0.0, values)
                m00 += intensity
                m10 += intensity * load(xs, x)
                m01 += intensity * y
                m11 += intensity * load(xs, x) * y
                m02 += intensity * (y * y)
        mass = reduce_sum(m00) + _MIN_MASS
        mean_x, mean_y = reduce_sum(m10) / mass, reduce_sum(m01) / mass
        variance_y = reduce_sum(m02) / mass - mean_y * mean_y
        slant = (reduce_sum(m11) / mass - mean_x * mean_y) / (variance_y + _MIN_VARIANCE)
        if not (abs(slant) > 0 and 0 <= mean_y <= height):  # Also keeps NaN out of the indices.
            continue
        slant = min(_MAX_SLANT, max(-_MAX_SLANT, slant))
        for y in range(height):
            shift = slant * (y - mean_y) + height + 1
            offset, fraction = int(shift) * channel_count, shift - int(shift)
            for x in range(0, line_size, LANES):
                left = load(lines, (y, offset + x))
                right = load(lines, (y, offset + channel_count + x))
                values = left + (right - left) * fraction
                masked_store(image, y * line_size + x, values, line_size - x)


@inline
def _blend_pixels(image: FloatArray, indices: Vector, stride: int, fraction: Vector) -> Vector:
    """Interpolate linearly between `image[indices]` and `image[indices + stride]`."""
    start = gather(image, indices)
    return start + (gather(image[stride:], indices) - start) * fraction


@inline
def _interpolate_grid(y_weights: FloatArray, y: int, scratch: FloatArray, offset: int) -> float:
    """Return the displacement, in line `y`, of the control column that starts at `offset`."""
    displacement = 0.0
    for point in range(CONTROL_POINT_COUNT):
        grid_value = load_scalar(scratch, offset + point * CONTROL_POINT_COUNT)
        displacement += load_scalar(y_weights, (y, point)) * grid_value
    return displacement


@kernel
def augment_images(
    step: int,
    seed: IntArray,
    first_row: int,
    images: FloatArray,
    channel_count: int,
    limits: FloatArray,
    y_weights: FloatArray,
    x_weights: FloatArray,
    coordinates: FloatArray,
    scratch: FloatArray,
    padded: FloatArray,
) -> None:
    """Resample each image, bilinearly, through a random affine and elastic transform.

    step: the step index.
    seed: (1,), the epoch's random seed.
    first_row: the index of `images[0]` in the batch, so that each row has its own transform.
    images: (image_count, height * line_size), transformed in place. Zero is the background.
    channel_count: the floats per pixel.
    limits: (6,), the maximum rotation (radians), zoom, shear, shift (pixels) and elastic
        displacement (pixels), then the probability of a horizontal flip.
    y_weights: (height, CONTROL_POINT_COUNT), each control row's influence on each line.
    x_weights: (CONTROL_POINT_COUNT, line_size), each control column's influence on each float.
    coordinates: (2, line_size), the pixel column and the channel of each float in a line.
    scratch: (AUGMENT_SCRATCH_SIZE,).
    padded: scratch zeros for an image with one more pixel before, and two after, on both axes.
    """
    height, line_size = len(y_weights), coordinates.shape[1]
    stride = line_size + 3 * channel_count
    center_x, center_y = (line_size // channel_count - 1) / 2, (height - 1) / 2
    draws, displacements = scratch[_AFFINE_OFFSET:], scratch[_LINE_OFFSET:]
    for row in range(len(images)):
        image, key = images[row], seed[0] + (step << 32) + ((first_row + row) << 8)
        _copy_region(image, 0, line_size, padded, stride + channel_count, stride, height, line_size)
        for index in range(0, len(scratch), LANES):
            store(scratch, index, 2.0 * hash_uniform(key + index) - 1.0)
        angle, shear = limits[0] * draws[0], limits[2] * draws[1]
        zoom_x, zoom_y = 1 + limits[1] * draws[2], 1 + limits[1] * draws[3]
        # The source of the image's center, in the coordinates of `padded`. Shifts are whole
        # pixels, since interpolation would blur textures that prediction sees sharp.
        origin_x = center_x + 1 + math.floor(limits[3] * draws[4] + 0.5)
        origin_y = center_y + 1 + math.floor(limits[3] * draws[5] + 0.5)
        if draws[6] < 2 * limits[5] - 1:
            zoom_x = -zoom_x
        cosine, sine = math.cos(angle), math.sin(angle)
        for y in range(height):
            line_x = origin_x + (y - center_y) * (shear - sine) * zoom_x
            line_y = origin_y + (y - center_y) * cosine * zoom_y
            for point in range(CONTROL_POINT_COUNT):
                dx = _interpolate_grid(y_weights, y, scratch, point)
                dy = _interpolate_grid(y_weights, y, scratch, _GRID_SIZE + point)
                displacements[point] = limits[4] * dx
                displacements[CONTROL_POINT_COUNT + point] = limits[4] * dy
            for x in range(0, line_size, LANES):
                centered_x = load(coordinates, (0, x)) - center_x
                source_x = line_x + centered_x * (cosine * zoom_x)
                source_y = line_y + centered_x * (sine * zoom_y)
                for point in range(CONTROL_POINT_COUNT):
                    weight = load(x_weights, (point, x))
                    source_x += load_scalar(displacements, point) * weight
                    source_y += load_scalar(displacements, CONTROL_POINT_COUNT + point) * weight
                source_x = clip(source_x, 0.0, 2 * center_x + 2)
                source_y = clip(source_y, 0.0, height + 1)
                left, top = floor(source_x), floor(source_y)
                indices = top * stride + left * channel_count + load(coordinates, (1, x))
                upper = _blend_pixels(padded, indices, channel_count, source_x - left)
                lower = _blend_pixels(padded[stride:], indices, channel_count, source_x - left)
                values = upper + (lower - upper) * (source_y - top)
                masked_store(image, y * line_size + x, values, line_size - x)
