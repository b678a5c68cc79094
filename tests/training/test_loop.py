import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from sklearn.datasets import load_digits, load_wine

import inknet
from inknet import Dataset, Dense, Distortion, InknetError
from inknet.errors import TrainingInterruptedWarning
from inknet.nn.serialization import serialize_model

TIMEOUT_SECONDS = 200


@pytest.mark.parametrize("recipe", ["book", "dense", "fast", "best"])
def test_train_with_same_seed_gives_same_file_for_any_thread_count(mnist_train, recipe):
    def train_and_serialize(seed, threads):
        model = inknet.train(mnist_train[:700], recipe, epochs=2, seed=seed, threads=threads)
        return serialize_model(model)

    with ThreadPoolExecutor(4) as pool:
        first, second, third, reseeded = pool.map(
            train_and_serialize, [1, 1, 1, 2], [1, 2, None, 2], timeout=TIMEOUT_SECONDS
        )
    assert first == second == third != reseeded


@pytest.mark.parametrize("recipe", ["book", "fast"])
def test_train_with_seven_threads_matches_one_thread(mnist_train, recipe, monkeypatch):
    options = {"epochs": 1, "hidden": 600, "distortion": Distortion(rotation=10)}
    expected = inknet.train(mnist_train[:300], recipe, threads=1, **options)
    monkeypatch.setattr("inknet._utils.threads.get_max_threads", lambda: 7)
    actual = inknet.train(mnist_train[:300], recipe, **options)
    assert serialize_model(actual) == serialize_model(expected)


def test_train_with_two_book_layers_reaches_97_percent(mnist_train, mnist_test):
    model = inknet.train(mnist_train, hidden="200x200")
    assert model.settings["rule"] == "gradient"
    assert model.score(mnist_test) >= 0.97


@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "relu"])
def test_train_book_recipe_with_bias_learns(mnist_train, activation):
    layers = [Dense(30, activation)]
    model = inknet.train(mnist_train[:3000], "book", layers=layers, epochs=3, rate=0.05)
    assert model.layers[-1] == Dense(10, "sigmoid")
    assert model.weights["0.bias"].any() and model.weights["1.bias"].any()
    assert model.score(mnist_train[-2000:]) > 0.8


@pytest.mark.parametrize(
    ("loader", "recipe", "shape"), [(load_wine, None, None), (load_digits, "fast", (8, 8))]
)
def test_train_on_small_data_with_string_labels_learns(loader, recipe, shape):
    samples, indices = loader(return_X_y=True)
    labels = np.array([f"class {index}" for index in indices])
    model = inknet.train(inknet.load_data((samples[::2], labels[::2]), shape=shape), recipe)
    assert model.score(samples[1::2], labels[1::2]) > 0.94
    assert model.predict(samples[0]) == labels[0]


def test_train_on_inverted_images_gives_same_probabilities(mnist_train):
    data = mnist_train[:500]
    dark_model, light_model = (
        inknet.train((samples, data.labels), "best", epochs=1)
        for samples in (data.samples, 255 - data.samples)
    )
    assert light_model.settings["light_background"] and not dark_model.settings["light_background"]
    for samples in 255 - data.samples, 1 - data.samples / 255:
        np.testing.assert_allclose(
            light_model.probabilities(samples), dark_model.probabilities(data), atol=1e-4
        )


@pytest.mark.parametrize("unit", [1e-25, 1, 1e25])
def test_train_on_table_in_any_unit_standardizes_columns(unit):
    table = (np.random.default_rng(0).normal([0, 1e4, 7], [1, 3, 0], (3000, 3)) * unit).astype("f")
    preprocessor = inknet.train((table, np.arange(3000) % 2), "dense", epochs=1).preprocessor
    inputs = (table - preprocessor.shift) * preprocessor.scale
    np.testing.assert_allclose(
        [inputs.mean(axis=0), inputs.std(axis=0)], [[0, 0, 0], [1, 1, 0]], atol=1e-3
    )


def test_train_with_loading_options_selects_columns(write_file):
    lines = ["größe,group,weight,batch", *(f"{i / 7},{i % 2},{i % 5},{i % 3}" for i in range(30))]
    path = write_file("\n".join(lines).encode("cp850"))
    model = inknet.train(path, label="group", ignore="batch", encoding="cp850", epochs=1)
    assert (model.columns, model.label_column) == (("größe", "weight"), "group")
    assert model.classes.tolist() == [0, 1]


def test_train_without_validation_argument_uses_dataset_validation(mnist_train):
    data = replace(mnist_train[:300], validation=mnist_train[-200:])
    model = inknet.train(data, hidden=10, epochs=1)
    assert model.settings["samples"] == 300
    assert model.settings["validation_metrics"] == model.score(data.validation).to_metrics()
    assert inknet.train(data, hidden=10, epochs=1, validation=0).history[0].validation is None


