"""An ONNX graph as plain data, so that layers can describe themselves without importing onnx."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from inknet._utils.typing import Array, Shape


@dataclass(frozen=True)
class OnnxTensor:
    """A batch of samples in the graph.

    Attributes
    ----------
    name
    shape
        One sample's shape in inknet's order: (features,) or (height, width, channels).
    is_flat
        True if the tensor is (batch, values) in that order, and False if it is NCHW.
    """

    name: str
    shape: Shape
    is_flat: bool


@dataclass(frozen=True)
class OnnxInput:
    """An input of shape (batch, width), whose `dtype` is "float32", "float64" or "string"."""

    name: str
    dtype: str
    width: int


@dataclass(frozen=True)
class OnnxNode:
    """An operator with one output. Tensors are referred to by name."""

    operator: str
    inputs: list[str]
    output: str
    attributes: dict[str, Any]


class OnnxGraph:
    """The nodes in topological order, and their constant inputs by name."""

    def __init__(self) -> None:
        self.nodes: list[OnnxNode] = []
        self.constants: dict[str, Array] = {}

    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node and return its output's name. Inputs that are not names become constants."""
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        self.nodes.append(OnnxNode(operator, names, f"{operator}_{len(self.nodes)}", attributes))
        return self.nodes[-1].output

    def add_constant(self, values: Any, dtype: type[np.generic] | None = None) -> str:
        """Add a constant and return its name. By default a tuple is int64 and the rest float32."""
        name = f"constant_{len(self.constants)}"
        dtype = dtype or (np.int64 if isinstance(values, tuple) else np.float32)
        self.constants[name] = np.array(values, dtype, order="C")
        return name

    def to_images(self, tensor: OnnxTensor) -> str:
        """Return the name of `tensor` in NCHW layout."""
        if not tensor.is_flat:
            return tensor.name
        channels_last = self.add_node("Reshape", tensor.name, (-1, *tensor.shape))
        return self.add_node("Transpose", channels_last, perm=[0, 3, 1, 2])

    def to_rows(self, tensor: OnnxTensor) -> str:
        """Return the name of `tensor` as (batch, values)."""
        if tensor.is_flat:
            return tensor.name
        return self.add_node("Flatten", self.add_node("Transpose", tensor.name, perm=[0, 2, 3, 1]))
