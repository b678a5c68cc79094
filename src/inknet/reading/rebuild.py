"""`python -m inknet.reading.rebuild [FILE]` trains the bundled networks again.

The training data is MNIST and synthetic scenes, so nothing is downloaded.
"""

from dataclasses import replace
from pathlib import Path

import click
import numpy as np
from joblib import Parallel, delayed

from inknet._utils.files import check_writable
from inknet._utils.threads import get_max_threads
from inknet.data.dataset import Dataset
from inknet.data.loading import load_data
from inknet.imaging.segmentation.glyphs import VIEW_SIDE
from inknet.nn.layers import Conv, Dense, MaxPool
from inknet.nn.model import READER_PATH, Model
from inknet.reading.judging import fold
from inknet.reading.marks import MARKS_FILE
from inknet.reading.synthetic.lessons import Lessons, make_lessons
from inknet.reading.synthetic.scenes import MARKED, PLAIN, Habits
from inknet.training.augmentation import Distortion
from inknet.training.loop import Progress, ProgressCallback, train
from inknet.training.recipes import Recipe

_SCENES_PER_JOB = 2000

# Every field that affects training is explicit, so that a change to Recipe's defaults does not
# change these networks.
DIGIT_RECIPE = Recipe(
    "reader",
    (Conv(32), MaxPool(), Conv(48, 3), Conv(64, 3), MaxPool(), Dense(256)),
    rate=0.002,
    epochs=12,
    optimiser="adamw",
    batch=128,
    schedule="triangle",
    least_steps=0,
    weight_decay=0.05,
    momentum=0.9,
    smoothing=0.0,  # The decoder uses the outputs as probabilities.
    class_weights=None,
    straighten=False,
    distortion=Distortion(rotation=9, zoom=0.1, shear=0.12, shift=0.04, elastic=0.06),
    fade=0.3,
    patience=None,
    calibrate=False,
)
PUNCTUATION_RECIPE = replace(
    DIGIT_RECIPE,
    name="marks",
    layers=(Conv(16), MaxPool(), Conv(32, 3), MaxPool(), Conv(48, 3), Dense(96)),
    rate=0.003,
    distortion=Distortion(rotation=4, zoom=0.08, shear=0.06, shift=0.03, elastic=0.02),
)


def generate_digit_dataset(scene_count: int = 140_000) -> Dataset:
    """Return MNIST's training set plus the glyphs of synthetic scenes. Label 10 is no digit."""
    mnist = load_data("mnist:train")
    batches = _generate_batches(mnist, scene_count, PLAIN)
    samples = np.concatenate([mnist.samples, *(batch.glyphs for batch in batches)])
    labels = np.concatenate([mnist.require_labels(), *(batch.digits for batch in batches)])
    return Dataset(samples, labels, mnist.shape, "synthetic digits", glyphs=True)


def generate_punctuation_dataset(scene_count: int = 100_000) -> Dataset:
    """Return crops of synthetic scenes, labelled with their indices in `marks.KINDS`."""
    batches = _generate_batches(load_data("mnist:train"), scene_count, MARKED)
    samples = np.concatenate([batch.views for batch in batches])
    labels = np.concatenate([batch.kinds for batch in batches])
    return Dataset(samples, labels, (VIEW_SIDE, VIEW_SIDE), "synthetic punctuation")


def train_network(data: Dataset, recipe: Recipe, progress: ProgressCallback | None = None) -> Model:
    """Train on `data`, and raise click.Abort instead of returning a partly trained model."""
    # With one thread, the weights do not depend on the machine's core count.
    model = train(data, recipe, seed=0, validation=0, threads=1, progress=progress)
    if model.settings["stopped"]:
        raise click.Abort
    return model


def _generate_batches(mnist: Dataset, scene_count: int, config: Habits) -> list[Lessons]:
    batch_sizes = np.diff([*range(0, scene_count, _SCENES_PER_JOB), scene_count])
    jobs = (
        delayed(make_lessons)(mnist, size, seed, config) for seed, size in enumerate(batch_sizes)
    )
    return list(Parallel(min(get_max_threads(), len(batch_sizes)))(jobs))


def _print_epoch_loss(progress: Progress) -> None:
    if progress.is_epoch_end:
        loss = progress.history[-1].loss
        click.echo(f"Epoch {progress.epoch} of {progress.epochs}: loss {loss:.4f}", err=True)


@click.command
@click.argument("file", type=Path, default=READER_PATH)
def rebuild_networks(file: Path) -> None:
    """Train the reader and write it to FILE, by default replacing the bundled one.

    The punctuation network is written to marks.safetensors in the same directory.
    """
    check_writable(file)
    click.echo("Generating scenes for the punctuation network.", err=True)
    punctuation_model = train_network(
        generate_punctuation_dataset(), PUNCTUATION_RECIPE, _print_epoch_loss
    )
    click.echo("Generating scenes for the digit network.", err=True)
    reader = fold(train_network(generate_digit_dataset(), DIGIT_RECIPE, _print_epoch_loss))
    punctuation_model.save(file.with_name(MARKS_FILE.name))
    reader.save(file)
    click.echo(f"Wrote {file}. It scores {reader.score('mnist:test'):.2%} on MNIST's test set.")


if __name__ == "__main__":
    rebuild_networks()
