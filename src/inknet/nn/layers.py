"""The layers. Each class defines its shapes, initialization, graph operations and ONNX nodes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from inknet._utils.typing import FloatArray, Shape
from inknet.errors import InknetError, check_boolean, check_choice, check_integer, check_number
from inknet.kernels.activations import LINEAR
from inknet.nn.graph import ActivationBuffer, GraphBuilder
from inknet.nn.onnx_graph import OnnxGraph, OnnxTensor
from inknet.nn.ops.convolution import add_convolution
from inknet.nn.ops.dense import add_dense
from inknet.nn.ops.elementwise import (
    add_dropout,
    add_skip_connection,
)
from inknet.nn.ops.normalization import add_batch_norm, fold_batch_norm
from inknet.nn.ops.pooling import Window, add_global_average_pool, add_max_pool

ACTIVATIONS = ("linear", "relu", "sigmoid", "tanh")  # The index is the kernels' code.
MAX_WEIGHTS = 200_000_000
MAX_NODES = 4_000_000  # In one layer, for one sample.
_MAX_CHANNELS, _MAX_FILTER_SIZE, _MAX_WINDOW_SIZE = 4096, 31, 4096
_ONNX_ACTIVATIONS = {"linear": "Identity", "relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh"}

type Weights = Mapping[str, FloatArray]


class Footprint(NamedTuple):
    """Along each axis, output `i` depends on `size` inputs from `i * stride - padding` on."""

    size: int
    stride: int
    padding: int


class Layer(ABC):
    """The base class of the layers, which are immutable and hold no weights.

    An `input_shape` is one sample's: (features,) or (height, width, channels). Methods name a
    layer's arrays "weights", "bias" and so on; a network prefixes the layer's index, "0.weights".
    """

    JSON_KIND: ClassVar[str]
    JSON_KEYS: ClassVar[tuple[str, ...]] = ()  # Stored in model files: never rename one.

    @property
    @abstractmethod
    def label(self) -> str:
        """The layer's part of `Model.outline`."""

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        """Return the output's shape, or raise InknetError if the layer cannot take this input."""
        return input_shape

    def compute_weight_shapes(self, input_shape: Shape) -> dict[str, Shape]:
        return {}

    def count_multiplications(self, input_shape: Shape) -> int:
        """Return the multiplications of one sample's forward pass by the direct algorithm."""
        weight_count = prod(self.compute_weight_shapes(input_shape).get("weights", (0,)))
        return weight_count * prod(self.compute_output_shape(input_shape)[:-1])

    def list_footprints(self) -> list[Footprint]:
        """Return the geometry of the layer's steps, if it can run on an image of any size."""
        raise InknetError(
            f"A fully convolutional network expects layers for images of any size, got {self}."
        )

    def initialize_weights(
        self, input_shape: Shape, rng: np.random.Generator
    ) -> dict[str, FloatArray]:
        """Return "weights" uniform within ±1/√fan_in, and zeros for the other arrays."""
        arrays = {}
        for name, shape in self.compute_weight_shapes(input_shape).items():
            limit = prod(shape[1:]) ** -0.5 if name == "weights" else 0
            arrays[name] = rng.uniform(-limit, limit, shape).astype(np.float32)
        return arrays

    @abstractmethod
    def add_to_graph(
        self, graph: GraphBuilder, prefix: str, source: ActivationBuffer
    ) -> ActivationBuffer:
        """Add the forward and backward calls. `prefix` starts the names of the layer's arrays."""

    @abstractmethod
    def add_to_onnx(self, graph: OnnxGraph, weights: Weights, source: OnnxTensor) -> OnnxTensor:
        """Add the nodes of the forward pass at inference."""

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.JSON_KIND} | {key: getattr(self, key) for key in self.JSON_KEYS}

    @classmethod
    def from_json(cls, arguments: Mapping[str, Any]) -> Self:
        return cls(**arguments)

    def _check_image_input(self, input_shape: Shape) -> None:
        if len(input_shape) != 3:
            raise InknetError(
                f"{type(self).__name__} expects images, got rows of {input_shape[0]} values. Use "
                "the dense recipe for a table, or give the images' shape (--shape 28x28)."
            )


