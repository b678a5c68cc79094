"""Inference of an image shape from flat rows."""

import math

import numpy as np

from inknet._utils.typing import Array, Shape
from inknet.imaging.pixel_scale import BOOK_SCALE, BYTE_SCALE, UNIT_SCALE, PixelScale

MNIST_SHAPE = (28, 28)
_MIN_IMAGE_SIDE = 8
_PROBE_VALUES, _MIN_PROBE_ROWS = 1 << 18, 8
# Largest mean difference between neighbouring pixels, relative to pixels half a row apart.
_MAX_VERTICAL_RATIO, _MAX_HORIZONTAL_RATIO = 0.8, 0.9


def format_scale_notes(scale: PixelScale | None) -> tuple[str, ...]:
    """Return the diagnostics for a file whose pixels were converted from `scale` to 0-255."""
    if scale in (None, BYTE_SCALE):
        return ()
    return (f"pixels on the scale {scale.low:g}–{scale.high:g}, converted to 0–255",)


def compute_sampling_stride(row_count: int, feature_count: int) -> int:
    """Return the row stride that yields enough values to classify the data by."""
    return max(row_count // max(_PROBE_VALUES // max(feature_count, 1), _MIN_PROBE_ROWS), 1)


def list_square_shapes(feature_count: int) -> list[Shape]:
    """Return the square grayscale and RGB shapes that have `feature_count` values."""
    gray_side, rgb_side = math.isqrt(feature_count), math.isqrt(feature_count // 3)
    shapes: list[Shape] = [(gray_side, gray_side), (rgb_side, rgb_side, 3)]
    return [
        shape
        for shape in shapes
        if math.prod(shape) == feature_count and shape[0] >= _MIN_IMAGE_SIDE
    ]


def infer_shape(values: Array) -> Shape:
    """Return the image shape of the rows, or (feature_count,) if they are not images.

    Parameters
    ----------
    values : array of shape (sample_count, feature_count)
    """
    for shape in list_square_shapes(values.shape[1]):
        rows = values[:: compute_sampling_stride(*values.shape)].astype(np.float32)
        if (shape == MNIST_SHAPE and _has_pixel_levels(rows)) or _is_spatially_smooth(rows, shape):
            return shape
    return (values.shape[1],)


def _has_pixel_levels(rows: Array) -> bool:
    if rows.max() == 1 and BYTE_SCALE.to_bytes(rows) is not None:
        return False  # Zeros and ones may as well be binary features.
    return any(scale.to_bytes(rows) is not None for scale in (BYTE_SCALE, UNIT_SCALE, BOOK_SCALE))


def _is_spatially_smooth(rows: Array, shape: Shape) -> bool:
    width, channel_count = shape[1], math.prod(shape[2:])

    def compute_mean_difference(pixel_lag: int) -> float:
        lag = pixel_lag * channel_count
        # Halving first avoids float32 overflow.
        return float(np.abs(rows[:, lag:] / 2 - rows[:, :-lag] / 2).mean(None, float))

    distant = compute_mean_difference(width // 2)
    return (
        compute_mean_difference(width) < _MAX_VERTICAL_RATIO * distant
        and compute_mean_difference(1) < _MAX_HORIZONTAL_RATIO * distant
    )
