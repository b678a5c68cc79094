"""Commands that inspect and convert data: `show` and `convert`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from inknet._utils.formatting import format_count
from inknet.cli import options
from inknet.cli.console import check_output_path, format_ignored_columns, print_json, print_status
from inknet.errors import InknetError

if TYPE_CHECKING:
    from inknet.data.dataset import Dataset

_DEFAULT_PLOTTED_ROWS, _DEFAULT_PRINTED_ROWS = slice(0, 20), slice(0, 4)


class _RowSliceType(click.ParamType[slice]):
    """FROM:TO as in a Python slice, or the index of one row."""

    name = "from:to"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> slice:
        match = re.fullmatch(r"(-?\d{1,18})?(:(-?\d{1,18})?)?", value.strip())
        if not match or not match[0]:
            self.fail(f"expected FROM:TO, e.g. 0:100, got {value!r}.", param, ctx)
        start, stop = (None if bound is None else int(bound) for bound in match.group(1, 3))
        return slice(start, stop if match[2] or start is None else start + 1 or None)


@click.command("show")
@options.data
@click.option("--rows", type=_RowSliceType(), help="The rows to draw, counted from 0, e.g. 0:20.")
@options.output(metavar="PNG", help="Draw to this file.")
@options.table_options
@options.shape
@options.as_json
def show_data(
    data: str, rows: slice | None, output: Path | None, as_json: bool, **load_options: Any
) -> None:
    """Summarize DATA, and draw its records."""
    from inknet.data.loading import load_data

    if output:
        if output.suffix.lower() != ".png":
            raise InknetError(f"--output must be a PNG file ending in .png, got {output}.")
        check_output_path(output, data=(data,))
    dataset = load_data(data, **load_options)
    default_rows = _DEFAULT_PLOTTED_ROWS if output else _DEFAULT_PRINTED_ROWS
    selected = _select_rows(dataset, rows or default_rows)
    if output:
        from inknet.views.records import save_records

        save_records(dataset, selected, output)
        print_status(f"Drew rows {selected.start} to {selected.stop - 1} in {output}")
    if as_json:
        print_json(
            samples=len(dataset),
            shape=dataset.shape,
            classes=dataset.classes.tolist(),
            counts=list(dataset.class_counts.values()),
            range=dataset.value_range,
            label_source=dataset.label_source,
            columns=dataset.columns,
            ignored_columns=dict(dataset.ignored_columns),
            notes=dataset.diagnostics,
        )
        return
    for heading, text in dataset.summary().items():
        print(f"{heading:<8} {text}")
    if not output:
        from rich.console import Console

        from inknet.views.records import print_records

        print()
        print_records(dataset, selected, Console(highlight=False))


@click.command("convert")
@options.data
@options.output(required=True, metavar="FILE", help="A .csv, .csv.gz or .npz file.")
@click.option(
    "--rows", type=_RowSliceType(), default=":", help="The rows to keep, from 0, e.g. 0:100."
)
@options.table_options
@options.shape
@options.as_json
def convert_data(data: str, output: Path, rows: slice, as_json: bool, **load_options: Any) -> None:
    """Write DATA as CSV or .npz. The CSV is the book's: the label, then the pixels."""
    from inknet.data.export import detect_output_format, save_data
    from inknet.data.loading import load_data

    detect_output_format(output)
    check_output_path(output, data=(data,))
    dataset = load_data(data, **load_options)
    selected = _select_rows(dataset, rows)
    save_data(dataset[selected.start : selected.stop], output)
    if dataset.ignored_columns:
        print_status(format_ignored_columns(dataset))
    if as_json:
        print_json(samples=len(selected), file=str(output))
    else:
        print(f"Wrote {format_count(len(selected), 'sample')} to {output}")


def _select_rows(dataset: Dataset, rows: slice) -> range:
    if selected := range(len(dataset))[rows]:
        return selected
    raise InknetError(
        f"--rows selects nothing: {dataset.name} has rows 0 to {len(dataset) - 1}, and FROM:TO "
        "excludes TO."
    )
