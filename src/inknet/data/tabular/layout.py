"""Detection of a text table's separator, header and column types from its first lines."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from inknet.data.cells import MISSING_MARKERS, normalize_text, parse_number, unescape_formula
from inknet.data.dataset import check_size
from inknet.data.options import LoadOptions
from inknet.data.tabular import names as naming
from inknet.data.tabular.table import MIN_PIXEL_COUNT
from inknet.errors import InknetError

SEPARATOR_NAMES = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
MIN_HEAD_LINES = 8  # The head has at least this many non-blank lines, however long they are.
_HEAD_CHARACTERS = 14_000
_MAX_HEAD_LINES = 100_000  # Blank ones included.
_MAX_HEADER_COPIES = 2  # In the head of concatenated files.
_SEPARATOR_CELLS = 20  # Cells per row that break a tie between separators.
_MAX_COUNTING_RECORD = 16  # A longer row that counts 0, 1, 2, … is a header, not a record.
_MAX_AMBIGUOUS_COUNT = 4  # A longer row 0, 1, 2, … with nothing else in it is a header too.
_THOUSANDS_COMMAS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


class Row(NamedTuple):
    """A non-blank row of a text table."""

    line: int  # The number of its first line.
    cells: list[str]  # Without trailing empty cells.
    width: int  # The cell count including those.


@dataclass(frozen=True)
class Layout:
    """How to parse the records of a text table."""

    separator: str
    names: list[str] | None = None
    width: int = 0
    min_width: int = 0  # A row may omit the unnamed empty columns beyond this.
    first_line: int = 1  # The line number of the first record.
    text_columns: frozenset[int] = frozenset()  # Columns whose exact text is kept.
    has_bytes_only: bool = False  # Whether the other columns start with integers 0-255 only.
    decimal_comma: bool = False
    quote: str = '"'
    escape: str | None = None


def split_rows(lines: Iterable[str], layout: Layout, name: str, start: int = 1) -> Iterator[Row]:
    """Yield the non-blank rows of `lines`, the first of which has the line number `start`."""
    reader = csv.reader(
        lines,
        delimiter=layout.separator,
        quotechar=layout.quote,
        escapechar=layout.escape,
        skipinitialspace=True,
    )
    line = start
    try:
        for cells in reader:
            width = len(cells)
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield Row(line, cells, len(cells) if layout.separator == " " else width)
            line = start + reader.line_num
    except csv.Error as error:
        raise InknetError(
            f"{name}, line {line}: a cell does not end. Close its quote, or separate the cells "
            "with commas."
        ) from error


def read_head(block: bytes) -> list[str]:
    """Return enough lines of UTF-8 `block` to reach past any titles, well into the records."""
    lines, size, filled_count = [], 0, 0
    for line in io.TextIOWrapper(io.BytesIO(block), "utf-8", newline=""):
        lines.append(line)
        if line.strip(' \t\r\n,;|"'):
            size, filled_count = size + len(line), filled_count + 1
        is_enough = size > _HEAD_CHARACTERS and filled_count >= MIN_HEAD_LINES
        if is_enough or len(lines) >= _MAX_HEAD_LINES:
            break
    return lines


def detect_separator(lines: list[str]) -> str:
    """Return the separator that gives the most rows of equal width, then the most numbers."""

    def score_separator(separator: str) -> tuple[int, int, bool]:
        split_lines = (line for line in lines if separator in line)
        try:
            rows = [row for row in split_rows(split_lines, Layout(separator), "") if row.width > 1]
        except InknetError:
            rows = []
        if separator == " ":  # Prose has spaces too.
            rows = [row for row in rows if any(map(_is_number, row.cells))] or rows[:1]
        cells = (cell for row in rows[-MIN_HEAD_LINES:] for cell in row.cells[:_SEPARATOR_CELLS])
        number_count = sum(_is_number(cell.strip()) for cell in cells)
        row_count = max(Counter(row.width for row in rows).values(), default=0)
        return row_count, number_count, separator == "," and not number_count

    return max(SEPARATOR_NAMES, key=score_separator)


def detect_layout(
    lines: list[str], name: str, options: LoadOptions, separator: str | None = None
) -> Layout:
    """Detect the layout from the `lines` of `read_head`, and the separator unless it is given."""
    check_size(name, 1, max(line.count(character) for line in lines for character in ",;\t"))
    layout = Layout(separator or detect_separator(lines))
    rows = list(split_rows(lines, layout, name))
    for row in rows:
        row.cells[:] = map(str.strip, row.cells)
    numbers = set(filter(_is_number, set().union(*(row.cells for row in rows))))
    candidates = [row for row in rows if not numbers.isdisjoint(row.cells)] or rows
    body = candidates[len(candidates) // 2 :]  # Well below any titles.
    if not numbers and len(rows) < (1 if options.categories else 2):
        raise InknetError(f"{name} has no records; expected one line per sample.")
    widths = Counter(row.width for row in body)
    width = max(widths, key=lambda width: (widths[width], width))
    check_size(name, 1, width)
    typical = [row.cells + [""] * (width - len(row.cells)) for row in body if row.width == width]
    columns = [set(cells) - MISSING_MARKERS for cells in zip(*typical, strict=True)]
    filled = [index for index, cells in enumerate(columns) if cells] or [0]
    numeric = {
        index for index in filled if 2 * len(columns[index] & numbers) >= len(columns[index])
    }
    layout = replace(layout, width=width, min_width=filled[-1] + 1)
    layout = _detect_header(rows, layout, numeric, numbers, name, options)
    record_cells = set().union(*(row.cells for row in rows if row.line >= layout.first_line))
    commas = [cell for cell in record_cells & numbers if "," in cell]
    if layout.separator == ";":
        decimal_comma = bool(commas) or not any("." in cell for cell in record_cells & numbers)
    else:
        decimal_comma = not all(map(_THOUSANDS_COMMAS.fullmatch, commas))

    text_columns = {index for index in range(width) if not numbers >= columns[index] > set()}
    for index in {*filled[:2], filled[-1]}:  # Where an unnamed identifier or label can be.
        has_fraction = any((parse_number(cell, True) or 0) % 1 for cell in columns[index])
        if not has_fraction or options.label or options.categories or width > MIN_PIXEL_COUNT:
            text_columns.add(index)
    text_columns |= _find_named_text_columns(layout.names, width, options)
    others = set().union(*(columns[index] for index in range(width) if index not in text_columns))
    return replace(
        layout,
        text_columns=frozenset(text_columns),
        has_bytes_only=width >= MIN_PIXEL_COUNT and others <= set(map(str, range(256))),
        decimal_comma=decimal_comma,
    )


def _is_number(cell: str) -> bool:
    if cell in MISSING_MARKERS:
        return False
    return parse_number(cell.replace(",", ".")) is not None or bool(
        _THOUSANDS_COMMAS.fullmatch(cell)
    )


def _find_named_text_columns(names: list[str] | None, width: int, options: LoadOptions) -> set[int]:
    """Return the columns that a name, an option or a model may make something but a number."""
    specs = [*options.ignore, *filter(None, [options.label, options.label_column])]
    indices = {naming.find_column(names, width, spec) for spec in specs}
    for index, name in enumerate(names or ()):
        is_label = name.casefold() in naming.LABEL_NAMES | naming.LIKELY_LABEL_NAMES
        indices.add(index if is_label or naming.is_likely_id_name(name) else None)
    if options.columns and (features := naming.find_columns(names, options.columns)):
        vocabularies = options.categories or [None] * len(features)
        numeric = {
            index for index, item in zip(features, vocabularies, strict=True) if item is None
        }
        indices |= set(range(width)) - numeric
    elif options.categories:
        indices.update(range(width))
    return {index for index in indices if index is not None}


def _detect_header(
    rows: list[Row],
    layout: Layout,
    numeric: set[int],
    numbers: set[str],
    name: str,
    options: LoadOptions,
) -> Layout:
    """Set `names` and `first_line`. `numeric` has the columns that mostly hold `numbers`."""
    label_names = naming.LABEL_NAMES | naming.LIKELY_LABEL_NAMES
    label_names |= {naming.fold_name(options.label or "label")}
    counts = Counter(
        (index, cell) for row in rows for index, cell in enumerate(row.cells) if cell not in numbers
    )

    def is_record(row: Row) -> bool:
        if options.columns and not numeric and naming.find_columns(row.cells, options.columns):
            return False
        # A record has numbers in the numeric columns, or else words that recur in their columns.
        copy_count = min(sum(other.cells == row.cells for other in rows), _MAX_HEADER_COPIES)
        matches = {
            index: cell in numbers or counts[index, cell] > copy_count
            for index, cell in enumerate(row.cells)
            if cell not in MISSING_MARKERS
        }
        votes = [matches[index] for index in numeric & matches.keys()] or list(matches.values())
        # A tie is a record with a bad cell, which must be reported and not skipped.
        wins_tie = row.width == layout.width and not numeric.isdisjoint(matches)
        return 2 * sum(votes) + wins_tie > len(votes)

    def list_names(row: Row) -> list[str]:
        names = [unescape_formula(normalize_text(cell)) for cell in row.cells]
        if names[0] == "#" and len(names) == layout.min_width + 1:  # From numpy.savetxt.
            return names[1:]
        names[0] = names[0].removeprefix("# ")
        first_cells = [record.cells[0] for record in rows[start:]]
        has_row_names = len(set(filter(str.isdecimal, first_cells))) == len(first_cells) > 1
        if has_row_names and 1 < len(names) == row.width == layout.min_width - 1:
            return ["", *names]  # R omits the name of its row numbers.
        return names

    def score_header(row: Row) -> tuple[bool, bool, int]:
        names = list_names(row)
        is_padded = row.width == layout.width and 2 * len(names) > layout.width
        fits = layout.min_width <= len(names) <= layout.width or (is_padded and len(names) > 1)
        return fits, not label_names.isdisjoint(map(naming.fold_name, names)), len(set(names))

    full_rows = (index for index, row in enumerate(rows[1:], 1) if row.width >= layout.min_width)
    start = next((index for index, row in enumerate(rows) if is_record(row)), None)
    if start is None:
        start = next(full_rows, 0)
    scores = [score_header(row) for row in rows[:start]]
    header = rows[scores.index(max(scores))] if scores else None
    if header and not max(scores)[0]:
        name_count = len(list_names(header))
        if name_count > max(layout.width / 2, 2) and layout.separator != " ":
            raise InknetError(
                f"{name}, line {header.line}: the header has {name_count:,} names, and the rows "
                f"below have {layout.min_width:,} cells. Give each column one name, or delete the "
                "line."
            )
        header = None
    if header is None and _is_mangled_header(rows[start].cells):
        return replace(layout, first_line=rows[start].line + 1)
    if header is None and _is_numeric_header(rows[start:], numbers, label_names, name):
        header = rows[start]
    if header is None:
        return replace(layout, first_line=rows[start].line)
    names = list_names(header)[: layout.width]
    return replace(
        layout,
        names=names + [""] * (layout.width - len(names)),
        min_width=max(layout.min_width, len(names)),
        first_line=next((row.line for row in rows if row.line > header.line), header.line + 1),
    )


def _is_mangled_header(cells: list[str]) -> bool:
    """Return True for a record that pandas used as a header and deduplicated: 0, 0.1, 0.2, …"""
    distinct = set(cells)
    stems = (cell.removesuffix(".10") for cell in cells if cell.endswith(".10"))
    has_series = any({stem, f"{stem}.1", f"{stem}.9"} <= distinct for stem in stems)
    return has_series and len(distinct) == len(cells)


def _is_consecutive(cells: Sequence[str]) -> bool:
    if not cells or not re.fullmatch(r"\d{1,9}", cells[0]):
        return False
    return all(cell == str(number) for number, cell in enumerate(cells, int(cells[0])))


def _is_numeric_header(
    rows: list[Row], numbers: set[str], label_names: frozenset[str], name: str
) -> bool:
    """Return True if `rows[0]` is a header of numbers, such as years or pandas's 0, 1, 2, …"""
    cells = rows[0].cells
    counting = [cell for cell in cells if cell in numbers]
    texts = {index: cell for index, cell in enumerate(cells) if cell not in numbers}

    def get_column(index: int) -> set[str]:
        return {row.cells[index] for row in rows[1:] if index < len(row.cells)}

    new_texts = [text for index, text in texts.items() if text not in get_column(index)]
    if any(len(text) > 1 and naming.fold_name(text) in label_names for text in new_texts):
        return True
    # Frames that were joined side by side each count from 0, and sorted names count out of order.
    is_permutation = set(counting) == set(map(str, range(len(counting))))
    if len(cells) > _MAX_COUNTING_RECORD:
        spans = (counting, counting[1:], counting[:-1])
        is_count = any(span[:1] in (["0"], ["1"]) and _is_consecutive(span) for span in spans)
        return is_count or (is_permutation and len(counting) > MIN_PIXEL_COUNT)
    count = list(map(str, range(len(counting) - 1)))
    is_joined = len(counting) >= _MAX_AMBIGUOUS_COUNT and counting in (["0", *count], [*count, "0"])
    is_years = bool(texts) and len(counting) > 2
    is_count = _is_consecutive(counting) and (counting[0] in ("0", "1") or is_years)
    if not (is_count or is_joined) or not rows[1:] or set(texts.values()) - {"", *new_texts}:
        return False
    # So short a count could be a record, unless a cell's type differs from its column's.
    for index, cell in enumerate(cells):
        if index in texts and ((not cell and not index) or get_column(index) <= numbers):
            return True
        if index not in texts and not any(map(re.compile(r"-?\d+").fullmatch, get_column(index))):
            return True
    if counting[0] != "0" or texts or len(counting) < 2:
        return 2 * len(counting) >= _MAX_COUNTING_RECORD
    if len(counting) > _MAX_AMBIGUOUS_COUNT:
        return True
    raise InknetError(
        f"{name}, line {rows[0].line}: {','.join(cells)} could be a sample or the columns' "
        "numbers. If it is a header, delete it; if it is a sample, put column names above it."
    )
