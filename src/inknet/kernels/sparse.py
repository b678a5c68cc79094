"""Kernels that encode table rows as sparse inputs, and for a dense layer on such inputs.

Sparse rows are in CSR format: row r has `values[offsets[r] : offsets[r + 1]]`, at those `indices`.
"""

import math

from inknet._utils.typing import Array, FloatArray, IntArray
from inknet.kernels.arrays import CACHE_LINE_FLOATS
from inknet.kernels.jit.runtime import kernel
from inknet.kernels.jit.simd import (
    LANES,
    Vector,
    inline,
    load,
    load_scalar,
    map_column_blocks,
    prefetch,
    reduce_sum,
    store,
    store_scalar,
    zeros,
)

# The fields of a table column's row in `layout`. An input index is -1 if there is no such input.
LINEAR_INPUT, MISSING_INPUT, HAT_INPUT, FIRST_ITEM, ITEM_COUNT = range(5)
CLIP_LIMIT = 3.0  # The asymptote of a standardized value.
MAX_STANDARD_SCORE = 1e6  # Its square does not overflow float32.

_MAX_REGISTERS = 8
_VARIANCE_DECAY = 0.99
_MIN_VARIANCE = 1e-16
_DENORMAL_GUARD = 1e-15  # Its square is a normal number too.


@inline
def _append_value(indices: Array, values: FloatArray, count: int, index: int, value: float) -> int:
    """Store a nonzero `value` as element `count`, and return the new element count."""
    store_scalar(indices, count, index)
    store_scalar(values, count, value)
    return count + (value != 0)


@inline
def _interpolate_position(knots: Array, first: int, count: int, value: float) -> float:
    """Return the fractional index of `value` among `count` increasing knots from `first` on."""
    low, length = first, count - 1
    while length > 1:
        half = length >> 1
        low += half * (load_scalar(knots, low + half) <= value)
        length -= half
    left = load_scalar(knots, low)
    fraction: float = (value - left) / (load_scalar(knots, low + 1) - left)
    return low - first + min(1.0, max(0.0, fraction))


@kernel
def encode_rows(
    samples: Array,
    shift: Array,
    scale: FloatArray,
    layout: IntArray,
    knots: Array,
    category_inputs: IntArray,
    offsets: IntArray,
    indices: Array,
    values: FloatArray,
) -> None:
    """Encode table rows as `nn.encoding.TableEncoding` defines.

    samples: (row_count, column_count); numbers, category codes, or NaN for a missing cell.
    shift, scale: (column_count,), which standardize the numbers.
    layout: (column_count, 5). A column's items are its knots if it has a
        LINEAR_INPUT, and otherwise its categories.
    knots: float64, increasing within each column.
    category_inputs: each category's input index.
    offsets, indices, values: receive the sparse rows. The last two need one spare element.
    """
    count = 0
    for row in range(len(samples)):
        store_scalar(offsets, row, count)
        for column in range(len(layout)):
            cell = load_scalar(samples, (row, column))
            linear_input = load_scalar(layout, (column, LINEAR_INPUT))
            first = load_scalar(layout, (column, FIRST_ITEM))
            item_count = load_scalar(layout, (column, ITEM_COUNT))
            if linear_input >= 0 and not math.isnan(cell):
                score = (cell - load_scalar(shift, column)) * load_scalar(scale, column)
                score = min(MAX_STANDARD_SCORE, max(-MAX_STANDARD_SCORE, score))
                score /= math.sqrt(1 + score * score * (1 / CLIP_LIMIT**2))
                count = _append_value(indices, values, count, linear_input, score)
                if item_count:
                    position = _interpolate_position(knots, first, item_count, cell)
                    knot = int(position)
                    index = load_scalar(layout, (column, HAT_INPUT)) + knot
                    count = _append_value(indices, values, count, index, 1 - (position - knot))
                    count = _append_value(indices, values, count, index + 1, position - knot)
            else:
                index = load_scalar(layout, (column, MISSING_INPUT))
                if 0 <= cell < item_count:
                    index = load_scalar(category_inputs, first + int(cell))
                count = _append_value(indices, values, count, index, 1.0 if index >= 0 else 0.0)
    store_scalar(offsets, len(samples), count)


