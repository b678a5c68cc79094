"""Erasing what was printed on the paper: ruled lines, squares, boxes and underlines."""

from functools import cached_property

import cv2
import numpy as np

from inknet.imaging.segmentation.regions import Array, Regions, looked_up, square
from inknet.kernels.ink import trace_lines

_MOST_LINES = 1000
_SHORTEST, _THICKEST = 24, 12  # pixels
_MANY_LINES = 6  # so many in one direction are a pattern, and none is a digit's stroke
_UNBROKEN, _DASHED = 0.06, 0.18  # the shares of a line that may be missing
_RULED_SCATTER = 0.35  # pixels about a true line; a hand strays further
_BAR_LEAN = 0.18  # a tangent: the side of a box, in a picture that is tilted by 10°
_DARKER_STROKE = 1.4  # ink this much darker than a line is writing that lies on it


class _Lines:
    """The straight lines in one direction. Each runs from `start` to `stop`, at a `place`."""

    def __init__(self, mask: Array, darkness: Array, level: bool) -> None:
        if level:
            mask, darkness = cv2.transpose(mask), cv2.transpose(darkness)
        self.span, self.breadth = mask.shape
        self.is_level, self._owner = level, np.zeros(mask.shape, np.int32)
        tracks = np.zeros((_MOST_LINES, 8), np.float32)
        trace_lines(mask, darkness, _SHORTEST, _THICKEST, self._owner, tracks).run()
        tracks = tracks[1 : 1 + np.count_nonzero(tracks[:, 4])]
        self.start, self.stop, self.place, self.end_place = tracks.T[:4]
        self.thickness, self.darkness, gaps, self.scatter = tracks.T[4:]
        self.length = self.stop - self.start + 1
        self.broken = gaps / self.length  # the tops of a row of digits line up too, with gaps
        self.pen = self.thickness * self.darkness

    def __len__(self) -> int:
        return len(self.length)

    def places_at(self, along: Array) -> Array:
        """Where each line, a row of the result, is when it has come this far."""
        slope = (self.end_place - self.place) / self.length
        return np.asarray(self.place[:, None] + slope[:, None] * (along - self.start[:, None]))

    def pixels(self, chosen: Array, darkness: Array) -> Array:
        """A mask of these lines, less any darker stroke that runs along one."""
        if not chosen.any():
            return np.zeros(darkness.shape, bool)
        limits = np.append(0, chosen * self.darkness * _DARKER_STROKE).astype(np.int32)
        limit = looked_up(limits, self._owner)
        limit = cv2.transpose(limit) if self.is_level else limit
        return np.asarray(darkness < limit)

    @cached_property
    def hugs_border(self) -> Array:
        margin = np.minimum(self.place, self.breadth - 1 - self.place)
        edge = (margin < 0.07 * min(self.breadth, self.span)) & (self.length > 0.35 * self.span)
        return np.asarray(edge & (abs(self.end_place - self.place) < 0.06 * self.length))

    @cached_property
    def at_border(self) -> tuple[Array, Array]:
        """Whether each line starts, and whether it stops, at the picture's border."""
        slack = 3 + 0.04 * self.span

        def leaves(place: Array) -> Array:
            return np.asarray((place < 2) | (place > self.breadth - 3))

        return (
            (self.start < slack) | leaves(self.place),
            (self.stop > self.span - 1 - slack) | leaves(self.end_place),
        )


