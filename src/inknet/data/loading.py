"""`load_data` and `load_splits`: from any source to a Dataset that matches a model's inputs."""

import contextlib
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from inknet._utils.formatting import format_shape, quote_text
from inknet._utils.typing import Array
from inknet.data.arrays import is_pil_image
from inknet.data.binary_formats import translate_read_errors
from inknet.data.cells import parse_category
from inknet.data.dataset import Categories, Dataset, to_categories
from inknet.data.file_roles import find_test_sibling
from inknet.data.options import ImagePreprocessor, LoadOptions, Split, parse_shape
from inknet.data.readers import read_column_names, read_split
from inknet.data.sources import FileSource, ImageSetSource, SourceResolver, SplitSource
from inknet.data.tabular.names import match_columns
from inknet.errors import InknetError, check_choice
from inknet.imaging.directory import SkippedInputWarning

# For each requested split, the splits to use, in order of preference.
_SPLIT_FALLBACKS: dict[Split, tuple[Split, ...]] = {
    "train": ("train", "validation", "test"),
    "test": ("test", "validation", "train"),
}
# Warnings are attributed to the first caller outside these.
_INTERNAL_FILE_PREFIXES = (str(Path(__file__).parents[1]), contextlib.__file__.removesuffix(".py"))


@dataclass(frozen=True)
class _MemorySource:
    value: Any


type _OpenSplits = dict[Split, SplitSource | _MemorySource]


def load_data(
    source: Any,
    *,
    label: str | int | None = None,
    shape: str | Sequence[int] | None = None,
    ignore: str | int | Sequence[str | int] | None = None,
    encoding: str | None = None,
    split: Split = "train",
    expect: Sequence[int] | None = None,
    columns: Sequence[str] | None = None,
    categories: Categories | None = None,
    label_column: str | None = None,
    prepare: ImagePreprocessor | None = None,
    rescale: bool = True,
) -> Dataset:
    """Load samples and their labels. docs/data.md lists the formats.

    Parameters
    ----------
    source : path, Dataset, (samples, labels), array-like, data frame, or PIL image or list of them
        "mnist", "mnist:train" and "mnist:test" name the bundled data.
    label : str or int, optional
        The label column's name, its number from 1, "first", "last" or "none".
    shape : str or sequence of int, optional
        A sample's shape, e.g. (8, 8) or "8x8", or "flat" for data that are not images.
    ignore : str, int or sequence of them, optional
        The names or numbers from 1 of columns to leave out, or "none".
    encoding : str, optional
        A text table's encoding. By default it is detected.
    split : {"train", "test"}
        For a source that has both.
    expect : sequence of int, optional
        A model's sample shape. Image files are converted to it; other data must match.
    columns : sequence of str, optional
        A model's column names. Named columns are selected and reordered to match.
    categories : tuple with a vocabulary or None for each column, optional
        A model's vocabularies, which categorical columns are encoded with.
    label_column : str, optional
        The header of a model's label column, which is used if the table has it.
    prepare : callable, optional
        Converts an image's path to uint8 pixels of shape (height, width) or
        (pages, height, width), instead of the default decoding.
    rescale : bool
        Whether to convert a file's 0-1 pixels to 0-255.

    Returns
    -------
    Dataset
        With samples of shape (sample_count, feature_count).

    Warns
    -----
    SkippedInputWarning
        For files or directories of `source` that are not loaded.
    """
    check_choice("split", split, _SPLIT_FALLBACKS)
    options = _parse_options(
        label=label,
        shape=shape,
        ignore=ignore,
        encoding=encoding,
        expect=expect,
        columns=columns,
        categories=categories,
        label_column=label_column,
        prepare=prepare,
        rescale=rescale,
    )
    with _open_source(source, options) as splits:
        if split == "train":
            return _load_training_split(splits, splits.get("test"), options)
        return _load_split(splits[_choose_split(splits, split)], options)


def load_splits(source: Any, *, test: Any = None, **options: Any) -> tuple[Dataset, Dataset | None]:
    """Load the training split and the test split.

    Parameters
    ----------
    source : any source that `load_data` accepts
    test : any source that `load_data` accepts, optional
        The test split, instead of the one that `source` may have.
    **options
        The keywords of `load_data`, except `split`.

    Returns
    -------
    training : Dataset
        Its `validation` is the source's validation split, if any.
    test : Dataset or None
        With the shape, columns and vocabularies of `training`. None if `test` is None and
        `source` has no labelled test split.
    """
    load_options = _parse_options(**options)
    if test is not None:
        with _open_source(test, load_options) as test_splits:
            test_source = test_splits[_choose_split(test_splits, "test")]
            with _open_source(source, load_options) as splits:
                training = _load_training_split(splits, test_source, load_options)
            return training, _load_held_out_split(test_source, training, load_options)
    with _open_source(source, load_options) as splits:
        training = _load_training_split(splits, splits.get("test"), load_options)
        if "test" not in splits or _choose_split(splits, "train") == "test":
            return training, None
        if not _is_unlabelled(splits["test"]):
            test_data = _load_held_out_split(splits["test"], training, load_options)
            if test_data.labels is not None:
                return training, test_data
    diagnostics = (*training.diagnostics, "the test split has no labels")
    return replace(training, diagnostics=diagnostics), None


