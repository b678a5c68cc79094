import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.datasets import load_iris, load_wine
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import inknet
from inknet.sklearn import NetClassifier
from inknet.training.minibatch import MinibatchTrainer


def test_net_classifier_passes_estimator_checks():
    results = check_estimator(NetClassifier(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


def test_grid_search_in_two_processes_selects_nonzero_rate():
    pipeline = make_pipeline(PCA(3), NetClassifier(random_state=0))
    search = GridSearchCV(pipeline, {"netclassifier__rate": [0, 0.01]}, cv=3, n_jobs=2)
    search.fit(*load_iris(return_X_y=True))
    assert search.best_params_ == {"netclassifier__rate": 0.01} and search.best_score_ > 0.9


@pytest.mark.parametrize("scaler", [MinMaxScaler(), StandardScaler()], ids=str)
@pytest.mark.parametrize("shape", [None, (28, 28)])
def test_pipeline_with_scaled_pixels_learns(mnist_train, mnist_test, scaler, shape):
    pipeline = make_pipeline(scaler, NetClassifier(shape=shape, epochs=10, random_state=0))
    pipeline.fit(mnist_train.samples[:2000], mnist_train.labels[:2000])
    assert pipeline[-1].model_.shape == (shape or (784,))
    assert pipeline.score(mnist_test.samples, mnist_test.labels) > 0.88


def test_fit_on_data_frame_gives_model_with_classes_and_columns(tmp_path):
    features, indices = load_wine(return_X_y=True, as_frame=True)
    classifier = NetClassifier(random_state=0).fit(features, indices + 1)
    classifier.model_.save(tmp_path / "wine.safetensors")
    model = inknet.load_model(tmp_path / "wine.safetensors")
    assert (model.classes.tolist(), model.columns) == ([1, 2, 3], tuple(features.columns))
    reordered = features[features.columns[::-1]]
    np.testing.assert_array_equal(model.predict(reordered), classifier.predict(features))


@pytest.mark.parametrize(
    "classes", [[False, True], [1.0, 3.0], ["01", "1"], [" a", "a"], np.array(["x", "y"], object)]
)
def test_fit_with_any_label_type_keeps_labels(classes):
    indices = np.arange(40) % 2
    labels = np.asarray(classes)[indices]
    classifier = NetClassifier(class_weight={labels[0]: 2}).fit(indices[:, None], labels)
    assert classifier.predict(indices[:, None]).tolist() == labels.tolist()
    assert classifier.model_.predict(indices[:, None]).tolist() == labels.tolist()


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_fit_with_large_offset_keeps_precision(dtype):
    timestamps = (1_700_000_000_000 + np.arange(200)[:, None]).astype(dtype)
    labels = np.arange(200) >= 100
    assert NetClassifier(random_state=0).fit(timestamps, labels).score(timestamps, labels) > 0.95


def test_fit_on_keyboard_interrupt_propagates_and_leaves_no_model(monkeypatch):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    samples, labels = load_iris(return_X_y=True)
    classifier = NetClassifier(epochs=1).fit(samples, labels)
    monkeypatch.setattr(MinibatchTrainer, "get_loss", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        classifier.fit(samples, labels)
    with pytest.raises(NotFittedError):
        classifier.predict(samples)


def test_partial_fit_across_pickle_learns(mnist_train):
    classifier = NetClassifier(shape=(28, 28), random_state=0)
    for first_row in range(0, 6000, 100):
        batch = mnist_train[first_row : first_row + 100]
        classifier.partial_fit(batch.samples, batch.labels, classes=np.arange(10))
        if first_row == 3000:
            classifier = pickle.loads(pickle.dumps(classifier))
    assert classifier.score(mnist_train.samples[-2000:], mnist_train.labels[-2000:]) > 0.92


def test_partial_fit_with_unknown_label_names_it():
    with pytest.raises(inknet.InknetError, match="7"):
        NetClassifier().partial_fit([[0], [1]], [0, 7], classes=[0, 1])


def make_mixed_frame(row_count, seed):
    rng = np.random.default_rng(seed)
    cities, grades = rng.choice(["Oslo", "Rome", None], row_count), rng.choice([5, 20], row_count)
    frame = pd.DataFrame(
        {
            "city": cities,
            "id": pd.array(np.arange(row_count), "Int64"),
            "label": pd.Categorical(grades),
            "flag": rng.random(row_count) < 0.5,
        }
    )
    frame.loc[::9, "id"] = pd.NA
    return frame, np.where((cities == "Oslo") ^ (grades == 5), "yes", "no")


@pytest.mark.parametrize("recipe", ["table", "dense"])
@pytest.mark.parametrize(
    "convert",
    [pd.DataFrame, pl.from_pandas, lambda frame: frame.to_numpy(na_value=None)],
    ids=["pandas", "polars", "array"],
)
def test_fit_on_categories_and_missing_cells_uses_every_column(recipe, convert):
    (frame, labels), (test_frame, test_labels) = make_mixed_frame(300, 0), make_mixed_frame(99, 1)
    frame["label"], test_frame["label"] = (
        x["label"].astype(str).astype("category") for x in (frame, test_frame)
    )
    classifier = NetClassifier(recipe, random_state=0).fit(convert(frame), labels)
    assert classifier.model_.shape == (4,)
    assert classifier.score(convert(test_frame), test_labels) == 1
    np.testing.assert_allclose(
        np.exp(classifier.predict_log_proba(convert(test_frame[:1]))),
        classifier.predict_proba(convert(test_frame))[:1],
    )


def test_partial_fit_after_fit_on_categories_keeps_score():
    frame, labels = make_mixed_frame(300, 0)
    classifier = NetClassifier(hidden=16, random_state=0).fit(frame, labels)
    for _ in range(2):
        classifier.partial_fit(frame[:50], labels[:50])
    assert classifier.score(*make_mixed_frame(99, 1)) == 1


def test_pipeline_with_hashed_words_learns():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=400)
    texts = [f"word{rng.integers(500)} {('dull', 'fine')[label]}" for label in labels]
    pipeline = make_pipeline(HashingVectorizer(), NetClassifier(random_state=0))
    assert pipeline.fit(texts[:300], labels[:300]).score(texts[300:], labels[300:]) == 1
