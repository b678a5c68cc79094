"""Selection of the label, identifiers and ignored columns."""

import numpy as np
import pandas as pd
import pytest

from inknet import load_data
from inknet.data.tabular.roles import AmbiguousColumnError
from inknet.errors import InknetError

ROW_COUNT = 120
SEXES = ["F", "M"] * (ROW_COUNT // 2)
TEXT_IDS = [f"p{row}" for row in range(ROW_COUNT)]


@pytest.fixture
def frame():
    values = np.random.default_rng(0).normal(size=(ROW_COUNT, 3)).round(2)
    return pd.DataFrame(values, columns=[*"abc"]).assign(kind=np.arange(ROW_COUNT) // 40)


@pytest.mark.parametrize("name", ["label", "Target", "species", "Survived"])
def test_label_conventional_name_beats_other_candidates(name, frame):
    data = load_data(frame.rename(columns={"kind": name}).assign(sex=SEXES))
    assert (data.label_column, data.columns) == (name, ("a", "b", "c", "sex"))


def test_label_event_name_counts_only_in_last_column(frame):
    frame = frame.assign(sex=SEXES).rename(columns={"kind": "churn"})
    assert load_data(frame[["a", "sex", "churn"]]).label_column == "churn"
    with pytest.raises(AmbiguousColumnError, match=r"'churn'.*'sex'.*--label"):
        load_data(frame[["churn", "sex", "a"]])


def test_label_absent_from_test_file_is_selected(frame, write_file):
    frame = frame.assign(category=SEXES)
    path = write_file(frame.to_csv(index=False), "set/train.csv")
    write_file(frame.drop(columns="kind").to_csv(index=False), "set/test.csv")
    assert load_data(path.parent).label_column == "kind"


def test_label_only_candidate_is_selected(frame):
    data = load_data(frame[["a", "kind", "b"]].assign(site="north"))
    assert (data.label_column, data.label_source) == ("kind", "column 2 ('kind')")


def test_label_half_step_rating_beside_age_is_ambiguous(frame):
    rows = np.arange(ROW_COUNT)
    frame = frame[[*"ab"]].assign(age=20 + rows % 50, rating=rows % 10 / 2)
    with pytest.raises(AmbiguousColumnError, match=r"'age'.*'rating'"):
        load_data(frame)
    assert load_data(frame, label="rating").labels.tolist() == frame.rating.tolist()
    with pytest.raises(AmbiguousColumnError, match="'age'"):
        load_data(frame[["age", "a", "b"]])


def test_label_without_header_is_last_column_with_fewer_values(frame, write_file):
    frame.insert(0, "pregnancies", np.arange(ROW_COUNT) % 17)
    data = load_data(write_file(frame.to_csv(header=False, index=False)))
    assert (data.labels.tolist(), data.label_column) == (frame.kind.tolist(), None)


@pytest.mark.parametrize(("first_count", "last_count"), [(2, 2), (2, 28), (26, 16)])
def test_label_without_header_words_before_counts_is_ambiguous(
    first_count, last_count, frame, write_file
):
    rows = np.arange(ROW_COUNT)
    frame = frame.assign(kind=rows % last_count).set_axis([f"w{n % first_count}" for n in rows])
    with pytest.raises(AmbiguousColumnError, match=r"column 1 or column 5.*--label first"):
        load_data(write_file(frame.to_csv(header=False)))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"label": "first"}, [1, 2, 1]),
        ({"label": "last"}, [0, 1, 1]),
        ({"label": 3}, [0, 1, 1]),
        ({"label": "none"}, None),
        ({"expect": (3,)}, None),
    ],
)
def test_label_option_resolves_ambiguity(options, expected, write_file):
    path = write_file("1,0.5,0\n2,0.25,1\n1,0.75,1\n")
    with pytest.raises(AmbiguousColumnError):
        load_data(path)
    labels = load_data(path, **options).labels
    assert (None if labels is None else labels.tolist()) == expected


def test_label_name_is_case_insensitive_and_validated(write_file):
    path = write_file("age,lives,smokes\n1.5,0,1\n2.5,1,1\n3.5,1,0\n")
    assert load_data(path, label="Lives").columns == ("age", "smokes")
    with pytest.raises(InknetError, match=r"'lived'.*'age'"):
        load_data(path, label="lived")


