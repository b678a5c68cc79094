"""Dense and sparse matrix products. Both sum in index order, so they give the same result.

Matrices have the layout of `arrays.allocate_matrix`. A product is (m, k) @ (k, n).
"""

from inknet._utils.typing import FloatArray, IntArray
from inknet.kernels.jit.runtime import KernelCall, kernel
from inknet.kernels.jit.simd import (
    LANES,
    REGISTER_COUNT,
    Tile,
    Vector,
    add_outer_product,
    allocate_stack,
    broadcast_tile,
    count_trailing_zeros,
    flatten,
    get_lane_bits,
    get_nonzero_mask,
    get_tile_height,
    get_tile_offsets,
    inline,
    load,
    load_scalar,
    map_column_blocks,
    popcount,
    push_nonzero_bits,
    store,
    store_scalar,
    transpose_square,
    zeros,
)

_TILE_REGISTERS = 3  # Such a tile fills three quarters of the registers; the rest hold operands.
_SPARSE_REGISTERS = min(16, REGISTER_COUNT - 1)
_K_BLOCK = 64  # Rows of b that stay in the L1 cache, and the bits of a nonzero mask.
_LANE_BITS = 32
_M_BLOCK = 512  # Rows of a whose nonzero masks are listed at a time.
_LIST_SIZE = 2 * _M_BLOCK

# The cost model of `_is_sparse_faster`, in vector multiply-adds.
_PROBE_ROWS = 8
_MIN_DENSE_ROWS = REGISTER_COUNT // 4  # A dense tile computes this many rows, used or not.
_MIN_TERM_COST = 8  # The latency of the dependent multiply-add, however narrow the term.
_BLOCK_COST = 40  # Loop overhead and a branch misprediction for each nonempty _K_BLOCK.


@inline
def _store_tile(tile: Tile, out: FloatArray, first_row: int, column: int, accumulate: int) -> None:
    """Store `tile` at `out[first_row, column]`, or add it; rows past the end are dropped."""
    for row in range(len(tile)):
        if first_row + row < len(out):
            index, sums = (first_row + row, column), tile[row]
            store(out, index, sums + load(out, index, sums) if accumulate else sums)


@inline
def _multiply_dense_block(
    a: FloatArray,
    strides: tuple[int, int],
    b: FloatArray,
    out: FloatArray,
    accumulate: int,
    column: int,
    zero_vector: Vector,
) -> None:
    """Compute one column block in register tiles. `a` is flat, with (row, k) `strides`."""
    row_stride, k_stride = strides
    for first_row in range(0, len(out), get_tile_height(zero_vector)):
        offsets = get_tile_offsets(
            row_stride, first_row, len(out) - 1, get_tile_height(zero_vector)
        )
        tile = broadcast_tile(zero_vector, offsets)
        for k in range(len(b)):
            b_row = load(b, (k, column), zero_vector)
            tile = add_outer_product(tile, a, offsets, k * k_stride, b_row)
        _store_tile(tile, out, first_row, column, accumulate)


@inline
def _multiply_sparse_block(
    a: FloatArray,
    strides: tuple[int, int],
    b: FloatArray,
    out: FloatArray,
    accumulate: int,
    first_k: int,
    entries: IntArray,
    entry_count: int,
    column: int,
    zero_vector: Vector,
) -> None:
    """Compute one column block for each (row, nonzero mask of a _K_BLOCK) pair in `entries`."""
    row_stride, k_stride = strides
    for entry in range(entry_count):
        row, mask = load_scalar(entries, 2 * entry), load_scalar(entries, 2 * entry + 1)
        sums = load(out, (row, column), zero_vector) if accumulate else zero_vector
        while mask:
            k = first_k + count_trailing_zeros(mask)
            mask &= mask - 1
            factor = load_scalar(a, row * row_stride + k * k_stride)
            sums += factor * load(b, (k, column), zero_vector)
        store(out, (row, column), sums)


@inline
def _find_row_nonzeros(a: FloatArray, row: int, start: int) -> int:
    """Return the bit mask of the nonzero elements of `a[row, start : start + _K_BLOCK]`."""
    count, mask, done = min(_K_BLOCK, a.shape[1] - start), 0, 0
    while count - done > _LANE_BITS - LANES:
        bits = 0
        for shift in range(0, _LANE_BITS, LANES):  # Unrolled, unlike the loop over the remainder.
            bits |= get_nonzero_mask(load(a, (row, start + done + shift))) << shift
        mask |= bits << done
        done += _LANE_BITS
    for shift in range(done, count, LANES):
        mask |= get_nonzero_mask(load(a, (row, start + shift))) << shift
    return mask if count == _K_BLOCK else mask & ((1 << count) - 1)


