"""Training of fully convolutional networks, with a target in each output cell."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any, cast

import numpy as np

from inknet._utils.threads import resolve_thread_count
from inknet._utils.typing import Array, FloatArray, Shape
from inknet.errors import InknetError, check_choice, check_integer, check_number, check_seed
from inknet.nn.cells import compute_cell_grid
from inknet.nn.layers import Conv, Layer, compute_shapes, initialize_weights
from inknet.nn.model import Model
from inknet.nn.model_state import ModelSettings
from inknet.nn.preprocessing import Preprocessor, check_finite, to_kernel_rows
from inknet.training.loop import ProgressCallback, TrainingRun
from inknet.training.losses import CellLoss
from inknet.training.minibatch import MinibatchTrainer, OptimizerState
from inknet.training.recipes import Recipe
from inknet.training.splits import compute_class_weights
from inknet.training.task import TrainingTask

IGNORE_LABEL = -1
_DEFAULT_RECIPE = Recipe("cells", (), rate=0.005, epochs=10, batch=32, weight_decay=0.05)
_OPTIONS = (
    *("rate", "epochs", "batch", "optimiser", "momentum", "schedule"),
    *("weight_decay", "smoothing", "class_weights"),
)
_MAX_COUNTED_CELLS = 10_000_000  # Class frequencies come from evenly spaced images, up to this.


def train_cells(
    images: Array,
    labels: Array,
    layers: Sequence[Layer] | None = None,
    *,
    class_count: int | None = None,
    values: Array | None = None,
    value_weight: float = 1.0,
    start: Model | None = None,
    seed: int = 0,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> Model:
    """Train a fully convolutional network, for `Model.predict_cells`.

    C-contiguous arrays are read in place if `images` is uint8, float32 or float64 and `values` is
    float32, so `progress` may refill them with new samples at the end of an epoch.

    Parameters
    ----------
    images : ndarray of shape (count, height, width) or (count, height, width, channels)
        uint8 pixels are divided by 255. Other numbers are used as they are.
    labels : integer ndarray of shape (count, rows, columns)
        Each cell's class from 0 on, or -1 to ignore it. `compute_cell_grid` gives the shape.
    layers : sequence of Layer
        The hidden layers. A 1×1 convolution is added as the output layer.
    class_count : int, optional
        Defaults to the largest label plus one.
    values : ndarray of shape (count, rows, columns, value_count), optional
        Regression targets of magnitude about 1, such as boxes, or NaN to ignore one.
    value_weight : float
        The weight of their Huber loss, relative to the cross-entropy.
    start : Model, optional
        A result of this function to continue training, in place of `layers` and `class_count`.
        The images' size may differ.
    seed, threads, progress
        As in `train`.
    **options
        rate, epochs, batch, optimiser, momentum, schedule, weight_decay, smoothing or
        class_weights, as in `train`.

    Returns
    -------
    Model
    """
    check_seed(seed)
    check_number("value_weight", value_weight)
    if (layers is None) == (start is None) or (start and class_count is not None):
        raise InknetError("train_cells expects either layers, or start without class_count.")
    for name in options:
        check_choice("An option", name, _OPTIONS)
    check_choice("optimiser", options.get("optimiser", "adamw"), ("adamw", "sgd"))
    recipe = Recipe.from_json(start.settings) if start else _DEFAULT_RECIPE
    recipe = recipe.with_options(layers=recipe.layers if layers is None else layers, **options)

    images, labels = np.asarray(images), np.asarray(labels)
    if images.ndim not in (3, 4) or images.dtype.kind not in "biuf" or not images.size:
        raise InknetError(
            f"images has shape {images.shape} and dtype {images.dtype}; expected numbers of shape "
            "(count, height, width) or (count, height, width, channels)."
        )
    samples = to_kernel_rows(images.reshape(len(images), -1))
    check_finite(samples)
    label_shape = len(images), *compute_cell_grid(recipe.layers, images.shape[1:]).shape
    class_count = _check_labels(labels, label_shape, len(start.classes) if start else class_count)
    targets = _to_value_targets(values, label_shape)
    model = _prepare_model(recipe, images, class_count, targets.shape[2], start, seed)
    settings = cast("ModelSettings", recipe.to_json() | {"seed": seed, "samples": len(images)})

    labels = np.ascontiguousarray(labels, labels.dtype.newbyteorder("=")).reshape(len(images), -1)
    counted = labels[:: -(-labels.size // _MAX_COUNTED_CELLS)].astype(np.int64)
    counted = np.append(counted[counted != IGNORE_LABEL], model.classes)  # None has frequency 0.
    class_weights = compute_class_weights(recipe.class_weights, model.classes, counted)
    totals = np.bincount(counted) * class_weights
    prior = totals / (totals.sum() or 1)
    loss = CellLoss(labels, class_weights, recipe.smoothing, prior, targets, value_weight)
    model, threads = replace(model, settings=settings), resolve_thread_count(threads)
    rows = np.arange(len(images))
    task = TrainingTask(model, recipe, samples, labels, rows, class_weights, seed, threads)
    trainer = MinibatchTrainer(model, recipe, samples, len(rows), threads, loss, OptimizerState())
    return TrainingRun(task, trainer, progress).fit_interruptibly()


def _check_labels(labels: Array, expected_shape: Shape, class_count: int | None) -> int:
    """Validate `labels`, and return the number of classes."""
    if not prod(expected_shape):
        raise InknetError("The images are too small for the layers, which leave no output cell.")
    if labels.shape != expected_shape or labels.dtype.kind not in "iu":
        raise InknetError(
            f"labels has shape {labels.shape} and dtype {labels.dtype}; expected integers of shape "
            f"{expected_shape}, one for each output cell."
        )
    lowest, highest = int(labels.min()), int(labels.max())
    class_count = max(2, highest + 1) if class_count is None else class_count
    check_integer("class_count", class_count, minimum=2)
    if lowest < IGNORE_LABEL or highest >= class_count:
        raise InknetError(
            f"labels run from {lowest} to {highest}; expected 0 to {class_count - 1}, or "
            f"{IGNORE_LABEL} to ignore a cell."
        )
    return class_count


def _to_value_targets(values: Array | None, label_shape: Shape) -> FloatArray:
    """Return `values` as (count, cell_count, value_count)."""
    targets = np.empty((*label_shape, 0)) if values is None else np.asarray(values)
    if targets.shape[:-1] != label_shape or targets.dtype.kind not in "biuf":
        raise InknetError(
            f"values has shape {targets.shape} and dtype {targets.dtype}; expected numbers of "
            f"shape {label_shape} with a further axis."
        )
    if np.isinf(targets).any():
        raise InknetError("values holds infinity; expected finite numbers, or NaN to ignore one.")
    shape = label_shape[0], prod(label_shape[1:]), targets.shape[-1]
    return np.ascontiguousarray(targets, np.float32).reshape(shape)


def _prepare_model(
    recipe: Recipe,
    images: Array,
    class_count: int,
    value_count: int,
    start: Model | None,
    seed: int,
) -> Model:
    """Return an untrained model, or `start` for the images' size."""
    shape = images.shape[1:]
    layers = *recipe.layers, Conv(class_count + value_count, 1, "linear", padding=0)
    scale = 1 / 255 if images.dtype == np.uint8 else 1.0
    if start:
        scale = start.preprocessor.scale[0]
    preprocessor = Preprocessor(
        shape, np.zeros(prod(shape)), np.full(prod(shape), scale, np.float32)
    )
    if start is None:
        weights = initialize_weights(layers, shape, seed)
        return Model(layers, weights, preprocessor, np.arange(class_count))
    channel_counts = [compute_shapes([], size)[0][2:] for size in (shape, start.shape)]
    if layers != start.layers or channel_counts[0] != channel_counts[1]:
        raise InknetError(
            f"start is {start.outline}; expected a model from train_cells for images with "
            f"{channel_counts[0][0]} channels, with {class_count} classes and {value_count} values."
        )
    return replace(start, preprocessor=preprocessor)
