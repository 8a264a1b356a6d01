"""Splits the input into training and test rows, independently of the partitioning.

Each row has a position: its time, or else a hash of its group or content. The rows at or above
their stratum's split point are the test rows. The split points are exact, and are found in bounded
driver memory.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StructField

from sparkfs._base.candidates import create_candidate
from sparkfs._core.arrays import Ints
from sparkfs._data.collation import normalize_strings
from sparkfs._data.input_spec import InputSpec, check_role
from sparkfs._data.schema import Schema, can_be_candidate, declare_strings_nominal, is_hashable
from sparkfs._data.table import Table, run_on_table
from sparkfs._data.value_counts import LabelSummary, build_is_missing_sql
from sparkfs._estimators.spec import MAX_INFERRED_CLASSES
from sparkfs._spark.caching import cache_frame
from sparkfs._spark.context import open_fit_context
from sparkfs._spark.sql import alias_columns, format_double
from sparkfs.quality.selector import QualityFilter

_SALT = "'holdout'"  # Makes the split independent of the selectors' folds.
_BUCKET_COUNT = 1024
"""The number of buckets per range in one pass, and thus of collected rows per stratum."""


def find_split_points(rows: DataFrame, fraction: float) -> dict[int, float]:
    """Find each stratum's split point: `fraction` of the rows, up to ties, are at or above it.

    Each set gets at least one position. A stratum with one position has an infinite split point.

    `rows` has the columns ``stratum`` (a long) and ``position`` (a finite double). Each pass
    subdivides the range that contains the quantile, until that range is a single position.
    """
    with cache_frame(rows.select("stratum", "position")) as positions:
        ranges = _count_ranges(positions, "0")
        while len(coarse_ranges := _find_quantile_ranges(ranges, fraction).query("low < high")):
            cases_sql = " ".join(
                f"WHEN stratum = {stratum}L AND position BETWEEN {format_double(low)} AND "
                f"{format_double(high)} THEN width_bucket(position, {format_double(low)}, "
                f"{format_double(high)}, {_BUCKET_COUNT})"
                for stratum, low, high, _ in coarse_ranges.itertuples(index=False)
            )
            range_frames = [
                ranges.drop(coarse_ranges.index),
                _count_ranges(positions, f"CASE {cases_sql} END"),
            ]
            ranges = pd.concat(range_frames).sort_values(["stratum", "low"], ignore_index=True)
    return {key: _choose_split_point(group, fraction) for key, group in ranges.groupby("stratum")}


def _count_ranges(positions: DataFrame, bucket_sql: str) -> pd.DataFrame:
    """Count the rows of each stratum and bucket. Rows whose bucket is null are omitted."""
    bucket_rows = positions.selectExpr("*", f"{bucket_sql} AS bucket").where("isnotnull(bucket)")
    bucket_statistics = bucket_rows.groupBy("stratum", "bucket").agg(
        F.min("position"), F.max("position"), F.count("*")
    )
    columns = ["stratum", "low", "high", "row_count"]
    return pd.DataFrame(bucket_statistics.drop("bucket").collect(), columns=columns)


def _find_quantile_ranges(ranges: pd.DataFrame, fraction: float) -> pd.DataFrame:
    """For each stratum, find the range that contains the quantile at 1 - `fraction`."""
    row_counts = ranges.groupby("stratum")["row_count"]
    quantile_mask = row_counts.cumsum() >= (1 - fraction) * row_counts.transform("sum")
    return ranges[quantile_mask].drop_duplicates("stratum")


def _choose_split_point(ranges: pd.DataFrame, fraction: float) -> float:
    row_counts = ranges["row_count"].to_numpy()
    if len(row_counts) < 2:
        return math.inf
    later_row_counts = (row_counts.sum() - row_counts.cumsum())[:-1]
    index = 1 + np.abs(later_row_counts - fraction * row_counts.sum()).argmin()
    return float(ranges["low"].iloc[index])


@dataclass(frozen=True)
class Holdout:
    """A split of `fraction` of the rows: by `time_column` if set, else by `group_column` or row."""

    fraction: float
    label: LabelSummary
    candidates: Sequence[str]
    group_column: str | None = None
    time_column: str | None = None

    def __str__(self) -> str:
        if self.time_column:
            return f"the latest by {self.time_column}"
        return (
            f"whole groups of {self.group_column}, drawn at random"
            if self.group_column
            else "drawn at random"
        )

    def mark_test_rows(self, data: DataFrame) -> DataFrame:
        """Return `data` with its columns renamed c0, c1, ... and a boolean column ``held_out``."""
        data = normalize_strings(data, self._list_hashed_columns(data))
        aliased_data, label_field = _alias_columns(data, self.label.name)
        if self.time_column:
            stratum_sql, position_sql = "0L", _build_time_sql(data, self.time_column)
        else:
            stratum_sql = self._build_stratum_sql(data)
            position_sql = f"double(xxhash64({_SALT}, {self._build_unit_sql(data)}))"
        rows = aliased_data.selectExpr(
            "*", f"{stratum_sql} AS stratum", f"{position_sql} AS position"
        )
        split_points = find_split_points(
            rows.where(f"NOT {build_is_missing_sql(label_field)}"), self.fraction
        )
        if all(map(math.isinf, split_points.values())):
            raise ValueError(
                f"A holdout of {self.fraction:g} ({self}) would have no rows, or all of them. "
                "Use a time or group column with more distinct values, or more rows per class."
            )
        cases_sql = " ".join(
            f"WHEN {stratum}L THEN position >= {format_double(split_point)}"
            for stratum, split_point in split_points.items()
        )
        # Unlabeled rows may form a stratum with no split point. Hashes are uniform in ±2^63.
        default_sql = f"position >= {format_double((1 - 2 * self.fraction) * 2**63)}"
        held_out_sql = f"CASE stratum {cases_sql} ELSE {default_sql} END"
        return rows.selectExpr(*aliased_data.columns, f"{held_out_sql} AS held_out")

    def _list_hashed_columns(self, data: DataFrame) -> list[str]:
        """List the columns whose hash assigns a row to the training or test set."""
        if self.time_column:
            return []
        if self.group_column:
            check_role("group", Schema(data.schema).get_field(self.group_column, "group"))
        return [self.label.name, *([self.group_column] if self.group_column else self.candidates)]

    def _build_stratum_sql(self, data: DataFrame) -> str:
        """Build the SQL for the stratum: a row's class, or a group's class with fewest groups."""
        if (
            not self.label.is_categorical
            or not 0 < len(self.label.value_counts) <= MAX_INFERRED_CLASSES
        ):
            return "0L"
        aliased_data, label_field = _alias_columns(data, self.label.name)
        class_sql = f"xxhash64({label_field.name})"
        if not self.group_column:
            return class_sql
        group_sql = self._build_unit_sql(data)
        labeled_rows = aliased_data.where(f"NOT {build_is_missing_sql(label_field)}")
        class_groups = labeled_rows.selectExpr(f"{class_sql} AS class", group_sql).distinct()
        group_counts = class_groups.groupBy("class").count().select("count", "class").collect()
        rank_cases = " ".join(
            f"WHEN {class_hash}L THEN {rank}L"
            for rank, (_, class_hash) in enumerate(sorted(group_counts))
        )
        return f"min(CASE {class_sql} {rank_cases} END) OVER (PARTITION BY {group_sql})"

    def _build_unit_sql(self, data: DataFrame) -> str:
        """Build the SQL for the key of a sampling unit, whose rows must not be separated."""
        schema = Schema(data.schema)
        if self.group_column:
            return f"xxhash64(c{schema.get_index(self.group_column, 'group')})"
        features, group_sizes = self._find_duplicates(data)
        columns = [
            f"c{schema.get_index(name, 'The holdout')}" for name in (*features, self.label.name)
        ]
        # xxhash64 skips nulls, so the null flags are hashed too.
        content_hash = f"xxhash64({', '.join(f'{column}, isnull({column})' for column in columns)})"
        if group_sizes is None:
            return content_hash
        hashable_names = (f"c{i}" for i, f in enumerate(data.schema) if is_hashable(f.dataType))
        row_hash = f"xxhash64({', '.join(hashable_names)})"
        index_sql = f"row_number() OVER (PARTITION BY {content_hash} ORDER BY {row_hash}) - 1"
        bucket_sql = f"int(log2(count(*) OVER (PARTITION BY {content_hash}) + 0.5))"
        sizes_sql = f"array({', '.join(f'{n}L' for n in group_sizes)})"
        return f"{content_hash}, ({index_sql}) div {sizes_sql}[{bucket_sql}]"

    def _find_duplicates(self, data: DataFrame) -> tuple[list[str], Ints | None]:
        """Return the columns that define duplicates, and the maximum rows per observation.

        Duplicates may differ in identifier columns. Rows that are identical by chance, as in a
        table of a few booleans, may be separated. The array is
        `DuplicateModel.rows_per_observation`, maximized over the classes. None means that identical
        rows are never separated.
        """
        schema = Schema(data.schema)
        if not all(
            can_be_candidate(schema.get_field(name, "The holdout")) for name in self.candidates
        ):
            return list(self.candidates), None
        data = declare_strings_nominal(data)  # The selector decides about numeric strings.
        result = _run_on_columns(
            data, self.candidates, {}, lambda table: QualityFilter()._filter_columns(table, [])
        )
        if not (features := list(itertools.compress(self.candidates, result.is_selected))):
            return list(self.candidates), None

        def get_group_sizes(table: Table) -> Ints | None:
            if not table.row_cache.has_duplicates:
                return None
            if duplicate_model := table.duplicate_model:
                return duplicate_model.rows_per_observation.max(axis=0)
            return np.ones(64, dtype=np.int64)

        roles = {"label": self.label.name}
        return features, _run_on_columns(data, features, roles, get_group_sizes)


@dataclass(frozen=True)
class TimeHoldout:
    """A split at `start_time`. `start_sql` is that time as a double."""

    label: LabelSummary
    time_column: str
    start_time: str
    start_sql: str

    def __str__(self) -> str:
        return f"those with {self.time_column} from {self.start_time} on"

    def mark_test_rows(self, data: DataFrame) -> DataFrame:
        """Return `data` with its columns renamed c0, c1, ... and a boolean column ``held_out``."""
        aliased_data, label_field = _alias_columns(data, self.label.name)
        held_out_sql = f"{_build_time_sql(data, self.time_column)} >= {self.start_sql}"
        rows = aliased_data.selectExpr("*", f"{held_out_sql} AS held_out")
        test_row_count = rows.where(f"held_out AND NOT {build_is_missing_sql(label_field)}").count()
        if test_row_count in (0, self.label.row_count):
            relation, remedy = (
                ("before", "a later") if test_row_count else ("at or after", "an earlier")
            )
            raise ValueError(
                f"holdoutFrom is {self.start_time!r}, but no row with a label has "
                f"{self.time_column!r} {relation} that time. Set holdoutFrom to {remedy} time."
            )
        return rows


def _run_on_columns[T](
    data: DataFrame, names: Sequence[str], roles: dict[str, str], function: Callable[[Table], T]
) -> T:
    schema = Schema(data.schema)
    columns = [create_candidate(schema.get_field(name, "The holdout"), 1) for name in names]
    with (
        open_fit_context(data.sparkSession, "Holdout") as context,
        context.progress.demote_statuses(),
    ):
        return run_on_table(context, InputSpec(data, columns, columns, roles), function)


def _alias_columns(data: DataFrame, name: str) -> tuple[DataFrame, StructField]:
    """Rename the columns c0, c1 and so on. Also return the renamed field of the column `name`."""
    aliased_data = alias_columns(data)
    return aliased_data, aliased_data.schema[Schema(data.schema).get_index(name, "The holdout")]


def _build_time_sql(data: DataFrame, time_column: str) -> str:
    """Build the SQL for the time column as a double. Raise if a row has no finite time."""
    rows, field = _alias_columns(data, time_column)
    has_no_time_zone = field.dataType.simpleString() in ("date", "timestamp_ntz")
    sql = f"double(timestamp({field.name}))" if has_no_time_zone else f"double({field.name})"
    # Spark orders NaN above infinity.
    if invalid_count := rows.where(f"isnull({sql}) OR abs({sql}) >= double('inf')").count():
        raise ValueError(
            f"The time column {time_column!r} is missing or invalid in {invalid_count:,} rows. "
            "Impute the values, or filter those rows out."
        )
    return sql
