"""Directories of images: layouts, listings, colour and bit depth."""

import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from inknet import InknetError, load_data, load_splits
from inknet.data.file_tree import AmbiguousSourceError
from inknet.imaging.directory import SkippedInputWarning
from inknet.imaging.io import open_pages
from tests.data.source_files import (
    assert_data_equal,
    get_images,
    write_class_directories,
    write_flat_directory,
    write_image,
)

RED, GREEN = (np.full((6, 8, 3), color, np.uint8) for color in ((200, 0, 0), (0, 102, 0)))


def format_listing(data, cell_pattern, header="image,label\n"):
    rows = [f"{cell_pattern.format(row)},{label}\n" for row, label in enumerate(data.labels)]
    return header + "".join(reversed(rows))


def test_load_data_class_directories_returns_labels(digits, tmp_path):
    expected = write_class_directories(digits, tmp_path)
    for name in "7/.DS_Store", "7/Thumbs.db", "README.txt", "list.csv":
        (tmp_path / name).write_text("file,label\n")
    assert_data_equal(load_data(tmp_path), expected)
    assert load_data(tmp_path / "7").labels is None
    assert load_data(tmp_path, label="none").labels is None
    assert load_data(tmp_path, expect=(14, 14)).samples.shape == (40, 196)
    Image.new("RGB", (300, 200), "white").save(tmp_path / "7/large.jpg")
    assert load_data(tmp_path).diagnostics == ("1 image resized to 28×28",)


@pytest.mark.parametrize("name", ["7/broken.png", "loose.png"])
def test_load_data_corrupt_or_unlabelled_image_raises(name, digits, tmp_path):
    write_class_directories(digits[:3], tmp_path / "set")
    (tmp_path / "set" / name).write_text("no")
    for source in tmp_path / "set", shutil.make_archive(tmp_path / "a", "zip", tmp_path, "set"):
        with pytest.raises(InknetError, match=name):
            load_data(source)


@pytest.mark.parametrize("page_shape", [(), (2,)])
def test_load_data_prepare_replaces_decoding(page_shape, digits, tmp_path):
    write_flat_directory(digits[:3], tmp_path / "set")
    for source in tmp_path / "set", shutil.make_archive(tmp_path / "a", "zip", tmp_path, "set"):
        data = load_data(
            source, prepare=lambda path: np.full((*page_shape, 4, 4), int(path.stem), np.uint8)
        )
        assert data.glyphs and len(data) == 3 * np.prod(page_shape)
        assert [f"{value}.png" for value in data.samples[:, 0]] == data.files.tolist()


@pytest.mark.parametrize("options", [{}, {"transparency": 0}, {"compress_level": 0}])
@pytest.mark.parametrize("side", [28, 128])
def test_load_data_directory_matches_open_pages(side, options, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (3, side, side), np.uint8)
    paths = [write_image(noise[row], tmp_path / f"{row}.png", **options) for row in range(3)]
    expected = [next(open_pages(path)).ravel() for path in paths]
    np.testing.assert_array_equal(load_data(tmp_path).samples, expected)


@pytest.mark.parametrize(
    "names",
    [
        ("train", "val", "test"),
        ("train/train", "valid/valid", "test/test"),
        ("data/Training", "data/Validation", "data/Testing"),
        ("train2017", "val2017", "test1"),
        ("TrainingDataset", "ValidationDataset", "TestingDataset"),
        ("trainingSet/images", "validationSet/images", "testSet/images"),
    ],
)
def test_load_splits_split_directories_returns_every_split(names, digits, tmp_path):
    expected = [
        write_class_directories(digits[start : start + 12], tmp_path / "set" / name)
        for start, name in zip((0, 12, 24), names, strict=True)
    ]
    for source in tmp_path / "set", shutil.make_archive(tmp_path / "a", "zip", tmp_path / "set"):
        training, test = load_splits(source)
        for actual, data in zip((training, training.validation, test), expected, strict=True):
            assert_data_equal(actual, data)


def test_load_data_test_split_falls_back_to_validation(digits, tmp_path):
    write_class_directories(digits[:20], tmp_path / "train")
    expected = write_class_directories(digits[20:], tmp_path / "val")
    assert_data_equal(load_data(tmp_path, split="test"), expected)


