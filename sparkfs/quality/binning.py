"""Bin edges for every column, and weighted histograms by group of rows.

The bins have the finest resolution that the column allows. `divergence` merges sparse bins.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
lazy import scipy.sparse

from sparkfs._core.arrays import TIE_TOLERANCE, Bools, Floats, Ints, compute_offsets
from sparkfs._core.jit import kernel
from sparkfs._core.sparse import CscMatrix, reduce_columns
from sparkfs._data.weights import compute_effective_sizes
from sparkfs.quality.columns import SparseColumns
from sparkfs.quality.divergence import MAX_BINS, BinTerms, compute_bin_terms
from sparkfs.quality.sketch import compute_capacity

MIN_PERIOD_FRACTION = 0.05
"""A period's minimum fraction of the rows: a quarter of that of five equal periods."""

_MIN_FREQUENT_FRACTION = 0.01
"""A value in this fraction of the rows gets its own bin. It exceeds 1 / 365, a day's fraction."""


@dataclass(frozen=True)
class HistogramBins:
    """A column with k edges has k + 2 bins, the last of which is for missing values.

    A numeric bin includes its upper edge. The edges of a categorical column are its levels, and
    the next bin pools all other levels.
    """

    edge_offsets: Ints
    edges: Floats
    is_categorical: Bools

    @staticmethod
    def from_sample(
        sample: SparseColumns, is_reference: Bools, is_categorical: Bools
    ) -> HistogramBins:
        """Compute the edges from ``sample``, a result of `SparseColumns.sort_values`.

        Numeric edges are the weighted deciles of the ``is_reference`` rows. Levels and frequent
        values come from all rows of ``sample``, so one outside the reference rows also has a bin.
        """
        weights = np.column_stack([sample.weights, sample.weights * is_reference])
        weights[sample.is_null] = 0.0
        edge_counts, edges = _find_edges(
            sample.entries, weights, weights.sum(axis=0), is_categorical
        )

        slots = np.repeat(np.arange(sample.width), edge_counts)
        edge_chunks = [(slots, edges)]
        max_levels = compute_capacity(max(int(is_categorical.sum()), 1))
        for slot in np.flatnonzero(is_categorical).tolist():
            levels = _find_frequent_levels(sample.get_column(slot), weights[:, 0], max_levels)
            edge_chunks.append((np.full(len(levels), slot), levels))
        slots, edges = map(np.concatenate, zip(*edge_chunks, strict=True))
        edge_offsets = compute_offsets(np.bincount(slots, minlength=sample.width))
        return HistogramBins(edge_offsets, edges[np.argsort(slots, kind="stable")], is_categorical)

    @property
    def bin_offsets(self) -> Ints:
        """The global index of each column's first bin, followed by the total bin count."""
        return self.edge_offsets + 2 * np.arange(len(self.edge_offsets))

    @cached_property
    def zero_bin_ids(self) -> Ints:
        """The global index of the bin of each column's zeros."""
        negative_counts = reduce_columns(np.add, self.edges < 0, self.edge_offsets, 0)
        has_zero_edge = reduce_columns(np.logical_or, self.edges == 0, self.edge_offsets, False)
        is_pooled = self.is_categorical & ~has_zero_edge
        indices = np.where(is_pooled, np.diff(self.edge_offsets), negative_counts)
        return self.bin_offsets[:-1] + indices


