"""Validation of labels, and their conversion to integers, floats or text."""

import re
import unicodedata
from collections.abc import Callable

import numpy as np

from inknet._utils.formatting import quote_text
from inknet._utils.typing import Array
from inknet.data.cells import (
    MISSING_MARKERS,
    EncodedCells,
    is_integer_valued,
    normalize_text,
    unescape_formula,
)
from inknet.errors import InknetError

MAX_LABEL_LENGTH = 200
# These can be class names, so they are missing values only if all other labels are numbers.
_MISSING_AMONG_NUMBERS = frozenset({"NA", "null", "?", "inf", "#VALUE!", "#DIV/0!", "#REF!"})
# A leading zero marks a code, such as 007, which stays text.
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})([.,]\d+)?([eE][-+]?\d{1,2})?", re.ASCII)


def clean_labels(values: Array, locate_row: Callable[[int], str], from_file: bool = True) -> Array:
    """Validate labels, and convert them to the type that keeps their classes distinct.

    Parameters
    ----------
    values : array of shape (sample_count,), of any dtype.
    locate_row : formats a row index for an error message.
    from_file : whether to parse text, so that "7" is 7. Text in memory stays text.

    Returns
    -------
    labels : array of shape (sample_count,)
        int64 if all labels are integers; float64 if all are numbers and no two spellings have the
        same value (as 1.1 and 1.10 do); otherwise text.
    """
    if values.dtype.kind in "biuf" and is_integer_valued(values):
        return values.astype(np.int64, copy=False)
    cells = EncodedCells.from_array(values)
    texts = [normalize_text(text) for text in cells.texts]
    if from_file and all(len(text) > 2 and text[0] == text[-1] == "'" for text in texts):
        texts = [text[1:-1] for text in texts]
    numbers = [_parse_label(text) for text in texts]
    has_one_non_number = numbers.count(None) == 1 < len(numbers)
    for code, text in enumerate(texts):
        if len(text) > MAX_LABEL_LENGTH:
            problem = f"is longer than {MAX_LABEL_LENGTH} characters"
        elif values.dtype.kind == "f" and text.endswith("inf"):
            problem = "is infinite"
        elif has_one_non_number if text in _MISSING_AMONG_NUMBERS else text in MISSING_MARKERS:
            problem = f"is missing ({quote_text(text)})" if text else "is empty"
        else:
            continue
        location = locate_row(int(np.argmax(cells.codes == code)))
        raise InknetError(f"{location}: the label {problem}. Correct it, or delete the row.")
    if not from_file and isinstance(values[0], str):
        return values.astype(str, copy=False)
    if values.dtype.kind == "f":
        return values.astype(np.float64, copy=False)
    if None not in numbers:
        floats = np.array(numbers, np.float64)
        if is_integer_valued(floats):
            return floats.astype(np.int64).take(cells.codes)
        if len(set(numbers)) == len(set(texts)):
            return floats.take(cells.codes)
        texts = [text.replace(",", ".") for text in texts]
    return np.array([unescape_formula(text) for text in texts]).take(cells.codes)


def _parse_label(text: str) -> float | None:
    text = unicodedata.normalize("NFKC", text) if text.isdecimal() else text.replace("−", "-")
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None
