"""Recipes: the layers and hyperparameters of a training run, as plain data."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from math import ceil, log2, prod
from typing import Any

from inknet._utils.formatting import format_list
from inknet._utils.typing import Shape
from inknet.data.dataset import Dataset
from inknet.data.pixels import MNIST_SHAPE
from inknet.errors import InknetError, check_choice, check_integer, check_number
from inknet.nn.layers import (
    Conv,
    Dense,
    Dropout,
    Layer,
    MaxPool,
    Residual,
    deserialize_layer,
    serialize_layer,
)
from inknet.nn.model import Model
from inknet.training.augmentation import Distortion
from inknet.training.members import widen_layers

RULES = ("book", "gradient")
INITS = ("fan_in", "fan_out", "uniform")
BOOK_ACTIVATIONS = ("sigmoid", "tanh", "relu")
MAX_EPOCHS, _MAX_BATCH_SIZE, _MAX_MEMBERS = 1_000_000, 65_536, 64
_REFERENCE_ROW_COUNT = 60_000  # The built-in recipes' epochs are for this many samples or more.
_MAX_ENSEMBLE_EPOCHS = 60
_MANY_CLASSES, _CLASS_POWER = 10, 0.75  # An ensemble's steps grow as this power of the class count.
_MAX_WIDENED_INPUTS = 10_000
_MAX_PHOTO_SIDE, _STEM_CHANNELS = 48, 16
_MAX_SMALL_PHOTO_ROWS = 20_000

_BOOK_ONLY_FIELDS = ("rule", "init")
_MINIBATCH_ONLY_FIELDS = (
    "batch",
    "schedule",
    "weight_decay",
    "momentum",
    "smoothing",
    "class_weights",
    "members",
)

# The keys of stored model files, each with the attribute that it holds. Never change a key.
_ATTRIBUTES_BY_KEY = {
    "name": "name",
    "layers": "layers",
    "rate": "rate",
    "epochs": "epochs",
    "optimiser": "optimiser",
    "rule": "rule",
    "init": "init",
    "batch": "batch",
    "schedule": "schedule",
    "least_steps": "least_steps",
    "weight_decay": "weight_decay",
    "momentum": "momentum",
    "smoothing": "smoothing",
    "class_weights": "class_weights",
    "straighten": "straighten",
    "distortion": "distortion",
    "fade": "fade",
    "patience": "patience",
    "calibrate": "calibrate",
    "members": "members",
}
_DISTORTION_ATTRIBUTES_BY_KEY = {
    "rotation": "rotation",
    "zoom": "zoom",
    "shear": "shear",
    "shift": "shift",
    "elastic": "elastic",
    "flip": "flip",
}
# The keys of `Model.settings` that describe the data and the run, not the recipe.
_RUN_KEYS = {
    "seed",
    "samples",
    "shuffled",
    "bright_share",
    "light_background",
    "stopped",
    "best_epoch",
    "validation_score",
    "validation_metrics",
    "calibration",
    "rejects",
}


def parse_hidden_sizes(hidden: int | str | Sequence[int]) -> list[int]:
    """Return the layer sizes in 200, "200x100" or [200, 100]. "0" and [] mean no hidden layer."""
    if not isinstance(hidden, str):
        return list(hidden) if isinstance(hidden, Iterable) else [hidden]
    tokens = hidden.lower().replace("×", "x").split("x")
    if not all(token.strip().isdecimal() for token in tokens):
        raise InknetError(f"hidden must be layer sizes such as 200 or 200x100, got {hidden!r}.")
    return [] if hidden.strip() == "0" else [int(token) for token in tokens]


@dataclass(frozen=True)
class Recipe:
    """The hidden layers and hyperparameters of a training run.

    docs/training.md describes each field. `layers` excludes the output layer. `optimiser="book"`
    selects the book's network, which is updated after every sample.
    """

    name: str
    layers: tuple[Layer, ...]
    rate: float
    epochs: int
    optimiser: str = "adamw"
    rule: str | None = None
    init: str = "fan_in"
    batch: int = 64
    schedule: str = "triangle"
    least_steps: int = 0
    weight_decay: float = 0.0
    momentum: float = 0.9
    smoothing: float = 0.0
    class_weights: str | Mapping[Any, float] | None = None
    straighten: bool = False
    distortion: Distortion | None = None
    fade: float = 0.0
    patience: int | None = None
    calibrate: bool = False
    members: int = 1

    def __post_init__(self) -> None:
        check_number("rate", self.rate)
        check_integer("epochs", self.epochs, maximum=MAX_EPOCHS)
        check_integer("batch", self.batch, maximum=_MAX_BATCH_SIZE)
        check_integer("members", self.members, maximum=_MAX_MEMBERS)
        check_integer("least_steps", self.least_steps, minimum=0)
        check_integer("patience", 1 if self.patience is None else self.patience)
        check_choice("optimiser", self.optimiser, ("book", "adamw", "sgd", "muon"))
        check_choice("rule", self.rule or "book", RULES)
        check_choice("init", self.init, INITS)
        check_choice("schedule", self.schedule, ("triangle", "cosine", "constant"))
        check_number("weight_decay", self.weight_decay)
        for name in "momentum", "smoothing", "fade":
            check_number(name, getattr(self, name), below=1)
        if not all(isinstance(layer, Layer) for layer in self.layers):
            raise InknetError(
                f"layers must be a list of layers, such as Dense or Conv, got {self.layers!r}."
            )
        if not isinstance(self.distortion, Distortion | None):
            raise InknetError(
                f"distortion must be an inknet.Distortion or None, got {self.distortion!r}."
            )

    @property
    def is_book(self) -> bool:
        """Whether the recipe trains the book's network, one sample at a time."""
        return self.optimiser == "book"

    @property
    def is_ensemble(self) -> bool:
        """Whether the recipe trains several networks on an encoded table, and merges them."""
        return self.members > 1

    def make_hidden_layer(self, node_count: int) -> Dense:
        """Return a hidden layer. A book recipe's has the activation and bias of its first."""
        if not self.is_book:
            return Dense(node_count, "relu")
        if self.layers and isinstance(first_layer := self.layers[0], Dense):
            return replace(first_layer, nodes=node_count)
        return Dense(node_count, "sigmoid", bias=False)

    def make_output_layer(self, class_count: int) -> Dense:
        """Return the output layer: logits, or for a book recipe sigmoids."""
        activation = "sigmoid" if self.is_book else "linear"
        return replace(self.make_hidden_layer(class_count), activation=activation)

    def with_options(self, **options: Any) -> Recipe:
        """Return a copy with some fields replaced.

        Parameters
        ----------
        **options
            Fields of Recipe, or `hidden` for new sizes of the dense layers. `epochs` resets
            `least_steps` and an ensemble's `patience`, so that exactly that many epochs run.

        Raises
        ------
        InknetError
            If an option is unknown or invalid, or would have no effect on this recipe.
        """
        for name in options:
            check_choice("An option", name, ["hidden", *(field.name for field in fields(self))])
        hidden = options.pop("hidden", None)
        if "epochs" in options:
            options.setdefault("least_steps", 0)
            options.setdefault("patience", None if self.is_ensemble else self.patience)
        options["layers"] = tuple(options.get("layers", self.layers))
        recipe = replace(self, **options)
        if hidden is not None:
            recipe = recipe._resize_dense_layers(parse_hidden_sizes(hidden))
        recipe._check_fields_apply()
        return recipe

    def _resize_dense_layers(self, sizes: list[int]) -> Recipe:
        first_index = [*map(type, self.layers), Dense].index(Dense)
        dense_layers = [self.make_hidden_layer(size) for size in sizes]
        trailing = [layer for layer in self.layers[first_index:] if not isinstance(layer, Dense)]
        return replace(self, layers=(*self.layers[:first_index], *dense_layers, *trailing))

    def _check_fields_apply(self) -> None:
        for name in _MINIBATCH_ONLY_FIELDS if self.is_book else _BOOK_ONLY_FIELDS:
            if (value := getattr(self, name)) != getattr(Recipe, name):
                recipes = "mini-batch recipes, such as dense" if self.is_book else "book recipe"
                raise InknetError(
                    f"{name}={value!r} applies only to the {recipes}; the recipe is {self.name}."
                )
        if self.is_ensemble and not all(isinstance(x, Dense | Dropout) for x in self.layers):
            raise InknetError(
                f"The {self.name} recipe's layers must be Dense or Dropout, got {self.layers}."
            )
        if self.is_book and not all(
            isinstance(layer, Dense)
            and layer.activation in BOOK_ACTIVATIONS
            and layer == self.make_hidden_layer(layer.nodes)
            for layer in self.layers
        ):
            raise InknetError(
                "The book recipe's layers must be Dense layers with the same bias and activation "
                f"({', '.join(BOOK_ACTIVATIONS)}), got {list(self.layers)}. For other layers, "
                'use recipe="dense".'
            )

    def complete(self, row_count: int, class_count: int = 2) -> Recipe:
        """Return a copy with `rule` and `epochs` decided for `row_count` training samples."""
        if self.is_book:
            # The book's rule trains deeper networks, and other activations, badly.
            is_classic = len(self.layers) < 2 and self.make_hidden_layer(1).activation == "sigmoid"
            return replace(self, rule=self.rule or ("book" if is_classic else "gradient"))
        if not self.least_steps:
            return self
        if self.is_ensemble:
            return self._complete_ensemble(row_count, class_count)
        scaled_epochs = round(self.epochs * max(1, _REFERENCE_ROW_COUNT / row_count) ** 0.5)
        min_epochs = ceil(self.least_steps / ceil(row_count / self.batch))
        return replace(self, epochs=max(scaled_epochs, min_epochs), least_steps=0)

    def _complete_ensemble(self, row_count: int, class_count: int) -> Recipe:
        """Take about `least_steps` steps, or more for many classes, within limits on the epochs."""
        step_count = (
            self.least_steps
            * (min(class_count, _MANY_CLASSES) if class_count > 2 else 1) ** _CLASS_POWER
        )
        epochs = min(_MAX_ENSEMBLE_EPOCHS, round(step_count * self.batch / row_count))
        return replace(self, epochs=max(self.epochs, epochs), least_steps=0)

    def to_json(self) -> dict[str, Any]:
        """Return the recipe as the JSON object that `Model.settings` includes."""
        values = {key: getattr(self, name) for key, name in _ATTRIBUTES_BY_KEY.items()}
        values["layers"] = [serialize_layer(layer) for layer in self.layers]
        if isinstance(self.class_weights, Mapping):
            values["class_weights"] = {
                str(label): weight for label, weight in self.class_weights.items()
            }
        if self.distortion:
            values["distortion"] = {
                key: getattr(self.distortion, name)
                for key, name in _DISTORTION_ATTRIBUTES_BY_KEY.items()
            }
        return values

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> Recipe:
        """Return the recipe in `settings`, which is a `Model.settings` or a result of `to_json`.

        Raises
        ------
        InknetError
            If a key is unknown, a required key is missing, or a value is invalid.
        """
        values = {key: value for key, value in settings.items() if key not in _RUN_KEYS}
        arguments = _map_keys_to_attributes(values, _ATTRIBUTES_BY_KEY)
        try:
            arguments["layers"] = tuple(map(deserialize_layer, arguments["layers"]))
            if (distortion := arguments.get("distortion")) is not None:
                limits = _map_keys_to_attributes(distortion, _DISTORTION_ATTRIBUTES_BY_KEY)
                arguments["distortion"] = Distortion(**limits)
            return cls(**arguments)
        except (KeyError, TypeError) as error:
            raise InknetError(
                "The model's settings hold no valid recipe; expected the keys name, layers, rate "
                f"and epochs ({error!r})."
            ) from error


