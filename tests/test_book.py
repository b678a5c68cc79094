import copy
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import inknet
from examples import numpy_network
from inknet import InknetError, NeuralNetwork
from inknet.errors import DivergedError
from tests.nn.reference import compute_relative_error

TIMEOUT_SECONDS = 60
VARIANTS = [
    {"bias": True},
    {"activation": "tanh"},
    {"activation": "relu", "bias": True},
    {"activation": "tanh", "bias": True, "rule": "book"},
]


def to_book_rows(data):
    return data.samples / 255 * 0.99 + 0.01, np.eye(10)[data.labels] * 0.98 + 0.01


def make_reference(net):
    """Return the float64 NumPy network with the options and current parameters of `net`."""
    sizes = [net.inodes, *map(len, net.weights)]
    reference = numpy_network.Network(
        sizes, net.lr, rule=net.rule, bias=net.bias, activation=net.activation
    )
    reference.weights = [matrix.astype(float) for matrix in net.weights]
    reference.biases = [bias.astype(float) for bias in net.biases] or reference.biases
    return reference


def train_rows(net, rows, targets):
    for row, target in zip(rows, targets, strict=True):
        net.train(row, target)
    return net


def test_query_worked_example_matches_book():
    net = NeuralNetwork(2, [], 2, 0.1)
    net.wih = [[0.9, 0.3], [0.2, 0.8]]
    np.testing.assert_allclose(net.query([1.0, 0.5]), [[0.7408], [0.6457]], atol=5e-5)


def test_book_page_shows_reference_file_verbatim():
    page = (Path(__file__).parents[1] / "docs" / "book.md").read_text(encoding="utf-8")
    source = Path(numpy_network.__file__).read_text(encoding="utf-8")
    assert source in re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)


def test_fit_full_epoch_of_mnist_matches_reference(mnist_train):
    rows, targets = to_book_rows(mnist_train)
    expected = train_rows(numpy_network.Network([784, 200, 10], 0.1, seed=3), rows, targets).weights
    net = NeuralNetwork(784, 200, 10, 0.1, seed=3).fit(rows, targets)
    assert compute_relative_error(net.weights, expected) < 1e-3
    model = inknet.train(mnist_train, epochs=1, seed=3)
    assert compute_relative_error(model.weights.values(), expected) < 1e-3


@pytest.mark.parametrize("options", [{"rule": "book"}, {"rule": "gradient"}, *VARIANTS], ids=str)
@pytest.mark.parametrize("background", [0.01, -0.5, None])
@pytest.mark.parametrize(
    "sizes", [(3, 3, 3), (1, 1, 1), (7, 2), (130, 17, 33), (701, 263, 5), (40, 19, 50, 6, 3)]
)
def test_train_and_fit_with_edits_between_calls_match_reference(sizes, background, options):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(100, sizes[0]))
    if background is not None:
        rows = np.where(rows > 1, rows / 3, background)
    targets = rng.uniform(0.01, 0.99, (100, sizes[-1]))
    fitted = NeuralNetwork(sizes[0], sizes[1:-1], sizes[-1], 0.3, seed=1, **options)
    looped, reference = copy.deepcopy(fitted), make_reference(fitted)
    # Steeper activations are chaotic at the sigmoid's rates, which would amplify rounding.
    rate_scale = 0.02 if "activation" in options else 1
    for indices, rate in (slice(0, 1), 0.3), (slice(1, 63), 0.1), (slice(63, 100), 0.2):
        fitted.lr = looped.lr = reference.lr = rate * rate_scale
        fitted.fit(rows[indices], targets[indices])
        train_rows(looped, rows[indices], targets[indices])
        train_rows(reference, rows[indices], targets[indices])
        for net in fitted, looped, reference:
            net.weights[0][0] *= -1
            net.weights[-1] = net.weights[-1] * 0.9
    for net in fitted, looped:
        assert compute_relative_error(net.weights, reference.weights) < 1e-4
        assert len(net.biases) == ("bias" in options) * len(net.weights)
        for actual, expected in zip(net.biases, reference.biases, strict=False):
            np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=2e-5)
        for actual, expected in zip(net.trace(rows[0]), reference.trace(rows[0]), strict=True):
            np.testing.assert_allclose(actual[:, 0], expected, atol=1e-4)


