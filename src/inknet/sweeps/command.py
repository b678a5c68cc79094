"""Formats the shell command or the Python expression that trains a sweep's winner."""

import os
import shlex
import subprocess
from collections.abc import Mapping
from typing import Any

from inknet.sweeps.grid import Setting, SweepPlan, get_hidden_sizes
from inknet.sweeps.runner import REFERENCE_SEED
from inknet.training.augmentation import Distortion

# Keywords whose option has the same name, and takes the value's `str`.
_SCALAR_OPTIONS = frozenset(
    ("rate", "hidden", "epochs", "rule", "init", "batch", "validation", "label", "encoding")
)


def format_shell_command(
    source: Any, plan: SweepPlan, setting: Setting, keywords: Mapping[str, Any]
) -> str | None:
    """Return an `inknet train` command, or None if the command line cannot express it.

    Parameters
    ----------
    source : the sweep's `data` argument.
    plan : the sweep's plan, whose recipe must derive from the built-in one of the same name.
    setting : the winner.
    keywords : recipe overrides, load options, `test` and `validation`. None is ignored.
    """
    if not _is_path(source):
        return None
    options = setting.options | {key: value for key, value in keywords.items() if value is not None}
    if setting.hidden == get_hidden_sizes(plan.recipe) and not plan.recipe.is_book:
        del options["hidden"]
    arguments = ["inknet", "train", _format_path(source), "--recipe", plan.recipe.name]
    for name, value in options.items():
        if (option_arguments := _format_option(name, value)) is None:
            return None
        arguments += option_arguments
    arguments += ["--seed", str(REFERENCE_SEED)]
    return subprocess.list2cmdline(arguments) if os.name == "nt" else shlex.join(arguments)


def format_python_call(load_options: Mapping[str, Any], validation: float | None) -> str:
    """Return a call of `train`, in terms of the sweep's argument `data` and its `result`."""
    keywords = "".join(f", {name}={value!r}" for name, value in load_options.items())
    data = f"inknet.load_data(data{keywords})" if keywords else "data"
    validation_keyword = "" if validation is None else f", validation={validation}"
    return f"inknet.train({data}, result.recipe{validation_keyword}, seed={REFERENCE_SEED})"


def _format_option(name: str, value: Any) -> list[str] | None:
    """Return the arguments for one keyword, or None if it has no command-line form."""
    match name, value:
        case _ if name in _SCALAR_OPTIONS:
            return [f"--{name}", str(value)]
        case "shape", _:
            return ["--shape", value if isinstance(value, str) else "x".join(map(str, value))]
        case "ignore", _:
            columns = [value] if isinstance(value, str | int) else value
            return ["--ignore", ",".join(map(str, columns))]
        case "test", _ if _is_path(value):
            return ["--test", _format_path(value)]
        case "straighten", _:
            return ["--straighten" if value else "--no-straighten"]
        case "class_weights", "balanced":
            return ["--balance"]
        case "distortion", Distortion(rotation=degrees) if value == Distortion(rotation=degrees):
            return ["--rotate", str(degrees)]
    return None


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _format_path(source: Any) -> str:
    """Prefix "./" where the path would be parsed as an option or as the bundled data."""
    text = os.fsdecode(source)
    is_ambiguous = text.startswith("-") or (text == "mnist" and not isinstance(source, str))
    return f"./{text}" if is_ambiguous else text
