"""The `reason` and `reasonCode` columns of `report()`. docs/pipelines.md defines each code."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

type ReasonCode = Literal[
    "keepCols",
    "empty",
    "constant",
    # QualityFilter
    "passedChecks",
    "identifier",
    "highMissingFraction",
    "nearConstant",
    "drift",
    "lowInformationValue",
    # CorrelationFilter
    "notRedundant",
    "rareLevels",
    "redundant",
    "highVif",
    # MRMRSelector
    "highScore",
    "lowScore",
    "duplicate",
    "undefinedRelevance",
    # BorutaSelector
    "confirmed",
    "tentative",
    "rejected",
    # SequentialFeatureSelector
    "added",
    "removed",
    "notAdded",
    "notRemoved",
    "notEvaluated",
    "topRanked",
    "overBudget",
    # StabilitySelector
    "stable",
    "unstable",
    # AutoSelector
    "date",
    "numericString",
    # Only from `add_reason_codes`
    "unknown",
]


@dataclass(frozen=True)
class Reason:
    """Why a candidate was selected or dropped. The code is stable; the text may change."""

    code: ReasonCode
    text: str


_LEGACY_PATTERNS: dict[ReasonCode, str] = {
    "keepCols": "Kept because it is in keepCols",
    "empty": "Empty:|Kept: it is empty",
    "constant": "Constant:|Kept: it is constant",
    "passedChecks": "Kept: it passed every check",
    "identifier": "An id:",
    "highMissingFraction": "Often missing:",
    "nearConstant": "Hardly varies:",
    "drift": "Drifts:",
    "lowInformationValue": "Weak:",
    "notRedundant": "Kept: (no preferred column|redundant with no better)",
    "rareLevels": "Kept: its values are too rare",
    "redundant": "Redundant with ",
    "highVif": "Redundant: ",
    "confirmed": "Confirmed:",
    "tentative": "Tentative:",
    "rejected": "Rejected:",
    "added": "Added at step",
    "removed": "Removed at step",
    "notAdded": "Left out: adding it",
    "notRemoved": "Kept: removing it",
    "notEvaluated": "(Kept|Left out): the search was over",
    "topRanked": "Kept: rank ",
    "stable": r"Selected in \d+ of \d+ halves of the rows, and",
    "unstable": r"Selected in \d+ of \d+ halves of the rows, but",
}
"""Prefixes of the reasons saved without a code. Do not update them when a reason is reworded."""


def add_reason_codes(report: pd.DataFrame) -> None:
    """Insert `reasonCode` into a report that was saved without it. Nothing else parses a reason."""
    indices, texts = pd.factorize(report["reason"])
    codes = np.array([_infer_reason_code(text) for text in texts], dtype=object)
    column = pd.Series(codes[indices], report.index, dtype=object)
    report.insert(report.columns.get_loc("reason") + 1, "reasonCode", column)


def _infer_reason_code(text: str) -> ReasonCode:
    for code, pattern in _LEGACY_PATTERNS.items():
        if re.match(pattern, text):
            return code
    return "unknown"
