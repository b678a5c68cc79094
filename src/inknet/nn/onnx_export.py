"""Export to ONNX: rows of samples in, class probabilities out."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from inknet.nn.layers import Dense, Layer, Weights, add_onnx_layers, compute_shapes, select_weights
from inknet.nn.onnx_graph import OnnxGraph, OnnxTensor
from inknet.nn.onnx_tables import add_encoded_layer, list_onnx_inputs
from inknet.nn.preprocessing import Preprocessor
from inknet.nn.sparse import check_first_layer

# Pinned, because older runtimes reject newer versions.
_OPSETS, _IR_VERSION = {"": 17, "ai.onnx.ml": 2}, 8
_TYPES = {"float32": TensorProto.FLOAT, "float64": TensorProto.DOUBLE, "string": TensorProto.STRING}
_MASS_EPSILON, _VARIANCE_EPSILON = 1e-6, 0.01  # As in the `deskew_images` kernel.
_MIN_ACTIVATION = 1e-20  # A runtime may round every sigmoid output to zero.


def _add_deskew(graph: OnnxGraph, source: OnnxTensor) -> OnnxTensor:
    """Add the computation of the `deskew_images` kernel."""
    add, images = graph.add_node, graph.to_images(source)
    height, width, _ = source.shape
    center = np.reshape([(height - 1) / 2, (width - 1) / 2], (2, 1, 1))
    ys, xs = np.indices((height, width)) - center
    foreground = add("Relu", images)
    mass = add("Add", add("ReduceSum", foreground, (1, 2, 3)), _MASS_EPSILON)

    def add_weighted_mean(values: Any) -> str:
        return add("Div", add("ReduceSum", add("Mul", foreground, values), (1, 2, 3)), mass)

    centered_ys = add("Sub", ys, add_weighted_mean(ys))
    variance = add_weighted_mean(add("Mul", centered_ys, centered_ys))
    covariance = add_weighted_mean(add("Mul", centered_ys, xs))
    slant = add("Clip", add("Div", covariance, add("Add", variance, _VARIANCE_EPSILON)), -1.0, 1.0)
    shifts = add("Reshape", add("Mul", slant, centered_ys), (-1, height, width, 1))
    identity_grid = np.stack([2 * xs / width, 2 * ys / height], -1)
    grid = add("Add", add("Mul", shifts, [2 / width, 0]), identity_grid)
    return OnnxTensor(add("GridSample", images, grid), source.shape, is_flat=False)


def _add_preprocessing(graph: OnnxGraph, preprocessor: Preprocessor, name: str) -> OnnxTensor:
    """Add the nodes from the graph's input `name` to the first layer's."""
    if preprocessor.fill_values is not None:
        dtype = np.float64 if preprocessor.needs_float64 else np.float32
        fill_values = graph.add_constant(preprocessor.fill_values, dtype)
        name = graph.add_node("Where", graph.add_node("IsNaN", name), fill_values, name)
    if preprocessor.needs_float64:
        name = graph.add_node("Sub", name, graph.add_constant(preprocessor.shift, np.float64))
        name = graph.add_node("Cast", name, to=TensorProto.FLOAT)
    elif preprocessor.shift.any():
        name = graph.add_node("Sub", name, preprocessor.shift)
    name = graph.add_node("Mul", name, preprocessor.scale)
    tensor = OnnxTensor(name, compute_shapes([], preprocessor.shape)[0], is_flat=True)
    if preprocessor.deskew:
        tensor = _add_deskew(graph, tensor)
    if preprocessor.input_offset:
        tensor = replace(tensor, name=graph.add_node("Add", tensor.name, preprocessor.input_offset))
    return tensor


def _add_outputs(
    graph: OnnxGraph, output_layer: Layer, source: OnnxTensor, class_count: int
) -> dict[str, OnnxTensor]:
    """Add the nodes after the last layer, and return the channels-last outputs by public name."""
    add, name, (*grid_shape, channel_count) = graph.add_node, source.name, source.shape
    outputs = {}
    if not source.is_flat:
        name = add("Transpose", name, perm=[0, 2, 3, 1])
    if channel_count > class_count:
        values = add("Slice", name, (class_count,), (channel_count,), (-1,))
        outputs["values"] = OnnxTensor(values, (*grid_shape, channel_count - class_count), False)
        name = add("Slice", name, (0,), (class_count,), (-1,))
    if isinstance(output_layer, Dense) and output_layer.activation != "linear":
        name = add("Add", name, _MIN_ACTIVATION)
        name = add("Div", name, add("ReduceSum", name, (1,)))
    else:
        name = add("Softmax", name)
    return {"probabilities": OnnxTensor(name, (*grid_shape, class_count), False)} | outputs


def serialize_onnx(
    layers: Sequence[Layer],
    weights: Weights,
    preprocessor: Preprocessor,
    metadata: Mapping[str, Any],
    class_count: int,
) -> bytes:
    """Return the contents of an ONNX file.

    `list_onnx_inputs` gives its inputs. Its output "probabilities" has shape (batch, classes), or
    (batch, rows, columns, classes) if the last layer is a convolution. That layer's further
    channels, if it has any, are a second output, "values".

    Parameters
    ----------
    layers : sequence of Layer
        All layers, including the output layer.
    weights : mapping of str to ndarray
    preprocessor : Preprocessor
    metadata : mapping
        Each value is stored as JSON in the file's metadata properties. "columns" is required.
    class_count : int
    """
    graph, inputs = OnnxGraph(), list_onnx_inputs(preprocessor, metadata["columns"])
    input_names = [f"input_{index}" for index in range(len(inputs))]
    if preprocessor.encoding:
        first_layer, first_weights = check_first_layer(layers), select_weights(weights, "0.")
        last = add_encoded_layer(graph, first_layer, first_weights, preprocessor, input_names)
        for index in range(1, len(layers)):
            last = layers[index].add_to_onnx(graph, select_weights(weights, f"{index}."), last)
    else:
        source = _add_preprocessing(graph, preprocessor, input_names[0])
        last = add_onnx_layers(graph, layers, weights, source)
    outputs = _add_outputs(graph, layers[-1], last, class_count)
    public_names = {tensor.name: name for name, tensor in outputs.items()}
    public_names |= {name: item.name for name, item in zip(input_names, inputs, strict=True)}

    def get_file_name(name: str) -> str:  # The prefix keeps the others apart from column names.
        return public_names.get(name, f"inknet/{name}")

    nodes = [
        helper.make_node(
            node.operator,
            list(map(get_file_name, node.inputs)),
            [get_file_name(node.output)],
            **node.attributes,
        )
        for node in graph.nodes
    ]
    domains = sorted({node.domain for node in nodes})
    model = helper.make_model(
        helper.make_graph(
            nodes,
            "inknet",
            [
                helper.make_tensor_value_info(item.name, _TYPES[item.dtype], ("batch", item.width))
                for item in inputs
            ],
            [
                helper.make_tensor_value_info(name, TensorProto.FLOAT, ("batch", *tensor.shape))
                for name, tensor in outputs.items()
            ],
            [
                numpy_helper.from_array(array, get_file_name(name))
                for name, array in graph.constants.items()
            ],
        ),
        producer_name="inknet",
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid(domain, _OPSETS[domain]) for domain in domains],
    )
    helper.set_model_props(model, {name: json.dumps(value) for name, value in metadata.items()})
    return bytes(model.SerializeToString())
