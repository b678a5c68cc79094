"""The forward pass of a trained network, for one sample or for many on several threads."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from inknet._utils.threads import resolve_thread_count
from inknet._utils.typing import Array, FloatArray, IntArray
from inknet.errors import InknetError
from inknet.imaging.pixel_scale import BOOK_INPUT_OFFSET, BOOK_OFFSET_TOLERANCE
from inknet.kernels.activations import compute_probabilities
from inknet.kernels.arrays import allocate_matrix, round_up, split_into_chunks
from inknet.kernels.jit.runtime import STEP, CallSequence, rebind_argument
from inknet.kernels.jit.scheduler import ParallelLoop, Program
from inknet.kernels.transforms import screen_rows, store_argmax, store_rows
from inknet.nn.batches import BatchLoader, make_batch_indices
from inknet.nn.graph import ActivationBuffer, GraphBuilder
from inknet.nn.layers import Dense, Layer, add_layers, compute_shapes, count_multiplications
from inknet.nn.preprocessing import Preprocessor, check_finite, to_kernel_rows

# A larger batch reuses weights better, but wastes more work on its last step.
# These are (minimum sample count, batch size) pairs. `matmul` computes tiles of up to 12 rows.
_CONVOLUTION_BATCHES = (64, 16), (0, 4)
_DENSE_BATCHES = (240, 24), (24, 12), (0, 4)
_LARGE_DENSE_BATCHES = (1536, 96), *_DENSE_BATCHES
_MIN_LARGE_BATCH_WEIGHTS = 50_000  # Fewer stay in the L2 cache from batch to batch.
_MIN_PROBED_ROWS = 64  # From this many samples on, the first one's scale is checked in advance.
_MAX_BATCH_FLOATS = 1_000_000  # A batch shrinks until its activations fit the last-level cache.
_MIN_THREAD_MULTIPLICATIONS = 1_500_000  # For each thread that shares the work.
_CHUNK_MULTIPLICATIONS = 500_000_000  # For each thread between returns to Python: about 10 ms.
_SAMPLE_OVERHEAD = 20_000  # The cost of loading and storing a sample, in multiplications.
_CONVERSION_VALUES = 1 << 21  # Pixels converted at a time, which bounds the temporaries.
# An image's minimum and maximum, as fractions of the training scale, that certainly lie on it.
_SAFE_MINIMA, _SAFE_MAXIMA = (-0.09, 1.9), (0.06, 1.9)
_MAX_SAFE_CORNER = 0.499  # From the background's end of the scale, as a fraction of it.
_ALL_ROWS = slice(None)
_ARRAY_ARGUMENT = 2  # The position of the caller's array in the load and store kernels.


class InferenceResult(NamedTuple):
    """The result of a forward pass over some samples."""

    values: FloatArray  # Of shape (sample_count, class_count).
    class_indices: IntArray  # Each row's argmax.
    is_unconverted: bool  # True only if no sample's scale or polarity needed converting.


class _Workspace:
    """The buffers and kernel calls of a forward pass, used by one thread at a time."""

    def __init__(self, engine: InferenceEngine, batch_size: int, thread_count: int = 1) -> None:
        graph = GraphBuilder(
            engine.weights, batch_size, None, thread_count, packed_weights=engine.packed_weights
        )
        self.loader = BatchLoader(engine.preprocessor, batch_size)
        inputs = ActivationBuffer(self.loader.shape, self.loader.values)
        graph.add_shard_calls(self.loader.make_deskew_calls)
        self.activations = add_layers(graph, engine.layers, inputs)
        outputs = self.activations[len(engine.layers) - 1].values
        self.results = allocate_matrix(*outputs.shape) if engine.normalize else outputs
        if engine.normalize:
            call = compute_probabilities(outputs, engine.has_logits, self.results)
            graph.add_shard_calls(lambda _: [call])
        self.stages, self.forward_calls = graph.stages, graph.get_forward_calls()


class _SampleWorkspace(_Workspace):
    """For one sample. All arguments are bound in advance, as Python's overhead dominates."""

    def __init__(self, engine: InferenceEngine, thread_count: int) -> None:
        super().__init__(engine, 1, thread_count)
        self.pool = engine.sample_pools[thread_count]
        self.sample = np.zeros((1, self.loader.values.shape[1]), np.float64)
        self.flags = np.zeros(1, np.int64)
        load = self.loader.make_load_call(self.sample, np.zeros((1, 1), np.int64), _ALL_ROWS)
        screen = screen_rows(STEP, self.loader.values, engine.safe_intervals, self.flags)
        self.sequence: CallSequence | Program
        if thread_count == 1:
            self.sequence = CallSequence([load, screen, *self.forward_calls])
        else:
            self.stages[0][0][:0] = load, screen
            self.sequence = Program(self.stages, thread_count)


