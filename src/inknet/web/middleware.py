"""Protection against cross-site requests and DNS rebinding."""

from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inknet._utils.formatting import quote_text

_RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def is_loopback(hostname: str) -> bool:
    """Return True if `hostname` is "localhost" or a loopback address."""
    try:
        return ip_address(hostname).is_loopback
    except ValueError:
        return hostname == "localhost"


class HostOriginMiddleware:
    """Reject foreign Host and Origin headers, and add security headers to every response.

    Parameters
    ----------
    app : the wrapped application.
    listen_host : the hostname or address that the server listens on.
    """

    def __init__(self, app: ASGIApp, listen_host: str) -> None:
        self._app, self._listen_host = app, listen_host.lower()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        app = self._app
        if scope["type"] == "http" and (reason := self._get_rejection_reason(Headers(scope=scope))):
            app = JSONResponse({"error": reason}, 403)
        await app(scope, receive, send_with_headers)

    def _get_rejection_reason(self, headers: Headers) -> str | None:
        host = headers.get("host", "")
        if not self._is_allowed_host(host):
            return f"Host {quote_text(host)} is not allowed. Use the URL that the server printed."
        expected_origin = f"http://{host}"
        if (origin := headers.get("origin", expected_origin)) != expected_origin:
            return f"Origin must be {quote_text(expected_origin)}, got {quote_text(origin)}."
        return None

    def _is_allowed_host(self, host: str) -> bool:
        try:
            hostname = urlsplit(f"//{host}").hostname or ""
            if is_loopback(hostname) or hostname == self._listen_host:
                return True
            ip_address(hostname)  # DNS rebinding needs a hostname, so an IP address is safe.
        except ValueError:
            return False
        return not is_loopback(self._listen_host)
