"""The bundled networks: their files, fine-tuning and rebuilding."""

import numpy as np
import pytest

import inknet
from inknet.imaging.normalization import preprocess_digit
from inknet.nn.model import READER_PATH
from inknet.reading import judging, marks, rebuild
from inknet.reading.adapting import adapt
from inknet.reading.output_tuning import OutputLayerTuner
from inknet.training.recipes import Recipe
from tests.reading.page_images import render_text, simulate_photo


@pytest.fixture(scope="module")
def mnist_subset(mnist_test):
    return mnist_test[:3000]


def test_reader_as_plain_model_is_small_and_accurate(mnist_subset):
    reader = inknet.load_model("reader")
    assert READER_PATH.stat().st_size < 5_000_000
    assert reader.glyphs
    assert reader.classes.tolist() == list(range(10))
    assert reader.score(mnist_subset) > 0.99


def test_fold_after_unfold_preserves_probabilities(mnist_subset):
    unfolded = judging.unfold(judging.load_bundled_reader())
    left_mask = (np.arange(28) < 14).astype(np.uint8)
    half_digits = mnist_subset.samples[:50].reshape(-1, 28, 28) * left_mask
    actual = judging.predict_digit_probabilities(judging.fold(unfolded), half_digits)
    np.testing.assert_allclose(actual, unfolded.probabilities(half_digits)[:, :10], atol=1e-4)
    assert actual.sum(axis=1).min() < 0.5


def test_adapt_with_one_sample_learns_it_and_keeps_accuracy(mnist_subset, tmp_path):
    reader = judging.load_bundled_reader()
    flipped_seven = simulate_photo(render_text("7")[::-1].copy())
    adapt(reader, (preprocess_digit(flipped_seven)[None], [7])).save(tmp_path / "mine.safetensors")
    adapted = inknet.load_model(tmp_path / "mine.safetensors")
    assert inknet.read(flipped_seven, adapted).text == "7"
    assert inknet.read(flipped_seven, reader).text != "7"
    assert adapted.score(mnist_subset) > reader.score(mnist_subset) - 0.005
    assert judging.has_reject_class(adapted)
    assert adapted.glyphs
    assert (adapted.settings["smoothing"], adapted.settings["calibrate"]) == (0, False)


def test_output_layer_tuner_with_one_sample_generalizes_and_keeps_accuracy(mnist_subset):
    reader = judging.load_bundled_reader()
    tuner = OutputLayerTuner(reader)
    glyph = preprocess_digit(simulate_photo(render_text("7")[::-1].copy()))
    tuned = tuner.build_reader(tuner.train_output_layer(glyph.reshape(1, -1), np.array([7])))
    shifted_glyph = np.roll(glyph, 1, axis=1)[None]
    assert judging.predict_digit_probabilities(reader, shifted_glyph)[0, 7] < 0.5
    assert judging.predict_digit_probabilities(tuned, shifted_glyph)[0, 7] > 0.9
    assert tuned.score(mnist_subset) > reader.score(mnist_subset) - 0.005
    assert judging.has_reject_class(tuned)


def test_adapt_with_calibrated_model_keeps_calibration_and_accuracy(book_model, mnist_subset):
    adapted = adapt(book_model, mnist_subset[:5])
    assert adapted.temperature == book_model.temperature is not None
    assert adapted.score(mnist_subset) > book_model.score(mnist_subset) - 0.03


def test_rebuild_recipes_as_defined_match_bundled_settings():
    assert Recipe.from_json(inknet.load_model("reader").settings) == rebuild.DIGIT_RECIPE
    punctuation_model = inknet.load_model(marks.MARKS_FILE)
    assert Recipe.from_json(punctuation_model.settings) == rebuild.PUNCTUATION_RECIPE


def test_train_network_on_small_dataset_yields_reader(mnist_subset):
    data = rebuild.generate_digit_dataset(scene_count=100)
    assert data.classes.tolist() == list(range(11))
    recipe = rebuild.DIGIT_RECIPE.with_options(epochs=1, batch=32)
    model = judging.fold(rebuild.train_network(data[-5000:], recipe))
    assert judging.has_reject_class(model)
    assert model.glyphs
    assert model.score(mnist_subset) > 0.8


def test_punctuation_network_on_generated_dataset_beats_majority_class():
    data = rebuild.generate_punctuation_dataset(scene_count=200)
    model = inknet.load_model(marks.MARKS_FILE)
    assert model.classes.tolist() == list(range(len(marks.KINDS)))
    assert model.score(data) > 0.9 > (data.labels == 0).mean()