@pytest.mark.parametrize(("row_count", "epochs"), [(4, 50), (7001, 4)])
def test_fit_several_epochs_matches_reference(row_count, epochs):
    rows, targets = np.random.default_rng(0).random((2, row_count, 2))
    net = NeuralNetwork(2, 3, 2, 0.1, seed=0)
    reference = make_reference(net)
    train_rows(reference, np.tile(rows, (epochs, 1)), np.tile(targets, (epochs, 1)))
    assert compute_relative_error(net.fit(rows, targets, epochs).weights, reference.weights) < 1e-4


def test_fit_any_thread_count_gives_identical_weights(mnist_train):
    rows, targets = to_book_rows(mnist_train[:500])
    serial, parallel = (
        NeuralNetwork(784, 200, 10, 0.1, seed=0).fit(rows, targets, threads=threads)
        for threads in (1, 2)
    )
    assert compute_relative_error(serial.weights, parallel.weights) == 0


def test_fit_overridden_train_is_called_for_each_row():
    class CountingNetwork(NeuralNetwork):
        def train(self, inputs_list, targets_list):
            first_inputs.append(inputs_list[0])
            super().train(inputs_list, targets_list)

    first_inputs, rows, targets = [], [[1, 0], [2, 1]], [[0.99], [0.01]]
    net = CountingNetwork(2, 3, 1, 0.3, seed=0).fit(rows, targets, epochs=2)
    expected = NeuralNetwork(2, 3, 1, 0.3, seed=0).fit(rows, targets, epochs=2)
    assert first_inputs == [1, 2, 1, 2]
    assert compute_relative_error(net.weights, expected.weights) < 1e-6


def test_fit_divergence_raises_and_keeps_weights():
    net = NeuralNetwork(2, 3, 1, 1e29, seed=0, activation="relu", rule="book")
    before = copy.deepcopy(net)
    with pytest.raises(DivergedError):
        net.fit([[1e30, 1], [1, -1e30]], [[1], [0]], epochs=3)
    assert compute_relative_error(net.weights, before.weights) == 0


@pytest.mark.parametrize("activation", numpy_network.ACTIVATIONS)
def test_train_gradient_rule_matches_finite_differences(activation):
    inputs, targets, epsilon = [0.3, -1, 0.8], np.array([0.9, 0.1]), 1e-6
    net = NeuralNetwork(3, [6, 5], 2, 1.0, seed=0, bias=True, activation=activation)
    reference = make_reference(net)
    net.train(inputs, targets)
    assert (net.wih != reference.weights[0]).any()
    for before, after in (reference.weights[0], net.wih), (reference.biases[0], net.biases[0]):
        for index in np.ndindex(before.shape):
            value, losses = before[index], []
            for before[index] in value + epsilon, value - epsilon, value:
                losses.append(((targets - reference.query(inputs)) ** 2).sum() / 2)
            gradient = (losses[0] - losses[1]) / (2 * epsilon)
            assert value - after[index] == pytest.approx(gradient, abs=2e-7)


def test_train_and_fit_any_array_layout_give_same_weights():
    rows, targets = np.random.default_rng(0).integers(0, 2, (2, 40, 3))
    expected = NeuralNetwork(3, 3, 3, 0.3, seed=0).fit(rows.tolist(), targets.tolist()).weights
    for convert in list, np.atleast_2d, lambda row: row[:, None]:
        net = inknet.neuralNetwork(
            inputnodes=3, hiddennodes=3, outputnodes=3, learningrate=0.3, seed=0
        )
        train_rows(net, map(convert, rows), map(convert, targets))
        assert compute_relative_error(net.weights, expected) < 1e-5
    negative_stride = rows[::-1].astype(float)[::-1]
    layouts = np.asfortranarray(rows, float), rows.astype(bool), rows.astype(">f4"), negative_stride
    for layout in layouts:
        net = NeuralNetwork(3, 3, 3, 0.3, seed=0).fit(layout, targets)
        assert compute_relative_error(net.weights, expected) == 0
    assert net.query(rows).shape == (3, 40)


