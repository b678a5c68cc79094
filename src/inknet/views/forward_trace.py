"""One sample's forward pass through a trained model, as data and as text."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from inknet._utils.formatting import (
    format_count,
    format_heading,
    format_shape,
    format_size,
    format_text_table,
    sanitize_text,
    wrap_paragraph,
)
from inknet._utils.typing import Array, FloatArray
from inknet.errors import InknetError
from inknet.kernels.sparse import LINEAR_INPUT
from inknet.nn.inputs import is_image_file, wrap_samples
from inknet.nn.layers import Dropout, compute_shapes
from inknet.nn.model import Model
from inknet.views.introspection import format_layer
from inknet.views.records import render_ascii_art

_MAX_CLASSES = 12
_MAX_FEATURES = 20
_MAX_SOURCE_NAME_LENGTH = 200
_MAX_ASCII_ART_SIZE = 64
_TOP_UNIT_COUNT = 5
_PROBABILITY_BAR_WIDTH = 30


@dataclass(frozen=True)
class TraceInput:
    """The sample to trace.

    Attributes
    ----------
    values : (features,), before the model's scaling.
    origin : a phrase that names the source and any conversion applied to it.
    label : the true label, or None.
    """

    values: Array
    origin: str
    label: Any = None


class LayerActivations(NamedTuple):
    """The description and the outputs of a hidden layer, or of several fused ones."""

    name: str
    activations: FloatArray


@dataclass(frozen=True)
class ForwardTrace:
    """The values at each stage of a forward pass.

    Attributes
    ----------
    model, sample : what was traced.
    inputs : the preprocessed sample, in the model's shape.
    layers : the hidden layers' activations, each in its output shape.
    outputs : (classes,) logits, or sigmoid outputs for the book's network.
    probabilities : (classes,).
    """

    model: Model
    sample: TraceInput
    inputs: FloatArray
    layers: list[LayerActivations]
    outputs: FloatArray
    probabilities: FloatArray

    @property
    def ranking(self) -> Array:
        """Class indices by descending probability."""
        return np.argsort(-self.probabilities, kind="stable")

    @property
    def prediction(self) -> Any:
        """The predicted label."""
        return self.model.classes.tolist()[self.ranking[0]]

    @property
    def displayed_classes(self) -> Array:
        """All class indices in order or, if there are too many, the most probable."""
        class_count = len(self.outputs)
        return self.ranking[:_MAX_CLASSES] if class_count > _MAX_CLASSES else np.arange(class_count)

    def to_json(self) -> dict[str, Any]:
        """Return the object that `inknet explain MODEL --json` prints."""
        return {
            "answer": self.prediction,
            "label": self.sample.label,
            "origin": self.sample.origin,
            "classes": self.model.classes.tolist(),
            "inputs": self.inputs.tolist(),
            "layers": [
                {"layer": layer.name, "outputs": layer.activations.tolist()}
                for layer in self.layers
            ],
            "outputs": self.outputs.tolist(),
            "probabilities": self.probabilities.tolist(),
        }


def trace_source(
    model: Model, source: str, row: int = 0, as_is: bool = False, **load_options: Any
) -> ForwardTrace:
    """Load one sample as `model.predict` does, and record its forward pass.

    Parameters
    ----------
    model : any model.
    source : an image file, or any source that `Model.load_data` accepts.
    row : the sample's index in the data. It must be 0 for an image file.
    as_is : whether an image is only resized, and never cropped or inverted.
    **load_options : passed to `Model.load_data`.
    """
    # A preprocessor inverts images only to match a known background.
    as_is_preprocessor = replace(model.preprocessor, background=None)
    if as_is:
        model = replace(model, preprocessor=as_is_preprocessor)
    sample = _load_sample(model, source, row, as_is, load_options)
    rows = sample.values[None]
    if model.preprocessor.background and not np.array_equal(
        model.load_samples(rows), as_is_preprocessor.convert_pixels(rows)
    ):
        sample = replace(sample, origin=f"{sample.origin}, inverted")
    return _trace_sample(model, sample)


def _load_sample(
    model: Model, source: str, row: int, as_is: bool, load_options: dict[str, Any]
) -> TraceInput:
    if is_image_file(source):
        name = sanitize_text(source, _MAX_SOURCE_NAME_LENGTH)
        if row:
            raise InknetError(f"--row must be 0 for the single image {name}, got {row}.")
        pixels, is_normalized = model.load_image(source, as_is=as_is)
        conversion = ", cropped, centred and made light on black like MNIST"
        return TraceInput(pixels.ravel(), name + (conversion if is_normalized else ""))
    data = model.load_data(source, **load_options)
    name = sanitize_text(data.name, _MAX_SOURCE_NAME_LENGTH)
    if not 0 <= row < len(data):
        raise InknetError(f"--row must be from 0 to {len(data) - 1} for {name}, got {row}.")
    label = None if data.labels is None else data.labels.item(row)
    return TraceInput(data.samples[row], f"row {row} of {name}", label)


def _trace_sample(model: Model, sample: TraceInput) -> ForwardTrace:
    rows = wrap_samples(model, sample.values[None])
    inputs, activations = model.activity(rows)
    output_shapes = compute_shapes(model.layers, model.input_shape)[1:]
    layers, fused_names = [], []
    for index, layer in enumerate(model.layers[:-1]):
        if isinstance(layer, Dropout):  # It is the identity at inference.
            continue
        fused_names.append(format_layer(layer))
        if index in activations:  # A convolution that is fused with pooling has no entry.
            values = activations[index].reshape(output_shapes[index])
            layers.append(LayerActivations(", then ".join(fused_names), values))
            fused_names = []
    outputs, probabilities = model.outputs(rows)[0], model.probabilities(rows)[0]
    return ForwardTrace(model, sample, inputs, layers, outputs, probabilities)


def format_trace(trace: ForwardTrace) -> str:
    """Return `trace` as text, with a section for the input, each hidden layer and the output."""
    model, inputs, label = trace.model, trace.inputs, trace.sample.label
    deskew_text = ", with the slant removed" if model.preprocessor.deskew else ""
    blocks = [
        wrap_paragraph(f"Through {model.outline}: {trace.sample.origin}."),
        format_heading(f"Input: {format_shape(model.shape)}"),
        f"Scaled{deskew_text}, the values run from {inputs.min():.2f} to {inputs.max():.2f}.",
        _format_image(inputs) if inputs.ndim > 1 else _format_features(trace),
    ]
    for number, layer in enumerate(trace.layers, 1):
        blocks.append(format_heading(f"Layer {number}: {layer.name}"))
        blocks.append(wrap_paragraph(_summarize_activations(layer.activations)))
    label_text = "" if label is None else f" The label is {sanitize_text(label)}."
    blocks += [
        format_heading(f"Output: {format_layer(model.layers[-1])}"),
        _format_outputs(trace),
        f"The largest output is the answer: {sanitize_text(trace.prediction)}.{label_text}",
    ]
    return "\n\n".join(blocks)


def _format_image(inputs: FloatArray) -> str:
    grayscale = np.atleast_3d(inputs).mean(axis=-1)
    image = Image.fromarray(255 * (grayscale - grayscale.min()) / (np.ptp(grayscale) or 1))
    image.thumbnail((_MAX_ASCII_ART_SIZE, _MAX_ASCII_ART_SIZE), Image.Resampling.BOX)
    return "\n".join(f"  |{line}|" for line in render_ascii_art(image))


def _format_features(trace: ForwardTrace) -> str:
    model, feature_count = trace.model, len(trace.sample.values)
    encoding, rows = model.preprocessor.encoding, [["feature", "value", "scaled"]]
    for index in range(min(feature_count, _MAX_FEATURES)):
        name = sanitize_text(model.columns[index]) if model.columns else f"x{index + 1}"
        value = trace.sample.values[index]
        input_index = encoding.layout[index, LINEAR_INPUT] if encoding else index
        if np.isnan(value):
            rows.append([name, "(missing)", ""])
        elif vocabulary := model.categories and model.categories[index]:
            rows.append([name, sanitize_text(vocabulary[int(value)]), ""])
        else:
            scaled = trace.inputs[input_index] if input_index >= 0 else 0
            rows.append([name, f"{value:g}", f"{scaled:.3f}"])
    table = format_text_table(rows, left_column_count=1)
    if feature_count <= _MAX_FEATURES:
        return table
    return f"{table}\n  and {format_count(feature_count - _MAX_FEATURES, 'other')}"


def _summarize_activations(activations: FloatArray) -> str:
    """Describe the range and the units of largest magnitude, which may be negative (tanh)."""
    unit = "node" if activations.ndim == 1 else "channel"
    by_unit = activations.reshape(-1, activations.shape[-1])
    magnitudes = abs(by_unit)
    peaks = by_unit[magnitudes.argmax(axis=0), np.arange(by_unit.shape[1])]
    top_indices = np.argsort(-abs(peaks), kind="stable")[:_TOP_UNIT_COUNT]
    top_units = ", ".join(f"{index} ({peaks[index]:.2f})" for index in top_indices)
    active_count = np.count_nonzero(magnitudes > magnitudes.max() / 2)
    qualifier = " in magnitude" if activations.min() < 0 else ""
    return (
        f"{format_size(activations.shape)} outputs, from {activations.min():.2f} to "
        f"{activations.max():.2f}; {active_count:,} are over half of the largest{qualifier}. "
        f"The strongest {unit}s, counted from 0: {top_units}."
    )


def _format_outputs(trace: ForwardTrace) -> str:
    rows, bars = [["class", "output", "probability"]], [""]
    for index in trace.displayed_classes:
        label, probability = trace.model.classes[index], float(trace.probabilities[index])
        rows.append([sanitize_text(label), f"{trace.outputs[index]:.4f}", f"{probability:.1%}"])
        bars.append("#" * round(_PROBABILITY_BAR_WIDTH * probability))
    lines = zip(format_text_table(rows).splitlines(), bars, strict=True)
    return "\n".join(f"{line}  {bar}".rstrip() for line, bar in lines)
