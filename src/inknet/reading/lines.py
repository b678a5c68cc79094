"""Reading one line: every likely grouping of its ink is shown to the networks, and weighed."""

import math
from collections.abc import Callable, Iterator
from itertools import accumulate
from operator import attrgetter

import numpy as np

from inknet.imaging.segmentation.glyphs import Pieces
from inknet.imaging.segmentation.layout import Strip
from inknet.imaging.segmentation.regions import Array
from inknet.reading.lattice import Step
from inknet.reading.marks import ALONE, KINDS, MARKS, kind_chances

Judge = Callable[[Array], Array]  # glyphs → each digit's probability; the rest is "not a digit"

_SETTLED = 0.9  # a blob that is this surely a single digit is not cut
_POSSIBLE, _LIKELY = 0.02, 0.1  # anything less likely is no mark, and needs no look for one
_UNREADABLE = -6.0  # the score of a whole blob that the network makes nothing of
_CUT = 0.25  # the cost of each side of a digit that is cut out of a blob
_GAP = 10.0  # the cost of bridging a gap as wide as a digit is high
_SKIP = 8.0  # the cost of passing over a stroke as long as a digit is high
_LOW, _LOW_CUT, _LOW_BELOW = 4.0, 10.0, 0.6  # the cost of each digit height that a digit lacks
_SLASH_ODDS = (1.03, 1.1, 1.2), (0.4, 1, 8)  # by its height, as a multiple of its neighbours'
_SLASH = KINDS.index("/")


class Candidates:
    """The possible digits, marks and stray ink of a strip, as the steps of a lattice.

    These have a row for each of the `spans` that might be a digit:
    probabilities: of the ten digits. chances: of the likeliest. kinds: of each of `marks.KINDS`.
    """

    def __init__(self, strip: Strip, judge: Judge, cut_all: bool = False) -> None:
        self.strip, self.pieces = strip, Pieces(strip)
        self.spans = self.pieces.likely_spans()
        self.glyphs = self.pieces.draw(self.spans)
        self.probabilities = judge(self.glyphs)
        settled = self.probabilities.sum(axis=1) > (np.inf if cut_all else _SETTLED)
        to_cut = np.ones(len(self.pieces), bool)
        for start, stop in self.spans[settled].tolist():
            to_cut[self.pieces.blob[start:stop]] = False
        if to_cut.any() and len(cut := Pieces(strip, to_cut)) > len(self.pieces):
            self._judge_cuts(cut, to_cut, judge)
        self.chances: list[float] = self.probabilities.max(axis=1).tolist()
        self.boxes = self.pieces.boxes(self.spans)

        small, possible = self.pieces.small_spans(), np.greater(self.chances, _LIKELY)
        kinds = kind_chances(self.pieces, np.concatenate([small, self.spans[possible]]))
        self.kinds = np.zeros((len(self.spans), len(KINDS)))
        self.kinds[possible] = kinds[len(small) :]
        marks = dict(zip(small[:, 0].tolist(), kinds[:, ALONE].tolist(), strict=False))
        # What a piece costs as anything but a mark.
        denials = [-math.log(1 - sum(marks.get(n, ()))) for n in range(len(self.pieces))]
        steps = *self._skips(denials), *_mark_steps(marks), *self._digit_steps(denials)
        self.steps = sorted(steps, key=attrgetter("start"))

    def _judge_cuts(self, cut: Pieces, to_cut: Array, judge: Judge) -> None:
        spans = cut.likely_spans()
        # A settled blob is not tried again with scraps of its neighbours.
        settled = np.diff(np.append(0, (~to_cut[cut.blob]).cumsum())[spans])[:, 0]
        self.spans = spans[(settled == 0) | (settled == np.diff(spans)[:, 0])]
        known = dict(zip(map(bytes, self.glyphs), self.probabilities, strict=True))
        self.pieces, self.glyphs = cut, cut.draw(self.spans)
        keys = [glyph.tobytes() for glyph in self.glyphs]
        new = [n for n, key in enumerate(keys) if key not in known]
        known.update(zip((keys[n] for n in new), judge(self.glyphs[new]), strict=True))
        self.probabilities = np.array([known[key] for key in keys]).reshape(-1, 10)

    def _skips(self, denials: list[float]) -> Iterator[Step]:
        """Ink is cheap to pass over if it is short or pale."""
        strip, blobs = self.strip, self.pieces.blob.tolist()
        peaks, lengths = strip.blobs.peak.tolist(), self.pieces.regions.length / strip.height
        for n, (blob, length) in enumerate(zip(blobs, lengths.tolist(), strict=True)):
            boldness = min(max((peaks[blob] - 0.3) / 0.45, 0.15), 1) ** 2
            cost = _SKIP * boldness * min(length, 3 * length**2)
            yield Step(n, n + 1, -cost - denials[n], "")

    def _digit_steps(self, denials: list[float]) -> Iterator[Step]:
        height, edges = self.strip.height, self.pieces.regions.boxes
        # A gap that runs from top to bottom is seldom inside a digit.
        gaps = np.minimum.accumulate(edges[::-1, 0])[-2::-1] - np.maximum.accumulate(edges[:-1, 2])
        bridged = [0.0, *accumulate(_GAP * max(gap, 0) / height for gap in gaps.tolist())]
        denied = [0.0, *accumulate(denials)]
        rows = zip(
            self.spans.tolist(),
            self.boxes.tolist(),
            self.probabilities.argmax(axis=1).tolist(),
            self.kinds[:, _SLASH].tolist(),
            strict=True,
        )
        for n, ((start, stop), (_, top, _, bottom), label, slash) in enumerate(rows):
            score, cuts = math.log(self.chances[n] + 1e-9), self.pieces.cut_sides(start, stop)
            if not cuts:
                score = max(score, _UNREADABLE + 0.05 * score)
            lacking = max(_LOW_BELOW - (bottom - top) / height, 0)
            score -= _CUT * cuts + (_LOW_CUT if cuts else _LOW) * lacking
            score -= denied[stop] - denied[start] + bridged[stop - 1] - bridged[start]
            slash = self._slash_chance(n, slash, denials) if slash > _POSSIBLE / 8 else 0.0
            yield Step(start, stop, score + math.log(1 - slash), str(label), n)
            if slash > _POSSIBLE:
                yield Step(start, stop, score + math.log(slash), "/")

    def _slash_chance(self, span: int, by_shape: float, denials: list[float]) -> float:
        """A slash stands between digits, with no other mark beside it, and is usually taller."""
        (start, stop), likely = self.spans[span], np.greater(self.chances, _LIKELY)
        left = (likely & (self.spans[:, 1] <= start)).nonzero()[0]
        right = (likely & (self.spans[:, 0] >= stop)).nonzero()[0]
        if not len(left) or not len(right) or max(denials[start - 1], denials[stop]) > 2:
            return 0.0
        heights = self.boxes[:, 3] - self.boxes[:, 1]
        taller = heights[span] / heights[[left[-1], right[0]]].max()
        odds = by_shape / (1 - by_shape) * np.interp(taller, *_SLASH_ODDS)
        return float(odds / (1 + odds))


def _mark_steps(marks: dict[int, list[float]]) -> Iterator[Step]:
    for piece, chances in marks.items():
        for mark, chance in zip(MARKS, chances, strict=True):
            if chance > _POSSIBLE:
                yield Step(piece, piece + 1, math.log(chance), mark)
