"""A trained network with its preprocessing and class labels."""

from dataclasses import replace
from functools import cached_property
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from inknet._utils.files import FilePath, write_atomically
from inknet._utils.formatting import format_size
from inknet._utils.typing import Array, FloatArray, IntArray
from inknet.data.arrays import to_numeric_array
from inknet.data.dataset import Dataset
from inknet.data.sparse import is_sparse
from inknet.errors import InknetError
from inknet.kernels.arrays import split_into_chunks
from inknet.nn import inputs
from inknet.nn.cells import CellEngine, CellPrediction
from inknet.nn.inference import InferenceEngine, InferenceResult
from inknet.nn.layers import Dense, Layer
from inknet.nn.metrics import Score
from inknet.nn.model_state import ModelState
from inknet.nn.preprocessing import check_finite
from inknet.nn.serialization import read_model_file, serialize_model
from inknet.nn.table_inference import TableEngine

if TYPE_CHECKING:
    from inknet.imaging.io import ImageSource

READER_PATH = Path(__file__).parents[1] / "reading" / "reader.safetensors"
_DENSIFIED_VALUES = 1 << 22  # Of a sparse matrix at a time.

type _Engine = InferenceEngine | TableEngine


class Model(ModelState):
    """A trained classifier, from `train` or `load_model`. It is immutable and thread-safe.

    `ModelState` documents the attributes. Wherever a method takes `samples`, they may be an array
    of flat or shaped samples, one sample, a data frame, a Dataset, a (samples, labels) tuple, a
    PIL image, or the path of a data file, an image or a directory.
    """

    def __repr__(self) -> str:
        return f"<Model {self.outline}>"

    @property
    def outline(self) -> str:
        """The layer sizes, such as "784-200-10" or "28×28-conv16-pool-128-10"."""
        input_shape = self.input_shape
        if isinstance(self.layers[0], Dense):
            input_shape = (prod(input_shape),)
        return "-".join([format_size(input_shape), *(layer.label for layer in self.layers)])

    def predict(self, samples: Any, threads: int | None = None) -> Any:
        """Return the most probable class of each sample.

        Parameters
        ----------
        samples : any source
        threads : int, optional
            The maximum number of threads.

        Returns
        -------
        array of shape (sample_count,), or one label for one unbatched sample or image
        """
        rows, is_single = inputs.load_rows(self, samples)
        indices = self._run_engine(self._probability_engine, rows, threads).class_indices
        return self.classes[indices[0] if is_single else indices]

    def probabilities(self, samples: Any, threads: int | None = None) -> FloatArray:
        """Return each class's probability. The parameters are those of `predict`.

        Returns
        -------
        array of shape (sample_count, class_count), or (class_count,) for one unbatched sample
        """
        rows, is_single = inputs.load_rows(self, samples)
        results = self._run_engine(self._probability_engine, rows, threads).values
        return results[0] if is_single else results

    def outputs(self, samples: Any, threads: int | None = None) -> FloatArray:
        """Return the last layer's values, logits or sigmoids, shaped as by `probabilities`."""
        rows, is_single = inputs.load_rows(self, samples)
        results = self._run_engine(self._output_engine, rows, threads).values
        return results[0] if is_single else results

    def predict_cells(self, image: Any, threads: int | None = None) -> CellPrediction:
        """Run a model from `train_cells` on one image of any size, in tiles of bounded memory.

        Parameters
        ----------
        image : array of shape (height, width) or (height, width, channels)
            With the channels and the pixel scale of the training images.
        threads : int, optional

        Returns
        -------
        CellPrediction
        """
        return self._cell_engine.run(image, threads)

    def score(self, data: Any, labels: Any = None, threads: int | None = None) -> Score:
        """Return the accuracy on labelled data.

        Parameters
        ----------
        data : any labelled source, or samples if `labels` is given
        labels : array-like of shape (sample_count,), or one-hot rows, optional
        threads : int, optional

        Returns
        -------
        Score
        """
        rows, y_true = inputs.load_labelled_rows(self, data if labels is None else (data, labels))
        probabilities = self._run_engine(self._probability_engine, rows, threads).values
        return Score.from_probabilities(self.classes, y_true, probabilities)

    def activity(self, sample: Any) -> tuple[FloatArray, dict[int, FloatArray]]:
        """Return the activations for one sample.

        Returns
        -------
        inputs : array of shape `input_shape`
            The sample after preprocessing.
        outputs : dict
            Each layer's output by its index. A convolution that is followed by pooling appears
            only as the pooling's output.
        """
        rows, _ = inputs.load_rows(self, sample)
        if rows.shape[0] != 1:
            raise InknetError(f"activity takes one sample, got {rows.shape[0]:,}.")
        return self._output_engine.compute_activations(self.preprocessor.fill_missing(rows))

    def load_data(self, source: Any, **options: Any) -> Dataset:
        """Load `source` as this model reads it: its shape, column order and image format.

        Parameters
        ----------
        source : anything that `inknet.load_data` takes
        **options
            Those of `inknet.load_data`. `split` defaults to "test".

        Returns
        -------
        Dataset
            With pixel values as the source stores them. Each is converted when it is predicted.
        """
        return inputs.load_dataset(self, source, **options)

    def load_splits(self, source: Any, **options: Any) -> tuple[Dataset, Dataset | None]:
        """Load as `load_data` does, with the options and result of `inknet.load_splits`."""
        return inputs.load_dataset_splits(self, source, **options)

    def load_samples(self, samples: Any) -> Array:
        """Return (sample_count, feature_count) rows on the training data's scale and polarity."""
        rows, _ = inputs.load_rows(self, samples)
        if self.preprocessor.encoding:
            check_finite(rows, allow_nan=True)
            return rows
        rows = self.preprocessor.fill_missing(to_numeric_array(rows, "the samples"))
        check_finite(rows)
        rows = self.preprocessor.convert_pixels(rows)
        inputs.check_image_statistics(self, rows, needs_conversion=False)
        return rows

    def load_image(self, source: ImageSource, as_is: bool = False) -> tuple[Array, bool]:
        """Load one image as `predict` does.

        Parameters
        ----------
        source : path or PIL image
        as_is : bool
            If true, only resize it.

        Returns
        -------
        pixels : uint8 array of shape `shape`
        is_normalized : bool
            Whether it was cropped, centred and made light on dark, as MNIST's digits are.
        """
        return inputs.load_image(self, source, as_is)

    def encode_labels(self, data: Dataset) -> IntArray:
        """Return each of `data`'s labels as an index into `classes`, of shape (sample_count,)."""
        return inputs.encode_labels(self.classes, data)

    def save(self, path: FilePath) -> None:
        """Write the model to the safetensors file `path`, atomically."""
        with write_atomically(path) as file:
            file.write(serialize_model(self))

    def export(self, path: FilePath) -> None:
        """Write the model to the ONNX file `path`, atomically."""
        with write_atomically(path) as file:
            file.write(self.to_onnx())

    def to_onnx(self) -> bytes:
        """Return the contents of the ONNX file that `export` writes."""
        from inknet.nn.onnx_export import serialize_onnx

        metadata = {
            "classes": self.classes.tolist(),
            "pixel_range": self.preprocessor.pixel_range,
            "columns": self.columns,
        }
        return serialize_onnx(
            *self._apply_temperature(), self.preprocessor, metadata, len(self.classes)
        )

    def _apply_temperature(self) -> tuple[tuple[Layer, ...], dict[str, FloatArray]]:
        """Return the layers and weights whose normalized outputs are the probabilities."""
        weights, output_layer = dict(self.weights), self.layers[-1]
        if self.temperature is None or not isinstance(output_layer, Dense):
            return self.layers, weights
        for name in weights:
            if name.startswith(f"{len(self.layers) - 1}."):
                weights[name] = weights[name] / float(self.temperature)
        return (*self.layers[:-1], replace(output_layer, activation="linear")), weights

    @cached_property
    def _probability_engine(self) -> _Engine:
        engine_class = TableEngine if self.preprocessor.encoding else InferenceEngine
        return engine_class(*self._apply_temperature(), self.preprocessor, normalize=True)

    @cached_property
    def _output_engine(self) -> _Engine:
        engine_class = TableEngine if self.preprocessor.encoding else InferenceEngine
        return engine_class(self.layers, self.weights, self.preprocessor, normalize=False)

    @cached_property
    def _cell_engine(self) -> CellEngine:
        return CellEngine(self)

    def _run_engine(self, engine: _Engine, rows: Any, threads: int | None) -> InferenceResult:
        if is_sparse(rows) and not self.preprocessor.encoding:
            row_count, feature_count = rows.shape
            chunks = split_into_chunks(slice(0, row_count), 1 + _DENSIFIED_VALUES // feature_count)
            values = np.concatenate(
                [
                    self._run_engine(engine, rows[chunk].toarray(), threads).values
                    for chunk in chunks
                ]
            )
            return InferenceResult(values, values.argmax(1), False)
        try:
            result = engine.run(rows, threads)
        except InknetError:  # Missing cells are rare here, so they are not searched for first.
            if (filled_rows := self.preprocessor.fill_missing(rows)) is rows:
                raise
            result = engine.run(filled_rows, threads)
        inputs.check_image_statistics(self, rows, needs_conversion=not result.is_unconverted)
        return result


def load_model(path: FilePath) -> Model:
    """Load a model file.

    Parameters
    ----------
    path : path
        Or "reader", for the bundled handwriting model.

    Returns
    -------
    Model
    """
    return read_model_file(READER_PATH if path == "reader" else path, Model)
