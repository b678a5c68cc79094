"""The class of *Make Your Own Neural Network*, with the book's names and arithmetic."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NoReturn, Self, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from inknet._utils.files import FilePath
from inknet._utils.threads import resolve_thread_count
from inknet._utils.typing import Array, FloatArray
from inknet.data.arrays import to_numeric_array
from inknet.data.pixels import MNIST_SHAPE
from inknet.errors import (
    DivergedError,
    InknetError,
    check_boolean,
    check_choice,
    check_integer,
    check_seed,
)
from inknet.imaging.pixel_scale import BOOK_INPUT_OFFSET, MAX_UNDERSHOOT
from inknet.kernels import online_sgd
from inknet.kernels.arrays import allocate_matrix, copy_to_matrix
from inknet.kernels.jit.runtime import CallSequence
from inknet.nn.layers import Dense, Layer
from inknet.nn.model import Model, load_model
from inknet.nn.model_state import ModelSettings
from inknet.nn.preprocessing import Preprocessor, to_kernel_rows
from inknet.training.initialization import initialize_book_weights
from inknet.training.online import TARGET_HIGH, TARGET_LOW, OnlineState, OnlineTrainer
from inknet.training.recipes import BOOK_ACTIVATIONS, RECIPES, Recipe, parse_hidden_sizes
from inknet.training.trainer import run_epochs

type Column = NDArray[np.float64]

_MIN_EPOCH_ROWS = 20_000  # Shorter epochs are concatenated, to amortize Python's cost per epoch.
_OFFSET_PROBE_ROWS = 16
_MAX_INPUT_OFFSET = 1.0  # Subtracting a larger one would cancel significant digits.
_ACTIVATION_IS_READ_ONLY = (
    "activation_function cannot be replaced, because the update needs its derivative. Pass "
    'activation="tanh" or "relu", or edit examples/numpy_network.py.'
)
# Attributes that hold kernel calls, their buffers or a lock, and are rebuilt after unpickling.
_BOUND_ATTRIBUTES = frozenset(
    ["_state", "_inputs", "_outputs", "_targets", "_status", "_lock", "_query_call", "_train_calls"]
)


def sigmoid(x: ArrayLike) -> Any:
    """Return the logistic function of `x`, without overflow."""
    return np.exp(-np.logaddexp(0, np.negative(x)))


def logit(y: ArrayLike) -> Any:
    """Return the inverse of `sigmoid`."""
    return np.log(y) - np.log1p(np.negative(y))


# Each activation, its inverse, and the range to which `backquery` rescales its outputs.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any], tuple[float, float]]] = {
    "sigmoid": (sigmoid, logit, (TARGET_LOW, TARGET_HIGH)),
    "tanh": (np.tanh, np.arctanh, (-0.98, 0.98)),
    "relu": (partial(np.maximum, 0.0), np.asarray, (-1.0, 1.0)),
}


class ParameterList(list[FloatArray]):
    """A network's live matrices or biases. Assigning an item gives the network a copy of it."""

    def __init__(
        self, name: str, arrays: Iterable[FloatArray], assign: Callable[[int, Array], FloatArray]
    ) -> None:
        super().__init__(arrays)
        self._name, self._assign = name, assign

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def __setitem__(self, index: Any, values: Any) -> None:
        requested = list(self)
        requested[index] = values
        if len(requested) != len(self):
            raise InknetError(f"{self._name} must have {len(self)} arrays, got {len(requested)}.")
        # Validate and copy everything first, since the new arrays may be views of the current ones.
        changes = {
            position: self._validate_item(position, array)
            for position, array in enumerate(requested)
            if array is not self[position]  # `+=` assigns the same array.
        }
        for position, array in changes.items():
            super().__setitem__(position, self._assign(position, array))

    def _validate_item(self, index: int, values: ArrayLike) -> Array:
        name, shape = f"{self._name}[{index}]", self[index].shape
        array = to_numeric_array(values, name)
        if array.shape != shape:
            raise InknetError(
                f"{name} must have shape {shape} (receiving nodes first), got {array.shape}."
            )
        return array.copy()


