import re

from playwright.sync_api import expect

from tests.web.helpers import DIGIT_STROKES, encode_digit_image, wait_until
from tests.web.page.actions import (
    PHONE,
    assert_all_changed,
    capture_canvases,
    click_button,
    draw_digit,
    draw_stroke,
    expect_predictions,
    get_center,
    select_panel,
    upload_file,
)

GET_BRIGHTEST_LEVEL = """canvas => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.reduce((maximum, level, index) => index % 4 < 3 ? Math.max(maximum, level) : maximum);
}"""
COUNT_COLUMNS = """canvas => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const isOpaque = (pixel) => data[4 * pixel + 3] === 255;
  const counts = Array(canvas.height).fill(0);
  for (let pixel = 0; pixel < data.length / 4; pixel++) {
    const startsTile = isOpaque(pixel) && (pixel % canvas.width === 0 || !isOpaque(pixel - 1));
    counts[Math.floor(pixel / canvas.width)] += startsTile;
  }
  return Math.max(...counts);
}"""
NON_DIGITS = {
    "cross": [[(0.25, 0.2), (0.75, 0.8)], [(0.75, 0.2), (0.25, 0.8)]],
    "dot": [[(0.5, 0.5)]],
    "scribble": [[(0.2, 0.3), (0.9, 0.2), (0.1, 0.7), (0.6, 0.1), (0.9, 0.8), (0.2, 0.5)]],
    "two digits": [
        [(x - 0.3, y) for x, y in DIGIT_STROKES["1"]],
        [(x + 0.15, y) for x, y in DIGIT_STROKES["7"]],
    ],
}


def test_draw_panel_with_mouse_draws_erases_and_inspects(open_page):
    page = open_page()
    canvases = page.locator(".frame canvas:visible").all()
    assert len(canvases) >= 5
    blank_images = capture_canvases(canvases)
    draw_digit(page, "7", release=False)
    expect_predictions(page, "77")
    assert_all_changed(canvases, blank_images)
    page.mouse.up()

    page.get_by_label("Eraser").check()
    draw_digit(page, "7")
    expect_predictions(page, "??")
    click_button(page, "Undo")
    expect_predictions(page, "77")
    click_button(page, "Clear")
    draw_digit(page, "0")
    expect_predictions(page, "00")

    page.locator(".hidden-layers canvas").first.hover()
    expect(page.locator("#inspector")).to_contain_text(re.compile(r"Layer 1, node \d+"))
    page.locator("#pad").hover()
    expect(page.locator("#inspector")).to_be_hidden()


def test_draw_panel_with_keyboard_draws_and_inspects(open_page):
    page = open_page()
    page.get_by_label("Drawing pad").focus()
    for key in [*["ArrowUp"] * 5, "Space", *["ArrowDown"] * 20, "Space"]:  # From edge to edge.
        page.keyboard.press(key)
    expect_predictions(page, "11")
    page.get_by_label("200 hidden nodes").press("ArrowRight")
    expect(page.locator("#inspector")).to_contain_text("Layer 1, node 2:")
    page.keyboard.press("Control+z")
    expect_predictions(page, "??")


def test_answer_for_non_digits_is_rejected_or_forced(open_page):
    page = open_page(**PHONE)
    book_answer, reader_answer = page.locator("#prediction-summary[role=status] > span").all()
    for name, strokes in NON_DIGITS.items():
        for stroke in strokes:
            draw_stroke(page, stroke)
        expect(reader_answer, name).to_contain_text("not a digit")
        expect(book_answer, name).to_contain_text("must always choose")
        reader_outputs = page.locator(".bars").last.locator("span:last-child")
        expect(reader_outputs, name).to_have_text([re.compile(r"0\.[0-4]\d")] * 10)
        click_button(page, "Clear")
        expect_predictions(page, "??")


