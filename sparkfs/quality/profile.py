"""Per-column statistics from a sketch, and exact counts where an estimate is insufficient."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sparkfs._core.arrays import Bools, Floats, Ints, hash_to_buckets
from sparkfs._core.collection import DriverCollection, Pairs, PartitionedCollection
from sparkfs._core.sparse import reduce_columns
from sparkfs.quality.columns import CompactPickleMixin, SparseColumns
from sparkfs.quality.identifier_tests import (
    MIN_DISTINCT_FRACTION,
    estimate_collisions,
    has_no_dominant_value,
)
from sparkfs.quality.sketch import COUNT_INDEX, WEIGHT_INDEX, Sketch, compute_capacity

_STANDARD_ERROR_COUNT = 5
_MAX_DRIVER_VALUES = 1 << 20  # Sorting this many values is faster than starting a shuffle.
_ROWS_PER_PART = 1 << 21  # The number of values that compute_exact_counts sorts at a time.


@dataclass(frozen=True)
class ColumnProfile(CompactPickleMixin):
    """Statistics with one array entry per column. Fractions are weighted."""

    row_count: int
    missing_fraction: Floats
    is_estimated: Bools
    """Whether the following statistics come from a sample of the column's values."""

    distinct_count: Ints
    dominant_fraction: Floats
    """The fraction of the most frequent value. Missing counts as a value."""

    dominant_bounds: Floats
    """2 x columns: the lower and upper bounds of the exact ``dominant_fraction``."""

    dominant_count: Ints
    """The largest row count of one value. It is a lower bound if ``is_estimated``."""

    is_integer: Bools

    expected_collision_count: Floats
    """The result of `estimate_collisions` for a possible numeric identifier, otherwise 0."""

    @staticmethod
    def from_sketch(sketch: Sketch) -> ColumnProfile:
        row_count = round(sketch.total_sums[COUNT_INDEX])
        total_weight = sketch.total_sums[WEIGHT_INDEX]
        missing_counts = sketch.missing_sums[:, COUNT_INDEX].astype(np.int64)
        zero_sums = sketch.zero_sums
        is_estimated, entry_counts = sketch.levels > 0, np.diff(sketch.offsets)
        distinct_counts = np.minimum(
            entry_counts << sketch.levels, sketch.nonzero_sums[:, COUNT_INDEX]
        )

        def compute_max_sum(index: int) -> Floats:
            max_sums = reduce_columns(np.maximum, sketch.value_sums[:, index], sketch.offsets, 0.0)
            return np.maximum.reduce([max_sums, zero_sums[:, index], sketch.missing_sums[:, index]])

        dominant_weight = compute_max_sum(WEIGHT_INDEX)
        bounds = np.stack([dominant_weight, dominant_weight])
        max_bucket_weight = sketch.bucket_weights.max(axis=1)
        excess_weight = max_bucket_weight - np.median(sketch.bucket_weights, axis=1)
        dominant_weight[is_estimated] = np.maximum(dominant_weight[is_estimated], excess_weight)
        bounds[1, is_estimated] = np.maximum(bounds[1, is_estimated], max_bucket_weight)

        max_counts = compute_max_sum(COUNT_INDEX).astype(np.int64)
        collision_counts = np.zeros(len(entry_counts))
        has_duplicates = (
            reduce_columns(np.maximum, sketch.value_sums[:, COUNT_INDEX], sketch.offsets, 0.0) > 1
        )
        has_duplicates |= zero_sums[:, COUNT_INDEX] > 1
        is_fractional = np.floor(sketch.values) < sketch.values
        is_integer = ~reduce_columns(np.logical_or, is_fractional, sketch.offsets, False)
        is_possible_id = has_no_dominant_value(max_counts, row_count) & is_integer & ~has_duplicates
        for j in np.flatnonzero(is_possible_id):
            sample = sketch.values[sketch.offsets[j] : sketch.offsets[j + 1]]
            collision_counts[j] = estimate_collisions(sample, row_count - missing_counts[j])
        return ColumnProfile(
            row_count,
            _compute_fraction(
                sketch.missing_sums[:, WEIGHT_INDEX], total_weight, missing_counts == row_count
            ),
            is_estimated,
            (distinct_counts + (zero_sums[:, COUNT_INDEX] > 0)).astype(np.int64),
            _compute_fraction(dominant_weight, total_weight, max_counts == row_count),
            _compute_fraction(bounds, total_weight, max_counts == row_count),
            max_counts,
            is_integer,
            collision_counts,
        )

    @property
    def is_nearly_unique(self) -> Bools:
        """The mask of nearly unique columns. An estimated count uses its upper confidence bound."""
        error = _STANDARD_ERROR_COUNT / np.sqrt(compute_capacity(len(self.distinct_count)) / 2)
        upper_bound = self.distinct_count * (1 + error * self.is_estimated)
        is_distinct = upper_bound >= MIN_DISTINCT_FRACTION * self.row_count
        return has_no_dominant_value(self.dominant_count, self.row_count) & is_distinct

    def set_exact_counts(self, slot: int, counts: ExactCounts) -> None:
        self.is_estimated[slot] = False
        self.distinct_count[slot] = counts.distinct_count
        self.dominant_count[slot] = counts.dominant_count
        is_constant = counts.dominant_count == counts.row_count
        fraction = _compute_fraction(counts.dominant_weight, counts.total_weight, is_constant)
        self.dominant_fraction[slot] = self.dominant_bounds[:, slot] = fraction
        self.is_integer[slot] = counts.is_integer
        if counts.distinct_count < counts.present_count:
            self.expected_collision_count[slot] = 0.0


