"""The Param ``featureGroups``: its validation, its members, and the Model that reports groups."""

from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any

import pandas as pd
import pyarrow as pa
from pyspark.sql.types import StructType

from sparkfs._base.candidates import (
    expand_patterns,
    find_required_indices,
    match_columns,
    match_fields,
)
from sparkfs._base.model import SelectorModel
from sparkfs._base.params import ColumnNames, Configurable, SelectorParams, TypedParam
from sparkfs._base.selection import SelectionResult
from sparkfs._data.feature_groups import FeatureGroups
from sparkfs._data.schema import create_name_resolver
from sparkfs._data.struct_fields import NestedSchema
from sparkfs._estimators.spec import get_param_value, walk_stages
from sparkfs._log import format_names, format_suggestion

type GroupEntries = dict[str, list[str]]
"""The names and patterns of each group's members, by group name."""


class _GroupsParam(TypedParam[GroupEntries]):
    def convert_value(self, value: Any) -> GroupEntries:
        if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
            raise self.create_error(TypeError, "a dict from names to lists of columns", value)
        return {str(name): self._convert_group(name, entries) for name, entries in value.items()}

    def _convert_group(self, name: str, entries: Any) -> list[str]:
        if name[:1] in ("", "$"):  # The saved format tags objects with keys such as "$float".
            raise self.create_error(ValueError, "keyed by non-empty names with no leading $", name)
        param = ColumnNames("")
        param.name = f"{self.name}[{name!r}]"
        if not (members := param.convert_value(entries)):
            raise ValueError(f"{param.name} is empty. List its columns, or remove the group.")
        return members


class HasFeatureGroups(Configurable):
    featureGroups = _GroupsParam(
        "A dict from a group's name to the names or patterns of its columns. A group is selected "
        "or dropped whole. A candidate in no group is its own."
    )
    getFeatureGroups = featureGroups.create_getter()


class GroupedSelectorModel(SelectorModel):
    """The Model of a selector that supports ``featureGroups``."""

    @property
    def selectedGroups(self) -> list[str]:
        """Names of the groups with a selected column, in the order of ``featureGroups``."""
        return self._list_groups(is_selected=True)

    @property
    def droppedGroups(self) -> list[str]:
        """Names of the other groups, none of whose columns ``transform`` requires."""
        return self._list_groups(is_selected=False)

    def _list_groups(self, is_selected: bool) -> list[str]:
        report = self._selection.decisions
        if "group" not in report:
            return []
        selected_names = set(report["group"][report["selected"]])
        return [name for name in self._details["groups"] if (name in selected_names) == is_selected]

    def _get_group_report(self) -> pd.DataFrame:
        """Return the report with a row per group, whose ``feature`` matches that of ``history``."""
        if "group" not in (report := self.report()):
            return report
        rows = report.sort_values("rank", kind="stable").drop_duplicates("group")
        return rows.assign(feature=rows["group"]).sort_index()


def list_members(
    params: SelectorParams, groups: GroupEntries, schema: StructType, usable_names: Sequence[str]
) -> list[str]:
    """List the members of all ``groups``, which are the candidates if ``inputCols`` is unset."""
    if params.isSet(params.featuresCol):
        raise ValueError(
            "Both featureGroups and featuresCol are set, but a group holds whole columns, not "
            "slots. Unset featuresCol, and group the columns that the Vector is assembled from."
        )
    nested_schema, is_strict = NestedSchema(schema), not params.getAllowMissingColumns()
    entries = [entry for group in groups.values() for entry in group]
    names = expand_patterns(entries, "featureGroups", nested_schema.names, usable_names, is_strict)
    present_names = [n for n in names if is_strict or n in nested_schema]
    names = [nested_schema.get_field(name, "featureGroups").name for name in present_names]
    return list(dict.fromkeys(names or entries))  # If nothing matches, `find_columns` raises.