@pytest.mark.parametrize("content", ["label,a,b\n,1.5,2\n,3,4\n", "a,b,label\n1.5,2,\n3,4,\n"])
def test_label_empty_column_gives_no_labels(content, write_file):
    data = load_data(write_file(content))
    assert (data.labels, data.samples.tolist()) == (None, [[1.5, 2], [3, 4]])


@pytest.mark.parametrize("label", [None, "last"])
def test_label_in_one_hot_block_raises(label, frame, write_file):
    text = pd.get_dummies(frame, columns=["kind"], dtype=int).to_csv(index=False, header=False)
    with pytest.raises(InknetError, match="columns 4 to 6 look like one-hot"):
        load_data(write_file(text), label=label)


def test_label_among_separately_labelled_samples_raises(frame):
    with pytest.raises(InknetError, match=r"'target'.*leak"):
        load_data((frame.rename(columns={"kind": "target"}), frame.kind))


def test_label_for_model_is_never_a_column_that_training_ignored(write_file):
    model = {"expect": (1,), "columns": ["fare"], "label_column": "lived"}
    data = load_data(write_file("lived,sex,fare\n0,F,1.5\n1,M,2.5\n"), **model)
    assert data.labels.tolist() == [0, 1]
    assert load_data(write_file("sex,fare\nF,1.5\nM,2.5\n"), ignore="cabin", **model).labels is None


@pytest.mark.parametrize("name", ["PassengerId", "customer_id", "No.", "Serial No.", "name"])
@pytest.mark.parametrize("values", [range(500, 500 + ROW_COUNT), TEXT_IDS])
def test_identifier_by_name_is_left_out_and_kept_as_ids(name, values, frame, write_file):
    frame.insert(0, name, values)
    for source in frame, write_file(frame.to_csv(index=False)):
        data = load_data(source)
        assert (data.columns, data.ignored_columns) == (("a", "b", "c"), ((name, "identifier"),))
        assert (data.id_column, data.ids.tolist()) == (name, list(map(str, values)))


def test_identifier_with_duplicate_is_left_out(frame):
    assert load_data(frame.assign(id=[0, *range(ROW_COUNT - 1)])).columns == ("a", "b", "c")


@pytest.mark.parametrize("name", ["customer_id", "patient"])
def test_identifier_in_one_row_for_model_is_kept_as_written(name, write_file):
    path = write_file(f"{name},a\n007,1.5\n")
    data = load_data(path, expect=(1,), columns=["a"], label_column="kind")
    assert (data.id_column, data.ids.tolist(), data.labels) == (name, ["007"], None)


def test_identifier_name_is_feature_if_values_repeat_or_model_uses_it(frame):
    assert "shop_id" in load_data(frame.assign(shop_id=frame.kind), label="kind").columns
    frame = frame.assign(shop_id=range(ROW_COUNT))
    assert load_data(frame, columns=("shop_id", "a")).columns == ("shop_id", "a")
    assert "shop_id" in load_data(frame, ignore="none").columns


def test_identifier_row_numbers_of_any_name_are_left_out(frame, write_file):
    assert load_data(write_file(frame.to_csv(index_label="patient"))).id_column == "patient"
    assert load_data(write_file(frame.to_csv())).ids is None


@pytest.mark.parametrize("index", [range(ROW_COUNT), TEXT_IDS])
def test_identifier_shuffled_without_header_is_left_out(index, frame, write_file):
    subset = frame.set_axis(index).sample(frac=0.9, random_state=0)
    data = load_data(write_file(subset.to_csv(header=False)))
    np.testing.assert_array_equal(data.samples, subset[[*"abc"]])
    assert data.labels.tolist() == subset.kind.tolist()


@pytest.mark.parametrize("duplicate_count", [0, 5])
def test_identifier_long_numbers_without_header_are_ambiguous(duplicate_count, frame, write_file):
    numbers = 1_000_000 + np.random.default_rng(0).permutation(ROW_COUNT) * 37
    numbers[:duplicate_count] = numbers[-1]
    path = write_file(frame.set_axis(numbers).to_csv(header=False))
    with pytest.raises(AmbiguousColumnError, match=r"column 1.*--ignore 1.*--ignore none"):
        load_data(path)
    assert load_data(path, ignore=1).shape == (3,)
    assert load_data(path, ignore="none").shape == (4,)


