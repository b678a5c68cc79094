"""Finding the paper in a picture: inside a plain frame, or lying on something darker."""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np

from inknet.imaging.io import Page
from inknet.imaging.segmentation.regions import Array, square
from inknet.imaging.segmentation.survey import running_counts

_ENOUGH_PIXELS = 100_000
_SMALLEST = 28  # pixels across
_LEAST_DESK = 0.08  # of the picture
_MOSTLY = 0.62
_SAME = 3  # greys that differ by no more are one colour
_LEVELS = np.geomspace(0.4, 1.3, 9)  # of Otsu's; the lowest first, to keep what lies in a shadow


@dataclass(frozen=True)
class Sheet:
    """A part of a page, with the desk painted over, and the paper's outline in the original.

    is_whole: whether it lies clear of the borders. If not, it may only be the light in a shadow.
    """

    page: Page
    outline: Array
    is_whole: bool

    def holds(self, box: Array) -> bool:
        return cv2.pointPolygonTest(self.outline, ((box[:2] + box[2:]) / 2).tolist(), False) >= 0


def without_frame(page: Page) -> Page:
    """A border of one colour, as round a screenshot, would pass for paper that has no grain."""
    grey, colour = page.pixels, int(page.pixels[0, 0])
    if min(grey.shape) < _SMALLEST or abs(colour - int(grey[-1, -1])) > _SAME:
        return page
    other = ((grey < colour - _SAME) | (grey > colour + _SAME)).view(np.uint8)
    left, top, width, height = cv2.boundingRect(other)
    # Clean writing leaves most of its box in the frame's colour, unless it is one bar.
    if min(width, height) < _SMALLEST or width < height / 2:
        return page
    inside = other[top : top + height, left : left + width]
    rim = np.concatenate([inside[2], inside[-3], inside[:, 2], inside[:, -3]])
    if min(np.count_nonzero(part) / part.size for part in (inside, rim)) < _MOSTLY:
        return page
    return page.crop_region(left, top, width, height)


def find_sheet(page: Page, dark: bool = False) -> Sheet | None:
    """A light patch with straight sides. A `dark` one, such as a slate, comes back inverted."""
    step = math.isqrt(page.pixels.size // _ENOUGH_PIXELS) + 1
    small = ~page.pixels[::step, ::step] if dark else page.pixels[::step, ::step].copy()
    if min(small.shape) < 2 * _SMALLEST:
        return None
    # Most pictures have no level with both a solid patch above it and enough desk below it.
    darker = running_counts(small).searchsorted(_LEAST_DESK * small.size)
    lighter = cv2.erode(small, square(_SMALLEST / 2), borderValue=(0,)).max()
    for level in (_LEVELS * cv2.threshold(small, 0, 1, cv2.THRESH_OTSU)[0]).tolist():
        if darker < level < lighter and (paper := _paper_above(small, level)) is not None:
            is_whole = not paper[[0, -1]].any() and not paper[:, [0, -1]].any()
            left, top, width, height = cv2.boundingRect(paper)
            paper = paper[top : top + height, left : left + width]
            part = page.crop_region(left * step, top * step, width * step, height * step)
            part = replace(part, pixels=~part.pixels) if dark else part
            outline = cv2.convexHull(cv2.findNonZero(paper)) * step
            on_page = part.to_source_boxes(np.tile(outline[:, 0], 2), part.pixels)[:, :2]
            return Sheet(_painted_over(part, paper), on_page.astype(np.float32), is_whole)
    return None


def _paper_above(grey: Array, level: float) -> Array | None:
    """A mask of the largest sheet that is lighter than this."""
    light = cv2.morphologyEx((grey > level).view(np.uint8), cv2.MORPH_OPEN, square(3))
    well_lit = (grey > 1.08 * level).view(np.uint8)
    outlines = cv2.findContours(light, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    for outline in sorted(outlines, key=cv2.contourArea, reverse=True)[:4]:
        hull = cv2.convexHull(outline)
        left, top, width, height = cv2.boundingRect(hull)
        corners = cv2.approxPolyDP(hull, 0.012 * cv2.arcLength(hull, True), True)
        borders = left, top, grey.shape[1] - left - width, len(grey) - top - height
        if min(width, height) < _SMALLEST or not 4 <= len(corners) <= 6 or borders.count(0) > 2:
            continue
        patch = cv2.fillConvexPoly(np.zeros_like(grey), hull, 1)
        paper = cv2.erode(patch, square(5))
        rim = paper - cv2.erode(paper, square(3))
        around = cv2.dilate(patch, square(min(width, height) / 3)) - patch
        # Unlike a printed box, a shadow or a desk's grain, a sheet has a step all round its edge.
        is_step = cv2.mean(well_lit, rim)[0] > 0.96 and cv2.mean(light, around)[0] < 0.35
        if is_step and cv2.mean(light, paper)[0] > 0.7:
            return paper
    return None


def _painted_over(page: Page, paper: Array) -> Page:
    """The paper's own brightness is carried on outwards, so that its edge leaves no trace."""
    size, scale = page.pixels.shape[::-1], min(48 / max(paper.shape), 1)
    coarse = max(round(paper.shape[1] * scale), 1), max(round(len(paper) * scale), 1)
    light = cv2.resize(page.pixels, coarse, interpolation=cv2.INTER_AREA)
    light[cv2.resize(255 * paper, coarse, interpolation=cv2.INTER_AREA) < 255] = 0
    for _ in range(max(coarse) // 3):
        light = np.where(light, light, cv2.dilate(light, square(7)))
    grey: Array = cv2.resize(cv2.dilate(light, square(3)), size)
    cv2.copyTo(page.pixels, cv2.resize(paper, size, interpolation=cv2.INTER_NEAREST), grey)
    return replace(page, pixels=grey)
