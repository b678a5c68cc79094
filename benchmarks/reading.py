"""Accuracy and speed of reading, against RapidOCR: `python -m benchmarks.reading DIRECTORY...`.

Each labels.csv in or below a directory defines one dataset, with the columns `file` and `label`.
Only the digits of a label are compared. Without a directory, synthetic scenes are read.
"""

import csv
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import ceil, inf
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from rapidocr import RapidOCR

import inknet
from benchmarks.harness import TABLE_HEADER, Measurement, run_benchmark
from inknet.imaging.normalization import preprocess_digit
from inknet.reading.adapting import adapt
from inknet.reading.synthetic import pen, shapes
from inknet.reading.synthetic.scenes import make_scene
from inknet.reading.synthetic.writers import OTHER

# RapidOCR recognizes any script, so homoglyphs of digits count as those digits.
HOMOGLYPHS = str.maketrans("OoDQ〇○口lIi|/\\丨ZzSsbGTBgq", "000000011111112255667899")
MAX_TIMED_IMAGES = 64
MAX_TIMED_IMAGES_WITH_DETECTION = 8  # RapidOCR's text detection is slow.
RAPIDOCR_SCRIPT = """
import sys
from rapidocr import RapidOCR
print(RapidOCR()(sys.argv[1], use_det=False, use_cls=False).txts)
"""


class ReadingScore(NamedTuple):
    """The number of images without an error, and the total edit distance."""

    correct_count: int
    error_count: int


def extract_digits(text: str) -> str:
    return re.sub("[^0-9]", "", text)


def compute_edit_distance(expected: str, actual: str) -> int:
    """Return the Levenshtein distance."""
    row = list(range(len(actual) + 1))
    for row_index, expected_digit in enumerate(expected, 1):
        previous_row, row = row, [row_index]
        for index, actual_digit in enumerate(actual):
            substitution_cost = previous_row[index] + (expected_digit != actual_digit)
            row.append(min(substitution_cost, previous_row[index + 1] + 1, row[index] + 1))
    return row[-1]


def score_reader(
    read_text: Callable[[Path], str], labels: dict[Path, str], max_errors: float = inf
) -> ReadingScore:
    """Score `read_text` on `labels`, stopping early at `max_errors` errors."""
    distances: list[int] = []
    for path, label in labels.items():
        if sum(distances) >= max_errors:
            break
        distances.append(compute_edit_distance(label, extract_digits(read_text(path))))
    return ReadingScore(distances.count(0), sum(distances))


def benchmark_dataset(labels_path: Path, ocr: RapidOCR) -> Measurement:
    with labels_path.open(encoding="utf-8-sig", newline="") as file:
        labels = {
            labels_path.parent / row["file"]: extract_digits(row["label"])
            for row in csv.DictReader(file)
        }

    def read_with_rapidocr(path: Path, use_detection: bool) -> str:
        texts = ocr(str(path), use_det=use_detection, use_cls=False, use_rec=True).txts
        return "".join(texts or ()).translate(HOMOGLYPHS)

    # RapidOCR runs in the mode that makes fewer errors on this dataset.
    recognition_score = score_reader(partial(read_with_rapidocr, use_detection=False), labels)
    detection_score = score_reader(
        partial(read_with_rapidocr, use_detection=True), labels, recognition_score.error_count
    )
    use_detection = detection_score.error_count < recognition_score.error_count
    baseline_score = detection_score if use_detection else recognition_score
    max_timed_count = MAX_TIMED_IMAGES_WITH_DETECTION if use_detection else MAX_TIMED_IMAGES
    timed_paths = list(labels)[:: ceil(len(labels) / max_timed_count)]
    measurement = run_benchmark(
        f"{labels_path.parent.name}: one image",
        lambda: [inknet.read(path).text for path in timed_paths],
        {"RapidOCR": lambda: [read_with_rapidocr(path, use_detection) for path in timed_paths]},
        round_count=2,
        call_count=len(timed_paths),
    )
    readings = {path: inknet.read(path) for path in labels}
    score = score_reader(lambda path: readings[path].text, labels)
    flagged_is_correct = [
        extract_digits(reading.text) == labels[path]
        for path, reading in readings.items()
        if any(digit.doubtful for digit in reading.digits)
    ]
    measurement.note = (
        f"{score.correct_count} of {len(labels)} correct, {score.error_count} errors in "
        f"{sum(map(len, labels.values()))} digits; doubtful: {flagged_is_correct.count(False)} "
        f"incorrect, {flagged_is_correct.count(True)} correct; "
        f"RapidOCR {'with' if use_detection else 'without'} detection: "
        f"{baseline_score.correct_count} correct, {baseline_score.error_count} errors"
    )
    return measurement


