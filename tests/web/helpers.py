"""Test images, and running a server and waiting for it with a timeout."""

import io
import threading
import time
from contextlib import contextmanager

from PIL import Image, ImageDraw

from inknet.web.server import get_url, open_listener

TIMEOUT_SECONDS = 180  # The first run on a machine compiles the kernels.
# Polylines in the unit square.
DIGIT_STROKES = {
    "0": [(0.5, 0.15), (0.35, 0.25), (0.3, 0.5), (0.35, 0.75), (0.5, 0.85), (0.65, 0.75),
          (0.7, 0.5), (0.65, 0.25), (0.5, 0.15)],
    "1": [(0.52, 0.15), (0.5, 0.5), (0.48, 0.85)],
    "7": [(0.28, 0.2), (0.5, 0.2), (0.72, 0.2), (0.72, 0.2), (0.58, 0.5), (0.42, 0.85)],
}  # fmt: skip


def encode_digit_image(text, image_format="PNG", **save_options):
    """Return the bytes of an image file that shows `text`, made of 0, 1, 7 and spaces."""
    image = Image.new("L", (60 + 70 * len(text), 160), 240)
    for index, digit in enumerate(text):
        if digit != " ":
            points = [(15 + 70 * index + 100 * x, 30 + 100 * y) for x, y in DIGIT_STROKES[digit]]
            ImageDraw.Draw(image).line(points, 20, 7, "curve")
    buffer = io.BytesIO()
    image.save(buffer, image_format, **save_options)
    return buffer.getvalue()


def wait_until(get_result, timeout=TIMEOUT_SECONDS):
    """Poll `get_result`, and return its first truthy result."""
    deadline = time.monotonic() + timeout
    while not (result := get_result()):
        assert time.monotonic() < deadline, f"No result within {timeout} s."
        time.sleep(0.02)
    return result


@contextmanager
def run_server(server):
    """Run `server` on a free loopback port and yield its URL. Assert that it stops on exit."""
    with open_listener("127.0.0.1", 0) as listener:
        url = get_url(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join(TIMEOUT_SECONDS)
    assert not thread.is_alive(), "The server did not stop."
