"""The decorators that compile kernels with Numba, and the disk cache of compiled code.

Numba checks no array bounds, so a kernel must validate every length that comes from input.
"""

import logging
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

import numba
import numpy as np
from numba.core import caching
from numba.core.compiler_lock import global_compiler_lock
from numba.core.environment import Environment
from numba.core.runtime import rtsys
from numba.extending import intrinsic, register_jitable
from numpy.typing import NDArray

from moodwire.jit.inlining import register_inline_function

type ByteArray = NDArray[np.uint8]
type Int64Array = NDArray[np.int64]
type Float64Array = NDArray[np.float64]
type Int16Array = NDArray[np.int16]
type Int32Array = NDArray[np.int32]
type Float32Array = NDArray[np.float32]
type RecordArray = NDArray[np.void]  # Has a structured dtype.

log = logging.getLogger(__name__)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python code calls. It is cached on disk and releases the GIL."""
    dispatcher = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    dispatcher._cache = _KernelCache(function)  # Equivalent to `cache=True`, but the cache may be read-only.
    load_or_compile = dispatcher.compile

    def compile_and_unlock(signature: object) -> object:
        with global_compiler_lock, dispatcher._cache.held_locks:
            return load_or_compile(signature)

    dispatcher.compile = compile_and_unlock
    return cast(Function, dispatcher)


def inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that is inlined into kernels. It must not allocate, as reference counting is disabled."""
    register_inline_function(function)
    return function


def jitable[Function: Callable[..., Any]](function: Function) -> Function:
    """Make a function callable from kernels, which compile it. Python callers run it in the interpreter."""
    return cast(Function, register_jitable(function))


def bypass_type_dispatch[Function: Callable[..., Any]](kernel_function: Function) -> Function:
    """Wrap a kernel to skip Numba's dispatch on argument types, which takes microseconds for nested tuples.

    Every call must pass exactly the argument types of the first call.
    """
    entry_point = None

    def call_kernel(*arguments: Any) -> Any:
        nonlocal entry_point
        entry_point = entry_point or cast(Any, kernel_function).compile(tuple(map(numba.typeof, arguments)))
        return entry_point(*arguments)

    return cast(Function, call_kernel)


def _define_borrow_arrays(typing_context: Any, arrays: Any) -> Any:
    """Define `borrow_arrays(arrays)`, which disables reference counting for the arrays in a nested tuple.

    Its result must not outlive the calling kernel.
    """

    def clear_meminfo(context: Any, builder: Any, value_type: Any, value: Any) -> Any:
        if isinstance(value_type, numba.types.Array):
            array = context.make_array(value_type)(context, builder, value)
            array.meminfo = array.meminfo.type(None)
            return array._getvalue()
        if isinstance(value_type, numba.types.BaseTuple):
            for index, item_type in enumerate(value_type):
                item = clear_meminfo(context, builder, item_type, builder.extract_value(value, index))
                value = builder.insert_value(value, item, index)
        return value

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return clear_meminfo(context, builder, arrays, arguments[0])

    return arrays(arrays), generate_code


borrow_arrays = intrinsic(_define_borrow_arrays)


def needs_compilation(kernel_function: Any) -> bool:
    """Return whether a kernel has no up-to-date cache entry, and its cache directory is writable."""
    kernel_cache = kernel_function._cache
    index_keys = kernel_cache._cache_file._load_index()
    is_cached = any(checksum == compute_code_checksum(kernel_function.py_func) for _, checksum in index_keys)
    return not is_cached and os.access(kernel_cache.cache_path, os.W_OK)


@cache
def compute_code_checksum(function: Callable[..., Any]) -> int:
    """Return a CRC-32 of all code and constants that are compiled into `function`, from any module.

    Numba invalidates a cache entry only when the kernel's source file changes.
    """
    return zlib.crc32(b"".join(_serialize_dependencies(function, set())))