def test_identifier_is_resolved_by_model_or_adjacent_label(frame, write_file):
    frame.index = np.arange(ROW_COUNT) * 37
    with_text_labels = frame.assign(kind=SEXES)[["kind", *"abc"]]
    for source, expect in (frame, (3,)), (frame[[*"abc"]], (3,)), (with_text_labels, None):
        data = load_data(write_file(source.to_csv(header=False)), expect=expect)
        np.testing.assert_array_equal(data.samples, frame[[*"abc"]])


def test_identifier_r_row_names_and_multi_index_are_left_out(frame, write_file):
    shuffled = frame.sample(frac=1, random_state=0).to_csv(index_label=False)
    multi_index = frame.set_index([frame.index // 40, frame.index % 40]).to_csv()
    for text in shuffled, multi_index:
        assert load_data(write_file(text)).columns == ("a", "b", "c")


def test_identifier_rule_keeps_distinct_measurements(write_file):
    incomes = np.random.default_rng(0).choice(90_000, 60, replace=False)
    path = write_file("".join(f"{n},{n % 7}.5,{'ab'[n % 2]}\n" for n in incomes))
    assert (load_data(path).samples[:, 0] == incomes).all()


def test_ignore_takes_names_or_numbers(write_file):
    path = write_file("a,age,notes,label,more\n1.5,,,x,\n2.5,30,odd,y,\n3.5,,,x,see 4\n4.5,,,y,\n")
    for options in {"ignore": "2,notes,More"}, {"ignore": [2, 3, 5]}, {"columns": ["a"]}:
        data = load_data(path, **options)
        assert (data.columns, data.labels.tolist()) == (("a",), [*"xyxy"])
        assert [name for name, _ in data.ignored_columns] == ["age", "notes", "more"]
    with pytest.raises(InknetError, match=r"'size'.*--ignore"):
        load_data(path, ignore="size")


def test_columns_of_model_match_by_name(write_file):
    model = {"expect": (2,), "columns": ("length", "width")}
    data = load_data(write_file("Width,note,length\n1,a,2\n3,b,4\n"), **model)
    assert data.samples.tolist() == [[2, 1], [4, 3]]
    data = load_data(write_file("x2,x1\n1.5,2.5\n"), columns=("x1", "x2"))
    assert data.samples.tolist() == [[2.5, 1.5]]
    with pytest.raises(InknetError, match="lacks the model's column 'length'"):
        load_data(write_file("width,height\n1,2\n"), **model)
    with pytest.raises(InknetError, match=r"4 features.*2"):
        load_data(write_file("1.5,2.5,3.5,4.5\n"), **model)


def test_from_memory_accepts_one_pair_only(digits):
    pair = digits.samples, digits.labels
    assert load_data(list(pair)).labels.tolist() == digits.labels.tolist()
    assert load_data(list(digits.samples[:2].reshape(2, 28, 28))).labels is None
    for source in (pair, pair), {"data": pair[0], "target": pair[1]}:
        with pytest.raises(InknetError, match=r"\(samples, labels\)"):
            load_data(source)


@pytest.mark.parametrize("name", ["Id", "SK_ID_CURR", "id_num", "PID", "key"])
@pytest.mark.parametrize("start", [100_002, 2**60])
def test_identifier_name_variant_is_left_out_exactly(name, start, frame, write_file):
    frame.insert(0, name, start + np.arange(ROW_COUNT))
    for source in frame, write_file(frame.to_csv(index=False)):
        data = load_data(source)
        assert data.columns == ("a", "b", "c")
        assert data.ids.tolist() == frame[name].astype(str).tolist()


def test_identifier_row_numbers_saved_twice_are_left_out(frame, write_file):
    frame.insert(0, "X", np.arange(ROW_COUNT) + 1)  # R's name for row names that it read back.
    assert load_data(write_file(frame.to_csv())).columns == ("a", "b", "c")


def test_identifier_consecutive_timestamps_stay_feature(frame):
    frame.insert(0, "timestamp", 1_700_000_000 + np.arange(ROW_COUNT))
    assert load_data(frame).columns[0] == "timestamp"
