"""The one path from any source to a given model's samples and class indices."""

import os
from collections import Counter
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from inknet._utils.formatting import format_list, format_size, make_row_locator, quote_text
from inknet._utils.typing import Array, IntArray, Shape
from inknet.data.arrays import is_pil_image, to_label_array, to_numeric_array
from inknet.data.dataset import Dataset
from inknet.data.labels import clean_labels
from inknet.data.pixels import MNIST_SHAPE
from inknet.data.sparse import (
    SparseDataset,
    is_large_sparse,
    is_sparse,
    load_sparse_dataset,
    to_csr,
)
from inknet.errors import InknetError
from inknet.imaging.directory import has_image_suffix
from inknet.imaging.pixel_scale import compute_bright_fraction
from inknet.nn.model_state import ModelState, has_digit_labels
from inknet.nn.preprocessing import MAX_DARK_LEVEL, Preprocessor

if TYPE_CHECKING:
    from inknet.imaging.io import GrayImage, ImageSource

_MIN_CHECKED_ROWS = 16  # Fewer samples may all be unlike the training data by chance.
_CONFIRMATION_ROWS = 1000
_MIN_PEAK_FRACTION = 0.1  # Of the pixel scale.
_MAX_BRIGHTNESS_DIFFERENCE = 0.65  # Between the bright fractions of samples and training data.
_MAX_SCALED_DISTANCE = 50  # In standard deviations, or for the book's network in ranges.
_MAX_LISTED_CLASSES = 20


def load_dataset(model: ModelState, source: Any, **options: Any) -> Dataset:
    """Load any source as samples for `model`. See `Model.load_data`."""
    from inknet.data.loading import load_data

    if (sparse_data := load_sparse_dataset(source)) is not None:
        return replace(sparse_data, samples=_check_sparse_shape(sparse_data.samples, model.shape))
    options.setdefault("split", "test")
    data = load_data(source, **_make_load_options(model) | options)
    if _needs_digit_normalization(model) and is_single_image(source) and not data.samples.any():
        raise InknetError(f"Found no ink in {data.name}; expected an image of one digit.")
    return _copy_glyph_flag(model, data)


def load_dataset_splits(
    model: ModelState, source: Any, **options: Any
) -> tuple[Dataset, Dataset | None]:
    """Load a training set and any test set for `model`. See `Model.load_splits`."""
    from inknet.data.loading import load_splits

    training, test = load_splits(source, **_make_load_options(model) | options)
    return _copy_glyph_flag(model, training), test and _copy_glyph_flag(model, test)


def load_rows(model: ModelState, source: Any) -> tuple[Array, bool]:
    """Return the samples of any source as flat rows, and whether it was one unbatched sample."""
    if type(source) is np.ndarray and not _can_hold_categories(model, source):
        return _flatten_samples(source, model.shape, "the samples")
    if is_large_sparse(source) or (
        is_sparse(source) and source.ndim == 2 and model.preprocessor.keeps_zeros
    ):
        return _check_sparse_shape(to_csr(source, "the samples"), model.shape), False
    if isinstance(source, list) and len(model.shape) > 1 and source and is_image_file(source[0]):
        return np.concatenate([load_dataset(model, path).samples for path in source]), False
    if _is_array_like(source):
        is_series = hasattr(source, "iat") and source.ndim == 1
        if model.columns and is_series and set(source.index) >= set(model.columns):
            source = source[list(model.columns)]
        if model.categories and not is_sparse(source):
            return _load_mixed_rows(model, source)
        return _flatten_samples(source, model.shape, "the samples")
    data = load_dataset(model, source)
    if len(model.shape) == 1 and not is_sparse(data.samples):
        _check_feature_ranges(model.preprocessor, data)
    return data.samples, len(data) == 1 and is_single_image(source)


def load_labelled_rows(model: ModelState, source: Any) -> tuple[Array, IntArray]:
    """Return the samples of any labelled source as flat rows, and their class indices."""
    if isinstance(source, tuple) and len(source) == 2:
        name, rows = "the data", load_rows(model, source[0])[0]
        labels = clean_labels(to_label_array(source[1], name), make_row_locator(name), False)
        data_class = SparseDataset if is_sparse(rows) else Dataset
        source = data_class(rows, labels, model.shape, name, categories=model.categories)
    data = load_dataset(model, source)
    return load_rows(model, data)[0], encode_labels(model.classes, data)


def load_image(model: ModelState, source: ImageSource, as_is: bool) -> tuple[Array, bool]:
    """Return one image's pixels, and whether they were normalized. See `Model.load_image`."""
    if as_is or not _needs_digit_normalization(model):
        from inknet.data.loading import load_data

        return load_data(source, expect=model.shape).samples[0].reshape(model.shape), False
    converter = _DigitConverter(model)
    pixels = load_dataset(model, source, prepare=converter).samples[0]
    return pixels.reshape(model.shape), converter.has_normalized


def is_image_file(source: Any) -> bool:
    """Return True if `source` is a path with an image's suffix, and not a directory."""
    if not isinstance(source, str | os.PathLike):
        return False
    return has_image_suffix(os.fsdecode(source)) and not Path(source).is_dir()


