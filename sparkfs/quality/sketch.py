"""Count the values of every column in one pass, in bounded memory, and in any order of rows.

Zeros and missing values are counted exactly, as are up to ``capacity`` other distinct values per
column. Beyond that the sketch keeps a *distinct sample* (Gibbons 2001): the values whose hash
starts with ``level`` zero bits, each with its exact count, where ``level`` is the minimum at which
they fit. The weight of every other value is added to one of ``capacity`` hash buckets, whose
maximum bounds the weight of a frequent value.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparkfs._core.arrays import Bools, Floats, Ints, compute_offsets, mix_bits
from sparkfs._core.jit import kernel
from sparkfs._core.sparse import CscMatrix
from sparkfs.quality.columns import CompactPickleMixin, SparseColumns

COUNT_INDEX, WEIGHT_INDEX = 0, 1
"""The indices of the row count and of the weight in a pair of sums."""

_CAPACITY_RANGE = (1 << 10, 1 << 14)  # The distinct count's error is then about 4% and 1%.
_TARGET_ENTRY_COUNT = 1 << 18  # 8 MB per task. Above that, transfer time exceeds counting time.
_MAX_ENTRY_COUNT = 1 << 25
_MIN_CAPACITY = 32
_ENTRY_BYTES = 32


def compute_capacity(width: int) -> int:
    """Return the maximum number of distinct values per column in a sketch."""
    capacity = int(np.clip(_TARGET_ENTRY_COUNT // width, *_CAPACITY_RANGE))
    return max(min(capacity, _MAX_ENTRY_COUNT // width), _MIN_CAPACITY)


def estimate_sketch_bytes(width: int) -> int:
    """Return the maximum size of a sketch. It is also never much larger than its input."""
    return _ENTRY_BYTES * width * compute_capacity(width)


def is_in_distinct_sample(values: Floats, level: int) -> Bools:
    """Return the mask of the ``values`` that a sketch keeps at ``level``."""
    hashes = mix_bits((values + 0.0).view(np.uint64))
    return (hashes <= ~np.uint64(0) >> np.uint64(level)) & ~np.isnan(values)


@dataclass(frozen=True)
class Sketch(CompactPickleMixin):
    total_sums: Floats
    """The count and the weight of all rows."""

    missing_sums: Floats
    nonzero_sums: Floats
    """Columns x 2: the count and the weight of the missing values, and of the nonzero values."""

    levels: Ints
    offsets: Ints
    values: Floats
    value_sums: Floats
    """The sampled values with their counts and weights. ``offsets`` has each column's offset."""

    bucket_weights: Floats
    """A row of ``capacity`` weights for each column whose level is above 0."""

    @staticmethod
    def create_empty(width: int, capacity: int) -> Sketch:
        missing_sums, nonzero_sums = np.zeros((2, width, 2))
        levels, offsets = np.zeros(width, dtype=np.int64), np.zeros(width + 1, dtype=np.int64)
        values, sums, bucket_weights = np.zeros(0), np.zeros((0, 2)), np.zeros((0, capacity))
        return Sketch(
            np.zeros(2), missing_sums, nonzero_sums, levels, offsets, values, sums, bucket_weights
        )

    @property
    def zero_sums(self) -> Floats:
        """Columns x 2: the count and the weight of the zeros."""
        sums = self.total_sums - self.missing_sums - self.nonzero_sums
        sums[sums[:, COUNT_INDEX] == 0] = 0.0  # Weights do not cancel exactly.
        return sums

    def add_rows(self, columns: SparseColumns) -> Sketch:
        row_sums = np.column_stack([np.ones(columns.row_count), columns.weights])
        missing_sums, nonzero_sums, *sample = self._add_entries(
            self.levels, columns.entries, row_sums
        )
        missing_sums += self.missing_sums + row_sums[columns.is_null].sum(axis=0)
        return Sketch(
            self.total_sums + row_sums.sum(axis=0),
            missing_sums,
            self.nonzero_sums + nonzero_sums,
            *sample,
        )

    def __add__(self, other: Sketch) -> Sketch:
        entries = CscMatrix(
            other.offsets, other.values, np.arange(len(other.value_sums), dtype=np.uint32)
        )
        min_levels = np.maximum(self.levels, other.levels)
        _, _, levels, *sample = self._add_entries(min_levels, entries, other.value_sums)
        sums = (
            self.total_sums + other.total_sums,
            self.missing_sums + other.missing_sums,
            self.nonzero_sums + other.nonzero_sums,
        )
        merged_sketch = Sketch(*sums, levels, *sample)
        merged_sketch.bucket_weights[other.levels[levels > 0] > 0] += other.bucket_weights
        return merged_sketch

    def _add_entries(self, levels: Ints, entries: CscMatrix, sums: Floats) -> tuple[Any, ...]:
        """Return ``missing_sums`` and ``nonzero_sums`` of ``entries``, then the later fields.

        ``sums`` has the count and the weight of each row of ``entries``.
        """
        capacity = self.bucket_weights.shape[1]
        max_lengths = np.diff(self.offsets) + np.diff(entries.indptr)
        can_overflow = (max_lengths > capacity) | (levels > 0)
        bucket_weights = np.zeros((can_overflow.sum(), capacity))
        bucket_weights[self.levels[can_overflow] > 0] = self.bucket_weights
        max_entries = np.minimum(max_lengths, capacity).sum()
        kept_values = np.zeros(max_entries)
        kept_sums = np.zeros((max_entries, 2))
        levels = levels.copy()
        missing_sums, nonzero_sums, entry_counts = _merge_entries(
            (self.offsets, self.values, self.value_sums),
            (*entries, sums),
            (levels, kept_values, kept_sums),
            bucket_weights,
            np.cumsum(can_overflow) - 1,
            int(max_lengths.max()),
        )
        kept_slice = slice(entry_counts.sum())
        sample = (
            levels,
            compute_offsets(entry_counts),
            kept_values[kept_slice],
            kept_sums[kept_slice],
        )
        return missing_sums, nonzero_sums, *sample, bucket_weights[levels[can_overflow] > 0]


