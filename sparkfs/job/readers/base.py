"""The base class of the input readers, and the column metadata that a fit saves."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from pyspark.ml import PipelineModel
from pyspark.sql import DataFrame
from pyspark.sql.types import StringType

from sparkfs._data.schema import NOMINAL_METADATA
from sparkfs.job.readers.partitions import PartitionColumns

_WIDEST_TYPES = dict.fromkeys(["tinyint", "smallint", "int", "bigint"], "bigint")
_WIDEST_TYPES |= {"float": "double", "double": "double", "boolean": "boolean"}


@dataclass(frozen=True)
class FittedColumns:
    """The content of ``columns.json``, which `apply` needs to read untyped input."""

    selected_names: list[str] = field(default_factory=list)
    types: dict[str, str] = field(default_factory=dict)
    """The type of the label and each top-level scalar candidate: string, boolean or double."""

    output_types: dict[str, str] = field(default_factory=dict)
    """The SQL types that `apply` must write. Other columns use `types` if that is lossless."""

    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The reader options that `apply` inherits, keyed by input format."""

    json_schema: dict[str, Any] | None = None
    """For JSON input, the serialized StructType of the fields that the model does not drop."""

    def to_json(self) -> dict[str, Any]:
        """Return the content of ``columns.json``."""
        type_entries = {"types": self.types, "output_types": self.output_types}
        reader_entries = {"options": self.options, "json_schema": self.json_schema}
        return {"selected": self.selected_names, **type_entries, **reader_entries}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> FittedColumns:
        """Parse ``columns.json``. Earlier releases wrote only the first two or three keys."""
        types = document["types"], document.get("output_types", {})
        return cls(
            document["selected"], *types, document.get("options", {}), document.get("json_schema")
        )

    def get_string_columns(self) -> set[str]:
        return {name for name, t in (self.types | self.output_types).items() if t == "string"}

    def get_numeric_features(self) -> list[str]:
        return [name for name in self.selected_names if self.types.get(name) == "double"]


class InputReader:
    """A reader of input that has a schema, such as a table, Parquet or ORC."""

    separator = ","

    def __init__(self, frame: DataFrame, partitioning: PartitionColumns | None = None) -> None:
        self._frame, self.list_files = frame, frame.inputFiles
        self.partitioning = partitioning or PartitionColumns()

    def get_preview(self, default_type: str) -> DataFrame:
        """Return the columns without a pass over the data. Untyped columns have `default_type`."""
        return self._frame

    def read_frame(self) -> DataFrame:
        frame = self._frame
        for name in self.partitioning.numeric_string_names:
            frame = frame.withMetadata(name, NOMINAL_METADATA)
        return frame

    def check_types(self, used_names: Sequence[str], label_names: Sequence[str]) -> None:
        """Raise if the type of a column in `used_names` or `label_names` is ambiguous."""

    def get_output_types(self, kept_names: Sequence[str], used_names: Set[str]) -> dict[str, str]:
        """Return lossless types for `kept_names`. `used_names` are the candidates and label."""
        dtypes = self._frame.dtypes
        types = {n: _WIDEST_TYPES[t] for n, t in dtypes if n in used_names and t in _WIDEST_TYPES}
        return types | {
            n: "string" for n, t in self.partitioning.types.items() if t == StringType()
        }

    def get_inherited_options(self) -> dict[str, dict[str, Any]]:
        """Return `FittedColumns.options`, which is saved and must contain no credentials."""
        return {}

    def get_json_schema(self, kept_names: Sequence[str]) -> dict[str, Any] | None:
        return None

    def read_features(self, fitted_columns: FittedColumns) -> DataFrame:
        """Read the input with the types that the model was fitted on."""
        return self.partitioning.cast_to_double(self._frame, fitted_columns.get_numeric_features())

    def transform(
        self, model: PipelineModel, fitted_columns: FittedColumns, is_text: bool
    ) -> DataFrame:
        """Transform the input with `model`. `is_text` is true if the output format is untyped."""
        numeric_names = fitted_columns.get_numeric_features()
        return self.partitioning.apply_model(model, self._frame, numeric_names)
