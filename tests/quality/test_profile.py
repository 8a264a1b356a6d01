"""The sketch and the exact count against pandas, and the collision estimate against simulation."""

import functools
import operator
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkfs._core.collection import DriverCollection
from sparkfs._data.statistics import ColumnRange
from sparkfs.quality import identifier_tests
from sparkfs.quality.columns import SparseColumns
from sparkfs.quality.profile import ColumnProfile, compute_exact_counts
from sparkfs.quality.sketch import Sketch


def create_edge_cases(row_count, seed):
    rng = np.random.default_rng(seed)
    x = np.column_stack(
        [
            rng.normal(size=row_count),
            rng.integers(-3, 40, row_count),
            np.where(rng.random(row_count) < 0.4, 7.5, rng.normal(size=row_count)),
            rng.choice([0.0, -0.0, 1.0], row_count),
            rng.choice([np.nan, 1.0], row_count),
            np.zeros(row_count),
            np.full(row_count, np.nan),
            np.arange(row_count),
        ]
    )
    return x, rng.integers(1, 5, row_count) / 4


def to_sparse_columns(x, roles, is_null=None):
    is_null = np.zeros(len(x), dtype=bool) if is_null is None else is_null
    indices = np.nonzero((x != 0) & ~is_null[:, None])
    return SparseColumns.from_entries(*indices, x[indices], x.shape[1], is_null, roles)


def compute_profile(x, weights, capacity, task_count=1, convert=SparseColumns.from_dense):
    sketches = []
    for indices in np.array_split(np.arange(len(x)), task_count):
        sketches.append(Sketch.create_empty(x.shape[1], capacity))
        for chunk in np.array_split(indices, 2):
            sketches[-1] = sketches[-1].add_rows(convert(x[chunk], {"weight": weights[chunk]}))
    return ColumnProfile.from_sketch(functools.reduce(operator.add, sketches))


def compute_dominant(x, weights):
    fractions = pd.Series(weights / weights.sum())
    return np.array([fractions.groupby(column + 0.0, dropna=False).sum().max() for column in x.T])


@given(
    st.integers(20, 300),
    st.integers(1, 5),
    st.sampled_from([SparseColumns.from_dense, to_sparse_columns]),
)
def test_few_values_are_counted_exactly(row_count, task_count, convert):
    x, weights = create_edge_cases(row_count, seed=row_count)
    actual = compute_profile(x, weights, 300, task_count, convert)
    assert not actual.is_estimated.any()
    np.testing.assert_array_equal(actual.distinct_count, pd.DataFrame(x).nunique())
    np.testing.assert_allclose(actual.dominant_fraction, compute_dominant(x, weights))
    np.testing.assert_allclose(actual.missing_fraction, np.average(np.isnan(x), 0, weights))


@given(
    st.integers(100, 1000),
    st.integers(2, 7),
    st.sampled_from([SparseColumns.from_dense, to_sparse_columns]),
)
def test_estimates_are_independent_of_row_order_and_partitioning(row_count, task_count, convert):
    x, weights = create_edge_cases(row_count, seed=row_count)
    order = np.random.default_rng(0).permutation(row_count)
    expected = compute_profile(x, weights, 32)
    actual = compute_profile(x[order], weights[order], 32, task_count, convert)
    assert expected.is_estimated[[0, 2, 7]].all()
    low, high = expected.dominant_bounds
    np.testing.assert_allclose(
        np.clip(compute_dominant(x, weights), low, high), compute_dominant(x, weights)
    )
    np.testing.assert_equal(vars(expected), vars(actual))


def test_estimates_are_close():
    x, weights = create_edge_cases(100_000, seed=0)
    actual = compute_profile(x, weights, 1024, task_count=3)
    np.testing.assert_allclose(actual.distinct_count, pd.DataFrame(x).nunique(), rtol=0.12)
    np.testing.assert_allclose(actual.dominant_fraction, compute_dominant(x, weights), atol=0.001)


def test_a_row_of_negligible_weight_is_counted():
    x, weights = np.array([[5.0, np.nan]] * 9 + [[6.0, 1.0]]), np.r_[np.ones(9), 1e-30]
    actual = compute_profile(x, weights, 32)
    assert max(*actual.dominant_fraction, *actual.missing_fraction) < 1


def test_the_exact_count_in_many_parts(monkeypatch):
    monkeypatch.setattr("sparkfs.quality.profile._ROWS_PER_PART", 100)
    x, weights = create_edge_cases(700, seed=1)
    actual, slots = compute_profile(x, weights, 32), list(range(x.shape[1]))
    parts = [to_sparse_columns(x[i::3], {"weight": weights[i::3]}) for i in range(3)]
    for slot, count in compute_exact_counts(
        DriverCollection.from_values(parts, 2), slots, len(x)
    ).items():
        actual.set_exact_counts(slot, count)
    np.testing.assert_array_equal(actual.distinct_count, pd.DataFrame(x).nunique())
    np.testing.assert_allclose(actual.dominant_fraction, compute_dominant(x, weights))


@given(st.integers(0, 99))
def test_sparse_and_dense_column_ranges_are_equal(seed):
    rng = np.random.default_rng(seed)
    x, is_null = rng.choice([-1, 0, 0, 2, 3, np.nan], (4, 30)), rng.random(4) < 0.3
    x[is_null] = np.nan
    np.testing.assert_equal(
        vars(to_sparse_columns(x, {}, is_null).compute_ranges()), vars(ColumnRange.from_matrix(x))
    )


@pytest.mark.parametrize("sigma", [0.3, 1.0])
def test_estimated_collisions_match_observed_collisions(sigma):
    values = np.random.default_rng(0).lognormal(15, sigma, 50_000).round()
    distinct, counts = np.unique(values, return_counts=True)
    pairs = np.sum(counts * (counts - 1) / 2)
    assert identifier_tests.estimate_collisions(distinct[::2], len(values)) == pytest.approx(
        pairs, rel=0.25
    )


def test_distinct_random_amounts_are_never_ids():
    rng, checked_count = np.random.default_rng(0), 0
    for _ in range(3000):
        row_count = int(10 ** rng.uniform(1, 3.3))
        values = (
            rng.lognormal(0, rng.uniform(0.1, 3), row_count) * row_count**2 * rng.random()
        ).round()
        if len(np.unique(values)) == row_count:
            checked_count += 1
            assert (
                identifier_tests.estimate_collisions(values, row_count)
                < identifier_tests.MIN_EXPECTED_COLLISIONS
            )
    assert checked_count > 1000


def test_wide_statistics_pickle_compactly_and_losslessly():
    rng, width = np.random.default_rng(0), 100_000
    row, slot = rng.integers(700, size=20_000), (width * rng.random(20_000) ** 9).astype(int)
    values = np.where(slot % 2, 1.0, rng.normal(size=len(slot)))
    columns = SparseColumns.from_entries(row, slot, values, width, np.zeros(700, dtype=bool), {})
    sketch = Sketch.create_empty(width, 32).add_rows(columns)
    for state, max_ratio in ((sketch, 0.5), (ColumnProfile.from_sketch(sketch), 0.75)):
        pickled = pickle.dumps(state)
        assert len(pickled) < max_ratio * len(pickle.dumps(vars(state)))
        for name, restored in vars(pickle.loads(pickled)).items():
            np.testing.assert_array_equal(restored, getattr(state, name), strict=True)
