"""The input of a fit: the candidates and role columns of a DataFrame, and their packed rows."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import (
    BooleanType,
    DateType,
    NumericType,
    StructField,
    TimestampNTZType,
    TimestampType,
)

from sparkfs._core.arrays import Floats
from sparkfs._data.collation import normalize_strings
from sparkfs._data.feature_groups import FeatureGroups
from sparkfs._data.packing import NAN_SQL, Layout, compute_slot_offsets
from sparkfs._data.schema import (
    STRING_TYPES,
    Candidate,
    Schema,
    alias_columns_for_sql,
    is_hashable,
    is_nominal,
)
from sparkfs._data.slots import LazyList, Slots

_NUMERIC_TYPES = (NumericType, BooleanType)
_ROLE_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "label": ((*_NUMERIC_TYPES, *STRING_TYPES), "numbers, booleans or strings"),
    "time": ((NumericType, DateType, TimestampType, TimestampNTZType), "numbers, dates or times"),
}


def check_role(role: str, column: StructField) -> None:
    types, expected_types = _ROLE_TYPES.get(role, (_NUMERIC_TYPES, "numbers"))
    actual_type = column.dataType.simpleString()
    if role == "group":
        if not is_hashable(column.dataType):
            raise TypeError(
                f"groupCol {column.name!r} has type {actual_type}, but Spark cannot compare maps "
                "or variants. Use an ID column, or extract one with variant_get or element_at."
            )
    elif not isinstance(column.dataType, types):
        raise TypeError(
            f"The {role} column {column.name!r} has type {actual_type}, but must hold "
            f"{expected_types}. Cast it to one of those types."
        )


class Rescaling(NamedTuple):
    """An input value x is read as (x - offset) * factor. A column's offset has its exact type."""

    offset: Any
    factor: Floats


