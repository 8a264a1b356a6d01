"""Merges the reports of the fitted selectors of a Pipeline, and ranks the selected features."""

from collections.abc import Iterable, Sequence, Set
from typing import Any

import numpy as np
import pandas as pd

from sparkfs.auto.screening import PASSTHROUGH_CODES

_RANKING_SIGNS = {"frequency": -1, "rank": 1, "importance": -1, "step": 1, "informationValue": -1}
"""The statistics that rank selected features, by priority. -1 means that higher is better."""


def get_selector_name(model: Any) -> str:
    return type(model).__name__.removesuffix("Model")


def merge_reports(models: Sequence[Any], expanded_columns: Set[str] = frozenset()) -> pd.DataFrame:
    """Return one row per candidate, in input order and indexed by name.

    ``selected``, ``reason`` and ``stage`` (from 1) come from the last stage that evaluated it, and
    each statistic from the last stage that has one. ``substage`` is the ``stage`` column of that
    stage's own report, as AutoSelector's has, or else "". ``overallRank`` orders the selected
    candidates from 1, or is NaN if no stage ranks them. Selected candidates in ``expanded_columns``
    are omitted, because a later stage evaluated their slots.
    """
    reports = [
        report.assign(substage=report.get("stage", ""), stage=stage_number)
        for stage_number, report in enumerate((model.report() for model in models), 1)
    ]
    # The object dtype preserves integers and booleans in columns that some stages lack.
    rows = pd.concat([report.astype(object) for report in reports], ignore_index=True)
    decisions = rows.groupby("feature", sort=False).last().astype({"selected": bool, "stage": int})
    # Importances of different stages have different units, so one never fills another's gaps.
    for report in reports:
        if "importance" in report and report["importance"].notna().any():
            columns = decisions.columns.intersection(["importance", "importanceError"])
            values = report.drop_duplicates("feature", keep="last").set_index("feature")
            decisions.loc[values.index, columns] = values.reindex(columns=columns).astype(object)
    decisions = decisions[~(decisions["selected"] & decisions.index.isin(expanded_columns))]
    selected_names = decisions.index[decisions["selected"]]
    return decisions.assign(overallRank=_compute_ranks(reports, selected_names))


def get_selected_features(decisions: pd.DataFrame) -> pd.DataFrame:
    """Return the selected rows of ``decisions``, in rank order."""
    return decisions[decisions["selected"]].sort_values("overallRank", kind="stable")


def list_unusable_candidates(decisions: pd.DataFrame) -> pd.Index:
    """List the identifiers, dates and strings of numbers that a stage rejected."""
    return decisions.index[~decisions["selected"] & decisions["reasonCode"].isin(PASSTHROUGH_CODES)]


def find_ranking_stage(models: Sequence[Any]) -> Any:
    """Return the last model that ranks its candidates, or None."""
    return next((m for m in reversed(models) if _list_ranking_statistics(m.report())), None)


def _compute_ranks(reports: list[pd.DataFrame], names: pd.Index) -> pd.Series:
    """Rank ``names`` by the last ranking stage. Break ties by earlier stages, then input order."""
    sort_keys = [
        _RANKING_SIGNS[column] * report.set_index("feature")[column].reindex(names).astype(float)
        for report in reversed(reports)
        for column in _list_ranking_statistics(report)
    ]
    if not sort_keys:
        return pd.Series(np.nan, names)
    return pd.Series(np.arange(1.0, len(names) + 1), names[np.lexsort(sort_keys[::-1])])


def _list_ranking_statistics(report: pd.DataFrame) -> Iterable[str]:
    return [name for name in _RANKING_SIGNS if name in report and report[name].notna().any()]
