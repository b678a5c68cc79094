"""Convolution, optionally fused with the max pooling that follows it.

| Pass | Algorithm |
|---|---|
| forward | Winograd for 3×3 filters with stride 1 on enough channels, otherwise implicit GEMM |
| backward, with pooling | sparse: only each window's maximum has a gradient |
| backward, without | the forward pass's algorithm |
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from inknet._utils.typing import FloatArray, IntArray, Shape
from inknet.kernels.activations import LINEAR, RELU
from inknet.kernels.arrays import (
    CACHE_LINE_FLOATS,
    allocate_aligned,
    allocate_matrix,
    get_flat_view,
    round_up,
    split_evenly,
    split_into_chunks,
)
from inknet.kernels.convolution import (
    ACCUMULATE,
    ADD_BIAS,
    ADD_BIAS_RELU,
    TILE_ROWS,
    accumulate_pooled_gradient,
    fill_zeros,
)
from inknet.kernels.jit.runtime import KernelCall, Task
from inknet.kernels.jit.simd import LANES
from inknet.kernels.matmul import transpose
from inknet.kernels.transforms import copy_image_regions
from inknet.kernels.winograd import FILTER_SIZE
from inknet.nn.graph import SPARE_PIXEL_COUNT, ActivationBuffer, GraphBuilder, Partition
from inknet.nn.ops.elementwise import add_activation, add_moment_sums, add_packing
from inknet.nn.ops.gemm import (
    bind_gemm,
    get_stride,
    make_offsets,
    view_as_output,
    view_as_panels,
)
from inknet.nn.ops.pooling import (
    Window,
    allocate_argmax_indices,
    bind_max_pool,
    compute_window_offsets,
)
from inknet.nn.ops.winograd import BLOCK_TILES, WinogradConvolution, count_tiles

_MIN_WINOGRAD_CHANNELS = 8  # With fewer inputs, the transforms cost more than they save.
_UNPOOLED_GROUP_FLOATS = 75_000  # Convolution outputs that are pooled while they are in L2.
_SPARSE_GROUP_FLOATS = 20_000  # Inputs, gradients and argmax indices that are traversed together.
_GRADIENT_CHUNK_PIXELS = 256  # k of one GEMM for the weights' gradient, whose panel fits L1.
_TRANSPOSE_PHASE = 1  # Follows the optimizer.


@dataclass(frozen=True)
class _Geometry:
    """Where a convolution's patches lie in a source that includes its padding."""

    source: ActivationBuffer
    size: int
    stride: int

    @property
    def row_stride(self) -> int:
        return self.source.shape[1] * self.source.depth

    @property
    def patch_row_floats(self) -> int:
        return self.size * self.source.depth

    def compute_patch_offsets(self, output: ActivationBuffer, window: Window = (1, 1)) -> IntArray:
        """Return the offset of each patch, ordered by pooling window."""
        strides = self.stride * self.row_stride, self.stride * self.source.depth
        return compute_window_offsets(output, window, *strides).ravel()

    def compute_k_offsets(self) -> IntArray:
        """Return the offset of each float within a patch."""
        rows = make_offsets(self.size, self.row_stride)
        return (rows[:, None] + make_offsets(self.patch_row_floats)).ravel()


