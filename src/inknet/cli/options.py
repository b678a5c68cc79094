"""Arguments and options that several commands take."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

type Command = Callable[..., None]


def _combine_options(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def apply_options(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_options


model = click.argument("model", help="A model file, or 'reader'.")
data = click.argument("data", help="A file or directory, mnist, mnist:train or mnist:test.")
training_data = click.argument(
    "data", default="mnist", help="A file, a directory, mnist (the default) or mnist:train."
)
output = partial(click.option, "-o", "--output", type=Path)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
threads = click.option("--threads", type=int, help="Use at most this many cores.")
recipe = click.option(
    "--recipe",
    help="book (the default for 28×28 grayscale images), photo (for other images), "
    "table (for tables), dense, fast or best.",
)
shape = click.option("--shape", metavar="HxW", help="Each image's size, or 'flat' if not images.")

# The keywords `label`, `ignore` and `encoding` of `load_data`.
table_options = _combine_options(
    click.option(
        "--label",
        metavar="COLUMN",
        help="The label column: its name, its number from 1, first, last or none.",
    ),
    click.option(
        "--ignore", metavar="COLUMNS", help="Columns to leave out: names or numbers, e.g. 1,notes."
    ),
    click.option(
        "--encoding",
        metavar="NAME",
        help="A text table's encoding, e.g. cp1252. Detected by default.",
    ),
)

recipe_options = _combine_options(
    click.option(
        "--rule", type=click.Choice(["book", "gradient"]), help="Book recipe: the update rule."
    ),
    click.option(
        "--init",
        type=click.Choice(["fan_in", "fan_out", "uniform"]),
        help="Book recipe: the weight initialization.",
    ),
    click.option("--batch", type=int, help="Other recipes: samples for each update."),
    click.option(
        "--balance", is_flag=True, help="Other recipes: weight classes by inverse frequency."
    ),
    click.option(
        "--rotate", type=float, help="Rotate each image at random, by up to this many degrees."
    ),
    click.option("--straighten/--no-straighten", default=None, help="Deskew each image."),
)


def collect_recipe_overrides(balance: bool, rotate: float | None, **values: Any) -> dict[str, Any]:
    """Convert the options that the user provided to keywords of `inknet.train`."""
    from inknet.training.augmentation import Distortion

    values["class_weights"] = "balanced" if balance else None
    values["distortion"] = None if rotate is None else Distortion(rotation=rotate)
    return {name: value for name, value in values.items() if value is not None}