@dataclass(frozen=True)
class Dense(Layer):
    """A fully connected layer. Its weights have shape (nodes, inputs).

    Parameters
    ----------
    nodes : int
    activation : {"relu", "sigmoid", "tanh", "linear"}
    bias : bool
    """

    JSON_KIND = "Dense"
    JSON_KEYS = "nodes", "activation", "bias"

    nodes: int
    activation: str = "relu"
    bias: bool = True

    def __post_init__(self) -> None:
        check_integer("A layer's number of nodes", self.nodes, maximum=MAX_NODES)
        check_choice("activation", self.activation, ACTIVATIONS)
        check_boolean("bias", self.bias)

    @property
    def label(self) -> str:
        return str(self.nodes)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (self.nodes,)

    def compute_weight_shapes(self, input_shape: Shape) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {"weights": (self.nodes, prod(input_shape))}
        return shapes | {"bias": (self.nodes,)} if self.bias else shapes

    def add_to_graph(
        self, graph: GraphBuilder, prefix: str, source: ActivationBuffer
    ) -> ActivationBuffer:
        # Inference may supply a bias for a layer without one, to absorb the inputs' offset.
        weights, bias = graph.weights[f"{prefix}weights"], graph.weights.get(f"{prefix}bias")
        return add_dense(graph, prefix, source, weights, bias, ACTIVATIONS.index(self.activation))

    def add_to_onnx(self, graph: OnnxGraph, weights: Weights, source: OnnxTensor) -> OnnxTensor:
        arrays = [weights[name] for name in self.compute_weight_shapes(source.shape)]
        preactivations = graph.add_node("Gemm", graph.to_rows(source), *arrays, transB=1)
        output = graph.add_node(_ONNX_ACTIVATIONS[self.activation], preactivations)
        return OnnxTensor(output, (self.nodes,), is_flat=True)


