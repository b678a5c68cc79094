"""Kernel calls, the ownership of their arrays, and the thread scheduler."""

import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from inknet.kernels.arrays import allocate_matrix, copy_to_matrix
from inknet.kernels.jit.runtime import (
    STEP,
    CallSequence,
    MatrixList,
    kernel,
    rebind_argument,
    repeat_calls,
)
from inknet.kernels.jit.scheduler import ParallelLoop, Program
from inknet.kernels.jit.simd import get_matrix
from inknet.kernels.matmul import matmul

TIMEOUT_SECONDS = 120
FORK_SCRIPT = """
import os
from tests.kernels.test_runtime import count_steps
assert count_steps(100, threads=2) == 25250
if child := os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
assert count_steps(100, threads=2) == 25250
"""


@kernel
def add_corners(matrices, total):
    for index in range(len(matrices)):
        total[0] += get_matrix(matrices, index)[-1, -1]


@kernel
def increment_element(index, counts):
    counts[index] += 1


def count_steps(step_count, threads):
    """Run a stage that increments five counters, then one that adds them to a total."""
    counters, total = allocate_matrix(5, 1), allocate_matrix(1, 1)
    one, ones = copy_to_matrix(np.ones((1, 1))), copy_to_matrix(np.ones((1, 5)))
    increment = [[matmul(one, one, counters[index : index + 1], True)] for index in range(5)]
    program = Program([increment, [[matmul(ones, counters, total, True)]]], threads)
    for first_step in range(0, step_count, 20):
        program.run(first_step, first_step + 20)
    return total[0, 0]


@pytest.mark.parametrize("threads", [1, 2, 4])
def test_program_any_thread_count_runs_tasks_once_and_stages_in_order(threads):
    assert count_steps(2000, threads) == 5 * sum(range(2001))


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("step_count", [0, 2, 100_003])
def test_parallel_loop_runs_each_step_once(step_count, thread_count):
    counts = np.zeros((thread_count, 200_000), np.int64)
    ParallelLoop([[increment_element(STEP, row)] for row in counts]).run(step_count)
    np.testing.assert_array_equal(counts.sum(axis=0), np.arange(200_000) < step_count)


def test_program_concurrent_callers_share_workers():
    with ThreadPoolExecutor(4) as pool:
        totals = list(pool.map(count_steps, [2000] * 8, [2] * 8, timeout=TIMEOUT_SECONDS))
    assert totals == [5 * sum(range(2001))] * 8


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_program_in_forked_child_runs_and_exits(pytestconfig):
    command = [sys.executable, "-W", "ignore", "-c", FORK_SCRIPT]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True, timeout=TIMEOUT_SECONDS)


@pytest.mark.parametrize(
    "wrap", [lambda call: Program([[[call]]]), lambda call: CallSequence([repeat_calls([call], 1)])]
)
def test_runner_outliving_matrix_list_keeps_current_matrices_alive(wrap):
    total, matrices = np.zeros(1), MatrixList([np.ones((2, 3), np.float32) for _ in range(2)])
    runner = wrap(add_corners(matrices, total))
    matrices[1] = np.full((9, 1), 10, np.float32)
    references = [weakref.ref(matrix) for matrix in matrices]
    del matrices
    gc.collect()
    assert all(reference() is not None for reference in references)
    runner.run()
    assert total[0] == 11


def test_rebind_argument_owns_new_array_and_releases_previous():
    first, second = np.zeros(1), np.full(1, 5.0)
    call = add_corners(MatrixList([np.ones((1, 1), np.float32)]), first)
    rebind_argument([call], 1, second)
    get_first, get_second = weakref.ref(first), weakref.ref(second)
    del first, second
    call.run()
    assert get_first() is None and get_second()[0] == 6


@pytest.mark.parametrize("array", [np.zeros(1, np.float32), np.zeros((1, 1)), np.zeros(4)[::2]])
def test_rebind_argument_other_type_or_layout_raises(array):
    call = add_corners(MatrixList([np.ones((1, 1), np.float32)]), np.zeros(1))
    with pytest.raises(TypeError):
        rebind_argument([call], 1, array)
