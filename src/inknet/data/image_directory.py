"""Decoding many images to one Dataset, at a common size and channel count."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from inknet._utils.formatting import format_count, format_shape, format_size, sanitize_text
from inknet._utils.threads import get_max_threads
from inknet._utils.typing import Shape
from inknet.data.dataset import Dataset, check_size
from inknet.data.options import FLAT, LoadOptions
from inknet.errors import InknetError
from inknet.imaging.conversion import ImageMode
from inknet.imaging.io import ImageSource, open_sized_pages

type Pixels = NDArray[np.uint8]
type LazyImageSource = ImageSource | Callable[[], ImageSource]

MAX_DEFAULT_SIDE = 128
_DECODE_OVERSAMPLING = 2  # Large photos are decoded at no less than this multiple of the size.
_MIN_PARALLEL_BYTES = 16 << 10  # For smaller files, contention for the GIL outweighs the gain.
_MAX_THREADS = 8  # Bounds the memory for full-size photos that are decoded at once.
_MAX_PENDING_IMAGES = 64
_MAX_PATH_LENGTH = 200
_MODES: dict[int, ImageMode] = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def decode_images(
    sources: Sequence[LazyImageSource],
    name: str,
    options: LoadOptions,
    files: Sequence[str] | None = None,
) -> Dataset:
    """Decode images to an unlabelled Dataset with one sample per page.

    The samples have the shape in `options`. Without one they have the most common size, reduced
    to fit MAX_DEFAULT_SIDE, and three channels unless every image is gray.

    Parameters
    ----------
    sources : paths, encoded bytes, PIL images, or functions that return one of these.
    name : the source's name in messages.
    options : `shape`, `expect` and `prepare` are used.
    files : each source's file name, for `Dataset.files`.
    """
    if not sources:
        raise InknetError(f"{name} has no images.")
    known_shape = options.known_shape
    size = known_shape[:2] if known_shape and len(known_shape) > 1 else None
    mode = _get_mode(known_shape, name) if size and known_shape else None
    check_size(name, len(sources), (options.feature_count or 1) if size else 1)
    min_pixels = (_DECODE_OVERSAMPLING * max(MAX_DEFAULT_SIDE, *size or (0,))) ** 2

    def decode_source(index: int) -> list[tuple[Shape, Pixels]]:
        source = sources[index]
        source = source() if callable(source) else source
        if options.prepare:
            pages = _split_pages(np.asarray(options.prepare(source)), known_shape)
        else:
            file = files[index] if files else f"image {index + 1}"
            file = file if file.isprintable() else sanitize_text(file, _MAX_PATH_LENGTH)
            sized_pages = open_sized_pages(
                source,
                min_pixels,
                mode=mode,
                fixed_scale=True,
                name=name if name.endswith(file) else f"{name}/{file}",
            )
            pages = (page.pixels for page in sized_pages)
        return [
            (page.shape[:2], _resize_image(page, size or _limit_size(page.shape[:2])))
            for page in pages
        ]

    images, source_indices, value_count = [], [], 0
    size_counts: Counter[Shape] = Counter()
    is_parallel = not options.prepare and _is_large_file(sources[0])
    with ThreadPoolExecutor(min(get_max_threads(), _MAX_THREADS)) as pool:
        map_sources = partial(pool.map, buffersize=_MAX_PENDING_IMAGES) if is_parallel else map
        results = map_sources(decode_source, range(len(sources)))
        for index, pages in enumerate(results):
            for original_size, image in pages:
                size_counts[original_size] += 1
                images.append(image)
                source_indices.append(index)
                value_count += image.size
            check_size(name, len(images), value_count // max(len(images), 1))
    if not images:
        raise InknetError(f"{name} has no pages.")
    size = size or _limit_size(size_counts.most_common(1)[0][0])
    shape = known_shape if mode and known_shape else _choose_shape(images, size, options)
    samples = _stack_images(images, shape, name)
    diagnostics = []
    if resized_count := len(samples) - size_counts[size]:
        diagnostics.append(f"{format_count(resized_count, 'image')} resized to {format_size(size)}")
    return Dataset(
        samples.astype(np.float32) if known_shape == FLAT else samples,
        None,
        samples.shape[1:] if known_shape == FLAT else shape,
        name,
        glyphs=options.prepare is not None,
        diagnostics=tuple(diagnostics),
        files=None if files is None else np.array(files)[source_indices],
    )


def _get_mode(shape: Shape, name: str) -> ImageMode:
    channel_count = shape[2] if len(shape) > 2 else 1
    if channel_count not in _MODES:
        raise InknetError(
            f"The images in {name} cannot be converted to {format_shape(shape)}; expected 1 to 4 "
            "channels. Pass such data as an array or an .npz file."
        )
    return _MODES[channel_count]


def _split_pages(pixels: Pixels, shape: Shape | None) -> Iterator[Pixels]:
    """Iterate over a `prepare` function's result: one image, or a stack of pages."""
    return iter([pixels] if pixels.ndim == 2 or pixels.shape == shape else pixels)


def _is_large_file(source: LazyImageSource) -> bool:
    source = source() if callable(source) else source
    if isinstance(source, str | Path):
        return Path(source).is_file() and Path(source).stat().st_size > _MIN_PARALLEL_BYTES
    return isinstance(source, bytes) and len(source) > _MIN_PARALLEL_BYTES


def _limit_size(size: Shape) -> Shape:
    factor = MAX_DEFAULT_SIDE / max(size)
    return size if factor >= 1 else tuple(max(round(side * factor), 1) for side in size)


def _resize_image(image: Pixels, size: Shape) -> Pixels:
    if image.shape[:2] == size:
        return image
    return np.asarray(Image.fromarray(image).resize((size[1], size[0]), Image.Resampling.HAMMING))


def _choose_shape(images: list[Pixels], size: Shape, options: LoadOptions) -> Shape:
    """Return `size` with three channels if any pixel has colour, unless a flat model decides."""
    pixel_count = size[0] * size[1]
    if options.feature_count in (pixel_count, 3 * pixel_count):
        has_color = options.feature_count != pixel_count
    else:
        has_color = any(image.ndim == 3 and (image != image[..., :1]).any() for image in images)
    return (*size, 3) if has_color else size


def _stack_images(images: list[Pixels], shape: Shape, name: str) -> Pixels:
    """Convert `images` to `shape` as rows of a matrix, emptying the list to release memory."""
    check_size(name, len(images), int(np.prod(shape)))
    samples = np.empty((len(images), *shape), np.uint8)
    for sample in samples[::-1]:
        image = _resize_image(images.pop(), shape[:2])
        if image.shape != shape:
            image = np.asarray(Image.fromarray(image).convert(_get_mode(shape, name)))
        sample[:] = image
    return samples.reshape(len(samples), -1)
