"""The trainer for the book's network: one update per sample, computed in blocks for speed."""

from collections.abc import Mapping, Sequence

import numpy as np

from inknet._utils.typing import Array, FloatArray, IntArray
from inknet.kernels.arrays import allocate_matrix, copy_to_matrix, round_up, split_evenly
from inknet.kernels.jit.runtime import STEP, MatrixList, Stage
from inknet.kernels.jit.scheduler import Program
from inknet.kernels.matmul import matmul, transpose
from inknet.kernels.online_sgd import BLOCK_SIZE, GRAM_COLUMNS, train_block
from inknet.nn.batches import BatchLoader
from inknet.nn.layers import ACTIVATIONS, Dense, Layer
from inknet.nn.model import Model
from inknet.nn.ops.dense import partition_inputs
from inknet.nn.preprocessing import Preprocessor
from inknet.training.augmentation import Augmenter, Distortion
from inknet.training.recipes import Recipe

TARGET_LOW, TARGET_HIGH = 0.01, 0.99  # The book's targets, which a sigmoid can reach.
# Loading and transposing an input costs as much as this many nodes, and threads can share it.
_MIN_PARTITION_WIDTH = 160
_BLOCK_ROWS = slice(0, BLOCK_SIZE)


class OnlineState:
    """The parameters and buffers of a book network, in the layout of `kernels.online_sgd`.

    Parameters
    ----------
    layers : sequence of Dense
        All layers, the output layer last.
    weights : mapping of str to ndarray
        Keyed as in `Model.weights`. The arrays are copied.
    learning_rate : float
    rule : {"book", "gradient"}
    """

    def __init__(
        self, layers: Sequence[Layer], weights: Mapping[str, Array], learning_rate: float, rule: str
    ) -> None:
        self.layers = tuple(layer for layer in layers if isinstance(layer, Dense))
        matrices = [copy_to_matrix(weights[f"{index}.weights"]) for index in range(len(layers))]
        self.matrices = MatrixList(matrices)
        width = round_up(max(max(matrix.shape) for matrix in matrices))
        self.activations, errors = allocate_matrix(2, len(layers) + 1, width)
        self.biases, scaled_deltas = allocate_matrix(2, len(layers), width)
        for name, bias in self.get_parameters().items():
            if name.endswith("bias"):
                bias[:] = weights[name]
        self.learning_rate = np.array([learning_rate], np.float32)
        options = np.array(
            [(ACTIVATIONS.index(layer.activation), layer.bias) for layer in self.layers], np.int64
        )
        # The leading arguments of `query`, and of `train_sample` and `train_block`.
        self.query_arguments = self.matrices, self.biases, options, self.activations
        self.train_arguments = (
            *self.query_arguments,
            errors,
            scaled_deltas,
            self.learning_rate,
            rule == "gradient",
        )

    def get_parameters(self) -> dict[str, FloatArray]:
        """Return views of the matrices and biases, keyed as in `Model.weights`."""
        parameters = {}
        for index, layer in enumerate(self.layers):
            parameters[f"{index}.weights"] = self.matrices[index]
            if layer.bias:
                parameters[f"{index}.bias"] = self.biases[index, : layer.nodes]
        return parameters


