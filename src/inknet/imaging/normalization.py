"""Normalization of an image of one digit to MNIST's format."""

import numpy as np

from inknet.imaging.io import MIN_DIGIT_PIXELS, GrayImage, ImageSource, Page, open_sized_pages
from inknet.imaging.segmentation.glyphs import SIDE, Pieces
from inknet.imaging.segmentation.ink import find_ink
from inknet.imaging.segmentation.layout import whole_strip
from inknet.imaging.segmentation.sheet import find_sheet, without_frame


def preprocess_digit(source: ImageSource, ruled: bool = True) -> GrayImage:
    """Crop, scale and centre the first digit found, as in MNIST.

    Parameters
    ----------
    source : an image of one digit, of either polarity.
    ruled : whether to remove printed lines and frames. False keeps every straight stroke.

    Returns
    -------
    uint8 array of shape (28, 28), light on black; zeros if the image is blank.
    """
    for page in open_sized_pages(source, MIN_DIGIT_PIXELS):
        for region in _list_search_regions(page) if ruled else [page]:
            foreground = find_ink(region.pixels, ruled=ruled)
            if len(foreground.blobs):
                segments = Pieces(whole_strip(foreground))
                glyph: GrayImage = segments.draw(np.array([[0, len(segments)]]))[0]
                return glyph
    return np.zeros((SIDE, SIDE), np.uint8)


def _list_search_regions(page: Page) -> list[Page]:
    """Return the document region, if one is detected, and then the whole page."""
    page = without_frame(page)
    return [document.page, page] if (document := find_sheet(page)) else [page]
