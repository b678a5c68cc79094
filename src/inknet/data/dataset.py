"""The `Dataset` container, its size limits and its notebook display."""

import base64
import html
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inknet._utils.formatting import (
    format_count,
    format_html_table,
    format_list,
    format_shape,
    sanitize_text,
)
from inknet._utils.typing import Array, Shape
from inknet.errors import InknetError

type Categories = tuple[tuple[str, ...] | None, ...]  # One vocabulary per column; None if numeric.

# docs/data.md states the same limits.
MAX_SAMPLES = 20_000_000
MAX_FEATURES = 250_000
MAX_VALUES = 4_000_000_000
MAX_LINE_BYTES = 16 << 20
MAX_FILE_BYTES = 32 << 30

_SUMMARY_CLASS_COUNT = 64
_PREVIEW_COLUMN_COUNT = 8
_PREVIEW_ROW_COUNT = 5
_PREVIEW_IMAGE_COUNT = 20
_PREVIEW_CELL_LENGTH = 20
_PREVIEW_CAPTION_LENGTH = 12
_PREVIEW_IMAGE_SIZE = (128, 128)


def to_categories(vocabularies: Sequence[Sequence[object] | None] | None) -> Categories | None:
    """Convert each column's vocabulary, e.g. a list from JSON, to a tuple of strings."""
    if vocabularies is None:
        return None
    return tuple(None if item is None else tuple(map(str, item)) for item in vocabularies)


def check_limit(name: str, count: int, limit: int, unit: str) -> None:
    """Raise InknetError if source `name` has more than `limit` of `unit`."""
    if count > limit:
        raise InknetError(
            f"{name} has {count:,} {unit}, and the limit is {limit:,}. "
            "Use a subset; if it cannot be that large, it is damaged."
        )


