"""A real server on a free loopback port, and a client for its API."""

import httpx
import pytest

from inknet.web.server import WebServer
from tests.web.helpers import TIMEOUT_SECONDS, run_server


@pytest.fixture(scope="session")
def server():
    return WebServer("127.0.0.1")


@pytest.fixture(scope="session")
def server_url(server):
    """Yield the running server's URL, once its built-in models are ready."""
    with run_server(server) as url:
        response = httpx.post(f"{url}api/look?model=book", timeout=TIMEOUT_SECONDS, trust_env=False)
        response.raise_for_status()
        yield url


@pytest.fixture
def client(server_url):
    base_url = f"{server_url}api/"
    with httpx.Client(base_url=base_url, timeout=TIMEOUT_SECONDS, trust_env=False) as client:
        yield client
