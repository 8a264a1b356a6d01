"""StabilitySelector: keep the features that another selector selects on most subsamples."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql.types import StructType
lazy from matplotlib.figure import Figure

from sparkfs._base.estimator import Selector
from sparkfs._base.groups import GroupedSelectorModel, GroupEntries, apply_exclusions
from sparkfs._base.nested import SavedStage
from sparkfs._base.params import ColumnName, HasSeed, Integer, NestedParam, Number, SelectorParams
from sparkfs._base.reasons import Reason
from sparkfs._base.selection import SelectionResult
from sparkfs._core.arrays import Floats, Ints, is_greater, reduce_by_id
from sparkfs._data.input_spec import InputSpec
from sparkfs._data.table import RowPredicate, Table
from sparkfs._estimators.spec import get_param_value
from sparkfs._log import deduplicate_warnings
from sparkfs._spark.caching import ResourceScope
from sparkfs._spark.context import FitContext
from sparkfs.stability.subsampling import draw_subsamples
lazy from sparkfs.stability.plot import plot_stability

_OVERRIDDEN_PARAMS = ("inputCols", "featuresCol", "outputCol", "allowMissingColumns")
_INHERITED_PARAMS = ("handleInvalid", "categoricalEncoding")
_MERGED_PARAMS = ("keepCols", "missingValues")


class _SelectorParam(NestedParam[Selector[Any]]):
    def convert_value(self, value: Any) -> Selector[Any]:
        if not isinstance(value, Selector | SavedStage):
            raise self.create_error(TypeError, "an unfitted sparkfs selector", value)
        return super().convert_value(value)


class _StabilityParams(SelectorParams, HasSeed):
    selector = _SelectorParam("The sparkfs selector to fit on each subsample.", Selector)
    numSamples = Integer("The number of subsamples, each with half of the rows.", 20, min_value=2)
    minFrequency = Number(
        "Keep a candidate that is selected in at least this fraction of the subsamples.",
        0.6,
        min_value=0,
        max_value=1,
    )
    groupCol = ColumnName("The group id. No group is split. Defaults to the selector's groupCol.")

    getSelector = selector.create_getter()
    getNumSamples = numSamples.create_getter()
    getMinFrequency = minFrequency.create_getter()
    getGroupCol = groupCol.create_getter()


class StabilitySelectorModel(GroupedSelectorModel, _StabilityParams):
    """Fitted by `StabilitySelector`. ``report()`` adds ``frequency`` and ``rank``."""

    @property
    def history(self) -> pd.DataFrame:
        """One row per subsample and selected candidate or group: ``sample`` and ``feature``."""
        return self._get_detail("history").copy()

    def plot(self) -> Figure:
        """Plot each candidate's selection frequency, and the subsamples that selected it."""
        sample_count, min_frequency = self.getNumSamples(), self.getMinFrequency()
        return plot_stability(self._get_group_report(), self.history, sample_count, min_frequency)


