"""Tests of MLlib-compatible trees against a reference implementation, and of their sampling."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from sparkfs._core.arrays import hash_keys
from sparkfs._models.tree.base import ColumnSpec
from sparkfs._models.tree.binning import BinMapper, compute_mllib_edges
from sparkfs._models.tree.boosting import GradientBoosting
from sparkfs._models.tree.ensemble import RandomForest, compute_slots_per_node
from tests.models.tree import reference_trees
from tests.models.tree.array_model import ArrayModel

COLUMNS = [
    ColumnSpec(),
    ColumnSpec(),
    ColumnSpec(4),
    ColumnSpec(8),
    ColumnSpec(5, np.array([-1, 0, 1, -1, 2])),
]
ONE_TREE = RandomForest(tree_count=1, is_bootstrapped=False, is_pruned=False)


def generate_data(seed, columns, row_count, class_count=0, weighted=True):
    """Return codes (columns x rows), a label that depends on all columns, and weights."""
    rng = np.random.default_rng(seed)
    codes = np.array([rng.integers(column.level_count or 6, size=row_count) for column in columns])
    label = sum(rng.normal(size=8)[x] for x in codes) + rng.normal(size=row_count)
    if class_count:
        label = 1.0 * (label.argsort().argsort() * class_count // row_count)
    return codes, label, rng.uniform(0.5, 2, row_count) if weighted else None


def fit_predict(learner, columns, codes, label, weights=None):
    values = codes.T.astype(float)
    return ArrayModel.fit(learner, columns, values, label, weights).predict(values)


rules = st.fixed_dictionaries(
    {
        "max_depth": st.integers(0, 4),
        "min_rows": st.sampled_from([1, 7]),
        "min_weight_fraction": st.sampled_from([0.0, 0.071]),
        "min_gain": st.sampled_from([0.0, 0.03]),
    }
)
column_lists = st.lists(st.sampled_from(COLUMNS), min_size=1, max_size=7)


@settings(max_examples=30)
@given(
    st.integers(0, 10**6),
    column_lists,
    rules,
    st.sampled_from([(0, "variance"), (2, "gini"), (2, "entropy"), (3, "gini"), (4, "entropy")]),
)
def test_tree_matches_reference_implementation(seed, columns, rules, task):
    class_count, impurity = task
    learner = replace(ONE_TREE, class_count=class_count, impurity=impurity, **rules)
    codes, label, weights = generate_data(
        seed, columns, 120, class_count, weighted=bool(class_count or seed % 2)
    )
    ones = np.ones(len(label)) if weights is None else weights
    expected = reference_trees.predict_tree(learner, impurity, columns, codes, label, ones)
    actual = fit_predict(learner, columns, codes, label, weights)
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize("loss", ["logistic", "squared", "absolute"])
@pytest.mark.parametrize("columns", [COLUMNS, COLUMNS[1:3]], ids=["distinct", "merged"])
def test_boosting_matches_reference_implementation(loss, columns):
    learner = GradientBoosting(
        2 * (loss == "logistic"), tree_count=4, max_depth=3, loss=loss, step_size=0.4
    )
    data = generate_data(0, columns, 200, learner.class_count)
    expected = reference_trees.predict_boosted(learner, columns, *data)
    np.testing.assert_allclose(fit_predict(learner, columns, *data), expected, atol=1e-9)


@pytest.mark.slow
def test_a_deep_tree_on_many_bins_learns_every_row():
    rng = np.random.default_rng(0)
    codes, learner = rng.permutation(700)[None], replace(ONE_TREE, max_depth=30, max_bins=700)
    label = np.sqrt(codes[0])
    np.testing.assert_allclose(
        fit_predict(learner, [ColumnSpec()], codes, label)[0], label, atol=1e-9
    )


@pytest.mark.parametrize(("scale", "offset"), [(1e-40, 0), (1e40, 0), (1, 1e9)])
@pytest.mark.parametrize("weight", [1e-30, 1e30])
def test_the_scale_of_labels_and_weights_changes_no_split(scale, offset, weight):
    codes, label, weights = generate_data(1, COLUMNS, 300)
    learner = GradientBoosting(tree_count=3, max_depth=3)
    rescaled = fit_predict(learner, COLUMNS, codes, label * scale + offset, weights * weight)
    expected = fit_predict(learner, COLUMNS, codes, label, weights)
    np.testing.assert_allclose((rescaled - offset) / scale, expected, atol=1e-5)


def test_pruning_merges_leaves_of_one_class():
    codes = np.repeat([[0, 1, 2]], 10, axis=1)
    label = np.repeat([0.0, 1, 0, 1, 0], [10, 2, 8, 9, 1])
    learner = replace(ONE_TREE, class_count=2, impurity="gini")
    for prune, expected in ((False, [0, 0.2, 0.9]), (True, [0.1, 0.1, 0.9])):
        fractions = fit_predict(replace(learner, is_pruned=prune), [ColumnSpec()], codes, label)
        np.testing.assert_allclose(fractions[1, ::10], expected)


@pytest.mark.parametrize(
    ("bootstrap", "rate", "distribution"),
    [
        (True, 1, stats.poisson(1)),
        (True, 0.3, stats.poisson(0.3)),
        (False, 0.3, stats.binom(1, 0.3)),
    ],
)
def test_each_tree_draws_its_rows_independently(bootstrap, rate, distribution):
    keys = hash_keys(np.arange(50_000, dtype=np.uint64), 0)
    samples = RandomForest(tree_count=3, subsampling_rate=rate)._generate_samples(keys, bootstrap)
    counts = np.array([counts.copy() for counts, _, _ in samples])
    fractions = np.bincount(counts.ravel(), minlength=5)[:5] / counts.size
    np.testing.assert_allclose(fractions, distribution.pmf(range(5)), atol=0.005)
    np.testing.assert_allclose(np.corrcoef(counts), np.eye(3), atol=0.02)


def test_a_node_draws_among_slots_not_columns():
    columns = [ColumnSpec(), ColumnSpec(3, np.arange(3))]
    codes, label, _ = generate_data(0, columns, 200)
    stumps = RandomForest(tree_count=1000, max_depth=1, feature_subset="1")
    model = ArrayModel.fit(stumps, columns, codes.T.astype(float), label)
    np.testing.assert_allclose(model.compute_importances(), [1 / 4, 3 / 4], atol=0.05)


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [("all", 10), ("sqrt", 4), ("log2", 4), ("onethird", 4), ("3", 3), ("30", 10), ("0.25", 3)],
)
def test_feature_subset_strategies(strategy, expected):
    assert (compute_slots_per_node(strategy, 10), compute_slots_per_node(strategy, 1)) == (
        expected,
        1,
    )


def test_edges_are_midpoints_near_the_quantiles():
    np.testing.assert_array_equal(compute_mllib_edges(np.array([3.0, 1, 1, 7]), None, 32), [2, 5])
    np.testing.assert_array_equal(
        compute_mllib_edges(np.arange(100.0), None, 4), [24.5, 49.5, 74.5]
    )
    weights = np.where(np.arange(100) < 25, 3.0, 1.0)
    np.testing.assert_array_equal(compute_mllib_edges(np.arange(100.0), weights, 2), [24.5])


@pytest.mark.parametrize("edge_count", [0, 254, 255, 256, 511, 1000])
def test_any_number_of_edges_is_encoded(edge_count):
    edges, values = np.arange(edge_count, dtype=float), np.arange(-1, edge_count + 1, 0.5)
    codes = BinMapper.from_edges([edges]).encode(values[:, None])[0]
    np.testing.assert_array_equal(codes, 1 + np.searchsorted(edges, values))
