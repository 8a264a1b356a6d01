"""Merges the result of a selector that evaluates single slots into one entry per candidate."""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from sparkfs._base.reasons import Reason
from sparkfs._base.selection import SelectionResult
from sparkfs._core.arrays import Floats, Ints
from sparkfs._data.packing import compute_slot_offsets
from sparkfs._data.schema import Candidate

_PAIRWISE_DETAILS = ("correlations", "ratios")
"""The details that are the upper triangle of a matrix, row by row."""

_FLAGS = ("repeatsByEntity", "likelyLeak")
"""The statistics that apply to a candidate if they apply to any of its slots."""


def merge_slot_results(
    result: SelectionResult,
    candidates: Sequence[Candidate],
    slot_names: Sequence[str],
    is_grouped: bool,
) -> SelectionResult:
    """Select each of ``candidates`` that has a selected slot in ``result``.

    A candidate's reason and statistics are those of its best slot: a selected one if there is any,
    and among those the one of lowest ``rank``, or else the first. With ``is_grouped``, the slots
    were evaluated together, so the reason names none of them.
    """
    offsets = compute_slot_offsets(candidates)
    offsets = offsets[offsets <= len(result.is_selected)]  # The table may end with the label.
    owner_indices = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    ranks = np.asarray(result.statistics.get("rank", owner_indices), dtype=float)
    flags = {key: np.asarray(result.statistics[key]) for key in _FLAGS if key in result.statistics}
    sort_keys = *(~flag for flag in flags.values()), ranks, ~result.is_selected, owner_indices
    best_slots = np.lexsort(sort_keys)[offsets[:-1]].tolist()
    owner_names = {slot_names[s]: candidates[i].name for s, i in enumerate(owner_indices.tolist())}
    best_names = [slot_names[slot] for slot in best_slots]

    reasons = [result.reasons[slot] for slot in best_slots]
    for index, (start, end) in enumerate(itertools.pairwise(offsets)):
        if not is_grouped and best_names[index] != candidates[index].name:
            count_text = f"{result.is_selected[start:end].sum():,} of {end - start:,} slots passed"
            text = f"{count_text}. For {best_names[index]!r}: {reasons[index].text}"
            reasons[index] = Reason(reasons[index].code, text)

    statistics = pd.DataFrame(result.statistics).reindex(best_slots).reset_index(drop=True)
    for key, flag in flags.items():
        statistics[key] = np.logical_or.reduceat(flag, offsets[:-1])
    if "rank" in statistics:
        statistics["rank"] = (
            statistics["rank"].rank(method="dense").astype(statistics["rank"].dtype)
        )
    if "partner" in statistics:
        statistics["partner"] = [owner_names.get(name) for name in statistics["partner"]]

    details = {
        key: _merge_triangle(value, offsets) if key in _PAIRWISE_DETAILS else value
        for key, value in result.details.items()
    }
    return SelectionResult(result.is_selected[best_slots], reasons, dict(statistics), details)


def _merge_triangle(triangle: Floats, offsets: Ints) -> Floats:
    """Return the association of greatest magnitude among the slots of each pair of candidates."""
    slot_count, merged_rows = offsets[-1], []
    rows = np.split(triangle, np.cumsum(np.arange(slot_count, 1, -1)))
    for index, (start, end) in enumerate(itertools.pairwise(offsets)):
        low, high = np.full((2, slot_count), np.nan)
        for slot in range(start, end):
            np.fmin(low[slot:], rows[slot], out=low[slot:])
            np.fmax(high[slot:], rows[slot], out=high[slot:])
        starts = offsets[index:-1]
        low, high = np.fmin.reduceat(low, starts), np.fmax.reduceat(high, starts)
        merged_rows.append(np.where(-low > high, low, high))
    return np.concatenate(merged_rows)
