"""Which columns are identifiers, and which is the label. docs/tables.md states the same rules."""

import math
from dataclasses import dataclass

import numpy as np

from inknet._utils.formatting import format_list, quote_text
from inknet.data.options import LoadOptions
from inknet.data.pixels import MNIST_SHAPE, list_square_shapes
from inknet.data.tabular import names as naming
from inknet.data.tabular.pixel_layout import check_not_one_hot, check_pixel_count, find_label_end
from inknet.data.tabular.table import (
    FEW_ROWS,
    MAX_FEW_LEVELS,
    MIN_PATTERN_ROWS,
    MIN_PIXEL_COUNT,
    Column,
    Table,
)
from inknet.errors import InknetError

_MAX_LISTED_CANDIDATES = 8
_MIN_ID_DISTINCT_FRACTION = 0.9  # For an identifier with no name.
_MIN_LONG_ID = 100_000
_MIN_ID_ROWS_BESIDE_PIXELS = 100  # Fewer could be one image per class.
_MIN_EXPECTED_COLLISIONS = 6  # If chance would give so many equal pairs, their absence is a sign.
_TOTAL_NAMES = {"total", "totals", "grand total", "sum", "mean", "average", "summe", "合计"}


class AmbiguousColumnError(InknetError):
    """The label or an identifier cannot be determined without `label` or `ignore`."""


@dataclass
class ColumnRoles:
    """A table's columns by role."""

    features: list[Column]
    label: Column | None
    identifiers: list[Column]  # Candidates for `Dataset.ids`, including ignored ones.
    ignored: dict[Column, str]  # With the reason.


def assign_roles(table: Table, options: LoadOptions) -> ColumnRoles:
    """Assign each column a role. A model's columns and the user's options precede inference."""
    columns = table.list_columns()
    if columns:
        _check_no_totals(columns[0])
    features = _find_model_features(table, columns, options)
    label = None
    if options.label not in (None, "first", "last", "none"):
        label = _get_column(table, columns, options.label, "--label", "'first', 'last' or 'none'")
        if label in features:
            raise InknetError(
                f"{table.name}: {label.title} is a feature of the model, not a label."
            )
    ignored = {
        _get_column(table, columns, spec, "--ignore", "or 'none'"): "requested"
        for spec in options.ignore
        # A test set may lack a column that training ignored.
        if spec != "none" and (not features or naming.find_columns(table.names, [spec]))
    }
    assigned = {*ignored, *features}
    remaining = [column for column in columns if column not in assigned or column is label]
    for end in (-1, 0):  # A separator at either end of each line adds an unnamed empty column.
        while remaining and naming.is_index_name(remaining[end].name) and remaining[end].is_empty:
            if not features and len(remaining) - bool(label) == options.feature_count:
                break
            remaining.pop(end)
    others = [column for column in remaining if column is not label]
    if features:
        identifiers = [column for column in others if _is_spare_identifier(column, options)]
    else:
        identifiers = _find_identifiers(table, others, options)
    remaining = [column for column in remaining if column not in identifiers]
    if remaining and options.label in ("first", "last"):
        label = remaining[0 if options.label == "first" else -1]
    elif remaining and options.label is None:
        label = (
            _find_spare_label(remaining, options) if features else _find_label(remaining, options)
        )
    if remaining and options.label != "none" and not options.feature_count:
        check_not_one_hot(remaining, label)
    remaining = [column for column in remaining if column is not label]
    ignored_ids = [column for column in ignored if naming.is_likely_id_name(column.name)]
    ignored |= dict.fromkeys(remaining if features else (), "not in the model")
    ignored |= dict.fromkeys(identifiers, "identifier")
    return ColumnRoles(
        features or _sort_pixels(remaining), label, identifiers + ignored_ids, ignored
    )


def _find_model_features(table: Table, columns: list[Column], options: LoadOptions) -> list[Column]:
    """Return the model's columns in its order, or [] if they can only match by position."""
    indices = naming.find_columns(table.names, options.columns) if options.columns else None
    if indices is None and table.is_named:  # Raise for a missing column before inferring a label.
        names = [c.name for c in columns if c.name.casefold() not in naming.LABEL_NAMES]
        names = [name for name in names if name and not naming.is_id_name(name)]
        naming.match_columns(table.name, names, options.columns)
    return [columns[index] for index in indices or ()]


