import numpy as np
import pytest
from scipy import sparse

from inknet.kernels import sparse as kernels
from inknet.kernels.arrays import allocate_matrix, copy_to_matrix

ORDER = np.array([[0, 0, 0, 0], [5, 2, -1, 5]], np.int64)


@pytest.fixture
def rows():
    """Return CSR arrays, and the dense batch that step 1 of ORDER selects."""
    matrix = sparse.random_array((6, 40), density=0.2, format="csr", dtype=np.float32, rng=0)
    arrays = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data
    return arrays, matrix.toarray()[ORDER[1]] * (ORDER[1, :, None] >= 0)


def test_densify_rows_matches_column_slice(rows):
    out = copy_to_matrix(np.ones((4, 20)))
    kernels.densify_rows(1, ORDER, *rows[0], 16, out).run()
    np.testing.assert_array_equal(out, rows[1][:, 16:36])


@pytest.mark.parametrize("node_count", [3, 64, 200])
def test_multiply_sparse_rows_matches_matmul(rows, node_count):
    weights = copy_to_matrix(np.random.default_rng(0).normal(size=(40, node_count)))
    out = allocate_matrix(4, node_count)
    kernels.multiply_sparse_rows(1, ORDER, *rows[0], weights, out).run()
    np.testing.assert_allclose(out, rows[1] @ weights, atol=1e-5)


@pytest.mark.parametrize(("node_count", "sgd_scale"), [(3, 0.0), (200, 0.0), (20, 0.25)])
def test_sparse_update_changes_active_rows_only(rows, node_count, sgd_scale):
    rng = np.random.default_rng(0)
    weights, gradient = (copy_to_matrix(rng.normal(size=(n, node_count))) for n in (40, 4))
    velocity, variances = allocate_matrix(40, node_count), np.zeros((40, 2), np.float32)
    activity = np.zeros(40, np.int64), np.zeros(42, np.int64)
    rates, multipliers = np.float32([0, 0.1]), rng.random(40, np.float32)
    sums, is_active = rows[1].T @ gradient, rows[1].any(axis=0)[:, None]
    root_mean_squares = np.sqrt(np.mean(sums**2, axis=1, keepdims=True)) + ~is_active
    updates = (sgd_scale or 1 / root_mean_squares) * sums + 0.3 * weights
    expected = weights - 0.1 * multipliers[:, None] * updates * is_active

    kernels.accumulate_sparse_gradient(1, ORDER, *rows[0], gradient, velocity, *activity).run()
    operands = *activity, weights, velocity, variances
    kernels.apply_rowwise_rmsprop(1, rates, multipliers, 0.3, 0.5, sgd_scale, *operands).run()
    np.testing.assert_allclose(weights, expected, atol=1e-5)
    np.testing.assert_allclose(velocity, 0.5 * sums, atol=1e-5)
    assert not activity[0].any() and activity[1][0] == 0
