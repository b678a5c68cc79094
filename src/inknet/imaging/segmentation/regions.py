"""Numbered regions of ink and their measurements."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from inknet.kernels.ink import look_up, measure_regions

Array = NDArray[Any]


def square(side: float) -> Array:
    """A kernel for dilating and eroding, with an odd side."""
    return cv2.getStructuringElement(cv2.MORPH_RECT, (int(side) | 1,) * 2)


def looked_up(table: Array, numbers: Array) -> Array:
    """`table[numbers]`, with entry 0 for a negative number."""
    out = np.empty(numbers.shape, table.dtype)
    look_up(numbers, table, out).run()
    return out


@dataclass(frozen=True)
class Regions:
    """`numbers` holds 0 on paper and n + 1 on region n. Each measurement has one value a region."""

    numbers: Array
    table: Array

    @classmethod
    def measure(cls, numbers: Array, count: int, values: Array) -> Regions:
        table = np.zeros((count + 1, 12))
        measure_regions(numbers, values, table).run()
        return cls(numbers, table[1:])

    @classmethod
    def connected(cls, mask: Array, values: Array) -> Regions:
        count, numbers = cv2.connectedComponents(mask)
        return cls.measure(numbers, count - 1, values)

    def select(self, chosen: Array) -> Regions:
        """Only the regions with these indices, numbered in this order."""
        if chosen.tolist() == list(range(len(self))):
            return self
        renumber = np.zeros(len(self) + 1, np.int32)
        renumber[chosen + 1] = np.arange(1, len(chosen) + 1)
        return Regions(looked_up(renumber, self.numbers), self.table[chosen])

    def __len__(self) -> int:
        return len(self.table)

    @property
    def boxes(self) -> Array:
        """Rows of left, top, right, bottom."""
        return self.table[:, :4]

    @property
    def width(self) -> Array:
        return self.table[:, 2] - self.table[:, 0]

    @property
    def height(self) -> Array:
        return self.table[:, 3] - self.table[:, 1]

    @property
    def area(self) -> Array:
        return self.table[:, 4]

    @property
    def moments(self) -> Array:
        """Rows of the sums of 1, x, y, xx, xy and yy."""
        return self.table[:, 4:10]

    @property
    def length(self) -> Array:
        """How far the pen travelled: half the outline."""
        return self.table[:, 10] / 2

    @property
    def peak(self) -> Array:
        return self.table[:, 11]

    def margins(self) -> Array:
        """How near each region comes to the picture's border."""
        far = self.numbers.shape[::-1] - self.boxes[:, 2:]
        return np.asarray(np.minimum(self.boxes[:, :2], far).min(axis=1))

    def usual(self, values: Array, weights: Array | None = None) -> float:
        """The median of a measurement: by default by length of stroke, so specks hardly count."""
        if len(values) == 1:
            return float(values[0])
        order = values.argsort()
        running = (self.length if weights is None else weights)[order].cumsum()
        return float(values[order[running.searchsorted(running[-1] / 2)]])
