"""Tables of MNIST-like pixels need no option, however they were saved."""

import gzip
import io
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from inknet import load_data
from inknet.data.tabular import delimited
from inknet.data.tabular.roles import AmbiguousColumnError
from inknet.errors import InknetError
from tests.data.source_files import assert_data_equal

WITH_EACH_PARSER = pytest.mark.usefixtures("each_parser")
PIXEL_NAMES = [f"pixel{index}" for index in range(784)]
GRID_NAMES = [f"{row}x{column}" for row in range(1, 29) for column in range(1, 29)]


def format_table(data, label="first", names=None, sep=",", format_cell=str, label_name="label"):
    def format_line(label_cell, cells):
        return sep.join(
            {"first": [label_cell, *cells], "last": [*cells, label_cell], None: cells}[label]
        )

    levels = [format_cell(level) for level in range(256)]
    lines = [format_line(label_name, names)] if names else []
    for digit, sample in zip(data.labels, data.samples, strict=True):
        lines.append(format_line(str(digit), [levels[pixel] for pixel in sample]))
    return "\n".join(lines) + "\n"


def compress_zip(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data.csv", content)
        archive.writestr("__MACOSX/._data.csv", "junk")
    return buffer.getvalue()


def map_lines(transform):
    return lambda text: "".join(f"{transform(line)}\n" for line in text.splitlines())


def repeat_header(text):
    lines = text.splitlines(True)
    return "".join([*lines[:9], lines[0] * ("pixel" in lines[0]), *lines[9:]])


VARIANTS = {
    "clean": lambda text: text,
    "title": lambda text: "MNIST sample, 2024\n\n" + text,
    "padded title": lambda text: "Digits" + "," * 784 + "\n" + text,
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n", 5) + "  \n" + "," * 784 + "\n",
    "trailing separator": map_lines(lambda line: line + ","),
    "leading empty column": map_lines(lambda line: "," + line),
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", " "),
    "aligned": map_lines(lambda line: "".join(f"{cell:>9}" for cell in line.split(",")) + " "),
    "comma and space": lambda text: text.replace(",", ", "),
    "quoted": map_lines(lambda line: '"' + line.replace(",", '","') + '"'),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "doubled cr": lambda text: text.replace("\n", "\r\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no final newline": str.rstrip,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 be, no bom": lambda text: text.encode("utf-16-be"),
    "gbk title": lambda text: f"手写数字\n{text}".encode("gbk"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zip": compress_zip,
    "concatenated": repeat_header,
}
SCALES = {
    "255.0": lambda level: f"{level}.0",
    "exponent": lambda level: f"{level:.2e}",
    "unit": lambda level: repr(level / 255),
    "unit, short": lambda level: f"{level / 255:.3g}",
    "book": lambda level: repr(level / 255 * 0.99 + 0.01),
    "book, rounded": lambda level: f"{level / 255 * 0.99 + 0.01:.4f}",
    "decimal commas": lambda level: f"{level / 255:.5f}".replace(".", ","),
}


@WITH_EACH_PARSER
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("label", "names"), [("first", None), ("last", PIXEL_NAMES), (None, None)])
def test_load_data_any_variant_gives_same_images(variant, label, names, digits, write_file):
    path = write_file(VARIANTS[variant](format_table(digits, label, names)))
    assert_data_equal(load_data(path), digits if label else replace(digits, labels=None))


@WITH_EACH_PARSER
@pytest.mark.parametrize("variant", ["clean", "aligned", "utf-16", "cr", "quoted", "empty rows"])
def test_load_data_many_blocks_keep_all_rows(variant, digits, write_file, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 5000)
    assert_data_equal(load_data(write_file(VARIANTS[variant](format_table(digits)))), digits)


@pytest.mark.parametrize("label", ["first", "last", None])
@pytest.mark.parametrize(
    ("names", "label_name"),
    [(None, ""), (PIXEL_NAMES, "label"), (PIXEL_NAMES, "Zahl"), (GRID_NAMES, "标签")],
)
def test_load_data_any_header_finds_label(label, names, label_name, digits, write_file):
    path = write_file(format_table(digits, label, names, label_name=label_name))
    assert_data_equal(load_data(path), digits if label else replace(digits, labels=None))


@WITH_EACH_PARSER
@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("label", ["first", "last", None])
def test_load_data_any_scale_gives_bytes(scale, label, digits, write_file):
    path = write_file(format_table(digits, label, sep=";", format_cell=SCALES[scale]))
    assert_data_equal(load_data(path), digits if label else replace(digits, labels=None))


def test_load_data_without_rescale_keeps_unit_scale(digits, write_file):
    path = write_file(format_table(digits, format_cell=SCALES["unit"]))
    np.testing.assert_allclose(load_data(path, rescale=False).samples, digits.samples / 255, 1e-6)


def test_load_data_savetxt_gives_integer_labels(digits, tmp_path):
    np.savetxt(tmp_path / "d.txt", np.column_stack([digits.samples / 255, digits.labels]))
    assert_data_equal(data := load_data(tmp_path / "d.txt"), digits)
    assert data.labels.dtype == np.int64


@pytest.mark.parametrize("label", ["first", "last", "named", "joined", None])
@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("header", [True, False])
def test_load_data_pandas_output_gives_images(label, index, header, digits, write_file):
    frame, labels = pd.DataFrame(digits.samples), pd.Series(digits.labels)
    if label == "named":
        frame = frame.assign(label=labels)
    elif label:
        frames = [frame, labels] if label == "last" else [labels, frame]
        frame = pd.concat(frames, axis=1, ignore_index=label != "joined")
    path = write_file(frame.to_csv(index=index, header=header))
    assert_data_equal(load_data(path), digits if label else replace(digits, labels=None))


def test_load_data_mangled_header_is_not_a_sample(digits, write_file):
    text = pd.read_csv(io.StringIO(format_table(digits))).to_csv(index=False)
    assert_data_equal(load_data(write_file(text)), digits[1:])


@pytest.mark.parametrize("label", ["first", "last", None])
@pytest.mark.parametrize("subset", ["one", "zeros", "one zero", "distinct", "inverted", "noise"])
def test_load_data_unusual_rows_find_label(label, subset, digits, write_file):
    zeros = np.flatnonzero(digits.labels == 0)
    noise = np.random.default_rng(0).integers(0, 256, digits.samples.shape, np.uint8)
    data = {
        "one": digits[:1],
        "zeros": digits[zeros],
        "one zero": digits[zeros[:1]],
        "distinct": replace(digits[:10], labels=np.arange(10)),
        "inverted": replace(digits, samples=255 - digits.samples),
        "noise": replace(digits, samples=noise),
    }[subset]
    assert_data_equal(
        load_data(write_file(format_table(data, label))),
        data if label else replace(data, labels=None),
    )


@pytest.mark.parametrize("label_index", [0, 784])
@pytest.mark.parametrize("margins", [(4, 4), (4, 3), (2, 2)])
def test_load_data_one_garment_of_class_zero_is_not_shifted(label_index, margins):
    image = np.zeros((28, 28), np.uint8)
    image[:, margins[0] : -margins[1]] = 200
    data = load_data(np.insert(image.ravel(), label_index, 0)[None])
    assert (data.samples[0].tolist(), data.labels.tolist()) == (image.ravel().tolist(), [0])


@pytest.mark.parametrize("label", ["first", "last"])
@pytest.mark.parametrize("classes", [list("0123456ABC"), range(1, 11), range(100, 1100, 100)])
def test_load_data_any_classes_are_kept(label, classes, digits, write_file):
    data = replace(digits, labels=np.array(classes)[digits.labels])
    assert_data_equal(load_data(write_file(format_table(data, label))), data)


def test_load_data_other_image_sizes_load(digits, write_file):
    subsampled = digits.samples.reshape(-1, 28, 28)[:, ::2, ::2].reshape(-1, 196)
    small = replace(digits, samples=subsampled, shape=(14, 14))
    assert_data_equal(load_data(write_file(format_table(small, "last"))), small)
    wide = replace(digits, samples=digits.samples[:, :560], shape=(20, 28))
    assert_data_equal(load_data(write_file(format_table(wide)), shape="20x28"), wide)


def test_load_data_lexicographic_pixel_names_are_reordered(digits, write_file):
    frame = pd.DataFrame(digits.samples, columns=PIXEL_NAMES).assign(label=digits.labels)
    assert_data_equal(load_data(write_file(frame.sort_index(axis=1).to_csv(index=False))), digits)


@pytest.mark.parametrize("names", [GRID_NAMES, [*PIXEL_NAMES[1:], "pixel784"]])
def test_load_data_other_pixel_names_match_by_position(names, digits, write_file):
    path = write_file(format_table(digits, names=names))
    assert_data_equal(load_data(path, expect=(28, 28), columns=PIXEL_NAMES), digits)


def test_load_data_identifier_beside_pixels_is_not_label(mnist_test, write_file):
    frame = pd.DataFrame(mnist_test.samples[:120], columns=PIXEL_NAMES)
    data = load_data(write_file(frame.to_csv(index_label="scan_id")))
    assert (data.shape, data.labels, data.id_column) == ((28, 28), None, "scan_id")


def test_load_data_emnist_csv_is_transposed(digits, write_file):
    transposed = digits.samples.reshape(-1, 28, 28).transpose(0, 2, 1).reshape(-1, 784)
    text = format_table(replace(digits, samples=transposed))
    assert_data_equal(load_data(write_file(text, "emnist-digits-test (1).csv")), digits)


@WITH_EACH_PARSER
def test_load_data_late_code_keeps_leading_zeros(digits, write_file):
    data = replace(digits, labels=np.array(["7"] * 39 + ["007"]))
    assert load_data(write_file(format_table(data))).classes.tolist() == ["007", "7"]


@WITH_EACH_PARSER
@pytest.mark.parametrize("cell", ["255", "256", "299", "356", "999", "1000", "1100", "010", "-1"])
def test_load_data_late_cell_beyond_bytes_keeps_value(cell, digits, write_file):
    lines = [line.split(",") for line in format_table(digits).splitlines()]
    lines[30][400] = cell
    data = load_data(write_file("\n".join(map(",".join, lines))), label="first")
    np.testing.assert_array_equal(data.samples, np.array(lines, float)[:, 1:])


@WITH_EACH_PARSER
def test_load_data_short_row_before_long_row_raises(digits, write_file):
    first, second, *rest = format_table(digits).splitlines(keepends=True)
    with pytest.raises(InknetError, match="line 1: the row has 784 cells"):
        load_data(write_file("".join([first[:-3], "\n0,", second, *rest])))


def test_load_data_label_with_one_pixel_too_few_raises(digits, write_file):
    short = replace(digits, samples=digits.samples[:, :-1], shape=(783,))
    with pytest.raises(InknetError, match="column 1 looks like labels"):
        load_data(write_file(format_table(short)))


def test_load_data_zero_labels_beside_uncentered_images_are_ambiguous(digits, write_file):
    moved = replace(digits, samples=np.roll(digits.samples, 56, axis=1), labels=0 * digits.labels)
    with pytest.raises(AmbiguousColumnError, match="--label first"):
        load_data(write_file(format_table(moved, "last")))


def test_load_data_label_scaled_with_pixels_raises(digits, write_file):
    data = replace(digits, labels=digits.labels / 255)
    with pytest.raises(InknetError, match="scaled"):
        load_data(write_file(format_table(data, format_cell=SCALES["unit"])))


@pytest.mark.parametrize("label", [None, "last"])
def test_load_data_one_hot_labels_after_pixels_raise(label, digits, tmp_path):
    np.savetxt(tmp_path / "d.data", np.c_[digits.samples, np.eye(10)[digits.labels]], "%d")
    with pytest.raises(InknetError, match="columns 785 to 794 look like one-hot"):
        load_data(tmp_path / "d.data", label=label)


@WITH_EACH_PARSER
@pytest.mark.parametrize("line", [1, 2, 40])
@pytest.mark.parametrize(
    ("corrupt_cells", "message"),
    [
        (lambda cells: cells[:-1], "784 cells; expected 785"),
        (lambda cells: cells[:5], "5 cells"),
        (lambda cells: [*cells, "0"], "786 cells"),
        (lambda cells: [*cells[:9], "ink", *cells[10:]], "column 10 is 'ink'"),
        (lambda cells: [*cells[:9], "", *cells[10:]], "column 10 is empty"),
        (lambda cells: [*cells[:9], "NaN", *cells[10:]], "column 10 is empty or NaN"),
        (lambda cells: [*cells[:-1], "1e99"], "column 785 is '1e99', which is too large"),
        (lambda cells: [*cells[:-1], "ink"], "column 785 is 'ink'"),
        (lambda cells: ["", *cells[1:]], "the label is empty"),
        (lambda cells: ["nan", *cells[1:]], "the label is missing"),
        (lambda cells: ["seven", *cells[1:]], "the label is 'seven'"),
    ],
)
def test_load_data_bad_row_raises_with_line(
    line, corrupt_cells, message, digits, write_file, monkeypatch
):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 20_000)
    lines = format_table(digits).splitlines()
    lines[line - 1] = ",".join(corrupt_cells(lines[line - 1].split(",")))
    with pytest.raises(InknetError, match=rf"data\.csv, line {line + 1}: .*{message}"):
        load_data(write_file("\n" + "\n".join(lines)))


@pytest.mark.parametrize("stem", ["X", "Column", "_c", "feature_"])
def test_load_data_784_serial_names_are_pixels(stem, digits, write_file):
    names = [f"{stem}{index}" for index in range(784)]
    text = format_table(digits, "last", names, label_name="n")
    assert_data_equal(load_data(write_file(text)), digits)
