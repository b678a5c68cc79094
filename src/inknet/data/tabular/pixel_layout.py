"""Labels beside pixels: which end of a row holds them, and layouts that would be misread."""

import math

import numpy as np

from inknet._utils.typing import Array
from inknet.data.pixels import MNIST_SHAPE, list_square_shapes
from inknet.data.tabular.table import MIN_PATTERN_ROWS, MIN_PIXEL_COUNT, Column
from inknet.errors import InknetError

_MAX_ONE_HOT_WIDTH = 100
_MIN_CORNER_ROWS = 5  # In fewer rows, a bright corner pixel stands out as much as a label.
_CLEAR_DISTANCE = 0.25  # Kolmogorov-Smirnov distances between a column and its neighbour.
_CERTAIN_DISTANCE = 0.5
_CENTERED_FRACTIONS = (0.8, 0.9)  # The maximum for the wrong end, and the minimum for the right.
_DIGIT_MARGIN, _GARMENT_MARGIN = 8, 2  # Blank pixels per axis in MNIST and Fashion-MNIST.


def check_not_one_hot(columns: list[Column], label: Column | None) -> None:
    """Raise InknetError if `label` ends a one-hot block, whose other columns would reveal it.

    With no label, check for the block that follows a square number of pixels.
    """
    table = columns[0].table
    if table.row_count < MIN_PATTERN_ROWS or (label is None and (table.is_named or table.is_array)):
        return
    for inward in (columns[:_MAX_ONE_HOT_WIDTH], columns[: -_MAX_ONE_HOT_WIDTH - 1 : -1]):
        if label not in (None, inward[0]) or inward[0].distinct_count > 2:
            continue
        rows = table.sample_rows(inward)
        is_binary = np.logical_and.accumulate(((rows == 0) | (rows == 1)).all(axis=0))
        widths = np.flatnonzero(is_binary & (rows.cumsum(axis=1) == 1).all(axis=0)) + 1
        # Two complementary columns can be a feature that predicts the label perfectly.
        min_width = 2 if not table.is_named else 3
        for width in widths.tolist() if len(widths) and widths[0] >= min_width else ():
            if label or list_square_shapes(len(columns) - width):
                numbers = sorted(column.index + 1 for column in inward[:width])
                raise InknetError(
                    f"{table.name}: columns {numbers[0]} to {numbers[-1]} look like one-hot "
                    "labels; expected the labels in one column. If they are features, select "
                    "another column with --label, or use --label none."
                )


def find_label_end(columns: list[Column]) -> list[Column]:
    """Return the end that is the label, or both in doubt, given one column more than the pixels."""
    first, last, table = columns[0], columns[-1], columns[0].table
    # A corner pixel is distributed like its neighbour, and a label is not.
    distances = {first: _compute_distance(first, columns[1])}
    distances[last] = _compute_distance(last, columns[-2])
    nearer, farther = sorted(distances, key=distances.__getitem__)
    margin = distances[farther] - distances[nearer]
    discrete = [column for column in (first, last) if column.is_discrete]
    if not discrete or (discrete == [nearer] and margin >= _CERTAIN_DISTANCE):
        raise InknetError(
            f"{table.name} has one column more than its pixels, but {farther.title} has fractions; "
            "expected integer or text labels. If they were scaled with the pixels, save them "
            "unscaled; or select their column with --label."
        )
    if len(discrete) == 1:
        return discrete
    with_text = [column for column in discrete if len(column.non_numeric_rows)]
    if table.row_count < _MIN_CORNER_ROWS and (columns[1].numbers != columns[-2].numbers).any():
        is_first = farther is first and margin >= _CLEAR_DISTANCE and first.numbers.any()
        return (
            [first] if is_first or _find_by_centering(columns) == [first] else with_text or discrete
        )
    if margin >= _CLEAR_DISTANCE:
        return [farther]
    if ends := with_text or _find_by_centering(columns):  # Labels may all be 0, like blank pixels.
        return ends
    if columns[1].distinct_count == columns[-2].distinct_count == 1:
        if distances[nearer] == 0 < margin:
            return [farther]
        if np.ptp(table.sample_rows(columns)) == 0:  # Either end gives the same blank images.
            return [first]
    return discrete


def check_pixel_count(columns: list[Column]) -> None:
    """Raise InknetError for a label and one pixel too few, which has the width of pixels alone."""
    if columns[0].table.row_count < _MIN_CORNER_ROWS or len(columns) < MIN_PIXEL_COUNT:
        return
    for end, neighbour, inner in (columns[:3], columns[:-4:-1]):
        is_blank = neighbour.distinct_count == 1 and _compute_distance(neighbour, inner) == 0
        if is_blank and _compute_distance(end, neighbour) > _CERTAIN_DISTANCE and end.can_be_label:
            raise InknetError(
                f"{end.table.name}: {end.title} looks like labels, which leaves "
                f"{len(columns) - 1} pixels; expected {len(columns)}. Restore the missing column, "
                "or use --label none if all are pixels."
            )


def _compute_distance(left: Column, right: Column) -> float:
    """Return the Kolmogorov-Smirnov distance between two columns, from 0 to 1."""
    # Rounding makes a level that was read as text equal to the same level read as a byte.
    samples = [np.sort(column.numbers.astype(np.float64).round(2)) for column in (left, right)]
    ranks = [np.searchsorted(sample, np.union1d(*samples), "right") for sample in samples]
    return float(np.abs(ranks[0] - ranks[1]).max() / len(samples[0]))


def _find_by_centering(columns: list[Column]) -> list[Column]:
    """Return the end whose removal leaves 28×28 images centered. The other shifts them by 1."""
    rows = columns[0].table.sample_rows(columns)
    if len(columns) - 1 != math.prod(MNIST_SHAPE):
        return []
    fractions = [_compute_centered_fraction(pixels) for pixels in (rows[:, 1:], rows[:, :-1])]
    if min(fractions) > _CENTERED_FRACTIONS[0] or max(fractions) < _CENTERED_FRACTIONS[1]:
        return []
    return [columns[0 if fractions[0] > fractions[1] else -1]]


def _compute_centered_fraction(rows: Array) -> float:
    """Return the fraction of non-blank images that are centered as in MNIST or Fashion-MNIST."""
    is_light = np.median(rows[:, [0, 1, -2, -1]]) == rows.max()
    images = (rows.max() - rows if is_light else rows - rows.min()).reshape(-1, *MNIST_SHAPE)
    images = images[images.any(axis=(1, 2))]
    column_sums, row_sums = images.sum(axis=1), images.sum(axis=2)
    left, right, top, bottom = (
        (sums[:, ::step] > 0).argmax(axis=1) for sums in (column_sums, row_sums) for step in (1, -1)
    )
    margins, side = np.minimum(left + right, top + bottom), MNIST_SHAPE[1]
    # A digit is centered by its centroid, and a garment by its bounding box.
    centroids = column_sums @ np.arange(side) / column_sums.sum(axis=1)
    is_digit = (margins >= _DIGIT_MARGIN) & (np.rint(centroids) == side // 2)
    is_garment = (margins <= _GARMENT_MARGIN) & np.isin(left - right, (0, 1))
    return float((is_digit | is_garment).sum() / max(len(images), 1))
