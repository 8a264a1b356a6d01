"""Partial Gram matrices of the design, and solvers for a step's linear systems.

For p columns, a forward step from k of them needs k p entries, not p^2. Two levels of one string
never share a row, so among a string's columns only the diagonal is needed.

Decomposing the base's k columns takes O(k^3). Each move's system then takes O(k^2): by a
Schur complement where columns are added, and by a constraint where they are removed. Collinear
columns, such as a full set of one-hot levels, get the minimum-norm solution.

The levels of the base's widest string are eliminated first, as fixed effects are in econometrics.
Their submatrix is diagonal, so m levels and r other columns take O(m r^2), not O((m + r)^3).
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from sparkfs._core.arrays import Bools, Floats, Ints
from sparkfs._models.linear.design import DesignLayout
from sparkfs._models.linear.matrix import DesignMatrix
from sparkfs._models.linear.model_batch import ModelBatch


@dataclass(frozen=True)
class Gram:
    rows: Floats
    """The stored rows of the matrix, stored columns x all columns. Diagonal entries are unused."""

    row_indices: Ints
    """For each column, its index in ``rows``, or -1."""

    diagonal: Floats
    """The diagonal entries, with 0 for a column that has no coefficient."""

    @staticmethod
    def from_matrix(matrix: Floats) -> Gram:
        return Gram(matrix, np.arange(len(matrix)), matrix.diagonal())

    def add_ridge(self, ridge: Floats, is_varying: Bools) -> Gram:
        return Gram(self.rows, self.row_indices, (self.diagonal + ridge) * is_varying)

    def take(self, left_ids: Ints, right_ids: Ints) -> Floats:
        """Return ``matrix[left, right]``, broadcasting the two index arrays."""
        entries = self.rows[self.row_indices[right_ids], left_ids]
        has_no_row = self.row_indices[right_ids] < 0
        if has_no_row.any():
            transposed_entries = np.where(
                self.row_indices[left_ids] < 0,
                0.0,
                self.rows[self.row_indices[left_ids], right_ids],
            )
            entries = np.where(has_no_row, transposed_entries, entries)
        np.copyto(entries, self.diagonal[left_ids], where=left_ids == right_ids)
        return entries

    def take_added_columns(self, models: ModelBatch) -> tuple[Floats, Floats]:
        """Return ``matrix[added, base]`` and ``matrix[added, added]`` for each model."""
        indices = models.added_ids[:, :, None]
        return self.take(indices, models.base_ids), self.take(indices, models.added_ids[:, None, :])

    def multiply(self, vector: Floats) -> Floats:
        """Multiply by ``vector``, which must be 0 in the columns that have no stored row."""
        indices = np.flatnonzero(self.row_indices >= 0)
        product = vector[indices] @ self.rows
        diagonal_correction = self.diagonal[indices] - self.rows[self.row_indices[indices], indices]
        product[indices] += diagonal_correction * vector[indices]
        return product


class GramPlan:
    """The Gram entries needed for ``base``, and for adding each of ``added_ids``."""

    def __init__(
        self, design: DesignLayout, base: Collection[int], added_ids: Collection[int]
    ) -> None:
        self.column_ids = design.get_model_columns([*base, *added_ids])
        base_ids, self._width = design.get_model_columns(base), design.width + 1
        self._submatrix_ids = _plan_submatrices(design, base_ids, self.column_ids)
        own_ids = [design.get_columns([c]) for c in added_ids if design.has_several_slots[c]]
        for column_ids in own_ids:
            self._submatrix_ids += _plan_submatrices(design, column_ids, column_ids)
        self._stored_ids = np.sort(np.concatenate([base_ids, *own_ids]))
        self._entry_counts = [
            len(left_ids) * len(right_ids) for left_ids, right_ids in self._submatrix_ids
        ]
        self.entry_count = sum(self._entry_counts) + len(self.column_ids)

    def compute_sums(self, x: DesignMatrix, weights: Floats) -> Floats:
        """Return the planned weighted inner products of ``x`` as a flat array."""
        submatrices = [
            x.compute_gram(left_ids, right_ids, weights).ravel()
            for left_ids, right_ids in self._submatrix_ids
        ]
        return np.concatenate([*submatrices, x.sum_squares(self.column_ids, weights)])

    def build_gram(self, sums: Floats) -> Gram:
        *submatrices, square_sums = np.split(sums, np.cumsum(self._entry_counts))
        rows = np.zeros((len(self._stored_ids), self._width))
        row_indices = np.full(self._width, -1)
        row_indices[self._stored_ids] = np.arange(len(rows))
        for (left_ids, right_ids), entries in zip(self._submatrix_ids, submatrices, strict=True):
            matrix = entries.reshape(len(left_ids), len(right_ids))
            for row_ids, column_ids, values in (
                (left_ids, right_ids, matrix),
                (right_ids, left_ids, matrix.T),
            ):
                has_row = row_indices[row_ids] >= 0
                rows[np.ix_(row_indices[row_ids[has_row]], column_ids)] = values[has_row]
        diagonal = np.zeros(self._width)
        diagonal[self.column_ids] = square_sums
        return Gram(rows, row_indices, diagonal)


def _plan_submatrices(
    design: DesignLayout, row_ids: Ints, column_ids: Ints
) -> list[tuple[Ints, Ints]]:
    """Cover ``row_ids`` x its superset ``column_ids`` with arguments for `compute_gram`."""
    other_ids = np.setdiff1d(column_ids, row_ids)
    row_strings = design.split_strings(row_ids)
    strings = row_strings + design.split_strings(other_ids)
    submatrix_ids = [(row_ids[design.is_number[row_ids]], column_ids)]
    for i, level_ids in enumerate(row_strings):
        submatrix_ids.append((other_ids[design.is_number[other_ids]], level_ids))
        submatrix_ids += [(level_ids, other_level_ids) for other_level_ids in strings[i + 1 :]]
    return submatrix_ids


_RANK_TOLERANCE = 1e-12
"""An eigenvalue below this, in a matrix with a unit diagonal, is rounding error."""

_NULL_RANK_TOLERANCE = 1e-9  # The tolerance for a null-space projector, which is less accurate.


class BaseSystem:
    """The matrix on the base's columns, scaled to a unit diagonal and decomposed."""

    def __init__(self, gram: Gram, base_ids: Ints, is_level: Bools) -> None:
        """Decompose ``gram`` on ``base_ids``. ``is_level`` marks the columns to eliminate first."""
        self.gram = gram
        self.scale = 1 / np.sqrt(np.where(gram.diagonal > 0, gram.diagonal, np.inf))

        def take_scaled(left_ids: Ints, right_ids: Ints) -> Floats:
            return gram.take(left_ids[:, None], right_ids) * np.outer(
                self.scale[left_ids], self.scale[right_ids]
            )

        other_ids = base_ids[~is_level]
        cross_gram = take_scaled(base_ids[is_level], other_ids)
        eigenvalues, eigenvectors = np.linalg.eigh(
            take_scaled(other_ids, other_ids) - cross_gram.T @ cross_gram
        )
        directions = np.empty((len(base_ids), len(other_ids)))
        directions[~is_level], directions[is_level] = eigenvectors, -cross_gram @ eigenvectors
        is_regular = eigenvalues > _RANK_TOLERANCE * max(eigenvalues.max(), 1.0)
        self._inverse_root = directions[:, is_regular] / np.sqrt(eigenvalues[is_regular])
        self._is_level = is_level & (self.scale[base_ids] > 0)
        self.rank = int(is_regular.sum() + self._is_level.sum())

        # The solution's norm excludes the intercept, so it does not depend on the centering.
        null_basis, norm_mask = directions[:, ~is_regular], np.ones((len(base_ids), 1))
        norm_mask[-1] = self.scale[base_ids[-1]] == 0
        self.null_space = np.linalg.solve(
            np.linalg.cholesky(null_basis.T @ (norm_mask * null_basis)), null_basis.T
        ).T
        """Columns x directions: the coefficient changes that leave all predictions unchanged."""
        self._masked_null_space = norm_mask * self.null_space

    def solve(self, rhs: Floats) -> Floats:
        """Return the minimum-norm solution along the last axis of ``rhs``."""
        rhs = rhs - rhs @ self.null_space @ self._masked_null_space.T
        solution = rhs * self._is_level + rhs @ self._inverse_root @ self._inverse_root.T
        return solution - solution @ self._masked_null_space @ self.null_space.T


