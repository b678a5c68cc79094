"""Fixtures that every test package shares."""

import json

import pytest
from click.testing import CliRunner

import inknet
from inknet.cli.main import app


@pytest.fixture(scope="session")
def mnist_train():
    return inknet.load_data("mnist:train")


@pytest.fixture(scope="session")
def mnist_test():
    return inknet.load_data("mnist:test")


@pytest.fixture(scope="session")
def book_model(mnist_train):
    return inknet.train(mnist_train[:3000], epochs=2, hidden=30)


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text or bytes below `tmp_path` and returns the path."""

    def write_content(content, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    """Change to `tmp_path`, and return a function that runs `inknet` in this process.

    It asserts the exit status, and returns Click's Result (`stdout`, `stderr`), or the parsed
    object if the arguments include --json. An exception that would print a traceback propagates.
    """
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments and result.stdout else result

    return run_command
