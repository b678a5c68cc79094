"""What a poor pen, patterned paper and a cheap camera do to clean ink."""

import cv2
import numpy as np
from numpy.random import Generator

from inknet.imaging.segmentation.regions import Array


def photograph(ink: Array, height: float, pen: float, random: Generator) -> Array:
    """A grey picture of writing that is `height` pixels high, with strokes `pen` wide."""
    dark: Array = ink.astype(np.float32) / 255
    if random.random() < 0.55:  # uneven pressure
        pressure = random.uniform(0.05, 0.27) * _blotches(ink, 9, random)
        dark *= np.clip(0.85 + pressure, 0.15, 1)
    if random.random() < 0.15:  # a pencil's grain, or a pen that skips
        grain = _blotches(ink, random.uniform(1.5, 3.5), random)
        dark *= np.clip(random.uniform(0.7, 1.2) + 0.5 * grain, 0, 1)
    dark = np.maximum(dark, _clutter(ink, height, pen, random) / np.float32(255))
    dark = cv2.GaussianBlur(dark, (0, 0), random.uniform(0.3, 0.5 + height / 55))
    noise = random.uniform(0, 0.07) ** 2 * 14 * _blotches(ink, 1.6, random)
    grey = 215 * (1 - random.uniform(0.35, 0.9) * (dark + noise))
    return np.asarray(grey.clip(0, 255), np.uint8)


def _blotches(like: Array, size: float, random: Generator) -> Array:
    rows, columns = like.shape
    coarse = random.standard_normal((int(rows / size) + 2, int(columns / size) + 2), np.float32)
    return cv2.resize(coarse, (columns, rows), interpolation=cv2.INTER_CUBIC)


def _clutter(like: Array, height: float, pen: float, random: Generator) -> Array:
    clutter, (rows, columns), between = np.zeros_like(like), like.shape, random.uniform

    def line(ends: object, darkness: float, width: float) -> None:
        start, stop = np.array(ends).astype(int).tolist()
        cv2.line(clutter, start, stop, int(darkness), max(int(width), 1), cv2.LINE_AA)

    if between() < 0.15:  # patterned or squared paper
        for _ in range(random.integers(2, 16)):
            line(between(-0.2, 1.2, (2, 2)) * (columns, rows), between(30, 110), 1)
    if between() < 0.17:  # a ruled line
        y = rows / 2 + height * random.choice([random.normal(0.48, 0.08), between(-0.6, 0.6)])
        line([(0, y), (columns, y + random.normal(0, 1.5))], between(80, 255), between(1, 3))
    elif between() < 0.05:  # or a dotted one
        y, pitch = rows / 2 + height * random.normal(0.55, 0.09), height * between(0.14, 0.4)
        length, darkness, width = pitch * between(0, 0.5), between(130, 255), between(1, 3)
        for x in np.arange(between(0, pitch), columns, pitch):
            line([(x, y), (x + length, y)], darkness, width)
    if between() < 0.15:  # specks and stray ticks
        for _ in range(random.integers(1, 6)):
            start = between(0, 1, 2) * (columns, rows)
            stop = start + random.normal(0, 0.06 * height, 2)
            line([start, stop], between(90, 230), pen * between(0.2, 0.8))
    return clutter
