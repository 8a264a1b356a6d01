"""Recursive elimination, with numpy's least squares as the model."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from sparkfs.sequential.config import SearchConfig
from sparkfs.sequential.rankers import ShuffleRanker
from sparkfs.sequential.rfe import RecursiveElimination
from sparkfs.sequential.search import StoppingCriterion
from tests.sequential.test_stepwise import PAIRED_TEST


@pytest.mark.parametrize("rounding", [-1e-14, 0, 1e-14])
def test_rounding_error_does_not_order_duplicate_columns(rounding):
    x = np.random.default_rng(0).normal(size=(50, 1)).repeat(2, axis=1)
    losses = np.array([0.1, 0.1 + rounding])
    ranker = ShuffleRanker(scorer=None, sign=1, sample=x, slot_offsets=np.arange(3))
    assert ranker.compute_removal_order([0, 1], losses, ()) == ([1, 0], {1: 0})


class LeastSquaresScorer:
    """Scores by mean squared error. Row i is in fold i % 3 and jackknife group i // 3 % 8."""

    def __init__(self, x, y):
        self.x, self.y, self.fitted_subsets, self.shuffled_subsets = x, y, [], []

    def _fit_folds(self, subset):
        self.fitted_subsets.append(subset)
        x = np.c_[self.x[:, sorted(subset)], np.ones(len(self.y))]
        for fold in range(3):
            is_validation = np.arange(len(x)) % 3 == fold
            beta = np.linalg.lstsq(x[~is_validation], self.y[~is_validation], rcond=None)[0]
            yield self.y[is_validation] - x[is_validation] @ beta, (x[is_validation] * beta)[:, :-1]

    def score(self, steps, is_per_group=False):
        ((base, _),) = steps
        return np.array([[np.mean(errors**2) for errors, _ in self._fit_folds(base)]])

    def score_jackknife(self, subset):
        return np.array(
            [
                [np.mean(errors[np.arange(len(errors)) % 8 != group] ** 2) for group in range(8)]
                for errors, _ in self._fit_folds(subset)
            ]
        )

    def score_shuffled(self, subset):
        self.shuffled_subsets.append(subset)
        changes = (
            errors[:, None] + np.c_[0 * errors, terms - np.roll(terms, 1, axis=0)]
            for errors, terms in self._fit_folds(subset)
        )
        return np.column_stack([np.mean(errors**2, axis=0) for errors in changes])


def create_arrays(row_count, column_count, slopes, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, column_count))
    return x, x[:, : len(slopes)] @ slopes + rng.normal(size=row_count)


def run_elimination(
    x, y, criterion, required_indices=(), fraction=0.2, get_importances=lambda subset: None
):
    candidate_count, scorer = x.shape[1], LeastSquaresScorer(x, y)
    ranker = ShuffleRanker(
        scorer, -1, x, np.arange(candidate_count + 1), get_model_importances=get_importances
    )
    search = RecursiveElimination(
        scorer, candidate_count, frozenset(required_indices), -1, PAIRED_TEST, fraction, ranker
    )
    selected_step = search.run(criterion)
    return search, selected_step, search.steps[selected_step].subset


@given(
    st.integers(0, 99),
    st.integers(2, 30),
    st.floats(0.01, 0.99),
    st.sets(st.integers(0, 29), max_size=2),
)
def test_subset_sizes_match_the_config_and_selected_features_rank_first(
    seed, size, fraction, required_indices
):
    search, selected_step, subset = run_elimination(
        *create_arrays(90, 30, [1, 1], seed), StoppingCriterion(size), required_indices, fraction
    )
    config = SearchConfig(
        30,
        frozenset(required_indices),
        StoppingCriterion(size),
        "recursive",
        drop_fraction=fraction,
    )
    assert [len(step.subset) for step in search.steps] == config.subset_sizes
    assert len(search.scorer.fitted_subsets) == config.max_subset_count
    ranking = search.rank_candidates(selected_step)
    assert sorted(ranking) == list(range(30))
    assert (
        required_indices == set(ranking[: len(required_indices)]) <= subset == set(ranking[:size])
    )


