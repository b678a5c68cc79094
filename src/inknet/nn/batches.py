"""Batches of preprocessed inputs: their row indices, and the kernel calls that load them."""

from math import prod

import numpy as np

from inknet._utils.typing import Array, IntArray
from inknet.kernels import transforms
from inknet.kernels.arrays import allocate_matrix, copy_to_matrix
from inknet.kernels.jit.runtime import STEP, KernelCall, Task
from inknet.kernels.jit.simd import LANES
from inknet.kernels.sparse import densify_rows
from inknet.nn.layers import compute_shapes
from inknet.nn.preprocessing import Preprocessor
from inknet.nn.sparse import SparseRows


def make_batch_indices(row_indices: Array, batch_size: int) -> IntArray:
    """Reshape `row_indices` to (step_count, batch_size), padding the last step with -1."""
    indices = np.full((-(-len(row_indices) // batch_size), batch_size), -1, np.int64)
    indices.reshape(-1)[: len(row_indices)] = row_indices
    return indices


class BatchLoader:
    """A buffer for one batch of inputs, and the kernel calls that fill it.

    Attributes
    ----------
    preprocessor : Preprocessor
    shape : tuple
        (height, width, channels) or (feature_count,).
    values : padded float32 array of shape (batch_size, feature_count)
        The inputs, without the preprocessor's `input_offset`.
    """

    def __init__(self, preprocessor: Preprocessor, batch_size: int) -> None:
        self.preprocessor = preprocessor
        self.shape = compute_shapes([], preprocessor.input_shape)[0]
        self.values = allocate_matrix(batch_size, prod(self.shape))
        shift, self._scale = copy_to_matrix(np.stack([preprocessor.shift, preprocessor.scale]))
        self._shift: Array = preprocessor.shift.copy() if preprocessor.needs_float64 else shift

    def make_load_call(
        self,
        samples: Array | SparseRows,
        batch_indices: IntArray,
        rows: slice,
        columns: slice = slice(None),
    ) -> KernelCall:
        """Return a call that shifts and scales each step's samples into `values[rows, columns]`.

        Parameters
        ----------
        samples : array of shape (sample_count, feature_count), from `to_kernel_rows`
            Or SparseRows, which are already encoded.
        batch_indices : integer array of shape (step_count, batch_size)
        rows, columns : slice
            The region of the batch that the call fills.
        """
        if isinstance(samples, SparseRows):
            out, first_column = self.values[rows, columns], columns.start or 0
            return densify_rows(STEP, batch_indices[:, rows], *samples.arrays, first_column, out)
        is_float64 = self.preprocessor.needs_float64
        return (transforms.load_rows_float64 if is_float64 else transforms.load_rows)(
            STEP,
            batch_indices[:, rows],
            samples[:, columns],
            self._shift[columns],
            self._scale[columns],
            self.values[rows, columns],
        )

    def make_deskew_calls(self, rows: slice) -> Task:
        """Return the calls that deskew `values[rows]` in place: none if deskewing is off."""
        if not self.preprocessor.deskew:
            return []
        height, width, channels = self.shape
        pixel_columns = copy_to_matrix(np.arange(width).repeat(channels)[None])[0]
        scratch = allocate_matrix(height, (width + 2 * height + 4) * channels + LANES)
        return [
            transforms.deskew_images(self.values[rows], height, channels, pixel_columns, scratch)
        ]
