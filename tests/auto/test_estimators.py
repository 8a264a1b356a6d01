"""AutoSelector for a user's estimator or evaluator, and its scores on the holdout."""

import logging

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.classification import DecisionTreeClassifier, LogisticRegression
from pyspark.ml.evaluation import (
    BinaryClassificationEvaluator,
    MulticlassClassificationEvaluator,
    RegressionEvaluator,
)
from pyspark.ml.feature import StringIndexer
from pyspark.ml.regression import GeneralizedLinearRegression, LinearRegression
from pyspark.ml.tuning import ParamGridBuilder, TrainValidationSplit
from pyspark.sql import functions as F

from sparkfs import AutoSelector, DevianceEvaluator
from tests.auto.tables import CANDIDATES, SIGNAL, create_table
from tests.tables import assemble_vector, to_spark

TRAINING_ROW_COUNT = 450
TIME_HOLDOUT = {"timeCol": "id", "holdoutFraction": 0.25}


@pytest.fixture(scope="module")
def data(spark):
    table, rng = create_table(), np.random.default_rng(1)
    table["w"], table["log_exposure"] = 1.0 + table.id % 3, rng.uniform(0, 1, len(table))
    table["claims"] = rng.poisson(np.exp(table.log_exposure + (table.a + table.b) / 2))
    table["answer"] = np.where(table.label == 1, "yes", "no")
    return to_spark(spark, table)


def score_on_holdout(data, columns, estimator, evaluator):
    frame = assemble_vector(data, columns)
    model = estimator.fit(frame.where(f"id < {TRAINING_ROW_COUNT}"))
    return evaluator.evaluate(model.transform(frame.where(f"id >= {TRAINING_ROW_COUNT}")))


