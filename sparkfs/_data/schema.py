"""Resolves columns by name, classifies them by type, and quotes their names for SQL."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import (
    ArrayType,
    BooleanType,
    CharType,
    DataType,
    MapType,
    NullType,
    NumericType,
    StringType,
    StructField,
    StructType,
    VarcharType,
    VariantType,
)
lazy from pyspark.ml.linalg import VectorUDT  # Workers import this module, but not pyspark.ml.

from sparkfs._log import format_names, format_suggestion
from sparkfs._spark.sql import list_aliases

type ColumnKind = Literal["number", "text", "indexed", "vector"]
type Attribute = dict[str, Any]
"""Spark ML's description of one slot: ``type``, and optionally ``name``, ``vals`` and so on."""

STRING_TYPES = (StringType, CharType, VarcharType)
"""A schema has the last two only with ``spark.sql.preserveCharVarcharTypeInfo``."""

NOMINAL_METADATA = {"ml_attr": {"type": "nominal"}}
"""Declares a column categorical, even if it holds strings of digits."""


@dataclass(frozen=True)
class Candidate:
    """A column, or one slot of ``featuresCol``. `FeatureGroups` may combine several."""

    name: str
    kind: ColumnKind
    attributes: Sequence[Attribute] = field(default_factory=lambda: [{"type": "numeric"}])
    """One attribute for each of the candidate's slots in a `Batch`."""

    @property
    def width(self) -> int:
        return len(self.attributes)

    @property
    def is_categorical(self) -> bool:
        return self.kind in ("text", "indexed")


def get_column_kind(column: StructField) -> ColumnKind | None:
    if isinstance(column.dataType, VectorUDT):
        return "vector"
    if isinstance(column.dataType, STRING_TYPES):
        return "text"
    if isinstance(column.dataType, NumericType | BooleanType | NullType):
        return "indexed" if is_nominal(column) else "number"
    return None


def get_candidate_kind(column: StructField) -> ColumnKind | None:
    """Return the kind of `column` as a candidate, for which a numeric array is a Vector."""
    data_type = column.dataType
    if isinstance(data_type, ArrayType) and isinstance(data_type.elementType, NumericType):
        return "vector"
    return get_column_kind(column)


def iterate_nested_types(data_type: DataType) -> Iterator[DataType]:
    """Yield a type, and the types of its struct fields and array elements at any depth."""
    yield data_type
    if isinstance(data_type, ArrayType):
        yield from iterate_nested_types(data_type.elementType)
    elif isinstance(data_type, StructType):
        for child in data_type:
            yield from iterate_nested_types(child.dataType)


def is_hashable(data_type: DataType) -> bool:
    """Return False if `data_type` has a map or variant, which Spark cannot compare or hash."""
    return not any(isinstance(t, MapType | VariantType) for t in iterate_nested_types(data_type))


def reject_mllib_vector(column: StructField) -> None:
    if type(column.dataType).__module__.startswith("pyspark.mllib"):
        raise TypeError(
            f"{column.name!r} has pyspark.mllib Vectors, but pyspark.ml Vectors are required. "
            "Convert them with MLUtils.convertVectorColumnsToML."
        )


def is_nominal(column: StructField) -> bool:
    return bool(column.metadata.get("ml_attr", {}).get("type") == "nominal")


def can_be_candidate(column: StructField) -> bool:
    return get_column_kind(column) in ("number", "text", "indexed")


