"""Batch normalization: by the batch's statistics in training, and folded away for inference."""

from collections.abc import Mapping

import numpy as np

from inknet._utils.typing import FloatArray
from inknet.kernels.activations import LINEAR
from inknet.kernels.arrays import allocate_matrix
from inknet.kernels.jit.runtime import STEP, Task
from inknet.kernels.normalization import (
    EPSILON,
    combine_channels,
    compute_batch_norm_gradients,
    compute_batch_statistics,
)
from inknet.nn.graph import ActivationBuffer, GraphBuilder
from inknet.nn.ops.elementwise import add_moment_sums
from inknet.nn.ops.pooling import Window, add_max_pool

_RUNNING_STATISTICS = "running_mean", "running_variance", "running_count"


def fold_batch_norm(weights: Mapping[str, FloatArray]) -> tuple[FloatArray, FloatArray]:
    """Return the filters and bias of one convolution that includes its running normalization."""
    variance = weights["running_variance"].clip(0)
    slope = (weights["scale"] / np.sqrt(variance + EPSILON)).astype(np.float32)
    filters = weights["weights"] * slope[:, None, None, None]
    return filters, weights["bias"] - slope * weights["running_mean"]


def add_batch_norm(
    graph: GraphBuilder,
    prefix: str,
    source: ActivationBuffer,
    weights: Mapping[str, FloatArray],
    activation: int,
    window: Window,
) -> ActivationBuffer:
    """Add `max_pool(activation(batch_norm(source)))` to a training graph, and return its output.

    The normalization is monotonic in each channel, so the pooling runs first and leaves it fewer
    pixels. Each shard reduces all shards' sums for itself, which saves a second barrier.
    """
    channel_count, shard_count = source.shape[-1], len(graph.shards)
    scale, bias = (graph.pack_vector(prefix + name, weights[name]) for name in ("scale", "bias"))
    running = allocate_matrix(shard_count, len(_RUNNING_STATISTICS), channel_count)
    for index, name in enumerate(_RUNNING_STATISTICS):
        running[:, index] = weights[name]
        graph.register_weight(prefix + name, running[0, index, : len(weights[name])].copy)
    statistics, gradients = allocate_matrix(2, shard_count, 2, channel_count)
    forward_maps, backward_maps = allocate_matrix(2, shard_count, 3, channel_count)
    batch = STEP, graph.sample_counts, source.pixel_count

    def bind_forward(rows: slice) -> Task:
        shard, counts = graph.get_shard_index(rows), graph.count_shard_samples(rows)
        results = statistics[shard], running[shard], forward_maps[shard]
        inputs, out = (pooled.view_pixels(buffer.values[rows]) for buffer in (pooled, output))
        return [
            compute_batch_statistics(*batch, input_sums, scale[0], bias[0], *results),
            combine_channels(STEP, counts, inputs, inputs, forward_maps[shard], activation, out),
        ]

    def add_parameter_gradients() -> None:
        assert output.gradient is not None
        sums = add_moment_sums(graph, output, output.gradient, pooled.values, activation)

        def bind_reduction(rows: slice) -> Task:
            shard = graph.get_shard_index(rows)
            results = gradients[shard], backward_maps[shard]
            return [
                compute_batch_norm_gradients(*batch, sums, scale[0], statistics[shard], *results)
            ]

        graph.add_barrier()
        graph.add_shard_calls(bind_reduction)
        graph.add_update(f"{prefix}bias", bias, gradients[:1, :1])
        graph.add_update(f"{prefix}scale", scale, gradients[:1, 1:])

    def bind_input_gradient(rows: slice) -> Task:
        assert source.gradient is not None
        counts, affine = graph.count_shard_samples(rows), backward_maps[graph.get_shard_index(rows)]
        inputs, deltas = (source.view_pixels(x[rows]) for x in (source.values, source.gradient))
        return [combine_channels(STEP, counts, deltas, inputs, affine, LINEAR, deltas)]

    input_sums = add_moment_sums(graph, source, source.values, source.values)
    graph.register_backward(lambda: graph.add_shard_calls(bind_input_gradient))
    pooled = source if window == (1, 1) else add_max_pool(graph, source, window, scale[0])
    # The backward pass turns the output's gradient into the input's in place.
    values = graph.allocate_activation(pooled.shape, requires_gradient=False).values
    output = ActivationBuffer(pooled.shape, values, pooled.gradient, is_packed=True)
    graph.add_barrier()
    graph.add_shard_calls(bind_forward)
    graph.register_backward(add_parameter_gradients)
    return output