@dataclass(frozen=True)
class Conv(Layer):
    """A two-dimensional convolution. Its weights have shape (channels, size, size, inputs).

    Parameters
    ----------
    channels : int
    size : int
        The side of the square filters.
    activation : {"relu", "sigmoid", "tanh", "linear"}
    padding : int or None
        Zero pixels around the input. None means 0, unless the input's shorter side is under
        `2 * size`: then `size // 2`.
    stride : int
    batch_norm : bool
        Whether batch normalization precedes the activation. Prediction folds it into the weights.
    """

    JSON_KIND = "Conv"
    JSON_KEYS = "channels", "size", "activation", "padding", "stride", "batch_norm"

    channels: int
    size: int = 5
    activation: str = "relu"
    padding: int | None = None
    stride: int = 1
    batch_norm: bool = False

    def __post_init__(self) -> None:
        check_integer("channels", self.channels, maximum=_MAX_CHANNELS)
        check_integer("A filter's size", self.size, maximum=_MAX_FILTER_SIZE)
        check_choice("activation", self.activation, ACTIVATIONS)
        if self.padding is not None:
            check_integer("padding", self.padding, minimum=0, maximum=self.size - 1)
        check_integer("stride", self.stride, maximum=_MAX_FILTER_SIZE)
        check_boolean("batch_norm", self.batch_norm)

    @property
    def label(self) -> str:
        return f"conv{self.channels}" + (f"/{self.stride}" if self.stride > 1 else "")

    def resolve_padding(self, input_shape: Shape) -> int:
        if self.padding is not None:
            return self.padding
        return self.size // 2 if min(input_shape[:2]) < 2 * self.size else 0

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self._check_image_input(input_shape)
        height, width, _ = input_shape
        margin = self.size - 2 * self.resolve_padding(input_shape)
        if min(height, width) < margin:
            raise InknetError(
                f"{self} expects an input of at least {margin}×{margin}, got {height}×{width}. "
                "Increase its padding."
            )
        rows, columns = ((side - margin) // self.stride + 1 for side in (height, width))
        return rows, columns, self.channels

    def compute_weight_shapes(self, input_shape: Shape) -> dict[str, Shape]:
        vector = (self.channels,)
        shapes = {"weights": (self.channels, self.size, self.size, input_shape[2]), "bias": vector}
        if self.batch_norm:
            shapes |= dict.fromkeys(("scale", "running_mean", "running_variance"), vector)
            shapes["running_count"] = (1,)
        return shapes

    def list_footprints(self) -> list[Footprint]:
        if self.padding is None and self.size > 1:
            raise InknetError(
                f"A fully convolutional network expects explicit padding, such as "
                f"padding={self.size // 2}, got {self}."
            )
        return [Footprint(self.size, self.stride, self.padding or 0)]

    def initialize_weights(
        self, input_shape: Shape, rng: np.random.Generator
    ) -> dict[str, FloatArray]:
        arrays = super().initialize_weights(input_shape, rng)
        if self.batch_norm:
            arrays["scale"][:] = arrays["running_variance"][:] = 1
        return arrays

    def add_to_graph(
        self, graph: GraphBuilder, prefix: str, source: ActivationBuffer, window: Window = (1, 1)
    ) -> ActivationBuffer:
        """Add the layer, and max pooling over `window` after it."""
        weights, code = select_weights(graph.weights, prefix), ACTIVATIONS.index(self.activation)
        geometry = self.stride, self.resolve_padding(source.shape)
        if not (self.batch_norm and graph.is_training):
            filters, bias = self._fold_weights(weights)
            return add_convolution(graph, prefix, source, filters, bias, code, *geometry, window)
        preactivations = add_convolution(
            graph, prefix, source, weights["weights"], None, LINEAR, *geometry
        )
        return add_batch_norm(graph, prefix, preactivations, weights, code, window)

    def add_to_onnx(self, graph: OnnxGraph, weights: Weights, source: OnnxTensor) -> OnnxTensor:
        filters, bias = self._fold_weights(weights)
        preactivations = graph.add_node(
            "Conv",
            graph.to_images(source),
            filters.transpose(0, 3, 1, 2),
            bias,
            pads=[self.resolve_padding(source.shape)] * 4,
            strides=[self.stride] * 2,
        )
        output = graph.add_node(_ONNX_ACTIVATIONS[self.activation], preactivations)
        return OnnxTensor(output, self.compute_output_shape(source.shape), is_flat=False)

    def _fold_weights(self, weights: Weights) -> tuple[FloatArray, FloatArray]:
        """Return the filters and the bias for inference."""
        return (
            fold_batch_norm(weights) if self.batch_norm else (weights["weights"], weights["bias"])
        )


@dataclass(frozen=True)
class MaxPool(Layer):
    """The maximum of each window. Pixels that do not fill a window are dropped.

    Parameters
    ----------
    size : int
        The side of the square windows, which do not overlap. It shrinks to fit a smaller input.
    """

    JSON_KIND = "MaxPool"
    JSON_KEYS = ("size",)

    size: int = 2

    def __post_init__(self) -> None:
        check_integer("A pooling window's size", self.size, maximum=_MAX_WINDOW_SIZE)

    @property
    def label(self) -> str:
        return "pool"

    def resolve_window(self, input_shape: Shape) -> Window:
        return min(self.size, input_shape[0]), min(self.size, input_shape[1])

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self._check_image_input(input_shape)
        height, width, channel_count = input_shape
        window_height, window_width = self.resolve_window(input_shape)
        return height // window_height, width // window_width, channel_count

    def list_footprints(self) -> list[Footprint]:
        return [Footprint(self.size, self.size, 0)]

    def add_to_graph(
        self, graph: GraphBuilder, prefix: str, source: ActivationBuffer
    ) -> ActivationBuffer:
        return add_max_pool(graph, source, self.resolve_window(source.shape))

    def add_to_onnx(self, graph: OnnxGraph, weights: Weights, source: OnnxTensor) -> OnnxTensor:
        window, images = self.resolve_window(source.shape), graph.to_images(source)
        output = graph.add_node("MaxPool", images, kernel_shape=window, strides=window)
        return OnnxTensor(output, self.compute_output_shape(source.shape), is_flat=False)


@dataclass(frozen=True)
class GlobalAveragePool(Layer):
    """The mean of each channel over the whole image."""

    JSON_KIND = "GlobalAveragePool"

    @property
    def label(self) -> str:
        return "mean"

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self._check_image_input(input_shape)
        return input_shape[2:]

    def add_to_graph(
        self, graph: GraphBuilder, prefix: str, source: ActivationBuffer
    ) -> ActivationBuffer:
        return add_global_average_pool(graph, source)

    def add_to_onnx(self, graph: OnnxGraph, weights: Weights, source: OnnxTensor) -> OnnxTensor:
        means = graph.add_node("GlobalAveragePool", graph.to_images(source))
        return OnnxTensor(graph.add_node("Flatten", means), source.shape[2:], is_flat=True)


@dataclass(frozen=True)
class Dropout(Layer):
    """Zeroes a random fraction of its inputs and scales up the rest, in training only.

    Parameters
    ----------
    rate : float
        The fraction, from 0 to below 1.
    """

    JSON_KIND = "Dropout"
    JSON_KEYS = ("rate",)

    rate: float

    def __post_init__(self) -> None:
        check_number("The dropout rate", self.rate, below=1)

    @property
    def label(self) -> str:
        return "dropout"

    def list_footprints(self) -> list[Footprint]:
        return []

    def add_to_graph(
        self, graph: GraphBuilder, prefix: str, source: ActivationBuffer
    ) -> ActivationBuffer:
        return add_dropout(graph, source, float(self.rate))

    def add_to_onnx(self, graph: OnnxGraph, weights: Weights, source: OnnxTensor) -> OnnxTensor:
        return source


@dataclass(frozen=True)
class Residual(Layer):
    """A skip connection: the input plus the output of `layers`. No activation follows the sum.

    Parameters
    ----------
    layers : sequence of Layer
        Together they must keep the input's shape. Their arrays are named as in a network, so the
        first layer of a network's third has "2.0.weights".
    """

    JSON_KIND = "Residual"
    JSON_KEYS = ("layers",)

    layers: Sequence[Layer]

    def __post_init__(self) -> None:
        is_sequence = isinstance(self.layers, Sequence) and len(self.layers) > 0
        if not (is_sequence and all(isinstance(layer, Layer) for layer in self.layers)):
            raise InknetError(
                f"Residual expects a list of one or more layers, got {self.layers!r}."
            )
        object.__setattr__(self, "layers", tuple(self.layers))

    @property
    def label(self) -> str:
        return f"res({'-'.join(layer.label for layer in self.layers)})"

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        output_shape = compute_shapes(self.layers, input_shape)[-1]
        if output_shape != input_shape:
            raise InknetError(
                f"The layers of {self.label} must keep the input's shape {input_shape}, got "
                f"{output_shape}. Match its channels, and give each Conv padding=size // 2."
            )
        return input_shape

    def compute_weight_shapes(self, input_shape: Shape) -> dict[str, Shape]:
        return compute_weight_shapes(self.layers, input_shape)

    def count_multiplications(self, input_shape: Shape) -> int:
        return count_multiplications(self.layers, input_shape)

    def list_footprints(self) -> list[Footprint]:
        footprints = [footprint for layer in self.layers for footprint in layer.list_footprints()]
        growth = sum(2 * padding + 1 - size for size, _, padding in footprints)
        if growth or any(footprint.stride > 1 for footprint in footprints):
            raise InknetError(f"The layers of {self.label} must keep an image's size at any size.")
        return footprints

    def initialize_weights(
        self, input_shape: Shape, rng: np.random.Generator
    ) -> dict[str, FloatArray]:
        return initialize_weights(self.layers, input_shape, rng)

    def add_to_graph(
        self, graph: GraphBuilder, prefix: str, source: ActivationBuffer
    ) -> ActivationBuffer:
        def add_branch(inputs: ActivationBuffer) -> ActivationBuffer:
            return add_layers(graph, self.layers, inputs, prefix)[len(self.layers) - 1]

        return add_skip_connection(graph, source, add_branch)

    def add_to_onnx(self, graph: OnnxGraph, weights: Weights, source: OnnxTensor) -> OnnxTensor:
        if len(source.shape) == 3:
            source = OnnxTensor(graph.to_images(source), source.shape, is_flat=False)
        branch = add_onnx_layers(graph, self.layers, weights, source)
        return replace(source, name=graph.add_node("Add", source.name, branch.name))

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.JSON_KIND, "layers": [layer.to_json() for layer in self.layers]}

    @classmethod
    def from_json(cls, arguments: Mapping[str, Any]) -> Self:
        return cls([deserialize_layer(description) for description in arguments["layers"]])


