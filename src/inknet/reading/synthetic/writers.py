"""Who writes a scene: a made-up hand, or a printer.

`write` gives a sign's ink, from 0 to 255, and how far its middle lies below the line's.
"""

from functools import cache
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from inknet.data.dataset import Dataset
from inknet.imaging.segmentation.regions import Array
from inknet.reading.synthetic import pen, shapes

OTHER = "?"  # stands for a letter or a scribble
_LETTERS = "ACEFHKLMNPRUVWXYacdefhkmnprtuvwxy#$%&+=@£€"  # none that could be a digit
_FONTS = (  # these come with Matplotlib
    *(f"DejaVuSans{style}" for style in ("", "-Bold", "-Oblique", "Mono", "Mono-BoldOblique")),
    *(f"DejaVuSerif{style}" for style in ("", "-Bold", "-Italic")),
    *(f"STIXGeneral{style}" for style in ("", "Bol", "Italic", "BolIta")),
)


class Hand:
    def __init__(self, mnist: Dataset, height: float, random: Generator) -> None:
        self._mnist, self._height, self._random = mnist, height, random
        self._slant = random.normal(0.13, 0.2)
        self.pen = max(height * float(np.exp(random.normal(-2.6, 0.36))), 1.2)
        self.spacing, self.unevenness = random.choice([0.0, 0.07, 0.15, 0.3]), 0.07

    def write(self, sign: str) -> tuple[Array, float]:
        random = self._random
        if not sign.isdigit() and sign != OTHER:
            return self._mark(sign)
        size = np.clip(random.normal(0.9 if sign == "0" else 1, 0.12), 0.6, 1.3)
        size *= self._height * (0.6 if random.random() < 0.03 else 1)
        style, drop = (size, self.pen, self._slant, random), random.normal(0, 0.07 * self._height)
        if sign == OTHER and random.random() < 0.6:
            return pen.draw(pen.scribble(random), *style), drop
        if sign != OTHER and random.random() < 0.45:
            assert self._mnist.labels is not None
            tries = random.integers(len(self._mnist), size=200)
            digit = self._mnist.samples[tries[(self._mnist.labels[tries] == int(sign)).argmax()]]
            return pen.enlarge(digit.reshape(28, 28), *style), drop
        paths = shapes.OTHERS if sign == OTHER else shapes.DIGITS[int(sign)]
        return pen.draw(pen.trace(paths[random.integers(len(paths))], random), *style), drop

    def _mark(self, sign: str) -> tuple[Array, float]:
        """The strokes are in digit heights, from the middle of the line."""
        between, normal = self._random.uniform, self._random.normal
        width = self.pen * between(0.8, 1.15)
        if sign in ".:":
            width = min(self.pen * between(0.9, 2.1), max(0.26 * self._height, self.pen))
            low = between(-0.05, 0.3) if between() < 0.08 else normal(0.43, 0.06)
            levels = [low] if sign == "." else [normal(-0.2, 0.06), normal(0.3, 0.07)]
            strokes = [np.add((normal(0, 0.02), y), normal(0, 0.022, (2, 2))) for y in levels]
        elif sign == ",":
            top, length, lean = normal(0.38, 0.07), between(0.2, 0.5), normal(0.35, 0.25)
            bend = (between(-0.5, 0.1) * lean * length, top + length / 2)
            strokes = [np.array([(0, top), bend, (-lean * length, top + length)])]
        elif sign == "-":
            y, length = normal(0.02, 0.09), between(0.25, 0.75)
            strokes = [np.array([(0, y), (length, y + normal(-0.03, 0.09) * length)])]
        else:
            half, lean = between(0.5, 0.78), max(self._slant, 0) + between(0.2, 0.65)
            ends = np.array([(-lean * half, half), (normal(0, 0.02), 0), (lean * half, -half)])
            strokes = [ends + np.array([0, normal(0.03, 0.06)])]
        strokes = [line * self._height for line in strokes]
        levels = np.vstack(strokes)[:, 1].tolist()
        return pen.ink(strokes, width), (min(levels) + max(levels)) / 2


class Printer:
    def __init__(self, height: float, short_slashes: bool, random: Generator) -> None:
        self._height, self._short_slashes, self._random = height, short_slashes, random
        self._font = _font(random.choice(_FONTS), round(height / 0.7))
        self._stretch = random.uniform(0.75, 1.15)
        self.pen = height / 9
        self.spacing, self.unevenness = random.uniform(0.05, 0.25), 0.02

    def write(self, sign: str) -> tuple[Array, float]:
        sign = str(self._random.choice(list(_LETTERS))) if sign == OTHER else sign
        left, top, right, bottom = map(int, self._font.getbbox(sign, anchor="ls"))
        image = Image.new("L", (right - left, bottom - top))
        ImageDraw.Draw(image).text((-left, -top), sign, 255, self._font, "ls")
        ink = cv2.resize(np.asarray(image), None, fx=self._stretch, fy=1)
        if sign == "/" and self._short_slashes and self._random.random() < 0.6:  # as in Helvetica
            size = np.array([self._random.uniform(0.6, 1) * ink.shape[1], 1.04 * self._height])
            return cv2.resize(pen.trimmed(ink), np.ceil(size).astype(int).tolist()), 0.0
        return pen.trimmed(ink), (top + bottom + self._height) / 2


@cache
def _font(name: str, size: int) -> ImageFont.FreeTypeFont:
    from matplotlib import get_data_path

    path = Path(get_data_path(), "fonts", "ttf", f"{name}.ttf")
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)
