"""Redundancy pruning of p columns, by pairwise association and by variance inflation factor (VIF).

Pairwise pruning drops each candidate that is redundant with one of higher priority, in O(p^2).

VIF pruning repeatedly drops the column with the highest VIF. That is 1 / (1 - R^2), where R^2 is
the fraction of its variance that the other columns explain. The VIFs are the diagonal of the
inverse correlation matrix. It costs O(p^3) for any number of drops.
"""

from collections.abc import Collection

import numpy as np
from scipy import linalg

from sparkfs._core.arrays import Bools, Floats, Ints, argsort_descending, is_greater
from sparkfs.correlation.pearson import AssociationMatrix

DUPLICATE_THRESHOLD = 1 - 1e-12


def prune_redundant(
    matrix: AssociationMatrix,
    order: Ints,
    threshold: float,
    required_indices: Collection[int],
    is_kept_only: bool,
) -> Ints:
    """Return each slot's most associated slot of higher priority, or -1 if it is not redundant.

    ``order`` lists the slots by descending priority; other slots are ignored. ``required_indices``
    are never dropped and rank first. With ``is_kept_only``, a dropped slot cannot be a partner.
    """
    partner_slots = np.full(len(matrix.values), -1)
    is_preferred = np.zeros(len(matrix.values), dtype=bool)
    is_preferred[list(required_indices)] = True
    for slot in order[~is_preferred[order]]:
        strengths = np.abs(matrix.values[slot])
        match_slots = np.flatnonzero(
            is_preferred & (strengths >= min(threshold, DUPLICATE_THRESHOLD))
        )
        is_duplicate = strengths[match_slots] >= DUPLICATE_THRESHOLD
        is_redundant = is_greater(strengths[match_slots], threshold) | is_duplicate
        match_slots = match_slots[matrix.is_valid[match_slots, slot] & is_redundant]
        if len(match_slots):
            partner_slots[slot] = match_slots[argsort_descending(strengths[match_slots])[0]]
        is_preferred[slot] = not (is_kept_only and len(match_slots))
    return partner_slots


def compute_mean_association(matrix: AssociationMatrix, slot_count: int) -> Floats:
    """Return the mean absolute association of each of the first ``slot_count`` slots."""
    means = np.zeros(slot_count)
    for slot in range(slot_count):
        mask = matrix.is_valid[slot, :slot_count].copy()
        mask[slot] = False
        if mask.any():
            means[slot] = np.abs(matrix.values[slot, :slot_count][mask]).mean()
    return means


_COLLINEARITY_TOLERANCE = 1e-9
"""A column with a smaller residual variance is a linear combination of the others."""

_INDEFINITE_THRESHOLD = -1e-6
"""A smaller residual variance is not rounding error: the matrix is indefinite."""

_MIN_EIGENVALUE = 1e-6
_TIE_TOLERANCE = 1e-7  # Inversion loses precision, so this exceeds `arrays.TIE_TOLERANCE`.
_MAX_VIF_RATIO = 1e4  # Updates lose one digit per tenfold decrease of the highest VIF.
_SUBMATRIX_SIZE = 128


def prune_by_vif(correlations: Floats, required_count: int, max_vif: float) -> tuple[Bools, Floats]:
    """Return the mask of dropped columns, and each column's VIF when dropped or at the end.

    ``correlations`` is columns x columns by descending priority, with NaN where unknown. A tie
    drops the last column. The first ``required_count`` columns are never dropped.
    """
    matrix = _impute_correlations(correlations)
    vifs, is_dropped = np.full(len(matrix), np.inf), np.zeros(len(matrix), dtype=bool)
    # Exclude each required column that is a linear combination of the other required columns.
    residuals = _compute_cholesky(matrix[:required_count, :required_count])[1]
    basis_indices = np.flatnonzero(residuals > _COLLINEARITY_TOLERANCE)
    active_indices = np.r_[basis_indices, np.arange(required_count, len(matrix))]

    while len(active_indices):
        factor, residuals = _compute_cholesky(matrix[np.ix_(active_indices, active_indices)])
        dropped_vifs: dict[int, float] = {}
        if residuals.min() < _INDEFINITE_THRESHOLD:
            inverse, clipped_count = _invert_nearest_definite(
                matrix[np.ix_(active_indices, active_indices)]
            )
            highest_vifs = _drop_highest_vifs(inverse, len(basis_indices), max_vif, clipped_count)
            dropped_vifs = dict.fromkeys(highest_vifs, np.inf)
        if not dropped_vifs and residuals.min() <= _COLLINEARITY_TOLERANCE:
            collinear_indices = np.flatnonzero(residuals <= _COLLINEARITY_TOLERANCE)
            dropped_vifs = dict.fromkeys(collinear_indices.tolist(), np.inf)
        if not dropped_vifs:
            inverse = _invert_cholesky(factor)
            vifs[active_indices] = inverse.diagonal()
            # Recomputing the inverse after a quarter of the columns bounds the cost of the updates.
            dropped_vifs = _drop_highest_vifs(
                inverse, len(basis_indices), max_vif, len(active_indices) // 4 + 1
            )
            if not dropped_vifs:
                break
        indices = active_indices[list(dropped_vifs)]
        is_dropped[indices], vifs[indices] = True, list(dropped_vifs.values())
        active_indices = active_indices[~is_dropped[active_indices]]

    dependent_indices = np.setdiff1d(np.arange(required_count), basis_indices)
    vifs[_find_supporting_columns(matrix, basis_indices, dependent_indices)] = np.inf
    return is_dropped, vifs


