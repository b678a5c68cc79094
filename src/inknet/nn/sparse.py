"""Sparse input rows, and networks whose first layer reads them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from inknet._utils.typing import Array, FloatArray, IntArray
from inknet.errors import InknetError
from inknet.kernels.activations import activation_backward, apply_bias_activation
from inknet.kernels.arrays import allocate_matrix, copy_to_matrix
from inknet.kernels.jit.runtime import STEP, Task
from inknet.kernels.matmul import matmul
from inknet.kernels.sparse import multiply_sparse_rows
from inknet.nn.graph import ActivationBuffer, GraphBuilder
from inknet.nn.layers import ACTIVATIONS, Dense, Layer

FIRST_WEIGHTS = "0.weights"
_FIRST_BIAS = "0.bias"
_COUNTING_CHUNK = 1 << 20  # `bincount` copies its argument to int64.


@dataclass(frozen=True, eq=False)
class SparseRows:
    """A network's inputs in CSR format.

    Attributes
    ----------
    offsets : int64 array of shape (row_count + 1,)
    indices : int32 array
    values : float32 array
    input_count : int
    """

    offsets: IntArray
    indices: Array
    values: FloatArray
    input_count: int

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.input_count

    @property
    def itemsize(self) -> int:
        return self.values.itemsize

    @property
    def arrays(self) -> tuple[IntArray, Array, FloatArray]:
        """The three arguments that the kernels take."""
        return self.offsets, self.indices, self.values

    @cached_property
    def input_counts(self) -> IntArray:
        """The number of rows in which each input is nonzero."""
        counts, indices = np.zeros(self.input_count, np.int64), self.indices[: self.offsets[-1]]
        for start in range(0, len(indices), _COUNTING_CHUNK):
            counts += np.bincount(indices[start : start + _COUNTING_CHUNK], minlength=len(counts))
        return counts

    def densify_row(self, row: int) -> FloatArray:
        """Return row `row`, of shape (input_count,)."""
        inputs, elements = np.zeros(self.input_count, np.float32), slice(*self.offsets[row:][:2])
        inputs[self.indices[elements]] = self.values[elements]
        return inputs


def check_first_layer(layers: Sequence[Layer]) -> Dense:
    """Return the first layer, or raise InknetError if it cannot read sparse rows."""
    if not isinstance(layers[0], Dense):
        raise InknetError(f"An encoded table needs a Dense first layer, got {layers[0]}.")
    return layers[0]


def add_sparse_network(
    graph: GraphBuilder,
    layers: Sequence[Layer],
    rows: SparseRows,
    batch_indices: IntArray,
    bind_update: Callable[[FloatArray, FloatArray], Task] | None = None,
) -> dict[int, ActivationBuffer]:
    """Add a network that reads `rows[batch_indices[step]]`, and return its outputs by layer index.

    Parameters
    ----------
    graph : GraphBuilder
    layers : sequence of Layer
    rows : SparseRows
    batch_indices : integer array of shape (step_count, batch_size)
    bind_update : callable, required if `graph` trains
        Given the first layer's packed weights and the gradient of its preactivations, returns the
        calls that update those weights.
    """
    layer = check_first_layer(layers)
    activation = ACTIVATIONS.index(layer.activation)
    output = graph.allocate_activation((layer.nodes,))
    weights = graph.get_packed(
        FIRST_WEIGHTS, lambda: copy_to_matrix(graph.weights[FIRST_WEIGHTS].T)
    )
    graph.register_weight(FIRST_WEIGHTS, lambda: weights.T)
    bias = allocate_matrix(1, layer.nodes)
    if layer.bias:
        bias = graph.pack_vector(_FIRST_BIAS, graph.weights[_FIRST_BIAS])

    def bind_forward(shard: slice) -> Task:
        values = output.values[shard]
        return [
            multiply_sparse_rows(STEP, batch_indices[:, shard], *rows.arrays, weights, values),
            apply_bias_activation(values[None], bias, activation, values),
        ]

    def add_backward_calls() -> None:
        gradient = output.gradient
        assert gradient is not None
        assert bind_update is not None
        graph.add_shard_calls(
            lambda shard: [activation_backward(output.values[shard], activation, gradient[shard])]
        )
        graph.add_update_calls(0, bind_update(weights, gradient))
        if layer.bias:
            ones = copy_to_matrix(np.ones((1, len(gradient))))
            bias_gradient = allocate_matrix(1, *bias.shape)
            graph.add_update_calls(-1, [matmul(ones, gradient, bias_gradient[0], False)])
            graph.add_update(_FIRST_BIAS, bias, bias_gradient)

    graph.add_shard_calls(bind_forward)
    graph.register_backward(add_backward_calls)
    outputs = {0: output}
    for index in range(1, len(layers)):
        outputs[index] = layers[index].add_to_graph(graph, f"{index}.", outputs[index - 1])
    return outputs
