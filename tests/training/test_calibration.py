import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.metrics import roc_auc_score

import inknet
from inknet.training.calibration import _find_minimum, fit_calibration

BIN_COUNT = 10


def compute_calibration_error(probabilities, labels):
    confidences = probabilities.max(axis=1)
    residuals = (probabilities.argmax(axis=1) == labels) - confidences
    bins = np.minimum((confidences * BIN_COUNT).astype(int), BIN_COUNT - 1)
    return abs(np.bincount(bins, residuals)).sum() / len(labels)


@pytest.mark.parametrize("center", [-4, -3, -2.9, -0.7, 0, 1.3, 2.95, 5])
def test_find_minimum_inside_or_beyond_bounds_is_accurate(center):
    minimum = _find_minimum(lambda x: np.log1p((x - center) ** 2), -3, 3)
    assert minimum == pytest.approx(np.clip(center, -3, 3), abs=0.01)


def make_imbalanced_table(row_count, intercept, seed):
    rng = np.random.default_rng(seed)
    samples = rng.normal(size=(row_count, 20))
    probabilities = expit(samples[:, :3].sum(axis=1) + intercept)
    return samples, (rng.random(row_count) < probabilities).astype(int)


@pytest.mark.parametrize("temperature", [0.4, 1, 3])
def test_fit_calibration_on_simulated_logits_recovers_parameters(temperature):
    rng, biases = np.random.default_rng(0), np.array([0, 0, -3.0])
    logits = rng.normal(0, 2 * temperature, (20_000, 3))
    labels = rng.multinomial(1, softmax(logits / temperature + biases, axis=1)).argmax(axis=1)
    prior = np.bincount(labels) / len(labels)
    calibration = fit_calibration(logits, labels, np.ones(len(labels)), prior, biases != 0)
    assert calibration.temperature == pytest.approx(temperature, rel=0.06)
    np.testing.assert_allclose(calibration.biases, biases, atol=0.2)


@pytest.mark.parametrize(
    ("recipe", "min_accuracy"), [("book", 0.972), ("dense", 0.984), ("fast", 0.988)]
)
def test_train_on_mnist_is_accurate_and_calibrated(mnist_train, mnist_test, recipe, min_accuracy):
    model = inknet.train(mnist_train, recipe)
    assert model.score(mnist_test) >= min_accuracy
    assert compute_calibration_error(model.probabilities(mnist_test), mnist_test.labels) < 0.02


@pytest.mark.parametrize("recipe", ["book", "dense"])
def test_train_on_small_balanced_data_calibrates_and_keeps_labels(mnist_train, mnist_test, recipe):
    calibrated, uncalibrated = (
        inknet.train(mnist_train[:2000], recipe, calibrate=calibrate) for calibrate in (True, False)
    )
    calibrated_error, uncalibrated_error = (
        compute_calibration_error(model.probabilities(mnist_test), mnist_test.labels)
        for model in (calibrated, uncalibrated)
    )
    assert calibrated_error < 0.02 < uncalibrated_error
    np.testing.assert_array_equal(calibrated.predict(mnist_test), uncalibrated.predict(mnist_test))
    if recipe == "book":
        expected = uncalibrated.outputs(mnist_test)
        np.testing.assert_array_equal(calibrated.outputs(mnist_test), expected)


@pytest.mark.parametrize("loader", [load_breast_cancer, load_digits])
def test_train_on_small_table_is_calibrated(loader):
    samples, labels = loader(return_X_y=True)
    folds, probabilities = np.arange(len(labels)) % 5, np.zeros((len(labels), labels.max() + 1))
    for fold in range(5):
        data = inknet.load_data((samples[folds != fold], labels[folds != fold]), shape="flat")
        probabilities[folds == fold] = inknet.train(data).probabilities(samples[folds == fold])
    assert compute_calibration_error(probabilities, labels) < 0.02


@pytest.mark.parametrize("recipe", ["table", "dense"])
@pytest.mark.parametrize(("row_count", "intercept"), [(500, -5), (3000, -6), (50_000, -8.4)])
def test_train_with_rare_class_matches_its_frequency(row_count, intercept, recipe):
    samples, labels = make_imbalanced_table(row_count, intercept, seed=0)
    unseen_samples, _ = make_imbalanced_table(50_000, intercept, seed=1)
    model = inknet.train((samples, labels), recipe)
    assert model.probabilities(unseen_samples)[:, 1].mean() == pytest.approx(labels.mean(), rel=0.2)


def test_train_with_patience_and_rare_class_keeps_auc():
    data = make_imbalanced_table(20_000, -6, seed=0)
    stopped, complete = (inknet.train(data, "dense", patience=value) for value in (2, None))
    samples, labels = make_imbalanced_table(50_000, -6, seed=1)
    stopped_auc, complete_auc = (
        roc_auc_score(labels, model.probabilities(samples)[:, 1]) for model in (stopped, complete)
    )
    assert stopped.settings["best_epoch"] > 1  # Accuracy is at its maximum from the first epoch.
    assert stopped_auc > complete_auc - 0.05


def test_train_with_start_and_zero_rate_keeps_probabilities():
    samples, labels = make_imbalanced_table(1000, -4, seed=0)
    start = inknet.train((samples, labels))
    assert start.settings["calibration"]["biases"][1] != 0
    resumed = inknet.train((samples, labels), start=start, rate=0, epochs=1)
    expected = start.probabilities(samples)
    np.testing.assert_allclose(resumed.probabilities(samples), expected, atol=1e-5)


@pytest.mark.parametrize("labels", [[0, 1, 1, 0], range(30)])
def test_train_with_nothing_to_hold_out_skips_calibration(mnist_train, labels):
    data = inknet.Dataset(mnist_train.samples[: len(labels)], np.array(labels), (28, 28))
    model = inknet.train(data, "dense")
    assert "calibration" not in model.settings and model.score(data) == 1
