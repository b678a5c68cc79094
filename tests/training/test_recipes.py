import json
from dataclasses import fields
from pathlib import Path

import pytest

import inknet
from inknet import RECIPES, Dense, Distortion, InknetError, Recipe

FORMAT_1_PATHS = sorted((Path(__file__).parents[1] / "nn" / "models").glob("1-*.safetensors"))


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_recipe_json_round_trip_keeps_every_field(recipe):
    settings = json.loads(json.dumps(recipe.to_json()))
    assert len(settings) == len(fields(Recipe))
    assert Recipe.from_json(settings) == recipe


@pytest.mark.parametrize("path", [*FORMAT_1_PATHS, "reader"], ids=lambda path: Path(path).stem)
def test_from_json_with_stored_settings_returns_recipe(path):
    model = inknet.load_model(path)
    recipe = Recipe.from_json(model.settings)
    assert (recipe.layers, recipe.rate) == (model.layers[:-1], model.settings["rate"])


@pytest.mark.parametrize(
    ("changes", "key"), [({"warmup": 3}, "warmup"), ({"distortion": {"blur": 1}}, "blur")]
)
def test_from_json_with_unknown_key_names_it(changes, key):
    with pytest.raises(InknetError, match=key):
        Recipe.from_json(RECIPES["dense"].to_json() | changes)


def test_from_json_without_recipe_raises():
    with pytest.raises(InknetError, match="layers"):
        Recipe.from_json({"seed": 0})


def test_with_options_hidden_keeps_book_activation_and_bias():
    recipe = RECIPES["book"].with_options(layers=[Dense(5, "tanh")]).with_options(hidden="7x8")
    assert recipe.layers == (Dense(7, "tanh"), Dense(8, "tanh"))


@pytest.mark.parametrize(
    ("options", "expected_rule"),
    [({}, "book"), ({"hidden": [5, 5]}, "gradient"), ({"layers": [Dense(5, "relu")]}, "gradient")],
)
def test_complete_book_recipe_selects_rule(options, expected_rule):
    assert RECIPES["book"].with_options(**options).complete(100).rule == expected_rule


@pytest.mark.parametrize(("row_count", "expected_epochs"), [(60_000, 6), (15_000, 12), (100, 300)])
def test_complete_with_fewer_rows_adds_epochs(row_count, expected_epochs):
    assert RECIPES["dense"].complete(row_count).epochs == expected_epochs
    assert RECIPES["dense"].with_options(epochs=2).complete(row_count).epochs == 2


def test_distortion_with_negative_limit_raises():
    with pytest.raises(InknetError, match="zoom"):
        Distortion(zoom=-0.1)
