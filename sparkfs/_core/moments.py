"""Weighted means and centered co-moments between two sets of columns, with pairwise deletion.

A batch is centered, and its sums come from matrix products: O(rows * a * b) for sets of a and b
columns, three to five times that where every column has missing values. Batches merge by the update
of Chan, Golub and LeVeque (1979). Means are stored as offsets from a center, so that a column at
1e12 loses no more precision than one at 0.

Each statistic is taken over the rows where both columns are present, so in general it is an a x b
matrix. If a set has no missing values, a statistic may be the same for all of its columns. That
axis then has length 1, and is broadcast.

For sparse columns, such as hashed text, a row with k nonzero values costs O(k^2) at any width.
Merging a dense matrix per batch would dominate that cost, so `LazyMoments` buffers sparse rows.
"""

import functools
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
lazy import scipy.sparse
lazy from scipy.sparse import csr_array, hstack, vstack

from sparkfs._core.arrays import Bools, Floats, resolve_weights
from sparkfs._core.sparse import MAX_SPARSE_DENSITY

_CANCELLATION_THRESHOLD = 1e-5
"""A pair with a smaller fraction of a column's sum of squares has lost precision."""

_ROUNDING_TOLERANCE = 1e-14
"""A standard deviation below this fraction of the largest deviation is rounding error."""

_ignore_overflow = np.errstate(over="ignore", invalid="ignore")
"""A decorator. Infinity and overflow are detected afterwards, from each column's range."""


class CenteredBlock:
    """Columns of one batch, centered and scaled by sqrt(weight), with 0 for missing values."""

    @_ignore_overflow
    def __init__(self, x: Floats, weights: Floats | None = None) -> None:
        self.x, self.weights = x, weights
        w = resolve_weights(weights, len(x))
        low, high, sums = np.fmin.reduce(x), np.fmax.reduce(x), w @ x
        nan_indices = np.flatnonzero(np.isnan(sums))

        # A mask for each incomplete column, after one mask that all complete columns share.
        self.masks = np.ones((len(x), len(nan_indices) + 1), dtype=np.float32)
        self.mask_indices = np.zeros(x.shape[1] if len(nan_indices) else 1, dtype=np.intp)
        if len(nan_indices):
            is_missing = np.isnan(x)
            is_all_incomplete = len(nan_indices) == x.shape[1]
            self.masks[:, 1:] = ~is_missing if is_all_incomplete else ~is_missing[:, nan_indices]
            self.mask_indices[nan_indices] = 1 + np.arange(len(nan_indices))
            self._missing_indices = np.flatnonzero(is_missing)
            x = x.copy()
            x.put(self._missing_indices, 0.0)
            sums = w @ x
        weight_by_mask = self.masks.sum(axis=0) if weights is None else w @ self.masks
        self.total_weight = weight_by_mask[self.mask_indices].astype(float)

        # Clipping makes the center of a constant column exact.
        self.center = np.nan_to_num(np.clip(_divide_or_zero(sums, self.total_weight), low, high))
        self.max_deviation = np.nan_to_num(np.maximum(high - self.center, self.center - low))
        self.deviations = np.subtract(x, self.center, out=x if len(nan_indices) else None)
        if len(nan_indices):
            self.deviations.put(self._missing_indices, 0.0)
        self.weighted_deviations = self.deviations
        """The deviations times the weight, whereas ``deviations`` is scaled by its square root."""
        if weights is not None:
            self.weighted_deviations = self.deviations * weights[:, None]
            self.deviations *= np.sqrt(weights)[:, None]
        self.deviation_sums = np.ones(len(x)) @ self.weighted_deviations
        self.square_sums = np.einsum("ij,ij->j", self.deviations, self.deviations)

    @functools.cached_property
    def squared_deviations(self) -> Floats:
        return np.square(self.deviations)

    @functools.cached_property
    def missing_mask(self) -> Any:
        """Masks x rows, 1 where missing. It may be a sparse array."""
        row_count, width = self.x.shape
        if len(self._missing_indices) > MAX_SPARSE_DENSITY * self.masks.size:
            return np.subtract(1.0, self.masks.T, dtype=float)
        indptr = np.searchsorted(self._missing_indices, np.arange(row_count + 1) * width)
        indices = self.mask_indices[self._missing_indices % width]
        entries = np.ones(len(indices)), indices, indptr
        return scipy.sparse.csc_array(entries, shape=self.masks.T.shape)