_LAYER_CLASSES: dict[str, type[Layer]] = {
    layer_class.JSON_KIND: layer_class
    for layer_class in (Dense, Conv, MaxPool, GlobalAveragePool, Dropout, Residual)
}


def serialize_layer(layer: Layer) -> dict[str, Any]:
    """Return the layer's description in a model file."""
    return layer.to_json()


def deserialize_layer(description: Mapping[str, Any]) -> Layer:
    """Return the layer that `serialize_layer` described. Omitted keys take their defaults.

    Raises InknetError if the kind or a key is unknown, or a required key is missing.
    """
    if not isinstance(description, Mapping):
        raise InknetError(f"A layer's description must be an object, got {description!r}.")
    arguments = dict(description)
    kind = arguments.pop("kind", None)
    check_choice("A layer's kind", kind, _LAYER_CLASSES)
    layer_class = _LAYER_CLASSES[kind]
    for key in arguments:
        check_choice(f"A key of a {kind} layer", key, ("kind", *layer_class.JSON_KEYS))
    try:
        return layer_class.from_json(arguments)
    except (KeyError, TypeError) as error:
        raise InknetError(
            f"A {kind} layer expects the keys {', '.join(layer_class.JSON_KEYS)}, got {arguments}."
        ) from error


def select_weights(weights: Weights, prefix: str) -> dict[str, FloatArray]:
    """Return the arrays whose names start with `prefix`, by the rest of their names."""
    return {
        name.removeprefix(prefix): array
        for name, array in weights.items()
        if name.startswith(prefix)
    }


