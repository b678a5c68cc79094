"""An inknet network in PyTorch and in JAX, for timing an epoch.

The peers get data that is already scaled, shuffled and float32, and apply no augmentation.
"""

from collections.abc import Sequence
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch import nn

from benchmarks.harness import Workload, measure_seconds, select_fastest_jax
from inknet import Dataset
from inknet.nn.layers import (
    Conv,
    Dense,
    Dropout,
    GlobalAveragePool,
    Layer,
    MaxPool,
    Residual,
    compute_shapes,
    initialize_weights,
)
from inknet.training.minibatch import compute_rate_multipliers

PEAK_RATE, SMOOTHING = 0.01, 0.1


def build_peer_epochs(
    data: Dataset, hidden_layers: Sequence[Layer], batch_size: int
) -> dict[str, Workload]:
    """Return a workload for each peer that trains for one epoch of full batches."""
    layers = [*hidden_layers, Dense(len(data.classes), "linear")]
    batch_size = min(batch_size, len(data))
    step_count = len(data) // batch_size
    row_count, image_shape = step_count * batch_size, compute_shapes([], data.shape)[0]
    samples = data.samples[:row_count].astype(np.float32) / data.samples.max()
    sample_shape = (-1,) if isinstance(layers[0], Dense) else image_shape
    samples = samples.reshape(step_count, batch_size, *sample_shape)
    labels = np.searchsorted(data.classes, data.labels[:row_count]).reshape(step_count, batch_size)
    return {
        "PyTorch": build_torch_epoch(build_torch_network(layers, image_shape), samples, labels),
        "JAX": select_fastest_jax(lambda: build_jax_epoch(samples, labels, layers, image_shape)),
    }


def measure_torch_epoch(
    training: Dataset, test: Dataset, hidden_layers: Sequence[Layer], batch_size: int = 64
) -> tuple[float, float]:
    """Return the seconds and the test accuracy of one epoch on 8-bit grayscale images."""
    torch.manual_seed(0)
    layers = [*hidden_layers, Dense(len(training.classes), "linear")]
    network = build_torch_network(layers, training.shape)
    order = np.random.default_rng(0).permutation(len(training))
    batches = order[: len(order) // batch_size * batch_size].reshape(-1, batch_size)
    samples = training.samples[batches].reshape(*batches.shape, *training.shape, 1)
    epoch = build_torch_epoch(network, samples / np.float32(255), training.labels[batches])
    seconds = measure_seconds(epoch)
    test_images = torch.from_numpy(test.samples / np.float32(255)).reshape(-1, 1, *test.shape)
    return seconds, float(np.mean(network.eval()(test_images).argmax(1).numpy() == test.labels))


class TorchResidual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def list_torch_modules(layers: Sequence[Layer], sample_shape) -> list[nn.Module]:
    modules = []
    for layer, shape in zip(layers, compute_shapes(layers, sample_shape), strict=False):
        match layer:
            case Conv():
                geometry = layer.size, layer.stride, layer.resolve_padding(shape)
                has_bias = not layer.batch_norm
                modules.append(nn.Conv2d(shape[2], layer.channels, *geometry, bias=has_bias))
                modules += [nn.BatchNorm2d(layer.channels)] * layer.batch_norm
            case MaxPool():  # Pooling before the ReLU gives the same result for less work.
                follows_relu = bool(modules) and isinstance(modules[-1], nn.ReLU)
                modules.insert(len(modules) - follows_relu, nn.MaxPool2d(layer.size))
            case Dense():
                modules += [nn.Flatten(), nn.Linear(prod(shape), layer.nodes)]
            case GlobalAveragePool():
                modules.append(nn.AdaptiveAvgPool2d(1))
            case Dropout():
                modules.append(nn.Dropout(layer.rate))
            case Residual():
                modules.append(TorchResidual(*list_torch_modules(layer.layers, shape)))
        if isinstance(layer, Conv | Dense) and layer.activation == "relu":
            modules.append(nn.ReLU(inplace=True))
    return modules


def build_torch_network(layers: Sequence[Layer], sample_shape) -> nn.Module:
    network = nn.Sequential(*list_torch_modules(layers, sample_shape))
    return network.to(memory_format=torch.channels_last)


def build_torch_epoch(network: nn.Module, samples, labels) -> Workload:
    fractions = (np.arange(len(samples)) + 0.5) / len(samples)
    rates = PEAK_RATE * compute_rate_multipliers("triangle", fractions)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    inputs, targets = torch.from_numpy(samples), torch.from_numpy(labels)
    if inputs.ndim == 5:
        inputs = inputs.permute(0, 1, 4, 2, 3)

    def run_epoch() -> None:
        for x, y, rate in zip(inputs, targets, rates.tolist(), strict=True):
            optimizer.param_groups[0]["lr"] = rate
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(x), y, label_smoothing=SMOOTHING).backward()
            optimizer.step()

    return run_epoch


