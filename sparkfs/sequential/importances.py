"""The ``importance`` and ``importanceError`` columns of a search's report."""

from typing import cast

import numpy as np
import pandas as pd

from sparkfs._validation.scorer import ShufflingScorer
from sparkfs.sequential.rfe import RecursiveElimination
from sparkfs.sequential.search import SubsetSearch

IMPORTANCE_COLUMNS = ["importance", "importanceError"]


def compute_importances(search: SubsetSearch, selected_index: int) -> pd.DataFrame:
    """Return each candidate's mean loss over the folds, and the standard error of that mean.

    A loss is from the last ranking of the candidate up to the step at ``selected_index``, and is
    NaN if that ranking is not in the metric's units. The selected subset is then shuffled instead.
    """
    losses = np.full((search.candidate_count, search.steps[0].fold_scores.size), np.nan)
    if isinstance(search, RecursiveElimination):
        for step in search.steps[: selected_index + 1]:
            scores = search.importances[step.subset].removal_scores
            if scores is None and step.subset and step is search.steps[selected_index]:
                scores = cast(ShufflingScorer, search.scorer).score_shuffled(step.subset)
            with np.errstate(invalid="ignore"):  # The difference of infinite scores is NaN.
                losses[sorted(step.subset)] = (
                    np.nan if scores is None else search.sign * (scores[0] - scores[1:])
                )
    # Adding 0.0 turns -0.0 into 0.0.
    frame = pd.DataFrame(np.where(np.isfinite(losses), losses + 0.0, np.nan))
    columns = frame.mean(axis=1, skipna=False), frame.sem(axis=1, skipna=False)
    return pd.concat(columns, axis=1, keys=IMPORTANCE_COLUMNS)
