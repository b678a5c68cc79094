"""The adapter from blocking handler functions to Starlette routes, with the request limits."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile
from typing import IO

from anyio import CapacityLimiter, fail_after, to_thread
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from inknet.errors import InknetError, check_integer
from inknet.web.state import AppState
from inknet.web.tiles import JsonObject

MAX_BODY_BYTES = 1_000_000  # The default limit. Larger bodies are buffered on disk.
BODY_TIMEOUT_SECONDS = 20  # The longest wait for a body's next chunk.
_MAX_INTEGER_DIGITS = 11  # int() raises ValueError for very long strings.


@dataclass(frozen=True)
class ApiRequest:
    """A request with its complete body, and the state of the server that received it."""

    state: AppState
    http: Request
    body: bytes

    @property
    def resource_id(self) -> str:
        """Return the path's `{id}` parameter."""
        return str(self.http.path_params["id"])

    def parse_integer(self, name: str, default: int, minimum: int = 0, maximum: int = 10**9) -> int:
        """Return query parameter `name`, which must be an integer in [minimum, maximum]."""
        text = self.http.query_params.get(name, str(default))
        value = int(text) if text.isdecimal() and len(text) <= _MAX_INTEGER_DIGITS else text
        check_integer(name, value, minimum, maximum)
        return int(value)

    def parse_json(self) -> JsonObject:
        """Return the body, which must be a JSON object."""
        try:
            value = json.loads(self.body)
        except (ValueError, RecursionError) as error:
            raise InknetError(f"The request body must be a JSON object: {error}.") from error
        if not isinstance(value, dict):
            raise InknetError(
                f"The request body must be a JSON object, got {type(value).__name__}."
            )
        return value


def make_attachment(content: bytes, filename: str) -> Response:
    """Return a response that a browser saves as `filename`."""
    headers = {"Content-Disposition": f'attachment; filename="{filename}"'}
    return Response(content, headers=headers, media_type="application/octet-stream")


def make_route(
    method: str,
    path: str,
    handler: Callable[[ApiRequest], JsonObject | Response],
    max_concurrency: int = 8,
    max_body_bytes: int = MAX_BODY_BYTES,
) -> Route:
    """Return a route that receives the whole body and then runs `handler` in a worker thread.

    Parameters
    ----------
    method : the HTTP method.
    path : the path below /api.
    handler : returns a JSON object or a response. It may block.
    max_concurrency : the number of handlers that run at once. Each route has its own limiter, so
        slow routes never delay /look. A request takes a slot only after its body has arrived.
    max_body_bytes : the size above which a body is rejected with status 413.
    """
    limiter = CapacityLimiter(max_concurrency)

    def run_handler(request: Request, body_file: IO[bytes]) -> Response:
        state: AppState = request.app.state.app_state
        state.check_open()  # Requests that are still queued at shutdown are not processed.
        body_file.seek(0)
        result = handler(ApiRequest(state, request, body_file.read()))
        return result if isinstance(result, Response) else JSONResponse(result)

    async def handle_request(request: Request) -> Response:
        with SpooledTemporaryFile(MAX_BODY_BYTES) as body_file:
            await _receive_body(request, body_file, max_body_bytes)
            return await to_thread.run_sync(run_handler, request, body_file, limiter=limiter)

    return Route(path, handle_request, methods=[method])


async def _receive_body(request: Request, body_file: IO[bytes], max_bytes: int) -> None:
    chunks = request.stream()
    while True:
        try:
            with fail_after(BODY_TIMEOUT_SECONDS):
                chunk = await anext(chunks, None)
        except TimeoutError as error:
            message = (
                f"The request body timed out: no data arrived for {BODY_TIMEOUT_SECONDS} s, "
                f"after {body_file.tell():,} bytes."
            )
            raise HTTPException(408, message, {"Connection": "close"}) from error
        if chunk is None:
            return
        if body_file.tell() + len(chunk) > max_bytes:
            raise HTTPException(
                413, f"The request body is too large: the limit is {max_bytes / 1e6:g} MB."
            )
        body_file.write(chunk)
