"""Times the default sweep against the same runs in other programs, and a small grid search."""

import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np

import inknet
from benchmarks.book_peers import BookNetwork, build_jax_epoch, train_book_epoch
from benchmarks.harness import Measurement, measure_seconds, run_benchmark
from inknet._utils.threads import get_max_threads
from inknet.sweeps.grid import make_plan
from inknet.sweeps.runner import ValidationSplit


def run_benchmarks() -> Iterator[Measurement]:
    yield _measure_default_sweep()
    yield _measure_small_grid()


def _run_sweep_command() -> None:
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "inknet", "sweep", "-o", directory]
        subprocess.run(command, check=True, capture_output=True)


def _measure_default_sweep() -> Measurement:
    """The baselines skip loading, scoring and the winner, and share epochs as inknet does."""
    data = ValidationSplit.from_dataset(inknet.load_data("mnist"), 0.1).training
    epoch_counts: Counter[tuple[float, int]] = Counter()  # By (rate, hidden size).
    for job in make_plan(data, None, axes={}, seed_count=3, recipe_overrides={}).make_jobs():
        epoch_counts[job.recipe.rate, job.settings[0].hidden[0]] += job.recipe.epochs

    table = np.column_stack([data.labels, data.samples])
    csv_lines = [",".join(map(str, row.tolist())) for row in table]
    book_seconds = sum(
        count
        * measure_seconds(partial(train_book_epoch, BookNetwork(784, hidden, 10, rate), csv_lines))
        for (rate, hidden), count in epoch_counts.items()
    )
    inputs = (data.samples / np.float32(255) * 0.99 + 0.01).astype(np.float32)
    targets = 0.01 + 0.98 * np.eye(10)[data.labels]
    jax_epoch_seconds = {
        hidden: measure_seconds(build_jax_epoch(inputs, targets, hidden))
        for hidden in {hidden for _, hidden in epoch_counts}
    }
    jax_seconds = sum(
        count * jax_epoch_seconds[hidden] for (_, hidden), count in epoch_counts.items()
    )
    baseline_seconds = {
        "the book's program (scaled)": book_seconds,
        "JAX (scaled)": jax_seconds / get_max_threads(),
    }
    inknet_seconds = min(measure_seconds(_run_sweep_command) for _ in range(2))
    note = (
        "Baselines: one epoch measured for each setting (JAX: each size) and scaled to the "
        f"sweep's {epoch_counts.total()} epochs; JAX's time is then divided by "
        f"{get_max_threads()} cores"
    )
    return Measurement("`inknet sweep`, the whole command", inknet_seconds, baseline_seconds, note)


def _measure_small_grid() -> Measurement:
    from sklearn.datasets import load_digits
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.model_selection import GridSearchCV, ShuffleSplit
    from sklearn.neural_network import MLPClassifier

    samples, labels = load_digits(return_X_y=True)
    rates, sizes = [0.001, 0.003, 0.01], [50, 200]
    search = GridSearchCV(
        MLPClassifier(batch_size=128, max_iter=30, n_iter_no_change=30),
        {"learning_rate_init": rates, "hidden_layer_sizes": sizes, "random_state": [0, 1, 2]},
        cv=ShuffleSplit(1, test_size=0.2, random_state=0),
        refit=False,
        n_jobs=-1,
    )

    def run_grid_search() -> None:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            search.fit((samples / 16).astype(np.float32), labels)

    grid = {"rate": rates, "hidden": sizes, "epochs": 30, "straighten": False}
    return run_benchmark(
        "`inknet.sweep`, 18 dense runs on 1,797 8×8 digits",
        partial(inknet.sweep, (samples, labels), "dense", **grid),
        {"scikit-learn's GridSearchCV": run_grid_search},
    )
