"""One browser for all page tests, and pages that fail a test on a script error."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.web.helpers import TIMEOUT_SECONDS
from tests.web.page.actions import expect_predictions

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
BANNER_ERRORS = "Error", "OfflineError"  # The page throws these to show a message in its banner.


# Not session-scoped, because Playwright's running event loop would break asyncio.run elsewhere.
@pytest.fixture(scope="package")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which("chromium-browser")
        if not Path(path := path or playwright.chromium.executable_path).exists():
            end_test = pytest.fail if os.environ.get("INKNET_REQUIRE_BROWSER") else pytest.skip
            end_test("No Chromium was found. Put it on PATH, or run `playwright install chromium`.")
        expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


@pytest.fixture
def open_page(browser, server_url):
    """Yield a function that opens the page. Script errors and external requests fail the test."""
    contexts, errors = [], []

    def open_panel(panel="draw", context=None, **context_options):
        if not context:
            contexts.append(context := browser.new_context(**context_options))
        page = context.new_page()
        page.set_default_timeout(TIMEOUT_SECONDS * 1000)
        page.on("console", lambda entry: "Content Security" in entry.text and errors.append(entry))
        page.on("pageerror", lambda error: error.name in BANNER_ERRORS or errors.append(error))
        page.on(
            "request", lambda request: request.url.startswith(server_url) or errors.append(request)
        )
        page.goto(f"{server_url}#{panel}")
        page.locator("[name=recipe] option").first.wait_for(state="attached")
        if panel == "draw":  # After the first response, the pad is visible and accepts input.
            expect_predictions(page, "??")
        return page

    yield open_panel
    for context in contexts:
        context.close()
    assert not errors


@pytest.fixture
def discard_server_models(server):
    """Return a function that discards all runs and taught readers, as a restart does."""

    def discard_models():
        server.app_state._output_layers.clear()
        for job_id in list(server.app_state._jobs):
            server.app_state.delete_job(job_id)

    return discard_models
