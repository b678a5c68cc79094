"""Max pooling and global average pooling."""

import numpy as np

from inknet._utils.typing import FloatArray, IntArray
from inknet.kernels.arrays import allocate_aligned, choose_shard_count, split_evenly
from inknet.kernels.convolution import fill_zeros, max_pool, max_pool_backward
from inknet.kernels.jit.runtime import KernelCall, Task
from inknet.nn.graph import ActivationBuffer, GraphBuilder, Partition
from inknet.nn.ops.elementwise import add_packing
from inknet.nn.ops.gemm import bind_gemm, make_offsets, view_as_output, view_as_panels

type Window = tuple[int, int]  # (height, width)

_MIN_CHUNK_PIXELS = 64


def compute_window_offsets(
    output: ActivationBuffer, window: Window, row_stride: int, pixel_stride: int
) -> IntArray:
    """Return the (output pixels, window area) offsets of each window's pixels in an image."""

    def compute_grid(height: int, width: int, y_stride: int, x_stride: int) -> IntArray:
        return (make_offsets(height, y_stride)[:, None] + make_offsets(width, x_stride)).ravel()

    height, width, _ = output.shape
    corners = compute_grid(height, width, window[0] * row_stride, window[1] * pixel_stride)
    return corners[:, None] + compute_grid(*window, row_stride, pixel_stride)


def allocate_argmax_indices(output: ActivationBuffer) -> FloatArray:
    """Return `max_pool`'s argmax buffer, which is empty if no gradient will need it."""
    sample_count = 0 if output.gradient is None else len(output.values)
    return allocate_aligned(sample_count, output.pixel_count, output.depth)


def bind_max_pool(
    partition: Partition,
    images: FloatArray,
    windows: IntArray,
    output: ActivationBuffer,
    argmax_indices: FloatArray,
    slopes: FloatArray | None = None,
) -> Task:
    """Return the calls that pool `images`, the samples `partition.rows`, into `output`."""
    rows, pixels = partition.rows, partition.select(len(windows))
    out = output.view_pixels(output.values[rows])[:, pixels]
    slopes = allocate_aligned(output.depth) if slopes is None else slopes
    return [max_pool(images, windows[pixels], slopes, out, argmax_indices[rows])]


def add_max_pool(
    graph: GraphBuilder, source: ActivationBuffer, window: Window, slopes: FloatArray | None = None
) -> ActivationBuffer:
    """Add max pooling over windows that do not overlap, and return its output.

    In training, a channel whose entry in `slopes` is negative takes the minimum.
    """
    source = add_packing(graph, source)
    height, width, channel_count = source.shape
    shape = height // window[0], width // window[1], channel_count
    output = graph.allocate_activation(shape, source.gradient is not None)
    windows = compute_window_offsets(output, window, width * source.depth, source.depth)
    argmax_indices = allocate_argmax_indices(output)

    def bind_forward(partition: Partition) -> Task:
        images = source.values[partition.rows]
        return bind_max_pool(partition, images, windows, output, argmax_indices, slopes)

    def bind_backward(rows: slice) -> Task:
        if output.gradient is None or source.gradient is None:
            return []
        gradient, out = output.view_pixels(output.gradient[rows]), source.gradient[rows]
        # Pixels outside every window get no write, and other operations update them in place.
        calls = [fill_zeros(out)] if windows.size < source.pixel_count else []
        return [*calls, max_pool_backward(gradient, argmax_indices[rows], windows, out)]

    graph.add_partitioned_calls(bind_forward)
    graph.register_backward(lambda: graph.add_shard_calls(bind_backward))
    return output


def add_global_average_pool(graph: GraphBuilder, source: ActivationBuffer) -> ActivationBuffer:
    """Add each channel's mean over the image, as a product with a constant, and return it."""
    source = add_packing(graph, source)
    pixel_count, channel_count = source.pixel_count, source.shape[2]
    output = graph.allocate_activation((channel_count,), source.gradient is not None)
    one, reciprocal = np.array([1, 1 / pixel_count], np.float32).reshape(2, 1, 1)
    first, repeated = make_offsets(1), make_offsets(pixel_count, 0)

    # Threads that share a sample each sum the chunks that they have just computed.
    chunks = split_evenly(pixel_count, choose_shard_count(pixel_count // _MIN_CHUNK_PIXELS), 1)
    chunk_sums = allocate_aligned(graph.batch_size, len(chunks), source.depth)

    def bind_sum(factor: FloatArray, pixels: FloatArray, out: FloatArray) -> KernelCall:
        k_offsets, target = repeated[: pixels.shape[1]], view_as_output(out, channel_count)
        panels = view_as_panels(pixels)
        return bind_gemm(factor, first, k_offsets, panels, channel_count, target, first)

    def bind_chunk_sums(partition: Partition) -> Task:
        pixels, sums = source.view_pixels(source.values[partition.rows]), chunk_sums[partition.rows]
        indices = range(len(chunks))[partition.select(len(chunks))]
        return [bind_sum(one, pixels[:, chunks[index]], sums[:, index]) for index in indices]

    def bind_backward(rows: slice) -> Task:
        if output.gradient is None or source.gradient is None:
            return []
        gradient = view_as_panels(output.view_pixels(output.gradient[rows]))
        out = view_as_output(source.gradient[rows], channel_count)
        out_offsets = make_offsets(pixel_count, source.depth)
        return [bind_gemm(reciprocal, repeated, first, gradient, channel_count, out, out_offsets)]

    graph.add_partitioned_calls(bind_chunk_sums)
    graph.add_shard_calls(
        lambda rows: [bind_sum(reciprocal, chunk_sums[rows], output.values[rows])]
    )
    graph.register_backward(lambda: graph.add_shard_calls(bind_backward))
    return output
