"""Minimum redundancy, maximum relevance (mRMR; Ding and Peng 2005), in its quotient form.

Each step selects the candidate with the highest relevance divided by its mean absolute association
with the selected ones. Selecting k of p candidates costs O(k p).
"""

from dataclasses import dataclass

import numpy as np

from sparkfs._core.arrays import Floats, Ints, argsort_descending, is_greater
from sparkfs.correlation.pearson import AssociationMatrix
from sparkfs.correlation.pruning import DUPLICATE_THRESHOLD

_STANDARD_ERROR_COUNT = 3
"""The margin for a categorical column's R^2, whose sampling error grows with its level count."""

_MAX_R2 = 1 - 1e-6  # Keeps the relevance of a copy of the label finite.


def compute_relevance(
    matrix: AssociationMatrix, level_counts: dict[int, int], row_count: int
) -> Floats:
    """Return each candidate's Cohen's f^2 = R^2 / (1 - R^2) for the label, which is the last slot.

    For complete numeric columns, that is linear in the F statistic. A missing value explains
    nothing, so R^2 is the squared association times the weighted fraction of present values.
    """
    extra_df = np.zeros(len(matrix.values))
    extra_df[list(level_counts)] = [max(count - 2, 0) for count in level_counts.values()]
    r2 = matrix.values[-1] ** 2 * matrix.present_weights / matrix.present_weights[-1]
    r2 -= _STANDARD_ERROR_COUNT * np.sqrt(2 * extra_df) / row_count
    r2 = np.clip(r2[:-1], 0.0, _MAX_R2)
    return r2 / (1 - r2)


@dataclass(frozen=True)
class Ranking:
    """Each candidate's statistics at the step that selected it, or else after the last step."""

    order: Ints
    """All slots: the selected ones in step order, then the others by descending score."""

    selected_count: int
    redundancy: Floats
    scores: Floats
    duplicate_slots: Ints
    """The selected slot that determines each candidate, or -1."""


def rank_candidates(
    matrix: AssociationMatrix,
    relevance: Floats,
    row_count: int,
    feature_count: int,
    required_indices: list[int],
    candidate_ids: Ints,
) -> Ranking:
    """Select up to ``feature_count`` candidates, starting with the slots ``required_indices``.

    ``candidate_ids`` is the candidate of each slot, so the slots of an array count as one.
    A slot whose ``relevance`` is NaN, or that duplicates a selected one, has a NaN score, and
    is selected only if it is required. Ties go to the first slot.
    """
    width = len(relevance)
    # A mean association below its standard error is noise, and dividing by it would favor noise.
    min_redundancy = 1 / np.sqrt(row_count)
    selected_slots, selected_ids = list[int](), set[int]()
    is_remaining, is_required = np.ones(width, bool), np.isin(np.arange(width), required_indices)
    association_sums, duplicate_slots = np.zeros(width), np.full(width, -1)
    redundancy, scores = np.full(width, np.nan), relevance.copy()

    while True:
        is_eligible = is_remaining & is_required
        if not is_eligible.any() and len(selected_ids) < feature_count:
            is_eligible = is_remaining & ~np.isnan(scores)
        if not is_eligible.any():
            break
        slots = np.flatnonzero(is_eligible)
        slot_scores = np.nan_to_num(scores[slots], nan=-1.0)
        slot = slots[np.argmin(is_greater(slot_scores.max(), slot_scores))]
        selected_slots.append(slot)
        selected_ids.add(candidate_ids[slot])
        is_remaining[slot] = False

        associations = np.nan_to_num(np.abs(matrix.values[slot, :width]))
        is_duplicate = matrix.is_valid[slot, :width] & (associations >= DUPLICATE_THRESHOLD)
        duplicate_slots[is_duplicate & is_remaining & (duplicate_slots < 0)] = slot
        association_sums += associations
        means = np.maximum(association_sums / len(selected_slots), min_redundancy)
        np.copyto(redundancy, means, where=is_remaining & ~np.isnan(relevance))
        quotients = np.where(duplicate_slots < 0, relevance / means, np.nan)
        np.copyto(scores, quotients, where=is_remaining)

    dropped_slots = np.flatnonzero(is_remaining)
    dropped_slots = dropped_slots[argsort_descending(scores[dropped_slots])]
    order = np.r_[np.array(selected_slots, dtype=np.int64), dropped_slots]
    return Ranking(order, len(selected_slots), redundancy, scores, duplicate_slots)
