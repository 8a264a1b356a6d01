"""Builds a Model's Vector from built-in Spark stages, which a JVM can load without sparkfs."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

from pyspark.ml import PipelineModel, Transformer
from pyspark.ml.feature import (
    SQLTransformer,
    StringIndexerModel,
    VectorAssembler,
    VectorSizeHint,
    VectorSlicer,
)
from pyspark.sql import SparkSession

from sparkfs._data.input_spec import build_missing_scalar_sql
from sparkfs._data.missing_values import MissingValue, MissingValues
from sparkfs._data.schema import is_quotable, quote_identifier, to_binary_literal
from sparkfs._data.slots import Slots
from sparkfs._encoding.assembler import Assembler, create_one_hot_encoder
from sparkfs._encoding.encoder import Encoding, reserve_unique_name
from sparkfs._encoding.slicer import create_temp_name
from sparkfs._log import format_names

_IMPUTE_ERROR_MESSAGE = (
    "Built-in stages cannot impute missing values inside this Vector. Impute them before it is "
    "assembled, and call setHandleInvalid('keep') before asBuiltin."
)


def build_assembler_model(
    assembler: Assembler, output_column: str, missing_values: Sequence[MissingValue]
) -> PipelineModel:
    """Build the stages that assemble `output_column` from the candidates.

    VectorAssembler names slots after its input columns, so the temporary columns must take the
    candidates' names. The input columns are saved in a struct, and restored at the end.
    """
    assembler.check_not_empty()
    encodings = list(compress(assembler.encodings, assembler.widths))
    scheme, handle_invalid = assembler.scheme, assembler.handle_invalid
    candidates = [encoding.candidate for encoding in encodings]
    names = [candidate.name for candidate in candidates]
    _check_names([*names, output_column])
    column_sqls = [_build_source_sql(encoding, missing_values) for encoding in encodings]
    prefix = create_temp_name()
    # Built-in stages parse a dot or a backtick in a name as syntax.
    input_names = [name.translate(str.maketrans(".`", "__")) for name in names]
    if not is_quotable([*input_names, output_column]):
        input_names = [f"{name}_{i}" for i, name in enumerate(input_names)]

    expressions, categorical_indices = [f"struct(*) AS {prefix}"], []
    all_labels = [
        _get_builtin_labels(x, scheme) for x in compress(assembler.labels, assembler.widths)
    ]
    for i, (encoding, labels) in enumerate(zip(encodings, all_labels, strict=True)):
        column_sql = column_sqls[i]
        if labels:
            categorical_indices.append(i)
            slot_sql = encoding.build_slot_sql(column_sql, scheme)
            value_sql = f"string(array({','.join(map(to_binary_literal, labels))})[{slot_sql}])"
        elif encoding.is_vector:
            value_sql = column_sql
        else:
            value_sql = encoding.build_checked_sql(column_sql, scheme, handle_invalid)
        is_temporary = labels or encoding.sliced_slots is not None
        expressions.append(
            f"{value_sql} AS "
            f"{f'{prefix}_{i}' if is_temporary else quote_identifier(input_names[i])}"
        )
    statement = f"SELECT {', '.join(expressions)} FROM __THIS__"
    if handle_invalid == "skip":
        statement += f" WHERE NOT {build_missing_scalar_sql(candidates, column_sqls)}"
    stages: list[Transformer] = [SQLTransformer(statement=statement)]

    vector_indices = [i for i, encoding in enumerate(encodings) if encoding.is_vector]
    if vector_indices and handle_invalid == "impute":
        raise ValueError(_IMPUTE_ERROR_MESSAGE)
    on_null = "skip" if handle_invalid == "skip" else "error"
    for i in vector_indices:
        name = input_names[i]
        if (slots := encodings[i].sliced_slots) is not None:
            stages += _create_slicer_stages(f"{prefix}_{i}", slots, name, on_null)
        stages.append(
            VectorSizeHint(inputCol=name, size=candidates[i].width, handleInvalid=on_null)
        )
    if categorical_indices:
        stages += _create_encoder_stages(
            [all_labels[i] for i in categorical_indices],
            [f"{prefix}_{i}" for i in categorical_indices],
            [input_names[i] for i in categorical_indices],
            scheme,
        )
    on_nan, vector_name = handle_invalid if vector_indices else "keep", f"{prefix}_vector"
    stages.append(
        VectorAssembler(inputCols=input_names, outputCol=vector_name, handleInvalid=on_nan)
    )
    restore_sql = (
        f"SELECT {prefix}.*, {vector_name} AS {quote_identifier(output_column)} FROM __THIS__"
    )
    return PipelineModel([*stages, SQLTransformer(statement=restore_sql)])


def _build_source_sql(encoding: Encoding, missing_values: Sequence[MissingValue]) -> str:
    """Build the SQL that reads a candidate, with null for `missing_values`."""
    name, rule = encoding.candidate.name, MissingValues(missing_values, encoding.collation)
    default_type = "string" if encoding.candidate.kind == "text" else "double"
    type_name = encoding.stored_type or default_type
    if type_name.startswith("array"):
        raise ValueError(
            f"Built-in stages cannot read the array {name!r}. Convert it with array_to_vector and "
            "fit again, or score with the Model's transform."
        )
    sql = ".".join(map(quote_identifier, encoding.stored_path or [name]))
    if not encoding.is_vector:
        return rule.build_mask_sql(sql, type_name)
    _check_no_missing_numbers(name, missing_values)
    return sql


def _check_no_missing_numbers(vector_name: str, missing_values: Sequence[MissingValue]) -> None:
    if MissingValues(missing_values).numbers:
        raise ValueError(
            f"Built-in stages cannot replace missingValues inside the Vector {vector_name!r}. "
            "Replace them before it is assembled, or score with the Model's transform."
        )


def _get_builtin_labels(labels: list[str], scheme: str) -> list[str]:
    """Adapt `labels` to OneHotEncoder, which rejects empty names and drops the last label."""
    used_names = set(labels)
    new_labels = [label or reserve_unique_name("__empty", used_names) for label in labels]
    if new_labels and scheme == "dummy":
        new_labels.append(reserve_unique_name("__reference", used_names))
    return new_labels


def _create_encoder_stages(
    labels: list[list[str]], input_names: list[str], output_names: list[str], scheme: str
) -> list[Transformer]:
    """Create the stages that encode label columns as indices or indicators, with metadata."""
    index_columns = output_names if scheme == "index" else [f"{name}_index" for name in input_names]
    indexers: list[Transformer] = []
    # pyspark pads the shorter lists of one indexer with nulls, so each length has its own.
    for length in sorted(set(map(len, labels))):
        has_length = [len(column_labels) == length for column_labels in labels]
        arguments: list[Any] = [
            list(compress(items, has_length)) for items in (labels, input_names, index_columns)
        ]
        indexers.append(StringIndexerModel.from_arrays_of_labels(*arguments))
    if scheme == "index":
        return indexers
    spark, level_counts = SparkSession.active(), list(map(len, labels))
    encoder = create_one_hot_encoder(
        spark, index_columns, output_names, level_counts, scheme == "dummy"
    )
    return [*indexers, encoder]


def build_slicer_model(
    input_column: str,
    slots: Slots,
    output_column: str | None,
    handle_invalid: str,
    missing_values: Sequence[MissingValue],
) -> PipelineModel:
    _check_no_missing_numbers(input_column, missing_values)
    if handle_invalid in ("impute", "skip"):
        raise ValueError(_IMPUTE_ERROR_MESSAGE)
    if output_column is not None and output_column != input_column:
        return PipelineModel(_create_slicer_stages(input_column, slots, output_column))
    _check_names([input_column])
    temp_name, quoted_name = create_temp_name(), quote_identifier(input_column)
    statement = (
        f"SELECT * EXCEPT ({quoted_name}, {temp_name}), {temp_name} AS {quoted_name} FROM __THIS__"
    )
    return PipelineModel(
        [
            *_create_slicer_stages(input_column, slots, temp_name),
            SQLTransformer(statement=statement),
        ]
    )


def _create_slicer_stages(
    input_column: str, slots: Slots, output_column: str, on_null: str = "error"
) -> list[Transformer]:
    return [
        VectorSizeHint(inputCol=input_column, size=slots.width, handleInvalid=on_null),
        VectorSlicer(
            inputCol=input_column, outputCol=output_column, indices=slots.indices.tolist()
        ),
    ]


def _check_names(names: list[str]) -> None:
    invalid_names = [name for name in names if "__THIS__" in name or not is_quotable([name])]
    if invalid_names or not is_quotable(names):
        raise ValueError(
            f"Built-in stages cannot refer to {format_names(invalid_names or names)}: a name has "
            "'${' or '__THIS__', or two differ only in case. Rename the columns and fit again."
        )
