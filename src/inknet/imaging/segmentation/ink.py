"""Telling ink from paper, whatever the light, the pen and the scale."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from inknet.imaging.segmentation.regions import Array, Regions, square
from inknet.imaging.segmentation.rules import erase_rules
from inknet.imaging.segmentation.survey import (
    is_light_on_dark,
    resized,
    running_counts,
    widest_stroke,
)

_SURVEY_PIXELS = 200_000
_WORKING_PIXELS = 1_200_000
_MOST_PIXELS = 5_000_000
_TINY_PIXELS = 1600  # a picture with fewer is doubled
_WORKING_PEN, _WORKING_SIDE = 10, 64  # reduction stops at this pen, or at this shorter side
_SMALLEST_HEIGHT = 22  # writing smaller than this is looked at again, enlarged
_MOST_ZOOM = 3.0
_DIMMEST_PAPER = 24
_FAINTEST = 14  # of 255: anything paler against its paper is not ink


@dataclass(frozen=True)
class Ink:
    """The blobs of ink on a page, at the working scale.

    values: how surely each pixel is ink, up to 255.
    level: how dark the usual stroke is, on the scale of `blobs.peak`.
    faint: whether it barely stands out from the paper's grain.
    """

    blobs: Regions
    values: Array
    level: float
    faint: bool


def find_ink(grey: Array, contrary: bool = False, ruled: bool = True) -> Ink:
    """Find the strokes in a grey picture, without its shadows, ruled lines and boxes.

    contrary: look for light ink where it seems to be dark, and for dark where it seems light.
    ruled: whether the paper may have lines printed on it.
    """
    survey_scale = min(math.sqrt(_SURVEY_PIXELS / grey.size), 1.0)
    if grey.size < _TINY_PIXELS:
        survey_scale = 2.0
    survey = resized(grey, survey_scale)
    if is_light_on_dark(survey) != contrary:
        grey, survey = ~grey, ~survey
    pen = widest_stroke(survey) / survey_scale
    scale = min(max(_WORKING_PEN / pen, _WORKING_SIDE / min(grey.shape)), max(survey_scale, 1.0))
    scale = min(scale, math.sqrt(_WORKING_PIXELS / grey.size))
    ink = _ink_at(grey, scale, pen, ruled)
    if len(ink.blobs) and (height := ink.blobs.usual(ink.blobs.height)) < _SMALLEST_HEIGHT:
        closer = min(scale * 1.4 * _SMALLEST_HEIGHT / height, math.sqrt(_MOST_PIXELS / grey.size))
        # Pixels beyond the picture's own help only the very smallest writing.
        useful = _MOST_ZOOM if grey.size < _SURVEY_PIXELS else max(16 * scale / height, 1.0)
        closer = min(closer, useful, _MOST_ZOOM)
        if closer > 1.2 * scale:
            # From afar, close lines of small writing looked like broad strokes.
            stroke = ink.blobs.usual(ink.blobs.area / ink.blobs.length)
            return _ink_at(grey, closer, min(pen, 2 * stroke / scale), ruled)
    return ink


def _ink_at(grey: Array, scale: float, pen: float, ruled: bool) -> Ink:
    pen *= scale
    smooth = cv2.GaussianBlur(resized(grey, scale), (0, 0), min(0.3 + pen / 16, 1.0))
    paper = cv2.morphologyEx(smooth, cv2.MORPH_CLOSE, square(max(2.2 * pen, 15)))
    dips, grain = _above_grain(cv2.subtract(paper, smooth), pen)
    # As a share of the paper's brightness, ink is as dark in a shadow as out of it.
    brightness = max(cv2.mean(paper)[0], _DIMMEST_PAPER)
    lit = np.maximum(paper, np.uint8(max(0.6 * brightness, _DIMMEST_PAPER)))
    darkness = cv2.divide(dips, lit, scale=255)
    # That makes the grain in a shadow look stronger too.
    grain *= 255 / max(float(lit[::8, ::8].min()), 0.75 * brightness)
    ink, traces = _strokes(darkness, grain, pen)
    for _ in range(2 * ruled):  # dark boxes can hide paler ruling
        if not len(ink.blobs) or not (ruling := erase_rules(darkness, traces, ink.blobs)):
            break
        ink, traces = _strokes(darkness, grain, pen, ruling)
    return ink


def _above_grain(dips: Array, pen: float) -> tuple[Array, float]:
    """The dips less what bare paper has, and about one standard deviation of the paper's grain."""
    rows, columns = dips.shape
    if 4 * columns < rows < 2000 and columns <= 64:  # a closely cropped 1 leaves no bare paper
        return dips, 0.0
    counts = running_counts(dips)
    low, middle = counts.searchsorted([0.1 * counts[-1], 0.4 * counts[-1]])
    usual: Array = np.full_like(dips, middle)
    step = int(max(pen, 5))
    if min(dips.shape) > 30 * step:  # there is room for a table or a cloth, with a coarser grain
        local = cv2.medianBlur(dips[::step, ::step].copy(), 15)
        coarser = cv2.convertScaleAbs(np.maximum(local, middle + 1) - 1.0 - middle, alpha=3)
        usual = cv2.add(usual, cv2.resize(cv2.dilate(coarser, square(5)), dips.shape[::-1]))
    return cv2.subtract(dips, usual), max(float(middle - low), 0.4 * middle)


def _strokes(darkness: Array, grain: float, pen: float, ruling: float = 0.0) -> tuple[Ink, Array]:
    """The writing, and a mask that also holds the pale lines around it.

    ruling: the darkness of printed lines that were erased, and may have left scraps.
    """
    counts = running_counts(darkness)
    darkest = counts.searchsorted(counts[-1] - max(math.sqrt(darkness.size) / 4, 12))
    level = float(counts.searchsorted(0.2 * counts[darkest // 2] + 0.8 * counts[-1]))
    floor = max(0.18 * level, min(2.2 * grain, 0.33 * level), 1.5 * grain, _FAINTEST / 2)
    # Each stroke is outlined at half its own depth, so a pale one stays whole and a dark one slim.
    crest: Array = cv2.dilate(darkness, square(max(0.7 * pen, 3)))
    traces = darkness > np.maximum(crest >> 1, np.uint8(min(floor, 255)))
    nearby = cv2.dilate(crest, square(max(0.7 * pen, 7)))
    share = cv2.divide(darkness, np.maximum(nearby, np.uint8(0.55 * level)), scale=255)
    blobs = Regions.connected((traces & (share > 72)).view(np.uint8), darkness)
    # A blob must somewhere be darker than pale stains, the paper's grain and scraps of ruling.
    needed = max(0.33 * level, min(6 * grain, 0.6 * level), 5 * grain, _FAINTEST)
    needed = max(needed, min(1.5 * ruling, 0.62 * level), 0.15 * ruling)
    # A sliver along the border is the edge of a box or of the sheet.
    inner = np.minimum(blobs.boxes[:, 2:], darkness.shape[::-1] - blobs.boxes[:, :2]).min(axis=1)
    kept = (blobs.peak >= needed) & (blobs.area >= 3) & (inner > min(0.035 * min(share.shape), 4))
    blobs = blobs.select(kept.nonzero()[0])
    ink = Ink(blobs, cv2.convertScaleAbs(share, alpha=1.25), level, level < max(9 * grain, 24))
    return ink, traces.view(np.uint8)
