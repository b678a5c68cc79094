"""3×3 convolution with stride 1 by Winograd's F(4×4, 3×3), forward and backward.

Tiles go through the input transform, the GEMMs and the output transform in blocks that stay in
the cache. The inputs' gradient is the same computation on the outputs' gradient, with the filters
flipped and transposed. The filters' gradient reuses that pass's transformed tiles.
"""

from collections.abc import Callable
from functools import partial
from math import inf, prod
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from inknet._utils.typing import FloatArray, IntArray, Shape
from inknet.kernels.arrays import (
    allocate_aligned,
    compute_row_stride,
    round_up,
    split_evenly,
)
from inknet.kernels.convolution import ACCUMULATE, PANEL_WIDTH, STORE
from inknet.kernels.jit.runtime import STEP, KernelCall, Task, repeat_calls
from inknet.kernels.winograd import (
    FILTER_SIZE,
    INPUT_TILE_SIZE,
    OUTPUT_TILE_SIZE,
    POSITION_COUNT,
    compute_filter_transform,
    transform_adjoint_tiles,
    transform_input_tiles,
    transform_output_tiles,
)
from inknet.nn.graph import DISCARD_PIXEL, ZERO_PIXEL, ActivationBuffer, GraphBuilder, Partition
from inknet.nn.ops.gemm import (
    bind_gemm,
    count_panels,
    get_stride,
    make_offsets,
    view_as_output,
    view_as_panels,
    view_as_rows,
)

BLOCK_TILES = 24  # A multiple of the GEMM's tile heights that amortizes loading the filters.
_LOOKAHEAD_ROWS = 6  # Image rows from the tiles in progress to the prefetched ones.
_MIN_PARTITION_TILES = 8  # For each thread that shares one sample by tiles.
_TAP_COUNT = FILTER_SIZE**2
_FILTER_TRANSFORM = compute_filter_transform().astype(np.float32).reshape(1, -1)
_TRANSFORM_PHASE = 2  # Follows the optimizer and the transposition of the weights.
_TAPS, _FLIPPED_TAPS = make_offsets(_TAP_COUNT), make_offsets(_TAP_COUNT)[::-1].copy()


