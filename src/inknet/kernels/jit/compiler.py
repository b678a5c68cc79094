"""Translates a kernel to LLVM IR, with Numba's bytecode analysis, type inference and lowering.

`numba.njit` optimizes and emits machine code for every helper function, and again for each of
its callers. This target only collects IR, so that `cache` runs LLVM once per kernel. It supports
what Numba lowers directly (scalars, tuples, `range`, `math`, array indexing and slicing), and
not the functions that Numba implements with `@overload`.
"""

import gc
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from importlib import import_module
from itertools import filterfalse
from types import FunctionType
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba.core import (
    base,
    callconv,
    cgutils,
    codegen,
    compiler,
    funcdesc,
    lowering,
    rewrites,
    ssa,
    targetconfig,
    typed_passes,
    types,
    typing,
)
from numba.core import ir as numba_ir
from numba.core.compiler_lock import global_compiler_lock
from numba.core.typing import mathdecl, templates
from numba.cpython import mathimpl

from inknet.kernels.jit.codegen import (
    FLOAT,
    INT32,
    INT64,
    LOWERING_REGISTRY,
    TYPING_REGISTRY,
    CodegenContext,
)
from inknet.kernels.jit.simd import INLINE_FUNCTIONS, IS_BOUNDS_CHECKED

# Importing these modules registers their declarations and implementations.
_IMPLEMENTATION_MODULES = (
    "inknet.kernels.jit.lowering",
    "numba.core.typing.arraydecl",
    "numba.core.typing.builtins",
    "numba.cpython.builtins",
    "numba.cpython.iterators",
    "numba.cpython.numbers",
    "numba.cpython.rangeobj",
    "numba.cpython.slicing",
    "numba.cpython.tupleobj",
    "numba.np.arrayobj",
)
_OVERLOAD_TEMPLATES = {templates._OverloadFunctionTemplate, templates._OverloadAttributeTemplate}
_SCALAR_TYPES = {"step": types.int64, "int": types.int64, "float": types.float32}


class _IRLibrary(codegen.CodeLibrary):  # type: ignore[misc]
    """The unoptimized IR of one function, and the libraries of the functions that it calls."""

    def __init__(self, owner: Any, name: str) -> None:
        super().__init__(owner, name)
        self.assembly = ""
        self.dependencies: list[_IRLibrary] = []

    def add_ir_module(self, module: Any) -> None:
        self.assembly = cgutils.normalize_ir_text(str(module))

    def add_linking_library(self, library: _IRLibrary) -> None:
        self.dependencies.append(library)

    def iterate_libraries(self) -> Iterator[_IRLibrary]:
        yield self
        for library in dict.fromkeys(self.dependencies):
            yield from library.iterate_libraries()

    def finalize(self) -> None:
        pass

    get_function = get_llvm_str = get_asm_str = None


class _IRCodegen(codegen.Codegen):  # type: ignore[misc]
    _library_class = _IRLibrary

    def __init__(self) -> None:
        codegen.initialize_llvm()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
        self._target_data = machine.target_data
        self._triple, self._data_layout = machine.triple, str(self._target_data)

    def _create_empty_module(self, name: str) -> Any:
        module = ir.Module(cgutils.normalize_ir_text(name))
        module.triple, module.data_layout = self._triple, self._data_layout
        return module

    _add_module = None


def _is_overload(template: type) -> bool:
    return not _OVERLOAD_TEMPLATES.isdisjoint(template.__mro__)  # `issubclass` is slow for ABCs.


def _remove_overloads(registry: Any) -> Any:
    """Copy a typing registry without its `@overload`s, which would set up Numba's CPU target."""
    result = templates.Registry()
    result.functions = list(filterfalse(_is_overload, registry.functions))
    result.attributes = list(filterfalse(_is_overload, registry.attributes))
    result.globals = [
        (value, value_type)
        for value, value_type in registry.globals
        if not any(map(_is_overload, getattr(value_type, "templates", ())))
    ]
    return result