class BatchSystems:
    """The linear systems of all models of a `ModelBatch`."""

    def __init__(self, system: BaseSystem, models: ModelBatch) -> None:
        self._system, self._models = system, models
        self._scale = models.gather(system.scale)
        base_scale = system.scale[models.base_ids]
        added_scale = system.scale[models.added_ids][:, :, None]

        cross_gram, added_gram = system.gram.take_added_columns(models)
        cross_gram = cross_gram * added_scale * base_scale
        added_gram = added_gram * added_scale * _transpose_matrices(added_scale)
        self._projection = system.solve(cross_gram.reshape(-1, len(models.base_ids))).reshape(
            cross_gram.shape
        )
        schur = added_gram - self._projection @ _transpose_matrices(cross_gram)
        self._schur_inverse, _, rank_gain = _compute_pseudo_inverses(schur)

        # If a removed column is collinear with others, its coefficient can move to 0 along the null
        # space without changing the loss. Other directions need Lagrange multipliers.
        removed_ids = models.removed_indices
        unit_vectors = 1.0 * (removed_ids.reshape(-1, 1) == np.arange(len(models.base_ids)))
        shape = *removed_ids.shape, len(models.base_ids)
        inverse = system.solve(unit_vectors)
        null_rows = system.null_space[removed_ids.ravel()] @ system.null_space.T
        inverse = inverse.reshape(shape)
        null_rows = null_rows.reshape(shape)
        indices = removed_ids[:, None, :]
        null_inverse, projector, _ = _compute_pseudo_inverses(
            np.take_along_axis(null_rows, indices, 2), _NULL_RANK_TOLERANCE
        )
        lagrange_inverse, _, rank_loss = _compute_pseudo_inverses(
            projector @ np.take_along_axis(inverse, indices, 2) @ projector
        )
        self._constraints = (
            [(lagrange_inverse, inverse), (null_inverse, null_rows)] if removed_ids.size else []
        )
        self.ranks: Ints = system.rank + rank_gain - rank_loss
        """Each model's rank. At the base's rank, as with a duplicate column, the span is equal."""

    def solve(self, rhs: Floats) -> Floats:
        """Solve for ``rhs``, which is models x columns and includes the removed columns."""
        removed_ids = self._models.removed_indices
        base_part, added_part = np.hsplit(rhs * self._scale, [len(self._models.base_ids)])
        added_part = _multiply_vectors(
            self._schur_inverse, added_part - _multiply_vectors(self._projection, base_part)
        )
        base_part = self._system.solve(base_part) - _multiply_vectors(
            _transpose_matrices(self._projection), added_part
        )
        for inverse, directions in self._constraints:
            multipliers = _multiply_vectors(
                inverse, np.take_along_axis(base_part, removed_ids, axis=1)
            )
            base_part -= _multiply_vectors(_transpose_matrices(directions), multipliers)
        np.put_along_axis(base_part, removed_ids, 0.0, axis=1)
        return np.hstack([base_part, added_part]) * self._scale


