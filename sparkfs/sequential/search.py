"""The base class of searches: the step history, and the tests that compare two subsets."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sparkfs._core.arrays import Floats, argsort_descending, is_greater
from sparkfs._validation.paired_test import Comparison, PairedTest, compute_pseudo_values
from sparkfs._validation.scorer import Scorer, Subset

MIN_GAIN_FRACTION = 0.01
"""The minimum gain per candidate, as a fraction of the total gain over the baseline or worst step.

On the quality benchmark, 0.0005 scores about 0.003 higher, but selects a third more columns.
"""

UPPER_BOUND_Z_SCORE = 1.0
"""A relevant candidate is accepted unless its gain is this many standard errors below the minimum.

On the development tables, a forward search for a forest scored 0.019 below all columns at 0.5, and
0.011 at 1 (with a fraction of 0.0005). At 2 it selected more noise.
"""


@dataclass(frozen=True, eq=False)
class Step:
    moved_indices: tuple[int, ...]
    """The candidates added or removed, least important first. Empty for the initial step."""

    subset: Subset
    fold_scores: Floats

    @property
    def is_addition(self) -> bool:
        return not self.subset.isdisjoint(self.moved_indices)

    @cached_property
    def score(self) -> float:
        return float(self.fold_scores.mean())


@dataclass(frozen=True)
class StoppingCriterion:
    """The limits of a search. If both are None, `SubsetSearch._test_gain` chooses the size."""

    subset_size: int | None = None
    min_gain: float | None = None

    @property
    def is_automatic(self) -> bool:
        return self.subset_size is None and self.min_gain is None


class GainTest(NamedTuple):
    """The result of testing the gain of ``larger_step`` over ``smaller_step``."""

    smaller_step: Step
    larger_step: Step
    comparison: Comparison
    is_significant: bool
    is_relevant: bool
    """Whether a nonsignificant gain may exceed the minimum, and comes from relevant candidates."""

    @property
    def is_accepted(self) -> bool:
        return self.is_significant or self.is_relevant

    @property
    def added_indices(self) -> Subset:
        return self.larger_step.subset - self.smaller_step.subset


@dataclass
class SubsetSearch(ABC):
    scorer: Scorer
    candidate_count: int
    required_indices: Subset
    sign: int
    """1 if a larger score is better, else -1."""

    paired_test: PairedTest
    tolerance: float = field(default=0.0, kw_only=True)
    """The relative score difference between two fits of one model. Smaller gains are ignored."""

    find_relevant_indices: Callable[[], Subset] = field(default=frozenset, kw_only=True)
    """Returns the candidates that pass Boruta's test. Called lazily, at most once."""

    score_baseline: Callable[[], float] = field(default=lambda: np.nan, kw_only=True)
    """Scores the required candidates alone, for a search that has not reached that subset."""

    on_step: Callable[[Step], None] = field(default=lambda step: None, kw_only=True)
    on_tie: Callable[[], None] = field(default=lambda: None, kw_only=True)

    steps: list[Step] = field(default_factory=list, init=False)
    _pseudo_value_cache: dict[Step, Floats] = field(default_factory=dict, init=False)

    @abstractmethod
    def rank_candidates(self, selected_index: int) -> list[int]:
        """Return all candidates, best first, starting with the subset at ``selected_index``."""

    @property
    def resume_step(self) -> Step | None:
        """The step from which to resume if the search is interrupted."""
        return self.steps[-1] if self.steps else None

    def _get_best_step(self, steps: list[Step]) -> Step:
        return steps[argsort_descending(self.sign * np.array([step.score for step in steps]))[0]]

    def _is_better(self, step: Step, base_step: Step, margin: float = 0.0) -> bool:
        if np.isnan(base_step.score):
            return not np.isnan(step.score)
        min_gain = self._get_min_gain(base_step, margin)
        return bool(is_greater(self.sign * step.score, self.sign * base_step.score + min_gain))

    def _get_min_gain(self, base_step: Step, margin: float) -> float:
        return margin if margin < 0 else max(margin, self.tolerance * abs(base_step.score))

    def _test_gain(self, smaller_step: Step, larger_step: Step, is_joint: bool = False) -> GainTest:
        """Accept a significant gain, or one from relevant candidates that may exceed the minimum.

        On small tables, the gain of most informative candidates is nonsignificant or even negative.
        ``is_joint`` means that the added candidates were chosen jointly, not one at a time.
        """
        added_indices = larger_step.subset - smaller_step.subset
        comparison = (
            self.paired_test.compare_best_subset if is_joint else self.paired_test.compare
        )(
            gains=self._compute_jackknife_gains(smaller_step, larger_step),
            added_count=len(added_indices),
            comparison_count=self.candidate_count - len(smaller_step.subset),
            is_base_empty=not smaller_step.subset,
        )
        comparison = replace(
            comparison, required_gain=self._get_min_gain(smaller_step, comparison.required_gain)
        )
        is_significant = self._is_better(larger_step, smaller_step, comparison.required_gain)
        is_relevant = (
            not is_significant
            and self._can_exceed_min_gain(larger_step, comparison, len(added_indices))
            and added_indices <= self._relevant_indices
        )
        return GainTest(smaller_step, larger_step, comparison, is_significant, is_relevant)

    def _can_exceed_min_gain(
        self, larger_step: Step, comparison: Comparison, added_count: int
    ) -> bool:
        scores = [step.score for step in self.steps]
        if all(step.subset != self.required_indices for step in self.steps):
            scores.append(self._baseline_score)
        gains = (self.sign * (larger_step.score - score) for score in scores)
        total_gain = max((gain for gain in gains if 0 < gain < np.inf), default=0.0)
        min_gain = self._get_min_gain(larger_step, added_count * MIN_GAIN_FRACTION * total_gain)
        upper_bound = comparison.gain + UPPER_BOUND_Z_SCORE * comparison.standard_error
        abs_score = abs(larger_step.score)  # The tie tolerance is relative to the score.
        return bool(is_greater(abs_score + upper_bound, abs_score + min_gain))

    def _is_premature_removal(self, step: Step) -> bool:
        """Check whether ``step`` removes a relevant candidate while irrelevant ones remain.

        Irrelevant candidates must be removed first, or no step would have only the relevant ones.
        """
        relevant_indices = self._relevant_indices
        return not (
            relevant_indices.isdisjoint(step.moved_indices)
            or step.subset <= relevant_indices | self.required_indices
        )

    @cached_property
    def _baseline_score(self) -> float:
        return self.score_baseline()

    @cached_property
    def _relevant_indices(self) -> Subset:
        return self.find_relevant_indices()

    def _compute_jackknife_gains(self, smaller_step: Step, larger_step: Step) -> Floats:
        return self._get_pseudo_values(larger_step) - self._get_pseudo_values(smaller_step)

    def _get_pseudo_values(self, step: Step) -> Floats:
        if step not in self._pseudo_value_cache:
            values = step.fold_scores
            if self.paired_test.folds.jackknife_group_count > 1:
                values = compute_pseudo_values(values, self.scorer.score_jackknife(step.subset))
            self._pseudo_value_cache[step] = self.sign * values
        return self._pseudo_value_cache[step]
