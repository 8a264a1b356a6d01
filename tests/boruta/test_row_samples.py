from unittest.mock import patch

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from sparkfs._core.arrays import hash_keys
from sparkfs.boruta.forest import MAX_SAMPLE_BYTES, BorutaForest
from sparkfs.boruta.row_samples import RowSample, RowSamplePlan


def create_rows(counts, groups=None):
    label = np.repeat(np.arange(len(counts)), counts)
    keys = hash_keys(np.arange(len(label), dtype=np.uint64), 0)
    return RowSample(keys.astype(np.uint8)[None], label, keys, group_keys=groups)


def split_into_samples(plan, chunks):
    pairs = [pair for chunk in chunks for pair in plan.split(chunk)]
    return [
        RowSample.concatenate([rows for k, rows in pairs if k == i])
        for i in range(plan.sample_count)
    ]


def test_samples_replicate_a_rare_class_and_partition_a_frequent_one():
    counts = np.array([20_000, 20, 3000])
    row_samples = split_into_samples(
        RowSamplePlan.from_counts(counts, sample_size=2000, max_rounds=100), [create_rows(counts)]
    )
    assert all(np.sum(row_sample.label == 1) == 20 for row_sample in row_samples)
    assert all(1800 < len(row_sample) < 4000 for row_sample in row_samples)
    majority_keys = np.concatenate(
        [row_sample.keys[row_sample.label == 0] for row_sample in row_samples]
    )
    assert len(majority_keys) == len(set(majority_keys)) == 20_000


@given(st.integers(0, 999), st.integers(1, 7))
def test_samples_are_independent_of_input_partitioning(seed, chunk_count):
    counts = np.array([700, 300])
    rows = create_rows(counts)
    plan = RowSamplePlan.from_counts(counts, sample_size=200, max_rounds=100)
    chunks = np.array_split(np.random.default_rng(seed).permutation(1000), chunk_count)
    for actual, expected in zip(
        split_into_samples(plan, map(rows.take, chunks)),
        split_into_samples(plan, [rows]),
        strict=True,
    ):
        assert np.array_equal(actual.keys, expected.keys)
        assert np.array_equal(actual.codes[0], actual.keys.astype(np.uint8))


@given(st.lists(st.integers(1, 10**10), min_size=1, max_size=30), st.integers(1, 20_000))
def test_samples_are_bounded_in_count_rows_and_bytes(counts, column_count):
    forest = BorutaForest(np.zeros(column_count, dtype=bool), len(counts), max_rows=150_000)
    plan = RowSamplePlan.from_counts(np.array(counts), forest.sample_size, max_rounds=100)
    assert plan.sample_count <= 100
    assert np.sum(counts / plan.partition_counts) <= min(400_000, MAX_SAMPLE_BYTES / column_count)


@given(st.integers(0, 999), st.integers(1, 7))
def test_sample_groups_takes_the_lowest_keys_in_any_input_order(seed, chunk_count):
    rng = np.random.default_rng(seed)
    rows = create_rows([1000], groups=rng.geometric(0.05, 1000).astype(np.uint64))
    with patch("sparkfs.boruta.row_samples._MAX_BUFFERED_ROWS", 100):
        actual = RowSample.sample_groups(
            map(rows.take, np.array_split(rng.permutation(1000), chunk_count)), 3
        )
    expected = pd.Series(rows.keys).groupby(rows.group_keys).nsmallest(3)
    assert actual.keys.tolist() == sorted(expected)