def _map_keys_to_attributes(
    values: Mapping[str, Any], attributes_by_key: Mapping[str, str]
) -> dict[str, Any]:
    if unknown_keys := [key for key in values if key not in attributes_by_key]:
        raise InknetError(
            f"The model's settings have unknown keys: {format_list(unknown_keys)}. Expected only "
            f"{', '.join(attributes_by_key)}. If a newer inknet wrote them, upgrade."
        )
    return {attributes_by_key[key]: values[key] for key in values}


def _make_normalized_conv(channel_count: int, stride: int = 1) -> Conv:
    return Conv(channel_count, 3, padding=1, stride=stride, batch_norm=True)


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe(
            "book",
            (Dense(200, "sigmoid", bias=False),),
            rate=0.1,
            epochs=10,
            optimiser="book",
            calibrate=True,
        ),
        Recipe(
            "dense",
            (Dense(256),),
            rate=0.005,
            epochs=6,
            batch=128,
            least_steps=300,
            weight_decay=0.1,
            smoothing=0.1,
            calibrate=True,
            straighten=True,
        ),
        Recipe(
            "table",
            (Dense(32), Dense(64)),
            rate=0.008,
            epochs=3,
            schedule="cosine",
            least_steps=1200,
            weight_decay=0.1,
            patience=8,
            calibrate=True,
            members=4,
        ),
        Recipe(
            "fast",
            (Conv(16), MaxPool(3), Conv(32, 3), MaxPool(), Dense(128)),
            rate=0.01,
            epochs=1,
            least_steps=600,
            weight_decay=0.01,
            smoothing=0.1,
            calibrate=True,
            straighten=True,
        ),
        Recipe(
            "best",
            (
                Conv(32),
                MaxPool(),
                Conv(32, 3, batch_norm=True),
                Conv(64, 3, batch_norm=True),
                MaxPool(),
                _make_normalized_conv(128),
                Dropout(0.1),
            ),
            rate=0.005,
            epochs=10,
            optimiser="muon",
            batch=128,
            least_steps=1000,
            weight_decay=0.05,
            smoothing=0.1,
            calibrate=True,
            fade=0.3,
            distortion=Distortion(rotation=12, zoom=0.12, shear=0.15, shift=0.07, elastic=0.07),
        ),
        Recipe(
            "photo",
            (
                Conv(32, 3, padding=1),
                MaxPool(),
                _make_normalized_conv(64),
                MaxPool(),
                Residual([_make_normalized_conv(64)]),
                _make_normalized_conv(128),
                MaxPool(),
            ),
            rate=0.01,
            epochs=14,
            optimiser="muon",
            batch=128,
            least_steps=300,
            weight_decay=0.25,
            smoothing=0.1,
            calibrate=True,
            fade=0.3,
            distortion=Distortion(shift=0.06, flip=True),
        ),
    )
}


