"""The tile transforms of Winograd's F(4×4, 3×3) convolution.

A 4×4 tile of outputs is `Y = Aᵀ [(G g Gᵀ) * (Bᵀ d B)] A` for a 6×6 input tile `d` and a 3×3 filter
`g`: 36 multiplications instead of 144 (Lavin and Gray, "Fast Algorithms for Convolutional Neural
Networks"). Summed over input channels, the elementwise product is one GEMM for each of the 36
positions. The interpolation points are 0, ±1/√2, ±√2 and infinity, which round less than the
paper's 0, ±1 and ±2.

The kernels share these arguments:

step, first_tile
    The call covers `block.shape[1]` tiles from `first_tile + step * block.shape[1]` on. Tiles
    are numbered through all samples.
images : (samples, floats)
offsets : (tiles of one image, pixels of one tile)
    The offset of each tile's pixels in an image. A pixel outside the image has the offset of a
    spare pixel, which is zero if it is read.
lookahead
    Floats between the part of `images` that a tile covers and the part that is prefetched.
block : (36, tiles, depth)
    The tiles in the Winograd domain.
"""

import numpy as np

from inknet._utils.typing import Array, FloatArray, IntArray
from inknet.kernels.arrays import CACHE_LINE_FLOATS
from inknet.kernels.jit.runtime import kernel
from inknet.kernels.jit.simd import (
    LANES,
    Vector,
    flatten,
    inline,
    load,
    load_scalar,
    maximum,
    prefetch,
    store,
    zeros,
)

OUTPUT_TILE_SIZE, INPUT_TILE_SIZE, FILTER_SIZE = 4, 6, 3
POSITION_COUNT, _TILE_AREA = INPUT_TILE_SIZE**2, OUTPUT_TILE_SIZE**2
_LOW, _HIGH = 0.5**0.5, 2.0**0.5  # The positive interpolation points.

type _Four = tuple[Vector, Vector, Vector, Vector]
type _TileLine = tuple[Vector, Vector, Vector, Vector, Vector, Vector]


def compute_filter_transform() -> Array:
    """Return `G ⊗ G`, of shape (36, 9), which maps a flattened filter to the Winograd domain."""
    points = np.array([0, _LOW, -_LOW, _HIGH, -_HIGH])
    denominators = (points[:, None] - points + np.eye(len(points))).prod(axis=1, keepdims=True)
    matrix = np.vstack([np.vander(points, FILTER_SIZE, increasing=True) / denominators, [0, 0, 1]])
    return np.kron(matrix, matrix)


@inline
def _multiply_b_transposed(
    d0: Vector, d1: Vector, d2: Vector, d3: Vector, d4: Vector, d5: Vector
) -> _TileLine:
    low_even, low_odd = d4 - 2.0 * d2, d3 - 2.0 * d1
    high_even, high_odd = d4 - 0.5 * d2, d3 - 0.5 * d1
    return (
        d0 + d4 - 2.5 * d2,
        low_even + _LOW * low_odd,
        low_even - _LOW * low_odd,
        high_even + _HIGH * high_odd,
        high_even - _HIGH * high_odd,
        d1 + d5 - 2.5 * d3,
    )


@inline
def _multiply_a_transposed(
    m0: Vector, m1: Vector, m2: Vector, m3: Vector, m4: Vector, m5: Vector
) -> _Four:
    low_even, low_odd, high_even, high_odd = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    return (
        m0 + low_even + high_even,
        _LOW * low_odd + _HIGH * high_odd,
        0.5 * low_even + 2.0 * high_even,
        m5 + (0.5 * _LOW) * low_odd + (2.0 * _HIGH) * high_odd,
    )


@inline
def _multiply_a(y0: Vector, y1: Vector, y2: Vector, y3: Vector) -> _TileLine:
    low_even, low_odd = y0 + 0.5 * y2, y1 + 0.5 * y3
    high_even, high_odd = y0 + 2.0 * y2, y1 + 2.0 * y3
    return (
        y0,
        low_even + _LOW * low_odd,
        low_even - _LOW * low_odd,
        high_even + _HIGH * high_odd,
        high_even - _HIGH * high_odd,
        y3,
    )


@inline
def _load_tile_line(tile: FloatArray, first: int, stride: int, channel: int) -> _TileLine:
    return (
        load(tile, (first, channel)),
        load(tile, (first + stride, channel)),
        load(tile, (first + 2 * stride, channel)),
        load(tile, (first + 3 * stride, channel)),
        load(tile, (first + 4 * stride, channel)),
        load(tile, (first + 5 * stride, channel)),
    )


@inline
def _store_tile_line(
    tile: FloatArray, first: int, stride: int, channel: int, vectors: _TileLine
) -> None:
    for index in range(INPUT_TILE_SIZE):
        store(tile, (first + index * stride, channel), vectors[index])


