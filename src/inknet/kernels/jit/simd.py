# mypy: disable-error-code="empty-body"
"""The language that kernels are written in: the target's vector width and the SIMD operations.

A function without a body is an intrinsic: it exists only in compiled code, and `lowering` emits
its LLVM instructions. An `index` is an integer, or a tuple with one integer per axis; it must
not be negative. Vector accesses may extend into the row padding that `kernels.arrays` allocates.
"""

import os
from collections.abc import Callable, Sized
from typing import Any, Protocol

import llvmlite.binding as llvm

from inknet._utils.typing import Array, FloatArray, IntArray

# NUMBA_CPU_NAME and NUMBA_CPU_FEATURES select another processor, as they do in Numba.
CPU_NAME = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
CPU_FEATURES = os.environ.get(
    "NUMBA_CPU_FEATURES", "" if CPU_NAME == "generic" else llvm.get_host_cpu_features().flatten()
)
IS_X86 = llvm.get_process_triple().startswith("x86")
IS_BOUNDS_CHECKED = os.environ.get("NUMBA_BOUNDSCHECK") == "1"

_FEATURES = CPU_FEATURES.split(",")
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4  # float32 per register
REGISTER_COUNT = 16 if IS_X86 and LANES < 16 else 32

INLINE_FUNCTIONS: set[Callable[..., Any]] = set()

_MAX_EXP_ARGUMENT = 50.0  # Keeps products of results clear of denormal numbers, which are slow.
_LOG2_E = 1.4426950408889634
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469e-4  # Their sum is ln 2.
_ROUNDING_OFFSET = 1.5 * 2**23  # Adding it to a small float32 rounds away the fraction.
# The minimax polynomial 1 + c1 r + ... + c5 r^5 for exp(r) on |r| <= ln 2 / 2; its error is 1e-7.
_C1, _C2, _C3, _C4, _C5 = 0.999999707, 0.499991492, 0.166676366, 0.0418979761, 0.00829030621


class Vector(Protocol):
    """One or more registers of LANES float32 values. A scalar operand is broadcast."""

    def __add__(self, other: Vector | float) -> Vector: ...
    def __sub__(self, other: Vector | float) -> Vector: ...
    def __mul__(self, other: Vector | float) -> Vector: ...
    def __truediv__(self, other: Vector | float) -> Vector: ...
    def __radd__(self, other: float) -> Vector: ...
    def __rsub__(self, other: float) -> Vector: ...
    def __rmul__(self, other: float) -> Vector: ...
    def __rtruediv__(self, other: float) -> Vector: ...


