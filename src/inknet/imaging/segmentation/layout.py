"""Sorting blobs of ink into lines of writing."""

from dataclasses import dataclass, replace

import numpy as np

from inknet.errors import InknetError
from inknet.imaging.segmentation.ink import Ink
from inknet.imaging.segmentation.regions import Array, Regions
from inknet.kernels.ink import pool_regions

MOST_BLOBS = 10_000
_LEAST_HEIGHT = 9  # pixels; anything lower is a speck
_SLOPES = np.linspace(-0.28, 0.28, 57)  # up to about 15°
_LONGEST_LINE = 200  # in digit heights; a longer one is reduced further
_MINOR_BELOW, _MINOR_ABOVE = 0.38, 2.6  # of the height of the page's main writing
_STRIP_HEIGHT = 30  # taller writing is reduced by a whole factor, to no less than this


@dataclass(frozen=True)
class Strip:
    """One line of writing, cut out of the page.

    blobs: their `peak` is a share of the usual ink's darkness.
    at_border: whether each blob touches the picture's border.
    height, stroke: of the usual digit and of the pen, in the strip's pixels.
    slope: how far the line falls for each pixel to the right.
    origin, step: where the strip lies in the ink's picture, and how many pixels make one of its.
    minor: whether it is much smaller than the page's main writing.
    """

    blobs: Regions
    values: Array
    at_border: Array
    height: float
    stroke: float
    slope: float
    origin: tuple[int, int]
    step: int
    minor: bool = False


def find_lines(ink: Ink) -> list[Strip]:
    """The lines of writing, from the top down."""
    blobs = ink.blobs
    if len(blobs) > MOST_BLOBS:
        raise InknetError(f"it holds more than {MOST_BLOBS:,} marks. Crop it to the digits.")
    if len(blobs) < 2:
        return [whole_strip(ink)] if len(blobs) and blobs.height[0] >= _LEAST_HEIGHT else []
    ink = _part_rows(ink)
    blobs = ink.blobs
    x, y = ((blobs.boxes[:, :2] + blobs.boxes[:, 2:]) / 2).T
    heights = blobs.height
    free = np.ones(len(blobs), bool)
    found: list[tuple[float, Strip]] = []
    main = _usual_height(ink, free)
    slope = _slope(x, y, heights, main)
    y = y - slope * x
    for _ in range(3):  # the usual size of writing first, then whatever is larger or smaller
        if not (large := free & (heights >= _LEAST_HEIGHT)).any():
            break
        usual = _usual_height(ink, large)
        seeds = np.flatnonzero(free & (heights >= 0.55 * usual) & (heights <= 2.6 * usual))
        lines = _chain(seeds, x, y, heights)
        free[seeds] = False
        line_of = np.full(len(blobs), -1)
        for number, line in enumerate(lines):
            line_of[line] = number
        for blob in np.flatnonzero(free & (heights < usual)):
            aside = np.maximum(
                abs(x[seeds] - x[blob]) - (blobs.width[seeds] + blobs.width[blob]) / 2, 0
            )
            above = np.maximum(abs(y[seeds] - y[blob]) - (heights[seeds] + heights[blob]) / 2, 0)
            distance = aside / 1.6 + above / 0.3 + 0.2 * abs(y[seeds] - y[blob])
            if distance.min() < 1.1 * usual:
                line_of[blob], free[blob] = line_of[seeds[distance.argmin()]], False
        for number, line in enumerate(lines):
            height = float(
                np.interp(0.6 * (len(line) - 1), range(len(line)), np.sort(heights[line]))
            )
            members = np.flatnonzero(line_of == number)
            minor = not _MINOR_BELOW * main < height < _MINOR_ABOVE * main
            found.append((y[line].mean(), _strip(ink, members, height, slope, minor)))
    return [strip for _, strip in sorted(found, key=lambda pair: pair[0])]


def _part_rows(ink: Ink) -> Ink:
    """Cut apart digits that touch from one line to the next."""
    blobs = ink.blobs
    usual = _usual_height(ink, blobs.height > 0)
    tall = np.flatnonzero((blobs.height > 1.7 * usual) & (blobs.width > 0.3 * usual))
    normal = blobs.boxes[abs(blobs.height / usual - 1) < 0.35]
    if not len(tall) or len(normal) < 4 or usual < _LEAST_HEIGHT:
        return ink
    x, y = ((normal[:, :2] + normal[:, 2:]) / 2).T
    numbers, count, peaks = blobs.numbers.copy(), len(blobs), blobs.peak.tolist()
    for blob in tall:
        left, top, right, bottom = blobs.boxes[blob].astype(int)
        rows = y[(left - 5 * usual < x) & (x < right + 5 * usual)]
        ends = top + usual / 2, bottom - usual / 2
        in_rows = [(abs(rows - end) < 0.35 * usual).any() for end in ends]
        if not (any(in_rows) if bottom - top > 1.9 * usual else all(in_rows)):
            continue  # no lines pass through its top and its foot, so it may be one tall digit
        while bottom - top > 1.6 * usual:
            inside = numbers[top:bottom, left:right] == blob + 1
            levels = np.arange(int(0.75 * usual), int(min(1.4 * usual, bottom - top - 0.7 * usual)))
            cut = levels[(inside[levels].sum(axis=1) + 0.2 * abs(levels - 1.05 * usual)).argmin()]
            # Side by side, the parts above the cut may be several digits.
            parts = Regions.connected(inside[:cut].view(np.uint8), inside[:cut].view(np.uint8))
            np.copyto(
                numbers[top : top + cut, left:right], parts.numbers + count, where=inside[:cut]
            )
            count, top = count + len(parts), top + cut
            peaks += [peaks[blob]] * len(parts)
    parted = Regions.measure(numbers, count, ink.values)
    parted.peak[:] = peaks
    return replace(ink, blobs=parted)