class NeuralNetwork:
    """A fully connected network that is updated after every sample. It is thread-safe.

    Parameters
    ----------
    inputnodes : int
    hiddennodes : int or list of int
        The size of the hidden layer, or of each one. An empty list means no hidden layer.
    outputnodes : int
    learningrate : float
    seed : int, optional
        The seed of the initial weights. By default it is drawn from `np.random`.
    init : {"fan_in", "fan_out", "uniform"}
        The distribution of the initial weights.
    rule : {"book", "gradient"}, optional
        "gradient" is true backpropagation. The default is "book" for at most one hidden layer of
        sigmoids, and otherwise "gradient".
    bias : bool
        Whether every node has a bias, initially zero.
    activation : {"sigmoid", "tanh", "relu"}
        Of the hidden layers. The output layer always has sigmoids.
    """

    def __init__(
        self,
        inputnodes: int,
        hiddennodes: int | Sequence[int],
        outputnodes: int,
        learningrate: float,
        *,
        seed: int | None = None,
        init: str = "fan_in",
        rule: str | None = None,
        bias: bool = False,
        activation: str = "sigmoid",
    ) -> None:
        hidden_sizes = parse_hidden_sizes(hiddennodes)
        check_integer("inputnodes", inputnodes)
        for size in hidden_sizes:
            check_integer("hiddennodes", size)
        check_integer("outputnodes", outputnodes)
        check_choice("activation", activation, BOOK_ACTIVATIONS)
        check_boolean("bias", bias)
        if seed is None:  # From the global state, so that np.random.seed works as in the book.
            seed = int(np.random.randint(2**31 - 1))  # noqa: NPY002
        check_seed(seed)
        hidden_layers = [Dense(size, activation, bool(bias)) for size in hidden_sizes]
        layers = [*hidden_layers, Dense(outputnodes, "sigmoid", bool(bias))]
        options = {"layers": hidden_layers, "rate": learningrate, "init": init, "rule": rule}
        self._recipe = RECIPES["book"].with_options(**options).complete(row_count=1)
        self._source_model: Model | None = None
        self._bind_kernels(layers, initialize_book_weights(layers, inputnodes, init, seed))

    def __init_subclass__(cls, **options: Any) -> None:
        if "activation_function" in vars(cls):
            raise AttributeError(_ACTIVATION_IS_READ_ONLY)
        super().__init_subclass__(**options)

    def _bind_kernels(self, layers: Sequence[Layer], weights: Mapping[str, Array]) -> None:
        """Set _BOUND_ATTRIBUTES, with a copy of `weights`."""
        self._state = state = OnlineState(layers, weights, self.lr, self.rule)
        self._inputs = state.activations[0, : self.inodes]
        self._outputs = state.activations[-1, : self.onodes, None]
        self._targets = allocate_matrix(1, self.onodes)
        self._status = np.zeros(1, np.float32)
        self._lock = threading.RLock()
        self._query_call = online_sgd.query(*state.query_arguments, self._status)
        update = online_sgd.train_sample(*state.train_arguments, self._targets, self._status)
        self._train_calls = CallSequence([self._query_call, update])

    def train(self, inputs_list: ArrayLike, targets_list: ArrayLike) -> None:
        """Update the weights for one sample.

        Parameters
        ----------
        inputs_list : list, row or column of `inodes` numbers
        targets_list : list, row or column of `onodes` numbers
        """
        with self._lock:
            self._inputs[:] = _to_sample(inputs_list, len(self._inputs), "inputs_list")
            self._targets[0] = _to_sample(targets_list, len(self._outputs), "targets_list")
            self._train_calls.run()
            if self._status[0]:
                raise InknetError(
                    "Expected finite inputs, targets and weights, got NaN or infinity. "
                    "The weights are unchanged."
                )

    def query(self, inputs_list: ArrayLike) -> Column:
        """Return the outputs for one sample, or for several.

        Parameters
        ----------
        inputs_list : list, row or column of `inodes` numbers, or array of shape (n, inodes)

        Returns
        -------
        ndarray of shape (onodes, 1), or (onodes, n)
        """
        inputs = to_numeric_array(inputs_list, "inputs_list")
        if inputs.ndim == 2 and len(inputs) > 1 and inputs.shape[1] == len(self._inputs):
            return np.hstack([self.query(row) for row in inputs])
        with self._lock:
            self._propagate_sample(inputs)
            return np.array(self._outputs, np.float64)

    def trace(self, inputs_list: ArrayLike) -> list[Column]:
        """Return every layer's values for one sample.

        Parameters
        ----------
        inputs_list : list, row or column of `inodes` numbers

        Returns
        -------
        list of ndarray of shape (node_count, 1)
            The inputs, and then each layer's outputs.
        """
        sizes = self.inodes, *(layer.nodes for layer in self._state.layers)
        with self._lock:
            self._propagate_sample(inputs_list)
            activations = self._state.activations
            return [
                activations[index, :size, None].astype(float) for index, size in enumerate(sizes)
            ]

    def _propagate_sample(self, inputs: ArrayLike) -> None:
        self._inputs[:] = _to_sample(inputs, len(self._inputs), "inputs_list")
        self._query_call.run()
        if self._status[0]:
            raise InknetError("inputs_list must be finite, got NaN or infinity.")

    def fit(
        self,
        rows: ArrayLike,
        target_rows: ArrayLike,
        epochs: int = 1,
        *,
        threads: int | None = None,
    ) -> Self:
        """Apply `train` to each row in order, in compiled code. Ctrl-C keeps the updates so far.

        If `train` is overridden, it is called for each row instead, at the speed of Python.

        Parameters
        ----------
        rows : array-like of shape (sample_count, inodes)
        target_rows : array-like of shape (sample_count, onodes)
        epochs : int
            The number of passes over the rows.
        threads : int, optional
            The maximum number of threads. It does not change the result.

        Returns
        -------
        self
        """
        check_integer("epochs", epochs, minimum=0)
        thread_count = resolve_thread_count(threads)
        samples = _to_rows(rows, self.inodes, "rows")
        targets = _to_rows(target_rows, self.onodes, "target_rows")
        if len(samples) != len(targets):
            raise InknetError(
                f"rows and target_rows must have equal lengths, got {len(samples):,} and "
                f"{len(targets):,}."
            )
        if getattr(self.train, "__func__", None) is not _COMPILED_TRAIN:
            for _ in range(epochs):
                for sample, target in zip(samples, targets, strict=True):
                    self.train(sample, target)
        elif len(samples) and epochs:
            with self._lock:
                self._run_trainer(samples, targets, epochs, thread_count)
        return self

    def _run_trainer(self, samples: Array, targets: Array, epochs: int, threads: int) -> None:
        """Train a copy of the weights, so that invalid rows or divergence change nothing."""
        sample_count = len(samples)
        group_size = min(epochs, -(-_MIN_EPOCH_ROWS // sample_count))
        order = np.tile(np.arange(sample_count), group_size)
        trainer = OnlineTrainer(
            OnlineState(self._state.layers, self._state.get_parameters(), self.lr, self.rule),
            to_kernel_rows(samples),
            Preprocessor.make_identity(self.inodes, _estimate_input_offset(samples)),
            targets,
            order,
            len(order),
            threads,
        )
        groups = (order[: remaining * sample_count] for remaining in range(epochs, 0, -group_size))
        try:
            for _ in run_epochs(trainer, groups, np.random.default_rng(0)):
                pass
        finally:
            self._accept_weights(trainer.get_weights(), samples, targets)

    def _accept_weights(self, weights: Mapping[str, Array], samples: Array, targets: Array) -> None:
        # A non-finite row always makes a weight non-finite, so rows need no check beforehand.
        if not _are_finite(weights):
            for name, array in ("rows", samples), ("target_rows", targets):
                if not (is_finite := np.isfinite(array).all(axis=1)).all():
                    raise InknetError(
                        f"{name}[{is_finite.argmin()}] must be finite, got NaN or infinity. "
                        "The weights are unchanged."
                    )
            raise DivergedError(
                f"Training diverged at lr={self.lr:g}; use a lower rate. The weights are unchanged."
            )
        for name, array in self._state.get_parameters().items():
            array[...] = weights[name]
        self._inputs[:] = samples[-1]  # `to_model` reads the scale of the latest inputs.

    def backquery(self, targets_list: ArrayLike) -> Column:
        """Run targets backwards, to the inputs that the network associates with them.

        Each layer inverts its activation, subtracts its bias, multiplies by its transposed
        matrix, and rescales the result to the range of the layer before.

        Parameters
        ----------
        targets_list : list, row or column of `onodes` numbers, strictly between 0 and 1

        Returns
        -------
        ndarray of shape (inodes, 1), from 0.01 to 0.99
        """
        values = np.array(_to_sample(targets_list, self.onodes, "targets_list"), np.float64)
        if not ((values > 0) & (values < 1)).all():
            raise InknetError(
                "targets_list must lie strictly between 0 and 1, such as 0.01 and 0.99, got "
                f"values from {values.min():g} to {values.max():g}."
            )
        state = self._state
        # The inputs count as sigmoid outputs, for their range.
        names = ["sigmoid", *(layer.activation for layer in state.layers)]
        with self._lock:
            for index in reversed(range(len(state.layers))):
                _, invert, _ = _ACTIVATIONS[names[index + 1]]
                _, _, (low, high) = _ACTIVATIONS[names[index]]
                bias = state.biases[index, : len(values)]
                preactivations = (invert(values) - bias).astype(np.float32)
                # Unlike `@`, einsum starts no BLAS threads.
                values = np.einsum("ij,i->j", state.matrices[index], preactivations).astype(float)
                values = low + (high - low) * (values - values.min()) / (np.ptp(values) or 1)
        return values[:, None]

    @property
    def weights(self) -> ParameterList:
        """The live float32 matrices, first to last, each of shape (node_count, input_count)."""
        return ParameterList("weights", self._state.matrices, self._assign_matrix)

    @weights.setter
    def weights(self, matrices: Iterable[ArrayLike]) -> None:
        self.weights[:] = matrices

    def _assign_matrix(self, index: int, values: Array) -> FloatArray:
        """Switch to a new matrix, so that whoever holds the previous one keeps its values."""
        with self._lock:
            self._state.matrices[index] = matrix = copy_to_matrix(values)
        return matrix

    @property
    def biases(self) -> ParameterList:
        """The live float32 biases, each of shape (node_count,). Empty without `bias=True`."""
        parameters = self._state.get_parameters()
        vectors = [array for name, array in parameters.items() if name.endswith("bias")]
        return ParameterList("biases", vectors, self._assign_bias)

    @biases.setter
    def biases(self, vectors: Iterable[ArrayLike]) -> None:
        self.biases[:] = vectors

    def _assign_bias(self, index: int, values: Array) -> FloatArray:
        with self._lock:
            bias = self.biases[index]
            bias[:] = values
        return bias

    @property
    def wih(self) -> FloatArray:
        """The first matrix, from the inputs to the first hidden layer."""
        return self._state.matrices[0]

    @wih.setter
    def wih(self, values: ArrayLike) -> None:
        self.weights[0] = values

    @property
    def who(self) -> FloatArray:
        """The last matrix, from the last hidden layer to the outputs."""
        return self._state.matrices[-1]

    @who.setter
    def who(self, values: ArrayLike) -> None:
        self.weights[-1] = values

    @property
    def inodes(self) -> int:
        """The number of inputs."""
        return int(self.wih.shape[1])

    @property
    def hnodes(self) -> int | list[int]:
        """The size of the only hidden layer, or else the list of their sizes."""
        sizes = [layer.nodes for layer in self._state.layers[:-1]]
        return sizes[0] if len(sizes) == 1 else sizes

    @property
    def onodes(self) -> int:
        """The number of outputs."""
        return len(self.who)

    @property
    def rule(self) -> str:
        """The update rule: "book" or "gradient"."""
        return str(self._recipe.rule)

    @property
    def bias(self) -> bool:
        """Whether the nodes have biases."""
        return self._state.layers[0].bias

    @property
    def activation(self) -> str:
        """The name of the hidden layers' activation."""
        return self._state.layers[0].activation

    @property
    def lr(self) -> float:
        """The learning rate, which may be assigned."""
        return self._recipe.rate

    @lr.setter
    def lr(self, learning_rate: float) -> None:
        self._recipe = replace(self._recipe, rate=learning_rate)
        self._state.learning_rate[0] = learning_rate

    @property
    def activation_function(self) -> Callable[..., Any]:
        """The hidden layers' activation, as a NumPy function."""
        return _ACTIVATIONS[self.activation][0]

    @activation_function.setter
    def activation_function(self, _: object) -> NoReturn:
        raise AttributeError(_ACTIVATION_IS_READ_ONLY)

    @property
    def inverse_activation_function(self) -> Callable[..., Any]:
        """The inverse of `activation_function`; for ReLU, the identity."""
        return _ACTIVATIONS[self.activation][1]

    def to_model(self) -> Model:
        """Return a copy as a Model. With 784 inputs of about 0 to 1, it takes MNIST's pixels."""
        with self._lock:
            weights = {name: array.copy() for name, array in self._state.get_parameters().items()}
            has_unit_inputs = abs(self._inputs - 0.5).max() < 0.5 + MAX_UNDERSHOOT
        if not _are_finite(weights):
            raise InknetError("Expected finite weights, got NaN or infinity.")
        settings = cast(ModelSettings, self._recipe.to_json())
        if source := self._source_model:
            return replace(source, weights=weights, settings=source.settings | settings)
        preprocessor = Preprocessor.make_identity(self.inodes)
        if self.inodes == prod(MNIST_SHAPE) and has_unit_inputs:
            offset = BOOK_INPUT_OFFSET
            preprocessor = Preprocessor.from_pixel_range(
                MNIST_SHAPE, offset, 1.0, offset, background="dark"
            )
        return Model(self._state.layers, weights, preprocessor, np.arange(self.onodes), settings)

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Return the network of a model.

        Parameters
        ----------
        model : Model
            Trained by the book recipe, or a result of `to_model`.

        Returns
        -------
        NeuralNetwork
            With a copy of the weights. It takes inputs on the book's scale, 0.01 to 1.
        """
        recipe = Recipe.from_json(model.settings)
        if not recipe.is_book:
            raise InknetError(
                f"Expected a model of the book recipe, got one of {recipe.name}. Use load_model."
            )
        network = cls.__new__(cls)  # The parameters of a subclass's __init__ are unknown.
        network._recipe, network._source_model = recipe, model
        network._bind_kernels(model.layers, model.weights)
        return network

    def save(self, path: FilePath) -> None:
        """Write `to_model()` to the model file `path`."""
        self.to_model().save(path)

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Return the network in the model file `path`; see `from_model`."""
        return cls.from_model(load_model(path))

    def __getstate__(self) -> tuple[Any, ...]:
        attributes = {name: vars(self)[name] for name in vars(self).keys() - _BOUND_ATTRIBUTES}
        return attributes, self._state.layers, self._state.get_parameters(), self._inputs

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        attributes, layers, weights, inputs = state
        vars(self).update(attributes)
        self._bind_kernels(layers, weights)
        self._inputs[:] = inputs

    def __repr__(self) -> str:
        arguments = f"{self.inodes}, {self.hnodes}, {self.onodes}, {self.lr}, rule={self.rule!r}"
        if self.bias:
            arguments += ", bias=True"
        if self.activation != "sigmoid":
            arguments += f", activation={self.activation!r}"
        return f"NeuralNetwork({arguments})"


neuralNetwork = NeuralNetwork  # The book's spelling.
_COMPILED_TRAIN = NeuralNetwork.train


def _to_sample(values: ArrayLike, size: int, name: str) -> Array:
    array = to_numeric_array(values, name)
    if array.size != size:
        raise InknetError(f"{name} must have {size} values, got {array.size}.")
    return array.ravel()


def _to_rows(values: ArrayLike, size: int, name: str) -> Array:
    array = np.atleast_1d(to_numeric_array(values, name))
    if array.size != len(array) * size:
        raise InknetError(f"{name} must have shape (sample_count, {size}), got {array.shape}.")
    return array.reshape(len(array), size)


def _are_finite(weights: Mapping[str, Array]) -> bool:
    return all(np.isfinite(array).all() for array in weights.values())


def _estimate_input_offset(samples: Array) -> float:
    """Return the value of most of the inputs, such as the book's 0.01, or else zero."""
    probe = samples[:: 1 + len(samples) // _OFFSET_PROBE_ROWS].ravel()
    median = float(np.partition(probe, len(probe) // 2)[len(probe) // 2])
    return median if abs(median) <= _MAX_INPUT_OFFSET and np.mean(probe == median) > 0.5 else 0.0
