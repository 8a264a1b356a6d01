"""Folds and jackknife groups, on synthetic keys."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkfs._core.arrays import hash_keys
from sparkfs._core.collection import DriverCollection
from sparkfs._data.batch import Batch
from sparkfs._validation.folds import Folds, collect_units_by_class, count_rows_by_cell


def create_batches(row_count, **roles):
    keys = hash_keys(np.arange(row_count, dtype=np.uint64), 0)
    batch = Batch(np.empty((row_count, 0)), keys, roles)
    return batch, DriverCollection.from_values(
        [batch.select_rows(slice(i, None, 3)) for i in range(3)]
    )


def create_folds(batches, seed, classes):
    def get_unit_keys(batch):
        return hash_keys(batch.roles.get("group", batch.keys), seed)

    return Folds.create_random(
        3, get_unit_keys, collect_units_by_class(batches, get_unit_keys, classes)
    )


def test_a_rare_class_is_stratified_over_jackknife_groups():
    _, batches = create_batches(2000, label=1.0 * (np.arange(2000) < 48))
    classes = np.array([0.0, 1.0])
    counts = count_rows_by_cell(
        batches, replace(create_folds(batches, 0, classes), jackknife_group_count=8), classes
    )
    assert (counts[..., 1] == 2).all()


def test_time_jackknife_groups_are_consecutive_periods():
    time = np.arange(320.0) // 2
    cells = Folds.from_times(3, time, jackknife_group_count=8).assign_cells(
        create_batches(320, time=time)[0]
    )
    assert cells.tolist() == np.repeat(np.arange(32), 10).tolist()


@pytest.mark.parametrize("row_count", [2000, 50_000])
def test_every_fold_has_rows_of_a_rare_class(row_count):
    _, batches = create_batches(row_count, label=1.0 * (np.arange(row_count) < 3))
    classes = np.array([0.0, 1.0])
    for seed in range(20):
        counts = count_rows_by_cell(batches, create_folds(batches, seed, classes), classes).sum(
            axis=1
        )
        assert counts[:, 1].tolist() == [1, 1, 1]
        assert np.ptp(counts[:, 0]) < 0.03 * row_count


@given(st.integers(-100, 100))
def test_groups_are_not_split_and_are_stratified(seed):
    customer = np.arange(60) // 5
    label = 1.0 * np.isin(np.arange(60), [0, 7, 31])
    batch, batches = create_batches(60, group=customer.astype(np.uint64), label=label)
    parts = create_folds(batches, seed, np.array([0.0, 1.0])).assign_parts(batch)
    assert len(set(zip(customer, parts, strict=True))) == 12
    assert np.bincount(parts).tolist() == [20, 20, 20]
    assert sorted(parts[label == 1]) == [0, 1, 2]


@given(st.lists(st.integers(1, 50), min_size=4, max_size=12))
def test_every_training_time_precedes_every_validation_time(rows_by_day):
    time = np.repeat(np.arange(len(rows_by_day), dtype=float), rows_by_day)
    folds = Folds.from_times(3, time)
    parts = folds.assign_parts(create_batches(len(time), time=time)[0])
    for training, validation in zip(folds.training_mask, folds.validation_part_ids, strict=True):
        assert time[training[parts]].max() < time[parts == validation].min()
