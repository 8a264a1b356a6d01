"""Compares a DataFrame, column by column, with the bins of the rows of a fit."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkfs._base.candidates import create_candidate, find_roles, get_column_width
from sparkfs._base.model import SelectorModel, check_slots, get_column_index
from sparkfs._base.selection import SelectionResult, cast_strings_to_object
from sparkfs._core.collection import Pairs, sum_by_key
from sparkfs._data.checks import check_batch_frame
from sparkfs._data.collation import get_collation
from sparkfs._data.input_spec import InputSpec
from sparkfs._data.missing_values import MissingValue, MissingValues
from sparkfs._data.packing import compute_slot_offsets
from sparkfs._data.record_batches import coalesce_rows
from sparkfs._data.schema import Candidate, Schema, alias_columns_for_sql
from sparkfs._data.slots import get_slots, list_slot_names
from sparkfs._data.struct_fields import NestedSchema
from sparkfs._data.table import Table, run_on_table
from sparkfs._encoding.encoder import Encoding
from sparkfs._encoding.slicer import add_slice, add_width_check, create_temp_name
from sparkfs._encoding.stored_columns import add_converted_columns, flatten_candidates
from sparkfs._spark.context import open_fit_context
from sparkfs._spark.errors import BadRowError
from sparkfs.quality.passes import ColumnReader, compute_profile, select_bins
from sparkfs.quality.reference import BinCounts, ReferenceBins

DRIFT_COLUMNS = ("feature", "psi", "missing", "missingAtFit", "unseen", "outOfRange")


@dataclass(frozen=True)
class DriftReference:
    """The bins of some columns, and how to read those columns from another DataFrame."""

    bins: ReferenceBins
    encodings: Sequence[Encoding]
    """Each column's candidate and collation. A Vector has the slots that ``bins`` has."""

    is_vector_input: bool = False
    """Whether the features are the slots of the one column."""

    weight_column: str | None = None
    missing_values: Sequence[MissingValue] = ()
    offsets: Mapping[str, str] = field(default_factory=dict)
    """By column name, the decimal number that was subtracted before the cast to double."""

    @staticmethod
    def from_frame(
        dataset: DataFrame, names: Sequence[str], weight_column: str | None = None
    ) -> DriftReference:
        """Bin the columns or struct fields ``names``, each of which has a candidate's type."""
        dataset = flatten_candidates(dataset, names, ())
        schema = Schema(dataset.schema)
        fields = [schema.get_field(name, "The comparison") for name in names]
        columns = [create_candidate(f, get_column_width(dataset, f)) for f in fields]
        spec = InputSpec(dataset, columns, columns, find_roles(schema, {"weight": weight_column}))
        with open_fit_context(dataset.sparkSession, "computeDrift") as context:
            return run_on_table(context, spec, DriftReference._from_table)

    @staticmethod
    def _from_table(table: Table) -> DriftReference:
        spec = table.input_spec
        if spec.layout.vector_indices and len(spec.columns) > 1:
            table = table.split_vectors()
        bins = select_bins(table, compute_profile(table).bins, np.ones(spec.layout.width, bool))
        encodings = [
            Encoding(column, collation=get_collation(spec.get_field(column.name).dataType))
            for column in spec.columns
        ]
        weight_column = spec.roles.get("weight")
        return DriftReference(
            bins, encodings, weight_column=weight_column, offsets=_get_offsets(spec)
        )

    @property
    def slot_names(self) -> list[str]:
        if self.is_vector_input:
            return get_slots(self.encodings[0].candidate).get_names().to_pylist()
        return [
            name
            for column in (encoding.candidate for encoding in self.encodings)
            for name in (list_slot_names(column) if column.kind == "vector" else [column.name])
        ]

    def select_features(self, names: Collection[str]) -> DriftReference:
        """Return the reference of the features among ``names``, which needs no other column."""
        if self.is_vector_input:
            slot_mask, vector = np.isin(self.slot_names, [*names]), self.encodings[0].candidate
            slots = get_slots(vector).take(get_slots(vector).indices[slot_mask])
            encodings = [Encoding(replace(vector, attributes=slots))]
        else:
            encodings = [e for e in self.encodings if e.candidate.name in names]
            columns = [e.candidate for e in self.encodings]
            slot_mask = np.repeat([c.name in names for c in columns], [c.width for c in columns])
        return replace(self, bins=self.bins.select_slots(slot_mask), encodings=encodings)

    def compute_drift(self, dataset: DataFrame) -> pd.DataFrame:
        """Return `DRIFT_COLUMNS` for each feature. Those of a Vector are its slots' maximums."""
        check_batch_frame(dataset, "dataset")
        columns = [encoding.candidate for encoding in self.encodings]
        if not columns or not columns[0].width:
            return pd.DataFrame(columns=DRIFT_COLUMNS).astype(
                dict.fromkeys(DRIFT_COLUMNS[1:], float)
            )
        statistics = self.bins.compare_counts(self._count_rows(self._create_input_spec(dataset)))
        if self.is_vector_input:
            names = self.slot_names
        else:
            names, starts = [c.name for c in columns], compute_slot_offsets(columns)[:-1]
            statistics = {key: np.maximum.reduceat(x, starts) for key, x in statistics.items()}
        return cast_strings_to_object(pd.DataFrame({"feature": names} | statistics))

    def _create_input_spec(self, dataset: DataFrame) -> InputSpec:
        """Read the columns as the fit did. A Vector is sliced here unless it is the only one."""
        schema, (frame, sqls) = NestedSchema(dataset.schema), alias_columns_for_sql(dataset)
        indices = [
            get_column_index(schema, e.candidate.name, e.candidate.kind, "computeDrift")
            for e in self.encodings
        ]
        rules = [MissingValues(self.missing_values, e.collation) for e in self.encodings]
        frame, candidate_sqls = add_converted_columns(
            frame, sqls, schema, list(zip(indices, rules, strict=True))
        )
        columns, expressions = list[Candidate](), []
        for encoding, index, sql in zip(self.encodings, indices, candidate_sqls, strict=True):
            column = encoding.candidate
            if column.kind == "vector":
                check_slots(schema.fields[index], (slots := get_slots(column)).all_slots)
                if len(self.encodings) == 1:
                    column = replace(column, attributes=slots.all_slots)
                elif len(slots) < slots.width:
                    vector = add_width_check(F.expr(sql), column.name, slots.width)
                    frame = add_slice(frame, vector, slots, sql := create_temp_name(), {})
            elif column.kind == "text":
                sql = f"cast({sql} AS string COLLATE {encoding.collation or 'UTF8_BINARY'})"
            elif column.name in self.offsets:
                sql = f"{sql} - ({Decimal(self.offsets[column.name]):f}BD)"
            columns.append(column)
            expressions.append(sql)
        names, roles = [column.name for column in columns], {}
        if self.weight_column is not None and self.weight_column in Schema(dataset.schema):
            roles = find_roles(Schema(dataset.schema), {"weight": self.weight_column})
            weight_sql = sqls[dataset.columns.index(roles["weight"])]
            expressions.append(f"coalesce(double({weight_sql}), 1D)")
        frame = frame.selectExpr(*expressions).toDF(*names, *roles.values())
        return InputSpec(frame, columns, columns, roles)

    def _count_rows(self, spec: InputSpec) -> BinCounts:
        bins, reader = self.bins, ColumnReader.from_layout(spec.layout)
        is_sliced = spec.layout.width > len(bins.edge_counts)
        slots = get_slots(self.encodings[0].candidate).indices if is_sliced else None
        weight_column = self.weight_column

        def compute_states(pairs: Pairs[pa.RecordBatch]) -> Pairs[BinCounts]:
            for rows in coalesce_rows(batch for _, batch in pairs):
                for columns in reader.read_chunks(rows):
                    if not (np.isfinite(columns.weights) & (columns.weights >= 0)).all():
                        raise BadRowError(
                            f"weightCol={weight_column!r} has a negative, infinite or NaN "
                            "value. Filter those rows, or drop the column to weight rows equally."
                        )
                    yield 0, bins.count_rows(columns if slots is None else columns.take(slots))

        with open_fit_context(spec.dataset.sparkSession, "computeDrift") as context:
            context.progress.report_status(f"comparing {len(bins.edge_counts):,} columns")
            rows = Table(context, spec, is_single_pass=True).packed_rows
            states = rows.transform(lambda pairs: sum_by_key(compute_states(pairs)).items())
            counts = states.merge(8 * len(bins.edges) + 32 * len(bins.edge_counts))
        if not counts:
            raise ValueError(
                "The data has no rows to compare, or only rows of weight 0. Check its filters."
            )
        return counts[0]


