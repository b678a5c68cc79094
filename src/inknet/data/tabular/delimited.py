"""Decoding and parsing of delimited text, a block of lines at a time.

Arrow parses each block. The csv module reads a block that Arrow rejects, since it can name the
line of an error, and a file that takes less time to read than Arrow does to import. The book's
form, with nothing but the integers 0-255 (or 0.0-255.0), is decoded faster by array operations.
"""

import codecs
import io
import itertools
import math
import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from io import BufferedReader

import numpy as np

from inknet._utils.formatting import format_count
from inknet._utils.threads import get_max_threads
from inknet._utils.typing import Array
from inknet.data.cells import MISSING_MARKERS, EncodedCells, parse_number
from inknet.data.dataset import MAX_FILE_BYTES, MAX_LINE_BYTES, MAX_SAMPLES, check_limit, check_size
from inknet.data.options import LoadOptions
from inknet.data.tabular.layout import Layout, Row, split_rows
from inknet.data.tabular.names import has_pixel_names
from inknet.data.tabular.table import MIN_PIXEL_COUNT, Block, Table
from inknet.errors import InknetError
from inknet.imaging.pixel_scale import BOOK_SCALE, BYTE_SCALE, UNIT_SCALE

BLOCK_BYTES = 4 << 20
SMALL_FILE_BYTES = 256 << 10
_CHUNK_BYTES = 256 << 10  # A block is parsed in chunks that fit the cache.
_CHUNK_BYTES_PER_COLUMN = 8192  # Arrow needs larger chunks to amortize its cost per column.
_MAX_ARROW_COLUMNS = 5000  # Arrow allocates tens of kilobytes for each column of each block.
_MAX_WORKERS = 8
_FLOAT_SUFFIX = ".0"
_SCALE_SAMPLE_ROWS = 20
_MIN_SCALE_LEVELS = 32  # So many distinct values do not lie on a scale's levels by chance.
# What spreadsheets write. A few class names cannot tell a hundred encodings apart.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_ENCODINGS += ["gb18030", "big5hkscs", "cp932", "cp949", *(f"cp{n}" for n in range(1250, 1259))]


@dataclass
class ParsedBlock:
    """The records in one block of text."""

    block: Block
    cells: dict[int, EncodedCells]  # The text columns.
    line_offsets: Array  # Of each record, from the block's first line.
    line_count: int


def decode_blocks(
    stream: BufferedReader, name: str, encoding: str | None, diagnostics: list[str]
) -> Iterator[bytes]:
    """Yield blocks of whole records in UTF-8, and append any `encoding` to `diagnostics`.

    ASCII needs no decoding. Unless `encoding` is given, chardet detects it from the first block
    that is not ASCII.
    """
    decoder, remainder, size = None, b"", 0
    while block := stream.read(BLOCK_BYTES) + stream.readline(BLOCK_BYTES):
        size += len(block)
        check_limit(name, size, MAX_FILE_BYTES, "bytes or more")
        try:
            if not decoder and (encoding or not block.isascii() or b"\0" in block):
                encoding = encoding or _detect_encoding(block)
                b"a".decode(encoding, "ignore")  # Raises LookupError for a codec such as "zip".
                decoder = codecs.getincrementaldecoder(encoding)()
                diagnostics.append(f"text in {encoding}")
            if decoder:
                text = decoder.decode(block, not stream.peek(1))
                block = text.removeprefix("\ufeff").encode()
        except (UnicodeError, LookupError) as error:
            raise InknetError(
                f"{name} cannot be decoded as text ({error}). If it is a table, set `encoding` "
                "(--encoding), or save it as CSV in UTF-8."
            ) from error
        if b"\n" not in block:  # Classic Mac OS ends lines with CR.
            block = block[:-1].replace(b"\r", b"\n") + block[-1:]
        block = remainder + block
        end = block.rfind(b"\n") + 1
        if b'"' in block and block.count(b'"', 0, end) % 2:  # The line break is inside quotes.
            end = block.rfind(b"\n", 0, block.rfind(b'"', 0, end)) + 1 or end
        remainder = block[end:]
        check_limit(f"One line of {name}", len(remainder), MAX_LINE_BYTES, "bytes or more")
        if end:
            yield block[:end]
    if remainder:
        yield remainder + b"\n"


