"""QualityFilter and its Model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
lazy from matplotlib.figure import Figure

from sparkfs._base.estimator import Selector
from sparkfs._base.params import ColumnName, Flag, Number, SelectorParams
from sparkfs._base.reasons import Reason, ReasonCode
from sparkfs._base.selection import SelectionResult
from sparkfs._core.arrays import Bools, Floats, is_greater
from sparkfs._data.input_spec import InputSpec
from sparkfs._data.statistics import MAX_LEVELS
from sparkfs._data.table import Table
from sparkfs._log import logger, warn
from sparkfs._spark.context import FitContext
from sparkfs.quality.bin_table import format_bins, summarize_reference_bins
from sparkfs.quality.drift import DriftModel, add_drift_state
from sparkfs.quality.identifiers import find_ids, find_label_associations
from sparkfs.quality.passes import compare_groups, compute_profile, find_level_names, recount_slots
from sparkfs.quality.profile import ColumnProfile
from sparkfs.quality.reference import ReferenceBins
lazy from sparkfs.quality.plot import plot_quality


class _QualityParams(SelectorParams):
    maxMissing = Number(
        "Drop a candidate whose missing fraction is at least this.", 1.0, min_value=0, max_value=1
    )
    maxDominant = Number(
        "Drop a candidate if at least this fraction of rows has one value, missing included.",
        1.0,
        min_value=0,
        max_value=1,
    )
    dropIds = Flag("Drop columns that only identify a row, such as a key or a name.", True)
    timeCol = ColumnName("Numbers, dates or times, over which each candidate's drift is measured.")
    maxPsi = Number(
        "Drop a candidate whose population stability index, between the first of five periods of "
        "timeCol and any later one, is above this.",
        0.25,
        min_value=0,
    )
    labelCol = ColumnName(
        "The label. A numeric id that is associated with it causes a warning. If it is binary, "
        "each candidate's information value is measured."
    )
    minInformationValue = Number(
        "Drop a candidate whose information value is below this.", min_value=0
    )

    getMaxMissing = maxMissing.create_getter()
    getMaxDominant = maxDominant.create_getter()
    getDropIds = dropIds.create_getter()
    getTimeCol = timeCol.create_getter()
    getMaxPsi = maxPsi.create_getter()
    getLabelCol = labelCol.create_getter()
    getMinInformationValue = minInformationValue.create_getter()


class QualityFilterModel(DriftModel, _QualityParams):
    """Fitted by `QualityFilter`.

    ``report()`` adds ``missing``, ``distinct``, ``dominant``, ``estimated`` (whether ``distinct``
    and ``dominant`` are estimates) and ``likelySentinel`` (a repeated value far outside the rest of
    the column, or NaN). With ``timeCol`` it adds ``psi``, and with a binary ``labelCol`` it adds
    ``informationValue``.
    """

    def getBins(self) -> pd.DataFrame:
        """Return a row for each bin: ``feature``, ``bin`` and its weighted ``count`` of rows.

        With a binary ``labelCol`` these are the bins of every candidate's information value, with
        ``eventRate``, ``woe`` and ``informationValue``, which adds up to that of `report`.
        Otherwise they are the bins of `computeDrift`.
        """
        state, selection = self._get_bin_state("bins"), self._selection
        reference, level_names = self._drift_reference, dict(state["levels"])
        if "rows" not in state:
            columns = [encoding.candidate for encoding in reference.encodings]
            is_string = np.repeat([c.kind for c in columns], [c.width for c in columns]) == "text"
            rows = summarize_reference_bins(reference.bins, is_string, level_names)
            features = np.array(reference.slot_names, dtype=object)[rows["slot"]]
        elif selection.is_vector_input:
            rows = state["rows"][state["rows"]["slot"].isin(selection.decisions.index)]
            features = selection.report["feature"].loc[rows["slot"]].to_numpy()
        else:
            rows = state["rows"]
            features = np.array(state["features"], dtype=object)[rows["slot"]]
        return format_bins(rows, features.tolist(), level_names, reference.offsets)

    def plot(self) -> Figure:
        """Plot one panel per statistic, with its threshold and the dropped columns marked."""
        thresholds = {
            "missing": self.getMaxMissing(),
            "dominant": self.getMaxDominant(),
            "psi": self.getMaxPsi(),
            "informationValue": self.getMinInformationValue(),
        }
        return plot_quality(self.report(), thresholds)


class QualityFilter(Selector[QualityFilterModel], _QualityParams):
    """Drops uninformative columns. By default: empty, constant and identifier columns.

    It can also drop columns that are mostly missing, are nearly constant, drift over time, or have
    a low information value for a binary label. Each column is evaluated independently.

    Numeric columns take one pass and no cache; likely ids are then read again for exact counts.
    With strings, ``timeCol`` or ``labelCol`` the input is cached, and takes up to three passes. A
    sparse Vector stays sparse, so it may have a million slots.

    >>> data = spark.range(500).selectExpr("id AS row", "id % 7 AS day", "'EUR' AS currency")
    >>> QualityFilter(inputCols=data.columns).fit(data).droppedCols
    ['row', 'currency']
    """

    _model_class = QualityFilterModel
    _skips_constant_slots = False

    setMaxMissing = _QualityParams.maxMissing.create_setter()
    setMaxDominant = _QualityParams.maxDominant.create_setter()
    setDropIds = _QualityParams.dropIds.create_setter()
    setTimeCol = _QualityParams.timeCol.create_setter()
    setMaxPsi = _QualityParams.maxPsi.create_setter()
    setLabelCol = _QualityParams.labelCol.create_setter()
    setMinInformationValue = _QualityParams.minInformationValue.create_setter()

    def _open_table(self, context: FitContext, input_spec: InputSpec) -> Table:
        has_levels = not self._is_vector_input and bool(input_spec.layout.categorical_slots)
        has_groups = "time" in input_spec.roles or "label" in input_spec.roles
        is_one_pass = not (has_levels or has_groups or self._needs_medians)
        # A numeric string, such as an id of digits, needs no cast if it is dropped.
        return Table(
            context, input_spec, is_single_pass=is_one_pass, has_numeric_string_check=False
        )

    def _select_candidates(self, table: Table, required_indices: list[int]) -> SelectionResult:
        result = add_drift_state(super()._select_candidates(table, required_indices), table)
        state = result.details.get("bins") or {"levels": _name_levels(table, result)}
        return replace(result, details=result.details | {"bins": state})

    def _select_features(self, table: Table, required_indices: list[int]) -> SelectionResult:
        return self._filter_columns(table, required_indices, self._has_binary_label(table))

    def _filter_columns(
        self, table: Table, required_indices: list[int], has_binary_label: bool = False
    ) -> SelectionResult:
        """Apply the rules. ``has_binary_label`` measures information values, which costs a pass."""
        is_categorical = np.zeros(table.layout.width, dtype=bool)
        is_categorical[list(table.layout.categorical_slots)] = True
        profile, sentinels, bins = compute_profile(table)
        is_id = self._refine_profile(table, profile, is_categorical)
        statistics: dict[str, Any] = {
            "missing": profile.missing_fraction,
            "distinct": profile.distinct_count,
            "dominant": profile.dominant_fraction,
            "estimated": profile.is_estimated,
            "likelySentinel": sentinels,
        }
        details: dict[str, Any] = {"drift": bins}
        if has_binary_label or self.getTimeCol() is not None:
            divergences, details["bins"] = compare_groups(table, is_categorical, has_binary_label)
            statistics |= divergences

        decisions = self._apply_rules(statistics, is_id, profile.row_count)
        decisions.is_selected[required_indices] = True
        is_dropped_id = is_id & ~is_categorical & ~decisions.is_selected
        self._report_label_associations(table, is_dropped_id, decisions)
        is_constant = (profile.dominant_fraction == 1) & ~decisions.is_selected
        reasons = decisions.reasons.tolist()
        return SelectionResult(decisions.is_selected, reasons, statistics, details, is_constant)

    def _refine_profile(self, table: Table, profile: ColumnProfile, is_categorical: Bools) -> Bools:
        """Recount each estimate in ``profile`` that could drop a column, and return the id mask."""
        empty_mask = np.zeros(len(is_categorical), dtype=bool)
        is_likely_id = find_ids(table, profile, is_categorical) if self.getDropIds() else empty_mask
        is_certain, is_possible = _is_at_least(profile.dominant_bounds, self.getMaxDominant())
        needs_recount = is_likely_id | (is_possible & ~is_certain)
        recount_slots(table, profile, np.flatnonzero(needs_recount & profile.is_estimated).tolist())
        if not is_likely_id.any():
            return empty_mask
        return is_likely_id & find_ids(table, profile, is_categorical)

    def _report_label_associations(
        self, table: Table, is_dropped_id: Bools, decisions: _Decisions
    ) -> None:
        """Warn about the numeric ids that are associated with the label, and extend their reasons.

        Such a column may be a feature, such as a rank, or the row number of a table that is sorted
        by its label. The data cannot distinguish the two.
        """
        descriptions, slots = [], np.flatnonzero(is_dropped_id).tolist()
        for slot, result in find_label_associations(table, slots).items():
            strength_text = f"{result.measure_name} {result.strength:.2f}"
            descriptions.append(f"{table.input_spec.candidate_names[slot]!r} ({strength_text})")
            decisions.reasons[slot] = Reason(
                "identifier",
                f"{decisions.reasons[slot].text} It is associated with the label "
                f"{self.getLabelCol()!r} ({strength_text}): if it is a feature, add it to "
                "keepCols.",
            )
        if descriptions:
            warn(
                f"Dropped as an identifier, but associated with the label {self.getLabelCol()!r}: "
                f"{', '.join(descriptions)}. If such a column is a feature, such as a rank, add "
                "it to keepCols. If it is a row number, the row order depends on the label, and "
                "the column would leak it."
            )

    def _has_binary_label(self, table: Table) -> bool:
        if self.getLabelCol() is None:
            return False
        class_counts = table.statistics.value_counts["label"].row_counts
        if class_counts is not None and len(class_counts) == 2:
            return True
        count_text = f"over {MAX_LEVELS:,}" if class_counts is None else len(class_counts)
        message = f"labelCol={self.getLabelCol()!r} has {count_text} values"
        if self.getMinInformationValue() is not None:
            raise ValueError(
                f"{message}, but information value needs two. Derive a binary label from it, or "
                "unset minInformationValue."
            )
        logger.info("%s, so informationValue is not computed", message)
        return False

    def _apply_rules(self, statistics: dict[str, Any], is_id: Bools, row_count: int) -> _Decisions:
        missing_fraction = statistics["missing"]
        dominant_fraction = statistics["dominant"]
        distinct_count = statistics["distinct"]
        decisions = _Decisions(len(missing_fraction))
        decisions.drop(missing_fraction == 1, "empty", "Empty: it is missing in every row.")
        decisions.drop(
            dominant_fraction == 1, "constant", "Constant: every row has the same value."
        )
        decisions.drop(
            is_id,
            "identifier",
            lambda n: f"Identifier: it has {n:,} distinct values in {row_count:,} rows.",
            distinct_count,
        )
        max_missing_text = _format_percent(self.getMaxMissing())
        decisions.drop(
            _is_at_least(missing_fraction, self.getMaxMissing()) & (missing_fraction > 0),
            "highMissingFraction",
            lambda x: f"High missing fraction: {x:.1%} (limit {max_missing_text}).",
            missing_fraction.round(3),
        )
        for is_missing, phrase in (
            (missing_fraction == dominant_fraction, "are missing"),
            (True, "have one value"),
        ):
            decisions.drop(
                _is_at_least(dominant_fraction, self.getMaxDominant()) & is_missing,
                "nearConstant",
                lambda x, phrase=phrase: (
                    f"Near-constant: {x:.1%} of the rows {phrase} "
                    f"(limit {_format_percent(self.getMaxDominant())})."
                ),
                dominant_fraction.round(3),
            )
        if "psi" in statistics:
            decisions.drop(
                is_greater(statistics["psi"], self.getMaxPsi()),
                "drift",
                lambda x: (
                    f"Drift: its distribution changes over {self.getTimeCol()!r} "
                    f"(stability index {x:.3f}, limit {self.getMaxPsi():g})."
                ),
                statistics["psi"].round(3),
            )
        if (min_value := self.getMinInformationValue()) is not None:
            decisions.drop(
                is_greater(min_value, statistics["informationValue"]),
                "lowInformationValue",
                lambda x: (
                    f"Low information value: {x:.4f} for the label {self.getLabelCol()!r} "
                    f"(minimum {min_value:g})."
                ),
                statistics["informationValue"].round(4),
            )
        return decisions

    def _get_roles(self) -> dict[str, str | None]:
        return super()._get_roles() | {"label": self.getLabelCol(), "time": self.getTimeCol()}

    def _check_params(self) -> None:
        if self.getMinInformationValue() is not None and self.getLabelCol() is None:
            raise ValueError("minInformationValue requires a binary label. Name it with labelCol.")
        if self.getMaxPsi() != _QualityParams.maxPsi.default and self.getTimeCol() is None:
            raise ValueError("maxPsi requires a time column. Name it with timeCol.")

    def _check_width(self, slot_count: int) -> None:
        """Accept any ``slot_count``: memory is proportional to the number of stored values."""


def _name_levels(table: Table, result: SelectionResult) -> list[tuple[float, str]]:
    """Return the hash and the text of the selected strings' levels that have their own bin."""
    layout, bins = table.layout, ReferenceBins.from_state(result.details["drift"])
    slots = [layout.slot_offsets[i] for i in layout.string_indices if result.is_selected[i]]
    levels = [v.encode(errors="surrogateescape") for i in slots for v in table.levels[i].values]
    return find_level_names(pa.array(levels, pa.binary()), bins.edges[~bins.is_pooled])


