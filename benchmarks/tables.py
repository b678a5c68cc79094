"""The `table` recipe against scikit-learn's default gradient boosting and logistic regression.

    python -m benchmarks.tables [DIRECTORY ...] [--scaling]

Each file or subdirectory of a DIRECTORY is one table. Without any, scikit-learn's own are used.
"""

import argparse
import sys
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import datasets
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import inknet
from benchmarks.harness import (
    compute_calibration_error,
    format_duration,
    measure_process,
    measure_seconds,
)
from inknet import Dataset, InknetError
from inknet._utils.typing import Array
from inknet.nn.metrics import Score

_LABELS = {"penguins": "species", "telco": "Churn"}  # Where several columns could be the label.
_SPLIT_COUNT, _MAX_ROWS_FOR_SPLITS = 5, 10_000  # A larger table has one split.
_MAX_NATIVE_CATEGORIES = 255  # Boosting takes a larger vocabulary only as numbers.
_SCALING_SCRIPT = """
import sys, numpy as np, inknet
row_count, category_count = map(int, sys.argv[1:])
rng = np.random.default_rng(0)
samples = rng.normal(size=(row_count, 10))
samples[:, 0] = codes = rng.integers(category_count, size=row_count)
logits = rng.normal(size=category_count)[codes] + samples[:, 1] * samples[:, 2]
categories = tuple(map(str, range(category_count))), *[None] * 9
labels = logits > rng.logistic(size=row_count)
inknet.train(inknet.Dataset(samples, labels, (10,), categories=categories))
"""


def load_tables(directories: list[Path]) -> Iterator[Dataset]:
    """Yield each table, with class indices as labels."""
    sources: dict[str, Any] = {
        path.name.partition(".")[0]: path for item in directories for path in sorted(item.iterdir())
    }
    for name in () if directories else ("breast_cancer", "digits"):
        sources[name] = getattr(datasets, f"load_{name}")(return_X_y=True)
    for name, source in sources.items():
        try:
            data = inknet.load_data(source, label=_LABELS.get(name), shape="flat")
        except InknetError:
            data = inknet.load_data(source, label="last", shape="flat")
        labels = np.unique(data.require_labels(), return_inverse=True)[1]
        yield replace(data, labels=labels, name=name)


def create_peers(data: Dataset) -> tuple[Any, Any]:
    """Return untrained boosting, with native categories, and logistic regression."""
    sizes = np.array([len(item or ()) for item in data.categories or [None] * data.shape[0]])
    is_native = (sizes > 0) & (sizes <= _MAX_NATIVE_CATEGORIES)
    boosting = HistGradientBoostingClassifier(
        categorical_features=is_native if is_native.any() else None, random_state=0
    )
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), sizes > 0),
        (make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()), sizes == 0),
    )
    return boosting, make_pipeline(encoder, LogisticRegression())


def measure_split(data: Dataset, seed: int) -> tuple[list[float], Array, Array]:
    """Return the three log losses, two accuracies and two times; and the test predictions."""
    rows = train_test_split(np.arange(len(data)), stratify=data.labels, random_state=seed)
    training, test = data[rows[0]], data[rows[1]]
    (boosting, logistic), models = create_peers(data), []
    workloads = (
        lambda: models.append(inknet.train(training, seed=seed)),
        partial(boosting.fit, training.samples, training.labels),
    )
    seconds = list(map(measure_seconds, workloads))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        logistic.fit(training.samples, training.labels)
    probabilities, labels = models[0].probabilities(test), test.require_labels()
    scores = [
        Score.from_probabilities(data.classes, labels, values)
        for values in (
            probabilities,
            *(m.predict_proba(test.samples) for m in (boosting, logistic)),
        )
    ]
    losses = [score.log_loss for score in scores]
    return [*losses, scores[0].accuracy, scores[1].accuracy, *seconds], probabilities, labels


def print_comparison(directories: list[Path]) -> None:
    """Print a row for each table, and the geometric means of the ratios."""
    print(
        "| Table | Rows | Log loss | Boosting | Logistic | Ratio | Accuracy | Boosting | ECE "
        "| Rarest class | Fit | Boosting |\n" + "|---" * 12 + "|"
    )
    ratios = []
    for data in load_tables(directories):
        inknet.train(data[:: 1 + len(data) // 500], epochs=1)  # Loads the kernels.
        seeds = range(_SPLIT_COUNT if len(data) <= _MAX_ROWS_FOR_SPLITS else 1)
        results, *predictions = zip(*(measure_split(data, seed) for seed in seeds), strict=True)
        loss, *peer_losses, accuracy, peer_accuracy = np.mean(results, axis=0)[:5]
        seconds, peer_seconds = np.median(results, axis=0)[5:]
        probabilities, labels = map(np.concatenate, predictions)
        rarest = np.bincount(data.require_labels()).argmin()
        ratios.append([loss / min(peer_losses), accuracy / peer_accuracy, peer_seconds / seconds])
        print(
            f"| {data.name} | {len(data):,} | {loss:.3f} | {peer_losses[0]:.3f} "
            f"| {peer_losses[1]:.3f} | {ratios[-1][0]:.2f} | {accuracy:.1%} | {peer_accuracy:.1%} "
            f"| {compute_calibration_error(probabilities, labels):.3f} "
            f"| {probabilities[:, rarest].sum():.0f} for {np.sum(labels == rarest)} "
            f"| {format_duration(seconds)} | {format_duration(peer_seconds)} |",
            flush=True,
        )
    loss_ratio, accuracy_ratio, speedup = np.exp(np.log(ratios).mean(axis=0))
    print(
        f"\nGeometric means: {loss_ratio:.3f} of the better peer's log loss, {accuracy_ratio:.4f} "
        f"of boosting's accuracy, {speedup:.2f}× boosting's speed."
    )


def print_scaling() -> None:
    """Print the time and peak memory of a process that trains on generated tables."""
    print("| Rows | Categories | Process | Peak memory |\n|---|---|---|---|")
    measure_process(sys.executable, "-c", _SCALING_SCRIPT, 1000, 10)
    for sizes in (100_000, 10), (1_000_000, 10), (100_000, 10_000), (1_000_000, 100_000):
        seconds, megabytes = measure_process(sys.executable, "-c", _SCALING_SCRIPT, *sizes)
        print(f"| {sizes[0]:,} | {sizes[1]:,} | {format_duration(seconds)} | {megabytes:.0f} MB |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="*", type=Path)
    parser.add_argument("--scaling", action="store_true", help="measure large generated tables")
    arguments = parser.parse_args()
    print_scaling() if arguments.scaling else print_comparison(arguments.directories)
