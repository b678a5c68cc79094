"""A model's description, and its weights as image arrays. This module needs no Matplotlib."""

from typing import Any

import numpy as np

from inknet._utils.formatting import (
    format_count,
    format_list,
    format_shape,
    format_size,
    format_text_table,
    sanitize_text,
)
from inknet._utils.typing import Array, FloatArray, Shape
from inknet.nn.layers import (
    Conv,
    Dense,
    Dropout,
    GlobalAveragePool,
    Layer,
    MaxPool,
    Residual,
    compute_shapes,
)
from inknet.nn.model import Model

_MAX_LISTED_CLASSES = 12
_RGB_CHANNEL_COUNT = 3
_SETTING_TEMPLATES = {
    "name": "{} recipe",
    "rule": "{} rule",
    "rate": "rate {}",
    "seed": "seed {}",
    "samples": "{} samples",
    "stopped": "stopped ({})",
    "best_epoch": "kept epoch {}",
}


def format_layer(layer: Layer) -> str:
    """Describe `layer` in a phrase, e.g. "5×5 convolution, relu". Unknown classes give `label`."""
    match layer:
        case Dense():
            return f"dense, {layer.activation}" + ("" if layer.bias else ", no bias")
        case Conv():
            stride = f", stride {layer.stride}" if layer.stride > 1 else ""
            batch_norm = ", batch norm" if layer.batch_norm else ""
            return f"{layer.size}×{layer.size} convolution{stride}{batch_norm}, {layer.activation}"
        case MaxPool():
            return f"{layer.size}×{layer.size} max pooling"
        case GlobalAveragePool():
            return "global average pooling"
        case Residual():
            return f"residual block of {format_count(len(layer.layers), 'layer')}"
        case Dropout():
            return f"dropout {layer.rate:g}"
    return layer.label


def describe_model(model: Model) -> dict[str, Any]:
    """Return the description that `inknet inspect --json` prints."""
    output_shapes = compute_shapes(model.layers, model.input_shape)[1:]
    parameter_counts = [0] * len(model.layers)
    for name, array in model.weights.items():
        if ".running_" not in name:  # Batch normalization's statistics are not trained.
            parameter_counts[_parse_layer_path(name)[0]] += array.size
    return {
        "outline": model.outline,
        "shape": model.shape,
        "columns": model.columns,
        "categories": model.categories,
        "classes": model.classes.tolist(),
        "parameters": sum(parameter_counts),
        "layers": [
            {"layer": format_layer(layer), "shape": shape, "parameters": count}
            for layer, shape, count in zip(
                model.layers, output_shapes, parameter_counts, strict=True
            )
        ],
        "settings": dict(model.settings),
        "history": [epoch.to_json() for epoch in model.history],
    }


def format_description(model: Model) -> str:
    """Return the text that `inknet inspect` prints: a summary, then a table of the layers."""
    description = describe_model(model)
    lines = [
        f"Network: {model.outline}, {format_count(description['parameters'], 'parameter')}",
        f"Input: {_format_input(model)}",
        f"Classes: {len(model.classes):,} ({format_list(model.classes, _MAX_LISTED_CLASSES)})",
        f"Training: {_format_training(model)}",
    ]
    if model.history:
        lines.append(f"Last loss: {model.history[-1].loss:.4f}")
    if (score := model.settings.get("validation_score")) is not None:
        lines.append(f"Validation score: {score:.2%}")
    rows = [["layer", "output", "parameters"]] + [
        [layer["layer"], format_size(layer["shape"]), f"{layer['parameters']:,}"]
        for layer in description["layers"]
    ]
    return "\n".join([*lines, "", format_text_table(rows, left_column_count=1)])


def _format_input(model: Model) -> str:
    text = format_shape(model.shape)
    if model.columns:
        text += f" ({format_list(model.columns)})"
    if encoding := model.preprocessor.encoding:
        if categorical_count := int(encoding.is_categorical.sum()):
            text += f", {categorical_count:,} categorical"
        text += f", encoded as {format_count(encoding.input_count, 'input')}"
    if model.preprocessor.deskew:
        text += ", slant removed"
    if model.glyphs:
        text += "; photos are cropped and centred first"
    return text


def _format_training(model: Model) -> str:
    phrases = [
        template.format(sanitize_text(value))
        for key, template in _SETTING_TEMPLATES.items()
        if (value := model.settings.get(key)) is not None
    ]
    if (member_count := model.settings.get("members", 1)) != 1:
        phrases.append(f"{sanitize_text(member_count)} merged networks")
    epochs = format_count(len(model.history), "epoch") if model.history else "no epochs on record"
    return ", ".join([*phrases, epochs])


def is_book_model(model: Model) -> bool:
    """Return True if `model` is the book's network, which is trained one sample at a time."""
    return bool(model.settings.get("optimiser") == "book")


def find_first_weights(model: Model) -> tuple[FloatArray, Shape]:
    """Find the first weight matrix or filter bank, which may be inside a nested layer.

    Returns
    -------
    weights : (nodes, inputs) or (filters, size, size, channels).
    field_shape : the shape of the input that one node or filter receives.
    """
    names = (name for name, array in model.weights.items() if array.ndim > 1)
    first_name = min(names, key=_parse_layer_path)
    weights = model.weights[first_name]
    if weights.ndim > 2:
        return weights, weights.shape[1:]
    layer_index = _parse_layer_path(first_name)[0]
    return weights, compute_shapes(model.layers, model.input_shape)[layer_index]


def compute_first_layer_images(model: Model, *, keep_color: bool = False) -> FloatArray:
    """Reshape the weights into each node or filter of the first layer that has any.

    Parameters
    ----------
    model : any model.
    keep_color : whether RGB weights keep their channel axis. Otherwise channels are averaged.

    Returns
    -------
    (count, height, width), or (count, height, width, 3) in colour. A table's height is 1.
    """
    return _reshape_to_images(*find_first_weights(model), keep_color)


def compute_backquery_images(model: Model, *, keep_color: bool = False) -> FloatArray | None:
    """Run each class's targets backwards through the book's network.

    The parameters are those of `compute_first_layer_images`.

    Returns
    -------
    (classes, height, width), or (classes, height, width, 3) in colour, from 0.01 to 0.99.
    None if `model` is not the book's network.
    """
    if not is_book_model(model):
        return None
    from inknet.book import NeuralNetwork
    from inknet.training.online import TARGET_HIGH, TARGET_LOW

    network = NeuralNetwork.from_model(model)
    targets = np.where(np.eye(len(model.classes)), TARGET_HIGH, TARGET_LOW)
    inputs = np.array([network.backquery(row) for row in targets])
    return _reshape_to_images(inputs, model.input_shape, keep_color)


def is_rgb_shape(shape: Shape) -> bool:
    """Return True if `shape` is (height, width, 3)."""
    return shape[2:] == (_RGB_CHANNEL_COUNT,)


def _parse_layer_path(weight_name: str) -> list[int]:
    """Return the layer indices in a weight's name, outermost first: [2] for "2.bias"."""
    return [int(segment) for segment in weight_name.split(".") if segment.isdecimal()]


def _reshape_to_images(rows: Array, shape: Shape, keep_color: bool) -> FloatArray:
    height, width = shape[:2] if len(shape) > 1 else (1, -1)
    images = rows.reshape(len(rows), height, width, *shape[2:]).astype(np.float32)
    if len(shape) < 3 or (keep_color and is_rgb_shape(shape)):
        return images
    return np.asarray(images.mean(axis=-1))