def compute_shapes(layers: Sequence[Layer], sample_shape: Shape) -> list[Shape]:
    """Return each layer's input shape, and then the last layer's output shape.

    A (height, width) sample gets a channel axis of size 1.
    """
    shapes = [(*sample_shape, 1) if len(sample_shape) == 2 else tuple(sample_shape)]
    for layer in layers:
        shapes.append(layer.compute_output_shape(shapes[-1]))
    return shapes


def compute_weight_shapes(layers: Sequence[Layer], sample_shape: Shape) -> dict[str, Shape]:
    """Return the shapes of a network's arrays by name, such as "0.weights".

    Raises InknetError if the network exceeds MAX_WEIGHTS or MAX_NODES.
    """
    shapes = compute_shapes(layers, sample_shape)
    weight_shapes = {
        f"{index}.{name}": shape
        for index, layer in enumerate(layers)
        for name, shape in layer.compute_weight_shapes(shapes[index]).items()
    }
    weight_count, node_count = sum(map(prod, weight_shapes.values())), max(map(prod, shapes))
    if weight_count > MAX_WEIGHTS or node_count > MAX_NODES:
        raise InknetError(
            f"This network has {weight_count:,} weights and a layer of {node_count:,} nodes; the "
            f"limits are {MAX_WEIGHTS:,} and {MAX_NODES:,}. Use smaller layers or smaller samples."
        )
    return weight_shapes


def count_multiplications(layers: Sequence[Layer], sample_shape: Shape) -> int:
    """Return the multiplications of one sample's forward pass by the direct algorithms."""
    shapes = compute_shapes(layers, sample_shape)
    return sum(layer.count_multiplications(shapes[index]) for index, layer in enumerate(layers))


def initialize_weights(
    layers: Sequence[Layer], sample_shape: Shape, seed: int | np.random.Generator
) -> dict[str, FloatArray]:
    """Return an untrained network's arrays by name."""
    compute_weight_shapes(layers, sample_shape)  # Checks the limits before anything is allocated.
    rng, shapes = np.random.default_rng(seed), compute_shapes(layers, sample_shape)
    return {
        f"{index}.{name}": array
        for index, layer in enumerate(layers)
        for name, array in layer.initialize_weights(shapes[index], rng).items()
    }


def add_layers(
    graph: GraphBuilder, layers: Sequence[Layer], source: ActivationBuffer, prefix: str = ""
) -> dict[int, ActivationBuffer]:
    """Add a network to `graph`, and return each layer's output by the layer's index.

    A convolution is fused with the max pooling that follows it, and has no entry of its own.
    """
    outputs: dict[int, ActivationBuffer] = {}
    for index, layer in enumerate(layers):
        if index in outputs:
            continue
        layer_prefix = f"{prefix}{index}."
        match layer, layers[index + 1 : index + 2]:
            case Conv(), [MaxPool() as pooling]:
                window = pooling.resolve_window(layer.compute_output_shape(source.shape))
                source = outputs[index + 1] = layer.add_to_graph(
                    graph, layer_prefix, source, window
                )
            case _:
                source = outputs[index] = layer.add_to_graph(graph, layer_prefix, source)
    return outputs


def add_onnx_layers(
    graph: OnnxGraph, layers: Sequence[Layer], weights: Weights, source: OnnxTensor
) -> OnnxTensor:
    """Add a network to the ONNX `graph`, and return its output."""
    for index, layer in enumerate(layers):
        source = layer.add_to_onnx(graph, select_weights(weights, f"{index}."), source)
    return source
