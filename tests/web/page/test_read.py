import io
import re
from itertools import combinations

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import inknet
from tests.web.helpers import encode_digit_image
from tests.web.page.actions import (
    click_button,
    click_twice,
    download_file,
    select_panel,
    upload_file,
)

DISPATCH_FILE_EVENT = """([type, bytes]) => {
  const files = new DataTransfer();
  files.items.add(new File([new Uint8Array(bytes)], "sent.png"));
  const options = { bubbles: true, cancelable: true, dataTransfer: files, clipboardData: files };
  document.body.dispatchEvent(new (type === "drop" ? DragEvent : ClipboardEvent)(type, options));
}"""
GET_RECTANGLES = """elements => elements.map((element) => {
  const { left, top, right, bottom } = element.getBoundingClientRect();
  return [left, top, right, bottom];
})"""
ABORT_WRITES = """() => {
  IDBObjectStore.prototype.put = () => { throw new DOMException("", "QuotaExceededError"); };
}"""


def encode_dense_page(line_count):
    """Return an image of `line_count` lines of "7010", with less than a label's height between."""
    line = np.asarray(Image.open(io.BytesIO(encode_digit_image("7010"))))[35:128]
    buffer = io.BytesIO()
    pixels = np.pad(np.tile(line, (line_count, 1)), 80, constant_values=240)
    Image.fromarray(pixels).reduce(2).save(buffer, "PNG")
    return buffer.getvalue()


def is_overlapping(first, second, tolerance=0.1):
    return min(*np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])) > tolerance


def test_read_panel_after_correction_copies_persists_and_teaches(open_page, tmp_path):
    page = open_page("read", permissions=["clipboard-read", "clipboard-write"])
    content = encode_digit_image("70  10")
    upload_file(page, content, "<b>mine</b>.png")
    expect(page.locator("#text")).to_have_value("70 10")
    expect(page.locator("#photo-name")).to_have_text("<b>mine</b>.png")
    expect(page.locator(".box")).to_have_text(list("7010"))
    image_box, first_box = page.locator(".page img").bounding_box(), page.locator(".box").first
    left_fraction = (first_box.bounding_box()["x"] - image_box["x"]) / image_box["width"]
    assert left_fraction == pytest.approx(inknet.read(content).digits[0].box[0] / 480, abs=0.005)

    first_box.click()
    page.keyboard.type("1")
    click_button(page, "Copy text")
    expect(page.locator("#copy-status")).to_have_text("Copied.")
    assert page.evaluate("navigator.clipboard.readText()") == "10 10"

    expect(page.locator("#history option:checked")).to_contain_text("corrected")
    page.reload()
    expect(page.locator("#text")).to_have_value("10 10")
    select_panel(page, "Teach")
    expect(page.locator("#teach-status")).to_contain_text("It reads 1 of 1")
    assert inknet.load_data(download_file(page, "Download samples (CSV)", tmp_path)).labels == [1]
    model_path = download_file(page, "Download your reader", tmp_path)
    assert inknet.read(content, model_path).text == "10 10"


def test_read_panel_with_drop_and_paste_shows_text_or_error(open_page):
    page = open_page()
    page.evaluate(DISPATCH_FILE_EVENT, ["drop", list(encode_digit_image("17"))])
    expect(page.locator("#text")).to_have_value("17")
    upload_file(page, b"not an image", "notes.png")
    expect(page.get_by_role("alert")).to_contain_text("notes.png: Cannot read")
    upload_file(page, encode_digit_image(" "))
    expect(page.locator("#photo-status")).to_contain_text("No digits")
    page.evaluate(DISPATCH_FILE_EVENT, ["paste", list(encode_digit_image("70"))])
    expect(page.locator("#text")).to_have_value("70")

    def add_point_and_doubtful_digit(route):
        reading = route.fetch().json()
        reading["lines"][0]["text"] = "7.0"
        for index, digit in enumerate(reading["digits"]):
            digit["doubtful"] = index == 1
        route.fulfill(json=reading)

    page.route("**/api/read?*", add_point_and_doubtful_digit)
    upload_file(page, encode_digit_image("70"))
    expect(page.locator(".box.doubtful")).to_have_text("0")
    page.get_by_label("position 2").fill(",")
    expect(page.locator("#text")).to_have_value("7,0")
    page.get_by_label("position 3, doubtful").fill("")
    expect(page.locator("#text")).to_have_value("7,")