def test_inspector_for_output_explains_weights_in_previous_layout(open_page):
    def send_near_zero_weights(route):
        weights = route.fetch().json()
        route.fulfill(json=weights | {"largest": weights["full_scale"] / 1000})

    page = open_page()
    inspector, outputs = page.locator("#inspector"), page.locator(".bars").first.locator("button")
    outputs.nth(3).hover()
    expect(inspector).to_contain_text("The book’s network")
    expect(inspector).to_contain_text("weight for one of the 200 nodes before it")
    canvas = inspector.locator("canvas")
    column_count = page.get_by_label("200 hidden nodes").evaluate(COUNT_COLUMNS)
    assert column_count > 15  # A square grid has 10 to 15.
    assert wait_until(lambda: canvas.evaluate(COUNT_COLUMNS)) == column_count
    assert canvas.evaluate(GET_BRIGHTEST_LEVEL) > 200

    page.route("**/weights?*", send_near_zero_weights)
    outputs.nth(4).hover()
    expect(inspector).to_contain_text("near zero")
    assert canvas.evaluate(GET_BRIGHTEST_LEVEL) < 50


def test_inspector_on_phone_blocks_taps_and_closes(open_page):
    page = open_page(**PHONE)
    draw_digit(page, "1")
    inspector, key = page.locator("#inspector"), page.get_by_label("It is 7")
    page.locator(".bars").first.evaluate("bar => scrollBy(0, bar.getBoundingClientRect().y - 450)")
    page.touchscreen.tap(*get_center(page.locator(".bars button").first))
    inspector.wait_for()
    (x, y), bounds = get_center(key), inspector.bounding_box()
    assert 0 < x - bounds["x"] < bounds["width"] and 0 < y - bounds["y"] < bounds["height"]
    page.touchscreen.tap(x, y)
    expect(inspector).to_be_visible()
    inspector.get_by_role("button", name="Close").tap()
    expect(inspector).to_be_hidden()
    expect(page.locator("#draw-status")).to_be_empty()
    expect(page.locator("#teach-badge")).to_be_hidden()


def test_page_on_phone_accepts_touch_and_does_not_overflow(open_page):
    page = open_page(**PHONE)
    box, devtools = page.locator("#pad").bounding_box(), page.context.new_cdp_session(page)
    for event_type, y in ("touchStart", 30), ("touchMove", 130), ("touchMove", 230):
        points = [{"x": box["x"] + 140, "y": box["y"] + y}]
        devtools.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
    devtools.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    expect(page.locator("#prediction-summary b")).to_have_text(["1", "1"])
    upload_file(page, encode_digit_image("701" * 4))
    expect(page.locator(".digit")).to_have_count(12)
    unnamed_control = r"- (button|textbox|combobox|spinbutton|radio|application|img)( \[|:|$)"
    for name in "Draw", "Read", "Teach", "Train":
        select_panel(page, name)
        panel = page.get_by_role("region", name=name)
        panel.wait_for()
        assert not re.search(unnamed_control, panel.aria_snapshot(), re.MULTILINE)
        assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_page_while_models_load_explains_and_dims_stale_answers(open_page, client):
    def send_mock_status(route):
        route.fulfill(json=status | {"ready": {"reader": True, "book": is_book_ready}})

    page, status, is_book_ready = open_page(), client.get("status").json(), False
    page.route("**/api/status", send_mock_status)
    page.reload()
    expect(page.locator("#loading")).to_contain_text("compiles")
    expect(page.get_by_text("Training the book’s network")).to_be_visible()
    is_book_ready = True
    expect_predictions(page, "??")
    expect(page.locator("#loading")).to_be_empty()

    blocked_routes = []
    page.route("**/api/look?*", lambda route: blocked_routes.append(route), times=1)
    draw_digit(page, "1")
    expect(page.locator(".layers").first).to_have_css("opacity", "0.25")
    blocked_routes[0].continue_()
    expect_predictions(page, "11")
    expect(page.locator(".layers").first).to_have_css("opacity", "1")
