"""The recipes' accuracy, as the mean of five seeds, and their time beside the baselines.

Also draws docs/images/accuracy.png.
"""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import RepeatedStratifiedKFold, cross_validate
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import inknet
from benchmarks import batch_peers, book_peers
from benchmarks.book import make_book_targets
from benchmarks.chart import draw_chart
from benchmarks.harness import (
    INKNET_EXECUTABLE,
    Measurement,
    compute_calibration_error,
    measure_process,
    measure_seconds,
    run_benchmark,
)
from inknet import Conv, Dense, MaxPool
from inknet.sklearn import NetClassifier
from inknet.training.recipes import resolve_recipe

CONV_8_16 = Conv(8), MaxPool(), Conv(16), MaxPool(), Dense(128)
CHART_PATH = Path(__file__).parents[1] / "docs" / "images" / "accuracy.png"
SEED_COUNT = 5
BASELINE_BATCH_COUNT = 20

type ChartPoints = dict[str, tuple[float, float]]  # Seconds and accuracy by name.


class RecipeResult(NamedTuple):
    """The median training time and the mean test accuracy over the seeds."""

    seconds: float
    accuracy: float
    summary: str


def measure_recipe(source: object, recipe: str, seed_count: int = SEED_COUNT) -> RecipeResult:
    """Train `recipe` with each seed, and score it on the test split of `source`."""
    training, test = inknet.load_splits(source)
    inknet.train(training[:: len(training) // 200], recipe, epochs=1)  # Loads the kernels.
    models = []
    seconds = [
        measure_seconds(lambda seed=seed: models.append(inknet.train(training, recipe, seed=seed)))
        for seed in range(seed_count)
    ]
    scores = [model.score(test) for model in models]
    error = np.mean(
        [
            compute_calibration_error(model.probabilities(test), model.encode_labels(test))
            for model in models
        ]
    )
    score_range = f" ({min(scores):.2%} to {max(scores):.2%})" if seed_count > 1 else ""
    summary = f"{np.mean(scores):.2%}{score_range}, ECE {error:.3f}"
    return RecipeResult(np.median(seconds), np.mean(scores), summary)


def measure_mnist(points: ChartPoints) -> Iterator[Measurement]:
    """Measure each recipe and its baselines on MNIST, and add them to `points`."""
    training, test = inknet.load_splits("mnist")
    results = {name: measure_recipe("mnist", name) for name in ("book", "dense", "fast", "best")}
    points |= {f"inknet {name}": result[:2] for name, result in results.items()}
    book, dense, fast, best = results.values()

    inputs, targets = training.samples / 255 * 0.99 + 0.01, make_book_targets(training.labels)
    jax_seconds = 10 * measure_seconds(book_peers.build_jax_epoch(inputs, targets, 200))
    points["JAX, the book's rule"] = jax_seconds, book.accuracy
    yield Measurement("`book`", book.seconds, {"JAX, an epoch × 10": jax_seconds}, book.summary)

    mlp = MLPClassifier(random_state=0)
    mlp_seconds = measure_seconds(lambda: mlp.fit(training.samples / 255, training.labels))
    mlp_accuracy = mlp.score(test.samples / 255, test.labels)
    points["MLPClassifier"] = mlp_seconds, mlp_accuracy
    note = f"{dense.summary}; peer {mlp_accuracy:.2%}"
    yield Measurement("`dense`", dense.seconds, {"MLPClassifier": mlp_seconds}, note)

    measurement = run_benchmark(
        "`fast`, beside an epoch of conv 8-16",
        lambda: inknet.train(training, "fast"),
        batch_peers.build_peer_epochs(training, CONV_8_16, 64),
    )
    measurement.note = fast.summary
    points["PyTorch, conv 8-16"] = batch_peers.measure_torch_epoch(training, test, CONV_8_16)
    yield measurement

    yield Measurement("`best`", best.seconds, estimate_baselines(training, "best"), best.summary)


def estimate_baselines(training: inknet.Dataset, recipe_name: str) -> dict[str, float]:
    """Return each peer's seconds for the recipe's network and epochs, scaled from a few batches."""
    recipe = resolve_recipe(recipe_name, training, None, {}).complete(len(training))
    step = max(1, len(training) // (BASELINE_BATCH_COUNT * recipe.batch))
    subset = training[::step][: BASELINE_BATCH_COUNT * recipe.batch]
    baselines = batch_peers.build_peer_epochs(subset, recipe.layers, recipe.batch)
    scale = recipe.epochs * len(training) / (len(subset) // recipe.batch * recipe.batch)
    seconds = run_benchmark("", lambda: None, baselines).baseline_seconds
    return {f"{name}, scaled": scale * value for name, value in seconds.items()}


def measure_small_table(name: str) -> Measurement:
    """Cross-validate NetClassifier and MLPClassifier on one of scikit-learn's data sets."""
    table = getattr(datasets, f"load_{name}")(return_X_y=True)
    folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=5, random_state=0)
    result = cross_validate(NetClassifier(random_state=0), *table, cv=folds)
    scaled_mlp = make_pipeline(StandardScaler(), MLPClassifier(random_state=0))
    baseline = cross_validate(scaled_mlp, *table, cv=folds)
    return Measurement(
        f"`NetClassifier`, {name}",
        np.median(result["fit_time"]),
        {"scaled MLPClassifier": np.median(baseline["fit_time"])},
        f"{result['test_score'].mean():.1%}; peer {baseline['test_score'].mean():.1%}",
    )


def run_benchmarks() -> Iterator[Measurement]:
    """Yield every measurement, and draw the chart."""
    warnings.simplefilter("ignore", ConvergenceWarning)
    points: ChartPoints = {}
    yield from measure_mnist(points)
    draw_chart(points, CHART_PATH)

    yield from map(measure_small_table, ["iris", "wine", "breast_cancer", "digits"])

    for recipe in "dense", "fast", "best":
        command = INKNET_EXECUTABLE, "train", "--recipe", recipe, "--epochs", 1
        seconds, megabytes = measure_process(*command, cold=True)
        yield Measurement(
            f"first run of `{recipe}`, one epoch", seconds, note=f"{megabytes:.0f} MB"
        )
