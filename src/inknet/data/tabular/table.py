"""The cells of a file, frame or array, before any column has a role or a type."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from inknet._utils.formatting import make_row_locator, quote_text
from inknet._utils.typing import Array, Shape
from inknet.data.cells import (
    BOOLEANS,
    EncodedCells,
    is_integer_valued,
    normalize_text,
    parse_number,
)
from inknet.data.options import LoadOptions
from inknet.data.pixels import MNIST_SHAPE, compute_sampling_stride, infer_shape, list_square_shapes
from inknet.data.tabular.names import (
    has_pixel_names,
    is_positional_header,
    list_stems,
    parse_grid_shape,
)
from inknet.errors import InknetError
from inknet.imaging.pixel_scale import BYTE_SCALE, PixelScale

FEW_ROWS = 10  # Up to this many rows may be one sample of each class.
MIN_PATTERN_ROWS = 20  # From this many rows on, a pattern in a column is not chance.
MAX_FEW_LEVELS = 20  # So many distinct values may be classes or categories, in any table.
MIN_PIXEL_COUNT = 64
_SAMPLE_BOUND = 1e30  # Keeps sums over sampled rows finite.


@dataclass
class Block:
    """Consecutive rows of every column. With a `scale`, they are uint8 levels of that scale."""

    values: Array
    scale: PixelScale | None = None

    def get_numbers(self, key: slice | tuple[slice, int | slice | list[int]]) -> Array:
        """Return `values[key]` on the source's own scale."""
        values = self.values[key]
        return values if self.scale in (None, BYTE_SCALE) else self.scale.from_bytes(values)


@dataclass
class Table:
    """Numbers in row blocks, and the columns that are stored as text.

    Attributes
    ----------
    name : the source's name in messages.
    names : the header, if any.
    blocks : the rows. Their values in the columns of `cells` are arbitrary.
    locate_row : formats a row index for an error message.
    cells : the text columns by index. They may turn out to hold numbers.
    categorical : the indices of columns that the source declares categorical.
    is_array : whether the source is a bare array, which has no label or identifier by default.
    images : one encoded image per row, which replaces the features.
    """

    name: str
    names: list[str] | None
    blocks: list[Block]
    locate_row: Callable[[int], str]
    cells: dict[int, EncodedCells] = field(default_factory=dict)
    categorical: Collection[int] = ()
    from_file: bool = False
    is_array: bool = False
    decimal_comma: bool = False
    diagnostics: tuple[str, ...] = ()
    images: Sequence[bytes] | None = None

    @classmethod
    def from_columns(
        cls,
        name: str,
        names: Sequence[str] | None,
        arrays: Sequence[Array],
        categorical: Collection[int] = (),
    ) -> Table:
        """Build a table from one 1-D array per column."""
        if not arrays or not len(arrays[0]):
            raise InknetError(f"{name} has no samples; expected at least one row and column.")
        numbers, cells = {}, {}
        for index, values in enumerate(arrays):
            if values.dtype.kind == "c":
                raise InknetError(f"{name}: column {index + 1} is complex; expected real numbers.")
            if values.dtype == object and {str, bool}.isdisjoint(map(type, values)):
                with suppress(TypeError, ValueError, OverflowError):
                    values = values.astype(np.float64)
            is_inexact = values.dtype.kind in "iu" and not is_integer_valued(values.astype(float))
            if values.dtype.kind not in "iuf" or index in categorical or is_inexact:
                cells[index] = EncodedCells.from_chunks([EncodedCells.from_array(values)])
            else:
                is_byte = values.dtype.kind != "f" and 0 <= values.min() <= values.max() <= 255
                numbers[index] = values.astype(np.uint8) if is_byte else values
        dtype = np.result_type(np.uint8, *{values.dtype for values in numbers.values()})
        matrix = np.zeros((len(arrays), len(arrays[0])), dtype)
        for index, values in numbers.items():
            matrix[index] = values
        block = Block(matrix.T, BYTE_SCALE if dtype == np.uint8 else None)
        header = None if names is None else list(map(normalize_text, names))
        return cls(name, header, [block], make_row_locator(name), cells, categorical)

    @cached_property
    def row_count(self) -> int:
        """The number of records."""
        return sum(len(block.values) for block in self.blocks)

    @cached_property
    def is_named(self) -> bool:
        """True if the header does more than count the columns."""
        return bool(self.names and not is_positional_header(self.names))

    def list_columns(self) -> list[Column]:
        """Return a new `Column` for each column."""
        names = self.names or [""] * self.blocks[0].values.shape[1]
        return [Column(self, index, name) for index, name in enumerate(names)]

    def sample_rows(self, columns: Sequence[Column]) -> Array:
        """Return evenly spaced rows of `columns` as finite floats, with 0 for non-numbers."""
        stride = compute_sampling_stride(self.row_count, len(columns))
        indices, chunks, start = [column.index for column in columns], [], 0
        for block in self.blocks:
            chunks.append(block.get_numbers(np.s_[-start % stride :: stride]).take(indices, axis=1))
            start += len(block.values)
        rows = np.concatenate(chunks, dtype=np.float64)
        for position, column in enumerate(columns):
            if column.index in self.cells:
                rows[:, position] = column.numbers[::stride]
        rows[np.isnan(rows)] = 0
        return rows.clip(-_SAMPLE_BOUND, _SAMPLE_BOUND, out=rows)

    def find_image_shape(self, columns: Sequence[Column], options: LoadOptions) -> Shape | None:
        """Return the shape of the images whose pixels are `columns`, or None for other data."""
        shape, names = options.known_shape, [column.name for column in columns]
        if shape is None or options.feature_count not in (None, len(columns)):
            shape = parse_grid_shape(names)
        if shape is None and list_square_shapes(len(columns)):
            # At MNIST's size any serial names qualify, such as R's X0 or Excel's Column1.
            is_mnist_size = len(columns) == math.prod(MNIST_SHAPE)
            if has_pixel_names(names) or (is_mnist_size and len(set(list_stems(names))) == 1):
                shape = infer_shape(self.sample_rows(columns))
        return shape if shape and len(shape) > 1 else None


