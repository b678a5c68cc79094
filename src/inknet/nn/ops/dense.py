"""The fully connected layer."""

import numpy as np

from inknet._utils.typing import FloatArray
from inknet.kernels.activations import activation_backward, apply_bias_activation
from inknet.kernels.arrays import (
    allocate_matrix,
    choose_shard_count,
    copy_to_matrix,
    round_up,
    split_evenly,
    split_into_chunks,
)
from inknet.kernels.jit.runtime import Task
from inknet.kernels.matmul import matmul, transpose
from inknet.nn.graph import SHARD_ALIGNMENT, ActivationBuffer, GraphBuilder

_MIN_PARTITION_WEIGHTS = 60_000
_MIN_PARTITION_INPUTS = 128
_UPDATE_CHUNK_FLOATS = 6000  # A gradient is computed and applied in chunks that stay in L1.


def partition_inputs(input_count: int, node_count: int) -> list[slice]:
    """Split a large matrix's inputs into slices, so that each thread caches only its own rows.

    The split depends on the sizes alone, so sums run in one order on any number of threads.
    """
    max_count = min(
        input_count * node_count // _MIN_PARTITION_WEIGHTS, input_count // _MIN_PARTITION_INPUTS
    )
    return split_evenly(input_count, choose_shard_count(max_count))


def add_dense(
    graph: GraphBuilder,
    prefix: str,
    source: ActivationBuffer,
    stored_weights: FloatArray,
    stored_bias: FloatArray | None,
    activation: int,
) -> ActivationBuffer:
    """Add `activation(source @ stored_weights.T + stored_bias)`, and return its output."""
    inputs, input_count, node_count = source.values, source.values.shape[1], len(stored_weights)
    output, name = graph.allocate_activation((node_count,)), f"{prefix}weights"
    # One row for each input, so that `matmul` skips a whole row for an input of zero.
    weights = graph.get_packed(name, lambda: copy_to_matrix(source.pack(stored_weights).T))
    graph.register_weight(name, lambda: source.unpack(weights.T).reshape(node_count, -1))
    if stored_bias is None:
        bias = allocate_matrix(1, node_count)
    else:
        bias = graph.pack_vector(f"{prefix}bias", stored_bias)
    partitions = [slice(0, input_count)]
    if graph.is_training:
        partitions = partition_inputs(input_count, node_count)
    partial_sums = allocate_matrix(len(partitions), graph.batch_size, node_count)
    # Threads beyond the partition count split the batch too.
    group_count = -(-graph.thread_count // len(partitions))
    row_groups = split_evenly(graph.batch_size, group_count, SHARD_ALIGNMENT)

    if len(partitions) == 1:
        graph.add_shard_calls(
            lambda rows: [matmul(inputs[rows], weights, partial_sums[0, rows], False)]
        )
    else:
        graph.add_stage(
            [
                [matmul(inputs[rows, partition], weights[partition], sums[rows], False)]
                for partition, sums in zip(partitions, partial_sums, strict=True)
                for rows in row_groups
            ]
        )
    graph.add_shard_calls(
        lambda rows: [
            apply_bias_activation(partial_sums[:, rows], bias, activation, output.values[rows])
        ]
    )

    def add_backward_calls() -> None:
        gradient, input_gradient, transposed = output.gradient, source.gradient, None
        assert gradient is not None
        graph.add_shard_calls(
            lambda rows: [activation_backward(output.values[rows], activation, gradient[rows])]
        )
        if stored_bias is not None:
            _add_bias_update(graph, f"{prefix}bias", bias, gradient)
        if input_gradient is not None:
            transposed = copy_to_matrix(weights.T)
            _add_input_gradient(graph, gradient, transposed, input_gradient, partitions, row_groups)
        _add_weight_update(graph, name, weights, transposed, inputs, gradient)

    graph.register_backward(add_backward_calls)
    return output


def _add_bias_update(
    graph: GraphBuilder, name: str, bias: FloatArray, gradient: FloatArray
) -> None:
    partial_gradients = allocate_matrix(len(graph.shards), *bias.shape)

    def bind_row_sum(rows: slice) -> Task:
        ones = copy_to_matrix(np.ones((1, len(gradient[rows]))))
        return [matmul(ones, gradient[rows], partial_gradients[graph.get_shard_index(rows)], False)]

    graph.add_shard_calls(bind_row_sum)
    graph.add_update(name, bias, partial_gradients)


def _add_input_gradient(
    graph: GraphBuilder,
    gradient: FloatArray,
    transposed: FloatArray,
    out: FloatArray,
    partitions: list[slice],
    row_groups: list[slice],
) -> None:
    if len(partitions) == 1:
        graph.add_shard_calls(lambda rows: [matmul(gradient[rows], transposed, out[rows], False)])
    else:
        graph.add_stage(
            [
                [matmul(gradient[rows], transposed[:, partition], out[rows, partition], False)]
                for partition in partitions
                for rows in row_groups
            ]
        )


def _add_weight_update(
    graph: GraphBuilder,
    name: str,
    weights: FloatArray,
    transposed: FloatArray | None,
    inputs: FloatArray,
    gradient: FloatArray,
) -> None:
    """Compute and apply the gradient chunk by chunk, and refresh the `transposed` copy."""
    input_count, node_count = weights.shape
    chunk_size = round_up(-(-_UPDATE_CHUNK_FLOATS // node_count))
    for thread, thread_rows in enumerate(split_evenly(input_count, graph.thread_count)):
        chunk_gradient = allocate_matrix(1, chunk_size, node_count)
        for chunk in split_into_chunks(thread_rows, chunk_size):
            out = chunk_gradient[0, : chunk.stop - chunk.start]
            call = matmul(inputs[:, chunk], gradient, out, False, transpose_a=True)
            graph.add_update_calls(thread, [call])
            graph.add_update(name, weights, chunk_gradient, chunk, thread)
            if transposed is not None:
                graph.add_update_calls(thread, [transpose(weights[chunk], transposed[:, chunk])])
