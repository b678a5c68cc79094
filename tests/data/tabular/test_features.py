"""Column types, missing cells and precision, in every source of tables."""

import io
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from PIL import Image

from inknet import load_data
from inknet.data.tabular import delimited
from inknet.data.tabular.features import InvalidCellError
from inknet.errors import InknetError
from tests.data.source_files import assert_data_equal

NAN = np.nan
FRAME = pd.DataFrame(
    {
        "size": [0.1, NAN, 1700000041.5, 4.0] * 3,
        "colour": ["red", "sky blue", None, "red"] * 3,
        "ripe": [True, False, False, True] * 3,
        "label": [*"abab"] * 3,
    }
)
SAMPLES = [[0.1, 0, 1], [NAN, 1, 0], [1700000041.5, NAN, 0], [4, 0, 1]] * 3
CATEGORIES = (None, ("red", "sky blue"), ("False", "True"))
ARFF = """% A comment
@RELATION fruit
@attribute size real
@attribute 'colour' {red, 'sky blue'}
@attribute ripe string
@attribute label {a,b}

@data
""" + ("0.1,red,True,a\n?,'sky blue',False,b\n% 1,2\n1700000041.5,?,False,a\n4,red,True,b\n" * 3)


def get_model_options(data):
    return {
        "expect": data.shape,
        "columns": data.columns,
        "categories": data.categories,
        "label_column": data.label_column,
    }


def format_column(cells):
    return "a,label\n" + "".join(f"{cell},{row % 2}\n" for row, cell in enumerate(cells))


def write_workbook(frame, **options):
    content = io.BytesIO()
    with pd.ExcelWriter(content, engine="openpyxl") as writer:
        pd.DataFrame({"About": ["Fruit"]}).to_excel(writer, sheet_name="Notes")
        frame.to_excel(writer, sheet_name="Data", index=False, **options)
    return content.getvalue()


SOURCES = {
    "csv": lambda: FRAME.to_csv(index=False),
    "csv with NA": lambda: FRAME.to_csv(index=False, na_rep="NA").replace("True", "TRUE"),
    "csv with NaN": lambda: FRAME.to_csv(index=False, na_rep="NaN", sep=";", decimal=","),
    "csv with ?": lambda: FRAME.to_csv(index=False, na_rep="?").replace(",", ", "),
    "arff": lambda: ARFF,
    "arff with CRLF": lambda: ARFF.replace("\n", "\r\n"),
    "parquet": FRAME.to_parquet,
    "workbook": lambda: write_workbook(FRAME, startrow=2, startcol=1),
    "pandas": lambda: FRAME,
    "pandas nullable": FRAME.convert_dtypes,
    "pandas category": lambda: FRAME.astype({"colour": "category", "label": "category"}),
    "polars": lambda: pl.from_pandas(FRAME),
    "object array": lambda: (FRAME.to_numpy()[:, :3], FRAME.label),
    "lists": lambda: (FRAME.to_numpy()[:, :3].tolist(), FRAME.label),
}


@pytest.mark.usefixtures("each_parser")
@pytest.mark.parametrize("source_name", SOURCES)
def test_load_data_mixed_table_is_same_from_any_source(source_name, write_file):
    source = SOURCES[source_name]()
    data = load_data(write_file(source) if isinstance(source, str | bytes) else source)
    np.testing.assert_array_equal(data.samples, SAMPLES)
    assert (data.categories, data.labels.tolist()) == (CATEGORIES, FRAME.label.tolist())
    assert data.columns == (None if isinstance(source, tuple) else ("size", "colour", "ripe"))


@pytest.mark.parametrize(
    ("cells", "dtype"),
    [([0.5, 3], np.float32), ([0.1, 3], np.float64), ([2**24 + 1, 3], np.float64)],
)
def test_load_data_uses_float64_only_where_needed(cells, dtype, write_file):
    for source in write_file(format_column(cells)), pd.DataFrame({"a": cells, "label": [0, 1]}):
        data = load_data(source)
        assert (data.samples.dtype, data.samples[:, 0].tolist()) == (dtype, cells)
        assert data.categories is None


