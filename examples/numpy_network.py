"""The whole network in plain NumPy. `inknet.NeuralNetwork` is tested against this file."""

from itertools import pairwise

import numpy as np

# Each activation function, and its derivative in terms of its output y.
ACTIVATIONS = {
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), lambda y: y * (1 - y)),
    "tanh": (np.tanh, lambda y: 1 - y**2),
    "relu": (lambda x: np.maximum(x, 0), lambda y: y > 0),
}


class Network:
    def __init__(self, sizes, lr, *, seed=0, rule="book", bias=False, activation="sigmoid"):
        """`sizes` has the number of nodes in each layer, such as [784, 100, 10]."""
        rng = np.random.default_rng(seed)
        self.weights = [rng.normal(0, n**-0.5, (m, n)) for n, m in pairwise(sizes)]
        self.biases = [np.zeros(m) for m in sizes[1:]]
        self.activations = [ACTIVATIONS[activation]] * len(sizes[1:-1]) + [ACTIVATIONS["sigmoid"]]
        self.lr, self.rule, self.bias = lr, rule, bias

    def trace(self, inputs):
        """Return the inputs, followed by the outputs of each layer."""
        signals = [np.asarray(inputs, float)]
        for layer, (activate, _) in enumerate(self.activations):
            signals.append(activate(self.weights[layer] @ signals[-1] + self.biases[layer]))
        return signals

    def query(self, inputs):
        return self.trace(inputs)[-1]

    def train(self, inputs, targets):
        """Update the weights for one sample, from the last layer to the first."""
        signals = self.trace(inputs)
        error = targets - signals[-1]
        for layer, (_, derivative) in reversed(list(enumerate(self.activations))):
            delta = error * derivative(signals[layer + 1])
            # The book passes the error back. The true gradient passes back the delta.
            error = self.weights[layer].T @ (error if self.rule == "book" else delta)
            self.weights[layer] += np.outer(self.lr * delta, signals[layer])
            if self.bias:
                self.biases[layer] += self.lr * delta