@kernel
def _merge_entries(
    old_sample: Any,
    new_entries: Any,
    out: Any,
    bucket_weights: Floats,
    bucket_indices: Ints,
    max_length: int,
) -> tuple[Floats, Floats, Ints]:
    """Sum each column's equal values in a hash table, then sample the distinct values.

    Increases ``levels`` in place. A column has at most ``max_length`` entries, old plus new.
    """
    old_offsets, old_values, old_sums = old_sample
    offsets, values, sum_indices, new_sums = new_entries
    levels, kept_values, kept_sums = out
    width, capacity = len(levels), bucket_weights.shape[1]
    old_bits, bits = old_values.view(np.uint64), values.view(np.uint64)
    missing_sums, nonzero_sums = np.zeros((width, 2)), np.zeros((width, 2))
    entry_counts, kept_count = np.zeros(width, np.int64), 0
    # Each cell is 1 + an index into hashes, distinct_values and sums, or 0 if it is empty.
    hash_table = np.zeros(4 * max_length + 1, np.int32)
    hashes = np.zeros(max_length, np.uint64)
    distinct_values = np.zeros(max_length)
    sums = np.zeros((max_length, 2))

    for j in range(width):
        old_length, new_length = old_offsets[j + 1] - old_offsets[j], offsets[j + 1] - offsets[j]
        table_size = 1
        while table_size < 2 * (old_length + new_length):
            table_size *= 2
        hash_table[:table_size] = 0
        max_hash, distinct_count = ~np.uint64(0) >> np.uint64(levels[j]), 0
        new_count = new_weight = 0.0
        for i in range(old_length + new_length):
            if i < old_length:
                k = old_offsets[j] + i
                x, key = old_values[k], _hash_bits(old_bits[k])
                row_count, weight = old_sums[k, COUNT_INDEX], old_sums[k, WEIGHT_INDEX]
            else:
                k = offsets[j] + i - old_length
                x, key = values[k], _hash_bits(bits[k])
                row_count = new_sums[sum_indices[k], COUNT_INDEX]
                weight = new_sums[sum_indices[k], WEIGHT_INDEX]
                if x == 0:
                    continue
                if np.isnan(x):
                    missing_sums[j, COUNT_INDEX] += row_count
                    missing_sums[j, WEIGHT_INDEX] += weight
                    continue
                new_count += row_count
                new_weight += weight
            if key > max_hash:
                bucket_weights[bucket_indices[j], _find_bucket(key, capacity)] += weight
                continue
            cell_index = np.int64(key & np.uint64(table_size - 1))
            while hash_table[cell_index] and hashes[hash_table[cell_index] - 1] != key:
                cell_index = (cell_index + 1) & (table_size - 1)
            if not hash_table[cell_index]:
                hashes[distinct_count], distinct_values[distinct_count] = key, x
                sums[distinct_count, COUNT_INDEX] = sums[distinct_count, WEIGHT_INDEX] = 0.0
                distinct_count += 1
                hash_table[cell_index] = distinct_count
            sums[hash_table[cell_index] - 1, COUNT_INDEX] += row_count
            sums[hash_table[cell_index] - 1, WEIGHT_INDEX] += weight
        nonzero_sums[j, COUNT_INDEX], nonzero_sums[j, WEIGHT_INDEX] = new_count, new_weight

        entry_counts[j] = distinct_count
        while entry_counts[j] > capacity:
            levels[j] += 1
            max_hash >>= np.uint64(1)
            entry_counts[j] = 0
            for i in range(distinct_count):
                entry_counts[j] += hashes[i] <= max_hash
        for i in range(distinct_count):
            if hashes[i] > max_hash:
                bucket_weights[bucket_indices[j], _find_bucket(hashes[i], capacity)] += sums[
                    i, WEIGHT_INDEX
                ]
            else:
                kept_values[kept_count] = distinct_values[i]
                kept_sums[kept_count, COUNT_INDEX] = sums[i, COUNT_INDEX]
                kept_sums[kept_count, WEIGHT_INDEX] = sums[i, WEIGHT_INDEX]
                kept_count += 1
    return missing_sums, nonzero_sums, entry_counts


_hash_bits = kernel(mix_bits)
"""A bijection, so equal hashes mean equal values."""


@kernel
def _find_bucket(key: np.uint64, bucket_count: int) -> np.int64:
    """Use the low 32 bits of ``key``, since its high bits determine whether it is sampled."""
    return np.int64(((key & np.uint64(0xFFFFFFFF)) * np.uint64(bucket_count)) >> np.uint64(32))


@kernel
def hash_strings(offsets: Ints, data: NDArray[np.uint8]) -> Floats:
    """Return a 52-bit hash of each string of an Arrow array, as float64."""
    hashes = np.zeros(len(offsets) - 1)
    for i in range(len(hashes)):
        key = np.uint64(0xCBF29CE484222325)  # FNV-1a.
        for j in range(offsets[i], offsets[i + 1]):
            key = (key ^ np.uint64(data[j])) * np.uint64(0x100000001B3)
        hashes[i] = _hash_bits(key) >> np.uint64(12)
    return hashes
