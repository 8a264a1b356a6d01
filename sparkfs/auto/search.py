"""Recursive elimination that selects the smallest subset within a tolerance of the best score."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.stats import sem

from sparkfs._core.arrays import argsort_descending
from sparkfs._models.tree.scorer import TreeScorer
from sparkfs._validation.scorer import Moves, Subset
from sparkfs.sequential.rfe import RecursiveElimination
from sparkfs.sequential.search import Step

MIN_REJECTED_Z_SCORE = 2.5
"""The standard errors by which all candidates must outscore every subset of the relevant ones."""

MAX_REFIT_SIZE, REFIT_COUNT = 14, 5
"""Up to this size, a step refits a fast tree model without each of this many candidates.

On the development tables, such refits raised the test score of the top 5 and 10 by 0.003.
"""


@dataclass
class ToleranceSearch(RecursiveElimination):
    """The steps do not depend on ``max_size``, so a shorter list is a prefix of a longer one."""

    relevant_indices: Subset
    """The candidates that Boruta selected, and the required ones."""

    max_loss_fraction: float
    """The score that may be lost, as a fraction of the best gain over a constant model."""

    max_size: int | None

    has_rejected_path: bool = field(default=False, init=False)
    """Whether the candidates outside `relevant_indices` were eliminated along with the others."""

    def run_to_tolerance(self) -> int:
        """Eliminate all optional candidates, and return the selected index in ``steps``."""
        first_step = self._start(min_size=0)
        removal_order = self.importances[first_step.subset].removal_order
        if rejected_indices := [i for i in removal_order if i not in self.relevant_indices]:
            self.steps.append(self._remove_candidates(first_step.subset, rejected_indices, 0))
        best_index = self._eliminate_remaining()
        if rejected_indices and self._needs_rejected(self.steps[best_index]):
            self.has_rejected_path, self.steps = True, [first_step]
            best_index = self._eliminate_remaining()

        best_step, last_step = self.steps[best_index], self.steps[-1]
        if not last_step.subset and not self._beats_constant(best_step):
            return len(self.steps) - 1
        selected_index = self._find_smallest_index(best_index)
        if self.max_size is None:
            return selected_index
        signal_count = max(len(self.relevant_indices), len(self.steps[selected_index].subset))
        return self._insert_size(min(self.max_size, signal_count))

    def _eliminate_remaining(self) -> int:
        """Continue to the required candidates. Return the best step's index from here on."""
        start_index, min_size = len(self.steps) - 1, len(self.required_indices)
        while len(self.steps[-1].subset) > min_size:
            self.steps.append(self._compute_next_step(min_size))
            self.on_step(self.steps[-1])
        return self.steps.index(self._get_best_step(self.steps[start_index:][::-1]))

    def _compute_next_step(self, min_size: int, excluded_indices: Subset = frozenset()) -> Step:
        """In a small subset, remove the least important candidate by the score of a refit."""
        subset = self.steps[-1].subset
        if len(subset) > MAX_REFIT_SIZE or not isinstance(self.scorer, TreeScorer):
            return super()._compute_next_step(min_size, excluded_indices)
        order = [i for i in self.importances[subset].removal_order if i not in excluded_indices]
        scores = self.scorer.score([Moves(subset, order[:REFIT_COUNT])]).mean(axis=1)
        best_index = argsort_descending(self.sign * scores)[0]
        return self._remove_candidates(subset, [order[best_index]], min_size)

    def _needs_rejected(self, best_step: Step) -> bool:
        """Check whether all candidates outscore ``best_step`` by more than tolerance and chance."""
        first_step = self.steps[0]
        if not self._is_better(first_step, best_step, self._compute_max_loss(first_step)):
            return False
        comparison = self._test_gain(best_step, first_step).comparison
        # The jackknife misses what varies between whole folds, as the gain of a trend does.
        fold_error = sem(first_step.fold_scores - best_step.fold_scores)
        return comparison.gain > MIN_REJECTED_Z_SCORE * max(comparison.standard_error, fold_error)

    def _beats_constant(self, step: Step) -> bool:
        empty_step = self.steps[-1]
        return bool(step.subset) and self._test_gain(empty_step, step, is_joint=True).is_significant

    def _find_smallest_index(self, best_index: int) -> int:
        """Return the last index before a step loses too much. A later recovery is only chance."""
        best_step = self.steps[best_index]
        max_loss = self._compute_max_loss(best_step)
        for index in range(best_index + 1, len(self.steps)):
            if self._is_better(best_step, self.steps[index], max_loss):
                return index - 1
        return len(self.steps) - 1

    def _insert_size(self, size: int) -> int:
        """Return the index of the step with ``size`` candidates. Split a step if there is none."""
        index, step = next((i, s) for i, s in enumerate(self.steps) if len(s.subset) <= size)
        if excess_count := size - len(step.subset):
            removals, base = step.moved_indices, self.steps[index - 1].subset
            self.steps[index : index + 1] = (
                self._remove_candidates(base, list(removals[:-excess_count]), size),
                replace(step, moved_indices=removals[-excess_count:]),
            )
        return index

    def _compute_max_loss(self, step: Step) -> float:
        gain = self.sign * (step.score - self._constant_score)
        return self.max_loss_fraction * float(np.fmax(gain, 0.0))

    @cached_property
    def _constant_score(self) -> float:
        if not self.required_indices:
            return self.steps[-1].score
        return float(self.scorer.score([Moves(frozenset())]).mean())
