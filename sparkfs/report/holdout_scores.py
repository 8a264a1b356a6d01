"""The scores of two models on the same held-out rows, and their difference's confidence interval.

The independent units of the test rows (rows, groups, or sets of duplicates) are hashed into
jackknife groups. Both models are scored without each group in turn, so the variation that they
have in common cancels, and any metric is supported.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from sparkfs._core.arrays import Floats

CONFIDENCE_LEVEL = 0.95
JACKKNIFE_GROUP_COUNT = 50


class HoldoutScoringError(Exception):
    """The scores cannot be computed. The page displays the message."""


class SubsetScores(NamedTuple):
    """The scores of the model that was fitted on one set of candidates. NaN means undefined."""

    overall: float
    jackknife: Floats
    """Shape (jackknife groups,): the score without each group."""

    by_period: Floats


def compute_margin_of_error(left: SubsetScores, right: SubsetScores, unit_count: int) -> float:
    """Return the half-width of the difference's confidence interval, or infinity if unknown.

    ``unit_count`` is the number of independent units, for a binary label in the minority class.
    """
    if (sample_size := min(unit_count, len(left.jackknife))) < 2:
        return np.inf
    # A group without which a score is undefined counts as no change, as an empty one does.
    differences = left.jackknife - right.jackknife
    differences = np.nan_to_num(differences, nan=left.overall - right.overall)
    deviations = differences - differences.mean()
    variance = deviations @ deviations * (sample_size - 1) / sample_size
    return float(special.stdtrit(sample_size - 1, (1 + CONFIDENCE_LEVEL) / 2) * np.sqrt(variance))


@dataclass(frozen=True)
class HeldOutScores:
    """The scores with all candidates and with the selected features."""

    metric: str
    """The evaluator's metricName, or for the reference GBT ``"areaUnderROC"`` or ``"r2"``."""

    candidate_score: float
    selected_score: float
    margin: float
    """The margin of error of `difference`, at `CONFIDENCE_LEVEL`."""

    train_row_count: int
    test_row_count: int
    class_count: int = 0
    """The number of classes over which the reference GBT's AUC is averaged, or 0."""

    stages: tuple[Any, Any] = (None, None)
    """The estimator, or None for built-in trees, and the evaluator, or None for the reference's."""

    engine: str = "referenceGBT"
    """A fast scorer, ``"spark"`` for real fits, or ``"referenceGBT"``."""

    fallback_reason: str = ""
    """Why the reference GBT was scored instead of a selector's estimator."""

    omitted_names: list[str] = field(default_factory=list)
    """The candidates that `candidate_score` excludes."""

    sign: int = 1
    """1 if a larger score is better, else -1."""

    period_scores: list[tuple[float, float]] = field(default_factory=list)
    """For each period of the test rows: the candidates' score and the selected features' score."""

    @staticmethod
    def from_subsets(
        metric: str,
        candidates: SubsetScores,
        selected: SubsetScores,
        unit_count: int,
        row_counts: tuple[int, int],
    ) -> HeldOutScores:
        """Compare two models. ``row_counts`` are those of the training and test rows."""
        if np.isnan(candidates.overall + selected.overall):
            raise HoldoutScoringError(f"The metric {metric} is undefined on the test rows.")
        margin = compute_margin_of_error(candidates, selected, unit_count)
        pairs = zip(candidates.by_period.tolist(), selected.by_period.tolist(), strict=True)
        scores = float(candidates.overall), float(selected.overall), margin
        return HeldOutScores(metric, *scores, *row_counts, period_scores=list(pairs))

    @property
    def difference(self) -> float:
        return self.selected_score - self.candidate_score
