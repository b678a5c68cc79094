"""Decoding an image of any supported format to 8-bit pages in display orientation."""

import io
import os
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from inknet._utils.typing import Array
from inknet.errors import InknetError
from inknet.imaging.conversion import (
    MAX_PIXELS,
    ImageMode,
    Size,
    check_image_size,
    check_page_count,
    compute_reduction_factor,
    convert_array_to_image,
    convert_mode,
)

GrayImage = NDArray[np.uint8]
ImageSource = str | os.PathLike[str] | bytes | bytearray | memoryview | NDArray[Any] | Image.Image

MIN_DIGIT_PIXELS = 500_000  # `min_pixels` for an image of one digit.
_PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # The EXIF orientations that swap width and height.
_TIFF_NON_PAGE_FLAGS = 0b101  # NewSubfileType: a reduced-resolution copy, or a transparency mask.
_TIFF_REDUCED_SUBFILE_TYPE = 2  # The same copy in the older SubfileType tag.
_MAX_PIXEL_ASPECT_RATIO = 5  # Fax modes reach 408:98 dpi. A greater ratio is a corrupt tag.
_WARNING_FILTER_LOCK = threading.RLock()  # warnings.catch_warnings is not thread-safe.


@dataclass(frozen=True)
class Page:
    """The pixels of a page or of a region of it, possibly downscaled.

    Attributes
    ----------
    pixels : array of shape (height, width), or (height, width, channels) in colour.
    size : the width and height of the whole page, as displayed at full resolution.
    box : the left, top, right and bottom of the region, in the coordinates of `size`.
    """

    pixels: GrayImage
    size: Size
    box: tuple[float, ...]

    def to_source_boxes(self, boxes: Array, scaled_pixels: Array) -> Array:
        """Map (..., 4) boxes in `scaled_pixels`, a resized copy of `pixels`, to the whole page."""
        left, top, right, bottom = self.box
        scale = (right - left) / scaled_pixels.shape[1], (bottom - top) / len(scaled_pixels)
        return np.asarray(boxes * (scale * 2) + (left, top) * 2)

    def crop_region(self, left: int, top: int, width: int, height: int) -> Page:
        """Return a region, specified in the coordinates of `pixels`."""
        pixels = self.pixels[top : top + height, left : left + width]
        box = np.array([left, top, left + pixels.shape[1], top + len(pixels)])
        return Page(pixels, self.size, tuple(self.to_source_boxes(box, self.pixels)))


def open_pages(source: ImageSource, min_pixels: int | None = None) -> Iterator[GrayImage]:
    """Yield each page's gray pixels, of shape (height, width). See `open_sized_pages`."""
    return (page.pixels for page in open_sized_pages(source, min_pixels))


def open_sized_pages(
    source: ImageSource,
    min_pixels: int | None = None,
    *,
    mode: ImageMode | None = "L",
    fixed_scale: bool = False,
    name: str | None = None,
) -> Iterator[Page]:
    """Yield each page of an image. Only PDF and TIFF files have several.

    Parameters
    ----------
    source : a path, a file's bytes, a PIL image or an array.
    min_pixels : downscale by the largest integer factor that keeps this many pixels.
    mode : the Pillow mode to convert to. None keeps gray images "L" and makes others "RGB".
    fixed_scale : scale a file of more than 8 bits by its bit depth, so that files stay
        comparable, instead of by its values.
    name : the image's name in error messages; by default its path.
    """
    name = name or (os.fspath(source) if isinstance(source, str | os.PathLike) else "the image")
    try:
        for image, size in _decode_source(source, name, min_pixels, mode):
            image = convert_mode(image, mode, name, fixed_scale)
            if (factor := compute_reduction_factor(image.size, min_pixels)) > 1:
                image = image.reduce(factor)
            yield Page(np.array(image), size, (0, 0, *size))
    except InknetError, MemoryError:
        raise
    except Image.DecompressionBombError as error:
        raise InknetError(
            f"Cannot read {name}: it exceeds the limit of {MAX_PIXELS // 10**6} megapixels."
        ) from error
    except UnidentifiedImageError as error:
        raise InknetError(
            f"Cannot read {name}: expected PNG, JPEG, HEIC, AVIF, WebP, BMP, GIF, TIFF or PDF."
        ) from error
    except Exception as error:  # Decoders raise almost any class on a corrupt file.
        reason = getattr(error, "strerror", None) or f"it is damaged or encrypted ({error})"
        raise InknetError(f"Cannot read {name}: {reason}.") from error


