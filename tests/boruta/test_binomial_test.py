import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom
from statsmodels.stats.multitest import fdrcorrection

from sparkfs.boruta.binomial_test import CONFIRMED_CODE, REJECTED_CODE, TENTATIVE_CODE, BorutaTest
from sparkfs.boruta.forest import compute_round_width

SHADOWS = [0.2, 1.0, 0.5]


def simulate_rounds(test, hits):
    """Run ``test``, with column j scoring a hit in the first ``hits[j]`` rounds."""
    for batch in test.generate_batches():
        active = test.active_indices
        for round_index in batch:
            if not test.is_finished:
                test.record_round(
                    active, np.append(2.0 * (round_index < np.array(hits))[active], SHADOWS)
                )
    return test


@pytest.mark.parametrize(("column_count", "min_rounds"), [(10, 10), (100, 14)])
def test_extreme_hit_counts_are_decided_at_min_rounds(column_count, min_rounds):
    hits = [100] + [0] * (column_count - 1)
    assert set(
        simulate_rounds(BorutaTest(column_count, max_rounds=min_rounds - 1), hits).decisions
    ) == {TENTATIVE_CODE}
    test = simulate_rounds(BorutaTest(column_count), hits)
    assert test.round_count == test.min_rounds == min_rounds
    assert test.decisions.tolist() == [CONFIRMED_CODE] + [REJECTED_CODE] * (column_count - 1)


@pytest.mark.parametrize(
    ("options", "reject", "confirm"),
    [({"correction": "bonferroni"}, 13, 37), ({"alpha": 0.05, "correction": "none"}, 18, 32)],
)
def test_bounds_after_fifty_rounds(options, reject, confirm):
    hits = [reject, reject + 1, confirm - 1, confirm] + [25] * 6
    test = simulate_rounds(BorutaTest(10, max_rounds=50, has_fixed_trials=True, **options), hits)
    assert test.compute_hit_bounds() == (reject, confirm)
    assert test.hit_counts.tolist() == hits
    assert test.decisions[:4].tolist() == [
        REJECTED_CODE,
        TENTATIVE_CODE,
        TENTATIVE_CODE,
        CONFIRMED_CODE,
    ]


@given(st.lists(st.integers(0, 30), min_size=1, max_size=12))
def test_fdr_is_benjamini_hochberg(hits):
    test = simulate_rounds(
        BorutaTest(len(hits), 30, alpha=0.05, correction="fdr", has_fixed_trials=True), hits
    )
    tails = {
        CONFIRMED_CODE: binom.sf(np.array(hits) - 1, 30, 0.5),
        REJECTED_CODE: binom.cdf(hits, 30, 0.5),
    }
    for decision, tail in tails.items():
        expected = fdrcorrection(tail)[1] < 0.05
        assert np.array_equal(test.decisions == decision, expected)


@given(st.lists(st.integers(0, 30), min_size=1, max_size=12))
def test_the_default_correction_is_holm(hits):
    test = simulate_rounds(BorutaTest(len(hits), 30, has_fixed_trials=True), hits)
    p_values = binom.cdf(np.minimum(hits, 30 - np.array(hits)), 30, 0.5)
    is_below = np.sort(p_values) < 0.01 / np.arange(len(hits), 0, -1)
    is_decided = np.logical_and.accumulate(is_below)[p_values.argsort().argsort()]
    assert np.array_equal(test.decisions, is_decided * np.sign(np.array(hits) - 15))


@pytest.mark.parametrize(("correction", "alpha"), [("holm", 0.01), ("bonferroni", 0.01 / 500)])
def test_a_borderline_column_is_decided_sooner_with_holm(correction, alpha):
    test = BorutaTest(500, max_rounds=100, correction=correction)
    while not test.is_finished:
        is_hit = (np.arange(500) == 0) & (test.round_count % 4 == 3)
        test.record_round(np.arange(500), np.append(2.0 * is_hit, SHADOWS))
    expected = next(n for n in range(16, 100) if binom.cdf(n // 4, n, 0.5) < alpha)
    assert test.round_count == expected
    assert set(test.decisions) == {REJECTED_CODE}


def test_a_hit_is_strictly_above_the_percentile_and_above_zero():
    test = BorutaTest(3, percentile=50)
    test.record_round(np.arange(3), np.array([0.5, 0.5 + 1e-13, 0.6, *SHADOWS]))
    test.record_round(np.arange(3), np.array([-0.1, 0.0, 0.1, -1.0, -2.0, -3.0]))
    assert test.hit_counts.tolist() == [0, 0, 2]
    assert test.thresholds == [0.5, 0.0]


def test_rejected_column_is_inactive_unless_required():
    test = BorutaTest(3, max_rounds=20, required_indices=[1])
    for round_index in range(20):
        test.record_round(np.arange(3), np.array([0.0, 0.0, 1.5 * (round_index % 3 > 0), *SHADOWS]))
    assert test.active_indices.tolist() == [1, 2]
    assert np.isfinite(test.importances).sum(axis=0).tolist() == [9, 20, 20]
    assert test.is_above_median_threshold().tolist() == [False, False, True]


@given(st.integers(1, 20_000))
def test_shadow_count_is_at_least_150_and_the_column_count(column_count):
    assert compute_round_width(column_count) - column_count >= max(column_count, 150)


def test_small_table_gets_four_shadows_per_candidate():
    assert [compute_round_width(100, row_count) - 100 for row_count in (200, 200_000)] == [412, 156]
