"""User actions and assertions that the page tests share."""

from playwright.sync_api import expect

from tests.web.helpers import DIGIT_STROKES

PHONE = {"viewport": {"width": 340, "height": 700}, "has_touch": True, "color_scheme": "dark"}


def expect_predictions(page, labels):
    """Wait until the two networks show the two characters of `labels`."""
    expect(page.locator(".prediction strong")).to_have_text(list(labels))


def draw_stroke(page, points, release=True):
    """Draw a polyline whose `points` are in the unit square."""
    page.locator("#pad").wait_for()  # A panel appears asynchronously after its link is clicked.
    box = page.locator("#pad").bounding_box()
    for index, (x, y) in enumerate(points):
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
        if index == 0:
            page.mouse.down()
    if release:
        page.mouse.up()


def draw_digit(page, digit, release=True):
    draw_stroke(page, DIGIT_STROKES[digit], release)


def get_center(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def click_twice(locator):
    """Double-click, with time between the clicks for the page to re-render."""
    locator.scroll_into_view_if_needed()
    locator.page.mouse.dblclick(*get_center(locator), delay=50)


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def select_panel(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()


def upload_file(page, content, name="photo.png"):
    page.set_input_files("#photo", {"name": name, "mimeType": "image/png", "buffer": content})


def download_file(page, button_name, directory):
    with page.expect_download() as download:
        click_button(page, button_name)
    download.value.save_as(path := directory / download.value.suggested_filename)
    return path


def capture_canvases(canvases):
    return [canvas.evaluate("canvas => canvas.toDataURL()") for canvas in canvases]


def assert_all_changed(canvases, earlier_images):
    pairs = zip(capture_canvases(canvases), earlier_images, strict=True)
    assert all(current != earlier for current, earlier in pairs)