def _get_column(table: Table, columns: list[Column], spec: str, option: str, others: str) -> Column:
    if (index := naming.find_column(table.names, len(columns), spec)) is not None:
        return columns[index]
    header = f"Its columns are {format_list(table.names)}" if table.names else "It has no header"
    raise InknetError(
        f"{table.name} has no unique column {quote_text(spec)}. {header}; {option} takes a name, a "
        f"number from 1 to {len(columns)}, {others}."
    )


def _sort_pixels(columns: list[Column]) -> list[Column]:
    """Undo the lexicographic order of a file in which pixel10 precedes pixel2."""
    names = [column.name for column in columns]
    if any(names) and columns[0].table.from_file and naming.has_pixel_names(names):
        return [columns[index] for index in naming.argsort_serial_names(names) or range(len(names))]
    return columns


def _is_spare_identifier(column: Column, options: LoadOptions) -> bool:
    """Return True if a column that a model does not use identifies the rows, even a single one."""
    if column.name.casefold() in _get_label_names(options):
        return False
    if naming.is_likely_id_name(column.name) or naming.is_index_name(column.name):
        return True
    row_count = column.table.row_count
    is_not_label = options.label_column is not None or row_count > MAX_FEW_LEVELS
    is_unique = column.index == 0 and column.distinct_count == row_count and column.is_discrete
    return is_unique and is_not_label and options.label != "first"


def _get_label_names(options: LoadOptions) -> frozenset[str]:
    return naming.LABEL_NAMES | {naming.fold_name(options.label_column or "label")}


def _find_identifiers(table: Table, columns: list[Column], options: LoadOptions) -> list[Column]:
    """Return the columns that only identify rows. As features, they would leak the row order."""
    if not table.is_named:
        is_eligible = len(columns) > 2 and not table.is_array and "none" not in options.ignore
        return columns[:1] if is_eligible and _has_leading_identifier(columns, options) else []
    # pandas writes one unnamed column per index level, and it repeats in concatenated frames.
    level_count = next((column.index for column in columns if column.name), 0)

    def is_identifier(column: Column) -> bool:
        if naming.is_index_name(column.name) and (column.name or column.index < level_count):
            return True
        if "none" in options.ignore:
            return False
        has_likely_name = naming.is_likely_id_name(column.name) and table.row_count > FEW_ROWS
        if has_likely_name or naming.is_id_name(column.name):
            return 2 * column.distinct_count > table.row_count and column.is_discrete
        is_long = table.row_count >= MIN_PATTERN_ROWS and options.label != "first"
        return column.index == level_count and is_long and column.is_row_number

    return list(filter(is_identifier, columns))


def _has_leading_identifier(columns: list[Column], options: LoadOptions) -> bool:
    """Return True if the first column of a table without a header is an identifier."""
    first, row_count, other_count = columns[0], columns[0].table.row_count, len(columns) - 1
    if options.feature_count in (other_count + 1, other_count - 1):
        return options.feature_count == other_count - 1 and first.is_discrete
    if first.distinct_count < _MIN_ID_DISTINCT_FRACTION * row_count or not first.is_discrete:
        return False
    if other_count - 1 == math.prod(MNIST_SHAPE):  # Room for an identifier and a label.
        return row_count > FEW_ROWS or first.is_row_number
    if row_count <= FEW_ROWS:
        return False
    if other_count == options.feature_count or list_square_shapes(other_count):  # Room for one.
        is_unlabelled = options.feature_count and not (
            first.can_be_label or columns[-1].can_be_label
        )
        is_long = row_count > _MIN_ID_ROWS_BESIDE_PIXELS and other_count >= MIN_PIXEL_COUNT
        return options.label != "first" and bool(first.is_row_number or is_unlabelled or is_long)
    if first.is_text:
        return row_count > MAX_FEW_LEVELS and options.label != "first"
    numbers = first.numbers.astype(np.float64)
    # Measurements as dense as a shuffled index would repeat, and features do not flank a label.
    is_dense = np.count_nonzero(np.diff(np.sort(numbers)) == 1) >= MIN_PATTERN_ROWS
    precedes_label = other_count > 2 and [c for c in columns if c.is_text] == [columns[1]]
    if first.is_row_number or is_dense or precedes_label:
        return True
    is_sorted = abs(np.sign(np.diff(numbers)).sum()) == row_count - 1
    lacks_collisions = row_count**2 / 2 > _MIN_EXPECTED_COLLISIONS * np.ptp(numbers)
    is_unique = first.distinct_count == row_count >= MIN_PATTERN_ROWS
    is_suspect = np.median(numbers) >= _MIN_LONG_ID or (
        is_unique and (is_sorted or lacks_collisions)
    )
    if is_suspect and options.label != "first":
        raise AmbiguousColumnError(
            f"{first.table.name}: {first.title} hardly repeats, so it may be an identifier and not "
            "a feature. Leave it out with --ignore 1, or keep it with --ignore none (in Python, "
            "ignore=...)."
        )
    return False


