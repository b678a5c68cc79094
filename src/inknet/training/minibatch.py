"""Mini-batch training by AdamW or SGD with momentum.

AdamW: Loshchilov and Hutter, "Decoupled Weight Decay Regularization", ICLR 2019.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from inknet._utils.typing import Array, FloatArray, IntArray
from inknet.kernels.arrays import allocate_matrix, choose_shard_count, copy_to_matrix
from inknet.kernels.jit.runtime import STEP, KernelCall, Task
from inknet.kernels.jit.scheduler import Program
from inknet.kernels.muon import bind_muon
from inknet.kernels.optimizers import apply_adamw, apply_sgd
from inknet.kernels.sparse import accumulate_sparse_gradient, apply_rowwise_rmsprop
from inknet.nn.batches import BatchLoader, make_batch_indices
from inknet.nn.graph import ActivationBuffer, GraphBuilder
from inknet.nn.layers import add_layers, count_multiplications
from inknet.nn.model import Model
from inknet.nn.sparse import FIRST_WEIGHTS, SparseRows, add_sparse_network
from inknet.training.augmentation import Augmenter
from inknet.training.losses import Loss
from inknet.training.members import compute_input_rates
from inknet.training.recipes import Recipe

_MIN_SHARD_MULTIPLICATIONS = 600_000  # Per forward pass; below it, synchronisation costs more.
_MIN_RUN_MULTIPLICATIONS = 80_000_000  # Per shard; below it, binding its calls costs more.
_MULTIPLICATIONS_PER_INPUT = 16  # The cost of loading one feature, in multiplications.
_WARMUP_FRACTION = 0.2  # Of the steps of the "triangle" schedule.
_SPARSE_MOMENTUM = 0.5
_SPARSE_DECAY, _FULL_DECAY_ROWS = 4.0, 20_000  # The first layer's multiple of the weight decay.
_LOSS_STRIDE = 16  # float64 values between the shards' losses, against false sharing.


def compute_rate_multipliers(schedule: str, fractions: Array) -> Array:
    """Return the schedule's multiple of the peak rate at each completed fraction of training."""
    if schedule == "triangle":
        warmup, decay = fractions / _WARMUP_FRACTION, (1 - fractions) / (1 - _WARMUP_FRACTION)
        return np.asarray(np.minimum(warmup, decay))
    if schedule == "cosine":
        return np.asarray((1 + np.cos(np.pi * fractions)) / 2)
    return np.ones_like(fractions)