@pytest.mark.parametrize("is_smooth", [False, True])
def test_the_required_gain_is_a_t_test_with_a_multiplicity_correction(is_smooth):
    gains = np.tile([-1.0, 1.0], 12)
    test = replace(PAIRED_TEST, is_smooth=is_smooth, is_loss=is_smooth)
    uncorrected_gain = stats.t.ppf(0.95, 23) * stats.sem(gains)
    assert test.compare_best_subset(
        gains, added_count=200, comparison_count=200
    ).required_gain == pytest.approx(uncorrected_gain)
    assert (
        test.compare_best_subset(gains, added_count=10, comparison_count=200).required_gain
        > 1.5 * uncorrected_gain
    ) == is_smooth


def test_tree_auc_is_corrected_for_multiplicity_only_against_the_empty_subset():
    gains, auc_test = np.tile([-1.0, 1.0], 12), replace(PAIRED_TEST, is_smooth=False, is_loss=False)
    uncorrected_gain, corrected_gain = (
        auc_test.compare_best_subset(gains, 1, 20, empty).required_gain for empty in (False, True)
    )
    assert uncorrected_gain == pytest.approx(stats.t.ppf(0.95, 23) * stats.sem(gains))
    assert corrected_gain > stats.t.isf(0.15 / 20, 23) * stats.sem(gains)


def test_500_columns_take_48_fits():
    assert (
        3 * SearchConfig(500, frozenset(), StoppingCriterion(20), "recursive").max_subset_count
        == 48
    )


def test_candidates_are_ranked_by_effect_size():
    search, selected_step, _ = run_elimination(
        *create_arrays(3000, 40, [0.4, 1, 0.2, 0.7]), StoppingCriterion(3)
    )
    assert search.rank_candidates(selected_step)[:4] == [1, 3, 0, 2]


def test_min_gain_ends_the_search_before_a_costly_step():
    assert run_elimination(
        *create_arrays(3000, 20, [1, 0.5, 0.3]), StoppingCriterion(min_gain=-0.02)
    )[2] == {0, 1, 2}


def test_exactly_one_of_a_group_of_duplicate_columns_is_selected():
    x, y = create_arrays(2000, 30, [1, 0.5, 0.4, 0.3, 0.3])
    x[:, 5:20] = x[:, :1]
    assert run_elimination(x, y, StoppingCriterion(5), fraction=0.6)[2] in [
        {copy, 1, 2, 3, 4} for copy in (0, *range(5, 20))
    ]
    x[:, 5:20] += 0.02 * np.random.default_rng(1).normal(size=(2000, 15))
    assert run_elimination(x, y, StoppingCriterion(5))[2] > {1, 2, 3, 4}


def test_two_near_duplicates_are_selected_if_their_difference_is_predictive():
    x, y = create_arrays(2000, 6, [2, 0, 0.5, 0.5, 0.5])
    x[:, 0] = x[:, 1] + 0.01 * x[:, 0]
    # A saturating metric, such as AUC, understates the importance of the two columns.
    scorer = LeastSquaresScorer(x, y)
    score_shuffled = scorer.score_shuffled
    scorer.score_shuffled = lambda subset: np.minimum(score_shuffled(subset), 10)
    search = RecursiveElimination(
        scorer, 6, frozenset(), -1, PAIRED_TEST, 0.2, ShuffleRanker(scorer, -1, x, np.arange(7))
    )
    assert search.steps[search.run(StoppingCriterion(3))].subset > {0, 1}


def test_model_importances_are_used_only_for_large_subsets():
    def get_importances(subset):
        return np.ones(3), -np.array(sorted(subset), dtype=float)

    search, _, subset = run_elimination(
        *create_arrays(300, 120, [0, 1, 1]), StoppingCriterion(2), get_importances=get_importances
    )
    assert subset == {1, 2}
    assert max(map(len, search.scorer.shuffled_subsets)) == 50
    search, *_ = run_elimination(
        *create_arrays(300, 120, [0, 1, 1]),
        StoppingCriterion(90),
        get_importances=lambda subset: None,
    )
    assert len(search.scorer.shuffled_subsets) == len(search.steps)


@pytest.mark.slow
@pytest.mark.parametrize(("column_count", "signal_count"), [(20, 3), (50, 8), (100, 0)])
def test_with_no_size_it_keeps_the_signals_and_little_noise(column_count, signal_count):
    slopes = np.full(signal_count, 8 / np.sqrt(1200))
    subsets = [
        run_elimination(*create_arrays(1200, column_count, slopes, seed), StoppingCriterion())[2]
        for seed in range(10)
    ]
    assert np.mean([len(set(range(signal_count)) - subset) for subset in subsets]) <= 0.2
    assert np.mean([len(subset - set(range(signal_count))) for subset in subsets]) <= 0.4
