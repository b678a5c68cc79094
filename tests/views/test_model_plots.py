import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import inknet
from inknet.views.introspection import (
    compute_backquery_images,
    compute_first_layer_images,
    format_layer,
)
from inknet.views.model_plots import _plot_training


def test_compute_first_layer_images_grayscale_equals_weights(models):
    book, conv = models["book"], models["conv"]
    assert (compute_first_layer_images(book)[3].ravel() == book.weights["0.weights"][3]).all()
    assert (compute_first_layer_images(conv) == conv.weights["0.weights"][..., 0]).all()
    assert compute_first_layer_images(models["table"]).shape == (5, 1, 3)


def test_compute_first_layer_images_color_keeps_or_averages_channels(models):
    model = models["color"]
    expected = model.weights["0.weights"].reshape(6, 8, 8, 3)
    np.testing.assert_array_equal(compute_first_layer_images(model, keep_color=True), expected)
    np.testing.assert_array_equal(compute_first_layer_images(model), expected.mean(axis=-1))


def test_compute_backquery_images_book_model_resembles_class_means(models, mnist_test):
    images = compute_backquery_images(models["book"]).reshape(10, -1)
    means = np.array([mnist_test.samples[mnist_test.labels == k].mean(axis=0) for k in range(10)])
    similarity = (images - images.mean(axis=0)) @ (means - means.mean(axis=0)).T
    assert (similarity.argmax(axis=1) == range(10)).sum() >= 8


def test_compute_backquery_images_other_model_returns_none(models):
    assert compute_backquery_images(models["conv"]) is None


def test_compute_first_layer_images_residual_returns_its_first_filters(models):
    model = models["residual"]
    images = compute_first_layer_images(model, keep_color=True)
    np.testing.assert_array_equal(images, model.weights["0.0.weights"])


def test_inspect_residual_model_describes_layers_and_trained_parameters(run_cli, models):
    models["residual"].save("residual")
    layers = run_cli("inspect", "residual", "--json")["layers"]
    assert [(layer["layer"], layer["parameters"]) for layer in layers] == [
        ("residual block of 1 layer", 3 * 27 + 3),
        ("3×3 convolution, stride 2, batch norm, relu", 5 * 27 + 5 + 5),
        ("global average pooling", 0),
        ("dense, linear", 3 * 5 + 3),
    ]


@pytest.mark.parametrize(("patience", "stop_reason"), [(1, "early"), (50, None)])
def test_training_plot_after_resumed_early_stopping_marks_kept_epoch(
    models, table_data, patience, stop_reason
):
    start = models["table"]
    options = {"validation": 0.3, "patience": patience, "epochs": 40, "rate": 5}
    model = inknet.train(table_data, start=start, **options)
    assert model.settings["stopped"] == stop_reason
    marker = _plot_training.__wrapped__(model).axes[0].lines[-1]
    assert marker.get_xdata()[0] == len(start.history) + model.settings["best_epoch"]


def test_format_layer_unknown_class_returns_its_label():
    assert format_layer(SimpleNamespace(label="attention")) == "attention"


def test_text_views_import_does_not_load_matplotlib():
    code = (
        "import sys, inknet.views.forward_trace, inknet.views.worked_example, inknet.sweeps.api;"
        "sys.exit('matplotlib' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False, timeout=120).returncode == 0


@pytest.mark.parametrize(
    ("name", "expected_plots"),
    [
        ("book", ["backquery", "training", "weights"]),
        ("conv", ["training", "weights"]),
        ("table", ["backquery", "training", "weights"]),
        ("color", ["backquery", "training", "weights"]),
    ],
)
def test_inspect_each_model_writes_its_plots(run_cli, models, name, expected_plots):
    models[name].save(name)
    description = run_cli("inspect", name, "--json")
    assert description["parameters"] == sum(array.size for array in models[name].weights.values())
    assert sorted(path.stem for path in Path(f"{name}-inside").iterdir()) == expected_plots
    for path in description["pictures"].values():
        with Image.open(path) as image:
            assert np.asarray(image.convert("L")).std() > 10


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_inspect_book_network_with_bias_counts_biases_and_backqueries(run_cli, activation):
    inknet.NeuralNetwork(3, 4, 2, 0.3, seed=0, bias=True, activation=activation).save("network")
    description = run_cli("inspect", "network", "--json")
    layers = [(layer["layer"], layer["parameters"]) for layer in description["layers"]]
    assert layers == [(f"dense, {activation}", 16), ("dense, sigmoid", 10)]
    assert list(description["pictures"]) == ["weights", "backquery"]


def test_inspect_model_without_history_omits_training_plot(run_cli):
    inknet.NeuralNetwork(3, [], 2, 0.3, seed=0).save("untrained")
    text = run_cli("inspect", "untrained", "-o", "plots").stdout
    assert "3-2, 6 parameters" in text
    assert "training.png" not in text


def test_inspect_with_model_as_output_writes_nothing(run_cli, models):
    models["table"].save("plots/backquery.png")
    content = Path("plots/backquery.png").read_bytes()
    run_cli("inspect", "plots/backquery.png", "-o", "plots", status=1)
    assert [path.read_bytes() for path in Path("plots").iterdir()] == [content]
