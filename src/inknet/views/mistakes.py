"""A plot of a model's confusion matrix and its most confident misclassifications."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from inknet._utils.typing import Array, FloatArray, IntArray
from inknet.data.dataset import Dataset, make_thumbnails
from inknet.nn.metrics import Score
from inknet.nn.model import Model
from inknet.views.plotting import (
    ORANGE,
    draw_image_grid,
    render_plot,
    truncate_label,
    truncate_labels,
)

_MAX_CLASSES = 30  # The counts in a larger confusion matrix are unreadable.
_MAX_EXAMPLES = 20
_EXAMPLES_PER_ROW = 5
_EXAMPLES_WIDTH_INCHES = 7
_MAX_INLINE_LABEL_LENGTH = 4  # Longer pairs of labels take two lines of a caption.
_MIN_BAR_SLOTS = 8  # Keeps a few bars from filling the whole height.
_WHITE_TEXT_FRACTION = 0.6  # Of the colour scale; darker cells get white text.
# Stops the bidirectional algorithm from swapping Arabic or Hebrew labels around the arrow.
_LTR_MARK = "\N{LEFT-TO-RIGHT MARK}"


def rank_misclassifications(probabilities: FloatArray, y_true: IntArray) -> IntArray:
    """Return the misclassified rows' indices, by descending confidence.

    Parameters
    ----------
    probabilities : (samples, classes).
    y_true : (samples,) class indices.
    """
    rows = np.flatnonzero(probabilities.argmax(axis=1) != y_true)
    return rows[np.argsort(-probabilities[rows].max(axis=1), kind="stable")]


@render_plot
def mistakes_picture(model: Model, data: Dataset) -> Figure:
    """Plot the confusion matrix beside the 20 most confident misclassifications.

    Parameters
    ----------
    model : Model
    data : Dataset
        Labelled samples.

    Returns
    -------
    Plot
        It has `save(path)`, and displays itself in a notebook.
    """
    probabilities = model.probabilities(data)
    y_true, y_pred = model.encode_labels(data), probabilities.argmax(axis=1)
    score = Score(model.classes, y_true, y_pred)
    misclassified = rank_misclassifications(probabilities, y_true)
    labels = np.array(truncate_labels(model.classes))

    matrix_inches = max(6.2, 0.33 * min(len(labels), _MAX_CLASSES))
    figure = Figure((matrix_inches + _EXAMPLES_WIDTH_INCHES, matrix_inches + 0.3))
    figure.suptitle(
        f"{model.outline} on {truncate_label(data.name, 50)}: {score:.2%} right, "
        f"{len(misclassified):,} of {len(data):,} wrong",
        fontsize=13,
        wrap=True,
    )
    grid = figure.add_gridspec(1, 2, width_ratios=[matrix_inches, _EXAMPLES_WIDTH_INCHES])
    left, right = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    is_error = y_true != y_pred
    error_counts = np.bincount(np.r_[y_true[is_error], y_pred[is_error]], minlength=len(labels))
    _draw_confusion_matrix(left.add_subplot(), score.confusion, error_counts, labels)
    if len(rows := misclassified[:_MAX_EXAMPLES]):
        label_pairs = list(zip(labels[y_true[rows]], labels[y_pred[rows]], strict=True))
        _draw_examples(right, data, rows, label_pairs, probabilities[rows].max(axis=1))
    else:
        right.text(0.5, 0.5, "No mistakes", ha="center", fontsize=14)
    return figure


def _draw_examples(
    figure: SubFigure,
    data: Dataset,
    rows: IntArray,
    label_pairs: list[tuple[str, str]],
    confidences: FloatArray,
) -> None:
    """Draw misclassified `rows` as images or bars. `label_pairs` holds (true, predicted)."""
    figure.suptitle("The most confident mistakes: true class → prediction", fontsize=11)
    if data.is_images:
        max_length = max(len(label) for pair in label_pairs for label in pair)
        separator = "\n" if max_length > _MAX_INLINE_LABEL_LENGTH else " "
        captions = [
            f"{_LTR_MARK}{true}{separator}{_LTR_MARK}→ {predicted}\n{confidence:.0%}, row {row}"
            for row, (true, predicted), confidence in zip(
                rows, label_pairs, confidences, strict=True
            )
        ]
        draw_image_grid(figure, make_thumbnails(data[rows]), captions, _EXAMPLES_PER_ROW)
        return
    captions = [
        f"row {row}: {true} {_LTR_MARK}→ {predicted}"
        for row, (true, predicted) in zip(rows, label_pairs, strict=True)
    ]
    axes = figure.add_subplot(xlabel="Confidence in the wrong prediction (%)")
    axes.barh(captions, 100 * confidences, color=ORANGE)
    axes.set(xlim=(0, 100), ylim=(max(len(rows), _MIN_BAR_SLOTS) - 0.4, -0.6))


def _draw_confusion_matrix(
    axes: Axes, confusion: IntArray, error_counts: IntArray, labels: Array
) -> None:
    """Draw the rows and columns of the classes with the highest `error_counts`."""
    indices = np.sort(np.argsort(-error_counts, kind="stable")[:_MAX_CLASSES])
    counts, size = confusion[np.ix_(indices, indices)], len(indices)
    # The diagonal is masked, because its counts would dominate the colour scale.
    errors = np.ma.masked_where(np.eye(size, dtype=bool), counts)
    max_error_count = max(1, int(errors.filled(0).max()))
    axes.set_facecolor("#e8e8e8")
    axes.imshow(errors, cmap="Blues", vmin=0, vmax=max_error_count)
    font_size = 14 if size <= 5 else 9 if size <= 12 else 7
    for row, column in np.argwhere(counts):
        count = counts[row, column]
        is_dark = row != column and count > _WHITE_TEXT_FRACTION * max_error_count
        color = "white" if is_dark else "black"
        axes.text(column, row, str(count), ha="center", va="center", color=color, size=font_size)

    tick_labels = labels[indices].tolist()
    axes.set_yticks(range(size), tick_labels)
    axes.set_xticks(range(size), tick_labels)
    axis_character_count = 45 if size <= 18 else 120  # The figure grows beyond 18 classes.
    if size * (1 + max(map(len, tick_labels))) > axis_character_count:
        axes.set_xticklabels(tick_labels, rotation=45, ha="right", rotation_mode="anchor")
    subset = f", the {size} most confused of {len(labels):,} classes" if size < len(labels) else ""
    axes.set(
        xlabel="Predicted class",
        ylabel="True class",
        title=f"Confusion matrix{subset}\nGrey is right; darker blue is more mistakes",
    )
