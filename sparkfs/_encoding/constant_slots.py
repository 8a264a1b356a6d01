"""Finds and drops the constant slots of a wide Vector, such as most slots of hashed text."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyspark.sql import functions as F

from sparkfs._core.arrays import Floats, Ints
from sparkfs._core.collection import Pairs
from sparkfs._data import checks, ingestion
from sparkfs._data.input_spec import InputSpec
from sparkfs._data.packing import extract_nonzero_entries
from sparkfs._data.schema import alias_columns_for_sql
from sparkfs._data.slots import Slots, create_slot_candidates, get_slots
from sparkfs._encoding.slicer import add_slice, create_temp_name
from sparkfs._log import logger
from sparkfs._spark.context import FitContext
from sparkfs._spark.partitions import ExecutorCollection
from sparkfs._spark.sql import list_aliases


@dataclass(frozen=True)
class ConstantColumns:
    row_count: int
    values: Floats
    """The value of each column that is constant and finite, and NaN for the others."""

    @staticmethod
    def from_entries(
        row_count: int, width: int, column_indices: Ints, entries: Floats
    ) -> ConstantColumns:
        """Build from the nonzero `entries` of a sparse matrix and their `column_indices`."""
        values = np.zeros(width)
        values[column_indices] = entries
        values[column_indices[(entries != values[column_indices]) | np.isinf(entries)]] = np.nan
        nonzero_counts = np.bincount(column_indices, minlength=width)
        values[(nonzero_counts > 0) & (nonzero_counts < row_count)] = np.nan
        return ConstantColumns(row_count, values)

    def __add__(self, other: ConstantColumns) -> ConstantColumns:
        if not (self.row_count and other.row_count):
            return self if self.row_count else other
        is_equal = self.values == other.values
        values = np.where(is_equal, self.values, np.nan)
        return ConstantColumns(self.row_count + other.row_count, values)


MAX_UNSCANNED_SLOTS = 10_000
"""Up to this width a Vector is not scanned, which would cost an extra cache and pass."""


@dataclass(frozen=True)
class ConstantScan:
    """The result of scanning one Vector column for constant slots."""

    evaluated_slots: Slots
    values: Floats
    """For each slot of the whole Vector: its constant value, or NaN if it varies."""


def drop_constant_slots(
    context: FitContext, spec: InputSpec, wide_indices: list[int], required_indices: list[int]
) -> tuple[InputSpec, dict[str, ConstantScan]]:
    """Drop the constant slots of the Vector columns at `wide_indices`. Also return their scans.

    The slots of ``featuresCol`` at `required_indices` are kept. The input is read once, into a
    cache that the returned InputSpec reads.
    """
    context.progress.report_status("finding the slots that vary")
    spec, scans = _cache_input(context, spec), {}
    for i, values in _find_constant_values(context, spec, wide_indices).items():
        column, is_evaluated = spec.columns[i], np.isnan(values)
        is_evaluated[required_indices if spec.is_vector_input else []] = True
        is_evaluated[0] |= not is_evaluated.any()  # A Vector cannot be empty.
        indices = np.flatnonzero(is_evaluated)
        scans[column.name] = ConstantScan(get_slots(column).take(indices), values)
        logger.info(
            "Excluded %d of the %d slots of %r, which are constant",
            *(np.sum(~is_evaluated), column.width, column.name),
        )
        spec = slice_input_vector(spec, i, indices)
    return spec, scans


def slice_input_vector(spec: InputSpec, column_index: int, indices: Ints) -> InputSpec:
    """Return `spec` with the Vector at `column_index` sliced to the slots `indices`."""
    vector, temp_name = spec.columns[column_index], create_temp_name()
    slots = get_slots(vector).take(indices)
    field_index = spec.schema.get_index(vector.name, "The fit")
    frame, column_sqls = alias_columns_for_sql(spec.dataset)
    frame = add_slice(frame, F.expr(column_sqls[field_index]), slots, temp_name, {})
    column_sqls[field_index] = temp_name
    columns = list(spec.columns)
    columns[column_index] = replace(vector, attributes=slots)
    return replace(
        spec,
        dataset=frame.selectExpr(*column_sqls).toDF(*spec.dataset.columns),
        columns=columns,
        candidates=create_slot_candidates(columns[0]) if spec.is_vector_input else columns,
    )


def _cache_input(context: FitContext, spec: InputSpec) -> InputSpec:
    """Cache the columns that the fit reads, without the Vectors' large metadata."""
    frame, column_sqls = alias_columns_for_sql(spec.dataset)
    used_names = [
        *(column.name for column in spec.columns),
        *spec.roles.values(),
        *spec.passthrough_columns,
    ]
    indices = sorted({spec.schema.get_index(name, "The fit") for name in used_names})
    names = [spec.schema.fields[index].name for index in indices]
    vector_names = {column.name for column in spec.columns if column.kind == "vector"}
    columns = [
        F.expr(column_sqls[index]).alias(
            alias, **({"metadata": {}} if name in vector_names else {})
        )
        for index, name, alias in zip(indices, names, list_aliases(len(names)), strict=True)
    ]
    return replace(spec, dataset=context.resources.persist(frame.select(*columns)).toDF(*names))


def _find_constant_values(
    context: FitContext, spec: InputSpec, wide_indices: list[int]
) -> dict[int, Floats]:
    """Return `ConstantScan.values` for `wide_indices`, ignoring null Vectors and unusable rows."""
    columns = {i: spec.columns[i] for i in wide_indices}

    def compute_states(record_batch: pa.RecordBatch) -> Pairs[ConstantColumns]:
        for i, column in columns.items():
            vectors = record_batch[f"vector{i}"]
            _, slots, values = extract_nonzero_entries(vectors, column)
            row_count = len(vectors) - vectors.null_count
            yield i, ConstantColumns.from_entries(row_count, column.width, slots, values)

    valid_rows = ingestion.prepare_input(context, spec, seed=0).where(
        "NOT (is_unlabeled OR is_incomplete)"
    )
    batches = ExecutorCollection.from_frame(
        context, valid_rows.select(*(f"vector{i}" for i in wide_indices)), context.max_tasks
    )
    constant_columns = batches.aggregate(
        compute_states, nbytes=8 * sum(column.width for column in columns.values())
    )
    if not constant_columns:
        checks.check_row_count(0)
    return {i: constant_columns[i].values for i in wide_indices}