def _compute_fraction(
    weight: Floats | float, total_weight: float, is_all_rows: Bools | bool
) -> Floats:
    """Return ``weight / total``: exactly 1 if ``is_all_rows``, else below 1 despite rounding."""
    return np.where(is_all_rows, 1.0, np.minimum(weight / total_weight, np.nextafter(1.0, 0.0)))


@dataclass(frozen=True)
class ExactCounts:
    """The exact statistics of a column. Only counts of disjoint sets of values can be added."""

    row_count: int
    total_weight: float
    present_count: int
    distinct_count: int
    dominant_count: int
    dominant_weight: float
    is_integer: bool

    @staticmethod
    def from_value_counts(value_counts: Floats) -> ExactCounts:
        values, row_counts, weights = value_counts
        is_present = ~np.isnan(values)
        return ExactCounts(
            row_count=int(row_counts.sum()),
            total_weight=weights.sum(),
            present_count=int(row_counts[is_present].sum()),
            distinct_count=int(is_present.sum()),
            dominant_count=int(row_counts.max()),
            dominant_weight=weights.max(),
            is_integer=not (values[is_present] % 1).any(),
        )

    def __add__(self, other: ExactCounts) -> ExactCounts:
        return ExactCounts(
            self.row_count + other.row_count,
            self.total_weight + other.total_weight,
            self.present_count + other.present_count,
            self.distinct_count + other.distinct_count,
            max(self.dominant_count, other.dominant_count),
            max(self.dominant_weight, other.dominant_weight),
            self.is_integer and other.is_integer,
        )


def compute_exact_counts(
    batches: PartitionedCollection[SparseColumns], slots: list[int], row_count: int
) -> dict[int, ExactCounts]:
    """Count ``slots`` in one pass and at most one shuffle, partitioned by the hash of the value."""
    part_count = row_count // _ROWS_PER_PART + 1

    def split_values(_: int, columns: SparseColumns) -> Pairs[Floats]:
        ones, weights = np.ones(columns.row_count), columns.weights
        for i, slot in enumerate(slots):
            counts = _sum_by_value(columns.get_column(slot), ones, weights)
            bits = np.nan_to_num(counts[0] + 0.0).view(np.uint64)
            part_ids = hash_to_buckets(bits, 0, part_count)
            part_ends = np.cumsum(np.bincount(part_ids))
            chunks = np.split(
                counts[:, np.argsort(part_ids, kind="stable")], part_ends[:-1], axis=1
            )
            yield from ((i * part_count + k, chunk) for k, chunk in enumerate(chunks) if chunk.size)

    def count_values(key: int, chunks: Iterator[Floats]) -> Pairs[tuple[int, ExactCounts]]:
        counts = ExactCounts.from_value_counts(_sum_by_value(*np.hstack(list(chunks))))
        yield key, (slots[key // part_count], counts)

    chunks = batches.flat_map(split_values)
    if row_count * len(slots) <= _MAX_DRIVER_VALUES:
        chunks = DriverCollection([chunks.collect()], core_count=1)
    grouped_chunks = chunks.group_by_key(min(len(slots) * part_count, chunks.core_count))
    return grouped_chunks.flat_map(count_values).aggregate(lambda pair: [pair])


def _sum_by_value(values: Floats, counts: Floats, weights: Floats) -> Floats:
    """Return 3 x distinct values: each value, its row count and its weight."""
    distinct_values, codes = np.unique(values, return_inverse=True)
    return np.stack([distinct_values, np.bincount(codes, counts), np.bincount(codes, weights)])
