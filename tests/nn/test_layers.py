"""Each layer: forward against NumPy and ONNX Runtime, and backward against finite differences."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

import inknet
from inknet import Dataset, InknetError
from inknet.nn.layers import (
    Conv,
    Dense,
    Dropout,
    GlobalAveragePool,
    MaxPool,
    Residual,
    compute_shapes,
    deserialize_layer,
    serialize_layer,
)
from tests.nn import reference

NETWORKS = {
    "no hidden layer": ((5,), []),
    "each activation": ((19,), [Dense(33), Dense(7, "sigmoid"), Dense(18, "tanh", bias=False)]),
    "partitioned": ((300,), [Dense(410, "tanh"), Dense(300)]),
    "pooled": ((17, 14), [Conv(5, 3), MaxPool(), Conv(19, 2, "tanh"), MaxPool(), Dense(9)]),
    "color, padded": ((6, 7, 3), [Conv(17, 3, "sigmoid", 1), Conv(3, 5), MaxPool(3)]),
    "deep patches": ((7, 7), [Conv(40, 1, "tanh"), Conv(4, 5, "tanh", 0)]),
    "unfused pooling": ((12, 9), [MaxPool(), Conv(6, 2), MaxPool(1), MaxPool(3), MaxPool()]),
    "stride": (
        (23, 18, 2),
        [
            Conv(9, 3, "tanh", 1, 2),
            Conv(18, 2, stride=3, padding=1),
            MaxPool(),
            Conv(5, 3, stride=2),
        ],
    ),
    "winograd": (
        (11, 9, 9),
        [Conv(20, 3, "tanh", 1), Conv(41, 3, "sigmoid", 0), Conv(8, 3, "linear", 2), Conv(16, 3)],
    ),
    "winograd, pooled": ((9, 6, 3), [Conv(12, 1, "tanh"), Conv(19, 3, padding=1), MaxPool()]),
    "batch norm": (
        (9, 11, 3),
        [Conv(10, 3, "tanh", 1, batch_norm=True), Conv(19, 3, batch_norm=True), MaxPool()],
    ),
    "global pooling": ((15, 19), [Conv(21, 3, "tanh", 1), GlobalAveragePool(), Dense(4, "tanh")]),
    "global pooling of the input": ((5, 6, 3), [GlobalAveragePool()]),
    "residual": (
        (8, 7, 3),
        [
            Residual([Conv(3, 3, "tanh", 1)]),
            Conv(11, 3, "tanh", 1),
            Residual([Conv(17, 3, "tanh", 1, batch_norm=True), Conv(11, 3, "linear", 1)]),
            Residual([Residual([Conv(11, 1, "sigmoid")])]),
            MaxPool(),
        ],
    ),
    "residual, dense": ((7,), [Residual([Dense(7, "tanh")]), Residual([Dense(20), Dense(7)])]),
}
CLASS_WEIGHTS = np.array([1, 2, 0.5])


@pytest.fixture(autouse=True)
def shard_short_runs(monkeypatch):
    monkeypatch.setattr("inknet.training.minibatch._MIN_RUN_MULTIPLICATIONS", 1)


def make_samples(rng, count, shape):
    """Return values from 0 to 1. Each sample has both, so that no model converts its scale."""
    samples = rng.random((count, np.prod(shape)), np.float32)
    if len(shape) > 1:
        samples[:, :2] = 0, 1
    return samples


def make_problem(shape, layers, sample_count=21, **options):
    """Return random data, and an untrained model with no weight at a special value."""
    rng = np.random.default_rng(0)
    samples = make_samples(rng, sample_count, shape)
    data = Dataset(samples, np.arange(sample_count) % 3, shape)
    model = inknet.train(data, "dense", layers=layers, epochs=1, rate=0, calibrate=False, **options)
    weights = dict(model.weights)
    for name, array in list_parameters(model):
        gain = 2 if name.endswith("weights") else rng.choice([-1, 1], array.shape)  # Both slopes.
        weights[name] = gain * array + rng.normal(0, 0.01, array.shape)
    return data, replace(model, weights=weights)


def train_with_sgd(data, model, rate, **options):
    """With the data in one batch, the first step is `rate` times the gradient."""
    return inknet.train(
        data,
        start=model,
        optimiser="sgd",
        schedule="constant",
        rate=rate,
        weight_decay=0,
        smoothing=0,
        class_weights=dict(enumerate(CLASS_WEIGHTS)),
        **options,
    )


def list_parameters(model):
    return [(name, array) for name, array in model.weights.items() if "running" not in name]


def run_exported_model(model, samples):
    contents = model.to_onnx()
    onnx.checker.check_model(contents, full_check=True)
    return onnxruntime.InferenceSession(contents).run(None, {"samples": samples.astype("f")})[0]


@pytest.mark.parametrize("network", NETWORKS)
def test_gradients_match_finite_differences(network):
    data, model = make_problem(*NETWORKS[network])
    trained, rng, epsilon = train_with_sgd(data, model, 1), np.random.default_rng(1), 1e-8

    def compute_loss(overrides):
        weights = {**model.weights, **overrides}
        logits = reference.compute_outputs(model, data.samples, weights, is_training=True)
        return reference.cross_entropy(logits, data.labels, 0, CLASS_WEIGHTS)

    assert trained.history[-1].loss == pytest.approx(compute_loss({}), rel=1e-5)
    for name, array in list_parameters(model):
        gradient = array - trained.weights[name]
        for direction in rng.normal(size=(2, *array.shape)):
            upper_loss, lower_loss = (
                compute_loss({name: array + h * direction}) for h in (epsilon, -epsilon)
            )
            expected = (upper_loss - lower_loss) / (2 * epsilon)
            assert (gradient * direction).sum() == pytest.approx(expected, rel=2e-3, abs=1e-5), name


def test_dropout_gradients_match_finite_differences():
    layers = [Dropout(0.2), Conv(4, 3, "tanh"), Residual([Dropout(0.3)]), Dense(20, "tanh")]
    data, model = make_problem((6, 6), [*layers, Dropout(0.5)])
    trained, epsilon = train_with_sgd(data, model, 1), 0.01
    for name, array in model.weights.items():
        gradient = array - trained.weights[name]
        step = epsilon * gradient / np.linalg.norm(gradient)
        upper_loss, lower_loss = (  # One seed gives the same masks.
            train_with_sgd(data, replace(model, weights={**model.weights, name: moved}), 0)
            .history[-1]
            .loss
            for moved in (array + step, array - step)
        )
        assert np.linalg.norm(gradient) == pytest.approx(
            (upper_loss - lower_loss) / (2 * epsilon), rel=0.01
        )


@pytest.mark.parametrize("network", NETWORKS)
def test_train_two_steps_in_one_run_match_two_runs(network):
    """The transposed and transformed copies of the weights must follow each update."""
    data, model = make_problem(*NETWORKS[network], momentum=0)
    expected = train_with_sgd(data, train_with_sgd(data, model, 0.1), 0.1)
    actual = train_with_sgd(data, model, 0.1, epochs=2)
    assert (
        reference.compute_relative_error(actual.weights.values(), expected.weights.values()) < 1e-5
    )


@pytest.mark.parametrize("network", NETWORKS)
def test_probabilities_match_numpy_and_onnx_runtime(network, tmp_path):
    data, model = make_problem(*NETWORKS[network], sample_count=37)
    expected = np.exp(reference.log_softmax(reference.compute_outputs(model, data.samples)))
    actual = model.probabilities(data)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert (model.probabilities(data.samples[20]) == actual[20]).all()
    np.testing.assert_allclose(run_exported_model(model, data.samples), actual, atol=1e-5)
    model.save(tmp_path / "model.safetensors")
    assert (inknet.load_model(tmp_path / "model.safetensors").probabilities(data) == actual).all()


@pytest.mark.parametrize("recipe", [name for name in inknet.RECIPES if name != "table"])
def test_export_each_image_recipe_matches_probabilities(recipe, mnist_train):
    model = inknet.train(mnist_train[:1000], recipe, epochs=1)
    samples = mnist_train.samples[-200:].copy()
    samples[0] = 0
    actual = run_exported_model(model, samples)
    np.testing.assert_allclose(actual, model.probabilities(samples), atol=1e-4)


def test_export_large_feature_offset_takes_float64():
    samples = 1.7e9 + np.random.default_rng(0).random((60, 2))
    model = inknet.train((samples, samples[:, 0] % 1 > 0.5), "dense")
    actual = onnxruntime.InferenceSession(model.to_onnx()).run(None, {"samples": samples})[0]
    np.testing.assert_allclose(actual, model.probabilities(samples), atol=1e-4)


def test_batch_norm_partial_batch_excludes_padding_samples():
    """With identical samples, a batch of any size has the same statistics and mean gradient."""
    data, model = make_problem((6, 6), [Conv(9, 3, "tanh", 1, batch_norm=True)], momentum=0)
    repeated = Dataset(data.samples[[0] * 21], np.zeros(21, int), data.shape)
    full, partial = (train_with_sgd(repeated, model, 0, batch=batch) for batch in (21, 16))
    assert partial.history[-1].loss == pytest.approx(full.history[-1].loss, rel=1e-5)

    expected = train_with_sgd(repeated, train_with_sgd(repeated, model, 0.1), 0.1 * 5 / 16)
    actual = train_with_sgd(repeated, model, 0.1, batch=16)
    for name, array in list_parameters(expected):
        np.testing.assert_allclose(actual.weights[name], array, atol=1e-5)


def test_batch_norm_running_statistics_after_one_step_equal_batch_statistics():
    data, _ = make_problem((6, 6), [])
    options = {"epochs": 1, "rate": 0, "straighten": False}
    model = inknet.train(data, "dense", layers=[Conv(5, 1, batch_norm=True)], **options)
    inputs = (data.samples - model.preprocessor.shift) * model.preprocessor.scale
    sums = inputs.reshape(-1, 1) * model.weights["0.weights"].ravel()
    np.testing.assert_allclose(model.weights["0.running_mean"], sums.mean(0), rtol=1e-4)
    np.testing.assert_allclose(model.weights["0.running_variance"], sums.var(0, ddof=1), rtol=1e-4)


def make_random_network(rng):
    shape = (*rng.integers(3, 24, 2).tolist(), int(rng.choice([1, 3])))
    layers = []
    for _ in range(rng.integers(4)):
        channels, size = int(rng.integers(1, 40)), int(rng.choice([1, 2, 3, 3, 3, 4]))
        stride, batch_norm = int(rng.choice([1, 1, 2])), bool(rng.integers(2))
        layers.append(Conv(channels, size, "relu", size // 2, stride, batch_norm))
        layers += [[], [MaxPool()], [Residual([Conv(channels, 3, padding=1)])]][rng.integers(3)]
    layers += [GlobalAveragePool()] * int(rng.integers(2))
    return shape, layers + [Dense(int(n)) for n in rng.integers(1, 400, rng.integers(3))]


@pytest.mark.parametrize("seed", range(16))
def test_train_random_network_is_independent_of_thread_count(seed, monkeypatch):
    monkeypatch.setattr("inknet._utils.threads.get_max_threads", lambda: 8)
    rng = np.random.default_rng(seed)
    (shape, layers), count = make_random_network(rng), int(rng.integers(3, 300))
    pixels = make_samples(rng, count, shape)
    data = Dataset(pixels * (pixels > rng.choice([0, 0.5, 0.9])), np.arange(count) % 3, shape)
    minibatch = {"recipe": "dense", "layers": layers, "batch": int(rng.integers(1, 200))}
    online = {"recipe": "book", "hidden": int(rng.integers(1, 400)), "straighten": seed % 2 == 0}
    for options in minibatch, online:
        serial, parallel = (inknet.train(data, epochs=2, threads=n, **options) for n in (1, 3))
        assert all(
            (parallel.weights[name] == array).all() for name, array in serial.weights.items()
        )
        expected = reference.compute_outputs(serial, data.samples)
        np.testing.assert_allclose(serial.outputs(data, threads=3), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("network", NETWORKS)
def test_deserialize_layer_inverts_serialize_layer(network):
    layers = NETWORKS[network][1]
    assert [deserialize_layer(serialize_layer(layer)) for layer in layers] == layers


def test_deserialize_layer_format_1_convolution_takes_defaults():
    description = {"kind": "Conv", "channels": 4, "size": 3, "activation": "relu", "padding": None}
    assert deserialize_layer(description) == Conv(4, 3)


@pytest.mark.parametrize(
    ("description", "culprit"),
    [
        ({"kind": "Attention"}, "Attention"),
        ({"nodes": 3}, "None"),
        ({"kind": "Dense", "nodes": 3, "dilation": 2}, "dilation"),
        ({"kind": "Dense"}, "nodes"),
        ({"kind": "Conv", "channels": 3, "batch_norm": "no"}, "batch_norm"),
        ({"kind": "Conv", "channels": 3, "stride": 0}, "stride"),
        ({"kind": "Residual", "layers": []}, "Residual"),
        ({"kind": "Residual", "layers": [7]}, "7"),
    ],
)
def test_deserialize_layer_invalid_description_raises(description, culprit):
    with pytest.raises(InknetError, match=culprit):
        deserialize_layer(description)


@pytest.mark.parametrize(
    ("layers", "shape", "culprit"),
    [
        ([Residual([Conv(4, 3, padding=0)])], (8, 8, 4), r"\(6, 6, 4\)"),
        ([Residual([Conv(5, 3, padding=1)])], (8, 8, 4), r"\(8, 8, 5\)"),
        ([Conv(4, 5, padding=0)], (4, 9), "4×9"),
        ([GlobalAveragePool()], (30,), "30"),
    ],
)
def test_compute_shapes_incompatible_input_raises(layers, shape, culprit):
    with pytest.raises(InknetError, match=culprit):
        compute_shapes(layers, shape)


@pytest.mark.parametrize("network", NETWORKS)
def test_outputs_one_sample_on_several_threads_match_one_thread(network, monkeypatch):
    monkeypatch.setattr("inknet._utils.threads.get_max_threads", lambda: 3)
    monkeypatch.setattr("inknet.nn.inference._MIN_THREAD_MULTIPLICATIONS", 1)
    data, model = make_problem(*NETWORKS[network])
    expected = model.outputs(data, threads=1)[0]
    for thread_count in 2, 3:
        assert (model.outputs(data.samples[0], thread_count) == expected).all()