def check_members(
    params: SelectorParams, groups: GroupEntries, schema: StructType, names: Sequence[str]
) -> None:
    """Raise if an entry of ``groups`` matches none of the candidates ``names``."""
    nested_schema, keys = NestedSchema(schema), {name.lower() for name in names}
    for group_name, entries in groups.items():
        for entry in entries:
            if entry.lower() in keys or match_columns([entry], "", names, is_strict=False):
                continue
            prefix = f"featureGroups[{group_name!r}] has {entry!r}, which"
            if entry in nested_schema:
                raise ValueError(
                    f"{prefix} is not a candidate. Add it to inputCols, or ungroup it."
                )
            if not params.getAllowMissingColumns():
                hint = format_suggestion(entry, names) or f" Candidates: {format_names(names)}."
                raise ValueError(
                    f"{prefix} matches no candidate.{hint} If an earlier stage drops it, set "
                    "allowMissingColumns=True."
                )


def remove_candidates(selector: Any, names: Set[str], schema: StructType) -> None:
    """Remove ``names`` from the inputCols of ``selector``, and from featureGroups at any depth.

    A pattern in a group is removed if it matches nothing else in ``schema``.
    """
    if not names:
        return
    if (input_names := selector.getInputCols()) is not None:
        resolve_name = create_name_resolver(NestedSchema(schema).names)
        selector.setInputCols([name for name in input_names if resolve_name(name) not in names])
    for stage in walk_stages(selector):
        if groups := get_param_value(stage, "featureGroups"):
            remaining_groups: GroupEntries = {}
            for group_name, entries in groups.items():
                for entry in entries:
                    matches = match_fields([entry], "featureGroups", schema, is_strict=False)
                    if not matches or matches - names:
                        remaining_groups.setdefault(group_name, []).append(entry)
            stage.setParams(featureGroups=remaining_groups or None)  # type: ignore[attr-defined]


def apply_exclusions[S: SelectorParams](selector: S, schema: StructType) -> S:
    """Return a copy without the candidates in any excludeCols of ``selector``, or else itself.

    Its inputCols must have no pattern. If it is unset, nothing is applied.
    """
    entries = [e for s in walk_stages(selector) for e in get_param_value(s, "excludeCols") or ()]
    if not entries or selector.getInputCols() is None:
        return selector
    names = match_fields(entries, "excludeCols", schema, not selector.getAllowMissingColumns())
    remove_candidates(selector := selector.copy(), names, schema)
    for stage in walk_stages(selector):
        if stage.hasParam("excludeCols"):
            stage.clear(stage.getParam("excludeCols"))
    return selector


def assign_groups(groups: GroupEntries, names: Sequence[str]) -> dict[str, str]:
    """Map each of ``names`` that is in one of ``groups`` to that group's name."""
    group_by_column: dict[str, str] = {}
    for group_name, entries in groups.items():
        for name in match_columns(entries, "featureGroups", names, is_strict=False):
            if group_by_column.setdefault(name, group_name) != group_name:
                raise ValueError(
                    f"featureGroups has {name!r} in both {group_by_column[name]!r} and "
                    f"{group_name!r}. Put each column in at most one group."
                )
    return group_by_column


def check_group_names(groups: GroupEntries, names: Sequence[str]) -> None:
    """Raise if ``groups`` overlap, or if one is named like a candidate that is not its member."""
    group_by_column, resolve_name = assign_groups(groups, names), create_name_resolver(names)
    for group_name in groups:
        if (name := resolve_name(group_name)) in names and group_by_column.get(name) != group_name:
            raise ValueError(
                f"featureGroups has a group named {group_name!r}, like the candidate {name!r}, "
                "which is not its member. Rename the group."
            )


def find_required(
    params: SelectorParams, names: pa.StringArray, group_names: Collection[str]
) -> tuple[list[int], list[str]]:
    """Return what ``keepCols`` names: indices in ``names``, and entries of ``group_names``."""
    all_names = pa.concat_arrays([names, pa.array([*dict.fromkeys(group_names)], names.type)])
    indices = find_required_indices(params, all_names)
    required_groups = [all_names[i].as_py() for i in indices if i >= len(names)]
    return [i for i in indices if i < len(names)], required_groups


def build_grouped_report(
    result: SelectionResult, groups: FeatureGroups, required_indices: list[int]
) -> pd.DataFrame:
    """Return `SelectionResult.to_frame` with each candidate's ``group``."""
    required_members = groups.list_members(groups.find_required_ids(required_indices))
    report = result.to_frame([index for index in required_members if result.is_selected[index]])
    names = pd.Series([groups.names[group_id] for group_id in groups.ids], dtype=object)
    report.insert(report.columns.get_loc("reasonCode") + 1, "group", names)
    return report
