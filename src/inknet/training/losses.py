"""The losses of mini-batch training, each bound to its targets."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from inknet._utils.typing import Array, FloatArray, IntArray
from inknet.errors import InknetError
from inknet.kernels.activations import cross_entropy
from inknet.kernels.arrays import copy_to_matrix
from inknet.kernels.cells import gather_cell_labels, huber_loss
from inknet.kernels.jit.runtime import STEP, Task
from inknet.kernels.sparse import scale_sample_rows
from inknet.nn.graph import ActivationBuffer


class Loss(Protocol):
    """A loss function with its targets, as `MinibatchTrainer` takes it."""

    def bind_calls(
        self, batch_indices: IntArray, output: ActivationBuffer, rows: slice, total: Array
    ) -> Task:
        """Return the calls that add a shard's loss to `total[0]` and write `output.gradient[rows]`.

        `batch_indices[step, rows]` holds each row's sample index, or -1 for an empty row, whose
        loss and gradient must be zero.
        """


@dataclass(frozen=True, eq=False)
class CrossEntropyLoss:
    """Softmax cross-entropy with one label for each sample.

    Attributes
    ----------
    labels : ndarray of shape (sample_count,)
        Class indices.
    class_weights : ndarray of shape (class_count,)
    smoothing : float
        The fraction of each target that is distributed as `prior`.
    prior : ndarray of shape (class_count,)
        The classes' frequencies. A uniform prior would inflate the probabilities of rare classes.
    sample_weights : ndarray of shape (sample_count,), or None
        They scale each sample's gradient, but not the reported loss.
    """

    labels: Array
    class_weights: FloatArray
    smoothing: float
    prior: Array
    sample_weights: FloatArray | None = None

    def bind_calls(
        self, batch_indices: IntArray, output: ActivationBuffer, rows: slice, total: Array
    ) -> Task:
        if len(output.shape) != 1:
            raise InknetError(
                f"The model's output has shape {output.shape}; expected one value for each class. "
                "Use train_cells for a fully convolutional model."
            )
        assert output.gradient is not None
        targets = self.labels, self.class_weights, float(self.smoothing)
        operands = copy_to_matrix(self.prior[None]), output.values[rows], output.gradient[rows]
        indices = batch_indices[:, rows]
        calls = [cross_entropy(STEP, indices, *targets, *operands, total)]
        if self.sample_weights is not None:
            calls.append(scale_sample_rows(STEP, indices, self.sample_weights, operands[-1]))
        return calls


@dataclass(frozen=True, eq=False)
class CellLoss:
    """The mean over a sample's cells of the cross-entropy, plus the values' Huber loss.

    Attributes
    ----------
    labels : ndarray of shape (sample_count, cell_count)
        Class indices, or -1 to ignore a cell.
    class_weights, smoothing, prior
        As in CrossEntropyLoss.
    values : ndarray of shape (sample_count, cell_count, value_count)
        The targets of the channels after the logits, or NaN to ignore one.
    value_weight : float
    """

    labels: Array
    class_weights: FloatArray
    smoothing: float
    prior: Array
    values: FloatArray
    value_weight: float

    def bind_calls(
        self, batch_indices: IntArray, output: ActivationBuffer, rows: slice, total: Array
    ) -> Task:
        assert output.gradient is not None
        indices = batch_indices[:, rows]
        class_count, cell_count = len(self.prior), output.pixel_count
        outputs, gradient = (output.view_pixels(x[rows]) for x in (output.values, output.gradient))
        cell_labels = np.zeros((len(outputs), cell_count), np.int64)
        calls = [gather_cell_labels(STEP, indices, self.labels, class_count, cell_labels)]
        # Each cell is a row for `cross_entropy`, whose "sample index" is the cell's label.
        classes, prior = np.arange(class_count, dtype=np.int64), copy_to_matrix(self.prior[None])
        class_weights = (self.class_weights / cell_count).astype(np.float32)
        targets = classes, class_weights, float(self.smoothing), prior
        for row in range(len(outputs)):
            operands = outputs[row, :, :class_count], gradient[row, :, :class_count]
            calls.append(cross_entropy(0, cell_labels[row : row + 1], *targets, *operands, total))
        if self.values.size:  # Last, because `cross_entropy` writes whole vectors.
            operands = outputs[..., class_count:], gradient[..., class_count:]
            weight = self.value_weight / cell_count
            calls.append(huber_loss(STEP, indices, self.values, weight, *operands, total))
        return calls
