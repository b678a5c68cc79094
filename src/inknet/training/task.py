"""From a Dataset and a recipe to the inputs of a training run, and to its trainer."""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from inknet._utils.threads import resolve_thread_count
from inknet._utils.typing import Array, FloatArray, IntArray
from inknet.data.arrays import to_numeric_array
from inknet.data.dataset import Dataset
from inknet.errors import InknetError, check_seed
from inknet.imaging.pixel_scale import compute_bright_fraction
from inknet.nn.model import Model
from inknet.nn.model_state import ModelSettings
from inknet.nn.preprocessing import to_kernel_rows
from inknet.nn.sparse import SparseRows
from inknet.training.calibration import Calibration
from inknet.training.initialization import initialize_model
from inknet.training.losses import CrossEntropyLoss
from inknet.training.minibatch import MinibatchTrainer, OptimizerState
from inknet.training.online import create_online_trainer
from inknet.training.recipes import Recipe
from inknet.training.splits import (
    SHUFFLE_STREAM,
    compute_class_weights,
    is_grouped_by_class,
    split_stratified,
)
from inknet.training.trainer import Trainer

EARLY_STOPPING_FRACTION = 0.1  # Held out if `patience` is given without `validation`.


@dataclass(frozen=True, eq=False)
class TrainingTask:
    """The validated inputs of a training run.

    Attributes
    ----------
    model : Model
        The initial weights, the preprocessing and the settings to record.
    recipe : Recipe
        With `rule` and `epochs` decided.
    samples : ndarray of shape (sample_count, feature_count)
    labels : ndarray of shape (sample_count,)
        Class indices.
    rows : ndarray of shape (row_count,)
        The indices of the training samples, in the order that the book recipe uses them.
    class_weights : ndarray of shape (class_count,)
    seed, threads : int
    validation : Dataset or None
    calibration : Calibration or None
        That of the model being continued. It is removed from `model`, and restored after training.
    sample_weights : ndarray of shape (sample_count,), or None
        With a mean of 1 over `rows`.
    """

    model: Model
    recipe: Recipe
    samples: Array
    labels: IntArray
    rows: IntArray
    class_weights: FloatArray
    seed: int
    threads: int
    validation: Dataset | None = None
    calibration: Calibration | None = None
    sample_weights: FloatArray | None = None

    def get_sample_weights(self, rows: IntArray) -> FloatArray:
        """Return the weights of the samples `rows` in the loss, with their classes' weights."""
        weights = self.class_weights[self.labels[rows]]
        return weights if self.sample_weights is None else weights * self.sample_weights[rows]

    def count_classes(self) -> IntArray:
        """Return the number of training samples in each class."""
        return np.bincount(self.labels[self.rows], minlength=len(self.class_weights))

    def compute_prior(self) -> Array:
        """Return each class's fraction of the training samples' total weight."""
        weights = self.get_sample_weights(self.rows)
        totals = np.bincount(self.labels[self.rows], weights, len(self.class_weights))
        return np.asarray(totals / (totals.sum() or 1))


def prepare_task(
    data: Dataset,
    recipe: Recipe,
    *,
    seed: int = 0,
    validation: float | Dataset | None = None,
    start: Model | None = None,
    threads: int | None = None,
    classes: Array | None = None,
    detect_scale: bool = True,
    sample_weight: Any = None,
) -> TrainingTask:
    """Split `data`, initialise the model and encode the labels.

    Parameters
    ----------
    data : Dataset
    recipe : Recipe
        A result of `resolve_recipe`.
    seed, validation, start, threads, sample_weight
        As in `train`.
    classes, detect_scale
        As in `initialize_model`. Unused with `start`.

    Returns
    -------
    TrainingTask
    """
    check_seed(seed)
    threads = resolve_thread_count(threads)
    rows, validation_data = _split_validation(data, recipe, validation, seed)
    sample_weights = None
    if sample_weight is not None:
        rows, sample_weights = _apply_sample_weights(sample_weight, len(data), rows, recipe)
    recipe = recipe.complete(len(rows), len(start.classes if start else data.classes))
    model = start or initialize_model(data, recipe, seed, rows, classes, detect_scale)
    samples = to_kernel_rows(
        start.load_samples(data) if start else data.samples, model.preprocessor.needs_float64
    )
    labels = model.encode_labels(data)
    is_shuffled = recipe.is_book and is_grouped_by_class(labels[rows])
    if is_shuffled:
        rows = np.random.default_rng([seed, SHUFFLE_STREAM]).permutation(rows)

    calibration = Calibration.from_model(model) if recipe.calibrate else None
    if calibration:
        model = calibration.remove_from(model)
    settings = cast("ModelSettings", recipe.to_json())
    settings |= {"seed": seed, "samples": len(rows), "shuffled": is_shuffled}
    if pixel_range := model.preprocessor.pixel_range:
        bright_fraction = compute_bright_fraction(samples, pixel_range)
        settings |= {"bright_share": bright_fraction, "light_background": bright_fraction > 0.5}
    return TrainingTask(
        model=replace(model, settings=settings),
        recipe=recipe,
        samples=samples,
        labels=labels,
        rows=rows,
        class_weights=compute_class_weights(recipe.class_weights, model.classes, labels[rows]),
        seed=seed,
        threads=threads,
        validation=validation_data,
        calibration=calibration,
        sample_weights=sample_weights,
    )


