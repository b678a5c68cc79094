"""`inknet inspect`."""

from pathlib import Path

import click

from inknet.cli import options
from inknet.cli.console import check_output_path, print_json


@click.command("inspect")
@options.model
@options.output(metavar="DIR", help="The directory for the plots: NAME-inside by default.")
@options.as_json
def inspect_model(model: str, output: Path | None, as_json: bool) -> None:
    """Look inside a model. Plots its training, its first weights and its backqueries."""
    from inknet.nn.model import load_model
    from inknet.views.introspection import describe_model, format_description
    from inknet.views.model_plots import model_pictures

    loaded_model = load_model(model)
    directory = output or Path(f"{Path(model).stem}-inside")
    plots = model_pictures(loaded_model)
    paths = {name: str(directory / f"{name}.png") for name in plots}
    for path in paths.values():
        check_output_path(path, files=(model,))
    for name, plot in plots.items():
        plot.save(paths[name])
    if as_json:
        print_json(**describe_model(loaded_model), pictures=paths)
    else:
        print(format_description(loaded_model), end="\n\n")
        print(*(f"Saved {path}" for path in paths.values()), sep="\n")
