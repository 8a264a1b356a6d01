"""The Params ``featureCosts`` and ``budget``, and their resolution to a cost for each candidate."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from pyspark.sql.types import StructType

from sparkfs._base.candidates import find_columns
from sparkfs._base.groups import assign_groups
from sparkfs._base.params import Number, SelectorParams, TypedParam
from sparkfs._core.arrays import is_greater
from sparkfs._data.input_spec import InputSpec
from sparkfs._data.schema import create_name_resolver, get_declared_width
from sparkfs._data.slots import MAX_LISTED_SLOTS, Slots, get_slots
from sparkfs._estimators.spec import get_param_value
from sparkfs._log import format_names, format_suggestion, warn
from sparkfs.sequential.cost_search import Costs

_DEFAULT_COST = 1.0


class _CostsParam(TypedParam[dict[str, float]]):
    def convert_value(self, value: Any) -> dict[str, float]:
        if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
            raise self.create_error(TypeError, "a dict from a name to a cost", value)
        for name, cost in value.items():
            if name.startswith("$"):  # The saved format tags objects with keys such as "$float".
                raise self.create_error(ValueError, "keyed by names with no leading $", name)
            message = f"{self.name}[{name!r}] must be a finite number >= 0, but got {cost!r}."
            if isinstance(cost, Mapping):  # TOML parses an unquoted dotted key as a table.
                message += " In TOML, quote a name that has a dot."
            if isinstance(cost, bool) or not isinstance(cost, numbers.Real):
                raise TypeError(message)
            if not 0 <= float(cost) < math.inf:
                raise ValueError(message)
        return {str(name): abs(float(cost)) for name, cost in value.items()}  # No -0.0.


class CostParams(SelectorParams):
    featureCosts = _CostsParam("The cost of each group or column, by name. 1 if it is absent.")
    budget = Number("The maximum total cost of the selection, keepCols included.", min_value=0)

    getFeatureCosts = featureCosts.create_getter()
    getBudget = budget.create_getter()


def check_costs(params: CostParams, schema: StructType) -> None:
    """Raise if the costs are invalid for ``schema``. ``params`` has no unexpanded pattern."""
    if not _has_costs(params):
        return
    fields = list(find_columns(params, schema).values())
    if params.getInputCols() is not None:
        column_names = [field.name for field in fields]
    elif width := get_declared_width(fields[0]):
        column_names = Slots.from_field(fields[0], width).get_names().to_pylist()
    else:
        return  # The slots are unknown until a row is read, so `resolve_costs` checks them.
    groups = get_param_value(params, "featureGroups") or {}
    group_by_column = assign_groups(groups, column_names)
    resolve_name = create_name_resolver(column_names)
    for name in params.getFeatureCosts() or ():
        if name not in groups and (group := group_by_column.get(resolve_name(name))):
            raise ValueError(
                f"featureCosts names {name!r}, which is in the group {group!r}. A group is "
                "selected whole, so give the cost of the group."
            )
    names = list(dict.fromkeys(group_by_column.get(name, name) for name in column_names))
    resolve_required = create_name_resolver(list({*column_names, *groups}))
    required_names = {
        group_by_column.get(name, name)
        for name in map(resolve_required, params.getKeepCols() or ())
    }
    _resolve_costs_by_name(params, names, required_names)


def resolve_costs(
    params: CostParams, input_spec: InputSpec, required_ids: list[int]
) -> Costs | None:
    """Return the costs of the feature groups of ``input_spec``, or None if neither Param is set."""
    if not _has_costs(params):
        return None
    names = all_names = input_spec.feature_groups.names
    if input_spec.is_vector_input:  # The constant slots of a wide Vector are no longer candidates.
        all_names = get_slots(input_spec.columns[0]).all_slots.get_names().to_pylist()
    cost_by_name = _resolve_costs_by_name(params, all_names, {names[i] for i in required_ids})
    if unknown_names := _find_unknown_names(params, all_names):
        warn(f"featureCosts names {format_names(unknown_names)}, which the candidates lack.")
    return Costs(np.array([cost_by_name[name] for name in names]), params.getBudget())


def _has_costs(params: CostParams) -> bool:
    return params.getFeatureCosts() is not None or params.getBudget() is not None


def _find_unknown_names(params: CostParams, names: Sequence[str]) -> list[str]:
    """List the keys of featureCosts that are not in ``names``, featureGroups or inputCols."""
    groups = get_param_value(params, "featureGroups") or ()
    known_names = {*names, *groups, *(params.getInputCols() or ())}
    resolve_name = create_name_resolver(names)
    return [key for key in params.getFeatureCosts() or () if resolve_name(key) not in known_names]


def _resolve_costs_by_name(
    params: CostParams, names: Sequence[str], required_names: Collection[str]
) -> dict[str, float]:
    """Return the cost of each of ``names``. Raise if a key or the budget is invalid."""
    if not params.getAllowMissingColumns():
        for key in _find_unknown_names(params, names):
            hint = format_suggestion(key, names[:MAX_LISTED_SLOTS])
            raise ValueError(
                f"featureCosts names {key!r}, which is not a candidate or a group."
                f"{hint or f' Candidates: {format_names(names)}.'}"
            )
    resolve_name, given_costs = create_name_resolver(names), dict[str, float]()
    for key, cost in (params.getFeatureCosts() or {}).items():
        if (name := resolve_name(key)) in given_costs:
            raise ValueError(f"featureCosts names {name!r} twice. Give each cost once.")
        given_costs[name] = cost
    cost_by_name = {name: given_costs.get(name, _DEFAULT_COST) for name in names}
    if (budget := params.getBudget()) is None:
        return cost_by_name
    required_cost = math.fsum(cost_by_name.get(name, 0.0) for name in required_names)
    if is_greater(required_cost, budget):
        raise ValueError(
            f"budget={budget:.15g} is less than the cost of keepCols, {required_cost:.15g}. "
            "Increase budget, or remove candidates from keepCols."
        )
    cheapest_name = min(names, key=cost_by_name.__getitem__)
    if is_greater(min_cost := cost_by_name[cheapest_name], budget):
        raise ValueError(
            f"budget={budget:.15g} is less than the cost of every candidate. The cheapest, "
            f"{cheapest_name!r}, costs {min_cost:.15g}. Increase budget."
        )
    return cost_by_name
