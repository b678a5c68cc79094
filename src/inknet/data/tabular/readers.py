"""Readers of table files: delimited text, ARFF, workbooks and Parquet."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np

from inknet._utils.formatting import format_count, make_row_locator, quote_text, sanitize_text
from inknet._utils.typing import Array
from inknet.data.cells import normalize_text, parse_number
from inknet.data.dataset import MAX_LINE_BYTES, MAX_SAMPLES, check_limit, check_size
from inknet.data.options import LoadOptions
from inknet.data.tabular.delimited import decode_blocks, parse_records
from inknet.data.tabular.layout import (
    MIN_HEAD_LINES,
    SEPARATOR_NAMES,
    Layout,
    detect_layout,
    detect_separator,
    read_head,
    split_rows,
)
from inknet.data.tabular.names import find_columns, is_index_name
from inknet.data.tabular.table import Block, Table
from inknet.errors import InknetError

_PARQUET_MAGIC = b"PAR1"
_WORKBOOK_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # xlsx and ods; xls.
_ARFF_START = re.compile(rb"(?i)(?:\s++|%.*+)*+@relation\b")
_MAX_CAUSE_LENGTH = 200  # Of a library's message, when it is quoted.


def read_table(stream: BufferedReader, name: str, options: LoadOptions) -> Table:
    """Read a table in any supported format, which its content determines.

    Parameters
    ----------
    stream : the file's decompressed bytes.
    name : the file's name in messages.
    options : `encoding`, and what determines which columns are kept as text.
    """
    if _is_parquet(stream):
        return _read_parquet(stream, name)
    diagnostics: list[str] = []
    layout, texts, categorical = _open_records(stream, name, options, diagnostics)
    table = parse_records(texts, layout, name, options)
    return replace(table, categorical=categorical, diagnostics=tuple(diagnostics))


def read_parquet_shards(paths: Sequence[Path], name: str) -> Table:
    """Read Parquet files with the same columns as one table, which messages call `name`."""
    import pyarrow as pa

    shards, row_count = [], 0
    for path in paths:
        with path.open("rb") as stream, _open_parquet(stream, str(path)) as file:
            row_count += file.metadata.num_rows
            check_size(name, row_count, file.metadata.num_columns)
            shards.append(file.read(use_threads=False))
    try:
        return _convert_arrow_table(pa.concat_tables(shards), name)
    except pa.ArrowInvalid as error:
        raise InknetError(f"{name} differ in their columns; expected one schema.") from error


def read_header(stream: BufferedReader, name: str, options: LoadOptions) -> tuple[str, ...] | None:
    """Return a table's column names, or None if it has none, without parsing its records."""
    if _is_parquet(stream):
        with _open_parquet(stream, name) as file:
            return tuple(map(normalize_text, file.schema_arrow.names))
    names = _open_records(stream, name, options, [])[0].names
    return tuple(names) if names else None


def read_rows(stream: BufferedReader, name: str, options: LoadOptions) -> list[list[str]]:
    """Return the stripped cells of every non-blank row of a narrow table, header included."""
    if _is_parquet(stream):
        columns = _read_parquet(stream, name).list_columns()
        records = ([c.get_text(row) for c in columns] for row in range(columns[0].table.row_count))
        return [[column.name for column in columns], *records]
    start, texts, separator = _open_text(stream, name, options, [])
    head = read_head(start)
    separator = separator or detect_separator(head)
    if separator == " " and None in map(parse_number, "".join(head[1:]).split()):
        separator = ","  # The spaces are inside class names.
    blocks = (io.StringIO(text.decode(), newline="") for text in itertools.chain([start], texts))
    rows = split_rows(itertools.chain.from_iterable(blocks), Layout(separator), name)
    cells = [list(map(str.strip, row.cells)) for row in itertools.islice(rows, MAX_SAMPLES + 2)]
    check_limit(name, len(cells) - 1, MAX_SAMPLES, "rows or more")
    return cells


