"""`inknet.train`: runs a trainer with validation, early stopping, progress and calibration."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil, inf, isfinite, log
from typing import Any

import numpy as np

from inknet._utils.typing import Array, FloatArray, IntArray
from inknet.data.dataset import Dataset
from inknet.data.loading import load_data
from inknet.data.sparse import load_sparse_dataset
from inknet.errors import DivergedError, TrainingInterruptedWarning, check_integer
from inknet.kernels.jit.cache import get_runtime_seconds
from inknet.nn.layers import count_multiplications
from inknet.nn.metrics import compute_log_losses
from inknet.nn.model import Model
from inknet.nn.model_state import Epoch, ModelSettings
from inknet.nn.sparse import FIRST_WEIGHTS
from inknet.training.calibration import (
    MIN_TEMPERATURE,
    Calibration,
    compute_logits,
    find_rare_classes,
    fit_calibration,
    refine_biases,
)
from inknet.training.ensemble import EnsembleTrainer
from inknet.training.minibatch import OptimizerState
from inknet.training.recipes import Recipe, resolve_recipe
from inknet.training.splits import EPOCH_STREAM, HOLDOUT_STREAM, assign_folds, split_stratified
from inknet.training.task import TrainingTask, create_trainer, prepare_task
from inknet.training.trainer import Trainer, run_epochs

_MAX_WEIGHT = 1e4  # The weights of converged networks are a hundred times smaller.
_MAX_LOSS_RATIO = 100  # To the loss of uniform predictions.
_MIN_CALIBRATION_ROWS = 20  # Fewer held-out predictions say nothing about confidence.
_MAX_CALIBRATION_LOGITS = 4_000_000  # Bounds time and memory on data with many classes.
_FOLD_COUNT = 2  # Four folds take three times as long, and calibrate no better.
# Cross-validation doubles the training time, so large data and long runs use a holdout.
_MIN_ROWS_FOR_HOLDOUT = 40_000
_MAX_CROSS_VALIDATED_MULTIPLICATIONS = 1e11  # In a run's forward passes: a few seconds.
_HOLDOUT_FRACTION, _MIN_HOLDOUT_ROWS, _MAX_HOLDOUT_ROWS = 0.08, 200, 3000
_FULL_DATA_EPOCH_FRACTION = 0.1  # The last epochs train on the holdout too.


class StopTraining(Exception):
    """Raise in a progress callback to end training and keep the current weights."""


@dataclass(frozen=True)
class Progress:
    """The state of a run: before the first step, about 25 times a second, and after each epoch.

    Attributes
    ----------
    epoch : int
        The current epoch, from 1.
    epochs : int
        The number of epochs planned.
    fraction : float
        The completed fraction of the run.
    history : tuple of Epoch
        This run's completed epochs.
    settings : dict
        As in `Model.settings`.
    model : callable
        Returns a copy of the current model, before calibration. Call it only within the callback.
    """

    epoch: int
    epochs: int
    fraction: float
    history: tuple[Epoch, ...]
    settings: ModelSettings
    model: Callable[[], Model]

    @property
    def is_epoch_end(self) -> bool:
        """Whether `epoch` has just completed, so that `history[-1]` describes it."""
        return len(self.history) == self.epoch


type ProgressCallback = Callable[[Progress], object]


def train(
    data: Any,
    recipe: str | Recipe | None = None,
    *,
    label: str | int | None = None,
    ignore: str | int | Sequence[str | int] | None = None,
    encoding: str | None = None,
    sample_weight: Any = None,
    seed: int = 0,
    validation: float | Dataset | None = None,
    start: Model | None = None,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    reports: int = 1,
    **options: Any,
) -> Model:
    """Train a classifier.

    Parameters
    ----------
    data : path, Dataset, data frame or (samples, labels)
        Any source that `load_data` accepts.
    recipe : str or Recipe, optional
        "book" (the default for 28×28 grayscale images), "photo" (for other images), "table"
        (for tables), "dense", "fast" or "best".
    label, ignore, encoding : optional
        As in `load_data`.
    sample_weight : array-like of shape (sample_count,), optional
        Each sample's relative weight in the loss. A sample of weight 0 is left out.
    seed : int
        Determines the weights, whatever the number of threads.
    validation : float or Dataset, optional
        The fraction of each class to hold out, or a separate set, scored after every epoch.
        Defaults to the validation split of `data`, if it has one; 0 disables that.
    start : Model, optional
        A model to continue training. It is not modified, and its recipe is the default.
    threads : int, optional
        Defaults to all cores.
    progress : callable, optional
        Called with a Progress. It may raise StopTraining.
    reports : int
        The minimum number of `progress` calls in an epoch that has that many steps.
    **options
        `hidden`, or any field of Recipe, such as `rate`, `epochs` and `layers`.

    Returns
    -------
    Model

    Warns
    -----
    TrainingInterruptedWarning
        After Ctrl-C. The model is partly trained, and `settings["stopped"]` is "interrupted".
    """
    load_options: dict[str, Any] = {"label": label, "ignore": ignore, "encoding": encoding}
    dataset = None if start else load_sparse_dataset(data)
    if dataset is None:
        dataset = (start.load_data if start else load_data)(data, split="train", **load_options)
    task = prepare_task(
        dataset,
        resolve_recipe(recipe, dataset, start, options),
        seed=seed,
        validation=dataset.validation if validation is None else validation,
        start=start,
        threads=threads,
        sample_weight=sample_weight,
    )
    return create_run(task, progress, reports).fit_interruptibly()


def create_run(
    task: TrainingTask,
    progress: ProgressCallback | None = None,
    reports: int = 1,
    optimizer_state: OptimizerState | None = None,
) -> TrainingRun:
    """Return the run of `task`. The other parameters are as in `train` and `create_trainer`."""
    if task.recipe.is_ensemble:
        return TrainingRun(task, EnsembleTrainer(task), progress, reports)
    return TrainingRun(task, create_trainer(task, optimizer_state), progress, reports)


class TrainingRun:
    """One run of `trainer` on `task`. `progress` and `reports` are as in `train`."""

    def __init__(
        self,
        task: TrainingTask,
        trainer: Trainer,
        progress: ProgressCallback | None = None,
        reports: int = 1,
    ) -> None:
        check_integer("reports", reports)
        self._task, self._trainer = task, trainer
        self._ensemble = trainer if isinstance(trainer, EnsembleTrainer) else None
        self._progress, self._min_report_count = progress, reports
        uniform_loss = log(len(task.class_weights) + 1) * max(1.0, float(task.class_weights.max()))
        self._max_loss = _MAX_LOSS_RATIO * uniform_loss
        self._history: list[Epoch] = []
        self._best_weights: dict[str, FloatArray] | None = None
        self._best_epoch, self._best_loss = 0, inf
        self._calibration = task.calibration
        self._needs_calibration = (
            task.recipe.calibrate
            and task.calibration is None
            and len(task.rows) >= _MIN_CALIBRATION_ROWS
        )
        needs_holdout = self._needs_calibration and not self._ensemble
        self._holdout_rows = _select_holdout_rows(task) if needs_holdout else None
        self._holdout_model: Model | None = None  # The last one not trained on the holdout.
        self._epoch_start_time = get_runtime_seconds()

    def fit(self) -> Model:
        """Train, calibrate and return the model. KeyboardInterrupt propagates."""
        try:
            stop_reason = self._run_epochs(self._task.recipe.epochs)
        except StopTraining:
            stop_reason = "on request"
        if self._needs_calibration and self._history:
            start_time, last_epoch = get_runtime_seconds(), self._history[-1]
            self._calibration = self._fit_calibration()
            seconds = last_epoch.seconds + get_runtime_seconds() - start_time
            self._history[-1] = replace(last_epoch, seconds=seconds)
        return self.build_final_model(stop_reason)

    def fit_interruptibly(self) -> Model:
        """Like `fit`, but on KeyboardInterrupt warn and return the partly trained model."""
        try:
            return self.fit()
        except KeyboardInterrupt:
            message = "Training was interrupted; the returned model is partly trained."
            warnings.warn(message, TrainingInterruptedWarning, stacklevel=3)
            return self.build_final_model("interrupted")

    def build_final_model(self, stop_reason: str | None) -> Model:
        """Return the model with the kept epoch's weights, and the run's outcome in its settings."""
        task, weights = self._task, self._best_weights or self._trainer.get_weights()
        is_continued = bool(task.model.history)
        if (encoding := task.model.preprocessor.encoding) and not is_continued:
            weights = weights | {
                FIRST_WEIGHTS: encoding.impute_missing_weights(weights[FIRST_WEIGHTS])
            }
        model = self._build_model(weights)
        if self._calibration:
            model = self._calibration.apply_to(model)
        score = None
        if task.validation is not None and self._history:
            score = model.score(task.validation, threads=task.threads)
        elif self._ensemble and self._history and not is_continued:  # Else it may know the folds.
            score = self._ensemble.score_folds()
        run_settings: ModelSettings = {
            "stopped": stop_reason,
            "best_epoch": self._best_epoch or None,
            "validation_score": None if score is None else score.accuracy,
            "validation_metrics": None if score is None else score.to_metrics(),
        }
        return replace(model, settings=model.settings | run_settings)

    def _run_epochs(self, epoch_count: int) -> str | None:
        """Return "early" if early stopping ended the run."""
        trainer, patience = self._trainer, self._task.recipe.patience
        epoch_rows = self._generate_epoch_rows(epoch_count)
        rng = np.random.default_rng([self._task.seed, EPOCH_STREAM])
        self._report_progress(0, 0)
        for epoch_index, fraction in run_epochs(trainer, epoch_rows, rng, self._min_report_count):
            self._check_stability(isfinite(trainer.get_loss()))
            if fraction == 1:
                self._finish_epoch()
            self._report_progress(epoch_index, fraction)
            if patience and len(self._history) - self._best_epoch >= patience:
                return "early"
        return None

    def _generate_epoch_rows(self, epoch_count: int) -> Iterator[IntArray]:
        """Yield each epoch's rows. Only the last mini-batch epochs include the holdout."""
        task = self._task
        if self._holdout_rows is None or task.recipe.is_book or epoch_count == 1:
            yield from (task.rows for _ in range(epoch_count))
            return
        # Other rows are repeated in place of the holdout, so that every epoch has the same steps.
        other_rows = np.setdiff1d(task.rows, self._holdout_rows, assume_unique=True)
        rng = np.random.default_rng([task.seed, HOLDOUT_STREAM])
        full_epoch_count = ceil(_FULL_DATA_EPOCH_FRACTION * epoch_count)
        for _ in range(epoch_count - full_epoch_count):
            yield np.resize(rng.permutation(other_rows), len(task.rows))
        self._holdout_model = self._build_model(self._best_weights)
        yield from (task.rows for _ in range(full_epoch_count))

    def _finish_epoch(self) -> None:
        task, trainer, recipe = self._task, self._trainer, self._task.recipe
        seconds = get_runtime_seconds() - self._epoch_start_time
        loss = trainer.get_loss() / len(task.rows)
        self._check_stability(loss < self._max_loss)
        accuracy = validation_loss = None
        if self._ensemble:
            accuracy, validation_loss = self._finish_ensemble_epoch(self._ensemble)
        elif task.validation is not None:
            weights = trainer.get_weights()
            accuracy, validation_loss = _evaluate_model(
                self._build_model(weights), task.validation, task.class_weights, task.threads
            )
            if recipe.patience and validation_loss < self._best_loss:
                self._best_weights, self._best_loss = weights, validation_loss
                self._best_epoch = len(self._history) + 1
        self._history.append(Epoch(loss, accuracy, seconds, validation_loss))
        if trainer.augmenter and recipe.fade:
            remaining_fraction = (recipe.epochs - len(self._history)) / recipe.epochs
            trainer.augmenter.set_strength(min(1, remaining_fraction / recipe.fade))
        self._epoch_start_time = get_runtime_seconds()

    def _finish_ensemble_epoch(
        self, ensemble: EnsembleTrainer
    ) -> tuple[float | None, float | None]:
        """Keep the epoch if it is the best so far, and return its accuracy and loss."""
        task = self._task
        scores = selection_scores = ensemble.finish_epoch()
        if task.validation is not None:
            model = self._build_model(ensemble.get_weights(is_latest=True))
            scores = _evaluate_model(model, task.validation, task.class_weights, task.threads)
            if task.recipe.patience:  # Otherwise the validation set is only scored.
                selection_scores = scores
        loss = selection_scores[1] if selection_scores else -len(self._history)  # The latest wins.
        self._check_stability(isfinite(loss))
        if loss < self._best_loss:
            ensemble.keep_epoch()
            self._best_epoch, self._best_loss = len(self._history) + 1, loss
        return scores or (None, None)

    def _fit_calibration(self) -> Calibration | None:
        if self._ensemble:
            return self._ensemble.fit_calibration()
        task, is_book = self._task, self._task.recipe.is_book
        min_temperature = MIN_TEMPERATURE
        if self._holdout_rows is None:
            fold_rows, fold_models = self._train_fold_models()
            if not fold_models:
                return None
            rows = np.concatenate(fold_rows)
            logits = _compute_fold_logits(task, fold_models, fold_rows)
        else:
            model = self._holdout_model or self._build_model(self._best_weights)
            rows = _limit_logit_count(self._holdout_rows, len(task.class_weights))
            logits = compute_logits(model, task.samples[rows], task.threads)
            if is_book:  # It was trained on these rows, so they cannot show underconfidence.
                min_temperature = 1
        if len(rows) < _MIN_CALIBRATION_ROWS:
            return None
        labels = task.labels[rows]
        # A bias could change a predicted label, and the book's network must keep its own.
        has_bias = find_rare_classes(task.count_classes()) & (not is_book)
        sample_weights, prior = task.get_sample_weights(rows), task.compute_prior()
        calibration = fit_calibration(
            logits, labels, sample_weights, prior, has_bias, min_temperature
        )
        if not has_bias.any():
            return calibration
        model = self._build_model(self._best_weights)
        logits = compute_logits(model, task.samples[rows], task.threads)
        # Only cross-validated data has rare classes. Each model was trained on the next fold.
        fold_logits = _compute_fold_logits(task, [fold_models[-1], *fold_models[:-1]], fold_rows)
        return refine_biases(calibration, logits, fold_logits, sample_weights, has_bias)

    def _train_fold_models(self) -> tuple[list[IntArray], list[Model]]:
        """Repeat the run without each fold, and return the folds' rows and the models."""
        task, class_count = self._task, len(self._task.class_weights)
        folds = assign_folds(task.labels[task.rows], _FOLD_COUNT, task.seed)
        recipe = replace(task.recipe, calibrate=False, patience=None)
        rows, models = [], []
        for fold in range(folds.max() + 1):
            fold_task = replace(task, recipe=recipe, rows=task.rows[folds != fold], validation=None)
            run = TrainingRun(fold_task, create_trainer(fold_task))
            run._run_epochs(self._best_epoch or len(self._history))
            rows.append(_limit_logit_count(task.rows[folds == fold], class_count))
            models.append(run._build_model())
        return rows, models

    def _check_stability(self, is_stable: bool) -> None:
        if not is_stable:
            raise DivergedError(
                f"Training diverged at rate={self._task.recipe.rate:g}: the weights grew without "
                "bound. Use a lower rate."
            )

    def _build_model(self, weights: dict[str, FloatArray] | None = None) -> Model:
        """Return the uncalibrated model with `weights`, or else the trainer's current weights."""
        model, weights = self._task.model, weights or self._trainer.get_weights()
        # Batch normalisation's running statistics are not learnt, and may be large.
        parameters = (array for name, array in weights.items() if "running_" not in name)
        self._check_stability(all(abs(array).max() < _MAX_WEIGHT for array in parameters))
        return replace(model, weights=weights, history=(*model.history, *self._history))

    def _report_progress(self, epoch_index: int, epoch_fraction: float) -> None:
        if self._progress is None:
            return
        callback_start_time, epochs = get_runtime_seconds(), self._task.recipe.epochs
        self._progress(
            Progress(
                epoch=epoch_index + 1,
                epochs=epochs,
                fraction=(epoch_index + epoch_fraction) / epochs,
                history=tuple(self._history),
                settings=self._task.model.settings,
                model=self._build_model,
            )
        )
        self._epoch_start_time += get_runtime_seconds() - callback_start_time


