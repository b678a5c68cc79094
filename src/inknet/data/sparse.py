"""SciPy sparse matrices that are too large to convert to arrays. SciPy is not imported."""

from dataclasses import replace
from typing import Any

import numpy as np

from inknet._utils.formatting import format_count, make_row_locator
from inknet._utils.typing import Array
from inknet.data.arrays import MAX_FLOAT32, to_label_array
from inknet.data.dataset import MAX_SAMPLES, Dataset, check_limit
from inknet.data.labels import clean_labels
from inknet.errors import InknetError

_MAX_DENSIFIED_VALUES = 2_000_000
_MIN_DENSIFIED_FRACTION = 0.05  # Of nonzero values; images have more.
_MAX_COLUMNS = 1 << 24


def is_sparse(samples: Any) -> bool:
    """Return True if `samples` is a SciPy sparse matrix or array."""
    return hasattr(samples, "tocsr")


def is_large_sparse(samples: Any) -> bool:
    """Return True if `samples` is a sparse matrix whose array would be out of proportion to it."""
    if not is_sparse(samples) or samples.ndim != 2:
        return False
    size = samples.shape[0] * samples.shape[1]
    return bool(size > _MAX_DENSIFIED_VALUES and samples.nnz < _MIN_DENSIFIED_FRACTION * size)


def to_csr(samples: Any, name: str) -> Any:
    """Return a sparse matrix as validated CSR with sorted, unique indices in each row."""
    check_limit(name, samples.shape[0], MAX_SAMPLES, "samples")
    check_limit(name, samples.shape[1], _MAX_COLUMNS, "values per sample")
    if samples.dtype.kind not in "buif":
        raise InknetError(f"Expected {name} to be real numbers, got dtype {samples.dtype}.")
    matrix = samples.tocsr()
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    if (is_too_large := abs(matrix.data) > np.float64(MAX_FLOAT32)).any():
        raise InknetError(
            f"{name} holds {matrix.data[is_too_large][0]}; expected a magnitude of at most "
            f"{MAX_FLOAT32:.1e}."
        )
    return matrix


class SparseDataset(Dataset):
    """A table whose `samples` are a CSR matrix. Only training and scoring take it."""

    def __post_init__(self) -> None:
        if self.labels is not None and len(self.labels) != len(self):
            raise InknetError(
                f"{self.name} has {format_count(len(self), 'sample')} but "
                f"{format_count(len(self.labels), 'label')}; expected one label for each sample."
            )

    def __len__(self) -> int:
        return int(self.samples.shape[0])

    def __getitem__(self, rows: int | slice | Array) -> Dataset:
        selection = np.array([rows]) if isinstance(rows, int | np.integer) else rows
        labels = None if self.labels is None else self.labels[selection]
        return replace(self, samples=self.samples[selection], labels=labels)


def load_sparse_dataset(source: Any, name: str = "the data") -> Dataset | None:
    """Return a SparseDataset if `source` is one, or is a large sparse matrix with labels."""
    if isinstance(source, SparseDataset):
        return source
    if not (isinstance(source, tuple) and len(source) == 2 and is_large_sparse(source[0])):
        return None
    labels = clean_labels(to_label_array(source[1], name), make_row_locator(name), False)
    return SparseDataset(to_csr(source[0], name), labels, source[0].shape[1:], name)