def test_load_splits_extra_directory_warns(digits, tmp_path):
    expected = write_class_directories(digits, tmp_path / "trainingSet/trainingSet")
    write_class_directories(digits[:3], tmp_path / "trainingSample/trainingSample")
    write_flat_directory(digits[:4], tmp_path / "testSet/testSet")
    with pytest.warns(SkippedInputWarning, match="trainingSample"):
        training, test = load_splits(tmp_path)
        unlabelled = load_data(tmp_path, split="test")
    assert_data_equal(training, expected)
    assert (test, unlabelled.labels, len(unlabelled)) == (None, None, 4)


@pytest.mark.parametrize("names", [("a/train", "b/train"), ("train", "train_extra")])
def test_load_data_ambiguous_split_directories_raises(names, digits, tmp_path):
    for name in names:
        write_class_directories(digits[:3], tmp_path / name)
    with pytest.raises(AmbiguousSourceError, match=names[1]):
        load_data(tmp_path)


@pytest.mark.parametrize(
    "classes",
    [
        ["car", "train"],
        ["invalid", "valid"],
        ["cat", "test_tube", "train"],
        ["test1", "test2"],
        ["7"],
    ],
)
def test_load_data_class_named_like_split_is_class(classes, digits, tmp_path):
    write_class_directories(replace(digits[: len(classes)], labels=np.array(classes)), tmp_path)
    assert list(map(str, load_data(tmp_path).classes)) == classes


@pytest.mark.parametrize("names", [("color", "gray"), ("", "copy")])
def test_load_data_recurring_subdirectories_requires_label(names, digits, tmp_path):
    for name in names:
        write_class_directories(digits[:2], tmp_path / name)
    with pytest.raises(AmbiguousSourceError, match=f"{names[1]}/7.*--label last"):
        load_data(tmp_path)
    assert load_data(tmp_path, label="last").labels.tolist() == [2, 7, 2, 7]
    assert load_data(tmp_path, label="first").labels[-1] == names[1]


def test_load_data_distinct_subdirectories_belong_to_class(digits, tmp_path):
    write_class_directories(digits[:2], tmp_path / "a")
    write_class_directories(digits[2:4], tmp_path / "b")
    assert load_data(tmp_path).labels.tolist() == [*"aabb"]


def test_load_data_doubled_class_directories_are_classes(digits, tmp_path):
    for name in "ab":
        write_flat_directory(digits[:1], tmp_path / name / name)
    assert load_data(tmp_path).labels.tolist() == [*"ab"]


def test_load_data_flat_splits_beside_other_directory_are_not_classes(digits, tmp_path):
    for name in "train", "test", "extra":
        write_flat_directory(digits[:2], tmp_path / name)
    with pytest.warns(SkippedInputWarning, match="extra/"):
        data = load_data(tmp_path)
    assert (len(data), data.labels) == (2, None)


def test_load_splits_placeholder_test_class_is_unlabelled(digits, tmp_path):
    write_class_directories(digits[:2], tmp_path / "train")
    write_flat_directory(digits[:3], tmp_path / "test/unknown")
    assert load_splits(tmp_path)[1] is None
    assert len(load_data(tmp_path, split="test")) == 3


def test_load_data_zip_with_backslashes_returns_labels(digits, tmp_path):
    expected = write_class_directories(digits[:3], tmp_path / "set")
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for path in tmp_path.glob("set/*/*.png"):
            archive.write(path, f"set\\{path.parent.name}\\{path.name}")
    assert_data_equal(load_data(tmp_path / "set.zip"), expected)


def test_load_data_table_beside_one_image_directory_warns(digits, write_file, tmp_path):
    write_flat_directory(digits[:2], tmp_path / "figures")
    write_file("size,label\n1.5,a\n2.5,b\n", "trees.csv")
    with pytest.warns(SkippedInputWarning, match="trees.csv"):
        load_data(tmp_path)


