"""Cramér's V between categorical columns, and their correlation ratio to numeric columns.

Both are corrected for the bias of high cardinality (Bergsma 2013; Kelley 1935). Rare levels are
pooled, so that an identifier has no association. One pass costs O(rows) for each pair; the state
is a table of levels x levels, or of levels x numeric columns.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse

from sparkfs._core.arrays import Floats, Ints, compute_offsets
from sparkfs._core.collection import Pairs
from sparkfs._data.batch import Batch
from sparkfs._data.statistics import MAX_LEVELS, Levels, TableStatistics
from sparkfs.correlation.pearson import AssociationMatrix, Tile

_MAX_TOTAL_LEVELS = 8000  # Divided equally among the columns, within the bounds below.
_LEVEL_COUNT_RANGE = (16, 256)
_MIN_FREQUENCY_RANGE = (2, 5)  # A level needs 5% of the rows, clipped to this range.
_VARIANCE_TOLERANCE = 1e-10  # A centered sum of squares below this fraction of the raw one is 0.


def compute_level_limits(column_count: int, row_count: int) -> tuple[int, int]:
    """Return a column's maximum count of unpooled levels, and the minimum rows per level."""
    max_levels = np.clip(_MAX_TOTAL_LEVELS // column_count, *_LEVEL_COUNT_RANGE)
    return int(max_levels), int(np.clip(row_count // 20, *_MIN_FREQUENCY_RANGE))


@dataclass(frozen=True)
class _LevelSums:
    """Sums by the level of one categorical column. The last level is for missing values."""

    column_index: int
    values: Floats

    def __add__(self, other: _LevelSums) -> _LevelSums:
        return replace(self, values=self.values + other.values)


class ContingencyAggregator:
    """The contingency tables of the slots in ``levels``, all from one pass.

    Binary numeric slots are cross-tabulated with them as categories. ``numeric_slots`` are summed
    by level, for the correlation ratio, over ``ratio_fraction`` of the rows. With
    ``is_standard_v``, Cramér's V is scaled by a pair's smaller level count, not by the larger.
    """

    def __init__(
        self,
        levels: Mapping[int, Levels],
        statistics: TableStatistics,
        numeric_slots: Ints,
        min_overlap: float,
        ratio_fraction: float = 1.0,
        is_standard_v: bool = False,
    ) -> None:
        self._ranges = statistics.slot_ranges
        self._row_count = statistics.row_count
        self._min_overlap, self._is_standard_v = min_overlap, is_standard_v
        self.categorical_slots = np.array(list(levels), dtype=np.int64)
        binary_slots = np.flatnonzero(self._ranges.is_binary)
        self.binary_slots = np.setdiff1d(binary_slots, self.categorical_slots)
        self.numeric_slots, self._ratio_fraction = numeric_slots, ratio_fraction

        max_levels, min_rows = compute_level_limits(len(levels), statistics.row_count)
        unpooled_counts = np.array(
            [min((v.row_counts >= min_rows).sum(), max_levels) for v in levels.values()]
        )
        level_counts = np.array(
            [len(v) if v.is_complete else MAX_LEVELS + 1 for v in levels.values()]
        )
        self.level_counts = np.minimum(level_counts, unpooled_counts + 1)
        """The level count of each categorical slot after pooling."""

        # The code order is: frequent levels, pooled rare levels, missing values.
        self._code_counts = np.r_[unpooled_counts + 2, np.full(len(self.binary_slots), 3)]
        self._pooled_counts = np.r_[
            np.maximum(level_counts - unpooled_counts - 1, 0), np.zeros(len(self.binary_slots))
        ]
        self._offsets = compute_offsets(self._code_counts)

        column_count = len(levels)
        widths = 2 * (self._offsets[-1] - self._offsets[:column_count]) + 5 * len(numeric_slots)
        self.nbytes = 8 * int(self._code_counts[:column_count] @ widths)

    def compute_states(self, batch: Batch) -> Pairs[_LevelSums]:
        codes = self._encode_values(batch.values)
        cell_ids = codes + self._offsets[:-1, None]
        column_count = len(self.categorical_slots)
        for i in range(column_count):
            width = self._offsets[-1] - self._offsets[i]
            flat_indices = (cell_ids[i:] + (codes[i] * width - self._offsets[i])).ravel()
            tables: list[Ints | Floats] = [
                np.bincount(flat_indices, minlength=self._code_counts[i] * width)
            ]
            if batch.weights is not None:
                weights = np.tile(batch.weights, len(codes) - i)
                tables.append(np.bincount(flat_indices, weights, self._code_counts[i] * width))
            yield (
                i,
                _LevelSums(
                    i, np.array(tables, dtype=float).reshape(-1, self._code_counts[i], width)
                ),
            )
        if len(self.numeric_slots):
            fraction = self._ratio_fraction
            row_mask = batch.keys / 2.0**64 < fraction if fraction < 1 else slice(None)
            sums = self._sum_by_level(
                batch.select_rows(row_mask), cell_ids[:column_count, row_mask]
            )
            for i in range(column_count):
                yield (
                    column_count + i,
                    _LevelSums(column_count + i, sums[:, self._offsets[i] : self._offsets[i + 1]]),
                )

    def finalize(self, table: _LevelSums) -> Tile:
        with np.errstate(all="ignore"):
            if table.column_index < len(self.categorical_slots):
                return self._compute_cramers_v(
                    table.column_index, table.values[0], table.values[-1]
                )
            return self._compute_correlation_ratio(*table.values)

    def fill_matrix(self, matrix: AssociationMatrix, tiles: dict[int, Tile]) -> AssociationMatrix:
        """Write Cramér's V into ``matrix``, and return the matrix of correlation ratios."""
        column_count = len(self.categorical_slots)
        slots = np.r_[self.categorical_slots, self.binary_slots]
        ratios = AssociationMatrix(len(matrix.values) if len(self.numeric_slots) else 0)
        for i in range(column_count):
            matrix.set_tile(slots[i : i + 1], slots[i:], tiles[i])
            if len(self.numeric_slots):
                ratios.set_tile(
                    slots[i : i + 1],
                    self.numeric_slots,
                    tiles[column_count + i],
                    is_symmetric=False,
                )
        return ratios

    def _encode_values(self, values: Floats) -> Ints:
        k = len(self.categorical_slots)
        x = np.ascontiguousarray(values.T[np.r_[self.categorical_slots, self.binary_slots]])
        is_missing = np.isnan(x)
        x[:k] = np.minimum(x[:k], self._code_counts[:k, None] - 2)
        x[k:] = x[k:] == self._ranges.high[self.binary_slots, None]
        return np.where(is_missing, self._code_counts[:, None] - 1, x).astype(np.int64)

    def _sum_by_level(self, batch: Batch, cell_ids: Ints) -> Floats:
        """Sum 1, w, w * x and w * x**2 by level where x is present, and w where it is missing."""
        low, high = self._ranges.low[self.numeric_slots], self._ranges.high[self.numeric_slots]
        scales = np.where(high > low, high - low, 1.0)
        x = (batch.values.take(self.numeric_slots, axis=1) - low) / scales
        is_present = ~np.isnan(x)
        x[~is_present] = 0.0
        k, n = cell_ids.shape
        w = 1.0 if batch.weights is None else batch.weights[:, None]
        one_hot = scipy.sparse.csc_array(
            (np.ones(k * n), cell_ids.T.ravel(), np.arange(0, k * n + 1, k)), (self._offsets[k], n)
        )
        terms = (1.0 * is_present, w * is_present, w * x, w * x * x, w * ~is_present)
        return np.array([one_hot @ term for term in terms])

    def _compute_cramers_v(self, index: int, counts: Floats, weights: Floats) -> Tile:
        """Compute Bergsma's corrected V between column ``index`` and it and each later column."""
        offsets = self._offsets[index:-1] - self._offsets[index]
        column_ids = np.repeat(np.arange(len(offsets)), self._code_counts[index:])
        missing_ids = offsets + self._code_counts[index:] - 1
        is_present = np.ones(len(column_ids))
        is_present[missing_ids] = 0.0

        def sum_by_column(x: Floats) -> Floats:
            return np.add.reduceat(x, offsets, axis=-1)

        table = weights[:-1] * is_present
        row_sums, column_sums = sum_by_column(table), table.sum(axis=0)
        n = sum_by_column(counts[:-1].sum(axis=0) * is_present)
        r, c = (row_sums > 0).sum(axis=0), sum_by_column((column_sums > 0).astype(float))
        terms = np.nansum((table / row_sums[:, column_ids]) * (table / column_sums), axis=0)
        phi2 = np.maximum(sum_by_column(terms) - 1 - (r - 1) * (c - 1) / (n - 1), 0.0)
        max_df = np.maximum(r, c) - 1
        df = np.minimum(r, c) - 1 if self._is_standard_v else max_df

        # Pooling could make a high-cardinality column equal to a low-cardinality one, so V is
        # capped at its maximum with the pooled levels counted separately.
        row_df, column_df = r - 1 + self._pooled_counts[index], c - 1 + self._pooled_counts[index:]
        df_ratio = np.minimum(row_df, column_df) / np.maximum(row_df, column_df)
        v2 = np.minimum(phi2 / (df - df**2 / (n - 1)), 1.0 if self._is_standard_v else df_ratio)
        values = np.where((np.minimum(r, c) > 1) & (max_df < n - 1), np.sqrt(v2), np.nan)
        union_weight = sum_by_column(weights.sum(axis=0)) - weights[-1, missing_ids]
        present_weights = row_sums.sum(axis=0)
        tile = self._create_tile(values, n, present_weights / union_weight)
        return replace(tile, present_weights=present_weights[:1])

    def _compute_correlation_ratio(
        self,
        row_counts: Floats,
        weights: Floats,
        x_sums: Floats,
        xx_sums: Floats,
        missing_weights: Floats,
    ) -> Tile:
        """Compute the square root of Kelley's epsilon squared, the bias-corrected eta squared."""
        n, total_weight = row_counts[:-1].sum(axis=0), weights[:-1].sum(axis=0)
        level_count = (row_counts[:-1] > 0).sum(axis=0)
        raw_ss = xx_sums[:-1].sum(axis=0)
        total_ss = raw_ss - x_sums[:-1].sum(axis=0) ** 2 / total_weight
        within_ss = np.maximum(raw_ss - np.nansum(x_sums[:-1] ** 2 / weights[:-1], axis=0), 0.0)
        epsilon2 = np.maximum(1 - within_ss / total_ss * (n - 1) / (n - level_count), 0.0)
        has_variance = total_ss > _VARIANCE_TOLERANCE * raw_ss
        is_defined = (level_count > 1) & (level_count < n) & has_variance
        union_weight = weights.sum(axis=0) + missing_weights[:-1].sum(axis=0)
        ratios = np.where(is_defined, np.sqrt(epsilon2), np.nan)
        return self._create_tile(ratios, n, total_weight / union_weight)

    def _create_tile(self, values: Floats, pair_counts: Floats, overlap: Floats) -> Tile:
        return Tile.from_values(
            values[None], pair_counts[None], self._row_count, overlap[None], self._min_overlap
        )
