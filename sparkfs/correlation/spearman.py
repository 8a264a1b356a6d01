"""Replace values by their mid-ranks among each column's non-missing values.

Up to `MAX_EXACT_RANK_ROWS` rows, slices of entire columns are sorted, in two shuffles at any width.
Above that, a column is split into about 2,000 ordered cells, one pass counts the cells exactly, and
a value takes the mid-rank of its cell. Only the order within a cell is lost, which changes a
correlation by about 1e-4, or by 0.005 / sqrt(m) where a pair shares only m rows.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from sparkfs._core.arrays import Floats, Ints, compute_midpoints, resolve_weights
from sparkfs._core.collection import Pairs, PartitionedCollection
from sparkfs._core.log_buckets import count_log_bins, to_log_bins
from sparkfs._core.sparse import MAX_SPARSE_DENSITY
from sparkfs._data.batch import Batch

MAX_EXACT_RANK_ROWS = 100_000

_COLUMN_SLICE_BYTES = 8 << 20
_ROW_SLICE_BYTES = 16 << 20
_PRECISION_BITS = 5
_CELL_COUNT = count_log_bins(_PRECISION_BITS)
_MAX_VARIANCE_LOSS = 1e-4
_CPU_CACHE_VALUE_COUNT = 1 << 16


def compute_mid_ranks(x: Floats, weights: Floats | None = None) -> Floats:
    """Return the weight of all smaller values plus half that of equal ones. NaN is preserved."""
    order = np.argsort(x)[: np.count_nonzero(~np.isnan(x))]
    sorted_x = x[order]
    tie_ids = np.cumsum(np.diff(sorted_x, prepend=sorted_x[:1]) != 0)
    tie_weights = np.bincount(tie_ids, None if weights is None else weights[order])
    ranks = np.full(len(x), np.nan)
    ranks[order] = compute_midpoints(tie_weights)[tie_ids]
    return ranks


def _compute_signed_ranks(x: Floats, weights: Floats | None) -> Floats:
    """Return the mid-ranks minus that of 0. Only nonzero values are sorted; zeros remain 0."""
    is_zero = x == 0
    if not is_zero.any():
        return compute_mid_ranks(x, weights)
    indices, w = np.flatnonzero(~is_zero), resolve_weights(weights, len(x))
    ranks = compute_mid_ranks(np.r_[0.0, x[indices]], np.r_[w @ is_zero, w[indices]])
    signed_ranks = np.zeros(len(x))
    signed_ranks[indices] = ranks[1:] - ranks[0]
    return signed_ranks


class _SparsePickledBatch(Batch):
    """A Batch for a shuffle, which pickles only its nonzero values if it is sparse."""

    def __reduce__(self) -> tuple[Any, ...]:
        fields, is_nonzero = (self.keys, self.roles), self.values != 0
        if np.count_nonzero(is_nonzero) > MAX_SPARSE_DENSITY * is_nonzero.size:
            return Batch, (self.values, *fields)
        indices = np.nonzero(is_nonzero)
        entries = np.array(indices, np.int32), self.values[indices]
        return _unpickle_batch, (self.values.shape, *entries, *fields)


def _unpickle_batch(
    shape: tuple[int, int], indices: Ints, nonzero_values: Floats, *fields: Any
) -> Batch:
    values = np.zeros(shape)
    values[tuple(indices)] = nonzero_values
    return Batch(values, *fields)


def compute_exact_ranks(
    batches: PartitionedCollection[Batch], row_count: int, width: int
) -> PartitionedCollection[Batch]:
    nbytes = 8 * row_count * width
    split_count = min(max(nbytes // _COLUMN_SLICE_BYTES + 1, batches.core_count), width)
    row_slice_count = nbytes // _ROW_SLICE_BYTES + 1

    def split_columns(_: int, batch: Batch) -> Pairs[Batch]:
        for split_index, values in enumerate(np.array_split(batch.values, split_count, axis=1)):
            yield split_index, _SparsePickledBatch(values.T.copy().T, batch.keys, batch.roles)

    def rank_columns(split_index: int, batches: Iterator[Batch]) -> Pairs[tuple[int, Batch]]:
        batch = Batch.concatenate(list(batches))
        batch = batch.select_rows(np.argsort(batch.keys))  # Align the rows of all splits.
        columns = np.ascontiguousarray(batch.values.T)
        ranks = [_compute_signed_ranks(x, batch.weights) for x in columns]
        ranked_batch = replace(batch, values=np.array(ranks).T)
        for slice_index in range(row_slice_count):
            rows = ranked_batch.select_rows(slice(slice_index, None, row_slice_count))
            yield slice_index, (split_index, _SparsePickledBatch(**vars(rows)))

    def join_columns(batches: Iterator[tuple[int, Batch]]) -> Batch:
        batch_by_split = dict(batches)
        values = np.hstack([batch_by_split[i].values for i in range(split_count)])
        return replace(batch_by_split[0], values=values)

    splits = batches.flat_map(split_columns).group_by_key(min(split_count, batches.core_count))
    ranked_slices = splits.flat_map(rank_columns)
    return ranked_slices.group_by_key(min(row_slice_count, batches.core_count)).map(join_columns)


class RankGrid:
    """Approximates ranks by ordered cells, derived from a sorted sample of each column.

    Most columns get logarithmic cells around their median. Where those would tie too many values,
    as with two tight clusters far apart, the cells follow the sample's quantiles instead, which
    costs a binary search. ``is_quantile_grid`` does so for all columns. They depend only on a
    column's order, so x and exp(x) get exactly the same ranks.
    """

    def __init__(self, samples: list[Floats], is_quantile_grid: bool = False) -> None:
        width = len(samples)
        self._center, self._scale = np.zeros(width), np.ones(width)
        self._knots: dict[int, Floats] = {}
        self.nbytes = 8 * width * (_CELL_COUNT + 1)
        for slot, sample in enumerate(samples):
            if len(sample) == 0:
                continue
            self._center[slot] = sample[len(sample) // 2]
            deviations = sample - self._center[slot]
            if deviations.any():
                self._scale[slot] = np.median(np.abs(deviations[deviations != 0]))
            cell_ids = to_log_bins(deviations / self._scale[slot], _PRECISION_BITS)
            if is_quantile_grid or _compute_variance_loss(sample, cell_ids) > _MAX_VARIANCE_LOSS:
                # Index from both ends, so that x and -x are split at the same rows.
                indices = np.linspace(0, (len(sample) - 1) / 2, _CELL_COUNT // 4).astype(np.intp)
                self._knots[slot] = np.union1d(sample[indices], sample[-1 - indices])

    def compute_states(self, batch: Batch) -> Pairs[Floats]:
        cell_ids = self._find_cells(batch.values)
        weights = None if batch.weights is None else np.repeat(batch.weights, cell_ids.shape[1])
        cell_count = len(self._center) * (_CELL_COUNT + 1)
        yield 0, np.bincount(cell_ids.ravel(), weights, cell_count).astype(float)

    @staticmethod
    def finalize(cell_weights: Floats) -> Floats:
        """Return each cell's rank. float32 is sufficient, and halves the bytes sent to a task."""
        weights = cell_weights.reshape(-1, _CELL_COUNT + 1)
        total_weight = np.maximum(weights[:, :-1].sum(axis=1, keepdims=True), np.finfo(float).tiny)
        ranks = np.full(weights.shape, np.nan, dtype=np.float32)
        midpoints = compute_midpoints(weights[:, :-1]) / total_weight
        # The median's cell gets rank 0, so a sparse column stays sparse.
        median_ids = (np.cumsum(weights[:, :-1], axis=1) / total_weight >= 0.5).argmax(
            axis=1, keepdims=True
        )
        ranks[:, :-1] = midpoints - np.take_along_axis(midpoints, median_ids, axis=1)
        return ranks.ravel()  # type: ignore[return-value]

    def rank_batch(self, batch: Batch, ranks: Floats) -> Batch:
        return replace(batch, values=ranks.take(self._find_cells(batch.values)).astype(float))

    def _find_cells(self, values: Floats) -> Ints:
        """Return each value's global cell index. A column's last cell is for missing values."""
        cell_ids = np.empty(values.shape, dtype=np.int64)
        offsets = np.arange(values.shape[1], dtype=np.int32) * (_CELL_COUNT + 1)
        step = max(_CPU_CACHE_VALUE_COUNT // values.shape[1], 1)
        for start in range(0, len(values), step):
            x = values[start : start + step]
            local_ids = to_log_bins((x - self._center) / self._scale, _PRECISION_BITS)
            np.copyto(local_ids, _CELL_COUNT, where=np.isnan(x))
            np.add(local_ids, offsets, out=cell_ids[start : start + step])
        for slot, knots in self._knots.items():
            x = values[:, slot]
            knot_indices = np.searchsorted(knots, x)
            local_ids = 2 * knot_indices + (knots.take(knot_indices, mode="clip") == x)
            cell_ids[:, slot] = offsets[slot] + np.where(np.isnan(x), _CELL_COUNT, local_ids)
        return cell_ids


def _compute_variance_loss(sample: Floats, cell_ids: np.ndarray) -> float:
    """Return the fraction of the rank variance that is lost by tying the values of each cell."""

    def compute_tie_term(x: np.ndarray) -> float:
        run_lengths = np.diff(np.flatnonzero(np.r_[True, x[1:] != x[:-1], True]))
        return float(np.sum((run_lengths / len(x)) ** 3))

    tie_term = compute_tie_term(sample)
    return (compute_tie_term(cell_ids) - tie_term) / max(1 - tie_term, 1e-12)
