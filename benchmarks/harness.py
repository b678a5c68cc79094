"""Side-by-side timing of inknet and its baselines."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np

from inknet._utils.threads import get_max_threads

type Workload = Callable[[], object]

TABLE_HEADER = "| Work | inknet | Peers | Ratio | Note |\n|---|---|---|---|---|"
INKNET_EXECUTABLE = str(Path(sys.executable).with_name("inknet"))

_CONFIDENCE_BIN_COUNT = 15
_THREAD_IDLE_SECONDS = 0.15  # Long enough for the previous workload's threads to stop spinning.
# A child's peak RSS includes that of its parent at the fork, so a small launcher starts it.
_LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@dataclass
class Measurement:
    """The seconds that inknet and each baseline took for one workload; prints as a table row."""

    name: str
    inknet_seconds: float
    baseline_seconds: dict[str, float] = field(default_factory=dict)
    note: str = ""

    def __str__(self) -> str:
        baselines = self.baseline_seconds
        times = ", ".join(f"{name} {format_duration(value)}" for name, value in baselines.items())
        ratio = f"{min(baselines.values()) / self.inknet_seconds:.1f}×" if baselines else ""
        cells = self.name, format_duration(self.inknet_seconds), times, ratio, self.note
        return f"| {' | '.join(cells)} |"


def format_duration(seconds: float) -> str:
    """Format `seconds` with three significant digits, in s, ms or µs."""
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    rounded = float(f"{seconds:.3g}")
    unit, scale = ("s", 1) if rounded >= 1 else ("ms", 1e3) if rounded >= 1e-3 else ("µs", 1e6)
    return f"{rounded * scale:.3g} {unit}"


def compute_calibration_error(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Return the expected calibration error of the most probable class, for class indices."""
    confidences = probabilities.max(axis=1)
    residuals = (probabilities.argmax(axis=1) == labels) - confidences
    bins = np.minimum((confidences * _CONFIDENCE_BIN_COUNT).astype(int), _CONFIDENCE_BIN_COUNT - 1)
    return float(abs(np.bincount(bins, residuals)).sum() / len(labels))


def measure_seconds(workload: Workload) -> float:
    """Return the wall-clock duration of one call."""
    start = time.perf_counter()
    workload()
    return time.perf_counter() - start


def repeat_workload(workload: Workload, call_count: int) -> Workload:
    """Return a workload that calls `workload` `call_count` times."""
    return lambda: [workload() for _ in range(call_count)]


def select_fastest_jax(*builders: Callable[[], Workload]) -> Workload:
    """Build each variant for one thread and for all, and return the fastest.

    On small steps JAX is often faster on one thread. The builders must compile ahead of time.
    """
    from jax.extend.backend import clear_backends

    variants = []
    for thread_count in {1, get_max_threads()}:
        with mock.patch.dict(os.environ, NPROC=str(thread_count)):  # XLA's pool size.
            clear_backends()
            variants += [build() for build in builders]
    return min(variants, key=lambda variant: min(measure_seconds(variant) for _ in range(2)))


def run_benchmark(
    name: str,
    workload: Workload,
    baselines: dict[str, Workload],
    *,
    round_count: int = 3,
    call_count: int = 1,
) -> Measurement:
    """Time `workload` and the `baselines` in interleaved rounds, after one warm-up round.

    Each result is the best of `round_count` rounds, divided by `call_count`.
    """

    def measure_when_idle(candidate: Workload) -> float:
        time.sleep(_THREAD_IDLE_SECONDS)
        return measure_seconds(candidate) / call_count

    candidates = [workload, *baselines.values()]
    rounds = [list(map(measure_when_idle, candidates)) for _ in range(round_count + 1)]
    inknet_seconds, *baseline_seconds = map(min, zip(*rounds[1:], strict=True))
    return Measurement(name, inknet_seconds, dict(zip(baselines, baseline_seconds, strict=True)))


def measure_process(*command: object, cold: bool = False) -> tuple[float, float]:
    """Run `command` in a temporary directory, and return its seconds and peak megabytes.

    With `cold`, it starts with an empty kernel cache.
    """
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | ({"NUMBA_CACHE_DIR": directory} if cold else {})
        arguments = [sys.executable, "-c", _LAUNCHER_SCRIPT, *map(str, command)]
        seconds, peak = subprocess.check_output(arguments, cwd=directory, env=environment).split()
    return float(seconds), int(peak) / (1e6 if sys.platform == "darwin" else 1e3)


def measure_warm_process(*command: object, round_count: int = 3) -> tuple[float, float]:
    """Return the fastest `measure_process` result of a warm-up run and `round_count` more."""
    return min(measure_process(*command) for _ in range(round_count + 1))
