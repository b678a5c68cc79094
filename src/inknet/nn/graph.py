"""The static computation graph: the buffers and kernel calls of one step.

Operations add their forward calls in order and register a function that adds their backward
calls. All slicing happens here, once, so running a step involves no Python.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod
from typing import Protocol

import numpy as np

from inknet._utils.typing import Array, FloatArray, IntArray, Shape
from inknet.kernels.arrays import (
    CACHE_LINE_FLOATS,
    allocate_aligned,
    allocate_matrix,
    copy_to_matrix,
    round_up,
    split_evenly,
)
from inknet.kernels.jit.runtime import KernelCall, Stage, Task

SHARD_ALIGNMENT = 8  # A shard of the batch starts at a multiple of this many samples.
# Every packed image is followed by two spare pixels, for the parts of a tile outside the image.
ZERO_PIXEL, DISCARD_PIXEL = range(2)
SPARE_PIXEL_COUNT = 2
_MIN_SCRATCH_FLOATS = 1 << 18  # Fits most operations, so that they share one allocation.


@dataclass(frozen=True)
class ActivationBuffer:
    """The values that pass between two layers.

    Attributes
    ----------
    shape
        One sample's shape: (features,) or (height, width, channels).
    values : (batch, floats)
    gradient : (batch, floats), or None if no earlier layer has parameters to train
    is_packed
        True if each pixel is padded with zeros to whole vectors and each image is followed by
        the spare pixels. The network's input is not packed.
    """

    shape: Shape
    values: FloatArray
    gradient: FloatArray | None = None
    is_packed: bool = False

    @property
    def pixel_count(self) -> int:
        return prod(self.shape[:-1])

    @property
    def depth(self) -> int:
        """Floats in one pixel, padding included."""
        return int(self.values.shape[1]) // self.pixel_count

    def view_pixels(self, rows: FloatArray) -> FloatArray:
        """Return a (count, pixels, channels) view of (count, floats) rows."""
        return rows.reshape(len(rows), self.pixel_count, self.depth)[..., : self.shape[-1]]

    def unpack(self, rows: FloatArray) -> FloatArray:
        """Return a (count, *shape) view of (count, floats) rows."""
        return rows.reshape(len(rows), *self.shape[:-1], self.depth)[..., : self.shape[-1]]

    def pack(self, samples: FloatArray) -> FloatArray:
        """Return (count, floats) rows for `samples`, whose first axis is the count."""
        if self.depth == self.shape[-1]:
            return samples.reshape(len(samples), -1)
        rows = np.zeros((len(samples), self.values.shape[1]), np.float32)
        self.unpack(rows)[...] = samples.reshape(len(samples), *self.shape)
        return rows


@dataclass(frozen=True)
class Partition:
    """One of `count` tasks that share an operation on the samples `rows`.

    `task_index` is unique among the tasks that may run at the same time.
    """

    rows: slice
    task_index: int
    index: int = 0
    count: int = 1

    def select(self, item_count: int, multiple: int = 1) -> slice:
        """Return this task's range of `item_count` items, which may be empty."""
        ranges = split_evenly(item_count, self.count, multiple)
        return ranges[self.index] if self.index < len(ranges) else slice(0, 0)


class Optimizer(Protocol):
    """Binds the weight updates of a training step."""

    def bind_update(
        self, name: str, weights: FloatArray, rows: slice, partial_gradients: FloatArray
    ) -> KernelCall:
        """Return the call that updates `weights[rows]` from `partial_gradients.sum(axis=0)`."""

    def bind_filter_update(
        self, name: str, weights: FloatArray, partial_gradients: FloatArray
    ) -> Task:
        """Return the calls that update a hidden convolution's filters as a whole, if any."""


