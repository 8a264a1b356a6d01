"""Replays a fitted Pipeline, and copies each candidate from the input of its selector."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import BooleanType

from sparkfs._base.candidates import create_candidate, get_column_width
from sparkfs._base.model import SelectorModel
from sparkfs._core.arrays import Ints
from sparkfs._data.input_spec import InputSpec
from sparkfs._data.missing_values import MissingValue, MissingValues
from sparkfs._data.schema import (
    NOMINAL_METADATA,
    Candidate,
    Schema,
    alias_columns_for_sql,
    get_column_kind,
)
from sparkfs._data.slots import Slots, create_slot_candidates
from sparkfs._data.struct_fields import NestedSchema
from sparkfs._data.value_counts import select_aliased_columns
from sparkfs._encoding.encoder import reserve_unique_name
from sparkfs._encoding.slicer import add_slice, add_width_check, create_temp_name
from sparkfs._encoding.stored_columns import add_converted_columns
from sparkfs._estimators.spec import find_role_column, get_param_value
from sparkfs._spark.context import FitContext
from sparkfs.report.periods import Timeline
from sparkfs.report.scored_model import ScoredModel

type _MissingValuesByName = dict[str, list[MissingValue]]
"""The keys are lowercase column names."""


def find_expanded_columns(stages: Sequence[Any]) -> set[str]:
    """Return the columns that a later selector evaluates as derived slots, such as one-hot."""
    lineage: dict[str, set[str]] = {}
    expanded_columns: set[str] = set()
    for stage in stages:
        input_names = _get_param_columns(stage, "inputCol")
        if isinstance(stage, SelectorModel):
            report = stage.report()
            if input_names:
                input_names = report["feature"][report["selected"]].tolist()
            else:
                input_names = [stage.getFeaturesCol()]
                expanded_columns |= lineage.get(input_names[0], set()) - set(report["feature"])
        source_names = set(input_names).union(*(lineage.get(name, ()) for name in input_names))
        lineage |= dict.fromkeys(_get_param_columns(stage, "outputCol"), source_names)
    return expanded_columns


def _get_param_columns(stage: Any, param_name: str) -> list[str]:
    if names := get_param_value(stage, f"{param_name}s"):
        return names
    return [name] if (name := get_param_value(stage, param_name)) else []


@dataclass(frozen=True)
class CandidateFrame:
    """The candidate and role columns of the training or test rows."""

    frame: DataFrame
    """Its columns are c0, c1 and so on: the candidate columns, and then `role_columns`."""

    widths: dict[str, int]
    """The slot count of each candidate column, by name."""

    feature_names: list[str]
    """The candidate name of each slot."""

    roles: dict[str, str]
    role_columns: list[str]
    """The distinct columns that have a role or that the estimator reads, and are no candidates."""

    @property
    def named_frame(self) -> DataFrame:
        return self.frame.toDF(*self.widths, *self.role_columns)

    def cache(self, context: FitContext) -> CandidateFrame:
        return replace(self, frame=context.resources.persist(self.frame))

    def check_same_types(self, test: CandidateFrame) -> None:
        for fields in zip(self.named_frame.schema, test.named_frame.schema, strict=True):
            kinds = {"number" if k == "indexed" else k for k in map(get_column_kind, fields)}
            train_type, test_type = (field.dataType.simpleString() for field in fields)
            if len(kinds) > 1 and test_type != "void":
                raise TypeError(
                    f"{fields[0].name!r} has type {train_type} in train, but {test_type} in test. "
                    "Cast the column to the same type in both."
                )

    def to_input_spec(self, test: CandidateFrame, timeline: Timeline | None) -> InputSpec:
        """Return the union with ``test``, with the roles of `HoldoutSplit.table`."""
        # A union cannot combine a boolean column with a numeric one.
        cast_sqls = []
        for field, test_field in zip(self.frame.schema, test.frame.schema, strict=True):
            is_boolean = isinstance(field.dataType, BooleanType)
            needs_cast = is_boolean != isinstance(test_field.dataType, BooleanType)
            cast_sqls.append(f"double({field.name}) AS {field.name}" if needs_cast else field.name)
        union = self.frame.selectExpr(*cast_sqls, "0").union(test.frame.selectExpr(*cast_sqls, "1"))
        # Nominal metadata disables the numeric-string check, which a dropped column could fail.
        columns = []
        for field in self.frame.schema:
            metadata = NOMINAL_METADATA if get_column_kind(field) == "text" else field.metadata
            columns.append(F.col(field.name).alias(field.name, metadata=metadata))
        roles = {role: name for role, name in self.roles.items() if role != "time"}
        new_columns = {"fold": F.col(union.columns[-1])}
        if timeline and timeline.periods:
            time_index = Schema(self.named_frame.schema).get_index(self.roles["time"], "timeCol")
            new_columns["period"] = F.expr(timeline.build_period_sql(union.schema[time_index]))
        new_roles = {role: create_temp_name() for role in new_columns}
        rows = union.select(*columns, *new_columns.values())
        rows = rows.toDF(*self.widths, *self.role_columns, *new_roles.values())
        input_columns = list(
            map(create_candidate, rows.schema.fields, self.widths.values(), strict=False)
        )
        slots: list[Candidate] = []
        for column in input_columns:
            slots += create_slot_candidates(column) if column.kind == "vector" else [column]
        return InputSpec(rows, input_columns, slots, roles | new_roles)


def replay_splits(
    stages: Sequence[Any],
    frames: Mapping[str, DataFrame],
    required_roles: Mapping[str, str],
    scored_model: ScoredModel | None,
) -> dict[str, CandidateFrame]:
    """Replay ``stages`` on each of ``frames``. The first has the training rows."""
    replays = {split_name: _replay_stages(stages, data) for split_name, data in frames.items()}
    train, roles = next(iter(replays.values())), dict[str, str]()
    scored_stages = scored_model.list_role_stages() if scored_model else []
    for role in ("label", "weight", "group", "time"):
        column = find_role_column(scored_stages, f"{role}Col", train.data.columns)
        column = column or find_role_column(stages, f"{role}Col", train.data.columns)
        if column and role == "time":
            if all(column in Schema(replay.data.schema) for replay in replays.values()):
                roles[role] = column
        elif column and column not in train.widths:
            roles[role] = column
    roles.update(required_roles)
    names = list(roles.values())
    if scored_model and "label" in roles:
        spec = scored_model.create_spec(roles["label"])
        if scored_model.is_explicit and spec.label_column:
            hint = " If a stage after the selector creates it, pass the Pipeline as estimator."
            Schema(train.data.schema).get_index(spec.label_column, "labelCol", hint)
        names += spec.list_input_columns(train.data.columns)
    name_by_key = {name.lower(): name for name in names}
    candidate_keys = {name.lower() for name in train.widths}
    names = [name for key, name in name_by_key.items() if key not in candidate_keys]
    return {
        split_name: CandidateFrame(
            select_aliased_columns(data, [*copy_names, *names], "The report"),
            *(widths, feature_names, roles, names),
        )
        for split_name, (data, copy_names, widths, feature_names) in replays.items()
    }


class _Replay(NamedTuple):
    data: DataFrame
    """The input of the last selector, with a copy of each candidate under ``copy_names``."""

    copy_names: list[str]
    widths: dict[str, int]
    feature_names: list[str]


def _replay_stages(stages: Sequence[Any], data: DataFrame) -> _Replay:
    last_index = max(i for i, stage in enumerate(stages) if isinstance(stage, SelectorModel))
    seen_features, used_names = set[str](), set[str]()
    copy_names, widths, feature_names = list[str](), dict[str, int](), list[str]()
    missing_values = _collect_missing_values(stages)
    for index, stage in enumerate(stages[: last_index + 1]):
        if isinstance(stage, SelectorModel):
            report = stage.report()
            new_rows = report[~report["feature"].isin(seen_features)]
            seen_features.update(new_rows["feature"])
            if stage.getInputCols() is not None:
                names = new_rows["feature"].tolist()
                data = _add_column_copies(data, names, missing_values)
                fields = data.schema.fields[len(data.columns) - len(names) :]
                new_widths = [get_column_width(data, field) for field in fields]
                new_columns = list(zip(names, new_widths, strict=True))
                feature_names += [name for name, width in new_columns for _ in range(width)]
            else:
                # Skip constant slots: a Vector may have a million slots, few of them nonzero.
                if "dominant" in new_rows:
                    new_rows = new_rows[new_rows["dominant"] < 1]
                if len(new_rows):
                    data = _add_slot_vector(data, stage, new_rows.index.to_numpy(), missing_values)
                new_columns = [(stage.getFeaturesCol(), len(new_rows))] if len(new_rows) else []
                feature_names += new_rows["feature"].tolist()
            copy_names += data.columns[len(data.columns) - len(new_columns) :]
            for name, width in new_columns:
                widths[reserve_unique_name(name, used_names)] = width
        if index < last_index:
            data = stage.transform(data)
    return _Replay(data, copy_names, widths, feature_names)


def _collect_missing_values(stages: Sequence[Any]) -> _MissingValuesByName:
    """Return, for each column, the ``missingValues`` of all selectors that evaluate it."""
    values_by_name: _MissingValuesByName = {}
    for stage in stages:
        if isinstance(stage, SelectorModel) and (values := stage.getMissingValues()):
            for name in stage.getInputCols() or [stage.getFeaturesCol()]:
                values_by_name.setdefault(name.lower(), []).extend(values)
    return values_by_name


def _add_column_copies(
    data: DataFrame, names: list[str], missing_values: _MissingValuesByName
) -> DataFrame:
    """Append each candidate in ``names`` as a fit reads it, under a name that no stage drops."""
    schema, (frame, sqls) = NestedSchema(data.schema), alias_columns_for_sql(data)
    rules = [
        (schema.get_index(name, "The Model"), MissingValues(missing_values.get(name.lower(), ())))
        for name in names
    ]
    frame, copy_sqls = add_converted_columns(frame, sqls, schema, rules)
    alias_sqls = (f"{column} AS c{index}" for index, column in enumerate([*sqls, *copy_sqls]))
    return frame.selectExpr(*alias_sqls).toDF(*data.columns, *(create_temp_name() for _ in names))


def _add_slot_vector(
    data: DataFrame, stage: SelectorModel, slot_indices: Ints, missing_values: _MissingValuesByName
) -> DataFrame:
    """Append a Vector of the slots of ``featuresCol`` at ``slot_indices``."""
    width = len(stage.report()) + stage.numSetAside
    column = Schema(data.schema).get_field(stage.getFeaturesCol(), "featuresCol")
    slots = Slots.from_field(column, width).take(slot_indices)
    data = _add_column_copies(data, [column.name], missing_values)
    copy_name = data.columns[-1]
    vector = add_width_check(F.col(copy_name), column.name, width)
    data = add_slice(data, vector, slots, create_temp_name(), slots.build_metadata())
    return data.drop(copy_name)