def _decode_source(
    source: ImageSource, name: str, min_pixels: int | None, mode: ImageMode | None
) -> Iterator[tuple[Image.Image, Size]]:
    """Yield each page, possibly downscaled by its decoder, and its full size."""
    if isinstance(source, str | os.PathLike):
        # pathlib would add a fifth to the time for a small image.
        with open(os.path.expanduser(source), "rb") as file:  # noqa: PTH111, PTH123
            yield from _decode_file(file, name, min_pixels, mode)
    elif isinstance(source, bytes | bytearray | memoryview):
        yield from _decode_file(io.BytesIO(source), name, min_pixels, mode)
    else:
        image = source if isinstance(source, Image.Image) else convert_array_to_image(source, name)
        check_image_size(image.size, name)
        image = ImageOps.exif_transpose(image)
        yield image, image.size


def _decode_file(
    file: BinaryIO, name: str, min_pixels: int | None, mode: ImageMode | None
) -> Iterator[tuple[Image.Image, Size]]:
    is_pdf = file.read(4) == b"%PDF"
    file.seek(0)
    if is_pdf:
        from inknet.imaging.pdf import render_pdf_pages

        yield from render_pdf_pages(file, name, min_pixels, grayscale=mode == "L")
        return
    image = _open_image(file)
    if image.format != "TIFF":  # Other formats' further frames are previews or animation.
        yield _decode_frame(image, name, min_pixels, mode)
        return
    for index in _find_tiff_pages(image, name):
        image.seek(index)
        aspect_ratio = _get_pixel_aspect_ratio(image)
        frame, size = _decode_frame(image, name, min_pixels, mode)
        square_size = round(size[0] * max(aspect_ratio, 1)), round(size[1] / min(aspect_ratio, 1))
        if square_size != size:
            check_image_size(square_size, name)
            # Pillow would resize a bilevel fax without interpolation.
            frame = (frame.convert("L") if frame.mode == "1" else frame).resize(square_size)
        yield frame, square_size


def _open_image(file: BinaryIO) -> Image.Image:
    with _WARNING_FILTER_LOCK, warnings.catch_warnings(action="ignore"):
        try:
            image = Image.open(file, formats=_PILLOW_FORMATS)
        except UnidentifiedImageError:
            import pillow_heif

            pillow_heif.register_heif_opener()
            image = Image.open(file, formats=["HEIF"])
        if "exif" in image.info:
            image.getexif()  # Parse it here, where a corrupt block does not warn.
        return image


def _decode_frame(
    image: Image.Image, name: str, min_pixels: int | None, mode: ImageMode | None
) -> tuple[Image.Image, Size]:
    check_image_size(image.size, name)
    width, height = image.size
    if (factor := compute_reduction_factor(image.size, min_pixels)) > 1:
        draft_size = max(width // factor, 1), max(height // factor, 1)
        image.draft("L" if mode == "L" else None, draft_size)
    image.load()
    decoded_size = image.size
    if image.info:  # The orientation is in the metadata. Pillow applies a TIFF's on loading.
        ImageOps.exif_transpose(image, in_place=True)
    return image, (width, height) if image.size == decoded_size else (height, width)


def _find_tiff_pages(image: Any, name: str) -> list[int]:
    """Return the indices of the frames that are neither thumbnails nor masks."""
    indices = []
    for index in range(image.n_frames):
        image.seek(index)
        flags = image.tag_v2.get(ExifTags.Base.NewSubfileType, 0)
        is_reduced = image.tag_v2.get(ExifTags.Base.SubfileType) == _TIFF_REDUCED_SUBFILE_TYPE
        if not flags & _TIFF_NON_PAGE_FLAGS and not is_reduced:
            indices.append(index)
            check_page_count(len(indices), name)
    return indices or [0]


def _get_pixel_aspect_ratio(image: Any) -> float:
    """Return the width of a displayed TIFF pixel divided by its height."""
    horizontal = float(image.tag_v2.get(ExifTags.Base.XResolution, 0))
    vertical = float(image.tag_v2.get(ExifTags.Base.YResolution, 0))
    if image.tag_v2.get(ExifTags.Base.Orientation) in _TRANSPOSED_ORIENTATIONS:
        horizontal, vertical = vertical, horizontal
    ratio = vertical / horizontal if horizontal else 1
    return ratio if 1 / _MAX_PIXEL_ASPECT_RATIO <= ratio <= _MAX_PIXEL_ASPECT_RATIO else 1