def _drop_highest_vifs(
    inverse: Floats, required_count: int, max_vif: float, max_drops: int
) -> dict[int, float]:
    """Return up to ``max_drops`` columns to drop, each with its VIF at the time of removal.

    Removing column j subtracts u u' from ``inverse``, where u is its column j divided by the square
    root of its diagonal entry. Only the diagonal is updated; a column is computed on demand.
    """
    vifs, updates = inverse.diagonal().copy(), np.zeros((max_drops, len(inverse)))
    vifs[:required_count] = 0.0
    dropped_vifs, threshold = {}, max(max_vif * (1 + _TIE_TOLERANCE), vifs.max() / _MAX_VIF_RATIO)
    for i in range(max_drops):
        if (highest_vif := vifs.max()) <= threshold:
            break
        j = int(np.flatnonzero(vifs >= highest_vif * (1 - _TIE_TOLERANCE))[-1])
        dropped_vifs[j] = vifs[j]
        updates[i] = (inverse[j] - updates[:i, j] @ updates[:i]) / np.sqrt(vifs[j])
        vifs -= updates[i] ** 2
        vifs[j] = 0.0
    return dropped_vifs


def _compute_cholesky(matrix: Floats) -> tuple[Floats, Floats]:
    """Return the lower factor, and each column's residual variance given the preceding columns.

    Unlike LAPACK, this skips a linearly dependent column. Two columns whose correlation is NaN are
    assumed to be conditionally independent given the preceding columns.
    """
    factor, residuals = np.zeros(matrix.shape), np.zeros(len(matrix))
    for start in range(0, len(matrix), _SUBMATRIX_SIZE):
        row_slice, left_factor = slice(start, start + _SUBMATRIX_SIZE), factor[start:, :start]
        submatrix = matrix[row_slice, start:] - left_factor[:_SUBMATRIX_SIZE] @ left_factor.T
        for k, row in enumerate(submatrix):
            row -= submatrix[:k, k] @ submatrix[:k]
            pivot = residuals[start + k] = row[k]
            row[:k] = row[np.isnan(row)] = 0.0
            row *= 1 / np.sqrt(pivot) if pivot > _COLLINEARITY_TOLERANCE else 0.0
        factor[start:, row_slice] = submatrix.T
    return factor, residuals


def _invert_cholesky(factor: Floats) -> Floats:
    triangle = linalg.lapack.dpotri(factor.T, overwrite_c=True)[0].T
    return triangle + np.tril(triangle, -1).T


def _impute_correlations(correlations: Floats) -> Floats:
    """Impute NaN correlations from the columns with the fewest unknown entries.

    Zero would be inconsistent: if a and b correlate strongly with c, then a correlates with b.
    """
    is_missing = np.isnan(correlations)
    if not is_missing.any():
        return correlations
    order = np.argsort(is_missing.sum(axis=1), kind="stable")
    factor = _compute_cholesky(correlations[np.ix_(order, order)])[0][np.argsort(order)]
    return np.where(is_missing, np.clip(factor @ factor.T, -1, 1), correlations)


def _invert_nearest_definite(matrix: Floats) -> tuple[Floats, int]:
    """Return the inverse of the nearest positive definite matrix, and the clipped eigenvalue count.

    Correlations over different rows can imply an R^2 above 1. The columns involved get by far the
    highest VIFs.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    eigenvectors /= np.sqrt(np.maximum(eigenvalues, _MIN_EIGENVALUE))
    return eigenvectors @ eigenvectors.T, int(np.sum(eigenvalues < _MIN_EIGENVALUE))


def _find_supporting_columns(matrix: Floats, basis_indices: Ints, dependent_indices: Ints) -> Ints:
    """Return the ``basis_indices`` with a nonzero coefficient for ``dependent_indices``."""
    if not len(dependent_indices):
        return dependent_indices
    coefficients = np.linalg.solve(
        matrix[np.ix_(basis_indices, basis_indices)],
        matrix[np.ix_(basis_indices, dependent_indices)],
    )
    return basis_indices[(coefficients**2 > _COLLINEARITY_TOLERANCE).any(axis=1)]
