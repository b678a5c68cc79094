"""Networks on encoded tables: initial weights, and the conversion of an ensemble to one network.

In the merged network, the first layer's rows are the members' rows in turn, later hidden layers
are block-diagonal, and the output layer averages the members' logits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from inknet._utils.typing import Array, FloatArray
from inknet.kernels.sparse import HAT_INPUT
from inknet.nn.encoding import CATEGORY_INPUT, MAX_COMPLETE_VOCABULARY, TableEncoding
from inknet.nn.layers import Dense, Layer, compute_weight_shapes, initialize_weights
from inknet.nn.sparse import FIRST_WEIGHTS, SparseRows

# The first layer's rate is this multiple of the recipe's, times the factors below.
_INPUT_RATE = 2.5
_HAT_RATE, _FULL_RATE_BINNED_COLUMNS = 0.7, 8  # With more binned columns, the hats' rate falls.
_FULL_RATE_FREQUENCY, _FREQUENCY_POWER = 0.1, 0.25  # A rarer input's rate falls as this power.
_MIN_FREQUENCY_RATIO = 0.004  # Below it, the rate falls no further.
_LARGE_VOCABULARY_GAIN = 0.05  # Not 0, which would leave ReLU nodes without a gradient.
_FULL_GAIN_COUNT = 20  # A category that is rarer than this starts with smaller weights.


def widen_layers(layers: Sequence[Layer], member_count: int) -> tuple[Layer, ...]:
    """Return the merged network's hidden layers, given one member's."""
    return tuple(
        replace(layer, nodes=layer.nodes * member_count) if isinstance(layer, Dense) else layer
        for layer in layers
    )


def _locate_blocks(
    layers: Sequence[Layer], name: str, shape: Sequence[int], member: int
) -> tuple[slice, ...]:
    """Return the index of a member's array, which has `shape`, in the merged array `name`."""
    layer_index = int(name.partition(".")[0])
    is_shared = layer_index == len(layers) - 1, layer_index == 0  # The outputs and the inputs.
    return tuple(
        slice(0, size) if shared else slice(member * size, (member + 1) * size)
        for size, shared in zip(shape, is_shared, strict=False)
    )


def merge_weights(
    layers: Sequence[Layer], members: Sequence[Mapping[str, Array]]
) -> dict[str, FloatArray]:
    """Return the merged network's weights. `layers` are one member's, with its output layer."""
    merged = {}
    for name, first in members[0].items():
        blocks = [_locate_blocks(layers, name, first.shape, index) for index in range(len(members))]
        merged[name] = np.zeros([axis.stop for axis in blocks[-1]], np.float32)
        for block, member in zip(blocks, members, strict=True):
            merged[name][block] += member[name]
        if name.startswith(f"{len(layers) - 1}."):
            merged[name] /= len(members)
    return merged


def split_weights(
    layers: Sequence[Layer], merged: Mapping[str, FloatArray], member_count: int
) -> list[dict[str, FloatArray]]:
    """Return members' weights that `merge_weights` converts to `merged`."""
    shapes = compute_weight_shapes(layers, merged[FIRST_WEIGHTS].shape[1:])
    members = [
        {name: merged[name][_locate_blocks(layers, name, shapes[name], index)] for name in shapes}
        for index in range(member_count)
    ]
    if len(layers) > 1:
        name = f"{len(layers) - 1}.weights"
        for member in members:
            member[name] = member[name] * member_count
    return members


def initialize_table_weights(
    layers: Sequence[Layer], member_count: int, encoding: TableEncoding, row_size: float, seed: int
) -> dict[str, FloatArray]:
    """Return an untrained merged network's weights.

    Parameters
    ----------
    layers : one member's layers, with its output layer
    member_count : int
    encoding : TableEncoding
    row_size : the number of cells in a typical row, which is the first layer's effective fan-in
    seed : int
    """
    rng, shape = np.random.default_rng(seed), (encoding.input_count,)
    compute_weight_shapes([*widen_layers(layers[:-1], member_count), layers[-1]], shape)
    # Random weights on bins and on rare categories would be noise that training must remove.
    gains = np.full(shape, (encoding.input_count / row_size) ** 0.5, np.float32)
    gains[encoding.input_groups == HAT_INPUT] = 0
    is_large = (encoding.vocabulary_sizes > MAX_COMPLETE_VOCABULARY).repeat(
        np.diff(encoding.input_offsets)
    )
    counts = encoding.category_counts[encoding.category_counts > 0]
    gains[encoding.input_groups == CATEGORY_INPUT] *= np.sqrt(
        (counts / _FULL_GAIN_COUNT).clip(max=1)
    )
    gains[is_large] *= _LARGE_VOCABULARY_GAIN
    members = [initialize_weights(layers, shape, rng) for _ in range(member_count)]
    for member in members:
        member[FIRST_WEIGHTS] *= gains
    return merge_weights(layers, members)


def compute_input_rates(encoding: TableEncoding, inputs: SparseRows) -> FloatArray:
    """Return each input's multiple of the learning rate: less for bins and for rare inputs."""
    frequencies = np.maximum(inputs.input_counts, 1) / len(inputs)
    rates = (
        _INPUT_RATE
        * (frequencies / _FULL_RATE_FREQUENCY).clip(_MIN_FREQUENCY_RATIO, 1) ** _FREQUENCY_POWER
    )
    crowding = max(1, np.count_nonzero(encoding.knot_counts > 0) / _FULL_RATE_BINNED_COLUMNS)
    rates[encoding.input_groups == HAT_INPUT] *= _HAT_RATE / crowding**0.5
    return np.asarray(rates, np.float32)
