from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import inknet
from inknet.data.export import save_data

pytestmark = pytest.mark.usefixtures("model_files")


def test_explain_book_model_matches_numpy_forward_pass(run_cli, models, mnist_test):
    trace = run_cli("explain", "book", "mnist:test", "--row", 3, "--json")
    inputs = mnist_test.samples[3] / 255 * 0.99 + 0.01
    hidden = 1 / (1 + np.exp(-models["book"].weights["0.weights"] @ inputs))
    np.testing.assert_allclose(np.ravel(trace["inputs"]), inputs, atol=1e-6)
    np.testing.assert_allclose(trace["layers"][0]["outputs"], hidden, atol=1e-5)
    assert (trace["answer"], trace["label"]) == (models["book"].predict(mnist_test.samples[3]), 0)


def test_explain_convolutional_model_keeps_feature_map_shapes(run_cli):
    trace = run_cli("explain", "conv", "-o", "trace.png", "--json")
    assert [np.shape(layer["outputs"]) for layer in trace["layers"]] == [(12, 12, 4), (12,)]
    with Image.open("trace.png") as image:
        assert image.width > 1000


def test_explain_residual_model_traces_each_top_level_layer(run_cli, color_data):
    save_data(color_data, Path("color.npz"))
    trace = run_cli("explain", "residual", "color.npz", "-o", "trace.png", "--json")
    _, feature_maps, means = (np.array(layer["outputs"]) for layer in trace["layers"])
    assert feature_maps.shape == (4, 4, 5)
    np.testing.assert_allclose(means, feature_maps.mean(axis=(0, 1)), atol=1e-6)


def test_explain_mnist_style_image_equals_its_row(run_cli, mnist_test):
    Image.fromarray(mnist_test.samples[0].reshape(28, 28)).save("seven.png")
    expected = run_cli("explain", "book", "--json")["outputs"]
    assert run_cli("explain", "book", "seven.png", "--json")["outputs"] == expected


def test_explain_photo_is_normalized_unless_as_is(run_cli, mnist_test):
    inverted = 255 - mnist_test.samples[0].reshape(28, 28)
    Image.fromarray(np.pad(inverted, (5, 40), "edge")).resize((300, 300)).save("photo.jpg")
    assert run_cli("explain", "book", "photo.jpg", "--json")["answer"] == 7
    assert np.median(run_cli("explain", "book", "photo.jpg", "--as-is", "--json")["inputs"]) > 0.9


def test_explain_dark_on_light_row_is_inverted_unless_as_is(run_cli, mnist_test):
    save_data(replace(mnist_test[:1], samples=255 - mnist_test.samples[:1]), Path("light.npz"))
    trace = run_cli("explain", "book", "light.npz", "--json")
    assert (trace["answer"], trace["origin"]) == (7, "row 0 of light.npz, inverted")
    trace = run_cli("explain", "book", "light.npz", "--as-is", "--json")
    assert (np.median(trace["inputs"]), trace["origin"]) == (1, "row 0 of light.npz")


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_explain_book_network_with_bias_matches_its_trace(run_cli, write_file, activation):
    network = inknet.NeuralNetwork(3, 6, 2, 0.3, seed=0, bias=True, activation=activation)
    network.train([0.5, -2, 1], [0.99, 0.01])
    network.save("network")
    path = write_file("a,b,c\n0.5,-2,1\n")
    trace = run_cli("explain", "network", path, "--label", "none", "-o", "trace.png", "--json")
    _, hidden, outputs = network.trace([0.5, -2, 1])
    assert trace["layers"][0]["layer"] == f"dense, {activation}"
    np.testing.assert_allclose(trace["layers"][0]["outputs"], hidden[:, 0], atol=1e-5)
    np.testing.assert_allclose(trace["outputs"], outputs[:, 0], atol=1e-5)
    text = " ".join(run_cli("explain", "network", path, "--label", "none").stdout.split())
    assert f"counted from 0: {abs(hidden).argmax()} (" in text


def test_explain_light_background_model_does_not_invert_image(run_cli, mnist_test):
    data = replace(mnist_test[:100], samples=255 - mnist_test.samples[:100])
    model = inknet.train(data, hidden=5, epochs=1)
    model.save("light")
    Image.fromarray(data.samples[0].reshape(28, 28)).save("seven.png")
    trace = run_cli("explain", "light", "seven.png", "--json")
    assert trace["outputs"] == model.outputs(data.samples[0]).tolist()


def test_explain_color_image_is_traced_and_drawn_in_color(run_cli, models, color_data):
    Image.fromarray(color_data.samples[1].reshape(8, 8, 3)).save("green.png")
    trace = run_cli("explain", "color", "green.png", "-o", "trace.png", "--json")
    assert np.shape(trace["inputs"]) == (8, 8, 3)
    assert trace["outputs"] == models["color"].outputs(color_data.samples[1]).tolist()
    with Image.open("trace.png") as image:
        red, green, blue = np.asarray(image.convert("RGB"), int).transpose(2, 0, 1)
    assert np.mean(green > np.maximum(red, blue) + 40) > 0.1


def test_explain_table_escapes_control_characters(run_cli, table_data):
    save_data(table_data, Path("table.npz"))
    text = run_cli("explain", "table", "table.npz", "--row", 2).stdout
    assert "<c>" in text
    assert "\x1b" not in text


def test_explain_with_encoding_decodes_the_table(run_cli, write_file):
    rows = [f"{row % 2 + row / 100},{['да', 'нет'][row % 2]}" for row in range(20)]
    path = write_file("\n".join(["x,label", *rows]).encode("iso8859-5"))
    inknet.train(path, "book", hidden=2, encoding="iso8859-5").save("cyrillic")
    assert (
        run_cli("explain", "cyrillic", path, "--encoding", "iso8859-5", "--json")["label"] == "да"
    )
    assert run_cli("explain", "cyrillic", path, "--encoding", "latin-1", "--json")["label"] == "ÔÐ"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("book --row 10000", "got 10000"),
        ("book blank.png --row 1", "got 1"),
        ("book blank.png", "blank.png"),
        ("table blank.png", "3 features"),
        ("book -o a.pdf", "a.pdf"),
    ],
)
def test_explain_with_invalid_input_names_the_value(run_cli, arguments, expected):
    Image.new("L", (99, 99), 255).save("blank.png")
    assert expected in run_cli("explain", *arguments.split(), status=1).stderr


@pytest.mark.parametrize(
    ("source", "output"),
    [("mnist:test", "book"), ("images/7/a.png", "images/7/a.png"), ("images", "images/7/a.png")],
)
def test_explain_with_input_as_output_keeps_the_file(run_cli, mnist_test, source, output):
    Path("images/7").mkdir(parents=True)
    Image.fromarray(mnist_test.samples[0].reshape(28, 28)).save("images/7/a.png")
    content = Path(output).read_bytes()
    run_cli("explain", "book", source, "-o", output, status=1)
    assert Path(output).read_bytes() == content