class _KernelTypingContext(typing.BaseContext):  # type: ignore[misc]
    def init(self) -> None:
        builtins = _remove_overloads(templates.builtin_registry)
        for registry in TYPING_REGISTRY, mathdecl.registry, builtins:
            self.install_registry(registry)

    def refresh(self) -> None:
        """Ignore whatever else the process registers with Numba."""

    def resolve_value_type(self, value: Any) -> Any:
        if isinstance(value, FunctionType) and value in INLINE_FUNCTIONS:
            return _declare_inline_function(value)
        return super().resolve_value_type(value)


class _KernelTargetContext(base.BaseContext):  # type: ignore[misc]
    enable_boundscheck = IS_BOUNDS_CHECKED

    def init(self) -> None:
        self._codegen = _IRCodegen()
        self._abi_sizes: dict[Any, int] = {}
        self.error_model = callconv.create_error_model("numpy", self)  # x / 0 does not raise.

    def load_additional_registries(self) -> None:
        for registry in LOWERING_REGISTRY, mathimpl.registry:
            self.install_registry(registry)

    def codegen(self) -> Any:
        return self._codegen

    @property
    def target_data(self) -> Any:
        return self._codegen.target_data

    @cached_property
    def call_conv(self) -> Any:
        return callconv.MinimalCallConv(self)

    def get_abi_sizeof(self, llvm_type: Any) -> int:
        """Memoize: the query takes llvmlite's lock, which the optimizer's thread may hold."""
        if llvm_type not in self._abi_sizes:
            self._abi_sizes[llvm_type] = super().get_abi_sizeof(llvm_type)
        return self._abi_sizes[llvm_type]


@cache
def _get_target() -> Any:
    for module_name in _IMPLEMENTATION_MODULES:
        import_module(module_name)
    target = _KernelTargetContext(_KernelTypingContext(), "cpu")
    target.refresh()
    return target


@cache
def _analyze_bytecode(function: Callable[..., Any]) -> Any:
    """Return Numba's IR of `function`, which all of its specializations share."""
    state = compiler.StateDict(func_ir=compiler.run_frontend(function), typemap=None)
    state.calltypes = None
    rewrites.rewrite_registry.apply("before-inference", state)  # Finds constant tuple indices.
    # SSA form gives each assignment to a variable its own type.
    function_ir = ssa.reconstruct_ssa(state.func_ir)
    function_ir = typed_passes.PreLowerStripPhis()._strip_phi_nodes(function_ir)
    for block in function_ir.blocks.values():
        block.body = [statement for statement in block.body if not _is_undefined(statement)]
    return function_ir


def _is_undefined(statement: Any) -> bool:
    """Return True for the placeholder assigned on a path that leaves a variable undefined."""
    is_assignment = isinstance(statement, numba_ir.Assign)
    return is_assignment and getattr(statement.value, "op", None) == "null"


@cache
def _lower_function(
    function: Callable[..., Any], argument_types: tuple[Any, ...]
) -> tuple[Any, _IRLibrary]:
    """Return the function descriptor and the IR of one specialization of `function`."""
    target, function_ir = _get_target(), _analyze_bytecode(function)
    type_map, return_type, call_types, _ = typed_passes.type_inference_stage(
        target.typing_context, target, function_ir, argument_types, None
    )
    descriptor = funcdesc.PythonFunctionDescriptor.from_specialized_function(
        function_ir, type_map, return_type, call_types, target.mangler, True, False, ()
    )
    library = target.codegen().create_library(function.__qualname__)
    with target.push_code_library(library):
        lowering.Lower(target, library, descriptor, function_ir, metadata={}).lower()
    return descriptor, library


