"""The time ranges of the training and test rows, and the periods of the test rows.

A date or a timestamp is represented by its local time, in seconds since 1970.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import NumericType, StructField

from sparkfs._core.arrays import Floats
from sparkfs._data.input_spec import check_role
from sparkfs._data.value_counts import build_is_missing_sql, select_aliased_columns
from sparkfs._spark.sql import format_double

MAX_PERIODS = 12
_CALENDAR_UNITS = ("m", "10m", "h", "6h", "D", "W", "M", "3M", "Y", "10Y")
_SECONDS_PER_DAY = 86_400


class TimeRange(NamedTuple):
    first: str
    last: str
    row_count: int


@dataclass(frozen=True)
class Timeline:
    column_name: str
    ranges: Mapping[str, TimeRange]
    """Keyed by "Training" and "Test". A split in which no labeled row has a time is omitted."""

    periods: list[TimeRange]
    """The nonempty periods of the test rows. Empty if there would be only one."""

    period_starts: list[float]

    @staticmethod
    def from_frames(
        frames: Mapping[str, DataFrame], roles: Mapping[str, str], is_unix_time: bool
    ) -> Timeline:
        """Summarize the labeled rows. ``is_unix_time`` means that a number is a time in seconds."""
        names = [roles["time"], roles.get("label", roles["time"])]
        times_by_split, is_calendar = {}, is_unix_time
        for split_name, frame in frames.items():
            rows = select_aliased_columns(frame, names, "timeCol")
            time_field, label_field = rows.schema
            check_role("time", StructField(roles["time"], time_field.dataType))
            is_calendar |= not isinstance(time_field.dataType, NumericType)
            rows = rows.where(f"NOT {build_is_missing_sql(label_field)}")
            times = rows.selectExpr(f"{_build_time_sql(time_field)} AS time")
            times_by_split[split_name] = times.where("abs(time) < double('inf')")

        ranges = {
            split_name: time_range
            for split_name, times in times_by_split.items()
            for time_range in _collect_ranges(times, "0")
        }
        periods = []
        if "Test" in ranges:
            times = times_by_split["Test"]
            starts = _choose_period_starts(times, *ranges["Test"][:2], is_calendar)
            periods = _collect_ranges(times, _build_index_sql("time", starts))
            periods = periods if len(periods) > 1 else []

        all_ranges = [*ranges.values(), *periods]
        is_long = all(
            r[1] - r[0] >= _SECONDS_PER_DAY or r[0] % _SECONDS_PER_DAY == 0 for r in all_ranges
        )
        unit = ("D" if is_long else "s") if is_calendar else None

        def format_range(first: float, last: float, row_count: int) -> TimeRange:
            return TimeRange(_format_time(first, unit), _format_time(last, unit), row_count)

        return Timeline(
            roles["time"],
            {split_name: format_range(*values) for split_name, values in ranges.items()},
            [format_range(*values) for values in periods],
            [first for first, _, _ in periods],
        )

    def build_period_sql(self, time_field: StructField) -> str:
        """Build the SQL for a test row's index in `periods`, or -1 if it has no finite time."""
        return _build_index_sql(_build_time_sql(time_field), self.period_starts)


def _build_time_sql(field: StructField) -> str:
    if isinstance(field.dataType, NumericType):
        return f"double({field.name})"
    local_time_sql = f"cast({field.name} AS timestamp_ntz)"
    return f"double(timestampdiff(SECOND, timestamp_ntz'1970-01-01 00:00:00', {local_time_sql}))"


def _build_index_sql(time_sql: str, starts: list[float]) -> str:
    # Spark orders NaN above infinity.
    conditions = [f"{time_sql} >= {format_double(start)}" for start in starts]
    cases = (f"WHEN {condition} THEN {i}" for i, condition in reversed([*enumerate(conditions)]))
    return f"CASE WHEN {time_sql} >= double('inf') THEN -1 {' '.join(cases)} ELSE -1 END"


def _collect_ranges(times: DataFrame, key_sql: str) -> list[tuple[float, float, int]]:
    """Return the first time, last time and row count for each key, in time order."""
    groups = times.selectExpr("time", f"{key_sql} AS key").groupBy("key")
    rows = groups.agg(F.min("time"), F.max("time"), F.count("*")).drop("key").collect()
    return sorted(map(tuple, rows))


def _choose_period_starts(
    times: DataFrame, first: float, last: float, is_calendar: bool
) -> list[float]:
    """Return at most `MAX_PERIODS` starts: of each time, of a calendar unit, or of equal widths."""
    distinct_times = times.distinct().limit(MAX_PERIODS + 1).collect()
    if len(distinct_times) <= MAX_PERIODS:
        return sorted(time for (time,) in distinct_times)
    for unit in _CALENDAR_UNITS * is_calendar:
        low, high = np.floor([first, last]).astype("M8[s]").astype(f"M8[{unit}]").astype(int)
        if high - low < MAX_PERIODS:
            starts: Floats = np.arange(low, high + 1).astype(f"M8[{unit}]").astype("M8[s]")
            return starts.astype(float).tolist()
    return np.linspace(first, last, MAX_PERIODS // 2, endpoint=False).tolist()


def _format_time(time: float, unit: str | None) -> str:
    if unit is None:
        return f"{time:.15g}" if time % 1 == 0 else f"{time:.{max(6, len(str(int(time))))}g}"
    return str(np.datetime64(int(time // 1), "s").astype(f"M8[{unit}]")).replace("T", " ")
