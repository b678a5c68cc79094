"""Plots a validation curve. It is separate from `report` so that Matplotlib loads only for HTML."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from inknet.sweeps.results import AXIS_NAMES, SettingSummary, ValidationCurve
from inknet.views.plotting import BLUE, GRAY, ORANGE, render_plot

_MAX_OTHER_LINES = 60
_MIN_LOG_SCALE_RATIO = 15  # Of the largest value to the smallest.
_AXIS_WIDTH_CHARACTERS = 60
_DIVERGED_MARKER_HEIGHT = 0.04  # As a fraction of the axes' height.


@render_plot
def plot_curve(curve: ValidationCurve, title: str) -> Figure:
    """Plot the mean accuracy, each seed's, the grid's other lines and the diverged values."""
    figure = Figure((5.8, 3.8))
    axes = figure.add_subplot(title=title, ylabel="Validation score (%)")
    positions = _configure_x_axis(axes, curve)
    for index, line in enumerate(curve.other_lines[:_MAX_OTHER_LINES]):
        label = "other settings" if index == 0 else None
        axes.plot(positions, _to_percentages(line), ".-", c=GRAY, lw=0.8, alpha=0.6, label=label)
    axes.plot(positions, _to_percentages(curve.summaries), "o-", color=BLUE, label="mean")
    points = list(zip(positions, curve.summaries, strict=True))
    if len(curve.summaries[0].runs) > 1:
        seed_points = [(x, 100 * score) for x, summary in points for score in summary.scores]
        axes.plot(*zip(*seed_points, strict=True), "_", c="black", markersize=11, label="one seed")
    if diverged_xs := [x for x, summary in points if summary.diverged]:
        ys, transform = [_DIVERGED_MARKER_HEIGHT] * len(diverged_xs), axes.get_xaxis_transform()
        axes.plot(diverged_xs, ys, "X", color=ORANGE, transform=transform, label="diverged")
        axes.update_datalim([(x, 0) for x in diverged_xs], updatey=False)
    axes.grid()
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure


def _to_percentages(summaries: list[SettingSummary]) -> list[float]:
    return [math.nan if summary.diverged else 100 * summary.accuracy for summary in summaries]


def _configure_x_axis(axes: Axes, curve: ValidationCurve) -> list[float]:
    """Set a categorical, logarithmic or linear x axis, and return each summary's position."""
    values = [curve.get_value(summary) for summary in curve.summaries]
    label = AXIS_NAMES[curve.axis].capitalize()
    positions: list[float] = values
    if any(isinstance(value, str) for value in values):
        positions = list(range(len(values)))
    elif values[0] > 0 and values[-1] >= _MIN_LOG_SCALE_RATIO * values[0]:
        positions, label = [math.log(value) for value in values], f"{label} (logarithmic scale)"
    character_width = (positions[-1] - positions[0]) / _AXIS_WIDTH_CHARACTERS
    ticks = {positions[0]: str(values[0])}
    for position, value in zip(positions[1:], values[1:], strict=True):
        if position - max(ticks) >= character_width * (1 + len(str(value))):  # Labels must fit.
            ticks[position] = str(value)
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set_xlabel(label)
    return positions
