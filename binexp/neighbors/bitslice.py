"""Bit-sliced integer arithmetic on 512 codes at once.

A bit plane holds one bit of each code, in a row of eight 64-bit words. An integer for each code is
a stack of planes, one per binary digit, with the least significant first. The arithmetic needs only
bitwise logic, so it is fast with or without a popcount instruction. No function checks bounds.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from binexp.codes.simd import emit_broadcast, has_avx512
from binexp.core.jit import compile_kernel

PLANE_WORD_COUNT = 8
PLANE_BIT_COUNT = 64 * PLANE_WORD_COUNT
# One carry-save adder tree adds `TREE_PLANE_COUNT` planes to the `TREE_DIGIT_COUNT` lowest digits.
TREE_DIGIT_COUNT = 4
TREE_PLANE_COUNT = 1 << TREE_DIGIT_COUNT

_WORD_TYPE = ir.IntType(64)
_PLANE_TYPE = ir.VectorType(_WORD_TYPE, PLANE_WORD_COUNT)
# Truth tables of three inputs, as the immediate operand of AVX-512's `vpternlogq`.
_PARITY_TABLE = 0x96
_MAJORITY_TABLE = 0xE8


class _Emitter:
    """Emits the LLVM instructions of one intrinsic.

    `args` holds the intrinsic's arguments, with each array replaced by its data pointer.
    """

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any) -> None:
        self.builder = builder
        self.has_ternary_logic = has_avx512(context)
        self.args = []
        for numba_type, value in zip(signature.args, args, strict=True):
            if isinstance(numba_type, types.Array):
                value = context.make_array(numba_type)(context, builder, value).data
            self.args.append(value)

    def get_plane_pointer(self, words: Any, index: Any = 0) -> Any:
        """Return a pointer to plane `index`, an int or an LLVM value, counted from `words`."""
        first_plane = self.builder.bitcast(words, _PLANE_TYPE.as_pointer())
        if isinstance(index, int):
            index = _WORD_TYPE(index)
        return self.builder.gep(first_plane, [index])

    def load_plane(self, words: Any, index: Any = 0) -> Any:
        return self.builder.load(self.get_plane_pointer(words, index))

    def store_plane(self, plane: Any, words: Any, index: Any = 0) -> None:
        self.builder.store(plane, self.get_plane_pointer(words, index))

    def allocate_variable(self, initial_value: Any) -> Any:
        return cgutils.alloca_once_value(self.builder, initial_value)

    def emit_full_adder(self, a: Any, b: Any, c: Any) -> tuple[Any, Any]:
        """Return the sum bits and the carry bits of the planes `a + b + c`."""
        builder = self.builder
        if self.has_ternary_logic:  # LLVM alone would select four instructions instead of two.
            table_type = ir.IntType(32)
            function_type = ir.FunctionType(_PLANE_TYPE, [_PLANE_TYPE] * 3 + [table_type])
            name = "llvm.x86.avx512.pternlog.q.512"
            ternary_logic = cgutils.get_or_insert_function(builder.module, function_type, name)
            sum_bits = builder.call(ternary_logic, [a, b, c, table_type(_PARITY_TABLE)])
            carry_bits = builder.call(ternary_logic, [a, b, c, table_type(_MAJORITY_TABLE)])
            return sum_bits, carry_bits
        parity = builder.xor(b, c)
        return builder.xor(a, parity), builder.or_(builder.and_(b, c), builder.and_(a, parity))

    def emit_adder_tree(self, digits: list[Any], planes: list[Any]) -> Any:
        """Add `2 ** len(digits)` planes to the variables `digits`, and return the carry plane.

        This is the carry-save adder tree of the Harley-Seal popcount.
        """
        for digit in digits:
            carries = []
            for pair in zip(planes[::2], planes[1::2], strict=True):
                sum_bits, carry_bits = self.emit_full_adder(self.builder.load(digit), *pair)
                self.builder.store(sum_bits, digit)
                carries.append(carry_bits)
            planes = carries
        return planes[0]

    @contextmanager
    def emit_loop(self, start: Any, stop: Any, step: int = 1) -> Iterator[Any]:
        """Emit a loop around the body of the `with` statement, and yield its index.

        Unrolling is disabled, because it would take seconds to compile and gain no speed.
        """
        with cgutils.for_range_slice(self.builder, start, stop, _WORD_TYPE(step)) as (index, _):
            yield index
            last_block = self.builder.block
        module = self.builder.module
        metadata = ir.MDValue(module, [], str(len(module.metadata)))
        metadata.operands = (metadata, module.add_metadata(["llvm.loop.unroll.disable"]))
        last_block.terminator.set_metadata("llvm.loop", metadata)


@intrinsic
def add_planes(
    typing_context: Any,
    base: Any,
    planes: Any,
    offsets: Any,
    span: Any,
    total: Any,
    digit_count: Any,
) -> Any:
    """Set `total` to `base` plus the `planes` at the word offsets `offsets[span[0] : span[1]]`.

    `base` and `total` are integers of `digit_count` planes. The number of added planes must be a
    positive multiple of `TREE_PLANE_COUNT`.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emitter = _Emitter(context, builder, signature, args)
        base, planes, offsets, span, total, digit_count = emitter.args
        # The low digits stay in registers. The high digits are read from `base` in the first
        # iteration, and from `total` afterward.
        low_digits = [
            emitter.allocate_variable(emitter.load_plane(base, digit))
            for digit in range(TREE_DIGIT_COUNT)
        ]
        high_digit_source = emitter.allocate_variable(base)
        start, stop = cgutils.unpack_tuple(builder, span)
        with emitter.emit_loop(start, stop, TREE_PLANE_COUNT) as tree_start:
            tree_offsets = builder.gep(offsets, [tree_start])
            addends = []
            for i in range(TREE_PLANE_COUNT):
                offset = builder.load(builder.gep(tree_offsets, [_WORD_TYPE(i)]))
                addends.append(emitter.load_plane(builder.gep(planes, [offset])))
            carry = emitter.allocate_variable(emitter.emit_adder_tree(low_digits, addends))
            with emitter.emit_loop(_WORD_TYPE(TREE_DIGIT_COUNT), digit_count) as high_digit:
                digit_bits = emitter.load_plane(builder.load(high_digit_source), high_digit)
                carry_bits = builder.load(carry)
                emitter.store_plane(builder.xor(digit_bits, carry_bits), total, high_digit)
                builder.store(builder.and_(digit_bits, carry_bits), carry)
            builder.store(total, high_digit_source)
        for digit, variable in enumerate(low_digits):
            emitter.store_plane(builder.load(variable), total, digit)

    return types.void(base, planes, offsets, span, total, types.intp), emit_ir


