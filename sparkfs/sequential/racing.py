"""Racing: moves that are significantly worse on a row sample are not scored on more rows.

The samples are nested, and each is `SAMPLE_GROWTH_FACTOR` times the previous one (Maron and Moore
1993). A step's moves are compared with its best move by a paired t-test over jackknife groups.

A scorer that pays for each fit also races over folds: on each sample and on all rows, a move is
fitted on the first fold, then on the first 2, 4 and so on, until it is eliminated.

For other scorers, a pass costs about the same for one step as for ten, so predicted later steps are
scored in the same call. A misprediction wastes work but changes no result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import special

from sparkfs._core.arrays import Bools, Floats, Ints, argsort_descending, is_greater
from sparkfs._validation.scorer import Moves, Scorer

MAX_EXACT_ROWS = 200_000
"""A table of up to this many rows is not sampled."""

FIRST_SAMPLE_SIZE = 100_000
"""Trees miss interactions on smaller samples: at 10,000 rows, a GBT's search chose other moves."""

SAMPLE_GROWTH_FACTOR = 4
MIN_EVENTS = 500
"""The minimum minority-class row count of a sample, which gives about 20 per jackknife group.

A candidate can be eliminated only on a sample with this many rows of its rare values.
"""

MIN_FOLD_EVENTS = 20
"""As `MIN_EVENTS`, for the held-out rows of the first folds, whose models train on all rows."""

FALSE_ELIMINATION_RATE = 0.01
"""The approximate probability that a sample eliminates the best move, if all moves nearly tie."""

_OVERFIT_T_FACTOR = 0.6
"""Fitting m slots of noise loses m / n, with an error of about 1.6 sqrt(m) / n: t = 0.6 sqrt(m).

That loss vanishes as n grows, so this term is added to the critical value of multi-slot candidates.
"""

_MIN_SPECULATION_PROBABILITY = 0.3
"""The minimum probability of reaching an uncached step for it to be run speculatively."""

_MAX_WASTED_MOVES = 3
"""The maximum expected number of moves that speculative steps score needlessly."""

_OVERHEAD_MOVE_COUNT = 4
"""Reading a sample is assumed to cost as much as scoring this many moves on it."""


def compute_sample_sizes(row_count: int, event_count: float) -> list[int]:
    """Return the sample sizes, or [] for an exact search. ``event_count`` covers all rows."""
    if not event_count > 0:
        return []
    sizes, size = [], max(FIRST_SAMPLE_SIZE, round(row_count * MIN_EVENTS / event_count))
    while size <= row_count / 2:
        sizes.append(size)
        size *= SAMPLE_GROWTH_FACTOR
    return sizes


def compute_fold_counts(fold_count: int, event_count: float) -> list[int]:
    """Return the fold counts below ``fold_count`` at which moves may be eliminated."""
    powers = (1 << exponent for exponent in range((fold_count - 1).bit_length()))
    return [n for n in powers if event_count * n / fold_count >= MIN_FOLD_EVENTS]


class RacingSample(NamedTuple):
    """One stage of a race: a row sample or the whole table, scored on some or all of its folds."""

    row_count: int
    """The number of held-out rows that are scored."""

    scorer: Scorer
    """Unless it is a `FitScorer`, its jackknife groups must be random rows: an AUC within one group
    or period cannot measure the effect of a column that is constant within it."""

    is_eliminable: Bools
    """For each candidate, whether the stage has enough of its rare values to eliminate it."""

    is_full_size: bool = False
    """Whether the fits are among those of the final scores, and so cost nothing extra."""


class EliminationRecord(NamedTuple):
    """The held-out row count at which a move was eliminated, its score and the best move's."""

    row_count: int
    score: float
    best_score: float


@dataclass
class RacingStep:
    moves: Moves
    best_candidate: int | None = None
    confidence: float = 1.0
    """The approximate probability that ``best_candidate`` is also the best on all rows."""

    next_sample_index: int = 0
    eliminations: dict[int, EliminationRecord] = field(default_factory=dict)

    @property
    def remaining_moves(self) -> Moves:
        return Moves(
            self.moves.base, [c for c in self.moves.candidate_ids if c not in self.eliminations]
        )

    @property
    def next_moves(self) -> Moves:
        """The moves of the next step, assuming that ``best_candidate`` is chosen."""
        assert self.best_candidate is not None
        base, indices = self.moves
        return Moves(
            base ^ {self.best_candidate}, tuple(c for c in indices if c != self.best_candidate)
        )


