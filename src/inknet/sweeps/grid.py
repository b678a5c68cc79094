"""The settings that a sweep compares, and the training jobs that evaluate them."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from inknet._utils.typing import Shape
from inknet.data.dataset import Dataset
from inknet.errors import InknetError, check_integer, check_number
from inknet.nn.layers import Dense, compute_weight_shapes, count_multiplications
from inknet.training.recipes import MAX_EPOCHS, Recipe, parse_hidden_sizes, resolve_recipe

AXES = ("rate", "hidden", "epochs")
MAX_RUNS = 10_000
_DEFAULT_RATE_FACTORS = (0.25, 0.5, 2, 4)  # Of the recipe's rate, which is also tried.


class Setting(NamedTuple):
    """One point of a grid. `hidden` holds the size of each hidden dense layer."""

    rate: float
    hidden: tuple[int, ...]
    epochs: int

    @property
    def options(self) -> dict[str, Any]:
        """The keywords for `train`, with `hidden` as e.g. 200, "200x100" or 0."""
        hidden = "x".join(map(str, self.hidden)) if len(self.hidden) > 1 else sum(self.hidden)
        return {"rate": self.rate, "hidden": hidden, "epochs": self.epochs}


@dataclass(frozen=True)
class Grid:
    """The Cartesian product of sorted values for each axis."""

    rate: tuple[float, ...]
    hidden: tuple[tuple[int, ...], ...]
    epochs: tuple[int, ...]

    @property
    def settings(self) -> list[Setting]:
        return [Setting(*values) for values in product(self.rate, self.hidden, self.epochs)]

    @property
    def varied_axes(self) -> list[str]:
        return [axis for axis in AXES if len(getattr(self, axis)) > 1]


BOOK_EXPERIMENTS = (
    Grid(rate=(0.01, 0.05, 0.1, 0.2, 0.3, 0.6, 0.9), hidden=((100,),), epochs=(1,)),
    Grid(rate=(0.1,), hidden=((100,),), epochs=(1, 2, 5, 7, 10, 20)),
    Grid(rate=(0.1,), hidden=((5,), (10,), (50,), (100,), (200,), (500,)), epochs=(5,)),
)


@dataclass(frozen=True)
class TrainingJob:
    """One training, scored at each of `settings`, which differ only in ascending epoch counts."""

    recipe: Recipe
    settings: tuple[Setting, ...]
    seed: int
    cost: int  # Roughly proportional to the training time.


@dataclass(frozen=True)
class SweepPlan:
    """A base recipe, the grids that vary it, and the data's dimensions."""

    recipe: Recipe
    grids: tuple[Grid, ...]
    seed_count: int
    shape: Shape
    class_count: int

    @property
    def settings(self) -> list[Setting]:
        """The distinct settings of all grids."""
        return list(dict.fromkeys(setting for grid in self.grids for setting in grid.settings))

    @property
    def is_book_experiments(self) -> bool:
        return self.grids == BOOK_EXPERIMENTS

    def make_recipe(self, setting: Setting) -> Recipe:
        """Return the base recipe with `setting` applied."""
        hidden = None if setting.hidden == get_hidden_sizes(self.recipe) else setting.hidden
        return self.recipe.with_options(rate=setting.rate, epochs=setting.epochs, hidden=hidden)

    def estimate_cost(self, setting: Setting) -> int:
        """Return epochs × multiplications per sample, or raise if the network is too large."""
        layers = *self.make_recipe(setting).layers, Dense(self.class_count)
        compute_weight_shapes(layers, self.shape)  # Checks the size limits.
        return setting.epochs * count_multiplications(layers, self.shape)

    def make_jobs(self, completed: Container[tuple[Setting, int]] = ()) -> list[TrainingJob]:
        """Return jobs for the (setting, seed) pairs that are not `completed`.

        The costliest come first (longest-processing-time scheduling), to balance the workers.
        """
        recipe = self.recipe
        # A short training is a prefix of a longer one only if nothing depends on the epoch count.
        is_rate_constant = recipe.is_book or recipe.schedule == "constant"
        is_prefix_final = not (recipe.is_ensemble or (recipe.distortion and recipe.fade))
        shares_epochs = is_rate_constant and is_prefix_final
        groups = defaultdict(list)
        for setting, seed in product(sorted(self.settings), range(self.seed_count)):
            if (setting, seed) not in completed:
                key = setting._replace(epochs=0) if shares_epochs else setting
                groups[key, seed].append(setting)
        jobs = [
            TrainingJob(self.make_recipe(group[-1]), (*group,), seed, self.estimate_cost(group[-1]))
            for (_, seed), group in groups.items()
        ]
        return sorted(jobs, key=lambda job: -job.cost)


