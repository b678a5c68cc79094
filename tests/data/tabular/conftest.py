"""Fixtures for the tests of table input."""

import pytest

from inknet.data.tabular import delimited


@pytest.fixture(params=["csv", "arrow"])
def each_parser(request, monkeypatch):
    """Run a test with the parser of small files, and again with that of large ones."""
    monkeypatch.setattr(delimited, "SMALL_FILE_BYTES", 0 if request.param == "arrow" else 1 << 30)
