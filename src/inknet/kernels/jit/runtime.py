"""Binds kernels to their arguments, and runs them on the calling thread.

Every object here that stores an address also holds a reference to the memory at that address.
"""

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cache, wraps
from typing import Any

import numpy as np

from inknet._utils.typing import Array, FloatArray, IntArray
from inknet.kernels.jit.cache import request_kernel, wait_for_address
from inknet.kernels.jit.simd import (
    run_call,
)


class _StepPlaceholder(int):
    pass


STEP = _StepPlaceholder()  # As a kernel argument: the index of the step that is running.


def get_misalignment(array: Array, alignment: int) -> int:
    """Return the number of bytes from the start of `array` to the next multiple of `alignment`."""
    return -array.ctypes.data % alignment


def _pack_array(array: Array) -> list[int]:
    """Return the address, the shape and the strides of all axes but the last."""
    *strides, last_stride = array.strides
    if last_stride != array.itemsize and array.size and array.shape[-1] > 1:
        raise TypeError(f"Expected a contiguous last axis, got strides {array.strides}.")
    return [array.ctypes.data, *array.shape, *strides]


class _AddressTable:
    """A kernel argument that is an array of addresses, with the owners of those addresses."""

    words: IntArray

    def __len__(self) -> int:
        return len(self.words)


class MatrixList(_AddressTable):
    """float32 matrices of any shapes as one kernel argument; see `simd.get_matrix`.

    Assigning an item takes effect in existing calls, none of which may be running.
    """

    def __init__(self, matrices: Sequence[FloatArray]) -> None:
        self._matrices = list(matrices)
        self.words = np.array([_pack_array(matrix) for matrix in matrices], np.int64)

    def __getitem__(self, index: int) -> FloatArray:
        return self._matrices[index]

    def __setitem__(self, index: int, matrix: FloatArray) -> None:
        self.words[index], self._matrices[index] = _pack_array(matrix), matrix

    def __iter__(self) -> Iterator[FloatArray]:
        return iter(self._matrices)


@cache
def _wrap_entry(address: int) -> Any:
    """Return a Python callable for an entry point. It releases the GIL."""
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(address)


class KernelCall:
    """A kernel bound to its arguments, which can run any number of times.

    Its frame is an int64 array: the address of the entry point, then the packed arguments.
    """

    __slots__ = ("_arguments", "_entry", "_frame", "_frame_address", "_offsets", "_request")

    def __init__(self, function: Callable[..., None], arguments: Sequence[Any]) -> None:
        type_codes, words = [], [0]
        self._arguments, self._offsets = list(arguments), []
        for argument in arguments:
            self._offsets.append(len(words))
            value = argument.words if isinstance(argument, _AddressTable) else argument
            if isinstance(value, np.ndarray):
                type_codes.append(f"{value.dtype.char}{value.ndim}")
                words += _pack_array(value)
            elif value is STEP:
                type_codes.append("step")
            elif isinstance(value, float | np.floating):
                type_codes.append("float")
                words.append(int.from_bytes(struct.pack("<f", value), "little"))
            else:
                type_codes.append("int")
                words.append(value)
        self._request = request_kernel(function, tuple(type_codes))
        self._frame = np.array(words, np.int64)
        self._frame_address: int = self._frame.ctypes.data
        self._entry: Any = None

    def link_entry(self) -> Any:
        """Wait until this kernel and those that it runs are compiled; return its entry point."""
        if self._entry is None:
            for argument in self._arguments:
                for call in argument.calls if isinstance(argument, CallList) else ():
                    call.link_entry()
            self._frame[0] = address = wait_for_address(self._request)
            self._entry = _wrap_entry(address)
        return self._entry

    def run(self, step: int = 0) -> None:
        """Run the kernel on this thread, with `step` for its STEP arguments."""
        (self._entry or self.link_entry())(self._frame_address, step)


def rebind_argument(calls: Sequence[KernelCall], index: int, array: Array) -> None:
    """Replace argument `index` of `calls` with an array of the same dtype and rank.

    The calls keep `array` alive until it is replaced in turn.
    """
    words = _pack_array(array)
    for call in calls:
        previous, offset = call._arguments[index], call._offsets[index]
        if array.dtype != previous.dtype or array.ndim != previous.ndim:
            raise TypeError(
                f"Expected a {previous.ndim}-D {previous.dtype} array for argument {index}, "
                f"got a {array.ndim}-D {array.dtype} array."
            )
        call._frame[offset : offset + len(words)] = words
        call._arguments[index] = array


type Task = list[KernelCall]  # One thread runs the calls in order.
type Stage = list[Task]  # The tasks run concurrently, and all finish before the next stage.


def kernel[**Arguments](function: Callable[Arguments, None]) -> Callable[Arguments, KernelCall]:
    """Make `function` a kernel: calling it, with positional arguments, returns a KernelCall.

    It is compiled once per combination of dtypes and ranks; sizes are never compiled in.
    Integers are passed as int64 and floats as float32.
    """

    @wraps(function)
    def bind_arguments(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> KernelCall:
        if keywords:
            raise TypeError(f"Expected positional arguments, got keywords {list(keywords)}.")
        return KernelCall(function, arguments)

    return bind_arguments


class CallList(_AddressTable):
    """Kernel calls as one kernel argument; see `simd.run_call`."""

    def __init__(self, calls: Sequence[KernelCall]) -> None:
        self.calls = tuple(calls)
        self.words = np.array([call._frame_address for call in calls], np.int64)


@kernel
def _run_calls(calls: CallList, step_count: int) -> None:
    """Run `calls` in order, once for each step from 0 to `step_count - 1`."""
    for step in range(step_count):
        for index in range(len(calls)):
            run_call(calls, index, step)


def repeat_calls(calls: Task, step_count: int) -> KernelCall:
    """Return one call that runs `calls` in order for each STEP from 0 to `step_count - 1`."""
    return _run_calls(CallList(calls), step_count)


class CallSequence:
    """Runs kernel calls in order on the caller's thread, at the cost of one call from Python."""

    def __init__(self, calls: Task) -> None:
        self._call = repeat_calls(calls, STEP)

    def run(self, step_count: int = 1) -> None:
        """Run all calls for each step from 0 to `step_count - 1`."""
        self._call.run(step_count)
