"""Importance rankers for recursive elimination: by shuffling, or by refitting."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from scipy.stats import rankdata

from sparkfs._core.arrays import TIE_TOLERANCE, Floats, Ints, argsort_descending
from sparkfs._validation.scorer import Moves, RefittingScorer, Scorer, ShufflingScorer, Subset

MIN_CORRELATION = 0.7
"""The minimum |r| of a surrogate, which then explains about half of a column's variance."""

MAX_CORRELATED_CANDIDATES = 2048
"""Larger subsets are ordered by loss alone. At this size, the correlation matrix takes 32 MB."""

CORRELATION_SAMPLE_SIZE = 5000
"""The number of rows on which correlations are computed."""

_MIN_RESIDUAL_VARIANCE = 1e-3
"""The floor of 1 - r^2, so that of two duplicate columns the lower loss is removed first."""

_MAX_EXCESS_FRACTION = 0.5
"""A joint loss may exceed the sum of the single losses by this fraction of their L1 norm.

The losses of unrelated candidates are additive. A false positive costs only one extra step.
"""

type ImportanceFunction = Callable[[Subset], tuple[Floats, Floats] | None]
"""Returns a subset's fold scores and model importances, or None if the model has no importances."""


class ImportanceResult(NamedTuple):
    """The importances of a subset's candidates, from one fit per fold."""

    fold_scores: Floats
    losses: dict[int, float]
    removal_scores: Floats | None
    """The scores behind ``losses``, (1 + candidates) x folds. None if not in the metric's units."""

    removal_order: list[int]
    """The optional candidates, least important first."""

    surrogate_indices: dict[int, int]


class Ranker(Protocol):
    def compute_importances(
        self, subset: Subset, required_indices: Subset, prefer_model_importances: bool
    ) -> ImportanceResult:
        """Rank a non-empty subset. ``prefer_model_importances`` allows a cheaper measure."""

    def select_removals(
        self, subset: Subset, importances: ImportanceResult, max_count: int
    ) -> tuple[list[int], list[int]]:
        """Return up to ``max_count`` candidates to remove, and an alternative that may be empty.

        The search tries the alternative if the first removal costs more than its summed losses.
        """


@dataclass(frozen=True)
class ShuffleRanker:
    """Ranks by permutation importance: the held-out loss from shuffling a candidate (Breiman 2001).

    Correlated columns bias it in two ways. A model splits their effect among them, so each has a
    low loss and one step might remove them all. And a column that the model uses has a high loss
    even if a refit could replace it with a correlated column.

    So the order is built greedily. As in a linear model, a removal costs its loss times 1 - r^2,
    where r is the correlation with its surrogate: the most correlated remaining candidate. The
    removed effect is then added to the surrogate's.
    """

    scorer: ShufflingScorer
    sign: int
    sample: Floats
    """A random sample of the feature values, rows x slots."""

    slot_offsets: Ints
    """Each candidate's first slot, then the slot count. Multi-slot candidates have no surrogate."""

    get_model_importances: ImportanceFunction = lambda subset: None

    def compute_importances(
        self, subset: Subset, required_indices: Subset, prefer_model_importances: bool
    ) -> ImportanceResult:
        scores = None
        if prefer_model_importances and (model_importances := self.get_model_importances(subset)):
            fold_scores, losses = model_importances
        else:
            scores = self.scorer.score_shuffled(subset)
            fold_scores, losses = scores[0], _compute_losses(scores, self.sign)
        candidate_ids = sorted(subset)
        order, surrogate_indices = self.compute_removal_order(
            candidate_ids, losses, required_indices
        )
        loss_by_candidate = dict(zip(candidate_ids, losses.tolist(), strict=True))
        return ImportanceResult(fold_scores, loss_by_candidate, scores, order, surrogate_indices)

    def select_removals(
        self, subset: Subset, importances: ImportanceResult, max_count: int
    ) -> tuple[list[int], list[int]]:
        """Order the alternative by loss alone: surrogates fail if the label needs a difference."""
        drop_indices = importances.removal_order[:max_count]
        alt_indices = sorted(importances.removal_order, key=importances.losses.__getitem__)[
            :max_count
        ]
        is_shuffled = importances.removal_scores is not None
        has_alternative = is_shuffled and set(alt_indices) != set(drop_indices)
        return drop_indices, alt_indices if has_alternative else []

    def compute_removal_order(
        self, candidate_ids: list[int], losses: Floats, required_indices: Collection[int]
    ) -> tuple[list[int], dict[int, int]]:
        """Return the optional candidates, least important first, and their surrogates."""
        active_indices = np.array(
            [i for i, candidate in enumerate(candidate_ids) if candidate not in required_indices],
            dtype=int,
        )
        active_indices = active_indices[::-1]  # On a tie, the higher index is removed first.
        if len(candidate_ids) > MAX_CORRELATED_CANDIDATES:
            return [
                candidate_ids[i]
                for i in active_indices[argsort_descending(-losses[active_indices])]
            ], {}
        correlations, losses = self._compute_correlations(candidate_ids), losses.copy()
        nearest_indices, order, surrogate_indices = correlations.argmax(axis=1), [], {}
        while len(active_indices):
            r = correlations[active_indices, nearest_indices[active_indices]]
            index = argsort_descending(
                -losses[active_indices] * np.maximum(1 - r**2, _MIN_RESIDUAL_VARIANCE)
            )[0]
            removed_index = active_indices[index]
            surrogate_index = nearest_indices[active_indices[index]]
            active_indices = np.delete(active_indices, index)
            order.append(candidate_ids[removed_index])
            if r[index]:
                surrogate_indices[candidate_ids[removed_index]] = candidate_ids[surrogate_index]
                # Effects are additive, and a loss is proportional to the squared effect.
                surrogate_effect, removed_effect = np.sqrt(
                    losses[[surrogate_index, removed_index]].clip(0)
                )
                losses[surrogate_index] += (
                    r[index] * removed_effect * (2 * surrogate_effect + r[index] * removed_effect)
                )
            stale_indices = active_indices[
                (nearest_indices[active_indices] == removed_index)
                & (correlations[active_indices, removed_index] > 0)
            ]
            correlations[:, removed_index] = 0.0
            nearest_indices[stale_indices] = correlations[stale_indices].argmax(axis=1)
        return order, surrogate_indices

    def _compute_correlations(self, candidate_ids: list[int]) -> Floats:
        """Return the absolute Spearman correlations, with those below `MIN_CORRELATION` zeroed."""
        values = self.sample[:CORRELATION_SAMPLE_SIZE, self.slot_offsets[candidate_ids]]
        is_missing = np.isnan(values)
        ranks = (
            rankdata(np.where(is_missing, np.inf, values), axis=0)
            - (1 + (~is_missing).sum(axis=0)) / 2
        )
        ranks[is_missing | (np.diff(self.slot_offsets)[candidate_ids] > 1)] = 0.0
        ranks /= np.maximum(np.linalg.norm(ranks, axis=0), 1e-9)
        correlations = np.abs(ranks.T @ ranks).round(9)
        np.fill_diagonal(correlations, 0.0)
        return np.where(correlations >= MIN_CORRELATION, correlations, 0.0)


