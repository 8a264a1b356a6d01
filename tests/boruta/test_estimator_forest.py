"""Boruta's rounds on a TreeLearner, without Spark."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from sparkfs._core.arrays import hash_keys
from sparkfs._models.tree.boosting import GradientBoosting
from sparkfs._models.tree.ensemble import RandomForest
from sparkfs.boruta.binomial_test import CONFIRMED_CODE
from sparkfs.boruta.estimator_forest import EstimatorForest
from tests.boruta.test_forest import create_forest, run_forest


def create_estimator_forest(learner, x, y, **options):
    base_forest, row_sample = create_forest(x, y, **options)
    binary_learner = replace(learner, class_count=min(learner.class_count, 2))
    shape = base_forest.is_categorical, base_forest.class_count, base_forest.max_rows
    return EstimatorForest(*shape, learner=learner, binary_learner=binary_learner), row_sample


def find_confirmed(learner, x, y, **options):
    test = run_forest(*create_estimator_forest(learner, x, y, **options), max_rounds=30)
    return np.flatnonzero(test.decisions == CONFIRMED_CODE).tolist()


@pytest.mark.parametrize(
    ("learner", "label"),
    [
        (GradientBoosting(2, 10, 3, loss="logistic"), lambda y: y > 0),
        (GradientBoosting(tree_count=10, max_depth=3), np.exp),
        (RandomForest(3, 10, 3, impurity="gini"), lambda y: np.digitize(y, [-1, 1])),
    ],
)
def test_numeric_missing_and_categorical_signals_are_confirmed(learner, label):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 8))
    x[:, 1:3], x[rng.random(1500) < 0.3, 3] = rng.integers(12, size=(1500, 2)), np.nan
    y = x[:, 0] + 2 * (x[:, 1] % 2) - 2 * np.isnan(x[:, 3]) + rng.normal(size=1500)
    assert find_confirmed(learner, x, label(y), categorical=[1, 2]) == [0, 1, 3]


def test_groups_reject_entity_level_noise_and_confirm_row_level_signals():
    rng, store = np.random.default_rng(0), np.arange(6000) // 40
    x = np.c_[rng.normal(size=(6000, 3)), rng.normal(size=(150, 8))[store]]
    y = 0.4 * x[:, 0] + 1.5 * x[:, 3] + rng.normal(size=150)[store] > rng.logistic(size=6000)
    forest = RandomForest(2, 10, 3, feature_subset="onethird", impurity="gini")
    assert find_confirmed(forest, x, y, groups=hash_keys(store.astype(np.uint64), 0)) == [0, 3]
    assert set(find_confirmed(forest, x, y)) - {0, 3}


def test_subsampling_keeps_all_rows_of_a_rare_class():
    @dataclass(frozen=True)
    class RecordingBoosting(GradientBoosting):
        class_counts: list = field(default_factory=list)

        def fit(self, matrix, columns, targets):
            self.class_counts.append(np.bincount(targets.label.astype(int)).tolist())
            return super().fit(matrix, columns, targets)

    x = np.random.default_rng(0).normal(size=(2000, 2))
    learner = RecordingBoosting(2, 1, loss="logistic")
    forest, row_sample = create_estimator_forest(learner, x, np.arange(2000) < 30)
    replace(forest, max_rows=200).compute_importances(row_sample, np.arange(2), 0, slice(None))
    assert learner.class_counts == [[170, 30]]