@dataclass(eq=False)
class Column:
    """One column of a `Table`, with lazily computed statistics."""

    table: Table
    index: int
    name: str

    @property
    def title(self) -> str:
        """The column's number and name, for messages."""
        return f"column {self.index + 1}" + (f" ({quote_text(self.name)})" if self.name else "")

    @cached_property
    def cells(self) -> EncodedCells:
        """The column as text."""
        return self.table.cells.get(self.index) or EncodedCells.from_array(self.numbers)

    @cached_property
    def is_boolean(self) -> bool:
        """True if the column has True or False, in any case, and otherwise only missing cells."""
        texts = self.cells.texts if self.index in self.table.cells else ()
        others = (parse_number(text) for text in texts if text.lower() not in BOOLEANS)
        is_rest_missing = all(number is not None and math.isnan(number) for number in others)
        return is_rest_missing and any(text.lower() in BOOLEANS for text in texts)

    @cached_property
    def text_values(self) -> list[float | None]:
        """For each of `cells.texts`, its number, NaN if it is missing, or None for a word."""
        if self.is_boolean:
            return [BOOLEANS.get(text.lower(), math.nan) for text in self.cells.texts]
        return [parse_number(text, self.table.decimal_comma) for text in self.cells.texts]

    @cached_property
    def numbers(self) -> Array:
        """Each row's number, or NaN for a word or a missing cell."""
        if self.index in self.table.cells:
            return np.array(self.text_values, np.float64).take(self.cells.codes)
        key = np.s_[:, self.index]
        return np.concatenate([block.get_numbers(key) for block in self.table.blocks])

    @cached_property
    def non_numeric_rows(self) -> Array:
        """The indices of the rows whose cell is neither a number nor missing."""
        if self.index not in self.table.cells:
            return np.empty(0, np.intp)
        is_non_numeric = np.array([value is None for value in self.text_values])
        return np.flatnonzero(is_non_numeric[self.cells.codes])

    @cached_property
    def distinct_count(self) -> int:
        """The number of distinct cells."""
        is_text = self.index in self.table.cells
        return len(self.cells.texts if is_text else np.unique(self.numbers))

    @property
    def is_text(self) -> bool:
        """True if the column has more words than numbers."""
        text_count = len(self.non_numeric_rows)
        return text_count > 0 and text_count > int(np.count_nonzero(~np.isnan(self.numbers)))

    @property
    def is_empty(self) -> bool:
        """True if every cell is missing."""
        has_number = not np.isnan(self.table.blocks[0].values[0, self.index])
        if has_number and self.index not in self.table.cells:
            return False
        return not len(self.non_numeric_rows) and bool(np.isnan(self.numbers).all())

    @cached_property
    def is_discrete(self) -> bool:
        """True if the column has only words, integers and missing cells."""
        numbers = self.numbers[np.isfinite(self.numbers)]
        return numbers.dtype.kind != "f" or bool((numbers == np.rint(numbers)).all())

    @property
    def can_be_label(self) -> bool:
        """True if the column has few enough distinct values to be classes."""
        row_count, count = self.table.row_count, self.distinct_count
        if self.is_empty or (count == 1 and row_count > MIN_PATTERN_ROWS):
            return False
        if not self.is_text and not self.is_discrete:
            return 1 < count <= min(row_count // 2, MAX_FEW_LEVELS)
        if not self.is_text and count == row_count:  # One sample per class, if they are adjacent.
            span = np.ptp(np.nan_to_num(self.numbers, posinf=0, neginf=0))
            return bool(span <= MAX_FEW_LEVELS and count <= MAX_FEW_LEVELS)
        return count <= max(row_count // 2, MAX_FEW_LEVELS)

    @property
    def is_row_number(self) -> bool:
        """True if the column counts the rows from 0 or 1."""
        return self.numbers[0] in (0, 1) and bool((np.diff(self.numbers) == 1).all())

    def list_texts(self) -> Array:
        """Return each row's text as an object array, which stores each distinct string once."""
        return np.array(self.cells.texts, object).take(self.cells.codes)

    def get_text(self, row: int) -> str:
        """Return the text of the cell in `row`."""
        return self.cells.texts[int(self.cells.codes[row])]