def erase_rules(darkness: Array, mask: Array, blobs: Regions) -> float:
    """Erase printed lines in place, but not the strokes across them. Return their darkness, or 0.

    Digits have straight strokes too. A printed line is told by what holds its ends (the border, or
    lines like itself) or by being far longer than the writing is high.
    """
    if not _may_be_ruled(blobs):
        return 0
    level, upright = _Lines(mask, darkness, True), _Lines(mask, darkness, False)
    if not len(level) and not len(upright):
        return 0

    def covered(level_ones: Array, upright_ones: Array) -> Array:
        return level.pixels(level_ones, darkness) | upright.pixels(upright_ones, darkness)

    level_ones, upright_ones = _held(level, upright)
    level_ones |= (level.length > 0.5 * blobs.usual(blobs.height)) & (level.broken < _UNBROKEN)
    if not level_ones.any() and not upright_ones.any():
        return 0
    rest = Regions.connected(
        ((blobs.numbers > 0) & ~covered(level_ones, upright_ones)).view(np.uint8), darkness
    )
    rest = rest.select(np.flatnonzero(np.minimum(rest.height, rest.length) > 7))
    height = rest.usual(rest.height) if len(rest) else 0.0
    level_ones, upright_ones = _held(level, upright, 1.08 * height)
    if _is_close_crop(rest, upright) and not (len(rest) and _is_framed(level, upright)):
        level_ones[:] = False
        upright_ones &= _foreign(upright, rest)
    if max(len(level), len(upright)) < _MANY_LINES:
        level_ones &= ~_handwritten(level, rest, 1.8 * height)
        upright_ones &= ~_handwritten(upright, rest, 3 * height)
    slender = (level.length > 16 * level.thickness) & (level.broken < _UNBROKEN)
    level_ones |= slender & (level.length > 2 * np.maximum(height, _tallest_on(level, rest)))
    if not level_ones.any() and not upright_ones.any():
        return 0
    _erase(darkness, mask, covered(level_ones, upright_ones))
    if level_ones.any() and upright_ones.any():
        x, y = (places[level_ones][:, upright_ones] for places in _crossings(level, upright))
        thickness = float(np.median(level.thickness[level_ones]))
        _erase_knots(darkness, mask, x.ravel(), y.ravel(), thickness)
    return float(np.median([*level.darkness[level_ones], *upright.darkness[upright_ones]]))


def _foreign(upright: _Lines, rest: Regions) -> Array:
    """The lines in a close crop that are thinner or darker than the pen, or stand off from it."""
    if not len(rest):
        return np.zeros(len(upright), bool)
    stroke, dark = rest.usual(rest.area / rest.length), rest.usual(rest.peak)
    # A crop that is close on one side is close on the other.
    on_left = upright.place < upright.breadth / 2
    spare = np.where(on_left, upright.breadth - rest.boxes[:, 2].max(), rest.boxes[:, 0].min())
    whole = upright.hugs_border & (upright.length > 0.92 * upright.span)
    other_pen = (upright.thickness < 0.55 * stroke) | (upright.darkness > 1.2 * dark)
    return np.asarray(other_pen | (whole & (spare > 0.12 * upright.breadth)))


def _handwritten(lines: _Lines, rest: Regions, longest: float) -> Array:
    """The lines from border to border that are only the strokes of a closely cropped digit."""
    across = np.logical_and(*lines.at_border)
    cut_off = (lines.start < 1.5) & (lines.stop > lines.span - 2.5)
    printed = cut_off & (lines.scatter < _RULED_SCATTER)
    if not len(rest):
        bold = lines.length < 22 * lines.thickness  # such as the sides of a square 0
        return np.asarray(~printed & (bold | across & (lines.length < 45 * lines.thickness)))
    stroke, dark = rest.usual(rest.area / rest.length), rest.usual(rest.peak)
    same_pen = (lines.thickness > 0.6 * stroke) & (abs(lines.darkness / dark - 0.85) < 0.3)
    joined = _tallest_on(lines, rest) > 0
    at_home = (lines.scatter > 0.5) | (~cut_off & (lines.length < 1.3 * rest.height.max()))
    own = np.where(lines.hugs_border, at_home, ~printed | joined)
    return np.asarray(across & same_pen & own & (lines.length < longest))


def _tallest_on(lines: _Lines, rest: Regions) -> Array:
    """For each line, the height of the tallest writing that touches it."""
    left, top, right, bottom = rest.boxes.T[[0, 1, 2, 3] if lines.is_level else [1, 0, 3, 2]]
    y, reach = lines.places_at((left + right) / 2), lines.thickness[:, None] + 2
    touches = (left < lines.stop[:, None]) & (right > lines.start[:, None])
    touches &= (top < y + reach) & (bottom > y - reach)
    return np.asarray((touches * rest.height).max(axis=1, initial=0))


def _erase(darkness: Array, mask: Array, pixels: Array) -> None:
    """Erase some of the ink with its blurred fringe, which would next be taken for pale writing."""
    fringe = cv2.dilate(pixels.view(np.uint8), square(9)) > mask
    darkness *= ~(fringe | pixels)


def _erase_knots(darkness: Array, mask: Array, x: Array, y: Array, thickness: float) -> None:
    """Where two lines cross, each took the other for writing and left a knot."""
    left = Regions.connected(mask & (darkness > 0), darkness)
    near = np.zeros_like(mask)
    inside = (x > -3) & (x < mask.shape[1] + 2) & (y > -3) & (y < len(mask) + 2)
    rows, columns = y[inside].clip(0, len(mask) - 1), x[inside].clip(0, mask.shape[1] - 1)
    near[rows.astype(int), columns.astype(int)] = 1
    near = cv2.dilate(near, square(2 * int(thickness) + 5))
    within = np.bincount(left.numbers[near > 0], minlength=len(left) + 1)[1:]
    small = np.maximum(left.width, left.height) < 3 * thickness + 8
    knots = np.append(0, small & (within > 0.5 * left.area)).astype(np.int32)
    _erase(darkness, mask, looked_up(knots, left.numbers) > 0)


