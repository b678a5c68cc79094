"""The `table` recipe's ensemble: one network per cross-validation fold, merged into one network.

Each member is trained without its fold. The folds' predictions choose the epoch, calibrate the
probabilities and give a held-out score, and yet every row is trained on. The merged network's
logits are the mean of the members'.
"""

from dataclasses import replace
from math import ceil

import numpy as np

from inknet._utils.typing import Array, FloatArray, IntArray
from inknet.kernels.arrays import copy_to_matrix
from inknet.kernels.jit.runtime import Task
from inknet.kernels.jit.scheduler import Program
from inknet.kernels.sparse import blend_matrices
from inknet.nn.batches import make_batch_indices
from inknet.nn.layers import Layer
from inknet.nn.metrics import Score
from inknet.nn.sparse import SparseRows
from inknet.nn.table_inference import ForwardPass
from inknet.training.augmentation import Augmenter
from inknet.training.calibration import Calibration, LogLossCalibrator, find_rare_classes
from inknet.training.members import merge_weights, split_weights
from inknet.training.splits import assign_folds
from inknet.training.task import TrainingTask, create_minibatch_trainer

_MIN_ROWS_FOR_FOLDS = 40  # With fewer, every member trains on all rows.
_MIN_FOLD_COUNT = 4
# A fold needs only this many rows, this fraction of the data, and this many of the rarest class.
_FOLD_ROWS, _FOLD_FRACTION, _FOLD_RARE_ROWS = 500, 0.025, 40
_MAX_FOLD_LOGITS = 1_000_000
_EVALUATION_BATCH = 48
# The weights' moving average spans about this many steps, but at most this many epochs.
_AVERAGE_STEPS, _MAX_AVERAGE_EPOCHS = 150, 4
_MAX_TRANSFER_ROWS, _MIN_PROBABILITY_SUM = 8000, 0.1

type PackedWeights = dict[str, FloatArray]


class _Member:
    """One network, with the moving average of its weights and the kept epoch's copy of that."""

    def __init__(
        self, task: TrainingTask, inputs: SparseRows, rows: IntArray, max_row_count: int
    ) -> None:
        self.rows, self._model, self._inputs = rows, task.model, inputs
        self.trainer = create_minibatch_trainer(task, inputs, max_row_count)
        self.current = self.trainer.packed_weights
        self.average, self.kept = (
            {name: copy_to_matrix(matrix) for name, matrix in self.current.items()}
            for _ in range(2)
        )

    def bind_logits(self, packed: PackedWeights, rows: IntArray, out: FloatArray) -> Task:
        """Return the calls that write the logits of the samples `rows` to `out`."""
        if not len(rows):
            return []
        network = self._model.layers, self._model.weights, packed
        forward = ForwardPass(*network, self._inputs, make_batch_indices(rows, _EVALUATION_BATCH))
        return forward.bind_all_steps(out)


