"""Counts distinct values and missing values in SQL, and collects them in bounded memory."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import DoubleType, FloatType, StructField

from sparkfs._core.arrays import Floats
from sparkfs._data.collation import normalize_strings
from sparkfs._data.label_info import LabelInfo
from sparkfs._data.schema import Schema, alias_columns_for_sql, get_column_kind
from sparkfs._spark.sql import list_aliases

MAX_COUNTED_VALUES = 20_000


def select_aliased_columns(frame: DataFrame, names: Sequence[str], param: str) -> DataFrame:
    """Select `names` as c0, c1 and so on. `param` is the Param name for error messages."""
    schema, (frame, column_sqls) = Schema(frame.schema), alias_columns_for_sql(frame)
    expressions = (column_sqls[schema.get_index(name, param)] for name in names)
    return frame.selectExpr(
        *map("{} AS {}".format, expressions, list_aliases(len(names)), strict=True)
    )


def build_is_missing_sql(column: StructField) -> str:
    """Build the SQL for whether `column`, whose name needs no quoting, is null or NaN."""
    can_be_nan = isinstance(column.dataType, FloatType | DoubleType)
    return f"(isnull({column.name}){f' OR isnan({column.name})' * can_be_nan})"


def count_distinct_rows(frame: DataFrame, max_count: int = MAX_COUNTED_VALUES) -> pd.DataFrame:
    """Return the sorted distinct rows, each with its ``count``. Names must need no quoting.

    Above `max_count` rows this is a priority sample (Duffield, Lund and Thorup 2007): frequent rows
    keep their counts, and each sampled rare row represents several. It is independent of
    partitioning.
    """
    names = frame.columns
    random_value = (F.shiftrightunsigned(F.xxhash64(*names), 11) + 1) / 2.0**53
    count_frame = (
        frame.groupBy(*names).count().withColumn("priority", F.col("count") / random_value)
    )
    rows = count_frame.orderBy(F.desc("priority")).limit(max_count + 1).collect()
    sample = pd.DataFrame(rows[:max_count], columns=count_frame.columns)
    if len(rows) > max_count:
        sample["count"] = sample["count"].clip(lower=rows[max_count]["priority"])
    return sample.groupby(names, as_index=False)[["count"]].sum()


def compute_missing_fractions(frame: DataFrame, widths: Sequence[int]) -> Floats:
    """Return the missing fraction per slot of the first columns from `select_aliased_columns`.

    A null Vector is missing in every slot.
    """
    offsets, columns = np.cumsum([0, *widths]), frame.schema.fields[: len(widths)]
    # A row emits a marker for itself, for each missing column, and for each NaN slot.
    null_markers = [
        f"if({build_is_missing_sql(c)}, {-2 - index}, NULL)" for index, c in enumerate(columns)
    ]
    markers = F.expr(f"array(-1, {','.join(null_markers)})")
    for column, offset in zip(columns, offsets.tolist(), strict=False):
        if get_column_kind(column) == "vector":
            frame = frame.withColumn(
                struct_name := f"{column.name}_stored", F.unwrap_udt(column.name)
            )
            slot_sql = f"{offset} + if({struct_name}.type = 1, i, {struct_name}.indices[i])"
            slots_sql = f"transform({struct_name}.values, (x, i) -> if(isnan(x), {slot_sql}, NULL))"
            markers = F.concat(markers, F.expr(f"coalesce({slots_sql}, array())"))
    marker_frame = frame.select(F.explode(F.array_compact(markers)).alias("marker"))
    marker_counts = {
        row["marker"]: row["count"] for row in marker_frame.groupBy("marker").count().collect()
    }
    missing_counts = np.repeat(
        [float(marker_counts.get(-2 - index, 0)) for index in range(len(columns))], widths
    )
    for marker in (marker for marker in marker_counts if marker >= 0):
        missing_counts[marker] += marker_counts[marker]
    return missing_counts / marker_counts.get(-1, np.nan)


@dataclass(frozen=True)
class LabelSummary:
    """The values of a label in one table."""

    name: str
    value_counts: pd.Series
    """The row count by ascending value. It is estimated above `MAX_COUNTED_VALUES` values."""

    row_count: int
    """The number of labeled rows."""

    unlabeled_count: int
    is_categorical: bool
    low: float
    mean: float
    high: float

    @staticmethod
    def from_frame(frame: DataFrame, label_column: str, label_type: str = "auto") -> LabelSummary:
        """Summarize `label_column`. A string or binary label overrides `label_type`."""
        field = Schema(frame.schema).get_field(label_column, "labelCol")
        label_frame = select_aliased_columns(frame, [label_column], "labelCol")
        value_frame = label_frame.selectExpr(
            f"if({build_is_missing_sql(label_frame.schema[0])}, NULL, c0) AS y"
        )
        number_sql = "double(NULL)" if get_column_kind(field) == "text" else "double(y)"
        aggregates = (
            "count(*)",
            "count(y)",
            f"min({number_sql})",
            f"avg({number_sql})",
            f"max({number_sql})",
        )
        total_count, row_count, *statistics = value_frame.selectExpr(*aggregates).collect()[0]
        labels = normalize_strings(value_frame.dropna(), ["y"])
        label_counts = count_distinct_rows(labels).set_index("y")["count"]

        if get_column_kind(field) == "text" or len(label_counts) == 2:
            label_type = "categorical"
        label = LabelInfo(
            field, Counter(label_counts.to_dict()), row_count, statistics[-1], label_type
        )
        if label.is_categorical:
            label_counts = label_counts.rename(
                dict(enumerate(field.metadata.get("ml_attr", {}).get("vals", [])))
            )
        unlabeled_count = total_count - row_count
        return LabelSummary(
            field.name, label_counts, row_count, unlabeled_count, label.is_categorical, *statistics
        )

    def compute_quantiles(self, fractions: Sequence[float]) -> Floats:
        """Return the smallest value whose cumulative frequency reaches each of `fractions`."""
        cumulative_counts = self.value_counts.cumsum().to_numpy()
        indices = np.searchsorted(cumulative_counts, np.multiply(fractions, cumulative_counts[-1]))
        return self.value_counts.index.to_numpy(dtype=float)[indices]
