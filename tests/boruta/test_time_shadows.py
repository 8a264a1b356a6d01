"""Time shadows, and what the forest confirms with them, without Spark."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from benchmarks.time_shadows import generate_ar_series, measure_rates
from sparkfs.boruta.row_samples import RowSample, RowSamplePlan
from sparkfs.boruta.time_shadows import Timeline
from tests.boruta.test_forest import create_forest


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_inflation_matches_bartletts_formula(rng):
    phis = np.array([0.0, 0.5, 0.9])
    x = np.hstack([generate_ar_series(rng, (50_000, 1), phi) for phi in phis])
    y = generate_ar_series(rng, (50_000, 1), 0.8)[:, 0]
    _, row_sample = create_forest(x, y, times=np.arange(50_000.0))
    expected = (1 + 0.8 * phis) / (1 - 0.8 * phis)
    np.testing.assert_allclose(Timeline.from_sample(row_sample, 0).inflation, expected, rtol=0.1)


def test_a_shadow_keeps_values_and_autocorrelation_but_not_the_phase(rng):
    times = np.arange(4000.0)
    x = np.c_[generate_ar_series(rng, (4000, 1), 0.95), np.sin(times / 4)]
    _, row_sample = create_forest(x, rng.normal(size=4000), times=times)
    timeline = Timeline.from_sample(row_sample, 0)
    for source in range(2):
        shadows = timeline.shift_columns(row_sample.codes, np.full(50, source), rng)
        column = pd.Series(row_sample.codes[source, np.argsort(row_sample.times)])
        shadows = pd.DataFrame(shadows[:, np.argsort(row_sample.times)].T)
        assert (np.sort(column) == np.sort(shadows, axis=0).T).all()
        np.testing.assert_allclose(shadows.apply(pd.Series.autocorr), column.autocorr(), atol=0.01)
        assert shadows.corrwith(column).abs().max() < 0.8


def test_periods_of_unequal_size_are_not_split(rng):
    times = rng.geometric(0.1, 2000)
    x = np.c_[rng.normal(size=times.max() + 1)[times], rng.normal(size=2000)]
    _, row_sample = create_forest(x, rng.normal(size=2000), times=times * 1.0)
    by_period, by_row = Timeline.from_sample(row_sample, 0).shift_columns(
        row_sample.codes, np.arange(2), rng
    )
    assert pd.Series(by_period).groupby(row_sample.times).nunique().max() == 1
    assert np.mean(by_period == row_sample.codes[0]) < 0.5
    assert sorted(by_row) == sorted(row_sample.codes[1])


def test_a_shift_within_groups_keeps_each_value_in_its_group(rng):
    groups = np.r_[np.arange(1000) % 10, np.arange(10, 60)]  # 50 groups have one row.
    x = np.c_[rng.normal(size=1050), rng.normal(size=60)[groups]]
    roles = {"groups": groups.astype(np.uint64), "times": np.arange(1050.0)}
    _, row_sample = create_forest(x, rng.normal(size=1050), **roles)
    timeline = Timeline.from_sample(row_sample, 0, is_grouped=True)
    (shadow,) = timeline.shift_columns(row_sample.codes, np.array([0]), rng)
    assert sorted(zip(row_sample.group_keys, shadow, strict=True)) == sorted(
        zip(row_sample.group_keys, row_sample.codes[0], strict=True)
    )
    assert np.mean(shadow == row_sample.codes[0]) < 0.2
    assert timeline.inflation[1] == 0


def test_periods_span_equal_times_under_stratified_sampling(rng):
    times = np.arange(40_000.0)
    _, rows = create_forest(rng.normal(size=(40_000, 1)), times < 1000, times=times)
    plan = RowSamplePlan.from_counts(np.bincount(rows.label), sample_size=2000, max_rounds=1)
    ((_, row_sample),) = plan.split(rows)
    timeline = Timeline.from_sample(RowSample.concatenate([row_sample]), 2)
    assert row_sample.label.mean() > 0.4
    first_labels = row_sample.label[timeline.row_order[timeline.period_starts[:-1]]]
    assert first_labels.mean() == pytest.approx(1000 / 40_000, rel=0.5)


@pytest.mark.parametrize("time_count", [1, 50, 3000])
def test_times_change_nothing_on_independent_rows(rng, time_count):
    x, active_indices = rng.normal(size=(3000, 10)), np.arange(10)
    times = np.arange(3000.0) % time_count
    forest, row_sample = create_forest(
        x, x[:, 0] + rng.normal(size=3000), times=times, tree_count=8
    )
    actual = forest.compute_importances(
        row_sample, active_indices, 0, slice(None), forest.build_timelines(row_sample)
    )
    expected = forest.compute_importances(
        replace(row_sample, times=None), active_indices, 0, slice(None)
    )
    np.testing.assert_equal(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "faint signal beside walks",
        "season of 365 rows",
        "signal has phi 0.99, label drifts",
        "ties, 24 times",
        "panel, 100 groups",
    ],
)
def test_signals_are_selected_and_drifting_noise_is_not(name):
    false_positive_count, _, recall = measure_rates(name, range(1), tree_count=8)
    assert (false_positive_count, recall) == (0, 1)


@pytest.mark.outside_ci
@pytest.mark.parametrize("name", ["random walks", "phi 0.99"])
def test_autocorrelated_noise_is_seldom_confirmed(name):
    false_positive_count, _, recall = measure_rates(name, range(100, 120))
    assert false_positive_count <= 0.3
    assert recall == 1
