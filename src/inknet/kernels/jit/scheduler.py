"""Runs kernel calls on several threads, without returning to Python between them."""

import atexit
import os
import threading
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from inknet._utils.typing import IntArray
from inknet.kernels.jit.runtime import STEP, CallList, KernelCall, Stage, Task, kernel
from inknet.kernels.jit.simd import (
    atomic_add,
    atomic_load,
    atomic_max,
    inline,
    load_scalar,
    run_call,
    store_scalar,
    yield_thread,
)

_COUNTER_STRIDE = 16  # int64 words between counters, so that no two share a cache line pair.
_SPIN_LIMIT = 4000  # Polls of the completion counter (1-2 µs) before work stealing starts.
_SHORT_SPIN_LIMIT = 200  # The same, after a stage in which tasks had to be stolen.
_YIELD_INTERVAL = 4 * _SPIN_LIMIT  # Polls between yields of the core.
_IDLE_SPIN_LIMIT = 100_000  # Polls of its mailbox (about 0.1 ms) before a worker sleeps.
_CLAIMS_PER_THREAD = 8  # A ParallelLoop's threads claim its steps in about this many ranges each.
_WORKER_TIMEOUT_SECONDS = 1.0  # A worker exits after sleeping this long.

# A mailbox is a counter, which cycles through idle, posted and claimed, and two more words.
_POSTED, _STATE_COUNT = 1, 3
_JOB, _THREAD_INDEX = 1, 2


@inline
def _run_unclaimed_tasks(
    calls: CallList,
    call_offsets: IntArray,
    counters: IntArray,
    first_task: int,
    tasks: tuple[int, int],
    ticket: int,
    step: int,
) -> int:
    """Claim and run a (start, stop) range of a stage's tasks; return how many were unclaimed.

    `first_task` is the stage's offset in `call_offsets`. `ticket` increases from stage to stage,
    and the thread that raises a task's claim counter to it runs the task.
    """
    finished_count = 0
    for task in range(tasks[0], tasks[1]):
        claim = (task + 1) * _COUNTER_STRIDE
        if atomic_load(counters, claim) < ticket and atomic_max(counters, claim, ticket) < ticket:
            start = load_scalar(call_offsets, first_task + task)
            for index in range(start, load_scalar(call_offsets, first_task + task + 1)):
                run_call(calls, index, step)
            finished_count += 1
    if finished_count:
        atomic_add(counters, 0, finished_count)
    return finished_count


