"""Output that all commands share: JSON, status lines, progress bars and output path checks."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from inknet._utils.files import FilePath, check_writable
from inknet._utils.formatting import sanitize_text
from inknet.errors import InknetError

if TYPE_CHECKING:
    from inknet.data.dataset import Dataset
    from inknet.nn.metrics import Metrics

INTERRUPTED_STATUS = 130  # 128 + SIGINT, as shells report it.


def print_json(**fields: object) -> None:
    """Print `fields` as one JSON object on standard output."""
    print(json.dumps(fields))


def print_status(text: str) -> None:
    """Print a message that is not part of the command's result, on standard error."""
    print(text, file=sys.stderr, flush=True)


@contextmanager
def open_progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Yield `update_bar(text, fraction)`. The bar appears at the first call, on a terminal only."""
    if not sys.stderr.isatty():
        yield lambda text, fraction: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(30), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    task = bar.add_task("", total=1)

    def update_bar(text: str, fraction: float) -> None:
        bar.update(task, description=text, completed=fraction)
        bar.start()

    try:
        yield update_bar
    finally:
        if bar.live.is_started:
            bar.stop()


def check_output_path(
    output: FilePath, *, data: tuple[FilePath | None, ...] = (), files: tuple[FilePath, ...] = ()
) -> None:
    """Raise InknetError, before any work, if `output` is unwritable or would replace an input.

    Parameters
    ----------
    output : the file to be written.
    data : the command's DATA arguments. Every file that loading one reads, for any split, is an
        input. None is skipped.
    files : the command's other input files, such as a model.
    """
    output_path = Path(output).expanduser()
    if output_path.is_file():
        from inknet.data.sources import is_input_file

        paths = (Path(file).expanduser() for file in files)
        if any(path.exists() and path.samefile(output_path) for path in paths) or any(
            is_input_file(source, output_path) for source in data if source
        ):
            raise InknetError(f"Cannot write {output}: it is also an input. Name another file.")
    check_writable(output)


def format_ignored_columns(dataset: Dataset) -> str:
    """Format the columns that are neither features nor the label, each with its reason."""
    columns = (f"{sanitize_text(name)} ({reason})" for name, reason in dataset.ignored_columns)
    return f"Columns left out: {', '.join(columns) or 'none'}"


def format_metrics(metrics: Metrics) -> str:
    """Format the metrics that show whether a high accuracy is due to imbalanced classes."""
    return (
        f"Log loss {metrics['log_loss']:.4f}, "
        f"balanced accuracy {metrics['balanced_accuracy']:.2%}; "
        f"the majority class is {metrics['majority_fraction']:.2%} of the samples."
    )
