"""CPU instructions that Numba's public API does not expose."""

from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

__all__ = [
    "BLOCK_BYTES",
    "VECTOR_BYTES",
    "copy_block",
    "count_set_bits",
    "find_special_string_bytes",
    "prefetch_element",
    "trailing_zeros",
]

VECTOR_BYTES = 32
BLOCK_BYTES = 128

# Arguments of llvm.prefetch.
_READ_ACCESS = 0
_MAX_LOCALITY = 3
_DATA_CACHE = 1


def _define_prefetch_element(typing_context: Any, array: Any, index: Any) -> Any:
    """Define `prefetch_element(array, index)`, which prefetches `array.flat[index]`. Any index is safe."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        hints = map(cgutils.int32_t, (_READ_ACCESS, _MAX_LOCALITY, _DATA_CACHE))
        builder.call(function, [address, *hints])

    return types.void(array, types.int64), generate_code


def _define_find_special_string_bytes(typing_context: Any, data: Any, offset: Any) -> Any:
    """Define `find_special_string_bytes(data, offset)`, a SIMD comparison of VECTOR_BYTES bytes from `offset`.

    Bit i of its result is set if `data[offset + i]` is a quote, a backslash, a control character or not ASCII.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector_type = ir.VectorType(ir.IntType(8), VECTOR_BYTES)
        address = builder.gep(context.make_array(data)(context, builder, arguments[0]).data, [arguments[1]])
        block = builder.load(builder.bitcast(address, vector_type.as_pointer()), align=1)

        def compare_bytes(operator: str, character: str) -> Any:
            return builder.icmp_signed(operator, block, vector_type([ord(character)] * VECTOR_BYTES))

        is_quote = compare_bytes("==", '"')
        is_backslash = compare_bytes("==", "\\")
        is_control_or_non_ascii = compare_bytes("<", " ")  # As a signed number, a non-ASCII byte is negative.
        is_special = builder.or_(builder.or_(is_quote, is_backslash), is_control_or_non_ascii)
        return builder.zext(builder.bitcast(is_special, ir.IntType(VECTOR_BYTES)), ir.IntType(64))

    return types.int64(data, types.int64), generate_code


def _define_count_set_bits(typing_context: Any, number: Any) -> Any:
    """Define `count_set_bits(number)`, the population count of an integer."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return number(number), generate_code


def _define_copy_block(typing_context: Any, output: Any, output_offset: Any, data: Any, offset: Any) -> Any:
    """Define `copy_block(output, output_offset, data, offset)`, which copies BLOCK_BYTES bytes without a branch."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def get_pointer(array_type: Any, array: Any, index: Any) -> Any:
            address = builder.gep(context.make_array(array_type)(context, builder, array).data, [index])
            return builder.bitcast(address, ir.VectorType(ir.IntType(8), BLOCK_BYTES).as_pointer())

        block = builder.load(get_pointer(data, *arguments[2:]), align=1)
        builder.store(block, get_pointer(output, *arguments[:2]), align=1)

    return types.void(output, types.int64, data, types.int64), generate_code


copy_block = intrinsic(_define_copy_block)
count_set_bits = intrinsic(_define_count_set_bits)
prefetch_element = intrinsic(_define_prefetch_element)
find_special_string_bytes = intrinsic(_define_find_special_string_bytes)
