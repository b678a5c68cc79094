"""The arithmetic throughput of each headline path, as a fraction of the matrix-product peak."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import inknet
from benchmarks.book import make_book_targets
from benchmarks.harness import Measurement, run_benchmark
from inknet.nn.layers import count_multiplications


def count_training_multiplications(model: inknet.Model, input_density: float) -> float:
    """Count one sample's forward pass and gradients. The first layer has no input gradient."""
    first_layer = count_multiplications(model.layers[:1], model.shape)
    later_layers = count_multiplications(model.layers, model.shape) - first_layer
    return 2 * first_layer * input_density + 3 * later_layers


def run_benchmarks() -> Iterator[Measurement]:
    matrix, data = np.ones((2048, 2048), np.float32), inknet.load_data("mnist:train")
    peak = run_benchmark(
        "NumPy's float32 product, 2048²", lambda: matrix @ matrix, {}, round_count=5
    )
    peak_rate = len(matrix) ** 3 / peak.inknet_seconds
    peak.note = f"{2 * peak_rate / 1e9:.0f} GFLOP/s, taken as the peak"
    yield peak

    def measure_efficiency(
        name: str, workload: Callable[[], object], sample_multiplications: float
    ) -> Measurement:
        measurement = run_benchmark(name, workload, {})
        rate = len(data) * sample_multiplications / measurement.inknet_seconds
        measurement.note = f"{rate / peak_rate:.0%} of the peak"
        return measurement

    density = np.count_nonzero(data.samples) / data.samples.size
    for recipe, input_density in ("book", density), ("dense", density), ("fast", 1), ("best", 1):
        train = partial(inknet.train, data, recipe, epochs=1)
        model = train()
        multiplications = count_training_multiplications(model, input_density)
        yield measure_efficiency(f"an epoch of `{recipe}`", train, multiplications)
    yield measure_efficiency(
        "`predict`, `best`, 60,000 images",
        lambda: model.predict(data),
        count_multiplications(model.layers, model.shape),
    )
    net, targets = inknet.NeuralNetwork(784, 200, 10, 0.1), make_book_targets(data.labels)
    rows = np.random.default_rng(0).standard_normal(data.samples.shape, np.float32)
    yield measure_efficiency(
        "the book's rule on dense rows",
        lambda: net.fit(rows, targets),
        count_training_multiplications(net.to_model(), 1),
    )
