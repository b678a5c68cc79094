"""How sure each digit of a line can be, given the other ways to read it."""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from inknet.reading.choices import UNEXPLAINED, Choice
from inknet.reading.lattice import shares_by_sign
from inknet.reading.marks import MARKS

EVEN_ODDS = 0.5
_NO_DOUBT = 0.99
_ALONE = 3  # with no digits around it, a blob is this many times likelier to be a scribble

Limits = Iterator[tuple[int, float]]  # a piece, and how sure its reading can be at most


def confidence_limits(choice: Choice, counted: bool) -> list[float]:
    """One for each digit. Doubt about anything else falls on the next digit.

    counted: whether the user's count of the digits settles how the ink is grouped.
    """
    limits, stops = [1.0] * len(choice.digits), [step.stop for step in choice.digits]
    for piece, limit in *_rivals(choice, counted), *_unexplained(choice), *_in_words(choice):
        n = min(bisect_right(stops, piece), len(stops) - 1)
        limits[n] = min(limits[n], limit)
    return limits


def _rivals(choice: Choice, counted: bool) -> Limits:
    """Other paths through the lattice, which read a piece as another sign."""
    line, end = choice.line, choice.digits[-1].stop
    shares = shares_by_sign(line.steps, len(line.pieces))
    chosen = {step.start for step in choice.path.steps if step.sign in MARKS}
    for step in choice.path.steps:
        if step.sign and step.start < end and not (counted and step.span >= 0):
            # The outermost pieces may go to either neighbour without changing the text.
            own = sorted(shares[step.sign][step.start : step.stop])
            yield step.start, own[len(own) // 2]
    for step in line.steps:  # a mark that was nearly read
        if step.sign in MARKS and step.start not in chosen and step.stop < end:
            yield step.start, 1 - shares[step.sign][step.start]


def _unexplained(choice: Choice) -> Limits:
    """Ink that was passed over or is hardly a digit. The rest of its blob may be a scribble too."""
    line, blob = choice.line, choice.line.pieces.blob.tolist()
    is_digit = line.probabilities.sum(axis=1).tolist()
    power = _ALONE if len({blob[step.start] for step in choice.digits}) == 1 else 1
    for step in choice.path.steps:
        if not step.sign and step.score < UNEXPLAINED:
            yield step.start, EVEN_ODDS
        elif step.span >= 0 and (limit := is_digit[step.span] ** power) < _NO_DOUBT:
            own = blob[step.start : step.stop]
            limit = max(limit, EVEN_ODDS)
            yield from ((other.start, limit) for other in choice.digits if blob[other.start] in own)


def _in_words(choice: Choice) -> Limits:
    """The digits of any close group that is largely not digits. There, O and l are letters."""
    if sum(chance < EVEN_ODDS for chance in choice.chances) < 2:
        return
    line, spans = choice.line, [step.span for step in choice.digits]
    odd = line.probabilities[spans].sum(axis=1) < EVEN_ODDS
    gaps = line.boxes[spans[1:], 0] - line.boxes[spans[:-1], 2]
    for group in np.split(np.arange(len(spans)), 1 + np.flatnonzero(gaps > line.strip.height / 3)):
        if odd[group].sum() >= max(2, len(group) / 4):
            yield from ((choice.digits[n].start, EVEN_ODDS) for n in group)