def whole_strip(ink: Ink) -> Strip:
    """All the ink but outlying specks, as one line that is as high as the ink is."""
    blobs = ink.blobs
    if len(blobs) == 1:
        return _strip(ink, np.arange(1), blobs.height[0], 0.0, False)
    weight = blobs.length * blobs.peak**2
    members = weight >= 0.2 * weight.max()
    for _ in range(4):
        low, high = blobs.boxes[members, :2].min(axis=0), blobs.boxes[members, 2:].max(axis=0)
        gaps = np.maximum(low - blobs.boxes[:, 2:], blobs.boxes[:, :2] - high).max(axis=1)
        near = (gaps < 0.2 * (high - low).max()) & (blobs.peak > 0.4 * ink.level)
        if not (near & ~members).any():
            break
        members |= near
    return _strip(ink, np.flatnonzero(members), high[1] - low[1], 0.0, False)


def _usual_height(ink: Ink, among: Array) -> float:
    """The median height. Tall and dark blobs count for more, but one huge one cannot take over."""
    heights = ink.blobs.height[among]
    weights = np.minimum(ink.blobs.length[among], 5 * heights)
    weights *= np.minimum(ink.blobs.peak[among] / max(ink.level, 1), 1) ** 2
    return ink.blobs.usual(heights, weights)


def _slope(x: Array, y: Array, heights: Array, usual: float) -> float:
    """The tilt at which the digits' centres line up best."""
    digits = np.flatnonzero((heights > 0.65 * usual) & (heights < 1.6 * usual))[:300]
    if len(digits) < 3:
        return 0.0
    across, down = np.subtract.outer(x[digits], x[digits]), np.subtract.outer(y[digits], y[digits])
    near = (across > 0) & (across < 12 * usual) & (abs(down) < 0.3 * across + usual / 2)
    misses = (down[near] - _SLOPES[:, None] * across[near]) / (0.25 * usual)
    agreement = np.exp(-(misses**2)).sum(axis=1) * (1 - abs(_SLOPES)) - abs(_SLOPES)
    return float(_SLOPES[agreement.argmax()])


def _chain(seeds: Array, x: Array, y: Array, heights: Array) -> list[list[int]]:
    """Go from left to right, and add each blob to the line whose end it lies level with."""
    lines: list[list[int]] = []
    middles, sizes = np.zeros(len(seeds)), np.zeros(len(seeds))
    for seed in seeds[x[seeds].argsort()]:
        count = len(lines)
        misses = abs(middles[:count] - y[seed]) / np.maximum(sizes[:count], heights[seed])
        if count and misses[line := misses.argmin()] < 0.6:
            lines[line].append(seed)
            middles[line] += 0.5 * (y[seed] - middles[line])
            sizes[line] += 0.4 * (heights[seed] - sizes[line])
        else:
            lines.append([seed])
            middles[count], sizes[count] = y[seed], heights[seed]
    return lines


def _strip(ink: Ink, members: Array, height: float, slope: float, minor: bool) -> Strip:
    chosen = Regions(ink.blobs.numbers, ink.blobs.table[members])
    boxes = chosen.boxes.astype(int)
    (left, top), (right, bottom) = boxes[:, :2].min(0).tolist(), boxes[:, 2:].max(0).tolist()
    window = np.s_[top:bottom, left:right]
    step = max(int(max(height, (right - left) / _LONGEST_LINE) / _STRIP_HEIGHT), 1)
    renumber = np.zeros(len(ink.blobs) + 1, np.int32)
    renumber[members + 1] = np.arange(1, len(members) + 1)
    shape = -((top - bottom) // step), -((left - right) // step)
    numbers, values = np.zeros(shape, np.int32), np.zeros(shape, np.uint8)
    pool_regions(
        ink.blobs.numbers[window], ink.values[window], renumber, step, numbers, values
    ).run()
    blobs = Regions.measure(numbers, len(members), values)
    blobs.peak[:] = chosen.peak / max(ink.level, 1)
    at_border = (chosen.margins() == 0)[blobs.area > 0]
    blobs = blobs.select(np.flatnonzero(blobs.area))
    stroke = float(blobs.area.sum() / blobs.length.sum())
    return Strip(blobs, values, at_border, height / step, stroke, slope, (left, top), step, minor)
