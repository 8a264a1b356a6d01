"""Our metrics against Spark's evaluators, and DevianceEvaluator against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.evaluation import (
    BinaryClassificationEvaluator,
    ClusteringEvaluator,
    MulticlassClassificationEvaluator,
    RegressionEvaluator,
)
from sklearn import metrics

from sparkfs import DevianceEvaluator, SequentialFeatureSelector
from sparkfs._data.statistics import ColumnRange, TableStatistics
from sparkfs._estimators.evaluators import create_metric
from sparkfs._estimators.param_support import UnsupportedEstimatorError
from tests.tables import to_spark

BY_CLASS = ["Precision", "Recall", "TruePositiveRate", "FalsePositiveRate", "FMeasure"]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    label, w = rng.integers(0, 4, 100), rng.random(100)
    prediction = np.where(rng.random(100) < 0.5, label, rng.integers(0, 3, 100)).clip(max=2)
    columns = {"label": label, "prediction": prediction, "w": w, "yes": label % 2}
    return pd.DataFrame(columns).astype(float).assign(mean=rng.random(100))


@pytest.fixture(scope="module")
def frame(spark, table):
    return to_spark(spark, table, 1).localCheckpoint()


def assert_matches_spark(evaluator, frame, table):
    label = table[evaluator.getLabelCol()].to_numpy()
    label_range = ColumnRange.from_matrix(label[:, None])
    metric = create_metric(
        evaluator, TableStatistics(len(label), label_range, {"label": label_range}, {})
    )
    actual = metric.compute_score(table.prediction.to_numpy()[None], label, table.w.to_numpy())
    assert actual == pytest.approx([evaluator.setWeightCol("w").evaluate(frame)]), metric


def test_multiclass_metrics(frame, table):
    names = ["f1", "accuracy", "hammingLoss", *(f"weighted{name}" for name in BY_CLASS)]
    for name in [*names, *(f"{name[0].lower()}{name[1:]}ByLabel" for name in BY_CLASS)]:
        evaluator = MulticlassClassificationEvaluator(metricName=name, metricLabel=1, beta=2)
        assert_matches_spark(evaluator, frame, table)


def test_regression_and_binary_metrics(frame, table):
    for name in ["rmse", "mse", "r2", "mae", "var"]:
        assert_matches_spark(RegressionEvaluator(metricName=name, throughOrigin=True), frame, table)
    for name in ["areaUnderROC", "areaUnderPR"]:
        evaluator = BinaryClassificationEvaluator(rawPredictionCol="prediction", labelCol="yes")
        assert_matches_spark(evaluator.setMetricName(name), frame, table)


@pytest.mark.usefixtures("spark")
def test_unsupported_evaluators_raise():
    for evaluator in (BinaryClassificationEvaluator(numBins=10), ClusteringEvaluator()):
        with pytest.raises(UnsupportedEstimatorError):
            create_metric(evaluator)


@pytest.mark.parametrize(
    ("family", "power"), [("gaussian", 0), ("poisson", 1), ("tweedie", 1.5), ("gamma", 2)]
)
def test_mean_deviance(frame, table, family, power):
    label = "w" if power == 2 else "label"
    evaluator = DevianceEvaluator(
        family=family, labelCol=label, predictionCol="mean", weightCol="w"
    )
    expected = metrics.mean_tweedie_deviance(
        table[label], table["mean"], sample_weight=table.w, power=power
    )
    assert evaluator.evaluate(frame, {evaluator.variancePower: power}) == pytest.approx(expected)
    assert not evaluator.isLargerBetter()


def test_binomial_deviance_is_twice_the_log_loss(frame, table):
    evaluator = DevianceEvaluator(family="binomial", labelCol="yes", predictionCol="mean")
    assert evaluator.evaluate(frame) == pytest.approx(
        2 * metrics.log_loss(table.yes, table["mean"])
    )


@pytest.mark.parametrize(
    ("params", "change", "message"),
    [
        ({"family": "gamma"}, "label", "holds 0, but the gamma family needs values above 0"),
        ({"family": "tweedie", "variancePower": 0.5}, "label", "Give 0, or at least 1"),
        ({}, "nullif(label, 1)", "rows have a missing label, prediction or weight"),
        ({"predictionCol": "predicted"}, "label", "Did you mean 'prediction'"),
    ],
)
def test_bad_input_to_the_deviance(frame, params, change, message):
    with pytest.raises(ValueError, match=message):
        DevianceEvaluator(**params).evaluate(frame.selectExpr(f"{change} AS label", "prediction"))


def test_the_deviance_is_saved_with_a_selector(spark, tmp_path):
    evaluator = DevianceEvaluator(family="tweedie", variancePower=1.5)
    SequentialFeatureSelector(evaluator=evaluator).save(str(tmp_path / "selector"))
    loaded = SequentialFeatureSelector.load(str(tmp_path / "selector")).getEvaluator()
    assert (loaded.getFamily(), loaded.getVariancePower()) == ("tweedie", 1.5)
