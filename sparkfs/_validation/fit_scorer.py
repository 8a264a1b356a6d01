"""The base class of scorers that pay for each fit, and a cache that repeats none of their fits."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sparkfs._core.arrays import Floats
from sparkfs._validation.paired_test import compute_pseudo_values
from sparkfs._validation.scorer import Moves, Subset, to_bitmask


class Fit(NamedTuple):
    subset: Subset
    fold_id: int


class FitScorer(ABC):
    """A `Scorer` that fits one model per subset and fold, and shares no work between them."""

    fold_count: int

    @abstractmethod
    def score_fits(self, fits: Sequence[Fit], has_jackknife: bool) -> Floats:
        """Return a row per fit: its held-out score, then those without each jackknife group."""

    def score(self, steps: Sequence[Moves], is_per_group: bool = False) -> Floats:
        """A group's score is its jackknife pseudo-value."""
        subsets = [subset for moves in steps for subset in moves.subsets]
        scores = self.score_fits(self.list_fits(subsets), is_per_group)
        scores = scores.reshape(len(subsets), self.fold_count, -1)
        if not is_per_group:
            return scores[..., 0]
        return np.array([compute_pseudo_values(s[:, 0], s[:, 1:]) for s in scores])

    def score_jackknife(self, subset: Subset) -> Floats:
        return self.score_fits(self.list_fits([subset]), has_jackknife=True)[:, 1:]

    def list_fits(self, subsets: Sequence[Subset]) -> list[Fit]:
        return [Fit(subset, fold_id) for subset in subsets for fold_id in range(self.fold_count)]


@dataclass
class CachedFitScorer(FitScorer):
    """Scores the first ``fold_count`` folds. A copy with another count shares the cache."""

    scorer: FitScorer
    fold_count: int
    free_fit_count: int = 0
    """The number of fits that take about as long as one, on idle cores or in a job's overhead."""

    scores_by_fit: dict[tuple[int, int], Floats] = field(default_factory=dict)

    def score_fits(self, fits: Sequence[Fit], has_jackknife: bool) -> Floats:
        if uncached_fits := self._find_uncached(fits):
            # The same subsets' other folds may be needed next.
            other_fits = self.scorer.list_fits([fit.subset for fit in uncached_fits])
            fit_count = max(len(uncached_fits), self.free_fit_count)
            self._run_fits(self._find_uncached(uncached_fits + other_fits)[:fit_count])
        scores = np.array([self.scores_by_fit[_get_key(fit)] for fit in fits])
        return scores if has_jackknife else scores[:, :1]

    def prefetch(self, subsets: Sequence[Subset]) -> None:
        """Fit ``subsets`` on all folds if that is free, which saves later calls to ``scorer``."""
        if len(fits := self._find_uncached(self.scorer.list_fits(subsets))) <= self.free_fit_count:
            self._run_fits(fits)

    def _find_uncached(self, fits: Sequence[Fit]) -> list[Fit]:
        return [fit for fit in dict.fromkeys(fits) if _get_key(fit) not in self.scores_by_fit]

    def _run_fits(self, fits: list[Fit]) -> None:
        if fits:
            scores = self.scorer.score_fits(fits, has_jackknife=True)
            self.scores_by_fit.update(zip(map(_get_key, fits), scores, strict=True))


def _get_key(fit: Fit) -> tuple[int, int]:
    return to_bitmask(fit.subset), fit.fold_id
