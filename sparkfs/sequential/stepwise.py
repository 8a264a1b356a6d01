"""Stepwise search over subsets of candidates, independent of the scorer.

Implements ranked, forward and backward selection, and the floating variants of the last two (Pudil,
Novovičová and Kittler 1994).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sparkfs._core.arrays import TIE_TOLERANCE, Floats, argsort_descending
from sparkfs._validation.scorer import Moves, Subset, to_bitmask
from sparkfs.sequential.racing import EliminationRecord, Race
from sparkfs.sequential.search import GainTest, Step, StoppingCriterion, SubsetSearch
from sparkfs.sequential.skipping import MoveSkipper

LOOKAHEAD_COUNT = 3
"""The steps explored past the automatically selected one, since columns may help only jointly."""


class Trial(NamedTuple):
    step_index: int
    score: float
    has_alternatives: bool
    """Whether other moves were scored at the same step. If not, only the base was compared."""

    elimination: EliminationRecord | None = None
    """Set if racing eliminated the move, in which case ``score`` comes from a sample."""


@dataclass
class StepwiseSearch(SubsetSearch):
    race: Race | None = None
    """If None, every move is scored on all rows."""

    skipper: MoveSkipper | None = None
    """Only for a forward search that is not floating. If None, every step tries every move."""

    can_skip_empty_subset: bool = False
    """Whether to leave the empty subset unscored where only the report would use its score."""

    trials: dict[int, list[Trial]] = field(default_factory=dict, init=False)
    """For each candidate, one `Trial` per scored addition or removal."""

    gain_tests: list[GainTest] = field(default_factory=list, init=False)
    """The tests of the last `_select_default_step` call, in ascending order of subset size."""

    _scores_by_bitmask: dict[int, Floats] = field(default_factory=dict, init=False)
    _best_step_by_size: dict[int, Step] = field(default_factory=dict, init=False)
    _selected_step: Step | None = field(default=None, init=False)
    _reported_moves: set[Moves] = field(default_factory=set, init=False)

    def run_stepwise(
        self, is_forward: bool, is_floating: bool, criterion: StoppingCriterion
    ) -> int:
        """Apply the best addition (if ``is_forward``) or removal until ``criterion`` is met.

        ``is_floating`` backtracks after each step. Return the selected index in ``steps``.
        """
        initial_subset = (
            self.required_indices if is_forward else frozenset(range(self.candidate_count))
        )
        if (
            self.can_skip_empty_subset
            and not initial_subset
            and criterion.subset_size
            and criterion.min_gain is None
        ):
            self._scores_by_bitmask[0] = np.full(self.paired_test.folds.fold_count, np.nan)
        first_moves = self._list_moves(initial_subset, is_forward)
        if self.race and first_moves.candidate_ids and len(initial_subset) != criterion.subset_size:
            # Score the initial subset in the same passes as the first race's remaining moves.
            racing_steps = self.race.run(
                first_moves, self._count_lookahead_steps(initial_subset, is_forward, criterion)
            )
            self._cache_scores(
                [
                    Moves(initial_subset),
                    *(racing_step.remaining_moves for racing_step in racing_steps),
                ]
            )
        self._record_start(initial_subset)
        while True:
            is_finished = not self._run_next_step(is_forward, is_floating, criterion)
            invalid_index = self.skipper.find_invalid_step(is_finished) if self.skipper else None
            if invalid_index is not None:
                self._rewind(invalid_index)
            elif is_finished:
                return self.steps.index(self._select_step(criterion))

    def run_ranked(self, is_descending: bool, criterion: StoppingCriterion) -> int:
        """Score each candidate alone, add the first by rank, then try each other once in order."""
        self._record_start(self.required_indices)
        single_steps = self._evaluate_moves(
            self._list_moves(self.required_indices, is_addition=True)
        )
        signed_scores = self.sign * np.array([step.score for step in single_steps])
        for index in argsort_descending(signed_scores if is_descending else -signed_scores):
            previous_step = self.steps[-1]
            if len(previous_step.subset) == criterion.subset_size or np.isnan(signed_scores[index]):
                break
            (step,) = self._evaluate_moves(
                Moves(previous_step.subset, single_steps[index].moved_indices)
            )
            if len(self.steps) == 1 or self._is_better(
                step, previous_step, criterion.min_gain or 0.0
            ):
                self._accept_step(step)
        return len(self.steps) - 1

    @property
    def resume_step(self) -> Step | None:
        """The currently selected step, which excludes lookahead steps, or else the last step."""
        return self._selected_step or super().resume_step

    def rank_candidates(self, selected_index: int) -> list[int]:
        """Rank early additions and late removals first, and the rest by their last trial."""
        selected_subset = self.steps[selected_index].subset
        last_step_indices = {
            c: index for index, step in enumerate(self.steps) for c in step.moved_indices
        }

        def get_sort_key(candidate: int) -> tuple[float, ...]:
            if candidate in self.required_indices:
                return (0,)
            is_included = candidate in self.steps[-1].subset
            if candidate in last_step_indices:
                return (
                    (2, last_step_indices[candidate])
                    if is_included
                    else (3, -last_step_indices[candidate])
                )
            if not self.trials.get(candidate):
                return (1 if is_included else 5,)
            _, score, _, elimination = max(
                self.trials[candidate], key=lambda trial: (trial.has_alternatives, trial.step_index)
            )
            signed_score = self.sign * score
            row_count = elimination.row_count if elimination else np.inf
            if is_included:  # An earlier elimination or a worse removal score ranks higher.
                return (1, row_count, np.nan_to_num(signed_score, nan=-np.inf))
            return (4, -row_count, np.nan_to_num(-signed_score, nan=np.inf))

        return sorted(
            range(self.candidate_count), key=lambda c: (c not in selected_subset, get_sort_key(c))
        )

    def _run_next_step(
        self, is_forward: bool, is_floating: bool, criterion: StoppingCriterion
    ) -> bool:
        """Accept the best move. Return False instead if the search is finished."""
        base_step = self.steps[-1]
        moves = self._list_moves(base_step.subset, is_forward)
        if self._is_finished(is_forward, criterion) or not moves.candidate_ids:
            return False
        step = self._find_best_move(
            self.skipper.select_moves(moves) if self.skipper else moves,
            self._count_lookahead_steps(base_step.subset, is_forward, criterion),
        )
        if step and criterion.is_automatic:
            step = self._prefer_relevant_move(step, moves)
        min_gain = criterion.min_gain
        if step is None or not (min_gain is None or self._is_better(step, base_step, min_gain)):
            return False
        self._accept_step(step)
        if is_floating:
            self._run_floating_steps(is_forward)
        return True

    def _rewind(self, step_index: int) -> None:
        """Undo the additions after ``steps[step_index]``. Their scores stay cached."""
        del self.steps[step_index + 1 :]
        self._best_step_by_size = {len(step.subset): step for step in self.steps}
        for trials in self.trials.values():
            trials[:] = (trial for trial in trials if trial.step_index <= step_index)

    def _record_start(self, subset: Subset) -> None:
        self._cache_scores([Moves(subset)])
        self._record_step(Step((), subset, self._scores_by_bitmask[to_bitmask(subset)]))

    def _accept_step(self, step: Step) -> None:
        self._record_step(step)
        if (move := Moves(step.subset, step.moved_indices)) not in self._reported_moves:
            self._reported_moves.add(move)  # `_rewind` repeats steps.
            self.on_step(step)

    def _record_step(self, step: Step) -> None:
        self.steps.append(step)
        size = len(step.subset)
        self._best_step_by_size[size] = self._get_best_step(
            [self._best_step_by_size.get(size, step), step]
        )

    def _run_floating_steps(self, is_forward: bool) -> None:
        """Undo earlier steps while that improves on the best known subset of the resulting size."""
        last_moved_indices = self.steps[-1].moved_indices
        while step := self._find_best_move(
            self._list_moves(self.steps[-1].subset, not is_forward, last_moved_indices)
        ):
            if not self._is_better(step, self._best_step_by_size[len(step.subset)]):
                return
            self._accept_step(step)

    def _is_finished(self, is_forward: bool, criterion: StoppingCriterion) -> bool:
        size = len(self.steps[-1].subset)
        if not criterion.is_automatic:
            return size == criterion.subset_size
        size_difference = size - len(self._select_step(criterion).subset)
        return (size_difference if is_forward else -size_difference) >= LOOKAHEAD_COUNT

    def _count_lookahead_steps(
        self, base: Subset, is_forward: bool, criterion: StoppingCriterion
    ) -> int:
        """Return the maximum number of later steps to race together with the next one."""
        lookahead_count = (
            self.candidate_count
            if criterion.subset_size is None
            else abs(criterion.subset_size - len(base)) - 1
        )
        if criterion.min_gain is None and (is_forward or criterion.subset_size is not None):
            return lookahead_count  # `_test_gain` accepts nearly every addition that wins a race.
        # The search may stop at any step. This bound limits wasted work to about half.
        return min(lookahead_count, len(self.steps))

    def _select_step(self, criterion: StoppingCriterion) -> Step:
        last_step = self.steps[-1]
        if criterion.is_automatic:
            self._selected_step = self._select_default_step()
            return self._selected_step
        return (
            self._best_step_by_size[len(last_step.subset)]
            if len(last_step.subset) == criterion.subset_size
            else last_step
        )

    def _select_default_step(self) -> Step:
        """Accept the best subset of each larger size if `_test_gain` accepts its gain."""
        selected_step, *larger_steps = (step for _, step in sorted(self._best_step_by_size.items()))
        self.gain_tests = []
        for larger_step in larger_steps:
            if len(larger_step.subset) - len(selected_step.subset) > LOOKAHEAD_COUNT:
                break
            if np.isnan(selected_step.score):
                selected_step = larger_step
            elif not np.isnan(larger_step.score):
                self.gain_tests.append(self._test_gain(selected_step, larger_step))
                selected_step = larger_step if self.gain_tests[-1].is_accepted else selected_step
        return selected_step

    def _list_moves(
        self, base: Subset, is_addition: bool, excluded_indices: Sequence[int] = ()
    ) -> Moves:
        indices = frozenset(range(self.candidate_count)) - base if is_addition else base
        return Moves(base, sorted(indices.difference(self.required_indices, excluded_indices)))

    def _find_best_move(self, moves: Moves, lookahead_count: int = 0) -> Step | None:
        """Return the best of ``moves``, or None if none has a score, and record their trials."""
        remaining_moves, eliminations = self._race_moves(moves, lookahead_count)
        for candidate, elimination in eliminations.items():
            self._record_trial(
                candidate, Trial(len(self.steps), elimination.score, True, elimination)
            )
        return self._get_best_move(self._evaluate_moves(remaining_moves, len(eliminations)))

    def _race_moves(
        self, moves: Moves, lookahead_count: int = 0
    ) -> tuple[Moves, dict[int, EliminationRecord]]:
        """Return the moves to score on all rows, and the records of the others."""
        if not self.race or not moves.candidate_ids:
            return moves, {}
        racing_steps = self.race.run(moves, lookahead_count)
        self._cache_scores([racing_step.remaining_moves for racing_step in racing_steps])
        remaining_moves = racing_steps[0].remaining_moves
        # If every remaining move scores NaN on all rows, also score the eliminated moves.
        if self._get_best_move(self._build_steps(remaining_moves)) is None:
            return moves, {}
        return remaining_moves, racing_steps[0].eliminations

    def _get_best_move(self, steps: list[Step]) -> Step | None:
        steps = [step for step in steps if not np.isnan(step.score)]
        if not steps:
            return None
        # On a tie, the higher index is removed.
        return self._get_best_step(steps if steps[0].is_addition else steps[::-1])

    def _prefer_relevant_move(self, best_step: Step, moves: Moves) -> Step:
        """Replace ``best_step`` so that relevant candidates are added first and removed last."""
        base_step = self.steps[-1]
        if np.isnan(base_step.score):
            return best_step
        if best_step.is_addition:
            gain_test = self._test_gain(base_step, best_step)
            if not gain_test.is_accepted and self._can_exceed_min_gain(
                best_step, gain_test.comparison, 1
            ):
                return self._find_best_by_relevance(moves, is_relevant=True) or best_step
        elif self._is_premature_removal(best_step):
            noise_step = self._find_best_by_relevance(moves, is_relevant=False)
            if noise_step and not self._test_gain(noise_step, base_step).is_accepted:
                return noise_step
        return best_step

    def _find_best_by_relevance(self, moves: Moves, is_relevant: bool) -> Step | None:
        indices = [c for c in moves.candidate_ids if (c in self._relevant_indices) == is_relevant]
        remaining_moves, _ = self._race_moves(Moves(moves.base, indices))
        return self._get_best_move(self._build_steps(remaining_moves))

    def _evaluate_moves(self, moves: Moves, eliminated_count: int = 0) -> list[Step]:
        """Score ``moves`` on all rows. Racing eliminated ``eliminated_count`` others."""
        steps = self._build_steps(moves)
        for candidate, step in zip(moves.candidate_ids, steps, strict=True):
            self._record_trial(
                candidate, Trial(len(self.steps), step.score, len(steps) + eliminated_count > 1)
            )
        is_first_addition = len(self.steps) == 1 and moves.base == self.required_indices
        if is_first_addition and len(steps) > 1 and not eliminated_count:
            scores = [step.score for step in steps]
            if np.allclose(scores, scores[0], rtol=TIE_TOLERANCE, atol=0):
                self.on_tie()
        return steps

    def _record_trial(self, candidate: int, trial: Trial) -> None:
        self.trials.setdefault(candidate, []).append(trial)

    def _build_steps(self, moves: Moves) -> list[Step]:
        self._cache_scores([moves] if moves.candidate_ids else [])
        base, bitmask, cache = moves.base, to_bitmask(moves.base), self._scores_by_bitmask
        return [Step((c,), base ^ {c}, cache[bitmask ^ (1 << c)]) for c in moves.candidate_ids]

    def _cache_scores(self, step_moves: list[Moves]) -> None:
        """Score, in one call, the subsets of ``step_moves`` that are not cached."""
        cache, uncached_moves, bitmasks = self._scores_by_bitmask, [], []
        for base, indices in step_moves:
            bitmask = to_bitmask(base)
            new_indices = [c for c in indices if bitmask ^ (1 << c) not in cache]
            if new_indices or (not indices and bitmask not in cache):
                uncached_moves.append(Moves(base, new_indices))
                bitmasks += [bitmask ^ (1 << c) for c in new_indices] or [bitmask]
        if uncached_moves:
            cache.update(zip(bitmasks, self.scorer.score(uncached_moves), strict=True))