def test_load_data_wrapper_and_links_are_followed(digits, tmp_path):
    expected = write_class_directories(digits, tmp_path / "outer/inner")
    (tmp_path / "outer/inner/9").rename(tmp_path / "nines")
    (tmp_path / "outer/inner/9").symlink_to(tmp_path / "nines")
    (tmp_path / "nines/loop").symlink_to(tmp_path / "outer")
    assert_data_equal(load_data(tmp_path / "outer"), expected)


def test_load_data_avif_loads_and_unsupported_format_warns(digits, tmp_path):
    write_class_directories(digits[:2], tmp_path)
    write_image(get_images(digits)[0], tmp_path / "7/a.avif")
    (tmp_path / "7/b.jxl").write_bytes(b"\xff\x0a")
    with pytest.warns(SkippedInputWarning, match=r"b\.jxl"):
        assert load_data(tmp_path).files.tolist() == ["2/1.png", "7/0.png", "7/a.avif"]


@pytest.mark.parametrize("cell_pattern", ["Img/{}.png", "{}.png", "{}", r"C:\data\img\{}.PNG"])
@pytest.mark.parametrize("header", ["image,label\n", "id,breed\n", ""])
def test_load_data_listing_returns_labels(cell_pattern, header, digits, write_file, tmp_path):
    write_flat_directory(digits[:12], tmp_path / "Img")
    write_file(format_listing(digits[:12], cell_pattern, header), "labels.csv")
    data = load_data(tmp_path)
    assert_data_equal(data, digits[:12])
    assert data.ids[3] == cell_pattern.format(3)


@pytest.mark.parametrize(
    "text",
    [
        ",image,label\n0,2,0\n1,1,1\n2,0,2\n",
        "label,id\n0,2\n1,1\n2,0\n",
        "ImageId,Label\n2,0\n1,1\n0,2\n",
        "images/2.png 0\nimages/1.png 1\nimages/0.png 2\n",
        "filename, 0, 1, 2\n2.png, 1, 0, 0\n1.png, 0, 1, 0\n0.png, 0, 0, 1\n",
    ],
    ids=["pandas index", "numeric labels first", "Kaggle", "Caffe", "one-hot"],
)
def test_load_data_listing_variant_returns_labels(text, digits, write_file, tmp_path):
    write_flat_directory(digits[:3], tmp_path / "images")
    write_file(text, "train.txt")
    assert load_data(tmp_path).labels.tolist() == [2, 1, 0]


def test_load_data_listing_with_two_file_columns_raises(digits, write_file, tmp_path):
    write_flat_directory(digits[:2], tmp_path / "images")
    write_file("row,image,label\n0,1,a\n1,0,b\n", "labels.csv")
    with pytest.raises(InknetError, match="columns '1', '2'"):
        load_data(tmp_path)


def test_load_splits_listings_divide_one_directory(digits, write_file, tmp_path):
    write_flat_directory(digits[:6], tmp_path / "images")
    write_file(format_listing(digits[:4], "{}.png"), "train.csv")
    write_file("image\n4.png\n5.png\n", "test.csv")
    write_file("image,label\n4.png,0\n5.png,0\n", "sample_submission.csv")
    training, test = load_splits(tmp_path)
    assert_data_equal(training, digits[:4])
    assert test is None
    assert load_data(tmp_path, split="test").ids.tolist() == ["4.png", "5.png"]


@pytest.mark.parametrize("name", ["trainLabels.csv", "labels.csv", "train/labels.csv"])
def test_load_splits_listing_labels_only_its_split(name, digits, write_file, tmp_path):
    write_flat_directory(digits[:6], tmp_path / "train")
    write_flat_directory(digits[6:9], tmp_path / "test")  # The same file names.
    write_file(format_listing(digits[:6], "{}"), name)
    training, test = load_splits(tmp_path)
    assert_data_equal(training, digits[:6])
    assert test is None


def test_load_data_incomplete_listing_warns(digits, write_file, tmp_path):
    write_flat_directory(digits[:4], tmp_path)
    write_file(format_listing(digits[:3], "{}.png") + "gone.png,1\n", "labels.csv")
    with pytest.warns(SkippedInputWarning) as records:
        assert len(load_data(tmp_path)) == 3
    assert "gone.png" in str(records[0].message) and "3.png" in str(records[1].message)


