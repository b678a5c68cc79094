import csv
from itertools import count
from pathlib import Path

import pytest
from PIL import Image

import inknet
from inknet.reading import pipeline
from tests.reading.page_images import render_text, simulate_photo


def make_page(text):
    return Image.fromarray(simulate_photo(render_text(text)))


def read_csv_column(name):
    return [row[name] for row in csv.DictReader(Path("out.csv").read_text().splitlines())]


@pytest.fixture(autouse=True)
def scan_directories(tmp_path):
    for name, text in {"a/1.png": "007\n-3", "a/2.png": " ", "b/1.png": "42"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        make_page(text).save(tmp_path / name)


@pytest.fixture
def raise_at_page(monkeypatch):
    """Return a function that makes the command's `page_number`th page raise `error`."""

    def install_failure(page_number, error=KeyboardInterrupt):
        read_page, page_numbers = pipeline.read_page, count(1)

        def read_page_or_raise(*arguments):
            if next(page_numbers) == page_number:
                raise error
            return read_page(*arguments)

        monkeypatch.setattr(pipeline, "read_page", read_page_or_raise)

    return install_failure


def test_read_with_one_image_prints_only_text(run_cli):
    assert run_cli("read", "a/1.png").stdout == "007\n-3\n"


def test_read_with_invalid_file_reports_it_and_continues(run_cli, write_file):
    write_file("not an image", "a/0.jpg")
    assert "0.jpg" in run_cli("read", "a", status=1).stderr
    images = run_cli("read", "a", "b/1.png", "-o", "out.csv", "--json", status=1)["images"]
    assert [image["text"] for image in images] == ["", "007\n-3", "", "42"]
    assert set(images[0]) == {"file", "text", "digits", "error"}
    assert set(images[1]) == {"file", "text", "digits", "lines", "pages"}
    assert set(images[1]["digits"][0]) == {"label", "confidence", "doubtful", "box", "line", "page"}
    assert read_csv_column("text") == ["", "007", "-3", "", "42"]
    assert list(map(bool, read_csv_column("error"))) == [True, False, False, False, False]


def test_read_with_unsupported_file_in_directory_names_it(run_cli, write_file):
    write_file(b"", "b/2.jxl")
    result = run_cli("read", "b")
    assert result.stdout.endswith("42\n")
    assert "2.jxl" in result.stderr


def test_read_with_doubtful_digit_reports_it_on_stderr(run_cli):
    result = run_cli("read", "b/1.png", "--digits", "3")
    assert result.stdout.strip().isdigit()
    assert "b/1.png, line 1" in result.stderr


def test_read_when_interrupted_writes_finished_files(run_cli, raise_at_page):
    raise_at_page(3)
    assert "2 of 3 files" in run_cli("read", "a", "b", "-o", "out.csv", status=130).stderr
    assert read_csv_column("text") == ["007", "-3", ""]


def test_read_when_interrupted_in_document_writes_finished_pages(run_cli, raise_at_page):
    make_page("42").save("scan.tif", save_all=True, append_images=[make_page("35")] * 2)
    raise_at_page(3)
    (image,) = run_cli("read", "scan.tif", "-o", "out.csv", "--json", status=130)["images"]
    assert image["text"] == "42\n35"
    assert read_csv_column("text") == ["42", "35", ""]
    assert read_csv_column("error") == ["", "", image["error"]]
    assert "page 2" in image["error"]


def test_read_when_interrupted_before_any_result_keeps_old_csv(run_cli, raise_at_page, write_file):
    old_csv = write_file("earlier results", "out.csv")
    raise_at_page(1)
    run_cli("read", "a", "-o", "out.csv", status=130)
    assert old_csv.read_text() == "earlier results"


def test_read_after_os_error_writes_finished_files(run_cli, raise_at_page):
    raise_at_page(2, OSError("disk full"))
    run_cli("read", "a", "-o", "out.csv", status=1)
    assert read_csv_column("text") == ["007", "-3"]


def test_read_annotate_into_input_directory_replaces_only_annotations(run_cli):
    original = Path("a/1.png").read_bytes()
    run_cli("read", "a", "b", "--annotate", "a")
    assert "1.read.png" in run_cli("read", "a", "b", "--annotate", "a").stderr  # Named as skipped.
    annotation_names = sorted(path.name for path in Path("a").glob("*.read.png"))
    assert annotation_names == ["1-2.read.png", "1.read.png", "2.read.png"]
    assert Path("a/1.png").read_bytes() == original


def test_read_annotate_with_name_of_input_uses_another_name(run_cli):
    make_page("35").save("b/1.read.png")
    original = Path("b/1.read.png").read_bytes()
    run_cli("read", "b/1.png", "b/1.read.png", "--annotate", "b")
    assert Path("b/1.read.png").read_bytes() == original
    assert Path("b/1-2.read.png").exists()


@pytest.mark.parametrize("output", ["a/1.png", "b/1.png", "scan", "mine.safetensors", "link.csv"])
def test_read_with_input_or_image_as_output_fails_and_keeps_it(run_cli, output):
    make_page("42").save("scan", "PNG")
    inknet.load_model("reader").save("mine.safetensors")
    Path("link.csv").hardlink_to("a/2.png")
    original = Path(output).read_bytes()
    result = run_cli("read", "a", "scan", "--model", "mine.safetensors", "-o", output, status=1)
    assert output in result.stderr
    assert Path(output).read_bytes() == original
