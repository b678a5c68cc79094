"""Model's construction, prediction methods and scores."""

import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, log_loss

import inknet
from inknet import InknetError

TIMEOUT_SECONDS = 60


def test_model_weights_are_read_only_copies(book_model, mnist_test):
    arrays = {name: array.copy() for name, array in book_model.weights.items()}
    classes = book_model.classes.copy()
    model = replace(book_model, weights=arrays, classes=classes)
    arrays["0.weights"][:] = 0
    classes[:] = 0
    del arrays["1.weights"]
    assert (model.predict(mnist_test[:50]) == book_model.predict(mnist_test[:50])).all()
    with pytest.raises(TypeError):
        model.weights["0.weights"] = arrays["0.weights"]
    for array in model.weights["0.weights"], model.classes, model.preprocessor.shift:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1


@pytest.mark.parametrize(
    ("field", "make_value"),
    [
        ("weights", lambda model: {**model.weights, "0.weights": np.zeros((30, 783))}),
        ("weights", lambda model: {"0.weights": model.weights["0.weights"]}),
        ("weights", lambda model: {**model.weights, "2.weights": np.zeros(3)}),
        ("classes", lambda model: model.classes[:9]),
        ("classes", lambda model: model.classes[:, None]),
        ("layers", lambda _: ()),
        ("columns", lambda _: ("a", "b")),
        ("temperature", lambda _: 0.0),
    ],
)
def test_model_inconsistent_field_raises(book_model, field, make_value):
    with pytest.raises(InknetError, match=field):
        replace(book_model, **{field: make_value(book_model)})


def test_preprocessor_wrong_shift_shape_raises(book_model):
    with pytest.raises(InknetError, match="shift"):
        replace(book_model.preprocessor, shift=np.zeros(783))


def test_probabilities_with_temperature_are_softmax_of_preactivations(book_model, mnist_test):
    samples = mnist_test.samples[:20]
    model = replace(book_model, temperature=0.5)
    sigmoids = book_model.outputs(samples).astype(float)
    odds = (sigmoids / (1 - sigmoids)) ** (1 / 0.5)
    expected = odds / odds.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(model.probabilities(samples), expected, atol=1e-4)
    np.testing.assert_array_equal(model.outputs(samples), sigmoids)


def test_probabilities_concurrent_calls_match_serial_calls(book_model, mnist_train):
    batches = [mnist_train.samples[start : start + 1 + start % 2 * 500] for start in range(200)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(book_model.probabilities, batches, timeout=TIMEOUT_SECONDS))
    for result, batch in zip(results, batches, strict=True):
        np.testing.assert_array_equal(result, book_model.probabilities(batch))


def test_predict_keeps_no_reference_to_samples(book_model, mnist_test):
    samples = mnist_test.samples[:100].copy()
    reference = weakref.ref(samples)
    book_model.predict(samples)
    del samples
    assert reference() is None


def test_activity_many_samples_raises(book_model, mnist_test):
    with pytest.raises(InknetError, match="2"):
        book_model.activity(mnist_test.samples[:2])


def test_score_metrics_match_scikit_learn(book_model, mnist_test):
    data = mnist_test[:300]
    score, probabilities = book_model.score(data), book_model.probabilities(data)
    predictions = book_model.predict(data)
    assert score.to_metrics() == pytest.approx(
        {
            "accuracy": np.mean(predictions == data.labels),
            "log_loss": log_loss(data.labels, probabilities),
            "balanced_accuracy": balanced_accuracy_score(data.labels, predictions),
            "majority_fraction": max(data.class_counts.values()) / 300,
        },
        rel=1e-5,
    )
    assert pickle.loads(pickle.dumps(score)).to_metrics() == score.to_metrics()


def test_score_absent_class_is_left_out_of_recalls():
    classes = np.array(["<a>", "b", "c"])
    score = inknet.Score(classes, np.array([0, 0, 1, 1, 1]), np.array([0, 2, 1, 1, 1]))
    assert score == 0.8
    assert score.confusion.tolist() == [[1, 0, 1], [0, 3, 0], [0, 0, 0]]
    assert score.per_class == {"<a>": 0.5, "b": 1}
    assert (score.balanced_accuracy, score.majority_fraction) == (0.75, 0.6)
    assert "&lt;a&gt;" in score._repr_html_()
    assert "<a>" not in score._repr_html_()


def test_score_zero_probability_gives_finite_log_loss():
    score = inknet.Score.from_probabilities(np.arange(2), np.array([1]), np.array([[1.0, 0.0]]))
    assert 30 < score.log_loss < 40