def test_viewer_on_dense_page_zooms_and_selects_clicked_digit(open_page):
    page = open_page("read")
    upload_file(page, encode_dense_page(20))
    expect(page.locator("#text")).to_have_value("\n".join(["7010"] * 20))
    page.locator(".box span:visible").first.wait_for()
    boxes = page.locator(".box").evaluate_all(GET_RECTANGLES)
    labels = page.locator(".box span:not([hidden])").evaluate_all(GET_RECTANGLES)
    assert not any(is_overlapping(label, box) for label in labels for box in boxes)
    assert not any(is_overlapping(*pair) for pair in combinations(labels, 2))

    left, top, right, bottom = boxes[8]
    for y in top + 1, bottom - 1:
        page.mouse.dblclick((left + right) / 2, y)
        assert page.evaluate("document.activeElement.ariaLabel") == "Line 3, position 1"
        page.evaluate("document.activeElement.blur(), scrollTo(0, 0)")
    for _ in range(2):
        click_button(page, "Zoom in")
    last_box = page.locator(".box").last
    assert last_box.bounding_box()["height"] == pytest.approx(2.25 * (bottom - top), rel=0.15)
    expect(last_box).not_to_be_in_viewport()
    page.get_by_label("Line 20, position 4").focus()
    expect(last_box).to_be_in_viewport()


def test_reading_after_replacement_or_removal_is_restored(open_page):
    page = open_page("read")
    text = page.locator("#text")
    upload_file(page, encode_digit_image("70"), "mine.png")
    page.get_by_label("position 2").fill("05")
    upload_file(page, encode_digit_image(" "), "blank.png")
    expect(page.locator("#photo-status")).to_contain_text("No digits")
    click_button(page, "Undo")
    expect(text).to_have_value("705")

    click_twice(page.get_by_label("Remove this reading"))
    expect(page.locator("#history option:not([hidden])")).to_have_text([re.compile("blank.png")])
    click_button(page, "Undo")
    expect(text).to_be_visible()
    click_button(page, "Try an example")
    expect(page.locator("#history option:checked")).to_contain_text("Digits from MNIST")
    page.reload()
    page.get_by_label("Kept in this browser").select_option(index=3)
    expect(text).to_have_value("705")

    page.evaluate(ABORT_WRITES)
    page.get_by_label("position 1").fill("77")
    expect(page.get_by_role("alert")).to_contain_text("storage failed (QuotaExceededError)")
    expect(text).to_have_value("7705")


def test_reading_of_ten_large_pages_survives_reload(open_page):
    def enlarge_previews(route):
        reading = route.fetch().json()
        for page_json in reading["pages"]:  # The total exceeds sessionStorage's quota of 5 MB.
            page_json["preview"] += "#" + "0" * 600_000
        route.fulfill(json=reading)

    page = open_page("read")
    page.route("**/api/read?*", enlarge_previews)
    extra_pages = [Image.open(io.BytesIO(encode_digit_image("1"))) for _ in range(9)]
    upload_file(page, encode_digit_image("7", "TIFF", save_all=True, append_images=extra_pages))
    page.get_by_label("Line 10,").fill("42")
    expect(page.locator("#history option:checked")).to_contain_text("corrected")
    page.reload()
    expect(page.locator("#text")).to_have_value("\n".join(["7", *"1" * 8, "42"]))
    expect(page.locator(".page")).to_have_count(10)
