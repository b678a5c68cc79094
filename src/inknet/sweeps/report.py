"""A sweep's findings, as text for the terminal and as HTML for report.html and notebooks."""

from collections.abc import Sequence
from html import escape
from math import sqrt
from pathlib import Path

from inknet._utils.files import FilePath, write_atomically
from inknet._utils.formatting import (
    format_count,
    format_heading,
    format_html_table,
    format_text_table,
    sanitize_text,
    wrap_paragraph,
)
from inknet.errors import InknetError
from inknet.sweeps.grid import AXES, Setting
from inknet.sweeps.results import AXIS_NAMES, SettingSummary, SweepResults, ValidationCurve

REPORT_FILENAME = "report.html"
_MAX_TERMINAL_ROWS = 30
_MAX_LISTED_VALUES = 8
_MAX_DATA_NAME_LENGTH = 200
_MAX_TITLE_NAME_LENGTH = 80
_BOOK_RANGES = {"rate": (0.1, 0.3), "hidden": (100, 200), "epochs": (5, 10)}  # Its advice.
_MAX_CONCLUSIVE_MARGIN = 0.1  # With a wider margin of error, any advice would appear to hold.
# What a significantly lower score means at an axis's lowest value, and at its highest.
_ENDPOINT_PHRASES = {
    "rate": ("Smaller steps learn too slowly", "Larger steps overshoot"),
    "hidden": ("Smaller networks do worse", "Larger networks do worse"),
    "epochs": ("Stopping sooner does worse", "Training longer does worse"),
}
# It also identifies the reports that may be overwritten, so it must not change.
_HTML_PREFIX = '<!doctype html>\n<html lang="en">\n<meta charset="utf-8" data-made-by="inknet">\n'
_CSS = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem;
       color: #1a1a1a; background: white }
h2 { font-size: 1.2rem; margin-top: 2rem }
table { display: block; overflow-x: auto; border-collapse: collapse;
        font-variant-numeric: tabular-nums }