def _parse_options(
    *,
    label: str | int | None = None,
    shape: str | Sequence[int] | None = None,
    ignore: str | int | Sequence[str | int] | None = None,
    encoding: str | None = None,
    expect: Sequence[int] | None = None,
    columns: Sequence[str] | None = None,
    categories: Categories | None = None,
    label_column: str | None = None,
    prepare: ImagePreprocessor | None = None,
    rescale: bool = True,
) -> LoadOptions:
    ignored_columns = str(ignore).split(",") if isinstance(ignore, str | int) else ignore
    return LoadOptions(
        label=None if label is None else str(label),
        shape=parse_shape(shape),
        ignore=() if ignored_columns is None else tuple(map(str, ignored_columns)),
        encoding=encoding,
        expect=None if expect is None else tuple(expect),
        columns=None if columns is None else tuple(columns),
        categories=to_categories(categories),
        label_column=label_column,
        prepare=prepare,
        rescale=rescale,
    )


@contextmanager
def _open_source(source: Any, options: LoadOptions) -> Iterator[_OpenSplits]:
    if not isinstance(source, str | os.PathLike):
        yield {"train": _MemorySource(source)}
        return
    name = os.fsdecode(source)
    with translate_read_errors(name), ExitStack() as cleanup:
        try:
            resolver = SourceResolver(options, cleanup)
            splits = resolver.resolve_source(source)
            for message in dict.fromkeys(resolver.skipped):
                _warn_skipped(message)
            yield dict(splits.items())
        except MemoryError as error:
            raise InknetError(f"{name} does not fit in memory. Use a subset.") from error


def _warn_skipped(message: str) -> None:
    warnings.warn(message, SkippedInputWarning, skip_file_prefixes=_INTERNAL_FILE_PREFIXES)


def _choose_split(splits: _OpenSplits, requested: Split) -> Split:
    return next(split for split in _SPLIT_FALLBACKS[requested] if split in splits)


def _is_unlabelled(source: SplitSource | _MemorySource) -> bool:
    """Return True if `source` is known to have no labels without loading it."""
    return isinstance(source, ImageSetSource) and not (source.has_classes or source.listing)


def _load_training_split(
    splits: _OpenSplits, test_source: SplitSource | _MemorySource | None, options: LoadOptions
) -> Dataset:
    """Load the training split, with the validation split attached."""
    split = _choose_split(splits, "train")
    source = splits[split]
    test_columns = None
    if options.label is None and options.columns is None and split == "train":
        test_columns = _find_test_columns(source, test_source, options)
    training = _load_split(source, replace(options, test_columns=test_columns))
    if split != "train" or "validation" not in splits or training.labels is None:
        return training
    validation = _load_held_out_split(splits["validation"], training, options)
    if validation.labels is None:
        _warn_skipped(f"Skipped the validation split {validation.name}: it has no labels.")
        return training
    return replace(training, validation=validation)


def _find_test_columns(
    source: SplitSource | _MemorySource,
    test_source: SplitSource | _MemorySource | None,
    options: LoadOptions,
) -> tuple[str, ...] | None:
    """Return the header of `test_source` or, without one, of the test file beside `source`."""
    if test_source is None and isinstance(source, FileSource):
        sibling = find_test_sibling(source.path)
        test_source = FileSource(sibling, sibling.name) if sibling else None
    if isinstance(test_source, FileSource):
        return read_column_names(test_source, options)
    if isinstance(test_source, _MemorySource) and not isinstance(test_source.value, Dataset):
        return tuple(map(str, getattr(test_source.value, "columns", ()))) or None
    return None


def _load_held_out_split(
    source: SplitSource | _MemorySource, training: Dataset, options: LoadOptions
) -> Dataset:
    """Load a validation or test split with the shape and encoding of `training`."""
    options = replace(
        options,
        # The header finds the label column in any position, and a test file may lack it.
        label=None if training.label_column and _has_header(source, options) else options.label,
        expect=training.shape,
        columns=training.columns,
        categories=training.categories,
        label_column=training.label_column,
    )
    return _load_split(source, options)


def _has_header(source: SplitSource | _MemorySource, options: LoadOptions) -> bool:
    if isinstance(source, ImageSetSource):
        return bool(source.listing and source.listing.header)
    return options.label is not None and _find_test_columns(source, source, options) is not None


def _load_split(source: SplitSource | _MemorySource, options: LoadOptions) -> Dataset:
    if isinstance(source, _MemorySource):
        data = _load_from_memory(source.value, options)
    else:
        data = read_split(source, options)
    data = _convert_decoded_images(_select_columns(data, options), options)
    _check_sample_shape(data, options)
    data = _recode_categories(data, options)
    if data.validation is not None:
        validation = _load_split(_MemorySource(data.validation), options)
        data = data if validation is data.validation else replace(data, validation=validation)
    return data


