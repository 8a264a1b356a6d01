"""Moments, ranks, log bins and column ranges, against numpy, pandas and scipy."""

import functools
import operator

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from sparkfs._core.arrays import argsort_descending
from sparkfs._core.log_buckets import count_log_bins, to_log_bins
from sparkfs._core.moments import CenteredBlock, Moments
from sparkfs._data.statistics import ColumnRange
from sparkfs._models.linear.least_squares import MixedMoments
from sparkfs.correlation.spearman import compute_mid_ranks

seeds = st.integers(0, 10_000)


def merge_chunks(compute_state, x, rng):
    split_indices = np.unique(rng.integers(1, len(x), rng.integers(0, 8)))
    return functools.reduce(operator.add, map(compute_state, np.split(x, split_indices)))


def compute_moments(x):
    columns = CenteredBlock(x)
    return Moments.from_blocks(columns, columns)


@given(seeds, st.sampled_from([0, 0.2, 0.8]), st.sampled_from([0, 1e6, 1e12]))
def test_correlations_match_pandas_for_any_partitioning(seed, missing, offset):
    rng = np.random.default_rng(seed)
    x = rng.integers(0, rng.integers(1, 6, 6), (40, 6)).astype(float)
    x[rng.random(x.shape) < missing * rng.integers(0, 2, 6)] = np.nan
    actual = merge_chunks(compute_moments, x + offset, rng).compute_correlation()
    np.testing.assert_allclose(actual, pd.DataFrame(x).corr(), atol=1e-12)


@given(seeds)
def test_a_sentinel_outside_the_shared_rows_costs_no_accuracy(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(60, 3)) + rng.normal(size=(60, 1))
    x[:, 2] = 0.1
    is_missing = rng.random(60) < 0.4
    x[is_missing] = [1e8, np.nan, 7.0]
    actual = merge_chunks(compute_moments, x, rng).compute_correlation()
    assert actual[0, 1] == pytest.approx(np.corrcoef(x[~is_missing, :2].T)[0, 1], abs=1e-7)
    assert np.isnan(actual[1, 2])


@given(seeds)
def test_weighted_moments_match_numpy(seed):
    rng = np.random.default_rng(seed)
    x, w = rng.normal(size=(30, 5)), rng.random(30)
    actual = Moments.from_blocks(CenteredBlock(x[:, :2], w), CenteredBlock(x[:, 2:], w))
    expected = np.cov(x.T, aweights=w, bias=True)[:2, 2:]
    np.testing.assert_allclose(actual.cross_product / actual.pair_weights, expected, atol=1e-14)


@given(st.lists(st.sampled_from([np.nan, -1.0, 0.0, -0.0, 2.5, 7.0]), min_size=1))
def test_mid_ranks_match_scipy(values):
    x = np.array(values)
    np.testing.assert_array_equal(compute_mid_ranks(x) + 0.5, stats.rankdata(x, nan_policy="omit"))


@given(st.lists(st.floats(allow_nan=False), min_size=2))
def test_log_bins_are_monotonic_and_in_range(values):
    cells = to_log_bins(np.sort(values), precision_bits=5)
    assert (np.diff(cells) >= 0).all()
    assert 0 <= cells[0] <= cells[-1] < count_log_bins(5)


@given(seeds)
def test_ranges_match_pandas_for_any_partitioning(seed):
    rng = np.random.default_rng(seed)
    x = rng.choice([0, 1, 2, np.nan], (80, 6), p=[0.6, 0.02, 0.18, 0.2]) * rng.integers(0, 2, 6)
    ranges, table = merge_chunks(ColumnRange.from_matrix, x, rng), pd.DataFrame(x)
    np.testing.assert_array_equal([ranges.value_count, ranges.high], [table.count(), table.max()])
    np.testing.assert_array_equal(ranges.is_binary, table.nunique() == 2)


def test_rounding_does_not_break_ties():
    assert argsort_descending(np.array([1.0, np.nan, 1 + 1e-12, 2.0, 1 + 1e-9])).tolist() == [
        3,
        4,
        0,
        2,
        1,
    ]


@given(seeds, st.sampled_from([0.3, 0.99, 1]), st.booleans())
def test_one_hot_columns_have_numpys_covariances_and_a_constant_one_has_none(
    seed, fraction, weighted
):
    rng = np.random.default_rng(seed)
    rows = np.c_[
        rng.normal(1e6, 1, 200),
        rng.choice(3, 200, p=[1 - fraction, fraction, 0]),
        rng.integers(3, 7, 200),
        rng.random(200) if weighted else np.ones(200),
    ]
    is_number = np.arange(8) == 3

    def compute_state(part):
        numbers = CenteredBlock(part[:, :1], part[:, 3] if weighted else None)
        return MixedMoments.from_codes(numbers, part[:, 1:3].astype(int), 7)

    actual = merge_chunks(compute_state, rows, rng).compute_covariances(is_number)
    dense = np.insert(np.eye(7)[rows[:, 1:3].astype(int)].sum(axis=1), 3, rows[:, 0], axis=1)
    expected = np.cov(dense.T, aweights=rows[:, 3], ddof=0)
    np.testing.assert_allclose(actual.matrix, expected, atol=1e-9)
    np.testing.assert_allclose(actual.mean, np.average(dense, 0, rows[:, 3]), atol=1e-12)
    np.testing.assert_array_equal(actual.matrix.diagonal() == 0, np.ptp(dense, axis=0) == 0)
