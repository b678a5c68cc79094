"""The optimizers of mini-batch training. Each kernel applies one update to a block of weights."""

import math

from inknet._utils.typing import FloatArray, IntArray
from inknet.kernels.jit.runtime import kernel
from inknet.kernels.jit.simd import LANES, Vector, inline, load, sqrt, store

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
# Without it, the averages of a weight with zero gradient decay into slow denormal numbers.
DENORMAL_GUARD = 1e-25


@inline
def sum_gradient(partial_gradients: FloatArray, row: int, column: int, scale: float) -> Vector:
    """Return one vector of `scale * partial_gradients.sum(axis=0)`."""
    gradient = load(partial_gradients, (0, row, column))
    for shard in range(1, len(partial_gradients)):
        gradient += load(partial_gradients, (shard, row, column))
    return gradient * scale


@kernel
def apply_adamw(
    step: int,
    learning_rates: FloatArray,
    step_offset: IntArray,
    weight_decay: float,
    gradient_scale: float,
    partial_gradients: FloatArray,
    weights: FloatArray,
    first_moment: FloatArray,
    second_moment: FloatArray,
) -> None:
    """Apply AdamW (Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019).

        m = β1 m + (1 - β1) g          m_hat = m / (1 - β1 ** t)
        v = β2 v + (1 - β2) g²         v_hat = v / (1 - β2 ** t)
        w = w - lr (m_hat / (√v_hat + ε) + weight_decay w)

    step: the step index within the epoch.
    learning_rates: (step_count,), lr at each step.
    step_offset: (1,), the number of updates before this epoch.
    weight_decay: the decoupled decay coefficient.
    gradient_scale, partial_gradients: g is `gradient_scale * partial_gradients.sum(axis=0)`.
    weights, first_moment, second_moment: (row_count, column_count); w, m and v, updated in place.
    """
    lr, t = learning_rates[step], float(step_offset[0] + step + 1)
    # The bias corrections are folded into the step size and ε, outside the loop.
    v_correction = math.sqrt(1 - BETA2**t)
    step_size, epsilon = lr * v_correction / (1 - BETA1**t), EPSILON * v_correction
    decay_factor = 1 - lr * weight_decay
    for row in range(len(weights)):
        for column in range(0, weights.shape[1], LANES):
            index, g = (row, column), sum_gradient(partial_gradients, row, column, gradient_scale)
            m = BETA1 * load(first_moment, index) + ((1 - BETA1) * g + DENORMAL_GUARD)
            v = BETA2 * load(second_moment, index) + ((1 - BETA2) * g * g + DENORMAL_GUARD)
            store(first_moment, index, m)
            store(second_moment, index, v)
            update = step_size * (m / (sqrt(v) + epsilon))
            store(weights, index, decay_factor * load(weights, index) - update)


@kernel
def apply_sgd(
    step: int,
    learning_rates: FloatArray,
    weight_decay: float,
    momentum: float,
    gradient_scale: float,
    partial_gradients: FloatArray,
    weights: FloatArray,
    velocity: FloatArray,
) -> None:
    """Apply SGD with momentum and decoupled weight decay.

    The momentum is that of Polyak, "Some methods of speeding up the convergence of iteration
    methods", 1964; the decay is the same as in `apply_adamw`.

        v = momentum v + g
        w = w - lr (v + weight_decay w)

    step: the step index within the epoch.
    learning_rates: (step_count,), lr at each step.
    weight_decay, momentum: the coefficients above.
    gradient_scale, partial_gradients: g is `gradient_scale * partial_gradients.sum(axis=0)`.
    weights, velocity: (row_count, column_count); w and v, updated in place.
    """
    lr = learning_rates[step]
    decay_factor = 1 - lr * weight_decay
    for row in range(len(weights)):
        for column in range(0, weights.shape[1], LANES):
            index, g = (row, column), sum_gradient(partial_gradients, row, column, gradient_scale)
            v = momentum * load(velocity, index) + (g + DENORMAL_GUARD)
            store(velocity, index, v)
            store(weights, index, decay_factor * load(weights, index) - lr * v)