def add_drift_state(result: SelectionResult, table: Table) -> SelectionResult:
    """Replace the detail "drift", the bins of all slots, by what a `DriftModel` saves."""
    spec = table.input_spec
    widths = 1 if spec.is_vector_input else np.diff(spec.layout.slot_offsets)
    bins = select_bins(table, result.details["drift"], np.repeat(result.is_selected, widths))
    state = {"weight_column": spec.roles.get("weight"), "offsets": [*_get_offsets(spec).items()]}
    return replace(result, details=result.details | {"drift": vars(bins) | state})


def _get_offsets(spec: InputSpec) -> dict[str, str]:
    rescalings = spec.column_rescalings.items()
    return {name: f"{Decimal(entry.offset):f}" for name, entry in rescalings if entry.offset}


class DriftModel(SelectorModel):
    """A Model that saves the bins of its selected columns."""

    def computeDrift(self, dataset: DataFrame) -> pd.DataFrame:
        """Compare each selected column of ``dataset`` with the rows of the fit, in one pass.

        Return a row for each: ``feature``, ``psi`` (the population stability index), and the
        fractions of rows that are ``missing``, were ``missingAtFit``, have an ``unseen`` level or
        are ``outOfRange``. The rows are weighted if ``dataset`` has the fit's weight column.
        """
        return self._drift_reference.compute_drift(dataset)

    @property
    def _drift_reference(self) -> DriftReference:
        state, encodings = self._get_bin_state("drift"), self._selection.encodings
        if self._selection.is_vector_input:
            vector = replace(encodings[0].candidate, name=self.getFeaturesCol())
            encodings = [Encoding(vector)]
        return DriftReference(
            ReferenceBins.from_state(state),
            encodings,
            self._selection.is_vector_input,
            state["weight_column"],
            self.getMissingValues() or (),
            dict(state["offsets"]),
        )

    def _get_bin_state(self, key: str) -> dict[str, Any]:
        try:
            return self._get_detail(key)
        except KeyError:
            raise ValueError(
                f"This {type(self).__name__} has no bins, because an older version of sparkfs "
                "fitted it. Fit the selector again."
            ) from None
