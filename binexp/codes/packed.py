"""The container for bit-packed codes, and the matrix interface through which heads read them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from binexp.codes.matmul import (
    DeviceBitOperator,
    DeviceOneHotOperator,
    OneHotOperator,
    PackedBitOperator,
)
from binexp.core.device import is_on_cpu, to_device
from binexp.core.memory import concatenate_arrays
from binexp.core.serialization import Artifact

FLOAT_BITS = 32  # As `Codes.cell_bits`, it marks a code that consists of float32 values.


class LinearOperator(Protocol):
    """A matrix X of shape (row_count, column_count) that is accessed only through two products.

    The method names are those of `scipy.sparse.linalg.LinearOperator`. Arguments and results are
    float32 tensors on the device where the operator was created.

    Attributes
    ----------
    column_count : int
        The number of columns of X, including any zero columns of padding.
    """

    column_count: int

    def matmat(self, weights: Tensor) -> Tensor:
        """Return `X @ weights`.

        Parameters
        ----------
        weights : Tensor of shape (column_count, output_count)

        Returns
        -------
        Tensor of shape (row_count, output_count)
        """

    def rmatmat(self, residuals: Tensor) -> Tensor:
        """Return `X.T @ residuals`.

        Parameters
        ----------
        residuals : Tensor of shape (row_count, output_count)

        Returns
        -------
        Tensor of shape (column_count, output_count)
        """


class DenseOperator:
    """The `LinearOperator` of a float tensor `x` of shape (row_count, column_count)."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.column_count = x.shape[1]

    def matmat(self, weights: Tensor) -> Tensor:
        return self.x @ weights

    def rmatmat(self, residuals: Tensor) -> Tensor:
        return self.x.T @ residuals


