"""The transform from a model's samples to its network's inputs, and how it is fitted."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, Literal

import numpy as np

from inknet._utils.typing import Array, FloatArray, IntArray, Shape
from inknet.data.arrays import MAX_FLOAT32
from inknet.data.sparse import is_sparse
from inknet.errors import InknetError, check_integer
from inknet.imaging.pixel_scale import (
    BOOK_INPUT_OFFSET,
    BOOK_OFFSET_TOLERANCE,
    MAX_OVERSHOOT,
    MIN_BYTE_PEAK,
    compute_bright_fraction,
    detect_pixel_scale,
    is_book_range,
    is_byte_range,
    is_unit_range,
)
from inknet.kernels.arrays import split_into_chunks
from inknet.nn.encoding import TableEncoding
from inknet.nn.sparse import SparseRows

type Background = Literal["dark", "light"]

MAX_STROKE_FRACTION = 0.25  # Of all pixels: 0.13 in MNIST, and 0.31 in Fashion-MNIST.
MAX_DARK_LEVEL = 0.3  # Mean of a dark background's corner pixels, on a scale of 0 to 1.
_MAX_CENTROID_DEVIATION = 0.02  # Of the image's side: 0.01 in MNIST.
_MIN_NEGATIVE_BYTE_PEAK = 5  # Negative pixels with a lower peak are standardized, not 0-255.
_MAX_FLOAT32_OFFSET = 100  # |shift * scale| up to which float32 centring is accurate to 1e-5.
_SCALE_DEVIATIONS = 3  # For images with negative values, so many standard deviations map to 1.
_MIN_SPREAD = 1e-30
_ROUNDING_SPREAD = {np.float32: 1e-7, np.float64: 1e-15}  # Relative to the column's magnitude.
_MIN_FLOAT32_SQUARES = 1e-20  # A smaller sum of squares may have underflowed.
_PROBE_ROWS, _CENTROID_PROBE_ROWS = 500, 100
_MAX_CHUNK_ROWS, _CHUNK_VALUES = 1000, 100_000


@dataclass(frozen=True, eq=False)
class Preprocessor:
    """Computes `input = deskew((sample - shift) * scale) + input_offset`.

    Attributes
    ----------
    shape : tuple
        Of one sample.
    shift : float64 array of shape (feature_count,)
    scale : float32 array of shape (feature_count,)
    input_offset : float
        The input for a blank pixel: 0.01 for the book's network, and otherwise 0.
    pixel_range : (low, high) or None
        The training images' scale, to which `convert_pixels` converts. With None, samples are
        taken exactly as given.
    deskew : bool
        Whether the slant of images is removed.
    background : "dark", "light" or None
        Set if all training images were strokes on such a background.
    is_centered : bool
        Whether those strokes were centred by mass, as in MNIST.
    has_faint_images : bool
        Whether the training data had images that look like 0-1 pixels, but are not.
    encoding : TableEncoding or None
        If set, it turns the shifted and scaled cells of a table into the inputs.
    fill_values : array of shape (feature_count,), or None
        What replaces the missing cells of a table that has no `encoding`. With None, a missing
        cell is an error.
    """

    shape: Shape
    shift: Array
    scale: FloatArray
    input_offset: float = 0.0
    pixel_range: tuple[float, float] | None = None
    deskew: bool = False
    background: Background | None = None
    is_centered: bool = True
    has_faint_images: bool = False
    encoding: TableEncoding | None = None
    fill_values: Array | None = None

    def __post_init__(self) -> None:
        check_integer("len(shape)", len(self.shape), maximum=3)
        for size in self.shape:
            check_integer("Each size in shape", size)
        for name, dtype in (
            ("shift", np.float64),
            ("scale", np.float32),
            ("fill_values", np.float64),
        ):
            if name == "fill_values" and self.fill_values is None:
                continue
            array = copy_read_only(getattr(self, name), dtype)
            if array.shape != (prod(self.shape),):
                raise InknetError(
                    f"{name} has shape {array.shape}; expected {(prod(self.shape),)}."
                )
            object.__setattr__(self, name, array)
        if self.encoding and (self.encoding.knot_counts.shape != self.shape or self.input_offset):
            raise InknetError(
                f"encoding has {len(self.encoding.knot_counts):,} columns; expected shape "
                f"{self.shape} and no input_offset, got {self.input_offset}."
            )
        if self.deskew and len(self.shape) == 1:
            raise InknetError(f"Deskewing needs an image shape, got shape {self.shape}.")
        if self.pixel_range is not None and not (
            len(self.shape) > 1 and -np.inf < self.pixel_range[0] < self.pixel_range[1] < np.inf
        ):
            raise InknetError(
                f"pixel_range must be a finite, increasing pair for an image shape, got "
                f"{self.pixel_range} for shape {self.shape}."
            )
        if self.background not in ("dark", "light", None):
            raise InknetError(f"background must be dark, light or None, got {self.background!r}.")

    @classmethod
    def make_identity(cls, feature_count: int, input_offset: float = 0.0) -> Preprocessor:
        """Return a preprocessor whose inputs equal the samples.

        An `input_offset` equal to the samples' commonest value makes the kernels' inputs sparse.
        """
        shift = np.full(feature_count, input_offset)
        return cls((feature_count,), shift, np.ones(feature_count, np.float32), input_offset)

    @classmethod
    def from_pixel_range(
        cls,
        shape: Shape,
        low: float,
        high: float,
        input_offset: float,
        deskew: bool = False,
        inverted: bool = False,
        background: Background | None = None,
    ) -> Preprocessor:
        """Return a preprocessor that maps `low` to `input_offset` and `high` to 1.

        If `inverted`, `low` and `high` swap roles. The other parameters are as the attributes.
        """
        blank, stroke = (high, low) if inverted else (low, high)
        shift = np.full(prod(shape), blank)
        scale = np.full(prod(shape), (1 - input_offset) / (stroke - blank), np.float32)
        return cls(shape, shift, scale, input_offset, (low, high), deskew, background)

    @classmethod
    def fit(
        cls,
        samples: Array,
        row_indices: IntArray,
        shape: Shape,
        input_offset: float,
        deskew: bool,
        detect_scale: bool = True,
    ) -> Preprocessor:
        """Fit a preprocessor to training data.

        All pixels of an image share one scale. Each column of a table is standardized or, with
        an `input_offset`, scaled to the book's range.

        Parameters
        ----------
        samples : array of shape (sample_count, feature_count)
        row_indices : integer array
            The training rows, from which a table's statistics are computed.
        shape, input_offset, deskew
            As the attributes.
        detect_scale : bool
            If false, images are scaled by their statistics alone, and later samples are never
            converted or rejected for their scale or polarity.
        """
        if len(shape) > 1:
            fit_images = _fit_pixels if detect_scale else _fit_unscaled_images
            return fit_images(samples, shape, input_offset, deskew)
        compute_statistics = _compute_min_and_range if input_offset else _compute_mean_and_std
        shift, spread = compute_statistics(samples, row_indices)
        if not np.isfinite(spread).all():
            check_finite(samples)
        precision = np.result_type(samples, np.float32).type
        is_varying = spread > np.maximum(_ROUNDING_SPREAD[precision] * abs(shift), _MIN_SPREAD)
        scale = (1 - input_offset) / np.where(is_varying, spread, np.maximum(1, abs(shift)))
        means = _compute_mean_and_std(samples, row_indices)[0] if input_offset else shift
        return cls(shape, shift, scale.astype(np.float32), input_offset, fill_values=means)

    @property
    def input_shape(self) -> Shape:
        """The shape of the network's input."""
        return (self.encoding.input_count,) if self.encoding else self.shape

    @cached_property
    def keeps_zeros(self) -> bool:
        """Whether `encoding` has one input per column at most, which is zero for a zero."""
        encoding = self.encoding
        if encoding is None or encoding.categories or len(encoding.knots):
            return False
        return not (self.shift.any() or encoding.missing_counts.any())

    def encode_samples(self, samples: Any) -> SparseRows:
        """Return the inputs that `encoding` gives for a result of `to_kernel_rows`."""
        assert self.encoding is not None
        if is_sparse(samples) and not self.keeps_zeros:
            samples = to_kernel_rows(samples.toarray(), needs_float64=True)
        return self.encoding.encode_samples(samples, self.shift, self.scale)

    def fill_missing(self, samples: Array) -> Array:
        """Return `samples` with any NaN replaced by `fill_values`, if there are some."""
        if self.fill_values is None or not samples.size or not np.isnan(samples.min()):
            return samples
        return np.where(np.isnan(samples), self.fill_values, samples)

    @property
    def is_inverted(self) -> bool:
        """Whether bright pixels map to zero."""
        return bool(self.scale[0] < 0)

    @cached_property
    def needs_float64(self) -> bool:
        """Whether subtracting `shift` in float32 would lose digits, as it does for timestamps."""
        return bool(abs(self.shift * self.scale).max() > _MAX_FLOAT32_OFFSET)

    def is_on_scale(self, low: Any, high: Any) -> Any:
        """Return True if an image with this minimum and maximum is on the training scale.

        `low` and `high` are floats, or arrays with one element for each image.
        """
        assert self.pixel_range is not None
        black, white = self.pixel_range
        span = white - black
        is_in_range = is_unit_range((low - black) / span, (high - black) / span)
        if (black, white) == (0, 1):
            return is_in_range & (abs(low - BOOK_INPUT_OFFSET) >= BOOK_OFFSET_TOLERANCE)
        if black != 0 or white <= MIN_BYTE_PEAK or self.has_faint_images:
            return is_in_range
        # On a scale this wide, 0-1 and standardized pixels are within range too.
        is_blank = (low == 0) & (high == 0)
        is_faint = (low >= 0) & (high >= 1 + MAX_OVERSHOOT)
        return is_in_range & ((high > _MIN_NEGATIVE_BYTE_PEAK) | is_faint | is_blank)

    def is_background_value(self, pixels: Any) -> Any:
        """Return True, elementwise, for pixels in `background`'s half of the scale."""
        assert self.pixel_range is not None
        midpoint = (self.pixel_range[0] + self.pixel_range[1]) / 2
        return pixels >= midpoint if self.background == "light" else pixels <= midpoint

    def convert_pixels(self, samples: Array, row_numbers: IntArray | range | None = None) -> Array:
        """Convert each image, independently of the others, to the training scale and polarity.

        Parameters
        ----------
        samples : finite array of shape (sample_count, feature_count)
        row_numbers : integer array of shape (sample_count,), optional
            What error messages call each row.

        Returns
        -------
        array of the same shape
            `samples` itself if no image needs converting.
        """
        if self.pixel_range is None or not len(samples):
            return samples
        converted = self._convert_scale(samples, row_numbers)
        return self._convert_polarity(converted) if self.background else converted

    def _convert_scale(self, samples: Array, row_numbers: IntArray | range | None) -> Array:
        assert self.pixel_range is not None
        black, white = self.pixel_range
        low: Any = samples.min(axis=1, keepdims=True).astype(float)
        high: Any = samples.max(axis=1, keepdims=True).astype(float)
        if len(samples) == 1:  # The arithmetic below is much faster on floats.
            low, high = low.item(), high.item()
        is_on_scale = self.is_on_scale(low, high)
        if np.all(is_on_scale):
            return samples
        is_bytes = is_byte_range(low, high)
        is_known = is_on_scale | is_bytes | is_unit_range(low, high)
        if not np.all(is_known):
            row = int(np.argmin(is_known))
            raise InknetError(
                f"The pixels of sample {row if row_numbers is None else row_numbers[row]} run "
                f"from {samples[row].min():g} to {samples[row].max():g}, but the model was trained "
                f"on {black:g} to {white:g}. Scale them as its training data was."
            )
        source_black = BOOK_INPUT_OFFSET * is_book_range(low, high)
        gain = (white - black) / (np.where(is_bytes, 255, 1) - source_black)
        offset = np.where(is_on_scale, 0, black - source_black * gain).astype(np.float32)
        gain = np.where(is_on_scale, 1, gain).astype(np.float32)
        converted: Array = np.multiply(samples, gain, dtype=np.float32)
        if offset.any():
            converted += offset
        return converted

    def _convert_polarity(self, samples: Array) -> Array:
        """Invert the images whose corners, and most other pixels, have the stroke's brightness."""
        assert self.pixel_range is not None
        rows = np.flatnonzero(~self.is_background_value(samples[:, 0]))
        if len(rows):
            is_background = self.is_background_value(samples[rows])
            has_stroke_corners = ~_get_corners(is_background, self.shape).any(axis=1)
            rows = rows[has_stroke_corners & (is_background.mean(axis=1) < 0.5)]
        if not len(rows):
            return samples
        blank, stroke = self.pixel_range[:: -1 if self.background == "light" else 1]
        images = samples[rows].astype(np.float32)
        background_level = np.median(_get_corners(images, self.shape), axis=1, keepdims=True)
        # The image's own background maps to blank, so gray paper does not become a haze.
        strength = np.maximum((images - background_level) / (blank - background_level), 0)
        converted = samples.astype(np.float32)
        converted[rows] = blank + strength * (stroke - blank)
        return converted


