"""Operations that keep a sample's shape: packing, dropout, activations and skip connections."""

from collections.abc import Callable

from inknet._utils.typing import FloatArray
from inknet.kernels.activations import LINEAR, apply_dropout
from inknet.kernels.arrays import allocate_matrix
from inknet.kernels.jit.runtime import STEP, Task
from inknet.kernels.normalization import (
    combine_channels,
    sum_channel_moments,
)
from inknet.kernels.transforms import copy_image_regions
from inknet.nn.graph import ActivationBuffer, GraphBuilder, Partition

_STREAM_SHIFT = 54  # A dropout key holds the stream above this bit, then the step and the element.
_STREAM_COUNT = 1 << 63 - _STREAM_SHIFT


def add_packing(graph: GraphBuilder, source: ActivationBuffer) -> ActivationBuffer:
    """Return `source` if it is packed or flat, and otherwise a packed copy."""
    if source.is_packed or len(source.shape) == 1:
        return source
    output = graph.allocate_activation(source.shape, requires_gradient=False)
    channel_count = source.shape[2]
    graph.add_shard_calls(
        lambda rows: [
            copy_image_regions(
                source.values[rows],
                0,
                channel_count,
                output.values[rows],
                0,
                output.depth,
                source.pixel_count,
                channel_count,
            )
        ]
    )
    return output


def add_dropout(graph: GraphBuilder, source: ActivationBuffer, rate: float) -> ActivationBuffer:
    """Add inverted dropout if the graph trains, and return its output."""
    if not graph.is_training:
        return source
    output = graph.allocate_activation(source.shape, source.gradient is not None, source.depth)
    stream_key = graph.allocate_random_stream() % _STREAM_COUNT << _STREAM_SHIFT

    def add_masking(values: FloatArray, out: FloatArray) -> None:
        def bind_masking(rows: slice) -> Task:
            key = stream_key + rows.start * values.shape[1]
            return [apply_dropout(STEP, graph.seed, key, rate, values[rows], out[rows])]

        graph.add_shard_calls(bind_masking)

    def add_backward_calls() -> None:
        if output.gradient is not None and source.gradient is not None:
            add_masking(output.gradient, source.gradient)

    add_masking(source.values, output.values)
    graph.register_backward(add_backward_calls)
    return output


def _add_combination(
    graph: GraphBuilder,
    layout: ActivationBuffer,
    x: FloatArray,
    y: FloatArray | None,
    out: FloatArray,
    activation: int = LINEAR,
) -> None:
    """Add `out = activation(x + y)`, or `activation(x)` if `y` is None."""
    coefficients = allocate_matrix(3, layout.shape[-1])
    coefficients[: 1 if y is None else 2] = 1

    def bind_combination(partition: Partition) -> Task:
        rows, pixels = partition.rows, partition.select(layout.pixel_count)
        x_view, y_view, out_view = (
            layout.view_pixels(array[rows])[:, pixels] for array in (x, x if y is None else y, out)
        )
        counts = graph.count_shard_samples(rows)
        return [combine_channels(STEP, counts, x_view, y_view, coefficients, activation, out_view)]

    graph.add_partitioned_calls(bind_combination)


def add_activation(graph: GraphBuilder, buffer: ActivationBuffer, activation: int) -> None:
    """Apply `activation` to a packed buffer in place. The caller adds the backward pass."""
    _add_combination(graph, buffer, buffer.values, None, buffer.values, activation)


def add_skip_connection(
    graph: GraphBuilder,
    source: ActivationBuffer,
    add_branch: Callable[[ActivationBuffer], ActivationBuffer],
) -> ActivationBuffer:
    """Add `source + add_branch(source)`, and return its output."""
    source = add_packing(graph, source)

    def add_skip_gradient() -> None:  # Runs after the branch has written `source.gradient`.
        if source.gradient is not None:
            _add_combination(graph, source, source.gradient, output.gradient, source.gradient)

    def add_branch_gradient() -> None:  # A copy, because operations overwrite their gradient.
        if branch.gradient is not None and output.gradient is not None:
            _add_combination(graph, source, output.gradient, None, branch.gradient)

    graph.register_backward(add_skip_gradient)
    branch = add_branch(source)
    output = graph.allocate_activation(source.shape, branch.gradient is not None)
    _add_combination(graph, source, source.values, branch.values, output.values)
    graph.register_backward(add_branch_gradient)
    return output


def add_moment_sums(
    graph: GraphBuilder,
    output: ActivationBuffer,
    values: FloatArray,
    factors: FloatArray,
    activation: int = LINEAR,
) -> FloatArray:
    """Add `sum_channel_moments` for each shard, and return the (shards, 2, channels) sums."""
    partial_sums = allocate_matrix(len(graph.shards), 2, output.shape[-1])
    graph.add_shard_calls(
        lambda rows: [
            sum_channel_moments(
                STEP,
                graph.count_shard_samples(rows),
                output.view_pixels(values[rows]),
                activation,
                output.view_pixels(output.values[rows]),
                output.view_pixels(factors[rows]),
                partial_sums[graph.get_shard_index(rows)],
            )
        ]
    )
    return partial_sums