@inline
def _find_column_nonzeros(a: FloatArray, start: int, column: int) -> Vector:
    """Return in lane i the bit mask of the nonzeros of `a[start : start + 32, column + i]`."""
    bits = zeros()
    for row in range(min(len(a), start + _LANE_BITS) - 1, start - 1, -1):
        bits = push_nonzero_bits(bits, load(a, (row, column)))
    return bits


@inline
def _list_nonzeros(
    a: FloatArray,
    is_transposed: int,
    rows: tuple[int, int],
    first_k: int,
    skip_empty: int,
    entries: IntArray,
) -> int:
    """Write a (row, nonzero mask) pair to `entries` for a range of rows; return their count."""
    count, low_bits, high_bits = 0, zeros(), zeros()
    for row in range(rows[0], rows[1]):
        if is_transposed:
            lane = row & (LANES - 1)
            if lane == 0:
                low_bits = _find_column_nonzeros(a, first_k, row)
                high_bits = _find_column_nonzeros(a, first_k + _LANE_BITS, row)
            mask = get_lane_bits(low_bits, lane) | get_lane_bits(high_bits, lane) << _LANE_BITS
        else:
            mask = _find_row_nonzeros(a, row, first_k)
        # Always stored and conditionally counted, since a branch would be unpredictable.
        store_scalar(entries, 2 * count, row)
        store_scalar(entries, 2 * count + 1, mask)
        count += (mask != 0) | (skip_empty == 0)
    return count


@inline
def _is_sparse_faster(a: FloatArray, m: int, k: int, register_count: int) -> bool:
    """Estimate both costs from a sample of the rows of `a`. A wrong estimate only costs time."""
    probe_count, probed_terms = min(_PROBE_ROWS, len(a)), 0
    for probe in range(probe_count):
        for start in range(0, a.shape[1], _K_BLOCK):
            probed_terms += popcount(_find_row_nonzeros(a, len(a) * probe // probe_count, start))
    term_count = probed_terms * len(a) // max(1, probe_count)
    block_count = min(term_count // 2, m * ((k + _K_BLOCK - 1) // _K_BLOCK))
    sparse_cost = term_count * max(_MIN_TERM_COST, register_count * 5 // 4)
    sparse_cost += block_count * (3 * register_count + _BLOCK_COST)
    dense_rows = (m + _MIN_DENSE_ROWS - 1) // _MIN_DENSE_ROWS * _MIN_DENSE_ROWS
    return bool(sparse_cost < dense_rows * k * register_count)


@kernel
def _gemm(
    a: FloatArray, b: FloatArray, out: FloatArray, accumulate: int, is_transposed: int
) -> None:
    """Compute a matrix product; `matmul` documents the arguments."""
    (m, n), k, stride = out.shape, len(b), a.strides[0] // a.itemsize
    strides = (1, stride) if is_transposed else (stride, 1)
    if n <= LANES or not _is_sparse_faster(a, m, k, (n + LANES - 1) // LANES):
        map_column_blocks(
            n, _TILE_REGISTERS, _multiply_dense_block, flatten(a), strides, b, out, accumulate
        )
        return
    entries = allocate_stack(_LIST_SIZE)
    for first_row in range(0, m, _M_BLOCK):
        rows = first_row, min(m, first_row + _M_BLOCK)
        for first_k in range(0, k, _K_BLOCK):
            has_sums = accumulate | first_k
            entry_count = _list_nonzeros(a, is_transposed, rows, first_k, has_sums, entries)
            map_column_blocks(
                n,
                _SPARSE_REGISTERS,
                _multiply_sparse_block,
                flatten(a),
                strides,
                b,
                out,
                has_sums,
                first_k,
                entries,
                entry_count,
            )


def matmul(
    a: FloatArray, b: FloatArray, out: FloatArray, accumulate: bool, *, transpose_a: bool = False
) -> KernelCall:
    """Return a call that computes `out = a @ b`, skipping the zeros of `a` if that is faster.

    a: (m, k), or (k, m) with `transpose_a`.
    b: (k, n).
    out: (m, n).
    accumulate: if true, add the product to `out`.
    transpose_a: if true, compute `a.T @ b`.
    """
    return _gemm(a, b, out, accumulate, transpose_a)


@kernel
def transpose(source: FloatArray, out: FloatArray) -> None:
    """Compute `out = source.T`, padding included.

    source: (m, n).
    out: (n, m).
    """
    for column in range(0, source.shape[1], LANES):
        for row in range(0, len(source), LANES):
            transpose_square(source, row, column, out)
