"""A training run in a background thread, which other threads poll, throttle, pause and stop."""

import logging
import secrets
import threading
from dataclasses import dataclass
from math import inf
from time import monotonic

from inknet._utils.threads import get_max_threads
from inknet.data.dataset import Dataset
from inknet.errors import InknetError, check_choice
from inknet.nn.layers import Dense
from inknet.nn.model import Model
from inknet.training.loop import Progress, StopTraining, train
from inknet.training.recipes import Recipe
from inknet.web.tiles import JsonObject, serialize_weight_images

PACES = ("slow", "rising", "full")
_MAX_TRAINING_THREADS = 4
# Training threads spin-wait, so one core is reserved for requests.
TRAINING_THREADS = max(1, min(get_max_threads() - 1, _MAX_TRAINING_THREADS))

# A browser needs more than one core while the user draws, so training is then throttled.
THROTTLE_SECONDS = 0.2  # The duration of throttling after each pointer move.
THROTTLED_DUTY_CYCLE = 0.1  # Above zero, so that continuous drawing cannot starve training.

_CALLBACKS_PER_EPOCH = 200  # Enough to resolve the steep start of the learning curve.
_SLOW_SAMPLES_PER_SECOND = 1500
_RISING_GROWTH_RATE = 0.6  # The rising pace, as a fraction per second of the samples so far.
_MIN_POINT_INTERVAL_SECONDS = 0.06
# The largest fractions of the time that evaluation and weight images may take.
_FULL_PACE_EVALUATION_FRACTION = 1 / 5
_LIMITED_PACE_EVALUATION_FRACTION = 2 / 3
_IMAGE_RENDERING_FRACTION = 1 / 5


@dataclass(frozen=True)
class MnistSplits:
    """The datasets that every job uses. `training_subset` is as large as `validation`."""

    training: Dataset
    validation: Dataset
    training_subset: Dataset
    test: Dataset


def serialize_settings(recipe: Recipe) -> JsonObject:
    """Return the settings of `recipe` that the page's form can change."""
    sizes = [str(layer.nodes) for layer in recipe.layers if isinstance(layer, Dense)]
    hidden = "x".join(sizes) or "0"
    return {"recipe": recipe.name, "hidden": hidden, "rate": recipe.rate, "epochs": recipe.epochs}