def _detect_encoding(block: bytes) -> str:
    import chardet

    result = chardet.detect(
        block, max_bytes=len(block), include_encodings=_ENCODINGS, compat_names=False
    )
    return result["encoding"] or "utf-8"


def parse_records(texts: Iterator[bytes], layout: Layout, name: str, options: LoadOptions) -> Table:
    """Parse UTF-8 blocks `texts`, which start at `layout.first_line`, into a Table."""
    is_flat = options.known_shape is not None and len(options.known_shape) < 2
    inner_names = (layout.names or [])[2:-2]  # A label or an index may be at either end.
    may_be_pixels = layout.width >= MIN_PIXEL_COUNT and not is_flat and has_pixel_names(inner_names)

    def parse_block(text: bytes) -> ParsedBlock | None:
        may_be_bytes = layout.has_bytes_only or (may_be_pixels and not layout.decimal_comma)
        parsed = _decode_bytes(text, layout) if may_be_bytes else None
        return parsed or _parse_with_arrow(text, layout, may_be_pixels)

    first_texts = list(itertools.islice(texts, 2))
    is_small = sum(map(len, first_texts)) <= SMALL_FILE_BYTES
    parsed_blocks, line, row_count = [], layout.first_line, 0
    worker_count = min(get_max_threads(), _MAX_WORKERS)
    with ThreadPoolExecutor(worker_count) as pool:
        jobs = (
            (text, None if is_small else pool.submit(parse_block, text))
            for text in itertools.chain(first_texts, texts)
        )
        queue = deque(itertools.islice(jobs, worker_count + 1))  # Bounds the text in memory.
        while queue:
            text, future = queue.popleft()
            if not future or not (parsed := future.result()):
                parsed = _parse_with_csv(text, layout, may_be_pixels, name, line)
                # Later blocks probably have the column types that this one revealed.
                has_bytes_only = layout.has_bytes_only and parsed.block.scale is BYTE_SCALE
                layout = replace(
                    layout, text_columns=frozenset(parsed.cells), has_bytes_only=has_bytes_only
                )
            queue.extend(itertools.islice(jobs, 1))
            parsed.line_offsets += line
            line, row_count = line + parsed.line_count, row_count + len(parsed.line_offsets)
            check_size(f"Up to line {line:,}, {name}", row_count, layout.width - 1)
            check_limit(name, line - row_count, MAX_SAMPLES, "empty lines or more")
            if len(parsed.line_offsets):
                parsed_blocks.append(parsed)
    if not parsed_blocks:
        raise InknetError(f"{name} has no records below its header; expected one line per sample.")

    def join_cells(index: int) -> EncodedCells:
        chunks = [
            parsed.cells.get(index)
            or EncodedCells.from_array(parsed.block.get_numbers(np.s_[:, index]))
            for parsed in parsed_blocks
        ]
        return EncodedCells.from_chunks(chunks)

    lines = np.concatenate([parsed.line_offsets for parsed in parsed_blocks])
    return Table(
        name,
        layout.names,
        [parsed.block for parsed in parsed_blocks],
        lambda row: f"{name}, line {lines[row]}",
        {index: join_cells(index) for index in layout.text_columns},
        from_file=True,
        decimal_comma=layout.decimal_comma,
    )


def _pack_block(values: Array, may_be_pixels: bool) -> Block:
    """Store pixels in one byte each, whatever scale the file has them on."""
    if may_be_pixels or values.dtype == np.uint8:
        if (levels := BYTE_SCALE.to_bytes(values)) is not None:
            return Block(levels, BYTE_SCALE)
        if len(np.unique(values[:_SCALE_SAMPLE_ROWS])) >= _MIN_SCALE_LEVELS:
            with np.errstate(over="ignore"):
                narrow = values.astype(np.float32)
            for scale in (UNIT_SCALE, BOOK_SCALE):
                if (levels := scale.to_bytes(narrow)) is not None:
                    return Block(levels, scale)
    return Block(values)


def _list_numeric_sources(width: int, text_columns: frozenset[int]) -> list[int]:
    """Map each text column to a numeric one, whose values fill its slot on the same scale."""
    filler = next((index for index in range(width) if index not in text_columns), 0)
    return [filler if index in text_columns else index for index in range(width)]


