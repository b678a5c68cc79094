"""Fixtures for behaviour that needs a separate process: signals, resource limits and imports."""

import signal
import subprocess
import sys

import pytest


@pytest.fixture
def start_process(tmp_path):
    """Return a function that starts Python in `tmp_path`. Processes are killed at teardown."""
    processes = []

    def start_python(*arguments, preexec_fn=None, **options):
        def initialize_child():
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # Background jobs inherit SIG_IGN.
            if preexec_fn:
                preexec_fn()

        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=initialize_child,
            **options,
        )
        processes.append(process)
        return process

    yield start_python
    for process in processes:
        with process:
            process.kill()