class _DirectConvolution:
    """Binds the calls of a convolution as an implicit GEMM. See WinogradConvolution's methods."""

    def __init__(
        self,
        graph: GraphBuilder,
        geometry: _Geometry,
        output: ActivationBuffer,
        weights: FloatArray,
    ) -> None:
        self._graph, self._geometry, self._output = graph, geometry, output
        self._panels = view_as_panels(weights[None])
        self._patch_offsets = geometry.compute_patch_offsets(output)
        self._k_offsets = geometry.compute_k_offsets()
        self._pixel_offsets = make_offsets(output.pixel_count, output.depth)

    def bind_forward(
        self,
        partition: Partition,
        images: FloatArray,
        bias: FloatArray,
        has_relu: bool,
        out: FloatArray,
    ) -> Task:
        depth, pixels = self._output.depth, partition.select(self._output.pixel_count, TILE_ROWS)
        return [
            bind_gemm(
                images,
                self._patch_offsets[pixels],
                self._k_offsets,
                self._panels,
                depth,
                view_as_output(out, depth),
                self._pixel_offsets[pixels],
                ADD_BIAS_RELU if has_relu else ADD_BIAS,
                bias,
            )
        ]

    def add_backward(
        self, gradient: FloatArray, transposed: FloatArray, partial_gradients: FloatArray
    ) -> None:
        graph, geometry, output = self._graph, self._geometry, self._output
        source, channel_count = geometry.source, output.shape[2]
        row_offsets = make_offsets(len(self._k_offsets), get_stride(partial_gradients, 1))

        def bind_weight_gradient(rows: slice) -> Task:
            sums = partial_gradients[graph.get_shard_index(rows)]
            deltas = view_as_panels(output.view_pixels(gradient[rows]))
            return [fill_zeros(sums)] + [
                bind_gemm(
                    source.values[rows],
                    self._k_offsets,
                    self._patch_offsets[pixels],
                    deltas[:, :, pixels],
                    channel_count,
                    view_as_output(sums[None], channel_count),
                    row_offsets,
                    ACCUMULATE,
                )
                for pixels in split_into_chunks(
                    slice(0, output.pixel_count), _GRADIENT_CHUNK_PIXELS
                )
            ]

        def bind_input_gradient(rows: slice) -> Task:
            if source.gradient is None:
                return []
            out, width = source.gradient[rows], geometry.patch_row_floats
            return [fill_zeros(out)] + [
                bind_gemm(
                    gradient[rows],
                    self._pixel_offsets,
                    make_offsets(channel_count),
                    view_as_panels(transposed[None, :, y * width : (y + 1) * width]),
                    width,
                    view_as_output(out[:, y * geometry.row_stride :], width),
                    self._patch_offsets,
                    ACCUMULATE,
                )
                for y in range(geometry.size)
            ]

        graph.add_shard_calls(bind_weight_gradient)
        graph.add_shard_calls(bind_input_gradient)


