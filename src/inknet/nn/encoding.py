"""The encoding of a table's numbers, categories and missing cells as sparse network inputs.

The piecewise-linear inputs follow Gorishniy et al., "On Embeddings for Numerical Features in
Tabular Deep Learning", 2022, and the smooth clipping Holzmüller et al., "Better by Default", 2024.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from inknet._utils.typing import Array, FloatArray, IntArray
from inknet.data.cells import parse_category
from inknet.data.dataset import Categories
from inknet.data.sparse import is_sparse
from inknet.errors import InknetError
from inknet.kernels import sparse as kernels
from inknet.kernels.jit.runtime import KernelCall
from inknet.nn.sparse import SparseRows

UNUSED = -1  # As an input index, or as the knot count of a column that has no inputs.
CATEGORY_INPUT = kernels.HAT_INPUT + 1
# The keys of the arrays in model files, each with its dtype. Never change a key.
ARRAY_DTYPES = {
    "knots": np.float64,
    "knot_counts": np.int64,
    "missing_counts": np.int64,
    "category_counts": np.int64,
}

_MAX_SORTED_ROWS, _MAX_SORTED_VALUES = 20_000, 2_000_000  # Quantiles are taken from a subsample.
_MIN_SORTED_ROWS = 1000
_WINSORIZED_FRACTION = 0.005  # At each end, so that outliers do not set a column's scale.
_NORMAL_DEVIATION_RATIO = 1.25  # Of the standard deviation to the mean absolute deviation.
_MIN_RELATIVE_SPREAD, _MIN_SPREAD = 1e-15, 1e-30
_BINS_PER_ROOT_ROW, _MAX_BINS = 0.15, 48
# In a wide table with few rows for each column, bins cost much time and mostly fit noise.
_BINNED_COLUMN_LIMITS, _ROWS_PER_BINNED_COLUMN = (50, 100), 50
MAX_COMPLETE_VOCABULARY = 100  # A larger one pools its rare categories with missing cells.
_MIN_CATEGORY_COUNT = 4
MAX_VOCABULARY = 250_000  # Inputs for one categorical column, or for a sparse matrix.
_MAX_COMPLETE_SPARSE_COLUMNS, _MIN_SPARSE_COLUMN_COUNT = 10_000, 2
_MISSING_PSEUDOCOUNT = 2


@dataclass(frozen=True, eq=False)
class TableEncoding:
    """The inputs that each column of a table has, in the order of the columns.

    A numeric column has its standard score z as `z / sqrt(1 + (z / 3)²)`; then an indicator of a
    missing cell, if it had any in training; and then the hat function of each knot, which is 1
    there and falls linearly to 0 at the adjacent knots. A categorical column has an indicator of a
    missing cell, and then one for each category. A missing cell sets only its indicator.

    Attributes
    ----------
    categories : each column's vocabulary (None if numeric), or None if all are numeric.
    knots : float64 array, those of all columns, increasing within each.
    knot_counts : integer array of shape (column_count,); UNUSED for a numeric column with no input.
    missing_counts : integer array of shape (column_count,), in the training data.
    category_counts : integer array, those of all vocabularies in the training data. A category
        with a count of 0 has no input, and is encoded as missing.
    """

    categories: Categories | None
    knots: Array
    knot_counts: IntArray
    missing_counts: IntArray
    category_counts: IntArray

    def __post_init__(self) -> None:
        for name, dtype in ARRAY_DTYPES.items():
            object.__setattr__(self, name, np.array(getattr(self, name), dtype, order="C"))
        counts, column_count = self.knot_counts, len(self.categories or self.knot_counts)
        if counts.shape != (column_count,) or (counts < UNUSED).any() or (counts == 1).any():
            raise InknetError(f"knot_counts must be -1, 0 or over 1 in each column, got {counts}.")
        for name, size in (
            ("knots", np.maximum(counts, 0).sum()),
            ("missing_counts", column_count),
            ("category_counts", self.vocabulary_sizes.sum()),
        ):
            if (shape := getattr(self, name).shape) != (size,):
                raise InknetError(f"{name} has shape {shape}; expected ({size},).")
        is_increasing = np.diff(self.knots, prepend=-np.inf) > 0
        is_increasing[_compute_starts(np.maximum(counts, 0))[counts > 0]] = True
        if not is_increasing.all() or counts[self.is_categorical].any():
            raise InknetError("knots must belong to numeric columns, and increase within each.")

    @cached_property
    def is_categorical(self) -> Array:
        """A mask of the columns."""
        if self.categories is None:
            return np.zeros(len(self.knot_counts), bool)
        return np.array([vocabulary is not None for vocabulary in self.categories])

    @cached_property
    def has_numeric_categories(self) -> bool:
        """Whether there are categories, and an array of numbers could hold them all as values."""
        texts = [text for vocabulary in self.categories or () for text in vocabulary or ()]
        return bool(texts) and None not in map(parse_category, texts)

    @cached_property
    def codes_by_category(self) -> list[dict[str, int] | None]:
        """Each column's index of its vocabulary, or None for a numeric column."""
        return [
            None if vocabulary is None else {text: code for code, text in enumerate(vocabulary)}
            for vocabulary in self.categories or ()
        ]

    @cached_property
    def vocabulary_sizes(self) -> IntArray:
        """The number of categories in each column."""
        if self.categories is None:
            return np.zeros(len(self.knot_counts), np.int64)
        return np.array([len(vocabulary or ()) for vocabulary in self.categories], np.int64)

    @cached_property
    def _group_sizes(self) -> IntArray:
        """Each column's number of linear, missing, hat and category inputs."""
        is_numeric, hats = ~self.is_categorical & (self.knot_counts >= 0), self.knot_counts.clip(0)
        has_missing = self.is_categorical | (is_numeric & (self.missing_counts > 0))
        columns = np.arange(len(hats)).repeat(self.vocabulary_sizes)
        categories = np.bincount(columns[self.category_counts > 0], minlength=len(hats))
        return np.stack([is_numeric, has_missing, hats, categories], axis=1, dtype=np.int64)

    @cached_property
    def input_offsets(self) -> IntArray:
        """The index of each column's first input, and then `input_count`."""
        return np.concatenate([[0], self._group_sizes.sum(axis=1).cumsum()])

    @property
    def input_count(self) -> int:
        return int(self.input_offsets[-1])

    @cached_property
    def layout(self) -> IntArray:
        """The table of input indices that the `encode_rows` kernel takes."""
        sizes = self._group_sizes
        starts = np.where(sizes, _compute_starts(sizes.ravel()).reshape(sizes.shape), UNUSED)
        knot_counts, vocabulary_sizes = sizes[:, kernels.HAT_INPUT], self.vocabulary_sizes
        first_items = np.where(
            self.is_categorical, _compute_starts(vocabulary_sizes), _compute_starts(knot_counts)
        )
        return np.column_stack([starts[:, :-1], first_items, knot_counts + vocabulary_sizes])

    @cached_property
    def input_groups(self) -> IntArray:
        """Each input's group: LINEAR_INPUT, MISSING_INPUT, HAT_INPUT or CATEGORY_INPUT."""
        groups: IntArray = np.indices(self._group_sizes.shape)[1]
        return groups.repeat(self._group_sizes.ravel())

    @cached_property
    def category_inputs(self) -> IntArray:
        """The input index of each category of all vocabularies."""
        inputs: IntArray = self.layout[:, kernels.MISSING_INPUT].repeat(self.vocabulary_sizes)
        inputs[self.category_counts > 0] = np.flatnonzero(self.input_groups == CATEGORY_INPUT)
        return inputs

    @cached_property
    def _max_row_size(self) -> int:
        return len(self.knot_counts) + 2 * int(np.count_nonzero(self.knot_counts > 0))

    def allocate_rows(self, row_count: int) -> SparseRows:
        """Return an uninitialized buffer for the inputs of any `row_count` rows."""
        size = row_count * self._max_row_size + 1
        indices, values = np.empty(size, np.int32), np.empty(size, np.float32)
        return SparseRows(np.zeros(row_count + 1, np.int64), indices, values, self.input_count)

    def bind_encoding(
        self, samples: Array, shift: Array, scale: FloatArray, out: SparseRows
    ) -> KernelCall:
        """Return the call that encodes dense `samples` into a result of `allocate_rows`."""
        tables = self.layout, self.knots, self.category_inputs
        return kernels.encode_rows(samples, shift, scale, *tables, *out.arrays)

    def encode_samples(self, samples: Any, shift: Array, scale: FloatArray) -> SparseRows:
        """Return the inputs for `samples`.

        Parameters
        ----------
        samples : array or CSR matrix of shape (sample_count, column_count)
            A CSR matrix needs an encoding from `fit_sparse_encoding`.
        shift, scale : arrays of shape (column_count,), which give the standard scores.
        """
        if not is_sparse(samples):
            rows = self.allocate_rows(len(samples))
            self.bind_encoding(samples, shift, scale, rows).run()
            return rows
        inputs = self.layout[samples.indices, kernels.LINEAR_INPUT]
        is_used = (inputs >= 0) & ~np.isnan(samples.data)
        scores = samples.data[is_used] * scale[samples.indices[is_used]].astype(np.float64)
        scores /= np.sqrt(1 + scores * scores * (1 / kernels.CLIP_LIMIT**2))
        offsets = np.concatenate([[0], is_used.cumsum()])[samples.indptr]
        return SparseRows(
            offsets, inputs[is_used].astype(np.int32), scores.astype(np.float32), self.input_count
        )

    def impute_missing_weights(self, weights: FloatArray) -> FloatArray:
        """Return first-layer weights in which a rarely missing category acts as the mean one.

        `weights` has shape (node_count, input_count). Training hardly moves those of an indicator
        that was seldom set, so they are replaced or blended.
        """
        weights = weights.copy()
        for column in np.flatnonzero(self.vocabulary_sizes).tolist():
            counts = self.get_items(self.category_counts, column)
            first, stop = self.input_offsets[column : column + 2]
            if counts.any():
                frequencies = (counts[counts > 0] / counts.sum()).astype(np.float32)
                mean = np.einsum("ij,j->i", weights[:, first + 1 : stop], frequencies)
                blend = _MISSING_PSEUDOCOUNT / (_MISSING_PSEUDOCOUNT + self.missing_counts[column])
                weights[:, first] += blend * (mean - weights[:, first])
        return weights

    def list_input_names(self, columns: Sequence[str]) -> list[str]:
        """Return a description of each input, such as "age", "age missing" or "sex=male"."""
        names = []
        for index, (name, sizes) in enumerate(zip(columns, self._group_sizes, strict=True)):
            names += [name] * sizes[0] + [f"{name} missing"] * sizes[1]
            if self.categories and (vocabulary := self.categories[index]) is not None:
                counts = self.get_items(self.category_counts, index)
                names += [f"{name}={vocabulary[code]}" for code in np.flatnonzero(counts)]
            else:
                names += [f"{name}≈{knot:.4g}" for knot in self.get_items(self.knots, index)]
        return names

    def get_items(self, items: Array, column: int) -> Array:
        """Return `column`'s slice of `knots`, or of an array with an element per category."""
        first, count = self.layout[column, kernels.FIRST_ITEM :]
        return items[first : first + count]