@dataclass(frozen=True)
class Marginals:
    """Statistics of one set of columns. The first three are by column, and the others by pair."""

    total_weight: Floats
    center: Floats
    max_deviation: Floats
    offset: Floats
    """The mean minus ``center``."""

    square_sum: Floats
    """The weighted sum of squared deviations from the mean."""

    @property
    def T(self) -> Marginals:
        return Marginals(*(getattr(self, field.name).T for field in fields(self)))

    @property
    def mean(self) -> Floats:
        return self.center + self.offset

    def merge(self, other: Marginals, fraction: Floats, factor: Floats) -> tuple[Marginals, Floats]:
        """Return the merge and the mean difference. ``fraction`` is ``other``'s weight fraction."""
        center = np.where(self.total_weight > 0, self.center, other.center)
        left_offset = self.offset + (self.center - center)
        right_offset = other.offset + (other.center - center)
        delta = right_offset - left_offset
        offset = (1 - fraction) * left_offset + fraction * right_offset
        square_sum = self.square_sum + other.square_sum + factor * delta * delta
        max_deviation = np.maximum(self.max_deviation, other.max_deviation)
        total_weight = self.total_weight + other.total_weight
        return Marginals(total_weight, center, max_deviation, offset, square_sum), delta


@dataclass(frozen=True)
class Moments:
    """The moments of a x b column pairs. Each array broadcasts to (a, b). ``+`` merges batches."""

    row_count: int
    """The count of all rows, whereas ``pair_counts`` counts each pair's complete rows."""

    pair_counts: Floats
    pair_weights: Floats
    x: Marginals
    y: Marginals
    cross_product: Floats
    """The weighted sum of the products of deviations."""

    @staticmethod
    @_ignore_overflow
    def from_blocks(a: CenteredBlock, b: CenteredBlock) -> Moments:
        def expand_to_pairs(mask_sums: np.ndarray) -> Floats:
            return mask_sums.astype(float).take(a.mask_indices, axis=0).take(b.mask_indices, axis=1)

        pair_counts = expand_to_pairs(a.masks.T @ b.masks)  # float32 is exact to 16 million rows.
        weight = pair_counts
        if a.weights is not None:
            weight = expand_to_pairs((a.masks.T * a.weights) @ b.masks)
        x, is_x_imprecise = _compute_marginals(a, b, weight)
        y, is_y_imprecise = (x, is_x_imprecise) if a is b else _compute_marginals(b, a, weight.T)
        product = a.deviations.T @ b.deviations - weight * x.offset * y.offset.T
        _recenter_pairs(a, b, x, product, is_x_imprecise)
        _recenter_pairs(b, a, y, product.T, is_y_imprecise)
        return Moments(len(a.x), pair_counts, weight, x, y.T, product)

    @_ignore_overflow
    def __add__(self, other: Moments) -> Moments:
        weight = self.pair_weights + other.pair_weights
        fraction = _divide_or_zero(other.pair_weights, weight)
        # w1 w2 / (w1 + w2), which multiplies the squared delta.
        factor = self.pair_weights * fraction
        x, x_delta = self.x.merge(other.x, fraction, factor)
        y, y_delta = self.y.merge(other.y, fraction, factor)
        product = factor * x_delta * y_delta
        product += self.cross_product
        product += other.cross_product
        pair_counts = self.pair_counts + other.pair_counts
        return Moments(self.row_count + other.row_count, pair_counts, weight, x, y, product)

    def compute_correlation(self) -> Floats:
        """Return Pearson's r, or NaN where either column is constant on the pair's rows."""

        def compute_norm(marginals: Marginals) -> Floats:
            tolerance = self.pair_weights * (_ROUNDING_TOLERANCE * marginals.max_deviation) ** 2
            has_variance = marginals.square_sum > tolerance
            return np.sqrt(np.where(has_variance, marginals.square_sum, np.nan))

        return np.clip(self.cross_product / compute_norm(self.x) / compute_norm(self.y), -1.0, 1.0)


