import asyncio
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import pytest
from starlette.responses import Response

from inknet.errors import InknetError
from inknet.web.middleware import HostOriginMiddleware
from inknet.web.routes import endpoint
from inknet.web.routes.read import MAX_CONCURRENT_READS
from inknet.web.server import WebServer, open_listener
from inknet.web.state import AppState
from tests.web.helpers import TIMEOUT_SECONDS, encode_digit_image, run_server

UPLOAD = encode_digit_image("701")


@pytest.fixture
def start_upload():
    """Yield a function that sends a test server half of UPLOAD and returns the open socket."""
    with ExitStack() as stack:

        def send_first_half(url):
            address = urlsplit(url)
            connection = socket.create_connection((address.hostname, address.port), TIMEOUT_SECONDS)
            stack.enter_context(connection)
            headers = (
                f"POST /api/read HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
                f"Content-Length: {len(UPLOAD)}\r\nExpect: 100-continue\r\n\r\n"
            )
            connection.sendall(headers.encode())
            assert b" 100 " in connection.recv(1000)  # The server has started to read the body.
            connection.sendall(UPLOAD[: len(UPLOAD) // 2])
            return connection

        yield send_first_half


def receive_response(connection):
    with connection.makefile("rb") as stream:
        return stream.read()


def get_middleware_status(listen_host, host_header):
    """Return the middleware's status code for `host_header`, in process and without a socket."""

    async def send_request():
        transport = httpx.ASGITransport(HostOriginMiddleware(Response(), listen_host))
        async with httpx.AsyncClient(transport=transport) as client:
            return await client.get("http://localhost/", headers={"host": host_header})

    return asyncio.run(send_request()).status_code


@pytest.mark.parametrize(
    ("listen_host", "host_header", "expected_status"),
    [
        ("127.0.0.1", "127.0.0.1:8784", 200),
        ("127.0.0.1", "LocalHost:9000", 200),
        ("127.0.0.1", "[::1]:8784", 200),
        ("127.0.0.1", "site.example", 403),
        ("127.0.0.1", "localhost.site.example", 403),
        ("127.0.0.1", "192.0.2.1:8784", 403),
        ("127.0.0.1", "[", 403),
        ("127.0.0.1", "", 403),
        ("0.0.0.0", "192.0.2.1:8784", 200),
        ("0.0.0.0", "site.example", 403),
        ("class.example", "class.example:8784", 200),
    ],
)
def test_middleware_with_host_header_allows_only_own(listen_host, host_header, expected_status):
    assert get_middleware_status(listen_host, host_header) == expected_status


@pytest.mark.parametrize("origin", ["http://site.example", "null", "http://127.0.0.1:1"])
def test_middleware_with_foreign_origin_returns_403(client, server_url, origin):
    assert client.post("look", headers={"origin": origin}).status_code == 403
    assert client.post("look", headers={"origin": server_url.rstrip("/")}).status_code == 200


def test_middleware_for_static_files_checks_host_and_adds_headers(client, server_url):
    assert client.get(server_url, headers={"host": "site.example"}).status_code == 403
    assert "default-src 'self'" in client.get(server_url).headers["content-security-policy"]


def test_read_during_stalled_uploads_is_not_blocked(client, server_url, start_upload, monkeypatch):
    monkeypatch.setattr(endpoint, "BODY_TIMEOUT_SECONDS", 10 * TIMEOUT_SECONDS)
    connections = [start_upload(server_url) for _ in range(MAX_CONCURRENT_READS + 1)]
    assert client.post("read", content=UPLOAD).json()["text"] == "701"
    connections[0].sendall(UPLOAD[len(UPLOAD) // 2 :])
    assert b'"text":"701"' in receive_response(connections[0])


def test_upload_when_stalled_returns_408(server_url, start_upload, monkeypatch):
    monkeypatch.setattr(endpoint, "BODY_TIMEOUT_SECONDS", 0.5)
    response = receive_response(start_upload(server_url))
    assert response.startswith(b"HTTP/1.1 408 ")
    assert b"0.5 s" in response


def test_shutdown_during_stalled_upload_closes_connection(start_upload, monkeypatch, capfd):
    monkeypatch.setattr(endpoint, "BODY_TIMEOUT_SECONDS", 10 * TIMEOUT_SECONDS)
    monkeypatch.setattr(AppState, "_load_builtin_models", lambda state: None)
    with run_server(WebServer("127.0.0.1")) as url:
        connection = start_upload(url)
    assert receive_response(connection) == b""
    assert "Traceback" not in capfd.readouterr().err


def test_open_listener_with_port_in_use_raises():
    with open_listener("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(InknetError, match=rf"{port}.*--port"):
            open_listener("127.0.0.1", port)


@pytest.mark.skipif(sys.platform == "win32", reason="SIGINT cannot be sent to a single process")
@pytest.mark.usefixtures("server_url")  # The kernels are then compiled and cached.
def test_serve_command_on_sigint_exits_cleanly():
    command = [sys.executable, "-m", "inknet", "serve", "--port", "0", "--no-browser"]
    with (
        subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # CI may ignore it.
        ) as process,
        ThreadPoolExecutor(1) as pool,
    ):
        try:
            first_line = pool.submit(process.stdout.readline).result(TIMEOUT_SECONDS)
            (url,) = re.findall(r"http://127\.0\.0\.1:\d+/", first_line)
            assert "<title>inknet" in httpx.get(url, timeout=TIMEOUT_SECONDS, trust_env=False).text
            process.send_signal(signal.SIGINT)
            stderr = process.communicate(timeout=TIMEOUT_SECONDS)[1]
        finally:
            process.kill()
    assert "Traceback" not in stderr
    assert process.returncode == 0
