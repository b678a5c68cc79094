import numpy as np
import pytest

from inknet.training.splits import assign_folds, is_grouped_by_class, split_stratified

LABELS = np.repeat([0, 1, 2], [900, 99, 1])


def test_split_stratified_with_imbalanced_labels_keeps_class_fractions():
    training_rows, validation_rows = split_stratified(LABELS, 0.5, seed=0)
    assert sorted([*training_rows, *validation_rows]) == list(range(1000))
    assert np.bincount(LABELS[training_rows]).tolist() == pytest.approx([450, 50, 1], abs=1)


def test_assign_folds_with_single_sample_class_never_holds_it_out():
    folds = assign_folds(LABELS, 2, seed=0)
    assert [np.bincount(LABELS[folds == fold]).tolist() for fold in (0, 1, -1)] == [
        [450, 50],
        [450, 49],
        [0, 0, 1],
    ]


@pytest.mark.parametrize("row_count", [10, 100, 60_000])
def test_is_grouped_by_class_with_mixed_labels_is_false(mnist_train, row_count):
    assert not is_grouped_by_class(mnist_train.labels[:row_count])


def test_is_grouped_by_class_with_one_long_run_is_true(mnist_train):
    assert is_grouped_by_class(np.r_[mnist_train.labels, [3] * 50])
