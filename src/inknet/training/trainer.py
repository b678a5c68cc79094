"""The Trainer protocol, and the loop that runs any trainer for a sequence of epochs."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np

from inknet._utils.typing import FloatArray, IntArray
from inknet.kernels.jit.cache import get_runtime_seconds
from inknet.kernels.jit.scheduler import Program
from inknet.training.augmentation import Augmenter

_CHUNK_SECONDS = 0.04  # Python handles Ctrl-C and reports progress only between chunks.
_MAX_CHUNK_GROWTH = 32  # Bounds the effect of one mistimed chunk on the size of the next.
_TIMER_RESOLUTION = 1e-9


class Trainer(Protocol):
    """A training algorithm bound to its samples, targets and weights.

    Attributes
    ----------
    program : Program
        The kernel calls of one step.
    step_count : int
        The number of steps in the current epoch.
    augmenter : Augmenter or None
        The augmentation that `program` applies, if any.
    """

    step_count: int
    augmenter: Augmenter | None

    @property
    def program(self) -> Program: ...

    def begin_epoch(self, rows: IntArray, rng: np.random.Generator) -> None:
        """Prepare an epoch over the sample indices `rows`, and reset the loss."""

    def get_loss(self) -> float:
        """Return the loss summed over the samples processed since `begin_epoch`."""

    def get_weights(self) -> dict[str, FloatArray]:
        """Return a copy of the current weights, keyed as in `Model.weights`."""


def run_epochs(
    trainer: Trainer,
    epoch_rows: Iterable[IntArray],
    rng: np.random.Generator,
    min_chunk_count: int = 1,
) -> Iterator[tuple[int, float]]:
    """Run the trainer's steps in chunks of about 40 ms, and yield after each chunk.

    Parameters
    ----------
    trainer : Trainer
        Its weights are updated in place.
    epoch_rows : iterable of ndarray of shape (row_count,)
        The sample indices of each epoch.
    rng : Generator
        The source of shuffling, dropout and augmentation.
    min_chunk_count : int
        The minimum number of chunks in an epoch that has at least that many steps.

    Yields
    ------
    epoch_index : int
        The current epoch, from 0.
    fraction : float
        The completed fraction of that epoch; exactly 1 after its last step.
    """
    chunk_size = 1
    for epoch_index, rows in enumerate(epoch_rows):
        trainer.begin_epoch(rows, rng)
        step_count, first_step = trainer.step_count, 0
        max_chunk_size = max(1, step_count // min_chunk_count)
        while first_step < step_count:
            stop_step = min(first_step + min(chunk_size, max_chunk_size), step_count)
            start_time = get_runtime_seconds()
            trainer.program.run(first_step, stop_step)
            elapsed = get_runtime_seconds() - start_time + _TIMER_RESOLUTION
            target_size = int((stop_step - first_step) * _CHUNK_SECONDS / elapsed)
            chunk_size = max(1, min(target_size, _MAX_CHUNK_GROWTH * chunk_size))
            first_step = stop_step
            yield epoch_index, stop_step / step_count
