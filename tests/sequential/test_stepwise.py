"""The search on scripted scores."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkfs._validation.folds import Folds
from sparkfs._validation.paired_test import PairedTest
from sparkfs.sequential.stepwise import StepwiseSearch, StoppingCriterion

FOLDS = replace(Folds.from_fold_column(3), jackknife_group_count=8)
PAIRED_TEST = PairedTest(FOLDS, is_smooth=True)


class ScriptedScorer:
    def __init__(self, function):
        self.function, self.scored_subsets = function, []

    def _score_folds(self, subset):
        self.scored_subsets.append(subset)
        return self.function(subset) + np.zeros(3)

    def score_jackknife(self, subset):
        """Add small noise, seeded by ``subset``, to the score of each jackknife group."""
        deviations = np.random.default_rng([1, *sorted(subset)]).normal(
            size=(3, FOLDS.jackknife_group_count)
        )
        return np.reshape(self.function(subset), (-1, 1)) + 1e-3 * deviations

    def score(self, steps, is_per_group=False):
        return np.array([self._score_folds(subset) for moves in steps for subset in moves.subsets])


def run_search(
    function, candidate_count, forward=True, floating=False, required_indices=(), **criterion
):
    scorer = ScriptedScorer(function)
    search = StepwiseSearch(
        scorer, candidate_count, frozenset(required_indices), sign=1, paired_test=PAIRED_TEST
    )
    selected_step = search.run_stepwise(forward, floating, StoppingCriterion(**criterion))
    return set(search.steps[selected_step].subset), scorer.scored_subsets


@given(st.integers(0, 10_000), st.booleans(), st.booleans(), st.integers(1, 6))
def test_the_requested_size_is_reached_and_no_subset_is_scored_twice(seed, forward, floating, size):
    def draw_scores(subset):
        return np.random.default_rng([seed, *sorted(subset)]).random(3)

    subset, scored_subsets = run_search(
        draw_scores, 6, forward, floating, required_indices=[2], subset_size=size
    )
    assert len(subset) == size
    assert len(scored_subsets) == len(set(scored_subsets))
    assert all(2 in scored_subset for scored_subset in scored_subsets)


def test_floating_scores_a_subset_that_the_greedy_search_skips():
    def score_subset(subset):
        return 3 * (0 in subset) + len(subset - {0, 4}) + 9 * (subset >= {1, 2, 3})

    assert run_search(score_subset, 5, subset_size=3)[0] == {0, 1, 2}
    assert frozenset({1, 2, 3}) in run_search(score_subset, 5, floating=True, subset_size=4)[1]


@pytest.mark.parametrize(
    ("criterion", "is_scored"),
    [
        (StoppingCriterion(subset_size=2), False),
        (StoppingCriterion(2, min_gain=0), True),
        (StoppingCriterion(), True),
    ],
)
def test_the_empty_subset_is_scored_only_if_it_can_be_selected(criterion, is_scored):
    scorer = ScriptedScorer(lambda subset: len(subset & {1, 2}))
    search = StepwiseSearch(
        scorer, 4, frozenset(), sign=1, paired_test=PAIRED_TEST, can_skip_empty_subset=True
    )
    selected_step = search.run_stepwise(True, True, criterion)
    assert search.steps[selected_step].subset == {1, 2}
    assert (frozenset() in scorer.scored_subsets) == is_scored


def test_a_subset_with_a_nan_score_is_never_selected():
    assert run_search(lambda s: np.nan if 0 in s or not s else -max(s), 3, subset_size=1)[0] == {1}


@pytest.mark.parametrize(("min_gain", "expected"), [(0.1, {0}), (0.0999, {0, 1}), (0.0, {0, 1})])
def test_a_step_must_gain_strictly_more_than_the_minimum(min_gain, expected):
    assert (
        run_search(lambda s: sum([0.2, 0.1, 0][i] for i in s), 3, min_gain=min_gain)[0] == expected
    )


def test_a_negative_min_gain_accepts_a_backward_step_with_a_small_loss():
    assert run_search(lambda s: sum([1, 0.01, 0.5][i] for i in s), 3, False, min_gain=-0.02)[0] == {
        0,
        2,
    }


def test_the_default_continues_after_a_loss_and_rejects_an_insignificant_gain():
    score_by_size = [0, 0.5, 0.4, 0.8, 0.8001, 0.7, 0.7, 0.7, 0.9, 0.9]
    subset, scored_subsets = run_search(
        lambda s: score_by_size[len(s)] + np.array([-0.1, 0, 0.1]), 9
    )
    assert (len(subset), max(map(len, scored_subsets))) == (3, 6)


@given(st.booleans(), st.booleans(), st.sampled_from([-1e3, -1, 0, 0.5, 1e3]))
def test_small_consistent_gains_are_accepted_at_any_metric_offset(forward, floating, shift):
    def score_subset(subset):
        return shift + 0.01 * len(subset & set(range(10))) + np.array([-0.2, 0, 0.2])

    assert run_search(score_subset, 14, forward, floating)[0] >= set(range(10))


def test_a_gain_in_every_fold_is_accepted_despite_fold_offsets():
    assert run_search(lambda s: 0.1 * len(s - {2}) + np.array([0, 0.3, 0.6]), 3)[0] == {0, 1}


def run_with_relevant(gains, find_relevant, forward):
    """Search on additive ``gains``. Under `ScriptedScorer`, their standard error is about 0.002."""
    scorer = ScriptedScorer(lambda subset: sum(gains[candidate] for candidate in subset))
    search = StepwiseSearch(
        scorer, len(gains), frozenset(), 1, PAIRED_TEST, find_relevant_indices=find_relevant
    )
    selected_step = search.run_stepwise(forward, False, StoppingCriterion())
    return search.steps[selected_step].subset


@pytest.mark.parametrize("forward", [True, False])
def test_a_relevant_candidate_is_selected_unless_its_gain_is_negligible(forward):
    # A significant gain, a chance gain, two within a standard error of the materiality threshold,
    # and a significant loss.
    gains = [0.02, 4e-4, 3e-4, -2e-4, -0.01]
    assert run_with_relevant(gains, frozenset, forward) == {0}
    assert run_with_relevant(gains, lambda: frozenset({2, 3, 4}), forward) == {0, 2, 3}


def test_relevance_is_not_computed_if_every_gain_is_conclusive():
    assert run_with_relevant([1, 0.5, 1e-6, -1e-6], pytest.fail, forward=True) == {0, 1}