def _decode_bytes(text: bytes, layout: Layout) -> ParsedBlock | None:
    """Return the records of `text` if every cell is 0-255, at most with ".0", or else None."""
    last_line = text[text.rfind(b"\n", 0, -1) + 1 :]
    if not re.fullmatch(rb"(?:\d{1,3}(?:\.0)?+[^\d.])++\n?", last_line):
        return None
    text = text.replace(b"\r", b"") if last_line.endswith(b"\r\n") else text
    expected = np.frombuffer(layout.separator.encode() * (layout.width - 1) + b"\n", np.uint8)
    allows_suffix = not layout.has_bytes_only
    chunks, suffix_masks, start = [], [], 0
    while start < len(text):
        end = text.find(b"\n", start + _CHUNK_BYTES) + 1 or len(text)
        characters = np.frombuffer(b"\n\n" + text[start:end], np.uint8)
        digits = characters - np.uint8(ord("0"))
        is_digit = digits < 10
        if allows_suffix:
            is_suffix = (characters[:-1] == ord(".")) & (digits[1:] == 0)
            is_digit[1:] &= ~is_suffix
        digits *= is_digit
        # The number that ends at each character. It wraps above 255, which is detected below.
        numbers = digits[2:] + digits[1:-1] * 10 + digits[:-2] * is_digit[1:-1] * 100
        last_digits = np.flatnonzero(is_digit[2:-1] > is_digit[3:])
        values, suffix_size = numbers.take(last_digits), 0
        if allows_suffix:
            has_suffix = np.append(is_suffix[3:], False).take(last_digits)
            last_digits += has_suffix * np.uint8(len(_FLOAT_SUFFIX))
            suffix_size = len(_FLOAT_SUFFIX) * int(np.count_nonzero(has_suffix))
            suffix_masks.append(has_suffix)
        delimiters = characters[3:].take(last_digits)
        if len(values) % layout.width or (delimiters.reshape(-1, layout.width) != expected).any():
            return None
        # Each cell must be its value's own spelling: not 007, 1000 or 356, which wraps to 100.
        extra_digit_count = np.count_nonzero(values > 9) + np.count_nonzero(values > 99)
        is_wrapped = ((digits[:-2] > 2) & is_digit[1:-1] & is_digit[2:]).any()
        if is_wrapped or 2 * len(values) + extra_digit_count + suffix_size != end - start:
            return None
        chunks.append(values)
        start = end
    rows = np.concatenate(chunks).reshape(-1, layout.width)
    columns = {index: rows[:, index] for index in layout.text_columns}
    for index, column in columns.items() if allows_suffix else ():
        has_suffix = np.concatenate([mask[index :: layout.width] for mask in suffix_masks])
        columns[index] = np.strings.add(column.astype(str), np.where(has_suffix, _FLOAT_SUFFIX, ""))
    cells = {index: EncodedCells.from_array(column) for index, column in columns.items()}
    return ParsedBlock(Block(rows, BYTE_SCALE), cells, np.arange(len(rows)), len(rows))