def count_tiles(shape: Shape) -> int:
    """Return the number of output tiles that cover an image of `shape`."""
    return -(-shape[0] // OUTPUT_TILE_SIZE) * -(-shape[1] // OUTPUT_TILE_SIZE)


def _compute_tile_offsets(
    shape: Shape, tiled_shape: Shape, tile_size: int, padding: int, spare_pixel: int
) -> IntArray:
    """Return the (tiles, tile_size²) pixel offsets in a packed image of `shape`.

    There is one tile for each output tile of `tiled_shape`, starting `padding` pixels before it.
    """
    height, width, channel_count = shape
    outside = height * width + spare_pixel

    def compute_axis_offsets(tiled_size: int, size: int, stride: int) -> IntArray:
        starts = np.arange(-padding, tiled_size - padding, OUTPUT_TILE_SIZE, dtype=np.int64)
        indices = starts[:, None] + np.arange(tile_size)
        return np.where((indices >= 0) & (indices < size), indices * stride, outside)

    ys = compute_axis_offsets(tiled_shape[0], height, width)
    xs = compute_axis_offsets(tiled_shape[1], width, 1)
    pixels = np.minimum(ys[:, None, :, None] + xs[:, None, :], outside)
    return np.asarray(pixels.reshape(-1, tile_size**2) * round_up(channel_count))


def _view_with_spare_pixels(images: FloatArray) -> FloatArray:
    return as_strided(images, (len(images), get_stride(images, 0)))


def _allocate_filters(input_count: int, output_count: int) -> FloatArray:
    """Return zeros of shape (36, panels, input_count, PANEL_WIDTH), for the GEMM's `b`."""
    shape = count_panels(output_count), input_count, PANEL_WIDTH
    float_count = prod(shape)
    rows = allocate_aligned(POSITION_COUNT, compute_row_stride(float_count))
    return rows[:, :float_count].reshape(POSITION_COUNT, *shape)


def _bind_filter_transform(taps: FloatArray, tap_order: IntArray, out: FloatArray) -> KernelCall:
    """Transform (inputs, 9, outputs) `taps` into the matching rows of `_allocate_filters`."""
    by_input = out.transpose(2, 1, 0, 3)
    flat = as_strided(
        by_input,
        (*by_input.shape[:2], (POSITION_COUNT - 1) * get_stride(out, 0) + PANEL_WIDTH),
        (*by_input.strides[:2], out.itemsize),
    )
    return bind_gemm(
        _FILTER_TRANSFORM,
        make_offsets(POSITION_COUNT, _TAP_COUNT),
        tap_order,
        view_as_panels(taps),
        taps.shape[2],
        flat,
        make_offsets(POSITION_COUNT, get_stride(out, 0)),
    )


def _bind_adjoint_filter_transform(sums: FloatArray, taps: FloatArray) -> KernelCall:
    """Transform the (36, panels, floats) gradient of flipped filters into (inputs, 9, outputs)."""
    input_count, _, output_count = taps.shape
    return bind_gemm(
        _FILTER_TRANSFORM,
        _FLIPPED_TAPS,
        make_offsets(POSITION_COUNT, _TAP_COUNT),
        sums.reshape(POSITION_COUNT, -1, input_count, PANEL_WIDTH).transpose(2, 1, 0, 3),
        output_count,
        view_as_output(taps, output_count),
        make_offsets(_TAP_COUNT, get_stride(taps, 1)),
    )


def _view_taps(weights: FloatArray, input_count: int) -> FloatArray:
    """View (..., 9 * depth, outputs) weights as (..., inputs, 9, outputs)."""
    by_tap = weights.reshape(*weights.shape[:-2], _TAP_COUNT, -1, weights.shape[-1])
    return by_tap.swapaxes(-3, -2)[..., :input_count, :, :]


class _Block(NamedTuple):
    """The tiles that a task processes together. `step` and `first_tile` are as in the kernels."""

    task_index: int
    step: int
    first_tile: int
    tile_count: int


def _bind_blocks(task_index: int, tiles: slice, bind_block: Callable[[_Block], Task]) -> Task:
    """Cover `tiles` with a first block that takes the remainder, and then a loop of full blocks."""
    total_count = tiles.stop - tiles.start
    block_count = max(0, (total_count - BLOCK_TILES // 2 - 1) // BLOCK_TILES)
    first_count = total_count - block_count * BLOCK_TILES
    calls = bind_block(_Block(task_index, 0, tiles.start, first_count))
    if block_count:
        block = _Block(task_index, STEP, tiles.start + first_count, BLOCK_TILES)
        calls.append(repeat_calls(bind_block(block), block_count))
    return calls


def _get_position_scratch(
    graph: GraphBuilder, task_index: int, name: str, *shape: int
) -> FloatArray:
    """Return (36, *shape) scratch, whose positions map to different cache sets."""
    rows = graph.get_scratch(task_index, name, POSITION_COUNT, compute_row_stride(prod(shape)))
    return rows[:, : prod(shape)].reshape(POSITION_COUNT, *shape)


class _Tiling:
    """Binds the transforms between packed images of `shape` and blocks of their tiles."""

    def __init__(
        self, graph: GraphBuilder, shape: Shape, offsets: IntArray, scratch_name: str
    ) -> None:
        self._graph, self._offsets, self._scratch_name = graph, offsets, scratch_name
        self.channel_count, self._depth = shape[2], round_up(shape[2])
        self._lookahead = _LOOKAHEAD_ROWS * shape[1] * self._depth

    def get_tiles(self, block: _Block, depth: int | None = None) -> FloatArray:
        """Return the (36, tiles, depth) scratch for `block`."""
        shape = block.tile_count, depth or self._depth
        return _get_position_scratch(self._graph, block.task_index, self._scratch_name, *shape)

    def bind_gather(
        self, transform: Callable[..., KernelCall], block: _Block, images: FloatArray
    ) -> KernelCall:
        """Bind the kernel `transform` from `images` to `get_tiles(block)`."""
        images, tiles = _view_with_spare_pixels(images), self.get_tiles(block)
        return transform(
            block.step, block.first_tile, images, self._offsets, self._lookahead, tiles
        )

    def bind_scatter(
        self, block: _Block, bias: FloatArray, lower_bound: float, out: FloatArray, channels: slice
    ) -> KernelCall:
        """Bind the output transform from the block's tiles to `channels` of the images `out`."""
        tiles = self.get_tiles(block, round_up(channels.stop - channels.start))
        images = _view_with_spare_pixels(out)[:, channels.start :]
        operands = tiles, bias[channels], lower_bound, self._offsets, self._lookahead, images
        return transform_output_tiles(block.step, block.first_tile, *operands)


class _ConvolutionPass:
    """One convolution with transformed `filters`: the forward pass, or the inputs' gradient."""

    def __init__(
        self,
        graph: GraphBuilder,
        input_shape: Shape,
        output_shape: Shape,
        padding: int,
        filters: FloatArray,
    ) -> None:
        self._filters = filters
        offsets = _compute_tile_offsets(
            input_shape, output_shape, INPUT_TILE_SIZE, padding, ZERO_PIXEL
        )
        self.inputs = _Tiling(graph, input_shape, offsets, "input tiles")
        offsets = _compute_tile_offsets(
            output_shape, output_shape, OUTPUT_TILE_SIZE, 0, DISCARD_PIXEL
        )
        self._outputs = _Tiling(graph, output_shape, offsets, "output tiles")

    def bind_product(
        self, block: _Block, bias: FloatArray, lower_bound: float, out: FloatArray, channels: slice
    ) -> Task:
        """Return the calls that multiply the block's input tiles by the filters and write `out`.

        `channels` selects the output channels, and starts at a multiple of PANEL_WIDTH.
        """
        inputs, depth = self.inputs.get_tiles(block), round_up(channels.stop - channels.start)
        product = bind_gemm(
            view_as_rows(inputs),
            make_offsets(block.tile_count, inputs.shape[2]),
            make_offsets(self.inputs.channel_count),
            self._filters[:, channels.start // PANEL_WIDTH : count_panels(channels.stop)],
            depth,
            view_as_output(self._outputs.get_tiles(block, depth), depth),
            make_offsets(block.tile_count, depth),
        )
        return [product, self._outputs.bind_scatter(block, bias, lower_bound, out, channels)]


class WinogradConvolution:
    """Binds the calls of a 3×3 convolution with stride 1 between packed buffers.

    Parameters
    ----------
    graph
    name
        The name of the weights.
    source
    output_shape
        It may omit trailing rows and columns.
    padding
    weights : (9 * source.depth, output channels)
    """

    def __init__(
        self,
        graph: GraphBuilder,
        name: str,
        source: ActivationBuffer,
        output_shape: Shape,
        padding: int,
        weights: FloatArray,
    ) -> None:
        self._graph, self._source = graph, source
        self._output_shape, self._padding = output_shape, padding
        taps = _view_taps(weights, source.shape[2])

        def transform_filters() -> FloatArray:
            filters = _allocate_filters(source.shape[2], output_shape[2])
            _bind_filter_transform(taps, _TAPS, filters).run()
            return filters

        filters = graph.get_packed(f"{name}.winograd", transform_filters)
        self._forward = _ConvolutionPass(graph, source.shape, output_shape, padding, filters)
        if graph.is_training:
            self._add_filter_refresh(taps, _TAPS, filters)

    def _add_filter_refresh(self, taps: FloatArray, order: IntArray, filters: FloatArray) -> None:
        for thread, inputs in enumerate(split_evenly(len(taps), self._graph.thread_count, 1)):
            call = _bind_filter_transform(taps[inputs], order, filters[:, :, inputs])
            self._graph.add_update_calls(thread, [call], _TRANSFORM_PHASE)

    def bind_forward(
        self,
        partition: Partition,
        images: FloatArray,
        bias: FloatArray,
        has_relu: bool,
        out: FloatArray,
    ) -> Task:
        """Return the calls that convolve (samples, floats) `images` into `out`."""
        forward, lower_bound = self._forward, 0.0 if has_relu else -inf
        total_count, channel_count = (
            len(images) * count_tiles(self._output_shape),
            self._output_shape[2],
        )
        # With few tiles, each task transforms them all, and loads only its own part of the filters.
        if total_count >= partition.count * _MIN_PARTITION_TILES:
            tiles, channels = partition.select(total_count), slice(0, channel_count)
        else:
            tiles, channels = slice(0, total_count), partition.select(channel_count, PANEL_WIDTH)

        def bind_block(block: _Block) -> Task:
            transform = forward.inputs.bind_gather(transform_input_tiles, block, images)
            return [transform, *forward.bind_product(block, bias, lower_bound, out, channels)]

        return _bind_blocks(partition.task_index, tiles, bind_block) if channels.stop else []

    def add_backward(
        self, gradient: FloatArray, transposed: FloatArray, partial_gradients: FloatArray
    ) -> None:
        """Add the calls for the source's gradient and for each shard's gradient of the weights.

        Parameters
        ----------
        gradient : (batch, floats)
            The gradient of the convolution's output.
        transposed : (output channels, 9 * source.depth)
            A copy of the weights that the caller keeps current.
        partial_gradients : (shards, 9 * source.depth, output channels)
        """
        graph, source = self._graph, self._source
        input_count, output_count = source.shape[2], self._output_shape[2]
        filters = _allocate_filters(output_count, input_count)
        if source.gradient is not None:
            taps = transposed.reshape(output_count, _TAP_COUNT, -1)[..., :input_count]
            _bind_filter_transform(taps, _FLIPPED_TAPS, filters).run()
            self._add_filter_refresh(taps, _FLIPPED_TAPS, filters)
        padding = FILTER_SIZE - 1 - self._padding
        backward = _ConvolutionPass(graph, self._output_shape, source.shape, padding, filters)
        offsets = _compute_tile_offsets(source.shape, source.shape, OUTPUT_TILE_SIZE, 0, ZERO_PIXEL)
        source_tiling = _Tiling(graph, source.shape, offsets, "output tiles")
        no_bias, channels = allocate_aligned(source.depth), slice(0, input_count)
        sums_shape = count_panels(output_count), input_count * PANEL_WIDTH

        def bind_block(rows: slice, sums: FloatArray, block: _Block) -> Task:
            calls = [backward.inputs.bind_gather(transform_input_tiles, block, gradient[rows])]
            if source.gradient is not None:
                calls += backward.bind_product(
                    block, no_bias, -inf, source.gradient[rows], channels
                )
            transform = source_tiling.bind_gather(
                transform_adjoint_tiles, block, source.values[rows]
            )
            product = bind_gemm(
                view_as_rows(source_tiling.get_tiles(block)),
                make_offsets(input_count),
                make_offsets(block.tile_count, source.depth),
                view_as_panels(backward.inputs.get_tiles(block)),
                output_count,
                sums,
                make_offsets(input_count, PANEL_WIDTH),
                ACCUMULATE if block.first_tile else STORE,
            )
            return [*calls, transform, product]

        def bind_shard(rows: slice) -> Task:
            task_index = graph.get_task_index(rows)
            tiles = slice(0, (rows.stop - rows.start) * count_tiles(source.shape))
            sums = _get_position_scratch(graph, task_index, "filter gradient", *sums_shape)
            taps = _view_taps(partial_gradients[graph.get_shard_index(rows)], input_count)
            calls = _bind_blocks(task_index, tiles, partial(bind_block, rows, sums))
            return [*calls, _bind_adjoint_filter_transform(sums, taps)]

        graph.add_shard_calls(bind_shard)
