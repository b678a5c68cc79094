"""A first look at a picture: whether its ink is light, and how broad its pen is.

A dip is how much darker a pixel is than the paper that a square finds around it.
"""

import math
from collections.abc import Iterator
from itertools import chain, repeat

import cv2
import numpy as np

from inknet.imaging.segmentation.regions import Array, square

_POLARITY_PIXELS = 40_000
_DARK_GROUND = 90  # of 255
_DARK_INK_ODDS = 1.6  # dark ink is by far the more common, unless the ground is dark
_DEEP_ENOUGH = 0.72  # of the deepest dips: a square that finds this much spans the strokes


def resized(grey: Array, scale: float) -> Array:
    size = max(round(grey.shape[1] * scale), 1), max(round(grey.shape[0] * scale), 1)
    if size == grey.shape[::-1]:
        return grey
    while grey.shape[1] >= 2 * size[0] and grey.shape[0] >= 2 * size[1]:  # halving is far quicker
        even = grey[: len(grey) // 2 * 2, : grey.shape[1] // 2 * 2]
        grey = cv2.resize(even, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return cv2.resize(grey, size, interpolation=cv2.INTER_CUBIC if scale > 1 else cv2.INTER_LINEAR)


def running_counts(values: Array) -> Array:
    """For each grey, how many pixels are no lighter."""
    return cv2.calcHist([values], [0], None, [256], [0, 256]).ravel().cumsum(dtype=np.float64)


def is_light_on_dark(grey: Array) -> bool:
    """Whether the thin things that stand out from their surroundings are mostly light."""
    counts = running_counts(grey[::2, ::2].copy())
    darkest, low, lightest = counts.searchsorted(np.multiply([0.002, 0.25, 1], counts[-1]))
    if lightest - low < 0.7 * (low - darkest) and low > 100:  # plainly light paper
        return False
    small = resized(grey, min(math.sqrt(_POLARITY_PIXELS / grey.size), 1.0))
    thumbnail = resized(small, min(math.sqrt(max(900, small.size / 12) / small.size), 1.0))
    margin = cv2.copyMakeBorder(thumbnail, 7, 7, 7, 7, cv2.BORDER_REFLECT)
    ground = cv2.resize(cv2.medianBlur(margin, 15)[7:-7, 7:-7], small.shape[::-1])
    window = square(max(math.sqrt(small.size) / 4, 9))
    dark = cv2.min(cv2.morphologyEx(small, cv2.MORPH_BLACKHAT, window), cv2.subtract(ground, small))
    light = cv2.min(cv2.morphologyEx(small, cv2.MORPH_TOPHAT, window), cv2.subtract(small, ground))
    odds = 1.0 if np.median(thumbnail) < _DARK_GROUND else _DARK_INK_ODDS
    return cv2.norm(light) > cv2.norm(dark) * odds


def _dips(grey: Array) -> Iterator[tuple[int, Array]]:
    """For squares of doubling sides, the running counts of how deep the narrower dips are."""
    small, shrunk = cv2.blur(grey, (2, 2)), 1
    for side in chain([5], repeat(9)):
        # Carried on outwards, whatever lies along the border is too wide to be a stroke.
        padded = cv2.copyMakeBorder(small, 4, 4, 4, 4, cv2.BORDER_REPLICATE)
        dips = cv2.morphologyEx(padded, cv2.MORPH_BLACKHAT, square(side))[4:-4, 4:-4]
        yield (side - 1) * shrunk + 1, running_counts(dips) * (grey.size / dips.size)
        if side == 9:
            if 8 * shrunk + 1 >= math.sqrt(grey.size) / 6:
                return
            small, shrunk = resized(small if shrunk > 1 else grey, 0.5), 2 * shrunk


def widest_stroke(grey: Array) -> float:
    """The side of the smallest square that the darkest strokes cannot hold."""
    sides, counts = zip(*_dips(grey), strict=True)
    depths = [
        running.searchsorted(grey.size - max(6 * side, math.sqrt(grey.size) / 2))
        for side, running in zip(sides, counts, strict=True)
    ]
    first = next(n for n, depth in enumerate(depths) if depth >= _DEEP_ENOUGH * max(depths))
    # A brush or a marker also leaves parts that are as dark, and wider.
    inked = [grey.size - running[int(0.75 * depths[first])] for running in counts]
    while first + 1 < len(sides) and inked[first + 1] > 1.5 * inked[first]:
        first += 1
    return float(sides[first])
