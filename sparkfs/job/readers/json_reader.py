"""The JSON reader.

Spark infers the types for each input, and reads every non-integer as a double. For `apply`, a
field instead gets the type that it had in the fit, and a decimal where a double would change it.
A field is named by its path, such as `order.lines.price`.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.ml import PipelineModel
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkfs._data.schema import alias_columns_for_sql, quote_identifier
from sparkfs._log import format_names, logger
from sparkfs.job.messages import format_error
from sparkfs.job.readers import precision_checks
from sparkfs.job.readers.base import FittedColumns, InputReader
from sparkfs.job.readers.json_schema import complete_schema, merge_types
from sparkfs.job.readers.partitions import PartitionColumns
from sparkfs.job.readers.precision_checks import DECIMAL_TYPE

_BIG_INTEGER_TYPE = "decimal(38,0)"
_NUMERIC_TYPES: dict[str, T.DataType] = {
    "int": T.IntegerType(),
    "bigint": T.LongType(),
    "double": T.DoubleType(),
    _BIG_INTEGER_TYPE: T.DecimalType(38, 0),
    DECIMAL_TYPE: T.DecimalType(38, 18),
}
_TYPES = _NUMERIC_TYPES | {"boolean": T.BooleanType(), "string": T.StringType()}
_MIN_CHECKED_MAGNITUDE = 0.01
"""Below this, DECIMAL_TYPE has too few fractional digits for the 17 digits of a double."""

_INHERITED_OPTION_PATTERN = re.compile(
    r"multiline|encoding|charset|linesep|allow\w+|primitivesasstring|prefersdecimal|infertimestamp"
    r"|(date|timestamp|timestampntz)format|timezone|locale"
)
"""Options that describe the syntax. Others select files, ignore errors or contain credentials."""


class JsonReader(InputReader):
    def __init__(
        self,
        spark: SparkSession,
        path: str,
        options: Mapping[str, Any],
        partitioning: PartitionColumns,
        fitted_columns: FittedColumns,
    ) -> None:
        """The keys of `options` are in lower case."""
        # By default Spark reads a malformed record as a row of nulls.
        self._spark, self._path, self._options = spark, path, {"mode": "FAILFAST", **options}
        self.partitioning = partitioning
        file_frame = _infer_frame(spark, path, self._options | partitioning.get_file_options())
        inferred_schema = partitioning.extend_schema(file_frame.schema)
        schema = _add_fitted_fields(inferred_schema, fitted_columns, path)
        # A record may repeat a partition column, which must not count as an omitted field.
        schema = complete_schema(spark, path, self._options, partitioning.extend_schema(schema))
        self._schema = partitioning.remove_from_schema(schema)
        self._inferred_types = _get_field_types(self._schema)
        super().__init__(self._read_json({}), partitioning)
        partitioning.check_file_values(file_frame, self._frame)

    def get_output_types(self, kept_names: Sequence[str], used_names: Set[str]) -> dict[str, str]:
        field_types = _get_field_types(self._select_fields(kept_names))
        types = {name: sql_type for name, sql_type in field_types.items() if sql_type in _TYPES}
        types |= dict.fromkeys(self._find_lossy_doubles(types), DECIMAL_TYPE)
        # A later partition may be month=01, so one that the model does not use is a string.
        return types | {
            name: "string"
            for name, t in self.partitioning.types.items()
            if t == T.StringType() or (isinstance(t, T.NumericType) and name not in used_names)
        }

    def get_inherited_options(self) -> dict[str, dict[str, Any]]:
        return {
            "json": {
                k: v for k, v in self._options.items() if _INHERITED_OPTION_PATTERN.fullmatch(k)
            }
        }

    def get_json_schema(self, kept_names: Sequence[str]) -> dict[str, Any]:
        return self._select_fields(kept_names).jsonValue()

    def read_features(self, fitted_columns: FittedColumns) -> DataFrame:
        types = {
            name: sql_type
            for name in fitted_columns.selected_names
            if name in self._inferred_types and (sql_type := fitted_columns.types.get(name))
            if sql_type != "double" or self._inferred_types[name] not in _NUMERIC_TYPES
        }
        if lossy_values := self._find_lossy_casts(types):
            raise precision_checks.create_precision_error(lossy_values, types, "Correct the value")
        numeric_names = fitted_columns.get_numeric_features()
        return self.partitioning.cast_to_double(self._read_json(types), numeric_names)

    def transform(
        self, model: PipelineModel, fitted_columns: FittedColumns, is_text: bool
    ) -> DataFrame:
        dropped_names = {n for stage in model.stages for n in getattr(stage, "droppedCols", ())}
        # A fit on CSV writes a number such as 007 as text, but its model needs the number.
        required_types = {
            name: sql_type
            for name, sql_type in fitted_columns.output_types.items()
            if (fitted_columns.types.get(name), sql_type) != ("double", "string")
        }
        target_types = self._inferred_types | fitted_columns.types | required_types
        types = {n: target_types[n] for n in self._inferred_types if n not in dropped_names}

        # A field with no required type falls back to a decimal, or to the inferred type.
        rounded_values = self._find_lossy_doubles(types)
        types |= {name: DECIMAL_TYPE for name in rounded_values if name not in required_types}
        lossy_values = {n: value for n, value in rounded_values.items() if n in required_types}
        lossy_values |= self._find_lossy_casts(types)
        invalid_values = {
            n: v for n, v in lossy_values.items() if n in required_types or types[n] == DECIMAL_TYPE
        }
        if invalid_values:
            remedy = "Correct or round the value"
            raise precision_checks.create_precision_error(invalid_values, types, remedy)
        types |= {name: self._inferred_types[name] for name in lossy_values}

        # Spark's parser rejects 12.0 for a bigint.
        decimal_names = (
            n for n in types if (self._inferred_types[n], types[n]) == ("double", "bigint")
        )
        frame = self._read_json(types | dict.fromkeys(decimal_names, DECIMAL_TYPE))
        frame = frame.to(_replace_types(frame.schema, types))
        return self.partitioning.apply_model(model, frame, fitted_columns.get_numeric_features())

    def _select_fields(self, names: Sequence[str]) -> T.StructType:
        name_set = set(names)
        return T.StructType([field for field in self._schema if field.name in name_set])

    def _find_lossy_doubles(self, types: Mapping[str, str]) -> dict[str, str]:
        """Return an example number for each double field that a double would change."""
        names = [name for name in types if types[name] == self._inferred_types[name] == "double"]
        if not names:
            return {}
        numbers = self._read_literals(names)
        if self._options.keys() & {"encoding", "charset", "multiline"}:
            # With these options Spark may round a literal to a double, but never a decimal.
            # A number too large for the decimal becomes null.
            frame = self._read_json(dict.fromkeys(names, DECIMAL_TYPE), mode="PERMISSIVE")
            decimals = _explode_values(frame, names)
            decimals = decimals.where(f"abs(double(number)) >= {_MIN_CHECKED_MAGNITUDE}")
            numbers = numbers.union(decimals)
        return precision_checks.find_lossy_doubles(numbers, names)

    def _find_lossy_casts(self, types: Mapping[str, str]) -> dict[str, str]:
        """Return an example value for each field that a cast to `types` would change."""
        inferred_types = self._inferred_types
        cast_types = {n: t for n, t in types.items() if t not in (inferred_types[n], "string")}
        lossy_values: dict[str, str] = {}
        for sql_type in set(cast_types.values()):
            names = [name for name in cast_types if cast_types[name] == sql_type]
            numeric_indices = [
                i for i, name in enumerate(names) if inferred_types[name] in _NUMERIC_TYPES
            ]
            values = self._read_literals(names)
            if sql_type in _NUMERIC_TYPES:
                is_lossy = F.expr(precision_checks.build_is_lossy_sql("number", sql_type))
                values = values.where(~F.col("pos").isin(numeric_indices) | is_lossy)
            lossy_values |= precision_checks.collect_examples(values, F.col("number"), names)
        return lossy_values

    def _read_literals(self, names: list[str]) -> DataFrame:
        """Read the values of the fields `names` as unparsed strings. See `_explode_values`."""
        return _explode_values(self._read_json(dict.fromkeys(names, "string")), names)

    def _read_json(self, types: Mapping[str, str], **options: str) -> DataFrame:
        reader = self._spark.read.options(**self._options).options(**options)
        schema = self.partitioning.extend_schema(_replace_types(self._schema, types))
        return reader.json(self._path, schema=schema)


def _infer_frame(spark: SparkSession, path: str, options: Mapping[str, Any]) -> DataFrame:
    try:
        return spark.read.options(**options).json(path)
    except Py4JJavaError as error:
        if "MALFORMED_RECORD" not in (message := format_error(error)):
            raise
        # Spark's message recommends mode=PERMISSIVE, which would discard the record.
        raise ValueError(
            f"Malformed JSON in {path}. Correct it, or set the option multiLine=true if a record "
            f"or an array of records spans lines. {message.partition('Caused by: ')[2]}"
        ) from error


def _add_fitted_fields(
    inferred_schema: T.StructType, fitted_columns: FittedColumns, path: str
) -> T.StructType:
    """Add the fit's fields that the input lacks, as nulls, since JSON omits optional fields."""
    if fitted_columns.json_schema:
        schema = T.StructType.fromJson(fitted_columns.json_schema)
    else:
        types = fitted_columns.types
        scalar_names = (name for name in fitted_columns.selected_names if name in types)
        schema = T.StructType([T.StructField(name, _TYPES[types[name]]) for name in scalar_names])
    if {*schema.names, *fitted_columns.types}.isdisjoint(inferred_schema.names):
        return inferred_schema  # This is unrelated input, which `apply` rejects.
    selected_names = set(fitted_columns.selected_names).intersection(schema.names)
    if missing_names := sorted(selected_names - set(inferred_schema.names)):
        name_list = format_names(missing_names)
        logger.warning("No record of %s has %s, which is written as null", path, name_list)
    return merge_types(schema, inferred_schema)


