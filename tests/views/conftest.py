"""Small datasets and models of each type that the views handle."""

import numpy as np
import pytest

import inknet
from inknet.nn.layers import GlobalAveragePool, Residual


@pytest.fixture(scope="session")
def table_data():
    """A table whose names contain TeX, HTML, CJK characters and a terminal escape sequence."""
    class_indices = np.arange(90) % 3
    labels = np.array([r"$\oops$", "猫", "\x1b[31m"])[class_indices]
    samples = np.random.default_rng(0).normal(size=(90, 3)) + np.eye(3)[class_indices]
    return inknet.Dataset(samples.astype(np.float32), labels, (3,), columns=("$a$", "b_", "<c>"))


@pytest.fixture(scope="session")
def color_data():
    """Noisy 8×8 RGB images, each labelled with the index of its brightest channel."""
    labels = np.arange(90) % 3
    images = np.random.default_rng(0).integers(0, 100, (90, 8, 8, 3), np.uint8)
    images[np.arange(90), :, :, labels] += 150
    return inknet.Dataset(images.reshape(90, -1), labels, (8, 8, 3))


@pytest.fixture(scope="session")
def models(mnist_test, table_data, color_data):
    layers = [inknet.Conv(4), inknet.MaxPool(), inknet.Dropout(0.1), inknet.Dense(12)]
    residual_layers = [
        Residual([inknet.Conv(3, 3, padding=1)]),
        inknet.Conv(5, 3, padding=1, stride=2, batch_norm=True),
        GlobalAveragePool(),
    ]
    return {
        "residual": inknet.train(
            color_data, "fast", layers=residual_layers, epochs=1, straighten=False
        ),
        "book": inknet.train(mnist_test[:2000], hidden=30, epochs=3, validation=0.1),
        "conv": inknet.train(mnist_test[:300], "fast", layers=layers, epochs=1),
        "table": inknet.train(table_data, "book", hidden=5),
        "color": inknet.train(color_data, "book", hidden=6),
    }


@pytest.fixture
def model_files(models, tmp_path):
    """Save each of `models` under its name, in the working directory of `run_cli`."""
    for name, model in models.items():
        model.save(tmp_path / name)
