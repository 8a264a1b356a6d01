"""The kernels against plain numpy and scipy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2_contingency
from statsmodels.stats.contingency_tables import StratifiedTable

from sparkfs.boruta import grower, permutation, split_statistics
from sparkfs.boruta.constants import LEAF_PRIOR_COUNT, NULL_STATISTIC
from sparkfs.boruta.grower import (
    COLUMN_FIELD,
    LEAF_MARKER,
    NEGATIVE_COUNT_FIELD,
    POSITIVE_COUNT_FIELD,
    START_FIELD,
    THRESHOLD_FIELD,
)
from sparkfs.boruta.shadows import ShiftedColumns


def create_data(seed, row_count, value_count, width=32):
    rng = np.random.default_rng(seed)
    x = rng.integers(1, value_count + 1, (row_count, width), dtype=np.uint8)
    y = (x[:, 0] > value_count / 2) ^ (
        rng.random(row_count) < 0.1 + 0.3 * (x[:, 1] > value_count / 2)
    )
    return x, y.astype(np.uint8)


def grow_trees(x, y, tree_count, depth, seed):
    thresholds, exploration = np.zeros(tree_count, dtype=np.uint8), grower.ExplorationConfig(32, 3)
    return grower.grow_trees(x, y, thresholds, depth, exploration, np.random.default_rng(seed))


def get_node_rows(tree, x):
    """Return the row indices that reach each node."""
    nodes = {1: np.arange(len(x))}
    for node in np.flatnonzero(tree[:, COLUMN_FIELD] != LEAF_MARKER):
        codes = x[nodes[node], tree[node, COLUMN_FIELD]].astype(int)
        right = (codes - tree[node, START_FIELD]) % 256 > tree[node, THRESHOLD_FIELD]
        nodes[2 * node], nodes[2 * node + 1] = nodes[node][~right], nodes[node][right]
    return nodes


@given(st.integers(0, 999), st.integers(1, 9000), st.integers(1, 19), st.booleans())
def test_gather_rows_shifts_and_maps_codes(seed, size, width, is_sorted):
    rng = np.random.default_rng(seed)
    codes, code_map = (rng.integers(256, size=s, dtype=np.uint8) for s in [(3, size), (width, 256)])
    code_map[::2] = np.arange(256)
    rows = rng.integers(size, size=size)
    rows = np.sort(rows) if is_sorted else rows
    sources, shifts = rng.integers(3, size=width), rng.integers(size, size=width)
    x = ShiftedColumns(codes, sources, shifts, np.zeros(width, bool)).gather_rows(rows, code_map)
    for j in range(width):
        assert np.array_equal(x[:, j], code_map[j, np.roll(codes[sources[j]], -shifts[j])[rows]])


@given(st.integers(0, 999), st.integers(30, 12_000), st.sampled_from([2, 5, 254]))
def test_node_counts_match_the_routed_rows(seed, row_count, value_count):
    x, y = create_data(seed, row_count, value_count)
    x[::7, 1] = 0
    trees, _ = grow_trees(x, y, 5, depth=5, seed=seed)
    for tree in trees:
        assert tree[1, COLUMN_FIELD] != LEAF_MARKER
        for node, indices in get_node_rows(tree, x).items():
            counts = np.bincount(y[indices], minlength=2)
            assert (
                tree[node, [NEGATIVE_COUNT_FIELD, POSITIVE_COUNT_FIELD]].tolist() == counts.tolist()
            )
            is_split = node < 32 and counts.all()
            assert (tree[node, COLUMN_FIELD] != LEAF_MARKER) == is_split


@pytest.mark.parametrize("seed", range(3))
def test_log_ratio_matches_pooled_and_per_node_tests(seed):
    x, y = create_data(seed, 3000, value_count=2)  # Two values allow only one split.
    y ^= x[:, 0] - 1  # This leaves a moderate effect of column 1.
    y ^= np.random.default_rng(seed).random(3000) < 0.33
    (tree,), actual = grow_trees(x, y, 1, depth=2, seed=seed)
    nodes, ratios = get_node_rows(tree, x), np.zeros(32)
    for j in range(32):
        for level in ([1], [2, 3]):
            cells = [2 * (x[nodes[node], j] - 1) + y[nodes[node]] for node in level]
            tables = [np.bincount(c, minlength=4).reshape(2, 2) for c in cells]
            if not (tables := [t for t in tables if t.sum(axis=1).all()]):
                continue
            pooled = StratifiedTable(tables).test_null_odds().statistic - NULL_STATISTIC
            per_node = sum(
                max(chi2_contingency(t, False)[0] - NULL_STATISTIC + 2 * np.log(t.sum() / 3000), 0)
                for t in tables
            )
            ratios[j] += sum(
                np.exp((z + NULL_STATISTIC) / 2) / 2 for z in (pooled, per_node) if z > 0
            )
    assert actual[1] > 8
    np.testing.assert_allclose(actual, np.log1p(ratios), rtol=0.01)


def test_skewness_correction_bounds_the_ratio_of_one_rare_row():
    moments, scores, excess = np.empty((3, 1), np.float32), np.empty(1, np.float32), np.zeros(1)
    split_statistics.compute_split_moments(
        np.zeros(1, np.int32), np.ones(1, np.int32), 99, 1, moments
    )
    split_statistics.accumulate_chi2(moments, 1.0, scores, excess)
    assert scores[0] == pytest.approx(99)
    assert 20 < np.exp((excess[0] + NULL_STATISTIC) / 2) < 100


@pytest.mark.parametrize("row_count", [2000, 60], ids=["full tree", "early leaves"])
def test_permutation_losses_match_shuffling_whole_columns(row_count):
    (x, y), (x_test, y_test) = create_data(0, row_count, 9), create_data(1, 300, 9)
    thresholds = np.zeros(1, dtype=np.uint8)
    (tree,), _ = grow_trees(x, y, 1, depth=5, seed=0)

    def compute_error(rows):
        fractions, predicted = {1: y.mean()}, np.empty(len(rows))
        for node, indices in get_node_rows(tree, rows).items():
            if node > 1:
                weight = (
                    tree[node, NEGATIVE_COUNT_FIELD]
                    + tree[node, POSITIVE_COUNT_FIELD]
                    + LEAF_PRIOR_COUNT
                )
                fractions[node] = (
                    tree[node, POSITIVE_COUNT_FIELD] + LEAF_PRIOR_COUNT * fractions[node // 2]
                ) / weight
            predicted[indices] = fractions[node]
        return np.sum((predicted - y_test) ** 2)

    shuffled = [
        np.where(np.arange(32) == j, np.roll(x_test, -1, axis=0), x_test) for j in range(32)
    ]
    losses = permutation.compute_losses(x_test, y_test, thresholds, tree[None])
    np.testing.assert_allclose(
        losses, [compute_error(rows) - compute_error(x_test) for rows in shuffled], atol=1e-9
    )
    assert losses.argmax() == 0
