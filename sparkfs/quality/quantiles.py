"""Summarize the distribution of every numeric column in one pass, in any order of rows.

Doubles that are equal except for their last ``shift`` bits form an interval. A column's ``shift``
is the minimum at which its nonzero values occupy at most ``capacity`` intervals. Each keeps its
maximum and its weight, so the cumulative weight at each maximum is exact.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sparkfs._core.arrays import Bools, Floats, Ints, compute_offsets
from sparkfs._core.jit import kernel
from sparkfs._core.sparse import CscMatrix
from sparkfs.quality.columns import CompactPickleMixin, SparseColumns
from sparkfs.quality.sketch import compute_capacity

_MIN_CAPACITY = 32
_FIBONACCI_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class QuantileSketch(CompactPickleMixin):
    is_numeric: Bools
    shifts: Ints
    offsets: Ints
    maximums: Floats
    weights: Floats
    """The intervals, unsorted. ``offsets`` has each column's offset."""

    @staticmethod
    def create_empty(is_numeric: Bools) -> QuantileSketch:
        offsets = np.zeros(len(is_numeric) + 1, dtype=np.int64)
        return QuantileSketch(is_numeric, offsets[1:], offsets, np.zeros(0), np.zeros(0))

    def add_rows(self, columns: SparseColumns) -> QuantileSketch:
        return self._add_entries(self.shifts.copy(), columns.entries, columns.weights)

    def __add__(self, other: QuantileSketch) -> QuantileSketch:
        indices = np.arange(len(other.weights), dtype=np.uint32)
        entries = CscMatrix(other.offsets, other.maximums, indices)
        return self._add_entries(np.maximum(self.shifts, other.shifts), entries, other.weights)

    def _add_entries(self, shifts: Ints, entries: CscMatrix, weights: Floats) -> QuantileSketch:
        capacity = max(compute_capacity(len(shifts)) // 4, _MIN_CAPACITY)
        lengths = (np.diff(self.offsets) + np.diff(entries.indptr)) * self.is_numeric
        max_count = np.minimum(lengths, capacity).sum() + 1
        new_maximums, new_weights = np.zeros(max_count), np.zeros(max_count)
        counts = _merge_intervals(
            (self.offsets, self.maximums, self.weights),
            (*entries, weights),
            (shifts, new_maximums, new_weights),
            lengths,
            capacity,
        )
        span = slice(counts.sum())
        return QuantileSketch(
            self.is_numeric, shifts, compute_offsets(counts), new_maximums[span], new_weights[span]
        )


@kernel
def _merge_intervals(
    old_intervals: Any, new_entries: Any, out: Any, lengths: Ints, capacity: int
) -> Ints:
    """Sum each column's ``lengths`` entries by interval, and return its interval count.

    A column that exceeds ``capacity`` starts again with a larger shift, which is written in place.
    """
    old_offsets, old_maximums, old_weights = old_intervals
    offsets, values, weight_indices, weights = new_entries
    shifts, maximums, sums = out
    counts, start = np.zeros(len(shifts), np.int64), 0
    hash_table, keys = np.zeros(16 * capacity, np.uint16), np.zeros(capacity + 2, np.uint64)
    old_indices = np.arange(capacity).astype(np.uint32)
    for j in range(len(shifts)):
        old, new = slice(old_offsets[j], old_offsets[j + 1]), slice(offsets[j], offsets[j + 1])
        table_size = 1
        while table_size < 8 * min(lengths[j], capacity):
            table_size *= 2
        intervals = hash_table[:table_size], keys, maximums[start:], sums[start:]
        while lengths[j]:
            hash_table[:table_size] = 0
            count = _add_values(
                intervals, 0, shifts[j], old_maximums[old], old_indices, old_weights[old]
            )
            count = _add_values(
                intervals, count, shifts[j], values[new], weight_indices[new], weights
            )
            if count <= capacity:
                counts[j] = count
                break
            shifts[j] += 1
        start += counts[j]
    return counts


@kernel
def _add_values(
    intervals: Any, count: int, shift: int, values: Floats, weight_indices: Any, weights: Floats
) -> int:
    """Add ``values`` to the ``count`` intervals, and return their new count. Stop if it is full.

    A cell of the hash table is 0 if it is empty, and else a 1-based index of an interval.
    """
    hash_table, keys, maximums, sums = intervals
    bits, mask, one = values.view(np.uint64), np.uint64(len(hash_table) - 1), np.uint64(1)
    for i in range(len(values)):
        x, key, weight = values[i], bits[i] >> np.uint64(shift), weights[weight_indices[i]]
        if x == 0 or np.isnan(x):
            continue
        cell = (key * _FIBONACCI_MULTIPLIER >> np.uint64(48)) & mask
        while hash_table[cell] and keys[hash_table[cell]] != key:
            cell = (cell + one) & mask
        if hash_table[cell]:
            index = np.uint64(hash_table[cell]) - one
            maximums[index] = max(maximums[index], x)
            sums[index] += weight
            continue
        maximums[count], sums[count] = x, weight
        count += 1
        hash_table[cell], keys[count] = count, key
        if count == len(keys) - 1:
            break
    return count
