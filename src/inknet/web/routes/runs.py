"""The routes that start, poll, control and delete training runs."""

from starlette.routing import Route

from inknet._utils.formatting import quote_text
from inknet.errors import InknetError, check_choice, check_integer
from inknet.training.recipes import RECIPES, Recipe, parse_hidden_sizes
from inknet.web.jobs import serialize_settings
from inknet.web.routes.endpoint import ApiRequest, make_route
from inknet.web.tiles import JsonObject

MAX_HIDDEN_LAYERS = 3
MAX_HIDDEN_NODES = 1000
MAX_RATE = 100
MAX_EPOCHS = 50
_MAX_HIDDEN_LENGTH = 40  # characters
_SETTING_NAMES = "recipe", "hidden", "rate", "epochs", "pace"
# The page trains on MNIST. `table` is not for images, and `photo` would mirror the digits.
_EXCLUDED_RECIPES = {"table", "photo"}


def get_default_settings() -> dict[str, JsonObject]:
    """Return the default settings of each recipe that the page offers, by recipe name."""
    return {
        name: serialize_settings(recipe) | {"epochs": min(recipe.epochs, MAX_EPOCHS)}
        for name, recipe in RECIPES.items()
        if name not in _EXCLUDED_RECIPES
    }


def start_run(request: ApiRequest) -> JsonObject:
    """Start a run with the body's settings, and return its status."""
    overrides = request.parse_json()
    job = request.state.start_job(_build_recipe(overrides), overrides.get("pace", "full"))
    return job.poll_status()


def get_run(request: ApiRequest) -> JsonObject:
    """Return a run's status, without its first `since` points."""
    return request.state.get_job(request.resource_id).poll_status(request.parse_integer("since", 0))


def update_run(request: ApiRequest) -> JsonObject:
    """Change a run's state, its pace, or both."""
    changes = request.parse_json()
    job = request.state.get_job(request.resource_id)
    job.set_controls(changes.get("state"), changes.get("pace"))
    return {}


def delete_run(request: ApiRequest) -> JsonObject:
    """Stop a run and discard its model."""
    request.state.delete_job(request.resource_id)
    return {}


def _build_recipe(overrides: JsonObject) -> Recipe:
    """Return the requested recipe with `overrides` applied, if they are within the limits."""
    for name in overrides:
        check_choice("A setting", name, _SETTING_NAMES)
    defaults, recipe_name = get_default_settings(), overrides.get("recipe", "book")
    check_choice("recipe", recipe_name, defaults)
    settings = defaults[recipe_name] | overrides
    hidden, rate, epochs = str(settings["hidden"]), settings["rate"], settings["epochs"]
    if len(hidden) > _MAX_HIDDEN_LENGTH:
        raise InknetError(
            f"hidden must be layer sizes such as 200 or 200x100, got {quote_text(hidden)}."
        )
    sizes = parse_hidden_sizes(hidden)
    check_integer("The number of hidden layers", len(sizes), minimum=0, maximum=MAX_HIDDEN_LAYERS)
    for size in sizes:
        check_integer("A hidden layer's size", size, maximum=MAX_HIDDEN_NODES)
    check_integer("epochs", epochs, maximum=MAX_EPOCHS)
    if type(rate) not in (int, float) or not 0 < rate <= MAX_RATE:
        raise InknetError(
            f"rate must be a number above 0 and at most {MAX_RATE}, got {quote_text(rate)}."
        )
    return RECIPES[recipe_name].with_options(hidden=sizes, rate=rate, epochs=epochs)


def make_routes() -> list[Route]:
    """Return this group's routes."""
    return [
        make_route("POST", "/runs", start_run),
        make_route("GET", "/runs/{id}", get_run),
        make_route("PATCH", "/runs/{id}", update_run),
        make_route("DELETE", "/runs/{id}", delete_run),
    ]