@pytest.mark.parametrize(
    "create_stages",
    [
        lambda: (LinearRegression(labelCol="y"), RegressionEvaluator(labelCol="y")),
        pytest.param(
            lambda: (
                LogisticRegression(weightCol="w", regParam=0.1),
                BinaryClassificationEvaluator(weightCol="w"),
            ),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda: (
                GeneralizedLinearRegression(
                    family="poisson", labelCol="claims", offsetCol="log_exposure"
                ),
                DevianceEvaluator(family="poisson", labelCol="claims"),
            ),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["linear", "logistic", "poisson"],
)
def test_holdout_scores_equal_a_real_fit_and_the_default_evaluator(data, create_stages):
    estimator, evaluator = create_stages()
    model = AutoSelector(inputCols=CANDIDATES, estimator=estimator, **TIME_HOLDOUT).fit(data)
    expected = {
        "candidates": score_on_holdout(data, CANDIDATES, estimator, evaluator),
        "selected": score_on_holdout(data, SIGNAL, estimator, evaluator),
    }
    scores = model.scores
    assert (model.selectedCols, scores.pop("metric")) == (SIGNAL, evaluator.getMetricName())
    assert scores == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_held_out_rows_and_zero_weights_affect_no_decision(spark):
    table = create_table().drop(columns="label").rename(columns={"y": "label"})
    table = table.assign(w=1.0 + table.id % 3, shop=table.id % 40, late=0.0, secret=table.label)
    is_held_out, changed_table = table.id >= TRAINING_ROW_COUNT, table.copy()
    changed_table.loc[is_held_out, ["label", "late"]] = (
        9 * table[["noise", "noise"]].to_numpy()[is_held_out]
    )
    zero_weight_rows = table.assign(id=table.id + 1000, w=0.0)
    selector = AutoSelector(excludeCols=["secret"], groupCol="shop", weightCol="w", **TIME_HOLDOUT)
    expected = selector.fit(to_spark(spark, table))
    actual = selector.fit(to_spark(spark, pd.concat([changed_table, zero_weight_rows])))
    assert expected.selectedCols == SIGNAL
    pd.testing.assert_frame_equal(actual.report(), expected.report())
    pd.testing.assert_frame_equal(actual.history, expected.history)
    assert actual.scores["selected"] > 5 * expected.scores["selected"]


@pytest.mark.parametrize(
    "create_evaluator",
    [
        lambda: BinaryClassificationEvaluator(metricName="areaUnderPR", labelCol="answer"),
        lambda: MulticlassClassificationEvaluator(metricName="accuracy", labelCol="answer"),
        lambda: RegressionEvaluator(metricName="r2", labelCol="y", weightCol="w"),
    ],
)
def test_an_evaluator_alone_sets_the_label_and_metric(data, create_evaluator):
    evaluator = create_evaluator()
    model = AutoSelector(inputCols=CANDIDATES, evaluator=evaluator).fit(data)
    assert (model.selectedCols, model.scores["metric"]) == (SIGNAL, evaluator.getMetricName())
    assert 0.75 < model.scores["selected"] < 1


def test_the_columns_that_the_estimator_reads_are_not_candidates(data, caplog):
    glm = GeneralizedLinearRegression(
        family="poisson", offsetCol="log_exposure", weightCol="w", maxIter=10
    )
    frame = data.select(*CANDIDATES, "log_exposure", "w", "claims")
    with caplog.at_level(logging.INFO, "sparkfs"):
        model = AutoSelector(labelCol="claims", estimator=glm).fit(frame)
    assert (model.report().feature.tolist(), model.selectedCols) == (CANDIDATES, SIGNAL)
    assert "ignores maxIter=10" in caplog.text
    assert "engine=" not in caplog.text
    assert not glm.isSet("labelCol")


@pytest.mark.slow
def test_a_per_slot_param_refers_to_all_candidates(data):
    """The constraint makes b, whose effect is positive, useless. The id is screened out first."""
    xgboost = pytest.importorskip("xgboost.spark")
    estimator = xgboost.SparkXGBClassifier(n_estimators=10, monotone_constraints="(0,1,-1)")
    model = AutoSelector(inputCols=["id", "a", "b"], estimator=estimator).fit(data)
    assert model.selectedCols == ["a"]


@pytest.mark.slow
@pytest.mark.parametrize("is_indexed", [False, True])
def test_mllib_fits_a_pipeline_with_a_string_label_and_weights(data, is_indexed):
    """With ``is_indexed=False``, the last class has one row, which most fits do not see."""
    rare_class = "'no'" if is_indexed else "'zero'"
    frame = data.withColumn("answer", F.expr(f"if(id = 400, {rare_class}, answer)"))
    indexer = StringIndexer(inputCol="answer", outputCol="index")
    tree = DecisionTreeClassifier(maxDepth=2)
    pipeline = Pipeline(stages=[indexer, tree] if is_indexed else [tree])
    selector = AutoSelector(inputCols=["a"], labelCol="answer", weightCol="w", estimator=pipeline)
    model = selector.setParams(**TIME_HOLDOUT).fit(frame)

    indexer.setStringOrderType("frequencyDesc" if is_indexed else "alphabetAsc")
    columns = {"labelCol": "index", "weightCol": "w"}
    evaluator = (
        BinaryClassificationEvaluator(rawPredictionCol="probability", **columns)
        if is_indexed
        else MulticlassClassificationEvaluator(metricName="logLoss", **columns)
    )
    reference = Pipeline(stages=[indexer, tree.setParams(**columns)])
    expected_score = score_on_holdout(frame, ["a"], reference, evaluator)
    assert model.selectedCols == ["a"]
    assert model.scores["selected"] == pytest.approx(expected_score)


@pytest.mark.slow
def test_a_tuner_gets_the_label(data):
    regression = LinearRegression()
    tuner = TrainValidationSplit(
        estimator=regression,
        estimatorParamMaps=ParamGridBuilder().addGrid(regression.regParam, [0.01]).build(),
        evaluator=RegressionEvaluator(),
    )
    model = AutoSelector(inputCols=["a"], labelCol="y", estimator=tuner).fit(data)
    assert model.selectedCols == ["a"]
    assert model.scores["selected"] == pytest.approx(np.sqrt(1.25), rel=0.1)


@pytest.mark.slow
def test_xgboost_sees_missing_values_unless_they_are_imputed(data):
    xgboost = pytest.importorskip("xgboost.spark")
    flag_sql = "if(b > 0, double(NULL), double(id % 5)) AS flag"
    frame = data.selectExpr("a", "noise", flag_sql, "answer AS label")
    selector = AutoSelector(estimator=xgboost.SparkXGBClassifier(n_estimators=10, max_depth=2))
    model = selector.fit(frame)
    imputed_model = selector.setHandleInvalid("impute").fit(frame)
    assert model.selectedCols == ["a", "flag"]
    assert model.scores["selected"] > imputed_model.scores["selected"]