@dataclass
class Race:
    samples: Sequence[RacingSample]
    row_count: int
    """The number of rows on which the remaining moves are finally scored."""

    effect_counts: Ints
    """For each candidate, the number of effects that a model learns for it: slots, or levels."""

    sign: int
    """1 if a larger score is better, else -1."""

    has_shared_passes: bool = True
    """Whether the scorers can score several steps in one pass over the data."""

    prefetch_indices: set[int] = field(default_factory=set)
    """Filled by `run` with the candidates that are likely to be scored on more rows."""

    _returned_moves: set[Moves] = field(default_factory=set, init=False)
    _step_cache: dict[Moves, RacingStep] = field(default_factory=dict, init=False)

    def run(self, moves: Moves, lookahead_count: int) -> list[RacingStep]:
        """Return the finished step of ``moves``, then up to ``lookahead_count`` predicted steps."""
        moves = Moves(moves.base, tuple(moves.candidate_ids))
        lookahead_count = lookahead_count * self.has_shared_passes
        if not self._step_cache:
            self._collect_prefetch_indices(moves, lookahead_count)
        if moves in self._returned_moves:
            return [self._step_cache[moves]]
        while True:
            steps = self._predict_steps(moves, lookahead_count)
            active_steps = [step for step in steps if not self._is_finished(step)]
            if not active_steps:
                self._returned_moves.update(step.moves for step in steps)
                return steps
            sample_index = min(step.next_sample_index for step in active_steps)
            self._run_next_sample(
                [step for step in active_steps if step.next_sample_index == sample_index]
            )

    def _collect_prefetch_indices(self, moves: Moves, lookahead_count: int) -> None:
        """Follow the best moves on the first sample to fill `prefetch_indices`."""
        step = self._get_step(moves)
        for remaining_count in range(lookahead_count, -1, -1):
            self.prefetch_indices.update(*step.remaining_moves)
            if (
                not remaining_count
                or step.best_candidate is None
                or len(self.prefetch_indices) > len(self.effect_counts) / 2
            ):
                return
            step = self._get_step(step.next_moves)

    def _predict_steps(self, moves: Moves, lookahead_count: int) -> list[RacingStep]:
        steps, probability, wasted_move_count = [self._get_step(moves)], 1.0, 0.0
        while len(steps) <= lookahead_count and steps[-1].best_candidate is not None:
            probability, next_moves = probability * steps[-1].confidence, steps[-1].next_moves
            if probability < _MIN_SPECULATION_PROBABILITY and next_moves not in self._step_cache:
                break
            step = self._get_step(next_moves)
            wasted_move_count += (1 - probability) * len(step.remaining_moves.candidate_ids)
            if wasted_move_count > _MAX_WASTED_MOVES:
                break
            steps.append(step)
        return steps

    def _get_step(self, moves: Moves) -> RacingStep:
        """Return the cached step, or run a new one on the first sample unless it has one move."""
        if moves not in self._step_cache:
            self._step_cache[moves] = step = RacingStep(moves)
            if not self._is_finished(step):
                self._run_next_sample([step])
        return self._step_cache[moves]

    def _is_finished(self, step: RacingStep) -> bool:
        remaining_count = len(step.moves.candidate_ids) - len(step.eliminations)
        return remaining_count == 1 or step.next_sample_index == len(self.samples)

    def _run_next_sample(self, steps: list[RacingStep]) -> None:
        """Run steps on their next sample, which must be the same for all."""
        sample = self.samples[steps[0].next_sample_index]
        step_moves = [step.remaining_moves for step in steps]
        scores = sample.scorer.score(step_moves, is_per_group=True)
        end_indices = np.cumsum([len(moves.candidate_ids) for moves in step_moves])
        for step, step_scores in zip(steps, np.split(scores, end_indices[:-1]), strict=True):
            t_ratios = self._eliminate_moves(step, step_scores, sample)
            step.next_sample_index += 1
            while not self._is_finished(step) and not self._is_cost_effective(
                step, t_ratios, sample.row_count
            ):
                step.next_sample_index += 1

    def _is_cost_effective(self, step: RacingStep, t_ratios: Floats, last_row_count: int) -> bool:
        """Predict whether the next sample saves more work than it costs. t scales with sqrt(n)."""
        row_count, _, _, is_full_size = self.samples[step.next_sample_index]
        elimination_count = np.count_nonzero(t_ratios * np.sqrt(row_count / last_row_count) > 1)
        return is_full_size or bool(
            elimination_count * self.row_count
            > (len(step.remaining_moves.candidate_ids) + _OVERHEAD_MOVE_COUNT) * row_count
        )

    def _eliminate_moves(self, step: RacingStep, scores: Floats, sample: RacingSample) -> Floats:
        """Eliminate significantly worse moves. Return t / threshold for the other worse moves.

        ``scores`` is moves x jackknife groups. A move with a non-finite score is never eliminated.
        """
        scores = scores[:, np.isfinite(scores).any(axis=0)]
        is_finite, group_count = np.isfinite(scores).all(axis=1), scores.shape[1]
        if group_count < 2 or not is_finite.any():
            step.best_candidate = None
            return np.empty(0)
        candidate_ids = np.array(step.remaining_moves.candidate_ids)[is_finite]
        scores = scores[is_finite]
        if candidate_ids[0] in step.moves.base:  # As in the search, a tie removes the higher index.
            candidate_ids, scores = candidate_ids[::-1], scores[::-1]
        signed_scores = self.sign * scores
        best_index = argsort_descending(signed_scores.mean(axis=1))[0]
        worse_indices = np.flatnonzero(
            is_greater(signed_scores[best_index].mean(), signed_scores.mean(axis=1))
        )

        differences = signed_scores[best_index] - signed_scores[worse_indices]
        with np.errstate(divide="ignore"):
            t = differences.mean(axis=1) / differences.std(axis=1, ddof=1) * np.sqrt(group_count)
        critical_value = -special.stdtrit(
            group_count - 1, FALSE_ELIMINATION_RATE / len(self.effect_counts)
        )
        extra_effect_counts = (
            self.effect_counts[candidate_ids[worse_indices]]
            + self.effect_counts[candidate_ids[best_index]]
            - 2
        )
        if not sample.is_full_size:
            critical_value += _OVERFIT_T_FACTOR * np.sqrt(extra_effect_counts.clip(0))
        is_eliminable = sample.is_eliminable[candidate_ids[worse_indices]]
        t_ratios = np.where(is_eliminable, t / critical_value, 0.0)
        is_eliminated = t_ratios > 1

        mean_scores = scores.mean(axis=1).tolist()
        for i in worse_indices[is_eliminated].tolist():
            step.eliminations[int(candidate_ids[i])] = EliminationRecord(
                sample.row_count, mean_scores[i], mean_scores[best_index]
            )
        step.best_candidate = int(candidate_ids[best_index])
        step.confidence = float(special.ndtr(t[~is_eliminated]).prod())
        return t_ratios[~is_eliminated]
