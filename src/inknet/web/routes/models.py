"""The routes that classify a drawing and expose a model's weights."""

import numpy as np
from starlette.responses import Response
from starlette.routing import Route

from inknet.data.pixels import MNIST_SHAPE
from inknet.errors import check_integer
from inknet.imaging.normalization import preprocess_digit
from inknet.nn.serialization import serialize_model
from inknet.web.routes.endpoint import ApiRequest, make_attachment, make_route
from inknet.web.tiles import JsonObject, encode_base64, serialize_activations, serialize_node

_MAX_MODELS_PER_REQUEST = 4


def predict_drawing(request: ApiRequest) -> JsonObject:
    """Return the drawing's glyph, and each requested model's activations for it."""
    model_ids = request.http.query_params.getlist("model") or ["reader"]
    check_integer("The number of models", len(model_ids), maximum=_MAX_MODELS_PER_REQUEST)
    if request.parse_integer("moving", 0, maximum=1):
        request.state.throttle_training()
    models = [request.state.get_model(model_id) for model_id in model_ids]
    # The drawing pad has no ruled lines, so long straight strokes must not be removed.
    glyph = (
        preprocess_digit(request.body, ruled=False)
        if request.body
        else np.zeros(MNIST_SHAPE, np.uint8)
    )
    return {
        "glyph": encode_base64(glyph),
        "models": [serialize_activations(model, glyph) for model in models],
    }


def get_node_weights(request: ApiRequest) -> JsonObject:
    """Return the incoming weights of one node or filter."""
    model = request.state.get_model(request.resource_id)
    layer_index, node_index = request.parse_integer("layer", 0), request.parse_integer("node", 0)
    return serialize_node(model, layer_index, node_index)


def download_model(request: ApiRequest) -> Response:
    """Return the model file."""
    model = request.state.get_model(request.resource_id)
    return make_attachment(serialize_model(model), "model.safetensors")


def make_routes() -> list[Route]:
    """Return this group's routes."""
    return [
        make_route("POST", "/look", predict_drawing),
        make_route("GET", "/models/{id}", download_model),
        make_route("GET", "/models/{id}/weights", get_node_weights),
    ]
