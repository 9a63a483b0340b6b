"""Compute the packed bits of `x @ normals > thresholds` without storing the product.

The microkernel multiplies a block of 6 rows by a panel of 32 columns, and accumulates in registers.
It sums every dot product in the same order, so a result depends neither on the other rows nor on
the other columns. A BLAS product does not guarantee that.
"""

from itertools import product
from typing import Any

import numpy as np
from numba import carray, prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor
from torch.nn.functional import pad

from binexp.codes.simd import (
    LANE_COUNT,
    VECTOR_IR_TYPE,
    allocate_stack_vectors,
    compare_greater,
    emit_broadcast,
    emit_multiply_add,
    has_avx512,
    load_lanes,
)
from binexp.core.jit import compile_kernel
from binexp.utils.arithmetic import ceil_div

PANEL_COLUMN_COUNT = 2 * LANE_COUNT
BLOCK_ROW_COUNT = 6
BLOCK_VECTOR_COUNT = BLOCK_ROW_COUNT * PANEL_COLUMN_COUNT // LANE_COUNT  # in one block's product
CACHED_ROW_COUNT = 32 * BLOCK_ROW_COUNT  # A chunk of this many rows stays in cache for all panels.


def to_panels(matrix: Tensor) -> np.ndarray:
    """Split the columns of `matrix`, of shape (dimension, column_count), into zero-padded panels.

    The result has the shape (panel_count, dimension, PANEL_COLUMN_COUNT).
    """
    padded = pad(matrix.float(), (0, -matrix.shape[1] % PANEL_COLUMN_COUNT))
    return padded.unflatten(1, (-1, PANEL_COLUMN_COUNT)).transpose(0, 1).contiguous().numpy()


@intrinsic
def multiply_block(typing_context: Any, x: Any, first_row: Any, panel: Any, output: Any) -> Any:
    """Set `output` to `x[first_row : first_row + BLOCK_ROW_COUNT] @ panel`.

    Row indices past the end of `x` repeat its last row. All arrays must be C-contiguous float32.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        x, panel, output = (
            context.make_array(signature.args[i])(context, builder, args[i]) for i in (0, 2, 3)
        )
        first_row = args[1]
        row_count, dimension = cgutils.unpack_tuple(builder, x.shape)
        index_type = row_count.type
        row_pointers = []
        for offset in range(BLOCK_ROW_COUNT):
            row = builder.add(first_row, index_type(offset))
            last_row = builder.sub(row_count, index_type(1))
            row = builder.select(builder.icmp_signed("<", row, last_row), row, last_row)
            row_pointers.append(builder.gep(x.data, [builder.mul(row, dimension)]))

        def emit_address(matrix: Any, row: Any, column: int) -> Any:
            row_start = builder.mul(row, index_type(PANEL_COLUMN_COUNT))
            pointer = builder.gep(matrix.data, [builder.add(row_start, index_type(column))])
            return builder.bitcast(pointer, VECTOR_IR_TYPE.as_pointer())

        # Without AVX-512, the registers hold the sums of only half a panel, so make two passes.
        passes = [(0, LANE_COUNT)] if has_avx512(context) else [(0,), (LANE_COUNT,)]
        for columns in passes:
            accumulators = {
                position: cgutils.alloca_once_value(builder, VECTOR_IR_TYPE(None))
                for position in product(range(BLOCK_ROW_COUNT), columns)
            }
            with cgutils.for_range(builder, dimension) as loop:
                for (offset, column), accumulator in accumulators.items():
                    x_value = builder.load(builder.gep(row_pointers[offset], [loop.index]))
                    panel_vector = builder.load(emit_address(panel, loop.index, column), align=4)
                    x_vector = emit_broadcast(builder, x_value, VECTOR_IR_TYPE)
                    total = builder.load(accumulator)
                    total = emit_multiply_add(builder, x_vector, panel_vector, total)
                    builder.store(total, accumulator)
            for (offset, column), accumulator in accumulators.items():
                total = builder.load(accumulator)
                builder.store(total, emit_address(output, index_type(offset), column), align=4)

    return types.void(x, types.intp, panel, output), emit_ir


def project_and_pack(x: Tensor, normals: Tensor, thresholds: Tensor) -> np.ndarray:
    """Return `x @ normals > thresholds` as packed bits, of shape (row_count, byte_count).

    The shapes of the arguments are (row_count, dimension), (dimension, bit_count) and (bit_count,).
    Hyperplane 0 gives the least significant bit of byte 0.
    """
    dimension, bit_count = normals.shape
    if x.shape[1] != dimension:
        raise ValueError(
            f"the hyperplanes have dimension {dimension}, but the vectors have {x.shape[1]}"
        )
    panels = to_panels(normals)
    threshold_panels = to_panels(thresholds[None])[:, 0]
    bits = np.empty((len(x), 2 * len(panels)), dtype="<u2")
    _project_rows(x.float().contiguous().numpy(), panels, threshold_panels, bits)
    return np.ascontiguousarray(bits.view(np.uint8)[:, : ceil_div(bit_count, 8)])


@compile_kernel(parallel=True)
def _project_rows(
    x: np.ndarray, panels: np.ndarray, thresholds: np.ndarray, bits: np.ndarray
) -> None:
    for chunk in prange((len(x) + CACHED_ROW_COUNT - 1) // CACHED_ROW_COUNT):
        start = chunk * CACHED_ROW_COUNT
        _project_chunk(x[start : start + CACHED_ROW_COUNT], panels, thresholds, bits[start:])


@compile_kernel()
def _project_chunk(
    x: np.ndarray, panels: np.ndarray, thresholds: np.ndarray, bits: np.ndarray
) -> None:
    """Write two 16-bit comparison masks to `bits` for each row of `x` and each panel."""
    sums = carray(allocate_stack_vectors(BLOCK_VECTOR_COUNT), (BLOCK_ROW_COUNT, PANEL_COLUMN_COUNT))
    for panel in range(len(panels)):
        normals = panels[panel]
        left_thresholds = load_lanes(thresholds, panel, 0)
        right_thresholds = load_lanes(thresholds, panel, LANE_COUNT)
        for first_row in range(0, len(x), BLOCK_ROW_COUNT):
            multiply_block(x, first_row, normals, sums)
            for offset in range(min(BLOCK_ROW_COUNT, len(x) - first_row)):
                row = first_row + offset
                left_sums = load_lanes(sums, offset, 0)
                bits[row, 2 * panel] = compare_greater(left_sums, left_thresholds)
                right_sums = load_lanes(sums, offset, LANE_COUNT)
                bits[row, 2 * panel + 1] = compare_greater(right_sums, right_thresholds)
