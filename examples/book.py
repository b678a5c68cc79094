"""The book's whole job: read the CSV files, scale, train record by record, keep a scorecard.

inknet convert mnist:train -o mnist_train.csv
inknet convert mnist:test -o mnist_test.csv
python examples/book.py mnist_train.csv mnist_test.csv
"""

import sys

import numpy as np

from inknet import NeuralNetwork

EPOCHS = 5


def read_records(path):
    """Yield each line's label, and its pixels scaled to the range 0.01 to 1."""
    for line in np.loadtxt(path, delimiter=",", dtype=np.uint8):
        yield line[0], line[1:] / 255 * 0.99 + 0.01


train_path, test_path = sys.argv[1:]
net = NeuralNetwork(784, 200, 10, 0.1, seed=0)

for _ in range(EPOCHS):
    for digit, inputs in read_records(train_path):
        targets = np.full(10, 0.01)
        targets[digit] = 0.99
        net.train(inputs, targets)

scorecard = [net.query(inputs).argmax() == digit for digit, inputs in read_records(test_path)]
print(f"Score: {np.mean(scorecard):.4f}")