class Schema:
    """Resolves column names as Spark does, except that an exact-case match takes precedence."""

    def __init__(self, schema: StructType) -> None:
        self.fields = schema.fields
        self._indices_by_name: dict[str, list[int]] = {}
        self._indices_by_lowercase: dict[str, list[int]] = {}
        for index, column in enumerate(self.fields):
            self._indices_by_name.setdefault(column.name, []).append(index)
            self._indices_by_lowercase.setdefault(column.name.lower(), []).append(index)

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._indices_by_lowercase

    def get_index(self, name: str, param: str, fix_hint: str = "") -> int:
        indices = self._indices_by_name.get(name) or self._indices_by_lowercase.get(name.lower())
        if not indices:
            if self.is_nested(name):
                raise ValueError(
                    f"{param} names {name!r}, a field of a struct, but requires a top-level "
                    "column. Extract the field with select or withColumn."
                )
            names = self._indices_by_name
            hint = format_suggestion(name, names) or f" Columns: {format_names(list(names))}."
            raise ValueError(f"{param} names {name!r}, which is not in the data.{hint}{fix_hint}")
        if len(indices) > 1:
            raise ValueError(
                f"{param} names {name!r}, which matches {len(indices)} columns. "
                "Give them distinct names, for example with toDF."
            )
        return indices[0]

    def get_field(self, name: str, param: str, fix_hint: str = "") -> StructField:
        return self.fields[self.get_index(name, param, fix_hint)]

    def is_nested(self, name: str) -> bool:
        """Return whether `name` is not a column but looks like the path of a struct field."""
        parent_indices = self._indices_by_lowercase.get(name.split(".")[0].lower(), [])
        is_struct = any(
            isinstance(self.fields[index].dataType, StructType) for index in parent_indices
        )
        return is_struct and name not in self


def create_name_resolver(columns: Sequence[str]) -> Callable[[str], str]:
    """Return a function that maps a name to its unique case-insensitive match in `columns`.

    A name that matches no column, or several, is returned unchanged.
    """
    name_counts = Counter(column.lower() for column in columns)
    name_by_key = {column.lower(): column for column in columns if name_counts[column.lower()] == 1}
    return lambda name: name_by_key.get(name.lower(), name)


def quote_identifier(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def to_binary_literal(value: str) -> str:
    """Convert `text` to a hex literal, which needs no quoting or escaping."""
    return f"X'{value.encode(errors='surrogateescape').hex()}'"


def is_quotable(names: Sequence[str]) -> bool:
    """Return whether backticks identify each name. The parser expands ``${...}`` inside them."""
    is_unique = len({name.lower() for name in names}) == len(names)
    return is_unique and all(name and "${" not in name for name in names)


def alias_columns_for_sql(frame: DataFrame) -> tuple[DataFrame, list[str]]:
    """Return `frame`, renamed by position if necessary, and the SQL for each of its columns."""
    names = frame.columns
    if is_quotable(names):
        return frame, [quote_identifier(name) for name in names]
    aliases = list_aliases(len(names))
    return frame.toDF(*aliases), aliases


def declare_strings_nominal(frame: DataFrame) -> DataFrame:
    """Give each string column `NOMINAL_METADATA`, which disables the check for numeric strings."""
    aliased_frame, sqls = alias_columns_for_sql(frame)
    columns = [
        F.expr(sql).alias("c", metadata=NOMINAL_METADATA)
        if get_column_kind(column) == "text"
        else F.expr(sql)
        for sql, column in zip(sqls, frame.schema, strict=True)
    ]
    return aliased_frame.select(*columns).toDF(*frame.columns)


def get_declared_width(vector: StructField) -> int | None:
    metadata = vector.metadata.get("ml_attr", {})
    return metadata.get("num_attrs", sum(map(len, metadata.get("attrs", {}).values())) or None)


def build_vector_metadata(
    slots: Sequence[Attribute], indices: Sequence[int] | None = None
) -> dict[str, Any]:
    """Build Spark ML's Vector metadata. Slots not in `indices` are unnamed and numeric."""
    slots_by_type: dict[str, list[Attribute]] = {}
    for index in range(len(slots)) if indices is None else indices:
        attribute = dict(slots[index])
        slots_by_type.setdefault(attribute.pop("type"), []).append({"idx": index, **attribute})
    return {
        "ml_attr": ({"attrs": slots_by_type} if slots_by_type else {}) | {"num_attrs": len(slots)}
    }


def build_class_metadata(class_count: int) -> dict[str, Any]:
    return {"ml_attr": {"type": "nominal", "num_vals": class_count}}
