"""Conversion of a `Table` to a Dataset: column roles, type inference and category coding."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inknet._utils.formatting import quote_text
from inknet._utils.typing import Array
from inknet.data.arrays import MAX_FLOAT32, from_arrays
from inknet.data.cells import (
    normalize_text,
    parse_category,
    parse_number,
    unescape_formula,
)
from inknet.data.dataset import Dataset
from inknet.data.labels import clean_labels
from inknet.data.options import FLAT, LoadOptions
from inknet.data.pixels import format_scale_notes
from inknet.data.tabular import names as naming
from inknet.data.tabular.roles import ColumnRoles, assign_roles
from inknet.data.tabular.table import FEW_ROWS, MAX_FEW_LEVELS, Column, Table
from inknet.errors import InknetError
from inknet.imaging.pixel_scale import BYTE_SCALE, PixelScale

type Vocabulary = tuple[str, ...]

# Words beside numbers are categories (such as 3+) or codes only if they are this frequent.
_MIN_TEXT_FRACTION = 0.05
_MIN_TEXT_COUNT = 5
_MIN_DISTINCT_CODES = 10  # Beside many distinct numbers, fewer words are placeholders.
_TEXT_SAMPLE_COUNT = 1000
_MAX_REPORTED_COLUMNS = 20
_PRECISION_SAMPLE_ROWS = 100
_ACCOUNTING_NEGATIVE = re.compile(r"\(\d[\d.,]*\)|\d[\d.,]*-")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([,.'\s]\d{3})+([.,]\d+)?")
_QUANTITY = re.compile(r"-?[$€£¥] ?[\d.,]+|-?[\d.,]+( ?[%$€£¥]| [^\d\s]{1,4})")  # E.g. 39 mm.


class InvalidCellError(InknetError):
    """Numeric columns have cells that are not numbers. The message has a line per column."""


def from_table(table: Table, options: LoadOptions, labels: Any = None) -> Dataset:
    """Convert `table` to a Dataset, releasing its blocks.

    Parameters
    ----------
    table : the parsed cells.
    options : what the caller or a model specifies.
    labels : array-like of shape (n_samples,), or None to look for a label column.
    """
    roles = assign_roles(table, options if labels is None else replace(options, label="none"))
    label = roles.label
    if table.images is None and not roles.features:
        raise InknetError(
            f"{table.name} has no feature columns. Check --label and --ignore, and that commas, "
            "semicolons, tabs or spaces separate the cells."
        )
    if labels is not None and not options.columns:
        _check_label_leak(roles.features, labels)
    fields = _get_id_fields(roles.identifiers)
    if label and not label.is_empty:
        fields |= {
            "labels": _convert_labels(label),
            "label_source": label.title,
            "label_column": label.name if table.is_named and label.name else None,
        }
    if table.images is None:
        data = _convert_features(table, roles, options, labels)
    else:
        from inknet.data.image_directory import decode_images

        data = decode_images(table.images, table.name, options)
        roles.ignored |= dict.fromkeys(roles.features, "beside images")
        if labels is not None:
            fields["labels"] = clean_labels(np.asarray(labels), table.locate_row)
    ignored = sorted(roles.ignored.items(), key=lambda item: item[0].index)
    return replace(
        data,
        ignored_columns=tuple((column.name or column.title, reason) for column, reason in ignored),
        diagnostics=(*table.diagnostics, *data.diagnostics),
        **fields,
    )


def _get_id_fields(identifiers: list[Column]) -> dict[str, Any]:
    """Return `ids` and `id_column` for the best identifier. Unnamed row numbers are none."""
    columns = [
        column
        for column in identifiers
        if not (naming.is_index_name(column.name) and column.is_row_number)
    ]
    if not columns:
        return {}
    column = max(columns, key=lambda c: (c.name.lower().endswith("id"), bool(c.name), -c.index))
    is_named = column.table.is_named and not naming.is_index_name(column.name)
    return {"ids": column.list_texts(), "id_column": column.name if is_named else None}


def _convert_labels(column: Column) -> Array:
    table, codes = column.table, column.cells.codes
    if column.index not in table.cells:
        return clean_labels(column.numbers, table.locate_row)
    # A frame's categorical numbers were stored as text, and must be parsed back.
    is_parsed = table.from_file or column.index in table.categorical
    texts = np.array(column.cells.texts, object)
    labels = clean_labels(
        texts, lambda code: table.locate_row(int(np.argmax(codes == code))), is_parsed
    )
    return labels.take(codes)


def _check_label_leak(features: list[Column], labels: Any) -> None:
    for column in features:
        if column.name.casefold() in naming.LABEL_NAMES:
            is_equal = any(
                np.array_equal(item, labels) for item in (column.numbers, column.list_texts())
            )
            if column.table.from_file or is_equal:
                raise InknetError(
                    f"{column.table.name}: {column.title} of the samples holds the labels, which "
                    "would leak them. Drop that column, or pass the table without separate labels."
                )


def _convert_features(
    table: Table, roles: ColumnRoles, options: LoadOptions, labels: Any
) -> Dataset:
    """Return the Dataset of `roles.features` and any separate `labels`."""
    columns = roles.features
    image_shape = table.find_image_shape(columns, options)
    is_model_width = options.expect is not None and options.feature_count == len(columns)
    if options.categories and len(options.categories) == len(columns):
        vocabularies = dict(zip(columns, options.categories, strict=True))
    elif image_shape or is_model_width or (table.is_array and not table.cells):
        vocabularies = dict.fromkeys(columns)
    else:
        vocabularies = _infer_vocabularies(table, roles, options)
    values, scale = _gather_values(table, vocabularies, image_shape is not None)
    if scale not in (None, BYTE_SCALE) and not options.rescale:
        values, scale = scale.from_bytes(values), None
    shape = options.shape or image_shape or FLAT
    data = from_arrays(
        values, labels, table.name, replace(options, shape=shape), table.from_file, table.locate_row
    )
    names = tuple(column.name for column in vocabularies)
    is_unnamed = not table.names or (names[0].isdigit() and naming.is_positional_header(names))
    has_categories = any(vocabulary is not None for vocabulary in vocabularies.values())
    return replace(
        data,
        columns=None if is_unnamed else names,
        categories=tuple(vocabularies.values()) if has_categories else None,
        diagnostics=format_scale_notes(scale) or data.diagnostics,
    )


def _infer_vocabularies(
    table: Table, roles: ColumnRoles, options: LoadOptions
) -> dict[Column, Vocabulary | None]:
    """Map each feature to its vocabulary or None, and add unusable ones to `roles.ignored`."""
    vocabularies: dict[Column, Vocabulary | None] = {}
    is_required = options.columns or options.shape or "none" in options.ignore
    has_first_number = (~np.isnan(table.blocks[0].values[0])).tolist()
    for column in roles.features:
        is_stored_as_number = column.index not in table.cells and has_first_number[column.index]
        if is_stored_as_number and column.index not in table.categorical:
            vocabularies[column] = None  # Without the per-column statistics, which are slow.
            continue
        is_categorical = _is_categorical(column)
        if is_required or not (column.is_empty or (is_categorical and _is_free_text(column))):
            vocabularies[column] = _list_categories(column) if is_categorical else None
            continue
        roles.ignored[column] = "free text or identifier" if is_categorical else "empty"
        if not table.is_named:  # Later tables match by position, so it keeps its slot.
            vocabularies[column] = ()
    if all(vocabulary == () for vocabulary in vocabularies.values()):
        raise InknetError(
            f"{table.name} has no feature columns: each is empty, free text or an identifier. "
            "Check that commas, semicolons, tabs or spaces separate the cells."
        )
    return vocabularies


def _is_categorical(column: Column) -> bool:
    """Return True for text, booleans and declared categories, but not for stray words."""
    if column.index in column.table.categorical or column.is_boolean:
        return not column.is_empty
    if not (text_count := len(column.non_numeric_rows)):
        return False
    values = column.text_values
    texts = [text for text, value in zip(column.cells.texts, values, strict=True) if value is None]
    sample = texts[:_TEXT_SAMPLE_COUNT]
    quantity_count = sum(
        len(texts) > MAX_FEW_LEVELS and bool(_QUANTITY.fullmatch(text)) for text in sample
    )
    if 2 * max(quantity_count, sum(map(_is_misformatted_number, sample))) > len(sample):
        return False
    number_count = np.count_nonzero(~np.isnan(column.numbers))
    min_count = max(_MIN_TEXT_COUNT, _MIN_TEXT_FRACTION * (text_count + number_count))
    is_measurement = len(values) - len(texts) > MAX_FEW_LEVELS
    has_placeholders = is_measurement and len(texts) < _MIN_DISTINCT_CODES
    return (column.is_text or text_count >= min_count) and not has_placeholders


def _is_misformatted_number(text: str) -> bool:
    if _ACCOUNTING_NEGATIVE.fullmatch(text):
        return True
    return text[-1].isdigit() and bool(
        _THOUSANDS.fullmatch(text) or re.fullmatch(r"-?\d+,\d+", text)
    )


def _is_free_text(column: Column) -> bool:
    """Return True if most filled cells are unique, so that new rows would rarely match one."""
    is_filled = [value is None or not math.isnan(value) for value in column.text_values]
    counts = np.bincount(column.cells.codes, minlength=len(is_filled))[is_filled]
    is_declared = column.index in column.table.categorical
    is_long = counts.sum() > FEW_ROWS
    return bool(is_long and not is_declared and 2 * np.count_nonzero(counts == 1) > counts.sum())


def _normalize_cells(column: Column) -> list[str | None]:
    """Return the category for each of `column.cells.texts`, or None if it is missing."""
    return [
        None
        if value is not None and math.isnan(value)
        else (text.title() if column.is_boolean else unescape_formula(normalize_text(text)))
        for text, value in zip(column.cells.texts, column.text_values, strict=True)
    ]


def _list_categories(column: Column) -> Vocabulary:
    if column.is_boolean:
        return ("False", "True")
    return tuple(sorted({text for text in _normalize_cells(column) if text is not None}))


def _encode_categories(column: Column, vocabulary: Vocabulary) -> Array:
    """Return each row's index in `vocabulary`, or NaN for a missing cell or an unseen category."""
    index: dict[str | None, int] = {text: code for code, text in enumerate(vocabulary)}
    codes = np.array([index.get(text) for text in _normalize_cells(column)], np.float64)
    # A number matches in any spelling: frames and spreadsheets turn 007 into 7 or 7.0.
    numbers = {
        position: value
        for position in np.flatnonzero(np.isnan(codes)).tolist()
        if (value := column.text_values[position]) is not None and not math.isnan(value)
    }
    if numbers:
        values = map(parse_category, vocabulary)
        code_by_value = {value: code for code, value in enumerate(values)}
        codes[list(numbers)] = [code_by_value.get(value, math.nan) for value in numbers.values()]
    return codes.take(column.cells.codes)


