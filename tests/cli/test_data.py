"""`inknet show` and `convert`."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from rich.console import Console

from inknet.data.export import save_data
from inknet.views.records import print_records


def test_convert_mnist_writes_book_csv(run_cli, mnist_test, tmp_path):
    result = run_cli("convert", "mnist:test", "--rows", "0:10", "-o", "ten.csv", "--json")
    rows = np.c_[mnist_test.labels[:10], mnist_test.samples[:10]]
    expected = "".join(",".join(map(str, row)) + "\n" for row in rows)
    assert result["samples"] == 10
    assert (tmp_path / "ten.csv").read_bytes().decode() == expected


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["convert", "-o", "data.csv"], 1, "also an input"),
        (["convert", "-o", "out.xlsx"], 1, ".npz"),
        (["convert", "-o", "out.csv", "--rows", "50:60"], 1, "rows 0 to 39"),
        (["convert", "-o", "out.csv", "--rows", "1-5"], 2, "FROM:TO"),
        (["show", "-o", "data.csv"], 1, "PNG"),
        (["show", "--shape", "5x5"], 1, "5×5"),
        (["show", "--encoding", "no-such-codec"], 1, "no-such-codec"),
    ],
)
def test_data_commands_invalid_arguments_change_no_file(
    run_cli, arguments, status, message, mnist_test, tmp_path
):
    save_data(mnist_test[:40], "data.csv")
    expected = (tmp_path / "data.csv").read_bytes()
    assert message in run_cli(*arguments, "data.csv", status=status).stderr
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [expected]


def test_show_pixel_table_summarizes_and_draws_records(run_cli, mnist_test):
    save_data(mnist_test[:4], "digits.csv")
    summary = run_cli("show", "digits.csv", "--json", "-o", "digits.png")
    assert (summary["samples"], summary["shape"], summary["classes"]) == (4, [28, 28], [0, 1, 2, 7])
    with Image.open("digits.png") as image:
        first_record = np.asarray(image.convert("L"))[26:138:4, 8:120:4]
    np.testing.assert_array_equal(first_record.ravel(), mnist_test.samples[0])
    stdout = run_cli("show", "digits.csv", "--rows", "1").stdout
    for expected in "28×28", "0 to 255", "column 1", "7: 1", "row 1: 2", "@":
        assert expected in stdout


def test_show_markup_and_escape_codes_are_printed_as_text(run_cli, write_file, mnist_test):
    path = write_file("[bold]x,label\n1.5,[/red]\n2.5,\x1b[2J\n")
    stdout = run_cli("show", path).stdout
    assert "[/red]" in stdout and "[bold]x" in stdout and "\x1b" not in stdout
    run_cli("show", path, "-o", "bars.png")
    console = Console(
        file=io.StringIO(), force_terminal=True, color_system="truecolor", no_color=False
    )
    print_records(replace(mnist_test[:1], labels=np.array(["[/red]"])), range(1), console)
    assert "[/red]" in console.file.getvalue()
    assert console.file.getvalue().count("▀") == 28 * 14
