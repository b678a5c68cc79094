"""Kernels for what follows a layer's matrix product: bias, activation, dropout and the loss.

Matrices have the layout of `arrays.allocate_matrix`, and their padding stays zero.
"""

import math

from inknet._utils.typing import Array, FloatArray, IntArray
from inknet.kernels.jit.runtime import kernel
from inknet.kernels.jit.simd import (
    LANES,
    Vector,
    exp,
    get_lane_indices,
    hash_uniform,
    inline,
    load,
    make_wide_zeros,
    mask_tail,
    reduce_max,
    reduce_sum,
    store,
    where_less,
    zeros,
)

LINEAR, RELU, SIGMOID, TANH = range(4)  # The indices of `nn.layers.ACTIVATIONS`.
_INTERLEAVED_REGISTERS = 4  # Independent evaluations of `exp` hide its latency.
_INTERLEAVED_FLOATS = _INTERLEAVED_REGISTERS * LANES


@inline
def sigmoid(x: Vector) -> Vector:
    """Return the logistic function of `x`."""
    return 1.0 / (1.0 + exp(0.0 - x))


@inline
def activate(x: Vector, activation: int) -> Vector:
    """Apply LINEAR, RELU, SIGMOID or TANH to `x`."""
    if activation == RELU:
        return where_less(x, 0.0, 0.0, x)
    if activation == SIGMOID:
        return sigmoid(x)
    if activation == TANH:
        return 2.0 * sigmoid(x + x) - 1.0
    return x


@inline
def activate_row(values: FloatArray, row: int, count: int, activation: int) -> None:
    """Apply an activation to `values[row, :count]` in place, and zero the padding after it."""
    start, zero_vector = 0, make_wide_zeros(_INTERLEAVED_REGISTERS)
    while start + _INTERLEAVED_FLOATS <= count:
        store(values, (row, start), activate(load(values, (row, start), zero_vector), activation))
        start += _INTERLEAVED_FLOATS
    for column in range(start, count, LANES):
        output = activate(load(values, (row, column)), activation)
        store(values, (row, column), mask_tail(output, count - column))


@inline
def compute_activation_gradient(gradient: Vector, output: Vector, activation: int) -> Vector:
    """Return the gradient of the activation's input, given its `output` and output `gradient`."""
    if activation == RELU:
        return where_less(0.0, output, gradient, 0.0)
    if activation == SIGMOID:
        return gradient * output * (1.0 - output)
    if activation == TANH:
        return gradient * (1.0 - output * output)
    return gradient


@kernel
def apply_bias_activation(
    partial_sums: FloatArray, bias: FloatArray, activation: int, out: FloatArray
) -> None:
    """Compute `out = activate(partial_sums.sum(axis=0) + bias)`.

    partial_sums: (partition_count, row_count, node_count).
    bias: (1, node_count).
    activation: LINEAR, RELU, SIGMOID or TANH.
    out: (row_count, node_count).
    """
    node_count = out.shape[1]
    for row in range(len(out)):
        for column in range(0, node_count, LANES):
            store(
                out, (row, column), load(bias, (0, column)) + load(partial_sums, (0, row, column))
            )
        for partition in range(1, len(partial_sums)):
            for column in range(0, node_count, LANES):
                partial = load(partial_sums, (partition, row, column))
                store(out, (row, column), load(out, (row, column)) + partial)
        activate_row(out, row, node_count, activation)


@kernel
def activation_backward(outputs: FloatArray, activation: int, gradient: FloatArray) -> None:
    """Backpropagate through an activation, in place.

    outputs: (row_count, node_count), the activation's outputs.
    activation: LINEAR, RELU, SIGMOID or TANH.
    gradient: (row_count, node_count); that of the outputs, replaced by that of the inputs.
    """
    for row in range(len(outputs)):
        for column in range(0, outputs.shape[1], LANES):
            index = row, column
            output_gradient, output = load(gradient, index), load(outputs, index)
            store(gradient, index, compute_activation_gradient(output_gradient, output, activation))


