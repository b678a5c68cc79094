"""The routes for labelled samples. The browser stores the user's, and sends all of them."""

from base64 import b64decode
from contextlib import suppress
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from starlette.responses import Response
from starlette.routing import Route

from inknet._utils.typing import Array
from inknet.data.dataset import Dataset
from inknet.data.export import save_data
from inknet.data.pixels import MNIST_SHAPE
from inknet.errors import InknetError, check_integer
from inknet.web.routes.endpoint import ApiRequest, make_attachment, make_route
from inknet.web.tiles import JsonObject, encode_base64

MAX_SAMPLES = 500
_MAX_EXAMPLES = 100
_GLYPH_BYTES = prod(MNIST_SHAPE)


def get_examples(request: ApiRequest) -> JsonObject:
    """Return random labelled MNIST digits."""
    count = request.parse_integer("count", 1, minimum=1, maximum=_MAX_EXAMPLES)
    data = request.state.sample_examples(count)
    pairs = zip(data.require_labels().tolist(), data.samples, strict=True)
    return {"samples": [{"label": label, "glyph": encode_base64(glyph)} for label, glyph in pairs]}


def fine_tune_reader(request: ApiRequest) -> JsonObject:
    """Fine-tune a copy of the reader on the samples, and return its ID and its predictions."""
    data = _parse_samples(request)
    model_id = request.state.fine_tune_reader(data)
    predictions = request.state.get_model(model_id).predict(data, threads=1)
    return {"model": model_id, "answers": predictions.tolist()}


def download_samples(request: ApiRequest) -> Response:
    """Return the samples as the book's CSV."""
    data = _parse_samples(request)
    with TemporaryDirectory() as directory:
        path = Path(directory, "my-digits.csv")
        save_data(data, path)
        return make_attachment(path.read_bytes(), path.name)


def _parse_samples(request: ApiRequest) -> Dataset:
    """Parse {"samples": [{"label": 7, "glyph": base64}, ...]}."""
    samples = request.parse_json().get("samples")
    if not isinstance(samples, list):
        raise InknetError(f"samples must be a list, got {type(samples).__name__}.")
    check_integer("The number of samples", len(samples), maximum=MAX_SAMPLES)
    pairs = [_parse_sample(sample, number) for number, sample in enumerate(samples, 1)]
    glyphs, labels = zip(*pairs, strict=True)
    return Dataset(np.stack(glyphs), np.array(labels), MNIST_SHAPE, "your samples", glyphs=True)


def _parse_sample(sample: Any, number: int) -> tuple[Array, int]:
    pixels = b""
    with suppress(TypeError, KeyError, ValueError):
        pixels = b64decode(sample["glyph"], validate=True)
    if len(pixels) != _GLYPH_BYTES:
        raise InknetError(
            f"The glyph of sample {number} must be {_GLYPH_BYTES} bytes in base64, "
            f"got {len(pixels):,} valid bytes."
        )
    check_integer(f"The label of sample {number}", sample.get("label"), minimum=0, maximum=9)
    return np.frombuffer(pixels, np.uint8), sample["label"]


def make_routes() -> list[Route]:
    """Return this group's routes."""
    return [
        make_route("GET", "/examples", get_examples),
        make_route("POST", "/teach", fine_tune_reader, max_concurrency=1),
        make_route("POST", "/samples", download_samples),
    ]