def _load_from_memory(source: Any, options: LoadOptions) -> Dataset:
    if isinstance(source, Dataset):
        return source
    from inknet.data.memory import from_memory  # Image files do not need the table modules.

    is_pair = isinstance(source, tuple) and len(source) == 2 and not is_pil_image(source[1])
    images, labels = source if is_pair else (source, None)
    images = images if isinstance(images, list | tuple) else [images]
    if not images or not all(map(is_pil_image, images)):
        return from_memory(source, options)
    from inknet.data.image_directory import decode_images

    files = [f"image {index + 1}" for index in range(len(images))]
    data = decode_images(images, "the data", options, files)
    if labels is None:
        return data
    labelled = from_memory((data.samples, labels), LoadOptions(shape=data.shape))
    return replace(data, labels=labelled.labels)


def _select_columns(data: Dataset, options: LoadOptions) -> Dataset:
    """Select and reorder columns to match `options.columns`. Unnamed ones match by position."""
    indices = match_columns(data.name, data.columns, options.columns)
    if indices is None:
        return data
    return replace(
        data,
        samples=data.samples.take(indices, axis=1),
        shape=data.shape if len(indices) == data.samples.shape[1] else (len(indices),),
        columns=options.columns,
        categories=data.categories and tuple(data.categories[index] for index in indices),
    )


def _convert_decoded_images(data: Dataset, options: LoadOptions) -> Dataset:
    """Convert a Dataset that came from image files to a model's size and channels."""
    expected = options.expect or ()
    is_decoded = data.files is not None and data.is_images and data.samples.dtype == np.uint8
    if not is_decoded or len(expected) < 2 or data.shape == expected:
        return data
    from inknet.data.image_directory import decode_images

    images = list(data.samples.reshape(-1, *data.shape))
    converted = decode_images(images, data.name, LoadOptions(expect=expected))
    return replace(data, samples=converted.samples, shape=converted.shape)


def _check_sample_shape(data: Dataset, options: LoadOptions) -> None:
    expected = options.expect
    if expected is None:
        return
    has_other_size = data.is_images and len(expected) > 1 and data.shape[:2] != expected[:2]
    if has_other_size or data.samples.shape[1] != math.prod(expected):
        labels = f" (labels: {data.label_source})" if data.label_source else ""
        raise InknetError(
            f"{data.name} has {format_shape(data.shape)} per sample{labels}, but the model takes "
            f"{format_shape(expected)}. Use data of the kind it was trained on, or check --label."
        )


def _recode_categories(data: Dataset, options: LoadOptions) -> Dataset:
    """Convert the columns to a model's vocabularies. A model without any is all numeric."""
    if data.categories == options.categories or not (options.categories or options.expect):
        return data
    all_numeric = (None,) * data.samples.shape[1]
    actual, expected = data.categories or all_numeric, options.categories or all_numeric
    if len(expected) != len(actual):
        raise InknetError(
            f"{data.name} has {len(actual):,} features, but categories has {len(expected):,} items."
        )
    samples = data.samples.astype(np.float64)
    for index, (vocabulary, expected_vocabulary) in enumerate(zip(actual, expected, strict=True)):
        if vocabulary != expected_vocabulary:
            column = quote_text(data.columns[index]) if data.columns else index + 1
            samples[:, index] = _recode_column(
                samples[:, index], vocabulary, expected_vocabulary, f"{data.name}: column {column}"
            )
    return replace(data, samples=samples, categories=options.categories)


def _recode_column(
    values: Array,
    vocabulary: tuple[str, ...] | None,
    expected_vocabulary: tuple[str, ...] | None,
    location: str,
) -> Array:
    """Convert codes or numbers to `expected_vocabulary`, with NaN for an unseen category."""
    is_present = ~np.isnan(values)
    distinct, inverse = np.unique(values[is_present], return_inverse=True)
    cells: list[Any] = distinct.tolist()
    if vocabulary is not None:
        cells = [vocabulary[int(code)] for code in cells]
    if expected_vocabulary is None:
        recoded = [parse_category(cell) for cell in cells]
        if None in recoded:
            text = quote_text(cells[recoded.index(None)])
            raise InknetError(f"{location} has the text {text}, but the model expects numbers.")
    else:
        keys = map(parse_category if vocabulary is None else str, expected_vocabulary)
        codes = {key: float(code) for code, key in enumerate(keys)}
        if cells and set(codes) == {None}:
            raise InknetError(
                f"{location} has numbers, but the model expects categories such as "
                f"{quote_text(expected_vocabulary[0])}."
            )
        recoded = [codes.get(cell, math.nan) for cell in cells]
    result = np.full(len(values), np.nan)
    result[is_present] = np.array(recoded, np.float64)[inverse]
    return result
