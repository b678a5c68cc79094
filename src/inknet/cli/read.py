"""`inknet read`."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from inknet._utils.files import check_writable, write_atomically
from inknet._utils.formatting import format_count, format_list, sanitize_text
from inknet.cli import options
from inknet.cli.console import INTERRUPTED_STATUS, check_output_path, print_json, print_status
from inknet.errors import InknetError, check_integer

if TYPE_CHECKING:
    from inknet.nn.model import Model
    from inknet.reading.results import Digit, Line, Reading

_ANNOTATION_SUFFIX = ".read.png"
_CSV_COLUMNS = "file", "page", "line", "text", "confidence", "doubtful", "error"
_MAX_PRINTED_LENGTH = 5000  # Enough for any path.


@dataclass(frozen=True)
class _FileResult:
    """One file's outcome. A file that was interrupted has both a partial reading and an error."""

    path: Path
    reading: Reading | None = None
    error: str | None = None


@click.command("read")
@click.argument(
    "images",
    nargs=-1,
    required=True,
    type=Path,
    metavar="IMAGE...",
    help="Images, PDFs, or directories of them.",
)
@click.option("--model", default="reader", metavar="MODEL", help="Read with this model file.")
@click.option("--digits", type=int, metavar="N", help="The number of digits on each page.")
@click.option(
    "--annotate",
    type=Path,
    metavar="DIR",
    help="Save each page with its boxes, labels and glyphs in this directory.",
)
@options.output(metavar="CSV", help="Write one row for each line of text.")
@options.as_json
def read_images(
    images: tuple[Path, ...],
    model: str,
    digits: int | None,
    annotate: Path | None,
    output: Path | None,
    as_json: bool,
) -> None:
    """Read handwritten digits in photos, scans and drawings."""
    from inknet.reading.pipeline import MAX_DIGITS, resolve_model

    if digits is not None:
        check_integer("--digits", digits, maximum=MAX_DIGITS)
    paths, reader = _expand_directories(images), resolve_model(model)
    input_paths = Path(model), *paths
    if output:
        _check_csv_path(output, input_paths)
    if annotate:
        check_writable(annotate / _ANNOTATION_SUFFIX)
    reserved_paths = set(map(_normalize_path, input_paths)) if annotate else set()
    show_paths = len(paths) > 1 or paths != list(images)

    results: list[_FileResult] = []
    exit_status = 0
    try:
        for path in paths:
            _append_result(results, path, reader, digits)
            if (reading := results[-1].reading) is None:
                print_status(f"Error: {_sanitize_value(results[-1].error)}")
                exit_status = 1
                continue
            if not as_json:
                _print_reading(path, reading, digits, show_paths)
            if annotate:
                _save_annotations(path, reading, annotate, reserved_paths)
    except KeyboardInterrupt:
        read_count = sum(not (result.reading and result.error) for result in results)
        print_status(f"Interrupted after {read_count:,} of {format_count(len(paths), 'file')}.")
        exit_status = INTERRUPTED_STATUS
    finally:  # Any other failure, such as a closed pipe, keeps the rows too.
        if output and results:
            _write_results(output, results)
    if annotate:
        print_status(f"The annotated images are in {annotate}.")
    if as_json:
        print_json(images=[_serialize_result(result) for result in results])
    if exit_status:
        sys.exit(exit_status)


def _expand_directories(arguments: tuple[Path, ...]) -> list[Path]:
    """Replace each directory with the images in it, except for earlier --annotate output."""
    from inknet.imaging.directory import find_images

    paths = []
    for argument in arguments:
        if not argument.is_dir():
            paths.append(argument)
            continue
        image_paths = find_images(argument)
        name = _sanitize_value(argument)
        if not image_paths:
            print_status(f"There are no images in {name}.")
        if skipped := [path.name for path in image_paths if _is_annotation(path)]:
            print_status(f"Skipped the output of --annotate in {name}: {format_list(skipped)}.")
        paths += [path for path in image_paths if not _is_annotation(path)]
    if not paths:
        raise InknetError("IMAGE must be an image, a PDF, or a directory that contains some.")
    return paths


def _is_annotation(path: Path) -> bool:
    return path.name.endswith(_ANNOTATION_SUFFIX)


def _check_csv_path(output: Path, input_paths: tuple[Path, ...]) -> None:
    from inknet.imaging.directory import IMAGE_SUFFIXES

    check_output_path(output, files=input_paths)
    if output.suffix.lower() in IMAGE_SUFFIXES:
        raise InknetError(f"-o must name a CSV file, got the image file name {output}.")


