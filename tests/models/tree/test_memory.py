"""Tests of the memory use of deep trees and of `TreeLearner.estimate_bytes`."""

import tracemalloc

import numpy as np
import pytest

from sparkfs._models.tree import ensemble
from sparkfs._models.tree.base import ColumnSpec
from sparkfs._models.tree.boosting import GradientBoosting
from sparkfs._models.tree.ensemble import RandomForest
from sparkfs._models.tree.xgboost import XGBoostLearner
from tests.models.tree.array_model import ArrayModel

COLUMNS = [ColumnSpec()] * 3


def create_table(row_count, class_count):
    rng = np.random.default_rng(0)
    label = rng.integers(class_count, size=row_count) if class_count else rng.random(row_count)
    return rng.normal(size=(row_count, len(COLUMNS))), 1.0 * label


@pytest.mark.parametrize("votes", [True, False])
@pytest.mark.parametrize("class_count", [2, 12])
def test_sparse_outputs_predict_as_dense_outputs(monkeypatch, class_count, votes):
    values, label = create_table(1000, class_count)
    weights = np.random.default_rng(1).uniform(0.5, 2, len(label))
    forest = RandomForest(
        class_count, tree_count=3, max_depth=12, impurity="gini", has_normalized_leaves=votes
    )
    expected = ArrayModel.fit(forest, COLUMNS, values, label, weights).predict(-values)
    monkeypatch.setattr(ensemble, "_MAX_DENSE_OUTPUTS", 0)
    actual = ArrayModel.fit(forest, COLUMNS, values, label, weights).predict(-values)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "learner",
    [
        RandomForest(100, tree_count=5, max_depth=30, max_bins=128, impurity="gini"),
        RandomForest(tree_count=20, max_depth=30, max_bins=128),
        GradientBoosting(tree_count=20, max_depth=30, max_bins=128),
    ],
    ids=["classifier", "regressor", "gbt"],
)
def test_the_estimate_bounds_the_peak_memory_of_a_fit(learner):
    values, label = create_table(3000, learner.class_count)
    ArrayModel.fit(learner, COLUMNS, values[:200], label[:200])  # Compiles the kernels.
    tracemalloc.start()
    try:
        ArrayModel.fit(learner, COLUMNS, values, label)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < learner.estimate_bytes(len(label), COLUMNS) < 3 * peak_bytes


def test_xgboost_estimate_for_binary_columns_is_less_than_half_of_continuous():
    # A histogram has 2 bins per binary column and 256 per continuous one: 2.5 GB and 15.0 GB in
    # total, of which the input values take 2.4 GB.
    learner = XGBoostLearner({"max_depth": 10})
    row_count, column_count = 100_000, 2000
    binary_bytes = learner.estimate_bytes(row_count, [ColumnSpec(is_binary=True)] * column_count)
    continuous_bytes = learner.estimate_bytes(row_count, [ColumnSpec()] * column_count)
    assert binary_bytes < continuous_bytes / 2
