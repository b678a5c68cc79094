"""The ASGI application, its listening socket, and the Uvicorn server that runs it."""

import asyncio
import errno
import mimetypes
import socket
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from inknet.errors import InknetError, check_integer
from inknet.web.middleware import HostOriginMiddleware
from inknet.web.routes import models, read, runs, status, teach
from inknet.web.state import AppState

_SHUTDOWN_GRACE_SECONDS = 1  # Connections that are still open after this are aborted.


def create_app(state: AppState, host: str) -> ASGIApp:
    """Return the application that serves the page's files and the API.

    Parameters
    ----------
    state : the models and training jobs that the API exposes.
    host : the address that the server listens on, which determines the allowed Host headers.
    """
    # The Windows registry may map .js to text/plain, which browsers do not execute as a module.
    mimetypes.add_type("text/javascript", ".js")
    static_files = StaticFiles(directory=Path(__file__).with_name("static"), html=True)
    route_groups = status, models, read, teach, runs
    api_routes = [route for group in route_groups for route in group.make_routes()]
    app = Starlette(
        routes=[Mount("/api", routes=api_routes), Mount("/", static_files)],
        exception_handlers=dict.fromkeys(
            (InknetError, HTTPException, ClientDisconnect, Exception), _make_error_response
        ),
    )
    app.state.app_state = state
    return HostOriginMiddleware(app, host)


async def _make_error_response(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, InknetError | ClientDisconnect):
        return JSONResponse({"error": str(error)}, 400)
    return JSONResponse({"error": "Internal server error. See the server's terminal."}, 500)


def open_listener(host: str, port: int) -> socket.socket:
    """Return a socket that listens on `host` and `port`. Port 0 selects a free port."""
    check_integer("--port", port, minimum=0, maximum=65535)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InknetError(
                f"Port {port} is in use, perhaps by another `inknet serve`. "
                "Stop that process, or choose another port with --port."
            ) from error
        raise InknetError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Check --host and --port."
        ) from error
    # asyncio does not disable Nagle's algorithm on this socket, which delays responses by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_url(listener: socket.socket) -> str:
    """Return the URL at which a browser on this machine reaches `listener`."""
    host, port, *_ = listener.getsockname()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


class WebServer(uvicorn.Server):
    """The server of `inknet serve`. Start it with `run([listener])`.

    Parameters
    ----------
    host : the address that `listener` is bound to.
    """

    def __init__(self, host: str) -> None:
        self.app_state = AppState()
        app = create_app(self.app_state, host)
        super().__init__(
            uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", proxy_headers=False)
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.app_state.start_loading()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # A lifespan handler would run too late: Uvicorn first waits for all requests, and
        # those that wait for a model return only when the state is closed.
        self.app_state.close()
        # Uvicorn also waits for clients that have stalled in an upload or a download.
        asyncio.get_running_loop().call_later(_SHUTDOWN_GRACE_SECONDS, self._abort_connections)
        await super().shutdown(sockets)

    def _abort_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