def add_convolution(
    graph: GraphBuilder,
    prefix: str,
    source: ActivationBuffer,
    stored_weights: FloatArray,
    stored_bias: FloatArray | None,
    activation: int,
    stride: int,
    padding: int,
    window: Window = (1, 1),
) -> ActivationBuffer:
    """Add `max_pool(activation(convolution + bias))`, and return its output.

    Parameters
    ----------
    graph
    prefix
        The start of the parameters' names.
    source
    stored_weights : (channels, size, size, input channels)
    stored_bias : (channels,), or None for a convolution with no bias and no activation
    activation
        A code of `kernels.activations`. All are monotonic, so they commute with the pooling.
    stride, padding
    window
        The pooling window. (1, 1) means no pooling.
    """
    channel_count, size, _, input_count = stored_weights.shape
    name, is_pooled = f"{prefix}weights", window != (1, 1)
    height, width = (
        ((side + 2 * padding - size) // stride + 1) // window_side
        for side, window_side in zip(source.shape, window, strict=False)
    )
    output = graph.allocate_activation((height, width, channel_count))
    unpooled_shape = height * window[0], width * window[1], channel_count

    uses_winograd = (size, stride) == (FILTER_SIZE, 1) and input_count >= _MIN_WINOGRAD_CHANNELS
    if uses_winograd:
        source = add_packing(graph, source)
    # Winograd's offset tables supply the padding. The other algorithms need it in memory.
    if padding and (not uses_winograd or (is_pooled and graph.is_training)):
        source, padding = _add_zero_padding(graph, source, padding), 0
    geometry = _Geometry(source, size, stride)
    weights = _pack_weights(graph, name, stored_weights, source.depth)
    if stored_bias is None:
        bias = allocate_matrix(1, channel_count)
    else:
        bias = graph.pack_vector(f"{prefix}bias", stored_bias)
    algorithm: WinogradConvolution | _DirectConvolution
    if uses_winograd:
        algorithm = WinogradConvolution(graph, name, source, unpooled_shape, padding, weights)
    else:
        algorithm = _DirectConvolution(graph, geometry, _describe_layout(unpooled_shape), weights)

    def bind_convolution(partition: Partition, out: FloatArray) -> Task:
        images = source.values[partition.rows]
        return algorithm.bind_forward(partition, images, bias[0], activation == RELU, out)

    if is_pooled:
        min_group_size = -(-BLOCK_TILES // count_tiles(unpooled_shape)) if uses_winograd else 1
        argmax_indices = _add_pooled_forward(
            graph, bind_convolution, output, window, min_group_size
        )
    else:
        graph.add_partitioned_calls(
            lambda partition: bind_convolution(partition, output.values[partition.rows])
        )

    def add_backward_calls() -> None:
        gradient = output.gradient
        assert gradient is not None
        if stored_bias is not None:
            sums = add_moment_sums(graph, output, gradient, gradient, activation)
            graph.add_update(f"{prefix}bias", bias, sums[:, :1])
        if is_pooled:
            _add_sparse_backward(graph, name, geometry, output, window, argmax_indices, weights)
        else:
            _add_dense_backward(graph, name, algorithm, source, gradient, weights)

    if activation not in (LINEAR, RELU):
        add_activation(graph, output, activation)
    graph.register_backward(add_backward_calls)
    return output


def _add_pooled_forward(
    graph: GraphBuilder,
    bind_convolution: Callable[[Partition, FloatArray], Task],
    output: ActivationBuffer,
    window: Window,
    min_group_size: int,
) -> FloatArray:
    """Convolve and pool groups of samples that fit the cache, and return the argmax indices."""
    row_stride = output.shape[1] * window[1] * output.depth
    windows = compute_window_offsets(output, window, row_stride, output.depth)
    argmax_indices = allocate_argmax_indices(output)
    sample_floats = (windows.size + SPARE_PIXEL_COUNT) * output.depth
    group_size = max(min_group_size, _UNPOOLED_GROUP_FLOATS // sample_floats)

    def bind_pooling(group: Partition, unpooled: FloatArray) -> Task:
        return bind_max_pool(group, unpooled, windows, output, argmax_indices)

    def bind_group(
        bind_calls: Callable[[Partition, FloatArray], Task], offset: int, partition: Partition
    ) -> Task:
        start = partition.rows.start + offset
        stop = min(start + group_size, partition.rows.stop)
        if start >= stop:
            return []
        task_index = graph.get_task_index(partition.rows)  # One sample's partitions share it.
        unpooled = graph.get_scratch(task_index, "unpooled", stop - start, sample_floats)
        return bind_calls(replace(partition, rows=slice(start, stop)), unpooled)

    for offset in range(0, max(rows.stop - rows.start for rows in graph.shards), group_size):
        graph.add_partitioned_calls(partial(bind_group, bind_convolution, offset))
        graph.add_partitioned_calls(partial(bind_group, bind_pooling, offset))
    return argmax_indices


def _describe_layout(shape: Shape, depth: int | None = None) -> ActivationBuffer:
    """Return a buffer with no samples, for its layout."""
    float_count = shape[0] * shape[1] * (depth or round_up(shape[2]))
    return ActivationBuffer(shape, np.empty((0, float_count), np.float32))


def _pack_weights(graph: GraphBuilder, name: str, stored: FloatArray, depth: int) -> FloatArray:
    """Return and register the weights as a (size * size * depth, channels) matrix."""
    patch = _describe_layout(stored.shape[1:], depth)
    patch_floats = patch.values.shape[1]

    def pack_matrix() -> FloatArray:
        # The spare rows take what `transpose` writes beyond the last row of a patch.
        matrix = allocate_matrix(patch_floats + LANES, len(stored))[:patch_floats]
        matrix[...] = patch.pack(stored).T
        return matrix

    weights = graph.get_packed(name, pack_matrix)
    graph.register_weight(name, lambda: patch.unpack(weights.T))
    return weights


def _add_zero_padding(
    graph: GraphBuilder, source: ActivationBuffer, padding: int
) -> ActivationBuffer:
    height, width, channel_count = source.shape
    shape = height + 2 * padding, width + 2 * padding, channel_count
    output = graph.allocate_activation(shape, source.gradient is not None, source.depth)
    row_floats, padded_row_floats = width * source.depth, shape[1] * source.depth
    full_region = 0, row_floats  # An offset and a stride.
    interior_region = padding * (padded_row_floats + source.depth), padded_row_floats

    def bind_forward(rows: slice) -> Task:
        inputs, out = source.values[rows], output.values[rows]
        return [copy_image_regions(inputs, *full_region, out, *interior_region, height, row_floats)]

    def bind_backward(rows: slice) -> Task:
        if output.gradient is None or source.gradient is None:
            return []
        gradient, out = output.gradient[rows], source.gradient[rows]
        return [
            copy_image_regions(gradient, *interior_region, out, *full_region, height, row_floats)
        ]

    graph.add_shard_calls(bind_forward)
    graph.register_backward(lambda: graph.add_shard_calls(bind_backward))
    return output


def _add_dense_backward(
    graph: GraphBuilder,
    name: str,
    algorithm: WinogradConvolution | _DirectConvolution,
    source: ActivationBuffer,
    gradient: FloatArray,
    weights: FloatArray,
) -> None:
    """Add both gradients of a convolution without pooling, and its weights' update."""
    partial_gradients = allocate_matrix(len(graph.shards), *weights.shape)
    transposed = allocate_matrix(*weights.T.shape)
    transposed[...] = weights.T
    algorithm.add_backward(gradient, transposed, partial_gradients)
    is_hidden = source.gradient is not None
    is_updated = is_hidden and graph.add_filter_update(name, weights, partial_gradients)
    for thread, rows in enumerate(split_evenly(len(weights), graph.thread_count)):
        if not is_updated:
            graph.add_update(name, weights, partial_gradients[:, rows], rows, thread)
        if is_hidden:
            calls = [transpose(weights[rows], transposed[:, rows])]
            graph.add_update_calls(thread, calls, _TRANSPOSE_PHASE if is_updated else 0)


def _list_patch_segments(geometry: _Geometry) -> IntArray:
    """Return the `segments` argument of `accumulate_pooled_gradient`."""
    size, width, row_stride = geometry.size, geometry.patch_row_floats, geometry.row_stride
    if width <= LANES:  # Each row of a patch is one register, so all rows form one segment.
        return np.array([(0, row_stride, size * LANES, 0)], np.int64)
    return np.array(
        [(y * row_stride, LANES, width, y * round_up(width)) for y in range(size)], np.int64
    )


def _add_sparse_backward(
    graph: GraphBuilder,
    name: str,
    geometry: _Geometry,
    output: ActivationBuffer,
    window: Window,
    argmax_indices: FloatArray,
    weights: FloatArray,
) -> None:
    """Add both gradients of a convolution with pooling, and its weights' update."""
    source, gradient, channel_count = geometry.source, output.gradient, output.shape[2]
    assert gradient is not None
    # The optimizer updates a copy with a row for each filter, whose patch rows are padded to whole
    # vectors. The padding accumulates gradients from outside the patch, and is never used.
    size, width = geometry.size, geometry.patch_row_floats
    filters = allocate_matrix(channel_count, size * round_up(width))
    filter_rows = filters.reshape(channel_count, size, -1)[..., :width]
    filter_rows[...] = weights.T.reshape(filter_rows.shape)
    partial_gradients = allocate_matrix(len(graph.shards), *filters.shape)
    patch_offsets = geometry.compute_patch_offsets(output, window)
    segments = _list_patch_segments(geometry)
    sample_floats = source.values.shape[1] + 2 * output.values.shape[1]
    group_size = max(1, _SPARSE_GROUP_FLOATS // sample_floats)
    entry_count = group_size * output.pixel_count + CACHE_LINE_FLOATS

    def bind_traversal(
        is_input_gradient: bool, rows: slice, filters: FloatArray, images: FloatArray
    ) -> KernelCall:
        return accumulate_pooled_gradient(
            is_input_gradient,
            output.view_pixels(gradient[rows]),
            argmax_indices[rows],
            patch_offsets,
            filters,
            segments,
            get_flat_view(images[rows]),
            get_stride(images, 0),
            group_size,
            np.zeros(entry_count, np.int64),
            allocate_aligned(entry_count),
        )

    def bind_backward(rows: slice) -> Task:
        sums = partial_gradients[graph.get_shard_index(rows)]
        calls = [fill_zeros(sums), bind_traversal(False, rows, sums, source.values)]
        if source.gradient is not None:
            calls.append(fill_zeros(source.gradient[rows]))
            calls.append(bind_traversal(True, rows, filters, source.gradient))
        return calls

    graph.add_shard_calls(bind_backward)
    for thread, channels in enumerate(split_evenly(channel_count, graph.thread_count, 1)):
        graph.add_update(name, filters, partial_gradients[:, channels], channels, thread)
    # In row order, because `transpose` writes whole vectors of rows.
    for thread, channels in enumerate(split_evenly(channel_count, graph.thread_count, 2 * LANES)):
        calls = [
            transpose(filter_rows[channels, y], weights[y * width : (y + 1) * width, channels])
            for y in range(size)
        ]
        graph.add_update_calls(thread, calls, _TRANSPOSE_PHASE)
