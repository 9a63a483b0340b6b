"""numba intrinsics for a SIMD vector of 16 float32 lanes.

numba's auto-vectorizer leaves table lookups scalar. These intrinsics emit LLVM's portable
`<16 x float>` instead: one register with AVX-512, two with AVX2, four with NEON. No operation
combines lanes, so the result in one lane does not depend on the others. No intrinsic checks bounds.

An `@intrinsic` function runs at compile time. It receives numba types, and returns a signature and
an `emit_ir` callback, which receives the LLVM values of the arguments and emits the instructions.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from binexp.utils.arithmetic import ceil_div

LANE_COUNT = 16
VECTOR_IR_TYPE = ir.VectorType(ir.FloatType(), LANE_COUNT)


class LanesType(types.Type):
    """The numba type of a SIMD vector."""

    def __init__(self) -> None:
        super().__init__(name="Lanes")


@register_model(LanesType)
class LanesModel(models.PrimitiveModel):
    """The numba data model that represents a `LanesType` value as a `VECTOR_IR_TYPE`."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, VECTOR_IR_TYPE)


_lanes_type = LanesType()


def round_up(count: int, multiple: int = LANE_COUNT) -> int:
    """Return the smallest multiple of `multiple` that is at least `count`."""
    return ceil_div(count, multiple) * multiple


def has_avx512(context: Any) -> bool:
    """Return whether numba's target CPU, which is also in its cache key, has AVX-512."""
    return "+avx512f" in context.codegen().magic_tuple()[2]


def emit_broadcast(builder: Any, scalar: Any, vector_type: ir.VectorType) -> Any:
    """Emit a vector of `vector_type` that has `scalar` in every lane."""
    vector = builder.insert_element(vector_type(None), scalar, ir.IntType(32)(0))
    zero_indices = ir.VectorType(ir.IntType(32), vector_type.count)(None)
    return builder.shuffle_vector(vector, vector, zero_indices)


def emit_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Emit `a * b + c` on float vectors, fused if the CPU supports it."""
    function_type = ir.FunctionType(VECTOR_IR_TYPE, [VECTOR_IR_TYPE] * 3)
    name = f"llvm.fmuladd.v{LANE_COUNT}f32"
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, [a, b, c])


def _emit_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit a vector pointer to `matrix[row, column]`, from the first three of `args`."""
    matrix = context.make_array(signature.args[0])(context, builder, args[0])
    indices = [context.cast(builder, args[i], signature.args[i], types.intp) for i in (1, 2)]
    pointer = cgutils.get_item_pointer(context, builder, signature.args[0], matrix, indices)
    return builder.bitcast(pointer, VECTOR_IR_TYPE.as_pointer())


@intrinsic
def load_lanes(typing_context: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Return `matrix[row, column : column + 16]` as a vector."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_address(context, builder, signature, args), align=4)

    return _lanes_type(matrix, row, column), emit_ir


@intrinsic
def store_lanes(typing_context: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    """Set `matrix[row, column : column + 16]` to `vector`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[3], _emit_address(context, builder, signature, args), align=4)

    return types.void(matrix, row, column, vector), emit_ir


@intrinsic
def fill_lanes(typing_context: Any, scalar: Any) -> Any:
    """Return a vector that has `scalar`, cast to float32, in every lane."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_broadcast(builder, args[0], VECTOR_IR_TYPE)

    return _lanes_type(types.float32), emit_ir


@intrinsic
def multiply_add(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c`, fused if the CPU supports it."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_multiply_add(builder, *args)

    return _lanes_type(a, b, c), emit_ir


@intrinsic
def compare_greater(typing_context: Any, a: Any, b: Any) -> Any:
    """Return `a > b` as a 16-bit mask, with lane 0 in the least significant bit."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.fcmp_ordered(">", *args), ir.IntType(LANE_COUNT))

    return types.uint16(a, b), emit_ir


@intrinsic
def select_if_less(typing_context: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true if a < b else if_false` in each lane."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *args[:2]), *args[2:])

    return _lanes_type(a, b, if_true, if_false), emit_ir


@intrinsic
def count_trailing_zeros(typing_context: Any, mask: Any) -> Any:
    """Return the index of the lowest set bit of `mask`, which must not be 0."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.int64(types.int64), emit_ir


@intrinsic(prefer_literal=True)
def allocate_stack_vectors(typing_context: Any, vector_count: Any) -> Any:
    """Return a pointer to `vector_count * 16` floats on the stack.

    `vector_count` must be a compile-time constant. Each vector is aligned to a cache line.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        buffer = cgutils.alloca_once(builder, VECTOR_IR_TYPE, size=vector_count.literal_value)
        buffer.align = 4 * LANE_COUNT
        return builder.bitcast(buffer, ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(vector_count), emit_ir


# These two functions overload `+` for vectors.
@type_callable(operator.add)
def _infer_sum_type(context: Any) -> Any:
    return lambda a, b: _lanes_type if a == b == _lanes_type else None


@lower_builtin(operator.add, LanesType, LanesType)
def _emit_sum(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.fadd(*args)