def is_single_image(source: Any) -> bool:
    """Return True if `source` is a PIL image or the path of an image file."""
    return is_pil_image(source) or is_image_file(source)


def _is_array_like(source: Any) -> bool:
    if isinstance(source, tuple | list) and source:
        if is_pil_image(source[0]):
            return False
        if isinstance(source, tuple) and len(source) == 2:  # Two samples, or samples and labels.
            try:
                return np.shape(source[0]) == np.shape(source[1]) and source[1] is not None
            except ValueError:
                return False
    is_loadable = isinstance(source, Dataset | str | os.PathLike) or hasattr(source, "columns")
    return not (is_loadable or is_pil_image(source))


def _flatten_samples(values: Any, shape: Shape, name: str) -> tuple[Array, bool]:
    samples, feature_count = to_numeric_array(values, name), prod(shape)
    sample_shape = samples.shape[1:]
    if sample_shape in ((feature_count,), shape):
        return samples.reshape(-1, feature_count), False
    if samples.shape in ((feature_count,), (feature_count, 1), shape):
        return samples.reshape(1, feature_count), True
    # An image may have a channel axis of size 1 at either end. A table model takes any layout.
    is_compatible = len(shape) == 1 or sample_shape in ((*shape, 1), (1, *shape))
    if len(sample_shape) > 1 and prod(sample_shape) == feature_count and is_compatible:
        return samples.reshape(-1, feature_count), False
    size = f" ({format_size(shape)})" if len(shape) > 1 else ""
    raise InknetError(
        f"The model takes {feature_count} values per sample{size}, but there are "
        f"{format_size(sample_shape or samples.shape or (1,))} in {name}."
    )


def wrap_samples(model: ModelState, samples: Array) -> Array | Dataset:
    """Return rows of `Dataset.samples` as a source whose codes are not taken for values."""
    if model.categories is None:
        return samples
    return Dataset(samples, None, model.shape, categories=model.categories)


def _can_hold_categories(model: ModelState, array: Array) -> bool:
    """Return False if `array` can only hold numbers and category codes."""
    encoding = model.preprocessor.encoding
    if encoding is None or encoding.categories is None:
        return False
    return array.dtype.kind in "OUS" or encoding.has_numeric_categories


def _load_mixed_rows(model: ModelState, values: Any) -> tuple[Array, bool]:
    """Return the rows of a sequence or an array whose cells may be categories."""
    cells = np.asarray(values, None if type(values) is np.ndarray else object)
    if cells.shape[-1:] != model.shape or cells.ndim > 2 or not cells.size:
        return _flatten_samples(np.empty(cells.shape), model.shape, "the samples")
    if cells.size == cells.shape[-1] and (row := _encode_plain_row(model, cells)) is not None:
        return row, cells.ndim == 1
    rows = load_dataset(model, cells.reshape(-1, *model.shape), label="none").samples
    return rows, cells.ndim == 1


def _encode_plain_row(model: ModelState, cells: Array) -> Array | None:
    """Return one row of only numbers and known categories, without the table loader's overhead."""
    assert model.preprocessor.encoding is not None
    row = []
    for cell, codes in zip(cells.flat, model.preprocessor.encoding.codes_by_category, strict=True):
        value = cell if codes is None else isinstance(cell, str | bool) and codes.get(str(cell))
        if type(value) not in (int, float, np.float64):
            return None
        row.append(value)
    return np.array([row], np.float64)


def _check_sparse_shape(samples: Any, shape: Shape) -> Any:
    _flatten_samples(np.empty((0, samples.shape[1])), shape, "the samples")
    return samples


def _make_load_options(model: ModelState) -> dict[str, Any]:
    # A file's pixel scale would be detected over all its rows, so the model converts each instead.
    options: dict[str, Any] = {"rescale": False, "expect": model.shape, "columns": model.columns}
    options |= {"label_column": model.label_column, "categories": model.categories}
    if _needs_digit_normalization(model):
        options["prepare"] = _DigitConverter(model)
    return options


def _copy_glyph_flag(model: ModelState, data: Dataset) -> Dataset:
    """Undo the loader's marking of images as glyphs where only some of them were normalized."""
    return replace(data, glyphs=False) if data.glyphs and not model.glyphs else data


def _needs_digit_normalization(model: ModelState) -> bool:
    """Return True if image files may need normalizing to MNIST's format for `model`."""
    is_mnist_like = model.shape == MNIST_SHAPE and model.preprocessor.background == "dark"
    return model.glyphs or (is_mnist_like and has_digit_labels(model.classes))