class _Decisions:
    """The selection mask and the reasons. The first rule that drops a candidate sets its reason."""

    def __init__(self, slot_count: int) -> None:
        self.is_selected = np.ones(slot_count, dtype=bool)
        self.reasons = np.full(slot_count, Reason("passedChecks", "Kept: it passed every check."))

    def drop(
        self,
        mask: Bools,
        code: ReasonCode,
        text: str | Callable[..., str],
        values: Floats | None = None,
    ) -> None:
        """Drop ``mask``. Slots with equal ``values`` share a Reason, to bound memory use."""
        slots = np.flatnonzero(mask & self.is_selected)
        self.is_selected[slots] = False
        if isinstance(text, str):
            self.reasons[slots] = Reason(code, text)
        elif values is not None:
            distinct_values, indices = np.unique(values[slots], return_inverse=True)
            reasons = [Reason(code, text(value)) for value in distinct_values.tolist()]
            self.reasons[slots] = np.array(reasons, dtype=object)[indices]


def _is_at_least(fraction: Floats, threshold: float) -> Bools:
    """Return ``fraction >= threshold``, within the tie tolerance unless ``threshold`` is 1."""
    return fraction == 1 if threshold == 1 else ~is_greater(threshold, fraction)


def _format_percent(fraction: float) -> str:
    return f"{100 * fraction:g}%"
