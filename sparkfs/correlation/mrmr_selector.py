"""MRMRSelector: selects the candidates with the best ratio of relevance to redundancy."""

from collections.abc import Sequence

import numpy as np
lazy from matplotlib.figure import Figure

from sparkfs._base.estimator import Selector
from sparkfs._base.model import SelectorModel
from sparkfs._base.params import ColumnName, Integer, SelectorParams
from sparkfs._base.reasons import Reason
from sparkfs._base.selection import SelectionResult
from sparkfs._core.arrays import reduce_by_id
from sparkfs._data.input_spec import InputSpec
from sparkfs._data.table import Table
from sparkfs._spark.context import FitContext
from sparkfs.correlation.mrmr import Ranking, compute_relevance, rank_candidates
from sparkfs.correlation.passes import AssociationCalculator, append_label_slot
from sparkfs.correlation.selector import check_matrix_width
lazy from sparkfs.correlation.plot import plot_ranking


class _MRMRParams(SelectorParams):
    labelCol = ColumnName("The label: numbers, booleans or strings.", "label")
    numFeatures = Integer("Select at most this many candidates, keepCols included.", 50)

    getLabelCol = labelCol.create_getter()
    getNumFeatures = numFeatures.create_getter()


class MRMRSelectorModel(SelectorModel, _MRMRParams):
    """Fitted by `MRMRSelector`.

    ``report()`` adds ``rank``, ``relevance``, ``redundancy`` and ``score``.
    """

    def plot(self) -> Figure:
        """Plot the relevance, redundancy and score of the candidates, in rank order."""
        return plot_ranking(self.report())


class MRMRSelector(Selector[MRMRSelectorModel], _MRMRParams):
    """Selects ``numFeatures`` candidates by minimum redundancy and maximum relevance (mRMR).

    Each step selects the candidate with the highest relevance to the label, divided by its mean
    association with the selected ones (Ding and Peng 2005). Constant columns, string ids and exact
    duplicates are not selected. No model is fitted: the passes and the memory are those of
    `CorrelationFilter` with ``keep="label"``.

    >>> data = spark.range(600).selectExpr(
    ...     "id % 5 AS a", "id % 5 * 2 AS doubled", "id % 3 AS b", "id % 5 + id % 3 / 2 AS label"
    ... )
    >>> MRMRSelector(inputCols=["a", "doubled", "b"], numFeatures=2).fit(data).selectedCols
    ['a', 'b']
    """

    _model_class = MRMRSelectorModel

    setLabelCol = _MRMRParams.labelCol.create_setter()
    setNumFeatures = _MRMRParams.numFeatures.create_setter()

    def _select_features(self, table: Table, required_indices: list[int]) -> SelectionResult:
        associations = AssociationCalculator(
            is_spearman=False,
            min_overlap=1.0,  # A duplicate must also be missing in the same rows.
            needs_ratios=True,
            needs_deviations=False,
            needs_exact_duplicates=False,
            is_standard_v=True,
        ).compute_associations(table)
        matrix, row_count = associations.matrix, associations.statistics.row_count
        if len(associations.ratios.values):
            matrix.fill_missing(associations.ratios)
        relevance = compute_relevance(matrix, associations.level_counts, row_count)
        feature_count, candidate_ids = self.getNumFeatures(), table.input_spec.feature_groups.ids
        ranking = rank_candidates(
            matrix, relevance, row_count, feature_count, required_indices, candidate_ids
        )

        ranks, names = np.argsort(ranking.order) + 1, table.input_spec.candidate_names
        is_selected, slot_owners = ranks <= ranking.selected_count, candidate_ids[: len(ranks)]
        # An array has the rank of its best slot, among the candidates.
        candidate_ranks = reduce_by_id(np.minimum, ranks, slot_owners).argsort().argsort() + 1
        rank_texts = [f"rank {rank:,} of {len(candidate_ranks):,}" for rank in candidate_ranks]
        reasons = [
            _create_reason(ranking, slot, is_selected[slot], rank_texts[i], names, feature_count)
            for slot, i in enumerate(slot_owners)
        ]
        statistics = {
            "rank": ranks,
            "relevance": relevance,
            "redundancy": ranking.redundancy,
            "score": ranking.scores,
        }
        return SelectionResult(is_selected, reasons, statistics)

    def _open_table(self, context: FitContext, input_spec: InputSpec) -> Table:
        return Table(context, append_label_slot(input_spec))

    def _get_roles(self) -> dict[str, str | None]:
        return super()._get_roles() | {"label": self.getLabelCol()}

    def _check_width(self, slot_count: int) -> None:
        check_matrix_width(type(self).__name__, slot_count)

    def _check_params(self) -> None:
        if (required_count := len(self.getKeepCols() or ())) > self.getNumFeatures():
            raise ValueError(
                f"numFeatures={self.getNumFeatures()} includes keepCols, which has "
                f"{required_count} entries. Increase numFeatures, or shorten keepCols."
            )


def _create_reason(
    ranking: Ranking,
    slot: int,
    is_selected: bool,
    rank_text: str,
    names: Sequence[str],
    feature_count: int,
) -> Reason:
    if (duplicate_slot := int(ranking.duplicate_slots[slot])) >= 0:
        return Reason(
            "duplicate",
            f"Duplicate: its association with the selected {names[duplicate_slot]!r} is 1.",
        )
    if np.isnan(ranking.scores[slot]):
        return Reason(
            "undefinedRelevance",
            "Undefined relevance: its levels are too rare, as in an id, or it or the label has "
            "one value in the rows where it is present.",
        )
    rank_text += " by relevance over redundancy"
    if is_selected:
        return Reason("highScore", f"Kept: {rank_text}.")
    return Reason("lowScore", f"Dropped: {rank_text} (numFeatures={feature_count}).")
