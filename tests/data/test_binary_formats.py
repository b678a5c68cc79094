"""IDX files, NumPy files and archives."""

import gzip
import hashlib
import io
import shutil
import struct
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inknet import InknetError, load_data, load_splits
from inknet.data.binary_formats import CorruptFileError
from inknet.data.export import save_data
from inknet.data.file_tree import AmbiguousSourceError
from inknet.data.sources import MNIST_DIRECTORY
from tests.data.source_files import assert_data_equal, encode_idx, get_images


def write_idx_pair(write_file, data, prefix, separator="-", compress=bytes, suffix=""):
    write_file(compress(encode_idx(data.labels)), f"{prefix}-labels{separator}idx1-ubyte{suffix}")
    images = compress(encode_idx(get_images(data)))
    return write_file(images, f"{prefix}-images{separator}idx3-ubyte{suffix}")


def test_load_splits_mnist_matches_original_checksums():
    training, test = load_splits("mnist")
    checksums = [hashlib.md5(encode_idx(get_images(data))).hexdigest() for data in (training, test)]
    assert checksums == ["6bbc9ace898e44ae57da46a324031adb", "2646ac647ad5339dbf082846283269ea"]
    assert (training.labels[:3].tolist(), test.labels[:3].tolist()) == ([5, 0, 4], [7, 2, 1])
    assert len(load_data("mnist", split="test")) == 10_000
    assert load_splits("mnist:test")[1] is None
    assert "LeCun" in (MNIST_DIRECTORY / "README.md").read_text()


def test_load_data_mnist_imports_no_heavy_library():
    code = "import sys, inknet; inknet.load_data('mnist:test');"
    code += "print(sorted({'pyarrow', 'pandas', 'PIL', 'cv2', 'numba'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "[]\n"


@pytest.mark.parametrize("separator", "-.")
@pytest.mark.parametrize(
    ("compress", "suffix"), [(bytes, ""), (gzip.compress, ".gz"), (bytes, ".gz")]
)
def test_load_data_idx_reads_file_directory_and_archive(
    separator, compress, suffix, digits, write_file, tmp_path
):
    path = write_idx_pair(write_file, digits[:30], "set/raw/train", separator, compress, suffix)
    write_idx_pair(write_file, digits[30:], "set/raw/t10k", separator, compress, suffix)
    label_path = path.with_name(f"train-labels{separator}idx1-ubyte{suffix}")
    assert_data_equal(load_data(path), digits[:30])
    assert_data_equal(load_data(label_path), digits[:30])
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path, "set")
    for source in (path.parent, tmp_path / "set", archive):
        training, test = load_splits(source)
        assert_data_equal(training, digits[:30])
        assert_data_equal(test, digits[30:])
        assert_data_equal(load_data(source, split="test"), digits[30:])


def test_load_data_idx_copies_load_once(digits, write_file, tmp_path):
    for content, array in ("images-idx3", get_images(digits)), ("labels-idx1", digits.labels):
        write_file(encode_idx(array), f"train-{content}-ubyte/train-{content}-ubyte")
    assert_data_equal(load_data(tmp_path), digits)
    write_idx_pair(write_file, digits, "train", compress=gzip.compress, suffix=".gz")
    assert_data_equal(load_data(tmp_path), digits)


def test_load_data_emnist_name_transposes_images(digits, write_file, tmp_path):
    stored = replace(digits, samples=get_images(digits).transpose(0, 2, 1))
    assert_data_equal(load_data(write_idx_pair(write_file, stored, "emnist-digits-train")), digits)
    save_data(stored, tmp_path / "plain.csv")
    table = (tmp_path / "plain.csv").rename(tmp_path / "emnist-mnist-test.csv")
    assert_data_equal(load_data(table), digits)
    write_idx_pair(write_file, stored, "emnist-letters-train")
    with pytest.raises(AmbiguousSourceError, match="emnist-letters"):
        load_data(tmp_path)


