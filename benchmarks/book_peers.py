"""The book's rule in NumPy and in JAX. As a script, it is the book's whole program."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
from scipy.special import expit


class BookNetwork:
    """A network in the book's style: float64, column vectors, and a full matrix per update."""

    def __init__(self, input_count: int, hidden_count: int, output_count: int, lr: float) -> None:
        rng = np.random.default_rng(0)
        self.wih = rng.normal(0, input_count**-0.5, (hidden_count, input_count))
        self.who = rng.normal(0, hidden_count**-0.5, (output_count, hidden_count))
        self.lr = lr

    def query(self, inputs: np.ndarray) -> np.ndarray:
        return expit(self.who @ expit(self.wih @ np.array(inputs, ndmin=2).T))

    def train(self, inputs: np.ndarray, targets: np.ndarray) -> None:
        x = np.array(inputs, ndmin=2).T
        h = expit(self.wih @ x)
        o = expit(self.who @ h)
        output_error = np.array(targets, ndmin=2).T - o
        hidden_error = self.who.T @ output_error
        self.who += self.lr * np.dot(output_error * o * (1 - o), h.T)
        self.wih += self.lr * np.dot(hidden_error * h * (1 - h), x.T)


def parse_record(line: str) -> tuple[int, np.ndarray]:
    """Return a CSV line's label, and its pixels on the book's scale."""
    label, *pixels = line.split(",")
    return int(label), np.asarray(pixels, float) / 255 * 0.99 + 0.01


def train_book_epoch(net: BookNetwork, csv_lines: Iterable[str]) -> None:
    """Train for an epoch, parsing each line as the book's program does."""
    for label, inputs in map(parse_record, csv_lines):
        targets = np.full(len(net.who), 0.01)
        targets[label] = 0.99
        net.train(inputs, targets)


def build_jax_epoch(
    rows: np.ndarray, targets: np.ndarray, hidden_count: int
) -> Callable[[], object]:
    """Return a compiled `lax.scan` epoch over float32 device arrays, in its faster layout."""
    import jax
    import jax.numpy as jnp

    from benchmarks.harness import select_fastest_jax

    net = BookNetwork(rows.shape[1], hidden_count, targets.shape[1], 0.1)

    def build_variant(is_transposed: bool) -> Callable[[], object]:
        data = jnp.asarray(rows, jnp.float32), jnp.asarray(targets, jnp.float32)

        def train_sample(weights, sample):
            (wih, who), (x, t) = weights, sample
            h = jax.nn.sigmoid(x @ wih if is_transposed else wih @ x)
            o = jax.nn.sigmoid(who @ h)
            delta = net.lr * ((t - o) @ who) * h * (1 - h)
            wih += jnp.outer(x, delta) if is_transposed else jnp.outer(delta, x)
            return (wih, who + jnp.outer(net.lr * (t - o) * o * (1 - o), h)), None

        matrices = net.wih.T if is_transposed else net.wih, net.who
        initial_weights = tuple(jnp.asarray(matrix, jnp.float32) for matrix in matrices)
        epoch = jax.jit(lambda weights, samples: jax.lax.scan(train_sample, weights, samples)[0])
        compiled = epoch.lower(initial_weights, data).compile()
        return lambda: jax.block_until_ready(compiled(initial_weights, data))

    return select_fastest_jax(partial(build_variant, False), partial(build_variant, True))


if __name__ == "__main__":
    train_lines, test_lines = (Path(name).read_text().splitlines() for name in sys.argv[1:])
    network = BookNetwork(784, 200, 10, 0.1)
    for _ in range(10):
        train_book_epoch(network, train_lines)
    records = map(parse_record, test_lines)
    print(np.mean([network.query(inputs).argmax() == label for label, inputs in records]))
