"""The machine code of kernels: compiled once, cached on disk, and loaded without Numba.

Numba's own cache needs half a second of imports in every process, misses edits to functions in
other files, and fails where no directory is writable.
"""

import hashlib
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np
import platformdirs

from inknet._utils.files import write_atomically
from inknet.errors import InknetError
from inknet.kernels.jit import simd

type Kernel = Callable[..., None]

_ENTRY_NAME = "entry"
_CHECKSUM_SIZE = hashlib.sha256().digest_size
_KEY_LENGTH = 24  # hexadecimal digits in a file name
_COMPILER_MODULES = "cache", "codegen", "compiler", "lowering", "simd"
_NUMBA_RUNTIME_PREFIXES = "numba_", "NRT_", "Py"

_lock = threading.Lock()
_entry_addresses: dict[tuple[Kernel, tuple[str, ...]], Future[int]] = {}
_engines: list[Any] = []  # These own the loaded code, so they live as long as the process.
_compile_seconds = 0.0


def get_runtime_seconds() -> float:
    """Return `time.perf_counter()` minus the time spent compiling and loading kernels."""
    return time.perf_counter() - _compile_seconds


@contextmanager
def _count_compile_time() -> Iterator[None]:
    """Exclude the block's duration from `get_runtime_seconds`, counting overlaps only once."""
    global _compile_seconds
    runtime_seconds = get_runtime_seconds()
    try:
        yield
    finally:
        _compile_seconds = max(_compile_seconds, time.perf_counter() - runtime_seconds)


def request_kernel(function: Kernel, type_codes: tuple[str, ...]) -> Future[int]:
    """Load a kernel, or start to compile it. Pass the result to `wait_for_address`."""
    key = function, type_codes
    if key not in _entry_addresses:
        with _count_compile_time(), _lock:
            if key not in _entry_addresses:
                _entry_addresses[key] = _load_or_compile(function, type_codes)
    return _entry_addresses[key]


def wait_for_address(request: Future[int]) -> int:
    """Return the address of a requested kernel's entry point."""
    if request.done():
        return request.result()
    with _count_compile_time():
        return request.result()


def get_cache_path(function: Kernel, type_codes: tuple[str, ...]) -> Path:
    """Return the file for a kernel. Its name hashes all that the machine code depends on."""
    description = repr([_hash_toolchain(), type_codes, *_describe_value(function, [])])
    key = hashlib.sha256(description.encode()).hexdigest()[:_KEY_LENGTH]
    name = re.sub(r"[<>]", "", f"{function.__module__}.{function.__qualname__}")
    root = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("inknet")
    return Path(root, "kernels", f"{name}-{key}.o")


@cache
def _hash_toolchain() -> str:
    """Hash the processor, the versions of Python, llvmlite and Numba, and the compiler's source."""
    target = llvm.get_process_triple(), simd.CPU_NAME, simd.CPU_FEATURES, simd.IS_BOUNDS_CHECKED
    versions = sys.version, llvmlite.__version__
    digest = hashlib.sha256(repr([target, simd.LANES, versions]).encode())
    numba_spec = find_spec("numba")  # Importing Numba or importlib.metadata would be slow.
    assert numba_spec and numba_spec.origin
    numba_version_path = Path(numba_spec.origin).with_name("_version.py")
    source_paths = [Path(__file__).with_name(f"{name}.py") for name in _COMPILER_MODULES]
    for path in numba_version_path, *source_paths:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _describe_value(value: object, visited: list[FunctionType]) -> Iterator[object]:
    """Yield a process-independent description of a value and of all that it refers to."""
    if isinstance(value, FunctionType):
        yield from _describe_function(value, visited)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names, value.co_varnames, value.co_argcount
        yield from _describe_value(value.co_consts, visited)
    elif isinstance(value, tuple):
        yield len(value)
        for item in value:
            yield from _describe_value(item, visited)
    elif isinstance(value, ModuleType):
        yield value.__name__
    elif isinstance(value, np.ndarray):  # Its repr would abbreviate and round.
        yield value.dtype.str, value.shape, value.tobytes()
    else:
        yield repr(value)


