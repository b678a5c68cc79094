"""Online SGD, the book's training rule: one update after every sample.

examples/numpy_network.py has the same arithmetic in NumPy. The kernels share these arguments,
where `width` is that of the widest layer:

    weights: for each layer a (node_count, input_count) matrix.
    biases: (layer_count, width); a layer without a bias keeps zeros.
    options: (layer_count, 2), each layer's ACTIVATION code and whether it HAS_BIAS.
    activations: (layer_count + 1, width); row i is the input of layer i, and row i + 1 its output.
    errors: (layer_count + 1, width), the error of each row of `activations`.
    scaled_deltas: (layer_count, width), learning rate × error × the activation's derivative.
    learning_rate: (1,).
    is_true_gradient: if true, backpropagate error × derivative; otherwise the error alone.
"""

from inknet._utils.typing import Array, FloatArray, IntArray
from inknet.kernels.activations import activate_row, compute_activation_gradient
from inknet.kernels.arrays import CACHE_LINE_FLOATS
from inknet.kernels.jit.runtime import MatrixList, kernel
from inknet.kernels.jit.simd import (
    LANES,
    Vector,
    get_matrix,
    inline,
    load,
    load_scalar,
    map_column_blocks,
    masked_load,
    prefetch,
    prefetch_for_write,
    reduce_sum,
    store,
    store_scalar,
    zeros,
)

ACTIVATION, HAS_BIAS = range(2)  # The columns of `options`.
BLOCK_SIZE = 31  # Samples whose first-layer products are computed together.
# A block has one more row, of ones, so that the Gram matrix also holds each sample's sum.
GRAM_COLUMNS = BLOCK_SIZE + 1
_PREFETCH_DISTANCE = 3  # samples
_BACKWARD_REGISTERS, _CORRECTION_REGISTERS = 4, 8


@inline
def _propagate_forward(
    weights: MatrixList, biases: FloatArray, options: IntArray, activations: FloatArray, start: int
) -> None:
    """Propagate `activations[start]` through the layers from `start` on."""
    for layer in range(start, len(weights)):
        matrix = get_matrix(weights, layer)
        for node in range(0, len(matrix), 4):  # Four independent sums hide the FMA latency.
            a = b = c = d = zeros()
            for column in range(0, matrix.shape[1], LANES):
                inputs = load(activations, (layer, column))
                a += inputs * load(matrix, (node, column))
                b += inputs * load(matrix, (node + 1, column))
                c += inputs * load(matrix, (node + 2, column))
                d += inputs * load(matrix, (node + 3, column))
            for offset, lane_sums in enumerate((a, b, c, d)):
                preactivation = reduce_sum(lane_sums) + load_scalar(biases, (layer, node + offset))
                store_scalar(activations, (layer + 1, node + offset), preactivation)
        activate_row(activations, layer + 1, len(matrix), load_scalar(options, (layer, ACTIVATION)))


@inline
def _compute_output_errors(
    activations: FloatArray, errors: FloatArray, targets: FloatArray, row: int
) -> float:
    """Set the last row of `errors` to `targets[row] - outputs`, and return its sum of squares."""
    last, output_count, squares = len(activations) - 1, targets.shape[1], zeros()
    for node in range(0, output_count, LANES):
        target = masked_load(targets, (row, node), output_count - node)
        error = target - load(activations, (last, node))
        store(errors, (last, node), error)
        squares += error * error
    return reduce_sum(squares)


@inline
def _update_column_block(
    matrix: FloatArray,
    layer: int,
    activations: FloatArray,
    errors: FloatArray,
    scaled_deltas: FloatArray,
    column: int,
    zero_vector: Vector,
) -> None:
    """Backpropagate through one column block of a layer's `matrix`, and update that block."""
    inputs, error = load(activations, (layer, column), zero_vector), zero_vector
    for node in range(len(matrix)):
        block = load(matrix, (node, column), zero_vector)
        error += load_scalar(errors, (layer + 1, node)) * block
        store(matrix, (node, column), block + load_scalar(scaled_deltas, (layer, node)) * inputs)
    store(errors, (layer, column), error)


