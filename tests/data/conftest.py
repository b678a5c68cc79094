"""Fixtures for the tests of data loading."""

import pytest


@pytest.fixture(scope="session")
def digits(mnist_test):
    return mnist_test[:40]