def test_trace_concurrent_calls_return_own_activations():
    net = NeuralNetwork(300, [200, 100], 10, 0.1, seed=0)
    rows = np.random.default_rng(0).random((8, 300))
    expected = [np.vstack(net.trace(row)) for row in rows]
    with ThreadPoolExecutor(4) as pool:
        traces = pool.map(net.trace, np.tile(rows, (100, 1)), timeout=TIMEOUT_SECONDS)
        for index, activations in enumerate(traces):
            np.testing.assert_array_equal(np.vstack(activations), expected[index % len(rows)])


@pytest.mark.parametrize(
    ("init", "std"), [("fan_in", 1 / 20), ("fan_out", 1 / 10), ("uniform", 12**-0.5)]
)
def test_constructor_init_sets_weight_std(init, std):
    net = NeuralNetwork(400, 100, 2, 0.1, seed=0, init=init)
    assert net.wih.std() == pytest.approx(std, rel=0.02)


def test_constructor_without_seed_follows_global_seed():
    matrices = []
    for seed in 1, 1, 2:
        np.random.seed(seed)  # noqa: NPY002
        matrices.append(NeuralNetwork(3, 3, 3, 0.5).wih.tolist())
    assert matrices[0] == matrices[1] != matrices[2]


@pytest.mark.parametrize(
    ("hidden", "activation", "expected"),
    [(3, "sigmoid", "book"), ([3, 3], "sigmoid", "gradient"), (3, "relu", "gradient")],
)
def test_constructor_without_rule_selects_default(hidden, activation, expected):
    assert NeuralNetwork(3, hidden, 3, 0.1, activation=activation).rule == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: net.train([1, 2], [0, 1]), "inputs_list must have 3 values, got 2"),
        (lambda net: net.train([1, 2, 3], [0]), "targets_list must have 2 values, got 1"),
        (lambda net: net.train([1, np.nan, 3], [0, 1]), "NaN"),
        (lambda net: net.train([1, 2, 3], [0, np.inf]), "NaN"),
        (lambda net: net.query(["a", "b", "c"]), "numbers"),
        (lambda net: net.trace([[1, 2, 3]] * 2), "3 values, got 6"),
        (lambda net: net.fit([[1, 2, 3], [1, np.inf, 3]], [[0, 1]] * 2), r"^rows\[1\]"),
        (lambda net: net.fit([[1, 2, 3]], [[np.nan, 1]]), r"target_rows\[0\]"),
        (lambda net: net.fit([[1, 2, 3]], [[0, 1]] * 2), "got 1 and 2"),
        (lambda net: setattr(net, "wih", np.zeros((3, 4))), r"\(4, 3\).*\(3, 4\)"),
        (lambda net: setattr(net, "weights", [np.zeros((4, 3)), [1]]), "shape"),
        (lambda net: setattr(net, "biases", [np.zeros(4)]), "biases must have"),
        (lambda net: setattr(net, "lr", np.nan), "rate"),
        (lambda net: net.backquery([0, 1]), "between 0 and 1"),
        (lambda net: NeuralNetwork(3, 0, 2, 0.1), "hiddennodes"),
        (lambda net: NeuralNetwork(3, 3, 2, 0.1, activation="linear"), "activation"),
        (lambda net: NeuralNetwork(3, 3, 2, 0.1, bias="no"), "bias"),
        (lambda net: NeuralNetwork(10**6, 10**6, 2, 0.1), "200,000,000"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"activation": "relu", "bias": True}], ids=str)
def test_network_invalid_argument_raises_and_keeps_weights(call, message, options):
    net = NeuralNetwork(3, 4, 2, 0.1, seed=0, **options)
    before = copy.deepcopy(net)
    with pytest.raises(InknetError, match=message):
        call(net)
    assert compute_relative_error(net.weights, before.weights) == 0
    net.train([1, 2, 3], [0, 1])
    assert 0 < compute_relative_error(net.weights, before.weights) < 1


