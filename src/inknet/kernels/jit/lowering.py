"""The LLVM instructions of each intrinsic that `simd` declares. Imported only to compile."""

import operator
import sys
from functools import partial, reduce
from itertools import batched
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types, typing

from inknet.kernels.jit import simd
from inknet.kernels.jit.codegen import (
    BYTE,
    FLOAT,
    INDEX_REGISTER,
    INT32,
    INT64,
    REGISTER,
    CodegenContext,
    VectorType,
    define_intrinsic,
)
from inknet.kernels.jit.simd import IS_BOUNDS_CHECKED, LANES, REGISTER_COUNT

_SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15
_SPLITMIX_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)  # (shift, multiplier)
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127  # of float32
_QUAD = ir.VectorType(FLOAT, 4)
_MIN_ACCUMULATORS = 8  # Two FMA units with a latency of four cycles.


def _find_vector_type(*argument_types: Any) -> Any:
    """Return the first Vector type among the arguments, or that of one register."""
    return next((each for each in argument_types if isinstance(each, VectorType)), VectorType())


# Scalar builtins. Numba's own are @overload functions, each of which would start a compilation.


def _unify_scalar_types(*argument_types: Any) -> Any:
    return typing.BaseContext().unify_types(*argument_types)


def _emit_extremum(comparison: Any, context: CodegenContext) -> Any:
    builder, result_type = context.builder, context.return_type
    signature = types.boolean(result_type, result_type)
    compare = context.target.get_function(comparison, signature)
    values = [context.cast(argument, result_type) for argument in range(len(context.values))]
    return reduce(lambda a, b: builder.select(compare(builder, (b, a)), b, a), values)


define_intrinsic(min, _unify_scalar_types)(partial(_emit_extremum, operator.lt))
define_intrinsic(max, _unify_scalar_types)(partial(_emit_extremum, operator.gt))
define_intrinsic(int, types.int64)(lambda context: context.to_integer(0))


# Memory access


@define_intrinsic(simd.load, _find_vector_type)
def _emit_load(context: CodegenContext) -> Any:
    pointers = context.get_register_pointers(context.return_type.register_count)
    registers = [context.builder.load(pointer, align=1) for pointer in pointers]
    return context.join_registers([context.to_float32(register) for register in registers])


@define_intrinsic(simd.load_strided, _find_vector_type)
def _emit_load_strided(context: CodegenContext) -> Any:
    builder, registers = context.builder, []
    for register_index in range(context.return_type.register_count):
        offset = builder.mul(context.to_integer(2), INT64(register_index))
        [pointer] = context.get_register_pointers(1, [builder.add(context.to_integer(1), offset)])
        registers.append(builder.load(pointer, align=4))
    return context.join_registers(registers)


def _is_full_register(context: CodegenContext, count_argument: int) -> Any:
    """Return the condition for an unmasked access, which is up to ten times faster."""
    return context.builder.icmp_signed(">=", context.to_integer(count_argument), INT64(LANES))


@define_intrinsic(simd.masked_load, VectorType())
def _emit_masked_load(context: CodegenContext) -> Any:
    builder, pointer = context.builder, context.get_pointer()
    register_type = ir.VectorType(pointer.type.pointee, LANES)
    result = cgutils.alloca_once(builder, register_type)
    with builder.if_else(_is_full_register(context, 2)) as (full_branch, partial_branch):
        with full_branch:
            builder.store(builder.load(context.get_register_pointers()[0], align=1), result)
        with partial_branch:
            name = f"llvm.masked.load.v{LANES}{register_type.element.intrinsic_name}.p0"
            byte_pointer = builder.bitcast(pointer, BYTE.as_pointer())
            arguments = byte_pointer, INT32(1), context.make_lane_mask(2), register_type(None)
            builder.store(context.call_external(name, register_type, *arguments), result)
    return context.to_float32(builder.load(result))


@define_intrinsic(simd.load_scalar, lambda array, index: array.dtype)
def _emit_load_scalar(context: CodegenContext) -> Any:
    return context.builder.load(context.get_pointer())