@intrinsic
def compare_greater_equal(
    typing_context: Any, integers: Any, digit_count: Any, threshold: Any, output: Any
) -> Any:
    """Set the plane `output` to `integers >= threshold`, and return a mask of its nonzero words."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emitter = _Emitter(context, builder, signature, args)
        integers, digit_count, threshold, output = emitter.args
        # The result is the final carry of `integers + ~threshold + 1`.
        carry = emitter.allocate_variable(_PLANE_TYPE([-1] * PLANE_WORD_COUNT))
        with emitter.emit_loop(_WORD_TYPE(0), digit_count) as digit:
            threshold_bit = builder.and_(builder.lshr(threshold, digit), _WORD_TYPE(1))
            inverted_word = builder.sub(threshold_bit, _WORD_TYPE(1))
            digit_bits = emitter.load_plane(integers, digit)
            inverted_bits = emit_broadcast(builder, inverted_word, _PLANE_TYPE)
            _, carry_bits = emitter.emit_full_adder(builder.load(carry), digit_bits, inverted_bits)
            builder.store(carry_bits, carry)
        emitter.store_plane(builder.load(carry), output)
        is_nonzero = builder.icmp_unsigned("!=", builder.load(carry), _PLANE_TYPE(None))
        return builder.zext(builder.bitcast(is_nonzero, ir.IntType(PLANE_WORD_COUNT)), _WORD_TYPE)

    return types.int64(integers, types.intp, types.int64, output), emit_ir


@intrinsic
def _swap_bits(typing_context: Any, planes: Any, index: Any, shift: Any, mask: Any) -> Any:
    """Swap the bits of `planes[index] >> shift` and `planes[index + shift]` that are in `mask`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emitter = _Emitter(context, builder, signature, args)
        planes, index, shift, mask = emitter.args
        low_pointer = emitter.get_plane_pointer(planes, index)
        high_pointer = emitter.get_plane_pointer(planes, builder.add(index, shift))
        low_plane = builder.load(low_pointer)
        high_plane = builder.load(high_pointer)
        shifts = emit_broadcast(builder, shift, _PLANE_TYPE)
        masks = emit_broadcast(builder, mask, _PLANE_TYPE)
        difference = builder.and_(builder.xor(builder.lshr(low_plane, shifts), high_plane), masks)
        builder.store(builder.xor(low_plane, builder.shl(difference, shifts)), low_pointer)
        builder.store(builder.xor(high_plane, difference), high_pointer)

    return types.void(planes, types.intp, types.int64, types.int64), emit_ir


@compile_kernel()
def transpose_codes(codes: np.ndarray, planes: np.ndarray) -> None:
    """Write bit j of `codes[64 * w + i]` to bit i of `planes[j, w]`, for up to 512 codes."""
    for word in range(codes.shape[1]):
        for row in range(len(codes)):
            planes[64 * word + (row & 63), row >> 6] = codes[row, word]
        # Transpose each 64 x 64 bit matrix by swapping blocks of size 32, 16, ..., 1.
        shift = 32
        mask = 0xFFFF_FFFF
        while shift:
            for pair in range(32):
                _swap_bits(planes, 64 * word + pair + (pair & -shift), shift, mask)
            shift >>= 1
            mask ^= mask << shift


def allocate_planes(plane_count: int) -> np.ndarray:
    """Return zeros of shape (plane_count, PLANE_WORD_COUNT).

    Each plane is aligned to a 64-byte cache line, as the intrinsics require.
    """
    words = np.zeros((plane_count + 1) * PLANE_WORD_COUNT, np.int64)
    start = -(words.ctypes.data // 8) % PLANE_WORD_COUNT
    stop = start + plane_count * PLANE_WORD_COUNT
    return words[start:stop].reshape(plane_count, PLANE_WORD_COUNT)