@dataclass(frozen=True)
class InputSpec:
    """The candidates and role columns that a fit reads from `dataset`.

    `candidates` equals `columns` for ``inputCols``, and has one entry per slot for ``featuresCol``.
    `pack_rows` converts the input to the format that `layout` describes.
    """

    dataset: DataFrame
    columns: Sequence[Candidate]
    """The source columns of the slots: ``inputCols``, or only ``featuresCol``."""

    candidates: Sequence[Candidate]
    roles: Mapping[str, str] = field(default_factory=dict)
    """Column names by role. ``group`` is read as a hash, and other roles as numbers."""

    passthrough_columns: Sequence[str] = ()
    """Columns passed through unchanged, as `passthrough_aliases`, for MLlib to read."""

    handle_invalid: str = "keep"
    """``"skip"`` drops the rows with a missing numeric value, and ``"error"`` raises on them."""

    column_rescalings: Mapping[str, Rescaling] = field(default_factory=dict)
    """By column name, the rescaling that has been applied to `dataset`."""

    group_by_column: Mapping[str, str] = field(default_factory=dict)
    """The group of each column in ``featureGroups``, and of each slot split from a Vector."""

    required_groups: Collection[str] = ()
    """The groups that ``keepCols`` names."""

    @cached_property
    def feature_groups(self) -> FeatureGroups:
        """The units that a search or Boruta selects. They follow any projection of `candidates`."""
        id_by_key: dict[str | int, int] = {}
        keys = (self.group_by_column.get(name, i) for i, name in enumerate(self.candidate_names))
        ids = np.array([id_by_key.setdefault(key, len(id_by_key)) for key in keys], dtype=np.int64)
        names = [key if isinstance(key, str) else self.candidate_names[key] for key in id_by_key]
        slot_ids = np.repeat(ids, np.diff(compute_slot_offsets(self.candidates)))
        return FeatureGroups(names, ids, slot_ids, self.required_groups)

    @cached_property
    def slot_rescaling(self) -> Rescaling:
        """`column_rescalings` as arrays, with an entry for every slot."""
        rescalings = [
            self.column_rescalings.get(c.name, Rescaling(0.0, np.ones(c.width)))
            for c in self.columns
        ]
        offsets = np.concatenate([np.full(len(r.factor), float(r.offset)) for r in rescalings])
        return Rescaling(offsets, np.concatenate([entry.factor for entry in rescalings]))

    @cached_property
    def schema(self) -> Schema:
        return Schema(self.dataset.schema)

    @property
    def passthrough_aliases(self) -> list[str]:
        return [f"passthrough{i}" for i in range(len(self.passthrough_columns))]

    @property
    def has_non_role_passthrough(self) -> bool:
        """Whether a passthrough column has no role. Its size is unknown, so it is not collected."""
        return not set(self.passthrough_columns) <= set(self.roles.values())

    @property
    def is_vector_input(self) -> bool:
        """Whether the candidates are the slots of a Vector."""
        return self.columns != self.candidates

    @cached_property
    def candidate_names(self) -> Sequence[str]:
        return LazyList(len(self.candidates), lambda i: self.candidates[i].name)

    @cached_property
    def slot_names(self) -> Sequence[str]:
        """The candidate name of each slot."""
        if self.is_vector_input:
            return self.candidate_names
        return [candidate.name for candidate in self.candidates for _ in range(candidate.width)]

    @cached_property
    def layout(self) -> Layout:
        candidates, slots = self.candidates, self.columns[0].attributes if self.columns else ()
        if isinstance(candidates, LazyList) and isinstance(slots, Slots):
            categorical_slots = slots.get_nominal_indices()
        else:
            starts = compute_slot_offsets(candidates)
            categorical_slots = [
                int(starts[i]) for i, c in enumerate(candidates) if c.is_categorical
            ]
        label_column = self.roles.get("label")
        has_string_label = label_column is not None and isinstance(
            self.get_field(label_column).dataType, STRING_TYPES
        )
        return Layout(self.columns, categorical_slots, dict(self.roles), has_string_label)

    def get_field(self, name: str) -> StructField:
        return self.schema.get_field(name, "The fit")

    def is_undeclared_string(self, slot_index: int) -> bool:
        """Return whether `slot_index` is a string candidate without nominal metadata."""
        if slot_index not in self.layout.slot_offsets[self.layout.string_indices]:
            return False
        name = self.slot_names[slot_index]
        return name != self.roles.get("label") and not is_nominal(self.get_field(name))

    def pack_rows(self, seed: int | None) -> DataFrame:
        """Return the packed rows. With a `seed`, add a ``key`` and flags for rows to exclude."""
        names = [
            *(column.name for column in self.columns),
            *self.roles.values(),
            *self.passthrough_columns,
        ]
        frame, column_sqls = alias_columns_for_sql(normalize_strings(self.dataset, names))

        def get_sql(name: str) -> str:
            return column_sqls[self.schema.get_index(name, "The fit")]

        packed_sql = self.layout.build_pack_sql(
            [get_sql(c.name) for c in self.columns], is_keyed=seed is not None
        )
        for role, name in self.roles.items():
            packed_sql[role] = self._build_role_sql(role, name, get_sql(name))
        passthrough_sql = dict(
            zip(self.passthrough_aliases, map(get_sql, self.passthrough_columns), strict=True)
        )
        rows = frame.selectExpr(
            *(
                f"{expression} AS `{name}`"
                for name, expression in (packed_sql | passthrough_sql).items()
            )
        )
        if "weight" in self.roles:
            rows = rows.where("weight != 0")
        if seed is None:
            return rows

        hash_inputs = [f"`{name}`" for name in packed_sql | passthrough_sql]
        # xxhash64 skips nulls, so the null flags are hashed too.
        nullable_names = [*(f"vector{i}" for i in self.layout.vector_indices), *passthrough_sql]
        hash_inputs += [f"isnull({column})" for column in nullable_names]
        unlabeled_sql = "isnull(label)" if self.layout.has_string_label else "isnan(label)"
        is_incomplete = F.lit(False)
        if self.handle_invalid == "skip":
            is_incomplete = has_missing_number(self.columns, self.layout.build_unpack_sql())
        return rows.select(
            "*",
            F.expr(f"shiftrightunsigned(xxhash64({seed}L, {','.join(hash_inputs)}), 1) AS key"),
            F.expr(f"{unlabeled_sql if 'label' in self.roles else 'false'} AS is_unlabeled"),
            is_incomplete.alias("is_incomplete"),
        )

    def _build_role_sql(self, role: str, name: str, column_sql: str) -> str:
        data_type = self.get_field(name).dataType
        if role == "group":
            return f"xxhash64({column_sql})"
        if isinstance(data_type, STRING_TYPES):
            return f"binary({column_sql})"
        if isinstance(data_type, DateType | TimestampNTZType):
            column_sql = f"timestamp({column_sql})"
        # Adding zero turns -0.0 into 0.0, so that they are one class.
        return f"coalesce(double({column_sql}) + 0D, {NAN_SQL})"


def has_missing_number(columns: Sequence[Candidate], expressions: Sequence[str]) -> Column:
    """Return whether ``handleInvalid="skip"`` drops a row. `expressions` has each column's SQL."""
    is_missing = F.expr(build_missing_scalar_sql(columns, expressions))
    for column, sql in zip(columns, expressions, strict=True):
        if column.kind == "vector":
            values = F.unwrap_udt(F.expr(sql))["values"]
            is_missing |= F.coalesce(F.array_contains(values, float("nan")), F.lit(True))
    return is_missing


def build_missing_scalar_sql(columns: Sequence[Candidate], expressions: Sequence[str]) -> str:
    """Build `has_missing_number` as SQL text, which cannot read Vectors and so ignores them."""
    pairs = zip(columns, expressions, strict=True)
    number_sqls = [f"coalesce(double({sql}), {NAN_SQL})" for c, sql in pairs if c.kind == "number"]
    return f"array_contains(array({','.join(number_sqls)}), {NAN_SQL})" if number_sqls else "false"