class SystemCache:
    """A cache of one Gram matrix's decompositions, keyed by base."""

    def __init__(self, gram: Gram, design: DesignLayout) -> None:
        self.gram, self._design, self._system_by_base = gram, design, dict[bytes, BaseSystem]()

    def get_base_system(self, base_ids: Ints) -> BaseSystem:
        if (key := base_ids.tobytes()) not in self._system_by_base:
            self._system_by_base[key] = BaseSystem(
                self.gram, base_ids, self._design.get_widest_string_mask(base_ids)
            )
        return self._system_by_base[key]

    def create_systems(self, models: ModelBatch) -> BatchSystems:
        return BatchSystems(self.get_base_system(models.base_ids), models)


def _compute_pseudo_inverses(
    matrices: Floats, tolerance: float = _RANK_TOLERANCE
) -> tuple[Floats, Floats, Ints]:
    """Return each symmetric matrix's pseudo-inverse, null-space projector and rank."""
    eigenvalues, vectors = np.linalg.eigh(matrices)
    is_regular = eigenvalues > tolerance * eigenvalues.max(axis=-1, keepdims=True, initial=1.0)
    reciprocals = 1 / np.where(is_regular, eigenvalues, np.inf)
    inverse = (vectors * reciprocals[..., None, :]) @ _transpose_matrices(vectors)
    projector = (vectors * ~is_regular[..., None, :]) @ _transpose_matrices(vectors)
    return inverse, projector, is_regular.sum(axis=-1)


def _multiply_vectors(matrices: Floats, vectors: Floats) -> Floats:
    return np.einsum("mij,mj->mi", matrices, vectors)


def _transpose_matrices(matrices: Floats) -> Floats:
    return matrices.swapaxes(-1, -2)
