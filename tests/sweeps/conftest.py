import pytest

from inknet.sweeps.api import Sweep


@pytest.fixture(scope="session")
def small_mnist(mnist_test):
    return mnist_test[:600]


@pytest.fixture
def skip_report(monkeypatch):
    """Do not render report.html, which takes longer than the sweeps in these tests."""
    monkeypatch.setattr(Sweep, "save_report", lambda self, path: None)
