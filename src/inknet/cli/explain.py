"""`inknet explain`."""

import re
from pathlib import Path
from typing import Any

import click

from inknet.cli import options
from inknet.cli.console import check_output_path, print_json, print_status


def parse_vector(text: str) -> list[float]:
    """Parse numbers separated by commas or spaces, with optional brackets."""
    tokens = re.findall(r"[^\s,\[\]()]+", text.replace("\N{MINUS SIGN}", "-"))
    try:
        if tokens:
            return [float(token) for token in tokens]
    except ValueError:
        pass
    raise click.BadParameter(f"expected numbers such as 0.9,0.3, got {text!r}.")


def parse_matrix(text: str) -> list[list[float]]:
    """Parse rows that end at a semicolon, a newline or a bracket, as in [[1, 2], [3, 4]]."""
    rows = [row for row in re.split(r"[;\]\n]", text) if row.strip(" ,\r")]
    return [parse_vector(row) for row in rows or [text]]


@click.command("explain")
@click.argument("model", required=False, help="A model file, or 'reader'.")
@click.argument(
    "image",
    default="mnist:test",
    help="An image file, or DATA to take a row from: mnist:test by default.",
)
@click.option(
    "--weights",
    type=parse_matrix,
    multiple=True,
    metavar='"0.9,0.3;0.2,0.8"',
    help="A matrix with a row for each node. Repeat it for each layer.",
)
@click.option("--inputs", type=parse_vector, metavar="1,0.5", help="Your own inputs.")
@click.option("--targets", type=parse_vector, metavar="0.99,0.01", help="Targets, for an update.")
@click.option("--rate", type=float, help="The update's learning rate, 0.1 by default.")
@click.option("--rule", type=click.Choice(["book", "gradient"]), help="The update rule.")
@click.option(
    "--row",
    type=click.IntRange(min=0),
    default=0,
    help="With a model: the row of DATA, counted from 0.",
)
@click.option(
    "--as-is", is_flag=True, help="With a model: only resize the image; do not crop or invert it."
)
@options.output(metavar="PNG", help="With a model: plot the layers.")
@options.table_options
@options.as_json
def explain_network(
    model: str | None,
    image: str,
    weights: tuple[list[list[float]], ...],
    inputs: list[float] | None,
    targets: list[float] | None,
    rate: float | None,
    rule: str | None,
    row: int,
    as_is: bool,
    output: Path | None,
    as_json: bool,
    **load_options: str | None,
) -> None:
    """Show the arithmetic, number by number.

    Prints a small network's worked example, or traces an IMAGE through a MODEL.
    """
    example_options = _drop_none(
        weights=weights or None, inputs=inputs, targets=targets, rate=rate, rule=rule
    )
    trace_options = _drop_none(row=row or None, as_is=as_is or None, output=output, **load_options)
    if model is None and trace_options:
        option = next(iter(trace_options)).replace("_", "-")
        raise click.UsageError(f"--{option} requires MODEL, e.g. inknet explain reader -o a.png")
    if model is not None and example_options:
        raise click.UsageError(
            f"--{next(iter(example_options))} applies only to the worked example, but MODEL is "
            f"{model!r}. Quote a list of numbers that contains spaces."
        )
    if model is None:
        _print_worked_examples(example_options, as_json)
    else:
        _print_trace(model, image, row, as_is, output, as_json, _drop_none(**load_options))


def _drop_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _print_worked_examples(example_options: dict[str, Any], as_json: bool) -> None:
    from inknet.views.worked_example import compute_worked_examples, format_worked_example

    examples = compute_worked_examples(**example_options)
    if as_json:
        print_json(examples=[example.to_json() for example in examples])
        return
    texts = (
        format_worked_example(example, show_nodes=index == 0)
        for index, example in enumerate(examples)
    )
    print(*texts, sep="\n\n\n")
    if not examples[-1].update:
        print_status("\nAdd --targets to see the errors flow back, and one update.")


def _print_trace(
    model_path: str,
    source: str,
    row: int,
    as_is: bool,
    output: Path | None,
    as_json: bool,
    load_options: dict[str, Any],
) -> None:
    from inknet.nn.model import load_model
    from inknet.views.forward_trace import format_trace, trace_source

    if output:
        check_output_path(output, data=(source,), files=(model_path, source))
    trace = trace_source(load_model(model_path), source, row, as_is, **load_options)
    if output:
        from inknet.views.model_plots import plot_trace

        plot_trace(trace).save(output)
        print_status(f"Saved {output}")
    if as_json:
        print_json(**trace.to_json())
    else:
        print(format_trace(trace))
