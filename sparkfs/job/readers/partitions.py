"""Columns that come from partition directories, such as day=2024-01-01.

Spark infers the number 7 from both zip=007 and zip=7. Such a column is read as a string instead.
"""

from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from pyspark.ml import PipelineModel
from pyspark.sql import DataFrame, DataFrameReader, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkfs._data.schema import quote_identifier

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def read_lines(reader: DataFrameReader, path: str, **text_options: Any) -> DataFrame:
    """Read `path` as text: the column `_line`, followed by the partition columns."""
    return reader.schema("_line STRING").text(path, **text_options)


@dataclass(frozen=True)
class PartitionColumns:
    types: dict[str, T.DataType] = field(default_factory=dict)
    numeric_string_names: list[str] = field(default_factory=list)
    """The columns that are read as strings, although Spark infers a numeric type."""

    @classmethod
    def from_path(
        cls, spark: SparkSession, path: str, options: Mapping[str, Any], string_columns: Set[str]
    ) -> PartitionColumns:
        """Infer the types from the file listing. `string_columns` are always strings."""
        lines = read_lines(spark.read.options(**options), path)
        inferred_types = {column.name: column.dataType for column in lines.schema.fields[1:]}
        string_names = set(string_columns)
        for directory in {part for uri in lines.inputFiles() for part in uri.split("/")[:-1]}:
            # The URI percent-encodes the directory name, which percent-encodes the value.
            name, _, value = map(unquote, unquote(directory).partition("="))
            if name in inferred_types and not _is_lossless(value, inferred_types[name]):
                string_names.add(name)
        types = {n: T.StringType() if n in string_names else t for n, t in inferred_types.items()}
        numeric_names = (n for n, t in inferred_types.items() if isinstance(t, T.NumericType))
        return cls(types, [name for name in numeric_names if name in string_names])

    def extend_schema(self, schema: T.StructType) -> T.StructType:
        """Return the files' columns in `schema`, followed by the partition columns."""
        columns = [T.StructField(name, data_type) for name, data_type in self.types.items()]
        return T.StructType(self.remove_from_schema(schema).fields + columns)

    def remove_from_schema(self, schema: T.StructType) -> T.StructType:
        partition_names = {name.lower() for name in self.types}
        return T.StructType(
            [column for column in schema if column.name.lower() not in partition_names]
        )

    def get_file_options(self) -> dict[str, Any]:
        """Return the reader options that disable partition discovery."""
        return {"recursivefilelookup": True} if self.types else {}

    def check_file_values(self, file_frame: DataFrame, partitioned_frame: DataFrame) -> None:
        """Raise if Spark would replace a value in a file with a different one from its directory.

        `file_frame` is the input as read with `get_file_options`.
        """
        partition_names = {name.lower() for name in self.types}
        file_name = F.input_file_name().alias("file")
        for column in (
            column for column in file_frame.schema if column.name.lower() in partition_names
        ):
            value = F.col(quote_identifier(column.name))
            file_values = file_frame.select(file_name, value.alias("stored")).dropna().distinct()
            path_value = value.try_cast(column.dataType).alias("from_path")
            path_values = partitioned_frame.select(file_name, path_value).distinct()
            mismatches = file_values.join(path_values, "file").where("NOT stored <=> from_path")
            for path, text in mismatches.selectExpr("file", "string(stored)").take(1):
                raise ValueError(
                    f"Column {column.name!r} of {path} contains {text!r}, which Spark would "
                    "replace with the value of the partition directory. Rename the directories, "
                    "or set the option recursiveFileLookup=true to ignore their names."
                )

    def cast_to_double(self, frame: DataFrame, names: Sequence[str]) -> DataFrame:
        """Cast the columns that are in both `names` and `numeric_string_names` to double."""
        for name in (name for name in self.numeric_string_names if name in names):
            frame = frame.withColumn(name, F.col(quote_identifier(name)).cast("double"))
        return frame

    def apply_model(
        self, model: PipelineModel, frame: DataFrame, numeric_columns: Sequence[str]
    ) -> DataFrame:
        """Transform `frame`. `numeric_columns` are cast to double for `model`, then restored."""
        names = (name for name in self.numeric_string_names if name in numeric_columns)
        copy_names = {name: f"sparkfs_partition_{index}" for index, name in enumerate(names)}
        for name, copy_name in copy_names.items():
            frame = frame.withColumn(copy_name, F.col(quote_identifier(name)))
        result = model.transform(self.cast_to_double(frame, numeric_columns))
        for name, copy_name in copy_names.items():
            result = result.withColumn(name, F.col(copy_name)).drop(copy_name)
        return result


def _is_lossless(value: str, data_type: T.DataType) -> bool:
    """Return whether the partition `value` has the same text after a conversion to `data_type`."""
    if value == _NULL_PARTITION or not isinstance(data_type, T.NumericType):
        return True
    with suppress(ValueError):
        return str(float(value) if data_type == T.DoubleType() else int(value)) == value
    return False