def read_labels(
    stream: BufferedReader,
    name: str,
    options: LoadOptions,
    row_count: int,
    samples: Table | None = None,
) -> Array:
    """Read a file of labels, without its header and index column.

    Parameters
    ----------
    row_count : the number of samples. One more row means that the first may be a header.
    samples : the samples, if they are a table. Unless it has a header, a first row that recurs
        is a label. If it has a column named like the labels' index, rows are joined on that.

    Returns
    -------
    labels : text of shape (row_count,), or one-hot floats of shape (row_count, class_count).
    """
    rows = read_rows(stream, name, options)
    if len(rows) == row_count + 1 and ((samples and samples.names) or rows[0] not in rows[1:]):
        header, *rows = rows
        if samples and len(header) > 1 and not is_index_name(header[0]):
            rows = _align_rows(rows, header[0], name, samples)
    width = max(map(len, rows), default=1)
    cells = np.array([row + [""] * (width - len(row)) for row in rows], object).reshape(-1, width)
    has_index = len(set(cells[:, 0])) == len(rows)
    for columns in (cells, cells[:, 1:]) if has_index else (cells,):
        if columns.shape[1] == 1:
            return columns[:, 0]
        values = [{"True": 1, "False": 0}.get(cell, parse_number(cell)) for cell in columns.flat]
        one_hot = np.array(values, np.float64).reshape(columns.shape)
        if ((one_hot >= 0) & (one_hot <= 1)).all() and (one_hot.round().sum(axis=1) == 1).all():
            return one_hot
    raise InknetError(f"{name} has {width:,} columns; expected one label or one-hot row per line.")


def _align_rows(rows: list[list[str]], key: str, name: str, samples: Table) -> list[list[str]]:
    """Order label `rows` by their first cell as column `key` of `samples`, if that exists."""
    if not (indices := find_columns(samples.names, [key])):
        return rows

    def parse_key(cell: str) -> str:
        """Equate spellings such as 007, 7 and 7.0, without rounding long integers."""
        return cell.strip().removesuffix(".0").lstrip("0")

    expected = [parse_key(cell) for cell in samples.list_columns()[indices[0]].list_texts()]
    actual = [parse_key(row[0]) for row in rows]
    if actual == expected:
        return rows
    row_by_key = dict(zip(actual, rows, strict=True))
    if len(row_by_key) < len(rows) or row_by_key.keys() != set(expected):
        raise InknetError(
            f"Column {quote_text(key)} of {name} does not match that of {samples.name}; expected "
            "each identifier once in both."
        )
    return [row_by_key[cell] for cell in expected]


def _open_text(
    stream: BufferedReader, name: str, options: LoadOptions, diagnostics: list[str]
) -> tuple[bytes, Iterator[bytes], str | None]:
    """Return the first UTF-8 block, the other blocks, and the separator if the format fixes it."""
    if stream.peek(4).startswith(_WORKBOOK_MAGICS):
        stream, encoding, separator = _convert_workbook(stream, name, diagnostics), "utf-8", ","
        texts = decode_blocks(stream, name, encoding, [])
    else:
        texts, separator = decode_blocks(stream, name, options.encoding, diagnostics), None
    start = next(texts, b"\n")
    while len(read_head(start)) < MIN_HEAD_LINES and len(start) < MAX_LINE_BYTES:
        if not (text := next(texts, b"")):
            break
        start += text
    return start, texts, separator


def _open_records(
    stream: BufferedReader, name: str, options: LoadOptions, diagnostics: list[str]
) -> tuple[Layout, Iterator[bytes], set[int]]:
    """Return the layout, the blocks of records, and the columns declared categorical."""
    start, texts, separator = _open_text(stream, name, options, diagnostics)
    if _ARFF_START.match(start):
        diagnostics.append("ARFF")
        return _open_arff(start, texts, name)
    head = read_head(start)
    layout = detect_layout(head, name, options, separator)
    if separator is None:
        diagnostics.insert(0, f"separated by {SEPARATOR_NAMES[layout.separator]}")
    diagnostics.append("with a header" if layout.names else "no header")
    if skipped_count := layout.first_line - 1 - bool(layout.names):
        diagnostics.append(f"{format_count(skipped_count, 'other line')} above the rows left out")
    offset = len("".join(head[: layout.first_line - 1]).encode())
    return layout, itertools.chain([start[offset:]], texts), set()


