"""Boruta's hit counts and the two binomial tests on them.

Under the null hypothesis a column exceeds the shadow threshold in half of the rounds. Significantly
more hits confirm it, significantly fewer reject it, and both decisions are final (Kursa and
Rudnicki 2010). Holm's correction divides the level by the number of columns that are still
tentative (De and Baron 2012), so the last borderline column takes fewer rounds than with
Bonferroni's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import bdtr

from sparkfs._core.arrays import Bools, Floats, Ints, is_greater

REJECTED_CODE, TENTATIVE_CODE, CONFIRMED_CODE = -1, 0, 1


@dataclass
class BorutaTest:
    column_count: int
    max_rounds: int = 50
    """On nine fits of eight tables, 100 rounds with Bonferroni's correction selected the same."""
    alpha: float = 0.01
    correction: str = "holm"
    percentile: float = 100.0
    has_fixed_trials: bool = False
    """Test once, after the last round."""
    required_indices: Sequence[int] = ()
    """Columns that stay active even if they are rejected."""
    thresholds: list[float] = field(default_factory=list, init=False)
    importances: list[Floats] = field(default_factory=list, init=False)
    """One array per round, with NaN for the inactive columns."""

    def __post_init__(self) -> None:
        self.decisions = np.full(self.column_count, TENTATIVE_CODE)
        self.hit_counts = np.zeros(self.column_count, dtype=np.int64)
        self._corrected_alpha = self.alpha / (1 if self.correction == "none" else self.column_count)
        self._p_values = np.ones((2, self.column_count))
        self._significance_levels = np.full(2, self._corrected_alpha)

    @property
    def round_count(self) -> int:
        return len(self.thresholds)

    @property
    def active_indices(self) -> Ints:
        indices = np.union1d(np.flatnonzero(self.decisions != REJECTED_CODE), self.required_indices)
        return indices.astype(np.int64)

    @property
    def is_finished(self) -> bool:
        return self.round_count == self.max_rounds or TENTATIVE_CODE not in self.decisions

    @property
    def min_rounds(self) -> int:
        """The minimum number of rounds in which a single column can be decided."""
        return int(np.floor(-np.log2(self._corrected_alpha))) + 1

    def generate_batches(self) -> Iterator[range]:
        """Yield ranges of rounds that can run in parallel on the same active columns."""
        while not self.is_finished:
            # A batch is one Spark job. This size bounds the rounds spent on decided columns.
            size = max(4, self.round_count // 3) if self.round_count else self.min_rounds
            # An even size uses two cores fully.
            yield range(self.round_count, min(self.round_count + size + size % 2, self.max_rounds))

    def record_round(self, column_indices: Ints, importances: Floats) -> None:
        """Record the ``importances`` of one round: of ``column_indices``, then of the shadows."""
        column_importances, shadow_importances = np.split(importances, [len(column_indices)])
        threshold = max(float(np.percentile(shadow_importances, self.percentile)), 0.0)
        round_importances = np.full(self.column_count, np.nan)
        is_active = np.isin(column_indices, self.active_indices)
        round_importances[column_indices[is_active]] = column_importances[is_active]
        self.importances.append(round_importances)
        self.thresholds.append(threshold)
        self.hit_counts += is_greater(round_importances, threshold)
        if not self.has_fixed_trials or self.round_count == self.max_rounds:
            self._update_decisions()

    def compute_hit_bounds(self) -> tuple[int, int]:
        """Return the maximum hit count that rejects and the minimum that confirms, so far."""
        cdf = bdtr(np.arange(self.round_count + 1), self.round_count, 0.5)
        reject_count, confirm_count = (
            int(np.sum(cdf < level)) for level in self._significance_levels
        )
        return reject_count - 1, self.round_count + 1 - confirm_count

    def compute_median_importances(self) -> Floats:
        return np.nanmedian(self.importances, axis=0)

    def is_above_median_threshold(self) -> Bools:
        """Return whether each column's median importance exceeds the median shadow threshold."""
        return is_greater(self.compute_median_importances(), float(np.median(self.thresholds)))

    def resolve_tentative(self) -> Bools:
        """Return the mask of confirmed columns and of tentative ones above the median threshold."""
        is_accepted = (self.decisions == TENTATIVE_CODE) & self.is_above_median_threshold()
        return (self.decisions == CONFIRMED_CODE) | is_accepted

    def _update_decisions(self) -> None:
        is_tentative = self.decisions == TENTATIVE_CODE
        if self.correction == "fdr":
            # A decided column keeps the p-values that it was decided on.
            hit_counts, n = self.hit_counts[is_tentative], self.round_count
            self._p_values[:, is_tentative] = bdtr([hit_counts, n - hit_counts], n, 0.5)
            alphas = [_compute_fdr_threshold(p, self.alpha) for p in self._p_values]
            self._significance_levels = np.array(alphas)
        while True:
            if self.correction == "holm":
                self._significance_levels[:] = self.alpha / max(is_tentative.sum(), 1)
            reject_bound, confirm_bound = self.compute_hit_bounds()
            is_rejected = is_tentative & (self.hit_counts <= reject_bound)
            is_confirmed = is_tentative & (self.hit_counts >= confirm_bound)
            if not (is_rejected | is_confirmed).any():
                return
            self.decisions[is_rejected], self.decisions[is_confirmed] = (
                REJECTED_CODE,
                CONFIRMED_CODE,
            )
            is_tentative = self.decisions == TENTATIVE_CODE


def _compute_fdr_threshold(p_values: Floats, alpha: float) -> float:
    """Return the Benjamini-Hochberg significance level for the false discovery rate ``alpha``."""
    alphas = alpha * np.arange(1, len(p_values) + 1) / len(p_values)
    return float(alphas[np.sort(p_values) < alphas].max(initial=alphas[0]))