def _find_label(columns: list[Column], options: LoadOptions) -> Column | None:
    """Return the label among `columns`, or None if none could be one.

    Raises AmbiguousColumnError, which lists the candidates, if no rule selects exactly one.
    """
    candidates = (
        _filter_by_name(columns, _get_label_names(options))
        or _find_absent_from_test(columns, options)
        or _filter_by_likely_name(columns)
        or _find_by_values(columns[0].table, columns, options)
    )
    if len(candidates) > 1:
        raise _make_ambiguity_error(candidates, columns)
    return _validate_label_column(candidates[0]) if candidates else None


def _find_spare_label(spare: list[Column], options: LoadOptions) -> Column | None:
    """Return the label among the columns that a model does not use, or None in doubt."""
    candidates = _filter_by_name(spare, {naming.fold_name(options.label_column or "label")})
    candidates = candidates or _filter_by_name(spare, naming.LABEL_NAMES)
    if not candidates and options.label_column is None:
        complete = [column for column in spare if "" not in column.cells.texts]
        candidates = _filter_by_likely_name(spare) or [
            column for column in complete if column.can_be_label
        ]
    return _validate_label_column(candidates[0]) if len(candidates) == 1 else None


def _filter_by_name(columns: list[Column], names: set[str] | frozenset[str]) -> list[Column]:
    return [column for column in columns if column.name.casefold() in names]


def _filter_by_likely_name(columns: list[Column]) -> list[Column]:
    has_coordinates = bool(_filter_by_name(columns, {"x"}))
    matches = _filter_by_name(
        columns, naming.LIKELY_LABEL_NAMES - ({"y"} if has_coordinates else set())
    )
    matches += _filter_by_name(columns[-1:], naming.FINAL_LABEL_NAMES)
    return [column for column in matches if column.can_be_label]


def _find_absent_from_test(columns: list[Column], options: LoadOptions) -> list[Column]:
    test_names = set(map(naming.fold_name, options.test_columns or ()))
    absent = [column for column in columns if column.name.casefold() not in test_names]
    return absent if test_names and len(absent) == 1 and absent[0].table.is_named else []


