"""Fully convolutional networks: their output cells, and prediction on an image of any size."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import isqrt, prod
from threading import Lock
from typing import Any

import numpy as np

from inknet._utils.threads import resolve_thread_count
from inknet._utils.typing import Array, FloatArray, Shape
from inknet.errors import InknetError
from inknet.kernels.activations import compute_probabilities
from inknet.kernels.arrays import allocate_matrix, round_up
from inknet.kernels.jit.runtime import Task
from inknet.kernels.jit.scheduler import Program
from inknet.nn.graph import ActivationBuffer, GraphBuilder, Partition
from inknet.nn.layers import Footprint, Layer, add_layers, compute_shapes
from inknet.nn.model_state import ModelState

MAX_TILE_FLOATS = 12_000_000  # The activations of one tile.
_MAX_POOLED_WORKSPACES = 8  # Kept for reuse, within MAX_TILE_FLOATS in total.


@dataclass(frozen=True)
class CellGrid:
    """The output cells of a fully convolutional network for one image size.

    Attributes
    ----------
    shape : (rows, columns)
    stride : int
        Pixels from one cell to the next.
    offset : float
        Cell (row, column) is centred on pixel (offset + row * stride, offset + column * stride).
    receptive_field : int
        The side of the square of pixels that a cell depends on.
    """

    shape: tuple[int, int]
    stride: int
    offset: float
    receptive_field: int


@dataclass(frozen=True, eq=False)
class CellPrediction:
    """The outputs of a fully convolutional network for one image.

    Attributes
    ----------
    probabilities : ndarray of shape (rows, columns, class_count)
    values : ndarray of shape (rows, columns, value_count)
        The regression outputs.
    grid : CellGrid
    """

    probabilities: FloatArray
    values: FloatArray
    grid: CellGrid


def _compose_footprints(footprints: Sequence[Footprint]) -> Footprint:
    size, stride, padding = 1, 1, 0
    for footprint in footprints:
        size += (footprint.size - 1) * stride
        padding += footprint.padding * stride
        stride *= footprint.stride
    return Footprint(size, stride, padding)


def _list_footprints(layers: Sequence[Layer]) -> list[Footprint]:
    return [footprint for layer in layers for footprint in layer.list_footprints()]


def compute_cell_grid(layers: Sequence[Layer], image_shape: Shape) -> CellGrid:
    """Return the output cells of a fully convolutional network.

    Parameters
    ----------
    layers : sequence of Layer
        Conv with explicit padding, MaxPool, Residual and Dropout.
    image_shape : (height, width) or (height, width, channels)

    Returns
    -------
    CellGrid
        It has no rows or no columns if the image is too small for a layer.
    """
    footprints = _list_footprints(layers)

    def count_cells(length: int) -> int:
        for size, stride, padding in footprints:
            length = length and max(0, (length + 2 * padding - size) // stride + 1)
        return length

    size, stride, padding = _compose_footprints(footprints)
    shape = count_cells(image_shape[0]), count_cells(image_shape[1])
    return CellGrid(shape, stride, (size - 1) / 2 - padding, size)


@dataclass(frozen=True)
class _Span:
    """A tile's extent along one axis: its pixels, and the cells that it contributes."""

    pixels: slice
    image_cells: slice
    tile_cells: slice


