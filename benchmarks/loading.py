"""Loading MNIST's training set in its common forms, and tables of other sizes and formats."""

import gzip
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.datasets import load_iris

from benchmarks.harness import Measurement, measure_warm_process, run_benchmark
from inknet.data.dataset import Dataset
from inknet.data.export import save_data
from inknet.data.loading import load_data

_LOAD_SCRIPT = "import sys; from inknet.data.loading import load_data; load_data(sys.argv[1])"
_IMAGE_COUNT = 3000


def run_benchmarks() -> Iterator[Measurement]:
    """Yield a measurement for each form of data."""
    data = load_data("mnist:train")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        yield from _measure_mnist_csv(data, directory)
        save_data(data, archive := directory / "mnist.npz")
        baselines = {"numpy.load": lambda: {**np.load(archive)}}
        yield run_benchmark("load .npz", partial(load_data, archive), baselines, round_count=9)
        yield run_benchmark("load the bundled MNIST", partial(load_data, "mnist:train"), {})
        yield from _measure_tables(data, directory)
        yield _measure_image_directory(data, directory / "images")


def _compare_with_pandas(name: str, path: Path, **pandas_options) -> Measurement:
    baseline = partial(pd.read_csv, path, **{"header": None} | pandas_options)
    return run_benchmark(name, partial(load_data, path), {"pandas": baseline})


def _measure_mnist_csv(data: Dataset, directory: Path) -> Iterator[Measurement]:
    path, variant_path = directory / "mnist_train.csv", directory / "variant.csv"
    save_data(data, path)
    text = path.read_bytes()
    yield _compare_with_pandas("load mnist_train.csv", path)

    def format_book_scale() -> bytes:
        levels = np.array([f"{level / 255 * 0.99 + 0.01:.4f}" for level in range(256)], object)
        rows = zip(data.labels, data.samples, strict=True)
        return "".join(f"{label},{','.join(levels[row])}\n" for label, row in rows).encode()

    header = ",".join(["label", *(f"pixel{index}" for index in range(784))]).encode() + b"\n"
    variants = {
        "a header and CRLF": (lambda: (header + text).replace(b"\n", b"\r\n"), {"header": 0}),
        "a trailing separator": (lambda: text.replace(b"\n", b",\n"), {}),
        "spaces": (lambda: text.replace(b",", b" "), {"sep": " "}),
        "255.0": (lambda: text.replace(b",", b".0,"), {}),
        "0.01–1": (format_book_scale, {}),
        "UTF-16": (lambda: text.decode().encode("utf-16"), {"encoding": "utf-16"}),
        "gzip": (lambda: gzip.compress(text, 3), {"compression": "gzip"}),
    }
    for name, (make_content, pandas_options) in variants.items():
        variant_path.write_bytes(make_content())
        assert np.array_equal(load_data(variant_path).samples, data.samples)
        yield _compare_with_pandas(f"the same with {name}", variant_path, **pandas_options)

    with variant_path.open("wb") as file:
        file.writelines([text] * 10)
    for name, source in ("mnist_train.csv", path), ("ten times as many rows", variant_path):
        seconds, peak = measure_warm_process(
            sys.executable, "-c", _LOAD_SCRIPT, source, round_count=1
        )
        yield Measurement(f"load {name}, whole process", seconds, note=f"{peak:.0f} MB")


def _measure_tables(data: Dataset, directory: Path) -> Iterator[Measurement]:
    path = directory / "table.csv"
    save_data(data[:100], path)
    yield _compare_with_pandas("load 100 rows of MNIST", path)

    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(600_000, 20)).round(4)
    numeric = pd.DataFrame(numbers).add_prefix("f").assign(label=numbers.argmax(axis=1))
    mixed = numeric[["f0", "f1", "label"]].assign(
        f1=numeric.f1.where(numeric.f1 < 1),
        colour=rng.choice(["red", "green", "blue"], len(numbers)),
        user=np.strings.add("u", rng.integers(100_000, size=len(numbers)).astype(str)),
    )
    frames = {
        "iris": load_iris(as_frame=True).frame,
        "600,000 rows of 20 decimals": numeric,
        "600,000 rows with missing cells and 100,000 categories": mixed,
    }
    for name, frame in frames.items():
        frame.to_csv(path, index=False)
        yield _compare_with_pandas(f"load {name}", path, header=0)


def _measure_image_directory(data: Dataset, directory: Path) -> Measurement:
    for row in range(_IMAGE_COUNT):
        path = directory / str(data.labels[row]) / f"{row}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(data.samples[row].reshape(data.shape)).save(path)

    def load_with_pillow() -> np.ndarray:
        return np.array([np.asarray(Image.open(path)) for path in directory.glob("*/*.png")])

    name = f"load {_IMAGE_COUNT:,} small PNGs"
    return run_benchmark(name, partial(load_data, directory), {"Pillow": load_with_pillow})
