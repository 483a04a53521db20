"""Compiles the functions that kernels inline to LLVM IR only.

For each of them, `njit` would also generate wrappers and machine code that never run, once for every literal argument.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from numba import typeof, types
from numba.core import codegen, compiler, imputils
from numba.core.registry import cpu_target
from numba.core.typing import templates


class _IrLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """A library that is only linked into others. It is still optimized: without that, the tokenizer is half as fast."""

    def _finalize_final_module(self) -> None:
        self._finalized = True


@cache
def _compile_to_ir(function: Callable[..., Any], argument_types: tuple[Any, ...]) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.nrt = False
    flags.error_model = "numpy"
    context = cpu_target.target_context
    library = _IrLibrary(context.codegen(), function.__qualname__)
    return compiler.compile_extra(
        cpu_target.typing_context, context, function, argument_types, None, flags, {}, library=library
    )


def register_inline_function(function: Callable[..., Any]) -> None:
    """Make `function` callable from kernels. It is compiled once for each tuple of argument types."""

    def resolve_signature(_template: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        python_signature = inspect.signature(function)
        bound = python_signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        argument_types = tuple(
            types.unliteral(value) if isinstance(value, types.Type) else typeof(value) for value in bound.args
        )
        return _compile_to_ir(function, argument_types).signature.replace(pysig=python_signature)

    def generate_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        compiled = _compile_to_ir(function, signature.args)
        context.add_linking_libs([compiled.library])
        return context.call_internal(builder, compiled.fndesc, signature, arguments)

    template = type(function.__name__, (templates.AbstractTemplate,), {"key": function, "generic": resolve_signature})
    templates.infer_global(function, types.Function(template))
    imputils.lower_builtin(function, types.VarArg(types.Any))(generate_call)
