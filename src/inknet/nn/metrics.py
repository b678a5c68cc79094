"""Classification metrics."""

from math import nan
from typing import Any, TypedDict

import numpy as np

from inknet._utils.formatting import Markup, format_html_table
from inknet._utils.typing import Array, IntArray

_MAX_HTML_CLASSES = 40  # A wider confusion matrix is unreadable.
_MAX_CELL_OPACITY = 0.7
_MIN_PROBABILITY = 1e-15  # Bounds the loss of a probability that underflowed to zero.


def compute_log_losses(probabilities: Array, y_true: IntArray) -> Array:
    """Return each sample's log loss, for (sample_count, class_count) probabilities."""
    likelihoods = probabilities[np.arange(len(y_true)), y_true].astype(np.float64)
    return np.asarray(-np.log(np.maximum(likelihoods, _MIN_PROBABILITY)))


class Metrics(TypedDict):
    """A score's summary, as stored in model files and printed as JSON."""

    accuracy: float
    log_loss: float
    balanced_accuracy: float
    majority_fraction: float


class Score(float):
    """A model's accuracy, as a float, with the predictions that it summarizes.

    Attributes
    ----------
    classes : array of shape (class_count,)
    y_true, y_pred : integer arrays of shape (sample_count,)
        Indices into `classes`.
    log_loss : float
        Mean negative natural logarithm of the true class's probability; NaN if not given.
    """

    classes: Array
    y_true: IntArray
    y_pred: IntArray
    log_loss: float

    def __new__(
        cls, classes: Array, y_true: IntArray, y_pred: IntArray, log_loss: float = nan
    ) -> Score:
        score = super().__new__(cls, np.mean(y_true == y_pred))
        score.classes, score.y_true, score.y_pred = classes, y_true, y_pred
        score.log_loss = log_loss
        return score

    def __reduce__(self) -> tuple[Any, ...]:
        return Score, (self.classes, self.y_true, self.y_pred, self.log_loss)

    @classmethod
    def from_probabilities(cls, classes: Array, y_true: IntArray, probabilities: Array) -> Score:
        """Score `probabilities`, of shape (sample_count, class_count), against `y_true`."""
        log_loss = float(compute_log_losses(probabilities, y_true).mean())
        return cls(classes, y_true, probabilities.argmax(axis=1), log_loss)

    @property
    def accuracy(self) -> float:
        """The fraction of samples predicted correctly."""
        return float(self)

    @property
    def balanced_accuracy(self) -> float:
        """The mean of `per_class`."""
        return float(np.mean(list(self.per_class.values())))

    @property
    def majority_fraction(self) -> float:
        """The accuracy of always predicting the data's commonest class."""
        return float(np.bincount(self.y_true).max() / len(self.y_true))

    @property
    def confusion(self) -> IntArray:
        """Counts, with a row for each true class and a column for each predicted class."""
        size = len(self.classes)
        return np.bincount(self.y_true * size + self.y_pred, minlength=size**2).reshape(size, size)

    @property
    def per_class(self) -> dict[Any, float]:
        """The recall of each class that occurs in the data."""
        totals = np.bincount(self.y_true)
        correct = np.bincount(self.y_true, self.y_true == self.y_pred)
        return {
            self.classes[index].item(): float(correct[index] / totals[index])
            for index in np.flatnonzero(totals)
        }

    def to_metrics(self) -> Metrics:
        """Return the summary metrics as a dictionary."""
        return {
            "accuracy": self.accuracy,
            "log_loss": self.log_loss,
            "balanced_accuracy": self.balanced_accuracy,
            "majority_fraction": self.majority_fraction,
        }

    def _repr_html_(self) -> str:
        caption = f"{self:.2%} of {len(self.y_true):,} correct."
        recalls = self.per_class
        if len(self.classes) <= _MAX_HTML_CLASSES:
            caption += " Columns are predictions; darker blue is more errors."
            labels = self.classes.tolist()
            cells = dict(zip(labels, _format_confusion_cells(self.confusion), strict=True))
        else:
            labels, cells = [], {}
            recalls = dict(sorted(recalls.items(), key=lambda item: item[1])[:_MAX_HTML_CLASSES])
            caption += f" The {len(recalls)} classes with the lowest scores."
        rows = (
            [str(label), f"{recall:.1%}", _format_bar(recall), *cells.get(label, [])]
            for label, recall in recalls.items()
        )
        header = ["class", "score", "", *map(str, labels)]
        return format_html_table(rows, header, caption=caption, row_headers=True)


def _format_bar(recall: float) -> Markup:
    return Markup(
        f'<svg role="img" aria-label="{recall:.1%} correct" width="100" height="12">'
        '<rect width="100" height="12" fill="#E69F00"/>'
        f'<rect width="{100 * recall:.1f}" height="12" fill="#0072B2"/></svg>'
    )


def _format_confusion_cells(confusion: IntArray) -> list[list[Markup]]:
    """Return a heat map of the errors. The diagonal would dominate, so it is not shaded."""
    errors = confusion - np.diag(confusion.diagonal())
    opacities = _MAX_CELL_OPACITY * errors / errors.max(initial=1)
    return [
        [
            Markup(f'<div style="background:rgba(0,114,178,{opacity:.2f})">{count or ""}</div>')
            for count, opacity in zip(*row, strict=True)
        ]
        for row in zip(confusion, opacities, strict=True)
    ]
