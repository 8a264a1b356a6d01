"""The power and false positive rate of the built-in forest, without Spark."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.datasets import make_friedman1

from sparkfs._core.arrays import hash_keys
from sparkfs._data.label_codes import RankTarget
from sparkfs._models.tree.binning import BinMapper
from sparkfs.boruta.binomial_test import CONFIRMED_CODE, TENTATIVE_CODE, BorutaTest
from sparkfs.boruta.forest import BorutaForest, combine_level_importances
from sparkfs.boruta.row_samples import RowSample

WEIGHTS = np.array([1, 0.7, 0.5, 0.3, 0.2])


def create_forest(x, y, categorical=(), weights=None, groups=None, times=None, **options):
    is_categorical = np.isin(np.arange(x.shape[1]), categorical)
    codes = BinMapper.fit(x.T, np.fmin.reduce(x), np.fmax.reduce(x), is_categorical).encode(x)
    is_continuous = y.dtype == float
    label = (
        RankTarget.from_sample(y, y.min(), y.max()).encode_label(y)
        if is_continuous
        else y.astype(np.int64)
    )
    keys = hash_keys(np.arange(len(y), dtype=np.uint64), 0)
    class_count = 0 if is_continuous else label.max() + 1
    forest = BorutaForest(is_categorical, class_count, 150_000, row_count=len(y), **options)
    return forest, RowSample.concatenate([RowSample(codes, label, keys, weights, groups, times)])


def run_rounds(x, y, rounds=100, **options):
    return run_forest(*create_forest(x, y, **options), rounds)


def run_forest(forest, row_sample, max_rounds):
    levels = ["rows"] if row_sample.group_keys is None else ["between groups", "within groups"]
    forests = [replace(forest, level=level) for level in levels]
    timelines = [forest.build_timelines(row_sample) for forest in forests]
    test = BorutaTest(len(row_sample.codes), max_rounds)
    while not test.is_finished:
        active_indices, round_index = test.active_indices, test.round_count
        importances = [
            sum(
                forest.compute_importances(
                    row_sample, active_indices, round_index, slice(None), level_timelines
                ).values()
            )
            for forest, level_timelines in zip(forests, timelines, strict=True)
        ]
        test.record_round(
            active_indices, combine_level_importances(importances, len(active_indices))
        )
    return test


def find_confirmed(x, y, **options):
    return np.flatnonzero(run_rounds(x, y, **options).decisions == CONFIRMED_CODE).tolist()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_weak_binary_signal_among_continuous_noise_and_an_id(rng):
    x, y = rng.normal(size=(2000, 20)), rng.random(2000) < 0.5
    x[:, 0], x[:, 1] = y ^ (rng.random(2000) > 0.58), rng.permutation(2000)
    assert find_confirmed(x, y, categorical=[1]) == [0]


@pytest.mark.slow
@pytest.mark.parametrize("permutation", [False, True])
def test_a_heavy_tailed_label(rng, permutation):
    x = rng.normal(size=(5000, 20))
    y = x[:, :5] @ WEIGHTS + rng.standard_cauchy(5000)
    actual = find_confirmed(x, y, is_permutation=permutation)
    assert actual[:4] == [0, 1, 2, 3]
    assert actual[4:] == [4] or (permutation and not actual[4:])


def test_a_hundred_positives_in_100k_rows(rng):
    x = rng.normal(size=(100_000, 20))
    odds = x[:, :5] @ WEIGHTS + rng.logistic(size=100_000)
    assert {0, 1} <= set(find_confirmed(x, odds > np.sort(odds)[-101])) <= set(range(5))


@pytest.mark.slow
def test_a_pure_interaction_beside_strong_main_effects(rng):
    x = rng.normal(size=(5000, 20))
    odds = 1.5 * np.sign(x[:, 0] * x[:, 1]) + x[:, 2:5].sum(axis=1)
    assert find_confirmed(x, odds > rng.logistic(size=5000)) == [0, 1, 2, 3, 4]


def test_fifth_order_interaction_is_confirmed(rng):
    x = rng.normal(size=(20_000, 20))
    high = x[:, :4] > 0.3
    y = 3 * high.all(axis=1) * np.sign(x[:, 4]) + high.sum(axis=1) + rng.normal(size=20_000) > 1.5
    assert find_confirmed(x, y) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("class_count", [3, 30])
def test_indicator_of_a_rare_class_is_confirmed(rng, class_count):
    x, y = rng.normal(size=(6000, 8)), rng.integers(1, class_count, size=6000)
    y[:60] = 0
    x[:, 0] += 3 * (y == 0)
    x[:, 1] += y % 2
    assert find_confirmed(x, y, tree_count=32) == [0, 1]


def test_rare_high_low_and_missing_values_are_detected(rng):
    x, rare = rng.normal(size=(30_000, 8)), rng.random((3, 30_000)) < 0.003
    x[:, 0], x[:, 1], x[rare[2], 2] = rare[0], ~rare[1], np.nan
    assert find_confirmed(x, rng.random(30_000) < 0.2 + 0.7 * rare.any(axis=0)) == [0, 1, 2]


def test_a_label_that_is_nearly_always_zero(rng):
    x = rng.normal(size=(30_000, 8))
    y = (x[:, 0] + rng.normal(size=30_000) > 4) * rng.lognormal(size=30_000)
    assert find_confirmed(x, y) == [0]


def test_low_weight_rows_do_not_affect_the_selection(rng):
    x, is_first_half = rng.normal(size=(2000, 6)), np.arange(2000) < 1000
    y = np.where(is_first_half, x[:, 0], x[:, 1]) > rng.logistic(size=2000)
    assert find_confirmed(x, y, tree_count=32) == [0, 1]
    assert find_confirmed(x, y, tree_count=32, weights=np.where(is_first_half, 1e9, 1e5)) == [0]


def test_groups_reject_entity_level_noise(rng):
    customer = np.repeat(np.arange(3000), 10)
    x = rng.normal(size=(3000, 21))[customer]
    y = x[:, 0] > 2 * rng.normal(size=3000)[customer]
    assert find_confirmed(x, y, groups=hash_keys(customer.astype(np.uint64), 0)) == [0]
    assert len(find_confirmed(x, y)) > 1


@pytest.mark.slow
def test_group_dependent_columns_are_also_tested_within_groups(rng):
    store = np.arange(20_000) // 400
    x = rng.normal(size=(20_000, 8)) + rng.normal(size=(50, 8))[store]
    odds = x[:, 0] + 0.15 * x[:, 1] + rng.normal(size=50)[store]
    groups = hash_keys(store.astype(np.uint64), 0)
    assert find_confirmed(x, odds > rng.logistic(size=20_000), groups=groups) == [0, 1]


def test_null_importance_is_unbiased_by_column_type(rng):
    x = rng.normal(size=(1000, 400))
    x[:, :100] = x[:, :100] > 0
    x[:, 100:200] = rng.integers(200, size=(1000, 100))
    x[:, 200:300][rng.random((1000, 100)) < 0.3] = np.nan
    forest, row_sample = create_forest(x, rng.random(1000) < 0.5, categorical=range(100, 200))
    importances = sum(
        forest.compute_importances(row_sample, np.arange(400), 0, slice(None)).values()
    )
    is_top_decile = importances[:400] > np.quantile(importances[:400], 0.9)
    assert is_top_decile.reshape(4, 100).sum(axis=1).max() < 20


def compute_selected_mask(x, y, **options):
    test = run_rounds(x, y, **options)
    return (test.decisions == CONFIRMED_CODE) | (
        (test.decisions == TENTATIVE_CODE) & test.is_above_median_threshold()
    )


def test_weak_signal_beside_strong_ones_on_few_rows(rng):
    x = rng.normal(size=(400, 6))
    x[:, :3] = x[:, :3] > 0
    y = x[:, :3] @ [8, 4, 0.8] + rng.normal(size=400) / 2
    assert abs(np.corrcoef(x[:, 2], y)[0, 1]) < 2.5 / np.sqrt(400)  # Not significant marginally.
    assert find_confirmed(x, y) == [0, 1, 2]


def test_a_u_shape_on_few_rows(rng):
    x = rng.uniform(-1, 1, size=(200, 6))
    assert find_confirmed(x, x[:, 0] ** 2 + 0.7 * rng.normal(size=200)) == [0]


def test_missing_values_do_not_mask_a_narrow_low_range(rng):
    x = rng.uniform(size=(900, 6))
    x[:200, 0] = np.nan
    probability = np.select([np.isnan(x[:, 0]), x[:, 0] < 0.07], [0.36, 0.8], 0.37)
    assert find_confirmed(x, rng.random(900) < probability) == [0]


@pytest.mark.slow
def test_friedmans_first_function_on_200_rows():
    tables = [make_friedman1(200, 50, noise=1.0, random_state=seed) for seed in range(200, 220)]
    actual = np.array([compute_selected_mask(x, y, rounds=40) for x, y in tables])
    assert actual[:, :5].sum(axis=1).mean() >= 4
    assert actual[:, 5:].sum(axis=1).mean() <= 0.25


@pytest.mark.slow
@pytest.mark.parametrize(
    "label",
    [
        lambda rng: rng.random(250) < 0.04,
        lambda rng: rng.poisson(0.5, 250) * 1.0,
        lambda rng: rng.integers(5, size=250),
    ],
    ids=["rare class", "counts", "five classes"],
)
def test_noise_of_every_kind_is_seldom_selected(label):
    false_positive_count, size = 0, (250, 5)
    for seed in range(30):
        rng = np.random.default_rng(seed)
        incomplete = np.where(rng.random(size) < 0.3, np.nan, rng.normal(size=size))
        x = np.c_[
            rng.integers(8, size=size), rng.poisson(0.2, size), rng.random(size) < 0.03, incomplete
        ]
        false_positive_count += compute_selected_mask(
            x, label(rng), rounds=40, categorical=range(5), seed=seed
        ).sum()
    assert false_positive_count / 30 <= 0.15


def test_bag_importances_are_independent_of_bag_slice(rng):
    x = rng.normal(size=(300, 4))
    forest, row_sample = create_forest(x, x[:, 0] > 0)
    all_bags, odd_bags = (
        forest.compute_importances(row_sample, np.arange(4), 3, slice(k, None, k + 1))
        for k in (0, 1)
    )
    assert list(odd_bags) == [1, 3, 5, 7]
    assert all(np.array_equal(odd_bags[index], all_bags[index]) for index in odd_bags)
    assert not np.array_equal(all_bags[0], all_bags[1])


@pytest.mark.outside_ci
def test_pure_noise_is_seldom_confirmed():
    false_positive_count = 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        false_positive_count += len(
            find_confirmed(rng.normal(size=(500, 50)), rng.random(500) < 0.5, seed=seed)
        )
    assert false_positive_count / 30 <= 0.15


@pytest.mark.outside_ci
def test_correlated_noise_beside_strong_signals_is_seldom_confirmed():
    false_positive_count = 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(1000, 45))
        x[:, 5:] += 3 * rng.normal(size=(1000, 5)).repeat(8, axis=1)
        actual = find_confirmed(x, 1.5 * x[:, :5].sum(axis=1) > rng.logistic(size=1000), seed=seed)
        assert actual[:5] == [0, 1, 2, 3, 4]
        false_positive_count += len(actual) - 5
    assert false_positive_count / 30 <= 0.15


def test_permutation_detects_an_effect_on_the_label_tail(rng):
    x, y = rng.normal(size=(40_000, 10)), rng.normal(size=40_000)
    x[np.argsort(y)[-150:], 0] += 1.5
    assert find_confirmed(x, y, is_permutation=True, rounds=30) == [0]


def test_by_permutation_noise_within_groups_hits_no_more_often_than_a_shadow(rng):
    hits, groups = [], rng.integers(80, size=1000).astype(np.uint64)
    for round_index in range(40):
        x, y = rng.normal(size=(1000, 20)), rng.normal(size=80)[groups] + rng.normal(size=1000)
        forest, row_sample = create_forest(
            x, y, groups=groups, is_permutation=True, tree_count=16, level="within groups"
        )
        importances = sum(
            forest.compute_importances(row_sample, np.arange(20), round_index, slice(None)).values()
        )
        hits.append(importances[:20] > importances[20:].max())
    assert np.mean(hits) < 2 / (forest.width - 20)
