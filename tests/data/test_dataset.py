"""The Dataset container, and loading from memory."""

from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest

from inknet import Dataset, InknetError, load_data, load_splits
from tests.data.source_files import assert_data_equal, get_images

TABLE = Dataset(
    np.array([[0, 1.5], [1, np.nan], [2, 40]]),
    np.array(["no", "yes", "no"]),
    (2,),
    columns=("port", "age"),
    categories=(("<b>", "S", "7"), None),
    ids=np.array(["007", "8", "9"]),
    id_column="id",
    label_column="won",
    ignored_columns=(("name", "free text"),),
)


def test_dataset_column_vector_labels_are_flattened(digits):
    data = Dataset(get_images(digits), digits.labels[:, None], (28, 28))
    assert (data.samples.shape, data.labels.shape) == ((40, 784), (40,))


@pytest.mark.parametrize(
    "changes",
    [
        {"labels": np.zeros(2)},
        {"labels": np.eye(3)},
        {"ids": np.zeros(4)},
        {"shape": (3,)},
        {"samples": np.zeros(3)},
        {"samples": np.full((3, 2), "a")},
        {"columns": ("a",)},
        {"categories": (None,)},
    ],
)
def test_dataset_inconsistent_field_raises(changes):
    with pytest.raises(InknetError, match=next(iter(changes))):
        replace(TABLE, **changes)


def test_dataset_slice_keeps_metadata():
    data = TABLE[1:]
    assert (data.ids.tolist(), data.labels.tolist()) == (["8", "9"], ["yes", "no"])
    assert (data.categories, data.label_column) == (TABLE.categories, "won")


def test_summary_table_reports_columns_and_missing_cells():
    assert TABLE.summary() == {
        "Samples": "3",
        "Shape": "2 features, 1 categorical",
        "Range": "1.5 to 40",
        "Missing": "1 cell in 1 column",
        "Labels": "'won'",
        "Classes": "2 (no: 2, yes: 1)",
        "Ignored": "name (free text)",
    }


def test_repr_html_escapes_text(digits):
    page = replace(digits[:2], labels=np.array(["<i>", "b"]), name="<script>")._repr_html_()
    assert page.count("<img") == 2
    assert "<i>" not in page and "<script>" not in page and "&lt;i&gt;" in page
    page = TABLE._repr_html_()
    assert "<td>007</td><td>no</td><td>&lt;b&gt;</td><td>1.5</td>" in page
    assert "<td>S</td><td></td>" in page


def test_load_data_dataset_is_reordered_and_recoded():
    data = load_data(TABLE, columns=("age", "port"), categories=(None, ("S", "Q", "<b>")))
    np.testing.assert_array_equal(data.samples, [[1.5, 2], [np.nan, 0], [40, np.nan]])
    assert data.categories == (None, ("S", "Q", "<b>"))
    assert load_data(TABLE, columns=("age", "port")).categories == TABLE.categories[::-1]


def test_load_data_dataset_converts_between_numbers_and_categories():
    data = load_data(TABLE[2], categories=(None, ("young", "40")))
    assert data.samples.tolist() == [[7, 1]]
    with pytest.raises(InknetError, match=r"'port'.*'<b>'"):
        load_data(TABLE, expect=(2,))
    with pytest.raises(InknetError, match=r"'age'.*'young'"):
        load_data(TABLE, categories=(TABLE.categories[0], ("young", "old")))


def test_load_splits_test_dataset_uses_training_vocabulary():
    _, test = load_splits(TABLE, test=replace(TABLE, categories=(("7", "S", "<b>"), None)))
    assert test.samples[:, 0].tolist() == [2, 1, 0]


def test_load_data_memory_labels_keep_type():
    for labels in (["1", "2 "], [True, False], [5, 9]):
        assert load_data(([[0.5], [1.5]], labels)).labels.tolist() == labels


def test_load_data_array_is_not_copied(digits):
    scaled = (digits.samples / 255).astype(np.float32)
    for samples in (digits.samples, get_images(digits), scaled):
        samples = samples.view()
        samples.flags.writeable = False
        for data in (load_data((samples, digits.labels)), load_data(samples)):
            assert data.shape == (28, 28)
            assert np.shares_memory(data.samples, samples)
    assert load_data(digits) is digits


def test_load_data_arrays_and_frames_are_equivalent(digits):
    frame = pd.DataFrame(digits.samples).add_prefix("pixel")
    for source in [
        (digits.samples.astype(float), digits.labels.astype(float)),
        (digits.samples.tolist(), digits.labels.tolist()),
        (get_images(digits)[:, None], digits.labels[:, None]),
        (get_images(digits)[..., None], np.eye(10)[digits.labels] * 0.98 + 0.01),
        np.column_stack([digits.labels, digits.samples]),
        (frame, pd.Series(digits.labels)),
        frame.assign(label=digits.labels),
        pl.from_numpy(np.column_stack([digits.samples, digits.labels])),
    ]:
        assert_data_equal(load_data(source), digits)
    assert load_data(np.array([[1, 2], [3, 0]])).labels is None


@pytest.mark.parametrize(
    ("source", "detail"),
    [
        ((np.zeros((3, 2)), [1, 2]), "3 samples.* 2 labels"),
        (([[1, 2], [3, np.inf]], [0, 1]), "row 1.*inf"),
        (([[1, 2], [3]], [0, 1]), "the data"),
        (([[1], [3]], [0, None]), "row 1"),
        (np.zeros((0, 4)), "no samples"),
        (None, "real numbers"),
    ],
)
def test_load_data_invalid_memory_source_raises(source, detail):
    with pytest.raises(InknetError, match=detail):
        load_data(source)
