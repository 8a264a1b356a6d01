"""The base Model: the report of a selection, and the projection that applies it."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from pyspark.ml import Model, PipelineModel
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import NullType, StructField, StructType
lazy from matplotlib.figure import Figure

from sparkfs._base.candidates import check_output_column
from sparkfs._base.notebook import render_model
from sparkfs._base.params import SelectorParams
from sparkfs._base.persistence import Persistent
from sparkfs._base.selection import Selection
from sparkfs._data.input_spec import has_missing_number
from sparkfs._data.missing_values import MissingValues
from sparkfs._data.schema import (
    Schema,
    alias_columns_for_sql,
    get_candidate_kind,
    get_declared_width,
    reject_mllib_vector,
)
from sparkfs._data.slots import Slots
from sparkfs._data.struct_fields import NestedSchema, drop_fields
from sparkfs._encoding import builtin_stages
from sparkfs._encoding.assembler import Assembler, clean_vector
from sparkfs._encoding.slicer import (
    add_slice,
    add_width_check,
    create_temp_name,
    format_width_error,
)
from sparkfs._encoding.stored_columns import add_converted_columns
from sparkfs._log import format_count, format_names, warn

_OPTIONAL_COUNTS = ("step", "rowsScored")
"""The report's counts that may be missing, and so are stored as floats."""

_KIND_NAMES = {
    "number": "a number",
    "indexed": "a number",
    "text": "a string",
    "vector": "a Vector or an array",
}


