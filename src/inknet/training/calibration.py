"""Probability calibration: temperature scaling, with a bias correction for rare classes.

Label smoothing raises accuracy but makes a network underconfident, and overfitting makes it
overconfident. Both are corrected after training, from the logits of samples that were held out.

Guo et al., "On Calibration of Modern Neural Networks", ICML 2017.
Alexandari et al., "Maximum Likelihood with Bias-Corrected Calibration...", ICML 2020.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import exp, log

import numpy as np

from inknet._utils.typing import Array, IntArray
from inknet.nn.inputs import wrap_samples
from inknet.nn.model import Model

MIN_TEMPERATURE, MAX_TEMPERATURE = 0.05, 20.0
_RARE_CLASS_RATIO = 0.5  # A class is rare below this multiple of the mean class size.
_BIAS_ITERATIONS = 4
_MAX_BRACKET_WIDTH = 0.4  # In log temperature. Within it, the Brier score is nearly a parabola.
_SCALE_PRECISION = 4.0  # Of the Gaussian prior on the inverse temperature, whose mean is 1.
_BIAS_PSEUDOCOUNT = 2.0
_GOLDEN_SECTION = (5**0.5 - 1) / 2
_FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True)
class Calibration:
    """The map from logits z to softmax(z / temperature + biases).

    Attributes
    ----------
    temperature : float
    biases : ndarray of shape (class_count,)
        Zero except for rare classes, so that balanced data's predicted labels do not change.
    """

    temperature: float
    biases: Array

    @classmethod
    def from_model(cls, model: Model) -> Calibration | None:
        """Return the calibration that was applied to `model`, if any."""
        if model.temperature is not None:
            return cls(model.temperature, np.zeros(len(model.classes)))
        record = model.settings.get("calibration")
        return cls(record["temperature"], np.array(record["biases"])) if record else None

    def compute_probabilities(self, logits: Array) -> Array:
        """Return the probabilities for uncalibrated logits of shape (sample_count, class_count)."""
        return _softmax(np.ascontiguousarray((logits / self.temperature + self.biases).T)).T

    def apply_to(self, model: Model) -> Model:
        """Return a calibrated copy of the uncalibrated `model`.

        The map is folded into a linear output layer. Sigmoid outputs stay as they are, and the
        model stores the temperature.
        """
        if _has_sigmoid_outputs(model):
            return replace(model, temperature=self.temperature)
        model = _transform_logits(model, 1 / self.temperature, self.biases)
        settings = model.settings.copy()
        settings["calibration"] = {"temperature": self.temperature, "biases": self.biases.tolist()}
        return replace(model, settings=settings)

    def remove_from(self, model: Model) -> Model:
        """Return the weights of `model` as they were before `apply_to`, as a Model."""
        if _has_sigmoid_outputs(model):
            return replace(model, temperature=None)
        return _transform_logits(model, self.temperature, -self.biases * self.temperature)


def _has_sigmoid_outputs(model: Model) -> bool:
    return getattr(model.layers[-1], "activation", None) == "sigmoid"


def _transform_logits(model: Model, scale: float, offsets: Array) -> Model:
    weights, index = dict(model.weights), len(model.layers) - 1
    weights[f"{index}.weights"] = weights[f"{index}.weights"] * scale
    weights[f"{index}.bias"] = weights[f"{index}.bias"] * scale + offsets
    return replace(model, weights=weights)


def compute_logits(model: Model, samples: Array, threads: int) -> Array:
    """Return the output layer's preactivations, of shape (sample_count, class_count)."""
    outputs = model.outputs(wrap_samples(model, samples), threads)
    if not _has_sigmoid_outputs(model):
        return outputs
    outputs = np.clip(outputs, _FLOAT32.tiny, 1 - _FLOAT32.epsneg)
    return np.asarray(np.log(outputs / (1 - outputs)))


def find_rare_classes(class_counts: IntArray) -> Array:
    """Return a mask of the classes that occur, but under half as often as the mean class."""
    is_present = class_counts > 0
    return is_present & (class_counts < _RARE_CLASS_RATIO * class_counts[is_present].mean())


