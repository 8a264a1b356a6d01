"""Refines the result of any search by the candidates' costs: to fit a budget, then to cost less.

Moves are ranked by gain per cost. That order can miss one costly candidate that outscores many
cheap ones, so the search also starts from the best single candidate, and then tries exchanges.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from sparkfs._core.arrays import Floats, argsort_descending, is_greater
from sparkfs._validation.scorer import Moves, Subset
from sparkfs.sequential.rfe import compute_next_size
from sparkfs.sequential.search import Step, StoppingCriterion, SubsetSearch

MAX_ALTERNATIVES = 20
"""The number of unselected candidates that may replace selected ones. It bounds the fit count."""

_DROP_FRACTION = 0.2
"""The fraction of a subset over the budget that is removed before its losses are scored again."""


@dataclass(frozen=True)
class Costs:
    values: Floats
    """The cost of each candidate."""

    budget: float | None = None

    def compute_total(self, subset: Iterable[int]) -> float:
        return math.fsum(self.values[list(subset)])

    def is_affordable(self, subset: Iterable[int]) -> bool:
        return self.budget is None or not is_greater(self.compute_total(subset), self.budget)


@dataclass
class CostSearch:
    search: SubsetSearch
    """A finished search. It provides the scorer and the tests, and is not modified."""

    start_index: int
    """The index of the step that ``search`` selected."""

    costs: Costs
    criterion: StoppingCriterion
    """The maximum size, and the gain that justifies a candidate. If None, the default test."""

    eligible_indices: Subset
    """The candidates that may be added."""

    max_loss: float | None
    """The score that may be lost for a lower cost. If None, the default test decides."""

    steps: list[Step] = field(default_factory=list, init=False)
    """The selection of ``search``, then one step for each move. The last one is the result."""

    _step_by_subset: dict[Subset, Step] = field(default_factory=dict, init=False)

    def run(self) -> None:
        """Refine the selection of ``search``, and fill `steps`."""
        start_step = self.search.steps[self.start_index]
        self._step_by_subset = {s.subset: s for s in self.search.steps if not np.isnan(s.score)}
        self.steps = [Step((), start_step.subset, start_step.fold_scores)]
        if not self.costs.is_affordable(start_step.subset):
            self._maximize_score()
            self._remove_unjustified()
        if np.ptp(self.costs.values):
            self._reduce_cost()

    @cached_property
    def additions(self) -> dict[int, Step]:
        """The result with each eligible candidate added, whatever its cost."""
        return self._score_moves(self._subset, self.eligible_indices - self._subset)

    def _maximize_score(self) -> None:
        """Move to an affordable subset that no exchange improves."""
        for subset in self._iterate_removals(self._subset):
            self._move_to(subset)
        required_indices = self.search.required_indices
        single_subsets = [step.subset for step in self._single_steps.values()]
        start_subsets = [self._subset, required_indices, *self._take_best(single_subsets)]
        subsets = [self._fill_budget(subset) for subset in start_subsets]
        self._move_if_better(subsets)
        while self._move_if_better(list(self._iterate_exchanges())):
            pass

    def _iterate_exchanges(self) -> Iterator[Subset]:
        """Yield the subsets that result from forcing one candidate out, or one in."""
        base = self._subset
        for candidate in sorted(base - self.search.required_indices):
            yield self._fill_budget(base - {candidate}, excluded_indices={candidate})
        for candidate in sorted(self._pool - base):
            subset = base | {candidate}
            *_, subset = subset, *self._iterate_removals(subset, kept_indices={candidate})
            yield self._fill_budget(subset)

    def _fill_budget(self, subset: Subset, excluded_indices: Iterable[int] = ()) -> Subset:
        """Add the affordable candidate with the highest gain per cost, while one gains."""
        while True:
            base_step = self._get_step(subset)
            indices = self._pool.difference(subset, excluded_indices)
            steps = self._score_moves(subset, [c for c in indices if self._is_valid(subset | {c})])
            steps = {c: s for c, s in steps.items() if self.search._is_better(s, base_step)}
            if not steps:
                return subset
            subset |= {self._rank_moves(base_step, steps)[0]}

    def _iterate_removals(
        self, subset: Subset, kept_indices: Iterable[int] = ()
    ) -> Iterator[Subset]:
        """Remove the candidates with the lowest loss per cost, until ``subset`` is valid."""
        fixed_indices = self.search.required_indices.union(kept_indices)
        while not self._is_valid(subset):
            indices = subset - fixed_indices
            if is_over_budget := not self.costs.is_affordable(subset):
                indices = frozenset(c for c in indices if self.costs.values[c])
            steps = self._score_moves(subset, indices)
            order = self._rank_moves(self._get_step(subset), steps, is_over_budget)
            order.sort(key=self._pool.__contains__)  # The others are in no valid subset.
            removal_count = len(order) - compute_next_size(len(order), 0, 0, _DROP_FRACTION)
            for candidate in order[:removal_count]:
                if not self._is_valid(subset):
                    subset -= {candidate}
                    yield subset

    def _remove_unjustified(self) -> None:
        """Remove the least useful candidate while its gain is insufficient."""
        while steps := self._score_moves(self._subset, self._subset - self.search.required_indices):
            step = self.search._get_best_step([*steps.values()][::-1])
            if self._is_worse(step, self._get_step(self._subset), self.criterion.min_gain):
                return
            self._move_to(step.subset)

    def _reduce_cost(self) -> None:
        """From the costliest, drop each candidate or replace it by a cheaper one, if no worse."""
        reference_step, costs = self._get_step(self._subset), self.costs.values
        can_shrink = len(self._subset) != self.criterion.subset_size
        tried_indices = {*self.search.required_indices, *np.flatnonzero(costs == 0).tolist()}
        while indices := self._subset - tried_indices:
            tried_indices.add(candidate := max(indices, key=lambda c: (costs[c], c)))
            base = self._subset - {candidate}
            if can_shrink and not self._is_worse(
                self._get_step(base), reference_step, self.max_loss
            ):
                self._move_to(base)
                continue
            cheaper_indices = [c for c in self._pool - base if costs[c] < costs[candidate]]
            steps = self._score_moves(base, cheaper_indices)
            for subset in self._take_best([step.subset for step in steps.values()]):
                if not self._is_worse(self._get_step(subset), reference_step, self.max_loss):
                    self._move_to(subset)

    def _is_worse(self, step: Step, reference_step: Step, margin: float | None) -> bool:
        """Check if ``step`` loses more than ``margin``, or if that is None, by the default test."""
        is_lower = self.search._is_better(reference_step, step, margin or 0.0)
        if not is_lower or margin is not None or np.isnan(step.score):
            return is_lower
        return self.search._test_gain(step, reference_step).is_accepted

    def _is_valid(self, subset: Subset) -> bool:
        max_size = self.criterion.subset_size or len(subset)
        return len(subset) <= max_size and self.costs.is_affordable(subset)

    def _rank_moves(
        self, base_step: Step, steps: dict[int, Step], is_per_cost: bool = True
    ) -> list[int]:
        """Return the moved candidates by descending gain per cost, and then by descending gain."""
        indices = np.array(list(steps), dtype=np.int64)
        gains = self.search.sign * np.array([step.score for step in steps.values()])
        order = argsort_descending(gains)
        if is_per_cost:  # If the score of `base_step` is NaN, all ratios are, and `order` stays.
            gains -= self.search.sign * base_step.score
            with np.errstate(divide="ignore", invalid="ignore"):
                order = order[argsort_descending((gains / self.costs.values[indices])[order])]
        return indices[order].tolist()

    def _take_best(self, subsets: list[Subset]) -> list[Subset]:
        """Return a list of the best of ``subsets``, which is empty if they are."""
        steps = [self._get_step(subset) for subset in subsets]
        return [self.search._get_best_step(steps).subset] if steps else []

    def _move_if_better(self, subsets: list[Subset]) -> bool:
        for subset in self._take_best(subsets):
            if self.search._is_better(self._get_step(subset), self.steps[-1]):
                self._move_to(subset)
                return True
        return False

    def _move_to(self, subset: Subset) -> None:
        """Record a step for each removal and then for each addition that leads to ``subset``."""
        for candidate in [*sorted(self._subset - subset), *sorted(subset - self._subset)]:
            step = self._get_step(self._subset ^ {candidate})
            self.steps.append(Step((candidate,), step.subset, step.fold_scores))
            self.search.on_step(self.steps[-1])

    def _get_step(self, subset: Subset) -> Step:
        if subset not in self._step_by_subset:
            (fold_scores,) = self.search.scorer.score([Moves(subset)])
            self._step_by_subset[subset] = Step((), subset, fold_scores)
        return self._step_by_subset[subset]

    def _score_moves(self, base: Subset, indices: Iterable[int]) -> dict[int, Step]:
        """Return the step of each move by ascending candidate. New ones are scored in one call."""
        subsets = {candidate: base ^ {candidate} for candidate in sorted(indices)}
        moves = Moves(base, [c for c in subsets if subsets[c] not in self._step_by_subset])
        if moves.candidate_ids:
            for subset, scores in zip(
                moves.subsets, self.search.scorer.score([moves]), strict=True
            ):
                self._step_by_subset[subset] = Step((), subset, scores)
        return {candidate: self._step_by_subset[subset] for candidate, subset in subsets.items()}

    @property
    def _subset(self) -> Subset:
        return self.steps[-1].subset

    @cached_property
    def _single_steps(self) -> dict[int, Step]:
        """The step that adds each eligible candidate to the required ones, if that is valid."""
        base = self.search.required_indices
        indices = [c for c in self.eligible_indices - base if self._is_valid(base | {c})]
        return self._score_moves(base, indices)

    @cached_property
    def _pool(self) -> Subset:
        """The candidates of the initial selection, and the others with the best gain per cost."""
        order = self._rank_moves(self._get_step(self.search.required_indices), self._single_steps)
        start_subset = self.steps[0].subset
        alternatives = [c for c in order if c not in start_subset][:MAX_ALTERNATIVES]
        return start_subset.intersection(order).union(alternatives)
