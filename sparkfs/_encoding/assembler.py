"""Assembles Vectors with Spark expressions and stages, without a job or a Python worker.

The cost of expanding codes into indicator slots is independent of the level count. SQL cannot
create a sparse Vector, so Interaction and OneHotEncoder do.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from pyspark.ml.feature import Interaction, OneHotEncoder, OneHotEncoderModel, VectorAssembler
from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from sparkfs._core.arrays import Ints
from sparkfs._data.checks import format_infinity_error, format_missing_error
from sparkfs._data.input_spec import has_missing_number
from sparkfs._data.schema import Attribute, build_class_metadata, build_vector_metadata
from sparkfs._encoding.encoder import Encoding, build_array_sql, reserve_unique_name
from sparkfs._encoding.slicer import add_width_check, create_temp_name, format_array_literal
from sparkfs._log import format_names


def add_one_hot(
    frame: DataFrame, vector: Column, widths: Sequence[int], output_column: str
) -> DataFrame:
    """Add `vector` as a column, with each slot one-hot encoded if its width exceeds 1.

    Interaction does this for all slots of a single input Vector in one call. Like VectorAssembler,
    it stores each row sparsely if that is smaller.
    """
    attributes: list[Attribute] = [
        {"type": "nominal", "num_vals": width} if width > 1 else {"type": "numeric"}
        for width in widths
    ]
    codes_column = create_temp_name()
    frame = frame.select(
        "*", vector.alias(codes_column, metadata=build_vector_metadata(attributes))
    )
    return (
        Interaction(inputCols=[codes_column], outputCol=output_column)
        .transform(frame)
        .drop(codes_column)
    )


def add_dummies(frame: DataFrame, dummies: Mapping[str, tuple[str, int]]) -> DataFrame:
    """Add a Vector for each name in `dummies`, from the SQL for the index of its 1 and its width.

    An index equal to the width gives all zeros, which Interaction cannot produce.
    """
    input_names = [create_temp_name() for _ in dummies]
    level_counts = [width + 1 for _, width in dummies.values()]
    columns = (
        F.expr(f"double({slot_sql})").alias(name, metadata=build_class_metadata(width + 1))
        for name, (slot_sql, width) in zip(input_names, dummies.values(), strict=True)
    )
    encoder = create_one_hot_encoder(
        frame.sparkSession, input_names, list(dummies), level_counts, drop_last=True
    )
    return encoder.transform(frame.select("*", *columns)).drop(*input_names)


def create_one_hot_encoder(
    spark: SparkSession,
    input_names: list[str],
    output_names: list[str],
    level_counts: list[int],
    drop_last: bool,
) -> OneHotEncoderModel:
    """Fit on an empty frame whose metadata declares `level_counts`. It runs no job."""
    columns = (
        F.lit(0.0).alias(name, metadata=build_class_metadata(level_count))
        for name, level_count in zip(input_names, level_counts, strict=True)
    )
    encoder = OneHotEncoder(inputCols=input_names, outputCols=output_names, dropLast=drop_last)
    return encoder.fit(spark.range(0).select(*columns))


_MIN_GROUP_SIZE = 16
"""A shorter run of scalar columns goes directly to VectorAssembler, without a temporary Vector."""


class _InputColumn(NamedTuple):
    """One column of the Vector: its encoding, its SQL and its slot count."""

    encoding: Encoding
    sql: str
    width: int

    @property
    def is_expanded(self) -> bool:
        """Whether the column is categorical with several indicator slots."""
        return self.width > self.encoding.candidate.width


@dataclass(frozen=True)
class Assembler:
    """Builds the Vector for ``outputCol``, and for the features of a wrapped estimator.

    It concatenates `encodings` in order. `handle_invalid` is the value of ``handleInvalid``.
    """

    encodings: Sequence[Encoding]
    scheme: str
    """The value of ``categoricalEncoding``."""

    handle_invalid: str

    @cached_property
    def widths(self) -> list[int]:
        """The slot count of each encoding. Under "dummy", it is 0 for a column of one level."""
        return [encoding.get_width(self.scheme) for encoding in self.encodings]

    def get_slot_indices(self, candidate_ids: Iterable[int]) -> list[int]:
        """Return the ascending slot indices of the encodings at ``candidate_ids``."""
        offsets = self._slot_offsets
        return [i for c in sorted(candidate_ids) for i in range(offsets[c], offsets[c + 1])]

    @cached_property
    def _slot_offsets(self) -> list[int]:
        return [0, *itertools.accumulate(self.widths)]

    def get_code_slots(self) -> dict[int, Ints]:
        """Return the slot of each code, by the index of each encoding that has indicator slots.

        The codes are the levels, unseen, then missing. Slots are relative to the encoding's first,
        and a code with no slot has -1. Under "index" the code itself is the value.
        """
        encodings = ((i, e) for i, e in enumerate(self.encodings) if e.has_indicators(self.scheme))
        return {i: encoding.get_code_slots(self.scheme) for i, encoding in encodings}

    def check_not_empty(self) -> None:
        if not any(self.widths):
            names = format_names([encoding.candidate.name for encoding in self.encodings])
            raise ValueError(
                f"There is no Vector to build: categoricalEncoding='dummy' gives no slot to a "
                f"column of one level ({names}). Add a non-constant candidate, or use 'onehot'."
            )

    @cached_property
    def labels(self) -> list[list[str]]:
        """For each encoding, the labels of its codes. A name collision renames the level."""
        numeric_encodings = [e for e in self.encodings if e.levels is None]
        used_names = {
            slot["name"]
            for encoding in numeric_encodings
            for slot in encoding.build_attributes(self.scheme, ())
        }

        def create_labels(encoding: Encoding) -> list[str]:
            names = used_names if encoding.has_indicators(self.scheme) else set()
            return encoding.create_labels(self.scheme, names)

        return [[] if e.levels is None else create_labels(e) for e in self.encodings]

    @cached_property
    def attributes(self) -> list[Attribute]:
        pairs, used_names = zip(self.encodings, self.labels, strict=True), set[str]()
        slots = [slot for e, labels in pairs for slot in e.build_attributes(self.scheme, labels)]
        # Two input Vectors may still have slots with the same name.
        return [slot | {"name": reserve_unique_name(slot["name"], used_names)} for slot in slots]

    def add_vector(
        self, frame: DataFrame, column_sqls: Sequence[str], output_column: str
    ) -> DataFrame:
        """Add the Vector, under a name that needs no quoting. `column_sqls` has each input's SQL.

        Columns that fill one slot each give a dense Vector. Otherwise each row is stored as by
        VectorAssembler, sparsely if that is smaller. This rule must not change: to xgboost, a zero
        that is not stored may be a missing value.
        """
        self.check_not_empty()
        if self.handle_invalid == "skip":
            candidates = [encoding.candidate for encoding in self.encodings]
            frame = frame.where(~has_missing_number(candidates, column_sqls))
        inputs = map(_InputColumn, self.encodings, column_sqls, self.widths, strict=True)
        groups = list(self._group_columns([column for column in inputs if column.width]))
        metadata = build_vector_metadata(self.attributes)
        if len(groups) == 1 and not self._needs_dummy_encoder(groups[0][0]):
            return self._add_group(frame, groups[0], output_column, metadata)
        return self._add_concatenation(frame, groups, output_column).withMetadata(
            output_column, metadata
        )

    def _add_concatenation(
        self, frame: DataFrame, groups: list[list[_InputColumn]], output_column: str
    ) -> DataFrame:
        temp_names, columns, dummies = list[str](), list[Column](), dict[str, tuple[str, int]]()
        for group in groups:
            temp_names.append(temp_name := create_temp_name())
            (encoding, column_sql, width), group_width = (
                group[0],
                sum(column.width for column in group),
            )
            size_metadata = {"ml_attr": {"num_attrs": group_width}}
            if self._needs_dummy_encoder(group[0]):
                dummies[temp_name] = encoding.build_slot_sql(column_sql, self.scheme), width
            elif any(column.is_expanded for column in group):
                frame = self._add_group(frame, group, temp_name, size_metadata)
            elif group_width == 1 and not encoding.is_vector:
                value_sql = encoding.build_checked_sql(column_sql, self.scheme, self.handle_invalid)
                columns.append(F.expr(value_sql).alias(temp_name))
            else:
                columns.append(self._build_vector(group).alias(temp_name, metadata=size_metadata))
        frame = frame.select("*", *columns)
        frame = add_dummies(frame, dummies) if dummies else frame
        assembler = VectorAssembler(
            inputCols=temp_names, outputCol=output_column, handleInvalid="keep"
        )
        return assembler.transform(frame).drop(*temp_names)

    def _needs_dummy_encoder(self, column: _InputColumn) -> bool:
        return column.is_expanded and self.scheme == "dummy"

    def _group_columns(self, inputs: list[_InputColumn]) -> Iterator[list[_InputColumn]]:
        """Group adjacent columns into one Vector each. Split a short run of unexpanded columns."""
        runs = itertools.groupby(
            inputs, lambda c: c.encoding.is_vector or self._needs_dummy_encoder(c)
        )
        for is_standalone, group in runs:
            run = list(group)
            has_expanded = any(column.is_expanded for column in run)
            is_short_run = len(run) < min(len(inputs), _MIN_GROUP_SIZE) and not has_expanded
            yield from ([column] for column in run) if is_standalone or is_short_run else [run]

    def _add_group(
        self,
        frame: DataFrame,
        group: list[_InputColumn],
        output_column: str,
        metadata: dict[str, Any],
    ) -> DataFrame:
        if not any(column.is_expanded for column in group):
            return frame.select(
                "*", self._build_vector(group).alias(output_column, metadata=metadata)
            )
        widths = [column.width for column in group]
        frame = add_one_hot(frame, self._build_vector(group), widths, output_column)
        return frame.withMetadata(output_column, metadata)

    def _build_vector(self, group: list[_InputColumn]) -> Column:
        """Build the validated input Vector, or a Vector of each column's number or code."""
        if group[0].encoding.is_vector:
            return clean_vector(group[0].encoding, group[0].sql, self.handle_invalid)
        columns = [(column.encoding, column.sql) for column in group]
        return array_to_vector(F.expr(build_array_sql(columns, self.scheme, self.handle_invalid)))


def clean_vector(encoding: Encoding, column_sql: str, handle_invalid: str) -> Column:
    """Check a Vector's size, and apply `handle_invalid` unless it is "skip"."""
    candidate, vector = encoding.candidate, F.expr(column_sql)
    checked_vector = add_width_check(vector, candidate.name, candidate.width)
    has_missing = has_missing_number([candidate], [column_sql])
    infinities = F.expr("array(double('inf'), double('-inf'))")
    has_infinity = F.arrays_overlap(F.unwrap_udt(vector)["values"], infinities)
    expression = F.when(has_infinity, F.raise_error(format_infinity_error(repr(candidate.name))))
    if handle_invalid == "error":
        message = format_missing_error(repr(candidate.name))
        expression = expression.when(has_missing, F.raise_error(message))
    elif handle_invalid != "skip":
        values = encoding.get_fill_values(handle_invalid == "impute")
        fill_values = F.expr(format_array_literal(values, "double"))
        filled_array = F.zip_with(vector_to_array(checked_vector), fill_values, F.nanvl)
        imputed_array = F.when(vector.isNull(), fill_values).otherwise(filled_array)
        expression = expression.when(has_missing, array_to_vector(imputed_array))
    return expression.otherwise(checked_vector)
