import re
from pathlib import Path
from typing import get_args

import pandas as pd

from sparkfs._base.reasons import ReasonCode, add_reason_codes

LEGACY_REASONS = {
    "Kept because it is in keepCols.": "keepCols",
    "Empty: it is missing in every row.": "empty",
    "Kept: it is empty, so it has no association with anything.": "empty",
    "Constant: every row has the same value.": "constant",
    "Constant: it has one value in every row, so it tells nothing.": "constant",
    "Kept: it is constant, so it has no association with anything.": "constant",
    "Kept: it passed every check.": "passedChecks",
    "An id: it has 500 different values in 500 rows.": "identifier",
    "Often missing: 30.0% of it is (limit 30%).": "highMissingFraction",
    "Hardly varies: 70.0% of the rows have one value (limit 70%).": "nearConstant",
    "Drifts: its distribution changes over 't' (stability index 0.400, limit 0.25).": "drift",
    "Weak: alone, it says little about 'y' (information value 0.0010, and 0.02 was needed).": (
        "lowInformationValue"
    ),
    "Kept: no preferred column is associated with it above 0.9.": "notRedundant",
    "Kept: redundant with no better candidate at threshold 0.9.": "notRedundant",
    "Kept: its values are too rare to judge, like those of an id.": "rareLevels",
    "Redundant with 'Empty:' (correlation 0.990, threshold 0.9), which comes later.": "redundant",
    "Redundant: the other numbers together explain all of it (variance inflation infinite, "
    "limit 5).": "highVif",
    "Confirmed: beat the shadows in 9 of 9 rounds.": "confirmed",
    "Tentative: beat the shadows in 5 of 9 rounds, too close to call. Kept, since it beat them "
    "in a typical round.": "tentative",
    "Rejected: beat the shadows in 0 of 9 rounds.": "rejected",
    "Added at step 1, taking rmse from 2 to 1.": "added",
    "Removed at step 2, as the least useful of the 4 left, taking rmse to 1.": "removed",
    "Left out: adding it at step 2 gave rmse 1, and the best move gave 0.5.": "notAdded",
    "Kept: removing it at step 1 gave rmse 2, and other moves ranked higher.": "notRemoved",
    "Kept: the search was over before it was tried.": "notEvaluated",
    "Left out: the search was over before it was tried.": "notEvaluated",
    "Kept: rank 2 of 7.": "topRanked",
    "Selected in 20 of 20 halves of the rows, and 60% was needed.": "stable",
    "Selected in 2 of 20 halves of the rows, but 60% was needed.": "unstable",
    "A reason from a third-party selector.": "unknown",
}


def test_legacy_reasons_get_their_codes():
    report = pd.DataFrame({"reason": [*LEGACY_REASONS] * 2, "rank": 1})
    report.index *= 3  # The report on a wide Vector is indexed by slot.
    add_reason_codes(report)
    assert list(report.columns) == ["reason", "reasonCode", "rank"]
    assert report.reasonCode.tolist() == [*LEGACY_REASONS.values()] * 2


def test_docs_list_every_reason_code():
    text = (Path(__file__).parents[2] / "docs/pipelines.md").read_text(encoding="utf-8")
    table = text.partition("| `reasonCode` |")[2].partition("\n\n")[0]
    assert re.findall(r"^\| `(\w+)`", table, re.MULTILINE) == list(get_args(ReasonCode.__value__))
