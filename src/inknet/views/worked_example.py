"""Worked examples: a small network's forward pass and one update, number by number.

Outputs and updated weights come from a real `NeuralNetwork`. The intermediate values, which it
does not expose, are recomputed from its weights and activations.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from inknet._utils.formatting import format_count, format_heading, format_text_table, wrap_paragraph
from inknet._utils.typing import Array
from inknet.book import NeuralNetwork
from inknet.errors import InknetError, check_number

type Vector = Sequence[float]
type Matrix = Sequence[Vector]

MAX_NODES = 20
MAX_MATRICES = 10
_MAX_MAGNITUDE = 1e6
_JSON_DECIMALS = 7  # The network computes in float32.


class _ExampleInputs(NamedTuple):
    weights: Sequence[Matrix]
    inputs: Vector
    targets: Vector | None


# The book's examples, by input count.
_BOOK_EXAMPLES = {
    2: _ExampleInputs(weights=[[[0.9, 0.3], [0.2, 0.8]]], inputs=(1.0, 0.5), targets=None),
    3: _ExampleInputs(
        weights=[
            [[0.9, 0.3, 0.4], [0.2, 0.8, 0.2], [0.1, 0.5, 0.6]],
            [[0.3, 0.7, 0.5], [0.6, 0.5, 0.2], [0.8, 0.1, 0.9]],
        ],
        inputs=(0.9, 0.1, 0.8),
        targets=(0.01, 0.01, 0.99),
    ),
}


@dataclass(frozen=True)
class LayerForward:
    """One layer's forward pass: outputs = sigmoid(weights @ inputs)."""

    weights: Array  # (nodes, inputs)
    inputs: Array
    preactivations: Array
    outputs: Array

    def to_json(self) -> dict[str, Any]:
        return {
            "weights": _to_rounded_list(self.weights),
            "inputs": _to_rounded_list(self.inputs),
            "sums": _to_rounded_list(self.preactivations),
            "outputs": _to_rounded_list(self.outputs),
        }


@dataclass(frozen=True)
class LayerUpdate:
    """One layer's backward pass and weight update."""

    errors: Array  # At the layer's outputs.
    deltas: Array  # errors * outputs * (1 - outputs)
    weight_changes: Array
    new_weights: Array

    def to_json(self) -> dict[str, Any]:
        return {
            "errors": _to_rounded_list(self.errors),
            "sloped": _to_rounded_list(self.deltas),
            "change": _to_rounded_list(self.weight_changes),
            "weights": _to_rounded_list(self.new_weights),
        }


@dataclass(frozen=True)
class NetworkUpdate:
    """One training step, and the outputs that the same inputs give after it."""

    targets: Array
    rate: float
    rule: str
    layers: list[LayerUpdate]
    new_outputs: Array

    def to_json(self) -> dict[str, Any]:
        return {
            "targets": _to_rounded_list(self.targets),
            "rate": self.rate,
            "rule": self.rule,
            "layers": [layer.to_json() for layer in self.layers],
            "outputs": _to_rounded_list(self.new_outputs),
        }


@dataclass(frozen=True)
class WorkedExample:
    """A forward pass, with an update if there are targets."""

    layers: list[LayerForward]
    update: NetworkUpdate | None

    def to_json(self) -> dict[str, Any]:
        return {
            "layers": [layer.to_json() for layer in self.layers],
            "update": None if self.update is None else self.update.to_json(),
        }


def _to_rounded_list(array: Array) -> Any:
    return array.astype(np.float64).round(_JSON_DECIMALS).tolist()


def compute_worked_examples(
    weights: Sequence[Matrix] | None = None,
    inputs: Vector | None = None,
    targets: Vector | None = None,
    rate: float = 0.1,
    rule: str | None = None,
) -> list[WorkedExample]:
    """Compute worked examples, taking omitted values from the book's example of the same size.

    The parameters are those of `compute_worked_example`.

    Returns
    -------
    One example, or both of the book's if `weights`, `inputs` and `targets` are all omitted.
    """
    if weights:
        input_count = len(weights[0][0])
        if inputs is None:
            if input_count not in _BOOK_EXAMPLES:
                raise InknetError(
                    f"--weights takes {format_count(input_count, 'input')}, so --inputs is "
                    "required: there are default inputs only for 2 or 3."
                )
            inputs = _BOOK_EXAMPLES[input_count].inputs
        return [compute_worked_example(weights, inputs, targets, rate, rule)]
    node_count = len(inputs or targets or ())
    if node_count and node_count not in _BOOK_EXAMPLES:
        raise InknetError(
            f"{'--inputs' if inputs else '--targets'} has {format_count(node_count, 'value')}, so "
            "--weights is required: the built-in networks have 2 or 3 nodes in each layer."
        )
    examples = [_BOOK_EXAMPLES[node_count]] if node_count else _BOOK_EXAMPLES.values()
    return [
        compute_worked_example(
            example.weights, inputs or example.inputs, targets or example.targets, rate, rule
        )
        for example in examples
    ]