def get_hidden_sizes(recipe: Recipe) -> tuple[int, ...]:
    """Return the size of each of the recipe's dense layers."""
    return tuple(layer.nodes for layer in recipe.layers if isinstance(layer, Dense))


def make_plan(
    data: Dataset,
    recipe: str | Recipe | None,
    axes: Mapping[str, Any],
    seed_count: int,
    recipe_overrides: Mapping[str, Any],
) -> SweepPlan:
    """Validate a sweep's arguments and fill in the default grid.

    Parameters
    ----------
    data : the training split.
    recipe : as in `train`. Without it and without `axes`, the book's experiments are planned.
    axes : a value or an iterable for any of "rate", "hidden" and "epochs". None is ignored.
    seed_count : each setting trains with seeds 0 to seed_count - 1.
    recipe_overrides : other fields of the recipe, as in `train`.
    """
    check_integer("seeds", seed_count, maximum=MAX_RUNS)
    parsers = {"rate": _parse_rate, "hidden": _parse_hidden, "epochs": _parse_epochs}
    axis_values = {
        axis: _parse_axis(axis, values, parsers[axis])
        for axis, values in axes.items()
        if values is not None
    }
    if not axis_values and recipe is None and "layers" not in recipe_overrides:
        recipe = "book"
    base = resolve_recipe(recipe, data, None, recipe_overrides)
    if base.is_ensemble and recipe_overrides.get("patience") is None:
        base = base.with_options(patience=None)  # It runs every epoch, and still keeps the best.
    if base.patience:
        raise InknetError(
            f"patience must be None in a sweep, got {base.patience}. Pass `epochs` to compare "
            "epoch counts."
        )
    if "hidden" in axis_values:  # Rebuild the recipe's own dense layers as the other sizes' are.
        base = base.with_options(hidden=get_hidden_sizes(base))
    if base.is_book and not axis_values:
        return SweepPlan(base, BOOK_EXPERIMENTS, seed_count, data.shape, len(data.classes))

    factors = () if axis_values else _DEFAULT_RATE_FACTORS
    rates = {base.rate, *(float(f"{base.rate * factor:.2g}") for factor in factors)}
    axis_values = {
        "rate": tuple(sorted(rates)),
        "hidden": (get_hidden_sizes(base),),
        "epochs": (base.complete(len(data), len(data.classes)).epochs,),
    } | axis_values
    if (run_count := seed_count * prod(map(len, axis_values.values()))) > MAX_RUNS:
        raise InknetError(
            f"rate, hidden, epochs and seeds make {run_count:,} runs; the limit is {MAX_RUNS:,}."
        )
    return SweepPlan(base, (Grid(**axis_values),), seed_count, data.shape, len(data.classes))


def _parse_axis(axis: str, values: Any, parse_value: Callable[[Any], Any]) -> tuple[Any, ...]:
    """Return the distinct values, sorted."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        values = [values]
    parsed = tuple(sorted(set(map(parse_value, values))))
    if not parsed:
        raise InknetError(f"{axis} must have at least one value, got {values!r}.")
    return parsed


def _parse_rate(value: Any) -> float:
    check_number("rate", value)
    return float(value)


def _parse_epochs(value: Any) -> int:
    check_integer("epochs", value, maximum=MAX_EPOCHS)
    return int(value)


def _parse_hidden(value: Any) -> tuple[int, ...]:
    # A scalar is parsed as text, in which 0 means no hidden layer. Dense validates each size.
    sizes = parse_hidden_sizes(value if np.ndim(value) else str(value))
    return tuple(int(Dense(size).nodes) for size in sizes)
