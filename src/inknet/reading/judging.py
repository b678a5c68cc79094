"""Asking a network about glyphs.

The reader learns eleven classes: the digits, and "not a digit". Subtracting the last one's logit
from all the others changes no probability, and makes it zero. So the reader is kept as a plain
model of ten classes, whose logits still say how likely a glyph is to be a digit at all.
"""

from dataclasses import replace
from functools import cache

import cv2
import numpy as np

from inknet._utils.formatting import format_shape
from inknet.errors import InknetError
from inknet.imaging.pixel_scale import BOOK_SCALE
from inknet.imaging.segmentation.glyphs import SIDE
from inknet.imaging.segmentation.regions import Array
from inknet.nn.layers import Dense
from inknet.nn.model import Model, load_model

# Datasets of digits up to this size, such as 8×8, have no margin, so a glyph's is cropped.
_MAX_BORDERLESS_SIDE, _GLYPH_MARGIN = 16, 4


@cache
def load_bundled_reader() -> Model:
    return load_model("reader")


def has_reject_class(model: Model) -> bool:
    """Whether a model has "not a digit" folded in."""
    return bool(model.settings.get("rejects")) and model.classes.tolist() == list(range(10))


def fold(model: Model) -> Model:
    """From eleven outputs to ten."""
    last = len(model.layers) - 1
    names = f"{last}.weights", f"{last}.bias"
    changed = {name: model.weights[name][:-1] - model.weights[name][-1] for name in names}
    return _with_outputs(model, changed, 10)


def unfold(model: Model) -> Model:
    """From ten outputs to eleven, to train on."""
    last, changed = len(model.layers) - 1, {}
    for name in f"{last}.weights", f"{last}.bias":
        rows = np.concatenate([model.weights[name], np.zeros_like(model.weights[name][:1])])
        changed[name] = rows - rows.mean(axis=0)
    return _with_outputs(model, changed, 11)


def _with_outputs(model: Model, weights: dict[str, Array], count: int) -> Model:
    return replace(
        model,
        layers=(*model.layers[:-1], Dense(count, "linear")),
        weights={**model.weights, **weights},
        classes=np.arange(count),
        settings=model.settings | {"rejects": count == 10},
    )


def predict_digit_probabilities(model: Model, glyphs: Array) -> Array:
    """(count, 10) from a model that `rejects`. What a row lacks of 1 is the chance of no digit."""
    if not len(glyphs):
        return np.zeros((0, 10))
    odds = np.exp(model.outputs(glyphs, threads=1).astype(np.float64).clip(-200, 200))
    return np.asarray(odds / (1 + odds.sum(axis=1, keepdims=True)))


def check_image_model(model: Model) -> None:
    """Raise InknetError unless `model` takes images, or rows of 784 pixels."""
    if len(model.shape) == 1 and model.shape != (SIDE * SIDE,):
        raise InknetError(
            f"model must be trained on images, got one that takes {format_shape(model.shape)}."
        )


def convert_glyphs(model: Model, glyphs: Array) -> Array:
    """Return uint8 glyphs as flat rows with the size, channels, scale and polarity of `model`.

    A glyph's scale and polarity are known, so the conversion is exact and detects nothing.
    """
    check_image_model(model)
    images = glyphs.reshape(-1, SIDE, SIDE)
    if len(model.shape) > 1 and model.shape[:2] != (SIDE, SIDE):
        size = model.shape[1], model.shape[0]
        if max(size) <= _MAX_BORDERLESS_SIDE:
            images = images[:, _GLYPH_MARGIN:-_GLYPH_MARGIN, _GLYPH_MARGIN:-_GLYPH_MARGIN]
        images = np.stack([cv2.resize(x, size, interpolation=cv2.INTER_AREA) for x in images])
    channel_count = model.shape[2] if len(model.shape) == 3 else 1
    rows = images.reshape(len(images), -1).repeat(channel_count, axis=1).astype(np.float32)
    background, stroke = _get_pixel_levels(model)
    return rows * ((stroke - background) / 255) + background


def _get_pixel_levels(model: Model) -> tuple[float, float]:
    """Return the values of the background and of a stroke in `model`'s training data."""
    preprocessor = model.preprocessor
    if preprocessor.pixel_range:
        low, high = preprocessor.pixel_range
        return (high, low) if model.settings.get("light_background") else (low, high)
    if len(model.shape) == 1:
        return BOOK_SCALE.low, BOOK_SCALE.high
    background = float(preprocessor.shift[0])
    return background, background + (1 - preprocessor.input_offset) / float(preprocessor.scale[0])


def predict_labels(model: Model, glyphs: Array) -> tuple[list[str], Array]:
    """Return any image model's label for each glyph, and that label's probability."""
    probabilities = model.probabilities(convert_glyphs(model, glyphs), threads=1)
    labels = model.classes[probabilities.argmax(axis=1)]
    return [str(label) for label in labels], probabilities.max(axis=1)
