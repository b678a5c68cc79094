"""Runs the examples in the README and the docs, each page from top to bottom in one directory."""

import re
import shlex
from pathlib import Path

import pytest
from PIL import Image

import inknet

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SLOW_COMMANDS = re.compile(r"inknet serve|--recipe best|inknet sweep *(#|$)")

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def list_anchors(page):
    """Return the anchor that GitHub gives each heading."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@parametrize_pages
def test_docs_relative_links_and_anchors_resolve(page):
    text = page.read_text(encoding="utf-8")
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / link if link else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), f"{link}#{anchor}"


def write_example_images():
    """Write the image files that the examples refer to."""
    digits = inknet.load_data("mnist:train")[:4]
    for number, (pixels, label) in enumerate(zip(digits.samples, digits.labels, strict=True)):
        photo = Image.fromarray(255 - pixels.reshape(28, 28)).resize((140, 140))
        for name in "photo.jpg", "digit.jpg", f"scans/{number}.png", f"my_digits/{label}/a.png":
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            photo.save(name)


def write_example_table():
    rows = (f"{row % 7}.5,{('clay', 'sand', '')[row % 3]},{row % 2}\n" for row in range(60))
    Path("table.csv").write_text("height,soil,label\n" + "".join(rows))


@parametrize_pages
def test_docs_examples_run_without_error(page, run_cli):
    write_example_images()
    write_example_table()
    namespace = {"__name__": "__main__"}
    for language, text in re.findall(
        r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S
    ):
        if language == "python":
            exec(compile(text, page.name, "exec"), namespace)
        for line in text.splitlines() if language == "sh" else ():
            if line.startswith("inknet ") and not SLOW_COMMANDS.search(line):
                run_cli(*shlex.split(line, comments=True)[1:])
