"""Rendering PDF pages with PDFium."""

import math
import threading
from collections.abc import Iterator
from contextlib import closing
from typing import BinaryIO

import pypdfium2
from PIL import Image

from inknet.imaging.conversion import (
    MAX_PIXELS,
    Size,
    check_image_size,
    check_page_count,
    compute_reduction_factor,
)

_DEFAULT_SCALE = 200 / 72  # Pixels per point, for 200 dpi.
_MIN_SCAN_COVERAGE = 0.9  # An image that covers this fraction of its page is a scan.
_ROUNDING_GUARD = 1 - 1e-6  # PDFium rounds the size up, so stay just below a whole pixel count.
_PDFIUM_LOCK = threading.RLock()  # PDFium is not thread-safe.


def render_pdf_pages(
    file: BinaryIO, name: str, min_pixels: int | None, grayscale: bool
) -> Iterator[tuple[Image.Image, Size]]:
    """Yield each page, with its annotations and form fields, and its size before reduction."""
    with _PDFIUM_LOCK:
        document = pypdfium2.PdfDocument(file)
    try:
        with _PDFIUM_LOCK:
            document.init_forms()
            page_count = len(document)
        check_page_count(page_count, name)
        for index in range(page_count):
            with _PDFIUM_LOCK, closing(document[index]) as page:
                scale = _choose_scale(page, name)
                width, height = (max(round(side * scale), 1) for side in page.get_size())
                scale *= _ROUNDING_GUARD / compute_reduction_factor((width, height), min_pixels)
                with closing(page.render(scale=scale, grayscale=grayscale)) as bitmap:
                    image = bitmap.to_pil().copy()
            yield image, (width, height)
    finally:
        with _PDFIUM_LOCK:
            document.close()


def _choose_scale(page: pypdfium2.PdfPage, name: str) -> float:
    """Return pixels per point: a scan's own, and at least 200 dpi if there is other content."""
    page_area = math.prod(page.get_size())
    scales = []
    if pypdfium2.raw.FPDFPage_GetAnnotCount(page):
        scales.append(_DEFAULT_SCALE)
    for item in page.get_objects():
        if item.type == pypdfium2.raw.FPDF_PAGEOBJ_IMAGE:
            pixel_width, pixel_height = item.get_px_size()
            check_image_size((pixel_width, pixel_height), name)
            width, height = _measure_image(item)
            is_scan = width * height > _MIN_SCAN_COVERAGE * page_area
            scales.append(
                max(pixel_width / width, pixel_height / height) if is_scan else _DEFAULT_SCALE
            )
        elif item.type != pypdfium2.raw.FPDF_PAGEOBJ_FORM:
            scales.append(_DEFAULT_SCALE)
    return min(max(scales, default=_DEFAULT_SCALE), math.sqrt(MAX_PIXELS / page_area))


def _measure_image(image: pypdfium2.PdfImage) -> tuple[float, float]:
    """Return an image's width and height in points, through any enclosing form XObjects."""
    matrix, container = image.get_matrix(), image.container
    while container is not None:
        matrix, container = matrix.multiply(container.get_matrix()), container.container
    return math.hypot(matrix.a, matrix.b), math.hypot(matrix.c, matrix.d)