def copy_read_only(values: Any, dtype: Any = None) -> Array:
    """Return a C-contiguous copy of `values` that cannot be written to."""
    array = np.array(values, dtype, order="C")
    array.flags.writeable = False
    return array


def check_finite(samples: Array, allow_nan: bool = False) -> None:
    """Raise InknetError, naming the row and column, unless all samples are finite in float32."""
    # `to_csr` checks a sparse matrix.
    if samples.dtype.kind != "f" or not samples.size or is_sparse(samples):
        return
    limit = np.float64(MAX_FLOAT32)
    minimum, maximum = (np.fmin, np.fmax) if allow_nan else (np.minimum, np.maximum)
    if max(-minimum.reduce(samples, None), maximum.reduce(samples, None)) <= limit:
        return
    is_invalid = abs(samples) > limit if allow_nan else ~(abs(samples) <= limit)
    if not is_invalid.any():
        return
    row, column = np.unravel_index(is_invalid.argmax(), samples.shape)
    value = samples[row, column]
    if np.isnan(value):
        raise InknetError(
            f"Sample {row} holds NaN in feature {column + 1}; expected a number. Fill in missing "
            "values or drop their rows."
        )
    raise InknetError(
        f"Sample {row} holds {value:g} in feature {column + 1}; expected a magnitude of at most "
        f"{limit:.1e}."
    )


