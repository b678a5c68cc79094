"""The book's network, through each interface."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import inknet
from benchmarks import book_peers
from benchmarks.harness import (
    INKNET_EXECUTABLE,
    Measurement,
    measure_process,
    measure_warm_process,
    run_benchmark,
)

LOOP_SAMPLE_COUNT = 3000


def make_book_targets(labels: np.ndarray) -> np.ndarray:
    """Return one-hot rows of 0.01 and 0.99."""
    return np.eye(labels.max() + 1)[labels] * 0.98 + 0.01


def benchmark_epochs(
    data: inknet.Dataset, rows: np.ndarray, targets: np.ndarray
) -> Iterator[Measurement]:
    """Time an epoch against JAX."""
    net = inknet.NeuralNetwork(784, 200, 10, 0.1)
    jax = {"JAX": book_peers.build_jax_epoch(rows, targets, 200)}
    yield run_benchmark(
        "an epoch, `inknet.train`", lambda: inknet.train(data, epochs=1), jax, round_count=5
    )
    fit = run_benchmark(
        "an epoch, `NeuralNetwork.fit`", lambda: net.fit(rows, targets), jax, round_count=5
    )
    yield fit
    long_run, short_run = (
        measure_warm_process(INKNET_EXECUTABLE, "train", "--epochs", epoch_count)[0]
        for epoch_count in (21, 1)
    )
    seconds = (long_run - short_run) / 20
    yield Measurement("an epoch, `inknet train`", seconds, fit.baseline_seconds, "21 epochs less 1")

    dense_rows = np.random.default_rng(0).normal(size=rows.shape)
    jax = {"JAX": book_peers.build_jax_epoch(dense_rows, targets, 200)}
    yield run_benchmark("an epoch of dense rows", lambda: net.fit(dense_rows, targets), jax)


def benchmark_loops(rows: np.ndarray, targets: np.ndarray) -> Iterator[Measurement]:
    """Time single calls against a NumPy class in the book's style."""
    net = inknet.NeuralNetwork(784, 200, 10, 0.1)
    baseline = book_peers.BookNetwork(784, 200, 10, 0.1)
    pairs = list(zip(rows, targets, strict=True))
    yield run_benchmark(
        "`net.train` in a loop",
        lambda: [net.train(*pair) for pair in pairs],
        {"the book's class": lambda: [baseline.train(*pair) for pair in pairs]},
        call_count=len(pairs),
    )
    yield run_benchmark(
        "`net.query` in a loop",
        lambda: [net.query(row) for row, _ in pairs],
        {"the book's class": lambda: [baseline.query(row) for row, _ in pairs]},
        call_count=len(pairs),
    )


def benchmark_processes() -> Iterator[Measurement]:
    """Time whole commands, with a warm and an empty kernel cache."""
    with tempfile.TemporaryDirectory() as directory:
        train_path, test_path = Path(directory, "train.csv"), Path(directory, "test.csv")
        measure_process(INKNET_EXECUTABLE, "convert", "mnist:train", "-o", train_path)
        measure_process(INKNET_EXECUTABLE, "convert", "mnist:test", "-o", test_path)
        command = INKNET_EXECUTABLE, "train", train_path, "--test", test_path
        seconds, megabytes = measure_warm_process(*command)
        book_seconds, _ = measure_process(
            sys.executable, book_peers.__file__, train_path, test_path
        )
        baselines = {"the book's program": book_seconds}
        yield Measurement("the whole job from CSV files", seconds, baselines, f"{megabytes:.0f} MB")
        seconds, megabytes = measure_process(*command, cold=True)
        yield Measurement("the same, first run", seconds, note=f"{megabytes:.0f} MB")
    warm_seconds, _ = measure_warm_process(INKNET_EXECUTABLE, "train")
    seconds, _ = min(measure_process(INKNET_EXECUTABLE, "train", cold=True) for _ in range(3))
    note = f"{seconds / warm_seconds:.1f}× a warm run"
    yield Measurement("`inknet train`, first run", seconds, note=note)


def run_benchmarks() -> Iterator[Measurement]:
    data = inknet.load_data("mnist:train")
    rows, targets = data.samples / 255 * 0.99 + 0.01, make_book_targets(data.labels)
    yield from benchmark_epochs(data, rows, targets)
    yield from benchmark_loops(rows[:LOOP_SAMPLE_COUNT], targets[:LOOP_SAMPLE_COUNT])
    yield from benchmark_processes()
