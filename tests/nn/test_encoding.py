import pickle
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from scipy import sparse

import inknet
from inknet import InknetError
from inknet.nn.encoding import fit_encoding
from inknet.nn.serialization import serialize_model

COLOR_EFFECTS = {"red": -3, "green": 0, "blue": 3}


def make_frame(row_count=600, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "size": rng.normal(size=row_count),
            "color": rng.choice(list(COLOR_EFFECTS), row_count),
            "age": rng.exponential(30, row_count),
            "member": rng.random(row_count) < 0.5,
        }
    )
    is_missing = rng.random(row_count) < 0.2
    frame.loc[is_missing, "age"] = np.nan
    logits = 2 * frame["size"] + frame["color"].map(COLOR_EFFECTS) + 4 * is_missing - 1
    return frame, (logits > rng.logistic(size=row_count)).to_numpy().astype(int)


@pytest.fixture(scope="module", params=["table", "dense", "book"])
def model(request):
    return inknet.train(make_frame(), request.param)


def encode_reference_row(encoding, shift, scale, row):
    inputs = []
    for column, cell in enumerate(row):
        if encoding.is_categorical[column]:
            codes = np.flatnonzero(encoding.get_items(encoding.category_counts, column))
            inputs += [cell not in codes, *(cell == codes)]
            continue
        score, knots = (
            (cell - shift[column]) * scale[column],
            encoding.get_items(encoding.knots, column),
        )
        inputs.append(score / np.sqrt(1 + (score / 3) ** 2))
        if encoding.missing_counts[column]:
            inputs.append(np.isnan(cell))
        inputs += [np.interp(cell, knots, heights) for heights in np.eye(len(knots))]
    return np.nan_to_num(np.array(inputs, float))


def test_encode_samples_matches_reference():
    rng = np.random.default_rng(0)
    samples = rng.normal(size=(1000, 5)) ** 3
    samples[:, 1], samples[:, 2] = rng.zipf(1.5, 1000).clip(max=150) - 1, rng.integers(3, size=1000)
    samples[:, 3], samples[rng.random(1000) < 0.1, :2] = 7, np.nan
    categories = None, tuple(map(str, range(150))), None, None, None
    encoding, shift, scale = fit_encoding(samples, np.arange(800), categories, True, 20)
    scale = scale.astype(np.float32)
    samples[-1], samples[-2], samples[-3] = np.nan, 1e4, -1e4
    rows = encoding.encode_samples(samples, shift, scale)
    assert np.count_nonzero(encoding.category_counts) <= 20
    assert len(encoding.list_input_names("abcde")) == encoding.input_count
    for index in range(700, 1000):
        expected = encode_reference_row(encoding, shift, scale, samples[index])
        np.testing.assert_allclose(rows.densify_row(index), expected, atol=1e-5)


def test_train_on_mixed_frame_uses_categories_and_missing_cells(model):
    assert model.score(*make_frame(seed=1)) > 0.84  # Numbers alone give about 0.68.


def test_probabilities_of_unseen_category_equal_those_of_missing_cell(model):
    frame = make_frame(20, seed=1)[0]
    unseen, missing = (model.probabilities(frame.assign(color=x)) for x in ("pink", None))
    np.testing.assert_array_equal(unseen, missing)


def test_probabilities_with_first_missing_cell_lie_between_extremes(model):
    colors = [[0.5, color, 30.0, True] for color in ("red", None, "blue")]
    sizes = [[size, "green", 30.0, True] for size in (-1.0, None, 1.0)]
    for rows in colors, sizes:
        assert (np.diff(model.probabilities(rows)[:, 1]) > 0.1).all()


def test_probabilities_do_not_depend_on_batch_or_source(model, tmp_path):
    frame = make_frame(1100, seed=1)[0]
    expected, data = model.probabilities(frame, threads=2), model.load_data(frame)
    frame.to_csv(tmp_path / "rows.csv", index=False)
    for source in tmp_path / "rows.csv", data.samples, frame.to_numpy(), frame[frame.columns[::-1]]:
        np.testing.assert_allclose(model.probabilities(source, threads=1), expected, atol=1e-6)
    for row in range(5):
        for source in frame.iloc[row], frame.iloc[row].tolist(), data.samples[row]:
            np.testing.assert_array_equal(model.probabilities(source), expected[row])


