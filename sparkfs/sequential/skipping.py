"""Lazy forward selection (Minoux 1978): a step skips candidates whose last gain was far too small.

That assumes that a gain only shrinks as the subset grows, which an interaction violates. So every
skip is verified by the candidate's later gains, and the last step skips nothing.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from sparkfs._core.arrays import Bools
from sparkfs._validation.fit_scorer import CachedFitScorer
from sparkfs._validation.scorer import Moves, Subset

UPPER_BOUND_Z_SCORE, GAIN_FRACTION = 3.0, 0.5
"""A candidate is skipped if its last gain plus so many errors is below this fraction of the best.

Before verification, that skipped the best move in 4 of 206 steps on the development tables. With a
fraction of 1 it was 11, for 6% fewer fits.
"""

_BATCH_GROWTH_FACTOR = 4
"""Candidates are scored in batches of 4, 16, 64 and so on, by descending last gain."""


@dataclass
class _StepRecord:
    upper_bounds: dict[int, float] = field(default_factory=dict)
    """The upper confidence bound of each gain that was measured at this step."""

    threshold: float = -np.inf
    """The upper bound below which a candidate was skipped."""

    skipped_indices: set[int] = field(default_factory=set)
    required_indices: set[int] = field(default_factory=set)
    """The candidates whose skip failed verification."""


@dataclass
class MoveSkipper:
    """Call `select_moves` for each step of a forward search, and then `find_invalid_step`."""

    scorer: CachedFitScorer
    """The first stage of the race, which reuses its fits."""

    sign: int
    is_skippable: Bools
    """For each candidate, whether ``scorer`` has enough of its rare values to measure its gain."""

    _path: list[_StepRecord] = field(default_factory=list, init=False)
    _record_by_base: dict[Subset, _StepRecord] = field(
        default_factory=lambda: defaultdict(_StepRecord), init=False
    )

    def select_moves(self, moves: Moves) -> Moves:
        """Return the additions that may be the best of the next step."""
        record, bounds = self._record_by_base[moves.base], dict[int, float]()
        for previous_record in self._path:
            bounds |= previous_record.upper_bounds
        self._path.append(record)
        if not moves.base:  # An estimator may fail on the empty subset, so there is no gain.
            return moves
        bounds = {
            c: np.inf if c in record.required_indices else bounds.get(c, np.inf)
            for c in moves.candidate_ids
        }
        self.scorer.prefetch([moves.base, *moves.subsets])
        queue, record.threshold = sorted(bounds, key=lambda c: -bounds[c]), -np.inf
        batch_size = max(_BATCH_GROWTH_FACTOR, list(bounds.values()).count(np.inf))
        while batch := [c for c in queue[:batch_size] if bounds[c] >= record.threshold]:
            self._measure_gains(Moves(moves.base, batch), record)
            queue, batch_size = queue[len(batch) :], _BATCH_GROWTH_FACTOR * batch_size
        record.skipped_indices = set(queue)
        return Moves(moves.base, sorted(bounds.keys() - record.skipped_indices))

    def find_invalid_step(self, is_finished: bool) -> int | None:
        """Return the index of the first step that must be repeated with more moves, if any."""
        latest_bounds = self._path[-1].upper_bounds if self._path else {}
        invalid_index = None
        for index, record in reversed(list(enumerate(self._path))):
            is_last = is_finished and record is self._path[-1]
            if invalid_indices := {
                c
                for c in record.skipped_indices
                if is_last or latest_bounds.get(c, -np.inf) >= record.threshold
            }:
                record.required_indices |= invalid_indices
                invalid_index = index
        if invalid_index is not None:
            del self._path[invalid_index:]
        return invalid_index

    def _measure_gains(self, moves: Moves, record: _StepRecord) -> None:
        scores = self.sign * self.scorer.score([Moves(moves.base), moves], is_per_group=True)
        gains = scores[1:] - scores[0]
        means, errors = gains.mean(axis=1), gains.std(axis=1, ddof=1) / np.sqrt(gains.shape[1])
        is_known = np.isfinite(errors) & self.is_skippable[moves.candidate_ids]
        bounds = np.where(is_known, means + UPPER_BOUND_Z_SCORE * errors, np.inf)
        record.upper_bounds.update(zip(moves.candidate_ids, bounds.tolist(), strict=True))
        # Only a significant gain justifies a skip.
        is_significant = is_known & (means > UPPER_BOUND_Z_SCORE * errors)
        record.threshold = GAIN_FRACTION * means[is_significant].max(
            initial=record.threshold / GAIN_FRACTION
        )