def _serialize_dependencies(value: Any, visited: set[FunctionType]) -> Iterator[bytes]:
    """Yield the bytes of a constant, or a function's bytecode and, recursively, the globals that it references."""
    # Unwrap a dispatcher or an intrinsic.
    value = getattr(value, "py_func", None) or getattr(value, "_defn", value)
    if isinstance(value, FunctionType) and value not in visited:
        visited.add(value)
        for code in _iter_code_objects(value.__code__):
            constants = [constant for constant in code.co_consts if not isinstance(constant, CodeType)]
            yield code.co_code + repr(constants).encode()
            references = [value.__globals__.get(name) for name in code.co_names]
            namespaces = [vars(reference) for reference in references if isinstance(reference, ModuleType)]
            references += [namespace.get(name) for namespace in namespaces for name in code.co_names]
            for reference in references:
                yield from _serialize_dependencies(reference, visited)
    elif isinstance(value, np.ndarray):
        yield value.tobytes()
    elif isinstance(value, tuple):
        for item in value:
            yield from _serialize_dependencies(item, visited)
    elif isinstance(value, int | float | str | bytes | np.generic | np.dtype):
        yield repr(value).encode()


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code objects nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)


class _ReadOnlyInTreeLocator(caching.InTreeCacheLocator):  # type: ignore[misc]
    """Locates the `__pycache__` directory of the source file, even if it is not writable."""

    def ensure_cache_path(self) -> None:
        """Skip the write test, which makes Numba's locators reject a read-only directory."""


class _PrecompiledLocator(_ReadOnlyInTreeLocator):
    """Locates a read-only `__pycache__` directory only if it contains compiled kernels."""

    @classmethod
    def from_function(cls, function: Callable[..., Any], source_path: str) -> _PrecompiledLocator | None:
        locator = cls(function, source_path)
        return locator if any(Path(locator.get_cache_path()).glob("*.nbi")) else None


class _CacheFile(caching.IndexDataCacheFile):  # type: ignore[misc]
    """Treats an unreadable index or data file as a cache miss. The next save replaces it.

    Numba writes without fsync, so a power loss can truncate either file. A corrupt pickle can raise any exception.
    """

    def _load_index(self) -> Any:
        with suppress(Exception):
            return super()._load_index()
        return {}

    def _load_data(self, name: str) -> Any:
        with suppress(Exception):
            return super()._load_data(name)
        return None


class _KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """A function cache that reads an image's precompiled kernels, and tolerates a read-only file system.

    Attributes:
        held_locks: The file lock that a cache miss acquires. The caller releases it after it has compiled and saved.
    """

    class _Implementation(caching.CompileResultCacheImpl):  # type: ignore[misc]
        _locator_classes = (
            caching.UserProvidedCacheLocator,
            caching.InTreeCacheLocator,
            _PrecompiledLocator,
            caching.UserWideCacheLocator,
            _ReadOnlyInTreeLocator,
        )

        def reduce(self, result: object) -> object:
            *fields, environments = super().reduce(result)
            return *fields, tuple(map(_strip_globals, environments))

    _impl_class = _Implementation

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self.held_locks = ExitStack()
        self._cache_file = _CacheFile(self.cache_path, self._impl.filename_base, self._impl.locator.get_source_stamp())

    def _index_key(self, signature: object, codegen: object) -> object:
        return super()._index_key(signature, codegen), compute_code_checksum(self._py_func)

    def load_overload(self, signature: object, context: object) -> object:
        """Load cached code after initializing only Numba's runtime. The base class first imports the compiler.

        Kernels must therefore not hash Python strings or use parallel loops, which need more than the runtime.
        """
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            if (code := self._load_overload(signature, context)) is not None:
                return code
            _log_compilation_notice()
            self._acquire_file_lock()
            return self._load_overload(signature, context)  # The previous holder of the lock may have compiled it.
        return None

    def _acquire_file_lock(self) -> None:
        """Make concurrent processes compile a kernel once. Numba's update of the cache index is not atomic either."""
        from filelock import FileLock  # Imported lazily: it is slow to load.

        with suppress(OSError):  # The cache is read-only.
            self.held_locks.enter_context(FileLock(Path(self.cache_path) / f"{self._impl.filename_base}.lock"))

    def save_overload(self, signature: object, code: object) -> None:
        try:
            super().save_overload(signature, code)
        except OSError as error:
            log.warning("Cannot cache compiled %s (%s); set NUMBA_CACHE_DIR.", self._py_func.__name__, error.strerror)


def _strip_globals(environment: Environment) -> Environment:
    """Copy `environment` without its module's globals. Kernels never read them, and loading Numba's imports SciPy."""
    stripped = Environment(globals())
    stripped.consts[:] = environment.consts
    stripped.env_name = environment.env_name
    return stripped


@cache
def _log_compilation_notice() -> None:
    """Log once, at warning level, which Python prints to stderr even if logging is not configured."""
    log.warning("Compiling Moodwire for this machine. It can take a minute, and later runs reuse the result.")