def _take_probe(samples: Array, max_rows: int) -> Array:
    """Return a view of at most `max_rows` evenly spaced rows."""
    return samples[:: -(-len(samples) // max_rows)]


def _get_corners(samples: Array, shape: Shape) -> Array:
    """Return every channel of each image's corner pixels, one row for each image."""
    height, width = shape[:2]
    indices = np.arange(prod(shape)).reshape(shape)[np.ix_([0, height - 1], [0, width - 1])]
    return samples[:, indices.ravel()]


def _fit_pixels(samples: Array, shape: Shape, input_offset: float, deskew: bool) -> Preprocessor:
    pixel_scale = detect_pixel_scale(samples)
    low, high = pixel_scale.low, pixel_scale.high
    bright_fraction = compute_bright_fraction(samples, (low, high))
    # Deskewing, augmentation and padding all assume that zero is the background.
    inverted = not input_offset and bright_fraction > 0.5
    probe = _take_probe(samples, _PROBE_ROWS)
    peaks = probe.max(axis=1)
    has_faint_images = high > MIN_BYTE_PEAK and ((peaks > 0) & (peaks < 1 + MAX_OVERSHOOT)).any()
    background = _detect_background(samples, shape, (low, high), bright_fraction)
    return replace(
        Preprocessor.from_pixel_range(shape, low, high, input_offset, deskew, inverted, background),
        is_centered=background == "dark" and _is_centered(samples, shape, low),
        has_faint_images=bool(has_faint_images),
    )


def _fit_unscaled_images(
    samples: Array, shape: Shape, input_offset: float, deskew: bool
) -> Preprocessor:
    check_finite(samples)
    low, high = float(samples.min()), float(samples.max())
    inverted = low >= 0 and not input_offset and compute_bright_fraction(samples, (low, high)) > 0.5
    if low < 0:  # Centred features: their extremes may be outliers, so use the deviation.
        std = float(_take_probe(samples, _PROBE_ROWS).std(dtype=float))
        low, high = 0.0, _SCALE_DEVIATIONS * std
    high = high if high > low else low + max(1.0, low)
    scaled = Preprocessor.from_pixel_range(shape, low, high, input_offset, deskew, inverted)
    return replace(scaled, pixel_range=None)


def _detect_background(
    samples: Array, shape: Shape, pixel_range: tuple[float, float], bright_fraction: float
) -> Background | None:
    if MAX_STROKE_FRACTION < bright_fraction < 1 - MAX_STROKE_FRACTION:
        return None
    low, high = pixel_range
    corners = _get_corners(samples, shape).astype(np.float32)
    levels = (np.einsum("ij->i", corners) / corners.shape[1] - low) / (high - low)
    if bright_fraction <= MAX_STROKE_FRACTION:
        return "dark" if levels.max() <= MAX_DARK_LEVEL else None
    return "light" if levels.min() > 0.5 else None


def _is_centered(samples: Array, shape: Shape, black: float) -> bool:
    samples = _take_probe(samples, _CENTROID_PROBE_ROWS) - np.float32(black)
    mass = np.einsum("ij->i", samples)
    coordinates = np.stack([axis.ravel() for axis in np.indices(shape)[:2]], axis=1) / shape[:2]
    moments = np.einsum("ij,kj->ik", samples, np.ascontiguousarray(coordinates.T, np.float32))
    centroids = moments[mass > 0] / mass[mass > 0, None]
    return bool(len(centroids) and centroids.std(axis=0).max() <= _MAX_CENTROID_DEVIATION)


def _iterate_chunks(samples: Array, row_indices: IntArray) -> Iterator[Array]:
    """Yield the selected rows in chunks that fit the cache."""
    chunk_rows = 1 + min(_MAX_CHUNK_ROWS, _CHUNK_VALUES // samples.shape[1])
    for chunk in split_into_chunks(slice(0, len(row_indices)), chunk_rows):
        yield samples[chunk] if len(row_indices) == len(samples) else samples[row_indices[chunk]]


def _compute_min_and_range(samples: Array, row_indices: IntArray) -> tuple[Array, Array]:
    chunks = _iterate_chunks(samples, row_indices)
    extremes = np.array([(chunk.min(axis=0), chunk.max(axis=0)) for chunk in chunks], np.float64)
    minimum = extremes[:, 0].min(axis=0)
    return minimum, extremes[:, 1].max(axis=0) - minimum


def _compute_mean_and_std(samples: Array, row_indices: IntArray) -> tuple[Array, Array]:
    # float32 is several times faster, but the squares of extreme values do not fit in it.
    for dtype in np.result_type(samples, np.float32), np.float64:
        origin = samples[row_indices[0]].astype(dtype)  # Shifting by a sample avoids cancellation.
        sums, squares = np.zeros((2, samples.shape[1]))
        with np.errstate(over="ignore", invalid="ignore"):
            for chunk in _iterate_chunks(samples, row_indices):
                centered = chunk - origin
                sums += np.einsum("ij->j", centered)
                squares += np.einsum("ij,ij->j", centered, centered)
        if (np.isfinite(squares) & ((squares > _MIN_FLOAT32_SQUARES) | (sums == 0))).all():
            break
    mean = sums / len(row_indices)
    return origin + mean, np.sqrt(np.maximum(squares / len(row_indices) - mean**2, 0))


def to_kernel_rows(samples: Array, needs_float64: bool = False) -> Array:
    """Return 2-D `samples` in a dtype and layout that the load kernels take, copying if needed.

    Other dtypes than uint8, float32 and float64 become float32, or float64 if `needs_float64`.
    A sparse matrix is returned as it is.
    """
    if is_sparse(samples):
        return samples
    if samples.dtype not in (np.uint8, np.float32, np.float64):
        return np.ascontiguousarray(samples, np.float64 if needs_float64 else np.float32)
    return samples if samples.strides[1] == samples.itemsize else np.ascontiguousarray(samples)
