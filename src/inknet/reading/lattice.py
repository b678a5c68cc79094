"""Choosing, among all the ways to group a line's pieces, the most likely."""

import math
from collections import defaultdict
from typing import NamedTuple

_NEGLIGIBLE = -9.0  # as a log-likelihood


class Step(NamedTuple):
    """Reading the pieces from `start` up to `stop` as one thing, with a log-likelihood.

    `sign` is a digit, a mark such as ".", or "" for ink that is passed over.
    `span` is a digit's index among the glyphs that were judged, and -1 for anything else.
    """

    start: int
    stop: int
    score: float
    sign: str
    span: int = -1


class Path(NamedTuple):
    score: float
    steps: tuple[Step, ...]


def best_paths(steps: list[Step], pieces: int, most: int | None) -> dict[int, Path]:
    """The best path for each number of digits up to `most`, or with None the best of all, at 0.

    `steps` are sorted by their start.
    """
    best: list[dict[int, Path]] = [{} for _ in range(pieces + 1)]
    best[0][0] = Path(0.0, ())
    for step in steps:
        arrivals = best[step.stop]
        for count, (score, before) in best[step.start].items():
            count += most is not None and step.span >= 0
            score += step.score
            if count <= (most or 0) and (count not in arrivals or score > arrivals[count].score):
                arrivals[count] = Path(score, (*before, step))
    return best[pieces]


def shares_by_sign(steps: list[Step], pieces: int) -> dict[str, list[float]]:
    """For each sign and each piece, the share of all paths' likelihood that reads it so."""
    before, after = [0.0] + [-math.inf] * pieces, [-math.inf] * pieces + [0.0]
    for start, stop, score, _, _ in steps:
        before[stop] = _add(before[stop], before[start] + score)
    for start, stop, score, _, _ in reversed(steps):
        after[start] = _add(after[start], after[stop] + score)
    shares: dict[str, list[float]] = defaultdict(lambda: [0.0] * pieces)
    for step in steps:
        share = before[step.start] + step.score + after[step.stop] - after[0]
        if share > _NEGLIGIBLE:
            for piece in range(step.start, step.stop):
                shares[step.sign][piece] += math.exp(share)
    return shares


def _add(a: float, b: float) -> float:
    """The logarithm of a sum, from the logarithms of its terms."""
    return max(a, b) + math.log1p(math.exp(-abs(a - b)))


def share_out(choices: list[dict[int, Path]], total: int) -> list[Path]:
    """One path for each line, with `total` digits in all, or as many as can be found."""
    best: dict[int, tuple[float, list[Path]]] = {0: (0.0, [])}
    for paths in choices:
        longer: dict[int, tuple[float, list[Path]]] = {}
        for so_far, (score, taken) in best.items():
            for count, path in paths.items():
                key, value = so_far + count, score + path.score
                if key <= total and (key not in longer or value > longer[key][0]):
                    longer[key] = value, [*taken, path]
        best = longer
    return best[max(best)][1]
