"""The book's initial weights, and the untrained model of a recipe."""

from collections.abc import Sequence
from math import prod

import numpy as np

from inknet._utils.typing import Array, FloatArray, IntArray
from inknet.data.dataset import Dataset
from inknet.data.sparse import is_sparse
from inknet.errors import InknetError
from inknet.imaging.pixel_scale import BOOK_INPUT_OFFSET
from inknet.nn.encoding import MAX_VOCABULARY, fit_encoding, fit_sparse_encoding
from inknet.nn.layers import Layer, compute_weight_shapes, initialize_weights
from inknet.nn.model import Model
from inknet.nn.preprocessing import Preprocessor, check_finite
from inknet.nn.sparse import check_first_layer
from inknet.training.members import initialize_table_weights, widen_layers
from inknet.training.recipes import Recipe

MAX_CLASSES = 10_000
# A table of at least this many samples, with over this many classes per sample, has no classes.
_ID_CHECK_MIN_SAMPLES, _MAX_CLASSES_PER_SAMPLE = 50, 0.9
_BOOK_UNIFORM_LIMIT = 0.5
_MAX_BOOK_VOCABULARY = 100  # The book's step visits every input.


def initialize_book_weights(
    layers: Sequence[Layer], input_count: int, init: str, seed: int
) -> dict[str, FloatArray]:
    """Draw the weights of a book network. Biases start at zero.

    Parameters
    ----------
    layers : sequence of Dense
        All layers, the output layer last.
    input_count : int
        The number of input nodes.
    init : {"fan_in", "fan_out", "uniform"}
        Normal with a standard deviation of 1/√fan_in or 1/√fan_out, or uniform in ±0.5.
    seed : int

    Returns
    -------
    dict of str to ndarray
        Keyed as in `Model.weights`. A matrix has shape (fan_out, fan_in).
    """
    rng, weights = np.random.default_rng(seed), {}
    for name, size in compute_weight_shapes(layers, (input_count,)).items():
        if name.endswith("bias"):
            values = np.zeros(size)
        elif init == "uniform":
            values = rng.uniform(-_BOOK_UNIFORM_LIMIT, _BOOK_UNIFORM_LIMIT, size)
        else:
            fan_out, fan_in = size
            values = rng.normal(0, (fan_in if init == "fan_in" else fan_out) ** -0.5, size)
        weights[name] = values.astype(np.float32)
    return weights


def initialize_model(
    data: Dataset,
    recipe: Recipe,
    seed: int = 0,
    rows: IntArray | None = None,
    classes: Array | None = None,
    detect_scale: bool = True,
) -> Model:
    """Create the untrained model that `recipe` defines for `data`.

    Parameters
    ----------
    data : Dataset
        Labelled training data.
    recipe : Recipe
    seed : int
        The seed of the initial weights.
    rows : ndarray of shape (row_count,), optional
        The indices of the samples that the preprocessing is fitted to. Defaults to all.
    classes : ndarray of shape (class_count,), optional
        Defaults to `data.classes`.
    detect_scale : bool
        Whether to detect the pixel scale and polarity of images, as in `Preprocessor.fit`.

    Returns
    -------
    Model
    """
    rows = np.arange(len(data)) if rows is None else rows
    classes = data.classes if classes is None else classes
    _check_classes(data, len(classes))
    layers = (*recipe.layers, recipe.make_output_layer(len(classes)))
    preprocessor = _fit_preprocessor(data, recipe, rows, detect_scale)
    if recipe.is_book:
        weights = initialize_book_weights(layers, prod(preprocessor.input_shape), recipe.init, seed)
    elif preprocessor.encoding:
        check_first_layer(layers)
        row_size = max(1, data.samples.size / len(data))  # A sparse matrix counts its nonzeros.
        encoding = preprocessor.encoding
        weights = initialize_table_weights(layers, recipe.members, encoding, row_size, seed)
        layers = *widen_layers(recipe.layers, recipe.members), layers[-1]
    else:
        weights = initialize_weights(layers, data.shape, seed)
    return Model(
        layers,
        weights,
        preprocessor,
        classes,
        columns=data.columns,
        glyphs=data.glyphs,
        label_column=data.label_column,
    )


def _fit_preprocessor(
    data: Dataset, recipe: Recipe, rows: IntArray, detect_scale: bool
) -> Preprocessor:
    """Fit a table encoding if the recipe or the data needs one, and otherwise only a scaling."""
    samples = data.samples
    if is_sparse(samples):
        encoding, shift, scale = fit_sparse_encoding(samples[rows])
    elif not data.is_images and (recipe.is_ensemble or data.categories or np.isnan(samples.min())):
        check_finite(samples, allow_nan=True)
        limit = _MAX_BOOK_VOCABULARY if recipe.is_book else MAX_VOCABULARY
        encoding, shift, scale = fit_encoding(
            samples, rows, data.categories, recipe.is_ensemble, limit
        )
    else:
        offset = BOOK_INPUT_OFFSET if recipe.is_book else 0.0
        return Preprocessor.fit(samples, rows, data.shape, offset, recipe.straighten, detect_scale)
    return Preprocessor(data.shape, shift, scale, encoding=encoding)


def _check_classes(data: Dataset, class_count: int) -> None:
    advice = "Select the label column with `label` (--label)."
    if not 2 <= class_count <= MAX_CLASSES:
        raise InknetError(
            f"Expected from 2 to {MAX_CLASSES:,} classes, got {class_count:,} in {data.name}. "
            f"{advice}"
        )
    if (
        not data.is_images
        and len(data) >= _ID_CHECK_MIN_SAMPLES
        and len(data.classes) > _MAX_CLASSES_PER_SAMPLE * len(data)
    ):
        raise InknetError(
            f"{data.name} has {len(data.classes):,} distinct labels in {len(data):,} samples "
            f"(over {_MAX_CLASSES_PER_SAMPLE:.0%}); expected class labels, not continuous values "
            f"or IDs. {advice}"
        )