def _compute_fold_logits(task: TrainingTask, models: list[Model], rows: list[IntArray]) -> Array:
    """Return each model's logits of the corresponding rows, concatenated."""
    pairs = zip(models, rows, strict=True)
    return np.concatenate(
        [compute_logits(model, task.samples[indices], task.threads) for model, indices in pairs]
    )


def _evaluate_model(
    model: Model, data: Dataset, class_weights: FloatArray, threads: int
) -> tuple[float, float]:
    """Return the accuracy and the class-weighted log loss."""
    labels, probabilities = model.encode_labels(data), model.probabilities(data, threads)
    losses = compute_log_losses(probabilities, labels) * class_weights[labels]
    return float(np.mean(probabilities.argmax(axis=1) == labels)), float(losses.mean(dtype=float))


def _select_holdout_rows(task: TrainingTask) -> IntArray | None:
    """Return the rows to calibrate on, or None if calibration needs cross-validation."""
    recipe, row_count = task.recipe, len(task.rows)
    if not recipe.is_book and find_rare_classes(task.count_classes()).any():
        return None
    if recipe.is_book or recipe.epochs == 1:  # No rows are withheld; see docs/training.md.
        return task.rows[:: ceil(row_count / _MAX_HOLDOUT_ROWS)]
    holdout_count = min(_HOLDOUT_FRACTION * row_count, _MAX_HOLDOUT_ROWS)
    sample_cost = count_multiplications(task.model.layers, task.model.shape)
    is_short = sample_cost * row_count * recipe.epochs <= _MAX_CROSS_VALIDATED_MULTIPLICATIONS
    if holdout_count < _MIN_HOLDOUT_ROWS or (is_short and row_count < _MIN_ROWS_FOR_HOLDOUT):
        return None
    split = split_stratified(task.labels[task.rows], holdout_count / row_count, task.seed)
    return task.rows[split[1]]


def _limit_logit_count(rows: IntArray, class_count: int) -> IntArray:
    """Return evenly spaced `rows` that have at most _MAX_CALIBRATION_LOGITS logits."""
    return rows[:: ceil(len(rows) * class_count / _MAX_CALIBRATION_LOGITS)]
