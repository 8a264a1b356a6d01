"""Finds the candidates that no model can use, and the exact duplicates among the rest."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sparkfs._base.reasons import Reason
from sparkfs._base.selection import SelectionResult
from sparkfs._core.arrays import Floats
from sparkfs._data import dates
from sparkfs._data.table import Table
from sparkfs._log import format_names, logger, warn
from sparkfs.correlation.selector import CorrelationFilter
from sparkfs.quality.selector import QualityFilter

PASSTHROUGH_CODES = ("identifier", "date", "numericString")
"""Columns with these reason codes are no features, so ``transform`` does not drop them."""

_DATE_REASON = Reason("date", "A date: later rows have other values. Derive features from it.")


@dataclass
class Screening:
    """The candidates of ``table`` that remain, and the stage and reason that dropped each other."""

    table: Table
    required_indices: list[int]
    remaining_indices: list[int]
    decisions: dict[int, tuple[str, Reason]] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    """Those of the QualityFilter: the bins for ``computeDrift``."""

    def get_remaining_table(self) -> Table:
        is_complete = len(self.remaining_indices) == len(self.table.input_spec.candidates)
        return self.table if is_complete else self.table.select_subset(self.remaining_indices)

    def get_remaining_required(self) -> list[int]:
        """Return the positions of `required_indices` in `remaining_indices`."""
        return np.searchsorted(self.remaining_indices, self.required_indices).tolist()

    def list_names(self, reason_code: str) -> list[str]:
        names = self.table.input_spec.candidate_names
        return [names[i] for i, (_, reason) in self.decisions.items() if reason.code == reason_code]

    def record_result(self, stage: str, result: SelectionResult) -> None:
        """Drop what ``result``, which has an entry for each remaining candidate, rejects."""
        dropped_indices = np.flatnonzero(~result.is_selected).tolist()
        self.drop(stage, {self.remaining_indices[i]: result.reasons[i] for i in dropped_indices})

    def drop(self, stage: str, reasons: dict[int, Reason]) -> None:
        self.decisions |= {index: (stage, reason) for index, reason in reasons.items()}
        self.remaining_indices = [i for i in self.remaining_indices if i not in reasons]


def screen_candidates(
    table: Table, required_indices: list[int], is_inferred: bool, costs: Floats
) -> Screening:
    """Drop empty, constant, identifier and duplicate candidates, none of which can cost score.

    ``costs`` has an entry for each candidate.

    If ``is_inferred``, the user did not name the candidates. Then dates and strings of numbers are
    dropped too, and ValueError is raised if no candidate remains. Otherwise a date is a candidate,
    and a string of numbers raises ValueError, except in one of ``featureGroups``.
    """
    screening = Screening(table, required_indices, list(range(len(table.input_spec.candidates))))
    quality_filter = QualityFilter(labelCol=table.input_spec.roles["label"])
    quality_result = quality_filter._filter_columns(table, required_indices)
    screening.record_result("quality", quality_result)
    screening.details = quality_result.details
    _warn_sentinels(table, quality_result)
    spec, reasons = table.input_spec, {}
    for index in screening.remaining_indices:
        name = spec.candidate_names[index]
        is_member = name in spec.group_by_column and name in spec.schema  # Not a Vector's slot.
        can_drop = (is_inferred or is_member) and index not in required_indices
        reasons[index] = _find_unusable_reason(table, index, can_drop)
    screening.drop("quality", {index: reason for index, reason in reasons.items() if reason})
    _report_unusable_columns(screening, is_inferred)

    if len(screening.remaining_indices) > 1:
        result = _find_duplicates(
            screening.get_remaining_table(),
            screening.get_remaining_required(),
            costs[screening.remaining_indices],
        )
        screening.record_result("correlation", result)
    return screening


def _find_duplicates(table: Table, required_indices: list[int], costs: Floats) -> SelectionResult:
    # With minOverlap=1, two columns are duplicates only if they are missing in the same rows.
    duplicate_filter = CorrelationFilter(threshold=1.0, minOverlap=1.0)
    result = duplicate_filter._select_features(table, required_indices)
    # A shared extreme value, such as 999999999, makes a correlation 1 to within rounding.
    index_by_name = {name: index for index, name in enumerate(table.input_spec.candidate_names)}
    for index in np.setdiff1d(np.flatnonzero(~result.is_selected), table.layout.categorical_slots):
        pair = table.sample.values[:, [index_by_name[result.statistics["partner"][index]], index]]
        differences = np.diff(pair[np.lexsort(pair.T[::-1]), 1])
        result.is_selected[index] = (differences > 0).any() and (differences < 0).any()
    # The search may drop a partner that costs more or is in another group, and need its duplicate.
    get_group, names = table.input_spec.group_by_column.get, table.input_spec.candidate_names
    for index in np.flatnonzero(~result.is_selected).tolist():
        partner = result.statistics["partner"][index]
        is_cheaper = costs[index] < costs[index_by_name[partner]]
        result.is_selected[index] = is_cheaper or get_group(names[index]) != get_group(partner)
    return result


def _warn_sentinels(table: Table, quality_result: SelectionResult) -> None:
    sentinels = quality_result.statistics["likelySentinel"]
    if indices := np.flatnonzero(~np.isnan(sentinels) & quality_result.is_selected).tolist():
        names = format_names([table.input_spec.candidate_names[index] for index in indices])
        values = ", ".join(f"{value:.15g}" for value in np.unique(sentinels[indices]))
        warn(
            f"Each of {names} has a repeated value far outside the rest of the column. If that "
            f"means missing, set missingValues=[{values}]."
        )


def _find_unusable_reason(table: Table, index: int, can_drop: bool) -> Reason | None:
    if can_drop and dates.is_date_sample(dates.sample_slot(table, index)):
        return _DATE_REASON
    error = table.find_numeric_strings(index)
    if error is None or error.is_code:
        return None
    if not can_drop:
        raise ValueError(error.message)
    return Reason("numericString", error.message)


def _report_unusable_columns(screening: Screening, is_inferred: bool) -> None:
    names_by_code: dict[str, list[str]] = {}
    for index, (_, reason) in screening.decisions.items():
        name = screening.table.input_spec.candidate_names[index]
        names_by_code.setdefault(reason.code, []).append(name)
    causes = [f"{format_names(names)} ({code})" for code, names in names_by_code.items()]
    if is_inferred and not screening.remaining_indices:
        raise ValueError(
            f"No column can be used as a feature: {'; '.join(causes)}. Check the input and its "
            "types, or list a column in keepCols."
        )
    for cause in causes:
        logger.info("Cannot use %s", cause)
    if numeric_names := names_by_code.get("numericString"):
        warn(
            f"The string columns {format_names(numeric_names)} look numeric, so they were not "
            "evaluated. Cast them with try_cast, or list them in excludeCols."
        )
