"""Table statistics from one pass: counts, ranges and levels. Partial states merge with ``+``."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparkfs._core.arrays import Bools, Floats, Ints

MAX_LEVELS = 1000
"""A categorical column keeps this many levels, the most frequent. The rest are pooled."""

MAX_AUTO_CLASSES = 20
"""A numeric label with more values than this is continuous, unless ``labelType`` is set."""

_PROBE_ROW_COUNT = 32  # Enough to find an interior value in nearly every column.


@dataclass(frozen=True)
class ColumnRange:
    """Per column: the count of non-missing values, and their range (NaN if the count is 0)."""

    value_count: Ints
    low: Floats
    high: Floats
    has_interior_value: Bools
    """Whether any value lies strictly inside the range."""

    @staticmethod
    def from_matrix(x: Floats) -> ColumnRange:
        low, high, is_missing = np.fmin.reduce(x), np.fmax.reduce(x), np.isnan(x)
        value_counts = np.full(x.shape[1], len(x))
        if is_missing.any():
            value_counts -= is_missing.view(np.uint8).sum(axis=0, dtype=np.int32)
        has_interior = ((x[:_PROBE_ROW_COUNT] > low) & (x[:_PROBE_ROW_COUNT] < high)).any(axis=0)
        indices = np.flatnonzero(~has_interior)
        columns = x.take(indices, axis=1)
        has_interior[indices] = ((columns > low[indices]) & (columns < high[indices])).any(axis=0)
        return ColumnRange(value_counts, low, high, has_interior)

    def __add__(self, other: ColumnRange) -> ColumnRange:
        bounds = ColumnRange.from_matrix(np.stack([self.low, self.high, other.low, other.high]))
        has_interior = (
            self.has_interior_value | other.has_interior_value | bounds.has_interior_value
        )
        return ColumnRange(
            self.value_count + other.value_count, bounds.low, bounds.high, has_interior
        )

    @property
    def offset(self) -> Floats:
        """The value in the range that is closest to 0. Subtracting it avoids cancellation."""
        return np.clip(0.0, self.low, self.high)

    @property
    def is_constant(self) -> Bools:
        return self.low == self.high

    @property
    def is_binary(self) -> Bools:
        return (self.low < self.high) & ~self.has_interior_value

    @property
    def has_infinity(self) -> Bools:
        return np.isinf(self.low) | np.isinf(self.high)


@dataclass(frozen=True)
class ValueCounts:
    """The row count of each distinct value, or None above `MAX_LEVELS` distinct values."""

    row_counts: Counter[Any] | None

    def __add__(self, other: ValueCounts) -> ValueCounts:
        if self.row_counts is None or other.row_counts is None:
            return ValueCounts(None)
        counts = self.row_counts + other.row_counts
        return ValueCounts(counts if len(counts) <= MAX_LEVELS else None)


@dataclass(frozen=True)
class Levels:
    """The levels of a column, most frequent first. Any other value has code ``len(levels)``."""

    values: list[Any]
    row_counts: Ints
    """The row count of each level. It is estimated from a sample, unless `is_complete`."""

    is_complete: bool = True

    @staticmethod
    def from_counts(counts: Counter[Any], scale: float = 1.0, is_complete: bool = True) -> Levels:
        values = sorted(counts, key=lambda value: (-counts[value], value))[:MAX_LEVELS]
        row_counts = np.array([round(counts[value] * scale) for value in values], dtype=np.int64)
        return Levels(values, row_counts, is_complete)

    def __len__(self) -> int:
        return len(self.values)

    def get_code(self, value: Any) -> int:
        return self.values.index(value) if value in self.values else len(self)


@dataclass(frozen=True)
class TableStatistics:
    row_count: int
    slot_ranges: ColumnRange
    role_ranges: dict[str, ColumnRange]
    """A one-column range for each numeric role."""

    value_counts: dict[int | str, ValueCounts]
    """Keyed by slot for categorical candidates, and by ``"label"`` for the label."""

    def __add__(self, other: TableStatistics) -> TableStatistics:
        return TableStatistics(
            self.row_count + other.row_count,
            self.slot_ranges + other.slot_ranges,
            {name: ranges + other.role_ranges[name] for name, ranges in self.role_ranges.items()},
            {key: counts + other.value_counts[key] for key, counts in self.value_counts.items()},
        )

    def select_slots(self, indices: Sequence[int]) -> TableStatistics:
        ranges = ColumnRange(*(values[list(indices)] for values in vars(self.slot_ranges).values()))
        value_counts = reindex_slots(self.value_counts, indices)
        return TableStatistics(self.row_count, ranges, self.role_ranges, value_counts)

    @property
    def missing_counts(self) -> Ints:
        return self.row_count - self.slot_ranges.value_count


def reindex_slots(
    slot_entries: Mapping[int | str, Any], indices: Sequence[int]
) -> dict[int | str, Any]:
    """Return the entries of `slots`, keyed by position in `slots`, and the label's entry."""
    new_keys: dict[int | str, int | str] = {
        "label": "label",
        **{s: i for i, s in enumerate(indices)},
    }
    return {new_keys[key]: value for key, value in slot_entries.items() if key in new_keys}
