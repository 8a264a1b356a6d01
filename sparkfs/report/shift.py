"""Compares each candidate's test rows with its training rows, as ``computeDrift`` does."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from sparkfs._data.value_counts import LabelSummary
from sparkfs.quality.drift import DriftReference
from sparkfs.report.pipeline_summary import list_unusable_candidates
from sparkfs.report.replay import CandidateFrame


def compare_splits(
    splits: Mapping[str, CandidateFrame], decisions: pd.DataFrame, test_label: LabelSummary
) -> pd.DataFrame | None:
    """Return the columns of ``computeDrift`` by candidate, or None if there are no test rows.

    Identifiers and dates that a stage rejected are omitted, because they always differ.
    """
    train, test = splits["Training"], splits["Test"]
    if not (train.widths and test_label.row_count):
        return None
    names = decisions.index.drop(list_unusable_candidates(decisions))
    weight_column = train.roles.get("weight")
    offsets = np.cumsum(list(train.widths.values()))[:-1]
    slot_names = np.split(np.array(train.feature_names, dtype=object), offsets)
    whole_columns, tables = [], []
    for column, features in zip(train.widths, slot_names, strict=True):
        if (features != column).any():  # The slots of a featuresCol are separate candidates.
            reference = DriftReference.from_frame(train.named_frame, [column], weight_column)
            table = replace(reference, is_vector_input=True).compute_drift(test.named_frame)
            tables.append(table.assign(feature=features))
        elif column in names:
            whole_columns.append(column)
    if whole_columns:
        reference = DriftReference.from_frame(train.named_frame, whole_columns, weight_column)
        tables.append(reference.compute_drift(test.named_frame))
    if not tables:
        return None
    shifts = pd.concat(tables).set_index("feature")
    return shifts[shifts.index.isin(names)]
