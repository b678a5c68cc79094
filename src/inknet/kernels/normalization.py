"""Per-channel sums and affine maps, and batch normalization (Ioffe and Szegedy) built on them.

Activations have shape (samples, pixels, channels), with the channels padded to whole vectors.
`sample_counts[step]` is the number of leading samples that are real, since an epoch's last batch
may be partial. The last count also applies to all later steps.
"""

from inknet._utils.typing import FloatArray, IntArray
from inknet.kernels.activations import LINEAR, activate, compute_activation_gradient
from inknet.kernels.jit.runtime import kernel
from inknet.kernels.jit.simd import (
    LANES,
    Vector,
    inline,
    load,
    load_scalar,
    mask_tail,
    maximum,
    sqrt,
    store,
    zeros,
)

EPSILON = 1e-5  # Added to the variance.
MOMENTUM = 0.1  # The weight of one full batch in the running statistics.
_PIXEL_BLOCK = 16  # Pixels that are summed in registers before the sums go to memory.


@inline
def _get_sample_count(step: int, sample_counts: IntArray) -> int:
    return int(load_scalar(sample_counts, min(step, len(sample_counts) - 1)))


@kernel
def combine_channels(
    step: int,
    sample_counts: IntArray,
    x: FloatArray,
    y: FloatArray,
    coefficients: FloatArray,
    activation: int,
    out: FloatArray,
) -> None:
    """Write `activation(a * x + b * y + c)` to `out`, or zero for samples that are not real.

    `coefficients` has shape (3, channels), with the rows a, b and c. `activation` is a code of
    `kernels.activations`. `out` may be `x` or `y`.
    """
    channel_count, sample_count = out.shape[2], _get_sample_count(step, sample_counts)
    for sample in range(len(out)):
        real_count = channel_count if sample < sample_count else 0
        for pixel in range(out.shape[1]):
            for channel in range(0, channel_count, LANES):
                index = sample, pixel, channel
                value = load(coefficients, (2, channel))
                value += load(coefficients, (0, channel)) * load(x, index)
                value += load(coefficients, (1, channel)) * load(y, index)
                value = activate(value, activation)
                if real_count - channel < LANES:
                    value = mask_tail(value, real_count - channel)
                store(out, index, value)


@kernel
def sum_channel_moments(
    step: int,
    sample_counts: IntArray,
    values: FloatArray,
    activation: int,
    outputs: FloatArray,
    factors: FloatArray,
    sums: FloatArray,
) -> None:
    """Write each channel's sum of `values` and of `values * factors` to `sums`, (2, channels).

    Unless `activation` is LINEAR, `values` is the gradient of that activation's `outputs`, and is
    first backpropagated through it in place.
    """
    pixel_count, channel_count = values.shape[1:]
    for channel in range(0, channel_count, LANES):
        store(sums, (0, channel), zeros())
        store(sums, (1, channel), zeros())
    for sample in range(_get_sample_count(step, sample_counts)):
        for first_pixel in range(0, pixel_count, _PIXEL_BLOCK):
            for channel in range(0, channel_count, LANES):
                total = product_total = zeros()
                for pixel in range(first_pixel, min(first_pixel + _PIXEL_BLOCK, pixel_count)):
                    index = sample, pixel, channel
                    value = load(values, index)
                    if activation != LINEAR:
                        value = compute_activation_gradient(value, load(outputs, index), activation)
                        store(values, index, value)
                    total += value
                    product_total += value * load(factors, index)
                store(sums, (0, channel), load(sums, (0, channel)) + total)
                store(sums, (1, channel), load(sums, (1, channel)) + product_total)


@inline
def _sum_shards(partial_sums: FloatArray, row: int, channel: int) -> Vector:
    total = zeros()
    for shard in range(len(partial_sums)):
        total += load(partial_sums, (shard, row, channel))
    return total