@inline
def _prefetch_images(images: FloatArray, position: int) -> None:
    """Prefetch as many floats as one vector of a tile has, from flat `position` on.

    Tiles visit an image in an order that hardware prefetchers do not follow.
    """
    flat = flatten(images)
    if position + _TILE_AREA * LANES <= len(flat):
        for line in range(_TILE_AREA * LANES // CACHE_LINE_FLOATS):
            prefetch(flat, position + line * CACHE_LINE_FLOATS)


@inline
def _locate_tile(
    number: int, images: FloatArray, offsets: IntArray, depth: int
) -> tuple[FloatArray, IntArray, int]:
    """Return a tile's image, its pixels' offsets, and its share of `images` as a flat position."""
    sample = number // len(offsets)
    index = number - sample * len(offsets)
    position = sample * (images.strides[0] // 4) + index * _TILE_AREA * depth
    return images[sample], offsets[index], position


@kernel
def transform_input_tiles(
    step: int,
    first_tile: int,
    images: FloatArray,
    offsets: IntArray,
    lookahead: int,
    block: FloatArray,
) -> None:
    """Write `Bᵀ d B` to `block` for each 6×6 tile `d` of `images`."""
    for index in range(block.shape[1]):
        number = first_tile + step * block.shape[1] + index
        image, pixels, position = _locate_tile(number, images, offsets, block.shape[2])
        tile = block[:, index]
        for channel in range(0, block.shape[2], LANES):
            _prefetch_images(images, position + lookahead + channel * _TILE_AREA)
            for x in range(6):
                column = _multiply_b_transposed(
                    load(image, load_scalar(pixels, x) + channel),
                    load(image, load_scalar(pixels, x + 6) + channel),
                    load(image, load_scalar(pixels, x + 12) + channel),
                    load(image, load_scalar(pixels, x + 18) + channel),
                    load(image, load_scalar(pixels, x + 24) + channel),
                    load(image, load_scalar(pixels, x + 30) + channel),
                )
                _store_tile_line(tile, x, 6, channel, column)
        for channel in range(0, block.shape[2], LANES):
            for y in range(6):
                row = _multiply_b_transposed(*_load_tile_line(tile, 6 * y, 1, channel))
                _store_tile_line(tile, 6 * y, 1, channel, row)


@kernel
def transform_output_tiles(
    step: int,
    first_tile: int,
    block: FloatArray,
    bias: FloatArray,
    lower_bound: float,
    offsets: IntArray,
    lookahead: int,
    images: FloatArray,
) -> None:
    """Write `max(Aᵀ m A + bias, lower_bound)` to `images` for each tile `m` of `block`.

    `bias` has shape (depth,). `lower_bound` is 0 for ReLU, or -inf. `block` is overwritten.
    """
    bound = zeros() + lower_bound
    for index in range(block.shape[1]):
        number = first_tile + step * block.shape[1] + index
        image, pixels, position = _locate_tile(number, images, offsets, block.shape[2])
        tile = block[:, index]
        for channel in range(0, block.shape[2], LANES):
            _prefetch_images(images, position + lookahead + channel * _TILE_AREA)
            for x in range(6):
                column = _multiply_a_transposed(*_load_tile_line(tile, x, 6, channel))
                for y in range(4):
                    store(tile, (6 * y + x, channel), column[y])
        for channel in range(0, block.shape[2], LANES):
            shift = load(bias, channel)
            for y in range(4):
                row = _multiply_a_transposed(*_load_tile_line(tile, 6 * y, 1, channel))
                for x in range(4):
                    offset = load_scalar(pixels, 4 * y + x) + channel
                    store(image, offset, maximum(row[x] + shift, bound))


@kernel
def transform_adjoint_tiles(
    step: int,
    first_tile: int,
    images: FloatArray,
    offsets: IntArray,
    lookahead: int,
    block: FloatArray,
) -> None:
    """Write `A y Aᵀ`, the output transform's adjoint, to `block` for each 4×4 tile `y`."""
    for index in range(block.shape[1]):
        number = first_tile + step * block.shape[1] + index
        image, pixels, position = _locate_tile(number, images, offsets, block.shape[2])
        tile = block[:, index]
        for channel in range(0, block.shape[2], LANES):
            _prefetch_images(images, position + lookahead + channel * _TILE_AREA)
            for x in range(4):
                column = _multiply_a(
                    load(image, load_scalar(pixels, x) + channel),
                    load(image, load_scalar(pixels, x + 4) + channel),
                    load(image, load_scalar(pixels, x + 8) + channel),
                    load(image, load_scalar(pixels, x + 12) + channel),
                )
                _store_tile_line(tile, x, 6, channel, column)
        for channel in range(0, block.shape[2], LANES):
            for y in range(6):
                row = _multiply_a(
                    load(tile, (6 * y, channel)),
                    load(tile, (6 * y + 1, channel)),
                    load(tile, (6 * y + 2, channel)),
                    load(tile, (6 * y + 3, channel)),
                )
                _store_tile_line(tile, 6 * y, 1, channel, row)
