"""The validated keywords of `load_data`, in the form that every reader takes."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from inknet._utils.typing import Shape
from inknet.data.dataset import MAX_FEATURES, Categories, check_limit
from inknet.errors import InknetError

type Split = Literal["train", "validation", "test"]
type ImagePreprocessor = Callable[[Any], NDArray[np.uint8]]  # Takes a path or a PIL image.

FLAT: Shape = ()  # The parsed form of shape="flat": the samples are not images.


@dataclass(frozen=True)
class LoadOptions:
    """What the caller or a model specifies about a source.

    Attributes
    ----------
    label : the label column's name, its number from 1, "first", "last" or "none".
    shape : the sample shape that the user specified, or FLAT.
    expect : the sample shape of a model, or of the training split.
    columns : the column names of a model, or of the training split.
    prepare : converts an image's path to pixels, instead of plain decoding.
    ignore : the names or numbers from 1 of columns to leave out, or ("none",).
    encoding : a text table's encoding, or None to detect it.
    test_columns : the header of the test file, while its training file is loaded.
    categories : the vocabularies of a model, or of the training split, in `columns` order.
    label_column : the label header of a model, or of the training split; used if a table has it.
    rescale : whether to convert a file's 0-1 pixels to 0-255.
    """

    label: str | None = None
    shape: Shape | None = None
    expect: Shape | None = None
    columns: tuple[str, ...] | None = None
    prepare: ImagePreprocessor | None = None
    ignore: tuple[str, ...] = ()
    encoding: str | None = None
    test_columns: tuple[str, ...] | None = None
    categories: Categories | None = None
    label_column: str | None = None
    rescale: bool = True

    @property
    def known_shape(self) -> Shape | None:
        """`shape` if it was specified, otherwise `expect`."""
        return self.expect if self.shape is None else self.shape

    @property
    def feature_count(self) -> int | None:
        """The expected number of values per sample, or None if it is unknown."""
        shape = self.shape or self.expect
        return math.prod(shape) if shape else None


def parse_shape(shape: str | Sequence[int] | None) -> Shape | None:
    """Convert e.g. "8x8", (8, 8) or (8, 8, 1) to (8, 8), and "flat" to FLAT."""
    if shape is None:
        return None
    text = shape.strip().lower() if isinstance(shape, str) else "x".join(map(str, shape))
    if text == "flat":
        return FLAT
    if not re.fullmatch(r"[1-9]\d{0,8}([x×,][1-9]\d{0,8}){0,2}", text):
        raise InknetError(
            "shape must be HEIGHTxWIDTH (e.g. 28x28), HEIGHTxWIDTHxCHANNELS, or 'flat' for data "
            f"that are not images, got {shape!r}."
        )
    sizes = tuple(map(int, re.split("[x×,]", text)))
    check_limit(f"The shape {text}", math.prod(sizes), MAX_FEATURES, "values per sample")
    return sizes[:2] if sizes[2:] == (1,) else sizes
