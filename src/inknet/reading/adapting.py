"""Fine-tuning a reader on one person's handwriting, with replay against forgetting."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from inknet._utils.typing import Array
from inknet.data.dataset import Dataset
from inknet.data.loading import load_data
from inknet.imaging.normalization import preprocess_digit
from inknet.nn.model import Model
from inknet.reading import judging
from inknet.reading.synthetic.lessons import make_lessons
from inknet.training.augmentation import Distortion
from inknet.training.calibration import Calibration
from inknet.training.loop import ProgressCallback, train
from inknet.training.recipes import Recipe

_REPLAY_SCENE_COUNT = 400
_REPLAY_MNIST_COUNT = 2000
# New samples are repeated to about this many rows: enough to be learnt, but fewer than the replay.
_TARGET_NEW_ROW_COUNT = 1500
_MIN_REPEAT_COUNT, _MAX_REPEAT_COUNT = 2, 60
_MAX_NEW_TO_REPLAY_RATIO = 2  # The replay samples are repeated to stay below this.
_EPOCHS = 2
_LEARNING_RATE = 7e-4
_BATCH_SIZE = 32
AUGMENTATION = Distortion(rotation=8, zoom=0.08, shear=0.1, shift=0.04, elastic=0.04)


@cache
def load_replay_samples() -> tuple[Array, Array]:
    """Return glyphs (count, 784) of other handwriting and of non-digits, and their labels."""
    mnist = load_data("mnist:train")
    glyphs, labels, *_ = make_lessons(mnist, _REPLAY_SCENE_COUNT, seed=0)
    return (
        np.concatenate([glyphs, mnist.samples[:_REPLAY_MNIST_COUNT]]),
        np.concatenate([labels, mnist.require_labels()[:_REPLAY_MNIST_COUNT]]),
    )


def choose_repeat_count(sample_count: int, target_row_count: int) -> int:
    """Return how many copies of the new samples give about `target_row_count` rows."""
    return min(max(target_row_count // sample_count, _MIN_REPEAT_COUNT), _MAX_REPEAT_COUNT)


def adapt(
    model: Model,
    data: Any,
    seed: int = 0,
    progress: ProgressCallback | None = None,
    threads: int | None = 1,
) -> Model:
    """Fine-tune a copy of `model` on `data`. One sample is enough.

    Parameters
    ----------
    model : Model
        The reader, or any other image model.
    data : path, Dataset or (glyphs, labels)
        A directory of photos with a subdirectory for each label, or arrays of shapes
        (count, 28, 28) and (count,).
    seed : int
        Seeds the sample order and the augmentation.
    progress : callable, optional
        Called with a Progress during training.
    threads : int or None
        The maximum number of threads, or None for all cores.

    Returns
    -------
    Model
        With the same layers and classes.
    """
    judging.check_image_model(model)
    dataset = model.load_data(data, split="train", prepare=preprocess_digit)
    new_samples = model.load_samples(dataset)
    new_labels = model.classes[model.encode_labels(dataset)]

    replay_glyphs, replay_labels = load_replay_samples()
    replay_samples = judging.convert_glyphs(model, replay_glyphs)
    has_reject_class = judging.has_reject_class(model)
    if not has_reject_class:  # Its classes need not be digits, so it replays its own predictions.
        replay_labels = model.predict(replay_samples)

    new_repeats = choose_repeat_count(len(dataset), _TARGET_NEW_ROW_COUNT)
    new_row_count = len(dataset) * new_repeats
    replay_repeats = 1 + new_row_count // (_MAX_NEW_TO_REPLAY_RATIO * len(replay_samples))
    sample_blocks = [new_samples] * new_repeats + [replay_samples] * replay_repeats
    label_blocks = [new_labels] * new_repeats + [replay_labels] * replay_repeats
    training_data = Dataset(
        np.concatenate(sample_blocks, dtype=np.float32),
        np.concatenate(label_blocks),
        model.shape,
        dataset.name,
    )
    start = judging.unfold(model) if has_reject_class else model
    adapted = train(
        training_data,
        make_fine_tuning_recipe(start),
        seed=seed,
        start=start,
        threads=threads,
        progress=progress,
    )
    adapted = replace(adapted, settings=adapted.settings | {"samples": len(dataset)})
    return judging.fold(adapted) if has_reject_class else adapted


def make_fine_tuning_recipe(model: Model) -> Recipe:
    """Return the fine-tuning recipe, which depends on no default of Recipe or RECIPES.

    Fields that are not set here are those stored in `model`. In particular it keeps its label
    smoothing, which is zero for the reader, so that its confidences keep their scale.
    """
    recipe = replace(
        Recipe.from_json(model.settings),
        epochs=_EPOCHS,
        least_steps=0,
        patience=None,
        # An existing calibration is kept. Repeated samples would overfit a new one.
        calibrate=Calibration.from_model(model) is not None,
    )
    if recipe.is_book:
        return recipe
    return replace(
        recipe,
        optimiser="adamw",
        rate=_LEARNING_RATE,
        batch=_BATCH_SIZE,
        weight_decay=0.0,
        class_weights=None,
        distortion=AUGMENTATION if len(model.shape) > 1 else None,
        fade=0.0,
    )