def _gather_values(
    table: Table, vocabularies: dict[Column, Vocabulary | None], is_image: bool
) -> tuple[Array, PixelScale | None]:
    """Return the validated (n_samples, n_features) matrix, with its scale if it is uint8 levels."""
    columns, indices = list(vocabularies), [column.index for column in vocabularies]
    is_range = indices == list(range(indices[0], indices[-1] + 1))
    key = np.s_[:, indices[0] : indices[-1] + 1] if is_range else np.s_[:, indices]
    _check_cells([column for column in columns if vocabularies[column] is None], is_image)
    converted = {
        position: column.numbers if vocabulary is None else _encode_categories(column, vocabulary)
        for position, (column, vocabulary) in enumerate(vocabularies.items())
        if vocabulary is not None or column.index in table.cells
    }
    if table.is_array and not converted:
        return table.blocks[0].values[key], None
    replacements = np.array(list(converted.values())).reshape(len(converted), table.row_count)
    scales = {block.scale for block in table.blocks}
    scale = scales.pop() if is_image and len(scales) == 1 else None
    levels = scale.to_bytes(replacements) if scale else None
    if levels is None:
        scale, replacements = None, _downcast_floats(replacements)
    dtype = np.result_type(np.float32, replacements, *(block.values for block in table.blocks))
    values = np.empty((table.row_count, len(columns)), np.uint8 if scale else dtype)
    end = table.row_count
    while table.blocks:  # Each block is released once it is copied, to bound the peak memory.
        block = table.blocks.pop()
        start = end - len(block.values)
        values[start:end] = block.values[key] if scale else block.get_numbers(key)
        end = start
    values[:, list(converted)] = (replacements if levels is None else levels).T
    return (values if is_image else _downcast_floats(values)), scale


