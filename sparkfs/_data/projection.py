"""Changes the columns of cached rows: keeps some candidates, or splits Vectors into slots."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from sparkfs._data import record_batches
from sparkfs._data.ingestion import RepackFunction
from sparkfs._data.input_spec import InputSpec, Rescaling
from sparkfs._data.packing import densify_vectors
from sparkfs._data.schema import Candidate
from sparkfs._data.slots import create_slot_candidates, list_slot_names

type Projection = tuple[InputSpec, RepackFunction]
"""The new InputSpec, and a function that repacks rows for it."""


def project_columns(input_spec: InputSpec, kept_indices: Sequence[int] | None) -> Projection:
    """Keep the ascending `kept_indices`, or all. Slots of ``featuresCol`` become columns."""
    if kept_indices is None:
        return input_spec, lambda rows: rows
    kept_columns = [input_spec.candidates[i] for i in kept_indices]
    projected_spec = replace(input_spec, columns=kept_columns, candidates=kept_columns)
    old_layout = input_spec.layout
    new_layout = projected_spec.layout
    is_vector_input = input_spec.is_vector_input
    number_indices, string_indices = (
        np.flatnonzero(np.isin(column_indices, kept_indices))
        for column_indices in (old_layout.number_indices, old_layout.string_indices)
    )

    def repack_rows(rows: pa.RecordBatch) -> pa.RecordBatch:
        columns = {
            f"vector{i}": rows[f"vector{kept_indices[i]}"] for i in new_layout.vector_indices
        }
        if is_vector_input:
            values = densify_vectors(
                rows["vector0"], old_layout.columns[0], np.asarray(kept_indices)
            )
            columns["numbers"] = record_batches.pack_numbers(values)
        if len(number_indices):
            values = record_batches.unpack_numbers(rows).take(number_indices, 1)
            columns["numbers"] = record_batches.pack_numbers(values)
        if len(string_indices):
            indices, strings = record_batches.unpack_strings(rows)
            columns["strings"] = record_batches.pack_strings(
                indices.take(string_indices, axis=1), strings
            )
        other_columns = record_batches.get_columns(
            record_batches.drop_columns(rows, old_layout.packed_kinds)
        )
        return pa.RecordBatch.from_pydict(columns | other_columns)

    return projected_spec, repack_rows


def split_vectors(input_spec: InputSpec) -> Projection:
    """Replace each Vector in ``inputCols`` by a column for each slot, named like ``v[0]``.

    The new columns are in their Vector's feature group.
    """
    group_by_column = dict(input_spec.group_by_column)
    columns, rescalings = list[Candidate](), dict(input_spec.column_rescalings)
    for column in input_spec.columns:
        if column.kind != "vector":
            columns.append(column)
            continue
        names = list_slot_names(column)
        slots = zip(create_slot_candidates(column), names, strict=True)
        columns += [replace(slot, name=name) for slot, name in slots]
        group_by_column |= dict.fromkeys(names, group_by_column.get(column.name, column.name))
        if rescaling := rescalings.get(column.name):
            factors = zip(names, rescaling.factor[:, None], strict=True)
            rescalings |= {name: Rescaling(rescaling.offset, factor) for name, factor in factors}
    split_spec = replace(
        input_spec,
        columns=columns,
        candidates=columns,
        column_rescalings=rescalings,
        group_by_column=group_by_column,
    )
    old_layout, number_slots = input_spec.layout, split_spec.layout.number_indices

    def repack_rows(rows: pa.RecordBatch) -> pa.RecordBatch:
        numbers = record_batches.pack_numbers(old_layout.unpack_values(rows).take(number_slots, 1))
        rows = record_batches.drop_columns(rows, old_layout.packed_kinds.keys() - {"strings"})
        return record_batches.set_columns(rows, {"numbers": numbers})

    return split_spec, repack_rows
