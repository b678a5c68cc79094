"""The matrix, activation and optimizer kernels, against NumPy."""

import numpy as np
import pytest

from inknet.kernels import activations, optimizers
from inknet.kernels.arrays import allocate_matrix, copy_to_matrix, split_evenly
from inknet.kernels.jit.runtime import STEP
from inknet.kernels.jit.simd import LANES
from inknet.kernels.matmul import matmul, transpose

ACTIVATIONS = {
    activations.LINEAR: lambda x: x,
    activations.RELU: lambda x: x.clip(0),
    activations.SIGMOID: lambda x: 1 / (1 + np.exp(-x)),
    activations.TANH: np.tanh,
}


@pytest.mark.parametrize("density", [0.01, 0.1, 1])
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("transpose_a", [False, True])
def test_matmul_any_shape_matches_numpy(density, accumulate, transpose_a):
    rng = np.random.default_rng(0)
    for n in [1, *range(3, 70, 4), *range(71, 600, 16)]:
        m, k = (530, 70) if n == 35 else rng.integers(1, (40, 150))  # 530 is two row blocks.
        a = copy_to_matrix(rng.normal(size=(m, k)) * (rng.random((m, k)) < density))
        b, out = (copy_to_matrix(rng.normal(size=(row_count, n))) for row_count in (k, m))
        expected = a.astype(float) @ b + accumulate * out
        a = copy_to_matrix(a.T) if transpose_a else a
        matmul(a, b, out, accumulate, transpose_a=transpose_a).run()
        np.testing.assert_allclose(out, expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 1), (7, 40), (33, 16), (100, 3)])
def test_transpose_any_shape_matches_numpy(shape):
    source = copy_to_matrix(np.random.default_rng(0).normal(size=shape))
    out = allocate_matrix(*shape[::-1])
    transpose(source, out).run()
    np.testing.assert_array_equal(out, source.T)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_apply_bias_activation_keeps_precision_and_nan(activation):
    sums = copy_to_matrix(np.r_[np.linspace(-30, 30, 1001), np.nan, 500, -500][None, None])
    out, bias = allocate_matrix(2, *sums.shape[1:])
    activations.apply_bias_activation(sums, bias, activation, out).run()
    expected = ACTIVATIONS[activation](sums[0].astype(float))
    tolerance = 3e-7 if activation == activations.TANH else 1e-20
    np.testing.assert_allclose(out, expected, rtol=1e-6, atol=tolerance)


def test_apply_dropout_each_step_draws_independent_mask():
    ones, first, second = copy_to_matrix(np.ones((3, 100, 99)))
    for step, out in enumerate([first, second]):
        activations.apply_dropout(STEP, np.array([5]), 0, 0.2, ones, out).run(step)
    assert set(np.unique(first)) == {0, 1.25}
    assert (first == 0).mean() == pytest.approx(0.2, abs=0.02)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.04, abs=0.01)


def test_cross_entropy_with_weights_and_smoothing_matches_numpy():
    rng, labels, order = np.random.default_rng(0), np.array([18, 0, 7]), np.array([[2, 0, -1]])
    logits, gradient = copy_to_matrix(rng.normal(0, 5, (2, 3, 19)))
    prior, class_weights = copy_to_matrix(rng.dirichlet(np.ones(19), 1)), rng.random(19, np.float32)
    loss = np.zeros(1)
    arguments = order, labels, class_weights, 0.1, prior, logits, gradient, loss
    activations.cross_entropy(STEP, *arguments).run()
    log_probabilities = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    targets = 0.9 * np.eye(19)[labels[order[0]]] + 0.1 * prior
    weights = (class_weights[labels[order]] * (order >= 0)).T
    np.testing.assert_allclose(gradient, weights * (np.exp(log_probabilities) - targets), atol=1e-6)
    assert loss[0] == pytest.approx(-(weights * targets * log_probabilities).sum(), rel=1e-5)


def test_apply_adamw_across_epochs_matches_numpy():
    rng, rates = np.random.default_rng(0), np.float32([0.1, 0.2, 0.05])
    weights, moments = copy_to_matrix(rng.normal(size=(3, 21))), allocate_matrix(2, 3, 21)
    expected, m, v = weights.astype(float), 0, 0
    for t in range(1, 7):
        epoch, step = divmod(t - 1, len(rates))
        gradients, offset = copy_to_matrix(rng.normal(size=(2, 3, 21))), np.array([3 * epoch])
        call = optimizers.apply_adamw(STEP, rates, offset, 0.5, 0.25, gradients, weights, *moments)
        call.run(step)
        g = gradients.sum(axis=0) / 4
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        m_hat, v_hat = m / (1 - 0.9**t), v / (1 - 0.999**t)
        expected -= rates[step] * (m_hat / (np.sqrt(v_hat) + 1e-8) + 0.5 * expected)
    np.testing.assert_allclose(weights, expected, atol=1e-5)


def test_apply_sgd_with_momentum_matches_numpy():
    rng, rates = np.random.default_rng(0), np.float32([0.1, 0.2, 0.05])
    weights, velocity = copy_to_matrix(rng.normal(size=(3, 21))), allocate_matrix(3, 21)
    expected, v = weights.astype(float), 0
    for step, rate in enumerate(rates):
        gradients = copy_to_matrix(rng.normal(size=(2, 3, 21)))
        optimizers.apply_sgd(STEP, rates, 0.5, 0.9, 0.25, gradients, weights, velocity).run(step)
        v = 0.9 * v + gradients.sum(axis=0) / 4
        expected -= rate * (v + 0.5 * expected)
    np.testing.assert_allclose(weights, expected, atol=1e-5)


def test_split_evenly_covers_each_index_once():
    for count in range(1, 200):
        for max_slice_count in range(1, 9):
            slices = split_evenly(count, max_slice_count)
            assert [index for span in slices for index in range(count)[span]] == list(range(count))
            assert all(span.start % LANES == 0 and span.start < span.stop for span in slices)
