"""`inknet train`."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from inknet._utils.files import reserve_unused_path
from inknet._utils.formatting import format_count, format_list
from inknet.cli import options
from inknet.cli.console import (
    INTERRUPTED_STATUS,
    check_output_path,
    format_ignored_columns,
    format_metrics,
    open_progress_bar,
    print_json,
    print_status,
)
from inknet.errors import InknetError, TrainingInterruptedWarning

if TYPE_CHECKING:
    from inknet.data.dataset import Dataset
    from inknet.nn.metrics import Metrics
    from inknet.nn.model import Model
    from inknet.training.loop import Progress

_MODEL_SUFFIX = ".safetensors"
_MAX_LISTED_CLASSES = 20
_MIN_ADVISED_IMAGE_COUNT = 1000
_CHANCE_LEVEL_MARGIN = 1.2  # Balanced accuracy below this multiple of 1/classes gets a notice.


@click.command("train")
@options.training_data
@click.option("--test", metavar="DATA", help="Data to score at the end.")
@click.option("--validation", type=float, help="Hold out this fraction, and score it each epoch.")
@options.recipe
@click.option("--hidden", help="Hidden nodes: 200, 200x100, or 0 for none.")
@click.option("--rate", type=float, help="The learning rate.")
@click.option("--epochs", type=int, help="Passes over the data.")
@click.option("--seed", default=0, show_default=True, help="One seed gives one set of weights.")
@options.threads
@click.option("--from", "start", metavar="MODEL", help="Continue from this model, or 'reader'.")
@options.output(metavar="MODEL", help="Where to save. By default, a new file here.")
@options.recipe_options
@click.option(
    "--patience", type=int, help="Stop after this many epochs with no lower validation loss."
)
@options.table_options
@options.shape
@options.as_json
def train_model(
    data: str,
    test: str | None,
    seed: int,
    threads: int | None,
    start: str | None,
    output: Path | None,
    as_json: bool,
    **values: Any,
) -> None:
    """Train a network, score it and save it. With no DATA: the book's network on MNIST."""
    from inknet.data.loading import load_splits
    from inknet.nn.model import load_model

    # The --from model may be replaced: the new model continues it.
    check_output_path(output or f"model{_MODEL_SUFFIX}", data=(data, test))
    load_options = {name: values.pop(name) for name in ("label", "ignore", "encoding", "shape")}
    overrides = options.collect_recipe_overrides(**values)
    initial_model = load_model(start) if start else None
    load = initial_model.load_splits if initial_model else load_splits
    training_set, test_set = load(data, test=test, **load_options)
    click.echo(_describe_columns(training_set), err=as_json)

    model, seconds = _fit_model(training_set, test_set, initial_model, seed, threads, overrides)
    path = _save_model(model, output)
    stop_reason = model.settings.get("stopped")
    sample_count = len(training_set) if model.glyphs else model.settings["samples"]
    result = {
        "samples": sample_count,
        "train_seconds": seconds,
        "model": str(path),
        "stopped": stop_reason,
        "label_source": training_set.label_source,
        "classes": training_set.classes.tolist(),
        "ignored_columns": dict(training_set.ignored_columns),
    }
    if stop_reason == "interrupted":
        print_status(f"Interrupted. The partly trained model is in {path}; continue with --from.")
        if as_json:
            print_json(accuracy=None, scored_on=None, **result)
        sys.exit(INTERRUPTED_STATUS)

    split_name, metrics = _evaluate_model(model, training_set, test_set, threads)
    if as_json:
        print_json(**metrics, scored_on=split_name, rule=model.settings["rule"], **result)
        return
    print(f"Trained on {sample_count:,} samples in {seconds:.2f} s.")
    if best_epoch := model.settings.get("best_epoch"):
        print(f"Kept epoch {best_epoch}, which had the lowest validation loss.")
    test_size = f" on {len(test_set):,} samples" if test_set else ""
    print(f"{split_name.capitalize()} score: {metrics['accuracy']:.2%}{test_size}")
    print(format_metrics(metrics))
    print(f"Saved {path}", flush=True)
    if split_name == "training":
        print_status("A training score is optimistic. Add --test DATA or --validation 0.1.")
    if training_set.is_images and sample_count < _MIN_ADVISED_IMAGE_COUNT and not initial_model:
        print_status(f"Expect a low score from only {sample_count:,} images. MNIST has 60,000.")
    elif metrics["balanced_accuracy"] < _CHANCE_LEVEL_MARGIN / len(model.classes):
        print_status(
            "The balanced accuracy is near chance level. Check the labels, and try a lower --rate "
            "or, for rare classes, --balance."
        )
    if model.settings["name"] == "book" and not training_set.name.startswith("mnist:"):
        print_status(
            "For a higher score, use --recipe fast on digits and --recipe photo on other images."
            if training_set.is_images
            else "For a higher score on a table, use --recipe table."
        )