class StabilitySelector(Selector[StabilitySelectorModel], _StabilityParams):
    """Fits ``selector`` on subsamples, and keeps the candidates that reach ``minFrequency``.

    The subsamples are complementary halves of the rows (Shah and Samworth 2013, Journal of the
    Royal Statistical Society B 75(1)), stratified by the selector's label. Groups and duplicate
    rows are never split. This stage's ``inputCols`` or ``featuresCol`` overrides the selector's.

    The input is read once and cached. Each subsample costs one fit on half of the cached rows.

    >>> from sparkfs import BorutaSelector
    >>> data = spark.range(400).selectExpr("sin(id) a", "sin(id * id) noise", "sin(id) > 0 label")
    >>> selector = StabilitySelector(inputCols=["a", "noise"], selector=BorutaSelector())
    >>> selector.setNumSamples(4).fit(data).selectedCols
    ['a']
    """

    _model_class = StabilitySelectorModel
    _evaluates_slot_groups = True

    setSelector = _StabilityParams.selector.create_setter()
    setNumSamples = _StabilityParams.numSamples.create_setter()
    setMinFrequency = _StabilityParams.minFrequency.create_setter()
    setGroupCol = _StabilityParams.groupCol.create_setter()
    setSeed = HasSeed.seed.create_setter()

    def _fit(self, dataset: DataFrame) -> StabilitySelectorModel:
        """Fit with the inner selector's keepCols and missingValues added to this stage's."""
        selector = self._copy_selector()
        params = {name: get_param_value(selector, name) for name in _MERGED_PARAMS}
        return Selector._fit(self.copy().setParams(**params), dataset)

    def _expand_patterns(self, schema: StructType) -> Self:
        """Also apply the inner selector's excludeCols to this stage's candidates."""
        return apply_exclusions(super()._expand_patterns(schema), schema)

    def _open_table(self, context: FitContext, input_spec: InputSpec) -> Table:
        return replace(self._copy_selector()._open_table(context, input_spec), is_single_pass=False)

    def _select_features(self, table: Table, required_indices: list[int]) -> SelectionResult:
        selector, sample_count = self._copy_selector(), self.getNumSamples()
        selection_masks, sample_ranks = [], []
        subsamples = draw_subsamples(table, sample_count, self.getSeed(), self._nesting_depth)
        progress = table.context.progress
        count_subsample = progress.create_counter(sample_count, "subsamples")
        with deduplicate_warnings():
            for sample_number, row_filter in enumerate(subsamples, 1):
                count_subsample()
                progress.report_status(f"subsample {sample_number} of {sample_count}")
                with progress.demote_statuses() if sample_number > 1 else nullcontext():
                    result = _select_on_subsample(
                        selector, table, row_filter, required_indices, sample_number
                    )
                selection_masks.append(result.is_selected)
                sample_ranks.append(
                    result.statistics.get("rank", np.zeros(len(result.is_selected)))
                )

        selection_counts, min_frequency = np.sum(selection_masks, axis=0), self.getMinFrequency()
        selected_mask = ~is_greater(min_frequency, selection_counts / sample_count)
        reasons = [
            Reason(
                "stable" if is_selected else "unstable",
                f"Selected in {selection_count} of {sample_count} subsamples "
                f"(minimum {100 * min_frequency:g}%).",
            )
            for selection_count, is_selected in zip(
                selection_counts.tolist(), selected_mask.tolist(), strict=True
            )
        ]
        groups = table.input_spec.feature_groups
        ids = groups.ids[: len(selected_mask)]  # The table may end with the label.
        group_masks = reduce_by_id(np.logical_or, np.transpose(selection_masks), ids).T
        sample_indices, group_ids = np.nonzero(group_masks)
        features = np.array(groups.names, dtype=object)[group_ids]
        history = pd.DataFrame({"sample": sample_indices + 1, "feature": features})
        mean_ranks = np.mean(np.array(sample_ranks, dtype=float), axis=0)
        ranks = _compute_ranks(
            group_masks.sum(axis=0),
            reduce_by_id(np.minimum, mean_ranks, ids),
            groups.find_required_ids(required_indices),
        )[ids]
        statistics = {"frequency": selection_counts / sample_count, "rank": ranks}
        return SelectionResult(selected_mask, reasons, statistics, {"history": history})

    def _require_selector(self) -> Selector[Any]:
        """Return the selector uncopied: copying one with an estimator takes many JVM calls."""
        if (selector := self.getSelector()) is None:
            raise ValueError("selector is not set. Set one, such as selector=BorutaSelector().")
        return selector

    def _copy_selector(self) -> Selector[Any]:
        """Return a copy of the selector with this stage's candidate and column Params."""
        selector = self._require_selector().copy()
        outer_params = {p.name: self.getOrDefault(p) for p in self.params if self.isSet(p)}
        selector.setParams(
            **{param_name: outer_params.get(param_name) for param_name in _OVERRIDDEN_PARAMS}
        )
        unset_names = [
            param_name for param_name in _INHERITED_PARAMS if not selector.isSet(param_name)
        ]
        selector.setParams(
            **{param_name: outer_params.get(param_name) for param_name in unset_names}
        )
        for param_name in outer_params.keys() & _MERGED_PARAMS:
            values = outer_params[param_name] + (get_param_value(selector, param_name) or [])
            selector.setParams(**{param_name: [*dict.fromkeys(values)]})
        for param_name in ("weightCol", "groupCol"):
            if (
                param_name in outer_params
                and selector.hasParam(param_name)
                and selector.isSet(param_name)
            ):
                outer_value = outer_params[param_name]
                inner_value = selector.getOrDefault(param_name)
                if inner_value != outer_value:
                    raise ValueError(
                        f"{param_name} is {outer_value!r}, but the selector's {param_name} is "
                        f"{inner_value!r}. Set just one."
                    )
        # groupCol is not copied: the selector gets the groups as a role of each subsample, so that
        # they are compatible with any of its folds.
        if "weightCol" in outer_params:
            selector.setWeightCol(outer_params["weightCol"])
        return selector

    def _get_roles(self) -> dict[str, str | None]:
        roles = self._copy_selector()._get_roles()
        return roles | {"group": self.getGroupCol() or roles.get("group")}

    def _get_group_entries(self) -> GroupEntries:
        return self._require_selector()._get_group_entries()

    def _list_role_columns(self, schema: StructType) -> list[str]:
        inner_names = self._copy_selector()._list_role_columns(schema)
        return [*super()._list_role_columns(schema), *inner_names]

    @property
    def _nesting_depth(self) -> int:
        """The number of StabilitySelectors nested in this one."""
        selector = self.getSelector()
        return selector._nesting_depth + 1 if isinstance(selector, StabilitySelector) else 0

    @property
    def _keeps_constants(self) -> bool:  # type: ignore[override]
        return self._require_selector()._keeps_constants

    @property
    def _max_unscanned_slots(self) -> int:  # type: ignore[override]
        return self._require_selector()._max_unscanned_slots

    def validate(self, schema: StructType) -> None:
        super().validate(schema)
        self._expand_patterns(schema)._copy_selector().validate(schema)

    def _check_width(self, slot_count: int) -> None:
        self._require_selector()._check_width(slot_count)
        super()._check_width(slot_count)


def _select_on_subsample(
    selector: Selector[Any],
    table: Table,
    row_filter: RowPredicate,
    required_indices: list[int],
    sample_number: int,
) -> SelectionResult:
    """Run ``selector`` on the rows that pass ``row_filter``, then release what it cached."""
    with ResourceScope(table.context.spark) as resources:
        context = copy.copy(table.context)
        context.resources = resources
        try:
            subsample = table.filter_rows(row_filter, context)
            return selector._select_candidates(subsample, required_indices)
        except ValueError as error:
            raise ValueError(f"In subsample {sample_number} (half of the rows): {error}") from error


def _compute_ranks(selection_counts: Ints, mean_ranks: Floats, required_indices: list[int]) -> Ints:
    """Rank by ``selection_counts``, ``required_indices``, ``mean_ranks``, then input order."""
    is_optional = ~np.isin(np.arange(len(selection_counts)), required_indices)
    return np.lexsort((mean_ranks, is_optional, -selection_counts)).argsort() + 1
