"""Plots of a model: its training curves, its weights, its backqueries and a forward trace."""

import math
import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from inknet._utils.formatting import format_size
from inknet._utils.typing import FloatArray
from inknet.nn.model import Model
from inknet.views.forward_trace import ForwardTrace
from inknet.views.introspection import (
    compute_backquery_images,
    compute_first_layer_images,
    find_first_weights,
    is_book_model,
    is_rgb_shape,
)
from inknet.views.plotting import (
    BLUE,
    ORANGE,
    Plot,
    choose_column_count,
    draw_image_grid,
    hide_frame,
    make_mosaic,
    render_plot,
    truncate_label,
    truncate_labels,
)

_MAX_NODES = 200
_MAX_CLASSES = 60
_MAX_FEATURE_LABELS = 40
_FEATURE_LABEL_WIDTH = 24
_MAX_MARKED_EPOCHS = 50  # Longer curves have no point markers.
_COLOR_LIMIT_PERCENTILE = 99.5  # Of absolute weights, so that outliers do not set the scale.
_MAX_CHANNELS = 64
_MAX_PANELS_PER_ROW = 5
_PANEL_TITLE_WIDTH = 34
_MAX_OUTLINE_WIDTH = 60


def model_pictures(model: Model) -> dict[str, Plot]:
    """Plot a model's training curves and weights.

    Parameters
    ----------
    model : Model

    Returns
    -------
    dict of str to Plot
        "training" if the model has a history, "weights", and "backquery" for the book's network.
    """
    plots = {"training": _plot_training(model)} if model.history else {}
    plots["weights"] = _plot_weights(model)
    if (images := compute_backquery_images(model, keep_color=True)) is not None:
        plots["backquery"] = _plot_backqueries(model, images[:_MAX_CLASSES])
    return plots


@render_plot
def _plot_training(model: Model) -> Figure:
    epochs = range(1, len(model.history) + 1)
    loss_name = "Squared error" if is_book_model(model) else "Cross-entropy"
    values_by_epoch = [(item.loss, item.validation_loss, item.validation) for item in model.history]
    losses, validation_losses, scores = np.array(values_by_epoch, float).T  # None becomes NaN.
    curves = [
        ("Training loss", f"{loss_name}, mean of a sample", BLUE, losses),
        ("Validation loss", "Log loss", ORANGE, validation_losses),
        ("Validation score", "Accuracy (%)", ORANGE, 100 * scores),
    ]
    curves = [curve for curve in curves if not np.isnan(curve[-1]).all()]
    figure = Figure((1 + 4.5 * len(curves), 3.8))
    figure.suptitle(f"Training of {truncate_label(model.outline, _MAX_OUTLINE_WIDTH)}", wrap=True)
    restored_epoch = _find_restored_epoch(model)
    for number, (title, unit, color, values) in enumerate(curves, 1):
        axes = figure.add_subplot(1, len(curves), number, title=title, xlabel="Epoch", ylabel=unit)
        marker = "o" if len(epochs) <= _MAX_MARKED_EPOCHS else ""
        axes.plot(epochs, values, color=color, marker=marker)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid()
        if restored_epoch:
            axes.axvline(restored_epoch, color="black", ls=":", label="the epoch that was kept")
            axes.legend()
    return figure


def _find_restored_epoch(model: Model) -> int | None:
    """Return the 1-based epoch in `history` whose weights early stopping restored, if known."""
    settings = model.settings
    best_epoch, patience = settings.get("best_epoch"), settings.get("patience")
    if not best_epoch:
        return None
    # `best_epoch` counts within the last run, and `history` may start with earlier runs, so count
    # back from its end. The length of a run that the user stopped is unknown.
    match settings.get("stopped"):
        case "early" if patience:
            return len(model.history) - patience
        case None:
            return len(model.history) - settings["epochs"] + best_epoch
    return None


@render_plot
def _plot_weights(model: Model) -> Figure:
    (weights, field_shape), encoding = find_first_weights(model), model.preprocessor.encoding
    images = compute_first_layer_images(model, keep_color=True)[:_MAX_NODES]
    limit = float(np.percentile(abs(images), _COLOR_LIMIT_PERCENTILE)) or 1.0
    subset = f" (the first {len(images)} of {len(weights):,})" if len(weights) > _MAX_NODES else ""
    if len(field_shape) == 1:
        figure = Figure((10, 5))
        axes = figure.add_subplot(title=f"First-layer weights{subset}", xlabel="Node")
        image = axes.imshow(images[:, 0].T, "RdBu_r", aspect="auto", vmin=-limit, vmax=limit)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_ylabel("Feature")
        if labels := _get_feature_labels(model, images.shape[2]):
            axes.set_yticks(range(len(labels)), labels, size=8)
        elif encoding and model.columns and len(model.columns) <= _MAX_FEATURE_LABELS:
            labels = truncate_labels(model.columns, _FEATURE_LABEL_WIDTH)
            axes.set_yticks(encoding.input_offsets[:-1], labels, size=8)
            axes.set_ylabel("Input, labelled at each column's first")
    else:
        mosaic = make_mosaic(images, choose_column_count(images, aspect_ratio=2))
        figure = Figure((11, 0.8 + min(8, max(2, 9.5 * mosaic.shape[0] / mosaic.shape[1]))))
        unit = "filter" if weights.ndim > 2 else "node"
        axes = figure.add_subplot(title=f"First-layer weights, a tile for each {unit}{subset}")
        hide_frame(axes).set_facecolor("#555555")
        if is_rgb_shape(field_shape):
            axes.imshow(np.nan_to_num(np.clip(0.5 + mosaic / (2 * limit), 0, 1), nan=1))
            axes.set_xlabel(f"Red, green and blue run from {-limit:.2g} to {limit:.2g}; gray is 0")
            return figure
        image = axes.imshow(mosaic, "RdBu_r", vmin=-limit, vmax=limit)
    figure.colorbar(image, label="Weight", extend="both", shrink=0.8, pad=0.02)
    return figure


