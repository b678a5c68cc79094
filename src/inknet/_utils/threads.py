"""The thread count that every parallel section uses."""

import os
from functools import cache
from math import ceil, inf
from pathlib import Path

from inknet.errors import check_integer


@cache
def _read_cpu_quota() -> float:
    """Return the cgroup's CPU limit in cores. Threads beyond it would only spin."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return ceil(int(quota) / int(period))
    except OSError, ValueError:
        return inf


def get_max_threads() -> int:
    """Return the usable core count, capped by NUMBA_NUM_THREADS (which joblib sets in workers)."""
    configured_limit = float(os.environ.get("NUMBA_NUM_THREADS") or inf)
    return int(min(os.process_cpu_count() or 1, _read_cpu_quota(), configured_limit))


def resolve_thread_count(threads: int | None) -> int:
    """Return `threads` capped at `get_max_threads()`, or that maximum if `threads` is None."""
    if threads is None:
        return get_max_threads()
    check_integer("threads", threads)
    return min(threads, get_max_threads())