@define_intrinsic(simd.gather, VectorType())
def _emit_gather(context: CodegenContext) -> Any:
    builder, result = context.builder, REGISTER(None)
    indices = builder.fptosi(context.to_vector(1), INDEX_REGISTER)
    for lane in map(INT32, range(LANES)):
        index = builder.zext(builder.extract_element(indices, lane), INT64)
        result = builder.insert_element(result, builder.load(context.get_pointer(1, [index])), lane)
    return result


@define_intrinsic(simd.store, types.none)
def _emit_store(context: CodegenContext) -> None:
    registers = context.split_registers(context.values[2])
    pointers = context.get_register_pointers(len(registers))
    for register, pointer in zip(registers, pointers, strict=True):
        context.builder.store(register, pointer, align=4)


@define_intrinsic(simd.masked_store, types.none)
def _emit_masked_store(context: CodegenContext) -> None:
    builder, register = context.builder, context.to_vector(2)
    with builder.if_else(_is_full_register(context, 3)) as (full_branch, partial_branch):
        with full_branch:
            builder.store(register, context.get_register_pointers()[0], align=4)
        with partial_branch:
            arguments = register, context.get_pointer(), INT32(4), context.make_lane_mask(3)
            context.call_external(f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *arguments)


@define_intrinsic(simd.store_scalar, types.none)
def _emit_store_scalar(context: CodegenContext) -> None:
    context.builder.store(context.cast(2, context.types[0].dtype), context.get_pointer())


def _emit_prefetch(is_write: bool, context: CodegenContext) -> None:
    pointer = context.builder.bitcast(context.get_pointer(), BYTE.as_pointer())
    locality, is_data = INT32(2), INT32(1)
    arguments = pointer, INT32(int(is_write)), locality, is_data
    context.call_external("llvm.prefetch.p0", ir.VoidType(), *arguments)


define_intrinsic(simd.prefetch, types.none)(partial(_emit_prefetch, False))
define_intrinsic(simd.prefetch_for_write, types.none)(partial(_emit_prefetch, True))


def _load_quads(context: CodegenContext, row: Any, column: Any) -> Any:
    """Return a register of four floats from `column` of the rows `row`, `row + 4`, and so on."""
    builder, vectors = context.builder, []
    for offset in range(0, LANES, 4):
        pointer = context.get_pointer(4, [builder.add(row, INT64(offset)), column])
        vectors.append(builder.load(builder.bitcast(pointer, _QUAD.as_pointer()), align=4))
    while len(vectors) > 1:
        length = 2 * vectors[0].type.count
        mask = ir.VectorType(INT32, length)(list(range(length)))
        vectors = [builder.shuffle_vector(*pair, mask) for pair in batched(vectors, 2, strict=True)]
    return vectors[0]


