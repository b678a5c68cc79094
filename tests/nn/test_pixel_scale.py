"""Pixel scale detection and conversion to uint8."""

import numpy as np
import pytest

from inknet import InknetError
from inknet.imaging.pixel_scale import (
    BOOK_SCALE,
    BYTE_SCALE,
    UINT16_SCALE,
    UNIT_SCALE,
    PixelScale,
    convert_to_uint8,
    detect_pixel_scale,
    quantize_pixels,
)


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (0, 255, BYTE_SCALE),
        (-30, 290, BYTE_SCALE),
        (0, 1, UNIT_SCALE),
        (-0.15, 1.2, UNIT_SCALE),
        (0.01, 1, BOOK_SCALE),
        (0, 1.9, PixelScale(0, 1.9)),
        (0, 16, PixelScale(0, 16)),
        (-1, 1, PixelScale(-1, 1)),
        (-0.05, 0.05, PixelScale(-0.05, 0.05)),
        (0, 4000, PixelScale(0, 4000)),
    ],
)
def test_detect_pixel_scale_range_gives_expected_scale(low, high, expected):
    assert detect_pixel_scale(np.array([[low, high]], float)) == expected


def test_detect_pixel_scale_nan_raises():
    with pytest.raises(InknetError, match="nan"):
        detect_pixel_scale(np.array([0, np.nan]))


def test_convert_to_uint8_clips_overshoot():
    assert convert_to_uint8(np.array([-0.1, 0.2, 1.2])).tolist() == [0, 51, 255]


def test_convert_to_uint8_explicit_scale_is_not_stretched():
    assert convert_to_uint8(np.array([0, 4000], np.uint16), UINT16_SCALE).tolist() == [0, 16]


@pytest.mark.parametrize("scale", [BYTE_SCALE, UNIT_SCALE, BOOK_SCALE])
def test_quantize_pixels_three_decimals_recovers_levels(scale):
    levels = np.arange(256, dtype=np.uint8)[None]
    pixels, detected = quantize_pixels(scale.from_bytes(levels).round(3))
    assert (pixels.tolist(), detected) == (levels.tolist(), scale)
