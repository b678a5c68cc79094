"""The mini-batch engine against its peers on the same network and batch, and prediction."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnxruntime

import inknet
from benchmarks.batch_peers import build_peer_epochs
from benchmarks.harness import Measurement, Workload, repeat_workload, run_benchmark
from inknet import Dataset, Model
from inknet._utils.threads import get_max_threads
from inknet.nn.layers import Conv, Dense, GlobalAveragePool, Layer, MaxPool, Residual

COLOR_SHAPE = 32, 32, 3


def list_convolutions(*channel_counts: int, batch_norm: bool = False) -> list[Layer]:
    return [Conv(count, 3, padding=1, batch_norm=batch_norm) for count in channel_counts]


# Each name maps to the input shape and the hidden layers.
CONVOLUTIONAL_NETWORKS = {
    "conv 16-16-16-16": (COLOR_SHAPE, [*list_convolutions(16, 16, 16, 16), GlobalAveragePool()]),
    "conv 32-32-32": ((28, 28), [*list_convolutions(32, 32, 32), GlobalAveragePool()]),
    "conv 16-32-64-128": (COLOR_SHAPE, [*list_convolutions(16, 32, 64, 128), GlobalAveragePool()]),
    "conv 128-128-128": ((16, 16, 3), [*list_convolutions(128, 128, 128), GlobalAveragePool()]),
    "a residual network": (
        COLOR_SHAPE,
        [
            *list_convolutions(32, 32, batch_norm=True),
            MaxPool(),
            *list_convolutions(64, batch_norm=True),
            Residual(list_convolutions(64, 64, batch_norm=True)),
            MaxPool(),
            *list_convolutions(128, batch_norm=True),
            MaxPool(),
            GlobalAveragePool(),
        ],
    ),
}


def benchmark_epoch(
    name: str, data: Dataset, layers: Sequence[Layer], batch_size: int, epoch_count: int = 1
) -> Measurement:
    """Time an epoch against PyTorch and JAX."""
    options = {"layers": layers, "batch": batch_size, "epochs": epoch_count}
    baselines = {
        peer: repeat_workload(epoch, epoch_count)
        for peer, epoch in build_peer_epochs(data, layers, batch_size).items()
    }
    return run_benchmark(
        name,
        lambda: inknet.train(data, "dense", straighten=False, calibrate=False, **options),
        baselines,
        call_count=epoch_count,
    )


def benchmark_predict(name: str, model: Model, samples: np.ndarray, call_count: int) -> Measurement:
    """Time `predict` against ONNX Runtime on the exported model, with one thread or all."""
    rows = samples.astype(np.float32)

    def build_baseline(thread_count: int) -> Workload:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        session = onnxruntime.InferenceSession(model.to_onnx(), options)
        return repeat_workload(
            lambda: session.run(None, {"samples": rows})[0].argmax(1), call_count
        )

    baselines = {str(count): build_baseline(count) for count in (1, get_max_threads())}
    workload = repeat_workload(lambda: model.predict(rows), call_count)
    measurement = run_benchmark(name, workload, baselines, call_count=call_count)
    measurement.baseline_seconds = {"ONNX Runtime": min(measurement.baseline_seconds.values())}
    return measurement


def make_random_images(shape: tuple[int, ...], count: int = 1024) -> Dataset:
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(count, np.prod(shape)), dtype=np.uint8)
    return Dataset(pixels, rng.integers(10, size=count), shape)


def benchmark_convolutions() -> Iterator[Measurement]:
    """Time networks of 3×3 convolutions, on noise so that no input is sparse."""
    for network, (shape, layers) in CONVOLUTIONAL_NETWORKS.items():
        data, name = make_random_images(shape), f"{network} on {'×'.join(map(str, shape))}"
        yield benchmark_epoch(f"1,024 images through {name}, batch 64", data, layers, 64)
        options = {"epochs": 1, "straighten": False, "calibrate": False}
        model = inknet.train(data, "dense", layers=layers, **options)
        yield benchmark_predict(f"`predict`, {name}, one image", model, data.samples[:1], 300)
        yield benchmark_predict(f"`predict`, {name}, 1,000 images", model, data.samples[:1000], 1)


def run_benchmarks() -> Iterator[Measurement]:
    data, test = inknet.load_splits("mnist")
    for batch_size in 32, 128:
        name = f"an epoch of 784-200-10, batch {batch_size}"
        yield benchmark_epoch(name, data, [Dense(200)], batch_size)
    name = "an epoch of 784-512-256-10, batch 128"
    yield benchmark_epoch(name, data, [Dense(512), Dense(256)], 128)
    noise = np.random.default_rng(0).standard_normal((60_000, 784), np.float32)
    name = "an epoch of dense rows, 784-200-10, batch 128"
    yield benchmark_epoch(name, Dataset(noise, data.labels, (784,)), [Dense(200)], 128)
    for recipe in "book", "dense", "fast", "best":
        model = inknet.train(data, recipe, epochs=1)
        yield benchmark_predict(f"`predict`, `{recipe}`, one image", model, test.samples[:1], 2000)
        yield benchmark_predict(f"`predict`, `{recipe}`, 10,000 images", model, test.samples, 2)
    yield from benchmark_convolutions()
