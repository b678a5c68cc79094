"""Layouts, encodings, errors and limits of text tables."""

import csv
import io
import multiprocessing
import threading

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from inknet import load_data
from inknet.data import dataset
from inknet.data.tabular import delimited
from inknet.data.tabular.layout import Layout
from inknet.errors import InknetError

SAMPLES = [[5.5, 3.25], [4.5, -3.0], [6.0, 2.75], [5.75, 1200.0]]
LABELS = ["ash", "ash", "oak", "elm"]
RECORDS = "5.5,3.25,ash\n4.5,-3,ash\n6,2.75,oak\n5.75,1200,elm\n"
TREES = "length,width,kind\n" + RECORDS
FRAME = pd.read_csv(io.StringIO(TREES))
TIMEOUT_SECONDS = 60
SEEDED = settings(
    max_examples=80,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
pytestmark = pytest.mark.usefixtures("each_parser")


@pytest.mark.parametrize(
    "content",
    [
        RECORDS,
        TREES,
        "Trees\nExported,2024\n\n" + TREES,
        "Trees of 2024\n" + RECORDS,
        "Trees,,\n,,\n" + TREES + ",,\n",
        "sep=;\n" + TREES.replace(",", ";").replace(".", ","),
        "# " + TREES,
        "size,,\n" + TREES,
        "0,1,2\n" + RECORDS,
        "0,1,label\n" + RECORDS,
        "length,width,kind\n" + RECORDS.replace("\n", ",\n"),
        "length,width,kind,\n" + RECORDS,
        TREES.replace(",", "\t").replace(".", ","),
        TREES.replace(",", "|"),
        TREES.replace(",", " , ").replace("-", "−"),
        TREES.replace(",ash", ', "ash"'),
        TREES + TREES[:18],
        FRAME.to_csv(),
        FRAME.set_axis([7, 3, 3, 1]).to_csv(),
        FRAME.assign(Id=[4, 3, 2, 9]).to_csv(index=False),
        FRAME.to_csv(index_label=False),
        FRAME[["length", "kind", "width"]].to_csv(index=False),
    ],
)
def test_load_data_any_layout_gives_same_records(content, write_file):
    data = load_data(write_file(content))
    assert (data.samples.tolist(), data.labels.tolist(), data.shape) == (SAMPLES, LABELS, (2,))
    assert data.samples.dtype == np.float32


@pytest.mark.parametrize("header", ["", "colour,odour,class\n", "Fungi\ncolour,odour,class\n"])
def test_load_data_words_only_detects_header(header, write_file):
    content = header + "dark red,none,e\nblue,foul,p\ngreen,none,e\n" * 4
    data = load_data(write_file(content))
    assert data.labels.tolist() == [*"epe"] * 4
    assert data.categories == (("blue", "dark red", "green"), ("foul", "none"))


@pytest.mark.parametrize("first_record", ["low,5more,a", "low,?,a"])
def test_load_data_first_record_without_numbers_is_not_header(first_record, write_file):
    records = "low,2,a\nhigh,3,b\nmed,4,a\nlow,5more,b\n" * 9
    assert len(load_data(write_file(f"{first_record}\n{records}"))) == 37


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("gbk", ["苹果", "香蕉"]),
        ("gbk", ["零", "一", "二", "三"]),
        ("big5", ["蘋果", "香蕉"]),
        ("cp932", ["りんご", "みかん"]),
        ("cp1250", ["żółty", "czerwony"]),
        ("cp1252", ["fünf", "zwölf"]),
        ("cp1252", ["niño", "café"]),
        ("cp1251", ["кошка", "собака"]),
        ("utf-8", ["é", "👩‍🔬"]),
        ("utf-16", ["猫", "é"]),
    ],
)
def test_load_data_without_encoding_detects_it(encoding, words, write_file):
    content = "".join(f"1.5,{word}\n" for word in words * 30).encode(encoding)
    assert load_data(write_file(content)).labels.tolist() == words * 30


@pytest.mark.parametrize(
    ("encoding", "words"),
    [("gbk", ["猫", "狗"]), ("cp949", ["고양이", "개"]), ("koi8-r", ["да", "нет"])],
)
def test_load_data_with_encoding_uses_it(encoding, words, write_file):
    path = write_file("".join(f"1.5,{word}\n" for word in words * 30).encode(encoding))
    assert load_data(path, encoding=encoding).labels.tolist() == words * 30


