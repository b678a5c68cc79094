"""Validation of sample and label arrays, and their conversion to a Dataset."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from inknet._utils.formatting import format_count, format_shape, make_row_locator, sanitize_text
from inknet._utils.typing import Array, Shape
from inknet.data.dataset import Dataset, check_size
from inknet.data.labels import clean_labels
from inknet.data.options import FLAT, LoadOptions
from inknet.data.pixels import format_scale_notes, infer_shape
from inknet.errors import InknetError
from inknet.imaging.pixel_scale import BYTE_SCALE, PixelScale, quantize_pixels

MAX_FLOAT32 = float(np.finfo(np.float32).max)
_MAX_FLOAT32_INTEGER = 2**24  # float32 rounds larger integers.
_MAX_REASON_LENGTH = 200  # NumPy's message quotes the whole value.
_CHANNEL_COUNTS = (1, 3, 4)


def is_pil_image(value: object) -> bool:
    """Return True for a PIL image, without importing Pillow."""
    module = sys.modules.get("PIL.Image")
    return isinstance(value, getattr(module, "Image", ()))


def to_numeric_array(values: Any, name: str) -> Array:
    """Convert `values` to an array of real numbers, without copying one that already is.

    Parameters
    ----------
    values : array-like or sparse matrix
    name : str
        What error messages call `values`.

    Returns
    -------
    array of a boolean, integer or floating dtype
    """
    if type(values) is not np.ndarray:
        if hasattr(values, "toarray"):  # A SciPy sparse matrix.
            check_size(name, *values.shape)
            values = values.toarray()
        if np.ma.is_masked(values):
            raise InknetError(f"Expected no masked values in {name}. Fill them or drop their rows.")
    try:
        array = np.asarray(values)
        if array.dtype.kind in "OUS":
            array = array.astype(np.float64)
    except (ValueError, TypeError) as error:
        reason = sanitize_text(error, _MAX_REASON_LENGTH)
        raise InknetError(
            f"Expected {name} to be numbers, with rows of equal length ({reason})."
        ) from error
    if array.dtype.kind not in "buif":
        raise InknetError(f"Expected {name} to be real numbers, got dtype {array.dtype}.")
    return array


def to_label_array(labels: Any, name: str) -> Array:
    """Convert labels of shape (n,) or (n, 1), or one-hot rows, to shape (n,).

    `name` is what error messages call the data.
    """
    try:
        array: Array = np.atleast_1d(labels)
    except ValueError as error:
        raise InknetError(f"{name}: expected one label for each sample ({error}).") from error
    if array.ndim == 2 and array.shape[1] == 1:
        return array[:, 0]
    if array.ndim == 2 and array.dtype.kind in "buif" and ((array > 0.5).sum(axis=1) == 1).all():
        return np.asarray(array.argmax(axis=1))
    if array.ndim > 1:
        raise InknetError(
            f"{name}: the labels have shape {array.shape}; expected one label, or one one-hot "
            "row, for each sample."
        )
    return array


def from_arrays(
    samples: Any,
    labels: Any,
    name: str,
    options: LoadOptions,
    from_file: bool = False,
    locate_row: Callable[[int], str] | None = None,
) -> Dataset:
    """Validate samples and labels, and return them as a Dataset.

    Parameters
    ----------
    samples : array-like of shape (sample_count, ...), or one sample
        NaN marks a missing value in a table, and is an error in an image.
    labels : array-like of shape (sample_count,), one-hot rows, or None
    name : str
        What messages call the data.
    options : LoadOptions
    from_file : bool
        If true, and `options.rescale` is too, 0-1 and 0.01-1 pixels are converted to 0-255.
    locate_row : callable, optional
        Formats a row index for an error message.
    """
    locate_row = locate_row or make_row_locator(name)
    array = to_numeric_array(samples, name)
    if array.ndim == 0:
        raise InknetError(f"{name}: expected rows of real numbers, got the scalar {array}.")
    if array.size == 0:
        raise InknetError(f"{name} holds no samples.")
    labels = None if labels is None or options.label == "none" else to_label_array(labels, name)
    array = _normalize_axes(array, labels, name, options)
    check_size(name, len(array), array[0].size)
    if labels is not None:
        if len(labels) != len(array):
            raise InknetError(
                f"{name} has {format_count(len(array), 'sample')} but "
                f"{format_count(len(labels), 'label')}; expected one label for each sample."
            )
        labels = clean_labels(labels, locate_row, from_file)
    rows = array.reshape(len(array), -1)
    has_nan = _check_magnitude(rows, locate_row)
    shape = _resolve_shape(rows, array.shape[1:], name, options)
    if len(shape) == 1:
        return Dataset(np.ascontiguousarray(rows, _select_float_dtype(rows)), labels, shape, name)
    if has_nan:
        row, column = np.argwhere(np.isnan(rows))[0]
        raise InknetError(
            f"{locate_row(int(row))}: feature {column} is NaN; expected a pixel value."
        )
    rows, scale = _compact_pixels(rows, rescale=from_file and options.rescale)
    return Dataset(rows, labels, shape, name, diagnostics=format_scale_notes(scale))


def _normalize_axes(array: Array, labels: Array | None, name: str, options: LoadOptions) -> Array:
    """Put samples on the first axis and channels on the last, and drop image axes of size 1."""
    if array.ndim == 1:
        is_column = options.feature_count == 1 or (labels is not None and len(labels) == len(array))
        return array[:, None] if is_column else array[None]
    if array.shape == options.known_shape and (labels is None or len(labels) == 1):
        return array[None]
    if array.ndim > 4:
        raise InknetError(
            f"{name} has shape {array.shape}; expected (samples, features), "
            "(samples, height, width) or (samples, height, width, channels)."
        )
    if array.ndim == 4:
        if array.shape[1] in _CHANNEL_COUNTS and array.shape[3] not in _CHANNEL_COUNTS:
            array = array.transpose(0, 2, 3, 1)  # From PyTorch's NCHW.
        if array.shape[3] == 1:
            array = array[..., 0]
    return array.reshape(len(array), -1) if array.ndim == 3 and 1 in array.shape[1:] else array


def _check_magnitude(rows: Array, locate_row: Callable[[int], str]) -> bool:
    """Raise InknetError for a value beyond float32's range. Return True if any value is NaN."""
    if rows.dtype.kind != "f":
        return False
    if float(rows.min()) >= -MAX_FLOAT32 and float(rows.max()) <= MAX_FLOAT32:
        return False
    is_too_large = np.abs(rows) > np.float64(MAX_FLOAT32)
    if is_too_large.any():
        row, column = np.unravel_index(is_too_large.argmax(), rows.shape)
        raise InknetError(
            f"{locate_row(int(row))}: feature {column} is {rows[row, column]}, which is too "
            f"large; expected a magnitude of at most {MAX_FLOAT32:.1e}."
        )
    return True


