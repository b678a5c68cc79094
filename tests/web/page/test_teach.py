import json

from playwright.sync_api import expect

from tests.web.helpers import encode_digit_image
from tests.web.page.actions import (
    capture_canvases,
    click_button,
    click_twice,
    draw_digit,
    expect_predictions,
    select_panel,
)


def test_page_with_released_storage_migrates_and_undoes_removals(open_page, client):
    page = open_page("teach")
    samples = client.get("examples?count=3").json()["samples"]
    reading = client.post("read", content=encode_digit_image("70")).json()
    seven, zero = reading["digits"]
    lines = [[seven | {"typed": "1"}, {"label": "."}, zero]]
    photo = {"name": "old.png", "reader": "Your reader", "pages": reading["pages"], "lines": lines}
    drawing = [{"glyph": None}, {"tool": "pen", "points": [[290, 80], [280, 280], [270, 480]]}]
    settings = {"recipe": "dense", "hidden": "33", "rate": "0.01", "epochs": "2", "pace": "slow"}
    for storage, key, value in [
        ("localStorage", "inknet.samples", samples),
        ("sessionStorage", "inknet.photo", photo),
        ("sessionStorage", "inknet.drawing", drawing),
        ("sessionStorage", "inknet.card1", "taught"),
        ("sessionStorage", "inknet.settings", settings),
    ]:
        page.evaluate(f"item => {storage}.setItem(...item)", [key, json.dumps(value)])
    for _ in range(2):  # The first load migrates, and the second has only IndexedDB.
        with page.expect_request("**/api/teach") as request:
            page.reload()
        assert request.value.post_data_json == {"samples": samples}
        expect(page.locator("#history option:not([hidden])")).to_have_count(1)
        expect(page.locator("#text")).to_have_value("1.0")
        assert page.evaluate("localStorage.length") == 0
    expect(page.locator("[name=hidden]")).to_have_value("33")

    sample_items = page.locator("#samples li")
    click_twice(sample_items.first.get_by_role("button"))
    expect(page.locator("#teach-status")).to_contain_text("Adapted to 2 samples")
    click_button(page, "Forget all samples")
    expect(sample_items).to_have_count(0)
    for expected_count in 2, 3:
        click_button(page, "Undo removal")
        expect(sample_items).to_have_count(expected_count)

    select_panel(page, "Draw")
    expect(page.locator(".network select").last).to_have_value("taught")
    expect_predictions(page, "11")


def test_page_across_restart_ignores_clicks_and_restores_reader(open_page, discard_server_models):
    page = open_page()
    draw_digit(page, "7")
    click_button(page, "It is 1")
    expect_predictions(page, "71")
    pad_image = capture_canvases([page.locator("#pad")])

    page.context.set_offline(True)
    discard_server_models()
    click_button(page, "Try a digit from MNIST")
    click_button(page, "It is 6")
    expect(page.get_by_role("alert")).to_contain_text("server is not responding")
    with page.expect_response("**/api/teach"):
        page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.locator(".layers").last).to_have_css("opacity", "1")
    expect_predictions(page, "71")
    assert capture_canvases([page.locator("#pad")]) == pad_image

    discard_server_models()
    page.locator(".bars").last.locator("button").first.hover()
    expect(page.locator("#inspector")).to_contain_text("Your reader")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_page_in_two_tabs_shares_samples_but_not_drawings(open_page):
    first_tab = open_page()
    second_tab = open_page(context=first_tab.context)
    draw_digit(second_tab, "1")
    first_tab.bring_to_front()  # A background tab takes a second for each mouse move.
    draw_digit(first_tab, "7")
    for label in "43":
        click_button(first_tab, f"It is {label}")
        expect_predictions(first_tab, f"7{label}")
    expect(second_tab.locator("#samples b")).to_have_text(["3"])
    expect_predictions(second_tab, "11")

    for expected_labels, expected_predictions in (["4"], "74"), ([], "77"):
        click_button(first_tab, "Take it back")
        expect_predictions(first_tab, expected_predictions)
        expect(second_tab.locator("#samples b")).to_have_text(expected_labels)