@kernel
def _run_stages(
    thread_index: int,
    request: IntArray,
    calls: CallList,
    call_offsets: IntArray,
    task_offsets: IntArray,
    counters: IntArray,
) -> None:
    """Run one thread's part of a Program, with work stealing.

    A thread takes the same tasks in every step, so their data stays in its cache. It then steals
    unclaimed tasks, so a thread that starts late or is descheduled delays no other.

    thread_index: from 0, for the thread that called the Program.
    request: the first step, the stop step and the number of threads.
    calls: the calls of all tasks, in order.
    call_offsets: (task_count + 1,), the index of each task's first call.
    task_offsets: (stage_count + 1,), the index of each stage's first task.
    counters: initially zeros, shared by the threads: the finished-task count, then a claim for
        each task of a stage, _COUNTER_STRIDE apart.
    """
    stop_step, thread_count = load_scalar(request, 1), load_scalar(request, 2)
    stage_count = len(task_offsets) - 1
    ticket = stolen_count = 0  # The ticket is the finished-task count at the end of the stage.
    for step in range(load_scalar(request, 0), stop_step):
        for stage in range(stage_count):
            first = load_scalar(task_offsets, stage)
            task_count = load_scalar(task_offsets, stage + 1) - first
            ticket += task_count
            start = -(-task_count * thread_index // thread_count)
            stop = -(-task_count * (thread_index + 1) // thread_count)
            _run_unclaimed_tasks(calls, call_offsets, counters, first, (start, stop), ticket, step)
            spin_count = _SPIN_LIMIT - _SHORT_SPIN_LIMIT if stolen_count else 0
            while atomic_load(counters, 0) < ticket:
                spin_count += 1
                if spin_count == _SPIN_LIMIT:
                    stolen_count = _run_unclaimed_tasks(
                        calls, call_offsets, counters, first, (0, task_count), ticket, step
                    )
                    # A worker that yielded its core at the last barrier would delay the join.
                    if thread_index and step == stop_step - 1 and stage == stage_count - 1:
                        return
                elif spin_count % _YIELD_INTERVAL == 0:
                    yield_thread()


@inline
def _claim_job(mailboxes: IntArray, mailbox: int) -> bool:
    """Advance the mailbox at offset `mailbox` from posted to claimed; return True on success."""
    state = atomic_load(mailboxes, mailbox)
    return state % _STATE_COUNT == _POSTED and atomic_max(mailboxes, mailbox, state + 1) == state


@kernel
def _serve_mailbox(mailboxes: IntArray, mailbox: int) -> None:
    """Run the jobs posted at offset `mailbox` of `mailboxes`, until none arrives for a while."""
    spin_count = 0
    while spin_count < _IDLE_SPIN_LIMIT:
        spin_count += 1
        if _claim_job(mailboxes, mailbox):
            run_call(mailboxes, mailbox + _JOB, load_scalar(mailboxes, mailbox + _THREAD_INDEX))
            atomic_add(mailboxes, mailbox, 1)
            spin_count = 0
        elif spin_count % _YIELD_INTERVAL == 0:
            yield_thread()


@kernel
def _fork_and_join(
    job: CallList, request: IntArray, counters: IntArray, mailboxes: IntArray
) -> None:
    """Run `job` on this thread and on workers, and return when no worker refers to it.

    job: one call of `_run_stages`, whose STEP is the thread index.
    request, counters: as in `_run_stages`; `request` continues with each worker's mailbox offset.
    mailboxes: those of the worker pool.
    """
    for index in range(0, len(counters), _COUNTER_STRIDE):
        store_scalar(counters, index, 0)
    thread_count = load_scalar(request, 2)
    for thread_index in range(1, thread_count):
        mailbox = load_scalar(request, 2 + thread_index)
        store_scalar(mailboxes, mailbox + _JOB, load_scalar(job, 0))  # type: ignore[arg-type]
        store_scalar(mailboxes, mailbox + _THREAD_INDEX, thread_index)
        atomic_add(mailboxes, mailbox, 1)
    run_call(job, 0, 0)
    for thread_index in range(1, thread_count):
        mailbox, spin_count = load_scalar(request, 2 + thread_index), 0
        if _claim_job(mailboxes, mailbox):  # The worker never started, so withdraw the job.
            atomic_add(mailboxes, mailbox, 1)
        while atomic_load(mailboxes, mailbox) % _STATE_COUNT:
            spin_count += 1
            if spin_count % _YIELD_INTERVAL == 0:
                yield_thread()


class _WorkerPool:
    """Threads that Programs borrow. A worker spins briefly after a job, sleeps, and then exits."""

    def __init__(self) -> None:
        self.mailboxes = np.zeros((os.cpu_count() or 1) * _COUNTER_STRIDE, np.int64)
        self._is_closed = False
        self._forget_workers()
        atexit.register(self._stop_workers)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def _forget_workers(self) -> None:
        self.mailboxes[:] = 0
        self._lock = threading.Lock()
        self._free_mailboxes = list(range(0, len(self.mailboxes), _COUNTER_STRIDE))
        self._workers: dict[int, tuple[threading.Thread, threading.Lock]] = {}

    def acquire_workers(self, count: int, mailboxes: list[int]) -> None:
        """Wake or start up to `count` free workers, and append their mailbox offsets."""
        with self._lock:
            while len(mailboxes) < count and self._free_mailboxes and not self._is_closed:
                mailboxes.append(mailbox := self._free_mailboxes.pop())
                if mailbox not in self._workers:
                    arguments = mailbox, _serve_mailbox(self.mailboxes, mailbox), threading.Lock()
                    arguments[1].link_entry()
                    thread = threading.Thread(target=self._run_worker, args=arguments, daemon=True)
                    thread.start()
                    self._workers[mailbox] = thread, arguments[2]
                elif (wakeup := self._workers[mailbox][1]).locked():
                    wakeup.release()

    def release_workers(self, mailboxes: list[int]) -> None:
        """Return workers to the pool."""
        self._free_mailboxes += reversed(mailboxes)

    def _run_worker(self, mailbox: int, serve: KernelCall, wakeup: threading.Lock) -> None:
        while not self._is_closed:
            if wakeup.acquire(timeout=_WORKER_TIMEOUT_SECONDS):
                serve.run()
                continue
            with self._lock:
                if wakeup.locked():
                    self._workers.pop(mailbox, None)
                    return

    def _stop_workers(self) -> None:
        """Join the workers, so that none polls its mailbox while the interpreter frees it."""
        with self._lock:
            self._is_closed, workers = True, list(self._workers.values())
        for thread, wakeup in workers:
            if wakeup.locked():
                wakeup.release()
            thread.join()


_POOL = _WorkerPool()


class Program:
    """Runs the stages of one step, step after step. The thread count never changes the result.

    Parameters
    ----------
    stages : the stages of a step, in order. Empty tasks and stages are ignored.
    threads : the maximum number of threads, including the caller's.
    """

    def __init__(self, stages: Sequence[Stage], threads: int = 1) -> None:
        stages = [tasks for stage in stages if (tasks := [task for task in stage if task])]
        tasks = [task for stage in stages for task in stage]
        calls = CallList([call for task in tasks for call in task])
        call_offsets = np.array([0, *accumulate(map(len, tasks))], np.int64)
        task_offsets = np.array([0, *accumulate(map(len, stages))], np.int64)
        max_task_count = max(map(len, stages))
        self.threads = min(threads, max_task_count)
        counters = np.zeros((max_task_count + 1) * _COUNTER_STRIDE, np.int64)
        self._request = np.zeros(2 + max_task_count, np.int64)
        job = _run_stages(STEP, self._request, calls, call_offsets, task_offsets, counters)
        self._call = _fork_and_join(CallList([job]), self._request, counters, _POOL.mailboxes)

    def run(self, first_step: int = 0, stop_step: int = 1) -> None:
        """Run steps `first_step` to `stop_step - 1`. One thread at a time may call this."""
        self._call.link_entry()
        mailboxes: list[int] = []
        try:
            if self.threads > 1:
                _POOL.acquire_workers(self.threads - 1, mailboxes)
            request = first_step, stop_step, 1 + len(mailboxes), *mailboxes
            self._request[: len(request)] = request
            self._call.run()
        finally:
            _POOL.release_workers(mailboxes)


@kernel
def _run_claimed_steps(calls: CallList, state: IntArray) -> None:
    """Claim ranges of steps and run `calls` for each step, until none is left.

    state: shared by the threads: the next unclaimed step, the step count, and the range's length.
    """
    step_count, claim_size = load_scalar(state, 1), load_scalar(state, 2)
    start = atomic_add(state, 0, claim_size)
    while start < step_count:
        for step in range(start, min(start + claim_size, step_count)):
            for index in range(len(calls)):
                run_call(calls, index, step)
        start = atomic_add(state, 0, claim_size)


class ParallelLoop:
    """Runs independent steps, each on whichever thread is free.

    Parameters
    ----------
    tasks : for each thread, equivalent calls for one step, with buffers of their own.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._state = np.zeros(3, np.int64)
        stage = [[_run_claimed_steps(CallList(task), self._state)] for task in tasks]
        self._program = Program([stage], len(tasks))

    def run(self, step_count: int) -> None:
        """Run steps 0 to `step_count - 1`. One thread at a time may call this."""
        claim_size = max(1, step_count // (_CLAIMS_PER_THREAD * self._program.threads))
        self._state[:] = 0, step_count, claim_size
        self._program.run()
