"""The forward pass of a network on an encoded table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from inknet._utils.threads import resolve_thread_count
from inknet._utils.typing import FloatArray, IntArray
from inknet.data.sparse import is_sparse
from inknet.kernels.activations import compute_probabilities
from inknet.kernels.arrays import allocate_matrix, split_evenly, split_into_chunks
from inknet.kernels.jit.runtime import STEP, CallSequence, Task, repeat_calls
from inknet.kernels.jit.scheduler import Program
from inknet.kernels.transforms import store_rows
from inknet.nn.batches import make_batch_indices
from inknet.nn.graph import GraphBuilder
from inknet.nn.inference import InferenceResult
from inknet.nn.layers import Layer
from inknet.nn.preprocessing import Preprocessor, check_finite, to_kernel_rows
from inknet.nn.sparse import SparseRows, add_sparse_network

_BATCH_SIZE = 48
_MIN_THREAD_ROWS = 10 * _BATCH_SIZE
_MAX_CHUNK_ROWS, _CHUNK_VALUES = 1 << 15, 1 << 20  # They bound memory and the delay of Ctrl-C.


class ForwardPass:
    """The kernel calls that run a network on `rows[batch_indices[step]]`.

    Parameters
    ----------
    layers, weights : as in `Model`
    packed_weights : as in `GraphBuilder`
    rows : SparseRows
    batch_indices : integer array of shape (step_count, batch_size)
    normalize : whether `results` are probabilities, or the last layer's outputs

    Attributes
    ----------
    calls : Task
    activations : each layer's ActivationBuffer by its index
    results : array of shape (batch_size, class_count)
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        weights: Mapping[str, FloatArray],
        packed_weights: dict[str, FloatArray],
        rows: SparseRows,
        batch_indices: IntArray,
        normalize: bool = False,
    ) -> None:
        graph = GraphBuilder(weights, batch_indices.shape[1], packed_weights=packed_weights)
        self.activations = add_sparse_network(graph, layers, rows, batch_indices)
        self.calls, outputs = graph.get_forward_calls(), self.activations[len(layers) - 1].values
        self.results = allocate_matrix(*outputs.shape) if normalize else outputs
        self._step_count = len(batch_indices)
        if normalize:
            are_logits = getattr(layers[-1], "activation", None) == "linear"
            self.calls.append(compute_probabilities(outputs, are_logits, self.results))

    def bind_all_steps(self, out: FloatArray) -> Task:
        """Return the calls that run every step and write the results to consecutive rows."""
        return [repeat_calls([*self.calls, store_rows(STEP, self.results, out)], self._step_count)]


class _TableSampleWorkspace:
    """The bound calls for one sample, used by one thread at a time."""

    def __init__(self, engine: TableEngine) -> None:
        preprocessor, encoding = engine.preprocessor, engine.preprocessor.encoding
        assert encoding is not None
        self.sample, self.rows = np.zeros((1, *preprocessor.shape)), encoding.allocate_rows(1)
        self.forward = engine.make_forward_pass(self.rows, np.zeros((1, 1), np.int64))
        encode = encoding.bind_encoding(
            self.sample, preprocessor.shift, preprocessor.scale, self.rows
        )
        self.sequence = CallSequence([encode, *self.forward.calls])


class TableEngine:
    """An `InferenceEngine` for a preprocessor that has an encoding. It is thread-safe."""

    def __init__(
        self,
        layers: Sequence[Layer],
        weights: Mapping[str, FloatArray],
        preprocessor: Preprocessor,
        normalize: bool,
    ) -> None:
        self.preprocessor, self._normalize = preprocessor, normalize
        self._layers, self._weights = layers, weights
        self._class_count = len(weights[f"{len(layers) - 1}.weights"])
        self._packed_weights: dict[str, FloatArray] = {}
        self._sample_pool: list[_TableSampleWorkspace] = []

    def make_forward_pass(self, rows: SparseRows, batch_indices: IntArray) -> ForwardPass:
        """Bind this engine's network to `rows[batch_indices[step]]`."""
        network = self._layers, self._weights, self._packed_weights
        return ForwardPass(*network, rows, batch_indices, self._normalize)

    def run(self, samples: Any, threads: int | None = None) -> InferenceResult:
        """Run the network on an array or a CSR matrix of shape (sample_count, column_count)."""
        row_count, column_count = samples.shape
        if row_count == 1 and not is_sparse(samples):
            workspace = self._run_sample(samples)
            result = workspace.forward.results.copy()
            self._sample_pool.append(workspace)
            return InferenceResult(result, result.argmax(1), True)
        check_finite(samples, allow_nan=True)
        results = np.empty((row_count, self._class_count), np.float32)
        chunk_rows = _MAX_CHUNK_ROWS
        if not (is_sparse(samples) and self.preprocessor.keeps_zeros):
            chunk_rows = min(chunk_rows, 1 + _CHUNK_VALUES // column_count)
        for chunk in split_into_chunks(slice(0, row_count), chunk_rows):
            rows = self.preprocessor.encode_samples(to_kernel_rows(samples[chunk], True))
            self._run_rows(rows, results[chunk], resolve_thread_count(threads))
        return InferenceResult(results, results.argmax(1), True)

    def compute_activations(self, sample: Any) -> tuple[FloatArray, dict[int, FloatArray]]:
        """Return the inputs for a (1, column_count) sample, and each layer's output by index."""
        workspace = self._run_sample(sample.toarray() if is_sparse(sample) else sample)
        activations = workspace.forward.activations
        outputs = {index: buffer.values[0].copy() for index, buffer in activations.items()}
        inputs = workspace.rows.densify_row(0)
        self._sample_pool.append(workspace)
        return inputs, outputs

    def _run_sample(self, sample: Any) -> _TableSampleWorkspace:
        """Return a workspace that holds the results. The caller puts it back in the pool."""
        try:
            workspace = self._sample_pool.pop()
        except IndexError:
            workspace = _TableSampleWorkspace(self)
        workspace.sample[...] = sample
        check_finite(workspace.sample, allow_nan=True)
        workspace.sequence.run()
        return workspace

    def _run_rows(self, rows: SparseRows, out: FloatArray, threads: int) -> None:
        task_count = max(1, min(threads, len(rows) // _MIN_THREAD_ROWS))
        tasks = []
        for shard in split_evenly(len(rows), task_count, _BATCH_SIZE):
            indices = np.arange(shard.start, shard.stop)
            batch_indices = make_batch_indices(indices, min(_BATCH_SIZE, len(indices)))
            tasks.append(self.make_forward_pass(rows, batch_indices).bind_all_steps(out[shard]))
        Program([tasks], threads).run()