def _iter_leaf_fields(
    path: str, data_type: T.DataType, values_sql: str
) -> Iterator[tuple[str, T.DataType, str]]:
    """Yield each leaf field's path, its type, and the SQL for an array of its values."""
    if isinstance(data_type, T.StructType):
        for field in data_type:
            field_sql = f"{values_sql}.{quote_identifier(field.name)}"
            yield from _iter_leaf_fields(f"{path}.{field.name}", field.dataType, field_sql)
    elif isinstance(data_type, T.ArrayType):
        yield from _iter_leaf_fields(
            path, data_type.elementType, f"flatten(filter({values_sql}, x -> isnotnull(x)))"
        )
    else:
        yield path, data_type, values_sql


def _get_field_types(schema: T.StructType) -> dict[str, str]:
    leaves = [leaf for f in schema for leaf in _iter_leaf_fields(f.name, f.dataType, "")]
    for path in (path for path, count in Counter(leaf[0] for leaf in leaves).items() if count > 1):
        raise ValueError(
            f"The JSON field {path!r} is ambiguous: it is both a key with a dot and the path of a "
            "nested field. Rename one of them."
        )
    # For a large integer, Spark infers the minimum decimal precision, which varies by file.
    return {
        p: _BIG_INTEGER_TYPE if getattr(data_type, "scale", None) == 0 else data_type.simpleString()
        for p, data_type, _ in leaves
    }


