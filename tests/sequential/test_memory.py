"""A fit that would exceed the memory limit is rejected before it grows a tree."""

import logging

import numpy as np
import pytest
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.regression import GBTRegressor, LinearRegression, RandomForestRegressor

from sparkfs import BorutaSelector, SequentialFeatureSelector
from sparkfs._spark import memory
from tests.sequential.test_selector import create_normal_table
from tests.tables import to_spark

SparkXGBRegressor = pytest.importorskip("xgboost.spark").SparkXGBRegressor

NAMES = ["a", "b", "c"]
TREE_COUNT = 10**9


@pytest.fixture(scope="module")
def frame(spark):
    return to_spark(
        spark, create_normal_table(600, NAMES).assign(label=lambda table: table.a + table.b)
    )


def create_selector(estimator, **params):
    return SequentialFeatureSelector(
        inputCols=NAMES, estimator=estimator, evaluator=RegressionEvaluator(), **params
    )


@pytest.mark.parametrize(
    "create_estimator",
    [
        lambda: RandomForestRegressor(numTrees=TREE_COUNT),
        pytest.param(lambda: GBTRegressor(maxIter=TREE_COUNT), marks=pytest.mark.slow),
        lambda: SparkXGBRegressor(n_estimators=TREE_COUNT),
    ],
    ids=["forest", "gbt", "xgboost"],
)
def test_trees_above_the_memory_limit_are_rejected(frame, create_estimator):
    with pytest.raises(ValueError, match=r"would need about .* of memory.*lower maxRowsPerFit"):
        create_selector(create_estimator(), numFeatures=1).fit(frame)


def test_boruta_rejects_an_estimator_above_the_memory_limit(frame):
    selector = BorutaSelector(inputCols=NAMES, estimator=GBTRegressor(maxIter=TREE_COUNT))
    with pytest.raises(ValueError, match=r"One fit of the trees would need.*maxRowsPerTree"):
        selector.fit(frame)


def test_the_memory_estimate_includes_the_default_stops_boruta_run(frame, monkeypatch):
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 1e6)
    with pytest.raises(ValueError, match=r"has 1 MB.*set numFeatures"):
        create_selector(LinearRegression()).fit(frame)
    assert create_selector(LinearRegression(), numFeatures=2).fit(frame).selectedCols == ["a", "b"]


@pytest.mark.slow
def test_fits_run_sequentially_if_only_one_fits_in_memory(frame, monkeypatch, caplog):
    selector = create_selector(RandomForestRegressor(maxDepth=30), numFeatures=2)
    expected = selector.fit(frame).history.score
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 1e6)
    with caplog.at_level(logging.INFO, "sparkfs"):
        np.testing.assert_array_equal(selector.fit(frame).history.score, expected)
    assert "Memory limits the concurrent fits to 1" in caplog.text
