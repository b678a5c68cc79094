from playwright.sync_api import expect

import inknet
from tests.web.page.actions import (
    PHONE,
    assert_all_changed,
    capture_canvases,
    click_button,
    click_twice,
    download_file,
    draw_digit,
    select_panel,
)


def start_run(page, pace, **fields):
    for name, value in fields.items():
        page.locator(f"[name={name}]").fill("")
        page.locator(f"[name={name}]").press_sequentially(value)
    page.get_by_label(pace, exact=True).check()
    click_button(page, "Start")


def test_train_panel_with_pause_and_stop_yields_usable_models(open_page, tmp_path):
    page = open_page("train")
    status = page.locator("#run-status")
    start_run(page, "Slow", hidden="5000", epochs="1")
    expect(page.get_by_role("alert")).to_contain_text("from 1 to 1,000")

    start_run(page, "Slow", hidden="20", rate="0,2")
    expect(status).to_contain_text("Run 1: In epoch 1 of 1")
    click_button(page, "Pause")
    expect(status).to_contain_text("Paused")
    canvases = page.locator("#run-images canvas").all()
    assert len(canvases) == 2
    early_images = capture_canvases(canvases)
    page.get_by_label("Full").check()
    click_button(page, "Resume")
    expect(status).to_contain_text("Finished epoch 1 of 1")
    assert_all_changed(canvases, early_images)
    model = inknet.load_model(download_file(page, "Download: Run 1", tmp_path))
    assert model.settings["rate"] == 0.2
    expect(status).to_contain_text(f"{model.score('mnist:test'):.2%}")
    expect(status).not_to_contain_text("chance")

    start_run(page, "Slow")
    click_button(page, "Stop")
    expect(status).to_contain_text("Run 2: Stopped in epoch 1")
    click_twice(page.get_by_label("Remove: Run 2"))
    expect(page.locator("#runs b")).to_have_text(["Run 1"])
    click_button(page, "Undo removal")
    expect(page.get_by_label("Download: Run 2")).to_be_enabled()
    page.reload()
    labels = page.locator("#accuracy-chart .curve-label")
    expect(labels).to_have_count(3)
    assert set(labels.all_text_contents()) == {"Run 1", "Run 2", "training"}


def test_run_on_phone_is_scrolled_into_view_and_outlasts_model(open_page, discard_server_models):
    page = open_page("train", **PHONE)
    status = page.locator("#run-status")
    start_run(page, "Full", hidden="10", rate="100", epochs="1")
    expect(page.locator("#accuracy-chart")).to_be_in_viewport(ratio=1)
    expect(status).to_contain_text("chance level")
    click_button(page, "Draw against it: Run 1")
    expect(page.locator(".outline").first).to_have_text("784-10-10")
    expect(page.locator("#pad")).to_be_in_viewport(ratio=1)
    expect(page.locator("#prediction-summary")).to_be_in_viewport(ratio=1)

    score, curve = page.locator("#runs strong"), page.locator("#accuracy-chart path.selected")
    score_text, curve_path = score.text_content(), curve.get_attribute("d")
    discard_server_models()
    draw_digit(page, "1")
    expect(page.locator(".network").first).to_contain_text("Its model is gone")
    expect(page.locator("#prediction-summary")).to_contain_text("Run 1 (gone) – not available")
    select_panel(page, "Train")
    page.reload()
    expect(score).to_have_text(f"{score_text}, model gone")
    expect(curve).to_have_attribute("d", curve_path)
    expect(page.get_by_label("Draw against it: Run 1")).to_be_disabled()
    expect(page.get_by_label("Download: Run 1")).to_be_disabled()
