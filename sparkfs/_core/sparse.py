"""Compressed sparse columns, as plain arrays that kernels can read."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparkfs._core.arrays import Bools, Floats, Ints, compute_offsets

MAX_SPARSE_DENSITY = 0.1
"""Up to this fraction of nonzero values, a sparse array is cheaper to store and to multiply."""


class CscMatrix(NamedTuple):
    """Column j has the entries ``indptr[j]:starts[j + 1]``. A value that is not stored is 0."""

    indptr: Ints
    values: Floats
    row_indices: NDArray[np.uint32]

    @staticmethod
    def from_scipy(matrix: Any) -> CscMatrix:
        indptr = matrix.indptr.astype(np.int64)
        return CscMatrix(indptr, matrix.data, matrix.indices.astype(np.uint32))

    def filter_rows(self, row_mask: Bools) -> CscMatrix:
        """Drop the entries of the rows outside ``row_mask``. Row indices do not change."""
        entry_mask = row_mask[self.row_indices]
        indptr = compute_offsets(entry_mask)[self.indptr]
        return CscMatrix(indptr, self.values[entry_mask], self.row_indices[entry_mask])

    def compute_bounds(self, row_count: int) -> tuple[Floats, Floats]:
        """Return each column's minimum and maximum over ``row_count`` values, ignoring NaN."""
        zeros = np.where(np.diff(self.indptr) < row_count, 0.0, np.nan)
        low = np.fmin(reduce_columns(np.fmin, self.values, self.indptr, np.nan), zeros)
        high = np.fmax(reduce_columns(np.fmax, self.values, self.indptr, np.nan), zeros)
        return low, high


def reduce_columns(
    operation: np.ufunc, entries: NDArray[Any], indptr: Ints, default: Any
) -> NDArray[Any]:
    """Reduce ``entries[starts[j]:starts[j + 1]]`` for each j. An empty column gets ``default``."""
    results = np.full(len(indptr) - 1, default)
    nonempty_indices = np.flatnonzero(np.diff(indptr))
    results[nonempty_indices] = operation.reduceat(
        entries, indptr[nonempty_indices], dtype=results.dtype
    )
    return results