def _compute_marginals(
    a: CenteredBlock, b: CenteredBlock, weight: Floats
) -> tuple[Marginals, Bools]:
    """Return the marginals of ``a`` by column of ``b``, and the mask of imprecise pairs."""
    sums, raw_square_sums = a.deviation_sums[:, None], a.square_sums[:, None]
    if b.masks.shape[1] > 1:  # Subtract the rows where a column of b is missing.
        sums = (sums - (b.missing_mask @ a.weighted_deviations).T).take(b.mask_indices, axis=1)
        raw_square_sums = (raw_square_sums - (b.missing_mask @ a.squared_deviations).T).take(
            b.mask_indices, axis=1
        )
    offset = _divide_or_zero(sums, weight)
    square_sum = np.where(weight > 0, raw_square_sums - sums * offset, 0.0)
    has_cancellation = square_sum < _CANCELLATION_THRESHOLD * a.square_sums[:, None]
    is_imprecise = has_cancellation & (b.mask_indices > 0) & (weight > 0)
    column_statistics = a.total_weight[:, None], a.center[:, None], a.max_deviation[:, None]
    return Marginals(*column_statistics, offset, square_sum), is_imprecise


def _recenter_pairs(
    a: CenteredBlock, b: CenteredBlock, marginals: Marginals, product: Floats, is_imprecise: Bools
) -> None:
    """Recompute in place the ``is_imprecise`` pairs, whose rows are far from ``a.center``."""
    for j in np.flatnonzero(is_imprecise.any(axis=0)):
        row_indices = np.flatnonzero(b.masks[:, b.mask_indices[j]])
        column_indices = np.flatnonzero(is_imprecise[:, j])
        weights = None if a.weights is None else a.weights[row_indices]
        sub_a = CenteredBlock(a.x[np.ix_(row_indices, column_indices)], weights)
        sub_b = CenteredBlock(b.x[row_indices, j, None], weights)
        sub_marginals, _ = _compute_marginals(sub_a, sub_b, sub_a.total_weight[:, None])
        center_shift = sub_a.center - a.center[column_indices]
        marginals.offset[column_indices, j] = sub_marginals.offset[:, 0] + center_shift
        marginals.square_sum[column_indices, j] = sub_marginals.square_sum[:, 0]
        b_sums = sub_a.masks.T @ sub_b.weighted_deviations
        correction = sub_marginals.offset * b_sums[sub_a.mask_indices]
        product[column_indices, j] = (sub_a.deviations.T @ sub_b.deviations - correction)[:, 0]


def _divide_or_zero(a: Floats, b: Floats) -> Floats:
    return a / np.where(b > 0, b, np.inf)


_MAX_PRODUCT_DENSITY = 0.05
"""At this density, a sparse product does 1 in 400 of the multiplications of a dense one."""

_MIN_SPARSE_WIDTH = 256  # With fewer, the dense product is faster than the conversion to CSR.
_SAMPLE_ROW_COUNT = 64