def fit_calibration(
    logits: Array,
    labels: IntArray,
    sample_weights: Array,
    prior: Array,
    has_bias: Array,
    min_temperature: float = MIN_TEMPERATURE,
) -> Calibration:
    """Find the temperature that minimises the Brier score.

    The log loss would favour a temperature that suits the few least likely labels, which leaves
    a larger calibration error. For each temperature, the biases are set by iterative scaling.

    Parameters
    ----------
    logits : ndarray of shape (sample_count, class_count)
        Of samples that the model was not trained on.
    labels : ndarray of shape (sample_count,)
        Class indices.
    sample_weights : ndarray of shape (sample_count,)
    prior : ndarray of shape (class_count,)
        Each class's weighted frequency in the training data.
    has_bias : boolean ndarray of shape (class_count,)
        The classes that get a bias, which makes their mean probability equal to their prior.
    min_temperature : float

    Returns
    -------
    Calibration
    """
    sample_count = len(labels)
    logits, weights = _to_class_major(logits, sample_weights)
    # As in Platt scaling, one pseudo-observation keeps error-free samples from implying certainty.
    targets = np.empty_like(logits)
    targets[:] = prior[:, None] / (sample_count + 1)
    targets[labels, np.arange(sample_count)] += sample_count / (sample_count + 1)

    def compute_brier_score(log_temperature: float) -> float:
        temperature = exp(log_temperature)
        scaled_logits = logits * np.float32(1 / temperature)
        if has_bias.any():
            scaled_logits += _match_prior(scaled_logits, weights, prior, has_bias)[:, None]
        errors = _softmax(scaled_logits)
        errors -= targets
        return float((np.einsum("ij,ij->j", errors, errors) * weights).sum(dtype=np.float64))

    bounds = log(min_temperature), log(MAX_TEMPERATURE)
    temperature = exp(_find_minimum(compute_brier_score, *bounds))
    return Calibration(temperature, _match_prior(logits / temperature, weights, prior, has_bias))


class LogLossCalibrator:
    """Fits calibrations by Newton's method on the log loss, quickly enough to run every epoch.

    It suits networks that are trained without label smoothing. A prior keeps the temperature near 1
    where the samples are few or have no error.

    Parameters
    ----------
    labels, sample_weights : ndarray of shape (sample_count,)
        Of held-out samples. The methods take their logits, of shape (sample_count, class_count).
    """

    def __init__(self, labels: IntArray, sample_weights: Array) -> None:
        self._labels, self._weights = labels, sample_weights
        self._label_positions = labels * len(labels) + np.arange(len(labels))
        self._scale = 1.0  # The inverse temperature, from which the next call starts.

    def evaluate_logits(self, logits: Array) -> tuple[float, float]:
        """Take one Newton step, and return the accuracy and the temperature-scaled log loss."""
        logits = _center_logits(logits)
        self._improve_scale(logits, 0.0)
        logits *= self._scale
        true_logits = logits.take(self._label_positions)
        losses = np.log(np.exp(logits).sum(axis=0)) - true_logits
        return float(np.mean(true_logits == 0)), float((losses * self._weights).mean(dtype=float))

    def fit(self, logits: Array, has_bias: Array) -> Calibration:
        """Return the calibration. Classes in the mask `has_bias` are matched to their counts."""
        logits, biases = _center_logits(logits), np.zeros((len(has_bias), 1), np.float32)
        counts = np.bincount(self._labels, self._weights, len(has_bias)) + _BIAS_PSEUDOCOUNT
        self._scale = 1.0
        for _ in range(_BIAS_ITERATIONS):
            self._improve_scale(logits, biases)
            if has_bias.any():
                sums = np.einsum("ij,j->i", _softmax(self._scale * logits + biases), self._weights)
                biases[has_bias, 0] += np.log(counts / (sums + _BIAS_PSEUDOCOUNT))[has_bias]
        return Calibration(1 / self._scale, biases[:, 0])

    def _improve_scale(self, logits: Array, biases: Array | float) -> None:
        weighted_logits = _softmax(self._scale * logits + biases) * logits
        means = weighted_logits.sum(axis=0)
        variances = (weighted_logits * logits).sum(axis=0) - means * means
        gradient = (self._weights * (means - logits.take(self._label_positions))).sum(dtype=float)
        curvature = (self._weights * variances).sum(dtype=float)
        step = (gradient + _SCALE_PRECISION * (self._scale - 1)) / (curvature + _SCALE_PRECISION)
        self._scale = max(self._scale / 2, 1 / MAX_TEMPERATURE, float(self._scale - step))


