"""Rows in compressed sparse column format, and compact pickling of per-column statistics."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import scipy.sparse

from sparkfs._core.arrays import Bools, Floats, Ints, compute_offsets
from sparkfs._core.jit import kernel
from sparkfs._core.sparse import CscMatrix, reduce_columns
from sparkfs._data.statistics import ColumnRange

_MIN_DOWNCAST_SIZE = 1 << 16


class CompactPickleMixin:
    """Pickles a dataclass's large arrays in the smallest dtypes that hold their values exactly.

    The statistics of a million slots are mostly small counts, which are slow to send as float64.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_instance, (type(self), *map(_downcast_array, vars(self).values()))


def _downcast_array(value: Any) -> tuple[Any, Any]:
    """Return ``value``, downcast if that is lossless, and the dtype to restore or None."""
    if isinstance(value, np.ndarray) and value.size >= _MIN_DOWNCAST_SIZE and value.itemsize == 8:
        for dtype in (np.uint8, np.float32):
            with np.errstate(invalid="ignore", over="ignore"):
                downcast_value = value.astype(dtype)
                if np.array_equal(downcast_value.astype(value.dtype), value):
                    return downcast_value, value.dtype.str
    return value, None


def _restore_instance(cls: type, *fields: tuple[Any, Any]) -> Any:
    return cls(*(value if dtype is None else value.astype(dtype) for value, dtype in fields))


def add_fields[T](first: T, second: T) -> T:
    """Add two instances of a dataclass, field by field."""
    return type(first)(*(value + vars(second)[name] for name, value in vars(first).items()))


type Roles = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class SparseColumns:
    """Compressed sparse columns. A value that is not stored is 0, and NaN is missing."""

    entries: CscMatrix
    is_null: Bools
    """The mask of rows that are null Vectors, which have no entries and only missing values."""

    roles: Roles

    @staticmethod
    def from_dense(matrix: Floats, roles: Roles) -> SparseColumns:
        row_count, width = matrix.shape
        row_indices = np.tile(np.arange(row_count, dtype=np.uint32), width)
        entries = CscMatrix(row_count * np.arange(width + 1), matrix.T.flatten(), row_indices)
        return SparseColumns(entries, np.zeros(row_count, bool), roles)

    @staticmethod
    def from_entries(
        row_indices: Ints, slots: Ints, values: Floats, width: int, is_null: Bools, roles: Roles
    ) -> SparseColumns:
        matrix = scipy.sparse.csc_array((values, (row_indices, slots)), shape=(len(is_null), width))
        return SparseColumns(CscMatrix.from_scipy(matrix), is_null, roles)

    @property
    def row_count(self) -> int:
        return len(self.is_null)

    @property
    def width(self) -> int:
        return len(self.entries.indptr) - 1

    @property
    def weights(self) -> Floats:
        return np.array(self.roles.get("weight", np.ones(self.row_count)))

    def get_column(self, slot: int) -> Floats:
        """Return the column at ``slot`` as a dense array."""
        offsets, values, row_indices = self.entries
        column, span = np.where(self.is_null, np.nan, 0.0), slice(*offsets[slot : slot + 2])
        column[row_indices[span]] = values[span]
        return column

    def take(self, slots: Ints) -> SparseColumns:
        """Return the columns at ``slots``."""
        offsets, values, row_indices = self.entries
        counts = np.diff(offsets)[slots]
        new_offsets = compute_offsets(counts)
        indices = np.arange(new_offsets[-1]) + np.repeat(offsets[slots] - new_offsets[:-1], counts)
        return replace(self, entries=CscMatrix(new_offsets, values[indices], row_indices[indices]))

    def sum_weights_outside(self, lows: Floats, highs: Floats) -> Floats:
        """Return the weight of each column's values below ``lows`` or above ``highs``."""
        weights = self.weights
        sums, stored_weights = _sum_weights_outside(self.entries, weights, lows, highs)
        has_zeros = np.diff(self.entries.indptr) < self.row_count - self.is_null.sum()
        is_zero_outside = has_zeros & ((lows > 0) | (highs < 0))
        return sums + is_zero_outside * (weights @ ~self.is_null - stored_weights)

    def sort_values(self) -> SparseColumns:
        """Return a copy with each column's entries in ascending order, and NaN last."""
        offsets, values, row_indices = self.entries
        order = np.arange(len(values))
        for slot in np.flatnonzero(np.diff(offsets) > 1).tolist():
            start, end = offsets[slot], offsets[slot + 1]
            order[start:end] = start + values[start:end].argsort()
        return replace(self, entries=CscMatrix(offsets, values[order], row_indices[order]))

    def compute_ranges(self) -> ColumnRange:
        offsets, values, _ = self.entries
        entry_counts, non_null_count = np.diff(offsets), self.row_count - int(self.is_null.sum())
        low, high = self.entries.compute_bounds(non_null_count)
        is_inside = (values > np.repeat(low, entry_counts)) & (
            values < np.repeat(high, entry_counts)
        )
        has_interior = reduce_columns(np.logical_or, is_inside, offsets, False)
        has_interior |= (entry_counts < non_null_count) & (low < 0) & (high > 0)
        nan_counts = reduce_columns(np.add, np.isnan(values), offsets, 0)
        return ColumnRange(non_null_count - nan_counts, low, high, has_interior)


@kernel
def _sum_weights_outside(matrix: CscMatrix, weights: Floats, lows: Floats, highs: Floats) -> Floats:
    """Return 2 x columns: the weight of the entries outside the bounds, and of all entries."""
    offsets, values, row_indices = matrix
    sums = np.zeros((2, len(lows)))
    for j in range(len(lows)):
        outside_weight = total_weight = 0.0
        for i in range(offsets[j], offsets[j + 1]):
            total_weight += weights[row_indices[i]]
            if values[i] < lows[j] or values[i] > highs[j]:
                outside_weight += weights[row_indices[i]]
        sums[0, j], sums[1, j] = outside_weight, total_weight
    return sums