def compute_worked_example(
    weights: Sequence[Matrix], inputs: Vector, targets: Vector | None, rate: float, rule: str | None
) -> WorkedExample:
    """Run one sample through a sigmoid network without biases, and record every step.

    Parameters
    ----------
    weights : a (nodes, inputs) matrix for each layer.
    inputs : (inputs,) for the first layer.
    targets : (nodes,) for the last layer, or None for a forward pass only.
    rate : the learning rate.
    rule : "book", "gradient", or None for the default of `NeuralNetwork`.
    """
    _validate_example(weights, inputs, targets or ())
    check_number("rate", rate, below=_MAX_MAGNITUDE)
    *hidden_sizes, output_count = map(len, weights)
    network = NeuralNetwork(len(inputs), hidden_sizes, output_count, rate, rule=rule)
    network.weights = weights
    activations = [column[:, 0] for column in network.trace(inputs)]
    matrices = [matrix.astype(np.float64) for matrix in network.weights]
    layers = [
        LayerForward(matrix, layer_inputs, matrix @ layer_inputs, outputs)
        for matrix, layer_inputs, outputs in zip(
            matrices, activations[:-1], activations[1:], strict=True
        )
    ]
    if targets is None:
        return WorkedExample(layers, None)

    network.train(inputs, targets)
    updates: list[LayerUpdate] = []
    errors = np.array(targets) - activations[-1]
    for layer, new_weights in zip(reversed(layers), reversed(network.weights), strict=True):
        deltas = errors * layer.outputs * (1 - layer.outputs)
        changes = new_weights - layer.weights
        updates.insert(0, LayerUpdate(errors, deltas, changes, new_weights.copy()))
        errors = layer.weights.T @ (errors if network.rule == "book" else deltas)
    new_outputs = network.query(inputs)[:, 0]
    update = NetworkUpdate(np.array(targets), rate, network.rule, updates, new_outputs)
    return WorkedExample(layers, update)


def _validate_example(weights: Sequence[Matrix], inputs: Vector, targets: Vector) -> None:
    max_node_count = max(len(inputs), *map(len, weights))
    if len(weights) > MAX_MATRICES or max_node_count > MAX_NODES:
        raise InknetError(
            f"The example has {format_count(len(weights), 'layer')} of up to {max_node_count} "
            f"nodes; the limits are {MAX_MATRICES} layers and {MAX_NODES} nodes."
        )
    input_count = len(inputs)
    for matrix_number, matrix in enumerate(weights, 1):
        for row_number, row in enumerate(matrix, 1):
            if len(row) != input_count:
                raise InknetError(
                    f"Row {row_number} of matrix {matrix_number} in --weights has "
                    f"{format_count(len(row), 'value')}; expected {input_count}, one for each "
                    'input. A matrix has a row for each receiving node, separated by ";".'
                )
        input_count = len(matrix)
    if targets and len(targets) != input_count:
        raise InknetError(
            f"--targets has {format_count(len(targets), 'value')}; expected {input_count}, one "
            "for each output."
        )
    all_weights = np.concatenate([np.ravel(matrix) for matrix in weights])
    for name, values in ("--weights", all_weights), ("--inputs", inputs), ("--targets", targets):
        for value in values:
            if not abs(value) < _MAX_MAGNITUDE:
                raise InknetError(f"{name} must be within ±{_MAX_MAGNITUDE:,.0f}, got {value}.")


def format_worked_example(example: WorkedExample, show_nodes: bool) -> str:
    """Return `example` as text, with each node's products and sum if `show_nodes` is True."""
    layers = example.layers
    sizes = [len(layers[0].inputs), *(len(layer.outputs) for layer in layers)]
    blocks = [
        format_heading(f"A {'-'.join(map(str, sizes))} network, forward"),
        f"Inputs: {_format_vector(layers[0].inputs)}",
    ]
    if show_nodes:
        blocks.append(
            wrap_paragraph(
                "A node multiplies each incoming signal by its link's weight, adds the products, "
                "and squashes the sum with the sigmoid, 1 / (1 + e^-sum)."
            )
        )
    for layer, name in zip(layers, _make_layer_names(len(layers)), strict=True):
        if show_nodes:
            blocks += [_format_node(layer, index, name) for index in range(len(layer.outputs))]
        subject = "The same as a matrix product" if show_nodes else f"The {name} layer"
        blocks += [
            f"{subject}, with a row of weights for each node:",
            _format_equation(
                ("weights", layer.weights),
                "*",
                ("signals", layer.inputs),
                "=",
                ("sums", layer.preactivations),
                "sigmoid ->",
                ("outputs", layer.outputs),
            ),
        ]
    if example.update:
        blocks += _format_backward_pass(layers, example.update)
        blocks += _format_update(layers, example.update)
    return "\n\n".join(blocks)


def _make_layer_names(layer_count: int) -> list[str]:
    if layer_count == 2:
        return ["hidden", "output"]
    return [*(f"hidden {number}" for number in range(1, layer_count)), "output"]