@inline
def _backpropagate(
    weights: MatrixList,
    biases: FloatArray,
    options: IntArray,
    activations: FloatArray,
    errors: FloatArray,
    scaled_deltas: FloatArray,
    learning_rate: float,
    is_true_gradient: int,
    start: int,
) -> None:
    """Compute every layer's deltas and update its bias; update the matrices from `start` on."""
    for layer in range(len(weights) - 1, -1, -1):
        matrix = get_matrix(weights, layer)
        activation = load_scalar(options, (layer, ACTIVATION))
        has_bias = load_scalar(options, (layer, HAS_BIAS))
        for node in range(0, len(matrix), LANES):
            error, output = load(errors, (layer + 1, node)), load(activations, (layer + 1, node))
            delta = compute_activation_gradient(error, output, activation)
            store(scaled_deltas, (layer, node), learning_rate * delta)
            if has_bias:
                store(biases, (layer, node), load(biases, (layer, node)) + learning_rate * delta)
            if is_true_gradient:
                store(errors, (layer + 1, node), delta)
        if layer >= start:
            map_column_blocks(
                matrix.shape[1],
                _BACKWARD_REGISTERS,
                _update_column_block,
                matrix,
                layer,
                activations,
                errors,
                scaled_deltas,
            )


@kernel
def query(
    weights: MatrixList,
    biases: FloatArray,
    options: IntArray,
    activations: FloatArray,
    status: FloatArray,
) -> None:
    """Propagate `activations[0]` through the network.

    weights, biases, options, activations: see the module's docstring.
    status: (1,), set to zero if the inputs are finite and otherwise to NaN.
    """
    lane_status = zeros()
    for column in range(0, get_matrix(weights, 0).shape[1], LANES):
        lane_status += load(activations, (0, column)) * 0.0
    status[0] = reduce_sum(lane_status)
    _propagate_forward(weights, biases, options, activations, 0)


@kernel
def train_sample(
    weights: MatrixList,
    biases: FloatArray,
    options: IntArray,
    activations: FloatArray,
    errors: FloatArray,
    scaled_deltas: FloatArray,
    learning_rate: FloatArray,
    is_true_gradient: int,
    targets: FloatArray,
    status: FloatArray,
) -> None:
    """Update the network for the sample that `query` has just propagated.

    weights, biases, options, activations, errors, scaled_deltas, learning_rate, is_true_gradient:
        see the module's docstring.
    targets: (1, output_count).
    status: (1,), as `query` left it. If it is or becomes NaN, because an input, a target or an
        output is not finite, nothing is updated.
    """
    status[0] += 0 * _compute_output_errors(activations, errors, targets, 0)
    if status[0] == 0:
        lr = learning_rate[0]
        _backpropagate(
            weights, biases, options, activations, errors, scaled_deltas, lr, is_true_gradient, 0
        )


@inline
def _prefetch_sample(products: FloatArray, block_deltas: FloatArray, sample: int) -> None:
    """Prefetch the rows of `sample` that other cores touched last."""
    for partition in range(1, len(products)):
        for column in range(0, products.shape[2], CACHE_LINE_FLOATS):
            prefetch(products, (partition, sample, column))
    for column in range(0, block_deltas.shape[1], CACHE_LINE_FLOATS):
        prefetch_for_write(block_deltas, (sample, column))


@inline
def _correct_column_block(
    products: FloatArray,
    sample: int,
    block_deltas: FloatArray,
    offset_terms: FloatArray,
    biases: FloatArray,
    activations: FloatArray,
    column: int,
    zero_vector: Vector,
) -> None:
    """Set one column block of `activations[1]` to the first-layer preactivations of `sample`."""
    gram_start = products.shape[2] - GRAM_COLUMNS
    input_sum = load_scalar(products, (0, sample, gram_start + BLOCK_SIZE))
    total = load(offset_terms, (0, column), zero_vector) + load(biases, (0, column), zero_vector)
    total += input_sum * load(offset_terms, (1, column), zero_vector)
    for partition in range(len(products)):
        total += load(products, (partition, sample, column), zero_vector)
    for earlier in range(sample):
        dot_product = load_scalar(products, (0, sample, gram_start + earlier))
        total += dot_product * load(block_deltas, (earlier, column), zero_vector)
    store(activations, (1, column), total)


