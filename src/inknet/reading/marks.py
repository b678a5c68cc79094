"""Points, commas, colons, minus signs and slashes, told by a small network of their own.

It sees a span of ink at its own size and level among its neighbours, and says which of KINDS it is.
"""

from functools import cache

import numpy as np

from inknet.imaging.segmentation.glyphs import Pieces
from inknet.imaging.segmentation.regions import Array
from inknet.nn.model import READER_PATH, Model, load_model

MARKS_FILE = READER_PATH.with_name("marks.safetensors")
DIGIT = "0"  # or a part of one, or a speck
MARKS = ".", ",", ":", "-", "/"
JOINED = ".", ",", "-"  # these are also found where they touch a digit
KINDS = DIGIT, *MARKS, *(DIGIT + mark for mark in JOINED), *(mark + DIGIT for mark in JOINED)
ALONE, AFTER, BEFORE = slice(1, 6), slice(6, 9), slice(9, 12)  # in KINDS

# How common each kind is on paper, against how common it is in the training material.
_PRIORS = np.array([1.0, 0.6, 0.6, 0.3, 0.6, 0.3, *[0.15] * 6])
_NEVER_SURE = 0.002  # so that a digit can still take in what looks like a mark
_PALE, _CLEAR = 0.3, 0.6  # shares of the usual ink's darkness


@cache
def _network() -> Model:
    return load_model(MARKS_FILE)


def kind_chances(pieces: Pieces, spans: Array) -> Array:
    """(spans, KINDS)."""
    if not len(spans) or (len(pieces) == 1 and not _juts_left(pieces)):
        return np.eye(1, len(KINDS)).repeat(len(spans), axis=0)
    chances = _network().probabilities(pieces.draw_in_line(spans), threads=1) * _PRIORS
    # The network sees pale ink as strongly as dark, but a pale dot is more likely a speck.
    darkness = pieces.strip.blobs.peak[pieces.blob[spans[:, :1]]]
    chances[:, ALONE] *= ((darkness - _PALE) / (_CLEAR - _PALE)).clip(0, 1) ** 4
    chances[:, 0] += _NEVER_SURE
    return np.asarray(chances / chances.sum(axis=1, keepdims=True))


def _juts_left(pieces: Pieces) -> bool:
    """Whether a lone digit begins with a thin stroke. If not, it has no minus to look for."""
    numbers = pieces.regions.numbers
    rows = numbers[:, : len(numbers) // 5 + 1].nonzero()[0]
    return bool(len(rows) and rows[-1] - rows[0] < len(numbers) / 3)
