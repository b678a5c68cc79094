"""Commands that use a trained model: `test`, `predict` and `export`."""

import re
import sys
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from inknet._utils.formatting import format_count, format_text_table, sanitize_text
from inknet.cli import options
from inknet.cli.console import (
    check_output_path,
    format_metrics,
    print_json,
    print_status,
)

if TYPE_CHECKING:
    from inknet.data.dataset import Dataset
    from inknet.nn.metrics import Score
    from inknet.nn.model import Model

_MAX_CONFUSION_COLUMNS = 30
_CONTROL_CHARACTERS = r"[\x00-\x09\x0b-\x1f\x7f-\x9f]"  # All but the line feed.


@click.command("test")
@options.model
@click.argument("data", default="mnist:test", help="Labelled data: mnist:test by default.")
@click.option(
    "--plot", type=Path, metavar="PNG", help="Plot the confusion matrix and misclassified samples."
)
@options.table_options
@options.shape
@options.as_json
def test_model(
    model: str, data: str, plot: Path | None, as_json: bool, **load_options: Any
) -> None:
    """Score a model. Shows each class's score and the confusion matrix."""
    from inknet.nn.model import load_model

    if plot:
        check_output_path(plot, data=(data,), files=(model,))
    classifier = load_model(model)
    dataset = classifier.load_data(data, **load_options)
    score = classifier.score(dataset)
    if plot:
        from inknet.views.mistakes import mistakes_picture

        mistakes_picture(classifier, dataset).save(plot)
        print_status(f"Saved {plot}")
    metrics = score.to_metrics()
    if as_json:
        print_json(
            **metrics,
            samples=len(dataset),
            classes=score.classes.tolist(),
            per_class=score.per_class,
            confusion=score.confusion.tolist(),
        )
        return
    print(f"Score: {score:.2%} of {format_count(len(dataset), 'sample')} in {dataset.name}")
    print(f"{format_metrics(metrics)}\n\n{_format_confusion_matrix(score)}")


def _format_confusion_matrix(score: Score) -> str:
    classes, accuracies = score.classes.tolist(), score.per_class
    rows = [["class", "score"]]
    rows += [
        [sanitize_text(label), f"{accuracies[label]:.1%}" if label in accuracies else "-"]
        for label in classes
    ]
    if len(classes) > _MAX_CONFUSION_COLUMNS:
        heading = "The confusion matrix is too wide to print; --json has it."
    else:
        heading = "Confusion matrix: a row for each true class, a column for each prediction."
        for row, cells in zip(rows, [classes, *score.confusion], strict=True):
            row += map(sanitize_text, cells)
    return f"{heading}\n{format_text_table(rows)}"


@click.command("predict")
@options.model
@options.data
@options.output(metavar="CSV", help="Write to this file.")
@click.option("--probabilities", is_flag=True, help="Add a column for each class's probability.")
@options.table_options
@options.as_json
def predict_labels(
    model: str,
    data: str,
    output: Path | None,
    probabilities: bool,
    as_json: bool,
    **load_options: Any,
) -> None:
    """Label each sample in DATA, or one image. Writes a CSV in Kaggle's submission format."""
    from inknet.data.export import format_csv, write_csv
    from inknet.nn.model import load_model

    if output:
        check_output_path(output, data=(data,), files=(model,))
    classifier = load_model(model)
    dataset = classifier.load_data(data, **load_options)
    class_probabilities = classifier.probabilities(dataset)
    labels = classifier.classes[class_probabilities.argmax(axis=1)].tolist()
    columns = _build_label_columns(classifier, dataset, labels)
    result: dict[str, Any] = {"labels": labels}
    if dataset.ids is not None:
        result["ids"] = dataset.ids.tolist()
    if dataset.files is not None:
        result["files"] = dataset.files.tolist()
    if probabilities:
        classes = classifier.classes.tolist()
        # Iterating yields float32 scalars, which print without float64's spurious digits.
        columns += zip(map(str, classes), class_probabilities.T, strict=True)
        if as_json:
            result |= {"classes": classes, "probabilities": class_probabilities.tolist()}
    header, values = zip(*columns, strict=True)
    rows = [header, *zip(*values, strict=True)]
    if output:
        write_csv(output, rows)
        print_status(f"Wrote {format_count(len(labels), 'label')} to {output}")
    if as_json:
        print_json(**result)
    elif not output:
        text = format_csv(rows)
        print(re.sub(_CONTROL_CHARACTERS, "?", text) if sys.stdout.isatty() else text, end="")


def _build_label_columns(
    model: Model, dataset: Dataset, labels: list[Any]
) -> list[tuple[str, Sequence[Any]]]:
    """Return (header, values) for the identifier, label and file columns."""
    columns: list[tuple[str, Sequence[Any]]]
    if dataset.ids is None:
        columns = [("ImageId", range(1, len(labels) + 1)), ("Label", labels)]
    else:
        columns = [
            (dataset.id_column or "Id", dataset.ids.tolist()),
            (model.label_column or "Label", labels),
        ]
    return columns if dataset.files is None else [*columns, ("File", dataset.files.tolist())]


@click.command("export")
@options.model
@options.output(required=True, metavar="FILE.onnx", help="Where to save.")
@options.as_json
def export_model(model: str, output: Path, as_json: bool) -> None:
    """Write a model as ONNX, with its preprocessing."""
    from inknet.nn.model import load_model
    from inknet.nn.onnx_tables import list_onnx_inputs

    check_output_path(output, files=(model,))
    classifier = load_model(model)
    classifier.export(output)
    feature_count, classes = prod(classifier.shape), classifier.classes.tolist()
    inputs = list_onnx_inputs(classifier.preprocessor, classifier.columns)
    if as_json:
        types = {item.name: item.dtype for item in inputs}
        print_json(file=str(output), features=feature_count, inputs=types, classes=classes)
        return
    pixel_range = classifier.preprocessor.pixel_range
    scale = f", pixels from {pixel_range[0]:g} to {pixel_range[1]:g}" if pixel_range else ""
    print(f"Saved {output}")
    for item in inputs:
        print(f"Input '{sanitize_text(item.name)}': {item.dtype} (batch, {item.width}){scale}.")
    print(f"Output 'probabilities': float32 (batch, {len(classes)}).")
