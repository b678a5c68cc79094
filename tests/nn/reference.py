"""Reference implementations of the library's arithmetic, in float64 NumPy."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from inknet.nn.layers import Conv, Dense, GlobalAveragePool, MaxPool, Residual


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


ACTIVATIONS = {
    "linear": lambda x: x,
    "relu": lambda x: x.clip(0),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
}


def compute_relative_error(actual_arrays, expected_arrays):
    """Return the largest relative error, in the Frobenius norm, over pairs of arrays."""
    return max(
        np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        for actual, expected in zip(actual_arrays, expected_arrays, strict=True)
    )


def deskew_image(image):
    """Return the (height, width, channels) image sheared upright."""
    y, x, _ = np.indices(image.shape)
    density = image.clip(0) / (image.clip(0).sum() + 1e-6)
    y = y - (density * y).sum()
    slant = np.clip((density * x * y).sum() / ((density * y * y).sum() + 0.01), -1, 1)
    out, columns = np.zeros_like(image), np.arange(-1, image.shape[1] + 1)
    for row, channel in np.ndindex(image.shape[::2]):
        positions = columns[1:-1] + slant * y[row, 0, 0]
        out[row, :, channel] = np.interp(positions, columns, np.pad(image[row, :, channel], 1))
    return out


def apply_convolution(layer, x, weights, prefix, is_training):
    padding = [(layer.resolve_padding(x.shape[1:]),) * 2]
    padded = np.pad(x, [(0, 0), *padding * 2, (0, 0)])
    patches = sliding_window_view(padded, (layer.size,) * 2, (1, 2))
    patches = patches[:, :: layer.stride, :: layer.stride]
    x = np.einsum("nyxcij,oijc->nyxo", patches, weights[f"{prefix}weights"], optimize=True)
    if not layer.batch_norm:
        return x
    mean, variance = weights[f"{prefix}running_mean"], weights[f"{prefix}running_variance"]
    if is_training:
        mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
    return (x - mean) / np.sqrt(variance + 1e-5) * weights[f"{prefix}scale"]


def apply_layers(layers, x, weights, is_training=False, network_prefix=""):
    """Return the last layer's outputs. `is_training` selects batch statistics, not dropout."""
    for index, layer in enumerate(layers):
        prefix = f"{network_prefix}{index}."
        match layer:
            case Dense():
                x = x.reshape(len(x), -1) @ weights[f"{prefix}weights"].T
            case Conv():
                x = apply_convolution(layer, x, weights, prefix, is_training)
            case MaxPool():
                height, width = layer.resolve_window(x.shape[1:])
                windows = sliding_window_view(x, (height, width), (1, 2))
                x = windows[:, ::height, ::width].max(axis=(4, 5))
            case GlobalAveragePool():
                x = x.mean((1, 2))
            case Residual():
                x = x + apply_layers(layer.layers, x, weights, is_training, prefix)
        if isinstance(layer, Dense | Conv):
            x = ACTIVATIONS[layer.activation](x + weights.get(f"{prefix}bias", 0))
    return x


def compute_outputs(model, samples, weights=None, is_training=False):
    preprocessor = model.preprocessor
    x = (samples.reshape(len(samples), -1) - preprocessor.shift) * preprocessor.scale
    if len(model.shape) > 1:
        x = x.reshape(len(x), *model.shape[:2], -1)
    if preprocessor.deskew:
        x = np.array([deskew_image(image) for image in x])
    x = x + preprocessor.input_offset
    return apply_layers(model.layers, x, weights or model.weights, is_training)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def cross_entropy(logits, labels, smoothing, class_weights):
    targets = np.eye(logits.shape[1])[labels] * (1 - smoothing) + smoothing / logits.shape[1]
    return -np.mean(class_weights[labels] * (targets * log_softmax(logits)).sum(axis=1))