def apply_jax_layers(layers: Sequence[Layer], weights, x, network_prefix: str = ""):
    """Return the network's outputs in training. Dropout and running statistics are left out."""
    has_pending_relu = False
    for index, layer in enumerate(layers):
        prefix = f"{network_prefix}{index}."
        if has_pending_relu and not isinstance(layer, MaxPool):
            x, has_pending_relu = jax.nn.relu(x), False
        match layer:
            case Conv():
                padding = [(layer.resolve_padding(x.shape[1:]),) * 2] * 2
                x = jax.lax.conv_general_dilated(
                    *(x, weights[f"{prefix}weights"], (layer.stride,) * 2, padding),
                    dimension_numbers=("NHWC", "HWIO", "NHWC"),
                )
                if layer.batch_norm:
                    x = jax.nn.standardize(x, (0, 1, 2)) * weights[f"{prefix}scale"]
            case MaxPool():
                (height, width, _), size = layer.compute_output_shape(x.shape[1:]), layer.size
                x = x[:, : height * size, : width * size]
                x = x.reshape(len(x), height, size, width, size, -1).max(axis=(2, 4))
            case Dense():
                x = x.reshape(len(x), -1) @ weights[f"{prefix}weights"]
            case GlobalAveragePool():
                x = x.mean((1, 2))
            case Residual():
                x = x + apply_jax_layers(layer.layers, weights, x, prefix)
        if isinstance(layer, Conv | Dense):
            x, has_pending_relu = x + weights[f"{prefix}bias"], layer.activation == "relu"
    return jax.nn.relu(x) if has_pending_relu else x


def build_jax_epoch(samples, labels, layers: Sequence[Layer], sample_shape) -> Workload:
    def compute_loss(weights, x, y):
        logits = apply_jax_layers(layers, weights, x)
        targets = optax.smooth_labels(jax.nn.one_hot(y, logits.shape[1]), SMOOTHING)
        return optax.softmax_cross_entropy(logits, targets).mean()

    def run_step(state, batch):
        weights, moments = state
        updates, moments = adamw.update(jax.grad(compute_loss)(weights, *batch), moments, weights)
        return (optax.apply_updates(weights, updates), moments), None

    adamw = optax.adamw(1e-3)
    weights = {
        name: jnp.moveaxis(array, 0, -1)
        for name, array in initialize_weights(layers, sample_shape, 0).items()
    }
    initial_state = weights, adamw.init(weights)
    data = jnp.asarray(samples), jnp.asarray(labels)
    if isinstance(layers[0], Dense):
        scan = jax.jit(lambda state, batches: jax.lax.scan(run_step, state, batches)[0])
        compiled_scan = scan.lower(initial_state, data).compile()
        return lambda: jax.block_until_ready(compiled_scan(initial_state, data))
    batches = list(zip(*data, strict=True))
    compiled_step = jax.jit(run_step).lower(initial_state, batches[0]).compile()

    def run_epoch() -> object:  # Convolutions are slower inside lax.scan than in a Python loop.
        state = initial_state
        for batch in batches:
            state, _ = compiled_step(state, batch)
        return jax.block_until_ready(state)

    return run_epoch
