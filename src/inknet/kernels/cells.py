"""Kernels for training with a target in each output cell.

step, batch_indices
    `batch_indices[step, row]` is the sample in each row of the batch, or -1 for none.
"""

from inknet._utils.typing import Array, FloatArray, IntArray
from inknet.kernels.jit.runtime import kernel
from inknet.kernels.jit.simd import load_scalar, store_scalar


@kernel
def gather_cell_labels(
    step: int, batch_indices: IntArray, labels: Array, class_count: int, out: IntArray
) -> None:
    """Copy the batch's rows of `labels`, (samples, cells), to `out`, (batch rows, cells).

    A label outside [0, class_count), and every label of an empty row, becomes -1.
    """
    for row in range(len(out)):
        sample = load_scalar(batch_indices, (step, row))
        for cell in range(out.shape[1]):
            label = int(load_scalar(labels, (max(sample, 0), cell)))
            store_scalar(
                out, (row, cell), label if sample >= 0 and 0 <= label < class_count else -1
            )


@kernel
def huber_loss(
    step: int,
    batch_indices: IntArray,
    targets: FloatArray,
    weight: float,
    outputs: FloatArray,
    gradient: FloatArray,
    loss: Array,
) -> None:
    """Compute the Huber loss with threshold 1, and its gradient.

    Parameters
    ----------
    targets : (samples, cells, values)
        NaN marks a value to ignore.
    weight
        Multiplies the loss.
    outputs : (batch rows, cells, values)
    gradient : like `outputs`
        Receives the gradient of the summed loss.
    loss : (1,) float64
        The summed loss is added to it.
    """
    total = 0.0
    for row in range(len(outputs)):
        sample = load_scalar(batch_indices, (step, row))
        for cell in range(outputs.shape[1]):
            for index in range(outputs.shape[2]):
                target, derivative = load_scalar(targets, (max(sample, 0), cell, index)), 0.0
                if sample >= 0 and target == target:
                    error = load_scalar(outputs, (row, cell, index)) - target
                    derivative = min(max(error, -1.0), 1.0)
                    total += derivative * (error - 0.5 * derivative)
                store_scalar(gradient, (row, cell, index), weight * derivative)
    loss[0] += weight * total