def test_load_data_listing_with_several_candidates_requires_label(digits, write_file, tmp_path):
    write_flat_directory(digits[:2], tmp_path)
    write_file("file,writer,kind\n0.png,a,x\n1.png,b,y\n", "metadata.csv")
    with pytest.raises(InknetError, match="'writer', 'kind'"):
        load_data(tmp_path)
    assert load_data(tmp_path, label="kind").labels.tolist() == ["x", "y"]


def test_load_data_class_directories_override_listing(digits, write_file, tmp_path):
    write_class_directories(digits[:2], tmp_path)
    write_file("file,kind\n0.png,x\n1.png,y\n", "metadata.csv")
    with pytest.warns(SkippedInputWarning, match="metadata.csv"):
        assert load_data(tmp_path).labels.tolist() == [2, 7]
    assert load_data(tmp_path, label="kind").labels.tolist() == ["y", "x"]
    assert load_data(tmp_path, label_column="kind").labels.tolist() == ["y", "x"]


def test_load_data_saved_predictions_are_not_labels(digits, write_file, tmp_path):
    write_flat_directory(digits[:2], tmp_path)
    write_file("ImageId,Label,File\n1,7,0.png\n2,2,1.png\n", "out.csv")
    with pytest.warns(SkippedInputWarning, match="out.csv"):
        assert load_data(tmp_path).labels is None


def test_load_data_colour_images_keep_channels(tmp_path):
    gray = np.full((6, 8), 90, np.uint8)
    for name, pixels in {"a": gray, "b": RED, "c": GREEN}.items():
        write_image(pixels, tmp_path / f"{name}.png")
    np.testing.assert_array_equal(
        get_images(load_data(tmp_path)), [np.dstack([gray] * 3), RED, GREEN]
    )
    for options in {"expect": (3, 4)}, {"shape": "3x4"}, {"expect": (48,)}:
        assert load_data(tmp_path, **options).samples[:, 0].tolist() == [90, 60, 60]
    assert load_data(load_data(tmp_path), expect=(3, 4)).samples[:, 0].tolist() == [90, 60, 60]
    assert load_data(tmp_path / "a.png", expect=(3, 4, 3)).samples.tolist() == [[90] * 36]
    assert load_data(tmp_path / "b.png", expect=(1, 1, 4)).samples.tolist() == [[200, 0, 0, 255]]


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "LA"])
def test_load_data_gray_content_stays_gray(mode, digits, tmp_path):
    Image.fromarray(get_images(digits)[0]).convert(mode).save(tmp_path / "a.png")
    assert_data_equal(load_data(tmp_path), replace(digits[0], labels=None))


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_load_data_16_bit_files_share_one_scale(suffix, tmp_path):
    for peak in 4000, 60_000:
        write_image(np.eye(4, dtype=np.uint16) * peak, tmp_path / f"{peak}.{suffix}")
    assert load_data(tmp_path).samples.max(axis=1).tolist() == [16, 233]


def test_load_data_float_file_needs_standard_scale(tmp_path):
    for peak in 0.2, 51:
        path = write_image(np.eye(4, dtype=np.float32) * peak, tmp_path / "a.tif")
        assert load_data(path).samples.max() == 51
    with pytest.raises(InknetError, match="4000"):
        load_data(write_image(np.eye(4, dtype=np.float32) * 4000, path))


@pytest.mark.parametrize("name", ["a.png", "a.bmp", "a.pgm", "a"])
def test_load_data_image_file_is_one_sample(name, digits, tmp_path):
    path = write_image(
        get_images(digits)[0], tmp_path / name, format="PNG" if name == "a" else None
    )
    assert_data_equal(load_data(path), replace(digits[0], labels=None))
    assert load_data(path).files.tolist() == [name]


def test_load_data_pil_images_are_samples(digits):
    images = [Image.fromarray(pixels) for pixels in get_images(digits[:2])]
    assert_data_equal(load_data(images[0]), replace(digits[0], labels=None))
    assert_data_equal(load_data(tuple(images)), replace(digits[:2], labels=None))
    assert_data_equal(load_data((images, digits.labels[:2])), digits[:2])