@inline
def _load_index(indices: Array, element: int) -> int:
    """Return an int32 element, widened to int64 by the addition."""
    index: int = load_scalar(indices, element) + 0
    return index


@inline
def _get_row_range(step: int, row: int, order: IntArray, offsets: IntArray) -> tuple[int, int]:
    """Return the element range of sample `order[step, row]`, which is empty if there is none."""
    sample = load_scalar(order, (step, row))
    if not 0 <= sample < len(offsets) - 1:
        return 0, 0
    return load_scalar(offsets, sample), load_scalar(offsets, sample + 1)


@kernel
def densify_rows(
    step: int,
    order: IntArray,
    offsets: IntArray,
    indices: Array,
    values: FloatArray,
    first_column: int,
    out: FloatArray,
) -> None:
    """Compute `out = rows[order[step], first_column : first_column + out.shape[1]]`.

    step: the step index.
    order: (step_count, row_count), sample indices. One out of range gives a row of zeros.
    offsets, indices, values: the sparse rows of all samples.
    first_column: the input index of `out[:, 0]`.
    out: (row_count, column_count).
    """
    for row in range(len(out)):
        for column in range(0, out.shape[1], LANES):
            store(out, (row, column), zeros())
        start, stop = _get_row_range(step, row, order, offsets)
        for element in range(start, stop):
            column = _load_index(indices, element) - first_column
            if 0 <= column < out.shape[1]:
                store_scalar(out, (row, column), load_scalar(values, element))


@inline
def _multiply_block(
    step: int,
    order: IntArray,
    offsets: IntArray,
    indices: Array,
    values: FloatArray,
    weights: FloatArray,
    out: FloatArray,
    column: int,
    zero_vector: Vector,
) -> None:
    next_step = min(step + 1, len(order) - 1)
    for row in range(len(out)):
        start, stop = _get_row_range(next_step, row, order, offsets)
        for element in range(start, stop, CACHE_LINE_FLOATS):
            prefetch(indices, element)
            prefetch(values, element)
        start, stop = _get_row_range(step, row, order, offsets)
        sums = zero_vector
        for element in range(start, stop):
            weight_row = load(weights, (_load_index(indices, element), column), zero_vector)
            sums += load_scalar(values, element) * weight_row
        store(out, (row, column), sums)


@kernel
def multiply_sparse_rows(
    step: int,
    order: IntArray,
    offsets: IntArray,
    indices: Array,
    values: FloatArray,
    weights: FloatArray,
    out: FloatArray,
) -> None:
    """Compute `out = rows[order[step]] @ weights`.

    step, order, offsets, indices, values: as in `densify_rows`.
    weights: (input_count, node_count).
    out: (row_count, node_count).
    """
    map_column_blocks(
        out.shape[1],
        _MAX_REGISTERS,
        _multiply_block,
        step,
        order,
        offsets,
        indices,
        values,
        weights,
        out,
    )


@inline
def _accumulate_block(
    step: int,
    order: IntArray,
    offsets: IntArray,
    indices: Array,
    values: FloatArray,
    gradient: FloatArray,
    sums: FloatArray,
    is_active: IntArray,
    active_inputs: IntArray,
    column: int,
    zero_vector: Vector,
) -> None:
    count = load_scalar(active_inputs, 0)
    for row in range(len(gradient)):
        start, stop = _get_row_range(step, row, order, offsets)
        row_gradient = load(gradient, (row, column), zero_vector)
        for element in range(start, stop):
            index = _load_index(indices, element)
            previous = load(sums, (index, column), zero_vector)
            store(sums, (index, column), previous + load_scalar(values, element) * row_gradient)
            store_scalar(active_inputs, count + 1, index)
            count += 1 - load_scalar(is_active, index)
            store_scalar(is_active, index, 1)
    store_scalar(active_inputs, 0, count)


