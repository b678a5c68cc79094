"""The server's in-memory state: built-in models, fine-tuned readers and training jobs."""

import hashlib
import logging
import threading
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import lru_cache
from time import monotonic
from typing import Any

import numpy as np
from starlette.exceptions import HTTPException

from inknet._utils.formatting import quote_text
from inknet._utils.typing import Array
from inknet.data.dataset import Dataset
from inknet.data.loading import load_data
from inknet.errors import InknetError
from inknet.imaging.normalization import preprocess_digit
from inknet.nn.model import Model
from inknet.reading.judging import load_bundled_reader
from inknet.reading.output_tuning import OutputLayerTuner
from inknet.reading.pipeline import read
from inknet.training.loop import Progress, StopTraining, train
from inknet.training.recipes import Recipe
from inknet.training.splits import split_stratified
from inknet.web.jobs import TRAINING_THREADS, BackgroundJob, MnistSplits
from inknet.web.tiles import serialize_activations

MAX_ACTIVE_JOBS = 4  # Running or paused.
# At these limits the least recently used is evicted.
MAX_JOBS = 40
MAX_FINE_TUNED_READERS = 1000  # Only their output layers are kept, at about 15 kB each.
_MAX_BUILT_READERS = 40  # Complete models, which are rebuilt from the output layers on demand.
JOB_IDLE_TIMEOUT_SECONDS = 90  # A background tab still polls once a minute.
_JOIN_TIMEOUT_SECONDS = 2
_VALIDATION_SAMPLE_COUNT = 2000