@pytest.mark.parametrize("encoding", ["utf-8", "no-such-codec", "zip"])
def test_load_data_wrong_encoding_raises(encoding, write_file):
    with pytest.raises(InknetError, match="encoding"):
        load_data(write_file("1.5,zwölf\n2.5,elf\n".encode("cp1252")), encoding=encoding)


def test_load_data_accent_in_later_block_is_decoded(write_file, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 100)
    content = "1.5,eins\n" * 50 + "1.5,zwölf\n" * 50
    assert load_data(write_file(content.encode("cp1252"))).classes.tolist() == ["eins", "zwölf"]


def test_load_data_accent_at_end_of_long_block_is_decoded(write_file):
    content = "".join(f"someone {n:b}x,1.5,a\n" for n in range(12_000)) + "you,1.5,é\n"
    assert load_data(write_file(content), ignore=1).classes.tolist() == ["a", "é"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["3", "3.0", "1e1", " -1"], [3, 3, 10, -1]),
        (["0.5", "2.5e0", "1"], [0.5, 2.5, 1.0]),
        (["1.1", "1.10", "1.2"], ["1.1", "1.10", "1.2"]),
        (["007", "7"], ["007", "7"]),
        (["'-1'", "'1'"], [-1, 1]),
        (["16777217", "16777216"], [16777217, 16777216]),
        (["a", "A", "None", "NA"], ["a", "A", "None", "NA"]),
        (["é", "e\u0301 "], ["é", "é"]),
    ],
)
def test_load_data_labels_keep_distinct_classes(cells, expected, write_file):
    path = write_file("x,label\n" + "".join(f"1,{cell}\n" for cell in cells))
    labels = load_data(path).labels.tolist()
    assert (labels, type(labels[0])) == (expected, type(expected[0]))


@pytest.mark.parametrize("label", ["first", 1])
def test_load_data_unnamed_label_keeps_trailing_zeros(label, write_file):
    path = write_file("1,1;2,5;7,5\n1,10;3,5;8,5\n")
    assert load_data(path, label=label).labels.tolist() == ["1.1", "1.10"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n\n", "no records"),
        ("a,b,label\n", "no records"),
        (TREES.replace("1200", '"1,200"'), "line 5.*thousands"),
        ("a;b;label\n1,5;1.200;x\n2,5;3;y\n", "line 2.*thousands"),
        (TREES.replace("kind\n", "kind\ncm,cm,\n"), "line 2"),
        (TREES.replace("5.5", "tall"), "line 2.*'tall'"),
        (RECORDS.replace("5.5", "tall"), "line 1.*'tall'"),
        (TREES.replace("4.5", "inf"), "line 3.*too large"),
        (TREES.replace("oak", '"oak'), "line 4.*quote"),
        (TREES.replace("ash\n", '"a\nsh"\n\n').replace("1200", "x"), "line 9.*'x'"),
        ("a,label\n1.5,0\n2.5,NA\n3.5,NA\n4.5,1\n", "line 3: the label is missing"),
        (TREES + "21.75,1203,Total\n", "line 6.*'Total'.*totals"),
        ("A,1.5,1\nB,2.5,2\nC,3,1\nTotal,7,4\n", "line 4.*'Total'.*totals"),
        (TREES.replace("elm", '"elm') + "1,2,oak\n", "line 5.*quote"),
        (TREES + "See the notes.\n" * 9, "line 6: the row has 1 cell"),
        ("0,1,2\n1,1,0\n2,0,1\n", "could be a sample or the columns' numbers"),
        ("a,b,c,d,e\n1.5,2,3,4\n1.5,2,3,4\n", "header has 5 names"),
    ],
)
def test_load_data_malformed_table_raises_with_location(content, message, write_file):
    with pytest.raises(InknetError, match=rf"data\.csv.*{message}"):
        load_data(write_file(content))


def test_load_data_long_first_cell_keeps_separator(write_file):
    content = "text;size;label\n" + "".join(f"{'word ' * 60};{n},5;{n}\n" for n in range(3))
    assert load_data(write_file(content), ignore="text").samples.tolist() == [[0.5], [1.5], [2.5]]


def test_load_data_numbers_in_text_do_not_select_spaces(write_file):
    content = "address,label\n" + "12 Main St 4,a\n7 High St 9,b\n" * 3
    assert load_data(write_file(content)).categories == (("12 Main St 4", "7 High St 9"),)


def test_load_data_blank_lines_add_no_rows(write_file):
    assert (
        len(
            load_data(
                write_file(("1.5," * 500 + "a\n1.5," + "2," * 499 + "b\n") * 15 + "\n" * 5000)
            )
        )
        == 30
    )


