"""Muon against a NumPy reference that iterates on the whole matrix."""

import numpy as np
import pytest

from inknet.kernels import muon
from inknet.kernels.arrays import allocate_matrix, copy_to_matrix


def orthogonalize_reference(x):
    x = x / np.linalg.norm(x.T @ x) ** 0.5
    for _ in range(muon.ITERATION_COUNT):
        gram = x.T @ x
        x = muon.A * x + x @ (muon.B * gram + muon.C * gram @ gram)
    return x


@pytest.mark.parametrize("shape", [(144, 32), (27, 5), (9, 20)])
def test_bind_muon_random_gradients_match_reference(shape):
    rng = np.random.default_rng(0)
    expected, expected_velocity = rng.normal(size=shape), np.zeros(shape)
    weights, partial_gradients = copy_to_matrix(expected), allocate_matrix(2, *shape)
    rates = np.array([0.1, 0.05, 0.02], np.float32)
    calls = muon.bind_muon(rates, 0.3, 0.9, partial_gradients, weights, allocate_matrix(*shape))
    for step, rate in enumerate(rates):
        partial_gradients[...] = rng.normal(size=partial_gradients.shape)
        for call in calls:
            call.run(step)
        gradient = partial_gradients.sum(axis=0, dtype=float)
        expected_velocity = 0.9 * expected_velocity + gradient
        update = orthogonalize_reference(gradient + 0.9 * expected_velocity)
        expected -= rate * (muon.UPDATE_RMS * max(shape) ** 0.5 * update + 0.3 * expected)
    np.testing.assert_allclose(weights, expected, atol=1e-4)


def test_bind_muon_zero_gradient_only_decays_weights():
    weights = copy_to_matrix(np.ones((18, 4)))
    rates, velocity = np.array([0.1], np.float32), allocate_matrix(18, 4)
    for call in muon.bind_muon(rates, 0.5, 0.9, allocate_matrix(1, 18, 4), weights, velocity):
        call.run(0)
    np.testing.assert_allclose(weights, 0.95)