@dataclass(frozen=True)
class Histograms:
    """The weight of each group of rows in each bin. The weight of zeros is the remainder."""

    stored_weights: Any
    """Groups x bins, as a sparse array: most bins of a wide Vector hold no stored value.

    Unless ``has_frequency_weights``, one more row per group holds the squared weights.
    """

    weight_sums: Floats
    """2 x the rows of ``stored_weights``: the sums over all rows and over the null Vectors."""

    has_frequency_weights: bool

    def __add__(self, other: Histograms) -> Histograms:
        stored_weights = self.stored_weights + other.stored_weights
        return replace(
            self, stored_weights=stored_weights, weight_sums=self.weight_sums + other.weight_sums
        )

    def compare_groups(self, bins: HistogramBins) -> Iterator[BinTerms]:
        """Yield the terms of each later group's divergence from the first."""
        group_sizes, offsets = self.weight_sums[0], bins.bin_offsets
        if not self.has_frequency_weights:
            # Weights are scaled so that they, and their squares, add up to the effective size.
            group_sizes = compute_effective_sizes(*group_sizes.reshape(2, -1))

        def compute_weights(group_index: int, offset: int = 0) -> Floats:
            return group_sizes[group_index] * self.compute_fractions(bins, offset + group_index)

        first_weights = compute_weights(0)
        for group_index in range(1, len(group_sizes)):
            bin_weights = np.stack([first_weights, compute_weights(group_index)])
            if self.has_frequency_weights:
                square_sums = bin_weights.sum(axis=0)
            else:
                square_sums = compute_weights(0, len(group_sizes)) + compute_weights(
                    group_index, len(group_sizes)
                )
            pair_sizes = group_sizes[[0, group_index]]
            yield compute_bin_terms(
                bin_weights, square_sums, pair_sizes, offsets, bins.is_categorical
            )

    def compute_fractions(self, bins: HistogramBins, row_index: int = 0) -> Floats:
        """Return each bin's fraction of its column, in one row of ``stored_weights``."""
        weight, null_weight = self.weight_sums[:, row_index]
        fractions = self.stored_weights[[row_index]].toarray().ravel() / weight
        fractions[bins.bin_offsets[1:] - 1] += null_weight / weight
        zero_fractions = 1 - np.add.reduceat(fractions, bins.bin_offsets[:-1])
        fractions[bins.zero_bin_ids] += np.where(
            zero_fractions > TIE_TOLERANCE, zero_fractions, 0.0
        )
        return fractions


class HistogramBuilder:
    """Accumulates one task's `Histograms` in place."""

    def __init__(self, bins: HistogramBins, group_count: int, has_frequency_weights: bool) -> None:
        self._bins, self._has_frequency_weights = bins, has_frequency_weights
        shape = 1 if has_frequency_weights else 2, group_count
        self._stored_weights = np.zeros((*shape, bins.bin_offsets[-1]))
        self._weight_sums = np.zeros((2, *shape))

    def add_rows(self, columns: SparseColumns, group_ids: Ints) -> None:
        bins, entries = self._bins, columns.entries
        for index, bin_weights in enumerate(self._stored_weights):
            weights = columns.weights ** (index + 1)
            _fill_histograms(
                entries,
                group_ids,
                weights,
                bins.edge_offsets,
                bins.edges,
                bins.is_categorical,
                bin_weights,
            )
            self._weight_sums[0, index] += np.bincount(group_ids, weights, len(bin_weights))
            self._weight_sums[1, index] += np.bincount(
                group_ids, weights * columns.is_null, len(bin_weights)
            )

    def build_histograms(self) -> Histograms:
        stored_weights = scipy.sparse.csr_array(
            self._stored_weights.reshape(-1, self._stored_weights.shape[-1])
        )
        return Histograms(
            stored_weights, self._weight_sums.reshape(2, -1), self._has_frequency_weights
        )


def merge_small_periods(row_counts: Floats) -> Ints:
    """Merge each small period into its smaller neighbor, and return each period's new index.

    A time with many rows, such as the date of an initial load, produces small adjacent periods
    whose sampling error inflates every column's PSI. At least two periods remain.
    """
    period_ids = np.arange(len(row_counts))
    while len(sizes := np.bincount(period_ids, row_counts)) > 2:
        if sizes[min_index := sizes.argmin()] >= MIN_PERIOD_FRACTION * sizes.sum():
            break
        previous_size, _, next_size = np.r_[np.inf, sizes, np.inf][min_index : min_index + 3]
        period_ids[period_ids >= min_index + (next_size < previous_size)] -= 1
    return period_ids


def _find_frequent_levels(column: Floats, weights: Floats, max_count: int) -> Floats:
    """Return the ``max_count`` levels with the largest weight, sorted."""
    is_present = ~np.isnan(column)
    levels, indices = np.unique(column[is_present], return_inverse=True)
    order = np.argsort(-np.bincount(indices, weights[is_present]), kind="stable")
    return np.sort(levels[order[:max_count]])


