"""Chooses the encoding of a table's label: class indices, or ranks."""

from collections import Counter
from dataclasses import replace

from pyspark.sql.types import StructField

from sparkfs._data.label_codes import ClassTarget, RankTarget, Target
from sparkfs._data.schema import get_column_kind
from sparkfs._data.statistics import MAX_LEVELS, Levels
from sparkfs._data.table import Table
from sparkfs._log import logger


def check_label_type(label: StructField, label_type: str) -> None:
    if label_type == "continuous" and get_column_kind(label) == "text":
        raise TypeError(
            f"labelCol={label.name!r} holds strings, so it cannot be continuous. "
            "Cast it to a numeric type, or treat it as categorical."
        )


def infer_target(table: Table, label_type: str) -> Target:
    label = replace(table.label, declared_type=label_type)
    name = label.column.name
    if label_type == "auto":
        if label.is_string and label.value_counts is None:
            raise ValueError(
                f"labelCol={name!r} has over {MAX_LEVELS:,} different strings. Cast it to a "
                "numeric type if it is continuous, or set labelType='categorical'."
            )
        label_type = "categorical" if label.is_categorical else "continuous"
        logger.info("Treating the label %r as %s; set labelType to override", name, label_type)

    if not label.is_categorical:
        label_range = table.statistics.role_ranges["label"]
        return RankTarget.from_sample(table.sample.label, label_range.low[0], label_range.high[0])
    if label.is_string:
        levels = table.levels["label"]
        values: list[float] = list(range(len(levels)))
    else:
        value_counts = label.value_counts or Counter(table.sample.label.tolist())
        levels = Levels.from_counts(value_counts, table.row_count / value_counts.total())
        values = levels.values
    if len(levels) < 2:
        raise ValueError(
            f"labelCol={name!r} has {len(levels)} repeated value(s), but a categorical label needs "
            "at least 2. Check labelCol, or use a numeric label with labelType='continuous'."
        )
    return ClassTarget.from_counts(
        dict(zip(values, levels.row_counts.tolist(), strict=True)), table.row_count
    )