def _crossings(level: _Lines, upright: _Lines) -> tuple[Array, Array]:
    """The x and y, each of shape (level, upright), at which the lines would cross."""
    y = level.places_at((upright.place + upright.end_place) / 2)
    x = upright.places_at(y.T).T
    return x, level.places_at(x)


def _may_be_ruled(blobs: Regions) -> bool:
    """Whether any blob reaches the border, is too large for a digit, or has the ink of a box."""
    width, height, usual = blobs.width, blobs.height, blobs.usual(blobs.height)
    odd = (blobs.margins() < 3) | (width > 1.8 * usual) | (height > 2 * usual)
    odd |= (blobs.length > 1.7 * (width + height)) & (width > 0.5 * height) & (height > 30)
    return bool((odd & (np.maximum(width, height) >= _SHORTEST)).any())


def _is_framed(level: _Lines, upright: _Lines) -> bool:
    """Whether lines run along most of two borders, as round the corner of a box."""
    return all(
        (
            lines.hugs_border
            & (lines.length > 0.8 * lines.span)
            & (lines.thickness < 0.05 * lines.span)
        ).any()
        for lines in (level, upright)
    )


def _is_close_crop(rest: Regions, upright: _Lines) -> bool:
    """Whether the writing fills the picture, so that its own strokes run from border to border."""
    rows, columns = rest.numbers.shape
    if not len(rest):
        return columns < rows / 2 and len(upright) < 3
    boxes = rest.boxes[rest.length > 0.3 * rest.length.max()]
    (left, top), (right, bottom) = boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)
    reaches = min(top, rows - bottom) < 0.06 * rows
    fills = bottom - top > 0.8 * rows or (reaches and min(left, columns - right) < 0.06 * columns)
    return bool(fills and rest.height.max() > 0.25 * rows and len(upright) < _MANY_LINES)


def _held(level: _Lines, upright: _Lines, shortest: float = 0.0) -> tuple[Array, Array]:
    """The lines whose two ends are each held by the border or by a like line across them."""
    x, y = _crossings(level, upright)
    slack = 5 + 1.5 * np.add.outer(level.thickness, upright.thickness)
    pens = np.divide.outer(level.pen, upright.pen)
    meet = (level.start[:, None] - slack < x) & (x < level.stop[:, None] + slack)
    meet &= (upright.start - slack < y) & (y < upright.stop + slack) & (pens < 1.7) & (pens > 0.6)

    def ends_held(lines: _Lines, crossings: Array, where: Array) -> Array:
        starts, stops = lines.at_border
        woven: Array | bool = False
        if crossings.any():
            share = (where - lines.start[:, None]) / lines.length[:, None]
            starts = starts | (crossings & (share < 0.2)).any(axis=1)
            stops = stops | (crossings & (share > 0.8)).any(axis=1)
            woven = crossings.sum(axis=1) >= np.where(
                np.logical_or(*lines.at_border) & (len(lines) >= _MANY_LINES), 2, 4
            )
        held = (starts & stops | woven) & (lines.length > shortest)
        held |= lines.hugs_border & (lines.length > min(shortest, 0.85 * lines.span))
        return np.asarray(held & (lines.broken < _DASHED))

    level_ones, upright_ones = level.length > 0, upright.length > 0
    for _ in range(3 if meet.any() else 1):
        level_ones = ends_held(level, meet & upright_ones, x)
        upright_ones = ends_held(upright, meet.T & level_ones, y.T)
    return level_ones, upright_ones


def is_printed_bar(ink: Array, slope: float) -> bool:
    """Whether a mask is one upright line, thinner and straighter than a hand draws it."""
    trim = len(ink) // 10 + 1  # a box's corner may turn at either end
    rows, columns = np.nonzero(ink[trim:-trim])
    counts = np.bincount(rows)
    inked = np.flatnonzero(counts)
    if len(inked) < 20 or np.median(counts) > len(ink) / 18:
        return False
    middles = np.bincount(rows, columns)[inked] / counts[inked]
    lean, offset = np.polyfit(inked, middles, 1)
    return bool(abs(lean + slope) < _BAR_LEAN and (middles - lean * inked - offset).std() < 0.33)
