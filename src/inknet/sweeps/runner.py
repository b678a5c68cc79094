"""Runs a sweep's training jobs in parallel through joblib."""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from joblib import Parallel, delayed
from joblib.parallel import get_active_backend

from inknet._utils.threads import resolve_thread_count
from inknet.data.dataset import Dataset
from inknet.errors import DivergedError
from inknet.nn.model import Model
from inknet.sweeps.grid import TrainingJob
from inknet.sweeps.results import SweepRun
from inknet.training.loop import Progress, StopTraining, train
from inknet.training.recipes import Recipe
from inknet.training.splits import split_stratified

# Seeds both the split and the winner, so that `train(validation=..., seed=0)` repeats a run.
REFERENCE_SEED = 0
_SECONDS_DECIMALS = 5
_CANCELLATION_POLL_SECONDS = 0.01


@dataclass(frozen=True, eq=False)
class ValidationSplit:
    """The samples that every run trains on, and those that score it."""

    training: Dataset
    validation: Dataset

    @classmethod
    def from_dataset(cls, data: Dataset, fraction: float | None) -> ValidationSplit:
        """Hold out a stratified `fraction`, or use `data.validation` if `fraction` is None."""
        labels, source_validation = data.require_labels(), data.validation
        data = replace(data, validation=None)
        if fraction is None:
            assert source_validation is not None
            return cls(data, source_validation)
        training_rows, validation_rows = split_stratified(labels, fraction, REFERENCE_SEED)
        return cls(data[training_rows], data[validation_rows])

    def __sizeof__(self) -> int:
        """Report the arrays' size, so that Dask scatters them once instead of with every job."""
        return self.training.samples.nbytes + self.validation.samples.nbytes


@dataclass
class _CancellationToken:
    """Stops jobs on threads, which cannot be killed. A worker process gets an inert copy."""

    is_cancelled: bool = False
    active_jobs: list[TrainingJob] = field(default_factory=list)


def run_jobs(
    jobs: Sequence[TrainingJob],
    split: ValidationSplit,
    threads: int | None,
    on_job_end: Callable[[TrainingJob, list[SweepRun]], object],
) -> None:
    """Run `jobs` on joblib's active backend. An exception cancels the unfinished ones.

    Parameters
    ----------
    jobs : in the order in which to start them.
    split : the data of every job.
    threads : the most cores to use in total, or None for all.
    on_job_end : called on the caller's thread with each finished job and its runs.
    """
    if not jobs:
        return
    thread_count = resolve_thread_count(threads)
    # Kernels release the GIL, so threads use all cores while sharing one copy of the data.
    backend, configured_worker_count = get_active_backend(prefer="threads")
    if getattr(backend, "uses_threads", False):
        worker_count = min(thread_count, len(jobs))
        threads_per_job = thread_count // worker_count
    else:
        worker_count, threads_per_job = threads or configured_worker_count or -1, 1
    parallel = Parallel(
        worker_count, prefer="threads", return_as="generator_unordered", batch_size=1
    )
    token = _CancellationToken()
    results = parallel(delayed(_run_job)(job, split, threads_per_job, token) for job in jobs)
    try:
        for job, runs in results:
            on_job_end(job, runs)
    finally:
        token.is_cancelled = True
        with warnings.catch_warnings(action="ignore"):  # joblib warns about the cancelled jobs.
            results.close()
        while token.active_jobs:  # Each stops at its next progress report, within about 40 ms.
            time.sleep(_CANCELLATION_POLL_SECONDS)


def train_or_interrupt(data: Dataset, recipe: Recipe, **options: Any) -> Model:
    """Call `train`, but propagate Ctrl-C, so that a partial run is never recorded as a result."""
    model = train(data, recipe, **options)
    if model.settings["stopped"] == "interrupted":
        raise KeyboardInterrupt
    return model


def _run_job(
    job: TrainingJob, split: ValidationSplit, threads: int, token: _CancellationToken
) -> tuple[TrainingJob, list[SweepRun]]:
    runs: list[SweepRun] = []
    seconds = 0.0

    def record_run(accuracy: float | None) -> None:
        setting = job.settings[len(runs)]
        runs.append(SweepRun(setting, job.seed, accuracy, round(seconds, _SECONDS_DECIMALS)))

    def score_epoch(progress: Progress) -> None:
        nonlocal seconds
        if token.is_cancelled:
            raise StopTraining
        if progress.is_epoch_end:
            seconds += progress.history[-1].seconds
            if not is_ensemble and progress.epoch == job.settings[len(runs)].epochs:
                record_run(float(progress.model().score(split.validation, threads=threads)))

    # Settings are ranked by accuracy, and calibration can take as long as the training.
    # An ensemble's is nearly free, so its final model is scored.
    is_ensemble = job.recipe.is_ensemble
    recipe = job.recipe if is_ensemble else replace(job.recipe, calibrate=False)
    token.active_jobs.append(job)
    try:
        model = train_or_interrupt(
            split.training, recipe, seed=job.seed, threads=threads, progress=score_epoch
        )
        if is_ensemble and not token.is_cancelled:
            record_run(float(model.score(split.validation, threads=threads)))
    except DivergedError:
        while len(runs) < len(job.settings):
            record_run(None)
    finally:
        token.active_jobs.remove(job)
    return job, runs