def generate_dataset(directory: Path, image_count: int = 30) -> None:
    """Write scenes from the reader's training distribution: valid for timing, not accuracy."""
    mnist, rng = inknet.load_data("mnist:test"), np.random.default_rng(12345)
    rows = [("file", "label")]
    directory.mkdir()
    while len(rows) <= image_count:
        scene = make_scene(mnist, rng)
        if OTHER not in scene.text:
            filename = f"{len(rows)}.png"
            Image.fromarray(scene.grey).save(directory / filename)
            rows.append((filename, scene.text))
    with (directory / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def generate_rotated_digits(
    count_per_class: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the glyphs and labels of a synthetic writer who rotates every digit by 50°."""
    labels, glyphs = np.tile(np.arange(10), count_per_class), []
    for label in labels:
        foreground = pen.draw(pen.trace(shapes.DIGITS[label][0], rng), 60, 4, 0, rng)
        glyphs.append(preprocess_digit(Image.fromarray(np.pad(foreground, 40)).rotate(50)))
    return np.array(glyphs), labels


def benchmark_adaptation() -> Iterator[Measurement]:
    """Fine-tune on a few digits of one writer, and score on that writer's others and on MNIST."""
    reader, rng = inknet.load_model("reader"), np.random.default_rng(0)
    test_sets = {
        "that writer": generate_rotated_digits(30, rng),
        "MNIST": inknet.load_data("mnist:test"),
    }
    for count_per_class in 1, 3:
        adapt_reader = partial(adapt, reader, generate_rotated_digits(count_per_class, rng))
        adapted = adapt_reader()
        name = f"adapting to {10 * count_per_class} digits of one writer"
        measurement = run_benchmark(name, adapt_reader, {}, round_count=1)
        measurement.note = "; ".join(
            f"{set_name} {float(reader.score(data)):.2%} → {float(adapted.score(data)):.2%}"
            for set_name, data in test_sets.items()
        )
        yield measurement


def benchmark_process(image_path: Path) -> Measurement:
    def run_python(*arguments: str) -> None:
        subprocess.run([sys.executable, *arguments, image_path], check=True, capture_output=True)

    return run_benchmark(
        "a whole process, one crop",
        partial(run_python, "-m", "inknet", "read"),
        {"RapidOCR": partial(run_python, "-c", RAPIDOCR_SCRIPT)},
    )


def run_benchmarks(directories: Sequence[str] = ()) -> Iterator[Measurement]:
    ocr = RapidOCR(params={"Global.log_level": "critical"})
    with tempfile.TemporaryDirectory() as temporary_directory:
        generated_directory = Path(temporary_directory, "generated")
        generate_dataset(generated_directory)
        for directory in directories or [generated_directory]:
            labels_paths = sorted(Path(directory).rglob("labels.csv"))
            if not labels_paths:
                sys.exit(f"There is no labels.csv in {directory}.")
            yield from (benchmark_dataset(path, ocr) for path in labels_paths)
        yield benchmark_process(generated_directory / "1.png")
    yield from benchmark_adaptation()


if __name__ == "__main__":
    print(TABLE_HEADER)
    for result in run_benchmarks(sys.argv[1:]):
        print(result, flush=True)