type Index = int | tuple[int, ...]
type Tile = tuple[Vector, ...]
type Value = Vector | float


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Allow kernels to call `function`. It is typed once per combination of argument types."""
    INLINE_FUNCTIONS.add(function)
    return function


# Memory access


def load(array: Array, index: Index, zero_vector: Vector = ...) -> Vector:
    """Load `array` from `index` on as float32: one register, or as many as `zero_vector` has."""


def load_strided(array: FloatArray, index: int, stride: int, zero_vector: Vector) -> Vector:
    """Load a vector as wide as `zero_vector`, register r from `array[index + r * stride]` on."""


def masked_load(array: Array, index: Index, count: int) -> Vector:
    """Load one register, reading at most `count` elements. The other lanes are zero."""


def load_scalar(array: Array, index: Index) -> Any:
    """Return `array[index]`, without negative-index wraparound."""


def gather(array: FloatArray, indices: Vector) -> Vector:
    """Return `array[indices]` for one register of integer-valued `indices`."""


def store(array: FloatArray, index: Index, vector: Vector) -> None:
    """Store `vector` in `array` from `index` on."""


def masked_store(array: FloatArray, index: Index, vector: Vector, count: int) -> None:
    """Store the first `count` lanes of one register."""


def store_scalar(array: Array, index: Index, value: float) -> None:
    """Set `array[index] = value`, without negative-index wraparound."""


def prefetch(array: Array, index: Index) -> None:
    """Prefetch the cache line of `array[index]`."""


def prefetch_for_write(array: Array, index: Index) -> None:
    """Prefetch the cache line of `array[index]` in exclusive state."""


def transpose_square(source: FloatArray, row: int, column: int, out: FloatArray) -> None:
    """Transpose the LANES × LANES block at `source[row, column]` into `out[column, row]`."""


def flatten(array: FloatArray) -> FloatArray:
    """Return a 1-D view of the memory of `array`, including the padding of its rows."""


def allocate_stack(size: int) -> IntArray:
    """Return an uninitialized array of constant `size`, valid until the caller returns."""


def get_matrix(matrices: Sized, index: int) -> FloatArray:
    """Return matrix `index` of a `runtime.MatrixList`."""


# Lane-wise arithmetic and reductions


def zeros(zero_vector: Vector = ...) -> Vector:
    """Return one register of zeros, or as many as `zero_vector` has."""


def make_wide_zeros(register_count: int) -> Vector:
    """Return a constant number of registers of zeros."""


def maximum(x: Vector, bound: Vector) -> Vector:
    """Return the larger value of each lane, at any width. NaN in `x` propagates."""


def get_lane_indices() -> Vector:
    """Return 0, 1, ..., LANES - 1."""


def where_less(left: Value, right: Value, if_true: Value, if_false: Value) -> Vector:
    """Return `np.where(left < right, if_true, if_false)`."""


def sqrt(vector: Vector) -> Vector:
    """Return the square root of each lane."""


def floor(vector: Vector) -> Vector:
    """Round each lane down."""


def exp2(exponents: Vector) -> Vector:
    """Return `2 ** exponents` for integer-valued exponents from -126 to 127."""


def hash_uniform(key: int) -> Vector:
    """Return uniform samples from [0, 1): the SplitMix64 hashes of `key`, `key + 1`, ..."""


def reduce_sum(vector: Vector) -> float:
    """Return the sum of the lanes."""


def reduce_max(vector: Vector) -> float:
    """Return the maximum of the lanes, which is unspecified if one is NaN."""


def get_nonzero_mask(vector: Vector) -> int:
    """Return an integer whose bit i is set if lane i is nonzero or NaN."""


def push_nonzero_bits(bits: Vector, vector: Vector) -> Vector:
    """Return `bits << 1 | (vector != 0)`, where each lane of `bits` is a 32-bit integer."""


def get_lane_bits(bits: Vector, lane: int) -> int:
    """Return one lane of `bits` as an unsigned 32-bit integer."""


def count_trailing_zeros(bits: int) -> int:
    """Return the position of the lowest set bit. `bits` must be nonzero."""


def popcount(bits: int) -> int:
    """Return the number of set bits."""


@inline
def clip(x: Vector, low: Value, high: Value) -> Vector:
    """Limit `x` to [low, high]. NaN propagates."""
    x = where_less(x, low, low, x)
    return where_less(high, x, high, x)


@inline
def mask_tail(x: Vector, count: int, fill_value: float = 0.0) -> Vector:
    """Replace all but the first `count` lanes of `x` with `fill_value`."""
    return where_less(get_lane_indices(), count, x, fill_value)


@inline
def exp(x: Vector) -> Vector:
    """Return `e ** x` to float32 precision, by Cody-Waite range reduction."""
    x = clip(x, -_MAX_EXP_ARGUMENT, _MAX_EXP_ARGUMENT)
    exponent = (x * _LOG2_E + _ROUNDING_OFFSET) - _ROUNDING_OFFSET
    r = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
    return (1.0 + r * (_C1 + r * (_C2 + r * (_C3 + r * (_C4 + r * _C5))))) * exp2(exponent)


# Register tiling


def get_offset(layout: IntArray | int, index: int) -> int:
    """Return `layout[index]` for an offset table, or `layout * index` for a stride."""


def get_tile_height(zero_vector: Vector) -> int:
    """Return the constant row count at which a tile as wide as `zero_vector` hides FMA latency."""


def get_tile_offsets(
    layout: IntArray | int, first_row: int, last_row: int, row_count: int
) -> tuple[int, ...]:
    """Return `get_offset` of `row_count` (a constant) rows from `first_row` on.

    Rows past `last_row` repeat its offset.
    """


def broadcast_tile(vector: Vector, offsets: tuple[int, ...]) -> Tile:
    """Return a tile with one copy of `vector` for each of `offsets`."""


def add_outer_product(
    tile: Tile, array: FloatArray, offsets: tuple[int, ...], index: int, vector: Vector
) -> Tile:
    """Return `tile` with `flatten(array)[offsets[r] + index] * vector` added to each row r."""


def map_column_blocks(
    column_count: int, max_registers: int, function: Callable[..., None], *arguments: Any
) -> None:
    """Split the columns evenly, and call `function(*arguments, column, zero_vector)` per block.

    `column` is the block's first column, and `zero_vector` is as wide as the block.
    `function` is compiled for every width up to the constant `max_registers`, so that its
    accumulators stay in registers for any `column_count`.
    """


# Threads


def atomic_load(array: IntArray, index: int) -> int:
    """Return `array[index]`, with acquire ordering."""


def atomic_add(array: IntArray, index: int, amount: int) -> int:
    """Add `amount` to `array[index]` and return the previous value."""


def atomic_max(array: IntArray, index: int, value: int) -> int:
    """Raise `array[index]` to at least `value` and return the previous value."""


def yield_thread() -> None:
    """Yield the core to another runnable thread."""


def run_call(calls: Sized, index: int, step: int) -> None:
    """Run call `index` of a `runtime.CallList`, with `step` for its STEP arguments."""