def test_probabilities_with_infinity_raises(model):
    for row_count in 1, 3:
        with pytest.raises(InknetError, match="inf"):
            model.probabilities(np.tile([np.inf, 0, np.nan, 0], (row_count, 1)))


def test_save_and_pickle_keep_encoding(model, tmp_path):
    model.save(tmp_path / "model")
    frame = make_frame(50, seed=1)[0]
    for copy in inknet.load_model(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(copy.probabilities(frame), model.probabilities(frame))
        assert serialize_model(copy) == serialize_model(model)


@pytest.mark.parametrize(
    "changes",
    [
        {"knots": [1.0]},
        {"knot_counts": [1, 0, 0, 0]},
        {"category_counts": []},
        {"categories": None},
    ],
    ids=str,
)
def test_table_encoding_with_inconsistent_arrays_raises(model, changes):
    with pytest.raises(InknetError):
        replace(model.preprocessor.encoding, **changes)


def create_session(model):
    onnx.checker.check_model(content := model.to_onnx(), full_check=True)
    return onnxruntime.InferenceSession(content)


def test_export_with_categories_has_named_inputs_and_same_probabilities(model):
    frame, session = make_frame(200, seed=1)[0], create_session(model)
    frame.loc[:3, "color"], frame.loc[4:6, "size"] = ["pink", "", "pink", ""], np.nan
    frame.loc[7, "age"] = 1e30
    types = {item.name: item.type for item in session.get_inputs()}
    assert list(types) == list(frame.columns)
    feeds = {
        name: frame[[name]].to_numpy().astype(str if kind == "tensor(string)" else np.float32)
        for name, kind in types.items()
    }
    np.testing.assert_allclose(session.run(None, feeds)[0], model.probabilities(frame), atol=1e-4)


@pytest.mark.parametrize("recipe", ["table", "dense", "book"])
def test_numeric_model_with_timestamps_and_first_missing_cell_exports_same_probabilities(recipe):
    samples = np.random.default_rng(0).normal(size=(400, 2)) + np.array([1.7e12, 0])
    labels = samples[:, 0] > 1.7e12
    model = inknet.train((samples, labels), recipe)
    samples[::7, 1] = np.nan
    assert model.score(samples, labels) > 0.9
    actual = create_session(model).run(None, {"samples": samples})[0]
    np.testing.assert_allclose(actual, model.probabilities(samples), atol=1e-4)


def test_export_with_clashing_column_names_gives_distinct_inputs():
    frame, labels = make_frame(100)
    frame.columns = ["probabilities", "Sum_1", "constant_0", "input_0"]
    session = create_session(inknet.train((frame, labels), epochs=1))
    assert [item.name for item in session.get_inputs()] == ["probabilities_", *frame.columns[1:]]


@pytest.mark.parametrize("recipe", ["table", "dense"])
def test_predict_array_of_integer_categories_takes_values(recipe):
    grades = np.random.default_rng(0).choice([2, 10, 30], 300)
    model = inknet.train((pd.DataFrame({"grade": pd.Categorical(grades)}), grades == 10), recipe)
    assert model.predict(np.array([[2], [10], [30]])).tolist() == [False, True, False]


def make_documents(row_count, seed):
    rng = np.random.default_rng(seed)
    labels, words = rng.integers(2, size=row_count), rng.integers(1_000_000, size=(row_count, 4))
    words[:, 0] = 10 * labels + rng.integers(10, size=row_count)
    positions = np.arange(row_count).repeat(4), words.ravel()
    return sparse.coo_array((np.ones(words.size), positions), (row_count, 1_000_000)), labels


@pytest.mark.parametrize("recipe", ["table", "dense", "book"])
def test_train_on_large_sparse_matrix_has_inputs_for_repeated_columns_only(recipe):
    model = inknet.train(make_documents(2000, seed=0), recipe, epochs=3, validation=0.1)
    samples, labels = make_documents(500, seed=1)
    assert model.input_shape[0] < 100
    assert model.score(samples, labels) > 0.99
    first_row = samples.tocsr()[[0]]
    np.testing.assert_allclose(
        model.probabilities(first_row.toarray()), model.probabilities(first_row), atol=1e-6
    )
