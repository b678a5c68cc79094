import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inknet.cli.explain import parse_matrix
from inknet.views.worked_example import compute_worked_example, format_worked_example


def test_explain_without_arguments_prints_book_values(run_cli):
    text = run_cli("explain").stdout
    for line in "0.5 * 0.3 = 0.15", "sum: 0.9 + 0.15 = 1.05", "= 0.7408", "= 0.6457", "[0.7263]":
        assert line in text
    first, second = run_cli("explain", "--json")["examples"]
    assert first["update"] is None
    assert second["layers"][1]["outputs"] == pytest.approx([0.7263, 0.7086, 0.7781], abs=1e-4)


def test_explain_json_with_targets_has_stable_keys(run_cli):
    (example,) = run_cli("explain", "--targets", "0.9,0.1", "--json")["examples"]
    assert list(example["layers"][0]) == ["weights", "inputs", "sums", "outputs"]
    assert list(example["update"]) == ["targets", "rate", "rule", "layers", "outputs"]
    assert list(example["update"]["layers"][0]) == ["errors", "sloped", "change", "weights"]


@pytest.mark.parametrize("rule", ["book", "gradient"])
@pytest.mark.parametrize("sizes", [(1, 1), (2, 5, 3), (4, 3, 6, 2)])
def test_compute_worked_example_intermediate_values_reproduce_network_update(sizes, rule):
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=shape).tolist() for shape in zip(sizes[1:], sizes, strict=False)]
    inputs, targets = (rng.random(size).tolist() for size in (sizes[0], sizes[-1]))
    example = compute_worked_example(weights, inputs, targets, 0.7, rule)
    for layer, update in zip(example.layers, example.update.layers, strict=True):
        sigmoid = 1 / (1 + np.exp(-layer.preactivations))
        np.testing.assert_allclose(layer.outputs, sigmoid, atol=1e-6)
        deltas = update.errors * layer.outputs * (1 - layer.outputs)
        expected = layer.weights + 0.7 * np.outer(deltas, layer.inputs)
        np.testing.assert_allclose(update.new_weights, expected, atol=1e-6)
    text = format_worked_example(example, show_nodes=True)
    assert f"{example.update.layers[0].new_weights[0, 0]:.4f}" in text


def test_explain_with_custom_values_computes_their_update(run_cli):
    arguments = ["--weights", "1 -1; 0 2; 1 1", "--weights", "[[1, 0, 0]]", "--inputs", "2,2"]
    (example,) = run_cli("explain", *arguments, "--targets", 1, "--rate", 1, "--json")["examples"]
    assert example["layers"][0]["sums"] == [0, 4, 4]
    output = 1 / (1 + np.exp(-0.5))
    change = example["update"]["layers"][1]["change"][0][0]
    assert change == pytest.approx((1 - output) ** 2 * output * 0.5, abs=1e-6)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.floats(-1e5, 1e5), min_size=1, max_size=3), min_size=1, max_size=3))
def test_parse_matrix_with_any_separators_round_trips(rows):
    assert parse_matrix(str(rows)) == rows
    for separator, row_separator in (",", ";"), (" ", "; "), (", ", "\r\n"):
        text = row_separator.join(separator.join(map(str, row)) for row in rows)
        assert parse_matrix(text) == rows


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        ("--weights 1,2;3", 1, "Row 2 of matrix 1"),
        ("--weights 1,2 --weights 1,2", 1, "Row 1 of matrix 2"),
        ("--weights 1,2,3,4", 1, "--inputs is required"),
        ("--weights " + "1,1;" * 21, 1, "21 nodes"),
        ("--inputs 1,nan", 1, "got nan"),
        ("--inputs 1,2,3,4", 1, "--weights is required"),
        ("--inputs 1,2 --targets 1", 1, "--targets has 1 value; expected 2"),
        ("--weights ;", 2, "got ';'"),
        ("--inputs 1,x", 2, "got '1,x'"),
        ("-o a.png", 2, "--output requires MODEL"),
        ("--encoding utf-8", 2, "--encoding requires MODEL"),
        ("reader --inputs 1,2", 2, "--inputs applies only"),
    ],
)
def test_explain_with_invalid_example_names_the_option(run_cli, arguments, status, expected):
    assert expected in run_cli("explain", *arguments.split(), status=status).stderr
