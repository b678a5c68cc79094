"""A sweep's runs, their summary for each setting, and the curves along each axis."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from inknet.errors import DivergedError
from inknet.sweeps.grid import Setting, SweepPlan
from inknet.training.recipes import Recipe

AXIS_NAMES = {"rate": "learning rate", "hidden": "hidden nodes", "epochs": "epochs"}
_ACCURACY_DECIMALS = 12  # Means that differ only by rounding error must tie.


@dataclass(frozen=True)
class SweepRun:
    """The result of one setting with one seed.

    Attributes
    ----------
    setting, seed : what was trained.
    accuracy : on the validation split, or None if training diverged.
    seconds : the training time up to the setting's last epoch, without scoring.
    """

    setting: Setting
    seed: int
    accuracy: float | None
    seconds: float

    def to_json(self) -> dict[str, Any]:
        return self.setting.options | {
            "seed": self.seed,
            "accuracy": self.accuracy,
            "seconds": self.seconds,
            "diverged": self.accuracy is None,
        }


@dataclass(frozen=True)
class SettingSummary:
    """The runs of one setting, over all seeds."""

    setting: Setting
    runs: tuple[SweepRun, ...]

    @property
    def scores(self) -> list[float]:
        """The accuracy of each run that did not diverge."""
        return [run.accuracy for run in self.runs if run.accuracy is not None]

    @property
    def diverged(self) -> int:
        """The number of runs that diverged."""
        return len(self.runs) - len(self.scores)

    @property
    def accuracy(self) -> float:
        """The mean over the seeds, or 0 if any run diverged."""
        return 0.0 if self.diverged else round(fmean(self.scores), _ACCURACY_DECIMALS)

    @property
    def spread(self) -> float | None:
        """The standard deviation of `scores`, or None if there are fewer than two."""
        return stdev(self.scores) if len(self.scores) > 1 else None

    @property
    def seconds(self) -> float:
        """The mean training time."""
        return fmean(run.seconds for run in self.runs)

    def to_json(self) -> dict[str, Any]:
        return self.setting.options | {
            "accuracy": None if self.diverged else self.accuracy,
            "spread": self.spread,
            "seconds": self.seconds,
            "diverged": self.diverged,
        }


@dataclass(frozen=True)
class ValidationCurve:
    """The summaries along one axis, with the other two axes fixed.

    Attributes
    ----------
    axis : "rate", "hidden" or "epochs".
    summaries : by ascending axis value, through the grid's best setting.
    other_lines : the same at the grid's other values of the fixed axes.
    """

    axis: str
    summaries: list[SettingSummary]
    other_lines: list[list[SettingSummary]]

    def get_value(self, summary: SettingSummary) -> Any:
        """Return the summary's value on this axis, as in `Setting.options`."""
        return summary.setting.options[self.axis]


@dataclass(frozen=True, eq=False, repr=False)
class SweepResults:
    """Every run of a sweep, and the winner's test score.

    Attributes
    ----------
    plan : the base recipe and the grids.
    runs : one for each setting and seed.
    data_name : the training data's name.
    training_samples, validation_samples : the sizes of the two splits.
    directory : where results.csv and report.html are, or None.
    resumed : the number of runs that were read from results.csv.
    seconds : the sweep's wall-clock time.
    refit_samples, test_samples : what the winner was trained and scored on; 0 without a test set.
    test_accuracy : the winner's, or None if there is no test set or its training diverged.
    command : a shell command or a Python expression that trains the winner.
    """

    plan: SweepPlan
    runs: tuple[SweepRun, ...]
    data_name: str
    training_samples: int
    validation_samples: int
    directory: Path | None = None
    resumed: int = 0
    seconds: float = 0.0
    refit_samples: int = 0
    test_samples: int = 0
    test_accuracy: float | None = None
    command: str | None = None

    @cached_property
    def outcomes(self) -> dict[Setting, SettingSummary]:
        """Each setting's summary, best first. Ties go to the lower training cost."""
        runs_by_setting = defaultdict(list)
        for run in self.runs:
            runs_by_setting[run.setting].append(run)

        def compute_sort_key(summary: SettingSummary) -> tuple[int, float, int, Setting]:
            cost = self.plan.estimate_cost(summary.setting)
            return summary.diverged, -summary.accuracy, cost, summary.setting

        summaries = (SettingSummary(setting, (*runs,)) for setting, runs in runs_by_setting.items())
        return {summary.setting: summary for summary in sorted(summaries, key=compute_sort_key)}

    @property
    def best(self) -> SettingSummary | None:
        """The winner, or None if every setting diverged."""
        first = next(iter(self.outcomes.values()))
        return None if first.diverged else first

    @property
    def recipe(self) -> Recipe:
        """The winner's recipe, for `train`."""
        if self.best is None:
            raise DivergedError("Every setting diverged, so there is no winner. Try lower rates.")
        return self.plan.make_recipe(self.best.setting)

    @cached_property
    def curves(self) -> list[ValidationCurve]:
        """A curve for each axis that a grid varies."""
        curves = []
        for grid in self.plan.grids:
            grid_settings = set(grid.settings)
            best = next(setting for setting in self.outcomes if setting in grid_settings)
            for axis in grid.varied_axes:
                # Settings are on one line if they are equal once `axis` is set to the same value.
                lines = defaultdict(list)
                for setting in grid.settings:
                    key = setting._replace(**{axis: getattr(best, axis)})
                    lines[key].append(self.outcomes[setting])
                curves.append(ValidationCurve(axis, lines.pop(best), list(lines.values())))
        return curves