def test_load_data_numeric_category_dtype_is_categorical():
    frame = pd.DataFrame(
        {"zone": pd.Categorical([10, 2, None]), "label": pd.Categorical([1, 0, 1])}
    )
    data = load_data(frame)
    assert (data.categories, data.labels.tolist()) == ((("10", "2"),), [1, 0, 1])
    np.testing.assert_array_equal(data.samples[:, 0], [0, 1, NAN])
    samples = load_data(np.array([[2.0], [7.0]]), **get_model_options(data)).samples
    np.testing.assert_array_equal(samples[:, 0], [1, NAN])


@pytest.mark.usefixtures("each_parser")
@pytest.mark.parametrize(
    "cells",
    [
        [*range(99), "tall"],
        [0, 1] * 50 + ["tall"],
        [*range(40), *["tall"] * 60],
        [f"{size}.5 mm" for size in range(30)] * 3,
        [f"${price}" for price in range(30)],
        ['"1,200"', '"3,400"', "7"] * 9,
    ],
)
def test_load_data_stray_word_raises_with_line(cells, write_file):
    line = next(line for line, cell in enumerate(cells, 2) if isinstance(cell, str))
    with pytest.raises(InvalidCellError, match=rf"line {line}: column 1 \('a'\)"):
        load_data(write_file(format_column(cells)))


@pytest.mark.usefixtures("each_parser")
def test_load_data_bad_columns_are_reported_together(write_file, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 5000)
    lines = ["a,b,c,d,label", *(f"{n}.5,{n}.25,{n}.75,1.5,{n % 2}" for n in range(2000))]
    lines[900], lines[1900] = "1,2,x,1e99,0", "y,2,z,4,1"
    with pytest.raises(InvalidCellError) as error:
        load_data(write_file("\n".join(lines)))
    for expected in "1901: column 1 ('a') is 'y'", "901: column 3 ('c') is 'x'", "901: column 4":
        assert f"line {expected}" in str(error.value)


@pytest.mark.usefixtures("each_parser")
def test_load_data_frequent_word_beside_few_numbers_is_category(write_file, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 5000)
    rows = (f"1.5,2.5,{cell},{n % 2}\n" for n, cell in enumerate([0, 1] * 1000 + ["3+"] * 200))
    data = load_data(write_file("a,b,c,label\n" + "".join(rows)))
    assert data.categories == (None, None, ("0", "1", "3+"))
    assert data.samples[:, 2].tolist() == [0, 1] * 1000 + [2] * 200


def test_load_data_free_text_and_empty_columns_are_left_out(write_file):
    rows = range(60)
    frame = pd.DataFrame(
        {
            "a": np.arange(60) / 7,
            "review": [f"it was {n}, or so" for n in rows],
            "ticket": [f"PC {n}" if n % 4 == 0 else str(1000 + n) for n in rows],
            "spare": NAN,
            "label": np.arange(60) % 2,
        }
    )
    for source in frame, write_file(frame.to_csv(index=False)):
        data = load_data(source)
        assert data.columns == ("a",)
        text = "free text or identifier"
        assert data.ignored_columns == (("review", text), ("ticket", text), ("spare", "empty"))


def test_load_data_free_text_without_header_keeps_its_position(write_file):
    data = load_data(write_file("".join(f"{n}.5,note {n},1.25,{n % 2}\n" for n in range(60))))
    assert (data.categories, data.ignored_columns[0][0]) == ((None, (), None), "column 2")
    test = load_data(write_file("7.5,new note,2.25\n"), **get_model_options(data))
    np.testing.assert_array_equal(test.samples, [[7.5, NAN, 2.25]])


def test_load_data_many_repeating_categories_are_kept(write_file):
    codes = np.random.default_rng(0).permutation(40_000) // 2
    data = load_data(write_file(format_column(f"u{code:05}" for code in codes)))
    assert len(data.categories[0]) == 20_000
    np.testing.assert_array_equal(data.samples[:, 0], codes)


@pytest.mark.usefixtures("each_parser")
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("size,code,ripe\n1.5,007,true\n2.5,7,false\n", [[1.5, 0, 1], [2.5, 1, 0]]),
        ("size,code,ripe\n1.5,,\n", [[1.5, NAN, NAN]]),
        ("size,code,ripe\n,x,True\n", [[NAN, 3, 1]]),
        ("ripe,note,code,size\n1,a,12.0,1.5\n0,b,new,\n", [[1.5, 2, 1], [NAN, NAN, 0]]),
        ("1.5,x,True\n", [[1.5, 3, 1]]),
        ("1.5,x,True,b\n", [[1.5, 3, 1]]),
        ("b,1.5,x,True\n", [[1.5, 3, 1]]),
    ],
)
def test_load_data_with_model_categories_types_as_in_training(content, expected, write_file):
    categories = (None, ("007", "7", "12", "x"), ("False", "True"))
    model = {"expect": (3,), "columns": ("size", "code", "ripe"), "label_column": "kind"}
    data = load_data(write_file(content), categories=categories, **model)
    np.testing.assert_array_equal(data.samples, expected)
    assert data.categories == categories


