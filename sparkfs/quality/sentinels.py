"""Detect sentinels: repeated values, such as -999, that lie far outside the rest of a column.

Only a column's lowest negative and highest positive value can be one, so 0 never is. Their row
counts are exact. The rest of the column is represented by the sketch's distinct values.
The constants were measured on the 6,882 real columns that docs/methods.md describes.
"""

import re
from dataclasses import dataclass

import numpy as np

from sparkfs._core.arrays import Floats, Ints
from sparkfs._core.jit import kernel
from sparkfs.quality.columns import CompactPickleMixin, SparseColumns
from sparkfs.quality.sketch import COUNT_INDEX, Sketch

_MIN_ROW_COUNT, _MIN_ROW_FRACTION = 3, 0.005
"""Half of the 1% that must be found, and more than two equal outliers in a small table."""

_MIN_GAP_TO_RANGE = 20.0
"""A real top-coded income reaches 9.6, and the doses 1, 10 and 100 reach 10."""

_MIN_NINES_GAP_TO_RANGE = 2.0
"""At 1, a real column of the years 92, 95 and 99 is flagged."""

_MIN_NEGATIVE_GAP_TO_SPACING = 5.0
"""At 1, 26 real columns are flagged, such as scales of -1, 0 and 1. From 2 to 5, none of them."""

_MAX_CODE_DISTANCE = 2
"""Surveys use 97, 98 and 99 together. At 0, two of the 7 real sentinels are missed."""

_MIN_FRACTIONAL_MAGNITUDE = 99
"""Includes -99.9 and -999.25. Excludes the former 0 of a standardized, zero-inflated amount."""

_NINES_PATTERN = re.compile(r"-?99+(\.9+)?")
_SIGNS = np.array([-1.0, 1.0])


@dataclass(frozen=True)
class Extremes(CompactPickleMixin):
    """Columns x 2: the largest magnitude of each of `_SIGNS`, or 0, and its row count."""

    magnitudes: Floats
    row_counts: Ints

    @staticmethod
    def create_empty(width: int) -> Extremes:
        return Extremes(np.zeros((width, 2)), np.zeros((width, 2), dtype=np.int64))

    @staticmethod
    def from_columns(columns: SparseColumns) -> Extremes:
        return Extremes(*_count_extremes(columns.entries.indptr, columns.entries.values))

    def __add__(self, other: Extremes) -> Extremes:
        magnitudes = np.maximum(self.magnitudes, other.magnitudes)
        left, right = (part.row_counts * (part.magnitudes == magnitudes) for part in (self, other))
        return Extremes(magnitudes, left + right)


@kernel
def _count_extremes(offsets: Ints, values: Floats) -> tuple[Floats, Ints]:
    width = len(offsets) - 1
    magnitudes, row_counts = np.zeros((width, 2)), np.zeros((width, 2), np.int64)
    for j in range(width):
        low = high = 0.0
        low_count = high_count = 0
        for x in values[offsets[j] : offsets[j + 1]]:
            if x < low:
                low, low_count = x, 0
            if x > high:
                high, high_count = x, 0
            low_count += x == low
            high_count += x == high
        magnitudes[j, 0], row_counts[j, 0] = abs(low), low_count * (low < 0)
        magnitudes[j, 1], row_counts[j, 1] = high, high_count * (high > 0)
    return magnitudes, row_counts


def find_sentinels(sketch: Sketch, extremes: Extremes, factors: Floats | float) -> dict[int, float]:
    """Return the likely sentinel of each slot that has one. Of two, return the more frequent.

    The input was multiplied by ``factors``. The result has the original scale.
    """
    factors = np.broadcast_to(factors, len(sketch.levels))
    present_counts = sketch.total_sums[COUNT_INDEX] - sketch.missing_sums[:, COUNT_INDEX]
    has_zero = sketch.nonzero_sums[:, COUNT_INDEX] < present_counts
    min_counts = np.maximum(_MIN_ROW_FRACTION * present_counts, _MIN_ROW_COUNT)
    is_repeated = extremes.row_counts >= min_counts[:, None]
    sentinels = {}
    for slot in np.flatnonzero(is_repeated.any(axis=1) & (np.diff(sketch.offsets) > 1)).tolist():
        order = np.argsort(-extremes.row_counts[slot], kind="stable")
        candidates = (_SIGNS * extremes.magnitudes[slot])[order][is_repeated[slot, order]]
        sample = sketch.values[sketch.offsets[slot] : sketch.offsets[slot + 1]]
        values = np.sort(np.append(sample, 0.0) if has_zero[slot] else sample)
        with np.errstate(over="ignore", invalid="ignore"):  # The fit rejects infinity later.
            sentinel = _select_sentinel(
                (candidates / factors[slot]).tolist(), values / factors[slot]
            )
        if sentinel is not None:
            sentinels[slot] = sentinel
    return sentinels


def _select_sentinel(candidates: list[float], values: Floats) -> float | None:
    """Return the first of ``candidates`` that is far outside the sorted, distinct ``values``."""
    nines = [value for value in candidates if _NINES_PATTERN.fullmatch(f"{value:.15g}")]
    for value in nines:
        # Related codes, such as 998 next to 999 or -999 opposite it, would hide the gap.
        values = values[np.abs(values - value) > _MAX_CODE_DISTANCE]
    for value in candidates:
        rest = values[values != value]
        is_code = abs(value) >= _MIN_FRACTIONAL_MAGNITUDE or (value.is_integer() and value != 1)
        if not is_code or len(rest) < 2:
            continue
        gap = max(rest[0] - value, value - rest[-1])
        min_ratio = _MIN_NINES_GAP_TO_RANGE if value in nines else _MIN_GAP_TO_RANGE
        if gap >= min_ratio * (rest[-1] - rest[0]):
            return value
        is_only_negative = value < 0 <= rest[0]
        if is_only_negative and gap >= _MIN_NEGATIVE_GAP_TO_SPACING * np.median(np.diff(rest)):
            return value
    return None