def _format_node(layer: LayerForward, index: int, layer_name: str) -> str:
    weights, products = layer.weights[index], layer.weights[index] * layer.inputs
    total = _format_number(layer.preactivations[index])
    exponent = _format_number(-layer.preactivations[index])
    lines = [
        f"{layer_name.capitalize()}, node {index + 1}",
        *(
            f"  {_format_number(value)} * {_format_operand(weight)} = {_format_number(product)}"
            for value, weight, product in zip(layer.inputs, weights, products, strict=True)
        ),
        f"  sum: {' + '.join(map(_format_operand, products))} = {total}",
        f"  sigmoid({total}) = 1 / (1 + e^{exponent}) = {_format_number(layer.outputs[index])}",
    ]
    return "\n".join(lines)


def _format_backward_pass(layers: list[LayerForward], update: NetworkUpdate) -> list[str]:
    blocks = [
        format_heading("Its errors, flowing back"),
        _format_equation(
            ("targets", update.targets),
            "-",
            ("outputs", layers[-1].outputs),
            "=",
            ("errors", update.layers[-1].errors),
        ),
    ]
    names = _make_layer_names(len(layers))
    for index in reversed(range(1, len(layers))):
        if update.rule == "book":
            rule_text = "The book's rule sends the errors back as they are."
            operand = "errors", update.layers[index].errors
        else:
            rule_text = (
                "The gradient rule multiplies each by its node's slope, output * (1 - output)."
            )
            operand = "errors * slopes", update.layers[index].deltas
        blocks += [
            wrap_paragraph(
                f"Each node of the {names[index - 1]} layer takes a share of the errors "
                "after it, by the weights of its links. That is the same matrix, with its rows "
                f"turned into columns. {rule_text}"
            ),
            _format_equation(
                ("weights, transposed", layers[index].weights.T),
                "*",
                operand,
                "=",
                ("shares", update.layers[index - 1].errors),
            ),
        ]
    return blocks


def _format_update(layers: list[LayerForward], update: NetworkUpdate) -> list[str]:
    blocks = [
        format_heading(f"One update, at rate {update.rate:g}"),
        "  change = rate * error * slope * signal,  where slope = output * (1 - output)",
        "The error and the slope are the receiving node's. The signal is what the link carries.",
    ]
    names = _make_layer_names(len(layers))
    for index in reversed(range(len(layers))):
        layer, layer_update = layers[index], update.layers[index]
        slope = layer.outputs[0] * (1 - layer.outputs[0])
        factors = " * ".join(map(_format_operand, (layer_update.errors[0], slope, layer.inputs[0])))
        blocks += [
            f"Into the {names[index]} layer, the first change is {update.rate:g} * {factors} = "
            f"{_format_number(layer_update.weight_changes[0, 0])}.",
            _format_equation(
                ("weights", layer.weights),
                "+",
                ("changes", layer_update.weight_changes),
                "=",
                ("new", layer_update.new_weights),
            ),
        ]
    old_outputs, new_outputs = layers[-1].outputs, update.new_outputs
    old_loss, new_loss = (
        float(np.sum((update.targets - outputs) ** 2)) for outputs in (old_outputs, new_outputs)
    )
    trend = "falls" if new_loss < old_loss else "rises" if new_loss > old_loss else "stays"
    blocks.append(
        f"The same inputs now give {_format_vector(new_outputs)}, in place of "
        f"{_format_vector(old_outputs)}.\nThe sum of the squared errors {trend}: "
        f"{_format_number(old_loss)} before, {_format_number(new_loss)} now."
    )
    return blocks


def _format_equation(*terms: tuple[str, Array] | str) -> str:
    """Lay out (title, matrix) pairs and operators side by side, vertically centred."""
    height = max(len(term[1]) for term in terms if not isinstance(term, str))
    columns = []
    for term in terms:
        title, lines = ("", [term]) if isinstance(term, str) else (term[0], _format_matrix(term[1]))
        top_padding = (height - len(lines)) // 2
        bottom_padding = height - len(lines) - top_padding
        columns.append([title, *[""] * top_padding, *lines, *[""] * bottom_padding])
    return format_text_table(list(zip(*columns, strict=True)), left_column_count=len(columns))


def _format_matrix(matrix: Array) -> list[str]:
    """Return bracketed rows with aligned decimal points. A vector is one column."""
    decimals = max(len(_format_number(value).partition(".")[2]) for value in matrix.flat)
    cells = [[f"{value:z.{decimals}f}" for value in row] for row in matrix.reshape(len(matrix), -1)]
    return [f"[{line.removeprefix('  ')}]" for line in format_text_table(cells).splitlines()]


def _format_number(value: float) -> str:
    """Round to four decimals, and strip trailing zeros down to one decimal."""
    text = f"{value:z.4f}".rstrip("0")
    return f"{text}0" if text.endswith(".") else text


def _format_operand(value: float) -> str:
    text = _format_number(value)
    return f"({text})" if text.startswith("-") else text


def _format_vector(vector: Array) -> str:
    return f"({', '.join(map(_format_number, vector))})"