@kernel
def train_block(
    weights: MatrixList,
    biases: FloatArray,
    options: IntArray,
    activations: FloatArray,
    errors: FloatArray,
    scaled_deltas: FloatArray,
    learning_rate: FloatArray,
    is_true_gradient: int,
    step: int,
    target_order: IntArray,
    targets: FloatArray,
    products: FloatArray,
    input_offset: float,
    offset_terms: FloatArray,
    block_deltas: FloatArray,
    loss: Array,
) -> None:
    """Train on a block of samples in turn, deferring the update of the first matrix W.

    Write an input as x = z + c, where the constant c is `input_offset` and z is sparse. Sample j
    adds d_j x_jᵀ to W, where d_j is its scaled delta. So it adds d_j (z_j · z_i) to W z_i for a
    later sample i, and the Gram matrix of the block gives the same preactivations as updating W
    would. The caller adds Σ d_j z_jᵀ to its copy of W afterwards; `weights[0]` is not used.

    weights, biases, options, activations, errors, scaled_deltas, learning_rate, is_true_gradient:
        see the module's docstring.
    step: the step index.
    target_order: (step_count, BLOCK_SIZE), each sample's row of `targets`. A block ends early at
        a negative entry.
    targets: (target_count, output_count), without padding.
    products: (partition_count, BLOCK_SIZE, columns). Summed over the partitions, row i holds
        W z_i for W before the block, and ends with the GRAM_COLUMNS values z_i · z_j and Σ z_i.
    input_offset: c.
    offset_terms: (2, node_count), updated. Row 0 is W x for z = 0. Row 1 is Σ c d_j, an update
        to every column of W that the caller has not applied.
    block_deltas: (BLOCK_SIZE, node_count), receives each d_j.
    loss: (1,) float64, to which the block's squared error is added.
    """
    (node_count, input_count), c, lr = get_matrix(weights, 0).shape, input_offset, learning_rate[0]
    gram_start, block_loss = products.shape[2] - GRAM_COLUMNS, 0.0
    for sample in range(_PREFETCH_DISTANCE):
        _prefetch_sample(products, block_deltas, sample)
    for sample in range(BLOCK_SIZE):
        target_row = load_scalar(target_order, (step, sample))
        if target_row < 0:
            break  # The remaining z are zeros, so their stale deltas have no effect.
        if sample + _PREFETCH_DISTANCE < BLOCK_SIZE:
            _prefetch_sample(products, block_deltas, sample + _PREFETCH_DISTANCE)
        for partition in range(1, len(products)):
            for column in range(gram_start, products.shape[2], LANES):
                partial = load(products, (partition, sample, column))
                store(products, (0, sample, column), load(products, (0, sample, column)) + partial)
        map_column_blocks(
            node_count,
            _CORRECTION_REGISTERS,
            _correct_column_block,
            products,
            sample,
            block_deltas,
            offset_terms,
            biases,
            activations,
        )
        activate_row(activations, 1, node_count, load_scalar(options, (0, ACTIVATION)))
        _propagate_forward(weights, biases, options, activations, 1)
        block_loss += _compute_output_errors(activations, errors, targets, target_row)
        _backpropagate(
            weights, biases, options, activations, errors, scaled_deltas, lr, is_true_gradient, 1
        )
        input_sum = load_scalar(products, (0, sample, gram_start + BLOCK_SIZE)) + input_count * c
        for node in range(0, node_count, LANES):
            delta = load(scaled_deltas, (0, node))
            store(block_deltas, (sample, node), delta)
            store(offset_terms, (0, node), load(offset_terms, (0, node)) + c * input_sum * delta)
            store(offset_terms, (1, node), load(offset_terms, (1, node)) + c * delta)
    loss[0] += block_loss
