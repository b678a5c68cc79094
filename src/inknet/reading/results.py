"""The result types of `inknet.read`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

MIN_CONFIDENCE = 0.8  # A digit with a lower confidence is doubtful.

type BoundingBox = tuple[int, int, int, int]


@dataclass(frozen=True)
class Digit:
    """One recognized digit.

    Attributes
    ----------
    label : the predicted class.
    confidence : the probability that it is a digit, is correctly segmented, and has this label.
    box : (left, top, right, bottom) in pixels of the original image, after EXIF rotation.
    glyph : uint8 array of shape (28, 28). The classifier's input, with adjacent strokes dimmed.
    """

    label: str
    confidence: float
    box: BoundingBox
    glyph: NDArray[np.uint8] = field(repr=False, compare=False)

    @property
    def doubtful(self) -> bool:
        """Return True if `confidence` is below MIN_CONFIDENCE."""
        return self.confidence < MIN_CONFIDENCE


@dataclass(frozen=True)
class Line:
    """One line of text.

    Attributes
    ----------
    symbols : the digits, punctuation and spaces, from left to right.
    page : the page number, from 1.
    """

    symbols: tuple[Digit | str, ...]
    page: int = 1

    @property
    def text(self) -> str:
        """Return the symbols as a string."""
        return "".join(
            symbol if isinstance(symbol, str) else symbol.label for symbol in self.symbols
        )

    @property
    def digits(self) -> list[Digit]:
        """Return the symbols that are digits."""
        return [symbol for symbol in self.symbols if isinstance(symbol, Digit)]

    @property
    def confidence(self) -> float:
        """Return the minimum of the digits' confidences."""
        return min(digit.confidence for digit in self.digits)

    @property
    def doubtful(self) -> bool:
        """Return True if any digit is doubtful."""
        return any(digit.doubtful for digit in self.digits)


@dataclass(frozen=True)
class Reading:
    """The text recognized in one image or document.

    Attributes
    ----------
    lines : the lines of all pages, in reading order.
    page_sizes : each page's (width, height) in pixels.
    """

    lines: tuple[Line, ...]
    page_sizes: tuple[tuple[int, int], ...]

    @classmethod
    def from_pages(cls, pages: Iterable[Reading]) -> Reading:
        """Concatenate the readings of consecutive pages."""
        readings = list(pages)
        return cls(
            tuple(line for reading in readings for line in reading.lines),
            tuple(size for reading in readings for size in reading.page_sizes),
        )

    @property
    def text(self) -> str:
        """Return the lines' text, joined by newlines."""
        return "\n".join(line.text for line in self.lines)

    @property
    def digits(self) -> list[Digit]:
        """Return the digits of all lines, in reading order."""
        return [digit for line in self.lines for digit in line.digits]

    def __str__(self) -> str:
        return self.text

    def to_json(self, glyphs: bool = False) -> dict[str, Any]:
        """Convert the reading to built-in types, for `json.dumps`.

        Parameters
        ----------
        glyphs : whether each digit includes `glyph`, a list of 784 pixel values.

        Returns
        -------
        A dict with the keys `text`, `digits`, `lines` and `pages`.
        """
        digits = [
            {
                "label": digit.label,
                "confidence": digit.confidence,
                "doubtful": digit.doubtful,
                "box": list(digit.box),
                "line": line_number,
                "page": line.page,
            }
            | ({"glyph": digit.glyph.ravel().tolist()} if glyphs else {})
            for line_number, line in enumerate(self.lines, 1)
            for digit in line.digits
        ]
        lines = [
            {
                "text": line.text,
                "page": line.page,
                "confidence": line.confidence,
                "doubtful": line.doubtful,
            }
            for line in self.lines
        ]
        pages = [{"width": width, "height": height} for width, height in self.page_sizes]
        return {"text": self.text, "digits": digits, "lines": lines, "pages": pages}
