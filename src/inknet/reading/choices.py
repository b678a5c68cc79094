"""The likeliest reading of each line of a page."""

import numpy as np

from inknet.imaging.segmentation.ink import Ink
from inknet.imaging.segmentation.layout import find_lines, whole_strip
from inknet.imaging.segmentation.regions import Array
from inknet.imaging.segmentation.rules import is_printed_bar
from inknet.reading.lattice import Path, Step, best_paths, share_out
from inknet.reading.lines import Candidates, Judge

UNEXPLAINED = -3.5  # a step that scores less puts the digits beside it in doubt
_PLAIN = 0.95
_FEW_BLOBS = 60  # as many as one digit can break into


class Choice:
    """A line with one way of reading it.

    chances: of each of its digits, by the network alone.
    plain: the spans that are beyond doubt. No 1 is, for any straight scratch looks like one.
    """

    def __init__(self, line: Candidates, path: Path) -> None:
        self.line, self.strip, self.path = line, line.strip, path
        self.digits = [step for step in path.steps if step.span >= 0]
        self.chances = [line.chances[step.span] for step in self.digits]
        self.best = max(self.chances, default=0.0)
        self.plain = [
            s.span for s in self.digits if line.chances[s.span] > _PLAIN and s.sign != "1"
        ]


def count_digits(choices: list[Choice]) -> int:
    return sum(len(choice.digits) for choice in choices)


def count_plain(choices: list[Choice]) -> int:
    return sum(len(choice.plain) for choice in choices)


def choose(ink: Ink, judge: Judge, count: int | None = None) -> list[Choice]:
    """A choice for each line, with `count` digits in all if that many can be found."""

    def solve(lines: list[Candidates]) -> list[Choice]:
        paths = [best_paths(line.steps, len(line.pieces), count) for line in lines]
        best = [options[0] for options in paths] if count is None else share_out(paths, count)
        return [Choice(*pair) for pair in zip(lines, best, strict=True)]

    def merit(choices: list[Choice]) -> tuple[int, float]:
        return min(count_digits(choices), count or 1), sum(c.path.score for c in choices)

    strips = find_lines(ink)
    choices = solve([Candidates(strip, judge, count is not None) for strip in strips])
    digits, score = merit(choices)
    # The parts of a broken digit can pass for small writing, so try them as one line too.
    unsure = count or not digits or score < (-0.5 if len(strips) == 1 else -0.1)
    if unsure and 1 < len(ink.blobs) <= _FEW_BLOBS and count_plain(choices) < 2:
        strip = whole_strip(ink)
        usual = max((strip.height * strip.step for strip in strips), default=8)
        if strip.height * strip.step > 1.15 * usual:
            whole = solve([Candidates(strip, judge, count is not None)])
            if (count or min(whole[0].chances, default=0) > 0.3) and merit(whole) > merit(choices):
                return whole
    return choices


def without_bars(choice: Choice) -> Choice:
    """The side of a box or a table's rule is no 1. Passing over it leaves a doubt."""
    line = choice.line
    heights = (line.boxes[:, 3] - line.boxes[:, 1]).tolist()
    tallest = max((heights[s.span] for s in choice.digits if s.sign != "1"), default=np.inf)
    bars = [
        step
        for step in choice.digits
        if heights[step.span] > 1.1 * tallest
        and is_printed_bar(_ink_of(line, step), line.strip.slope)
    ]
    if not bars:
        return choice
    steps = tuple(
        Step(step.start, step.stop, UNEXPLAINED - 1, "") if step in bars else step
        for step in choice.path.steps
    )
    return Choice(line, Path(choice.path.score, steps))


def _ink_of(line: Candidates, digit: Step) -> Array:
    left, top, right, bottom = line.boxes[digit.span].astype(int).tolist()
    numbers = line.pieces.regions.numbers[top:bottom, left:right]
    return np.asarray((numbers > digit.start) & (numbers <= digit.stop))
