"""Model files: round trips, corruption and earlier formats."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import inknet
from inknet.nn.serialization import (
    FORMAT_VERSION,
    ModelFileError,
    ModelVersionError,
    compute_checksum,
    serialize_model,
)

RELEASED_MODELS = Path(__file__).with_name("models")
DESCRIPTION_KEYS = [
    *("format", "layers", "shape", "lift", "pixel_range", "straighten", "background", "centered"),
    *("faint_images", "classes", "columns", "encoding", "label_column", "glyphs", "temperature"),
    *("settings", "history", "checksum"),
]
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 800) | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["kind", "loss"]), inner)
    ),
    max_leaves=4,
)


def read_description(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["inknet"])


def save_with_changes(model, path, **changes):
    """Save `model` with changes to its description, and a checksum that matches them."""
    model.save(path)
    description, arrays = read_description(path) | changes, load_file(path)
    description["checksum"] = compute_checksum(description, arrays)
    save_file(arrays, path, {"inknet": json.dumps(description)})
    return path


@pytest.mark.parametrize("recipe", [name for name in inknet.RECIPES if name != "table"])
def test_save_and_pickle_round_trip_is_lossless(mnist_train, recipe, tmp_path):
    labels = np.array(list("abcdefghié"))[mnist_train.labels[:200]]
    model = inknet.train((mnist_train.samples[:200], labels), recipe, epochs=1, validation=0.2)
    model = replace(model, label_column="Größe")
    model.save(tmp_path / "model")
    expected = model.probabilities(mnist_train[:50])
    for copy in inknet.load_model(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        for field in "layers", "settings", "history", "label_column", "temperature":
            assert getattr(copy, field) == getattr(model, field)
        np.testing.assert_array_equal(copy.probabilities(mnist_train[:50]), expected)
        assert serialize_model(copy) == serialize_model(model)


def test_save_writes_the_documented_keys(book_model, tmp_path):
    book_model.save(tmp_path / "model")
    description = read_description(tmp_path / "model")
    assert (list(description), description["format"]) == (DESCRIPTION_KEYS, 2)
    assert load_file(tmp_path / "model")["shift"].dtype == np.float64


def test_load_model_truncated_or_foreign_file_raises(book_model, write_file):
    content = serialize_model(book_model)
    for invalid in b"", content[:7], content[:300], content[:-1], pickle.dumps([1]), b"<html>":
        with pytest.raises(ModelFileError):
            inknet.load_model(write_file(invalid, "model"))
    save_file({"weight": np.zeros(3)}, path := write_file(b"", "model"))
    with pytest.raises(ModelFileError):
        inknet.load_model(path)


@pytest.mark.parametrize("version", [1, 2])
def test_load_model_zeroed_second_half_raises(book_model, write_file, version):
    content = serialize_model(book_model)
    if version == 1:
        content = (RELEASED_MODELS / "1-book.safetensors").read_bytes()
    half = len(content) // 2
    with pytest.raises(ModelFileError):
        inknet.load_model(write_file(content[:half] + bytes(len(content) - half), "model"))


def test_load_model_flipped_bit_raises(book_model, write_file):
    content = serialize_model(book_model)
    offsets = [content.index(text) + len(text) for text in (b'format\\": ', b'classes\\": [')]
    for offset in *offsets, len(content) // 2:
        corrupt = bytearray(content)
        corrupt[offset] ^= 3  # Turns format 2 into format 1.
        with pytest.raises(ModelFileError, match="checksum"):
            inknet.load_model(write_file(bytes(corrupt), "model"))


def test_load_model_newer_format_raises(book_model, tmp_path):
    with pytest.raises(ModelVersionError):
        inknet.load_model(save_with_changes(book_model, tmp_path / "m", format=FORMAT_VERSION + 1))


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(DESCRIPTION_KEYS), JSON_VALUES)
def test_load_model_arbitrary_description_raises_or_gives_a_working_model(
    book_model, mnist_test, tmp_path_factory, key, value
):
    path = save_with_changes(book_model, tmp_path_factory.getbasetemp() / "fuzzed", **{key: value})
    try:
        model = inknet.load_model(path)
    except ModelFileError, ModelVersionError:
        return
    black, white = model.preprocessor.pixel_range or (0, 255)
    samples = black + mnist_test.samples[:3] / 255 * (white - black)
    assert model.probabilities(samples).sum() == pytest.approx(3)
    assert serialize_model(model)


@pytest.mark.parametrize(
    "path", sorted(RELEASED_MODELS.glob("*.safetensors")), ids=lambda path: path.stem
)
def test_load_model_released_file_gives_recorded_outputs(path, tmp_path):
    recorded_json = (RELEASED_MODELS / "answers.json").read_text(encoding="utf-8")
    expected, original = json.loads(recorded_json)[path.name], inknet.load_model(path)
    original.save(tmp_path / "migrated")
    for model in original, inknet.load_model(tmp_path / "migrated"):
        assert (model.outline, model.classes.tolist()) == (expected["outline"], expected["classes"])
        samples = np.arange(72).reshape(2, 36) * 37 % 256 / (1 if len(model.shape) > 1 else 50)
        actual = model.probabilities(samples)
        np.testing.assert_allclose(actual, expected["probabilities"], atol=1e-4)
        resumed = inknet.train((samples, model.classes[:2]), start=model, epochs=1)
        assert len(resumed.history) == expected["epochs"] + 1


def test_load_model_format_1_digit_model_converts_polarity(book_model, mnist_test, tmp_path):
    book_model.save(path := tmp_path / "model")
    added_keys = {"background", "centered", "faint_images", "label_column", "temperature"}
    description = read_description(path) | {"format": 1, "history": []}
    for key in *added_keys, "checksum":
        del description[key]
    arrays = {name: array.astype(np.float32) for name, array in load_file(path).items()}
    save_file(arrays, path, {"inknet": json.dumps(description)})
    samples = mnist_test.samples[:50]
    assert (inknet.load_model(path).predict(255 - samples) == book_model.predict(samples)).all()
