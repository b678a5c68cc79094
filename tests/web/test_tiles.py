import json
from base64 import b64decode
from dataclasses import replace

import pytest

import inknet
from inknet.nn.layers import Conv, Dense, Dropout, GlobalAveragePool, MaxPool, Residual
from inknet.web.tiles import serialize_activations, serialize_node, serialize_weight_images


@pytest.mark.parametrize(
    ("layers", "expected_shapes"),
    [
        pytest.param([], [], id="no-hidden-layer"),
        pytest.param(
            [
                Conv(4, 3, padding=1, stride=2, batch_norm=True),
                Residual([Conv(6, 3, padding=1), Conv(4, 3, padding=1, batch_norm=True)]),
                MaxPool(),
                Conv(8, 3),
                GlobalAveragePool(),
            ],
            [(4, 14, 14), (4, 7, 7), (8, 5, 5)],
            id="residual-convolutions",
        ),
        pytest.param(
            [Dense(8), Dropout(0.1), Residual([Dense(5), Dense(8)])],
            [(8, 1, 1), (8, 1, 1)],
            id="residual-dense",
        ),
    ],
)
def test_tiles_for_any_layer_type_cover_each_weighted_layer(mnist_test, layers, expected_shapes):
    model = inknet.train(mnist_test[:100], "dense", layers=layers, epochs=1, calibrate=False)
    view = serialize_activations(model, mnist_test.samples[0].reshape(28, 28))
    assert [layer["shape"] for layer in view["hidden"]] == expected_shapes
    assert view["output_layer"] == len(layers)
    for layer in view["hidden"]:
        assert serialize_node(model, layer["layer"], layer["shape"][0] - 1)["largest"] > 0
    assert serialize_node(model, view["output_layer"], 9)["largest"] > 0
    images = json.loads(json.dumps(serialize_weight_images(model)))
    assert images["weights"]["signed"]
    assert images["backquery"] is None


def test_tiles_for_near_zero_node_use_layer_scale(book_model):
    weights = book_model.weights["0.weights"].copy()
    weights[0] *= 1e-4
    model = replace(book_model, weights={**book_model.weights, "0.weights": weights})
    tiles = serialize_node(model, 0, 0)
    assert tiles["largest"] < 0.001 * tiles["full_scale"]
    assert set(b64decode(serialize_weight_images(model)["weights"]["pixels"])[:784]) == {128}