def _replace_types(data_type: Any, types: Mapping[str, str], path: str | None = None) -> Any:
    if data_type == T.StructType() and path is not None:
        return T.MapType(T.StringType(), T.StringType())  # Spark cannot write an empty struct.
    if isinstance(data_type, T.StructType):
        prefix = "" if path is None else f"{path}."
        fields = (
            T.StructField(f.name, _replace_types(f.dataType, types, prefix + f.name))
            for f in data_type
        )
        return T.StructType(list(fields))
    if isinstance(data_type, T.ArrayType):
        return T.ArrayType(_replace_types(data_type.elementType, types, path))
    return _TYPES.get(types.get(str(path), ""), data_type)


def _explode_values(frame: DataFrame, names: list[str]) -> DataFrame:
    """Return a row for each value: `pos` is its field's index in `names`, `number` its text."""
    aliased_frame, columns = alias_columns_for_sql(frame)
    sql_by_path = {
        path: f"CAST({sql} AS array<string>)"
        for field, column in zip(frame.schema, columns, strict=True)
        for path, _, sql in _iter_leaf_fields(field.name, field.dataType, f"array({column})")
    }
    array_sqls = ", ".join(sql_by_path[name] for name in names)
    field_rows = aliased_frame.selectExpr(f"posexplode(array({array_sqls}))")
    return field_rows.selectExpr("pos", "explode(col) AS number").dropna()