class BackgroundJob:
    """One run of the Train panel. `thread.start()` starts it.

    Its state goes from starting, through running and paused, to finished, stopped or failed.

    Parameters
    ----------
    recipe : the layers and hyperparameters.
    pace : one of PACES.
    splits : the data to train and evaluate on.

    Attributes
    ----------
    id : the run's and its model's ID in the API.
    model : the latest snapshot, or None before the first.
    last_access_time : the `monotonic()` time of the last request for the job or its model.
    last_pointer_time : the `monotonic()` time of the last pointer move on any drawing pad.
    """

    def __init__(self, recipe: Recipe, pace: str, splits: MnistSplits) -> None:
        check_choice("pace", pace, PACES)
        self.id = f"run-{secrets.token_hex(8)}"
        self.model: Model | None = None
        self.last_access_time = monotonic()
        self.last_pointer_time = -inf
        self.thread = threading.Thread(target=self._run_training, daemon=True)
        self._recipe, self._splits, self._pace = recipe, splits, pace
        self._state, self._target_state = "starting", "running"
        self._controls_changed = threading.Condition()
        self._points: list[JsonObject] = []
        self._next_point_time = 0.0
        self._test_accuracy: float | None = None
        self._error_message: str | None = None
        # The time and the sample count at which the progress callback last returned.
        self._resume_time, self._resume_sample_count = monotonic(), 0.0
        # The rendered model, its images and their expiry time, replaced atomically.
        self._image_cache: tuple[Model | None, JsonObject, float] = None, {}, 0.0

    @property
    def is_active(self) -> bool:
        """Return True if the job has not ended."""
        return self._state in ("starting", "running", "paused")

    def set_controls(self, state: str | None = None, pace: str | None = None) -> None:
        """Request a `state`, a `pace` or both. A stopped job cannot resume."""
        check_choice("state", state or "running", ("running", "paused", "stopped"))
        check_choice("pace", pace or "full", PACES)
        with self._controls_changed:
            self._pace = pace or self._pace
            if self._target_state != "stopped":
                self._target_state = state or self._target_state
            self._controls_changed.notify()

    def poll_status(self, first_point_index: int = 0) -> JsonObject:
        """Return the API's run object, and update `last_access_time`."""
        self.last_access_time = monotonic()
        # The state is read first, so that an ended job's status includes its final results.
        state, points, model = self._state, self._points[first_point_index:], self.model
        return {
            "id": self.id,
            "settings": serialize_settings(self._recipe),
            "state": state,
            "pace": self._pace,
            "points": points,
            "pictures": self._get_weight_images(model, state) if model else None,
            "test": self._test_accuracy,
            "error": self._error_message,
        }

    def _get_weight_images(self, model: Model, state: str) -> JsonObject:
        """Return `model`'s images or, while running, an earlier snapshot's until they expire."""
        (cached_model, images, expiry_time), start_time = self._image_cache, monotonic()
        if model is not cached_model and (start_time >= expiry_time or state != "running"):
            images = serialize_weight_images(model)
            lifetime = (monotonic() - start_time) / _IMAGE_RENDERING_FRACTION
            self._image_cache = model, images, start_time + lifetime
        return images

    def _run_training(self) -> None:
        final_state = "failed"
        try:
            self.model = model = train(
                self._splits.training,
                self._recipe,
                threads=TRAINING_THREADS,
                progress=self._handle_progress,
                reports=_CALLBACKS_PER_EPOCH,
            )
            self._test_accuracy = float(model.score(self._splits.test, threads=TRAINING_THREADS))
            final_state = "stopped" if model.settings["stopped"] else "finished"
        except InknetError as error:
            self._error_message = str(error)
        except Exception:
            logging.getLogger(__name__).exception("Training failed")
            self._error_message = "Training failed. See the server's terminal."
        self._state = final_state

    def _handle_progress(self, progress: Progress) -> None:
        """Record a point if one is due, then block for as long as the controls require."""
        epoch = progress.fraction * progress.epochs
        # Geometric spacing resolves the start of the curve, which takes milliseconds at full pace.
        has_doubled = not self._points or epoch >= 2 * self._points[-1]["epoch"]
        if progress.is_epoch_end or has_doubled or monotonic() >= self._next_point_time:
            self._record_point(epoch, progress)
        sample_count = epoch * len(self._splits.training)
        busy_seconds = monotonic() - self._resume_time
        with self._controls_changed:
            while (
                self._target_state == "running"
                and (delay := self._compute_delay(sample_count, busy_seconds)) > 0
            ):
                self._state = "running"
                self._controls_changed.wait(delay)
            is_interrupted = self._target_state != "running"
        if is_interrupted:
            self._record_point(epoch, progress)
        with self._controls_changed:
            while self._target_state == "paused":
                self._state = "paused"
                self._controls_changed.wait()
            if self._target_state == "stopped":
                raise StopTraining
        self._state = "running"
        self._resume_time, self._resume_sample_count = monotonic(), sample_count

    def _compute_delay(self, sample_count: float, busy_seconds: float) -> float:
        """Return the seconds until both the pace and the throttle allow training to resume."""
        samples_per_second = {
            "slow": _SLOW_SAMPLES_PER_SECOND,
            "rising": max(_SLOW_SAMPLES_PER_SECOND, _RISING_GROWTH_RATE * sample_count),
            "full": inf,
        }[self._pace]
        new_sample_count = sample_count - self._resume_sample_count
        pace_deadline = self._resume_time + new_sample_count / samples_per_second
        throttle_deadline = min(
            self.last_pointer_time + THROTTLE_SECONDS,
            self._resume_time + busy_seconds / THROTTLED_DUTY_CYCLE,
        )
        return max(pace_deadline, throttle_deadline) - monotonic()

    def _record_point(self, epoch: float, progress: Progress) -> None:
        rounded_epoch = round(epoch, 5)
        if self._points and self._points[-1]["epoch"] == rounded_epoch:
            return
        start_time, model = monotonic(), progress.model()
        point = {
            "epoch": rounded_epoch,
            "digits": round(epoch * len(self._splits.training)),
            "validation": _evaluate_model(model, self._splits.validation),
            "training": _evaluate_model(model, self._splits.training_subset),
        }
        self.model = model
        self._points.append(point)
        is_full_pace = self._pace == "full"
        fraction = (
            _FULL_PACE_EVALUATION_FRACTION if is_full_pace else _LIMITED_PACE_EVALUATION_FRACTION
        )
        end_time = monotonic()
        self._next_point_time = max(
            end_time + _MIN_POINT_INTERVAL_SECONDS, start_time + (end_time - start_time) / fraction
        )


def _evaluate_model(model: Model, data: Dataset) -> JsonObject:
    """Return accuracy and cross-entropy, whatever the recipe's loss, so that runs compare."""
    score = model.score(data, threads=TRAINING_THREADS)
    return {"accuracy": float(score), "loss": round(score.log_loss, 4)}
