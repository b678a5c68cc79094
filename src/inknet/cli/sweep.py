"""`inknet sweep`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from inknet.cli import options
from inknet.cli.console import check_output_path, open_progress_bar, print_json, print_status

if TYPE_CHECKING:
    from inknet.sweeps.api import PreparedSweep, Sweep, SweepProgress


def _make_axis_option(
    name: str, item_type: Any, metavar: str, help_text: str
) -> Callable[[options.Command], options.Command]:
    """Return a repeatable option for a list of `item_type`. Its value is None if it is absent."""

    def parse_values(
        context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
    ) -> list[Any] | None:
        items = " ".join(texts).replace(",", " ").split()
        return [item_type(item, parameter, context) for item in items] if texts else None

    return click.option(name, multiple=True, callback=parse_values, metavar=metavar, help=help_text)


@click.command("sweep")
@options.training_data
@_make_axis_option("--rate", click.FLOAT, "0.1,0.2", "Learning rates.")
@_make_axis_option("--hidden", click.STRING, "10,200x100", "Hidden layer sizes.")
@_make_axis_option("--epochs", click.INT, "1,5", "Epoch counts.")
@click.option(
    "--seeds", default=3, show_default=True, help="How many seeds to train each setting with."
)
@options.recipe
@click.option("--test", metavar="DATA", help="Data to score the winner on.")
@click.option(
    "--validation",
    type=float,
    help="The fraction that ranks the settings. By default DATA's own validation split, or else "
    "0.1 (0.2 of small data).",
)
@options.output(metavar="DIR", help="The directory for results.csv and report.html.")
@options.threads
@options.recipe_options
@options.table_options
@options.shape
@options.as_json
def sweep_settings(
    data: str,
    rate: list[float] | None,
    hidden: list[str] | None,
    epochs: list[int] | None,
    seeds: int,
    recipe: str | None,
    test: str | None,
    validation: float | None,
    output: Path | None,
    threads: int | None,
    label: str | None,
    ignore: str | None,
    encoding: str | None,
    shape: str | None,
    as_json: bool,
    **recipe_options: Any,
) -> None:
    """Compare rates, epochs and hidden nodes. With no options: the book's three experiments."""
    from inknet.sweeps.api import PreparedSweep
    from inknet.sweeps.report import REPORT_FILENAME
    from inknet.sweeps.store import RESULTS_FILENAME

    prepared = PreparedSweep(
        data,
        recipe,
        {"rate": rate, "hidden": hidden, "epochs": epochs},
        seed_count=seeds,
        validation=validation,
        test=test,
        load_options={"label": label, "ignore": ignore, "encoding": encoding, "shape": shape},
        recipe_overrides=options.collect_recipe_overrides(**recipe_options),
    )
    # The default name is the fingerprint, so that repeating the command resumes the sweep.
    directory = (output or Path(prepared.fingerprint)).expanduser()
    results_path, report_path = directory / RESULTS_FILENAME, directory / REPORT_FILENAME
    for path in results_path, report_path:
        check_output_path(path, data=(data, test))

    result = _run_with_progress(prepared, results_path, threads)
    print_status(f"Done in {result.seconds:.1f} s. The report, with plots, is {report_path}\n")
    if as_json:
        print_json(**result.to_json(), report=str(report_path))
    else:
        print(result)
    if result.best is None:
        sys.exit(1)


def _run_with_progress(prepared: PreparedSweep, results_path: Path, threads: int | None) -> Sweep:
    try:
        with open_progress_bar() as update_bar:

            def report_progress(progress: SweepProgress) -> None:
                if progress.fraction == 0:
                    saved = f", of which {progress.done:,} are saved there" if progress.done else ""
                    print_status(f"Results go to {results_path}. Runs: {progress.runs:,}{saved}.")
                update_bar(f"{progress.done:,} of {progress.runs:,} runs", progress.fraction)

            return prepared.run(results_path.parent, threads, report_progress)
    except KeyboardInterrupt:
        print_status(f"Stopped. Finished runs are in {results_path}; the same command resumes.")
        raise
