"""Writing a Dataset to CSV or .npz, and writing CSV that is safe to open in a spreadsheet."""

import csv
import gzip
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from inknet._utils.files import FilePath, write_atomically
from inknet._utils.typing import Array
from inknet.data.binary_formats import is_emnist, transpose_images
from inknet.data.cells import FORMULA_STARTS
from inknet.data.dataset import Dataset
from inknet.data.pixels import MNIST_SHAPE, infer_shape
from inknet.data.tabular.names import LABEL_NAMES, LIKELY_LABEL_NAMES, make_grid_names
from inknet.errors import InknetError

_OUTPUT_SUFFIXES = (".csv", ".csv.gz", ".npz")
_VALUES_PER_CHUNK = 1 << 23
_GZIP_LEVEL = 3
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")


def escape_formula(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if not isinstance(value, str) or _NEGATIVE_NUMBER.fullmatch(value):
        return value
    text = value.replace("\r", "\n")  # The csv module would leave a lone CR unquoted.
    return f"'{text}" if text.lstrip(" ").startswith(FORMULA_STARTS) else text


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """Return `rows` as CSV text, with formulas escaped."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(escape_formula, row) for row in rows)
    return text.getvalue()


def write_csv(path: FilePath, rows: Iterable[Iterable[object]]) -> None:
    """Write `rows` to `path` atomically, with formulas escaped."""
    text = format_csv(rows)
    with write_atomically(path) as file:
        # Without a byte-order mark, Excel decodes UTF-8 with the system's code page.
        file.write(text.encode("ascii" if text.isascii() else "utf-8-sig", "replace"))


def detect_output_format(path: FilePath) -> str:
    """Return the suffix of `path`, or raise InknetError if `save_data` cannot write it."""
    for suffix in _OUTPUT_SUFFIXES:
        if Path(path).name.lower().endswith(suffix):
            return suffix
    raise InknetError(f"The output must end in .csv, .csv.gz or .npz, got {path}.")


def save_data(data: Dataset, path: FilePath) -> None:
    """Write `data` atomically, in a form that `load_data` reads back.

    Parameters
    ----------
    data : the samples and labels. A table also keeps its header, identifiers and categories.
    path : a .csv, .csv.gz or .npz file. Images in CSV have the book's layout: the label, then
        the pixels.
    """
    suffix = detect_output_format(path)
    if suffix != ".npz" and is_emnist(Path(path)):  # Such files are transposed on loading.
        data = transpose_images(data)
    with write_atomically(path) as file:
        if suffix == ".npz":
            _write_npz(data, file)
        elif suffix == ".csv":
            _write_table(data, file)
        else:
            with gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0) as compressed:
                _write_table(data, cast(IO[bytes], compressed))


def _write_npz(data: Dataset, file: IO[bytes]) -> None:
    metadata = {
        "id_column": data.id_column,
        "label_column": data.label_column,
        "categories": data.categories,
    }
    has_metadata = any(metadata.values()) or data.ids is not None
    arrays: dict[str, Any] = {
        "samples": data.samples.reshape(len(data), *data.shape),
        "labels": _to_unpickled_array(data.labels),
        "shape": data.shape,
        "columns": data.columns,
        "inknet_ids": _to_unpickled_array(data.ids),
        "inknet_metadata": json.dumps(metadata) if has_metadata else None,
    }
    np.savez(file, **{key: array for key, array in arrays.items() if array is not None})


def _to_unpickled_array(values: Array | None) -> Array | None:
    """Convert text that NumPy would pickle to fixed-width strings."""
    return (
        np.array(values.tolist(), str) if values is not None and values.dtype.hasobject else values
    )


def _write_table(data: Dataset, file: IO[bytes]) -> None:
    names = _make_feature_names(data)
    extra_columns: list[tuple[int, Array]] = []  # (index, values), in the order of insertion.
    if data.labels is not None:
        label_column = (None if data.is_images else data.label_column) or "label"
        # Other names are recognised as labels only in the last column.
        is_first = label_column.casefold() in LABEL_NAMES | LIKELY_LABEL_NAMES
        extra_columns.append((0 if is_first else len(names), data.labels))
        names.insert(extra_columns[0][0], label_column)
    if data.ids is not None and not data.is_images:
        extra_columns.append((0, data.ids))
        names.insert(0, data.id_column or "")
    # The book's layout has no header. Other data needs one, for its names or its shape.
    is_book_layout = data.is_images and data.shape in (MNIST_SHAPE, infer_shape(data.samples))
    header = "" if is_book_layout else format_csv([names])
    text_columns = [values.tolist() for _, values in extra_columns if values.dtype.kind in "OUT"]
    text_columns += filter(None, data.categories or ())
    text = "".join(str(cell) for column in text_columns for cell in column)
    file.write(header.encode("ascii" if header.isascii() and text.isascii() else "utf-8-sig"))
    rows_per_chunk = max(_VALUES_PER_CHUNK // len(names), 1)
    chunks = [slice(row, row + rows_per_chunk) for row in range(0, len(data), rows_per_chunk)]
    if data.is_images and data.samples.dtype == np.uint8:
        file.writelines(_format_pixel_rows(data[chunk]) for chunk in chunks)
    else:
        needs_quotes = any(character in text for character in ',"\r\n')
        file.writelines(_format_feature_chunks(data, extra_columns, chunks, needs_quotes))


def _format_pixel_rows(data: Dataset) -> bytes:
    """Format uint8 images with a lookup table, which is four times as fast as Arrow's writer."""
    cells = np.array([f"{level}," for level in range(256)], "S4").view(np.uint32).take(data.samples)
    rows = [row.tobytes().translate(None, b"\0")[:-1] + b"\n" for row in cells]
    if data.labels is None:
        return b"".join(rows)
    labels = data.labels.tolist()
    prefixes = {label: format_csv([[label, ""]])[:-1].encode() for label in set(labels)}
    return b"".join(prefixes[label] + row for label, row in zip(labels, rows, strict=True))


def _format_feature_chunks(
    data: Dataset, extra_columns: list[tuple[int, Array]], chunks: list[slice], needs_quotes: bool
) -> Iterator[bytes]:
    """Yield the CSV rows of each chunk, with categories as text and NaN as an empty cell."""
    import pyarrow as pa
    from pyarrow import csv as arrow_csv

    extra_arrays = [
        (index, _to_arrow_numbers(v) if v.dtype.kind in "iuf" else _to_arrow_strings(v.tolist()))
        for index, v in extra_columns
    ]
    categories = data.categories or (None,) * data.samples.shape[1]
    vocabularies = [None if item is None else _to_arrow_strings(item) for item in categories]
    # Arrow's "needed" quotes every text cell.
    options = arrow_csv.WriteOptions(
        include_header=False, quoting_style="needed" if needs_quotes else "none"
    )
    for chunk in chunks:
        columns = []
        for values, vocabulary in zip(data.samples[chunk].T, vocabularies, strict=True):
            array = _to_arrow_numbers(values)
            columns.append(array if vocabulary is None else vocabulary.take(array))
        for index, array in extra_arrays:
            columns.insert(index, array[chunk])
        buffer = pa.BufferOutputStream()
        arrow_csv.write_csv(pa.Table.from_arrays(columns, [""] * len(columns)), buffer, options)
        yield buffer.getvalue()


def _to_arrow_numbers(values: Array) -> Any:
    """Convert a vector, with NaN as null. Unlike pyarrow.array, this does not import pandas."""
    import pyarrow as pa

    validity = None
    if values.dtype.kind == "f":
        values = np.ascontiguousarray(values, np.promote_types(values.dtype, np.float32))
        is_present = ~np.isnan(values)
        validity = pa.py_buffer(np.packbits(is_present, bitorder="little"))
        with np.errstate(invalid="ignore"):
            integers = np.where(is_present, values, 0).astype(np.int64)
        if ((integers == values) == is_present).all():  # Arrow would write 1.7e+12.
            values = integers
    values = np.ascontiguousarray(values, np.uint8 if values.dtype == bool else None)
    buffers = [validity, pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def _to_arrow_strings(values: Sequence[object]) -> Any:
    import pyarrow as pa

    encoded = [str(escape_formula(value)).encode(errors="replace") for value in values]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(encoded), buffers)


def _make_feature_names(data: Dataset) -> list[str]:
    if len(data.shape) == 2:
        return make_grid_names(*data.shape)
    return list(data.columns or (f"x{index + 1}" for index in range(data.samples.shape[1])))
