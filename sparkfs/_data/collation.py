"""Normalizes strings, so that those equal under their column's collation have equal bytes.

Spark's hash functions and Python both compare bytes, and Spark SQL exposes no collation key.
"""

from collections.abc import Iterable

from pyspark.sql import DataFrame
from pyspark.sql.types import DataType, StringType

from sparkfs._data.schema import STRING_TYPES, Schema, iterate_nested_types
from sparkfs._spark.sql import list_aliases

_BINARY_COLLATION = "UTF8_BINARY"


def get_collation(data_type: DataType) -> str | None:
    """Return the collation of a string type, or None for UTF8_BINARY and for other types."""
    collation = data_type.collation if isinstance(data_type, StringType) else _BINARY_COLLATION
    return None if collation == _BINARY_COLLATION else collation


def build_key_sql(value_sql: str, collation: str) -> str | None:
    """Build the SQL for a string whose bytes are equal where ``value_sql`` is under ``collation``.

    Return None for an ICU collation, for which SQL has no such expression.
    """
    if not collation.startswith("UTF8_"):
        return None
    key_sql = f"string({value_sql})"
    if "_LCASE" in collation:
        # lower() returns a final sigma at the end of a word, which the collation equates to sigma.
        key_sql = f"replace(string(lower(collate({key_sql}, 'UTF8_LCASE'))), '\u03c2', '\u03c3')"
    return f"rtrim({key_sql})" if collation.endswith("_RTRIM") else key_sql


def normalize_strings(frame: DataFrame, names: Iterable[str]) -> DataFrame:
    """In the columns `names`, replace the values that Spark compares as equal by one of them.

    The columns keep their collations. CHAR and VARCHAR become STRING, which Arrow can represent.
    """
    schema, aliases = Schema(frame.schema), list_aliases(len(frame.columns))
    expressions = list(aliases)
    for index in {schema.get_index(name, "The fit") for name in names}:
        expressions[index] = _build_normalized_sql(aliases[index], schema.fields[index].dataType)
    if expressions == aliases:
        return frame
    return frame.toDF(*aliases).selectExpr(*expressions).toDF(*frame.columns)


def _build_normalized_sql(column_sql: str, data_type: DataType) -> str:
    if (collation := get_collation(data_type)) and (
        key_sql := build_key_sql(column_sql, collation)
    ):
        return f"cast({key_sql} AS string COLLATE {collation})"
    if any(map(get_collation, iterate_nested_types(data_type))):
        return (
            f"min_by({column_sql}, binary(string({column_sql}))) OVER (PARTITION BY {column_sql})"
        )
    is_bounded = isinstance(data_type, STRING_TYPES) and not isinstance(data_type, StringType)
    return f"string({column_sql})" if is_bounded else column_sql