def to_sparse(x: Floats, extra_column: Floats | None = None) -> Any:
    """Return a CSR array, or None if ``x`` is narrow, is dense, or has a non-finite value.

    ``extra_column`` is appended as the last column.
    """
    sample = x[:: len(x) // _SAMPLE_ROW_COUNT + 1]
    if (
        x.shape[1] < _MIN_SPARSE_WIDTH
        or np.count_nonzero(sample) > 2 * _MAX_PRODUCT_DENSITY * sample.size
    ):
        return None
    flat_indices = np.flatnonzero(x != 0)
    if len(flat_indices) > _MAX_PRODUCT_DENSITY * x.size:
        return None
    row_indices, column_indices = np.divmod(flat_indices, x.shape[1])
    if not np.isfinite(values := x[row_indices, column_indices]).all():
        return None
    indptr = np.searchsorted(row_indices, np.arange(len(x) + 1))
    matrix = csr_array((values, column_indices, indptr), shape=x.shape)
    if extra_column is not None:
        matrix = hstack([matrix, csr_array(extra_column[:, None])], format="csr")
    return csr_array(matrix)


class SparseRows(NamedTuple):
    """Two sets of columns of the same rows, as CSR arrays."""

    a: Any
    b: Any
    weights: Floats | None


@dataclass(frozen=True)
class LazyMoments:
    """Accumulated moments, plus sparse rows that are buffered while smaller than their moments."""

    accumulated_moments: Moments | None = None
    pending_rows: tuple[SparseRows, ...] = ()
    entry_count: int = 0
    """The number of stored values and rows in ``pending_rows``."""

    @staticmethod
    def from_sparse(a: Any, b: Any, weights: Floats | None) -> LazyMoments:
        return LazyMoments(None, (SparseRows(a, b, weights),), a.nnz + b.nnz + a.shape[0])

    def __add__(self, other: LazyMoments) -> LazyMoments:
        pending_rows = self.pending_rows + other.pending_rows
        entry_count = self.entry_count + other.entry_count
        moments = _add_moments(self.accumulated_moments, other.accumulated_moments)
        merged_moments = LazyMoments(moments, pending_rows, entry_count)
        if pending_rows and entry_count > pending_rows[0].a.shape[1] * pending_rows[0].b.shape[1]:
            return LazyMoments(merged_moments.to_moments())
        return merged_moments

    def to_moments(self) -> Moments:
        pending_moments = _compute_moments(self.pending_rows) if self.pending_rows else None
        moments = _add_moments(self.accumulated_moments, pending_moments)
        assert moments is not None
        return moments


def _add_moments(a: Moments | None, b: Moments | None) -> Moments | None:
    return a + b if a and b else a or b


@_ignore_overflow
def _compute_moments(chunks: tuple[SparseRows, ...]) -> Moments:
    weights = np.concatenate([resolve_weights(w, a.shape[0]) for a, _, w in chunks])
    a, x = _center_columns([rows.a for rows in chunks], weights)
    is_square = all(rows.a is rows.b for rows in chunks)
    b, y = (a, x) if is_square else _center_columns([rows.b for rows in chunks], weights)
    product = (a.T.tocsr() @ b).toarray()
    product -= x.total_weight * x.offset * y.offset.T
    pair_counts = np.full((1, 1), float(len(weights)))
    return Moments(len(weights), pair_counts, x.total_weight, x, y.T, product)


def _center_columns(chunks: list[Any], weights: Floats) -> tuple[Any, Marginals]:
    """Return the rows, centered and scaled by sqrt(weight), and the columns' statistics.

    If 0 has half of a column's weight, it is within a standard deviation of the mean, and is used
    as the center without loss of precision. Only the other columns are shifted, and become dense.
    """
    x, total_weight = csr_array(vstack(chunks, format="csr")), weights.sum()
    row_count, width = x.shape
    inverse_total = 1 / total_weight if total_weight > 0 else 0.0
    csc_matrix = x.tocsc()
    low, high = (
        bound.toarray().ravel() for bound in (csc_matrix.min(axis=0), csc_matrix.max(axis=0))
    )
    is_dense = np.bincount(x.indices, weights.repeat(np.diff(x.indptr)), width) > total_weight / 2
    center = np.where(is_dense, np.clip(x.T @ weights * inverse_total, low, high), 0.0)
    if is_dense.any():
        x = x - csr_array(np.ones((row_count, 1))) @ csr_array(center[None])

    sums, sqrt_weights = x.T @ weights, np.sqrt(weights).repeat(np.diff(x.indptr))
    x = csr_array((x.data * sqrt_weights, x.indices, x.indptr), shape=x.shape)
    offset = sums * inverse_total
    square_sum = np.bincount(x.indices, x.data**2, width) - sums * offset
    column_statistics = center, np.maximum(high - center, center - low), offset, square_sum
    return x, Marginals(
        np.full((1, 1), total_weight), *(vector[:, None] for vector in column_statistics)
    )
