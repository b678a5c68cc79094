"""Conversion of arrays and decoded images to 8 bits per channel, within the size limits."""

import math
from typing import Any, Literal

import numpy as np
from PIL import Image

from inknet._utils.formatting import format_size
from inknet.errors import InknetError
from inknet.imaging.pixel_scale import (
    BYTE_SCALE,
    UINT16_SCALE,
    UNIT_SCALE,
    convert_to_uint8,
    detect_pixel_scale,
)

type ImageMode = Literal["L", "LA", "RGB", "RGBA"]
type Size = tuple[int, int]  # (width, height)

MAX_PIXELS = 70_000_000
MAX_PAGES = 1000
_MNIST_SIDE = 28
_LIGHT_FOREGROUND_LEVEL = 160  # Opaque pixels from this gray level up go on a black background.


def check_image_size(size: Size, name: str) -> None:
    """Raise InknetError if image `name` is empty or has more than MAX_PIXELS."""
    if not 0 < size[0] * size[1] <= MAX_PIXELS:
        raise InknetError(
            f"Cannot read {name}: it has {format_size(size)} pixels; expected from 1 pixel to "
            f"{MAX_PIXELS // 10**6} megapixels."
        )


def check_page_count(page_count: int, name: str) -> None:
    """Raise InknetError if file `name` has more than MAX_PAGES."""
    if page_count > MAX_PAGES:
        raise InknetError(
            f"Cannot read {name}: it exceeds the limit of {MAX_PAGES:,} pages. Split it."
        )


def compute_reduction_factor(size: Size, min_pixels: int | None) -> int:
    """Return the largest integer downscaling factor that keeps at least `min_pixels`."""
    return max(math.isqrt(size[0] * size[1] // min_pixels), 1) if min_pixels else 1


def convert_array_to_image(source: Any, name: str) -> Image.Image:
    """Convert (height, width), (height, width, channels) or 784 numbers to an 8-bit image."""
    pixels = np.asarray(source)
    if pixels.size == _MNIST_SIDE**2 and pixels.squeeze().ndim == 1:
        pixels = pixels.reshape(_MNIST_SIDE, _MNIST_SIDE)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[:, :, 0]
    is_image_shaped = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (2, 3, 4))
    if not is_image_shaped or pixels.dtype.kind not in "buif":
        raise InknetError(
            "An image must be a path, a file's bytes, or numbers of shape (height, width) or "
            f"(height, width, channels), got {type(source).__name__} of shape {pixels.shape}."
        )
    check_image_size((pixels.shape[1], pixels.shape[0]), name)
    return Image.fromarray(pixels if pixels.dtype == np.uint8 else convert_to_uint8(pixels))


def convert_mode(
    image: Image.Image, mode: ImageMode | None, name: str, fixed_scale: bool
) -> Image.Image:
    """Convert `image` to `mode`. The parameters are those of `open_sized_pages`."""
    if image.mode.startswith(("I", "F")):
        image = _reduce_bit_depth(image, name, fixed_scale)
    elif image.mode == "LAB":
        image = image.getchannel("L") if mode == "L" else image.convert("RGB")
    target_mode = mode or ("L" if image.mode in ("1", "L", "LA") else "RGB")
    if image.has_transparency_data and not target_mode.endswith("A"):
        return _remove_transparency(image, target_mode)
    return image if image.mode == target_mode else image.convert(target_mode)


def _reduce_bit_depth(image: Image.Image, name: str, fixed_scale: bool) -> Image.Image:
    pixels = np.asarray(image)
    if not fixed_scale:
        return Image.fromarray(convert_to_uint8(pixels))
    # Pillow decodes a 16-bit PGM to its 32-bit mode.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        return Image.fromarray(convert_to_uint8(pixels, UINT16_SCALE))
    low, high = float(pixels.min()), float(pixels.max())
    if image.mode == "F" and detect_pixel_scale(pixels).high == UNIT_SCALE.high:
        return Image.fromarray(convert_to_uint8(pixels, UNIT_SCALE))
    if not BYTE_SCALE.low <= low <= high <= BYTE_SCALE.high:
        raise InknetError(
            f"Cannot read {name}: it has signed or 32-bit pixels from {low:g} to {high:g}; "
            "expected 0-1 or 0-255. Save it with 8 or 16 unsigned bits, or pass an array."
        )
    return Image.fromarray(convert_to_uint8(pixels, BYTE_SCALE))


def _remove_transparency(image: Image.Image, mode: str) -> Image.Image:
    """Composite `image` on a gray level that keeps its foreground visible."""
    image = image if image.mode in ("RGBA", "LA") else image.convert("RGBA")
    opaque, alpha = image.convert(mode), image.getchannel("A")
    if alpha.getextrema()[0] == 255:
        return opaque
    histogram = np.array(opaque.convert("L").histogram(alpha))
    opaque_count = histogram.sum()
    median = int(np.searchsorted(histogram.cumsum(), opaque_count / 2))
    # A mostly opaque image of several levels includes its own background.
    if opaque_count > image.width * image.height / 2 and np.count_nonzero(histogram) > 1:
        background = median
    else:
        background = 255 if median < _LIGHT_FOREGROUND_LEVEL else 0
    return Image.composite(opaque, Image.new("L", image.size, background).convert(mode), alpha)