class AppState:
    """The models and jobs of one server. Thread-safe; methods block until their data is loaded."""

    def __init__(self) -> None:
        self._builtin_models: dict[str, Future[Model]] = {"reader": Future(), "book": Future()}
        self._splits: Future[MnistSplits] = Future()
        self._tuner: Future[OutputLayerTuner] = Future()
        self._output_layers: dict[str, Model] = {}  # The least recently used is first.
        self._get_built_reader = lru_cache(_MAX_BUILT_READERS)(self._build_reader)
        self._jobs: dict[str, BackgroundJob] = {}
        self._lock = threading.Lock()
        self._closed: Future[Any] = Future()
        self._loader_thread = threading.Thread(target=self._load_builtin_models, daemon=True)

    def start_loading(self) -> None:
        """Load MNIST and the reader, and train the book's network, in a background thread."""
        self._loader_thread.start()

    def close(self) -> None:
        """Stop all training, and fail the blocked requests with status 503."""
        self._closed.set_result(None)
        with self._lock:
            jobs = list(self._jobs.values())
        for job in jobs:
            job.set_controls("stopped")
        for thread in [self._loader_thread, *(job.thread for job in jobs)]:
            thread.join(_JOIN_TIMEOUT_SECONDS)

    def check_open(self) -> None:
        """Raise HTTPException 503 if `close` has been called."""
        if self._closed.done():
            raise HTTPException(503, "The server is stopping.")

    def get_readiness(self) -> dict[str, bool]:
        """Return whether loading has finished, for each built-in model's ID."""
        return {model_id: future.done() for model_id, future in self._builtin_models.items()}

    def get_model(self, model_id: str) -> Model:
        """Return a built-in model, a fine-tuned reader or a job's latest snapshot."""
        if model_id in self._builtin_models:
            return self._wait_for_result(self._builtin_models[model_id])
        with self._lock:
            if output_layer := self._output_layers.pop(model_id, None):
                self._output_layers[model_id] = output_layer
        if output_layer:
            return self._get_built_reader(output_layer)
        if (job := self._jobs.get(model_id)) and job.model:
            job.last_access_time = monotonic()
            return job.model
        raise HTTPException(
            404, f"The server has no model {quote_text(model_id)}. Train or teach it again."
        )

    def sample_examples(self, count: int) -> Dataset:
        """Return `count` distinct random digits from the validation split."""
        data = self._wait_for_result(self._splits).validation
        return data[np.random.default_rng().choice(len(data), count, replace=False)]

    def fine_tune_reader(self, data: Dataset) -> str:
        """Fine-tune the reader's output layer on `data`, and return the new reader's model ID.

        The ID is a hash of `data`, so a reloaded page reuses the cached model.
        """
        digest = hashlib.sha256(data.samples.tobytes() + data.require_labels().tobytes())
        model_id = f"taught-{digest.hexdigest()[:32]}"
        if model_id not in self._output_layers:
            tuner = self._wait_for_result(self._tuner)
            output_layer = tuner.train_output_layer(data.samples, data.require_labels())
            with self._lock:
                self._output_layers[model_id] = output_layer
                if len(self._output_layers) > MAX_FINE_TUNED_READERS:
                    del self._output_layers[next(iter(self._output_layers))]
        return model_id

    def start_job(self, recipe: Recipe, pace: str) -> BackgroundJob:
        """Start and return a job. At a limit, evict an idle job or raise HTTPException 429."""
        job = BackgroundJob(recipe, pace, self._wait_for_result(self._splits))
        with self._lock:
            self._evict_job_if_full()
            self._jobs[job.id] = job
            job.thread.start()
        return job

    def get_job(self, job_id: str) -> BackgroundJob:
        """Return the job with `job_id`, or raise HTTPException 404."""
        if job := self._jobs.get(job_id):
            return job
        raise HTTPException(404, f"The server has no run {quote_text(job_id)}. Train it again.")

    def delete_job(self, job_id: str) -> None:
        """Stop and discard the job with `job_id`."""
        self.get_job(job_id).set_controls("stopped")
        with self._lock:
            self._jobs.pop(job_id, None)

    def throttle_training(self) -> None:
        """Throttle all jobs briefly, because a user is drawing."""
        with self._lock:
            for job in self._jobs.values():
                job.last_pointer_time = monotonic()

    def _build_reader(self, output_layer: Model) -> Model:
        return self._wait_for_result(self._tuner).build_reader(output_layer)

    def _evict_job_if_full(self) -> None:
        """Make room for one more job. The caller holds the lock."""
        jobs = sorted(self._jobs.values(), key=lambda job: job.last_access_time)
        active_jobs = [job for job in jobs if job.is_active]
        if len(active_jobs) >= MAX_ACTIVE_JOBS:
            if monotonic() - active_jobs[0].last_access_time < JOB_IDLE_TIMEOUT_SECONDS:
                raise HTTPException(
                    429,
                    f"{MAX_ACTIVE_JOBS} runs are active, which is the limit. Stop one, or wait.",
                )
            self._jobs.pop(active_jobs[0].id).set_controls("stopped")
        elif len(jobs) >= MAX_JOBS:
            del self._jobs[next(job for job in jobs if not job.is_active).id]

    def _wait_for_result[T](self, future: Future[T]) -> T:
        wait([future, self._closed], return_when=FIRST_COMPLETED)
        self.check_open()
        return future.result()

    def _stop_training_if_closed(self, progress: Progress) -> None:
        if self._closed.done():
            raise StopTraining

    def _load_builtin_models(self) -> None:
        """Run each model once before publishing it, so that no request waits for compilation."""
        try:
            reader, warmup_image = load_bundled_reader(), _make_warmup_image()
            warmup_glyph = preprocess_digit(warmup_image)
            serialize_activations(reader, warmup_glyph)
            self._builtin_models["reader"].set_result(reader)
            mnist = load_data("mnist:train")
            self._splits.set_result(_split_mnist(mnist))
            book_model = train(
                mnist, "book", threads=TRAINING_THREADS, progress=self._stop_training_if_closed
            )
            serialize_activations(book_model, warmup_glyph)
            self._builtin_models["book"].set_result(book_model)
            if not self._closed.done():
                read(warmup_image, reader)
                tuner = OutputLayerTuner(reader)
                tuner.train_output_layer(warmup_glyph.reshape(1, -1), np.array([1]))
                self._tuner.set_result(tuner)
        except Exception as error:
            logging.getLogger(__name__).exception("Loading the built-in models failed")
            failure = InknetError(f"The server could not load its built-in models: {error}")
            futures: list[Future[Any]] = [*self._builtin_models.values(), self._splits, self._tuner]
            for future in futures:
                if not future.done():
                    future.set_exception(failure)


def _make_warmup_image() -> Array:
    """Return a vertical black stroke on white."""
    image = np.full((100, 100), 255, np.uint8)
    image[20:80, 47:53] = 0
    return image


def _split_mnist(mnist: Dataset) -> MnistSplits:
    training_indices, validation_indices = split_stratified(
        mnist.require_labels(), _VALIDATION_SAMPLE_COUNT / len(mnist), seed=0
    )
    subset_indices = training_indices[:: len(training_indices) // len(validation_indices)]
    return MnistSplits(
        training=mnist[training_indices],
        validation=mnist[validation_indices],
        training_subset=mnist[subset_indices],
        test=load_data("mnist:test"),
    )
