"""Metric artifacts must not affect the selection. Signals come last, so no tie favors them."""

import numpy as np
import pytest
from pyspark.ml.classification import DecisionTreeClassifier
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.regression import GeneralizedLinearRegression

from sparkfs import DevianceEvaluator
from tests.sequential.test_selector import (
    create_classification_selector,
    create_normal_table,
    create_regression_selector,
)
from tests.tables import to_spark

TREE_SIGNALS, GAMMA_SIGNALS = ["x8", "x9", "x10", "x11"], ["x5", "x6", "x7"]


def create_tree_case(spark, seed=100, **params):
    columns = [f"x{index}" for index in range(12)]
    table = create_normal_table(9000, columns, seed)
    noise = np.random.default_rng([seed, 1]).logistic(size=len(table))
    table["label"] = 1.0 * (table[TREE_SIGNALS].sum(axis=1) + noise > 0)
    selector = create_classification_selector(
        columns, estimator=DecisionTreeClassifier(), numFeatures=4
    )
    return selector.setParams(**params), to_spark(spark, table, 1).localCheckpoint()


def test_a_decision_tree_is_ranked_by_probability(spark, on_both_paths):
    selector, frame = create_tree_case(spark)
    model = selector.fit(frame)
    assert model.selectedCols == TREE_SIGNALS
    assert not model.getEvaluator().isSet("rawPredictionCol")


@pytest.mark.slow
def test_both_engines_rank_by_probability_unless_the_raw_prediction_column_is_set(spark):
    selector, frame = create_tree_case(spark, inputCols=["x8"], numFeatures=1, numFolds=1)

    def compute_area(engine, **params):
        evaluator = BinaryClassificationEvaluator(**params)
        return selector.setParams(evaluator=evaluator, engine=engine).fit(frame).history.score[0]

    expected = compute_area("auto", rawPredictionCol="probability")
    assert compute_area("spark") == pytest.approx(expected)
    assert compute_area("auto", rawPredictionCol="rawPrediction") < expected - 0.01


@pytest.mark.outside_ci
@pytest.mark.parametrize("seed", range(101, 107))
def test_a_decision_tree_selects_the_signals_over_seeds(spark, seed):
    selector, frame = create_tree_case(spark, seed)
    assert selector.fit(frame).selectedCols == TREE_SIGNALS


def create_gamma_case(spark, seed, shape=2, outlier=None, **glm_params):
    columns = [f"x{index}" for index in range(8)]
    table = create_normal_table(3000, columns, seed)
    means = np.exp(table.eval("0.5 * x5 + 0.4 * x6 + 0.3 * x7"))
    table["y"] = np.random.default_rng([seed, 1]).gamma(shape, means / shape)
    table["held"] = table.index % 3 == 0
    if outlier is not None:
        # MLlib's fit can fail if a training row's margin leaves the link's domain.
        table["x7"] = table.x7.clip(-2, 2)
        table.loc[0, "x7"] = outlier
    estimator = GeneralizedLinearRegression(labelCol="y", family="gamma", **glm_params)
    selector = create_regression_selector(columns, estimator=estimator, numFeatures=3)
    return selector, to_spark(spark, table, 1).localCheckpoint()


def test_a_gamma_glm_with_the_inverse_link_selects_the_signals(spark, on_both_paths):
    selector, frame = create_gamma_case(spark, 100)
    assert selector.fit(frame).selectedCols == GAMMA_SIGNALS


@pytest.mark.outside_ci
@pytest.mark.parametrize("seed", range(101, 113))
def test_a_gamma_glm_selects_the_signals_over_seeds(spark, seed):
    selector, frame = create_gamma_case(spark, seed)
    assert selector.fit(frame).selectedCols == GAMMA_SIGNALS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("link", "outlier"),
    [
        ("inverse", 100.0),
        ("log", -100.0),
        ("identity", -100.0),
    ],
)
def test_both_engines_bound_the_mean_of_an_extreme_held_out_row(spark, link, outlier):
    """The shape is 10, because MLlib's inverse link diverges on a noisier label."""
    selector, frame = create_gamma_case(spark, 100, 10, outlier, link=link)
    selector.setEvaluator(DevianceEvaluator(labelCol="y", family="gamma"))
    selector.setParams(inputCols=["x0", "x7"], numFeatures=1, validationIndicatorCol="held")
    fast, mllib = selector.fit(frame), selector.setEngine("spark").fit(frame)
    assert fast.selectedCols == mllib.selectedCols == ["x7"]
    np.testing.assert_allclose(fast.report().score, mllib.report().score, 1e-3)
