"""Detection of the value range that pixels are stored on, and conversion to uint8."""

from dataclasses import dataclass
from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inknet._utils.typing import Array
from inknet.errors import InknetError

BOOK_INPUT_OFFSET = 0.01  # The book's inputs run from 0.01 to 1.
BOOK_OFFSET_TOLERANCE = 1e-4
# Spline interpolation and noise leave pixels outside their scale by up to these fractions of it.
MAX_UNDERSHOOT, MAX_OVERSHOOT = 0.5, 1.0
MIN_BYTE_PEAK = 100  # A data set that never exceeds this has a scale of its own, e.g. 0-16.
CHUNK_SIZE = 1 << 16  # Values per chunk, so that temporaries stay in the cache.
# A scale is detected within tighter bounds, so that later images on it stay within those above.
_MAX_DETECTED_PEAK = 1.5
_NOISE_LEVEL = 0.1  # Undershoot that even a blank image may have.
_DECIMAL_TOLERANCE = 0.15  # In gray levels: the error of writing 0-1 pixels with three decimals.
_PEAK_PROBE_ROWS = 16


@dataclass(frozen=True)
class PixelScale:
    """The stored values of black (`low`) and white (`high`)."""

    low: float
    high: float

    def to_bytes(self, values: Array, tolerance: float | None = None) -> NDArray[np.uint8] | None:
        """Return the gray levels that `values` encode, or None if any value is not on a level.

        Parameters
        ----------
        values : array of shape (sample_count, feature_count)
        tolerance : float, optional
            Largest accepted distance from a level, in levels. By default 0-255 values must be
            exact, and others may be rounded to three decimals.

        Returns
        -------
        uint8 array of the same shape, or None
        """
        is_byte_scale = self == BYTE_SCALE
        if is_byte_scale and values.dtype == np.uint8:
            return values
        if tolerance is None:
            tolerance = 0 if is_byte_scale else _DECIMAL_TOLERANCE
        pixels = np.empty(values.shape, np.uint8)
        chunk_rows = max(CHUNK_SIZE // max(values.shape[1], 1), 1)
        for start in range(0, len(values), chunk_rows):
            levels, chunk = values[start : start + chunk_rows], pixels[start : start + chunk_rows]
            with np.errstate(all="ignore"):  # A value that overflows uint8 fails the comparison.
                levels = levels if is_byte_scale else self.to_levels(levels)
                chunk[:] = levels + np.float32(0.5) if tolerance else levels
            if not (np.abs(levels - chunk) <= tolerance if tolerance else levels == chunk).all():
                return None
        return pixels

    def to_levels(self, values: Array) -> Array:
        """Map `values` linearly to 0-255, without rounding or clipping."""
        return (values - np.float32(self.low)) * np.float32(255 / (self.high - self.low))

    def from_bytes(self, pixels: Array) -> NDArray[np.float32]:
        """Return the values on this scale of the uint8 gray levels `pixels`."""
        return np.linspace(self.low, self.high, 256).astype(np.float32).take(pixels)


BYTE_SCALE = PixelScale(0.0, 255.0)
UNIT_SCALE = PixelScale(0.0, 1.0)
BOOK_SCALE = PixelScale(BOOK_INPUT_OFFSET, 1.0)
UINT16_SCALE = PixelScale(0.0, 65535.0)


# These predicates take the minimum and maximum of some pixels, as floats or elementwise as arrays.
def is_unit_range(low: Any, high: Any) -> Any:
    """Return True if the range is 0-1 or 0.01-1, allowing for overshoot."""
    is_mostly_positive = (low >= -high / 2) | (low >= -_NOISE_LEVEL)
    return is_mostly_positive & (low >= -MAX_UNDERSHOOT) & (high < 1 + MAX_OVERSHOOT)


def is_book_range(low: Any, high: Any) -> Any:
    """Return True if the range is the book's 0.01-1."""
    return is_unit_range(low, high) & (abs(low - BOOK_INPUT_OFFSET) < BOOK_OFFSET_TOLERANCE)


def is_byte_range(low: Any, high: Any) -> Any:
    """Return True if the range is 0-255, allowing for overshoot, and not 0-1."""
    is_undershoot = (high > MIN_BYTE_PEAK) & (low >= -MAX_UNDERSHOOT * 255)
    is_peak_in_range = (high >= 1 + MAX_OVERSHOOT) & (high < (1 + MAX_OVERSHOOT) * 255)
    return is_peak_in_range & ((low >= 0) | is_undershoot)


def detect_pixel_scale(pixels: Array) -> PixelScale:
    """Return the scale of one image or of a set of images.

    Parameters
    ----------
    pixels : non-empty numeric array of any shape

    Returns
    -------
    PixelScale
        `BYTE_SCALE`, `UNIT_SCALE` or `BOOK_SCALE` if one fits, and otherwise a scale that spans
        the values.
    """
    if pixels.dtype == np.uint8 and pixels[:_PEAK_PROBE_ROWS].max() > MIN_BYTE_PEAK:
        return BYTE_SCALE
    low, high = float(pixels.min()), float(pixels.max())
    if not isfinite(high - low):
        raise InknetError(f"Pixels must be finite, got values from {low:g} to {high:g}.")
    if is_unit_range(low, high) and low >= -high / 2 and high <= _MAX_DETECTED_PEAK:
        return BOOK_SCALE if is_book_range(low, high) else UNIT_SCALE
    if is_byte_range(low, high) and high <= _MAX_DETECTED_PEAK * 255:
        return BYTE_SCALE if high > MIN_BYTE_PEAK else PixelScale(0.0, high)
    return PixelScale(low, high if high > low else low + 1)


def convert_to_uint8(pixels: Array, scale: PixelScale | None = None) -> NDArray[np.uint8]:
    """Convert an image to uint8, clipping values outside its scale.

    Parameters
    ----------
    pixels : numeric array of any shape
        A uint8 array is returned as it is.
    scale : PixelScale, optional
        Detected by default.

    Returns
    -------
    uint8 array of the same shape
    """
    if pixels.dtype == np.uint8:
        return pixels
    levels = (scale or detect_pixel_scale(pixels)).to_levels(pixels.astype(np.float32))
    return np.asarray(levels.clip(0, 255).round(), np.uint8)


def quantize_pixels(values: Array) -> tuple[Array, PixelScale | None]:
    """Convert rows of 0-255, 0-1 or 0.01-1 pixels to uint8.

    Parameters
    ----------
    values : array of shape (sample_count, feature_count)

    Returns
    -------
    pixels : array of the same shape
        `values` itself if they are on another scale, overshoot it, or are fractional 0-255 values.
    scale : PixelScale or None
        The scale that was converted from.
    """
    scale = detect_pixel_scale(values)
    candidates: list[tuple[PixelScale, float | None]] = [(BYTE_SCALE, None)]
    if scale in (UNIT_SCALE, BOOK_SCALE) and values.any():
        # Resized images, and those written with two decimals, lie between the levels.
        candidates = [(scale, None), (BOOK_SCALE, None), (scale, 0.5)]
    for candidate, tolerance in candidates:
        if (pixels := candidate.to_bytes(values, tolerance)) is not None:
            return pixels, candidate
    return values, None


def compute_bright_fraction(
    samples: Array, pixel_range: tuple[float, float], max_rows: int = 200
) -> float:
    """Return the fraction of pixels in the upper half of `pixel_range`.

    Parameters
    ----------
    samples : array of shape (sample_count, feature_count)
    pixel_range : (low, high)
    max_rows : int
        At most this many evenly spaced rows are examined.
    """
    probe = samples[:: -(-len(samples) // max_rows)]
    return float(np.count_nonzero(probe > sum(pixel_range) / 2) / probe.size)
