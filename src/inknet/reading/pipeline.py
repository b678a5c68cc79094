"""The entry points for reading handwritten digits in an image or document."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from inknet._utils.files import FilePath
from inknet.errors import InknetError, check_integer
from inknet.imaging.io import ImageSource, open_sized_pages
from inknet.nn.model import Model, load_model
from inknet.reading import judging
from inknet.reading.pages import read_page
from inknet.reading.results import Reading

MAX_DIGITS = 500  # The upper limit of `digits`.
_MIN_PIXELS = 2_000_000  # Larger pages are downsampled, to no fewer pixels than this.


def read(
    source: ImageSource, model: Model | FilePath | None = None, digits: int | None = None
) -> Reading:
    """Read the handwritten digits in an image or document.

    Parameters
    ----------
    source : path, bytes, PIL image, or ndarray of shape (height, width[, channels])
    model : Model or path, optional
        Any image model. The default is the bundled reader.
    digits : int, optional
        The number of digits on each page. If that many are not found, all are doubtful.

    Returns
    -------
    Reading
        The text of all pages, with each digit's box and confidence.
    """
    return Reading.from_pages(read_pages(source, model, digits))


def read_pages(
    source: ImageSource, model: Model | FilePath | None = None, digits: int | None = None
) -> Iterator[Reading]:
    """Yield the Reading of each page in turn. The parameters are those of `read`."""
    if digits is not None:
        check_integer("digits", digits, maximum=MAX_DIGITS)
    model = resolve_model(model)
    # Segmentation needs a "not a digit" class. A model without one only relabels the glyphs
    # that the bundled reader finds.
    detector = model if judging.has_reject_class(model) else judging.load_bundled_reader()
    classify_glyphs = partial(judging.predict_digit_probabilities, detector)
    relabel_glyphs = None if detector is model else partial(judging.predict_labels, model)
    for page_number, page in enumerate(open_sized_pages(source, _MIN_PIXELS), 1):
        try:
            lines = read_page(page, classify_glyphs, relabel_glyphs, digits)
        except InknetError as error:
            name = source if isinstance(source, str | os.PathLike) else "the image"
            raise InknetError(f"Cannot read {name}: {error}") from error
        yield Reading(tuple(replace(line, page=page_number) for line in lines), (page.size,))


def resolve_model(model: Model | FilePath | None) -> Model:
    """Return the image model that `model` is or names; for None, the bundled reader."""
    if model is None or model == "reader":
        return judging.load_bundled_reader()
    if not isinstance(model, Model | str | os.PathLike):
        raise InknetError(
            f"model must be a Model or the path of a model file, got {type(model).__name__}."
        )
    model = model if isinstance(model, Model) else load_model(model)
    judging.check_image_model(model)
    return model
