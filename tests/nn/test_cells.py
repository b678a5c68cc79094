"""Fully convolutional networks: the cell grid, tiled prediction, and training."""

import tracemalloc
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import inknet
from inknet import (
    Conv,
    Dense,
    Dropout,
    GlobalAveragePool,
    InknetError,
    MaxPool,
    Residual,
    compute_cell_grid,
    train_cells,
)
from tests.nn import reference

LAYERS = [
    Conv(9, 3, "tanh", 1, stride=2, batch_norm=True),
    Residual([Conv(9, 3, "tanh", 1)]),
    Conv(17, 3, "tanh", 1),
    MaxPool(),
]
CLASS_WEIGHTS = np.array([1, 2, 0.5])


def make_targets(layers, image_shape, count=11, value_count=2):
    """Return random images, labels and values, with some of both targets ignored."""
    rng, grid = np.random.default_rng(0), compute_cell_grid(layers, image_shape)
    values = rng.normal(0, 1.5, (count, *grid.shape, value_count))
    values[rng.random(values.shape) < 0.3] = np.nan
    labels = rng.integers(-1, 3, (count, *grid.shape), np.int8)
    return rng.integers(256, size=(count, *image_shape), dtype=np.uint8), labels, values


def make_model(layers=LAYERS, image_shape=(20, 24)):
    images, labels, values = make_targets(layers, image_shape)
    return train_cells(images, labels, layers, class_count=3, values=values, epochs=1)


def compute_expected_outputs(model, images, weights=None, is_training=False):
    inputs = images.reshape(*images.shape[:3], -1) / 255
    outputs = reference.apply_layers(model.layers, inputs, weights or model.weights, is_training)
    return reference.log_softmax(outputs[..., :3]), outputs[..., 3:]


def make_random_layers(rng):
    layers = []
    for _ in range(rng.integers(1, 4)):
        channels, size = int(rng.integers(1, 20)), int(rng.choice([1, 2, 3, 3, 5]))
        layers.append(
            Conv(channels, size, "tanh", int(rng.integers(size)), int(rng.integers(1, 3)))
        )
        branch = Residual([Conv(8, 3, padding=0), Dropout(0.1), Conv(channels, 3, padding=2)])
        layers += [[], [MaxPool(int(rng.integers(2, 4)))], [branch]][rng.integers(3)]
    return layers


def test_train_cells_gradients_match_finite_differences(monkeypatch):
    monkeypatch.setattr("inknet.training.minibatch.choose_shard_count", lambda _: 2)
    images, labels, values = make_targets(LAYERS, (20, 24))
    model, rng, epsilon = make_model(), np.random.default_rng(1), 1e-7
    options = {"optimiser": "sgd", "schedule": "constant", "rate": 1, "weight_decay": 0}
    options["class_weights"] = dict(enumerate(CLASS_WEIGHTS))
    trained = train_cells(images, labels, values=values, value_weight=3, start=model, **options)

    def compute_loss(overrides):
        weights = {**model.weights, **overrides}
        log_probabilities, outputs = compute_expected_outputs(model, images, weights, True)
        log_likelihoods = np.take_along_axis(log_probabilities, labels[..., None], -1)[..., 0]
        errors = abs(outputs - values)
        huber = np.nansum(np.where(errors < 1, errors**2 / 2, errors - 0.5))
        return (
            3 * huber - (log_likelihoods * CLASS_WEIGHTS[labels])[labels >= 0].sum()
        ) / labels.size

    assert trained.history[-1].loss == pytest.approx(compute_loss({}), rel=1e-5)
    for name, array in model.weights.items():
        if "running" not in name:
            direction = rng.normal(size=array.shape)
            upper_loss, lower_loss = (
                compute_loss({name: array + h * direction}) for h in (epsilon, -epsilon)
            )
            actual = ((array - trained.weights[name]) * direction).sum()
            assert actual == pytest.approx(
                (upper_loss - lower_loss) / (2 * epsilon), rel=2e-3, abs=1e-5
            ), name


def test_train_cells_partial_batch_counts_each_image_once():
    layers = [Conv(4, 3, padding=1)]
    images, labels, values = make_targets(layers, (6, 5))
    full, partial = (
        train_cells(images, labels, layers, values=values, rate=0, epochs=1, batch=batch)
        for batch in (11, 4)
    )
    assert partial.history[0].loss == pytest.approx(full.history[0].loss, rel=1e-6)


@pytest.mark.parametrize("dtype", ["u1", "u8", ">i4"])
def test_train_cells_label_dtype_and_order_do_not_change_the_loss(dtype):
    images, labels, _ = make_targets(LAYERS, (20, 24))
    expected = train_cells(images, abs(labels), LAYERS, epochs=1)
    converted = np.asfortranarray(images), np.asfortranarray(abs(labels), dtype)
    assert train_cells(*converted, LAYERS, epochs=1).history == expected.history


def test_train_cells_refilled_arrays_are_used_in_the_next_epoch():
    images, labels, _ = make_targets(LAYERS, (20, 24))

    def ignore_all_cells(progress):
        if progress.is_epoch_end:
            labels[:] = -1

    model = train_cells(images, labels, LAYERS, epochs=2, progress=ignore_all_cells)
    assert model.history[0].loss > model.history[1].loss == 0


