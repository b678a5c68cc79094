"""The machine-code cache, Numba's environment variables, and other vector widths."""

import os
import subprocess
import sys
from types import ModuleType

import pytest

from inknet.kernels.jit import simd
from inknet.kernels.jit.cache import get_cache_path

TIMEOUT_SECONDS = 280
PROBE_SOURCE = """
import sys
import numpy as np
from inknet.kernels.jit.runtime import kernel
from inknet.kernels.jit.simd import load_scalar

@kernel
def copy_element(values, index):
    values[0] = max(load_scalar(values, index), 0)

values = np.arange(3.0)
copy_element(values, int(sys.argv[1])).run()
assert values[0] == 2
print("compiled" if "numba" in sys.modules else "loaded")
"""
HELPER_SOURCE = """
CONSTANT, UNUSED = 1, 2
def inner(x, default=3): return x * CONSTANT + default
def by_name(x): return inner(x) - 4
def by_attribute(x): return x + 5
def unrelated(x): return x + 6
"""
KERNEL_SOURCE = "def fill(out): out[0] = by_name(7) + helpers.by_attribute(8)"
OTHER_WIDTHS = [lanes for lanes in (4, 8, 16) if lanes != simd.LANES]
# LLVM splits vectors that are wider than the processor's, so any width runs on any machine.
OTHER_WIDTH_SOURCE = """
import sys, pytest
from inknet.kernels.jit import simd
simd.LANES, simd.REGISTER_COUNT = int(sys.argv[1]), 32
sys.exit(pytest.main(sys.argv[2:]))
"""


def start_probe(cache_directory, index=2, **variables):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)} | variables
    command = [sys.executable, "-c", PROBE_SOURCE, str(index)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def read_output(process):
    with process:
        try:
            return process.communicate(timeout=TIMEOUT_SECONDS)[0].strip()
        finally:
            process.kill()


def compute_cache_path(old="", new="", module_name="first", type_codes=("f1",)):
    """Return the cache path of KERNEL_SOURCE after replacing `old` with `new` in both sources."""
    helpers = ModuleType("helpers")
    exec(HELPER_SOURCE.replace(old, new), vars(helpers))
    namespace = {"__name__": module_name, "helpers": helpers, "by_name": helpers.by_name}
    exec(KERNEL_SOURCE.replace(old, new), namespace)
    return get_cache_path(namespace["fill"], type_codes)


@pytest.mark.parametrize("edit", [("1", "9"), ("3", "9"), ("-", "+"), ("5", "9"), ("7", "7.0")])
def test_cache_path_edited_dependency_changes_key(edit):
    assert compute_cache_path(*edit) != compute_cache_path()


@pytest.mark.parametrize("edit", [("2", "9"), ("6", "9"), ("def ", "# A comment.\ndef ")])
def test_cache_path_unrelated_edit_keeps_key(edit):
    assert compute_cache_path(*edit) == compute_cache_path()


def test_cache_path_other_module_or_types_names_other_entry():
    assert compute_cache_path().name.startswith("first.fill-")
    assert compute_cache_path(module_name="second").name.startswith("second.fill-")
    assert compute_cache_path(type_codes=("d1",)) != compute_cache_path()


def test_cache_concurrent_first_runs_leave_entry_that_recovers_from_damage(tmp_path):
    processes = [start_probe(tmp_path) for _ in range(2)]
    assert set(map(read_output, processes)) in ({"compiled"}, {"compiled", "loaded"})
    assert read_output(start_probe(tmp_path)) == "loaded"
    [entry] = tmp_path.glob("*/*")
    entry.write_bytes(entry.read_bytes()[:100])
    assert read_output(start_probe(tmp_path)) == "compiled"


def test_kernel_unwritable_cache_compiles_and_runs(write_file):
    assert read_output(start_probe(write_file("", "file") / "cache")) == "compiled"


def test_kernel_with_numba_disable_jit_compiles_and_runs(tmp_path):
    assert read_output(start_probe(tmp_path, NUMBA_DISABLE_JIT="1")) == "compiled"


def test_kernel_with_boundscheck_aborts_on_invalid_index(tmp_path):
    process = start_probe(tmp_path, index=3, NUMBA_BOUNDSCHECK="1")
    assert "copy_element" in read_output(process) and process.returncode != 0


@pytest.mark.parametrize("lanes", OTHER_WIDTHS)
def test_kernels_other_vector_width_pass_with_boundscheck(lanes, pytestconfig):
    tests = [
        "tests/kernels/test_numeric.py",
        "tests/kernels/test_transforms.py",
        "tests/test_book.py::test_train_and_fit_with_edits_between_calls_match_reference",
    ]
    if lanes == OTHER_WIDTHS[-1]:  # The convolution kernels compile slowly, so one width has them.
        layer_test = "tests/nn/test_layers.py::test_gradients_match_finite_differences"
        tests += [f"{layer_test}[{name}]" for name in ("pooled", "winograd, pooled", "batch norm")]
    command = [sys.executable, "-c", OTHER_WIDTH_SOURCE, str(lanes), "-qxs", *tests]
    result = subprocess.run(
        command,
        cwd=pytestconfig.rootpath,
        env=os.environ | {"NUMBA_BOUNDSCHECK": "1"},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
