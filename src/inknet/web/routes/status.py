"""The route that the page loads its configuration from."""

from starlette.routing import Route

from inknet.web.routes import read, runs, teach
from inknet.web.routes.endpoint import ApiRequest, make_route
from inknet.web.tiles import JsonObject


def get_status(request: ApiRequest) -> JsonObject:
    """Return which built-in models are ready, the recipes' defaults, and the limits."""
    return {
        "ready": request.state.get_readiness(),
        "recipes": list(runs.get_default_settings().values()),
        "limits": {
            "layers": runs.MAX_HIDDEN_LAYERS,
            "nodes": runs.MAX_HIDDEN_NODES,
            "rate": runs.MAX_RATE,
            "epochs": runs.MAX_EPOCHS,
            "upload": read.MAX_UPLOAD_BYTES,
            "samples": teach.MAX_SAMPLES,
        },
    }


def make_routes() -> list[Route]:
    """Return this group's routes."""
    return [make_route("GET", "/status", get_status)]
