"""The default stop: its statistic against scipy, and its selections over many seeded tables."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from sparkfs._core.arrays import hash_keys
from sparkfs._data.batch import Batch
from sparkfs._models.linear.families import Binomial
from sparkfs._validation.folds import JACKKNIFE_GROUP_COUNT, Folds
from sparkfs._validation.metrics import AreaUnderCurve, RegressionMetric
from sparkfs._validation.paired_test import (
    STEP_FALSE_POSITIVE_RATE,
    PairedTest,
    compute_pseudo_values,
)
from sparkfs.sequential.stepwise import StepwiseSearch, StoppingCriterion
from tests.boruta.test_forest import run_rounds
from tests.models.linear.scorers import GAUSSIAN, create_design
from tests.models.linear.scorers import create_scorer as make_scorer


def create_folds(fold_count=3):
    return replace(
        Folds.create_random(fold_count, lambda batch: batch.keys, {}),
        jackknife_group_count=JACKKNIFE_GROUP_COUNT // fold_count,
    )


def test_pseudo_values_of_a_mean_are_the_group_means():
    group_means = np.random.default_rng(0).normal(size=(3, 8))
    jackknife_means = (group_means.sum(axis=1, keepdims=True) - group_means) / 7
    np.testing.assert_allclose(
        compute_pseudo_values(group_means.mean(axis=1), jackknife_means), group_means.ravel()
    )


@pytest.mark.parametrize("comparison_count", [1, 20])
def test_a_non_smooth_score_has_the_critical_value_of_a_t_test(comparison_count):
    gains = np.resize([1.3, -0.7, 0.2, -1.3], JACKKNIFE_GROUP_COUNT)
    required_gain = (
        PairedTest(create_folds(), is_smooth=False, is_loss=False)
        .compare(gains, 1, comparison_count)
        .required_gain
    )
    critical_value = stats.t.isf(
        STEP_FALSE_POSITIVE_RATE / (comparison_count + 2), JACKKNIFE_GROUP_COUNT - 1
    )
    assert required_gain == pytest.approx(critical_value * stats.sem(gains), rel=0.04)


@pytest.mark.parametrize("is_base_empty", [False, True])
def test_a_loss_has_one_critical_value_for_every_model_and_subset(is_base_empty):
    gains = np.resize([1.3, -0.7, 0.2, -1.3], JACKKNIFE_GROUP_COUNT)
    linear = PairedTest(create_folds(), True)
    trees = replace(linear, is_smooth=False)
    assert trees.compare(gains, 1, 20, is_base_empty) == linear.compare(gains, 1, 20)


def test_auc_of_one_noise_column_has_the_nominal_false_positive_rate():
    rng, test = np.random.default_rng(0), PairedTest(create_folds(), is_smooth=True, is_loss=False)
    # By column, fold, group, class and row. The class means determine the slope's sign.
    x = rng.normal(size=(4000, 3, 8, 2, 10))
    shift = np.diff(x.mean(axis=(2, 4)))
    signs = np.sign(shift.sum(axis=1, keepdims=True) - shift)
    areas = (x[..., 1, :, None] > x[..., 0, None, :]).mean(axis=(-2, -1))
    results = [test.compare(g.ravel(), 1, 8, is_base_empty=True) for g in signs * (areas - 0.5)]
    acceptance_rate = np.mean([result.gain > result.required_gain for result in results])
    assert acceptance_rate == pytest.approx(STEP_FALSE_POSITIVE_RATE / (8 + 2), rel=0.35)


def test_logistic_regression_by_its_area_selects_little_of_pure_noise():
    folds, sizes = create_folds(), []
    test, keys = PairedTest(folds, True, is_loss=False), hash_keys(np.arange(400, dtype="u8"), 0)
    for rng in map(np.random.default_rng, range(12)):
        batch = Batch(rng.normal(size=(400, 12)), keys, {"label": 1.0 * rng.integers(2, size=400)})
        area = AreaUnderCurve("areaUnderROC")
        scorer = make_scorer(batch, create_design([1] * 12), Binomial(), area, folds=folds)
        search = StepwiseSearch(scorer, 12, frozenset(), 1, test)
        step = search.run_stepwise(True, False, StoppingCriterion())
        sizes.append(len(search.steps[step].subset))
    assert np.mean(sizes) < 0.4


def test_one_outlier_group_does_not_change_the_decision():
    test = PairedTest(create_folds(), is_smooth=True)
    consistent_gain = test.compare(np.r_[1e6, np.linspace(1, 2, 23)], 1, 50)
    outlier_gain = test.compare(np.r_[1e6, np.linspace(-1, 1, 23)], 1, 50)
    assert consistent_gain.gain > consistent_gain.required_gain
    assert outlier_gain.gain < outlier_gain.required_gain


WEAK_SLOPES = [6 / 5000**0.5] * 3
"""Three signals with a t-statistic of 6 in 5,000 rows."""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row_count", "column_count", "slopes", "options"),
    [
        (5000, 50, np.linspace(1, 0.5, 8), {}),
        (2000, 300, np.linspace(1, 0.5, 8), {"seeds": 5}),
        (2000, 30, [], {}),
        (5000, 20, WEAK_SLOPES, {}),
        (5000, 20, WEAK_SLOPES, {"forward": False}),
        (5000, 20, WEAK_SLOPES, {"floating": True}),
        (5000, 20, WEAK_SLOPES, {"folds": create_folds(1)}),
        (5000, 20, [0.2] * 3, {"folds": Folds.from_times(3, np.arange(5000.0), 8)}),
        (150, 10, [1, 0.6, 0.5], {"metric": "r2"}),
        (3000, 20, [1, 1, 1], {"skew": 2}),
    ],
)
def test_the_default_stop_keeps_the_signals_and_little_noise(
    row_count, column_count, slopes, options
):
    folds, metric = options.get("folds", create_folds()), options.get("metric", "rmse")
    design, test = create_design([1] * column_count), PairedTest(folds, True)
    missed_count, false_counts = 0, []
    for seed in range(options.get("seeds", 20)):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(row_count, column_count))
        x = np.exp(options["skew"] * x) if "skew" in options else x
        # With no sample correlation in the noise, a signal has exactly its intended t-statistic.
        signals, noise = x[:, : len(slopes)], rng.normal(size=row_count)
        noise -= signals @ np.linalg.lstsq(signals, noise, rcond=None)[0]
        roles = {
            "label": signals @ slopes + noise,
            "time": np.arange(row_count),
        }
        batch = Batch(x, hash_keys(np.arange(row_count, dtype=np.uint64), 0), roles)
        scorer = make_scorer(batch, design, GAUSSIAN, RegressionMetric(metric), folds=folds)
        search = StepwiseSearch(
            scorer, column_count, frozenset(), 1 if metric == "r2" else -1, test
        )
        step = search.run_stepwise(
            options.get("forward", True), options.get("floating", False), StoppingCriterion()
        )
        missed_count += len(set(range(len(slopes))) - search.steps[step].subset)
        false_counts.append(len(search.steps[step].subset - set(range(len(slopes)))))
    assert missed_count <= (slopes is WEAK_SLOPES)
    assert np.mean(false_counts) < 0.4


@pytest.mark.outside_ci
@pytest.mark.parametrize("slopes", [WEAK_SLOPES, []], ids=["weak signals", "pure noise"])
def test_relevance_adds_little_noise_to_the_default_stop(slopes):
    folds, signals, subsets = create_folds(), set(range(len(slopes))), []
    test, keys = PairedTest(folds, True), hash_keys(np.arange(5000, dtype=np.uint64), 0)
    for rng in map(np.random.default_rng, range(200)):
        x, noise = rng.normal(size=(5000, 20)), rng.normal(size=5000)
        effects = x[:, : len(slopes)]
        y = effects @ slopes + noise - effects @ np.linalg.lstsq(effects, noise, rcond=None)[0]

        def find_relevant(x=x, y=y):
            return frozenset(np.flatnonzero(run_rounds(x, y).resolve_tentative()).tolist())

        batch, metric = Batch(x, keys, {"label": y}), RegressionMetric("rmse")
        scorer = make_scorer(batch, create_design([1] * 20), GAUSSIAN, metric, folds=folds)
        search = StepwiseSearch(
            scorer, 20, frozenset(), -1, test, find_relevant_indices=find_relevant
        )
        step = search.run_stepwise(True, False, StoppingCriterion())
        subsets.append(search.steps[step].subset)
    detection_rate = np.mean([signals <= subset for subset in subsets])
    false_count = np.mean([len(subset - signals) for subset in subsets])
    print(f"{detection_rate=} {false_count=}")
    assert detection_rate >= 0.97
    assert false_count < 0.2
