"""Completes the schema that Spark infers from JSON, and rejects input that Spark would truncate.

Spark reads only the first value of a line. Its inference omits objects that are always empty, the
key "", and keys that differ from another only in case.
"""

from collections.abc import Mapping
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkfs.job.messages import truncate_text
from sparkfs.job.readers.partitions import read_lines

_CONTAINER_TYPES = (T.StructType, T.ArrayType)


def merge_types(fitted_type: Any, inferred_type: Any) -> Any:
    """Return a type with the fields of both, sorted by name as Spark's inference sorts them."""
    if isinstance(fitted_type, T.StructType) and isinstance(inferred_type, T.StructType):
        old_types = {field.name: field.dataType for field in fitted_type}
        new_types = {field.name: field.dataType for field in inferred_type}
        types = old_types | new_types
        types |= {n: merge_types(old_types[n], new_types[n]) for n in old_types.keys() & new_types}
        return T.StructType([T.StructField(name, types[name]) for name in sorted(types)])
    if isinstance(fitted_type, T.ArrayType) and isinstance(inferred_type, T.ArrayType):
        return T.ArrayType(merge_types(fitted_type.elementType, inferred_type.elementType))
    # Spark infers a string for a field that is always null.
    if isinstance(fitted_type, _CONTAINER_TYPES) and inferred_type == T.StringType():
        return fitted_type
    return inferred_type


def complete_schema(
    spark: SparkSession, path: str, options: Mapping[str, Any], schema: T.StructType
) -> T.StructType:
    """Return `schema` with the empty objects of the input. Raise if any other data is omitted."""
    schema = T.StructType.fromJson(schema.jsonValue())  # A deep copy, which is modified below.
    is_multi_line = str(options.get("multiline")).lower() == "true"
    lines = read_lines(spark.read.options(**options), path, wholetext=is_multi_line)
    text = F.col("_line")
    if encoding := options.get("encoding", options.get("charset")):
        text = F.decode(text.cast("binary"), encoding)
    documents = lines.select(F.btrim(text, F.lit("\ufeff \t\r\n")).alias("text"))
    documents = documents.where("text != ''")
    if str(options["mode"]).upper() == "FAILFAST":
        _check_single_value(documents, options, is_multi_line)

    while omitted_keys := _find_omitted_keys(documents, options, schema):
        for struct, key, value in omitted_keys:
            if not key or key.lower() in map(str.lower, struct.names) or value[:1] not in "{[":
                raise ValueError(
                    f"Spark would omit the field {key!r} of {path}, which contains "
                    f"{truncate_text(value)!r}. A key must not be empty, or differ from another "
                    "only in case: rename it. If the option samplingRatio is set, remove it."
                )
            struct.add(key, T.ArrayType(T.StructType()) if value[:1] == "[" else T.StructType())
    return merge_types(schema, schema)


def _check_single_value(
    documents: DataFrame, options: Mapping[str, Any], is_multi_line: bool
) -> None:
    # The line break ends a trailing comment.
    values = _parse_json(F.concat(F.lit("["), "text", F.lit("\n]")), "array<string>", options)
    invalid_documents = documents.where(~F.array_size(values).eqNullSafe(1))
    examples = invalid_documents.select(F.input_file_name(), F.expr("left(text, 200)"))
    for file, text in examples.take(1):
        unit, remedy = "a line", "Write one record per line"
        if is_multi_line:
            unit, remedy = "the file", "For one record per line, set the option multiLine=false"
        raise ValueError(
            f"{file} has text after the first JSON value of {unit}, which Spark would ignore: "
            f"{truncate_text(text)!r}. {remedy}, or put the records in an array."
        )


def _find_omitted_keys(
    documents: DataFrame, options: Mapping[str, Any], schema: T.StructType
) -> list[tuple[T.StructType, str, str]]:
    """Return (parent struct, key, example non-null value) for each key that `schema` lacks."""
    structs: list[T.StructType] = []

    def parse_elements(arrays: Column) -> Column:
        elements = F.transform(arrays, lambda text: _parse_json(text, "array<string>", options))
        return F.flatten(F.array_compact(elements))

    def add_objects(frame: DataFrame, data_type: T.DataType, strings: Column) -> DataFrame:
        """Add a column for each struct in `data_type`: its objects, as an array of maps."""
        if isinstance(data_type, T.ArrayType):
            return add_objects(frame, data_type.elementType, parse_elements(strings))
        if isinstance(data_type, T.StructType):
            column = f"objects{len(structs)}"
            structs.append(data_type)
            maps = F.transform(
                strings, lambda text: _parse_json(text, "map<string,string>", options)
            )
            frame = frame.withColumn(column, F.array_compact(maps))
            for field in (f for f in data_type if isinstance(f.dataType, _CONTAINER_TYPES)):
                frame = add_objects(frame, field.dataType, _get_values(column, field.name))
        return frame

    records = F.array("text")
    records = F.when(F.col("text").startswith("["), parse_elements(records)).otherwise(records)
    object_frame = add_objects(documents, schema, records)
    entries = F.array(*(_get_unknown_entries(f"objects{i}", s) for i, s in enumerate(structs)))
    rows = object_frame.select(F.posexplode(entries)).select("pos", F.inline("col"))
    examples = rows.groupBy("pos", "key").agg(F.expr("max(left(value, 200))")).collect()
    return [(structs[index], key, value) for index, key, value in sorted(examples)]


def _get_values(column: str, key: str) -> Column:
    return F.transform(column, lambda entries: entries[key])


def _get_unknown_entries(column: str, struct: T.StructType) -> Column:
    entries = F.flatten(F.transform(column, F.map_entries))
    return F.filter(entries, lambda e: e["value"].isNotNull() & ~e["key"].isin(struct.names))


def _parse_json(text: Column, sql_type: str, options: Mapping[str, Any]) -> Column:
    return F.from_json(text, sql_type, {**options, "mode": "PERMISSIVE"})
