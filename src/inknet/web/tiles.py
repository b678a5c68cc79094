"""Serialization of activations and weights as "tiles": stacks of small 8-bit images.

Layers are handled by their arrays' names and shapes, not by their types, so that a new layer type
needs no code here.
"""

from base64 import b64encode
from typing import Any

import numpy as np

from inknet._utils.typing import Array
from inknet.errors import check_choice, check_integer
from inknet.nn.layers import MaxPool, compute_shapes, compute_weight_shapes
from inknet.nn.model import Model
from inknet.reading.judging import has_reject_class, predict_digit_probabilities
from inknet.reading.results import MIN_CONFIDENCE
from inknet.views.introspection import (
    compute_backquery_images,
    compute_first_layer_images,
    is_book_model,
)

type JsonObject = dict[str, Any]

_MAX_WEIGHT_IMAGES = 48
_MIN_FULL_SCALE = 1e-12  # Avoids dividing by zero.
# Unbounded activations saturate at this percentile, so that outliers do not darken the rest,
# but at no less than this fraction of their maximum.
_SATURATION_PERCENTILE, _MIN_SATURATION_FRACTION = 98, 1 / 3
_BACKQUERY_BACKGROUND_PERCENTILE = 30
# A node's weights saturate at their own largest magnitude, but at no less than this fraction of
# the layer's, so that near-zero weights stay faint.
_MIN_WEIGHT_SCALE_FRACTION = 1 / 3


def encode_base64(pixels: Array) -> str:
    """Return `pixels` as uint8 in row-major order, in base64."""
    return b64encode(pixels.astype(np.uint8).tobytes()).decode()


def serialize_activations(model: Model, glyph: Array) -> JsonObject:
    """Return the API's view object: the input, hidden activations and outputs for one glyph.

    Parameters
    ----------
    model : a model of 28×28 grayscale digits.
    glyph : uint8 array of shape (28, 28), light on dark.
    """
    inputs, activations = model.activity(glyph)
    *hidden_indices, output_index = _map_layers_to_weights(model)
    # The book uses its sigmoid outputs directly, without normalizing their sum to 1.
    outputs = model.outputs(glyph) if is_book_model(model) else model.probabilities(glyph)
    digit_probability = None
    if has_reject_class(model):
        digit_probability = float(predict_digit_probabilities(model, glyph[None]).sum())
    confidence = outputs.max() * (1 if digit_probability is None else digit_probability)
    return {
        "outline": model.outline,
        "input": _encode_tiles(inputs[None], max(float(inputs.max()), 1)),
        "hidden": [_serialize_hidden_layer(model, index, activations) for index in hidden_indices],
        "output_layer": output_index,
        "outputs": [round(output, 4) for output in outputs.tolist()],
        "digit": digit_probability,
        "answer": str(model.classes[outputs.argmax()]),
        "doubtful": bool(confidence < MIN_CONFIDENCE),
    }


def serialize_node(model: Model, layer_index: int, node_index: int) -> JsonObject:
    """Return the incoming weights of one node or filter as tiles, in the layout of its input.

    Parameters
    ----------
    model : any model.
    layer_index : the index in `model.layers` of a layer with weights. For a block of layers, the
        weights of its last are returned.
    node_index : the index of the node or filter in that layer.
    """
    weights_by_layer = _map_layers_to_weights(model)
    check_choice("layer", str(layer_index), map(str, weights_by_layer))
    check_integer("node", node_index, minimum=0, maximum=len(weights_by_layer[layer_index]) - 1)
    weights = weights_by_layer[layer_index][node_index]
    input_shape = compute_shapes(model.layers, model.shape)[layer_index]
    if weights.ndim == 1 and weights.size == np.prod(input_shape):
        weights = weights.reshape(input_shape)
    largest = float(abs(weights).max())
    full_scale = float(_compute_weight_scales(weights_by_layer[layer_index])[node_index])
    tiles = _encode_tiles(_split_channels(weights), largest, signed=True)
    return tiles | {"largest": largest, "full_scale": full_scale}


def serialize_weight_images(model: Model) -> JsonObject:
    """Return tiles of the first layer's weights and, for the book's network, of its backqueries."""
    first_layer_images = compute_first_layer_images(model)[:_MAX_WEIGHT_IMAGES]
    backquery_tiles = None
    if (images := compute_backquery_images(model)) is not None:
        background = np.percentile(images, _BACKQUERY_BACKGROUND_PERCENTILE, (1, 2), keepdims=True)
        images = (images - background).clip(0)
        backquery_tiles = _encode_tiles(images, images.max(axis=(1, 2), keepdims=True))
    weight_scales = _compute_weight_scales(first_layer_images)[:, None, None]
    return {
        "weights": _encode_tiles(first_layer_images, weight_scales, signed=True),
        "backquery": backquery_tiles,
    }


def _map_layers_to_weights(model: Model) -> dict[int, Array]:
    """Map the index of each layer with weights to its last weight array, in layer order."""
    return {
        int(name.partition(".")[0]): model.weights[name]
        for name in compute_weight_shapes(model.layers, model.shape)
        if name.endswith(".weights")
    }


def _serialize_hidden_layer(model: Model, index: int, activations: dict[int, Array]) -> JsonObject:
    """Return tiles of layer `index`'s activations, after any max pooling that follows it."""
    values = activations[index + isinstance(model.layers[index + 1], MaxPool)]
    if getattr(model.layers[index], "activation", None) == "sigmoid":
        full_scale = 1.0
    else:
        percentile = np.percentile(values, _SATURATION_PERCENTILE)
        full_scale = max(percentile, _MIN_SATURATION_FRACTION * values.max())
    kind = "filter" if values.ndim == 3 else "node"
    return {"layer": index, "kind": kind, **_encode_tiles(_split_channels(values), full_scale)}


def _split_channels(values: Array) -> Array:
    """Return one image for each channel of (height, width, channels), or 1×1 for each element."""
    return np.moveaxis(values, -1, 0) if values.ndim == 3 else values.reshape(-1, 1, 1)


def _encode_tiles(images: Array, full_scale: float | Array, signed: bool = False) -> JsonObject:
    """Quantize (count, height, width) so that `full_scale` is 255; if `signed`, zero is 128."""
    fractions = images / np.maximum(full_scale, _MIN_FULL_SCALE)
    pixels = 128 + 127 * fractions if signed else 255 * fractions
    encoded_pixels = encode_base64(pixels.round().clip(0, 255))
    return {"shape": images.shape, "signed": signed, "pixels": encoded_pixels}


def _compute_weight_scales(weights: Array) -> Array:
    """Return the magnitude that is drawn at full contrast, for each node along the first axis."""
    largest = abs(weights).reshape(len(weights), -1).max(axis=1)
    return np.asarray(np.maximum(largest, _MIN_WEIGHT_SCALE_FRACTION * largest.max()))
