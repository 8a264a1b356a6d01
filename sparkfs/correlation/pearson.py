"""The matrix of associations between all slots, and its numeric part: Pearson's r in tiles.

A wide matrix is split into tiles, which different executors merge and finalize.
"""

from dataclasses import dataclass, replace

import numpy as np

from sparkfs._core.arrays import Bools, Floats, Ints
from sparkfs._core.collection import Pairs
from sparkfs._core.moments import CenteredBlock, LazyMoments, Moments, to_sparse
from sparkfs._data.batch import Batch

_ROW_COUNT_THRESHOLD = 5  # A pair needs more shared rows than this, unless it shares all rows.
_OVERLAP_TOLERANCE = 1e-12
_ZERO_TOLERANCE = 1e-13  # A smaller association is rounding error, and must not break a tie.
_TILE_WIDTH = 512


@dataclass(frozen=True)
class Tile:
    """A submatrix of associations, and the mask of pairs with sufficient overlapping rows."""

    values: Floats
    is_valid: Bools
    present_weights: Floats | None = None
    """For each row slot, the total weight of its non-missing values. None if it is not measured."""

    @staticmethod
    def from_values(
        values: Floats, pair_counts: Floats, row_count: int, overlap: Floats, min_overlap: float
    ) -> Tile:
        """Create a tile. ``overlap`` is the weighted Jaccard index of a pair's non-missing rows."""
        has_support = (pair_counts > _ROW_COUNT_THRESHOLD) | (pair_counts == row_count)
        is_valid = has_support & (overlap >= min_overlap - _OVERLAP_TOLERANCE) & ~np.isnan(values)
        return Tile(np.where(np.abs(values) < _ZERO_TOLERANCE, 0.0, values), is_valid)


class AssociationMatrix:
    """``value`` is NaN where undefined. ``is_valid[i, j]`` is whether i can make j redundant."""

    def __init__(self, width: int) -> None:
        self.values = np.full((width, width), np.nan)
        self.is_valid = np.zeros((width, width), dtype=bool)
        self.present_weights = np.zeros(width)

    def set_tile(
        self, row_slots: Ints, column_slots: Ints, tile: Tile, is_symmetric: bool = True
    ) -> None:
        values = tile.values
        if np.array_equal(row_slots, column_slots):
            values = np.triu(values) + np.triu(values, 1).T
        (
            self.values[np.ix_(row_slots, column_slots)],
            self.values[np.ix_(column_slots, row_slots)],
        ) = (
            values,
            values.T,
        )
        self.is_valid[np.ix_(row_slots, column_slots)] = tile.is_valid
        if is_symmetric:
            self.is_valid[np.ix_(column_slots, row_slots)] = tile.is_valid.T
        if tile.present_weights is not None:
            self.present_weights[row_slots] = tile.present_weights

    def take_submatrix(self, slots: Ints) -> Floats:
        """Return the submatrix of ``slots``, with NaN where ``is_valid`` is false."""
        indices = np.ix_(slots, slots)
        values = np.where(self.is_valid[indices], self.values[indices], np.nan)
        np.fill_diagonal(values, 1.0)
        return values

    def fill_missing(self, other: AssociationMatrix) -> None:
        """Copy from ``other`` the pairs whose ``values`` is NaN."""
        is_missing = np.isnan(self.values)
        np.copyto(self.values, other.values, where=is_missing)
        np.copyto(self.is_valid, other.is_valid, where=is_missing)


class PearsonAggregator:
    """One pass for the correlations between ``slots``, and their standard deviations."""

    def __init__(self, slots: Ints, min_overlap: float) -> None:
        group_count = -(-len(slots) // _TILE_WIDTH)
        self._slot_groups = np.array_split(slots, group_count) if group_count else []
        self._tile_indices = [(i, j) for i in range(group_count) for j in range(i, group_count)]
        self._min_overlap = min_overlap
        self.nbytes = self.estimate_bytes(len(slots))

    @staticmethod
    def estimate_bytes(width: int) -> int:
        """Return a task's maximum state size: seven half matrices, if no column is complete."""
        return 7 * 8 * width * (width + min(width, _TILE_WIDTH)) // 2

    def compute_states(self, batch: Batch) -> Pairs[LazyMoments]:
        if (sparse_values := to_sparse(batch.values)) is not None:
            submatrices = [sparse_values[:, slots] for slots in self._slot_groups]
            for key, (i, j) in enumerate(self._tile_indices):
                yield key, LazyMoments.from_sparse(submatrices[i], submatrices[j], batch.weights)
            return
        values, weights = batch.values, batch.weights
        submatrices = [CenteredBlock(_take_columns(values, s), weights) for s in self._slot_groups]
        for key, (i, j) in enumerate(self._tile_indices):
            yield key, LazyMoments(Moments.from_blocks(submatrices[i], submatrices[j]))

    def finalize(self, state: LazyMoments) -> tuple[Tile, Floats]:
        moments = state.to_moments()
        weight, pair_counts = moments.pair_weights, moments.pair_counts
        with np.errstate(all="ignore"):
            overlap = weight / (moments.x.total_weight + moments.y.total_weight - weight)
            values = moments.compute_correlation()
            variance = moments.x.square_sum / weight * pair_counts / (pair_counts - 1)
            deviations = np.sqrt(np.broadcast_to(variance, values.shape).diagonal())
        tile = Tile.from_values(values, pair_counts, moments.row_count, overlap, self._min_overlap)
        return replace(tile, present_weights=np.ravel(moments.x.total_weight)), deviations

    def fill_matrix(
        self, matrix: AssociationMatrix, results: dict[int, tuple[Tile, Floats]]
    ) -> Floats:
        """Write the tiles into ``matrix``, and return each slot's standard deviation, or NaN."""
        deviations = np.full(len(matrix.values), np.nan)
        for key, (i, j) in enumerate(self._tile_indices):
            tile, tile_deviations = results.pop(key)
            matrix.set_tile(self._slot_groups[i], self._slot_groups[j], tile)
            if i == j:
                deviations[self._slot_groups[i]] = tile_deviations
        return deviations


def _take_columns(values: Floats, slots: Ints) -> Floats:
    if slots[-1] - slots[0] + 1 == len(slots):
        return values[:, slots[0] : slots[-1] + 1]
    return values.take(slots, axis=1)