def _parse_with_arrow(text: bytes, layout: Layout, may_be_pixels: bool) -> ParsedBlock | None:
    """Return the records of `text`, or None if a line is irregular or the table too wide."""
    if layout.width > _MAX_ARROW_COLUMNS:
        return None
    import pyarrow as pa
    from pyarrow import csv

    has_quotes = layout.quote.encode() in text
    if layout.separator == " ":
        padded_size, text = len(text), _collapse_spaces(text)
        if has_quotes and len(text) < padded_size:
            return None
    number_type = pa.uint8() if layout.has_bytes_only else pa.float64()
    text_type = pa.dictionary(pa.int32(), pa.string())
    types = {
        str(index): text_type if index in layout.text_columns else number_type
        for index in range(layout.width)
    }
    markers = [padding + marker for marker in MISSING_MARKERS for padding in ("", " ")]
    try:
        table = csv.read_csv(
            pa.py_buffer(text),
            csv.ReadOptions(
                use_threads=False,
                column_names=list(types),
                block_size=max(_CHUNK_BYTES, _CHUNK_BYTES_PER_COLUMN * layout.width),
            ),
            csv.ParseOptions(
                delimiter=layout.separator,
                quote_char=has_quotes and layout.quote,
                escape_char=layout.escape or False,
            ),
            csv.ConvertOptions(
                column_types=types,
                null_values=[] if layout.has_bytes_only else markers,
                decimal_point="," if layout.decimal_comma else ".",
            ),
        )
    except pa.ArrowInvalid:
        return None
    # Each line with more than separators must be one record, or line numbers would be wrong.
    line_ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))
    line_offsets = np.flatnonzero(np.diff(line_ends, prepend=-1) > layout.width + 1)
    if not 0 < len(line_offsets) == table.num_rows:
        return None
    cells, header_match_count = {}, 0
    for index in layout.text_columns:
        column = table.column(index).combine_chunks()
        texts = column.dictionary.to_pylist()
        # Arrow accepts a quote after a space, an unclosed quote, and a repeated header.
        if has_quotes and any(
            item.startswith(f" {layout.quote}") or "\n" in item for item in texts
        ):
            return None
        if layout.names and layout.names[index] and layout.names[index] in texts:
            header_match_count += 1
        cells[index] = EncodedCells(texts, np.from_dlpack(column.indices).copy())
    if layout.names and 0 < header_match_count == sum(bool(layout.names[i]) for i in cells):
        return None
    if len(cells) == layout.width:
        values = np.zeros((table.num_rows, layout.width), np.uint8)
    else:
        # Unlike `to_numpy`, `to_tensor` does not import pandas.
        batches = table.select(
            _list_numeric_sources(layout.width, layout.text_columns)
        ).to_batches()
        has_nulls = not layout.has_bytes_only
        values = np.concatenate([np.asarray(batch.to_tensor(has_nulls)) for batch in batches])
    return ParsedBlock(_pack_block(values, may_be_pixels), cells, line_offsets, len(line_ends))


def _collapse_spaces(text: bytes) -> bytes:
    """Reduce the padding of space-aligned columns to single separators."""
    characters = np.frombuffer(b"\n" + text, np.uint8)
    is_space = characters == ord(" ")
    is_padding = is_space[1:] & (is_space[:-1] | (characters[:-1] == ord("\n")))
    text = characters[1:][~is_padding].tobytes() if is_padding.any() else text
    return text.replace(b" \r", b"\r").replace(b" \n", b"\n")


def _parse_with_csv(
    text: bytes, layout: Layout, may_be_pixels: bool, name: str, first_line: int
) -> ParsedBlock:
    """Return the records of `text`, or raise InknetError for the first malformed line."""

    @cache
    def parse_cell(cell: str) -> float:
        number = parse_number(cell.strip(), layout.decimal_comma)
        return math.inf if number is None else number  # Marks its column as text.

    lines = io.StringIO(text.decode(), newline="").readlines()
    header = (layout.names or [])[: layout.min_width]
    rows = [
        row
        for row in split_rows(lines, layout, name, first_line)
        # Concatenated files repeat their header.
        if header[:1] != [row.cells[0].strip()] or header != list(map(str.strip, row.cells))
    ]
    has_quotes = layout.quote.encode() in text
    for row in rows:
        _check_row(row, layout, name, has_quotes)
        row.cells.extend([""] * (layout.width - len(row.cells)))
    all_cells = itertools.chain.from_iterable(row.cells for row in rows)
    values = np.fromiter(map(parse_cell, all_cells), np.float64).reshape(-1, layout.width)
    text_columns = layout.text_columns.union(np.flatnonzero(np.isinf(values).any(axis=0)).tolist())
    cells = {
        index: EncodedCells.from_texts([row.cells[index] for row in rows]) for index in text_columns
    }
    values = values.take(_list_numeric_sources(layout.width, text_columns), axis=1)
    line_offsets = np.array([row.line - first_line for row in rows], np.intp)
    return ParsedBlock(_pack_block(values, may_be_pixels), cells, line_offsets, len(lines))


def _check_row(row: Row, layout: Layout, name: str, has_quotes: bool) -> None:
    for cell in row.cells if has_quotes else ():
        if "\n" in cell and cell.count(layout.separator) >= layout.width - 1:
            raise InknetError(
                f"{name}, line {row.line}: a quote is not closed before the next record. Close it."
            )
    if row.width < layout.min_width or len(row.cells) > layout.width:
        raise InknetError(
            f"{name}, line {row.line}: the row has {format_count(len(row.cells), 'cell')}; "
            f"expected {layout.min_width:,}. Correct or delete the line."
        )
