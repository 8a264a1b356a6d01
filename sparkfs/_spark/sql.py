"""Column aliases and expressions for generated SQL."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F


def list_aliases(column_count: int) -> list[str]:
    """Return c0, c1 and so on: names that are distinct, and valid in SQL and in Parquet."""
    return [f"c{index}" for index in range(column_count)]


def alias_columns(frame: DataFrame) -> DataFrame:
    """Rename all columns by position. ``toDF(*frame.columns)`` restores the names."""
    return frame.toDF(*list_aliases(len(frame.columns)))


def format_double(value: float) -> str:
    """Format SQL that evaluates to exactly `value`."""
    return f"double('{float(value)!r}')"


def extract_partition_id(id_column: str) -> Column:
    """Return the partition index: the upper bits of a ``monotonically_increasing_id``."""
    return F.shiftright(id_column, 33).cast("int")
