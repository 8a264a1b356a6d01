"""Decides whether a label is categorical, and lists its classes."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from pyspark.sql.types import NumericType, StructField

from sparkfs._core.arrays import Floats
from sparkfs._data.schema import get_column_kind
from sparkfs._data.statistics import MAX_AUTO_CLASSES

_MIN_ROWS_PER_CLASS = 5


@dataclass(frozen=True)
class LabelInfo:
    """The label of one table: its column, its value counts and its declared type."""

    column: StructField
    value_counts: Counter[Any] | None
    """The row count of each value, or None if there are more than `MAX_LEVELS` values."""

    row_count: int
    max_value: float
    declared_type: str = "auto"
    """The ``labelType`` that the user set or the estimator requires."""

    @property
    def is_string(self) -> bool:
        return get_column_kind(self.column) == "text"

    @property
    def is_numeric(self) -> bool:
        return isinstance(self.column.dataType, NumericType)

    @property
    def is_categorical(self) -> bool:
        """The declared type takes precedence, then the column's type and metadata, then its values.

        A numeric label without metadata is categorical if it has 2 values, or up to
        `MAX_AUTO_CLASSES` integers with `_MIN_ROWS_PER_CLASS` rows each on average.
        """
        if self.declared_type != "auto":
            return self.declared_type == "categorical"
        if get_column_kind(self.column) != "number":
            return True
        if self.value_counts is None:
            return False
        max_classes = min(MAX_AUTO_CLASSES, self.row_count // _MIN_ROWS_PER_CLASS)
        return len(self.value_counts) == 2 or (
            len(self.value_counts) <= max_classes
            and all(value % 1 == 0 for value in self.value_counts)
        )

    @property
    def classes(self) -> Floats:
        """The distinct values in `Batch.label`, ascending. Empty if `value_counts` is None."""
        values = self.value_counts or ()
        return np.array(range(len(values)) if self.is_string else sorted(values), dtype=float)

    @property
    def class_count(self) -> int:
        """MLlib's class count for a label of class indices. It includes classes with no row."""
        return int(self.max_value) + 1