def test_load_data_words_in_numeric_column_of_model_raise(write_file):
    with pytest.raises(InvalidCellError, match=r"line 2: column 2 \('b'\) is 'red'"):
        load_data(write_file("a,b\n1,red\n2,red\n"), expect=(2,), columns=("a", "b"))


def test_load_data_coded_array_or_single_row_fits_model():
    options = get_model_options(data := load_data(FRAME))
    np.testing.assert_array_equal(load_data(data.samples, **options).samples, SAMPLES)
    np.testing.assert_array_equal(load_data([4, "red", True], **options).samples, [[4, 0, 1]])


@pytest.mark.parametrize("feature_count", [16, 64, 100, 784])
@pytest.mark.parametrize("distribution", ["normal", "uniform", "binary"])
def test_load_data_square_feature_count_is_not_image(feature_count, distribution, write_file):
    rng, size = np.random.default_rng(0), (30, feature_count)
    values = rng.normal(size=size) if distribution == "normal" else rng.random(size)
    values = values.round() if distribution == "binary" else values
    frame = pd.DataFrame(values).assign(label=np.arange(30) % 3)
    data = load_data(write_file(frame.to_csv(index=False)))
    assert data.shape == (feature_count,)
    np.testing.assert_array_equal(data.samples, values)


def test_load_data_smooth_series_with_own_names_is_not_image(write_file):
    values = (np.sin(np.arange(144) * np.pi / 6) / 3 + 0.5).round(5) + np.zeros((30, 1))
    frame = pd.DataFrame(values).add_prefix("month_").assign(label=np.arange(30) % 2)
    data = load_data(write_file(frame.to_csv(index=False)))
    assert (data.shape, data.columns[0]) == ((144,), "month_0")
    np.testing.assert_array_equal(data.samples, values)


@pytest.mark.parametrize("has_labels", [True, False])
def test_load_data_parquet_of_png_bytes_gives_images(has_labels, digits, write_file):
    images = []
    for pixels in digits.samples:
        Image.fromarray(pixels.reshape(28, 28)).save(png := io.BytesIO(), "PNG")
        images.append({"bytes": png.getvalue(), "path": None})
    frame = pd.DataFrame({"image": images} | ({"label": digits.labels} if has_labels else {}))
    assert_data_equal(
        load_data(write_file(frame.to_parquet())),
        digits if has_labels else replace(digits, labels=None),
    )


@pytest.mark.parametrize(
    ("make_content", "message"),
    [
        (lambda: FRAME.to_parquet()[:-20], "Parquet"),
        (lambda: pd.DataFrame({"a": [[1, 2], [3]]}).to_parquet(), "'a' has the type list"),
        (lambda: write_workbook(FRAME.assign(size=[1] * 11 + ["tall"]), startrow=2), "line 15"),
        (lambda: b"\xd0\xcf\x11\xe0" + bytes(600), "workbook"),
        (lambda: ARFF.replace("4,red", "tall,red", 1), "line 13.*'tall'"),
        (lambda: ARFF.replace("real", "tensor"), "ARFF header"),
        (lambda: ARFF.split("@data")[0], "@data"),
        (lambda: ARFF + "{0 1.5, 3 a}\n", "sparse"),
    ],
)
def test_load_data_invalid_file_raises_with_cause(make_content, message, write_file):
    with pytest.raises(InknetError, match=message):
        load_data(write_file(make_content()))


@pytest.mark.parametrize("pattern", ["({})", "{}-"])
def test_load_data_accounting_negatives_raises(pattern, write_file):
    rows = [f"{pattern.format(row + 0.5) if row % 2 else row},{row % 2}\n" for row in range(24)]
    with pytest.raises(InvalidCellError, match=r"line 3: .*'profit'.*minus sign"):
        load_data(write_file("profit,label\n" + "".join(rows)))
