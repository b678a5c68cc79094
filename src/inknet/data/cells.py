"""The text of table cells and labels: normalization, missing values and number parsing."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from inknet._utils.typing import Array

MISSING_MARKERS = frozenset(
    {"", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NaT", "NULL", "null"}
)
BOOLEANS = {"false": 0.0, "true": 1.0}
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\n", "＝", "＋", "－", "＠")
MAX_EXACT_INTEGER = 2**53  # float64 merges adjacent integers above it.

_ASCII_PUNCTUATION = str.maketrans("−－．", "--.")  # float() accepts full-width digits already.
_THOUSANDS_POINT = re.compile(r"(?<![\d.])[1-9]\d{0,2}\.\d{3}(?!\d)")


@dataclass(frozen=True)
class EncodedCells:
    """A dictionary-encoded column: row i holds `texts[codes[i]]`."""

    texts: Sequence[str]
    codes: Array

    @classmethod
    def from_texts(cls, cells: Sequence[str]) -> EncodedCells:
        """Encode one string per row, in order of first appearance."""
        index = {text: code for code, text in enumerate(dict.fromkeys(cells))}
        return cls(list(index), np.fromiter(map(index.__getitem__, cells), np.int32, len(cells)))

    @classmethod
    def from_array(cls, values: Array) -> EncodedCells:
        """Encode a 1-D array of any dtype. None becomes "", and the float 3.0 becomes "3"."""
        if values.dtype.kind in "biufM":
            distinct, codes = np.unique(values, return_inverse=True)
            return cls([str(value).removesuffix(".0") for value in distinct], codes)
        if values.dtype.kind == "S":
            values = np.strings.decode(values, "utf-8", "backslashreplace")
        return cls.from_texts(["" if value is None else str(value) for value in values.tolist()])

    @classmethod
    def from_chunks(cls, chunks: Sequence[EncodedCells]) -> EncodedCells:
        """Concatenate `chunks`, and strip the whitespace around each cell."""
        merged = cls.from_texts([text.strip() for chunk in chunks for text in chunk.texts])
        mappings = np.split(merged.codes, np.cumsum([len(chunk.texts) for chunk in chunks[:-1]]))
        codes = [mapping[chunk.codes] for mapping, chunk in zip(mappings, chunks, strict=True)]
        return cls(merged.texts, np.concatenate(codes))


def normalize_text(text: str) -> str:
    """Collapse whitespace and apply Unicode NFC, so that identical-looking text is equal."""
    return unicodedata.normalize("NFC", " ".join(text.replace("\0", "").split()))


def unescape_formula(text: str) -> str:
    """Remove the apostrophe that stops a spreadsheet from evaluating a cell such as '=A1."""
    is_escaped = text.startswith("'") and text[1:].startswith(FORMULA_STARTS)
    return text[1:] if is_escaped and not text.endswith("'") else text


def parse_number(cell: str, decimal_comma: bool = False) -> float | None:
    """Return the number in stripped `cell`, NaN if it is missing, or None if it is other text."""
    if cell in MISSING_MARKERS:
        return math.nan
    if cell[0].isalpha() and cell[0] not in "iInN":  # Raising ValueError is slow.
        return None
    if not cell.isascii():
        cell = cell.translate(_ASCII_PUNCTUATION)
    if decimal_comma:
        if _THOUSANDS_POINT.search(cell):
            return None
        cell = cell.replace(",", ".")
    try:
        return None if "_" in cell else float(cell)  # float("1_2") is 12.
    except ValueError:
        return None


def parse_category(text: str) -> float | None:
    """Return the number or boolean (0 or 1) that category `text` spells, as `parse_number` does."""
    return BOOLEANS.get(text.lower(), parse_number(text))


def is_integer_valued(values: Array) -> bool:
    """Return True if every element is an integer that float64 represents exactly."""
    if values.dtype.kind in "biu":
        return True
    is_exact = np.abs(values) < np.float64(MAX_EXACT_INTEGER)
    return bool(is_exact.all() and (values == np.rint(values)).all())
