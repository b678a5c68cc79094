"""Writing signs as a hand might: each one a picture of how much ink covers each pixel."""

from functools import cache

import cv2
import numpy as np
from numpy.random import Generator

from inknet.imaging.segmentation.regions import Array

_STEPS = 6  # drawn points between two given ones


@cache
def _curve_matrix(corners: tuple[bool, ...]) -> Array:
    """Turns given points into drawn ones, along a Catmull-Rom spline."""
    t = np.linspace(0, 1, _STEPS + 1)[:, None]
    points, last = np.eye(len(corners)), len(corners) - 1
    pieces = []
    for n in range(last):
        a, b = points[n], points[n + 1]
        leaving = b - a if n == 0 or corners[n] else (b - points[n - 1]) / 2
        arriving = b - a if n + 1 == last or corners[n + 1] else (points[n + 2] - a) / 2
        ease = t * t * (3 - 2 * t)
        pieces.append(a + (b - a) * ease + t * (1 - t) * (leaving * (1 - t) - arriving * t))
    return np.vstack(pieces)


@cache
def _parse(path: str) -> list[tuple[Array, Array, bool]]:
    strokes = []
    for stroke in path.split("|"):
        words = stroke.lstrip("?").split()
        points = np.array([word.rstrip("!").split(",") for word in words], float)
        corners = tuple(word.endswith("!") for word in words)
        strokes.append((points, _curve_matrix(corners), stroke.startswith("?")))
    return strokes


def trace(path: str, random: Generator) -> list[Array]:
    """One writing of a path: its strokes, each as many points."""
    care = random.uniform(0.3, 1.15)
    waves, phases = random.normal(0, 0.33, (2, 4)), random.uniform(0, 2 * np.pi, 4)
    sways = random.normal(0, 0.42 * care, (4, 2))
    strokes = []
    for points, curve, optional in _parse(path):
        if optional and random.random() < 0.5:
            continue
        moved = points + random.normal(0, 0.22 * care, points.shape) + random.normal(0, 0.2, 2)
        for end, inner in ((0, 1), (-1, -2)):  # strokes stop short, or run on
            step = moved[end] - moved[inner]
            moved[end] += step * random.normal(0, 0.7 * care) / max(np.hypot(*step), 2)
        line = curve @ moved
        if random.random() < 0.12:  # the hook that a pen leaves as it lands or lifts
            hook = random.normal(0, 0.6, 2)
            ends = [line[0] + hook, line] if random.random() < 0.5 else [line, line[-1] + hook]
            line = np.vstack(ends)
        strokes.append(line + np.sin(line @ waves + phases) @ sways)
    if random.random() < 0.08:  # a mouse's tremor
        strokes = [line + random.normal(0, 0.09, line.shape) for line in strokes]
    return strokes


def scribble(random: Generator) -> list[Array]:
    """A zigzag, a coil or a tangle."""
    count = int(random.integers(7, 24))
    points, kind = random.uniform(0, 10, (count, 2)), random.integers(7)
    turns = np.arange(count)
    if kind == 0:
        zigzag = np.column_stack([turns * 10 / count, turns % 2 * 9])
        points = (zigzag + points * 0.2)[:, :: random.choice([1, -1])]
    elif kind == 1:
        turns = np.arange(count + 8)
        coil = np.column_stack([np.cos(turns * 1.3), np.sin(turns * 1.3)])
        points = coil * (5 - turns[:, None] * random.uniform(0.05, 4 / count))
        points[:, 0] += turns * random.uniform(0, 0.6)
    elif kind == 2:  # a wandering line
        points = random.normal(0, 2, (3 * count, 2)).cumsum(axis=0)
    elif kind == 3:  # a hand that swings to and fro in both directions
        phases = np.arange(count + 10)[:, None, None] * random.uniform(0.3, 1.3, (2, 2))
        points = np.sin(phases + random.uniform(0, 2 * np.pi, (2, 2))).sum(axis=2)
    elif kind == 4:  # loops
        heading = random.normal(0, 0.45, count + 14).cumsum().clip(-1.3, 1.3).cumsum()
        points = np.column_stack([np.cos(heading), np.sin(heading)]).cumsum(axis=0)
    sharp = bool(kind in (0, 2, 5))
    return [_curve_matrix((sharp,) * len(points)) @ points * (random.uniform(0.6, 1.5), 1)]


def _lean(random: Generator, slant: float, spread: float) -> Array:
    turn, width = random.normal(0, 0.08), np.exp(random.normal(0, spread))
    return np.array([[width, -slant - random.normal(0, 0.07) - turn], [turn, 1]])


def draw(strokes: list[Array], height: float, pen: float, slant: float, random: Generator) -> Array:
    """Strokes in ink, `height` pixels high, with a pen `pen` pixels wide."""
    lean = _lean(random, slant, 0.25)
    strokes = [line @ lean.T for line in strokes]
    extent = np.ptp(np.vstack(strokes), axis=0)
    return ink([line * height / max(extent[1], extent[0] / 2) for line in strokes], pen)


def ink(strokes: list[Array], pen: float) -> Array:
    """Strokes, given in pixels, as they are."""
    points = np.vstack(strokes)
    columns, rows = (np.ptp(points, axis=0) + pen + 3).astype(int)
    large = np.zeros((3 * rows, 3 * columns), np.uint8)  # for a pen of any width
    lines = [(3 * (line - points.min(axis=0) + pen / 2 + 1)).astype(np.int32) for line in strokes]
    cv2.polylines(large, lines, False, 255, max(round(3 * pen) - 1, 2))
    return trimmed(cv2.resize(large, (columns, rows), interpolation=cv2.INTER_AREA))


def enlarge(digit: Array, height: float, pen: float, slant: float, random: Generator) -> Array:
    """An MNIST digit, `height` pixels high, its stroke moved towards `pen` pixels wide."""
    matrix = _lean(random, 0.6 * slant - 0.08, 0.17) * height / 20
    side = int(height * 2)
    matrix = np.column_stack([matrix, side / 2 - matrix @ (14, 14)])
    large = cv2.warpAffine(digit, matrix, (side, side), flags=cv2.INTER_CUBIC)
    large = cv2.GaussianBlur(large, (0, 0), height / 40).astype(np.float32)
    # Measured against the nearest crest, thick strokes slim down and thin ones stay whole.
    crest = np.maximum(cv2.dilate(large, np.ones((int(height / 8) | 1,) * 2)), 110)
    edge = np.clip(0.95 - 3.2 * pen / height, 0.4, 0.78)
    return trimmed((np.clip((large / crest - edge) * 5 + 0.5, 0, 1) * 255).astype(np.uint8))


def trimmed(ink: Array) -> Array:
    left, top, width, height = cv2.boundingRect(ink)
    return ink[top : top + max(height, 1), left : left + max(width, 1)]
