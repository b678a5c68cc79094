import csv
import io
from dataclasses import replace

import numpy as np
import pytest

from inknet import load_data
from inknet.data.export import format_csv, save_data

TEXT_LABELS = np.array(["=1+1", "a,b", "猫", "007", "-", 'say "hi"', "@", "1", "-1", "x y"])
MIXED_TABLE = "PassengerId,Survived,port,time,fare\n" + "".join(
    f"{row:03},{row % 2},{['S', 'Île', ''][row % 3]},{1_700_000_000_001 + row % 5},"
    f"{['', '0.1', '123456.789012'][row % 3]}\n"
    for row in range(1, 13)
)


@pytest.mark.parametrize("name", ["d.csv", "d.csv.gz", "d.npz", "emnist-digits-test.csv"])
@pytest.mark.parametrize("case", ["digits", "text", "unlabelled", "table", "integers", "5×4"])
def test_save_data_round_trip_preserves_data(name, case, digits, tmp_path):
    rng = np.random.default_rng(0)
    data = {
        "digits": digits,
        "text": replace(digits, labels=TEXT_LABELS[digits.labels]),
        "unlabelled": replace(digits, labels=None),
        "table": replace(
            load_data((rng.normal(size=(9, 2)), TEXT_LABELS[:9])), columns=("=a", "é")
        ),
        "5×4": load_data((rng.integers(0, 256, (9, 5, 4)), rng.integers(0, 2, 9))),
        "integers": load_data((rng.integers(0, 3, (9, 3)), rng.integers(0, 2, 9))),
    }[case]
    save_data(data, tmp_path / name)
    actual = load_data(tmp_path / name)
    np.testing.assert_array_equal(actual.samples, data.samples)
    np.testing.assert_array_equal(actual.labels, data.labels)
    assert actual.shape == data.shape
    assert data.columns in (None, actual.columns)


@pytest.mark.parametrize("intermediate", ["d.csv", "d.csv.gz", "d.npz"])
def test_save_data_mixed_table_keeps_every_cell(intermediate, write_file, tmp_path):
    save_data(load_data(write_file(MIXED_TABLE), label="Survived"), tmp_path / intermediate)
    label = None if intermediate.endswith(".npz") else "Survived"
    save_data(load_data(tmp_path / intermediate, label=label), tmp_path / "out.csv")
    content = (tmp_path / "out.csv").read_text("utf-8")
    assert content.startswith("\ufeff")
    assert list(csv.reader(content[1:].splitlines())) == list(csv.reader(MIXED_TABLE.splitlines()))


def test_format_csv_escapes_formulas():
    cells = ["=1", "+x", "-x", "@x", " =1", "\t=1", "a\r=1", "-1", -2, "007"]
    actual = next(csv.reader(io.StringIO(format_csv([cells]), newline="")))
    assert actual == ["'=1", "'+x", "'-x", "'@x", "' =1", "'\t=1", "a\n=1", "-1", "-2", "007"]


def test_save_data_label_recognised_as_last_column_stays_last(write_file, tmp_path):
    content = "plan,months,Churn\n" + "basic,3,Yes\nplus,14,No\nplus,2,No\n" * 4
    save_data(load_data(write_file(content)), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == content
