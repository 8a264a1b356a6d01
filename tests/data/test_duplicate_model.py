"""Detection of duplicate rows, and trimming of large weights."""

import numpy as np
import pandas as pd
import pytest

from sparkfs._core.arrays import hash_keys
from sparkfs._data.batch import Batch
from sparkfs._data.duplicate_model import DuplicateModel
from sparkfs._data.weights import compute_effective_size, compute_weight_cap

ROW_COUNT = 6000


def create_indexed_batch(x, y):
    frame = pd.DataFrame(np.c_[x, y])
    groups = frame.groupby(list(frame), dropna=False)
    content, copy = hash_keys(groups.ngroup().to_numpy(np.uint64), 0), groups.cumcount().to_numpy()
    roles = {
        "content_hash": content,
        "duplicate_index": copy,
        "duplicate_count": groups[0].transform("size").to_numpy(),
    }
    return Batch(1.0 * x, hash_keys(content, copy), roles | {"label": 1.0 * y})


def count_observations(x, y, sampled=slice(None)):
    rows = create_indexed_batch(x, y)
    model = DuplicateModel.from_sample(rows.select_rows(np.argsort(rows.keys)[sampled]), len(rows))
    if model is None:
        return len(rows)
    weighted = model.to_weighted_rows(rows)
    assert weighted.weights.sum() == len(rows)
    assert len(set(model.compute_observation_keys(rows))) == len(weighted)
    return len(weighted)


def create_one_hot(rng):
    return np.hstack([np.eye(4)[rng.integers(4, size=ROW_COUNT)] for _ in range(4)])


def create_inactive(rng):
    """Most rows are zero throughout."""
    return rng.lognormal(size=(ROW_COUNT, 30)) * (rng.random((ROW_COUNT, 1)) < 0.4)


TABLES = {
    "numbers": lambda rng: rng.normal(size=(ROW_COUNT, 5)),
    "five flags": lambda rng: rng.integers(2, size=(ROW_COUNT, 5)),
    "twelve flags": lambda rng: rng.integers(2, size=(ROW_COUNT, 12)),
    "thirty flags": lambda rng: rng.integers(2, size=(ROW_COUNT, 30)),
    "flags four times over": lambda rng: np.tile(rng.random((ROW_COUNT, 6)) < 0.3, 4),
    "counts": lambda rng: rng.poisson(0.3, size=(ROW_COUNT, 12)),
    "a number and flags": lambda rng: np.c_[
        rng.normal(size=ROW_COUNT), rng.integers(2, size=(ROW_COUNT, 2))
    ],
    "one-hot": create_one_hot,
    "inactive": create_inactive,
}


def create_table(name, rate=0.3):
    rng = np.random.default_rng(0)
    x = TABLES[name](rng)
    return x, rng.random(ROW_COUNT) < rate * (0.5 + (x[:, 0] > 0))


@pytest.mark.parametrize("rate", [0.3, 0.02])
@pytest.mark.parametrize("name", TABLES)
def test_random_collisions_remain_separate_observations(name, rate):
    assert count_observations(*create_table(name, rate)) >= 0.97 * ROW_COUNT


def test_a_deterministic_label_does_not_imply_duplicates():
    x = np.random.default_rng(0).integers(2, size=(ROW_COUNT, 7))
    assert count_observations(x, x[:, :5].sum(axis=1) > 2) == ROW_COUNT


@pytest.mark.parametrize("name", TABLES)
def test_exact_oversampling_is_undone(name):
    x, y = create_table(name)
    for repeat_counts in (np.where(y, 10, 1), np.full(ROW_COUNT, 3)):
        rows = np.repeat(np.arange(ROW_COUNT), repeat_counts)
        assert count_observations(x[rows], y[rows]) == pytest.approx(ROW_COUNT, rel=0.03)


@pytest.mark.parametrize("sampled", [slice(None), slice(3000)])
@pytest.mark.parametrize("name", ["numbers", "thirty flags", "a number and flags"])
def test_random_oversampling_is_undone(name, sampled):
    x, y = create_table(name)
    rows = np.r_[:ROW_COUNT, np.random.default_rng(1).choice(np.flatnonzero(y), 3 * ROW_COUNT)]
    assert count_observations(x[rows], y[rows], sampled) == pytest.approx(ROW_COUNT, rel=0.03)


@pytest.mark.parametrize("name", ["numbers", "thirty flags"])
def test_a_skewed_join_is_undone(name):
    x, y = create_table(name)
    rows = np.repeat(np.arange(ROW_COUNT), 1 + 500 // np.arange(1, ROW_COUNT + 1))
    assert count_observations(x[rows], y[rows]) == ROW_COUNT


@pytest.mark.parametrize("size_count", [1, 6])
def test_orders_of_the_same_products_stay_observations(size_count):
    rng = np.random.default_rng(0)
    product, size = rng.integers(40, size=ROW_COUNT), rng.integers(size_count, size=ROW_COUNT)
    kg, price = rng.lognormal(size=(2, 40))[:, product]
    assert (
        count_observations(np.c_[product % 5, kg, product, size], price * (1 + size)) == ROW_COUNT
    )


def test_inactive_rows_of_one_class_stay_observations():
    x, y = create_table("inactive")
    assert count_observations(x, y & x.any(axis=1)) == ROW_COUNT


def test_a_continuous_label_reveals_duplicates_of_binary_rows():
    rng = np.random.default_rng(0)
    x = TABLES["five flags"](rng)
    y = rng.normal(size=ROW_COUNT)
    rows = rng.choice(ROW_COUNT, 2 * ROW_COUNT)
    assert count_observations(x[rows], y[rows]) == pytest.approx(len(set(rows)), rel=0.01)


def test_only_a_heavy_tail_of_weights_is_trimmed():
    noise = np.random.default_rng(0).normal(size=20_000)
    heavy = np.exp(3 * noise)
    assert (
        compute_effective_size(heavy)
        < 200
        < 1000
        < compute_effective_size(np.minimum(heavy, compute_weight_cap(heavy)))
    )
    assert compute_weight_cap(np.exp(noise)) == np.inf
    assert compute_weight_cap(np.where(noise > 1.5, 1, 1e-6)) == np.inf