@render_plot
def _plot_backqueries(model: Model, images: FloatArray) -> Figure:
    count = len(images)
    class_labels = truncate_labels(model.classes)[:count]
    if len(model.shape) == 1:
        figure = Figure((9, 2.8 + 0.2 * count))
        axes = figure.add_subplot(xlabel="Feature", ylabel="Class")
        image = axes.imshow(images[:, 0], cmap="gray_r", aspect="auto", vmin=0, vmax=1)
        axes.set_yticks(range(count), class_labels)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if labels := _get_feature_labels(model, images.shape[2]):
            axes.set_xticks(
                range(len(labels)), labels, rotation=45, ha="right", rotation_mode="anchor"
            )
        figure.colorbar(image, label="Input")
    else:
        column_count = min(count, 5 if count <= 20 else 10)
        figure = Figure((max(6, 1.4 * column_count), 0.5 + 1.6 * math.ceil(count / column_count)))
        draw_image_grid(figure, images, class_labels, column_count)
    legend = "" if is_rgb_shape(model.shape) else " (dark is a high input)"
    subset = f", the first {count} classes" if count < len(model.classes) else ""
    figure.suptitle(f"Backquery: each answer run backwards{legend}{subset}", size=11)
    return figure


def _get_feature_labels(model: Model, input_count: int) -> list[str]:
    """Return a tick label for each input, or [] if the inputs are unnamed or too many."""
    names = list(model.columns or ())
    if names and model.preprocessor.encoding and input_count <= _MAX_FEATURE_LABELS:
        names = model.preprocessor.encoding.list_input_names(names)
    if len(names) != input_count or input_count > _MAX_FEATURE_LABELS:
        return []
    return truncate_labels(names, _FEATURE_LABEL_WIDTH)


@render_plot
def plot_trace(trace: ForwardTrace) -> Figure:
    """Plot a panel for the input, for each hidden layer and for the class probabilities."""
    panel_count = len(trace.layers) + 2
    row_count = math.ceil(panel_count / _MAX_PANELS_PER_ROW)
    column_count = math.ceil(panel_count / row_count)
    figure = Figure((3.3 * column_count, 0.3 + 3.5 * row_count))
    outline = truncate_label(trace.model.outline, _MAX_OUTLINE_WIDTH)
    prediction = truncate_label(trace.prediction, 40)
    figure.suptitle(f"Through {outline}: the answer is {prediction}", wrap=True)
    input_axes, *hidden_axes, output_axes = (
        figure.add_subplot(row_count, column_count, number + 1) for number in range(panel_count)
    )

    _set_panel_title(input_axes, "Input", trace.inputs)
    if is_rgb_shape(trace.inputs.shape):
        pixels = (trace.inputs - trace.inputs.min()) / (np.ptp(trace.inputs) or 1)
        hide_frame(input_axes).imshow(pixels)
    else:
        _draw_activations(input_axes, trace.inputs, "Feature")
    for number, (axes, layer) in enumerate(zip(hidden_axes, trace.layers, strict=True), 1):
        _set_panel_title(axes, f"Layer {number}: {layer.name}", layer.activations)
        _draw_activations(axes, layer.activations, "Node")

    indices = trace.displayed_classes
    output_axes.barh(
        range(len(indices)),
        100 * trace.probabilities[indices],
        color=[ORANGE if index == trace.ranking[0] else BLUE for index in indices],
        tick_label=truncate_labels(trace.model.classes[indices]),
    )
    output_axes.set(xlim=(0, 100), xlabel="Probability (%)")
    output_axes.set_title("Output, by class", fontsize=10)
    output_axes.invert_yaxis()
    return figure


def _set_panel_title(axes: Axes, name: str, activations: FloatArray) -> None:
    title = f"{name} ({format_size(activations.shape)})"
    axes.set_title(textwrap.fill(title, _PANEL_TITLE_WIDTH), fontsize=10)


def _draw_activations(axes: Axes, activations: FloatArray, x_label: str) -> None:
    """Draw a vector as bars, or a feature map as a mosaic of its channels."""
    if activations.ndim == 1:
        axes.stairs(activations, np.arange(len(activations) + 1) - 0.5, fill=True, color=BLUE)
        axes.set(xlabel=x_label, ylabel="Value")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        return
    channels = np.atleast_3d(activations).transpose(2, 0, 1)[:_MAX_CHANNELS]
    mosaic = make_mosaic(channels, choose_column_count(channels, aspect_ratio=1))
    hide_frame(axes).imshow(mosaic, cmap="gray_r")
    axes.set_facecolor("#bcd9ea")
    prefix = f"{len(channels)} channels; " if len(channels) > 1 else ""
    axes.set_xlabel(f"{prefix}darker is larger")
