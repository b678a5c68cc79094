"""The ONNX inputs and the first layer of a network on an encoded table."""

from collections.abc import Sequence
from math import prod

import numpy as np
from onnx import TensorProto

from inknet._utils.typing import Array, FloatArray
from inknet.kernels import sparse as kernels
from inknet.nn.encoding import TableEncoding
from inknet.nn.layers import Dense, Weights
from inknet.nn.onnx_graph import OnnxGraph, OnnxInput, OnnxTensor
from inknet.nn.preprocessing import Preprocessor

_RESERVED_NAMES = "", "probabilities"


def list_onnx_inputs(preprocessor: Preprocessor, columns: Sequence[str] | None) -> list[OnnxInput]:
    """Return one input for each column if any is categorical, and otherwise one for all."""
    number_type = "float64" if preprocessor.needs_float64 else "float32"
    if not (categories := preprocessor.encoding and preprocessor.encoding.categories):
        return [OnnxInput("samples", number_type, prod(preprocessor.shape))]
    inputs, used_names = [], set(_RESERVED_NAMES)
    for index, vocabulary in enumerate(categories):
        name = (columns[index] if columns else "") or f"x{index + 1}"
        while name in used_names:
            name += "_"
        used_names.add(name)
        inputs.append(OnnxInput(name, number_type if vocabulary is None else "string", 1))
    return inputs


def add_encoded_layer(
    graph: OnnxGraph, layer: Dense, weights: Weights, preprocessor: Preprocessor, names: list[str]
) -> OnnxTensor:
    """Add the encoding of the inputs `names` and the first layer, whose arrays are `weights`."""
    encoding, add = preprocessor.encoding, graph.add_node
    assert encoding is not None
    rows = weights["weights"].T
    terms = []
    if not encoding.is_categorical.all():
        numbers = names[0]
        if encoding.categories:
            numbers = add("Concat", *np.array(names)[~encoding.is_categorical].tolist(), axis=1)
        terms.append(
            _add_numeric_term(
                graph, add("Cast", numbers, to=TensorProto.DOUBLE), rows, preprocessor
            )
        )
    for column, vocabulary in enumerate(encoding.categories or ()):
        if vocabulary is not None:
            terms.append(_add_category_term(graph, names[column], rows, encoding, column))
    output = add("Sum", *terms, *([weights["bias"]] if layer.bias else []))
    if layer.activation != "linear":
        output = add(layer.activation.capitalize(), output)
    return OnnxTensor(output, (layer.nodes,), is_flat=True)


def _add_category_term(
    graph: OnnxGraph, name: str, rows: FloatArray, encoding: TableEncoding, column: int
) -> str:
    """Add the lookup of a category's weights. Any other string selects those of a missing cell."""
    assert encoding.categories is not None
    counts = encoding.get_items(encoding.category_counts, column)
    pairs = zip(encoding.categories[column] or (), counts, strict=True)
    keys = ["", *(text for text, count in pairs if count)]
    indices = graph.add_node(
        "LabelEncoder",
        graph.add_node("Reshape", name, (-1,)),
        domain="ai.onnx.ml",
        keys_strings=keys,
        values_int64s=list(range(len(keys))),
        default_int64=0,
    )
    return graph.add_node("Gather", rows[slice(*encoding.input_offsets[column:][:2])], indices)


def _add_numeric_term(
    graph: OnnxGraph, numbers: str, rows: FloatArray, preprocessor: Preprocessor
) -> str:
    """Add the float64 `numbers`' contribution to the preactivations.

    A column's hat functions sum to a piecewise-linear function, which is exported as its value at
    the first knot plus one ramp for each bin.
    """
    encoding, add = preprocessor.encoding, graph.add_node
    assert encoding is not None
    positions = np.cumsum(~encoding.is_categorical) - 1  # Of each column in `numbers`.

    def add_scaling(columns: Array, shift: Array, scale: Array, low: float, high: float) -> str:
        selected = add("Gather", numbers, graph.add_constant(positions[columns], np.int64), axis=1)
        shifted = add("Sub", selected, graph.add_constant(shift, np.float64))
        scaled = add("Mul", shifted, graph.add_constant(scale, np.float64))
        scaled = add("Cast", scaled, to=TensorProto.FLOAT)
        return add("Where", add("IsNaN", scaled), 0.0, add("Clip", scaled, low, high))

    columns = np.flatnonzero(encoding.layout[:, kernels.LINEAR_INPUT] >= 0)
    limit = kernels.MAX_STANDARD_SCORE
    scores = add_scaling(
        columns, preprocessor.shift[columns], preprocessor.scale[columns], -limit, limit
    )
    squares = add("Mul", add("Mul", scores, scores), 1 / kernels.CLIP_LIMIT**2)
    scores = add("Div", scores, add("Sqrt", add("Add", squares, 1.0)))
    terms = [add("MatMul", scores, rows[encoding.layout[columns, kernels.LINEAR_INPUT]])]

    binned = np.flatnonzero(encoding.knot_counts > 0)
    knot_values = [
        rows[first:][:count] for first, _, count in encoding.layout[binned, kernels.HAT_INPUT :]
    ]
    missing_inputs = encoding.layout[:, kernels.MISSING_INPUT]
    columns = np.flatnonzero(~encoding.is_categorical & (missing_inputs >= 0))
    columns = np.union1d(columns, binned)
    if not len(columns):
        return terms[0]
    missing_rows = np.where(missing_inputs[columns, None] >= 0, rows[missing_inputs[columns]], 0)
    if len(binned):
        knots = [encoding.get_items(encoding.knots, column) for column in binned.tolist()]
        starts = np.concatenate([values[:-1] for values in knots])
        widths = np.concatenate([np.diff(values) for values in knots])
        ramps = add_scaling(
            binned.repeat(encoding.knot_counts[binned] - 1), starts, 1 / widths, 0.0, 1.0
        )
        slopes = np.concatenate([np.diff(values, axis=0) for values in knot_values])
        first_values = np.array([values[0] for values in knot_values])
        terms.append(add("Gemm", ramps, slopes, first_values.sum(axis=0)))
        missing_rows[np.isin(columns, binned)] -= first_values
    selected = add("Gather", numbers, graph.add_constant(positions[columns], np.int64), axis=1)
    is_missing = add("Cast", add("IsNaN", selected), to=TensorProto.FLOAT)
    return add("Sum", *terms, add("MatMul", is_missing, missing_rows))