class SelectorModel(Model, SelectorParams, Persistent):
    """The base class of the Models, which apply a `Selection` without running a Spark job.

    ``transform`` drops the rejected ``inputCols`` or slices ``featuresCol``, and adds ``outputCol``
    if it is set.
    """

    _fitted_selection: Selection | None = None
    _details: dict[str, Any]

    @property
    def selectedCols(self) -> list[str]:
        """Names of the selected candidates, in input order."""
        return self._selection.get_names(is_selected=True)

    @property
    def droppedCols(self) -> list[str]:
        """Names of the dropped candidates, in input order."""
        return self._selection.get_names(is_selected=False)

    @property
    def selectedFeatures(self) -> list[int]:
        """Indices of the selected candidates in ``inputCols``, or in ``featuresCol``."""
        return self._selection.indices.tolist()

    @property
    def numSetAside(self) -> int:
        """The number of constant slots of a wide ``featuresCol`` that have no row in `report`."""
        return self._selection.candidate_count - len(self._selection.decisions)

    def report(self) -> pd.DataFrame:
        """Return a row per candidate: ``feature``, ``selected``, ``reason``, ``reasonCode``.

        The selector's statistics follow those columns.
        """
        report = self._selection.report
        return report.astype({name: "Int64" for name in _OPTIONAL_COUNTS if name in report}).copy()

    def plot(self) -> Figure:
        """Plot the selection as a matplotlib Figure. Requires the extra ``plot``."""
        raise NotImplementedError

    def asBuiltin(self) -> PipelineModel:
        """Return built-in stages that build the same Vector, to score in a JVM without sparkfs."""
        missing_values = self.getMissingValues() or ()
        if self._selection.is_vector_input:
            input_name = self.getFeaturesCol()
            slots = self._selection.slots
            output_name = self.getOutputCol()
            return builtin_stages.build_slicer_model(
                input_name, slots, output_name, self.getHandleInvalid(), missing_values
            )
        if self.getOutputCol() is None:
            raise ValueError("outputCol is unset. Call setOutputCol before asBuiltin.")
        return builtin_stages.build_assembler_model(
            self._assembler, self.getOutputCol(), missing_values
        )

    def __repr__(self) -> str:
        if self._fitted_selection is None:
            return self.uid
        count_text = f"{len(self._selection.indices)} of {self._selection.candidate_count}"
        return f"{type(self).__name__}: uid={self.uid}, selected {count_text}"

    def _repr_html_(self) -> str:
        selection = self._selection
        title = f"{type(self).__name__}: selected {len(selection.indices):,} of "
        title += format_count(selection.candidate_count, "candidate")
        notes = [self._describe_scores()] if self._metric_name else []
        if self.numSetAside:
            notes.append(f"Not listed: {format_count(self.numSetAside, 'constant slot')}.")
        return render_model(title, notes, self.report())

    def _describe_scores(self) -> str:
        """Return the sentence that a notebook shows for a Model that has a metric."""
        return f"The metric is {self._metric_name}."

    def _transform(self, dataset: DataFrame) -> DataFrame:
        check_output_column(self, dataset.schema)
        names, output_name = dataset.columns, self.getOutputCol()
        schema, (frame, sqls) = NestedSchema(dataset.schema), alias_columns_for_sql(dataset)
        temp_name = create_temp_name()
        if self._selection.is_vector_input:
            columns = list(zip(names, sqls, strict=True))
            # featuresCol is replaced in place, so it cannot be a struct field.
            column_index = get_column_index(
                Schema(dataset.schema), self.getFeaturesCol(), "vector", type(self).__name__
            )
            index = schema.column_indices.index(column_index)
            rules = [(index, MissingValues(self.getMissingValues() or ()))]
            frame, (vector_sql,) = add_converted_columns(frame, sqls, schema, rules)
            frame = self._add_slice(frame, schema.fields[index], vector_sql, temp_name)
            if output_name in (None, names[column_index]):
                columns[column_index] = (names[column_index], temp_name)
            else:
                columns.append((output_name, temp_name))
        else:
            frame, columns = _drop_candidates(
                frame, sqls, dataset.schema, schema.group_paths(self.droppedCols)
            )
            if output_name is not None:
                frame = self._add_vector(frame, schema, sqls, temp_name)
                columns.append((output_name, temp_name))
        return _project_columns(frame, columns)

    @property
    def _selection(self) -> Selection:
        if self._fitted_selection is None:
            raise ValueError(f"This {type(self).__name__} is empty. Create it with fit or load.")
        return self._fitted_selection

    def _get_detail(self, name: str) -> Any:
        _ = self._selection  # Raises for an empty Model.
        return self._details[name]

    @property
    def _metric_name(self) -> str | None:
        """The evaluator's metric, if the selector has one."""
        return self._details.get("metric")

    @property
    def _assembler(self) -> Assembler:
        if not self._selection.encodings:
            raise ValueError(
                "No candidate was selected, so there is no Vector to build. Unset outputCol."
            )
        encodings, scheme = self._selection.encodings, self.getCategoricalEncoding()
        legacy_encodings = [
            e for e in encodings if e.levels is not None and e.is_partly_missing is None
        ]
        if legacy_encodings and scheme == "dummy":
            warn(
                "This Model was saved without a record of missing values, so each of "
                f"{format_names([e.candidate.name for e in legacy_encodings])} keeps a slot for "
                "them. If that slot is always 0, a GLM has no p-values: fit the selector again."
            )
        return Assembler(encodings, scheme, self.getHandleInvalid())

    def _add_slice(
        self, frame: DataFrame, field: StructField, sql: str, output_name: str
    ) -> DataFrame:
        """Add the selected slots as ``output_name``. handleInvalid applies to NaN."""
        selection, handle_invalid = self._selection, self.getHandleInvalid()
        check_slots(field, selection.slots.all_slots)
        evaluated_indices = selection.decisions.index[selection.decisions["selected"]].to_numpy()
        metadata = selection.slots.build_metadata(extra_indices=evaluated_indices)
        checked_vector = add_width_check(F.expr(sql), field.name, selection.candidate_count)
        if handle_invalid not in ("impute", "skip"):
            return add_slice(frame, checked_vector, selection.slots, output_name, metadata)
        (encoding,), temp_name = selection.encodings, create_temp_name()
        encoding = replace(encoding, candidate=replace(encoding.candidate, name=field.name))
        frame = add_slice(frame, checked_vector, selection.slots, temp_name, {})
        if handle_invalid == "skip":
            frame = frame.where(~has_missing_number([encoding.candidate], [temp_name]))
        cleaned_vector = clean_vector(encoding, temp_name, handle_invalid)
        return frame.select("*", cleaned_vector.alias(output_name, metadata=metadata))

    def _add_vector(
        self, frame: DataFrame, schema: NestedSchema, sqls: list[str], output_name: str
    ) -> DataFrame:
        encodings, missing_values = self._selection.encodings, self.getMissingValues() or ()
        rules = [
            (
                get_column_index(schema, e.candidate.name, e.candidate.kind, type(self).__name__),
                MissingValues(missing_values, e.collation),
            )
            for e in encodings
        ]
        frame, candidate_sqls = add_converted_columns(frame, sqls, schema, rules)
        column_sqls = []
        for encoding, candidate_sql in zip(encodings, candidate_sqls, strict=True):
            candidate, column_sql = encoding.candidate, candidate_sql
            if (slots := encoding.sliced_slots) is not None:
                vector = add_width_check(F.expr(column_sql), candidate.name, slots.width)
                frame = add_slice(frame, vector, slots, column_sql := create_temp_name(), {})
            column_sqls.append(column_sql)
        return self._assembler.add_vector(frame, column_sqls, output_name)

    def _get_state(self) -> dict[str, Any]:
        return self._selection.to_state() | {"details": self._details}

    def _set_state(self, state: dict[str, Any]) -> None:
        self._fitted_selection, self._details = Selection.from_state(state), state["details"]


