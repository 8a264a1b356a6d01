"""Finds the arrays that cannot be candidates, because they have no fixed length."""

from collections.abc import Sequence

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType

from sparkfs._data.schema import alias_columns_for_sql
from sparkfs._data.struct_fields import NestedSchema


def find_ragged_arrays(dataset: DataFrame, names: Sequence[str]) -> list[str]:
    """List the arrays among `names` whose length varies, or that have no element in any row.

    It runs one job on those columns, and none if `names` has no array.
    """
    schema, (frame, column_sqls) = NestedSchema(dataset.schema), alias_columns_for_sql(dataset)
    lengths = {
        name: F.array_size(schema.extract_field(schema.get_index(name, "The fit"), column_sqls))
        for name in names
        if isinstance(schema.get_field(name, "The fit").dataType, ArrayType)
    }
    if not lengths:
        return []
    is_fixed = [(F.min(n) == F.max(n)) & (F.max(n) > 0) for n in lengths.values()]
    flags = frame.select(*is_fixed).collect()[0]
    return [name for name, flag in zip(lengths, flags, strict=True) if not flag]