@kernel
def accumulate_sparse_gradient(
    step: int,
    order: IntArray,
    offsets: IntArray,
    indices: Array,
    values: FloatArray,
    gradient: FloatArray,
    sums: FloatArray,
    is_active: IntArray,
    active_inputs: IntArray,
) -> None:
    """Compute `sums += rows[order[step]].T @ gradient`, and list the rows of `sums` that change.

    step, order, offsets, indices, values: as in `densify_rows`.
    gradient: (row_count, node_count), that of the layer's preactivations.
    sums: (input_count, node_count).
    is_active: (input_count,), 1 for each listed input and otherwise 0.
    active_inputs: (input_count + 2,); the length of the list, and then the list.
    """
    map_column_blocks(
        gradient.shape[1],
        _MAX_REGISTERS,
        _accumulate_block,
        step,
        order,
        offsets,
        indices,
        values,
        gradient,
        sums,
        is_active,
        active_inputs,
    )


@kernel
def apply_rowwise_rmsprop(
    step: int,
    learning_rates: FloatArray,
    rate_multipliers: FloatArray,
    weight_decay: float,
    momentum: float,
    sgd_scale: float,
    is_active: IntArray,
    active_inputs: IntArray,
    weights: FloatArray,
    velocity: FloatArray,
    variances: FloatArray,
) -> None:
    """Update the active inputs' weights by RMSprop with one variance per row, and clear the list.

    Inactive rows are not visited, so a step's cost is independent of the number of inputs.

    step: the step index within the epoch.
    learning_rates: (step_count,), the rate at each step.
    rate_multipliers: (input_count,), each row's multiple of that rate.
    weight_decay: the decoupled decay coefficient.
    momentum: the factor by which a row's velocity decays after its update.
    sgd_scale: if nonzero, it replaces the division by the root mean square, which gives SGD.
    is_active, active_inputs: as in `accumulate_sparse_gradient`.
    weights: (input_count, node_count), updated in place.
    velocity: (input_count, node_count), to which this step's gradient has been added.
    variances: (input_count, 2); the decayed sums of each row's mean square velocity and of 1.
    """
    node_count = weights.shape[1]
    for position in range(load_scalar(active_inputs, 0)):
        row, squares = load_scalar(active_inputs, position + 1), zeros()
        for column in range(0, node_count, LANES):
            v = load(velocity, (row, column)) + _DENORMAL_GUARD
            squares += v * v
        total = _VARIANCE_DECAY * load_scalar(variances, (row, 0)) + reduce_sum(squares)
        count = _VARIANCE_DECAY * load_scalar(variances, (row, 1)) + 1
        store_scalar(variances, (row, 0), total)
        store_scalar(variances, (row, 1), count)
        lr = load_scalar(learning_rates, step) * load_scalar(rate_multipliers, row)
        step_size = lr / math.sqrt(total / (count * node_count) + _MIN_VARIANCE)
        step_size = lr * sgd_scale if sgd_scale else step_size
        decay_factor = 1 - lr * weight_decay
        for column in range(0, node_count, LANES):
            index = row, column
            v = load(velocity, index)
            store(weights, index, decay_factor * load(weights, index) - step_size * v)
            store(velocity, index, (momentum * v + _DENORMAL_GUARD) - _DENORMAL_GUARD)
        store_scalar(is_active, row, 0)
    store_scalar(active_inputs, 0, 0)


@kernel
def scale_sample_rows(step: int, order: IntArray, factors: FloatArray, rows: FloatArray) -> None:
    """Compute `rows *= factors[order[step], None]`.

    step, order: as in `densify_rows`.
    factors: (sample_count,).
    rows: (row_count, column_count).
    """
    for row in range(len(rows)):
        factor = load_scalar(factors, max(0, load_scalar(order, (step, row))))
        for column in range(0, rows.shape[1], LANES):
            store(rows, (row, column), factor * load(rows, (row, column)))


@kernel
def blend_matrices(source: FloatArray, fraction: FloatArray, out: FloatArray) -> None:
    """Compute `out = (1 - fraction) * out + fraction * source`.

    source, out: (row_count, column_count).
    fraction: (1,).
    """
    new, old = load_scalar(fraction, 0), 1 - load_scalar(fraction, 0)
    for row in range(len(out)):
        for column in range(0, out.shape[1], LANES):
            index = row, column
            store(out, index, old * load(out, index) + new * load(source, index))