def _resolve_shape(rows: Array, array_shape: Shape, name: str, options: LoadOptions) -> Shape:
    feature_count = rows.shape[1]
    if options.shape == FLAT:
        return (feature_count,)
    if options.shape:
        if math.prod(options.shape) != feature_count:
            raise InknetError(
                f"{name} has {feature_count:,} values a sample, which is not "
                f"{format_shape(options.shape)}. Check --shape and --label."
            )
        return options.shape
    if len(array_shape) > 1:
        return array_shape
    if options.expect and options.feature_count == feature_count:
        return options.expect
    return infer_shape(rows)


def _select_float_dtype(rows: Array) -> np.dtype[Any]:
    """Return float64 where float32 could round the features, and otherwise float32."""
    if rows.dtype.kind in "iu" and rows.itemsize >= 4:
        needs_float64 = max(-int(rows.min()), int(rows.max())) > _MAX_FLOAT32_INTEGER
    else:
        needs_float64 = rows.itemsize > 4
    return np.dtype(np.float64 if needs_float64 else np.float32)


def _compact_pixels(rows: Array, rescale: bool) -> tuple[Array, PixelScale | None]:
    """Return contiguous uint8 pixels and their original scale, or float32 values and None."""
    scale = None
    if rescale:
        rows, scale = quantize_pixels(rows)
    elif rows.max() != 1 and (pixels := BYTE_SCALE.to_bytes(rows)) is not None:
        rows, scale = pixels, BYTE_SCALE
    return np.ascontiguousarray(rows, np.float32 if scale is None else np.uint8), scale