def test_activation_function_assignment_raises():
    net = NeuralNetwork(3, 3, 3, 0.1)
    assert net.activation_function(1.05) == pytest.approx(0.7408, abs=1e-4)
    assert net.inverse_activation_function(0.7408) == pytest.approx(1.05, abs=1e-3)
    with pytest.raises(AttributeError, match="activation="):
        net.activation_function = np.tanh
    with pytest.raises(AttributeError, match="activation="):
        type("TanhNetwork", (NeuralNetwork,), {"activation_function": np.tanh})


def test_weights_assignment_copies_and_other_views_stay_live():
    net = NeuralNetwork(3, 3, 3, 0.5)
    first, second, outputs = net.wih, net.who, net.query([1, 2, 3])
    net.wih, net.who = net.who, net.wih
    assert (net.wih == second).all() and (net.who == first).all() and (first != second).any()
    net.weights[:] = first, second
    assert (net.query([1, 2, 3]) == outputs).all()
    view = net.who
    net.wih = second
    net.who *= 2
    net.fit([[1, 2, 3]], [[0, 1, 0]])
    view[:] = 0
    assert (net.query([1, 2, 3]) == 0.5).all()


def test_biases_assignment_changes_outputs():
    net = NeuralNetwork(1, [], 2, 0.5, bias=True)
    net.biases = [[1.05, 0]]
    net.biases[0][1] = 0.6
    np.testing.assert_allclose(net.query([0]), [[0.7408], [0.6457]], atol=5e-5)


@pytest.mark.parametrize("options", [{}, *VARIANTS], ids=str)
def test_pickle_copy_trains_independently(options):
    net = NeuralNetwork(3, 4, 3, 0.5, seed=0, **options).fit(np.eye(3), np.eye(3))
    clone, outputs = pickle.loads(pickle.dumps(net)), net.query([1, 0, 1])
    assert repr(clone) == repr(net) and (clone.query([1, 0, 1]) == outputs).all()
    clone.train([1, 0, 1], [1, 0, 0])
    assert (net.query([1, 0, 1]) == outputs).all() and (clone.query([1, 0, 1]) != outputs).any()


@pytest.mark.parametrize("options", [{}, *VARIANTS[:3]], ids=str)
def test_save_round_trips_as_network_model_and_onnx_exports(options, mnist_train, tmp_path):
    rows, targets = to_book_rows(mnist_train[:2000])
    rate = 0.03 if "activation" in options else 0.2
    net = NeuralNetwork(784, 50, 10, rate, seed=0, **options).fit(rows, targets, 2)
    net.save(tmp_path / "net")
    loaded, model = NeuralNetwork.load(tmp_path / "net"), inknet.load_model(tmp_path / "net")
    outputs = net.query(rows[:50]).T
    assert repr(loaded) == repr(net) and (outputs == loaded.query(rows[:50]).T).all()
    for samples in rows[:50], mnist_train.samples[:50]:
        np.testing.assert_allclose(model.outputs(samples), outputs, atol=1e-4)
    session = onnxruntime.InferenceSession(model.to_onnx())
    [graph_input] = session.get_inputs()
    batch = rows[:50].astype(np.float32).reshape(50, *graph_input.shape[1:])
    exported = session.run(None, {graph_input.name: batch})[0]
    np.testing.assert_allclose(exported, model.probabilities(rows[:50]), atol=1e-4)
    image = net.backquery([0.99] + [0.01] * 9)
    assert image.shape == (784, 1) and net.query(image).argmax() == 0


@pytest.mark.parametrize("hidden", [[], 20])
def test_commands_saved_variant_explain_and_continue_training(hidden, mnist_train, run_cli):
    rows, targets = to_book_rows(mnist_train[:300])
    net = NeuralNetwork(784, hidden, 10, 0.02, seed=0, bias=True, activation="tanh")
    net.fit(rows, targets).save("net.safetensors")
    run_cli("explain", "net.safetensors", "mnist:test", "--row", 7)
    run_cli("convert", "mnist:train", "--rows", "0:300", "-o", "train.csv")
    run_cli("train", "train.csv", "--from", "net.safetensors", "--epochs", 1, "-o", "continued")
    continued = NeuralNetwork.load("continued")
    net.fit(rows, targets)
    assert repr(continued) == repr(net)
    assert compute_relative_error(continued.weights, net.weights) < 1e-4
    assert compute_relative_error(continued.biases, net.biases) < 1e-3