def _append_result(
    results: list[_FileResult], path: Path, model: Model, digit_count: int | None
) -> None:
    """Read `path` and append its result; on KeyboardInterrupt, that of its finished pages."""
    from inknet.reading.pipeline import read_pages
    from inknet.reading.results import Reading

    pages: list[Reading] = []
    try:
        for page in read_pages(path, model, digit_count):
            pages.append(page)
    except InknetError as error:
        results.append(_FileResult(path, error=str(error)))
    except KeyboardInterrupt:
        if pages:
            message = f"Interrupted after page {len(pages)}."
            results.append(_FileResult(path, Reading.from_pages(pages), message))
        raise
    else:
        results.append(_FileResult(path, Reading.from_pages(pages)))


def _sanitize_value(value: object) -> str:
    return sanitize_text(value, _MAX_PRINTED_LENGTH)


def _find_doubtful_digits(line: Line) -> dict[int, Digit]:
    """Return the doubtful digits by their position in `line`, from 1."""
    return {position: digit for position, digit in enumerate(line.digits, 1) if digit.doubtful}


def _style_symbol(symbol: Digit | str) -> str:
    if isinstance(symbol, str):
        return symbol
    label = _sanitize_value(symbol.label)
    return click.style(label, fg="yellow", underline=True) if symbol.doubtful else label


def _print_reading(path: Path, reading: Reading, digit_count: int | None, show_path: bool) -> None:
    """Print the text on standard output, and what needs checking on standard error."""
    name = _sanitize_value(path)
    prefix = f"{name}: " if show_path else ""
    for line in reading.lines:  # click.echo removes the styles unless it writes to a terminal.
        click.echo(prefix + "".join(map(_style_symbol, line.symbols)))
    for line_number, line in enumerate(reading.lines, 1):
        descriptions = [
            f"digit {position} "
            f"({_sanitize_value(digit.label)}, {int(digit.confidence * 100)}% sure)"
            for position, digit in _find_doubtful_digits(line).items()
        ]
        if descriptions:
            print_status(f"Check {name}, line {line_number}: {', '.join(descriptions)}.")
    expected_count = (digit_count or 0) * len(reading.page_sizes)
    if not reading.lines:
        print_status(f"No digits found in {name}.")
    elif expected_count and len(reading.digits) != expected_count:
        actual_count_text = format_count(len(reading.digits), "digit")
        print_status(f"Found {actual_count_text} in {name}, expected {expected_count}.")


def _serialize_result(result: _FileResult) -> dict[str, Any]:
    fields = result.reading.to_json() if result.reading else {"text": "", "digits": []}
    return {"file": str(result.path), **fields} | ({"error": result.error} if result.error else {})


def _generate_csv_rows(result: _FileResult) -> Iterator[tuple[object, ...]]:
    """Yield a row for each line, and one without text for an error or a blank file."""
    lines = result.reading.lines if result.reading else ()
    for line_number, line in enumerate(lines, 1):
        positions = " ".join(map(str, _find_doubtful_digits(line)))
        yield str(result.path), line.page, line_number, line.text, line.confidence, positions, ""
    if result.error or not lines:
        yield str(result.path), "", "", "", "", "", result.error or ""


def _write_results(output: Path, results: list[_FileResult]) -> None:
    from inknet.data.export import write_csv

    rows = [row for result in results for row in _generate_csv_rows(result)]
    write_csv(output, [_CSV_COLUMNS, *rows])
    print_status(f"Wrote {output}.")


def _normalize_path(path: Path) -> str:
    """Return a key that is equal for paths to one file, also on case-insensitive file systems."""
    return str(path.expanduser().resolve()).casefold()


def _save_annotations(
    path: Path, reading: Reading, output_directory: Path, reserved_paths: set[str]
) -> None:
    """Save each annotated page under a name that is not in `reserved_paths`, and reserve it."""
    from inknet.views.annotate import annotate_pages

    for page_number, image in enumerate(annotate_pages(path, reading), 1):
        stem = f"{path.stem}-page{page_number}" if len(reading.page_sizes) > 1 else path.stem
        for number in count(1):  # Images in different directories can have the same name.
            unique_stem = f"{stem}-{number}" if number > 1 else stem
            output_path = output_directory / (unique_stem + _ANNOTATION_SUFFIX)
            if _normalize_path(output_path) not in reserved_paths:
                break
        reserved_paths.add(_normalize_path(output_path))
        with write_atomically(output_path) as file:
            image.save(file, "PNG", compress_level=2)