def test_load_data_beyond_limit_raises(write_file, monkeypatch):
    with pytest.raises(InknetError, match="the limit is 250,000"):
        load_data(write_file("1," * 300_000 + "1\n"))
    monkeypatch.setattr(delimited, "MAX_LINE_BYTES", 100)
    with pytest.raises(InknetError, match=r"One line of .* the limit is 100"):
        load_data(write_file("1" * 200))
    monkeypatch.setattr(dataset, "MAX_SAMPLES", 3)
    with pytest.raises(InknetError, match="the limit is 3"):
        load_data(write_file(TREES))


def count_samples(path):
    return len(load_data(path))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_load_data_in_forked_worker_succeeds(write_file):
    path = write_file(RECORDS * 20_000)
    assert count_samples(path) == 80_000
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(count_samples, [path]).get(TIMEOUT_SECONDS) == 80_000


def test_load_data_with_thread_cap_uses_one_worker(write_file, monkeypatch):
    thread_ids, parse_block = set(), delimited._parse_with_arrow

    def record_thread(*arguments):
        thread_ids.add(threading.get_ident())
        return parse_block(*arguments)

    monkeypatch.setattr(delimited, "_parse_with_arrow", record_thread)
    monkeypatch.setattr(delimited, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 5000)
    monkeypatch.setenv("NUMBA_NUM_THREADS", "1")
    assert len(load_data(write_file(RECORDS * 2000))) == 8000
    assert len(thread_ids) == 1


@SEEDED
@given(
    rows=st.integers(1, 5).flatmap(
        lambda width: st.lists(
            st.tuples(
                st.lists(st.floats(-1e6, 1e6), min_size=width, max_size=width),
                st.sampled_from(["cat", "a dog", "x,y", 'say "hi"', "semi;colon", "猫", "class 1"]),
            ),
            min_size=1,
            max_size=9,
        )
    ),
    separator=st.sampled_from(",;\t "),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    has_header=st.booleans(),
    is_label_first=st.booleans(),
)
def test_load_data_any_csv_dialect_round_trips(
    tmp_path_factory, rows, separator, line_end, quoting, has_header, is_label_first
):
    header = [([f"f{index}" for index in range(len(rows[0][0]))], "label")] * has_header
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=separator, lineterminator=line_end, quoting=quoting)
        for values, word in header + rows:
            writer.writerow([word, *values] if is_label_first else [*values, word])
    data = load_data(path, label=None if has_header else "first" if is_label_first else "last")
    assert data.samples.tolist() == [values for values, _ in rows]
    assert data.labels.tolist() == [word for _, word in rows]


@SEEDED
@given(
    st.lists(
        st.sampled_from([*'012,,,;\t \n\n\n\r".-a\0é?', "label", "nan", "1.5", "id"]), max_size=40
    ).map(lambda tokens: "".join(tokens).encode())
    | st.binary(max_size=40)
)
def test_load_data_any_bytes_gives_data_or_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(content)
    try:
        data = load_data(path)
    except InknetError as error:
        assert "any.csv" in str(error)
    else:
        assert len(data) and not np.isinf(data.samples).any()


BYTE_CELLS = st.builds("{}{}".format, st.integers(0, 255), st.sampled_from(["", ".0"]))
NEAR_BYTE_CELLS = ["", ".0", "5.", "5.3", "5.00", "5.05", "5.0.0", "5.x", "05.0", "256.0", "356.0"]


@SEEDED
@given(st.lists(st.lists(BYTE_CELLS, min_size=3, max_size=3), min_size=1, max_size=6))
def test_decode_bytes_with_float_suffixes_keeps_values_and_spelling(rows):
    text = "".join(",".join(row) + "\n" for row in rows).encode()
    part = delimited._decode_bytes(text, Layout(",", width=3, text_columns=frozenset({2})))
    assert part.block.values.tolist() == [list(map(float, row)) for row in rows]
    assert [part.cells[2].texts[code] for code in part.cells[2].codes] == [row[2] for row in rows]


@pytest.mark.parametrize("cell", NEAR_BYTE_CELLS)
@pytest.mark.parametrize("template", ["{},2.0,3", "1.0,{},3.0", "1,2.0,{}"])
def test_decode_bytes_with_other_decimal_returns_none(cell, template):
    text = f"{template.format(cell)}\n4.0,5.0,6.0\n".encode()
    assert delimited._decode_bytes(text, Layout(",", width=3)) is None
