"""Numba's Vector type, and the helpers with which `lowering` defines intrinsics."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils, imputils, types
from numba.core.typing import templates
from numba.extending import models, register_model

from inknet.kernels.jit.simd import IS_BOUNDS_CHECKED, LANES

FLOAT, BYTE, INT32, INT64 = ir.FloatType(), ir.IntType(8), ir.IntType(32), ir.IntType(64)
REGISTER = ir.VectorType(FLOAT, LANES)
INDEX_REGISTER = ir.VectorType(INT32, LANES)

# Private registries leave Numba unchanged for the rest of the process.
TYPING_REGISTRY = templates.Registry()
LOWERING_REGISTRY = imputils.Registry("inknet")

# Allow fused multiply-add only: other fast-math flags would drop the NaN that signals divergence.
_FAST_MATH_FLAGS = ("contract",)


class VectorType(types.Type):  # type: ignore[misc]
    """The Numba type of a `simd.Vector`."""

    def __init__(self, register_count: int = 1) -> None:
        self.register_count = register_count
        super().__init__(f"Vector{register_count}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        # An array of registers: a long LLVM vector compiles badly unless its length is 2 ** n.
        count = vector_type.register_count
        llvm_type = REGISTER if count == 1 else ir.ArrayType(REGISTER, count)
        super().__init__(manager, vector_type, llvm_type)


class CodegenContext:
    """One call site of an intrinsic. An `argument` parameter is a position in its call."""

    def __init__(self, target: Any, builder: Any, signature: Any, values: Sequence[Any]) -> None:
        self.target, self.builder, self.values = target, builder, values
        self.types, self.return_type = signature.args, signature.return_type

    def cast(self, argument: int, numba_type: Any) -> Any:
        """Return the argument converted to `numba_type`."""
        value, value_type = self.values[argument], self.types[argument]
        return self.target.cast(self.builder, value, value_type, numba_type)

    def to_integer(self, argument: int) -> Any:
        """Return the argument as an int64."""
        return self.cast(argument, types.int64)

    def to_vector(self, argument: int) -> Any:
        """Return the argument as a vector, broadcasting a scalar to the return type's width."""
        if isinstance(self.types[argument], VectorType):
            return self.values[argument]
        register = self.splat(self.cast(argument, types.float32))
        return self.join_registers([register] * self.return_type.register_count)

    def splat(self, scalar: Any) -> Any:
        """Return a register with `scalar` in every lane."""
        zero_register = ir.VectorType(scalar.type, LANES)(None)
        first_lane = self.builder.insert_element(zero_register, scalar, INT32(0))
        return self.builder.shuffle_vector(first_lane, zero_register, INDEX_REGISTER(None))

    def split_registers(self, vector: Any) -> Any:
        """Return the list of registers of `vector`."""
        return [vector] if vector.type == REGISTER else cgutils.unpack_tuple(self.builder, vector)

    def join_registers(self, registers: Sequence[Any]) -> Any:
        """Return the vector that consists of `registers`."""
        return registers[0] if len(registers) == 1 else cgutils.pack_array(self.builder, registers)

    def map_registers(self, emit: Callable[..., Any], *vectors: Any) -> Any:
        """Return the vector of `emit` applied to the corresponding registers of `vectors`."""
        return self.join_registers(
            list(map(emit, *map(self.split_registers, vectors), strict=True))
        )

    def emit_binary(self, instruction: str, left: Any, right: Any) -> Any:
        """Apply a floating-point instruction, such as "fadd", to two vectors of equal width."""
        emit = partial(getattr(self.builder, instruction), flags=_FAST_MATH_FLAGS)
        return self.map_registers(emit, left, right)

    def call_external(
        self, name: str, return_type: Any, *values: Any, flags: tuple[str, ...] = ()
    ) -> Any:
        """Call an LLVM intrinsic or a function of the C library."""
        function_type = ir.FunctionType(return_type, [value.type for value in values])
        function = cgutils.get_or_insert_function(self.builder.module, function_type, name)
        return self.builder.call(function, values, fastmath=flags)

    def get_array_field(self, argument: int, field: str) -> Any:
        """Return "data", "shape", "strides" or "nitems" of an array argument."""
        model = self.target.data_model_manager[self.types[argument]]
        return model.get(self.builder, self.values[argument], field)

    def get_flat_size(self, argument: int) -> Any:
        """Return the number of elements that an array argument spans, row padding included."""
        length, stride = (
            self.builder.extract_value(self.get_array_field(argument, field), 0)
            for field in ("shape", "strides")
        )
        item_size = INT64(self.types[argument].dtype.bitwidth // 8)
        return self.builder.udiv(self.builder.mul(length, stride), item_size)

    def check_bounds(self, index: Any, size: Any) -> None:
        """Emit a check that `0 <= index < size`."""
        with cgutils.if_unlikely(self.builder, self.builder.icmp_unsigned(">=", index, size)):
            self.target.call_conv.return_user_exc(self.builder, IndexError)

    def get_pointer(self, length: int = 1, index: Any = None, argument: int = 0) -> Any:
        """Return a pointer to `length` elements of an array argument.

        `index` is a list with one int64 per axis; it defaults to argument 1.
        """
        builder = self.builder
        if index is None and isinstance(self.types[1], types.BaseTuple):
            index = cgutils.unpack_tuple(builder, self.values[1])
        *outer_indices, last_index = index or [self.to_integer(1)]
        if IS_BOUNDS_CHECKED:
            self._check_access(argument, outer_indices, last_index, length)
        pointer = self.get_array_field(argument, "data")
        for axis, outer_index in enumerate(outer_indices):
            stride = builder.extract_value(self.get_array_field(argument, "strides"), axis)
            byte_pointer = builder.bitcast(pointer, BYTE.as_pointer())
            byte_pointer = builder.gep(byte_pointer, [builder.mul(outer_index, stride)])
            pointer = builder.bitcast(byte_pointer, pointer.type)
        return builder.gep(pointer, [last_index])

    def _check_access(
        self, argument: int, outer_indices: Sequence[Any], last_index: Any, length: int
    ) -> None:
        builder = self.builder
        shape = cgutils.unpack_tuple(builder, self.get_array_field(argument, "shape"))
        padded = [builder.and_(builder.add(n, INT64(LANES - 1)), INT64(-LANES)) for n in shape]
        for outer_index, size in zip(outer_indices, padded, strict=False):
            self.check_bounds(outer_index, size)
        for index in last_index, builder.add(last_index, INT64(length - 1)):
            self.check_bounds(index, padded[-1] if length > 1 else shape[-1])

    def get_register_pointers(self, count: int = 1, index: Any = None, argument: int = 0) -> Any:
        """Return pointers to `count` consecutive registers; see `get_pointer`."""
        pointer = self.get_pointer(count * LANES, index, argument)
        register_type = ir.VectorType(pointer.type.pointee, LANES)
        first = self.builder.bitcast(pointer, register_type.as_pointer())
        return [first, *(self.builder.gep(first, [INT64(offset)]) for offset in range(1, count))]

    def make_lane_mask(self, argument: int) -> Any:
        """Return a mask of the lanes whose index is less than the integer argument."""
        count = self.splat(self.builder.trunc(self.to_integer(argument), INT32))
        return self.builder.icmp_signed("<", INDEX_REGISTER(list(range(LANES))), count)

    def to_float32(self, register: Any) -> Any:
        """Convert a register of unsigned integers, float32 or float64 to float32."""
        if isinstance(register.type.element, ir.IntType):
            return self.builder.uitofp(register, REGISTER)
        return register if register.type == REGISTER else self.builder.fptrunc(register, REGISTER)

    def make_array(self, array_type: Any, data: Any, shape: list[Any], strides: list[Any]) -> Any:
        """Return a view of memory at pointer `data`. `strides` omits the contiguous last axis."""
        array = self.target.make_array(array_type)(self.target, self.builder)
        item_size = INT64(array_type.dtype.bitwidth // 8)
        self.target.populate_array(
            array,
            data=self.builder.bitcast(data, array.data.type),
            shape=shape,
            strides=[*strides, item_size],
            itemsize=item_size,
            meminfo=None,
        )
        return array._getvalue()

    def unpack_array(self, array_type: Any, words: Any) -> Any:
        """Return the array that `runtime._pack_array` stored at the int64 pointer `words`."""
        address, *sizes = (
            self.builder.load(self.builder.gep(words, [INT64(offset)]))
            for offset in range(2 * array_type.ndim)
        )
        data = self.builder.inttoptr(address, BYTE.as_pointer())
        return self.make_array(array_type, data, sizes[: array_type.ndim], sizes[array_type.ndim :])


type Emitter = Callable[[CodegenContext], Any]


def define_intrinsic(
    function: Any, return_type: Any, *argument_classes: Any, has_literals: bool = False
) -> Callable[[Emitter], Emitter]:
    """Return a decorator that registers an emitter as the implementation of `function`.

    Parameters
    ----------
    function : a declaration in `simd`, a builtin or an operator.
    return_type : a Numba type, or a function from the argument types to one.
    argument_classes : the Numba type classes that this definition accepts (default: any).
    has_literals : whether constant integer arguments keep their value in their type.
    """

    def register_emitter(emit: Emitter) -> Emitter:
        class IntrinsicTemplate(templates.AbstractTemplate):  # type: ignore[misc]
            key = function
            prefer_literal = has_literals

            def generic(self, arguments: Any, keywords: Any) -> Any:
                if keywords or not all(map(isinstance, arguments, argument_classes, strict=False)):
                    return None
                is_fixed = isinstance(return_type, types.Type)
                result = return_type if is_fixed else return_type(*arguments)
                return templates.signature(result, *arguments)

        def lower_call(target: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = emit(CodegenContext(target, builder, signature, values))
            return target.get_dummy_value() if return_type is types.none else value

        TYPING_REGISTRY.register_global(function, types.Function(IntrinsicTemplate))
        accepted = argument_classes or [types.VarArg(types.Any)]
        LOWERING_REGISTRY.lower(function, *accepted)(lower_call)
        return emit

    return register_emitter