def check_size(name: str, sample_count: int, feature_count: int) -> None:
    """Raise InknetError if a (sample_count, feature_count) matrix exceeds a limit."""
    check_limit(name, sample_count, MAX_SAMPLES, "samples")
    check_limit(name, feature_count, MAX_FEATURES, "values per sample")
    check_limit(name, sample_count * feature_count, MAX_VALUES, "values")


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Samples with their labels and metadata, as `load_data` returns them.

    Attributes
    ----------
    samples : ndarray of shape (sample_count, feature_count)
        C-contiguous; uint8 for 0-255 pixels, otherwise floating point. A categorical column
        holds indices into its vocabulary. NaN marks a missing cell or an unseen category.
    labels : ndarray of shape (sample_count,), or None
        A column vector of shape (sample_count, 1) is flattened.
    shape : (feature_count,), (height, width) or (height, width, channels)
    name : str
        The source's name in messages.
    columns : tuple of str, or None
        The feature names, if the source has any.
    glyphs : bool
        Whether the images went through a `prepare` function, such as the reader's.
    label_source : str or None
        Where the labels were found, e.g. "column 1".
    diagnostics : tuple of str
        How the source was interpreted, one phrase each.
    files : ndarray of shape (sample_count,), or None
        Each sample's image file.
    ids : ndarray of shape (sample_count,), or None
        The identifier column's cells, as written.
    id_column, label_column : str or None
        The headers of the identifier and label columns.
    ignored_columns : tuple of (str, str)
        The header or "column N", and the reason, for each column that is not a feature.
    categories : tuple or None
        Each column's vocabulary (None if numeric), or None if all are numeric.
    validation : Dataset or None
        The source's own validation split, on its training split.
    """

    samples: Array
    labels: Array | None
    shape: Shape
    name: str = "the data"
    columns: tuple[str, ...] | None = None
    glyphs: bool = False
    label_source: str | None = None
    diagnostics: tuple[str, ...] = ()
    files: Array | None = None
    ids: Array | None = None
    id_column: str | None = None
    label_column: str | None = None
    ignored_columns: tuple[tuple[str, str], ...] = ()
    categories: Categories | None = None
    validation: Dataset | None = None

    def __post_init__(self) -> None:
        samples, shape = np.asarray(self.samples), tuple(self.shape)
        feature_count = math.prod(shape)
        if not shape or samples.shape[1:] not in ((feature_count,), shape):
            raise InknetError(
                f"{self.name}: samples has shape {samples.shape}; expected (n_samples, "
                f"{feature_count}) for shape={shape}."
            )
        if samples.dtype.kind not in "buif":
            raise InknetError(f"{self.name}: samples has dtype {samples.dtype}; expected numbers.")
        if samples.ndim > 2:
            samples = samples.reshape(len(samples), feature_count)
        object.__setattr__(self, "samples", samples)
        object.__setattr__(self, "shape", shape)
        for field in ("labels", "files", "ids"):
            if (values := getattr(self, field)) is not None:
                values = np.asarray(values)
                if values.shape not in ((len(self),), (len(self), 1)):
                    raise InknetError(
                        f"{self.name}: {field} has shape {values.shape}; expected ({len(self)},), "
                        "one per sample."
                    )
                object.__setattr__(self, field, values[:, 0] if values.ndim == 2 else values)
        for field in ("columns", "categories"):
            if (values := getattr(self, field)) is not None and len(values) != feature_count:
                raise InknetError(
                    f"{self.name}: {field} has length {len(values):,}; expected {feature_count:,}, "
                    "one per feature."
                )

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, rows: int | slice | Array) -> Dataset:
        selection = np.array([rows]) if isinstance(rows, int | np.integer) else rows
        return replace(
            self,
            samples=np.ascontiguousarray(self.samples[selection]),
            labels=None if self.labels is None else self.labels[selection],
            files=None if self.files is None else self.files[selection],
            ids=None if self.ids is None else self.ids[selection],
        )

    @property
    def is_images(self) -> bool:
        """True if the samples are images, False if they are rows of a table."""
        return len(self.shape) > 1

    @cached_property
    def classes(self) -> Array:
        """The distinct labels, sorted."""
        return np.unique([] if self.labels is None else self.labels)

    @property
    def class_counts(self) -> dict[Any, int]:
        """The sample count of each class."""
        classes, counts = np.unique([] if self.labels is None else self.labels, return_counts=True)
        return dict(zip(classes.tolist(), counts.tolist(), strict=True))

    @property
    def value_range(self) -> tuple[float, float] | None:
        """The minimum and maximum of the numeric columns, or None if they have no values."""
        minima = maxima = self.samples
        if self.categories and len(self):
            is_numeric = [vocabulary is None for vocabulary in self.categories]
            minima = np.fmin.reduce(self.samples)[is_numeric]
            maxima = np.fmax.reduce(self.samples)[is_numeric]
        if not minima.size or math.isnan(minimum := np.fmin.reduce(minima, None).item()):
            return None
        return minimum, np.fmax.reduce(maxima, None).item()

    def require_labels(self) -> Array:
        """Return the labels, or raise InknetError if there are none."""
        if self.labels is None:
            raise InknetError(
                f"There are no labels in {self.name}. Select their column with `label` (--label), "
                "or use predict, which needs none."
            )
        if not len(self):
            raise InknetError(f"{self.name} has 0 samples; expected at least 1.")
        return self.labels

    def summary(self) -> dict[str, str]:
        """Return a description of the data, as printable text under one-word headings."""
        summary = {"Samples": f"{len(self):,}", "Shape": format_shape(self.shape)}
        if categorical_count := sum(item is not None for item in self.categories or ()):
            summary["Shape"] += f", {categorical_count:,} categorical"
        if value_range := self.value_range:
            summary["Range"] = "{:g} to {:g}".format(*value_range)
        if self.samples.dtype.kind == "f" and (counts := np.isnan(self.samples).sum(0)).any():
            column_count = format_count(int(np.count_nonzero(counts)), "column")
            summary["Missing"] = f"{format_count(int(counts.sum()), 'cell')} in {column_count}"
        label_column = self.label_column and format_list([self.label_column])
        label_source = self.label_source or label_column or "given"
        summary["Labels"] = "none" if self.labels is None else label_source
        if class_counts := self.class_counts:
            listed = list(class_counts.items())[:_SUMMARY_CLASS_COUNT]
            text = ", ".join(f"{sanitize_text(label)}: {count:,}" for label, count in listed)
            suffix = ", …" if len(class_counts) > len(listed) else ""
            summary["Classes"] = f"{len(class_counts):,} ({text}{suffix})"
        if self.ignored_columns:
            summary["Ignored"] = ", ".join(
                f"{sanitize_text(column)} ({reason})" for column, reason in self.ignored_columns
            )
        if self.validation is not None:
            summary["Held out"] = f"{format_count(len(self.validation), 'sample')} for validation"
        if self.diagnostics:
            summary["Read as"] = "; ".join(self.diagnostics)
        return summary

    def __repr__(self) -> str:
        classes = "no labels" if self.labels is None else format_count(len(self.classes), "class")
        size = f"{format_count(len(self), 'sample')} of {format_shape(self.shape)}"
        return f"<Dataset {self.name!r}: {size}, {classes}>"

    def _repr_html_(self) -> str:
        summary = format_html_table(self.summary().items(), caption=self.name, row_headers=True)
        if self.is_images:
            return summary + _format_thumbnails_html(self[:_PREVIEW_IMAGE_COUNT])
        header, *rows = format_record_rows(self[:_PREVIEW_ROW_COUNT])
        return summary + format_html_table(rows, header)


def make_thumbnails(data: Dataset) -> NDArray[np.uint8]:
    """Return the images stretched to 0-255: (n, height, width), or (n, height, width, 3)."""
    images = data.samples.reshape(len(data), *data.shape)
    if images.ndim == 4:
        images = images[..., :3] if images.shape[3] >= 3 else images[..., 0]
    low, high = float(images.min(initial=0)), float(images.max(initial=0))
    stretched = (images.astype(np.float64) - low) * (255 / (high - low or 1))
    return np.asarray(stretched.round(), np.uint8)


def format_record_rows(data: Dataset) -> list[list[str]]:
    """Return a header and one row of printable cells per sample, for a table's first columns."""

    def format_cell(index: int, value: float) -> str:
        if math.isnan(value):
            return ""
        vocabulary = data.categories[index] if data.categories else None
        return f"{value:.10g}" if vocabulary is None else vocabulary[int(value)]

    # float32 values are rounded through their shortest decimal form, so that 0.1 prints as 0.1.
    values = (data.samples[:, :_PREVIEW_COLUMN_COUNT] + 0).astype(str).astype(np.float64)
    column_count = values.shape[1]
    names = data.columns or [f"x{index + 1}" for index in range(column_count)]
    rows = [list(names[:column_count])]
    rows += [[format_cell(*item) for item in enumerate(sample)] for sample in values.tolist()]
    if column_count < data.samples.shape[1]:
        rows = [[*row, "…"] for row in rows]
    for header, cells in (data.label_column or "label", data.labels), (data.id_column, data.ids):
        if cells is not None:
            rows = [[cell, *row] for cell, row in zip([header or "", *cells], rows, strict=True)]
    return [[sanitize_text(cell, _PREVIEW_CELL_LENGTH) for cell in row] for row in rows]


def _format_thumbnails_html(data: Dataset) -> str:
    from PIL import Image

    figures = []
    for index, pixels in enumerate(make_thumbnails(data)):
        image, png = Image.fromarray(pixels), io.BytesIO()
        image.thumbnail(_PREVIEW_IMAGE_SIZE)
        image.save(png, "PNG")
        label = "" if data.labels is None else data.labels[index]
        caption = html.escape(sanitize_text(label, _PREVIEW_CAPTION_LENGTH))
        figures.append(
            '<figure style="display:inline-block;margin:2px;text-align:center">'
            f'<img alt="record {index}" style="height:56px;image-rendering:pixelated" '
            f'src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'
            f"<figcaption>{caption}</figcaption></figure>"
        )
    return f"<div>{''.join(figures)}</div>"