@dataclass(frozen=True, eq=False)
class Codes(Artifact):
    """The bit-packed codes of a batch of rows.

    The bit order is that of faiss: bit 0 is the least significant bit of byte 0.

    Parameters
    ----------
    packed : ndarray of shape (row_count, byte_count), uint8
        The bits. Padding bits in the last byte are 0.
    bit_count : int
        The number of bits per row, without padding and side values.
    cell_bits : int, default 1
        The size of one field of the code: 1 for independent bits, `FLOAT_BITS` for float32 values,
        and otherwise the number of bits of each centroid id.
    side_values : Tensor of shape (row_count, side_value_count), optional
        float32 values that are stored after the bits of each row.
    """

    packed: np.ndarray
    bit_count: int
    cell_bits: int = 1
    side_values: Tensor | None = None

    @staticmethod
    def from_bits(bits: np.ndarray, cell_bits: int = 1) -> "Codes":
        """Pack an array of bits: the inverse of `unpack_bits`.

        Parameters
        ----------
        bits : ndarray of shape (row_count, bit_count)
            Booleans, or the integers 0 and 1.
        cell_bits : int, default 1
            The number of consecutive bits that form one centroid id.

        Returns
        -------
        Codes
        """
        packed = np.packbits(bits, axis=1, bitorder="little")
        return Codes(np.ascontiguousarray(packed), bits.shape[1], cell_bits)

    @staticmethod
    def from_centroid_ids(centroid_ids: np.ndarray, cell_bits: int) -> "Codes":
        """Pack centroid ids, least significant bit first: the inverse of `get_centroid_ids`.

        Parameters
        ----------
        centroid_ids : ndarray of shape (row_count, subspace_count)
            Integers below `2 ** cell_bits`.
        cell_bits : int
            The number of bits per id, at most 16.

        Returns
        -------
        Codes
        """
        shifts = np.arange(cell_bits, dtype=np.uint16)
        bits = (centroid_ids.astype(np.uint16)[:, :, None] >> shifts) & 1
        return Codes.from_bits(bits.reshape(len(centroid_ids), -1), cell_bits)

    @staticmethod
    def from_floats(vectors: Tensor) -> "Codes":
        """Store vectors as little-endian float32: the inverse of `to_floats`.

        Parameters
        ----------
        vectors : Tensor of shape (row_count, dimension)

        Returns
        -------
        Codes
            Codes of `32 * dimension` bits, for which `is_float` is true.
        """
        packed = np.ascontiguousarray(vectors.numpy(), "<f4").view(np.uint8)
        return Codes(packed, FLOAT_BITS * vectors.shape[1], FLOAT_BITS)

    @staticmethod
    def concatenate(chunks: Iterable["Codes"], row_count: int) -> "Codes":
        """Concatenate the rows of several batches, holding one batch's bits in memory at a time.

        Parameters
        ----------
        chunks : iterable of Codes
            At least one batch. All have the same format.
        row_count : int
            The total number of rows in `chunks`.

        Returns
        -------
        Codes
        """
        chunks_without_bits = []

        def iterate_packed() -> Iterator[np.ndarray]:
            for chunk in chunks:
                chunks_without_bits.append(replace(chunk, packed=chunk.packed[:0].copy()))
                yield chunk.packed

        packed = concatenate_arrays(iterate_packed(), row_count)
        side_chunks = [
            chunk.side_values for chunk in chunks_without_bits if chunk.side_values is not None
        ]
        side_values = torch.cat(side_chunks) if side_chunks else None
        return replace(chunks_without_bits[0], packed=packed, side_values=side_values)

    @property
    def is_float(self) -> bool:
        """Whether the code consists of float32 values."""
        return self.cell_bits == FLOAT_BITS

    @property
    def bits_per_row(self) -> int:
        """The size of one row's code, including its side values."""
        if self.side_values is None:
            return self.bit_count
        return self.bit_count + FLOAT_BITS * self.side_values.shape[1]

    def __getitem__(self, row_selector: slice | np.ndarray) -> "Codes":
        """Return the codes of the rows that a slice, an index array or a mask selects."""
        side_values = None if self.side_values is None else self.side_values[row_selector]
        return replace(self, packed=self.packed[row_selector], side_values=side_values)

    def to_floats(self) -> Tensor:
        """Return the vectors of a code for which `is_float` is true.

        Returns
        -------
        Tensor of shape (row_count, dimension)
            A view of `packed` if that is contiguous and writable, and otherwise a copy.
        """
        return torch.from_numpy(np.require(self.packed, requirements=["C", "W"]).view("<f4"))

    def to_bytes(self) -> np.ndarray:
        """Serialize each row: the inverse of `with_bytes`.

        Returns
        -------
        ndarray of shape (row_count, byte_count + 4 * side_value_count), uint8
            The packed bits, followed by any side values as little-endian float32.
        """
        if self.side_values is None:
            return self.packed
        side_bytes = self.side_values.numpy().astype("<f4", order="C").view(np.uint8)
        return np.hstack([self.packed, side_bytes])

    def with_bytes(self, serialized: np.ndarray) -> "Codes":
        """Deserialize rows that have the format of these codes.

        Parameters
        ----------
        serialized : ndarray of shape (row_count, byte_count + 4 * side_value_count), uint8
            The result of `to_bytes`, for any number of rows.

        Returns
        -------
        Codes
        """
        byte_count = self.packed.shape[1]
        side_values = None
        if self.side_values is not None:
            side_values = torch.from_numpy(serialized[:, byte_count:].copy().view("<f4"))
        packed = np.ascontiguousarray(serialized[:, :byte_count])
        return replace(self, packed=packed, side_values=side_values)

    def unpack_bits(self) -> np.ndarray:
        """Return the bits as zeros and ones.

        Returns
        -------
        ndarray of shape (row_count, bit_count), uint8
        """
        return np.unpackbits(self.packed, axis=1, count=self.bit_count, bitorder="little")

    def get_centroid_ids(self) -> np.ndarray:
        """Return each group of `cell_bits` bits as an integer.

        Returns
        -------
        ndarray of shape (row_count, bit_count // cell_bits), uint16
        """
        if self.cell_bits == 8:
            return self.packed.astype(np.uint16)
        bits = self.unpack_bits().reshape(len(self.packed), -1, self.cell_bits)
        return bits @ (1 << np.arange(self.cell_bits, dtype=np.uint16))

    def to_head_inputs(self) -> np.ndarray:
        """Return the input features of a head as a dense array.

        Returns
        -------
        ndarray of shape (row_count, feature_count)
            The bits (uint8), the one-hot centroid ids (uint8) or the vectors (float32), according
            to `cell_bits`. Side values are not features.
        """
        if self.is_float:
            return self.to_floats().numpy().copy()
        if self.cell_bits == 1:
            return self.unpack_bits()
        one_hot = self.get_centroid_ids()[:, :, None] == np.arange(1 << self.cell_bits)
        return one_hot.reshape(len(self.packed), -1).view(np.uint8)

    def to_operator(self, buffer: np.ndarray | None = None) -> LinearOperator:
        """Return the matrix of `to_head_inputs` as an operator on the current device.

        Parameters
        ----------
        buffer : ndarray of shape (row_count, word_count), uint32, optional
            Storage for the operator's copy of the bits. Used only on the CPU, if `cell_bits` is 1.

        Returns
        -------
        LinearOperator
            If `cell_bits` is 1, its columns are padded with zeros to a multiple of 32.
        """
        if self.is_float:
            return DenseOperator(to_device(self.to_floats()))
        if self.cell_bits == 1:
            if is_on_cpu():
                return PackedBitOperator(self.packed, buffer)
            return DeviceBitOperator(self.packed)
        operator = OneHotOperator(self.get_centroid_ids(), 1 << self.cell_bits)
        if is_on_cpu():
            return operator
        return DeviceOneHotOperator(operator.column_indices, operator.column_count)