class OnlineTrainer:
    """A `Trainer` that applies the book's update after every sample.

    A step has two stages. The first trains on one block of samples while it loads the next. The
    second applies that block's deferred update to the first matrix, and multiplies the next block
    by the result. `kernels.online_sgd.train_block` has the algebra.

    Parameters
    ----------
    state : OnlineState
        Modified by training, except for its first matrix. Read the result from `get_weights`.
    samples : ndarray of shape (sample_count, feature_count)
    preprocessor : Preprocessor
        The transform from `samples` to inputs.
    targets : ndarray of shape (target_count, output_count)
    target_indices : ndarray of shape (sample_count,)
        Each sample's row of `targets`.
    max_row_count : int
        The number of samples in the longest epoch.
    threads : int
    distortion : Distortion, optional
    """

    def __init__(
        self,
        state: OnlineState,
        samples: Array,
        preprocessor: Preprocessor,
        targets: Array,
        target_indices: IntArray,
        max_row_count: int,
        threads: int,
        distortion: Distortion | None = None,
    ) -> None:
        self._state, self._target_indices = state, target_indices
        self._input_offset = np.float32(preprocessor.input_offset)
        self.step_count = _count_steps(max_row_count)
        self._order, self._target_order = np.zeros((2, self.step_count, BLOCK_SIZE), np.int64)
        self._seed, self._loss = np.zeros(1, np.int64), np.zeros(1)

        # A row for each input: its weights, then its value in each sample of the block. So one
        # product gives both the block's preactivations and its Gram matrix.
        node_count, input_count = state.matrices[0].shape
        operand = allocate_matrix(input_count, round_up(node_count) + GRAM_COLUMNS)
        self._first_matrix, block_columns = operand[:, :node_count], operand[:, -GRAM_COLUMNS:]
        transpose(state.matrices[0], self._first_matrix).run()
        self._offset_terms = allocate_matrix(2, node_count)
        block_deltas = allocate_matrix(BLOCK_SIZE, node_count)
        partitions = partition_inputs(input_count, max(operand.shape[1], _MIN_PARTITION_WIDTH))
        products = allocate_matrix(len(partitions), BLOCK_SIZE, operand.shape[1])

        # A buffer for each partition avoids false sharing, but image transforms need whole rows.
        loaders = [BatchLoader(preprocessor, GRAM_COLUMNS) for _ in partitions]
        self.augmenter = Augmenter(distortion, loaders[0], self._seed) if distortion else None
        if self.augmenter or preprocessor.deskew:
            loaders = loaders[:1] * len(partitions)
            load_stage = self._plan_image_loading(loaders[0], samples, threads)
        else:
            load_stage = self._plan_partitioned_loading(loaders, samples, partitions)

        product_stage = []
        for loader, inputs, partial_products in zip(loaders, partitions, products, strict=True):
            loader.values[BLOCK_SIZE] = 1
            previous_block = block_columns[inputs, _BLOCK_ROWS]
            update = matmul(previous_block, block_deltas, self._first_matrix[inputs], True)
            advance = transpose(loader.values[:, inputs], block_columns[inputs])
            block = loader.values[_BLOCK_ROWS, inputs]
            multiply = matmul(block, operand[inputs], partial_products, False)
            product_stage.append([update, advance, multiply])

        train = train_block(
            *state.train_arguments,
            STEP,
            self._target_order,
            np.ascontiguousarray(targets, np.float32),
            products,
            float(self._input_offset),
            self._offset_terms,
            block_deltas,
            self._loss,
        )
        load_stage[0].insert(0, train)
        self.program = Program([load_stage, product_stage], threads)

    def _plan_image_loading(self, loader: BatchLoader, samples: Array, threads: int) -> Stage:
        """Return tasks that each load and transform some of the block's images."""
        return [
            [
                loader.make_load_call(samples, self._order, rows),
                *loader.make_deskew_calls(rows),
                *([self.augmenter.bind(rows)] if self.augmenter else []),
            ]
            for rows in split_evenly(BLOCK_SIZE, threads, 1)
        ]

    def _plan_partitioned_loading(
        self, loaders: list[BatchLoader], samples: Array, partitions: list[slice]
    ) -> Stage:
        """Return tasks that each load one partition of the block's inputs."""
        tasks = [
            [loader.make_load_call(samples, self._order, _BLOCK_ROWS, inputs)]
            for loader, inputs in zip(loaders, partitions, strict=True)
        ]
        if len(partitions) > 1 and samples.itemsize > 1:
            # Floats load slowly and the first task also trains, so the second takes half its rows.
            tasks[0] = []
            for task, rows in zip(tasks, split_evenly(BLOCK_SIZE, 2, 1), strict=False):
                task.append(loaders[0].make_load_call(samples, self._order, rows, partitions[0]))
        return tasks

    def begin_epoch(self, rows: IntArray, rng: np.random.Generator) -> None:
        """Prepare an epoch over the sample indices `rows`, in that order, and reset the loss."""
        self.step_count = _count_steps(len(rows))
        self._order[:] = self._target_order[:] = -1
        self._order.reshape(-1)[: len(rows)] = rows
        self._target_order[1:].reshape(-1)[: len(rows)] = self._target_indices[rows]
        self._seed[0], self._loss[0] = rng.integers(2**62), 0
        # Apply the deferred update of the input offset and recompute its preactivations, so that
        # float32 error does not accumulate across epochs.
        self._first_matrix += self._offset_terms[1]
        self._offset_terms[1] = 0
        self._offset_terms[0] = self._input_offset * self._first_matrix.sum(axis=0, dtype=float)

    def get_loss(self) -> float:
        """Return the squared error summed over the samples since `begin_epoch`."""
        return float(self._loss[0])

    def get_weights(self) -> dict[str, FloatArray]:
        """Return a copy of the current weights, keyed as in `Model.weights`."""
        parameters = self._state.get_parameters()
        parameters["0.weights"] = (self._first_matrix + self._offset_terms[1]).T
        return {name: np.array(values, order="C") for name, values in parameters.items()}


def create_online_trainer(
    model: Model, recipe: Recipe, samples: Array, labels: IntArray, row_count: int, threads: int
) -> OnlineTrainer:
    """Return a trainer that starts from `model` and uses the book's one-hot targets.

    Parameters
    ----------
    model : Model
    recipe : Recipe
        A book recipe whose `rule` is set.
    samples : ndarray of shape (sample_count, feature_count)
    labels : ndarray of shape (sample_count,)
        Indices into `model.classes`.
    row_count : int
        The number of samples in an epoch.
    threads : int
    """
    targets = np.full((len(model.classes),) * 2, TARGET_LOW, np.float32)
    np.fill_diagonal(targets, TARGET_HIGH)
    state = OnlineState(model.layers, model.weights, recipe.rate, str(recipe.rule))
    return OnlineTrainer(
        state, samples, model.preprocessor, targets, labels, row_count, threads, recipe.distortion
    )


def _count_steps(row_count: int) -> int:
    """Return the block count plus one: the first step only loads, and the last only trains."""
    return -(-row_count // BLOCK_SIZE) + 1
