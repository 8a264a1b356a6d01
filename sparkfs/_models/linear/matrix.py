"""A row slice of a design matrix, and its products with the coefficients of many models.

A string's one-hot columns are stored as one code per row, so the cost is independent of the level
count. A numeric column that is mostly zeros, as in hashed text, is stored in CSC format. BLAS
multiplies the dense columns that all models share, and a compiled kernel multiplies the others.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from sparkfs._core.arrays import Bools, Floats, Ints, compute_offsets
from sparkfs._core.jit import fastmath_kernel
from sparkfs._core.sparse import MAX_SPARSE_DENSITY, CscMatrix
from sparkfs._data.batch import MAX_BATCH_BYTES

type LevelCodes = NDArray[np.uint16]


@dataclass(frozen=True)
class DesignMatrix:
    """Columns x rows. A column index argument has all of a string's columns, in order, or none.

    Each of m models has k ``base_ids`` and w ``added_ids``: m x (k + w) coefficients.
    """

    dense_values: Floats
    sparse_values: CscMatrix
    codes: LevelCodes
    spans: Ints
    """Per column: 1 if numeric, the level count if it is a string's first column, otherwise 0."""

    storage_ids: Ints
    """Each stored column's index in ``dense_values`` or ``codes``, or ~i for ``sparse_values``."""

    @staticmethod
    def from_arrays(numbers: Any, center: Floats, codes: LevelCodes, spans: Ints) -> DesignMatrix:
        """Build from dense or sparse ``numbers`` (rows x numeric columns), adding an intercept."""
        if isinstance(numbers, np.ndarray):
            is_sparse = _is_sparse(np.count_nonzero(numbers, axis=0), len(numbers), center)
            sparse_part = numbers.T[is_sparse]
            column_ids, row_ids = np.nonzero(sparse_part != 0)
            column_starts = compute_offsets(np.bincount(column_ids, minlength=len(sparse_part)))
            sparse_values = CscMatrix(
                column_starts, sparse_part[column_ids, row_ids], row_ids.astype(np.uint32)
            )
            dense_part = numbers[:, ~is_sparse] if len(sparse_part) else numbers
        else:
            numbers = numbers.tocsc()
            is_sparse = _is_sparse(np.diff(numbers.indptr), numbers.shape[0], center)
            sparse_values = CscMatrix.from_scipy(numbers[:, np.flatnonzero(is_sparse)])
            dense_part = numbers[:, np.flatnonzero(~is_sparse)].toarray()
        dense_values = np.ones((dense_part.shape[1] + 1, len(dense_part)))
        np.subtract(dense_part.T, center[~is_sparse, None], out=dense_values[:-1])

        storage_ids, is_sparse = np.cumsum(spans > 1) - 1, np.r_[is_sparse, False]
        storage_ids[spans == 1] = np.where(
            is_sparse, -np.cumsum(is_sparse), np.cumsum(~is_sparse) - 1
        )
        return DesignMatrix(dense_values, sparse_values, codes, spans, storage_ids)

    def take_numeric(self, column_ids: Ints) -> Floats:
        if self._is_dense(column_ids).all():
            return self.dense_values[self.storage_ids[column_ids]]
        return self.multiply(column_ids[:0], column_ids[:, None], np.ones((len(column_ids), 1)))

    def multiply(self, base_ids: Ints, added_ids: Ints, coefficients: Floats) -> Floats:
        """Return models x rows: each model's columns times its ``coefficients``."""
        dense_indices = np.flatnonzero(self._is_dense(base_ids))
        out = (
            coefficients[:, dense_indices]
            @ self.dense_values[self.storage_ids[base_ids[dense_indices]]]
        )
        _multiply_remaining(
            *self._get_kernel_inputs(base_ids, added_ids),
            np.ascontiguousarray(coefficients),
            out,
        )
        return out

    def project(self, base_ids: Ints, added_ids: Ints, residuals: Floats) -> Floats:
        """Apply the transpose of `multiply` to ``residuals``."""
        dense_indices = np.flatnonzero(self._is_dense(base_ids))
        out = np.zeros((len(added_ids), len(base_ids) + added_ids.shape[1]))
        out[:, dense_indices] = (
            residuals @ self.dense_values[self.storage_ids[base_ids[dense_indices]]].T
        )
        _project_remaining(
            *self._get_kernel_inputs(base_ids, added_ids),
            np.ascontiguousarray(residuals),
            out,
        )
        return out

    def compute_inner_products(self, vectors: Floats, column_ids: Ints) -> Floats:
        """Return the inner products as ``vectors`` x ``column_ids``."""
        return self.project(column_ids, np.empty((len(vectors), 0), dtype=np.int64), vectors)

    def compute_gram(self, left_ids: Ints, right_ids: Ints, weights: Floats) -> Floats:
        """Return weighted inner products. ``left_ids`` is numeric, or each side is one string."""
        if (self.spans[left_ids] == 1).all():
            # Sparse columns become dense here.
            chunk_size = max(MAX_BATCH_BYTES // weights.nbytes, 1)
            id_chunks = np.split(left_ids, range(chunk_size, len(left_ids), chunk_size))
            products = [
                self.compute_inner_products(self.take_numeric(chunk_ids) * weights, right_ids)
                for chunk_ids in id_chunks
            ]
            return np.vstack(products)
        pair_codes = self.codes[self.storage_ids[left_ids[0]]].astype(np.intp) * len(right_ids)
        pair_codes += self.codes[self.storage_ids[right_ids[0]]]
        sums: np.ndarray = np.bincount(pair_codes, weights, len(left_ids) * len(right_ids))
        return sums.reshape(len(left_ids), -1)

    def sum_squares(self, indices: Ints, weights: Floats) -> Floats:
        """Return the weighted sum of squares of each column."""
        is_dense, out = self._is_dense(indices), np.empty(len(indices))
        out[is_dense] = np.square(self.take_numeric(indices[is_dense])) @ weights
        if not is_dense.all():
            squares = replace(
                self, sparse_values=self.sparse_values._replace(values=self.sparse_values.values**2)
            )
            out[~is_dense] = squares.compute_inner_products(weights[None], indices[~is_dense])[0]
        return out

    def summarize(self, weights: Floats) -> Floats:
        """Return ``[sum(w * x), sum(w * x**2), min(x), max(x)]`` for each column x."""
        row_mask, indices = weights > 0, np.arange(len(self.spans))
        sums, row_counts = self.compute_inner_products(np.array([weights, row_mask]), indices)
        out = np.array(
            [sums, self.sum_squares(indices, weights), row_counts == row_mask.sum(), row_counts > 0]
        )
        x = self.dense_values if row_mask.all() else np.where(row_mask, self.dense_values, np.nan)
        is_dense = self._is_dense(indices)
        out[2:, is_dense] = np.fmin.reduce(x, axis=1), np.fmax.reduce(x, axis=1)
        sparse_values = self.sparse_values.filter_rows(row_mask)
        out[2:, (self.spans == 1) & ~is_dense] = sparse_values.compute_bounds(int(row_mask.sum()))
        return out

    def _is_dense(self, column_ids: Ints) -> Bools:
        return (self.spans[column_ids] == 1) & (self.storage_ids[column_ids] >= 0)

    def _get_kernel_inputs(self, base_ids: Ints, added_ids: Ints) -> tuple[Any, Ints, Ints]:
        """Return the data, and each coefficient's span (0 if BLAS handles it) and index."""
        column_ids = np.empty((len(added_ids), len(base_ids) + added_ids.shape[1]), dtype=np.int64)
        column_ids[:, : len(base_ids)], column_ids[:, len(base_ids) :] = (
            base_ids,
            added_ids,
        )
        spans = self.spans[column_ids]
        spans[:, : len(base_ids)] *= ~self._is_dense(base_ids)
        return (
            (self.dense_values, self.codes, *self.sparse_values),
            spans,
            self.storage_ids[column_ids],
        )


def _is_sparse(nonzero_counts: Ints, row_count: int, center: Floats) -> Bools:
    return (nonzero_counts < MAX_SPARSE_DENSITY * row_count) & (center == 0)


@fastmath_kernel
def _multiply_remaining(
    data: Any, spans: Ints, storage_ids: Ints, coefficients: Floats, out: Floats
) -> None:
    dense_values, codes, column_starts, values, row_ids = data
    for model_id in range(len(out)):
        margins = out[model_id]
        for j in range(spans.shape[1]):
            if spans[model_id, j] == 1 and storage_ids[model_id, j] < 0:
                column_id, slope = ~storage_ids[model_id, j], coefficients[model_id, j]
                for i in range(column_starts[column_id], column_starts[column_id + 1]):
                    margins[row_ids[i]] += slope * values[i]
            elif spans[model_id, j] == 1:
                x, slope = dense_values[storage_ids[model_id, j]], coefficients[model_id, j]
                for i in range(len(margins)):
                    margins[i] += slope * x[i]
            elif spans[model_id, j]:
                level_codes, effects = codes[storage_ids[model_id, j]], coefficients[model_id, j:]
                for i in range(len(margins)):
                    margins[i] += effects[uint64(level_codes[i])]


@fastmath_kernel
def _project_remaining(
    data: Any, spans: Ints, storage_ids: Ints, residuals: Floats, out: Floats
) -> None:
    dense_values, codes, column_starts, values, row_ids = data
    for model_id in range(len(out)):
        residual = residuals[model_id]
        for j in range(spans.shape[1]):
            if spans[model_id, j] == 1 and storage_ids[model_id, j] < 0:
                column_id, dot_product = ~storage_ids[model_id, j], 0.0
                for i in range(column_starts[column_id], column_starts[column_id + 1]):
                    dot_product += residual[row_ids[i]] * values[i]
                out[model_id, j] = dot_product
            elif spans[model_id, j] == 1:
                x, dot_product = dense_values[storage_ids[model_id, j]], 0.0
                for i in range(len(residual)):
                    dot_product += residual[i] * x[i]
                out[model_id, j] = dot_product
            elif spans[model_id, j]:
                level_codes, sums = codes[storage_ids[model_id, j]], out[model_id, j:]
                for i in range(len(residual)):
                    sums[uint64(level_codes[i])] += residual[i]
