"""Sizes and conditions other than the headline ones, and each command as a whole process."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np

import inknet
from benchmarks.book import make_book_targets
from benchmarks.book_peers import build_jax_epoch
from benchmarks.engine import benchmark_epoch, benchmark_predict
from benchmarks.harness import (
    INKNET_EXECUTABLE,
    Measurement,
    measure_process,
    measure_warm_process,
    repeat_workload,
    run_benchmark,
)
from benchmarks.photos import FASHION_DIRECTORY
from inknet import Dataset, Dense
from inknet.kernels.jit.simd import LANES

ALL_WORKLOADS = "book", "dense", "fast", "predict"
DENSE_WORKLOADS = "book", "dense", "predict"
COMMAND_LINES = (
    "--help",
    "train",
    "train --recipe fast",
    "test MODEL",
    "test MODEL --plot plot.png",
    "predict MODEL mnist:test",
    "show mnist",
    "convert mnist:train -o all.csv",
    "read IMAGE",
    "explain",
    "explain MODEL IMAGE",
    "inspect MODEL -o plots",
    "export MODEL -o model.onnx",
)
AVX2_VARIABLES = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2,+popcnt",
}


def resize_images(data: Dataset, side: int) -> Dataset:
    images = [
        cv2.resize(row.reshape(data.shape), (side, side), interpolation=cv2.INTER_AREA)
        for row in data.samples
    ]
    return Dataset(np.reshape(images, (len(data), -1)), data.labels, (side, side))


def benchmark_case(
    case: str, data: Dataset, hidden: int = 200, workloads: Collection[str] = ALL_WORKLOADS
) -> Iterator[Measurement]:
    """Time an epoch, inknet's setup included. A small data set runs several epochs per call."""
    epochs = min(100, max(1, 30_000 // len(data)))
    if "book" in workloads:
        rows = data.samples / np.float32(255) * 0.99 + 0.01
        jax_epoch = build_jax_epoch(rows, make_book_targets(data.labels), hidden)
        train = partial(inknet.train, data, "book", epochs=epochs, hidden=hidden)
        baselines = {"JAX": repeat_workload(jax_epoch, epochs)}
        yield run_benchmark(f"{case}: the book's rule", train, baselines, call_count=epochs)
    if "dense" in workloads:
        yield benchmark_epoch(f"{case}: dense layers", data, [Dense(hidden)], 128, epochs)
    if "fast" in workloads:
        layers = inknet.RECIPES["fast"].layers
        yield benchmark_epoch(f"{case}: convolutions", data[:5000], layers, 64, 1 + epochs // 10)
    if "predict" in workloads:
        model = inknet.train(data[:10_000], "book", epochs=1, hidden=hidden)
        yield benchmark_predict(f"{case}: `predict`", model, data.samples[:10_000], max(3, epochs))


def benchmark_in_subprocess(
    case: str, command_prefix: list[str], **variables: str
) -> Iterator[Measurement]:
    """Run the MNIST case in a new process, since libraries read their settings at import."""
    command = [*command_prefix, sys.executable, "-m", __name__, case]
    output = subprocess.check_output(command, env=os.environ | variables, text=True)
    for line in output.splitlines():
        yield Measurement(**json.loads(line))


def benchmark_commands(mnist: Dataset) -> Iterator[Measurement]:
    with tempfile.TemporaryDirectory() as directory:
        paths = {"MODEL": Path(directory, "model"), "IMAGE": Path(directory, "digit.png")}
        measure_process(INKNET_EXECUTABLE, "train", "-o", paths["MODEL"])
        cv2.imwrite(paths["IMAGE"], 255 - resize_images(mnist[:1], 112).samples.reshape(112, 112))
        for line in COMMAND_LINES:
            arguments = [paths.get(token, token) for token in line.split()]
            seconds, megabytes = measure_warm_process(INKNET_EXECUTABLE, *arguments, round_count=2)
            yield Measurement(f"`inknet {line}`", seconds, note=f"{megabytes:.0f} MB")


def run_benchmarks() -> Iterator[Measurement]:
    mnist = inknet.load_data("mnist:train")
    subset, repeated = mnist[:20_000], np.arange(600_000) % len(mnist)
    yield from benchmark_case("100 rows", mnist[:100])
    yield from benchmark_case("600,000 rows", mnist[repeated], workloads=["book", "dense"])
    yield from benchmark_case("8×8", resize_images(subset, 8))
    yield from benchmark_case("64×64", resize_images(mnist[:5000], 64))
    yield from benchmark_case("5 hidden", subset, 5, DENSE_WORKLOADS)
    yield from benchmark_case("2,000 hidden", mnist[:5000], 2000, DENSE_WORKLOADS)
    for class_count in 2, 100:
        labels = (subset.labels + 10 * np.arange(len(subset))) % class_count
        relabelled = Dataset(subset.samples, labels, subset.shape)
        yield from benchmark_case(f"{class_count} classes", relabelled)
    if FASHION_DIRECTORY.is_dir():
        yield from benchmark_case("Fashion-MNIST", inknet.load_data(FASHION_DIRECTORY)[:20_000])
    if sys.platform == "linux":
        core = min(os.sched_getaffinity(0))
        yield from benchmark_in_subprocess("one core", ["taskset", "--cpu-list", str(core)])
    if LANES > 8:
        yield from benchmark_in_subprocess("inknet alone held to AVX2", [], **AVX2_VARIABLES)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            yield from benchmark_case("a core kept busy", subset)
        finally:
            busy_process.kill()
    yield from benchmark_commands(mnist)


if __name__ == "__main__":
    for measurement in benchmark_case(sys.argv[1], inknet.load_data("mnist:train")[:20_000]):
        print(json.dumps(vars(measurement)))
