"""Shuffle files are deleted in every Python stage, or an executor is killed in every fourth."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.classification import DecisionTreeClassifier, LogisticRegression
from pyspark.ml.evaluation import BinaryClassificationEvaluator, RegressionEvaluator
from pyspark.ml.regression import LinearRegression

from sparkfs import BorutaSelector, CorrelationFilter, SequentialFeatureSelector
from sparkfs._spark.context import FitContext
from sparkfs._spark.partitions import ExecutorCollection
from tests.deployment.faults import TASK_COUNT, FaultInjector, kill_executor, remove_shuffle_files

pytestmark = pytest.mark.deployment

NUMBERS = ["a", "copy", "noise"]
MIXED = [*NUMBERS, "plan"]
SELECTORS = {
    "pearson": lambda: CorrelationFilter(inputCols=NUMBERS),
    "spearman": lambda: CorrelationFilter(inputCols=MIXED, method="spearman"),
    "boruta": lambda: BorutaSelector(inputCols=MIXED),
    "least_squares": lambda: SequentialFeatureSelector(
        inputCols=MIXED, estimator=LinearRegression(), evaluator=RegressionEvaluator()
    ),
    "logistic": lambda: SequentialFeatureSelector(
        inputCols=MIXED,
        estimator=LogisticRegression(regParam=0.01),
        evaluator=BinaryClassificationEvaluator(),
        numFeatures=1,
    ),
    "boruta_on_mllib": lambda: BorutaSelector(
        inputCols=MIXED, estimator=DecisionTreeClassifier(maxDepth=3), alpha=0.3, correction="none"
    ),
}


@pytest.fixture
def rows(spark):
    """A frame whose row order is deterministic."""
    frame = spark.range(4000, numPartitions=TASK_COUNT).selectExpr(
        "randn(10) AS a", "randn(20) AS noise", "concat('plan', id % 3) AS plan"
    )
    label = "double(a + int(plan = 'plan0') + randn(40) > 0) AS label"
    return frame.selectExpr("*", "a + 0.1 * randn(30) AS copy", label)


@pytest.fixture
def fit_under_faults(spark, tmp_path, monkeypatch, request):
    """A function that compares with a fault-free fit, and returns the `FaultInjector`."""
    original_init, group_by_key = FitContext.__init__, ExecutorCollection.group_by_key

    def init_with_more_cores(self, *args):
        original_init(self, *args)
        self.core_count = TASK_COUNT

    def fit(selector, frame, fault):
        monkeypatch.setattr(FitContext, "__init__", init_with_more_cores)
        expected = selector.fit(frame).report()

        # As on a large table: every sum is shuffled, and a stage has more tasks than can run.
        request.getfixturevalue("on_executors")
        monkeypatch.setattr("sparkfs._core.collection._DIRECT_MERGE_BYTES", -1)
        monkeypatch.setattr(
            ExecutorCollection, "group_by_key", lambda self, _: group_by_key(self, TASK_COUNT)
        )
        faults = FaultInjector(spark, tmp_path, fault)
        monkeypatch.setattr(type(frame), "mapInArrow", lambda *args: faults.wrap(*args))
        pd.testing.assert_frame_equal(selector.fit(frame).report(), expected, rtol=1e-7)
        assert faults.failed_stage_count == faults.stage_count > 0
        return faults

    return fit


@pytest.mark.parametrize("fault", [remove_shuffle_files, kill_executor])
@pytest.mark.parametrize("name", SELECTORS)
def test_retried_tasks_write_the_same_bytes(fit_under_faults, rows, name, fault, caplog):
    faults = fit_under_faults(SELECTORS[name](), rows, fault)
    assert faults.nondeterministic_tasks == []
    assert "runs again" not in caplog.text


def test_a_nondeterministic_row_order_gives_the_same_result(fit_under_faults, rows, caplog):
    def shuffle_rows(batches):
        for batch in batches:
            yield batch.take(np.random.default_rng().permutation(batch.num_rows))

    frame = rows.mapInArrow(shuffle_rows, rows.schema)
    faults = fit_under_faults(SELECTORS["pearson"](), frame, remove_shuffle_files)
    assert faults.nondeterministic_tasks
    assert "runs again" in caplog.text
