"""Recursive feature elimination (Guyon et al. 2002).

Each step fits the subset, ranks it with a `Ranker`, and removes the least important candidates.
"""

from dataclasses import dataclass, field

import numpy as np

from sparkfs._validation.scorer import Moves, Subset
from sparkfs.sequential.rankers import ImportanceResult, Ranker
from sparkfs.sequential.search import Step, StoppingCriterion, SubsetSearch

MAX_SHUFFLED_CANDIDATES = 50
"""Above this subset size, model importances replace shuffling if the scorer provides them."""


def compute_next_size(size: int, required_count: int, min_size: int, drop_fraction: float) -> int:
    """Return the size after removing ``drop_fraction`` of the optional candidates, at least 1."""
    # Round first, or 0.29 * 100 would truncate to 28.
    removal_count = int(round(drop_fraction * (size - required_count), 9))
    return max(size - max(removal_count, 1), min_size)


@dataclass
class RecursiveElimination(SubsetSearch):
    drop_fraction: float
    ranker: Ranker

    importances: dict[Subset, ImportanceResult] = field(default_factory=dict, init=False)

    def run(self, criterion: StoppingCriterion) -> int:
        """Remove ``drop_fraction`` of the optional candidates per step until ``criterion`` is met.

        Return the selected index in ``steps``. An automatic ``criterion`` runs every step first.
        """
        min_size = criterion.subset_size or len(self.required_indices)
        self._start(min_size)
        initial_importances = self.importances[self.steps[0].subset]
        if (
            len(initial_importances.removal_order) > 1
            and self.candidate_count > min_size
            and not any(initial_importances.losses.values())
        ):
            self.on_tie()
        while len(self.steps[-1].subset) > min_size:
            step = self._compute_next_step(min_size)
            if criterion.is_automatic:
                step = self._defer_relevant_removal(step, min_size)
            if criterion.min_gain is not None and not self._is_better(
                step, self.steps[-1], criterion.min_gain
            ):
                break
            self.steps.append(step)
            self.on_step(step)
        return self._select_default_step() if criterion.is_automatic else len(self.steps) - 1

    def rank_candidates(self, selected_index: int) -> list[int]:
        drop_indices = [candidate for step in self.steps for candidate in step.moved_indices]
        last_importances = self.importances[self.steps[-1].subset]
        required_indices = sorted(
            self.required_indices,
            key=lambda candidate: (-last_importances.losses[candidate], candidate),
        )
        return [*required_indices, *last_importances.removal_order[::-1], *drop_indices[::-1]]

    def _start(self, min_size: int) -> Step:
        all_indices = frozenset(range(self.candidate_count))
        self.steps.append(self._remove_candidates(all_indices, [], min_size))
        return self.steps[0]

    def _compute_next_step(self, min_size: int, excluded_indices: Subset = frozenset()) -> Step:
        """Remove the least important candidates that are not in ``excluded_indices``."""
        previous_step = self.steps[-1]
        subset, importances = previous_step.subset, self.importances[previous_step.subset]
        removal_count = len(subset) - compute_next_size(
            len(subset), len(self.required_indices), min_size, self.drop_fraction
        )
        order = [
            candidate
            for candidate in importances.removal_order
            if candidate not in excluded_indices
        ]
        drop_indices, alt_indices = self.ranker.select_removals(
            subset, importances._replace(removal_order=order), removal_count
        )
        step = self._remove_candidates(subset, drop_indices, min_size)
        max_loss = sum(max(importances.losses[candidate], 0.0) for candidate in alt_indices)
        if alt_indices and self._is_better(previous_step, step, max_loss):
            return self._get_best_step(
                [step, self._remove_candidates(subset, alt_indices, min_size)]
            )
        return step

    def _defer_relevant_removal(self, step: Step, min_size: int) -> Step:
        """Replace a step that would remove relevant candidates before irrelevant ones."""
        previous_step = self.steps[-1]
        if self._is_premature_removal(step):
            noise_step = self._compute_next_step(min_size, excluded_indices=self._relevant_indices)
            if not (
                self._is_better(previous_step, noise_step)
                and self._is_worse(noise_step, previous_step)
            ):
                return noise_step
        return step

    def _remove_candidates(self, base: Subset, drop_indices: list[int], min_size: int) -> Step:
        subset = base.difference(drop_indices)
        if subset:
            # The last steps determine the selection, so they never use model importances.
            is_large = len(subset) > max(MAX_SHUFFLED_CANDIDATES, 2 * min_size)
            importances = self.ranker.compute_importances(subset, self.required_indices, is_large)
        else:
            importances = ImportanceResult(self.scorer.score([Moves(subset)])[0], {}, None, [], {})
        self.importances[subset] = importances
        return Step(tuple(drop_indices), subset, importances.fold_scores)

    def _select_default_step(self) -> int:
        """Return the index of the last step not worse than the best step or any step between."""
        best_index = self.steps.index(self._get_best_step(self.steps[::-1]))
        for step_index in range(len(self.steps) - 1, 0, -1):
            step = self.steps[step_index]
            # A step before the best one can be preferred only for its relevant candidates.
            larger_steps = [
                larger_step
                for index, larger_step in enumerate(self.steps[:step_index])
                if index >= best_index or larger_step.subset - step.subset <= self._relevant_indices
            ]
            if not any(self._is_worse(step, larger_step) for larger_step in larger_steps[::-1]):
                return step_index
        return 0

    def _is_worse(self, smaller_step: Step, larger_step: Step) -> bool:
        if np.isnan(smaller_step.score + larger_step.score):
            return self._is_better(larger_step, smaller_step)
        return self._test_gain(smaller_step, larger_step, is_joint=True).is_accepted
