"""Converts stored candidates to the form that a fit and the output Vector read.

A struct field becomes a column, a numeric array becomes a Vector, and each of ``missingValues``
becomes null, or NaN in a Vector. A candidate that needs none of that adds nothing to the plan.
"""

from collections.abc import Sequence
from dataclasses import replace

from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, StructField

from sparkfs._data.collation import get_collation
from sparkfs._data.missing_values import MissingValue, MissingValues
from sparkfs._data.packing import NAN_SQL
from sparkfs._data.schema import alias_columns_for_sql, get_column_kind
from sparkfs._data.struct_fields import NestedSchema
from sparkfs._encoding.slicer import create_temp_name, parse_vector_json


def flatten_candidates(
    dataset: DataFrame, names: Sequence[str], missing_values: Sequence[MissingValue]
) -> DataFrame:
    """Return `dataset` with each of `names` converted, as a top-level column of that name."""
    schema, (frame, column_sqls) = NestedSchema(dataset.schema), alias_columns_for_sql(dataset)
    indices = [schema.get_index(name, "The fit") for name in names]
    rules = [(index, MissingValues(missing_values)) for index in indices]
    new_frame, candidate_sqls = add_converted_columns(frame, column_sqls, schema, rules)
    if new_frame is frame:
        return dataset
    column_names = list(dataset.columns)
    for index, sql in zip(indices, candidate_sqls, strict=True):
        if schema.is_column(index):
            column_sqls[schema.column_indices[index]] = sql
        else:
            column_sqls.append(sql)
            column_names.append(schema.names[index])
    return new_frame.selectExpr(*column_sqls).toDF(*column_names)


def add_converted_columns(
    frame: DataFrame,
    column_sqls: Sequence[str],
    schema: NestedSchema,
    rules: Sequence[tuple[int, MissingValues]],
) -> tuple[DataFrame, list[str]]:
    """Convert the fields of `schema` at the indices in `rules`. Return the frame and their SQL.

    `frame` and `column_sqls` come from `alias_columns_for_sql`. Its columns are not changed.
    """
    candidate_sqls, extractions, conversions = list[str](), list[Column](), list[Column]()
    for index, rule in rules:
        field, sql = schema.fields[index], column_sqls[schema.column_indices[index]]
        if not schema.is_column(index):
            extraction = schema.extract_field(index, column_sqls)
            extractions.append(extraction.alias(sql := create_temp_name(), metadata=field.metadata))
        if (conversion := _convert_column(sql, field, rule)) is not None:
            conversions.append(conversion.alias(sql := create_temp_name(), metadata=field.metadata))
        candidate_sqls.append(sql)
    for columns in filter(None, (extractions, conversions)):
        frame = frame.select("*", *columns)
    return frame, candidate_sqls


def _convert_column(sql: str, field: StructField, rule: MissingValues) -> Column | None:
    """Return None if the column needs no conversion."""
    if isinstance(field.dataType, ArrayType):
        element_sql = rule.build_mask_sql("x", field.dataType.elementType.simpleString())
        values = F.expr(f"transform({sql}, x -> coalesce(double({element_sql}), {NAN_SQL}))")
        return F.when(F.expr(sql).isNotNull(), array_to_vector(values))
    if not rule.values:
        return None
    if get_column_kind(field) == "vector":
        return _mask_vector(F.expr(sql), rule) if rule.list_number_literals("double") else None
    rule = replace(rule, collation=rule.collation or get_collation(field.dataType))
    mask_sql = rule.build_mask_sql(sql, field.dataType.simpleString())
    return None if mask_sql == sql else F.expr(mask_sql)


def _mask_vector(vector: Column, rule: MissingValues) -> Column:
    """Replace the numbers of `rule` by NaN. A sparse Vector stays sparse, unless 0 is missing."""
    sentinels = F.expr(f"array({','.join(rule.list_number_literals('double'))})")

    def mask_values(values: Column) -> Column:
        return F.transform(
            values, lambda x: F.when(F.array_contains(sentinels, x), F.expr(NAN_SQL)).otherwise(x)
        )

    if 0 in rule.numbers:
        return F.when(vector.isNotNull(), array_to_vector(mask_values(vector_to_array(vector))))
    fields = F.unwrap_udt(vector)
    values = mask_values(fields["values"])
    sparse_struct = F.struct(
        *(fields[name].alias(name) for name in ("type", "size", "indices")), values.alias("values")
    )
    sparse_vector = parse_vector_json(F.to_json(F.struct(sparse_struct.alias("v"))))
    masked_vector = F.when(fields["type"] == 0, sparse_vector).otherwise(array_to_vector(values))
    return F.when(F.arrays_overlap(fields["values"], sentinels), masked_vector).otherwise(vector)
