"""The path from a source to a model's inputs: formats, scales, polarity, precision and labels."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

import inknet
from inknet import InknetError
from inknet.nn.preprocessing import Preprocessor

SCALES = {
    "bytes": lambda pixels: pixels,
    "unit": lambda pixels: pixels / 255,
    "book": lambda pixels: pixels / 255 * 0.99 + 0.01,
}


def shift_by_spline(pixels):
    return ndimage.shift(pixels.reshape(28, 28).astype(float), 0.5).ravel()


VARIANTS = SCALES | {
    "inverted": lambda pixels: 255 - pixels,
    "inverted unit": lambda pixels: 1 - pixels / 255,
    "faint": lambda pixels: pixels // 3,
    "binary": lambda pixels: pixels > 127,
    "rounded": lambda pixels: np.round(pixels / 255, 2),
    "blank": np.zeros_like,
    "overshoot": shift_by_spline,
    "unit overshoot": lambda pixels: shift_by_spline(pixels / 255),
}


@pytest.fixture(scope="module")
def models(mnist_train):
    """Models by the name of their training scale, and one trained on a light background."""
    data = mnist_train[:1000]
    return {
        name: inknet.train((convert(data.samples), data.labels), "dense", epochs=3, hidden=30)
        for name, convert in (SCALES | {"light": lambda pixels: 255 - pixels}).items()
    }


@pytest.fixture(scope="module")
def clear_digits(mnist_test, book_model):
    """One test sample of each class, which `book_model` is most confident of."""
    data = mnist_test[:1000]
    return data[book_model.probabilities(data).argmax(axis=0)]


def make_photo(pixels):
    """Return a digit in blue ink, off centre on a large gray page."""
    mask = Image.fromarray(pixels.reshape(28, 28)).resize((200, 200), Image.Resampling.BICUBIC)
    photo = Image.new("RGB", (640, 480), (205, 200, 190))
    photo.paste((20, 30, 90), (90, 60), mask)
    return photo


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    model_name=st.sampled_from([*SCALES, "light"]),
    picks=st.lists(
        st.tuples(st.integers(0, 999), st.sampled_from(list(VARIANTS))), min_size=2, max_size=20
    ),
    source_format=st.sampled_from(["array", "dataset", "npy", "csv"]),
)
def test_probabilities_are_independent_of_the_batch(
    models, mnist_test, tmp_path_factory, model_name, picks, source_format
):
    model, path = models[model_name], tmp_path_factory.getbasetemp() / f"batch.{source_format}"
    samples = np.array([VARIANTS[name](mnist_test.samples[i]) for i, name in picks], float)

    def predict_rows(rows):
        if source_format == "npy":
            np.save(path, rows)
        elif source_format == "csv":
            np.savetxt(path, rows, "%.9g", ",")
        source = {"array": rows, "dataset": inknet.Dataset(rows, None, (28, 28))}.get(
            source_format, path
        )
        return model.probabilities(source)

    expected = [predict_rows(sample[None])[0] for sample in samples]
    np.testing.assert_allclose(predict_rows(samples), expected, atol=1e-5)


@pytest.mark.parametrize("model_name", [*SCALES, "light"])
@pytest.mark.parametrize("scale_name", SCALES)
@pytest.mark.parametrize("is_inverted", [False, True])
def test_probabilities_any_standard_scale_or_polarity_match(
    models, mnist_test, model_name, scale_name, is_inverted
):
    model, pixels = models[model_name], mnist_test.samples[:200]
    expected = model.probabilities(SCALES.get(model_name, lambda x: 255 - x)(pixels))
    samples = SCALES[scale_name](255 - pixels if is_inverted else pixels)
    # A 0.01-1 model takes 0-1 as undershoot, and 0.01-1 is recognized only by a black pixel.
    is_approximate = (model_name, scale_name) == ("book", "unit")
    is_approximate |= is_inverted and scale_name == "book"
    tolerance = 0.1 if is_approximate else 1e-4
    np.testing.assert_allclose(model.probabilities(samples), expected, atol=tolerance)
    np.testing.assert_allclose(model.probabilities(samples[7]), expected[7], atol=tolerance)


def test_predict_overshooting_unit_pixels_match_byte_pixels(book_model, mnist_test):
    samples = np.array([shift_by_spline(pixels / 255) for pixels in mnist_test.samples[:200]])
    assert (samples.max(axis=1) > 1).mean() > 0.9
    assert (samples.min(axis=1) < 0).all()
    predictions = np.array([book_model.predict(sample) for sample in samples])
    assert (predictions == book_model.predict(samples * 255)).all()
    assert np.mean(predictions == mnist_test.labels[:200]) > 0.75


@pytest.mark.parametrize("model_name", SCALES)
@pytest.mark.parametrize("count", [1, 100])
@pytest.mark.parametrize(
    "convert",
    [lambda x: x / 127.5 - 1, lambda x: (x / 255 - 0.13) / 0.31, lambda x: x * 257.0],
    ids=["signed", "standardized", "16-bit"],
)
def test_predict_nonstandard_scale_raises(models, mnist_test, model_name, count, convert):
    with pytest.raises(InknetError, match="sample 0"):
        models[model_name].predict(convert(mnist_test.samples[:count]))


@pytest.mark.parametrize(("divisor", "peak"), [(16, "15.9"), (255**2, "0.0039")])
def test_score_underscaled_images_raises(book_model, mnist_test, divisor, peak):
    with pytest.raises(InknetError, match=peak):
        book_model.score(mnist_test.samples[:100] / divisor, mnist_test.labels[:100])


def test_predict_unit_pixels_for_signed_model_raises(mnist_train):
    pixels, labels = mnist_train.samples[:100] / 255, mnist_train.labels[:100]
    with pytest.raises(InknetError, match="-1 to 1"):
        inknet.train((pixels * 2 - 1, labels), epochs=1).predict(pixels)


@pytest.mark.parametrize("convert", [lambda x: 255 - x, lambda x: x // 200], ids=["light", "faint"])
def test_predict_variant_present_in_training_data_is_not_converted(mnist_train, convert):
    samples, labels = mnist_train.samples[:600].copy(), np.arange(600) % 10 == 0
    samples[labels] = convert(samples[labels])
    model = inknet.train((samples.reshape(-1, 28, 28), labels), "dense", hidden=20)
    assert model.predict(samples[labels][:10]).all()


def test_predict_inverted_images_without_known_background_raises(mnist_train):
    samples = mnist_train.samples[:200].copy()
    samples[0] = 255
    model = inknet.train((samples, mnist_train.labels[:200]), epochs=1)
    with pytest.raises(InknetError, match="light background"):
        model.predict(255 - samples[1:])


@pytest.mark.parametrize("convert", [lambda x: x, lambda x: x / 127.5 - 1, lambda x: 255 - x])
def test_preprocessor_without_scale_detection_never_converts(mnist_train, convert):
    samples = convert(mnist_train.samples[:100])
    preprocessor = Preprocessor.fit(samples, np.arange(100), (28, 28), 0, False, detect_scale=False)
    assert 0.2 < ((samples - preprocessor.shift) * preprocessor.scale).std() < 0.4
    other = -1000.0 * samples
    assert preprocessor.convert_pixels(other) is other


def test_predict_any_array_layout_gives_the_same_labels(book_model, mnist_test):
    rows = mnist_test.samples[:40]
    expected = book_model.predict(rows)
    for source in (
        rows.reshape(-1, 28, 28),
        rows.reshape(-1, 28, 28, 1),
        rows.tolist(),
        rows.astype(np.int64),
        np.asfortranarray(rows),
        (rows, mnist_test.labels[:40]),
        (rows, None),
        [Image.fromarray(row.reshape(28, 28)) for row in rows],
    ):
        assert book_model.predict(source).tolist() == expected.tolist()
    assert book_model.predict((rows[0], rows[1])).tolist() == expected[:2].tolist()
    assert book_model.predict(rows[3].reshape(28, 28)) == expected[3]
    assert book_model.probabilities(rows[:0]).shape == (0, 10)
    assert len(book_model.predict("mnist")) == 10_000


def test_predict_wrong_feature_count_raises(book_model, mnist_test):
    with pytest.raises(InknetError, match=r"784.*783"):
        book_model.predict(mnist_test.samples[:5, 1:])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e300])
@pytest.mark.parametrize("divisor", [1, 255])
def test_predict_nonfinite_value_raises(book_model, mnist_test, value, divisor):
    samples = mnist_test.samples[:5000] / divisor
    samples[4321, 783] = value
    with pytest.raises(InknetError, match=r"4321.*784"):
        book_model.predict(samples)
    with pytest.raises(InknetError, match="784"):
        book_model.predict(samples[4321])


@pytest.mark.parametrize("as_file", [False, True])
def test_predict_photo_gives_one_label(book_model, clear_digits, tmp_path, as_file):
    for pixels, label in zip(clear_digits.samples, clear_digits.labels, strict=True):
        source = make_photo(pixels)
        if as_file:
            source.save(source := tmp_path / "photo.jpg")
        prediction = book_model.predict(source)
        assert (prediction.shape, prediction) == ((), label)
        assert book_model.activity(source)[0].shape == (28, 28)


@pytest.mark.parametrize("count", [1, 10])
def test_predict_dark_on_light_directory_gives_the_digits(
    book_model, clear_digits, tmp_path, count
):
    for index, pixels in enumerate(clear_digits.samples[:count]):
        Image.fromarray(255 - pixels.reshape(28, 28)).save(tmp_path / f"{index}.png")
    assert book_model.predict(tmp_path).tolist() == clear_digits.labels[:count].tolist()


def test_predict_multipage_file_gives_a_label_for_each_page(book_model, clear_digits, tmp_path):
    first, *others = map(make_photo, clear_digits.samples[:3])
    first.save(tmp_path / "pages.tif", save_all=True, append_images=others)
    assert book_model.predict(tmp_path / "pages.tif").tolist() == [0, 1, 2]


def test_predict_blank_photo_raises(book_model):
    with pytest.raises(InknetError, match="no ink"):
        book_model.predict(Image.new("L", (300, 200), 220))


def test_load_image_normalizes_only_images_unlike_the_training_data(book_model, clear_digits):
    pixels = clear_digits.samples[3].reshape(28, 28)
    unchanged, is_normalized = book_model.load_image(Image.fromarray(pixels))
    assert (unchanged == pixels).all()
    assert not is_normalized
    assert book_model.load_image(make_photo(pixels))[1]
    resized, is_normalized = book_model.load_image(make_photo(pixels), as_is=True)
    assert (resized.shape, is_normalized) == ((28, 28), False)
    assert np.median(resized) > 150


def test_load_data_model_of_uncentered_digits_only_resizes(mnist_train, tmp_path):
    for index, label in enumerate(mnist_train.labels[:40]):
        image = Image.new("L", (56, 56))
        image.paste(Image.fromarray(mnist_train.samples[index].reshape(28, 28)), (index % 28, 9))
        (tmp_path / str(label)).mkdir(exist_ok=True)
        image.save(tmp_path / str(label) / f"{index}.png")
    data = inknet.load_data(tmp_path, shape=(28, 28))
    loaded = inknet.train(data, epochs=1).load_data(tmp_path)
    np.testing.assert_array_equal(loaded.samples, data.samples)
    assert not loaded.glyphs


def test_score_reader_on_directory_matches_test_command(clear_digits, tmp_path, run_cli):
    for pixels, label in zip(clear_digits.samples, clear_digits.labels, strict=True):
        (tmp_path / "photos" / str(label)).mkdir(parents=True)
        make_photo(pixels).save(tmp_path / "photos" / str(label) / "photo.jpg")
    score = inknet.load_model("reader").score(tmp_path / "photos")
    assert score == run_cli("test", "reader", "photos", "--json")["accuracy"] == 1


def test_predict_frame_matches_columns_by_name():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=list("abc"))
    labels = (frame["a"] > 0).to_numpy()
    model = inknet.train((frame, labels))
    assert model.score(frame[list("cab")], labels) > 0.95
    assert (model.probabilities(frame.iloc[0, ::-1]) == model.probabilities(frame)[0]).all()


def test_score_column_far_from_training_values_raises():
    table, labels = np.random.default_rng(0).normal(size=(100, 3)), np.arange(100) % 2
    with pytest.raises(InknetError, match="Feature 2"):
        inknet.train((table, labels), epochs=1).score(table + np.array([0, 700, 0]), labels)


@pytest.mark.parametrize("recipe", ["dense", "book"])
@pytest.mark.parametrize("origin", [1_700_000_000.5, 1_700_000_000_000_000])
def test_train_large_offset_feature_separates_classes(recipe, origin, tmp_path):
    seconds = np.random.default_rng(0).integers(0, 20, size=(400, 2))
    samples, labels = seconds + origin, seconds[:, 0] >= 10
    assert len(np.unique(samples.astype(np.float32))) == 1
    inknet.train((samples, labels), recipe, epochs=30).save(tmp_path / "model")
    model = inknet.load_model(tmp_path / "model")
    assert model.score(samples, labels) > 0.9
    assert [model.predict(row) for row in samples[:50]] == model.predict(samples[:50]).tolist()


def test_predict_list_of_image_paths_gives_label_for_each(book_model, mnist_test, tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(3)]
    for path, pixels in zip(paths, mnist_test.samples, strict=False):
        Image.fromarray(pixels.reshape(28, 28)).save(path)
    np.testing.assert_array_equal(book_model.predict(paths), book_model.predict(mnist_test[:3]))


def test_load_data_image_with_nan_raises():
    with pytest.raises(InknetError, match="NaN"):
        inknet.load_data((np.full((2, 8, 8), np.nan), [0, 1]))


def test_predict_categories_with_numeric_model_names_column():
    samples, labels = np.arange(40.0).reshape(20, 2) % 2, np.arange(20) % 2
    model = inknet.train((samples, labels), epochs=1)
    data = inknet.Dataset(
        samples, labels, (2,), columns=("age", "city"), categories=(None, ("a", "b"))
    )
    with pytest.raises(InknetError, match="city"):
        model.predict(data)


@pytest.mark.parametrize("classes", [[0.5, 1.5, 2.25], [1.0, 2.0, 3.5]])
def test_predict_float_labels_stay_floats_after_saving(classes, tmp_path):
    samples, labels = np.eye(3).repeat(5, axis=0), np.repeat(classes, 5)
    inknet.train((samples, labels)).save(tmp_path / "model")
    model = inknet.load_model(tmp_path / "model")
    predictions = model.predict(samples)
    assert (predictions.dtype, predictions.tolist()) == (np.float64, labels.tolist())
    assert model.score(samples, labels.astype(str)) == 1


def test_score_label_layouts_are_equivalent(book_model, mnist_test):
    data = mnist_test[:100]
    for labels in np.eye(10)[data.labels], data.labels[:, None], data.labels.astype(str):
        assert book_model.score(data.samples, labels) == book_model.score(data)


def test_score_unknown_label_raises(book_model, mnist_test):
    with pytest.raises(InknetError, match="'10'"):
        book_model.score(mnist_test.samples[:50], mnist_test.labels[:50] + 1)


def test_score_decimal_labels_match_unless_both_spellings_occur():
    def make_dataset(*labels):
        return inknet.Dataset(np.eye(3).repeat(5, axis=0), np.repeat(labels, 5), (3,))

    model = inknet.train(make_dataset("0.5", "1.0", "2.25"))
    assert model.score(make_dataset("0.50", "1", "2.250")) == 1
    with pytest.raises(InknetError, match=r"'0\.50'"):
        model.score(make_dataset("0.5", "0.50", "1.0"))
    version_model = inknet.train(make_dataset("1.1", "1.10", "1.2"))
    assert version_model.score(make_dataset("1.1", "1.1", "1.20")) == pytest.approx(2 / 3)