def test_load_data_invalid_idx_raises(digits, write_file):
    content = encode_idx(get_images(digits))
    assert load_data(write_file(content, "alone")).labels is None
    for invalid_content, error_class, detail in [
        (content[:-1], CorruptFileError, "40 records.* 39"),
        (content[:10], CorruptFileError, "header"),
        (content + bytes(784), CorruptFileError, "40 records"),
        (gzip.compress(content)[:-30], CorruptFileError, ""),
        (struct.pack(">4I", 0x803, 4_000_000_000, 28, 28), InknetError, "4,000,000,000 samples"),
        (b"<html>Forbidden</html>", InknetError, "web page"),
        (encode_idx(digits.labels), InknetError, "only labels"),
    ]:
        with pytest.raises(error_class, match=f"a-images-idx3-ubyte.*{detail}"):
            load_data(write_file(invalid_content, "a-images-idx3-ubyte"))
    write_file(encode_idx(digits.labels[1:]), "b-labels-idx1-ubyte")
    with pytest.raises(InknetError, match=r"40 samples, but .*labels.* has 39 labels"):
        load_data(write_file(content, "b-images-idx3-ubyte"))


def test_load_data_truncated_archive_raises(digits, tmp_path, write_file):
    save_data(digits, tmp_path / "table.csv.gz")
    archive = Path(shutil.make_archive(tmp_path / "x/all", "zip", tmp_path, "table.csv.gz"))
    assert len(load_data(archive)) == 40
    for path in tmp_path / "table.csv.gz", archive:
        with pytest.raises(CorruptFileError):
            load_data(write_file(path.read_bytes()[:-100]))


def test_load_splits_keras_npz_returns_every_split(digits, tmp_path):
    splits = {"test": digits[30:], "train": digits[:20], "val": digits[20:30]}
    arrays = {f"x_{split}": get_images(data) for split, data in splits.items()}
    arrays |= {f"y_{split}": data.labels for split, data in splits.items()}
    np.savez_compressed(tmp_path / "mnist.npz", **arrays)
    training, test = load_splits(tmp_path / "mnist.npz")
    assert_data_equal(training, splits["train"])
    assert_data_equal(training.validation, splits["val"])
    assert_data_equal(test, splits["test"])


@pytest.mark.parametrize(
    "keys", [("X", "y"), ("images", "labels"), ("arr_0", "arr_1"), ("px", "y")]
)
def test_load_data_npz_recognises_member_names(keys, digits, tmp_path):
    arrays = (np.asfortranarray(digits.samples / 255), np.eye(10)[digits.labels])
    np.savez(tmp_path / "d.npz", **dict(zip(keys, arrays, strict=True)))
    assert_data_equal(load_data(tmp_path / "d.npz"), digits)


def test_load_data_npy_finds_label_column(digits, tmp_path):
    np.save(tmp_path / "d.npy", np.column_stack([digits.labels, digits.samples]))
    assert_data_equal(load_data(tmp_path / "d.npy"), digits)


def test_load_data_npz_unknown_names_requires_label(digits, tmp_path):
    np.savez(path := tmp_path / "d.npz", a=digits.samples, b=digits.labels)
    with pytest.raises(AmbiguousSourceError, match="--label"):
        load_data(path)
    assert_data_equal(load_data(path, label="b"), digits)


def test_load_data_npz_pickled_or_oversized_raises(digits, tmp_path):
    np.savez(path := tmp_path / "d.npz", x=digits.samples, y=digits.labels.astype(object))
    with pytest.raises(InknetError, match="pickled"):
        load_data(path)
    header = io.BytesIO()
    fields = {"descr": "|u1", "fortran_order": False, "shape": (10**10, 784)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(InknetError, match="10,000,000,000 samples"):
        load_data(path)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    file_format=st.sampled_from(["idx", "npy", "npz"]),
    edits=st.lists(st.tuples(st.integers(-90, 130), st.integers(0, 255)), min_size=1, max_size=3),
)
def test_load_data_corrupt_header_loads_or_raises(tmp_path_factory, file_format, edits):
    array, file = np.arange(192).reshape(3, 8, 8), io.BytesIO()
    writers = {"npy": np.save, "npz": lambda file, x: np.savez(file, x=x, y=[0, 1, 0])}
    writers.get(file_format, lambda file, x: file.write(encode_idx(x)))(file, array)
    for offset, value in edits:
        file.getbuffer()[offset] = value
    path = tmp_path_factory.getbasetemp() / "corrupt"
    path.write_bytes(file.getvalue())
    try:
        assert np.isfinite(load_data(path).samples).all()
    except InknetError as error:
        assert str(path) in str(error)