class _DigitConverter:
    """A `prepare` function that normalizes each page unless it is like the training images."""

    def __init__(self, model: ModelState) -> None:
        self._model = model
        self.has_normalized = False

    def __call__(self, source: ImageSource) -> GrayImage:
        from inknet.imaging.io import MIN_DIGIT_PIXELS, open_sized_pages

        # Images that are used without normalization must be decoded as training images are.
        pages = open_sized_pages(source, MIN_DIGIT_PIXELS, fixed_scale=not self._model.glyphs)
        return np.stack([self._convert_page(page.pixels) for page in pages])

    def _convert_page(self, page: GrayImage) -> GrayImage:
        from PIL import Image

        from inknet.imaging.normalization import preprocess_digit

        corners = page[0, 0], page[0, -1], page[-1, 0], page[-1, -1]
        if not self._model.glyphs and sum(map(int, corners)) / 4 <= MAX_DARK_LEVEL * 255:
            if page.shape == MNIST_SHAPE:
                return page
            if not self._model.preprocessor.is_centered:
                resized = Image.fromarray(page).resize(MNIST_SHAPE, Image.Resampling.HAMMING)
                return np.asarray(resized)
        self.has_normalized = True
        return preprocess_digit(page)


def _check_feature_ranges(preprocessor: Preprocessor, data: Dataset) -> None:
    """Raise InknetError if a column is far outside the training data in every sampled row."""
    if len(data) < _MIN_CHECKED_ROWS:
        return
    probe = data.samples[:: len(data) // _MIN_CHECKED_ROWS]
    distances = abs((probe - preprocessor.shift) * preprocessor.scale).min(axis=0)
    if preprocessor.encoding:
        distances[preprocessor.encoding.is_categorical] = 0
    distances[np.isnan(distances)] = 0
    if distances[column := int(distances.argmax())] > _MAX_SCALED_DISTANCE:
        raise InknetError(
            f"Feature {column + 1} of {data.name} is near {np.median(probe[:, column]):g}, "
            f"but the model was trained on values near {preprocessor.shift[column]:g}. Scale it "
            "as its training data was."
        )


def check_image_statistics(model: ModelState, samples: Array, needs_conversion: bool) -> None:
    """Raise InknetError for many images that, once converted, are all unlike the training data.

    This only rejects: it never changes a prediction.
    """
    preprocessor = model.preprocessor
    if preprocessor.pixel_range is None or len(samples) < _MIN_CHECKED_ROWS:
        return
    black, white = preprocessor.pixel_range
    trained_fraction = model.settings.get("bright_share")

    def is_underscaled(rows: Array) -> bool:
        high = float(rows.max())
        if high < black + _MIN_PEAK_FRACTION * (white - black):
            return bool(rows.min() < high)
        return black < 0 and high <= 1 and bool(0 <= rows.min() < high)  # 0-1 on a signed scale.

    def is_inverted(rows: Array) -> bool:
        if trained_fraction is None:
            return False
        fraction = compute_bright_fraction(rows, (black, white), len(rows))
        return abs(fraction - trained_fraction) > _MAX_BRIGHTNESS_DIFFERENCE

    def convert_probe(row_count: int) -> Array:
        rows = samples[:: max(len(samples) // row_count, 1)]
        return preprocessor.convert_pixels(rows) if needs_conversion else rows

    probe = convert_probe(_MIN_CHECKED_ROWS)
    can_be_faint = preprocessor.has_faint_images
    if not can_be_faint and is_underscaled(probe) and is_underscaled(convert_probe(len(samples))):
        raise InknetError(
            f"The samples' pixels run from {samples.min():g} to {samples.max():g}, but the model "
            f"was trained on {black:g} to {white:g}. Scale them as its training data was."
        )
    if is_inverted(probe) and is_inverted(convert_probe(_CONFIRMATION_ROWS)):
        expected, actual = ("light", "dark") if (trained_fraction or 0) > 0.5 else ("dark", "light")
        raise InknetError(
            f"The images have a {actual} background, but the model was trained on a {expected} "
            "one. Invert them or, for photos of digits, use `inknet read`."
        )


def encode_labels(classes: Array, data: Dataset) -> IntArray:
    """Return each of `data`'s labels as an index into `classes`. 7 and "7" are one class."""
    labels, inverse = np.unique(data.require_labels(), return_inverse=True)
    index_by_key = {
        key: index for index, label in enumerate(classes.tolist()) for key in (label, str(label))
    }
    indices = [
        index_by_key.get(label, index_by_key.get(str(label), -1)) for label in labels.tolist()
    ]
    if -1 in indices:  # A spreadsheet may have saved 0.5 as 0.50.
        class_texts, label_texts = (
            [_strip_trailing_zeros(str(value)) for value in values] for values in (classes, labels)
        )
        # Where 1.1 and 1.10 both occur, they are different classes.
        counts = Counter(class_texts) | Counter(label_texts)
        index_by_text = {text: i for i, text in enumerate(class_texts) if counts[text] == 1}
        indices = [index_by_text.get(*pair) for pair in zip(label_texts, indices, strict=True)]
    if -1 in indices:
        raise InknetError(
            f"The model has no class {quote_text(labels[indices.index(-1)])}, a label in "
            f"{data.name}. Its classes are {format_list(classes, _MAX_LISTED_CLASSES)}."
        )
    return np.array(indices, np.int64)[inverse]


def _strip_trailing_zeros(label: str) -> str:
    integer_part, _, fraction = label.partition(".")
    is_decimal = integer_part.removeprefix("-").isdecimal() and fraction.isdecimal()
    return label.rstrip("0").rstrip(".") if is_decimal else label
