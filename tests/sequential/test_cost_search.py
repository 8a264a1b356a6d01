"""The search under costs, on scripted scores."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkfs.sequential.config import SearchConfig
from sparkfs.sequential.cost_search import Costs
from sparkfs.sequential.search import StoppingCriterion
from sparkfs.sequential.search_factory import run_cost_search
from sparkfs.sequential.stepwise import StepwiseSearch
from tests.sequential.test_stepwise import PAIRED_TEST, ScriptedScorer


def run_search(function, costs, budget=None, direction="forward", required_indices=(), **criterion):
    config = SearchConfig(
        len(costs),
        frozenset(required_indices),
        StoppingCriterion(**criterion),
        direction,
        costs=Costs(np.array(costs, dtype=float), budget),
    )
    scorer = ScriptedScorer(function)
    search = StepwiseSearch(scorer, len(costs), config.required_indices, 1, PAIRED_TEST)
    selected_index = search.run_stepwise(config.is_additive, False, config.criterion)
    return run_cost_search(search, selected_index, config).steps


def select_subset(*args, **kwargs):
    return run_search(*args, **kwargs)[-1].subset


def create_additive_score(gains):
    return lambda subset: sum(gains[candidate] for candidate in subset)


@given(
    st.integers(0, 10_000),
    st.lists(st.sampled_from([0, 0.1, 1, 2, 7]), min_size=6, max_size=6),
    st.sampled_from([0, 0.3, 2, 8]),
    st.sampled_from(["forward", "backward"]),
    st.sampled_from([{}, {"subset_size": 3}, {"min_gain": 0.0}, {"min_gain": -0.5}]),
)
def test_the_result_is_within_its_limits_for_any_scores(seed, costs, slack, direction, criterion):
    def draw_score(subset):
        score = np.random.default_rng([seed, *sorted(subset)]).random()
        return np.nan if score < 0.1 else score + 0.3 * len(subset)

    steps = run_search(draw_score, costs, costs[2] + slack, direction, [2], **criterion)
    assert sum(costs[c] for c in steps[-1].subset) <= costs[2] + slack + 1e-9
    assert all(2 in step.subset for step in steps)
    assert len(steps[-1].subset) <= criterion.get("subset_size", 6)
    for previous_step, step in itertools.pairwise(steps):
        assert previous_step.subset ^ step.subset == set(step.moved_indices)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("gains", "costs", "budget", "expected"),
    [
        pytest.param([5, 3, 3], [10, 5, 5], 10, {1, 2}, id="gain per cost"),
        pytest.param([2, 10], [1, 10], 10, {1}, id="best single"),
        pytest.param([7, 5, 5, 1], [6, 5, 5, 4], 10, {1, 2}, id="exchange"),
        pytest.param([1, 1, 1], [0.1, 0.2, 5], 0.3, {0, 1}, id="rounding"),
        pytest.param([9, 1, 1e-4, 1e-4], [20, 1, 1, 0], 10, {1}, id="cheap noise"),
        pytest.param([9, 1e-4], [20, 1], 10, set(), id="only noise is affordable"),
    ],
)
def test_a_budget_selects_the_best_affordable_signals(direction, gains, costs, budget, expected):
    assert select_subset(create_additive_score(gains), costs, budget, direction) == expected


def test_a_binding_budget_makes_the_subset_size_a_maximum():
    score_subset = create_additive_score([9, 3, 2, 1, 1e-4])
    assert select_subset(score_subset, [9, 1, 1, 1, 1], 5, subset_size=2) == {1, 2}
    assert select_subset(score_subset, [9, 1, 9, 9, 1], 5, subset_size=2) == {1}


@pytest.mark.parametrize(("direction", "min_gain"), [("forward", 0.5), ("backward", -0.5)])
def test_the_minimum_gain_also_applies_under_a_budget(direction, min_gain):
    score_subset = create_additive_score([9, 1, 0.4])
    assert select_subset(score_subset, [9, 1, 1], 5, direction, min_gain=min_gain) == {1}


@pytest.mark.parametrize("criterion", [{}, {"subset_size": 2}, {"min_gain": 0.01}])
@pytest.mark.parametrize(("loss", "expected"), [(1e-4, {1, 2}), (0.1, {0, 2})])
def test_a_cheaper_substitute_is_selected_unless_it_is_worse(criterion, loss, expected):
    def score_subset(subset):
        return max(1.0 * (0 in subset), (1 - loss) * (1 in subset)) + 0.5 * (2 in subset)

    assert select_subset(score_subset, [10, 1, 1, 0], **criterion) == expected


def test_a_substitute_is_found_among_many_candidates():
    def score_subset(subset):
        return max(2 * (0 in subset), 1 * (99 in subset))

    assert select_subset(score_subset, [10] + [1] * 99, 5) == {99}