def _apply_sample_weights(
    sample_weight: Any, sample_count: int, rows: IntArray, recipe: Recipe
) -> tuple[IntArray, FloatArray]:
    """Return those of `rows` that have a positive weight, and all weights normalized."""
    if recipe.is_book:
        raise InknetError("sample_weight applies only to the mini-batch recipes, not to book.")
    weights = to_sample_weights(sample_weight, sample_count)
    rows = rows[weights[rows] > 0]
    if not len(rows):
        raise InknetError("sample_weight is zero for every sample outside the validation split.")
    return rows, (weights / weights[rows].mean()).astype(np.float32)


def to_sample_weights(sample_weight: Any, sample_count: int) -> Array:
    """Validate `sample_weight`, and return it as float64 of shape (sample_count,)."""
    weights = to_numeric_array(sample_weight, "sample_weight").astype(np.float64)
    if weights.shape != (sample_count,):
        raise InknetError(f"sample_weight has shape {weights.shape}; expected ({sample_count},).")
    if not (is_valid := np.isfinite(weights) & (weights >= 0)).all():
        raise InknetError(
            f"sample_weight must be finite and not negative, got {weights[~is_valid][0]}."
        )
    if not weights.any():
        raise InknetError("sample_weight must have a positive weight, but all are zero.")
    return weights


def _split_validation(
    data: Dataset, recipe: Recipe, validation: float | Dataset | None, seed: int
) -> tuple[IntArray, Dataset | None]:
    """Return the indices of the training samples, and the validation set if there is one."""
    labels = data.require_labels()
    if isinstance(validation, Dataset):
        return np.arange(len(data)), validation
    if not (validation or (recipe.patience and not recipe.is_ensemble)):
        return np.arange(len(data)), None
    rows, validation_rows = split_stratified(labels, validation or EARLY_STOPPING_FRACTION, seed)
    return rows, data[validation_rows]


def create_trainer(task: TrainingTask, optimizer_state: OptimizerState | None = None) -> Trainer:
    """Return the trainer that the task's recipe selects.

    Parameters
    ----------
    task : TrainingTask
    optimizer_state : OptimizerState, optional
        The state of an earlier mini-batch run to resume. It is updated in place.
    """
    preprocessor, row_count = task.model.preprocessor, len(task.rows)
    inputs = preprocessor.encode_samples(task.samples) if preprocessor.encoding else task.samples
    if task.recipe.is_book:
        # That trainer passes its samples to `BatchLoader`, which takes SparseRows too.
        arguments = task.model, task.recipe, cast("Array", inputs), task.labels
        return create_online_trainer(*arguments, row_count, task.threads)
    return create_minibatch_trainer(task, inputs, row_count, optimizer_state)


def create_minibatch_trainer(
    task: TrainingTask,
    inputs: Array | SparseRows,
    row_count: int,
    optimizer_state: OptimizerState | None = None,
) -> MinibatchTrainer:
    """Return a trainer for epochs of `row_count` of `inputs`: the task's samples, maybe encoded."""
    smoothing, prior = task.recipe.smoothing, task.compute_prior()
    loss = CrossEntropyLoss(task.labels, task.class_weights, smoothing, prior, task.sample_weights)
    state = optimizer_state or OptimizerState()
    return MinibatchTrainer(task.model, task.recipe, inputs, row_count, task.threads, loss, state)