def get_column_index(schema: Schema, name: str, kind: str, caller: str) -> int:
    """Return the index of ``name``, which was a column of ``kind`` in the fit."""
    index = schema.get_index(name, caller, " The Model requires that column.")
    column = schema.fields[index]
    reject_mllib_vector(column)
    if kind != "vector" and isinstance(column.dataType, NullType):
        return index  # Spark gives this type to a column that holds only nulls.
    if _KIND_NAMES.get(get_candidate_kind(column) or "") != _KIND_NAMES[kind]:
        raise TypeError(
            f"{name!r} was {_KIND_NAMES[kind]} in the fit, but has type "
            f"{column.dataType.simpleString()} in this DataFrame. Cast it to the original type."
        )
    return index


def check_slots(field: StructField, expected: Slots) -> None:
    """Raise if the metadata of ``field`` has another width or slot order than ``expected``."""
    if (width := get_declared_width(field)) not in (None, expected.width):
        raise ValueError(f"{format_width_error(field.name, expected.width)}{width}.")
    slots = Slots.from_field(field, expected.width)
    has_same_prefixes = slots.prefixes == expected.prefixes
    if has_same_prefixes and slots.explicit_attributes == expected.explicit_attributes:
        return
    expected_indices = pc.index_in(slots.get_names(), expected.get_names()).fill_null(-1).to_numpy()
    for index in np.flatnonzero((expected_indices >= 0) & (expected_indices != slots.indices))[:1]:
        raise ValueError(
            f"{field.name!r} has {slots[index]['name']!r} in slot {index}, but had it in slot "
            f"{expected_indices[index]} in the fit. Assemble it in the order of report()."
        )


def _drop_candidates(
    frame: DataFrame,
    sqls: list[str],
    schema: StructType,
    dropped_paths: dict[int, list[tuple[str, ...]]],
) -> tuple[DataFrame, list[tuple[str, str]]]:
    """Add each struct without its ``dropped_paths``. Also return the remaining (name, SQL)."""
    columns, new_structs = [], []
    for index, (field, sql) in enumerate(zip(schema, sqls, strict=True)):
        if (paths := dropped_paths.get(index)) is None:
            columns.append((field.name, sql))
        elif () not in paths and (struct := drop_fields(F.expr(sql), field, paths)) is not None:
            columns.append((field.name, temp_name := create_temp_name()))
            new_structs.append(struct.alias(temp_name, metadata=field.metadata))
    return frame.select("*", *new_structs) if new_structs else frame, columns


def _project_columns(frame: DataFrame, columns: list[tuple[str, str]]) -> DataFrame:
    """Select (name, SQL) pairs. Rename only where needed, so that ``df.x`` still resolves."""
    projection = frame.selectExpr(*(sql for _, sql in columns))
    names = [name for name, _ in columns]
    renames = [(old, new) for old, new in zip(projection.columns, names, strict=True) if old != new]
    if len(renames) > 1:
        return projection.toDF(*names)
    return projection.withColumnRenamed(*renames[0]) if renames else projection
