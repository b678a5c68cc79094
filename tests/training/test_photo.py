"""The `photo` recipe."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

import inknet
from inknet.nn.layers import count_multiplications
from inknet.training.recipes import resolve_recipe

RED, GREEN = (200, 30, 30), (30, 116, 30)  # The same gray level.


def draw_disc(color, rng, side=16):
    image = Image.new("RGB", (side, side))
    left, top = rng.integers(0, side // 2, 2).tolist()
    ImageDraw.Draw(image).ellipse((left, top, left + side // 2, top + side // 2), color)
    return image


def resolve_default_recipe(shape):
    data = inknet.Dataset(np.zeros((2, np.prod(shape)), np.uint8), np.arange(2), shape)
    return resolve_recipe(None, data, None, {})


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((28, 28), "book"), ((28, 28, 3), "photo"), ((8, 8), "photo"), ((784,), "table")],
)
def test_resolve_recipe_default_depends_on_shape(shape, expected):
    assert resolve_default_recipe(shape).name == expected


@pytest.mark.parametrize("shape", [(64, 64, 3), (96, 128, 3), (256, 256)])
def test_resolve_recipe_large_images_bound_the_cost(shape):
    reference_cost = count_multiplications(resolve_default_recipe((48, 48, 3)).layers, (48, 48, 3))
    assert count_multiplications(resolve_default_recipe(shape).layers, shape) < 2 * reference_cost


def test_train_color_directory_separates_colors_at_any_size(tmp_path):
    rng = np.random.default_rng(0)
    for name, color in ("red", RED), ("green", GREEN):
        (tmp_path / name).mkdir()
        for index in range(8):
            draw_disc(color, rng).save(tmp_path / name / f"{index}.png")
    model = inknet.train(tmp_path, epochs=60)
    assert (model.settings["name"], model.shape) == ("photo", (16, 16, 3))
    predictions = [model.predict(draw_disc(color, rng, 50)) for color in (RED, GREEN)]
    assert predictions == ["red", "green"]


def test_train_photo_mirrored_classes_stay_distinguishable():
    rng, labels = np.random.default_rng(0), np.arange(128) % 2
    images = rng.integers(0, 60, (128, 12, 12), np.uint8)
    images[:, 2:10, 3:5] = images[:, 8:10, 3:9] = 255
    images[labels == 1] = images[labels == 1, :, ::-1]
    model = inknet.train((images[:64], labels[:64]), epochs=60, calibrate=False)
    assert model.score(images[64:], labels[64:]) == 1


def test_train_muon_weights_are_independent_of_thread_count(mnist_train, monkeypatch):
    monkeypatch.setattr("inknet._utils.threads.get_max_threads", lambda: 3)
    first, second = (
        inknet.train(mnist_train[:256], "photo", epochs=1, threads=count) for count in (1, 3)
    )
    for name, weights in first.weights.items():
        np.testing.assert_array_equal(weights, second.weights[name])
