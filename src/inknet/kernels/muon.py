"""Muon: momentum whose update is orthogonalized by Newton-Schulz iteration.

Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024. The update is
scaled as in Liu et al., "Muon is Scalable for LLM Training", 2025, so that AdamW's learning rate
and weight decay suit it too.

    v = momentum v + g
    X = g + momentum v
    w = w - lr (0.2 √max(rows, columns) orthogonalize(X) + weight_decay w)

An iteration is X ← X P, with P = a I + b A + c A² and the Gram matrix A = Xᵀ X. Filters have far
more rows than columns, so it runs on A alone, as A ← P A P, and X is multiplied once by the
product of all the P.
"""

import math

from inknet._utils.typing import FloatArray
from inknet.kernels.arrays import allocate_matrix
from inknet.kernels.jit.runtime import STEP, Task, kernel
from inknet.kernels.jit.simd import LANES, load, reduce_sum, store, zeros
from inknet.kernels.matmul import matmul
from inknet.kernels.optimizers import DENORMAL_GUARD, apply_sgd, sum_gradient

ITERATION_COUNT = 3
A, B, C = 3.4445, -4.7750, 2.0315
UPDATE_RMS = 0.2  # The typical root mean square of AdamW's update.
_MIN_GRAM_NORM = 1e-20  # Keeps the update of a zero gradient at zero.


@kernel
def _apply_nesterov_momentum(
    momentum: float, partial_gradients: FloatArray, velocity: FloatArray, direction: FloatArray
) -> None:
    """Update v and write X.

    momentum: the decay of v.
    partial_gradients: (shards, rows, columns), which sum to g.
    velocity, direction: (rows, columns); v and X.
    """
    for row in range(len(velocity)):
        for column in range(0, velocity.shape[1], LANES):
            index, g = (row, column), sum_gradient(partial_gradients, row, column, 1.0)
            v = momentum * load(velocity, index) + (g + DENORMAL_GUARD)
            store(velocity, index, v)
            store(direction, index, g + momentum * v)


@kernel
def _normalize_gram(gram: FloatArray, transform: FloatArray) -> None:
    """Scale X so that its singular values are at most 1.

    gram: (columns, columns), A. It is divided by its Frobenius norm.
    transform: (columns, columns), set to the multiple of the identity that scales X to match.
    """
    squares = zeros()
    for row in range(len(gram)):
        for column in range(0, len(gram), LANES):
            values = load(gram, (row, column))
            squares += values * values
    scale = 1 / (math.sqrt(reduce_sum(squares)) + _MIN_GRAM_NORM)
    for row in range(len(gram)):
        for column in range(0, len(gram), LANES):
            store(gram, (row, column), scale * load(gram, (row, column)))
            store(transform, (row, column), zeros())
        transform[row, row] = math.sqrt(scale)


@kernel
def _evaluate_polynomial(gram: FloatArray, polynomial: FloatArray) -> None:
    """Compute P.

    gram: (columns, columns), A.
    polynomial: (columns, columns); A² on entry and P on return.
    """
    for row in range(len(gram)):
        for column in range(0, len(gram), LANES):
            index = row, column
            store(polynomial, index, B * load(gram, index) + C * load(polynomial, index))
        polynomial[row, row] += A


def bind_muon(
    learning_rates: FloatArray,
    weight_decay: float,
    momentum: float,
    partial_gradients: FloatArray,
    weights: FloatArray,
    velocity: FloatArray,
) -> Task:
    """Return the calls of one update of a whole matrix.

    learning_rates: (step_count,), lr at each step.
    weight_decay, momentum: the coefficients above.
    partial_gradients: (shards, rows, columns), which sum to a positive multiple of g.
    weights, velocity: (rows, columns); w and v, updated in place.
    """
    column_count = weights.shape[1]
    direction, update = allocate_matrix(2, *weights.shape)
    gram, polynomial, transform, scratch = allocate_matrix(4, column_count, column_count)
    calls = [
        _apply_nesterov_momentum(momentum, partial_gradients, velocity, direction),
        matmul(direction, direction, gram, False, transpose_a=True),
        _normalize_gram(gram, transform),
    ]
    for iteration in range(ITERATION_COUNT):
        if iteration:
            calls.append(matmul(gram, polynomial, scratch, False))
            calls.append(matmul(polynomial, scratch, gram, False))
        calls.append(matmul(gram, gram, polynomial, False))
        calls.append(_evaluate_polynomial(gram, polynomial))
        calls.append(matmul(transform, polynomial, scratch, False))
        transform, scratch = scratch, transform
    scale = UPDATE_RMS * math.sqrt(max(weights.shape))
    return [
        *calls,
        matmul(direction, transform, update, False),
        # With no momentum, SGD only applies the update and the decay, and overwrites `direction`.
        apply_sgd(STEP, learning_rates, weight_decay, 0.0, scale, update[None], weights, direction),
    ]
