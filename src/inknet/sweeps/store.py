"""results.csv, to which each finished run is appended so that a stopped sweep can resume."""

import csv
import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from inknet._utils.files import check_writable
from inknet.data.export import format_csv, write_csv
from inknet.errors import InknetError
from inknet.sweeps.grid import Setting
from inknet.sweeps.results import SweepRun
from inknet.sweeps.runner import ValidationSplit
from inknet.training.recipes import Recipe, parse_hidden_sizes

RESULTS_FILENAME = "results.csv"
_LOCK_FILENAME = ".lock"
_HEADER = ["rate", "hidden", "epochs", "seed", "accuracy", "seconds", "sweep"]
_DIVERGED = "diverged"
_FINGERPRINT_DIGITS = 12
_FINGERPRINT_PATTERN = re.compile(f"sweep-[0-9a-f]{{{_FINGERPRINT_DIGITS}}}")
_MAX_SECONDS = 1e9
_PACKAGE_DIRECTORY = Path(__file__).parents[1]

type AppendRun = Callable[[SweepRun], None]


def compute_fingerprint(split: ValidationSplit, recipe: Recipe) -> str:
    """Hash everything that a run's result depends on, apart from its setting and seed.

    Returns
    -------
    "sweep-" followed by 12 hexadecimal digits.
    """
    digest = hashlib.sha256(_hash_source_code(_PACKAGE_DIRECTORY))
    digest.update(json.dumps([version("inknet"), recipe.to_json()], default=str).encode())
    for data in split.training, split.validation:
        classes, class_indices = np.unique(data.require_labels(), return_inverse=True)
        metadata = len(data), data.shape, data.samples.dtype, data.categories, classes.tolist()
        digest.update(repr(metadata).encode())
        digest.update(np.ascontiguousarray(data.samples).data)
        digest.update(class_indices.data)
    return f"sweep-{digest.hexdigest()[:_FINGERPRINT_DIGITS]}"


@cache
def _hash_source_code(directory: Path) -> bytes:
    """Hash the modules, because training can change between commits with the same version."""
    digest = hashlib.sha256()
    for path in sorted(directory.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


@contextmanager
def open_results(directory: Path, fingerprint: str) -> Iterator[tuple[list[SweepRun], AppendRun]]:
    """Lock `directory` and open its results.csv, creating both if necessary.

    Yields
    ------
    saved_runs : the file's complete rows. A row that a crash truncated is removed.
    append_run : writes one more row, unbuffered.

    Raises
    ------
    InknetError : if the directory is locked, or the file is invalid or has another fingerprint.
    """
    path = directory / RESULTS_FILENAME
    check_writable(path)
    try:
        lock = FileLock(directory / _LOCK_FILENAME, timeout=0).acquire()
    except Timeout:
        raise InknetError(
            f"Another sweep has locked {directory}. Wait for it, or choose another directory."
        ) from None
    with lock:
        saved_runs = _read_runs(path, fingerprint) if path.exists() else []
        write_csv(path, [_HEADER, *(_format_row(run, fingerprint) for run in saved_runs)])
        with path.open("ab", buffering=0) as file:

            def append_run(run: SweepRun) -> None:
                file.write(format_csv([_format_row(run, fingerprint)]).encode())

            yield saved_runs, append_run


def _format_row(run: SweepRun, fingerprint: str) -> list[object]:
    rate, hidden, epochs = run.setting.rate, run.setting.options["hidden"], run.setting.epochs
    accuracy = _DIVERGED if run.accuracy is None else run.accuracy
    return [rate, hidden, epochs, run.seed, accuracy, run.seconds, fingerprint]


def _parse_row(line: str) -> tuple[SweepRun, str]:
    """Return the run and its fingerprint, or raise ValueError or csv.Error."""
    rate, hidden, epochs, seed, accuracy, seconds, fingerprint = next(csv.reader([line]))
    run = SweepRun(
        setting=Setting(float(rate), tuple(parse_hidden_sizes(hidden)), int(epochs)),
        seed=int(seed),
        accuracy=None if accuracy == _DIVERGED else float(accuracy),
        seconds=float(seconds),
    )
    if not (0 <= (run.accuracy or 0) <= 1 and 0 <= run.seconds < _MAX_SECONDS):
        raise ValueError(f"accuracy={accuracy} or seconds={seconds} is out of range")
    return run, fingerprint.strip()


def _read_runs(path: Path, fingerprint: str) -> list[SweepRun]:
    text = path.read_text("utf-8-sig", "replace")
    if not text.strip():
        return []
    header, *lines = text.split("\n")
    if header.replace('"', "").split(",") != _HEADER:
        raise InknetError(
            f"{path} is not a sweep's CSV: expected the header {','.join(_HEADER)}. If a "
            "spreadsheet changed it, save it comma-separated with only those columns; otherwise "
            "choose another directory."
        )
    if lines and not _FINGERPRINT_PATTERN.search(lines[-1]):
        lines.pop()  # It is empty, or was truncated when the process was killed.
    runs = []
    for line_number, line in enumerate(lines, 2):
        if not line.strip(" ,"):
            continue
        try:
            run, row_fingerprint = _parse_row(line)
        except (ValueError, csv.Error) as error:
            raise InknetError(
                f"Line {line_number} of {path} is not a valid run. Delete the line, and its run "
                "will be repeated."
            ) from error
        if row_fingerprint != fingerprint:
            raise InknetError(
                f"{path} holds results from other data, other options or another version of "
                f"inknet: expected the fingerprint {fingerprint} on line {line_number}. Choose "
                "another directory, or delete the file to start again."
            )
        runs.append(run)
    return runs
