"""Pairs of files, directories of tables, and the files that a source reads."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from inknet import InknetError, load_data, load_splits
from inknet.data.export import save_data
from inknet.data.file_tree import AmbiguousSourceError
from inknet.data.sources import is_input_file
from inknet.imaging.directory import SkippedInputWarning
from tests.data.source_files import (
    assert_data_equal,
    get_images,
    write_class_directories,
    write_image,
)

TRAIN_TABLE = "id,won,rank,size\n" + "".join(f"{i},{i % 2},{i % 3},{i}.5\n" for i in range(12))
TEST_TABLE = "id,rank,size\n20,1,0.5\n21,2,1.5\n"


@pytest.mark.parametrize(
    "names",
    [
        ("X.npy", "y.npy"),
        ("train_images.npy", "train_labels.npy"),
        ("trainX.npy", "trainY.npy"),
        ("train.npy", "train_labels.npy"),
        ("kmnist-train-imgs.npz", "kmnist-train-labels.npz"),
    ],
)
def test_load_data_array_pair_reads_both_files(names, digits, tmp_path):
    write_array = np.save if names[0].endswith(".npy") else np.savez_compressed
    sample_path, label_path = (tmp_path / name for name in names)
    write_array(sample_path, get_images(digits))
    write_array(label_path, digits.labels)
    for source in (sample_path, label_path, tmp_path):
        assert_data_equal(load_data(source), digits)
        assert is_input_file(source, sample_path) and is_input_file(source, label_path)
    assert load_data(sample_path, label="none").labels is None
    write_array(label_path, digits.labels[1:])
    with pytest.raises(InknetError, match=f"40 samples, but .*{names[1]} has 39 labels"):
        load_data(sample_path)


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("pattern", ["{0}_{1}.csv", "{1}/{0}_{1}.txt"])
def test_load_splits_table_pairs_reads_both_splits(index, header, pattern, write_file, tmp_path):
    frame = pd.DataFrame({"a": np.arange(24) / 2 + 0.25, "b": np.arange(24) % 2})
    labels = pd.Series(["ash", "oak", "elm"] * 8, name="kind")
    for split, rows in ("train", slice(12)), ("test", slice(12, None)):
        for role, values in ("X", frame), ("y", labels):
            text = values[rows].reset_index(drop=True).to_csv(index=index, header=header)
            write_file(text, "set/" + pattern.format(role, split))
    for source in tmp_path / "set", shutil.make_archive(tmp_path / "a", "zip", tmp_path, "set"):
        training, test = load_splits(source)
        assert [*training.labels, *test.labels] == labels.tolist()
        np.testing.assert_array_equal([*training.samples, *test.samples], frame)


def test_load_data_table_pair_joins_on_identifier(write_file, tmp_path):
    write_file("id,size\n001,0.5\n002,1.5\n003,2.5\n", "X.csv")
    write_file("id,kind\n3,c\n1,a\n2,b\n", "y.csv")
    assert load_data(tmp_path).labels.tolist() == [*"abc"]
    write_file("id,kind\n4,c\n1,a\n2,b\n", "y.csv")
    with pytest.raises(InknetError, match=r"'id' of .*y\.csv"):
        load_data(tmp_path)


@pytest.mark.parametrize(
    "pattern", ["data/{0}-{1:05}-of-00002-a{1}f.parquet", "{0}/part-{1:05}.snappy.parquet"]
)
def test_load_splits_parquet_shards_are_concatenated(pattern, tmp_path):
    frame = pd.DataFrame({"size": np.arange(8) + 0.5, "label": [*"aabbabba"]})
    for index, split in enumerate(["train", "train", "test", "test"]):
        path = tmp_path / "set" / pattern.format(split, index % 2)
        path.parent.mkdir(parents=True, exist_ok=True)
        frame[2 * index : 2 * index + 2].to_parquet(path, index=False)
    for source in tmp_path / "set", shutil.make_archive(tmp_path / "a", "zip", tmp_path, "set"):
        training, test = load_splits(source)
        assert [*training.labels, *test.labels] == frame.label.tolist()
        assert [*training.samples[:, 0], *test.samples[:, 0]] == frame["size"].tolist()
    assert is_input_file(tmp_path / "set", path)
    assert len(load_data(path)) == 2


def test_load_data_incomplete_or_mismatched_shards_are_reported(tmp_path):
    frame = pd.DataFrame({"size": [0.5, 1.5], "label": [*"ab"]})
    frame.to_parquet(tmp_path / "train-00000-of-00002.parquet")
    with pytest.warns(SkippedInputWarning, match="1 of 2 shards"):
        load_data(tmp_path)
    frame.assign(other=1).to_parquet(tmp_path / "train-00001-of-00002.parquet")
    with pytest.raises(InknetError, match="one schema"):
        load_data(tmp_path)


def test_load_data_one_hot_label_file_returns_indices(write_file, tmp_path):
    write_file("0.5,1.5\n2.5,3.5\n4.5,5.5\n6.5,7.5\n", "X.csv")
    write_file("1,0,0\n0,0,1\n0,1,0\n0,0,1\n", "Y.csv")
    assert load_data(tmp_path).labels.tolist() == [0, 2, 1, 2]


def test_load_data_mismatched_table_pair_raises(write_file):
    write_file("1\n0\n1\n", "y.csv")
    with pytest.raises(InknetError, match=r"2 samples, but .*y\.csv has 3 labels"):
        load_data(write_file("1.5,2\n3.5,4\n", "X.csv"))
    with pytest.raises(InknetError, match="'label'"):
        load_data(write_file("a,label\n1.5,1\n2.5,0\n3.5,1\n", "X.csv"))


def test_load_data_predictions_beside_table_are_not_labels(write_file):
    write_file("ImageId,Label\n1,a\n2,b\n", "labels.csv")
    assert load_data(write_file("1.5,2.5\n3.5,4.5\n")).labels is None


def test_load_splits_kaggle_archive_has_unlabelled_test_split(digits, tmp_path):
    save_data(digits, tmp_path / "all/train.csv")
    save_data(replace(digits[:5], labels=None), tmp_path / "all/test.csv")
    (tmp_path / "all/sample_submission.csv").write_text("ImageId,Label\n1,0\n")
    archive = shutil.make_archive(tmp_path / "digit-recognizer", "zip", tmp_path / "all")
    training, test = load_splits(archive)
    assert_data_equal(training, digits)
    assert test is None
    assert_data_equal(load_data(archive, split="test"), replace(digits[:5], labels=None))


def test_load_splits_label_is_column_that_test_file_lacks(write_file, tmp_path):
    path, test_path = write_file(TRAIN_TABLE, "train.csv"), write_file(TEST_TABLE, "test.csv")
    assert load_data(path).label_column == load_data(tmp_path).label_column == "won"
    for label in None, "won", 2:
        training, test = load_splits(tmp_path, label=label)
        assert (training.label_column, test) == ("won", None)
    training, test = load_splits(path.rename(tmp_path / "a.csv"), test=test_path)
    assert (training.label_column, test.columns) == ("won", ("rank", "size"))


def test_load_splits_held_out_tables_use_training_vocabulary(write_file, tmp_path):
    write_file("colour,size,label\n" + "red,1.5,a\nblue,2.5,b\n" * 6, "train.csv")
    write_file("size,colour,label\n3.5,red,a\n4.5,pink,b\n", "test.csv")
    write_file("label,colour,size\na,red,5.5\n", "valid.csv")
    training, test = load_splits(tmp_path)
    red = training.categories[0].index("red")
    assert test.categories == training.validation.categories == training.categories
    np.testing.assert_array_equal(test.samples, [[red, 3.5], [np.nan, 4.5]])
    np.testing.assert_array_equal(training.validation.samples, [[red, 5.5]])


@pytest.mark.parametrize(
    "names",
    [
        ("a.csv", "b.csv"),
        ("data.csv", "test.csv"),
        ("train.csv", "train_2.csv"),
        ("a/x.csv", "b/x.csv"),
    ],
)
def test_load_data_several_data_sets_raises(names, write_file, tmp_path):
    for name in names:
        write_file("1.5,2.5\n", name)
    with pytest.raises(AmbiguousSourceError, match=names[1].partition("/")[0]):
        load_data(tmp_path)


def test_load_data_images_beside_tables_warns(digits, tmp_path):
    save_data(digits, tmp_path / "train.csv")
    for name in "plots/loss.png", "mistakes.png":
        write_image(get_images(digits)[0], tmp_path / name)
    with pytest.warns(SkippedInputWarning, match="mistakes.png.*loss.png"):
        assert_data_equal(load_data(tmp_path), digits)


def test_load_data_missing_path_names_bundled_data():
    with pytest.raises(InknetError, match=r"mnist:valid.*mnist:test"):
        load_data("mnist:valid")


def test_is_input_file_table_directory_covers_splits_and_links(write_file, tmp_path):
    inputs = [write_file(TRAIN_TABLE, "set/train.csv"), write_file(TEST_TABLE, "set/test.csv")]
    (tmp_path / "symbolic.csv").symlink_to(inputs[0])
    (tmp_path / "hard.csv").hardlink_to(inputs[1])
    output = write_file("id,won\n20,1\n21,0\n", "set/submission.csv")
    for source in tmp_path / "set", inputs[0]:
        for path in *inputs, tmp_path / "symbolic.csv", tmp_path / "hard.csv":
            assert is_input_file(source, path)
        assert not is_input_file(source, output)
        assert not is_input_file(source, tmp_path / "set/new.csv")
    assert not is_input_file(np.zeros((2, 2)), output)
    assert not is_input_file("mnist", output)


def test_is_input_file_image_directory_covers_images_and_listing(digits, write_file, tmp_path):
    write_class_directories(digits[:2], tmp_path / "set")
    listing = write_file("file,kind\n7/0.png,a\n2/1.png,b\n", "set/labels.csv")
    output = write_file("ImageId,Label,File\n1,7,7/0.png\n2,2,2/1.png\n", "set/out.csv")
    assert is_input_file(tmp_path / "set", tmp_path / "set/7/0.png")
    assert is_input_file(tmp_path / "set", listing)
    assert not is_input_file(tmp_path / "set", output)


def test_is_input_file_ambiguous_source_covers_every_file(tmp_path):
    np.savez(tmp_path / "d.npz", a=np.eye(2), b=[0, 1])
    assert is_input_file(tmp_path, tmp_path / "d.npz")
