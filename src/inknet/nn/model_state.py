"""The validated, immutable contents of a trained model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from types import MappingProxyType
from typing import Any, TypedDict

import numpy as np

from inknet._utils.typing import Array, FloatArray, Shape
from inknet.data.dataset import Categories
from inknet.errors import InknetError, check_number
from inknet.nn.layers import Conv, Dense, Layer, compute_shapes, compute_weight_shapes
from inknet.nn.metrics import Metrics
from inknet.nn.preprocessing import Preprocessor, copy_read_only
from inknet.nn.sparse import check_first_layer

_MIN_TEMPERATURE = 1e-6
_DIGIT_LABELS = frozenset("0123456789")


class ModelSettings(TypedDict, total=False):
    """How a model was trained. The keys are stored in model files."""

    # The recipe's fields.
    name: str
    layers: list[dict[str, Any]]
    rate: float
    epochs: int
    optimiser: str
    rule: str | None
    init: str
    batch: int
    schedule: str
    least_steps: int
    weight_decay: float
    momentum: float
    smoothing: float
    class_weights: Any
    straighten: bool
    distortion: dict[str, Any] | None
    fade: float
    patience: int | None
    calibrate: bool
    members: int
    # The training run.
    seed: int
    samples: int  # The number of training rows.
    shuffled: bool  # Whether rows that were grouped by class were shuffled.
    stopped: str | None  # Why training ended before its last epoch.
    best_epoch: int | None
    validation_score: float | None
    validation_metrics: Metrics | None
    calibration: dict[str, Any] | None  # A record only: it is folded into the output layer.
    # The training images.
    bright_share: float  # The fraction of pixels in the upper half of their scale.
    light_background: bool
    rejects: bool  # Whether the logits are relative to an implicit "not a digit" class.


@dataclass(frozen=True)
class Epoch:
    """The results of one training epoch.

    Attributes
    ----------
    loss : float
        Mean per sample: the summed squared error for the book's rule, otherwise cross-entropy.
    validation, validation_loss : float or None
        The accuracy and the loss on the validation split.
    seconds : float
        Training time, which model files do not store.
    """

    loss: float
    validation: float | None = None
    seconds: float = field(default=0.0, compare=False)
    validation_loss: float | None = None

    def to_json(self) -> dict[str, float | None]:
        """Return the epoch's entry in a model file."""
        return {
            "loss": self.loss,
            "validation": self.validation,
            "validation_loss": self.validation_loss,
        }


@dataclass(frozen=True, eq=False, repr=False)
class ModelState:
    """The fields of a `Model`. Kernels check nothing, so every shape is validated here.

    Attributes
    ----------
    layers : tuple of Layer
        With the output layer last.
    weights : read-only mapping of read-only float32 arrays
        Copies of the given arrays, by names such as "0.weights" and "0.bias".
    preprocessor : Preprocessor
    classes : array of shape (class_count,)
        In the order of the outputs.
    settings : ModelSettings
    history : tuple of Epoch
    columns : tuple of str, or None
        The feature names, if the training data had any.
    glyphs : bool
        Whether every image file is normalized to MNIST's format first.
    label_column : str or None
        The header of the training table's label column.
    temperature : float or None
        If set, probabilities are softmax(preactivations / temperature), in place of the
        normalized outputs of a sigmoid output layer.
    """

    layers: tuple[Layer, ...]
    weights: Mapping[str, FloatArray]
    preprocessor: Preprocessor
    classes: Array
    settings: ModelSettings = field(default_factory=ModelSettings)
    history: tuple[Epoch, ...] = ()
    columns: tuple[str, ...] | None = None
    glyphs: bool = False
    label_column: str | None = None
    temperature: float | None = None

    def __post_init__(self) -> None:
        weights = {name: copy_read_only(array, np.float32) for name, array in self.weights.items()}
        classes = np.asarray(self.classes)
        classes = copy_read_only(classes.tolist() if classes.dtype == object else classes)
        object.__setattr__(self, "weights", MappingProxyType(weights))
        object.__setattr__(self, "classes", classes)
        self._validate_network()
        if self.columns is not None and len(self.columns) != len(self.preprocessor.shift):
            raise InknetError(
                f"columns has {len(self.columns):,} names; expected "
                f"{len(self.preprocessor.shift):,}, one for each feature."
            )
        if not isinstance(self.label_column, str | None):
            raise InknetError(f"label_column must be a string or None, got {self.label_column!r}.")
        if self.temperature is not None:
            check_number("temperature", self.temperature, minimum=_MIN_TEMPERATURE)

    def _validate_network(self) -> None:
        if not self.layers or not isinstance(self.layers[-1], Dense | Conv):
            raise InknetError(f"layers must end with a Dense or Conv layer, got {self.layers}.")
        expected = compute_weight_shapes(self.layers, self.input_shape)
        for name in sorted(expected.keys() | self.weights.keys()):
            actual = self.weights[name].shape if name in self.weights else None
            if actual != expected.get(name):
                raise InknetError(
                    f"weights[{name!r}] has shape {actual}; expected {expected.get(name)}."
                )
        output_count = compute_shapes(self.layers, self.input_shape)[-1][-1]
        if isinstance(self.layers[-1], Conv):  # Its remaining channels are regression outputs.
            output_count = min(output_count, max(1, self.classes.size))
        if self.classes.shape != (output_count,) or self.classes.dtype.kind not in "biufU":
            raise InknetError(
                f"classes has shape {self.classes.shape} and dtype {self.classes.dtype}; expected "
                f"{output_count} numbers or strings, one for each output."
            )
        if self.preprocessor.encoding:
            check_first_layer(self.layers)
        if self.preprocessor.input_offset and not isinstance(self.layers[0], Dense):
            raise InknetError(f"input_offset needs a Dense first layer, got {self.layers[0]}.")

    def __reduce__(self) -> tuple[Any, ...]:
        values = {item.name: getattr(self, item.name) for item in fields(self)}
        return type(self), tuple((values | {"weights": dict(self.weights)}).values())

    @property
    def shape(self) -> Shape:
        """The shape of one sample."""
        return self.preprocessor.shape

    @property
    def input_shape(self) -> Shape:
        """The shape of the first layer's input, which differs from `shape` for an encoded table."""
        return self.preprocessor.input_shape

    @property
    def categories(self) -> Categories | None:
        """Each column's vocabulary (None if numeric), or None if all are numeric."""
        return self.preprocessor.encoding.categories if self.preprocessor.encoding else None


def has_digit_labels(classes: Array) -> bool:
    """Return True if every class is one of the digits 0 to 9, as a number or as text."""
    return _DIGIT_LABELS.issuperset(map(str, classes.tolist()))
