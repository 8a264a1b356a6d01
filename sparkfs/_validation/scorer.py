"""The interface between a subset search and its scorer.

Every subset to score is one move from a base: one candidate added or removed. A scorer receives
the base and the moves, so that it can share most of the computation among them. It may receive
the moves of several steps at once, and then scores them all in the same passes over the data.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from sparkfs._core.arrays import Floats

type Subset = frozenset[int]


def to_bitmask(subset: Subset) -> int:
    """Encode ``subset`` as a compact cache key, since a backward search stores p^2 / 2 keys."""
    return sum(1 << candidate for candidate in subset)


class Moves(NamedTuple):
    base: Subset
    candidate_ids: Sequence[int] = ()
    """All are added, or all are removed, one at a time. With none, the base itself is scored."""

    @property
    def subsets(self) -> list[Subset]:
        return [self.base ^ {candidate_id} for candidate_id in self.candidate_ids] or [self.base]


class Scorer(Protocol):
    """Cross-validates subsets. An undefined score, such as the AUC of a single class, is NaN."""

    def score(self, steps: Sequence[Moves], is_per_group: bool = False) -> Floats:
        """Return subsets x folds: the metric of each subset of each step, in order.

        ``is_per_group`` gives one column per fold and group: an estimate from that group alone.
        """

    def score_jackknife(self, subset: Subset) -> Floats:
        """Return folds x groups: the metric on a fold's held-out rows without that group."""


class RefittingScorer(Scorer, Protocol):
    """For linear models, whose refits are all computed from one decomposition."""

    def score_refits(self, subset: Subset) -> Floats:
        """Return (1 + candidates) x folds: the subset's score, then that without each candidate."""


class ShufflingScorer(Scorer, Protocol):
    """For other models, whose refits are too expensive for recursive feature elimination."""

    def score_shuffled(self, subset: Subset) -> Floats:
        """Return (1 + candidates) x folds, from one fit per fold.

        Row 0 is the score of ``subset``. The other rows, by ascending candidate, are the scores
        when that candidate's values are shuffled among the held-out rows.
        """
