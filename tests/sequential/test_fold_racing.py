"""Racing over folds and skipping of moves against the exact search: scripted, and on Spark."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.ml.classification import GBTClassifier, LogisticRegression
from pyspark.ml.evaluation import BinaryClassificationEvaluator

from sparkfs import SequentialFeatureSelector
from sparkfs._validation.fit_scorer import CachedFitScorer, FitScorer
from sparkfs.sequential.racing import Race, RacingSample, compute_fold_counts
from sparkfs.sequential.search import StoppingCriterion
from sparkfs.sequential.skipping import MoveSkipper
from sparkfs.sequential.stepwise import StepwiseSearch
from tests.sequential.test_stepwise import FOLDS, PAIRED_TEST


class ScriptedFitScorer(FitScorer):
    """A subset has the same score on each fold, and seeded noise on each jackknife group."""

    fold_count = 3

    def __init__(self, score_subset):
        self.score_subset, self.fits, self.call_count = score_subset, [], 0

    def score_fits(self, fits, has_jackknife):
        self.fits, self.call_count = self.fits + list(fits), self.call_count + 1
        rows = []
        for subset, fold_id in fits:
            rng = np.random.default_rng([fold_id, *sorted(subset)])
            deviations = 1e-4 * rng.normal(size=has_jackknife * FOLDS.jackknife_group_count)
            rows.append(self.score_subset(subset) + np.r_[0, deviations])
        return np.array(rows)


def run_search(score_subset, candidate_count, criterion, is_raced=True, free_fit_count=0):
    """Return the search, its selection, its scorer and the steps that it reported."""
    scorer, reported_steps = ScriptedFitScorer(score_subset), []
    search = StepwiseSearch(
        scorer, candidate_count, frozenset(), 1, PAIRED_TEST, on_step=reported_steps.append
    )
    if is_raced:
        search.scorer = CachedFitScorer(scorer, 3, free_fit_count)
        is_eliminable = np.full(candidate_count, True)
        samples = [
            RacingSample(100 * n, replace(search.scorer, fold_count=n), is_eliminable, True)
            for n in (1, 2)
        ]
        search.race = Race(samples, 300, np.ones(candidate_count, int), 1, has_shared_passes=False)
        search.skipper = MoveSkipper(samples[0].scorer, 1, is_eliminable)
    selected_step = search.steps[search.run_stepwise(True, False, criterion)]
    return search, selected_step.subset, scorer, reported_steps


def create_score(effects, interactions=()):
    """``interactions`` has triples: two candidates, and the gain of having both."""
    return lambda subset: (
        sum(effects[c] for c in sorted(subset))
        + sum(gain for a, b, gain in interactions if {a, b} <= subset)
    )


@given(
    st.integers(0, 10_000),
    st.sampled_from([StoppingCriterion(), StoppingCriterion(6), StoppingCriterion(min_gain=0.1)]),
)
def test_skipping_finds_the_exact_path_despite_interactions(seed, criterion):
    rng = np.random.default_rng(seed)
    effects = rng.permutation(np.r_[rng.exponential(size=6), 1e-5 * rng.random(14)])
    interactions = [(*rng.choice(20, 2, replace=False), rng.exponential()) for _ in range(8)]
    score_subset = create_score(effects, interactions)
    raced, subset, scorer, _ = run_search(score_subset, 20, criterion)
    exact, expected, _, _ = run_search(score_subset, 20, criterion, is_raced=False)
    assert subset == expected
    assert [(s.subset, s.score) for s in raced.steps] == [(s.subset, s.score) for s in exact.steps]
    assert raced.rank_candidates(0)[: len(subset)] == exact.rank_candidates(0)[: len(subset)]
    assert len(scorer.fits) == len(set(scorer.fits))


def test_an_interaction_that_the_last_step_finds_is_added_at_its_own_step():
    score_subset = create_score([9, 8, 7, 6, 5, 4, 3, 2, *[0] * 32], [(2, 39, 6.5)])
    search, _, scorer, reported_steps = run_search(score_subset, 40, StoppingCriterion(7))
    assert [step.moved_indices[0] for step in search.steps[1:]] == [0, 1, 2, 39, 3, 4, 5]
    # The path without the interaction is reported up to where the two diverge, only once.
    assert [step.moved_indices[0] for step in reported_steps].count(0) == 1
    assert len(scorer.fits) < 0.3 * 3 * sum(range(34, 41))


def test_idle_cores_save_calls_and_change_no_result():
    score_subset = create_score(np.random.default_rng(0).exponential(size=12) ** 3)
    (few_cores, _, scorer, _), (many_cores, _, parallel_scorer, _) = (
        run_search(score_subset, 12, StoppingCriterion(5), free_fit_count=n) for n in (1, 64)
    )
    assert few_cores.trials == many_cores.trials
    assert parallel_scorer.call_count <= 1 + 5 < scorer.call_count


@pytest.mark.parametrize(
    ("fold_count", "event_count", "expected"),
    [(1, 1e6, []), (3, 1e6, [1, 2]), (10, 1e6, [1, 2, 4, 8]), (10, 60, [4, 8]), (3, 25, [])],
)
def test_the_first_folds_hold_enough_events(fold_count, event_count, expected):
    assert compute_fold_counts(fold_count, event_count) == expected


@pytest.fixture(scope="module")
def frame(spark):
    """x0 to x3 are relevant, x3 only with x1. `flag` is 1 in 45 rows."""
    rng = np.random.default_rng(0)
    x, flag = rng.normal(size=(10, 6000)), 1.0 * (np.arange(6000) < 45)
    log_odds = 1.5 * x[0] + x[1] + 0.6 * x[2] + 1.5 * x[1] * x[3]
    table = pd.DataFrame(x.T).add_prefix("x").assign(flag=flag, time=np.arange(6000))
    return spark.createDataFrame(table.assign(label=1.0 * (log_odds > rng.logistic(size=6000))))


def fit_selector(frame, estimator, **params):
    params = {"inputCols": ["x*", "flag"], "evaluator": BinaryClassificationEvaluator()} | params
    return SequentialFeatureSelector(estimator=estimator, **params).fit(frame)


@pytest.mark.parametrize(
    "params", [{"numFeatures": 4}, {}, {"numFeatures": 9, "direction": "backward"}], ids=str
)
def test_a_small_table_is_raced_to_the_exact_history(frame, params):
    raced, exact = (
        fit_selector(frame, GBTClassifier(seed=0), racing=racing, **params)
        for racing in (True, False)
    )
    pd.testing.assert_frame_equal(raced.history, exact.history)
    assert {"x0", "x1", "x2", "x3"} <= set(raced.selectedCols)
    assert set(exact.report().rowsScored) == {6000}
    if params:  # The default stop reports a step on which all candidates are noise, and tie.
        assert raced.report().rowsScored.min() < 6000


def test_a_rare_flag_needs_more_folds_and_time_folds_are_not_raced(frame):
    report = fit_selector(frame, GBTClassifier(), numFeatures=1).report().set_index("feature")
    assert report.rowsScored[["x0", "flag", "x9"]].tolist() == [6000, 4000, 2000]
    model = fit_selector(frame, GBTClassifier(), numFeatures=1, timeCol="time")
    assert set(model.report().rowsScored) == {6000}


def test_mllib_fits_are_raced(frame):
    params = {"inputCols": ["x0", "x8", "x9"], "numFeatures": 1}
    raced = fit_selector(frame, LogisticRegression(), engine="spark", **params)
    assert raced.report().rowsScored.tolist() == [6000, 2000, 2000]
    expected = fit_selector(frame, LogisticRegression(), **params).history.foldScores[0]
    assert raced.history.foldScores[0] == pytest.approx(expected)
