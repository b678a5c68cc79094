"""`inknet.sweep`: loads the data, plans and runs the jobs, and tests the winner."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from inknet._utils.files import FilePath
from inknet.data.dataset import Dataset
from inknet.data.loading import load_splits
from inknet.errors import DivergedError, TrainingInterruptedWarning, check_integer
from inknet.sweeps import report
from inknet.sweeps.command import format_python_call, format_shell_command
from inknet.sweeps.grid import Setting, TrainingJob, make_plan
from inknet.sweeps.results import SweepResults, SweepRun
from inknet.sweeps.runner import REFERENCE_SEED, ValidationSplit, run_jobs, train_or_interrupt
from inknet.sweeps.store import compute_fingerprint, open_results
from inknet.training.initialization import initialize_model
from inknet.training.recipes import Recipe

_VALIDATION_FRACTION = 0.1
_SMALL_DATA_VALIDATION_FRACTION = 0.2  # A tenth of small data cannot separate the settings.
_SMALL_DATA_ROW_COUNT = 5000
_MAX_THREADS = 1024


@dataclass(frozen=True)
class SweepProgress:
    """The state of a sweep: before the first run, and after each job.

    Attributes
    ----------
    done : the number of finished runs, including resumed ones.
    runs : the total number of runs.
    fraction : the finished fraction of the estimated cost, excluding resumed runs.
    """

    done: int
    runs: int
    fraction: float


type SweepCallback = Callable[[SweepProgress], object]


class Sweep(SweepResults):
    """The result of `sweep`. It prints as tables, and a notebook also shows its plots."""

    def save_report(self, path: FilePath) -> None:
        """Write one HTML file with the tables and the plots."""
        report.write_report(self, path)

    def to_json(self) -> dict[str, Any]:
        """Return the object that `inknet sweep --json` prints."""
        test_result = {"test_accuracy": self.test_accuracy, "command": self.command}
        return {
            "recipe": self.plan.recipe.name,
            "runs": [run.to_json() for run in self.runs],
            "settings": [summary.to_json() for summary in self.outcomes.values()],
            "best": None if self.best is None else self.best.to_json() | test_result,
            "findings": {curve.axis: report.summarize_curve(curve, self) for curve in self.curves},
            "validation_samples": self.validation_samples,
            "resumed": self.resumed,
            "seconds": self.seconds,
            "folder": None if self.directory is None else str(self.directory),
        }

    def __repr__(self) -> str:
        return report.format_sweep_text(self)

    def _repr_html_(self) -> str:
        return report.format_sweep_html(self)


def sweep(
    data: Any = "mnist",
    recipe: str | Recipe | None = None,
    *,
    rate: Any = None,
    hidden: Any = None,
    epochs: Any = None,
    seeds: int = 3,
    validation: float | None = None,
    test: Any = None,
    label: str | int | None = None,
    ignore: str | int | Sequence[str | int] | None = None,
    encoding: str | None = None,
    shape: str | Sequence[int] | None = None,
    folder: FilePath | None = None,
    threads: int | None = None,
    progress: SweepCallback | None = None,
    **options: Any,
) -> Sweep:
    """Train every combination of `rate`, `hidden` and `epochs`, and rank them on validation data.

    Without any of the three, it runs the book's experiments, or five rates for another recipe.

    Parameters
    ----------
    data : any source that `load_data` accepts
    recipe : str or Recipe, optional
        As in `train`.
    rate, hidden, epochs : value or iterable of values, optional
        For example, hidden=[10, 100, "200x100"].
    seeds : int
        Each setting trains with seeds 0 to seeds - 1.
    validation : float, optional
        The fraction of rows that ranks the settings. The default is the data's own validation
        split, or else 0.1 (0.2 under 5,000 rows).
    test : any source that `load_data` accepts, optional
        Scores the best setting, in place of any test set in `data`.
    label, ignore, encoding, shape : optional
        As in `load_data`.
    folder : path, optional
        The directory for results.csv and report.html. Runs saved there are not repeated.
    threads : int, optional
        The maximum number of threads. Defaults to all cores.
    progress : callable, optional
        Called with a SweepProgress.
    **options
        Other fields of the recipe, as in `train`, except `patience`.

    Returns
    -------
    Sweep
    """
    prepared = PreparedSweep(
        data,
        recipe,
        {"rate": rate, "hidden": hidden, "epochs": epochs},
        seed_count=seeds,
        validation=validation,
        test=test,
        load_options={"label": label, "ignore": ignore, "encoding": encoding, "shape": shape},
        recipe_overrides=options,
    )
    return prepared.run(None if folder is None else Path(folder).expanduser(), threads, progress)


class PreparedSweep:
    """A sweep whose data is loaded and whose arguments are validated, before any training.

    The parameters are those of `sweep` and `make_plan`. None in `load_options` is ignored.
    """

    def __init__(
        self,
        source: Any,
        recipe: str | Recipe | None,
        axes: Mapping[str, Any],
        *,
        seed_count: int,
        validation: float | None,
        test: Any,
        load_options: Mapping[str, Any],
        recipe_overrides: Mapping[str, Any],
    ) -> None:
        self._start_time = time.perf_counter()
        self._source, self._test_source = source, test
        self._is_custom_recipe = isinstance(recipe, Recipe)
        self._recipe_overrides = recipe_overrides
        self._load_options = {
            name: value for name, value in load_options.items() if value is not None
        }
        self._data, self._test_data = load_splits(source, test=test, **self._load_options)
        self._fraction = _get_default_fraction(self._data) if validation is None else validation
        self._split = ValidationSplit.from_dataset(self._data, self._fraction)
        self._plan = make_plan(self._split.training, recipe, axes, seed_count, recipe_overrides)

        # An untrained model rejects held-out data with unknown labels or incompatible samples.
        cheapest_job = self._plan.make_jobs()[-1]
        model = initialize_model(self._split.training, cheapest_job.recipe)
        for held_out_data in self._split.validation, self._test_data:
            if held_out_data is not None:
                model.encode_labels(held_out_data)
                model.predict(held_out_data[:1])

    @cached_property
    def fingerprint(self) -> str:
        """The identifier of the runs that this sweep can resume."""
        return compute_fingerprint(self._split, self._plan.recipe)

    def run(
        self, directory: Path | None, threads: int | None, progress: SweepCallback | None
    ) -> Sweep:
        """Run the sweep, resuming from and writing to `directory` unless it is None."""
        if threads is not None:
            check_integer("threads", threads, maximum=_MAX_THREADS)
        if directory:
            report.check_report_replaceable(directory / report.REPORT_FILENAME)
        # The filter is set here because `catch_warnings` is not safe on the jobs' threads.
        with warnings.catch_warnings(action="ignore", category=TrainingInterruptedWarning):
            result = self._run_grid(directory, threads, progress or (lambda _: None))
            if result.best:
                result = replace(result, command=self._format_command(result.best.setting))
                result = self._score_best_setting(result, threads)
        result = replace(result, seconds=time.perf_counter() - self._start_time)
        if directory:
            result.save_report(directory / report.REPORT_FILENAME)
        return result

    def _run_grid(
        self, directory: Path | None, threads: int | None, progress: SweepCallback
    ) -> Sweep:
        keys = list(product(self._plan.settings, range(self._plan.seed_count)))
        with ExitStack() as stack:
            saved_runs: list[SweepRun] = []
            if directory:
                store = open_results(directory, self.fingerprint)
                saved_runs, append_run = stack.enter_context(store)
            saved_by_key = {(run.setting, run.seed): run for run in saved_runs}
            runs = {key: saved_by_key[key] for key in keys if key in saved_by_key}
            jobs, resumed_count = self._plan.make_jobs(completed=runs), len(runs)
            finished_cost, total_cost = 0, sum(job.cost for job in jobs)

            def record_job(job: TrainingJob, new_runs: list[SweepRun]) -> None:
                nonlocal finished_cost
                for run in new_runs:
                    if directory:
                        append_run(run)
                    runs[run.setting, run.seed] = run
                finished_cost += job.cost
                progress(SweepProgress(len(runs), len(keys), finished_cost / total_cost))

            progress(SweepProgress(resumed_count, len(keys), 0))
            run_jobs(jobs, self._split, threads, record_job)
        return Sweep(
            plan=self._plan,
            runs=tuple(runs[key] for key in keys),
            data_name=self._data.name,
            training_samples=len(self._split.training),
            validation_samples=len(self._split.validation),
            directory=directory,
            resumed=resumed_count,
        )

    def _format_command(self, setting: Setting) -> str:
        # With a test set the winner trains on every row. Without one, the split gives its score.
        validation = self._fraction if self._test_data is None else None
        keywords = {
            **self._recipe_overrides,
            "test": self._test_source,
            "validation": validation,
            **self._load_options,
        }
        shell_command = None
        if not self._is_custom_recipe:
            shell_command = format_shell_command(self._source, self._plan, setting, keywords)
        return shell_command or format_python_call(self._load_options, validation)

    def _score_best_setting(self, result: Sweep, threads: int | None) -> Sweep:
        """Train the winner as its command does, and add its score if there is a test set."""
        data, test_data = self._data, self._test_data
        if test_data is None:
            return result
        accuracy = None
        with suppress(DivergedError):
            model = train_or_interrupt(data, result.recipe, seed=REFERENCE_SEED, threads=threads)
            accuracy = float(model.score(test_data, threads=threads))
        return replace(
            result, refit_samples=len(data), test_samples=len(test_data), test_accuracy=accuracy
        )


def _get_default_fraction(data: Dataset) -> float | None:
    """Return the fraction to hold out, or None if `data` has its own validation split."""
    if data.validation is not None:
        return None
    is_small = len(data) < _SMALL_DATA_ROW_COUNT
    return _SMALL_DATA_VALIDATION_FRACTION if is_small else _VALIDATION_FRACTION
