"""Cutting a line's ink into pieces, and drawing runs of pieces as MNIST draws its digits."""

import math
from collections import Counter
from itertools import accumulate

import cv2
import numpy as np

from inknet.imaging.segmentation.layout import Strip
from inknet.imaging.segmentation.regions import Array, Regions
from inknet.kernels.ink import draw_glyphs, find_cuts

SIDE = 28
CONTEXT = 0.25  # the brightness of neighbouring ink, which shows the network what was cut off
_BOX, _STROKE = 20, 2.4  # MNIST's digits fit this square, with about this stroke
VIEW_SIDE, _VIEW_HEIGHT, _VIEW_CONTEXT = 36, 22, 0.45  # the same, for a span in its line
_MOST_PIECES = 9  # in one digit
_MOST_GUIDES = 500  # blobs that give a line its level; each is compared with every span

# In digit heights:
_SPECK = 0.2  # a stroke shorter than this
_WIDEST, _WIDEST_GAP = 1.6, 0.35  # a digit, and a gap inside it
_LOWEST, _LOWEST_CUT = 0.33, 0.45  # a digit, and one that was cut out of a blob
_HIGHEST_MARK = 0.7
_LONGEST_STROKE = 5


class Pieces:
    """A strip's blobs, some of them cut, from left to right.

    A span (start, stop) names the pieces from `start` up to, and without, `stop`.
    """

    def __init__(self, strip: Strip, to_cut: Array | None = None) -> None:
        self.strip = strip
        regions, blob = strip.blobs, np.arange(len(strip.blobs))
        if to_cut is not None and to_cut.any():
            regions, blob = _cut_blobs(strip, np.flatnonzero(to_cut))
        present = np.flatnonzero(regions.area)
        order = present[(regions.moments[present, 1] / regions.area[present]).argsort()]
        self.regions = regions.select(order)
        self.blob: Array = blob[order]  # the blob that each piece comes from
        last = {blob: piece for piece, blob in enumerate(self.blob.tolist())}
        reaches = accumulate((last[blob] for blob in self.blob.tolist()), max)
        self._inside_blob = [False, *(reach > piece for piece, reach in enumerate(reaches))]

    def __len__(self) -> int:
        return len(self.blob)

    def boxes(self, spans: Array) -> Array:
        """Left, top, right and bottom of each span."""
        edges = self.regions.boxes
        near, far = _over(spans, np.minimum, edges[:, :2]), _over(spans, np.maximum, edges[:, 2:])
        return np.concatenate([near, far], axis=1)

    def cut_sides(self, start: int, stop: int) -> int:
        """On how many of its two sides a span is cut out of a blob."""
        return self._inside_blob[start] + self._inside_blob[stop]

    def likely_spans(self) -> Array:
        """The spans that have about the size of a digit."""
        height, regions = self.strip.height, self.regions
        boxes, areas, lengths = (x.tolist() for x in (regions.boxes, regions.area, regions.length))
        spans = []
        for start, (left, top, right, bottom) in enumerate(boxes):
            count = area = length = 0
            for last in range(start, min(start + 3 * _MOST_PIECES, len(boxes))):
                box = boxes[last]
                count += lengths[last] >= _SPECK * height
                if box[0] - right > _WIDEST_GAP * height or count > _MOST_PIECES:
                    break
                left, top = min(left, box[0]), min(top, box[1])
                right, bottom = max(right, box[2]), max(bottom, box[3])
                area, length, tall = area + areas[last], length + lengths[last], bottom - top
                if last > start and right - left > _WIDEST * max(height, tall):
                    break
                # A dot, a dash or a blot is hardly higher than its own stroke is wide.
                stroked = tall > _LOWEST * height and tall * length > 2.6 * area
                # Nor is a cut worth judging if it leaves a scrap, or more than any digit's stroke.
                odd = tall < _LOWEST_CUT * height or length > _LONGEST_STROKE * tall
                if stroked and not (odd and self.cut_sides(start, last + 1)):
                    spans.append((start, last + 1))
        return np.array(spans, np.int64).reshape(-1, 2)

    def small_spans(self) -> Array:
        """The uncut blobs that are low enough to be a point, a comma or a dash."""
        low = (self.regions.height < _HIGHEST_MARK * self.strip.height).nonzero()[0].tolist()
        blobs = Counter(self.blob.tolist())
        spans = [(piece, piece + 1) for piece in low if blobs[self.blob[piece]] == 1]
        return np.array(spans, np.int64).reshape(-1, 2)

    def draw(self, spans: Array, context: float = CONTEXT) -> Array:
        """Each span as a glyph: scaled, centred by mass, and with thin strokes thickened."""
        boxes, moments = self.boxes(spans), _over(spans, np.add, self.regions.moments[:, :3])
        scale = (_BOX - 1) / (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
        # A lopsided digit is held back from the border.
        room = (SIDE / 2 - 1.5) / scale[:, None]
        centres = (moments[:, 1:] / moments[:, :1]).clip(boxes[:, 2:] - room, boxes[:, :2] + room)
        widening = np.maximum((_STROKE - self.strip.stroke * scale) / 2, 0.3)
        return self._drawn(spans, SIDE, context, *centres.T, scale, widening + scale / 2)

    def draw_in_line(self, spans: Array) -> Array:
        """Each span at its own size and level among its neighbours, which is what tells a mark."""
        strip, tallest = self.strip, np.sort(self.strip.blobs.height.argsort()[-_MOST_GUIDES:])
        x = self.boxes(spans)[:, ::2].mean(axis=1, keepdims=True)
        left, top, right, bottom = strip.blobs.boxes[tallest].T
        away = np.maximum(np.maximum(left - x, x - right), 0) / strip.height
        weights = np.minimum((bottom - top) / (0.7 * strip.height), 1) ** 6 / (0.5 + away**2) ** 2
        middles = (top + bottom) / 2 + strip.slope * (x - (left + right) / 2)
        y = (weights * middles).sum(axis=1) / weights.sum(axis=1)
        scale = np.full(len(spans), _VIEW_HEIGHT / strip.height)
        return self._drawn(spans, VIEW_SIDE, _VIEW_CONTEXT, x[:, 0], y, scale, 0.12 + scale / 2)

    def _drawn(self, spans: Array, side: int, context: float, *frame: Array) -> Array:
        glyphs = np.zeros((len(spans), side, side), np.uint8)
        frames = np.array(frame, np.float32).T.copy()
        draw_glyphs(self.strip.values, self.regions.numbers, spans, frames, context, glyphs).run()
        if abs(self.strip.slope) > 0.03:  # tipped over, a 7 passes for a 1
            angle = math.degrees(math.atan(self.strip.slope))
            turn = cv2.getRotationMatrix2D((side / 2, side / 2), angle, 1)
            for glyph in glyphs:
                glyph[:] = cv2.warpAffine(glyph, turn, (side, side))
        return glyphs


def _over(spans: Array, operation: np.ufunc, rows: Array) -> Array:
    """Reduce the pieces' rows over each span."""
    return operation.reduceat(np.concatenate([rows, rows[:1]]), spans.ravel())[::2]


def _cut_blobs(strip: Strip, chosen: Array) -> tuple[Regions, Array]:
    numbers, blob = strip.blobs.numbers.copy(), list(range(len(strip.blobs)))
    for index in chosen:
        left, top, right, bottom = strip.blobs.boxes[index].astype(int)
        if right - left < 0.45 * strip.height or not 0.4 < (bottom - top) / strip.height < 3:
            continue
        window = np.s_[top:bottom, left:right]
        inside = numbers[window] == index + 1
        parts = _parts(inside, strip.values[window], strip)
        np.copyto(numbers[window], parts + len(blob), where=inside & (parts > 0))
        blob += [index] * int(parts.max())
    return Regions.measure(numbers, len(blob), strip.values), np.array(blob)


def _parts(inside: Array, values: Array, strip: Strip) -> Array:
    """For each pixel of a blob, how many cuts pass to its left."""
    height, width = inside.shape
    ink: Array = (values * inside).astype(np.float32) / 255
    paths, costs = np.empty((3 * width, height), np.int64), np.empty(3 * width, np.float32)
    find_cuts(ink, np.empty_like(ink), np.empty_like(ink), paths, costs).run()
    running = inside.cumsum(axis=1)
    ink_to_left = running[np.arange(height), paths].sum(axis=1)
    spacing = 0.36 * strip.height * strip.stroke  # a third of the ink in a 1
    costs[(ink_to_left < spacing) | (ink_to_left > running[:, -1].sum() - spacing)] = np.inf
    parts = np.zeros(inside.shape, np.int32)
    while costs[best := costs.argmin()] < 3 * strip.stroke + 0.1 * height:
        parts += np.arange(width) > paths[best][:, None]
        costs[abs(ink_to_left - ink_to_left[best]) < spacing] = np.inf
    return parts
