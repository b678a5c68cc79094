"""Labelled glyphs: scenes that went through the same preparation as real pictures."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from inknet.data.dataset import Dataset
from inknet.imaging.segmentation.glyphs import Pieces
from inknet.imaging.segmentation.ink import find_ink
from inknet.imaging.segmentation.layout import find_lines, whole_strip
from inknet.imaging.segmentation.regions import Array
from inknet.reading.marks import DIGIT, KINDS
from inknet.reading.synthetic.scenes import PLAIN, Habits, Scene, make_scene
from inknet.reading.synthetic.writers import OTHER

NOT_A_DIGIT = 10
_GOOD_FIT, _BAD_FIT = 0.86, 0.72  # a span that fits its sign in between teaches nothing
_HELD, _NOT_HELD = 0.45, 0.2  # likewise, the share of a mark's ink that is in a digit's span
_STRAY = 0.4  # what ink counts for if it is no digit's, such as a stroke that joins two


class Lessons(NamedTuple):
    """Pictures, one a row, and their labels: for the digits' network, and for the marks'."""

    glyphs: Array
    digits: Array
    views: Array
    kinds: Array


def make_lessons(mnist: Dataset, scenes: int, seed: int, habits: Habits = PLAIN) -> Lessons:
    """A scene gives about five glyphs and three views."""
    random = np.random.default_rng(seed)
    drawn = (make_scene(mnist, random, habits) for _ in range(scenes))
    lessons = [lesson for scene in drawn for lesson in _lessons_from(scene, random)]
    return Lessons(*map(np.concatenate, zip(*lessons, strict=True)))


def _lessons_from(scene: Scene, random: Generator) -> Iterator[Lessons]:
    """Well cut digits, and wrong cuts, halves and pairs as examples of what is not a digit."""
    ink = find_ink(scene.grey)
    if not len(ink.blobs):
        return
    lines = find_lines(ink)
    strip = lines[0] if len(lines) == 1 else whole_strip(ink)
    wide = strip.blobs.width > 1.1 * strip.blobs.height
    pieces = Pieces(strip, wide | (random.random(len(wide)) < 0.4))
    spans = pieces.likely_spans()
    if not len(spans):
        return
    truth = _Truth(scene, pieces, len(scene.grey) / len(ink.values))
    owner, fit = truth.best_signs(spans)
    good: list[int] = []
    for sign in range(len(scene.text)):
        if len(fitting := np.flatnonzero((owner == sign) & (fit >= _GOOD_FIT))):
            best = fitting[fit[fitting].argmax()]
            good += {best, int(random.choice(fitting)) if random.random() < 0.3 else best}
    wrong = random.permutation(np.flatnonzero(fit < _BAD_FIT))
    wrong = wrong[: sum(truth.is_tall) + random.integers(2)]
    # The marks' network tells a slash from a 1, as it sees the neighbours.
    labels = ["0123456789?".index(scene.text[n].replace("/", "1")) for n in owner[good]]

    small = random.permutation(pieces.small_spans())[:8]
    kinds = [truth.kind_of_digit(spans[n], owner[n]) for n in good]
    kinds += [truth.kind_of_small(span) for span in small]
    clear = [n for n, kind in enumerate(kinds) if kind is not None]
    glyphs = pieces.draw(spans[good + wrong.tolist()])
    views = pieces.draw_in_line(np.vstack([spans[good], small])[clear])
    yield Lessons(
        glyphs.reshape(-1, glyphs.shape[1] ** 2),
        np.array(labels + [NOT_A_DIGIT] * len(wrong), int),
        views.reshape(-1, views.shape[1] ** 2),
        np.array([KINDS.index(kind) for kind in kinds if kind is not None], int),
    )


class _Truth:
    """How much of each sign's ink each piece holds."""

    def __init__(self, scene: Scene, pieces: Pieces, scale: float) -> None:
        strip, self._text = pieces.strip, scene.text
        rows, columns = np.nonzero(pieces.regions.numbers)
        y = ((strip.origin[1] + (rows + 0.5) * strip.step) * scale).astype(int)
        x = ((strip.origin[0] + (columns + 0.5) * strip.step) * scale).astype(int)
        owners = scene.owners[y.clip(0, len(scene.grey) - 1), x.clip(0, scene.grey.shape[1] - 1)]
        self.is_tall = np.array([sign not in ".,-:" for sign in scene.text])
        bits = 1 << np.arange(len(scene.text))
        # A mark has only the ink that no digit hides.
        weights = [
            owners & bit > 0 if tall else owners == bit
            for bit, tall in zip(bits, self.is_tall, strict=True)
        ]
        weights.append(np.where(owners & bits[self.is_tall].sum(), 1, _STRAY))
        numbers = pieces.regions.numbers[rows, columns]
        running = np.array([np.bincount(numbers, w, len(pieces) + 1).cumsum() for w in weights]).T
        self._signs, self._all = running[:, :-1], running[:, -1]

    def best_signs(self, spans: Array) -> tuple[Array, Array]:
        """The digit, letter or slash that each span fits best, and how well, from 0 to 1."""
        starts, stops = spans.T
        held, everything = self._signs[stops] - self._signs[starts], np.diff(self._all[spans])
        fits = self.is_tall * held**2 / (everything * np.maximum(self._signs[-1], 1))
        return fits.argmax(axis=1), fits.max(axis=1)

    def kind_of_digit(self, span: Array, owner: int) -> str | None:
        """Which of KINDS a well cut sign is, or None if that is unclear."""
        if self._text[owner] in ("/", OTHER):
            return "/" if self._text[owner] == "/" else None
        kind = DIGIT
        for n in (owner - 1, owner + 1):
            if 0 <= n < len(self._text) and not self.is_tall[n]:
                start, stop, whole = self._signs[[*span, -1], n]
                if whole < 2 or _NOT_HELD < (stop - start) / whole < _HELD:
                    return None
                if (stop - start) / whole >= _HELD:
                    kind = self._text[n] + kind if n < owner else kind + self._text[n]
        return kind if kind in KINDS else None

    def kind_of_small(self, span: Array) -> str | None:
        held = np.diff(self._signs[span], axis=0)[0]
        if self.is_tall[sign := held.argmax()] or not held[sign]:
            return DIGIT
        whole = self._signs[-1, sign] / (2 if self._text[sign] == ":" else 1)
        return self._text[sign] if held[sign] > _HELD * whole else None