def _split_axis(length: int, cell_count: int, max_length: int, field: Footprint) -> list[_Span]:
    """Cover an axis with overlapping spans of one length that start at multiples of the stride.

    A span contributes only the cells whose receptive field `field` it does not cut off.
    """
    size, stride, padding = field
    overlap = round_up(padding, stride) + round_up(max(0, size - padding - stride), stride)
    # At least half of a span is new, even if the receptive field is larger than `max_length`.
    max_step_cells = max(max_length - overlap, overlap, stride) // stride
    step_cells = max(0, length - overlap) // stride
    span_count = max(1, -(-step_cells // max_step_cells))
    last_start_cell = step_cells * (span_count - 1) // span_count
    span_length, spans, first_cell = length - last_start_cell * stride, [], 0
    for index in range(span_count):
        start_cell = last_start_cell * index // max(1, span_count - 1)
        stop_cell = start_cell + (span_length + padding - size) // stride + 1
        if index == span_count - 1:
            stop_cell = cell_count
        pixels = slice(start_cell * stride, start_cell * stride + span_length)
        tile_cells = slice(first_cell - start_cell, stop_cell - start_cell)
        spans.append(_Span(pixels, slice(first_cell, stop_cell), tile_cells))
        first_cell = stop_cell
    return spans


class _TileWorkspace:
    """The buffers and kernel calls for tiles of one shape, used by one caller at a time."""

    def __init__(
        self, model: ModelState, packed_weights: dict[str, FloatArray], shape: Shape, threads: int
    ) -> None:
        self.key = shape, threads
        graph = GraphBuilder(model.weights, 1, None, threads, packed_weights=packed_weights)
        inputs = ActivationBuffer(shape, allocate_matrix(1, prod(shape)))
        output = add_layers(graph, model.layers, inputs)[len(model.layers) - 1]
        class_count = len(model.classes)
        logits = output.view_pixels(output.values)[0, :, :class_count]
        probabilities = graph.allocate_activation((*output.shape[:2], class_count))

        def bind_softmax(partition: Partition) -> Task:
            cells = partition.select(len(logits))
            out = probabilities.view_pixels(probabilities.values)[0, cells]
            return [compute_probabilities(logits[cells], True, out)]

        graph.add_partitioned_calls(bind_softmax)
        self.program, self.float_count = Program(graph.stages, threads), graph.activation_floats
        self.inputs = inputs.unpack(inputs.values)[0]
        self.probabilities = probabilities.unpack(probabilities.values)[0]
        self.values = output.unpack(output.values)[0, ..., class_count:]


class CellEngine:
    """Runs a fully convolutional model in tiles. Thread-safe: each call takes its own workspace."""

    def __init__(self, model: ModelState) -> None:
        self._model, self._field = model, _compose_footprints(_list_footprints(model.layers))
        preprocessor, shapes = model.preprocessor, compute_shapes(model.layers, model.shape)
        if preprocessor.deskew or np.ptp(preprocessor.shift) or np.ptp(preprocessor.scale):
            raise InknetError(
                "predict_cells expects a model that scales all pixels alike and does not deskew."
            )
        self._channel_count, self._output_count = shapes[0][2], shapes[-1][2]
        self._packed_weights: dict[str, FloatArray] = {}
        self._pool = [_TileWorkspace(model, self._packed_weights, shapes[0], 1)]
        self._floats_per_pixel = self._pool[0].float_count / prod(shapes[0][:2]) + shapes[0][2]
        self._lock = Lock()

    def run(self, image: Any, threads: int | None = None) -> CellPrediction:
        """Return the outputs for an array of shape (height, width) or (height, width, channels)."""
        pixels, thread_count = self._check_image(image), resolve_thread_count(threads)
        grid = compute_cell_grid(self._model.layers, pixels.shape)
        class_count = len(self._model.classes)
        probabilities = np.empty((*grid.shape, class_count), np.float32)
        values = np.empty((*grid.shape, self._output_count - class_count), np.float32)
        if probabilities.size:
            row_spans, column_spans = self._split_image(pixels.shape, grid)
            tile_shape = row_spans[0].pixels.stop, column_spans[0].pixels.stop, pixels.shape[2]
            workspace = self._take_workspace(tile_shape, thread_count)
            for rows, columns in product(row_spans, column_spans):
                self._load_tile(pixels[rows.pixels, columns.pixels], workspace.inputs)
                workspace.program.run()
                target = rows.image_cells, columns.image_cells
                probabilities[target] = workspace.probabilities[rows.tile_cells, columns.tile_cells]
                values[target] = workspace.values[rows.tile_cells, columns.tile_cells]
            self._return_workspace(workspace)
        return CellPrediction(probabilities, values, grid)

    def _check_image(self, image: Any) -> Array:
        array = np.asarray(image)
        pixels = array[..., None] if array.ndim == 2 else array
        if pixels.shape[2:] != (self._channel_count,) or pixels.dtype.kind not in "biuf":
            raise InknetError(
                f"image has shape {array.shape} and dtype {array.dtype}; expected numbers of shape "
                f"(height, width{'' if self._channel_count == 1 else f', {self._channel_count}'})."
            )
        return pixels

    def _split_image(self, shape: Shape, grid: CellGrid) -> tuple[list[_Span], list[_Span]]:
        max_pixels = int(MAX_TILE_FLOATS / self._floats_per_pixel)
        max_height = max(isqrt(max_pixels), max_pixels // shape[1])
        row_spans = _split_axis(shape[0], grid.shape[0], max_height, self._field)
        max_width = max_pixels // row_spans[0].pixels.stop
        return row_spans, _split_axis(shape[1], grid.shape[1], max_width, self._field)

    def _load_tile(self, pixels: Array, out: FloatArray) -> None:
        preprocessor = self._model.preprocessor
        with np.errstate(over="ignore"):
            np.subtract(pixels, np.float32(preprocessor.shift[0]), out=out)
            out *= preprocessor.scale[0]
        if pixels.dtype.kind == "f" and not np.isfinite(out).all():
            value = pixels[~np.isfinite(out)][0]
            raise InknetError(f"image holds {value}; expected finite float32 pixels.")

    def _take_workspace(self, shape: Shape, threads: int) -> _TileWorkspace:
        with self._lock:
            for workspace in self._pool:
                if workspace.key == (shape, threads):
                    self._pool.remove(workspace)
                    return workspace
        return _TileWorkspace(self._model, self._packed_weights, shape, threads)

    def _return_workspace(self, workspace: _TileWorkspace) -> None:
        """Put `workspace` in the pool, and evict the least recently used ones."""
        with self._lock:
            self._pool = [*self._pool[1 - _MAX_POOLED_WORKSPACES :], workspace]
            while self._pool[1:] and sum(item.float_count for item in self._pool) > MAX_TILE_FLOATS:
                del self._pool[0]