def select_default_recipe(shape: Shape) -> str:
    """Return the name of the default recipe for samples of `shape`."""
    return "table" if len(shape) == 1 else "book" if shape == MNIST_SHAPE else "photo"


def _adapt_photo_recipe(recipe: Recipe, data: Dataset) -> Recipe:
    """Downsample large images with strided convolutions, and regularize small data more."""
    side = prod(data.shape[:2]) ** 0.5
    stem = [_make_normalized_conv(_STEM_CHANNELS, stride=2)] * ceil(log2(side / _MAX_PHOTO_SIDE))
    recipe = replace(recipe, layers=(*stem, *recipe.layers))
    if len(data) >= _MAX_SMALL_PHOTO_ROWS:
        return recipe
    return replace(
        recipe,
        layers=(*recipe.layers, Dropout(0.2)),
        rate=0.015,
        distortion=Distortion(shift=0.085, flip=True),
        fade=0.2,
    )


def _choose_table_sizes(data: Dataset) -> list[int]:
    """Return the table recipe's hidden sizes: the first doubles at 3 classes and at 10."""
    first_size, *other_sizes = (getattr(layer, "nodes", 0) for layer in RECIPES["table"].layers)
    input_count = data.samples.shape[1] + sum(len(item or ()) for item in data.categories or ())
    if input_count <= _MAX_WIDENED_INPUTS:
        first_size <<= (len(data.classes) > 2) + (len(data.classes) >= _MANY_CLASSES)
    return [first_size, *other_sizes]


