"""The route that reads an uploaded image or PDF."""

import io
from base64 import b64encode
from itertools import islice

from PIL import Image, ImageOps
from starlette.routing import Route

from inknet.errors import InknetError
from inknet.imaging.io import GrayImage, open_pages
from inknet.reading.pipeline import read
from inknet.web.routes.endpoint import ApiRequest, make_route
from inknet.web.tiles import JsonObject, encode_base64

MAX_UPLOAD_BYTES = 40_000_000
MAX_UPLOAD_PAGES = 10
MAX_CONCURRENT_READS = 2
_PREVIEW_MIN_PIXELS = 600_000
_PREVIEW_MAX_SIDE = 4000  # A very elongated page could exceed JPEG's size limit.
_PREVIEW_QUALITY = 80


def read_upload(request: ApiRequest) -> JsonObject:
    """Return `Reading.to_json()`, plus each digit's glyph and each page's preview."""
    model = request.state.get_model(request.http.query_params.get("model", "reader"))
    pages = islice(open_pages(request.body, _PREVIEW_MIN_PIXELS), MAX_UPLOAD_PAGES + 1)
    previews = [_encode_preview(page) for page in pages]
    if len(previews) > MAX_UPLOAD_PAGES:
        raise InknetError(
            f"The file has more than {MAX_UPLOAD_PAGES} pages, the limit for an upload. "
            "Use `inknet read` for longer files."
        )
    reading = read(request.body, model)
    result = reading.to_json()
    for digit_json, digit in zip(result["digits"], reading.digits, strict=True):
        digit_json["glyph"] = encode_base64(digit.glyph)
    for page_json, preview in zip(result["pages"], previews, strict=True):
        page_json["preview"] = preview
    return result


def _encode_preview(page: GrayImage) -> str:
    """Return a JPEG data URL, because browsers cannot display HEIC, TIFF or PDF in <img>."""
    image, buffer = ImageOps.autocontrast(Image.fromarray(page)), io.BytesIO()
    image.thumbnail((_PREVIEW_MAX_SIDE, _PREVIEW_MAX_SIDE))
    image.save(buffer, "JPEG", quality=_PREVIEW_QUALITY)
    return "data:image/jpeg;base64," + b64encode(buffer.getvalue()).decode()


def make_routes() -> list[Route]:
    """Return this group's routes."""
    return [make_route("POST", "/read", read_upload, MAX_CONCURRENT_READS, MAX_UPLOAD_BYTES)]