class EnsembleTrainer:
    """A Trainer whose step is one step of each member. The members run in parallel."""

    augmenter: Augmenter | None = None

    def __init__(self, task: TrainingTask) -> None:
        self._task, member_count = task, task.recipe.members
        self._layers = *task.recipe.layers, task.model.layers[-1]
        folds = _assign_held_out_folds(task)
        self._members = members = _create_members(task, self._layers, folds)
        self.step_count = members[0].trainer.step_count
        self.program = Program([[member.trainer.get_calls() for member in members]], task.threads)

        fold_rows = [task.rows[folds == index] for index in range(member_count)]
        self._rows = np.concatenate(fold_rows)
        self._labels, self._weights = task.labels[self._rows], task.get_sample_weights(self._rows)
        self._logits, self._kept_logits = np.zeros(
            (2, len(self._rows), len(task.class_weights)), np.float32
        )
        fold_logits = np.split(self._logits, np.cumsum(list(map(len, fold_rows)))[:-1])
        self._average_fraction, copy_fraction = np.ones((2, 1), np.float32)
        evaluation_tasks = [
            _bind_blending(member.current, self._average_fraction, member.average)
            + member.bind_logits(member.average, rows, logits)
            for member, rows, logits in zip(members, fold_rows, fold_logits, strict=True)
        ]
        copy_tasks = [_bind_blending(item.average, copy_fraction, item.kept) for item in members]
        self._evaluate_averages = Program([evaluation_tasks], task.threads)
        self._copy_averages = Program([copy_tasks], task.threads)
        self._calibrator = LogLossCalibrator(self._labels, self._weights)
        self._member_calibration = Calibration(1, np.zeros(1))
        self._epoch_count = 0

    def begin_epoch(self, rows: IntArray, rng: np.random.Generator) -> None:
        """Prepare an epoch in which each member sees the task's rows outside its fold."""
        for member in self._members:
            member.trainer.begin_epoch(member.rows, rng)

    def get_loss(self) -> float:
        """Return the members' mean loss per sample since `begin_epoch`, times the row count."""
        total = sum(member.trainer.get_loss() for member in self._members)
        return total * len(self._task.rows) / sum(len(member.rows) for member in self._members)

    def finish_epoch(self) -> tuple[float, float] | None:
        """Update the moving averages, and return their accuracy and loss on the folds, if any.

        The loss is that after temperature scaling, so that overconfidence, which calibration
        removes, does not end training.
        """
        self._epoch_count += 1
        epoch_span = min(self._epoch_count, _MAX_AVERAGE_EPOCHS, _AVERAGE_STEPS / self.step_count)
        self._average_fraction[0] = 1 / max(1, epoch_span)
        self._evaluate_averages.run()
        return self._calibrator.evaluate_logits(self._logits) if len(self._rows) else None

    def keep_epoch(self) -> None:
        """Make the last finished epoch the one that the methods below describe."""
        self._copy_averages.run()
        self._kept_logits[:] = self._logits

    def get_weights(self, is_latest: bool = False) -> dict[str, FloatArray]:
        """Return the merged weights of the kept epoch, or of the last finished one."""
        packed = [member.average if is_latest else member.kept for member in self._members]
        if not self._epoch_count:
            packed = [member.current for member in self._members]
        return merge_weights(self._layers, list(map(_unpack_weights, packed)))

    def fit_calibration(self) -> Calibration | None:
        """Return the merged network's calibration, or None if there are no folds."""
        if not len(self._rows):
            return None
        is_rare = find_rare_classes(self._task.count_classes())
        self._member_calibration = calibration = self._calibrator.fit(self._kept_logits, is_rare)
        return self._transfer_biases(calibration, is_rare) if is_rare.any() else calibration

    def _transfer_biases(self, calibration: Calibration, is_rare: Array) -> Calibration:
        """Adjust the members' calibration to the merged network.

        A mean of logits gives a rare class less probability than the members do on average. The
        ratio is measured on rows of other classes, since the members have memorized its own.
        """
        positions = slice(None, None, ceil(len(self._rows) / _MAX_TRANSFER_ROWS))
        rows, labels = self._rows[positions], self._labels[positions]
        logits = np.zeros((len(self._members), len(rows), len(is_rare)), np.float32)
        pairs = zip(self._members, logits, strict=True)
        tasks = [member.bind_logits(member.kept, rows, out) for member, out in pairs]
        Program([tasks], self._task.threads).run()
        weights = self._weights[positions, None] * (labels[:, None] != np.arange(len(is_rare)))
        *member_sums, merged_sums = (
            np.einsum("ij,ij->j", calibration.compute_probabilities(values), weights)
            + _MIN_PROBABILITY_SUM
            for values in (*logits, logits.mean(axis=0))
        )
        corrections = np.log(np.mean(member_sums, axis=0) / merged_sums) * is_rare
        return replace(calibration, biases=calibration.biases + corrections)

    def score_folds(self) -> Score | None:
        """Score each held-out row by the one member that was not trained on it."""
        if not len(self._rows):
            return None
        probabilities = self._member_calibration.compute_probabilities(self._kept_logits)
        return Score.from_probabilities(self._task.model.classes, self._labels, probabilities)


def _assign_held_out_folds(task: TrainingTask) -> IntArray:
    """Return the index of the member that holds out each of the task's rows, if it is one."""
    row_count, counts = len(task.rows), task.count_classes()
    if row_count < _MIN_ROWS_FOR_FOLDS:
        return np.full(row_count, -1)
    fraction = max(
        _FOLD_ROWS / row_count, _FOLD_FRACTION, _FOLD_RARE_ROWS / counts[counts > 0].min()
    )
    fraction = min(fraction, _MAX_FOLD_LOGITS / (row_count * len(counts)))
    fold_count = max(_MIN_FOLD_COUNT, task.recipe.members, ceil(1 / fraction))
    return assign_folds(task.labels[task.rows], fold_count, task.seed)


def _create_members(
    task: TrainingTask, layers: tuple[Layer, ...], folds: IntArray
) -> list[_Member]:
    """Split the task's merged network into members that have `layers`."""
    model, member_count = task.model, task.recipe.members
    merged, bias_name = dict(model.weights), f"{len(layers) - 1}.bias"
    if not merged[bias_name].any():  # An untrained network starts at the classes' frequencies.
        log_prior = np.log(task.compute_prior() + 1 / len(task.rows))
        merged[bias_name] = (log_prior - log_prior.max()).astype(np.float32)
    inputs = model.preprocessor.encode_samples(task.samples)
    member_rows = [task.rows[folds != index] for index in range(member_count)]
    return [
        _Member(
            replace(task, model=replace(model, layers=layers, weights=weights), threads=1),
            inputs,
            rows,
            max(map(len, member_rows)),
        )
        for weights, rows in zip(
            split_weights(layers, merged, member_count), member_rows, strict=True
        )
    ]


def _bind_blending(source: PackedWeights, fraction: FloatArray, out: PackedWeights) -> Task:
    return [blend_matrices(source[name], fraction, out[name]) for name in source]


def _unpack_weights(packed: PackedWeights) -> dict[str, Array]:
    """Return views of dense layers' packed arrays in their stored layout."""
    return {name: array[0] if name.endswith("bias") else array.T for name, array in packed.items()}