def resolve_recipe(
    recipe: str | Recipe | None, data: Dataset, start: Model | None, options: Mapping[str, Any]
) -> Recipe:
    """Return the given or default recipe, with `options` applied.

    Parameters
    ----------
    recipe : str, Recipe or None
        None selects the recipe of `start`, or else the default for `data`.
    data : Dataset
    start : Model or None
        The model to continue training. Its layers and preprocessing replace the recipe's.
    options : mapping
        As in `Recipe.with_options`.
    """
    if not isinstance(recipe, str | Recipe | None):
        raise InknetError(
            f"recipe must be a name or a Recipe, got {type(recipe).__name__}. Pass samples and "
            "labels as one pair: train((samples, labels))."
        )
    saved = start and Recipe.from_json(start.settings)
    if recipe is None:
        recipe = saved or ("dense" if "layers" in options else select_default_recipe(data.shape))
    if not isinstance(recipe, Recipe):
        check_choice("recipe", recipe, RECIPES)
        recipe = RECIPES[recipe]
    if recipe == RECIPES["photo"]:
        recipe = _adapt_photo_recipe(recipe, data)
    if recipe == RECIPES["table"]:
        recipe = recipe.with_options(hidden=_choose_table_sizes(data))
    if saved:
        if recipe.is_book != saved.is_book:
            raise InknetError(
                f"recipe={recipe.name!r} cannot continue training a {saved.name} model; the book "
                "recipe and the mini-batch recipes train different networks."
            )
        if saved.is_ensemble and not recipe.is_ensemble:  # The merged network trains as one.
            saved = replace(saved, layers=widen_layers(saved.layers, saved.members), members=1)
        recipe = replace(
            recipe, layers=saved.layers, straighten=saved.straighten, members=saved.members
        )
    if len(start.shape if start else data.shape) == 1:
        if options.get("straighten") or options.get("distortion"):
            raise InknetError(
                f"straighten and distortion apply only to images, and {data.name} is a table."
            )
        recipe = replace(recipe, straighten=False, distortion=None)
    recipe = recipe.with_options(**options)
    if recipe.is_ensemble and len(start.shape if start else data.shape) > 1:
        raise InknetError(
            f"recipe={recipe.name!r} needs a table, and {data.name} holds images. Use another "
            "recipe, or load the data with shape='flat' (--shape flat)."
        )
    kept_fields = "layers", "straighten", "members"
    if saved and any(getattr(recipe, name) != getattr(saved, name) for name in kept_fields):
        raise InknetError(
            "hidden, layers, members and straighten cannot be changed with start (--from), whose "
            "layers and preprocessing are kept. Omit those options."
        )
    return recipe