def _find_by_values(table: Table, columns: list[Column], options: LoadOptions) -> list[Column]:
    """Return the candidates by a pixel table's layout, or else by their distinct values."""
    if table.images is None:
        if len(columns) > MIN_PIXEL_COUNT and table.is_named:
            stems = naming.list_stems([column.name for column in columns])
            pixel_stem = stems[len(stems) // 2]
            others = [c for c, stem in zip(columns, stems, strict=True) if stem != pixel_stem]
            if len(others) == 1 and naming.has_pixel_names([pixel_stem]):
                return others
        if table.find_image_shape(columns, options):
            check_pixel_count(columns)
            return []
        if len(columns) == options.feature_count or len(columns) == 1:
            return [c for c in columns if c.is_text and not options.feature_count]
        if any(table.find_image_shape(pixels, options) for pixels in (columns[1:], columns[:-1])):
            return find_label_end(columns)
        if table.is_array and not table.cells:
            return []
    if table.is_named:
        candidates = [column for column in columns if column.can_be_label]
    else:
        ends = (columns[0], columns[-1])
        if options.feature_count == len(columns) - 1:
            return _find_surplus_end(columns, options)
        candidates = [c for c in columns if (c in ends or c.is_text) and c.can_be_label]
        if len(candidates) > 1 and _is_last_column_label(columns):
            return columns[-1:]
    # In a few rows, numbers that all differ are poor candidates beside words or repeated values.
    repeating = [c for c in candidates if c.is_text or c.distinct_count < table.row_count]
    if table.is_named and len(repeating) == 1 and table.images is None:
        lone = repeating[0]
        if not lone.is_text and lone.distinct_count > MAX_FEW_LEVELS and lone is not columns[-1]:
            raise _make_ambiguity_error(repeating, columns)  # As likely an age or a count.
    return repeating or candidates


def _is_last_column_label(columns: list[Column]) -> bool:
    first, last = columns[0], columns[-1]
    # Words before a count with many values may be the label, as in UCI's letter recognition.
    is_count = first.is_text and not last.is_text and 2 * last.distinct_count > MAX_FEW_LEVELS
    has_fewer = last.distinct_count < first.distinct_count
    return has_fewer and not is_count and (last.is_text or last.is_discrete) and last.can_be_label


def _find_surplus_end(columns: list[Column], options: LoadOptions) -> list[Column]:
    """Return the ends that can be the label, given one column more than a model's features."""
    vocabularies = options.categories or [None] * (len(columns) - 1)

    def count_type_errors(features: list[Column]) -> int:
        pairs = zip(features, vocabularies, strict=True)
        return sum(column.is_text != (vocabulary is not None) for column, vocabulary in pairs)

    errors = {
        columns[0]: count_type_errors(columns[1:]),
        columns[-1]: count_type_errors(columns[:-1]),
    }
    ends = [end for end in errors if errors[end] == min(errors.values())]
    ends = [column for column in ends if column.can_be_label] or [
        end for end in ends if end.is_discrete
    ]
    return columns[-1:] if len(ends) > 1 and _is_last_column_label(columns) else ends


def _make_ambiguity_error(candidates: list[Column], columns: list[Column]) -> InknetError:
    table, ends = columns[0].table, {columns[0]: "first", columns[-1]: "last"}
    listed = candidates
    if len(candidates) > _MAX_LISTED_CANDIDATES:
        listed = [*candidates[: _MAX_LISTED_CANDIDATES - 1], candidates[-1]]
    titles = " or ".join(column.title for column in listed)
    suffix = f" or {len(candidates) - len(listed):,} more" if listed != candidates else ""
    specs = ["NAME"] if table.is_named else [ends.get(c, str(c.index + 1)) for c in listed[:2]]
    return AmbiguousColumnError(
        f"{table.name}: the labels could be in {titles}{suffix}. Select the column with --label "
        f"{', --label '.join(specs)} or, if there is none, --label none (in Python, label=...)."
    )


def _validate_label_column(label: Column) -> Column:
    """Return `label`, unless it has one word among numbers or ends in a row of totals."""
    if label.table.row_count > 2 and len(label.non_numeric_rows) == 1:
        row = int(label.non_numeric_rows[0])
        raise InknetError(
            f"{label.table.locate_row(row)}: the label is {quote_text(label.get_text(row))}, "
            f"unlike all others. Correct or delete the row or, if it is a class, use --label "
            f"{label.index + 1}."
        )
    _check_no_totals(label)
    return label


def _check_no_totals(column: Column) -> None:
    """Raise InknetError if the last cell of `column` alone is a word such as Total."""
    table, row = column.table, column.table.row_count - 1
    if table.from_file and row > 1 and column.index in table.cells:
        text, codes = column.get_text(row), column.cells.codes
        if naming.fold_name(text) in _TOTAL_NAMES and codes[row] not in codes[:row]:
            raise InknetError(
                f"{table.locate_row(row)}: {column.title} is {quote_text(text)}, which marks a row "
                "of totals; expected a sample. Delete the row or, if it is a sample, move it up."
            )