@dataclass
class OptimizerState:
    """The optimiser's state, which a later run can resume from.

    Attributes
    ----------
    step_count : int
        The updates so far, for AdamW's bias correction.
    moments : dict of str to ndarray of shape (2, rows, columns)
        Each packed weight matrix's first moment (SGD's velocity) and second moment. A layer
        on sparse rows has its velocity, and its variances under another key.
    """

    step_count: int = 0
    moments: dict[str, FloatArray] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the alignment and row padding that pickling drops."""
        self.step_count = state["step_count"]
        self.moments = {name: copy_to_matrix(values) for name, values in state["moments"].items()}


class MinibatchTrainer:
    """A Trainer whose step is one batch's forward pass, backward pass and weight update.

    Parameters
    ----------
    model : Model
        Supplies the layers, the initial weights and the preprocessing.
    recipe : Recipe
    samples : ndarray of shape (sample_count, feature_count), or the SparseRows of a table
    row_count : int
        The number of samples in an epoch.
    threads : int
    loss : Loss
    optimizer_state : OptimizerState
        Updated in place.

    Attributes
    ----------
    packed_weights : dict of str to ndarray
        The weights that training updates, as in `GraphBuilder`.
    """

    def __init__(
        self,
        model: Model,
        recipe: Recipe,
        samples: Array | SparseRows,
        row_count: int,
        threads: int,
        loss: Loss,
        optimizer_state: OptimizerState,
    ) -> None:
        self._recipe, self._optimizer_state = recipe, optimizer_state
        self._batch_size = batch_size = min(recipe.batch, row_count)
        self._batch_indices = make_batch_indices(np.zeros(row_count), batch_size)
        self.step_count, self._epoch_index = len(self._batch_indices), 0
        self._rates = np.zeros(self.step_count, np.float32)
        self._step_offset = np.zeros(1, np.int64)  # The optimiser's steps before this epoch.

        # The shard count is independent of `threads`, and so is the order of every summation.
        sample_cost = 0  # Sparse rows take one shard, as their update is one task.
        if not isinstance(samples, SparseRows):
            sample_cost = count_multiplications(model.layers, model.shape)
            sample_cost += _MULTIPLICATIONS_PER_INPUT * samples.shape[1]
        step_limit = batch_size * sample_cost // _MIN_SHARD_MULTIPLICATIONS
        run_limit = recipe.epochs * row_count * sample_cost // _MIN_RUN_MULTIPLICATIONS
        shard_count = choose_shard_count(min(step_limit, run_limit))
        self._threads = threads = min(threads, shard_count)
        self.packed_weights: dict[str, FloatArray] = {}
        self._graph = graph = GraphBuilder(
            model.weights, batch_size, self, threads, shard_count, self.packed_weights
        )
        graph.sample_counts = (self._batch_indices >= 0).sum(axis=1)
        self._losses = np.zeros((len(graph.shards), _LOSS_STRIDE))

        self.augmenter: Augmenter | None = None
        if isinstance(samples, SparseRows):
            output = self._add_sparse_network(model, samples)[len(model.layers) - 1]
        else:
            output = self._add_network(model, samples)[len(model.layers) - 1]

        def bind_loss(rows: slice) -> Task:
            total = self._losses[graph.get_shard_index(rows)]
            return loss.bind_calls(self._batch_indices, output, rows, total)

        graph.add_shard_calls(bind_loss)
        self._stages = graph.build_training_stages()

    @cached_property
    def program(self) -> Program:
        return Program(self._stages, self._threads)

    def get_calls(self) -> Task:
        """Return the calls of one step in an order in which one thread can run them."""
        return [call for stage in self._stages for task in stage for call in task]

    def _add_network(self, model: Model, samples: Array) -> dict[int, ActivationBuffer]:
        graph, loader = self._graph, BatchLoader(model.preprocessor, self._batch_size)
        if self._recipe.distortion:
            self.augmenter = Augmenter(self._recipe.distortion, loader, graph.seed)

        def bind_inputs(rows: slice) -> Task:
            calls = [
                loader.make_load_call(samples, self._batch_indices, rows),
                *loader.make_deskew_calls(rows),
            ]
            return [*calls, self.augmenter.bind(rows)] if self.augmenter else calls

        graph.add_shard_calls(bind_inputs)
        return add_layers(graph, model.layers, ActivationBuffer(loader.shape, loader.values))

    def _add_sparse_network(self, model: Model, rows: SparseRows) -> dict[int, ActivationBuffer]:
        recipe, encoding = self._recipe, model.preprocessor.encoding
        assert encoding is not None
        multipliers = compute_input_rates(encoding, rows)
        # Like a prior, the decay counts for less the more rows there are.
        decay = recipe.weight_decay * _SPARSE_DECAY * min(1, _FULL_DECAY_ROWS / len(rows))
        momentum, sgd_scale = _SPARSE_MOMENTUM, 0.0
        if recipe.optimiser == "sgd":
            momentum, sgd_scale = float(recipe.momentum), 1 / self._batch_size
        coefficients = STEP, self._rates, multipliers, decay, momentum, sgd_scale

        def bind_first_update(weights: FloatArray, gradient: FloatArray) -> Task:
            moments, variance_name = self._optimizer_state.moments, f"{FIRST_WEIGHTS}.variance"
            if FIRST_WEIGHTS not in moments:
                moments[FIRST_WEIGHTS] = allocate_matrix(1, *weights.shape)
                moments[variance_name] = allocate_matrix(1, len(weights), 2)
            velocity, variances = moments[FIRST_WEIGHTS][0], moments[variance_name][0]
            activity = np.zeros(len(weights), np.int64), np.zeros(len(weights) + 2, np.int64)
            batch = STEP, self._batch_indices, *rows.arrays
            operands = *activity, weights, velocity, variances
            return [
                accumulate_sparse_gradient(*batch, gradient, velocity, *activity),
                apply_rowwise_rmsprop(*coefficients, *operands),
            ]

        arguments = model.layers, rows, self._batch_indices, bind_first_update
        return add_sparse_network(self._graph, *arguments)

    def bind_update(
        self, name: str, weights: FloatArray, rows: slice, partial_gradients: FloatArray
    ) -> KernelCall:
        """Return the call that updates `weights[rows]` from the sum of `partial_gradients`."""
        recipe, moments = self._recipe, self._optimizer_state.moments
        if name not in moments:
            moments[name] = allocate_matrix(2, *weights.shape)
        first_moment, second_moment = moments[name][:, rows]
        weight_decay = float(recipe.weight_decay) if name.endswith("weights") else 0.0
        operands = 1 / self._batch_size, partial_gradients, weights[rows], first_moment
        if recipe.optimiser == "sgd":
            return apply_sgd(STEP, self._rates, weight_decay, float(recipe.momentum), *operands)
        return apply_adamw(
            STEP, self._rates, self._step_offset, weight_decay, *operands, second_moment
        )

    def bind_filter_update(
        self, name: str, weights: FloatArray, partial_gradients: FloatArray
    ) -> Task:
        """Return Muon's calls for a hidden convolution, or none for the other optimizers."""
        recipe, moments = self._recipe, self._optimizer_state.moments
        if recipe.optimiser != "muon":
            return []
        velocity = moments.setdefault(name, allocate_matrix(2, *weights.shape))[0]
        coefficients = float(recipe.weight_decay), float(recipe.momentum)
        return bind_muon(self._rates, *coefficients, partial_gradients, weights, velocity)

    def begin_epoch(self, rows: IntArray, rng: np.random.Generator) -> None:
        """Shuffle `rows` into batches, schedule each step's rate, and reset the loss."""
        recipe, steps = self._recipe, np.arange(self.step_count)
        indices = self._batch_indices.reshape(-1)
        indices[: len(rows)], indices[len(rows) :] = rng.permutation(rows), -1
        self._graph.seed[0], self._losses[:] = rng.integers(2**62), 0
        fractions = (self._epoch_index + (steps + 0.5) / self.step_count) / recipe.epochs
        self._rates[:] = recipe.rate * compute_rate_multipliers(recipe.schedule, fractions)
        self._step_offset[0] = self._optimizer_state.step_count
        self._epoch_index += 1
        self._optimizer_state.step_count += self.step_count

    def get_loss(self) -> float:
        """Return the loss summed over the samples processed since `begin_epoch`."""
        return float(self._losses.sum())

    def get_weights(self) -> dict[str, FloatArray]:
        """Return a copy of the current weights, keyed as in `Model.weights`."""
        return self._graph.get_weights()
