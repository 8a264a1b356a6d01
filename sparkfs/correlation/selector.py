"""CorrelationFilter: drops each candidate that is redundant with one of higher priority."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from sparkfs._base.estimator import Selector
from sparkfs._base.model import SelectorModel
from sparkfs._base.params import Choice, ColumnName, Flag, Number, SelectorParams
from sparkfs._base.reasons import Reason
from sparkfs._base.selection import SelectionResult
from sparkfs._core.arrays import Floats, Ints, argsort_descending
from sparkfs._data.input_spec import InputSpec
from sparkfs._data.schema import Candidate
from sparkfs._data.table import Table
from sparkfs._log import format_bytes
from sparkfs._spark.context import FitContext
from sparkfs.correlation.passes import AssociationCalculator, AssociationResult, append_label_slot
from sparkfs.correlation.pearson import AssociationMatrix, PearsonAggregator
from sparkfs.correlation.pruning import compute_mean_association, prune_by_vif, prune_redundant
lazy from sparkfs.correlation.plot import plot_correlations

MAX_CANDIDATES = 10_000
MAX_SAVED_CORRELATIONS = 1_000
_DRIVER_BYTES_PER_PAIR = 18

_NEAR_DUPLICATE_THRESHOLD = 0.999
"""Above this threshold, the 1e-4 error of approximate ranks can change the selection."""


class _CorrelationParams(SelectorParams):
    threshold = Number(
        "A pair is redundant when its absolute association is strictly above this. "
        "1 drops exact duplicates only.",
        0.9,
        min_value=0,
        max_value=1,
    )
    method = Choice("The correlation between numeric columns.", "pearson", "spearman")
    crossType = Flag("Also drop a numeric column that a categorical one explains.", False)
    keep = Choice(
        "Which of a redundant pair is kept: the first, the last, the one more associated with "
        "labelCol, or that with higher variance, fewer missing values or lower mean correlation.",
        *("first", "last", "label", "variance", "complete", "meanCorrelation"),
    )
    compareWith = Choice(
        "Compare a candidate with the kept candidates of higher priority, or with all of them.",
        *("kept", "all"),
    )
    minOverlap = Number(
        "Compare a pair only if both are present in this fraction of the rows where either is.",
        0.5,
        min_value=0,
        max_value=1,
    )
    maxVif = Number(
        "After pairwise pruning, drop the numeric column with the highest variance inflation "
        "factor until none is above this. Typical values are 5 and 10.",
        min_value=1,
    )
    labelCol = ColumnName("The label, read only when keep is 'label'.", "label")

    getThreshold = threshold.create_getter()
    getMethod = method.create_getter()
    getCrossType = crossType.create_getter()
    getKeep = keep.create_getter()
    getCompareWith = compareWith.create_getter()
    getMinOverlap = minOverlap.create_getter()
    getMaxVif = maxVif.create_getter()
    getLabelCol = labelCol.create_getter()


class CorrelationFilterModel(SelectorModel, _CorrelationParams):
    """Fitted by `CorrelationFilter`.

    ``report()`` adds ``partner`` and ``correlation``, and with ``maxVif`` also ``vif``.
    """

    @property
    def correlations(self) -> pd.DataFrame:
        """The association of every pair of candidates, NaN where it is undefined or unmeasured."""
        candidate_count = len(self._selection.report)
        if "correlations" not in self._details:
            raise ValueError(
                f"The correlations matrix of {candidate_count:,} candidates was not saved: the "
                f"limit is {MAX_SAVED_CORRELATIONS:,}. Read it from the Model that fit() returns."
            )
        return self._load_matrix("correlations")

    def plot(self) -> Figure:
        """Plot a clustered heat map, with the dropped columns marked."""
        correlations = self.correlations
        ratios = self._load_matrix("ratios").to_numpy() if "ratios" in self._details else None
        return plot_correlations(correlations, self.report(), ratios)

    def _load_matrix(self, key: str) -> pd.DataFrame:
        """Expand the upper triangle in `_details[key]` to a symmetric matrix."""
        names = self._selection.report["feature"].tolist()
        is_upper = np.triu(np.ones((len(names), len(names)), dtype=bool))
        matrix = np.empty(is_upper.shape)
        matrix[is_upper] = matrix.T[is_upper] = self._details[key]
        return pd.DataFrame(matrix, index=names, columns=names)

    def _get_state(self) -> dict[str, object]:
        is_too_wide = len(self._selection.report) > MAX_SAVED_CORRELATIONS
        return super()._get_state() | ({"details": {}} if is_too_wide else {})


class CorrelationFilter(Selector[CorrelationFilterModel], _CorrelationParams):
    """Drops each candidate that is redundant with one of higher priority.

    Numeric columns are compared by Pearson's or Spearman's correlation, and categorical ones by
    Cramér's V. Missing values are deleted pairwise. ``maxVif`` also drops a numeric column that is
    nearly a linear combination of the others.

    Pearson's correlation of numeric columns takes one pass and no cache. Other settings cache the
    candidates and take a few passes, independently of the candidate count. For p candidates a task
    holds 4 p^2 bytes (up to 28 p^2 with missing values), and the Python driver about 18 p^2.

    >>> rows = [(1.0, 2.0, 5.0), (2.0, 4.1, 1.0), (3.0, 5.9, 4.0), (4.0, 8.0, 3.0)]
    >>> data = spark.createDataFrame(rows, ["meters", "paces", "noise"])
    >>> model = CorrelationFilter(inputCols=data.columns, threshold=0.9).fit(data)
    >>> model.transform(data).columns
    ['meters', 'noise']
    """

    _model_class = CorrelationFilterModel
    _keeps_constants = True

    setThreshold = _CorrelationParams.threshold.create_setter()
    setMethod = _CorrelationParams.method.create_setter()
    setCrossType = _CorrelationParams.crossType.create_setter()
    setKeep = _CorrelationParams.keep.create_setter()
    setCompareWith = _CorrelationParams.compareWith.create_setter()
    setMinOverlap = _CorrelationParams.minOverlap.create_setter()
    setMaxVif = _CorrelationParams.maxVif.create_setter()
    setLabelCol = _CorrelationParams.labelCol.create_setter()

    def _select_features(self, table: Table, required_indices: list[int]) -> SelectionResult:
        candidates, has_label = table.input_spec.candidates, self.getKeep() == "label"
        slot_count = len(candidates) - has_label  # The label is then the last slot.
        associations = AssociationCalculator(
            is_spearman=self.getMethod() == "spearman",
            min_overlap=self.getMinOverlap(),
            needs_ratios=self.getCrossType() or has_label,
            needs_deviations=self.getKeep() == "variance",
            needs_exact_duplicates=self.getThreshold() > _NEAR_DUPLICATE_THRESHOLD,
        ).compute_associations(table)

        order = argsort_descending(self._compute_priorities(associations, slot_count))
        if self.getCrossType() and len(associations.ratios.values):
            # A categorical slot can replace a numeric one, but not the reverse, so it ranks first.
            is_numeric = [not candidates[i].is_categorical for i in order]
            order = order[np.argsort(is_numeric, kind="stable")]
            associations.matrix.fill_missing(associations.ratios)
        is_kept_only = self.getCompareWith() == "kept"
        partner_slots = prune_redundant(
            associations.matrix, order, self.getThreshold(), required_indices, is_kept_only
        )[:slot_count]

        matrix = associations.matrix.values[:slot_count, :slot_count]
        np.fill_diagonal(matrix, np.where(np.isnan(matrix.diagonal()), np.nan, 1.0))
        is_upper = np.triu(np.ones(matrix.shape, dtype=bool))
        details = {"correlations": matrix[is_upper]}
        if len(associations.ratios.values):
            details["ratios"] = associations.ratios.values[:slot_count, :slot_count][is_upper]
        input_spec, slots = table.input_spec, np.arange(slot_count)
        reasons = [
            self._create_reason(associations, input_spec, i, partner_slots)
            for i in range(slot_count)
        ]
        statistics: dict[str, Any] = {
            "partner": [candidates[p].name if p >= 0 else None for p in partner_slots],
            "correlation": np.where(partner_slots >= 0, matrix[slots, partner_slots], np.nan),
        }
        result = SelectionResult(partner_slots < 0, reasons, statistics, details=details)
        if self.getMaxVif() is None:
            return result
        return self._limit_vif(
            result, associations.matrix, table.input_spec, order, required_indices
        )

    def _limit_vif(
        self,
        result: SelectionResult,
        matrix: AssociationMatrix,
        input_spec: InputSpec,
        order: Ints,
        required_indices: list[int],
    ) -> SelectionResult:
        """Apply ``maxVif`` to the non-constant numeric slots that pairwise pruning selected."""
        is_varying = ~np.isnan(matrix.values.diagonal()[order])
        is_numeric = ~np.isin(order, input_spec.layout.categorical_slots)
        slots = order[result.is_selected[order] & is_varying & is_numeric]
        is_optional = ~np.isin(slots, required_indices)
        slots, max_vif = slots[np.argsort(is_optional, kind="stable")], self.getMaxVif()
        is_dropped, slot_vifs = prune_by_vif(
            matrix.take_submatrix(slots), int(np.sum(~is_optional)), max_vif
        )

        is_selected, reasons = result.is_selected.copy(), list(result.reasons)
        vifs = np.full(len(is_selected), np.nan)
        is_selected[slots[is_dropped]], vifs[slots] = False, slot_vifs
        for slot in slots[is_dropped].tolist():
            percentage = "all" if np.isinf(vifs[slot]) else f"{min(1 - 1 / vifs[slot], 0.999):.1%}"
            vif_text = "infinite" if np.isinf(vifs[slot]) else f"{vifs[slot]:,.2f}"
            reasons[slot] = Reason(
                "highVif",
                f"Redundant: the other numeric columns explain {percentage} of its variance "
                f"(variance inflation {vif_text}, limit {max_vif:g}).",
            )
        statistics = result.statistics | {"vif": vifs}
        return replace(result, is_selected=is_selected, reasons=reasons, statistics=statistics)

    def _get_roles(self) -> dict[str, str | None]:
        label_column = self.getLabelCol() if self.getKeep() == "label" else None
        return super()._get_roles() | {"label": label_column}

    def _check_width(self, slot_count: int) -> None:
        check_matrix_width(type(self).__name__, slot_count)

    def _open_table(self, context: FitContext, input_spec: InputSpec) -> Table:
        if self.getKeep() == "label":
            return Table(context, append_label_slot(input_spec))
        is_pearson_only = self.getMethod() == "pearson" and not input_spec.layout.categorical_slots
        is_single_pass = is_pearson_only and not self._needs_medians
        return Table(context, input_spec, is_single_pass=is_single_pass)

    def _compute_priorities(self, associations: AssociationResult, slot_count: int) -> Floats:
        """Return priorities; higher is preferred. NaN ranks last, and ties keep input order."""
        match self.getKeep():
            case "first":
                return np.zeros(slot_count)
            case "last":
                return np.arange(slot_count, dtype=float)
            case "variance":
                return associations.deviations[:slot_count]
            case "complete":
                return associations.statistics.slot_ranges.value_count[:slot_count].astype(float)
            case "meanCorrelation":
                return -compute_mean_association(associations.matrix, slot_count)
        # The label is the last slot. A categorical-numeric pair uses the correlation ratio.
        strengths = np.abs(associations.matrix.values[slot_count, :slot_count])
        if len(associations.ratios.values):
            ratios = associations.ratios.values[slot_count, :slot_count]
            strengths = np.where(np.isnan(ratios), strengths, ratios)
        return strengths

    def _create_reason(
        self, associations: AssociationResult, input_spec: InputSpec, slot: int, partner_slots: Ints
    ) -> Reason:
        candidate = input_spec.candidates[slot]
        ranges = associations.statistics.slot_ranges
        partner_slot = partner_slots[slot]
        if partner_slot >= 0:
            partner = input_spec.candidates[partner_slot]
            association = associations.matrix.values[slot, partner_slot]
            measure_name = "correlation" if self.getMethod() == "pearson" else "rank correlation"
            if candidate.is_categorical or partner.is_categorical:
                is_categorical = candidate.is_categorical or ranges.is_binary[slot]
                measure_name = "Cramér's V" if is_categorical else "correlation ratio"
            return Reason(
                "redundant",
                f"Redundant with {partner.name!r} ({measure_name} {association:.3f}, threshold "
                f"{self.getThreshold():g}), which {self._format_precedence(partner, candidate)}.",
            )
        if ranges.value_count[slot] == 0:
            return Reason("empty", "Kept: it is empty, so its associations are undefined.")
        value_counts = associations.statistics.value_counts.get(slot)
        is_constant = (
            len(value_counts.row_counts or ()) == 1 if value_counts else ranges.is_constant[slot]
        )
        if is_constant:
            return Reason("constant", "Kept: it is constant, so its associations are undefined.")
        if np.isnan(associations.matrix.values[slot, slot]):
            return Reason(
                "rareLevels",
                "Kept: its levels are too rare to measure an association, as in an id.",
            )
        return Reason(
            "notRedundant",
            f"Kept: no association with a higher-priority column exceeds {self.getThreshold():g}.",
        )

    def _format_precedence(self, partner: Candidate, candidate: Candidate) -> str:
        if partner.name in (self.getKeepCols() or ()):
            return "is in keepCols"
        if self.getCrossType() and partner.is_categorical and not candidate.is_categorical:
            return "is categorical"
        return {
            "first": "comes earlier",
            "last": "comes later",
            "label": "is at least as associated with the label",
            "variance": "has at least as much variance",
            "complete": "is at least as complete",
            "meanCorrelation": "has no higher mean correlation",
        }[self.getKeep()]


def check_matrix_width(selector_name: str, slot_count: int) -> None:
    """Raise if ``slot_count`` exceeds `MAX_CANDIDATES`."""
    if slot_count > MAX_CANDIDATES:
        driver_memory = format_bytes(_DRIVER_BYTES_PER_PAIR * slot_count**2)
        task_memory = format_bytes(PearsonAggregator.estimate_bytes(slot_count))
        raise ValueError(
            f"{selector_name} supports at most {MAX_CANDIDATES:,} candidates. "
            f"For {slot_count:,} it would need {driver_memory} of memory on the driver, and up "
            f"to {task_memory} in each task. Reduce the candidates first, with QualityFilter's "
            "maxDominant or UnivariateFeatureSelector, or fit on subsets of inputCols."
        )