@kernel
def _find_edges(
    matrix: CscMatrix, weights: Floats, weight_totals: Floats, is_categorical: Bools
) -> tuple[Ints, Floats]:
    """Return each numeric column's edge count, and the edges. Each column's values are sorted.

    ``weights`` is rows x 2, for all rows and for the reference rows, and ``weight_totals`` has its
    sums. A frequent value gets its own bin, as does each value of a low-cardinality column.
    Otherwise special codes such as -9 and -8 would share a bin, with each other or with ordinary
    values.
    """
    offsets, values, row_indices = matrix
    width, max_length = len(offsets) - 1, 0
    for j in range(width):
        max_length = max(max_length, offsets[j + 1] - offsets[j])
    max_edges = MAX_BINS + 2 * int(1 / _MIN_FREQUENT_FRACTION + MAX_BINS)
    edges = np.zeros(min(max_edges * width, 2 * (len(values) + width)))
    edge_counts, edge_count = np.zeros(width, np.int64), 0
    distinct_values, weight_sums = np.zeros(max_length + 1), np.zeros((max_length + 1, 2))
    for j in range(width):
        if is_categorical[j]:
            continue
        entry_slice = slice(offsets[j], offsets[j + 1])
        value_count = _sum_by_value(
            values[entry_slice],
            row_indices[entry_slice],
            weights,
            weight_totals,
            distinct_values,
            weight_sums,
        )
        total_weight = reference_weight = cumulative_weight = 0.0
        for i in range(value_count):
            total_weight = total_weight + weight_sums[i, 0]
            reference_weight = reference_weight + weight_sums[i, 1]
        decile, first_index = 1, edge_count
        for i in range(value_count):
            cumulative_weight += weight_sums[i, 1]
            is_frequent = (
                value_count <= MAX_BINS
                or weight_sums[i, 0] >= _MIN_FREQUENT_FRACTION * total_weight
            )
            is_edge = is_frequent
            while (
                decile < MAX_BINS
                and cumulative_weight * MAX_BINS > (decile - TIE_TOLERANCE) * reference_weight
            ):
                decile, is_edge = decile + 1, True
            if is_frequent:
                edges[edge_count] = np.nextafter(distinct_values[i], -np.inf)
                edge_count += 1
            if is_edge:
                edges[edge_count] = distinct_values[i]
                edge_count += 1
        edge_counts[j] = edge_count - first_index
    return edge_counts, edges[:edge_count]


@kernel
def _sum_by_value(
    values: Floats,
    row_indices: Ints,
    weights: Floats,
    weight_totals: Floats,
    distinct_values: Floats,
    sums: Floats,
) -> int:
    """Write a column's ``distinct_values`` and their weight ``sums``, and return their count.

    ``row_indices`` has the row index of each of ``values``. All other rows have the value 0.
    """
    zero_weight, zero_reference_weight = weight_totals[0], weight_totals[1]
    for row_index in row_indices:
        zero_weight -= weights[row_index, 0]
        zero_reference_weight -= weights[row_index, 1]
    value_count, has_pending_zeros = 0, zero_weight > TIE_TOLERANCE * weight_totals[0]
    for i in range(len(values) + 1):
        x = values[i] if i < len(values) else np.nan
        if has_pending_zeros and not x < 0:
            distinct_values[value_count], sums[value_count, 0] = 0.0, zero_weight
            has_reference_zeros = zero_reference_weight > TIE_TOLERANCE * weight_totals[1]
            sums[value_count, 1] = zero_reference_weight if has_reference_zeros else 0
            value_count, has_pending_zeros = value_count + 1, False
        if np.isnan(x):
            break
        if value_count == 0 or x != distinct_values[value_count - 1]:
            distinct_values[value_count], sums[value_count, 0], sums[value_count, 1] = x, 0.0, 0.0
            value_count += 1
        sums[value_count - 1, 0] += weights[row_indices[i], 0]
        sums[value_count - 1, 1] += weights[row_indices[i], 1]
    return value_count


@kernel
def _fill_histograms(
    matrix: CscMatrix,
    group_ids: Ints,
    weights: Floats,
    edge_offsets: Ints,
    edges: Floats,
    is_categorical: Bools,
    bin_weights: Floats,
) -> None:
    offsets, values, row_indices = matrix
    for j in range(len(offsets) - 1):
        start, end = edge_offsets[j], edge_offsets[j + 1]
        for i in range(offsets[j], offsets[j + 1]):
            x, low, high = values[i], start, end
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if edges[middle] < x else (low, middle)
            if np.isnan(x):
                low = end + 1
            elif is_categorical[j] and low < end and edges[low] != x:
                low = end
            bin_weights[group_ids[row_indices[i]], low + 2 * j] += weights[row_indices[i]]