def _compute_starts(sizes: IntArray) -> IntArray:
    return sizes.cumsum() - sizes


def fit_encoding(
    samples: Array, row_indices: IntArray, categories: Categories | None, use_bins: bool, limit: int
) -> tuple[TableEncoding, Array, Array]:
    """Fit an encoding to a dense table.

    Parameters
    ----------
    samples : array of shape (sample_count, column_count), as in `Dataset`
    row_indices : integer array, the training rows
    categories : as in `Dataset`
    use_bins : whether numeric columns get knots, at their quantiles
    limit : the maximum number of a column's categories that get inputs

    Returns
    -------
    encoding : TableEncoding
    shift, scale : arrays of shape (column_count,). The shift is the median, so that a column's
        commonest value is often a zero input.
    """
    samples = samples if len(row_indices) == len(samples) else samples[row_indices]
    row_count, column_count = samples.shape
    vocabularies = categories or (None,) * column_count
    numeric = np.flatnonzero([vocabulary is None for vocabulary in vocabularies])
    missing_counts = np.zeros(column_count, np.int64)
    if samples.dtype.kind == "f" and np.isnan(samples.min()):
        missing_counts += np.isnan(samples).sum(axis=0)
    category_counts = [np.empty(0, np.int64)]
    for column, vocabulary in enumerate(vocabularies):
        if vocabulary is not None:
            category_counts.append(_count_categories(samples[:, column], len(vocabulary), limit))
            missing_counts[column] = row_count - category_counts[-1].sum()

    sorted_rows = min(_MAX_SORTED_ROWS, max(_MIN_SORTED_ROWS, _MAX_SORTED_VALUES // column_count))
    probe = samples
    if row_count > sorted_rows:  # At random, because a stride could match a period in the rows.
        probe = samples[np.random.default_rng(0).integers(row_count, size=sorted_rows)]
    columns = np.array(probe.T[numeric], np.float64, order="C")
    columns.sort(axis=1)
    shift, scale = np.zeros(column_count), np.ones(column_count)
    shift[numeric], spread = _compute_median_and_spread(columns)
    if len(constant := np.flatnonzero(spread == 0)):  # Rows outside the probe may still differ.
        values = samples[:, numeric[constant]]
        low, high = (extreme.reduce(values).astype(float) for extreme in (np.fmin, np.fmax))
        spread[constant] = np.nan_to_num(high - low)
    magnitude = abs(shift[numeric])
    is_varying = spread > np.maximum(_MIN_RELATIVE_SPREAD * magnitude, _MIN_SPREAD)
    scale[numeric] = 1 / np.where(is_varying, spread, np.maximum(1, magnitude))

    knots, knot_counts = [np.empty(0)], np.zeros(column_count, np.int64)
    bin_count = min(_MAX_BINS, int(_BINS_PER_ROOT_ROW * row_count**0.5))
    if use_bins:
        is_binned = (np.diff(columns, axis=1) > 0).sum(axis=1) > 1
        max_count = np.clip(row_count / _ROWS_PER_BINNED_COLUMN, *_BINNED_COLUMN_LIMITS)
        for index in np.flatnonzero(is_binned) if is_binned.sum() <= max_count else ():
            knots.append(_find_knots(columns[index], shift[numeric[index]], bin_count))
            knot_counts[numeric[index]] = len(knots[-1])
    arrays = np.concatenate(knots), knot_counts, missing_counts, np.concatenate(category_counts)
    return TableEncoding(categories, *arrays), shift, scale


def _count_categories(codes: Array, size: int, limit: int) -> IntArray:
    """Return each category's count, or 0 if it gets no input."""
    counts = np.bincount(codes[(codes >= 0) & (codes < size)].astype(np.int64), minlength=size)
    if size > MAX_COMPLETE_VOCABULARY:
        counts[counts < _MIN_CATEGORY_COUNT] = 0
    counts[np.argsort(-counts, kind="stable")[limit:]] = 0
    return counts


def _compute_median_and_spread(columns: Array) -> tuple[Array, Array]:
    """Return the median and a robust estimate of the deviation of each sorted row, NaN last."""
    is_present = ~np.isnan(columns)
    counts = np.maximum(is_present.sum(axis=1, keepdims=True), 1)
    margins = (counts * _WINSORIZED_FRACTION).astype(np.int64)
    low, median, high = (
        np.nan_to_num(np.take_along_axis(columns, index, axis=1))
        for index in (margins, counts // 2, counts - 1 - margins)
    )
    is_spread = low < high
    clipped = columns.clip(np.where(is_spread, low, -np.inf), np.where(is_spread, high, np.inf))
    mean_deviations = abs(clipped - median).sum(axis=1, where=is_present) / counts[:, 0]
    return median[:, 0], _NORMAL_DEVIATION_RATIO * mean_deviations


def _find_knots(sorted_values: Array, median: float, bin_count: int) -> Array:
    """Return the median and the quantiles of the other values, so that ties waste few bins."""
    others = sorted_values[(sorted_values < median) | (sorted_values > median)]
    indices = np.arange(bin_count + 1) * (len(others) - 1) // max(1, bin_count)
    knots = np.unique(np.append(others[indices], median))
    return knots if len(knots) > 2 else knots[:0]


def fit_sparse_encoding(samples: Any) -> tuple[TableEncoding, Array, Array]:
    """Fit an encoding that keeps the zeros of a CSR matrix. The results are `fit_encoding`'s."""
    column_count, values = samples.shape[1], np.nan_to_num(samples.data.astype(np.float64))
    counts = np.bincount(samples.indices, values != 0, column_count)
    squares = np.bincount(samples.indices, values * values, column_count)
    spread = np.sqrt(squares / np.maximum(counts, 1))
    is_used = np.ones(column_count, bool)
    if column_count > _MAX_COMPLETE_SPARSE_COLUMNS:
        ranking = np.argsort(-counts, kind="stable")
        used_count = np.count_nonzero(counts >= _MIN_SPARSE_COLUMN_COUNT)
        is_used[ranking[min(max(1, used_count), MAX_VOCABULARY) :]] = False
    zeros = np.zeros(column_count, np.int64)
    encoding = TableEncoding(None, np.empty(0), np.where(is_used, 0, UNUSED), zeros, zeros[:0])
    return encoding, np.zeros(column_count), 1 / np.where(spread > _MIN_SPREAD, spread, 1)
