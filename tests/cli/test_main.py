"""Behaviour that all commands share."""

import os
from importlib.metadata import version

import numpy as np
import pytest

import inknet

TERMINATE_DURING_WRITE = """
import os, signal, sys
from inknet.cli.main import main
os.fsync = lambda descriptor: signal.raise_signal(signal.SIGTERM)
sys.argv[1:] = "convert", "mnist:test", "--rows", "0:5", "-o", "digits.npz"
main()
"""


def test_version_option_matches_package_metadata(run_cli):
    assert run_cli("--version").stdout == f"inknet {version('inknet')}\n"
    assert inknet.__version__ == version("inknet")


def test_help_option_does_not_import_numpy(start_process):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    imports = start_process("-m", "inknet", "--help", env=environment).communicate()[1]
    assert "click" in imports and "numpy" not in imports


def test_sigterm_during_write_leaves_no_temporary_file(start_process, tmp_path):
    assert start_process("-c", TERMINATE_DURING_WRITE).wait(timeout=120) == 130
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments",
    [
        ("convert", "set", "-o", "set/train.csv"),
        ("convert", "set", "-o", "set/test.csv"),
        ("train", "set", "-o", "set/test.csv"),
        ("predict", "model", "set", "-o", "set/train.csv"),
        ("predict", "model", "X_test.csv", "-o", "y_test.csv"),
        ("predict", "model", "y_test.csv", "-o", "X_test.csv"),
        ("predict", "model", "set", "-o", "link.csv"),
        ("predict", "model", "set", "-o", "model"),
        ("test", "model", "set", "--plot", "set/test.csv"),
        ("export", "model", "-o", "./model"),
    ],
    ids=" ".join,
)
def test_output_that_is_an_input_is_rejected(run_cli, arguments, mnist_test, book_model, tmp_path):
    digits = mnist_test[:20]
    (tmp_path / "set").mkdir()
    for name in "set/train.csv", "set/test.csv":
        np.savetxt(name, np.c_[digits.labels, digits.samples], "%d", ",")
    np.savetxt("X_test.csv", digits.samples, "%d", ",")
    np.savetxt("y_test.csv", digits.labels, "%d")
    (tmp_path / "link.csv").symlink_to("set/test.csv")
    book_model.save("model")

    def read_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    expected = read_files()
    assert "also an input" in run_cli(*arguments, status=1).stderr
    assert read_files() == expected
