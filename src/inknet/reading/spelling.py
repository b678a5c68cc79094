"""From the digits and marks found in a line to its text."""

from itertools import pairwise
from math import inf
from typing import NamedTuple

from inknet.reading.results import Digit

# Lengths are in digit heights.
_NARROWEST_SPACE = 0.7
_REACH = 1.6  # a mark further than this from a digit has nothing to do with it
_FIRST_POINT_REACH = 0.8


class Placed(NamedTuple):
    sign: Digit | str
    left: float
    right: float


def spell(placed: list[Placed]) -> tuple[Digit | str, ...]:
    """Keep the marks that stand where they can mean something, and put spaces in wide gaps."""
    kept = _meaningful(placed)
    # A narrow digit such as 1 owns some of the room around it.
    room = [max(0.5 - (s.right - s.left), 0) / 2 * isinstance(s.sign, Digit) for s in kept]
    gaps = [b.left - a.right - sum(room[n : n + 2]) for n, (a, b) in enumerate(pairwise(kept))]
    usual = sorted(gaps)[(len(gaps) - 1) // 3] if gaps else 0.0
    wide = min(max(1.7 * usual + 0.3, _NARROWEST_SPACE), 1.25 if len(gaps) > 1 else 1.0)
    signs = [kept[0].sign]
    for gap, (before, item) in zip(gaps, pairwise(kept), strict=True):
        # People leave room around a decimal point, and it is still one number.
        leeway = 0.3 if "." in (before.sign, item.sign) else 0.0
        signs += [" ", item.sign] if gap > wide + leeway else [item.sign]
    return tuple(signs)


def _meaningful(placed: list[Placed]) -> list[Placed]:
    kept: list[Placed] = []
    dots = (".", ":")
    for n, item in enumerate(placed):
        before = kept[-1] if kept else Placed("", -inf, -inf)
        after = next((other for other in placed[n + 1 :] if isinstance(other.sign, Digit)), None)
        to_left = item.left - before.right if isinstance(before.sign, Digit) else inf
        to_right = after.left - item.right if after else inf
        if before.sign in dots and item.sign in dots:
            stacked = item.left < before.right + 0.05
            kept[-1] = before._replace(sign=":" if stacked else ".")
        elif item.sign in (*dots, ","):
            if after and (to_left < _REACH or (item.sign == "." and to_right < _FIRST_POINT_REACH)):
                kept.append(item)
        elif item.sign != "-" or min(to_left, to_right) < _REACH:
            kept.append(item)
    return kept