class _ChunkRunner:
    """Runs chunks of samples, which are read in place, with a workspace for each thread."""

    def __init__(
        self, engine: InferenceEngine, batch_size: int, dtype: np.dtype[Any], thread_count: int
    ) -> None:
        self._batch_size = batch_size
        self._chunk_rows = round_up(engine.min_chunk_rows, batch_size) * thread_count
        batch_indices = make_batch_indices(np.arange(self._chunk_rows), batch_size)
        no_samples = np.empty((0, prod(engine.preprocessor.shape)), dtype)
        no_results = allocate_matrix(0, 0)
        self._placeholders = no_samples, no_results
        self._row_summaries = np.empty((2, self._chunk_rows), np.int64)
        class_indices, flags = self._row_summaries
        self._load_calls, self._store_calls, tasks = [], [], []
        for _ in range(thread_count):
            workspace = _Workspace(engine, batch_size)
            load = workspace.loader.make_load_call(no_samples, batch_indices, _ALL_ROWS)
            screen = screen_rows(STEP, workspace.loader.values, engine.safe_intervals, flags)
            store = store_rows(STEP, workspace.results, no_results)
            argmax = store_argmax(STEP, workspace.results, class_indices)
            self._load_calls.append(load)
            self._store_calls.append(store)
            tasks.append([load, screen, *workspace.forward_calls, store, argmax])
        self._loop = ParallelLoop(tasks)

    def _bind_arrays(self, samples: Array, results: FloatArray) -> None:
        rebind_argument(self._load_calls, _ARRAY_ARGUMENT, samples)
        rebind_argument(self._store_calls, _ARRAY_ARGUMENT, results)

    def run(self, samples: Array, results: FloatArray, row_summaries: IntArray) -> None:
        """Fill `results` and `row_summaries`. Python handles KeyboardInterrupt between chunks."""
        for start in range(0, len(samples), self._chunk_rows):
            rows = slice(start, start + self._chunk_rows)
            chunk = samples[rows]
            self._bind_arrays(chunk, results[rows])
            self._loop.run(-(-len(chunk) // self._batch_size))
            row_summaries[:, rows] = self._row_summaries[:, : len(chunk)]
        self._bind_arrays(*self._placeholders)  # A pooled runner must not keep these arrays alive.


def _compute_safe_intervals(preprocessor: Preprocessor) -> FloatArray:
    """Return `screen_rows` intervals that only samples in no need of conversion satisfy."""
    intervals = np.array([(-inf, inf)] * 3 + [(inf, inf)] * 2)
    if preprocessor.pixel_range:
        black, white = preprocessor.pixel_range
        intervals[:2] = _SAFE_MINIMA, _SAFE_MAXIMA
        if preprocessor.background == "dark":
            intervals[2, 1] = _MAX_SAFE_CORNER
        elif preprocessor.background == "light":
            intervals[2, 0] = 1 - _MAX_SAFE_CORNER
        if (black, white) == (0, 1):  # 0.01-1 is within those bounds, but shows in the minimum.
            intervals[3] = BOOK_INPUT_OFFSET + np.array([-2, 2]) * BOOK_OFFSET_TOLERANCE
        pixels = black + intervals * (white - black)
        intervals = (pixels - preprocessor.shift[0]) * preprocessor.scale[0]
        if preprocessor.is_inverted:  # The minimum and maximum swap roles.
            intervals = intervals[[1, 0, 2, 4, 3], ::-1]
    return np.ascontiguousarray(intervals, np.float32)


class InferenceEngine:
    """Runs a network forward. Thread-safe: each call takes a workspace from a pool.

    Parameters
    ----------
    layers, weights, preprocessor
        As in `Model`.
    normalize : bool
        Whether to return probabilities, or the last layer's outputs unchanged.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        weights: Mapping[str, FloatArray],
        preprocessor: Preprocessor,
        normalize: bool,
    ) -> None:
        output_layer = layers[-1]
        if not isinstance(output_layer, Dense):
            raise InknetError(
                f"Classifying needs a Dense output layer, got {output_layer}. Use predict_cells."
            )
        self.layers, self.weights, self.preprocessor = layers, dict(weights), preprocessor
        self.normalize, self.has_logits = normalize, output_layer.activation == "linear"
        self._class_count = output_layer.nodes
        if preprocessor.input_offset:
            # Folding the offset into the bias leaves blank pixels at zero, which kernels skip.
            bias = preprocessor.input_offset * weights["0.weights"].sum(axis=1, dtype=np.float64)
            self.weights["0.bias"] = (bias + weights.get("0.bias", 0)).astype(np.float32)
        self.packed_weights: dict[str, FloatArray] = {}
        sample_cost = count_multiplications(layers, preprocessor.shape) + _SAMPLE_OVERHEAD
        self._sample_cost = sample_cost
        self.min_chunk_rows = 1 + _CHUNK_MULTIPLICATIONS // sample_cost
        self._max_sample_threads = 1  # Only convolutions split a sample between threads.
        if not isinstance(layers[0], Dense):
            self._max_sample_threads = max(1, sample_cost // _MIN_THREAD_MULTIPLICATIONS)
        sample_floats = sum(map(prod, compute_shapes(layers, preprocessor.shape)))
        self._max_batch_size = max(1, _MAX_BATCH_FLOATS // sample_floats)
        self._batches: Sequence[tuple[int, int]] = _CONVOLUTION_BATCHES
        if isinstance(layers[0], Dense):
            is_large = weights["0.weights"].size >= _MIN_LARGE_BATCH_WEIGHTS
            self._batches = _LARGE_DENSE_BATCHES if is_large else _DENSE_BATCHES
        self.safe_intervals = _compute_safe_intervals(preprocessor)
        self.sample_pools: defaultdict[int, list[_SampleWorkspace]] = defaultdict(list)
        self._chunk_pools: defaultdict[tuple[int, np.dtype[Any], int], list[_ChunkRunner]]
        self._chunk_pools = defaultdict(list)

    def run(self, samples: Array, threads: int | None = None) -> InferenceResult:
        """Run the network on samples of shape (sample_count, feature_count).

        The kernels screen each sample's range as they load it. Only the samples that turn out
        to need a conversion of scale or polarity are converted and run again.
        """
        if len(samples) == 1:
            workspace = self._run_sample(samples, threads)
            result = workspace.results.copy()
            workspace.pool.append(workspace)
            return InferenceResult(result, result.argmax(1), False)
        is_probed = self.preprocessor.pixel_range and len(samples) >= _MIN_PROBED_ROWS
        if is_probed and not self.preprocessor.is_on_scale(*_compute_range(samples[0])):
            # The other samples probably need converting too, so a first pass would be wasted.
            results = np.empty((len(samples), self._class_count), np.float32)
            indices = np.arange(len(samples))
        else:
            results, row_summaries = self._run_batch(samples, threads)
            indices = row_summaries[1].nonzero()[0]
            if not len(indices):
                return InferenceResult(results, row_summaries[0], True)
        chunk_rows = 1 + _CONVERSION_VALUES // samples.shape[1]
        for chunk in split_into_chunks(slice(0, len(indices)), chunk_rows):
            rows = chunk if len(indices) == len(samples) else indices[chunk]
            results[rows] = self._run_batch(self._convert_pixels(samples, rows), threads)[0]
        return InferenceResult(results, results.argmax(1), False)

    def compute_activations(self, sample: Array) -> tuple[FloatArray, dict[int, FloatArray]]:
        """Return the inputs for a (1, feature_count) sample, and each layer's output by index."""
        workspace = self._run_sample(sample)
        inputs = workspace.loader.values[0] + self.preprocessor.input_offset
        outputs = {
            index: buffer.unpack(buffer.values)[0].copy()
            for index, buffer in workspace.activations.items()
        }
        workspace.pool.append(workspace)
        return inputs.reshape(self.preprocessor.shape), outputs

    def _convert_pixels(self, samples: Array, rows: slice | IntArray) -> Array:
        """Convert the `rows` that `screen_rows` flagged, or raise InknetError for their values."""
        if self.preprocessor.pixel_range is None:
            raise _make_nonfinite_error(samples)
        try:
            row_numbers = range(len(samples))[rows] if isinstance(rows, slice) else rows
            return self.preprocessor.convert_pixels(samples[rows], row_numbers)
        except InknetError:
            check_finite(samples)  # NaN is on no scale, and this names it as the cause.
            raise

    def _run_sample(self, sample: Array, threads: int | None = 1) -> _SampleWorkspace:
        """Return a workspace that holds the results. The caller puts it back in the pool."""
        thread_count = self._max_sample_threads
        if thread_count > 1:
            thread_count = min(thread_count, resolve_thread_count(threads))
        try:
            workspace = self.sample_pools[thread_count].pop()
        except IndexError:
            workspace = _SampleWorkspace(self, thread_count)
        workspace.sample[...] = sample
        workspace.sequence.run()
        if workspace.flags.item():
            workspace.sample[...] = self._convert_pixels(sample, slice(0, 1))
            workspace.sequence.run()
        return workspace

    def _choose_batch_size(self, sample_count: int) -> int:
        size = next(size for min_count, size in self._batches if sample_count >= min_count)
        return min(size, self._max_batch_size)

    def _choose_thread_count(self, sample_count: int, batch_size: int, threads: int | None) -> int:
        step_count = -(-sample_count // batch_size)
        useful = min(step_count, sample_count * self._sample_cost // _MIN_THREAD_MULTIPLICATIONS)
        if useful <= 1 and threads is None:  # Counting the cores takes a system call.
            return 1
        # Rounding up to a power of two bounds the number of pools.
        return min(resolve_thread_count(threads), 1 << max(0, useful - 1).bit_length())

    def _run_batch(self, samples: Array, threads: int | None) -> tuple[FloatArray, IntArray]:
        """Return the results, and two rows: each sample's argmax, and its `screen_rows` flag."""
        samples = to_kernel_rows(samples, self.preprocessor.needs_float64)
        results = np.empty((len(samples), self._class_count), np.float32)
        row_summaries = np.empty((2, len(samples)), np.int64)
        batch_size = self._choose_batch_size(len(samples))
        key = (
            batch_size,
            samples.dtype,
            self._choose_thread_count(len(samples), batch_size, threads),
        )
        try:
            runner = self._chunk_pools[key].pop()
        except IndexError:
            runner = _ChunkRunner(self, *key)
        runner.run(samples, results, row_summaries)
        self._chunk_pools[key].append(runner)
        return results, row_summaries


def _compute_range(values: Array) -> tuple[float, float]:
    return float(values.min()), float(values.max())


def _make_nonfinite_error(samples: Array) -> InknetError:
    check_finite(samples)
    return InknetError(
        f"The samples reach {abs(samples).max():g}, which overflows float32 once they are scaled; "
        "expected values like the training data's."
    )
