"""Derive the ranks, reasons, entity columns and history from a finished `BorutaTest`."""

import numpy as np
import pandas as pd

from sparkfs._base.reasons import ReasonCode
from sparkfs._core.arrays import Bools, Ints, argsort_descending, is_greater
from sparkfs._data.batch import Batch
from sparkfs._data.input_spec import InputSpec
from sparkfs.boruta.binomial_test import CONFIRMED_CODE, REJECTED_CODE, TENTATIVE_CODE, BorutaTest
from sparkfs.boruta.diagnostics import find_entity_columns

DECISION_NAMES: dict[int, ReasonCode] = {
    CONFIRMED_CODE: "confirmed",
    TENTATIVE_CODE: "tentative",
    REJECTED_CODE: "rejected",
}


def format_reason(
    decision: int, hit_count: int, round_count: int, is_selected: bool, tentative_policy: str
) -> str:
    title = DECISION_NAMES[decision].title()
    summary = f"{title}: exceeded the shadow threshold in {hit_count} of {round_count} rounds"
    if decision != TENTATIVE_CODE:
        return f"{summary}."
    cause = f"tentative={tentative_policy!r}"
    if tentative_policy == "resolve":
        verb = "exceeds" if is_selected else "does not exceed"
        cause = f"its median importance {verb} the median threshold"
    outcome = "Kept" if is_selected else "Dropped"
    return f"{summary}, which is inconclusive. {outcome}, since {cause}."


def compute_ranks(test: BorutaTest, is_selected: Bools) -> Ints:
    """Rank the columns from 1: by ``is_selected``, then by decision, then by median importance."""
    order = argsort_descending(test.compute_median_importances())
    order = order[np.lexsort((-test.decisions[order], ~is_selected[order]))]
    return np.argsort(order) + 1


def detect_entity_columns(input_spec: InputSpec, sample: Batch, test: BorutaTest) -> Bools:
    group_ids = input_spec.feature_groups.ids
    if "group" in input_spec.roles:
        return np.zeros(len(group_ids), dtype=bool)
    order = argsort_descending(test.compute_median_importances()[group_ids])
    candidate_indices = order[test.decisions[group_ids[order]] != REJECTED_CODE]
    is_categorical = np.array([candidate.is_categorical for candidate in input_spec.candidates])
    return find_entity_columns(
        sample.values, is_categorical, candidate_indices, sample.roles.get("time")
    )


def build_history(test: BorutaTest, feature_names: list[str]) -> pd.DataFrame:
    importances = np.array(test.importances)
    round_indices, slot_indices = np.nonzero(np.isfinite(importances))
    active_importances = importances[round_indices, slot_indices]
    thresholds = np.array(test.thresholds)[round_indices]
    return pd.DataFrame(
        {
            "round": round_indices + 1,
            "feature": np.array(feature_names, dtype=object)[slot_indices],
            "importance": active_importances,
            "shadowThreshold": thresholds,
            "hit": is_greater(active_importances, thresholds),
        }
    )