class GraphBuilder:
    """Collects the kernel calls of one training step or forward pass.

    Parameters
    ----------
    weights
        The network's arrays by name, in their stored layout.
    batch_size
    optimizer
        None builds a forward pass for inference.
    thread_count
        Threads that will run the step. It must not affect any result.
    shard_count
        The most slices that the batch is split into. Gradients are summed shard by shard, so this
        must depend on the problem's size alone.
    packed_weights
        A cache of the weights in the kernels' layouts, which inference graphs can share.

    Attributes
    ----------
    shards : list of slice
    seed : (1,)
        Seeds the step's random draws. The trainer sets it for each epoch.
    sample_counts : (steps,)
        Real samples in each step's batch. A trainer with partial batches replaces it before it
        adds layers.
    activation_floats : int
        The size of the activations allocated so far, without their gradients.
    """

    def __init__(
        self,
        weights: Mapping[str, FloatArray],
        batch_size: int,
        optimizer: Optimizer | None = None,
        thread_count: int = 1,
        shard_count: int = 1,
        packed_weights: dict[str, FloatArray] | None = None,
    ) -> None:
        self.weights, self.batch_size, self.thread_count = weights, batch_size, thread_count
        self.shards = split_evenly(batch_size, shard_count, SHARD_ALIGNMENT)
        self.seed = np.zeros(1, np.int64)
        self.sample_counts = np.array([batch_size], np.int64)
        self.stages: list[Stage] = []
        self.activation_floats = 0
        self._optimizer = optimizer
        self._packed_weights = {} if packed_weights is None else packed_weights
        self._weight_readers: dict[str, Callable[[], Array]] = {}
        self._backward_builders: list[Callable[[], None]] = []
        self._shard_stage: Stage | None = None
        self._shard_stages: list[Stage] = []
        self._update_stages: defaultdict[int, Stage] = defaultdict(
            lambda: [[] for _ in range(thread_count)]
        )
        self._scratch: dict[tuple[int, str], FloatArray] = {}
        self._filter_update_costs = np.zeros(thread_count)  # Multiplications for each thread.
        self._random_stream_count = 0

    @property
    def is_training(self) -> bool:
        return self._optimizer is not None

    def allocate_activation(
        self, shape: Shape, requires_gradient: bool = True, depth: int | None = None
    ) -> ActivationBuffer:
        """Return a zeroed buffer. It is packed, unless `depth` is not a whole number of vectors."""
        depth = depth or round_up(shape[-1])
        float_count = prod(shape[:-1]) * depth
        self.activation_floats += self.batch_size * float_count

        def allocate_rows() -> FloatArray:
            if len(shape) == 1:
                return allocate_matrix(self.batch_size, shape[0])
            # `transpose` reads whole vectors of rows for a dense layer's gradient.
            row_count = round_up(self.batch_size) if self.is_training else self.batch_size
            row_stride = round_up(float_count + SPARE_PIXEL_COUNT * depth, CACHE_LINE_FLOATS)
            return allocate_aligned(row_count, row_stride)[: self.batch_size, :float_count]

        gradient = allocate_rows() if requires_gradient and self.is_training else None
        return ActivationBuffer(shape, allocate_rows(), gradient, depth == round_up(depth))

    def get_scratch(self, task_index: int, name: str, *shape: int) -> FloatArray:
        """Return uninitialized memory that all of a task's operations share under `name`."""
        key, float_count = (task_index, name), prod(shape)
        if key not in self._scratch or len(self._scratch[key]) < float_count:
            self._scratch[key] = allocate_aligned(max(float_count, _MIN_SCRATCH_FLOATS))
        return self._scratch[key][:float_count].reshape(shape)

    def allocate_random_stream(self) -> int:
        """Return a new index from 1 on, which separates one operation's draws from the others'."""
        self._random_stream_count += 1
        return self._random_stream_count

    def get_shard_index(self, rows: slice) -> int:
        """Return the position of `rows` in `shards`."""
        return self.shards.index(rows)

    def get_task_index(self, rows: slice) -> int:
        """Return the index of the task that runs shard `rows`, for `get_scratch`."""
        return self.get_shard_index(rows) * self.thread_count // len(self.shards)

    def count_shard_samples(self, rows: slice) -> IntArray:
        """Return the number of real samples in shard `rows` at each step."""
        return np.asarray(np.clip(self.sample_counts - rows.start, 0, rows.stop - rows.start))

    def get_packed(self, key: str, pack: Callable[[], FloatArray]) -> FloatArray:
        """Return the cached array `key`, which `pack` creates on first use."""
        if key not in self._packed_weights:
            self._packed_weights[key] = pack()
        return self._packed_weights[key]

    def register_weight(self, name: str, read: Callable[[], Array]) -> None:
        """Register the function that returns array `name`, as trained so far, in stored layout."""
        self._weight_readers[name] = read

    def pack_vector(self, name: str, values: Array) -> FloatArray:
        """Return and register the one-dimensional parameter `name` as a (1, size) matrix."""
        matrix = self.get_packed(name, lambda: copy_to_matrix(values[None]))
        self.register_weight(name, lambda: matrix[0])
        return matrix

    def get_weights(self) -> dict[str, FloatArray]:
        """Return a copy of the current weights in their stored layout."""
        return {name: np.array(self._weight_readers[name](), order="C") for name in self.weights}

    def add_shard_calls(self, bind_calls: Callable[[slice], Task]) -> None:
        """Add `bind_calls(rows)` for each shard. Shards do not wait for each other."""
        if self._shard_stage is None:
            self._shard_stage = [[] for _ in self.shards]
            self.stages.append(self._shard_stage)
            self._shard_stages.append(self._shard_stage)
        for task, rows in zip(self._shard_stage, self.shards, strict=True):
            task += bind_calls(rows)

    def add_partitioned_calls(self, bind_calls: Callable[[Partition], Task]) -> None:
        """Add `bind_calls(partition)` for each shard, or each thread in one sample's inference.

        Every output must be computed by one task, so that the result does not depend on the split.
        """
        count = self.thread_count
        if self.batch_size == 1 and count > 1 and not self.is_training:
            partitions = (Partition(self.shards[0], index, index, count) for index in range(count))
            self.add_stage([bind_calls(partition) for partition in partitions])
        else:
            self.add_shard_calls(
                lambda rows: bind_calls(Partition(rows, self.get_task_index(rows)))
            )

    def add_barrier(self) -> None:
        """Make later calls wait until all earlier calls have finished."""
        self._shard_stage = None

    def add_stage(self, tasks: Stage) -> None:
        """Add tasks that may run in parallel, between two barriers."""
        self.stages.append(tasks)
        self.add_barrier()

    def register_backward(self, add_backward_calls: Callable[[], None]) -> None:
        """Register the function that adds an operation's backward calls when the graph trains."""
        self._backward_builders.append(add_backward_calls)

    def add_update_calls(self, thread: int, calls: Task, phase: int = 0) -> None:
        """Add calls that follow the backward pass.

        The optimizer runs in phase 0. Later phases refresh copies of the weights.
        """
        self._update_stages[phase][thread].extend(calls)

    def add_update(
        self,
        name: str,
        weights: FloatArray,
        partial_gradients: FloatArray,
        rows: slice = slice(None),
        thread: int = -1,
    ) -> None:
        """Add the optimizer's update of `weights[rows]` from `partial_gradients.sum(axis=0)`."""
        assert self._optimizer
        call = self._optimizer.bind_update(name, weights, rows, partial_gradients)
        self.add_update_calls(thread, [call])

    def add_filter_update(
        self, name: str, weights: FloatArray, partial_gradients: FloatArray
    ) -> bool:
        """Add the optimizer's update of a whole filter matrix, or return False if it has none."""
        assert self._optimizer
        calls = self._optimizer.bind_filter_update(name, weights, partial_gradients)
        if calls:
            thread = int(self._filter_update_costs.argmin())
            self._filter_update_costs[thread] += weights.size * weights.shape[1]
            self.add_update_calls(thread, calls)
        return bool(calls)

    def get_forward_calls(self) -> Task:
        """Return the calls so far in an order in which one thread can run them."""
        return [call for stage in self.stages for task in stage for call in task]

    def build_training_stages(self) -> list[Stage]:
        """Add the backward pass, and return all stages of the step. Call it after the loss."""
        while self._backward_builders:
            self._backward_builders.pop()()
        # Shards that share scratch memory, which keeps it in the cache, must run as one task.
        for stage in self._shard_stages if self._scratch else ():
            tasks: Stage = [[] for _ in range(self.thread_count)]
            for rows, calls in zip(self.shards, stage, strict=True):
                tasks[self.get_task_index(rows)] += calls
            stage[:] = tasks
        return [*self.stages, *(stage for _, stage in sorted(self._update_stages.items()))]