@kernel
def apply_dropout(
    step: int, seed: IntArray, first_key: int, rate: float, values: FloatArray, out: FloatArray
) -> None:
    """Apply inverted dropout. Equal `step`, `seed` and `first_key` give the same mask.

    step: the step index.
    seed: (1,), the epoch's random seed.
    first_key: the hash key of `values[0, 0]`, unique among layers and rows of the batch.
    rate: the probability that a value is zeroed; the others are divided by `1 - rate`.
    values, out: (row_count, column_count); they may be the same array.
    """
    column_count = values.shape[1]
    for row in range(len(values)):
        for column in range(0, column_count, LANES):
            key = seed[0] + (step << 32) + first_key + row * column_count + column
            scaled = load(values, (row, column)) * (1 / (1 - rate))
            store(out, (row, column), where_less(hash_uniform(key), rate, 0.0, scaled))


@inline
def _normalize_row(row: FloatArray) -> float:
    """Scale `row` to a sum of 1, and return its previous sum."""
    lane_sums = zeros()
    for column in range(0, len(row), LANES):
        lane_sums += load(row, column)
    total = reduce_sum(lane_sums)
    for column in range(0, len(row), LANES):
        store(row, column, load(row, column) / total)
    return total


@inline
def _softmax(logits: FloatArray, out: FloatArray) -> tuple[float, float]:
    """Write the softmax of `logits` to `out`; return their maximum m and `sum(exp(logits - m))`."""
    count, lane_maxima = len(logits), zeros() - math.inf
    for column in range(0, count, LANES):
        values = mask_tail(load(logits, column), count - column, -math.inf)
        lane_maxima = where_less(lane_maxima, values, values, lane_maxima)
    maximum = reduce_max(lane_maxima)
    for column in range(0, count, LANES):
        store(out, column, mask_tail(exp(load(logits, column) - maximum), count - column))
    return maximum, _normalize_row(out)


@kernel
def compute_probabilities(outputs: FloatArray, are_logits: int, out: FloatArray) -> None:
    """Convert each row of a network's outputs to class probabilities.

    outputs, out: (row_count, class_count).
    are_logits: if true, take the softmax; otherwise divide (sigmoid) outputs by their sum.
    """
    for row in range(len(out)):
        if are_logits:
            _softmax(outputs[row], out[row])
        else:
            for column in range(0, out.shape[1], LANES):
                store(out, (row, column), load(outputs, (row, column)))
            _normalize_row(out[row])


@kernel
def cross_entropy(
    step: int,
    order: IntArray,
    labels: IntArray,
    class_weights: FloatArray,
    smoothing: float,
    prior: FloatArray,
    logits: FloatArray,
    gradient: FloatArray,
    loss: Array,
) -> None:
    """Compute the weighted softmax cross-entropy of a batch, and its gradient.

    step: the step index.
    order: (step_count, row_count), each row's sample index, or -1 for an empty row.
    labels: (sample_count,), class indices.
    class_weights: (class_count,), the loss weight of a sample of each class.
    smoothing: the fraction of the target that is distributed as `prior`.
    prior: (1, class_count), class probabilities.
    logits: (row_count, class_count).
    gradient: (row_count, class_count), receives the gradient of the summed loss.
    loss: (1,) float64, to which the summed loss is added.
    """
    class_count, batch_loss = logits.shape[1], 0.0
    for row in range(len(logits)):
        sample = order[step, row]
        label = labels[max(sample, 0)]
        weight = class_weights[label] if sample >= 0 else 0.0
        maximum, exponential_sum = _softmax(logits[row], gradient[row])
        target_logits = zeros()
        for column in range(0, class_count, LANES):
            distance = get_lane_indices() + (column - label)
            one_hot = where_less(distance * distance, 0.5, 1 - smoothing, 0.0)
            target = one_hot + smoothing * load(prior, (0, column))
            target_logits += target * load(logits, (row, column))
            store(gradient, (row, column), weight * (load(gradient, (row, column)) - target))
        batch_loss += weight * (maximum + math.log(exponential_sum) - reduce_sum(target_logits))
    loss[0] += batch_loss
