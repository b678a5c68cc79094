"""The `photo` recipe beside the same network in its peers.

`python -m benchmarks.photos DATA...` takes image data with a test split. The default is Debian's
dataset-fashion-mnist.
"""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import inknet
from benchmarks.harness import TABLE_HEADER, Measurement
from benchmarks.recipes import estimate_baselines, measure_recipe

FASHION_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")


def run_benchmarks(sources: Sequence[Path] = (FASHION_DIRECTORY,)) -> Iterator[Measurement]:
    """Yield one seed's training time and test score for each of `sources` that exists."""
    for source in filter(Path.exists, sources):
        result = measure_recipe(source, "photo", seed_count=1)
        baselines = estimate_baselines(inknet.load_data(source), "photo")
        yield Measurement(f"`photo`, {source.stem}", result.seconds, baselines, result.summary)


if __name__ == "__main__":
    print(TABLE_HEADER)
    for measurement in run_benchmarks([*map(Path, sys.argv[1:])] or [FASHION_DIRECTORY]):
        print(measurement, flush=True)
