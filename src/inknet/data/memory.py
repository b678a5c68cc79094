"""Data that is already in memory: arrays, pairs of arrays, and frames."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from inknet._utils.formatting import make_row_locator
from inknet.data.arrays import from_arrays, to_numeric_array
from inknet.data.cells import parse_category
from inknet.data.dataset import Dataset, check_size
from inknet.data.options import LoadOptions
from inknet.data.tabular.features import from_table
from inknet.data.tabular.table import Block, Table
from inknet.errors import InknetError

_SOURCE_NAME = "the data"
_CATEGORICAL_DTYPES = ("category", "Categorical", "Enum")  # pandas's and Polars's names.


def from_memory(source: Any, options: LoadOptions) -> Dataset:
    """Convert an array, a frame or a (samples, labels) pair to a Dataset."""
    is_pair = isinstance(source, tuple) and len(source) == 2
    if isinstance(source, Mapping) or (is_pair and _is_array_pair(source[0])):
        raise InknetError(
            "source must be one (samples, labels) tuple, e.g. (bunch.data, bunch.target) or "
            f"(x_train, y_train), got a {'nested tuple' if is_pair else 'mapping'}."
        )
    is_pair = is_pair or _is_array_pair(source)
    samples, labels = source if is_pair else (source, None)
    if is_pair and labels is None:
        options = replace(options, label="none")
    if hasattr(samples, "columns"):
        samples = _convert_frame(samples)
    return from_samples_and_labels(samples, labels, _SOURCE_NAME, options, from_file=False)


def from_samples_and_labels(
    samples: Any, labels: Any, name: str, options: LoadOptions, from_file: bool
) -> Dataset:
    """Convert samples and their labels to a Dataset.

    Parameters
    ----------
    samples : Table, or array-like of shape (sample_count, ...).
    labels : array-like of shape (sample_count,), or None, in which case a column may hold them.
    name : the source's name in messages.
    options : what the caller or a model specifies.
    from_file : whether the values were read from a file; see `from_arrays`.
    """
    if isinstance(samples, Table):
        return from_table(samples, options, labels)
    if isinstance(samples, list | tuple):
        with suppress(ValueError):  # `to_numeric_array` reports ragged rows.
            samples = np.asarray(samples)
    has_text = isinstance(samples, np.ndarray) and samples.dtype.kind in "OUS"
    array = samples if has_text and samples.ndim == 2 else None
    if (has_text or options.categories) and np.shape(samples) == (options.feature_count,):
        array = np.asarray(samples)[None]
    if array is None:
        array = to_numeric_array(samples, name)
    if not has_text and _has_text_categories(options):  # The numbers can only be codes.
        data = from_samples_and_labels(
            array, labels, name, replace(options, categories=None), from_file
        )
        is_same_width = data.shape == (len(options.categories or ()),)
        return replace(data, categories=options.categories) if is_same_width else data
    is_table = array.ndim == 2 and array.size and array.shape != options.known_shape
    has_features_only = labels is not None and not options.ignore
    if not is_table or (has_features_only and not has_text and not options.categories):
        return from_arrays(array, labels, name, options, from_file)
    check_size(name, len(array), array.shape[1] - 1)
    if has_text:
        table = Table.from_columns(name, None, list(array.T))
    else:
        table = Table(name, None, [Block(array)], make_row_locator(name))
    return from_table(replace(table, from_file=from_file, is_array=True), options, labels)


def _has_text_categories(options: LoadOptions) -> bool:
    texts = (text for vocabulary in options.categories or () for text in vocabulary or ())
    return any(parse_category(text) is None for text in texts)


def _is_array_pair(items: Any) -> bool:
    """Return True if `items` are samples and their labels, rather than two samples."""
    if not isinstance(items, tuple | list) or len(items) != 2:
        return False
    sample_shape, label_shape = (getattr(item, "shape", ()) for item in items)
    is_batch = len(sample_shape) > 1 and sample_shape != label_shape
    return is_batch and sample_shape[:1] == label_shape[:1]


def _convert_frame(frame: Any) -> Table:
    """Convert a pandas or Polars frame, without importing either library."""
    check_size(_SOURCE_NAME, *frame.shape)
    series = [item for _, item in frame.items()] if hasattr(frame, "items") else frame.get_columns()
    categorical = {
        index
        for index, item in enumerate(series)
        if str(item.dtype).startswith(_CATEGORICAL_DTYPES)
    }
    arrays = [np.asarray(item.to_numpy()) for item in series]
    return Table.from_columns(_SOURCE_NAME, list(map(str, frame.columns)), arrays, categorical)
