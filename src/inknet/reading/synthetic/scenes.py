"""Short lines of writing, photographed badly, with a record of which ink is whose."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from inknet.data.dataset import Dataset
from inknet.imaging.segmentation.regions import Array
from inknet.reading.synthetic.camera import photograph
from inknet.reading.synthetic.writers import OTHER, Hand, Printer

_MARGIN = 10


@dataclass(frozen=True)
class Habits:
    """How often each mark comes first, between two signs and last, and how it is placed.

    touching: how often a mark touches the sign on one side.
    nesting: how far a mark or a digit may lie under the sign before it, in digit heights.
    room: added to every gap, in digit heights.
    others: the share of the signs that are letters or scribbles.
    printed: the share of the scenes that are set in type.
    """

    first: dict[str, float]
    inner: dict[str, float]
    last: dict[str, float]
    touching: float
    nesting: float
    room: float
    others: float
    printed: float
    short_slashes: bool


PLAIN = Habits(
    {"": 0.96, "-": 0.03, ".": 0.01},
    {"": 0.83, ".": 0.09, ",": 0.05, "/": 0.02, "-": 0.01},
    {"": 0.94, ".": 0.04, ",": 0.02},
    touching=0.2,
    nesting=0.35,
    room=0.03,
    others=0.08,
    printed=0.05,
    short_slashes=False,
)
MARKED = Habits(
    {"": 0.76, "-": 0.2, ".": 0.04},
    {"": 0.42, ".": 0.3, ",": 0.12, "/": 0.09, "-": 0.04, ":": 0.03},
    {"": 0.76, ".": 0.15, ",": 0.05, "-": 0.04},
    touching=0.42,
    nesting=0.6,
    room=0.0,
    others=0.1,
    printed=0.12,
    short_slashes=True,
)


@dataclass(frozen=True)
class Scene:
    """A grey picture. Bit n of `owners` is set on and around the ink of the sign `text[n]`."""

    grey: Array
    owners: Array
    text: str


def make_scene(mnist: Dataset, random: Generator, habits: Habits = PLAIN) -> Scene:
    text = _make_text(habits, random)
    height = random.uniform(24, 52) if random.random() < 0.9 else random.uniform(15, 24)
    printed = random.random() < habits.printed
    writer = (
        Printer(height, habits.short_slashes, random) if printed else Hand(mnist, height, random)
    )
    line = _Line(int(1.9 * height) + 2 * _MARGIN, int(len(text) * 3.5 * height) + 6 * _MARGIN)
    for before, sign in zip(" " + text, text, strict=False):
        gap = (habits.room + writer.spacing + random.normal(0, writer.unevenness)) * height
        if {before, sign} & set(".,-/:"):
            touches = random.random() < habits.touching * (0.3 if "/" in (before, sign) else 1)
            apart = abs(gap) + writer.pen / 3 + random.exponential(writer.unevenness * height)
            gap = random.uniform(-1, 0) * writer.pen if touches else apart
        elif before + sign == "00" and not printed:
            gap -= random.exponential(0.04 * height)
        joined = random.random() < (0.45 if before in "05" else 0.04)
        joined &= not printed and (before + sign).isdigit()
        line.add(*writer.write(sign), gap, habits.nesting * height)
        if joined:
            line.join(height, writer.pen, random)
    used = np.s_[:, : line.right + _MARGIN]
    return Scene(photograph(line.ink[used], height, writer.pen, random), line.owners[used], text)


def _make_text(habits: Habits, random: Generator) -> str:
    def mark(shares: dict[str, float]) -> str:
        return str(random.choice(list(shares), p=list(shares.values())))

    count = int(random.choice([1, 2, 3, 4, 5], p=[0.34, 0.18, 0.18, 0.15, 0.15]))
    signs = [
        OTHER if random.random() < habits.others else str(random.integers(10)) for _ in range(count)
    ]
    if count > 2 and random.random() < 0.16:
        signs[1:] = "0" * (count - 1)  # round sums are common, and their zeros run together
    rest = "".join(mark(habits.inner) + sign for sign in signs[1:])
    return mark(habits.first) + signs[0] + rest + mark(habits.last)


class _Line:
    """Ink that is written from left to right."""

    def __init__(self, rows: int, columns: int) -> None:
        self.ink = np.zeros((rows, columns), np.uint8)
        self.owners = np.zeros((rows, columns), np.uint16)
        self.right = _MARGIN
        self._frontier = np.full(rows, -columns)  # where each row's ink ends
        self._signs: list[tuple[int, int, Array]] = []  # left, top and mask

    def add(self, sign: Array, drop: float, gap: float, nesting: float) -> None:
        """Slide a sign up to within `gap` of the ink so far, `drop` below the middle."""
        sign = np.pad(sign[: len(self.ink) - 2], 1)
        spare, solid = len(self.ink) - len(sign), sign > 100
        top = int(np.clip(spare / 2 + drop, 0, spare))
        frontier, inked = self._frontier[top : top + len(sign)], solid.max(axis=1)
        touch = (frontier - solid.argmax(axis=1))[inked].max(initial=0)
        left = round(max(touch + gap, self.right - nesting + max(gap, 0) / 2, _MARGIN))
        right = left + sign.shape[1]
        window = np.s_[top : top + len(sign), left:right]
        np.maximum(self.ink[window], sign, out=self.ink[window])
        around: Array = cv2.dilate((sign > 30).astype(np.uint16), np.ones((3, 3)))
        self.owners[window] |= around << len(self._signs)
        np.maximum(frontier, right - solid[:, ::-1].argmax(axis=1), out=frontier, where=inked)
        self.right = max(self.right, right)
        self._signs.append((left, top, solid))

    def join(self, height: float, pen: float, random: Generator) -> None:
        """Draw the stroke that a pen leaves if it is not lifted between the last two signs."""
        ends = []
        for (left, top, solid), side in zip(self._signs[-2:], (-1, 0), strict=True):
            row = int(len(solid) * random.uniform(0.05, 0.3 if random.random() < 0.8 else 0.9))
            if not solid[row].any():
                return
            ends.append((left + np.flatnonzero(solid[row])[side], top + row))
        sag = np.mean(ends, axis=0) + np.array([0, random.normal(0.03, 0.06) * height])
        link = np.array([ends[0], sag, ends[1]], np.int32)
        cv2.polylines(self.ink, [link], False, 230, max(int(pen * 0.7), 1))