@pytest.mark.parametrize("seed", range(12))
def test_predict_cells_tiled_matches_numpy_on_the_whole_image(seed, monkeypatch):
    monkeypatch.setattr("inknet._utils.threads.get_max_threads", lambda: 3)
    rng = np.random.default_rng(seed)
    layers, channels = make_random_layers(rng), [(), (3,)][seed % 2]
    side = compute_cell_grid(layers, (1, 1)).receptive_field
    model = make_model(layers, (side, side, *channels))
    image = rng.integers(256, size=(*rng.integers(side, 5 * side + 40, 2), *channels), dtype="u1")
    log_probabilities, values = compute_expected_outputs(model, image[None])
    for max_floats in 10**9, int(rng.integers(1, 8000)):
        monkeypatch.setattr("inknet.nn.cells.MAX_TILE_FLOATS", max_floats)
        actual, parallel = (model.predict_cells(image, threads) for threads in (1, 3))
        np.testing.assert_allclose(actual.probabilities, np.exp(log_probabilities[0]), atol=1e-5)
        np.testing.assert_allclose(actual.values, values[0], atol=1e-5)
        assert (parallel.values == actual.values).all()


def test_predict_cells_large_image_stays_within_the_tile_budget(monkeypatch):
    monkeypatch.setattr("inknet.nn.cells.MAX_TILE_FLOATS", 500_000)
    model, image = make_model(), np.zeros((1500, 1500), np.uint8)  # Untiled: over 150 MB.
    model.predict_cells(image[:30, :30], threads=1)
    tracemalloc.start()
    try:
        model.predict_cells(image, threads=1)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 15e6


@pytest.mark.parametrize(("shape", "expected"), [((1, 50), (0, 12)), ((0, 0), (0, 0))])
def test_predict_cells_tiny_image_gives_empty_grid(shape, expected):
    assert make_model().predict_cells(np.zeros(shape)).probabilities.shape == (*expected, 3)


def test_compute_cell_grid_locates_each_receptive_field():
    layers = [Conv(2, 4, "linear", 1, stride=2), Conv(2, 3, "linear", 0, stride=3)]
    model, image = make_model(layers), np.zeros((40, 40))
    baseline, grid = model.predict_cells(image).values, compute_cell_grid(layers, image.shape)

    def is_in_field(y):
        changed = image + 255 * (np.arange(40) == y)[:, None]
        return (model.predict_cells(changed).values[3, 3] != baseline[3, 3]).any()

    ys = list(filter(is_in_field, range(40)))
    assert (len(ys), np.mean(ys)) == (grid.receptive_field, grid.offset + 3 * grid.stride)


def test_cell_model_saves_and_exports(tmp_path):
    model, image = make_model(), make_targets(LAYERS, (20, 24))[0][0]
    model.save(tmp_path / "cells.safetensors")
    expected = model.predict_cells(image)
    actual = inknet.load_model(tmp_path / "cells.safetensors").predict_cells(image)
    assert (actual.probabilities == expected.probabilities).all()
    session = onnxruntime.InferenceSession(model.to_onnx())
    inputs = {"samples": image.reshape(1, -1).astype(np.float32)}
    probabilities, values = session.run(["probabilities", "values"], inputs)
    np.testing.assert_allclose(probabilities[0], expected.probabilities, atol=1e-5)
    np.testing.assert_allclose(values[0], expected.values, atol=1e-5)


def test_train_cells_start_accepts_another_image_size():
    images, labels, values = make_targets(LAYERS, (33, 12))
    model = train_cells(images, labels, values=values, start=make_model())
    assert (model.shape, len(model.history)) == ((33, 12), 2)


@pytest.mark.parametrize(
    ("overrides", "culprit"),
    [
        ({"layers": [Conv(4, 3)]}, "padding"),
        ({"layers": [Dense(4)]}, "Dense"),
        ({"layers": [GlobalAveragePool()]}, "GlobalAveragePool"),
        ({"layers": [Residual([MaxPool()])]}, "res"),
        ({"layers": [MaxPool(50)]}, "too small"),
        ({"layers": None}, "layers"),
        ({"labels": np.zeros((11, 5, 5), int)}, r"\(11, 5, 6\)"),
        ({"labels": np.zeros((11, 5, 6))}, "float64"),
        ({"labels": np.full((11, 5, 6), -2)}, "-2"),
        ({"class_count": 2}, "0 to 1"),
        ({"values": np.zeros((11, 5, 6))}, "values"),
        ({"values": np.full((11, 5, 6, 1), np.inf)}, "infinity"),
        ({"images": np.full((11, 20, 24), np.nan)}, "NaN"),
        ({"images": np.zeros((11, 480))}, r"\(11, 480\)"),
        ({"patience": 3}, "patience"),
    ],
)
def test_train_cells_invalid_argument_raises(overrides, culprit):
    images, labels, _ = make_targets(LAYERS, (20, 24))
    with pytest.raises(InknetError, match=culprit):
        train_cells(**{"images": images, "labels": labels, "layers": LAYERS} | overrides)


@pytest.mark.parametrize(
    ("image", "culprit"),
    [(np.zeros((9, 9, 3)), r"\(9, 9, 3\)"), (np.full((9, 9), 1e300), "1e"), ("a.png", "dtype")],
)
def test_predict_cells_invalid_image_raises(image, culprit):
    with pytest.raises(InknetError, match=culprit):
        make_model().predict_cells(image)


def test_cell_models_and_classifiers_reject_each_others_functions(book_model):
    model, (images, labels, _) = make_model(), make_targets(LAYERS, (20, 24))
    with pytest.raises(InknetError, match="predict_cells"):
        model.predict(images)
    with pytest.raises(InknetError, match="train_cells"):
        inknet.train((images, np.arange(11) % 3), start=model)
    with pytest.raises(InknetError, match="0 values"):
        train_cells(images, labels, start=model)
    with pytest.raises(InknetError, match="Dense"):
        book_model.predict_cells(images[0])
    with pytest.raises(InknetError, match="deskew"):
        replace(model, preprocessor=replace(model.preprocessor, deskew=True)).predict_cells(
            images[0]
        )