def _open_arff(
    start: bytes, texts: Iterator[bytes], name: str
) -> tuple[Layout, Iterator[bytes], set[int]]:
    """Read the header with SciPy. The records are CSV, which SciPy reads only in ASCII."""
    from scipy.io import arff

    if not (data_line := re.search(rb"(?im)^[ \t]*@data\b.*\n", start)):
        raise InknetError(f"{name} starts as ARFF but has no @data line. Download it again.")
    header, records = start[: data_line.end()].decode(), start[data_line.end() :]
    # SciPy rejects string and most date attributes. Their type is inferred from their cells.
    text_attribute = r"""(?im)^(@attribute\s+(?:'.*?'|".*?"|\S+))\s+(?:string|date)\b.*"""
    header = re.sub(text_attribute, r"\1 date yyyy", re.sub(r"(?m)^[ \t]+|\r", "", header))
    try:
        metadata = arff.loadarff(io.StringIO(header))[1]
    except (arff.ArffError, ValueError, StopIteration, IndexError, csv.Error) as error:
        cause = sanitize_text(error, _MAX_CAUSE_LENGTH)
        raise InknetError(f"{name} has an invalid ARFF header ({cause}).") from error
    if re.search(rb"(?m)^\{", records) or "relational" in metadata.types() or not metadata.names():
        raise InknetError(f"{name} is sparse or relational ARFF; expected one value per attribute.")
    types = dict(enumerate(metadata.types()))
    layout = Layout(
        ",",
        [normalize_text(attribute.strip("'\"")) for attribute in metadata.names()],
        width=len(types),
        min_width=len(types),
        first_line=header.count("\n") + 1,
        text_columns=frozenset(index for index in types if types[index] != "numeric"),
        quote='"' if re.search(rb'(?m)(^|,) *"', records) else "'",
        escape="\\",
    )
    blocks = (re.sub(rb"(?m)^[ \t]*%.*", b"", text) for text in itertools.chain([records], texts))
    return layout, blocks, {index for index in types if types[index] == "nominal"}


def _convert_workbook(stream: BufferedReader, name: str, diagnostics: list[str]) -> BufferedReader:
    """Return the largest visible sheet as CSV, with one line per row."""
    from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetVisibleEnum

    def format_cell(value: object) -> str:
        text = value.value if isinstance(value, CellError) else " ".join(str(value).splitlines())
        return text.removesuffix(".0") if isinstance(value, float) else text

    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(stream.read()))
        visible = (s for s in workbook.sheets_metadata if s.visible == SheetVisibleEnum.Visible)
        sheets = (
            workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
            for metadata in visible
        )
        sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width)
    except (CalamineError, ValueError) as error:
        cause = sanitize_text(error, _MAX_CAUSE_LENGTH)
        raise InknetError(
            f"{name} is not a readable workbook ({cause}). Save it as CSV."
        ) from error
    check_size(name, sheet.height, sheet.width)
    diagnostics.append(f"sheet {quote_text(sheet.name)}")
    text = io.StringIO()
    text.write("\n" * (sheet.start or (0, 0))[0])
    csv.writer(text).writerows(
        map(format_cell, row) for row in sheet.to_python(preserve_errors=True)
    )
    return BufferedReader(io.BytesIO(text.getvalue().encode()))


def _is_parquet(stream: BufferedReader) -> bool:
    start = stream.peek(len(_PARQUET_MAGIC) + 1)
    # A Thrift field header follows the magic, and is unprintable, unlike the CSV header PAR1,PAR2.
    return start.startswith(_PARQUET_MAGIC) and not start[4:5].decode("latin-1").isprintable()


@contextmanager
def _open_parquet(stream: BufferedReader, name: str) -> Iterator[Any]:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        yield parquet.ParquetFile(stream if stream.seekable() else io.BytesIO(stream.read()))
    except (pa.ArrowException, OSError) as error:
        cause = sanitize_text(error, _MAX_CAUSE_LENGTH)
        raise InknetError(f"{name} is damaged Parquet ({cause}). Download it again.") from error


def _read_parquet(stream: BufferedReader, name: str) -> Table:
    with _open_parquet(stream, name) as file:
        check_size(name, file.metadata.num_rows, file.metadata.num_columns)
        source = file.read(use_threads=False)
    return _convert_arrow_table(source, name)


def _convert_arrow_table(source: Any, name: str) -> Table:
    import pyarrow as pa

    arrays: list[Array] = []
    names, categorical, images = [], set(), None
    for field, column in zip(source.schema, source.columns, strict=True):
        if pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0:
            column = column.flatten()[field.type.get_field_index("bytes")]  # A hub's image column.
        if column.type in (pa.binary(), pa.large_binary(), pa.binary_view()) and images is None:
            images = [image or b"" for image in column.to_pylist()]
            continue
        if pa.types.is_nested(field.type):
            raise InknetError(
                f"{name}: column {quote_text(field.name)} has the type "
                f"{sanitize_text(field.type)}; expected numbers, text or encoded images."
            )
        if pa.types.is_dictionary(field.type):
            categorical.add(len(arrays))
            column = column.cast(field.type.value_type)
        names.append(field.name)
        arrays.append(column.to_numpy())
    if images and not arrays:
        table = Table(name, None, [Block(np.empty((len(images), 0)))], make_row_locator(name))
    else:
        table = Table.from_columns(name, names, arrays, categorical)
    return replace(table, from_file=True, diagnostics=("Parquet",), images=images)
