"""Validation splits, sample order and class weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from inknet._utils.formatting import format_list
from inknet._utils.typing import Array, FloatArray, IntArray
from inknet.errors import InknetError, check_number

# Each use of a run's seed has its own random stream. Changing a number changes trained weights.
SPLIT_STREAM, EPOCH_STREAM, SHUFFLE_STREAM, HOLDOUT_STREAM = range(1, 5)
_MIN_RUN_PROBABILITY = 1e-12  # A run of one class less likely than this is not chance.


def split_stratified(labels: Array, fraction: float, seed: int) -> tuple[IntArray, IntArray]:
    """Hold out `fraction` of each class, keeping at least one of its samples for training.

    Parameters
    ----------
    labels : ndarray of shape (sample_count,)
    fraction : float
        In [0, 1).
    seed : int

    Returns
    -------
    training_rows, validation_rows : ndarray
        Sample indices in ascending order.
    """
    check_number("The validation fraction", fraction, below=1)
    rows_by_class = _shuffle_within_classes(labels, seed)
    is_validation = np.diff(np.floor(np.arange(len(labels) + 1) * fraction + 0.5)) > 0
    _, class_starts = np.unique(labels[rows_by_class], return_index=True)
    is_validation[class_starts[np.logical_and.reduceat(is_validation, class_starts)]] = False
    if not is_validation.any():
        raise InknetError(
            f"validation={fraction:g} selects 0 of {len(labels):,} samples; expected at least 1. "
            "Use a larger fraction or more data."
        )
    return np.sort(rows_by_class[~is_validation]), np.sort(rows_by_class[is_validation])


def assign_folds(labels: IntArray, fold_count: int, seed: int) -> IntArray:
    """Assign samples to stratified cross-validation folds.

    Parameters
    ----------
    labels : ndarray of shape (sample_count,)
        Class indices.
    fold_count, seed : int

    Returns
    -------
    ndarray of shape (sample_count,)
        Each sample's fold index, or -1 for a class's only sample, which is never held out.
    """
    rows_by_class = _shuffle_within_classes(labels, seed)
    eligible_rows = rows_by_class[np.bincount(labels)[labels[rows_by_class]] > 1]
    folds = np.full(len(labels), -1)
    folds[eligible_rows] = np.arange(len(eligible_rows)) % fold_count
    return folds


def _shuffle_within_classes(labels: Array, seed: int) -> IntArray:
    """Return sample indices sorted by label, in random order within each class."""
    shuffled_rows = np.random.default_rng([seed, SPLIT_STREAM]).permutation(len(labels))
    return shuffled_rows[np.argsort(labels[shuffled_rows], kind="stable")]


def is_grouped_by_class(labels: IntArray) -> bool:
    """Return True if equal class indices are adjacent far more often than in shuffled data."""
    frequencies = np.bincount(labels) / len(labels)
    run_starts = np.flatnonzero(np.diff(labels, prepend=-1))
    run_lengths = np.diff(run_starts, append=len(labels))
    expected_change_count = (len(labels) - 1) * (1 - (frequencies**2).sum())
    run_log_probabilities = run_lengths * np.log(frequencies[labels[run_starts]])
    return bool(
        len(run_starts) - 1 < expected_change_count / 2
        or run_log_probabilities.min() + np.log(len(labels)) < np.log(_MIN_RUN_PROBABILITY)
    )


def compute_class_weights(
    class_weights: str | Mapping[Any, float] | None, classes: Array, labels: IntArray
) -> FloatArray:
    """Compute each class's weight in the loss.

    Parameters
    ----------
    class_weights : "balanced", mapping from class to weight, or None
    classes : ndarray of shape (class_count,)
    labels : ndarray of shape (sample_count,)
        Indices into `classes`.

    Returns
    -------
    ndarray of shape (class_count,)
    """
    weights = np.ones(len(classes), np.float32)
    if class_weights == "balanced":
        counts = np.bincount(labels, minlength=len(classes))
        weights[:] = len(labels) / np.count_nonzero(counts) / np.maximum(counts, 1)
    elif isinstance(class_weights, Mapping):
        class_names = [str(name) for name in classes.tolist()]  # JSON keys are strings.
        for name, weight in class_weights.items():
            if str(name) not in class_names:
                raise InknetError(
                    f"class_weights has the key {name!r}; expected one of the classes "
                    f"{format_list(class_names)}."
                )
            check_number(f"class_weights[{name!r}]", weight)
            weights[class_names.index(str(name))] = weight
    elif class_weights is not None:
        raise InknetError(
            'class_weights must be "balanced" or a dict from class to weight, '
            f"got {class_weights!r}."
        )
    return weights
