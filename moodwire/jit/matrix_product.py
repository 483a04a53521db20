"""A 16-bit integer matrix product. Its vector code becomes one multiply-add instruction for 16 products."""

from typing import Any

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

# One tile's sums stay in eight vector registers, and each weight that is loaded serves ROW_COUNT products.
ROW_COUNT, TILE_WIDTH = 4, 16
_VECTOR_LENGTH = 8

_INT32 = ir.IntType(32)
_SUMS = ir.VectorType(_INT32, _VECTOR_LENGTH)
_FACTORS = ir.VectorType(ir.IntType(16), 2 * _VECTOR_LENGTH)
_PRODUCTS = ir.VectorType(_INT32, 2 * _VECTOR_LENGTH)


def pack_weights(weights: NDArray[np.int16]) -> NDArray[np.int16]:
    """Reorder (..., output_count, input_count) weights to (..., tile_count, input_count / 2, 2 * TILE_WIDTH).

    `output_count` must be a multiple of TILE_WIDTH, and `input_count` even.
    """
    *batch_shape, output_count, input_count = weights.shape
    tiles = weights.reshape(*batch_shape, output_count // TILE_WIDTH, TILE_WIDTH, input_count // 2, 2)
    return np.ascontiguousarray(tiles.swapaxes(-2, -3)).reshape(*tiles.shape[:-3], input_count // 2, 2 * TILE_WIDTH)


def _multiply_pairs(builder: Any, left: Any, right: Any) -> Any:
    """Return left[2i] * right[2i] + left[2i + 1] * right[2i + 1], the pattern that LLVM selects `pmaddwd` for."""
    products = builder.mul(builder.sext(left, _PRODUCTS), builder.sext(right, _PRODUCTS))
    even, odd = (_SUMS(list(range(start, 2 * _VECTOR_LENGTH, 2))) for start in (0, 1))
    return builder.add(
        builder.shuffle_vector(products, products, even), builder.shuffle_vector(products, products, odd)
    )


def _accumulate_products(typing_context: Any, inputs: Any, input_count: Any, weights: Any, sums: Any) -> Any:
    """`accumulate_products(inputs, input_count, weights, sums)` adds `inputs[:, :input_count] @ weights.T` to `sums`.

    All arrays are C-contiguous, and their shapes are not checked.

    Args:
        typing_context: Supplied by numba.
        inputs: int16, (ROW_COUNT, input_count or more).
        input_count: An even number.
        weights: One matrix from `pack_weights`, with at least `input_count` inputs.
        sums: int32, (ROW_COUNT, output_count). The caller's scales must keep them from overflowing.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def get_pointer(position: int, indexes: list[Any], item_type: Any) -> Any:
            array_type = signature.args[position]
            array = context.make_array(array_type)(context, builder, arguments[position])
            indexes = [cgutils.intp_t(index) if isinstance(index, int) else index for index in indexes]
            return builder.bitcast(
                cgutils.get_item_pointer(context, builder, array_type, array, indexes), item_type.as_pointer()
            )

        tile_count = builder.extract_value(context.make_array(weights)(context, builder, arguments[2]).shape, 0)
        pair_count = builder.ashr(arguments[1], cgutils.intp_t(1))
        columns = range(0, TILE_WIDTH, _VECTOR_LENGTH)
        registers = {
            (row, column): cgutils.alloca_once(builder, _SUMS) for row in range(ROW_COUNT) for column in columns
        }
        with cgutils.for_range(builder, tile_count) as tile:
            first_column = builder.mul(tile.index, cgutils.intp_t(TILE_WIDTH))
            outputs = {
                (row, column): get_pointer(3, [row, builder.add(first_column, cgutils.intp_t(column))], _SUMS)
                for row, column in registers
            }
            for key, register in registers.items():
                builder.store(builder.load(outputs[key], align=4), register)
            with cgutils.for_range(builder, pair_count) as pair:
                factors = [
                    builder.load(get_pointer(2, [tile.index, pair.index, 2 * column], _FACTORS), align=2)
                    for column in columns
                ]
                for row in range(ROW_COUNT):
                    two_inputs = builder.load(
                        get_pointer(0, [row, builder.add(pair.index, pair.index)], _INT32), align=2
                    )
                    vector = builder.insert_element(_SUMS(None), two_inputs, _INT32(0))
                    repeated = builder.bitcast(builder.shuffle_vector(vector, vector, _SUMS(None)), _FACTORS)
                    for column, factor in zip(columns, factors, strict=True):
                        register = registers[row, column]
                        builder.store(
                            builder.add(builder.load(register), _multiply_pairs(builder, repeated, factor)), register
                        )
            for key, register in registers.items():
                builder.store(builder.load(register), outputs[key], align=4)

    return types.void(inputs, types.int64, weights, sums), generate


accumulate_products = intrinsic(_accumulate_products)
