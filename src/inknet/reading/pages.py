"""Reading one page: from its likeliest lines to digits with boxes and confidences."""

from collections.abc import Callable, Iterator

import numpy as np

from inknet.imaging.io import Page
from inknet.imaging.segmentation.regions import Array
from inknet.reading.choices import Choice, choose, count_digits, without_bars
from inknet.reading.doubts import EVEN_ODDS, confidence_limits
from inknet.reading.finding import Writing, find_writing
from inknet.reading.lines import Judge
from inknet.reading.marks import AFTER, BEFORE, JOINED
from inknet.reading.results import Digit, Line
from inknet.reading.spelling import Placed, spell

# Reads plain glyphs with another model: their labels, and its confidence in each.
Relabel = Callable[[Array], tuple[list[str], Array]]

# A lost point changes a number a hundredfold, so even a small chance of one is worth a check.
_DOUBT_JOINED, _READ_JOINED = 0.1, 0.7
_READ_ON_LONE_DIGIT = 0.95  # with no neighbour to compare, many a first stroke is like a minus


def read_page(page: Page, judge: Judge, relabel: Relabel | None, count: int | None) -> list[Line]:
    writing = find_writing(page, judge)
    choices = writing.choices
    if count != count_digits(choices):
        choices = [without_bars(choice) for choice in choices]
    if count and choices and count != count_digits(choices):
        choices = choose(writing.ink, judge, count)
    met = count == count_digits(choices)
    lines = []
    for choice in (choice for choice in choices if choice.digits):
        limits = confidence_limits(choice, counted=met)
        if count and not met:
            limits = [min(limit, EVEN_ODDS) for limit in limits]
        lines.append(Line(spell(list(_signs(writing, choice, limits, relabel)))))
    return lines


def _signs(
    writing: Writing, choice: Choice, limits: list[float], relabel: Relabel | None
) -> Iterator[Placed]:
    """A line's digits and marks, from left to right."""
    line, steps = choice.line, [step for step in choice.path.steps if step.sign]
    named = zip(*_named(choice, relabel), limits, strict=True)
    boxes = line.pieces.boxes(np.array([step[:2] for step in steps]))
    outwards = writing.in_original(choice, boxes) + np.array([0, 0, 0.99, 0.99])
    corners = np.minimum(outwards, writing.page.size * 2).astype(int).tolist()
    sides = (boxes[:, ::2] / line.strip.height).tolist()
    for n, (step, (left, right)) in enumerate(zip(steps, sides, strict=True)):
        if step.span < 0:
            yield Placed(step.sign, left, right)
            continue
        label, chance, glyph, limit = next(named)
        joined = line.kinds[step.span, BEFORE]  # a mark may be joined to this digit
        if n and steps[n - 1].span < 0:
            joined = 0 * joined
        elif n and left - sides[n - 1][1] < 1:  # or to the one before
            joined = np.maximum(joined, line.kinds[steps[n - 1].span, AFTER])
        suspected = sum(joined.tolist())
        if suspected > (_READ_JOINED if len(steps) > 1 else _READ_ON_LONE_DIGIT):
            yield Placed(JOINED[joined.argmax()], left, left)
        limit = min(limit, EVEN_ODDS if suspected > _DOUBT_JOINED else 1 - suspected)
        confidence = round(float(min(chance, limit)), 4)
        yield Placed(Digit(label, confidence, tuple(corners[n]), glyph), left, right)


def _named(choice: Choice, relabel: Relabel | None) -> tuple[list[str], list[float], Array]:
    """Each digit's label, the network's confidence in it, and the glyph that it saw."""
    line, spans = choice.line, [step.span for step in choice.digits]
    if relabel is None:
        return [step.sign for step in choice.digits], choice.chances, line.glyphs[spans]
    glyphs = line.pieces.draw(line.spans[spans], context=0.0)
    labels, chances = relabel(glyphs)
    return labels, (chances * line.probabilities[spans].sum(axis=1)).tolist(), glyphs