th, td { padding: .15rem .5rem; text-align: right; border-bottom: 1px solid #ddd }
pre { background: #f2f2f2; padding: .7rem; white-space: pre-wrap; overflow-wrap: anywhere }
"""


def format_sweep_text(results: SweepResults) -> str:
    """Return the report as text, whose last line is the command that trains the winner."""
    blocks = [wrap_paragraph(_format_introduction(results))]
    has_curve_tables = results.plan.is_book_experiments
    if not has_curve_tables:
        ranking = list(results.outcomes.values())
        is_truncated = len(ranking) > _MAX_TERMINAL_ROWS
        title = f"The best {_MAX_TERMINAL_ROWS}" if is_truncated else "Best first"
        table = format_text_table(_make_table_rows(ranking[:_MAX_TERMINAL_ROWS], AXES))
        blocks.append(f"{format_heading(title)}\n{table}")
    for curve in results.curves:
        lines = [format_heading(_format_curve_title(curve))]
        if has_curve_tables:
            lines += [format_text_table(_make_table_rows(curve.summaries, [curve.axis])), ""]
        blocks.append("\n".join([*lines, wrap_paragraph(summarize_curve(curve, results))]))
    blocks.append("\n".join(_format_conclusion(results)))
    if results.command:
        blocks.append(f"To train the winner:\n{results.command}")
    return "\n\n".join(blocks)


def format_sweep_html(results: SweepResults) -> str:
    """Return the report as an HTML fragment with embedded plots."""
    from inknet.sweeps.plots import plot_curve

    winner, *details = map(escape, _format_conclusion(results))
    elements = [
        f"<p>{escape(_format_introduction(results))}</p>",
        f"<p><b>{winner}</b> {' '.join(details)}</p>",
    ]
    if results.command:
        elements.append(f"<p>To train it:</p><pre>{escape(results.command)}</pre>")
    for curve in results.curves:
        title = _format_curve_title(curve)
        header, *rows = _make_table_rows(curve.summaries, [curve.axis])
        elements += [
            f"<h2>{escape(title)}</h2><p>{escape(summarize_curve(curve, results))}</p>",
            '<div style="display:flex;flex-wrap:wrap;gap:1em;align-items:center">',
            plot_curve(curve, title).to_html(f"A plot of the validation score by {title.lower()}"),
            f"{format_html_table(rows, header)}</div>",
        ]
    header, *rows = _make_table_rows(list(results.outcomes.values()), AXES)
    elements += ["<h2>All settings, best first</h2>", format_html_table(rows, header)]
    return "\n".join(elements)


def write_report(results: SweepResults, path: FilePath) -> None:
    """Write the report to `path` as one HTML file, without scripts or links."""
    title = escape(f"Sweep on {sanitize_text(results.data_name, _MAX_TITLE_NAME_LENGTH)}")
    page = (
        f'{_HTML_PREFIX}<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{title}</title>\n<style>{_CSS}</style>\n<h1>{title}</h1>\n"
        f"{format_sweep_html(results)}\n</html>\n"
    )
    with write_atomically(path) as file:
        file.write(page.encode(errors="replace"))


def check_report_replaceable(path: Path) -> None:
    """Raise InknetError if `path` exists and was not written by `write_report`."""
    prefix = _HTML_PREFIX.encode()
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(prefix)):
        raise InknetError(
            f"{path} is not a sweep's report, and would be overwritten. Move it, or choose "
            "another directory."
        )


def summarize_curve(curve: ValidationCurve, results: SweepResults) -> str:
    """Describe the best value on `curve`, the values tied with it, and the trend at each end."""
    converged = [summary for summary in curve.summaries if not summary.diverged]
    if not converged:
        return "Every value diverged."
    best = next(summary for summary in results.outcomes.values() if summary in converged)
    margin = _compute_error_margin(best, results.validation_samples)
    near_best = [summary for summary in converged if best.accuracy - summary.accuracy <= margin]
    sentences = [f"Best: {curve.get_value(best)}, with {best.accuracy:.1%}."]
    if tied := [summary for summary in near_best if summary is not best]:
        values = _format_values(curve, tied)
        sentences.append(f"Within the noise of it ({100 * margin:.1f} points): {values}.")
    sentences += _describe_endpoints(curve, near_best)
    if diverged := [summary for summary in curve.summaries if summary.diverged]:
        sentences.append(f"Training diverged at {_format_values(curve, diverged)}.")
    if results.plan.is_book_experiments:
        sentences.append(_evaluate_book_advice(curve, near_best, margin))
    return " ".join(sentences)


def _compute_error_margin(summary: SettingSummary, sample_count: int) -> float:
    """Return two standard errors, from the binomial variance and the variance between seeds."""
    # Laplace smoothing keeps the variance of a perfect score above zero.
    accuracy = (summary.accuracy * sample_count + 1) / (sample_count + 2)
    seed_variance = (summary.spread or 0) ** 2 / len(summary.runs)
    return 2 * sqrt(accuracy * (1 - accuracy) / sample_count + seed_variance)


def _describe_endpoints(curve: ValidationCurve, near_best: list[SettingSummary]) -> list[str]:
    if any(isinstance(curve.get_value(summary), str) for summary in curve.summaries):
        return []  # Sizes such as "200x100" have no order.
    sentences = []
    endpoints, phrases = (curve.summaries[0], curve.summaries[-1]), _ENDPOINT_PHRASES[curve.axis]
    for summary, phrase, direction in zip(endpoints, phrases, ("lower", "higher"), strict=True):
        value = curve.get_value(summary)
        is_minimum = isinstance(value, int) and value <= 1  # No count can usefully be lower.
        if not summary.diverged and summary not in near_best:
            sentences.append(f"{phrase}: {value} gives {summary.accuracy:.1%}.")
        elif near_best == [summary] and not is_minimum:
            sentences.append(f"That is the end of the range, so try {direction} values too.")
    return sentences


def _evaluate_book_advice(
    curve: ValidationCurve, near_best: list[SettingSummary], margin: float
) -> str:
    if margin > _MAX_CONCLUSIVE_MARGIN:
        return "The noise is too large to judge the book's advice."
    low, high = _BOOK_RANGES[curve.axis]
    advised = [summary for summary in curve.summaries if low <= curve.get_value(summary) <= high]
    confirmed = [summary for summary in advised if summary in near_best]
    if confirmed == advised:
        conclusion = "holds"
    elif confirmed:
        conclusion = f"holds for {_format_values(curve, confirmed)}"
    else:
        conclusion = "does not hold here"
    return f"The book's advice, {low} to {high}, {conclusion}."


def _format_values(curve: ValidationCurve, summaries: list[SettingSummary]) -> str:
    """List the summaries' axis values, e.g. "1, 2 and 5"."""
    values = [str(curve.get_value(summary)) for summary in summaries]
    if len(values) > _MAX_LISTED_VALUES:
        listed_count = _MAX_LISTED_VALUES - 1
        values[listed_count:] = [f"{len(values) - listed_count:,} more"]
    return f"{', '.join(values[:-1])} and {values[-1]}" if len(values) > 1 else values[0]


def _format_setting(setting: Setting, omitted_axis: str | None = None) -> str:
    hidden = setting.options["hidden"]
    noun = "hidden node" if hidden == 1 else "hidden nodes"
    phrases = {
        "rate": f"rate {setting.rate}",
        "hidden": f"{hidden} {noun}" if hidden else "no hidden layer",
        "epochs": format_count(setting.epochs, "epoch"),
    }
    return ", ".join(phrase for axis, phrase in phrases.items() if axis != omitted_axis)


def _format_curve_title(curve: ValidationCurve) -> str:
    fixed_values = _format_setting(curve.summaries[0].setting, omitted_axis=curve.axis)
    return f"{AXIS_NAMES[curve.axis].capitalize()} ({fixed_values})"


def _make_table_rows(summaries: Sequence[SettingSummary], axes: Sequence[str]) -> list[list[str]]:
    """Return a header and a row for each summary. With one seed there is no spread column."""
    has_spread = len(summaries[0].runs) > 1
    rows = [[*axes, "validation", *(["spread"] if has_spread else []), "seconds"]]
    for summary in summaries:
        score, spread = f"{summary.accuracy:.2%}", f"±{100 * (summary.spread or 0):.2f}"
        if summary.diverged:
            score, spread = "diverged", f"{summary.diverged} of {len(summary.runs)}"
        values = [str(summary.setting.options[axis]) for axis in axes]
        rows.append([*values, score, *([spread] if has_spread else []), f"{summary.seconds:.3f}"])
    return rows


def _format_introduction(results: SweepResults) -> str:
    plan = results.plan
    subject = "The book's three experiments" if plan.is_book_experiments else "A sweep"
    text = (
        f"{subject} on {sanitize_text(results.data_name, _MAX_DATA_NAME_LENGTH)}, by the "
        f"{sanitize_text(plan.recipe.name)} recipe: "
        f"{format_count(len(results.outcomes), 'setting')} with "
        f"{format_count(plan.seed_count, 'seed')} each. A run trains on "
        f"{results.training_samples:,} samples and is scored on "
        f"{format_count(results.validation_samples, 'other')}. Seconds are one run's training."
    )
    if plan.seed_count > 1:
        text += (
            " A score is the mean over the seeds; the spread is their standard deviation, in "
            "points."
        )
    return text


def _format_conclusion(results: SweepResults) -> list[str]:
    """Return a sentence about the winner and, if there is one, a sentence about its test."""
    best = results.best
    if best is None:
        return ["Every setting diverged, so there is no winner. Try lower rates."]
    winner = f"Winner: {_format_setting(best.setting)}, with {best.accuracy:.2%} on validation."
    if not results.test_samples:
        return [winner, "The winner was picked by that score, so it is optimistic. Add a test set."]
    refit = f"Trained on all {results.refit_samples:,} samples"
    if results.test_accuracy is None:
        return [winner, f"{refit}, it diverged. Try a lower rate."]
    score = f"{results.test_accuracy:.2%} on the {results.test_samples:,} test samples"
    return [winner, f"{refit}, it scores {score}."]
