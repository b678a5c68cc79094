"""Deciding what in a picture is the writing: dark or light, on a sheet or beside it, or nothing."""

from contextlib import suppress
from statistics import median
from typing import NamedTuple

from inknet.errors import InknetError
from inknet.imaging.io import Page
from inknet.imaging.segmentation.ink import Ink, find_ink
from inknet.imaging.segmentation.regions import Array
from inknet.imaging.segmentation.sheet import find_sheet, without_frame
from inknet.reading.choices import Choice, choose, count_digits, count_plain
from inknet.reading.lines import Judge

_NO_DIGIT = 0.01  # a line with nothing likelier than this to be a digit is left out
_LIKELY = 0.3  # with no line as likely as this, the ink may be of the other polarity
_BESIDE_SHADOW, _ON_SLATE = 0.7, 0.9  # how likely a digit must be to count there
_MINOR_WRITING = 0.8  # what the usual digit needs, in a line of another size than the rest
_BLOT = 5.2  # a blob is a blot if its length squared is less than this many times its area


class Writing(NamedTuple):
    """The part of a page that was read, its ink, and the lines of that which are writing."""

    page: Page
    ink: Ink
    choices: list[Choice]

    def in_original(self, choice: Choice, boxes: Array) -> Array:
        """From boxes in a line's strip to boxes in the picture as it was given."""
        strip = choice.strip
        return self.page.to_source_boxes(boxes * strip.step + strip.origin * 2, self.ink.values)

    @property
    def is_clean(self) -> bool:
        """Whether it is mostly digits, with a plain one in each line. A desk can pass for a 0."""
        proven = [
            any(step.span in choice.plain and step.sign != "0" for step in choice.digits)
            for choice in self.choices
        ]
        return all(proven) and 0 < len(self.ink.blobs) <= 2 * count_digits(self.choices)


def find_writing(page: Page, judge: Judge) -> Writing:
    page = without_frame(page)
    found = _look(page, judge)
    if found.is_clean:
        return found
    found = _on_sheet(found, judge) or _on_sheet(found, judge, dark=True) or found
    return _contrary(found, page, judge) or found


def _on_sheet(found: Writing, judge: Judge, dark: bool = False) -> Writing | None:
    """What is written on a sheet, unless a digit beside it shows the dark to be a shadow."""
    if (sheet := find_sheet(found.page, dark)) is None:
        return None
    for choice in found.choices:
        likely = [s.span for s in choice.digits if choice.line.chances[s.span] > _BESIDE_SHADOW]
        boxes = choice.line.boxes[choice.plain if sheet.is_whole else likely]
        if not all(map(sheet.holds, found.in_original(choice, boxes))):
            return None
    other, (rows, columns) = _look(sheet.page, judge), sheet.page.pixels.shape
    if dark:  # a bold digit or a blot can pass for a slate, so ask for more
        return other if max((c.best for c in other.choices), default=0) > _ON_SLATE else None
    # A bold light digit can pass for a blank sheet. A 1 is never plain, but it is narrow.
    is_blank = 2 * columns > rows and not count_plain(found.choices)
    return other if other.choices or is_blank else None


def _contrary(found: Writing, page: Page, judge: Judge) -> Writing | None:
    """Plain digits in light ink where the dark made none, or the other way about."""
    best = max((min(choice.chances) for choice in found.choices), default=0.0)
    if best >= _LIKELY or count_plain(found.choices):
        return None
    with suppress(InknetError):  # too many marks
        other = _look(page, judge, contrary=True)
        plain = count_plain(other.choices)
        clear = not any(choice.strip.at_border.any() for choice in other.choices)
        if plain > count_digits(other.choices) / 2 and (clear or plain > 2):
            return other
    return None


def _look(page: Page, judge: Judge, contrary: bool = False) -> Writing:
    ink = find_ink(page.pixels, contrary)
    choices = [] if contrary and ink.faint else choose(ink, judge)
    return Writing(page, ink, [choice for choice in choices if _is_writing(choice, choices, ink)])


def _is_writing(choice: Choice, page: list[Choice], ink: Ink) -> bool:
    """Specks, stains and the edge of the table make lines too."""
    strip = choice.strip
    if (strip.blobs.length**2 < _BLOT * strip.blobs.area).all():
        return False
    if not choice.plain and _reaches_in(choice, ink):
        return False
    better = any(other.best > 0.5 for other in page if other is not choice)
    least = 0.6 if ink.faint or (better and len(choice.digits) > 5) else 0.1
    if len(choice.digits) > 2 and median(choice.chances) < least:
        return len(choice.plain) > 0.2 * len(choice.digits)  # words, or a texture
    if better and strip.minor:
        return bool(choice.plain) and median(choice.chances) > _MINOR_WRITING
    return choice.best > (0.5 if ink.faint else _NO_DIGIT)


def _reaches_in(choice: Choice, ink: Ink) -> bool:
    """Whether a line is something that juts in from the border, and not closely cropped writing."""
    strip, (rows, columns) = choice.strip, ink.values.shape
    if not strip.at_border.all():
        return False
    is_low = strip.height * strip.step < 0.5 * rows
    is_narrow = strip.values.shape[1] * strip.step < 0.15 * columns and columns > rows
    bars = strip.blobs.width < 0.35 * strip.blobs.height
    only_bars = bars[strip.blobs.height > strip.height / 2].all()
    return bool((is_low or is_narrow) and (only_bars or choice.best < 0.7))