@dataclass(frozen=True)
class RefitRanker:
    """Ranks a linear model's candidates by the held-out loss of a refit without each.

    Shuffling overestimates collinear noise: its large coefficients cancel until one column is
    shuffled. Refitting underestimates duplicate columns: removing either one alone has zero loss,
    so `select_removals` checks the joint loss of a step's removals.
    """

    scorer: RefittingScorer
    sign: int
    """1 if a larger score of ``scorer`` is better, else -1."""

    search_scorer: Scorer
    """Computes the fold scores."""

    has_search_metric: bool = True
    """Whether ``scorer`` has the model and metric of ``search_scorer``."""

    _scores_by_subset: dict[Subset, Floats] = field(default_factory=dict, init=False)

    def compute_importances(
        self, subset: Subset, required_indices: Subset, prefer_model_importances: bool
    ) -> ImportanceResult:
        candidate_ids, scores = sorted(subset), self._score_refits(subset)
        losses = _compute_losses(scores, self.sign)
        # On a tie, the higher index is removed first.
        order = [candidate_ids[-1 - i] for i in argsort_descending(-losses[::-1])]
        order = [candidate for candidate in order if candidate not in required_indices]
        loss_by_candidate = dict(zip(candidate_ids, losses.tolist(), strict=True))
        if self.scorer is self.search_scorer:
            return ImportanceResult(scores[0], loss_by_candidate, scores, order, {})
        fold_scores = self.search_scorer.score([Moves(subset)])[0]
        removal_scores = scores if self.has_search_metric else None
        return ImportanceResult(fold_scores, loss_by_candidate, removal_scores, order, {})

    def select_removals(
        self, subset: Subset, importances: ImportanceResult, max_count: int
    ) -> tuple[list[int], list[int]]:
        """Halve the removals until their joint loss is near the sum of their single losses."""
        drop_indices = importances.removal_order[:max_count]
        while len(drop_indices) > 1:
            scores = np.array(
                [self._score_refits(indices)[0] for indices in (subset, subset - {*drop_indices})]
            )
            single_losses = np.array([importances.losses[candidate] for candidate in drop_indices])
            max_joint_loss = (
                single_losses.sum() + _MAX_EXCESS_FRACTION * np.abs(single_losses).sum()
            )
            if _compute_losses(scores, self.sign)[0] <= max_joint_loss:
                break
            drop_indices = drop_indices[: len(drop_indices) // 2]
        return drop_indices, []

    def _score_refits(self, subset: Subset) -> Floats:
        if subset not in self._scores_by_subset:
            self._scores_by_subset[subset] = self.scorer.score_refits(subset)
        return self._scores_by_subset[subset]


def _compute_losses(scores: Floats, sign: int) -> Floats:
    """Return the loss of each row after the first, relative to it. ``scores``: fits x folds."""
    base_score, removal_scores = sign * scores[0].mean(), sign * scores[1:].mean(axis=1)
    # The loss is infinite if the score without the candidate is NaN.
    losses = np.where(np.isnan(removal_scores), np.inf, base_score - removal_scores)
    return np.where(
        np.isclose(removal_scores, base_score, rtol=TIE_TOLERANCE, atol=0.0) | np.isnan(base_score),
        0.0,
        losses,
    )