@define_intrinsic(simd.transpose_square, types.none)
def _emit_transpose_square(context: CodegenContext) -> None:
    # Shuffles across groups of four lanes are slow, so the loads do that part of the work.
    builder, row, column = context.builder, context.to_integer(1), context.to_integer(2)
    interleave_masks = [
        INDEX_REGISTER([i // 4 * 4 + start + i % 4 // 2 + i % 2 * LANES for i in range(LANES)])
        for start in (0, 2)
    ]
    for quad_offset in range(0, LANES, 4):
        quad_column = builder.add(column, INT64(quad_offset))
        rows = [_load_quads(context, builder.add(row, INT64(i)), quad_column) for i in range(4)]
        for _ in range(2):  # Two perfect shuffles transpose each 4 × 4 block.
            rows = [
                builder.shuffle_vector(rows[index], rows[index + 2], mask)
                for index in range(2)
                for mask in interleave_masks
            ]
        for offset, register in enumerate(rows):
            index = [builder.add(quad_column, INT64(offset)), row]
            builder.store(register, context.get_register_pointers(1, index, 3)[0], align=4)


@define_intrinsic(simd.flatten, lambda array: array.dtype[::1])
def _emit_flatten(context: CodegenContext) -> Any:
    data = context.get_array_field(0, "data")
    return context.make_array(context.return_type, data, [context.get_flat_size(0)], [])


@define_intrinsic(simd.allocate_stack, types.int64[::1], has_literals=True)
def _emit_allocate_stack(context: CodegenContext) -> Any:
    size = INT64(context.types[0].literal_value)
    with context.builder.goto_entry_block():
        data = context.builder.alloca(INT64, size)
    return context.make_array(context.return_type, data, [size], [])


@define_intrinsic(simd.get_matrix, types.float32[:, :])
def _emit_get_matrix(context: CodegenContext) -> Any:
    words = context.get_pointer(1, [context.to_integer(1), INT64(0)])
    return context.unpack_array(context.return_type, words)


# Lane-wise arithmetic and reductions


def _emit_arithmetic(instruction: str, context: CodegenContext) -> Any:
    return context.emit_binary(instruction, context.to_vector(0), context.to_vector(1))


def _define_arithmetic(name: str, instruction: str) -> None:
    for pair in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
        for function in getattr(operator, name), getattr(operator, f"i{name}"):
            register_emitter = define_intrinsic(function, _find_vector_type, *pair)
            register_emitter(partial(_emit_arithmetic, instruction))


_define_arithmetic("add", "fadd")
_define_arithmetic("sub", "fsub")
_define_arithmetic("mul", "fmul")
_define_arithmetic("truediv", "fdiv")


@define_intrinsic(simd.zeros, _find_vector_type)
@define_intrinsic(
    simd.make_wide_zeros, lambda count: VectorType(count.literal_value), has_literals=True
)
def _emit_zeros(context: CodegenContext) -> Any:
    return context.target.get_constant_null(context.return_type)


@define_intrinsic(simd.maximum, _find_vector_type)
def _emit_maximum(context: CodegenContext) -> Any:
    x, bound = context.values
    return context.map_registers(partial(_select_less, context.builder), x, bound, bound, x)


@define_intrinsic(simd.get_lane_indices, VectorType())
def _emit_lane_indices(context: CodegenContext) -> Any:
    return REGISTER([float(lane) for lane in range(LANES)])


def _select_less(builder: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), if_true, if_false)


@define_intrinsic(simd.where_less, _find_vector_type)
def _emit_where_less(context: CodegenContext) -> Any:
    operands = map(context.to_vector, range(4))
    return context.map_registers(partial(_select_less, context.builder), *operands)


@define_intrinsic(simd.sqrt, VectorType())
def _emit_sqrt(context: CodegenContext) -> Any:
    return context.call_external(f"llvm.sqrt.v{LANES}f32", REGISTER, context.values[0])


@define_intrinsic(simd.floor, VectorType())
def _emit_floor(context: CodegenContext) -> Any:
    return context.call_external(f"llvm.floor.v{LANES}f32", REGISTER, context.values[0])


@define_intrinsic(simd.exp2, _find_vector_type)
def _emit_exp2(context: CodegenContext) -> Any:
    # Adding 2 ** 23 leaves the biased exponent in the low bits. A cast is undefined for NaN.
    builder, shift = context.builder, context.splat(INT32(_MANTISSA_BITS))
    offset = context.splat(FLOAT(2.0**_MANTISSA_BITS + _EXPONENT_BIAS))

    def emit_register(exponents: Any) -> Any:
        bits = builder.bitcast(builder.fadd(exponents, offset), INDEX_REGISTER)
        return builder.bitcast(builder.shl(bits, shift), REGISTER)

    return context.map_registers(emit_register, context.values[0])


@define_intrinsic(simd.hash_uniform, VectorType())
def _emit_hash_uniform(context: CodegenContext) -> Any:
    builder, splat = context.builder, context.splat
    lane_indices = ir.VectorType(INT64, LANES)(list(range(LANES)))
    keys = builder.add(splat(context.to_integer(0)), lane_indices)
    bits = builder.mul(keys, splat(INT64(_SPLITMIX_INCREMENT)))
    for shift, multiplier in _SPLITMIX_ROUNDS:
        bits = builder.xor(bits, builder.lshr(bits, splat(INT64(shift))))
        bits = builder.mul(bits, splat(INT64(multiplier)))
    precision = _MANTISSA_BITS + 1
    high_bits = builder.trunc(builder.lshr(bits, splat(INT64(64 - precision))), INDEX_REGISTER)
    return builder.fmul(builder.sitofp(high_bits, REGISTER), splat(FLOAT(2.0**-precision)))


@define_intrinsic(simd.reduce_sum, types.float32)
def _emit_reduce_sum(context: CodegenContext) -> Any:
    name = f"llvm.vector.reduce.fadd.v{LANES}f32"
    return context.call_external(name, FLOAT, FLOAT(-0.0), context.values[0], flags=("reassoc",))


@define_intrinsic(simd.reduce_max, types.float32)
def _emit_reduce_max(context: CodegenContext) -> Any:
    # A butterfly reduction: llvm.vector.reduce.fmax takes three times as long, to skip NaN.
    builder, register = context.builder, context.values[0]
    for level in range(LANES.bit_length() - 1):
        mask = INDEX_REGISTER([lane ^ (1 << level) for lane in range(LANES)])
        swapped = builder.shuffle_vector(register, register, mask)
        register = builder.select(builder.fcmp_ordered("<", register, swapped), swapped, register)
    return builder.extract_element(register, INT32(0))


@define_intrinsic(simd.get_nonzero_mask, types.int64)
def _emit_nonzero_mask(context: CodegenContext) -> Any:
    is_nonzero = context.builder.fcmp_unordered("!=", context.values[0], REGISTER(None))
    return context.builder.zext(context.builder.bitcast(is_nonzero, ir.IntType(LANES)), INT64)


@define_intrinsic(simd.push_nonzero_bits, VectorType())
def _emit_push_nonzero_bits(context: CodegenContext) -> Any:
    builder, (bits, register) = context.builder, context.values
    is_nonzero = builder.fcmp_unordered("!=", register, REGISTER(None))
    shifted = builder.shl(builder.bitcast(bits, INDEX_REGISTER), context.splat(INT32(1)))
    return builder.bitcast(builder.add(shifted, builder.zext(is_nonzero, INDEX_REGISTER)), REGISTER)


@define_intrinsic(simd.get_lane_bits, types.int64)
def _emit_lane_bits(context: CodegenContext) -> Any:
    bits = context.builder.bitcast(context.values[0], INDEX_REGISTER)
    return context.builder.zext(context.builder.extract_element(bits, context.to_integer(1)), INT64)


@define_intrinsic(simd.count_trailing_zeros, types.int64)
def _emit_count_trailing_zeros(context: CodegenContext) -> Any:
    return context.builder.cttz(context.to_integer(0), cgutils.true_bit)


@define_intrinsic(simd.popcount, types.int64)
def _emit_popcount(context: CodegenContext) -> Any:
    return context.builder.ctpop(context.to_integer(0))


# Register tiling


def _emit_row_offset(context: CodegenContext, row: Any) -> Any:
    if isinstance(context.types[0], types.Array):
        return context.builder.load(context.get_pointer(1, [row]))
    return context.builder.mul(context.to_integer(0), row)


@define_intrinsic(simd.get_offset, types.int64)
def _emit_offset(context: CodegenContext) -> Any:
    return _emit_row_offset(context, context.to_integer(1))


@define_intrinsic(
    simd.get_tile_height,
    lambda zero_vector: types.literal(
        max(REGISTER_COUNT // 4, _MIN_ACCUMULATORS // zero_vector.register_count)
    ),
)
def _emit_tile_height(context: CodegenContext) -> Any:
    return INT64(context.return_type.literal_value)


@define_intrinsic(
    simd.get_tile_offsets,
    lambda layout, first, last, count: types.UniTuple(types.int64, count.literal_value),
    has_literals=True,
)
def _emit_tile_offsets(context: CodegenContext) -> Any:
    builder, last_row, offsets = context.builder, context.to_integer(2), []
    for tile_row in range(context.return_type.count):
        row = builder.add(context.to_integer(1), INT64(tile_row))
        row = builder.select(builder.icmp_signed("<", row, last_row), row, last_row)
        offsets.append(_emit_row_offset(context, row))
    return cgutils.pack_array(builder, offsets)


@define_intrinsic(simd.broadcast_tile, lambda vector, offsets: types.UniTuple(vector, len(offsets)))
def _emit_broadcast_tile(context: CodegenContext) -> Any:
    return cgutils.pack_array(context.builder, [context.values[0]] * context.return_type.count)


@define_intrinsic(simd.add_outer_product, lambda tile, *_: tile)
def _emit_outer_product(context: CodegenContext) -> Any:
    builder, (tile, _, offsets, index, vector) = context.builder, context.values
    data = context.get_array_field(1, "data")
    for row in range(context.return_type.count):
        offset = builder.extract_value(offsets, row)
        if IS_BOUNDS_CHECKED:
            context.check_bounds(builder.add(offset, index), context.get_flat_size(1))
        scalar = builder.load(builder.gep(builder.gep(data, [offset]), [index]))
        factor = context.join_registers([context.splat(scalar)] * context.types[4].register_count)
        product = context.emit_binary("fmul", factor, vector)
        total = context.emit_binary("fadd", builder.extract_value(tile, row), product)
        tile = builder.insert_value(tile, total, row)
    return tile


def _emit_ceiling_division(builder: Any, dividend: Any, divisor: Any) -> Any:
    return builder.udiv(builder.add(dividend, builder.sub(divisor, INT64(1))), divisor)


def _emit_width_dispatch(context: CodegenContext, register_count: Any, column: Any) -> None:
    """Call the specialization of `map_column_blocks`' function for `register_count` registers."""
    target, builder = context.target, context.builder
    _, max_registers, function, *argument_types = context.types
    exit_block = builder.append_basic_block()
    switch = builder.switch(register_count, exit_block)
    for width in range(1, max_registers.literal_value + 1):
        case_block = builder.append_basic_block()
        switch.add_case(INT64(width), case_block)
        builder.position_at_end(case_block)
        call_types = *map(types.unliteral, argument_types), types.int64, VectorType(width)
        signature = target.typing_context.resolve_function_type(function, call_types, {})
        values = [*context.values[3:], column, target.get_constant_null(VectorType(width))]
        target.get_function(function, signature)(builder, values)
        builder.branch(exit_block)
    builder.position_at_end(exit_block)


@define_intrinsic(simd.map_column_blocks, types.none, has_literals=True)
def _emit_map_column_blocks(context: CodegenContext) -> None:
    builder, max_registers = context.builder, INT64(context.types[1].literal_value)
    register_count = _emit_ceiling_division(builder, context.to_integer(0), INT64(LANES))
    block_count = _emit_ceiling_division(builder, register_count, max_registers)
    start_pointer = cgutils.alloca_once_value(builder, INT64(0))
    with cgutils.for_range(builder, block_count) as loop:
        start = builder.load(start_pointer)
        remaining = builder.sub(register_count, start), builder.sub(block_count, loop.index)
        width = _emit_ceiling_division(builder, *remaining)
        builder.store(builder.add(start, width), start_pointer)
        _emit_width_dispatch(context, width, builder.mul(start, INT64(LANES)))


# Threads


@define_intrinsic(simd.atomic_load, types.int64)
def _emit_atomic_load(context: CodegenContext) -> Any:
    return context.builder.load_atomic(context.get_pointer(), "acquire", 8)


def _emit_atomic_update(operation: str, context: CodegenContext) -> Any:
    pointer, operand = context.get_pointer(), context.to_integer(2)
    return context.builder.atomic_rmw(operation, pointer, operand, "acq_rel")


define_intrinsic(simd.atomic_add, types.int64)(partial(_emit_atomic_update, "add"))
define_intrinsic(simd.atomic_max, types.int64)(partial(_emit_atomic_update, "max"))


@define_intrinsic(simd.yield_thread, types.none)
def _emit_yield_thread(context: CodegenContext) -> None:
    context.call_external("SwitchToThread" if sys.platform == "win32" else "sched_yield", INT32)


@define_intrinsic(simd.run_call, types.none)
def _emit_run_call(context: CodegenContext) -> None:
    builder = context.builder
    frame = builder.inttoptr(builder.load(context.get_pointer()), INT64.as_pointer())
    entry_type = ir.FunctionType(ir.VoidType(), [frame.type, INT64]).as_pointer()
    builder.call(builder.inttoptr(builder.load(frame), entry_type), [frame, context.to_integer(2)])