def _describe_function(function: FunctionType, visited: list[FunctionType]) -> Iterator[object]:
    """Describe a function's bytecode, defaults and closure, and the globals that it reads."""
    if function in visited:
        yield visited.index(function)
        return
    visited.append(function)
    names = function.__code__.co_names
    references = [cell.cell_contents for cell in function.__closure__ or ()]
    references += [function.__globals__[name] for name in names if name in function.__globals__]
    for value in references:  # Grows, to follow `package.module.attribute`.
        if isinstance(value, ModuleType):
            attributes = [vars(value)[name] for name in names if name in vars(value)]
            references += [each for each in attributes if not _is_listed_module(each, references)]
    defaults = function.__defaults__, function.__kwdefaults__
    yield function.__qualname__
    yield from _describe_value((function.__code__, defaults, *references), visited)


def _is_listed_module(value: object, values: list[object]) -> bool:
    return isinstance(value, ModuleType) and any(value is each for each in values)


def _load_or_compile(function: Kernel, type_codes: tuple[str, ...]) -> Future[int]:
    path, request = get_cache_path(function, type_codes), Future[int]()
    content = b""
    with suppress(OSError):
        content = path.read_bytes()
    checksum, object_code = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
    if checksum == hashlib.sha256(object_code).digest():
        request.set_result(_load_object_code(object_code))
        return request

    logging.getLogger("inknet.compile").info("Compiling %s", function.__name__)
    from inknet.kernels.jit.compiler import translate_kernel

    modules = translate_kernel(function, type_codes, _ENTRY_NAME)
    # LLVM releases the GIL, so it runs on another core while the caller translates more kernels.
    threading.Thread(target=_finish_compilation, args=(modules, path, request)).start()
    return request


def _finish_compilation(modules: list[str], path: Path, request: Future[int]) -> None:
    try:
        object_code = _emit_object_code(modules)
        # Without a writable directory, the next process compiles again.
        with suppress(InknetError, OSError), write_atomically(path) as file:
            file.write(hashlib.sha256(object_code).digest() + object_code)
        request.set_result(_load_object_code(object_code))
    except Exception as error:
        request.set_exception(error)


def _create_target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=simd.CPU_NAME,
        features=simd.CPU_FEATURES,
        opt=3,
        reloc="static" if simd.IS_X86 else "default",
        jit=True,
    )


def _emit_object_code(modules: list[str]) -> bytes:
    """Link and optimize LLVM assembly, and return it as an object file."""
    with llvm.ffi.lib._lock:  # One kernel at a time, since LLVM's options are global.
        module, *callees = map(llvm.parse_assembly, modules)
        for callee in callees:
            module.link_in(callee)
        for symbol in *module.functions, *module.global_variables:
            if symbol.name != _ENTRY_NAME and not symbol.is_declaration:
                symbol.linkage = "internal"
        module.verify()
        # Kernels are vectorized explicitly. Level 1 runs them as fast as level 3 and compiles
        # three times faster; runtime loop unrolling would double the time for no gain.
        machine = _create_target_machine()
        builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1))
        llvm.set_option("inknet", "-unroll-runtime=0")
        builder.getModulePassManager().run(module, builder)
        llvm.set_option("inknet", "-unroll-runtime=1")
        for function in module.functions:
            if function.name.startswith(_NUMBA_RUNTIME_PREFIXES):
                raise TypeError(f"A kernel must not need Numba's runtime, got {function.name}.")
        return bytes(machine.emit_object(module))


def _load_object_code(object_code: bytes) -> int:
    """Map an object file into this process, and return the address of its entry point."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    _engines.append(engine)
    return int(engine.get_function_address(_ENTRY_NAME))