@kernel
def compute_batch_statistics(
    step: int,
    sample_counts: IntArray,
    pixel_count: int,
    partial_sums: FloatArray,
    scale: FloatArray,
    bias: FloatArray,
    statistics: FloatArray,
    running: FloatArray,
    coefficients: FloatArray,
) -> None:
    """Turn a batch's sums into the affine map that normalizes it.

    Parameters
    ----------
    step, sample_counts
        For the whole batch. `sample_counts[0]` is the size of a full batch.
    pixel_count
        Pixels in one sample.
    partial_sums : (shards, 2, channels)
        Each shard's sums of the inputs and of their squares.
    scale, bias : (channels,)
    statistics : (2, channels)
        Receives the mean and the reciprocal standard deviation.
    running : (3, channels)
        The running mean, variance and count of full batches, which are updated. They are plain
        averages until MOMENTUM weighs a batch more, so their initial values leave no bias.
    coefficients : (3, channels)
        Receives rows 0 and 2 of `combine_channels`' argument.
    """
    sample_count = _get_sample_count(step, sample_counts)
    value_count, weight = sample_count * pixel_count, sample_count / load_scalar(sample_counts, 0)
    for channel in range(0, len(scale), LANES):
        mean = _sum_shards(partial_sums, 0, channel) / value_count
        variance = _sum_shards(partial_sums, 1, channel) / value_count - mean * mean
        variance = maximum(variance, zeros())
        reciprocal_std = 1.0 / sqrt(variance + EPSILON)
        store(statistics, (0, channel), mean)
        store(statistics, (1, channel), reciprocal_std)
        slope = load(scale, channel) * reciprocal_std
        store(coefficients, (0, channel), slope)
        store(coefficients, (2, channel), load(bias, channel) - slope * mean)

        batch_count = load(running, (2, channel)) + weight
        rate = maximum(weight / batch_count, zeros() + weight * MOMENTUM)
        old_mean, old_variance = load(running, (0, channel)), load(running, (1, channel))
        unbiased_variance = variance * (value_count / max(1, value_count - 1))
        store(running, (0, channel), old_mean + rate * (mean - old_mean))
        store(running, (1, channel), old_variance + rate * (unbiased_variance - old_variance))
        store(running, (2, channel), batch_count)


@kernel
def compute_batch_norm_gradients(
    step: int,
    sample_counts: IntArray,
    pixel_count: int,
    partial_sums: FloatArray,
    scale: FloatArray,
    statistics: FloatArray,
    gradients: FloatArray,
    coefficients: FloatArray,
) -> None:
    """Compute the parameters' gradients, and the affine map that gives the inputs' gradient.

    Parameters
    ----------
    step, sample_counts, pixel_count, scale, statistics
        As in `compute_batch_statistics`.
    partial_sums : (shards, 2, channels)
        Each shard's sums of the outputs' gradient and of its product with the inputs.
    gradients : (2, channels)
        Receives the gradients of the bias and of the scale.
    coefficients : (3, channels)
        Receives `combine_channels`' argument, for x = the outputs' gradient and y = the inputs.
    """
    value_count = _get_sample_count(step, sample_counts) * pixel_count
    for channel in range(0, len(scale), LANES):
        mean, reciprocal_std = load(statistics, (0, channel)), load(statistics, (1, channel))
        bias_gradient = _sum_shards(partial_sums, 0, channel)
        centered_sum = _sum_shards(partial_sums, 1, channel) - mean * bias_gradient
        scale_gradient = centered_sum * reciprocal_std
        store(gradients, (0, channel), bias_gradient)
        store(gradients, (1, channel), scale_gradient)
        slope = load(scale, channel) * reciprocal_std
        input_slope = slope * scale_gradient * reciprocal_std / -value_count
        intercept = slope * bias_gradient / -value_count - input_slope * mean
        store(coefficients, (0, channel), slope)
        store(coefficients, (1, channel), input_slope)
        store(coefficients, (2, channel), intercept)