def _center_logits(logits: Array) -> Array:
    """Return a class-major copy in which each sample's maximum is 0."""
    transposed = np.array(logits.T, order="C")
    transposed -= transposed.max(axis=0)
    return transposed


def refine_biases(
    calibration: Calibration,
    logits: Array,
    fold_logits: Array,
    sample_weights: Array,
    has_bias: Array,
) -> Calibration:
    """Transfer the biases from the cross-validation models to the final model.

    The fold models take fewer steps, so their logits have another offset. The biases are adjusted
    until the final model's `logits` and `fold_logits`, both of samples that the model was trained
    on, give the same mean probabilities. The shapes are as in `fit_calibration`.
    """
    (logits, weights), (fold_logits, _) = (
        _to_class_major(values / calibration.temperature + calibration.biases, sample_weights)
        for values in (logits, fold_logits)
    )
    mean_probabilities = np.einsum("ij,j->i", _softmax(fold_logits), weights)
    corrections = _match_prior(logits, weights, mean_probabilities, has_bias)
    return replace(calibration, biases=calibration.biases + corrections)


def _to_class_major(logits: Array, sample_weights: Array) -> tuple[Array, Array]:
    """Return the logits transposed, which speeds up reductions, and the weights normalised."""
    weights = sample_weights / max(sample_weights.sum(), _FLOAT32.tiny)
    return np.array(logits.T, np.float32, order="C"), weights.astype(np.float32)


def _match_prior(logits: Array, weights: Array, prior: Array, has_bias: Array) -> Array:
    """Return the biases that bring each selected class's mean probability to its prior."""
    biases, has_bias = np.zeros(len(prior), np.float32), has_bias & (prior > 0)
    for _ in range(_BIAS_ITERATIONS if has_bias.any() else 0):
        probabilities = _softmax(logits + biases[:, None])[has_bias]
        mean_probabilities = np.einsum("ij,j->i", probabilities, weights) + _FLOAT32.tiny
        biases[has_bias] += np.log(prior[has_bias] / mean_probabilities)
    return biases


def _softmax(logits: Array) -> Array:
    """Normalise over axis 0."""
    values: Array = logits - logits.max(axis=0)
    np.exp(values, out=values)
    values *= 1 / values.sum(axis=0)
    return values


def _find_minimum(objective: Callable[[float], float], low: float, high: float) -> float:
    """Minimise a unimodal function on [low, high] by golden section, then one parabolic step."""
    values: dict[float, float] = {}
    left, right = high - _GOLDEN_SECTION * (high - low), low + _GOLDEN_SECTION * (high - low)
    values[left], values[right] = objective(left), objective(right)
    while high - low > _MAX_BRACKET_WIDTH:
        if values[left] < values[right]:
            high, right = right, left
            left = high - _GOLDEN_SECTION * (high - low)
            values[left] = objective(left)
        else:
            low, left = left, right
            right = low + _GOLDEN_SECTION * (high - low)
            values[right] = objective(right)
    # The best point and its neighbours bracket the minimum, which may be at a bound.
    first, middle, last = (
        (low, left, right) if values[left] < values[right] else (left, right, high)
    )
    for point in {first, last} - values.keys():
        values[point] = objective(point)
    first_slope = (values[middle] - values[first]) / (middle - first)
    last_slope = (values[last] - values[middle]) / (last - middle)
    if last_slope <= first_slope:
        return min(first, middle, last, key=values.__getitem__)
    vertex = (first + middle - first_slope * (last - first) / (last_slope - first_slope)) / 2
    return min(max(vertex, first), last)