@cache
def _declare_inline_function(function: Callable[..., Any]) -> Any:
    """Return the Numba type of an `@inline` function, and register how to call it."""
    python_signature = inspect.signature(function)

    class InlineTemplate(templates.AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            bound = python_signature.bind(*arguments, **keywords).arguments
            argument_types = tuple(
                bound[name] if name in bound else numba.typeof(parameter.default)
                for name, parameter in python_signature.parameters.items()
            )
            descriptor, _ = _lower_function(function, argument_types)
            signature = templates.signature(descriptor.restype, *argument_types)
            return signature.replace(pysig=python_signature)

    def lower_call(target: Any, builder: Any, signature: Any, values: Any) -> Any:
        descriptor, library = _lower_function(function, signature.args)
        target.add_linking_libs([library])
        return target.call_internal(builder, descriptor, signature, values)

    _get_target().insert_func_defn([(lower_call, function, (types.VarArg(types.Any),))])
    return types.Function(InlineTemplate)


def _to_numba_type(type_code: str) -> Any:
    """Convert "step", "int", "float", or an array's dtype character and rank, such as "f2"."""
    if type_code in _SCALAR_TYPES:
        return _SCALAR_TYPES[type_code]
    rank = int(type_code[1:])
    return types.Array(numba.from_dtype(np.dtype(type_code[0])), rank, "C" if rank == 1 else "A")


def _unpack_frame(context: CodegenContext, type_codes: tuple[str, ...]) -> Iterator[Any]:
    """Yield the arguments from the frame of a `runtime.KernelCall`."""
    builder, (frame, step), offset = context.builder, context.values, 1
    for type_code in type_codes:
        if type_code == "step":
            yield step
            continue
        words, numba_type = builder.gep(frame, [INT64(offset)]), _to_numba_type(type_code)
        if type_code == "int":
            yield builder.load(words)
        elif type_code == "float":
            yield builder.bitcast(builder.trunc(builder.load(words), INT32), FLOAT)
        else:
            yield context.unpack_array(numba_type, words)
        offset += 1 if type_code in _SCALAR_TYPES else 2 * numba_type.ndim


def _build_entry(descriptor: Any, type_codes: tuple[str, ...], entry_name: str) -> str:
    """Return the IR of the C function `void entry_name(int64 *frame, int64 step)`."""
    target = _get_target()
    module = target.codegen()._create_empty_module(entry_name)
    entry_type = ir.FunctionType(ir.VoidType(), [INT64.as_pointer(), INT64])
    entry = ir.Function(module, entry_type, entry_name)
    builder = ir.IRBuilder(entry.append_basic_block())
    signature = templates.signature(descriptor.restype, *descriptor.argtypes)
    context = CodegenContext(target, builder, signature, entry.args)
    arguments = list(_unpack_frame(context, type_codes))
    status, _ = target.call_internal_no_propagate(builder, descriptor, signature, arguments)
    if IS_BOUNDS_CHECKED:
        with cgutils.if_unlikely(builder, status.is_error):
            cgutils.printf(builder, f"Index out of bounds in kernel {descriptor.qualname}\n")
            context.call_external("fflush", INT32, cgutils.voidptr_t(None))
            context.call_external("abort", ir.VoidType())
    builder.ret_void()
    return str(module)


@contextmanager
def _pause_garbage_collector() -> Iterator[None]:
    """Avoid repeated scans of the many objects that lowering allocates."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def translate_kernel(
    function: Callable[..., None], type_codes: tuple[str, ...], entry_name: str
) -> list[str]:
    """Translate one specialization of a kernel to LLVM IR.

    Parameters
    ----------
    function : the undecorated kernel. It must not raise exceptions.
    type_codes : the code of each argument's type; see `_to_numba_type`.
    entry_name : the symbol of the entry point.

    Returns
    -------
    The assembly of the modules to link: the entry point first, and each callee after a caller.
    """
    flags = compiler.Flags()
    with global_compiler_lock, _pause_garbage_collector(), targetconfig.ConfigStack().enter(flags):
        descriptor, library = _lower_function(function, tuple(map(_to_numba_type, type_codes)))
        libraries = dict.fromkeys(library.iterate_libraries())
        entry = _build_entry(descriptor, type_codes, entry_name)
    return [entry, *(library.assembly for library in libraries)]
