"""Latency of `inknet serve`: each API request, and pointer move to frame, idle and training."""

import io
import json
import math
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import httpx
import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright

import inknet
from benchmarks.harness import Measurement, format_duration, measure_seconds

TIMEOUT_SECONDS = 300
CONCURRENT_USER_COUNT = 30
# For each /api/look, record the time from the oldest pointer move that it includes to its frame.
LATENCY_SCRIPT = """
window.latencies = [];
let oldestMoveTime = null;
const recordMove = (event) => event.buttons && (oldestMoveTime ??= event.timeStamp);
addEventListener("pointerrawupdate", recordMove, true);
const originalFetch = fetch;
window.fetch = async (url, options) => {
  const moveTime = url.includes("look") && oldestMoveTime;
  if (moveTime) oldestMoveTime = null;
  const response = await originalFetch(url, options);
  const body = await response.json();
  const recordLatency = () => latencies.push((performance.now() - moveTime) / 1000);
  if (moveTime) requestAnimationFrame(() => setTimeout(recordLatency));
  return { ok: response.ok, status: response.status, json: async () => body };
};
"""
# The settings of the concurrent training run, by the suffix of the measurements' names.
BACKGROUND_RUNS = {
    ", while book trains": {"recipe": "book", "hidden": 1000, "epochs": 50},
    ", while best trains": {"recipe": "best", "epochs": 50},
}


def summarize_latencies(name: str, seconds: list[float]) -> Measurement:
    note = f"median of {len(seconds)}; 95% within {format_duration(np.percentile(seconds, 95))}"
    return Measurement(name, float(np.median(seconds)), note=note)


def measure_request(
    name: str, send_request: Callable[[], httpx.Response], repeat_count: int
) -> Measurement:
    """Time `repeat_count` requests after one warm-up request."""
    send_request().raise_for_status()
    seconds = [
        measure_seconds(lambda: send_request().raise_for_status()) for _ in range(repeat_count)
    ]
    return summarize_latencies(name, seconds)


def encode_digit_grid(
    row_count: int, column_count: int, size: tuple[int, int], image_format: str
) -> bytes:
    """Return an image file of `size` (width, height) with MNIST digits on white."""
    samples = inknet.load_data("mnist:test").samples[: row_count * column_count]
    rows = [np.pad(np.hstack(row), 6) for row in samples.reshape(row_count, -1, 28, 28)]
    buffer = io.BytesIO()
    Image.fromarray(255 - np.vstack(rows)).resize(size).save(buffer, image_format)
    return buffer.getvalue()


@contextmanager
def run_server_process() -> Iterator[str]:
    """Start `inknet serve` on a free loopback port, and yield its URL."""
    command = [sys.executable, "-m", "inknet", "serve", "--port", "0", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.findall(r"http\S+", process.stdout.readline())[0]
        finally:
            process.terminate()


def measure_drawing_latencies(url: str, run_ids: list[str]) -> list[float]:
    """Draw in Chromium while the page polls `run_ids`, and return each update's seconds."""
    stored_runs = [{"id": run_id, "number": 1, "settings": {"epochs": 50}} for run_id in run_ids]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.add_init_script(LATENCY_SCRIPT)
        page.add_init_script(f"sessionStorage['inknet.runs'] = {json.dumps(stored_runs)!r}")
        page.goto(url)
        page.wait_for_selector(".network:last-child .hidden-layers canvas")
        pad = page.locator("#pad")
        pad.hover()
        page.mouse.down()
        box = pad.bounding_box()
        for step in range(200):
            x, y = 0.5 + 0.2 * math.sin(step / 8), 0.5 + 0.35 * math.sin(step / 16)
            page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
        return page.evaluate("latencies")


def measure_api(client: httpx.Client, name_suffix: str) -> Iterator[Measurement]:
    drawing = encode_digit_grid(1, 1, (210, 210), "PPM")
    line_image = encode_digit_grid(1, 8, (800, 140), "JPEG")
    page_image = encode_digit_grid(10, 20, (4000, 3000), "JPEG")

    def teach_examples(sample_count: int) -> httpx.Response:
        return client.post("teach", json=client.get(f"examples?count={sample_count}").json())

    look_path = "look?model=book&model=reader"
    for name, send_request, repeat_count in [
        ("look, two models", partial(client.post, look_path, content=drawing), 200),
        ("a node's weights", partial(client.get, "models/book/weights?node=7"), 200),
        ("read 8 digits", partial(client.post, "read", content=line_image), 30),
        ("read 200 digits, 12 megapixels", partial(client.post, "read", content=page_image), 5),
        ("teach 1 sample", partial(teach_examples, 1), 3),
        ("teach 100 samples", partial(teach_examples, 100), 3),
        ("download a model", partial(client.get, "models/reader"), 20),
    ]:
        yield measure_request(name + name_suffix, send_request, repeat_count)


def measure_concurrent_users(client: httpx.Client) -> Measurement:
    """Time users who all at once teach 10 samples and then read a page with their own reader."""
    page_image = encode_digit_grid(10, 20, (4000, 3000), "JPEG")

    def teach_and_read() -> None:
        samples = client.get("examples?count=10").json()
        model_id = client.post("teach", json=samples).raise_for_status().json()["model"]
        client.post(f"read?model={model_id}", content=page_image).raise_for_status()

    with ThreadPoolExecutor(CONCURRENT_USER_COUNT) as pool:
        seconds = list(pool.map(measure_seconds, [teach_and_read] * CONCURRENT_USER_COUNT))
    name = f"{CONCURRENT_USER_COUNT} users at once teach, then read 12 megapixels"
    return summarize_latencies(name, seconds)


@contextmanager
def keep_run_training(client: httpx.Client, settings: dict[str, object]) -> Iterator[str]:
    """Start a run, yield its ID once it is training, and delete it on exit."""
    run_id = client.post("runs", json=settings).raise_for_status().json()["id"]
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while client.get(f"runs/{run_id}").json()["state"] == "starting":
        assert time.monotonic() < deadline, f"The run did not start within {TIMEOUT_SECONDS} s."
        time.sleep(0.1)
    yield run_id
    state = client.get(f"runs/{run_id}").json()["state"]
    assert state == "running", f"Expected the run to outlast the measurements, but it is {state}."
    client.delete(f"runs/{run_id}")


def run_benchmarks() -> Iterator[Measurement]:
    start_time = time.perf_counter()
    with (
        run_server_process() as url,
        httpx.Client(base_url=f"{url}api/", timeout=TIMEOUT_SECONDS, trust_env=False) as client,
    ):
        for model_id in "reader", "book":
            client.post(f"look?model={model_id}").raise_for_status()
            yield Measurement(
                f"startup until {model_id} is ready", time.perf_counter() - start_time
            )

        def measure_interactions(suffix: str, run_ids: list[str]) -> Iterator[Measurement]:
            latencies = measure_drawing_latencies(url, run_ids)
            yield summarize_latencies(f"pointer move to frame, in Chromium{suffix}", latencies)
            yield from measure_api(client, suffix)

        yield from measure_interactions("", [])
        yield measure_concurrent_users(client)
        for suffix, settings in BACKGROUND_RUNS.items():
            with keep_run_training(client, settings) as run_id:
                poll_run = partial(client.get, f"runs/{run_id}")
                yield measure_request(f"a run's status{suffix}", poll_run, 30)
                yield from measure_interactions(suffix, [run_id])