def _downcast_floats(values: Array) -> Array:
    """Return `values` as float32 if that changes none of them."""
    for rows in (values[:_PRECISION_SAMPLE_ROWS], values):
        narrow = rows.astype(np.float32, copy=False)
        if narrow is not rows and not np.array_equal(narrow, rows, equal_nan=True):
            return values
    return narrow


def _check_cells(columns: Sequence[Column], is_image: bool) -> None:
    """Raise InvalidCellError with the first bad cell of each of the numeric `columns`."""
    if not columns:
        return
    table, problems = columns[0].table, []
    is_suspect = np.zeros(table.blocks[0].values.shape[1], bool)
    for block in table.blocks:
        if block.values.dtype.kind == "f":
            minimum, maximum = (np.minimum, np.maximum) if is_image else (np.fmin, np.fmax)
            bound = np.float64(MAX_FLOAT32)
            low, high = minimum.reduce(block.values, None), maximum.reduce(block.values, None)
            if not -bound <= low <= high <= bound:
                is_suspect |= ~(np.abs(block.values) <= bound).all(axis=0)
    for column in columns:
        if is_suspect[column.index] or column.index in table.cells:
            is_invalid = np.abs(column.numbers) > np.float64(MAX_FLOAT32)
            is_invalid |= is_image & np.isnan(column.numbers)
            is_invalid[column.non_numeric_rows] = True
            if is_invalid.any():
                problems.append((int(is_invalid.argmax()), column))
    if problems:
        lines = [_describe_cell(column, row) for row, column in problems[:_MAX_REPORTED_COLUMNS]]
        if len(problems) > len(lines):
            lines.append(f"{len(problems) - len(lines):,} more columns have such cells.")
        remedy = "" if is_image else ", empty it, leave its column out with --ignore"
        raise InvalidCellError(
            "\n".join([*lines, f"Correct each cell{remedy}, or delete its row."])
        )


def _describe_cell(column: Column, row: int) -> str:
    text = column.get_text(row)
    number = parse_number(text, column.table.decimal_comma)
    if number is not None and math.isnan(number):
        problem = "empty or NaN; expected a pixel value"
    elif number is not None:
        problem = f"{quote_text(text)}, which is too large"
    elif _THOUSANDS.fullmatch(text):
        problem = f"{quote_text(text)}; expected a number without thousands separators"
    elif _ACCOUNTING_NEGATIVE.fullmatch(text):
        problem = f"{quote_text(text)}; expected a negative number to start with a minus sign"
    elif _is_misformatted_number(text):
        problem = f"{quote_text(text)}; expected a decimal point, as in the other cells"
    else:
        problem = f"{quote_text(text)}; expected a number"
    return f"{column.table.locate_row(row)}: {column.title} is {problem}."