def test_train_on_sorted_labels_shuffles_once(mnist_train):
    data = mnist_train[:5000]
    model = inknet.train(data[np.argsort(data.labels)], epochs=2)
    assert model.settings["shuffled"] and model.score(mnist_train[-2000:]) > 0.88


def test_train_with_start_equals_longer_run(mnist_train, book_model):
    longer = inknet.train(mnist_train[:3000], epochs=3, hidden=30)
    resumed = inknet.train(mnist_train[:3000], start=book_model, epochs=1)
    np.testing.assert_allclose(resumed.weights["0.weights"], longer.weights["0.weights"], atol=1e-4)
    expected_losses = [epoch.loss for epoch in longer.history]
    assert [epoch.loss for epoch in resumed.history] == pytest.approx(expected_losses)


@pytest.mark.parametrize("recipe", ["book", "dense"])
def test_train_with_patience_keeps_lowest_validation_loss(mnist_train, recipe):
    validation, options = mnist_train[-1000:], {"hidden": 20, "epochs": 500, "calibrate": False}
    model = inknet.train(mnist_train[:300], recipe, patience=3, validation=validation, **options)
    best_index = np.argmin([epoch.validation_loss for epoch in model.history])
    assert model.settings["stopped"] == "early"
    assert len(model.history) - 3 == model.settings["best_epoch"] == best_index + 1
    score, best_epoch = model.score(validation), model.history[best_index]
    assert score == best_epoch.validation == model.settings["validation_score"]
    assert score.log_loss == pytest.approx(best_epoch.validation_loss, rel=1e-4)


@pytest.mark.parametrize(("class_weights", "expected"), [(None, 0.1), ("balanced", 0.5)])
def test_train_with_class_weights_shifts_mean_probability(class_weights, expected):
    samples, labels = np.random.default_rng(0).normal(size=(5000, 2)), np.arange(5000) % 10 // 9
    model = inknet.train((samples, labels), class_weights=class_weights)
    assert model.probabilities(samples)[:, 1].mean() == pytest.approx(expected, rel=0.1)


def test_progress_is_epoch_end_once_per_epoch(mnist_train):
    reports = []
    inknet.train(mnist_train[:1000], hidden=10, epochs=3, progress=reports.append, reports=4)
    assert len(reports) > 3 * 4
    fractions = [report.fraction for report in reports if report.is_epoch_end]
    assert fractions == pytest.approx([1 / 3, 2 / 3, 1])


def raise_after_first_epoch(exception):
    def handle_progress(progress):
        if progress.is_epoch_end:
            raise exception

    return handle_progress


def test_train_on_keyboard_interrupt_warns_and_keeps_weights(mnist_train):
    with pytest.warns(TrainingInterruptedWarning):
        model = inknet.train(mnist_train, progress=raise_after_first_epoch(KeyboardInterrupt))
    assert (len(model.history), model.settings["stopped"]) == (1, "interrupted")
    assert model.score(mnist_train[:1000]) > 0.9


def test_train_on_stop_training_returns_calibrated_model(mnist_train):
    callback = raise_after_first_epoch(inknet.StopTraining)
    with warnings.catch_warnings(action="error"):
        model = inknet.train(mnist_train[:500], "dense", progress=callback)
    assert (len(model.history), model.settings["stopped"]) == (1, "on request")
    assert model.settings["calibration"]


@pytest.mark.parametrize("recipe", ["book", "dense"])
@pytest.mark.parametrize("rate", [1e6, 1e29])
def test_train_with_huge_rate_raises_diverged_error(mnist_train, recipe, rate):
    with pytest.raises(inknet.DivergedError):
        inknet.train(mnist_train[:500], recipe, rate=rate, epochs=2)


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"recipe": "quick"}, "book, dense, table, fast, best"),
        ({"epoch": 3}, "epochs"),
        ({"epochs": 0}, "epochs"),
        ({"hidden": "200,100"}, "200x100"),
        ({"batch": 32}, "batch=32"),
        ({"recipe": "fast", "rule": "book"}, "rule='book'"),
        ({"recipe": "book", "layers": [Dense(5, "linear")]}, "linear"),
        ({"recipe": "book", "layers": [inknet.Conv(3)]}, "Conv"),
        ({"validation": 1}, "fraction"),
        ({"validation": 0.0001}, "validation=0.0001"),
        ({"threads": 0}, "threads"),
        ({"layers": [Dense(5), inknet.Conv(3)]}, "Conv"),
    ],
)
def test_train_with_invalid_option_names_it(mnist_train, options, expected_text):
    with pytest.raises(InknetError, match=expected_text):
        inknet.train(mnist_train[:100], **options)


@pytest.mark.parametrize(("labels", "expected_text"), [(None, "label"), ([0] * 9, "classes")])
def test_train_without_two_classes_raises(mnist_train, labels, expected_text):
    with pytest.raises(InknetError, match=expected_text):
        inknet.train(Dataset(mnist_train.samples[:9], labels, (28, 28)))