def _describe_columns(dataset: Dataset) -> str:
    """Return lines that name the label's source, the classes and the ignored columns."""
    dataset.require_labels()
    classes = dataset.classes.tolist()
    lines = [
        f"Label: {dataset.label_source}",
        f"Classes: {len(classes):,} ({format_list(classes, _MAX_LISTED_CLASSES)})",
    ]
    if not dataset.is_images or dataset.ignored_columns:
        lines.append(format_ignored_columns(dataset))
    if dataset.diagnostics:  # These name any guess, such as a text encoding.
        lines.append(f"Read as: {'; '.join(dataset.diagnostics)}")
    return "\n".join(lines)


def _fit_model(
    training_set: Dataset,
    test_set: Dataset | None,
    initial_model: Model | None,
    seed: int,
    threads: int | None,
    overrides: dict[str, Any],
) -> tuple[Model, float]:
    """Return the trained model and the training time in seconds, without compilation."""
    from inknet.kernels.jit.cache import get_runtime_seconds
    from inknet.training.loop import train

    start_time = get_runtime_seconds()
    with (
        _report_progress(test_set) as callback,
        warnings.catch_warnings(action="ignore", category=TrainingInterruptedWarning),
    ):
        if initial_model and initial_model.glyphs:
            from inknet.reading.adapting import adapt

            if overrides:
                raise InknetError(
                    "A reader is fine-tuned with fixed settings, which limit forgetting. "
                    f"Remove these options: {', '.join(overrides)}."
                )
            model = adapt(initial_model, training_set, seed=seed, progress=callback)
            return model, get_runtime_seconds() - start_time
        model = train(
            training_set,
            seed=seed,
            start=initial_model,
            threads=threads,
            progress=callback,
            **overrides,
        )
    new_epochs = model.history[len(initial_model.history) if initial_model else 0 :]
    return model, sum(epoch.seconds for epoch in new_epochs) or get_runtime_seconds() - start_time


@contextmanager
def _report_progress(test_set: Dataset | None) -> Iterator[Callable[[Progress], None]]:
    """Yield a progress callback that prints the recipe and then updates a progress bar."""
    with open_progress_bar() as update_bar:

        def handle_progress(progress: Progress) -> None:
            if progress.fraction == 0:
                model = progress.model()
                if test_set:  # An incompatible test set must fail before training.
                    model.encode_labels(test_set)
                    model.predict(test_set[:1])
                print_status("Fine-tuning the reader." if model.glyphs else _describe_recipe(model))
            text = f"Epoch {progress.epoch}/{progress.epochs}"
            if progress.history:
                last_epoch = progress.history[-1]
                text += f", loss {last_epoch.loss:.4f}"
                if last_epoch.validation is not None:
                    text += f", validation {last_epoch.validation:.2%}"
            update_bar(text, progress.fraction)

        yield handle_progress


def _describe_recipe(model: Model) -> str:
    settings = model.settings
    rule = f", {settings['rule']} rule" if settings["rule"] else ""
    text = (
        f"Recipe {settings['name']}: {model.outline}{rule}, rate {settings['rate']:g}, "
        f"{format_count(settings['epochs'], 'epoch')} of {settings['samples']:,} samples."
    )
    if settings["shuffled"]:
        text += "\nThe rows were grouped by class, so they were shuffled once."
    return text


def _save_model(model: Model, output: Path | None) -> Path:
    if output:
        model.save(output)
        return output
    stem = "reader" if model.glyphs else model.settings["name"]
    with reserve_unused_path(stem if stem.isalnum() else "model", _MODEL_SUFFIX) as path:
        model.save(path)
    return path


def _evaluate_model(
    model: Model, training_set: Dataset, test_set: Dataset | None, threads: int | None
) -> tuple[str, Metrics]:
    """Return the name and metrics of the test, else the validation, else the training split."""
    if test_set:
        return "test", model.score(test_set, threads=threads).to_metrics()
    if validation_metrics := model.settings.get("validation_metrics"):
        return "validation", validation_metrics
    return "training", model.score(training_set, threads=threads).to_metrics()
