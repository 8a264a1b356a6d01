"""Inputs on which SequentialFeatureSelector could lose the signal under its default Params."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.classification import LinearSVC, LogisticRegression
from pyspark.ml.evaluation import MulticlassClassificationEvaluator, RegressionEvaluator
from pyspark.ml.feature import StandardScaler, StringIndexer
from pyspark.ml.linalg import Matrices
from pyspark.ml.regression import LinearRegression
from sklearn import linear_model

from tests.sequential.test_selector import (
    create_classification_selector,
    create_normal_table,
    create_regression_selector,
)
from tests.tables import assemble_vector, create_signal_table, to_spark

pytestmark = pytest.mark.usefixtures("on_both_paths")
slow = pytest.mark.slow


def create_collinear_table(row_count=3000):
    """The label depends on a, b and c. Four noise columns sum to a fifth, up to rounding."""
    rng = np.random.default_rng(1)
    table = create_normal_table(row_count, [*"abc", "error"]).eval("y = a + b + c + error")
    parts = pd.DataFrame(rng.uniform(0, 1000, (row_count, 4))).add_prefix("part")
    table = table.join(parts.assign(total=parts.sum(axis=1)).round(2))
    return table.assign(label=1.0 * (table.y > 0)), [*parts, "total", *"abc"]


def create_scaled_classifier():
    return Pipeline(
        stages=[
            StandardScaler(inputCol="features", outputCol="scaled"),
            StringIndexer(inputCol="answer", outputCol="label"),
            LogisticRegression(featuresCol="scaled", maxIter=5),
        ]
    )


@pytest.mark.parametrize(
    ("create_selector", "create_estimator", "engine"),
    [
        (create_regression_selector, lambda: LinearRegression(labelCol="y"), "auto"),
        (create_classification_selector, LogisticRegression, "auto"),
        pytest.param(
            create_regression_selector, lambda: LinearRegression(labelCol="y"), "spark", marks=slow
        ),
        pytest.param(
            create_classification_selector, lambda: LinearSVC(maxIter=5), "spark", marks=slow
        ),
        pytest.param(create_classification_selector, create_scaled_classifier, "spark", marks=slow),
    ],
    ids=["least squares", "logistic", "MLlib", "no fast scorer", "pipeline"],
)
def test_recursive_elimination_drops_collinear_noise(
    spark, create_selector, create_estimator, engine
):
    table, columns = create_collinear_table()
    if create_estimator is create_scaled_classifier:
        table["answer"] = np.where(table.pop("label"), "yes", "no")
    selector = create_selector(columns, estimator=create_estimator(), engine=engine)
    selector.setParams(direction="recursive", numFeatures=3)
    if engine == "spark":  # For fewer MLlib fits.
        selector.setParams(numFolds=2, dropFraction=0.5)
    assert selector.fit(to_spark(spark, table)).selectedCols == list("abc")


@slow
def test_recursive_elimination_respects_coefficient_bounds(spark):
    table = create_normal_table(600, [*"abc", "error"]).eval(
        "label = 1.0 * (a - 1.5 * b + error > 0)"
    )
    bounds = Matrices.dense(1, 3, [-10, 0, -10])
    estimator = LogisticRegression(lowerBoundsOnCoefficients=bounds, maxIter=5)
    selector = create_classification_selector(
        list("abc"), estimator=estimator, direction="recursive"
    )
    selector.setParams(numFeatures=1, numFolds=2, dropFraction=0.7)
    assert selector.fit(to_spark(spark, table)).selectedCols == ["a"]


def test_recursive_elimination_keeps_one_of_each_pair_of_duplicates(spark):
    """A refit loses nothing without either duplicate, so a step must not drop both."""
    table = create_normal_table(1000, [*"abcd", "error"]).assign(code=np.arange(1000) % 3)
    table = table.eval("y = 2 * a + 2 * code + 0.3 * (b + c + d) + error")
    table = table.assign(twice=2 * table.a, name=np.array(list("xyz"))[table.code])
    selector = create_regression_selector(
        [*"bcd", "a", "twice", "code", "name"], direction="recursive"
    )
    model = selector.setParams(numFeatures=2, dropFraction=0.7).fit(to_spark(spark, table))
    assert model.selectedCols in (["a", "code"], ["a", "name"])


@pytest.mark.parametrize("direction", ["forward", "backward", "recursive"])
def test_the_default_stop_keeps_weak_columns_of_a_small_table(spark, direction):
    """Each of ten noisy measurements of one factor adds too little to be significant."""
    signals, noise = [f"x{i}" for i in range(10)], [f"noise{i}" for i in range(10)]
    table = create_normal_table(5200, [*signals, *noise, "factor", "error"]).eval(
        "y = factor + error"
    )
    table[signals] = 1.5 * table[signals].to_numpy() + table[["factor"]].to_numpy()
    train, test = table[:200], table[200:]

    def compute_test_score(columns):
        model = linear_model.LinearRegression().fit(train[columns], train.y)
        return model.score(test[columns], test.y)

    selected = (
        create_regression_selector(signals + noise, direction=direction)
        .fit(to_spark(spark, train))
        .selectedCols
    )
    assert set(selected) <= set(signals)
    assert len(selected) >= 5
    assert compute_test_score(selected) > 0.9 * compute_test_score(signals + noise)


@pytest.mark.parametrize("direction", ["forward", "backward", "recursive"])
@slow
def test_the_default_stop_drops_relevant_near_copies_on_many_rows(spark, direction):
    copies = [f"copy{i}" for i in range(6)]
    table = create_normal_table(5000, ["a", "b", *copies, "error"]).eval("y = a + b + error")
    table[copies] = 0.3 * table[copies].to_numpy() + table[["a"]].to_numpy()
    model = create_regression_selector([*copies, "a", "b"], direction=direction).fit(
        to_spark(spark, table)
    )
    assert model.selectedCols == ["a", "b"]


@slow
def test_the_default_stop_finds_relevant_vectors_under_the_estimators_weights(spark):
    """Half of the rows have the opposite label, and a negligible weight."""
    signals = [f"x{i}" for i in range(10)]
    table = create_normal_table(200, [*signals, "factor", "error"]).eval("y = factor + error")
    table[signals] = 1.5 * table[signals].to_numpy() + table[["factor"]].to_numpy()
    table = pd.concat([table.assign(w=1.0), table.assign(y=-table.y, w=1e-6)])
    frame = assemble_vector(to_spark(spark, table), signals[:2], "pair")
    weighted = {"labelCol": "y", "weightCol": "w"}
    selector = create_regression_selector(
        ["pair", *signals[2:]], estimator=LinearRegression(**weighted)
    )
    report = selector.setEvaluator(RegressionEvaluator(**weighted)).fit(frame).report()
    assert report.selected[0]
    assert report.reason[report.selected].str.contains("passed Boruta's test").any()


@pytest.mark.parametrize(("metric", "min_improvement"), [("rmse", 1e69), ("mse", 1e139)])
def test_min_improvement_is_in_the_units_of_a_rescaled_label(spark, metric, min_improvement):
    table = create_normal_table(400, [*"abc", "error"]).eval(
        "y = 1e70 * (3 * a + b + 0.15 * c + 0.3 * error)"
    )
    evaluator = RegressionEvaluator(labelCol="y", metricName=metric)
    selector = create_regression_selector(
        list("abc"), evaluator=evaluator, minImprovement=min_improvement
    )
    assert selector.fit(to_spark(spark, table)).selectedCols == ["a", "b"]


def test_a_required_column_that_an_earlier_stage_dropped_is_an_error(spark):
    selector = create_regression_selector(keepCols=["a"], allowMissingColumns=True)
    with pytest.raises(ValueError, match="keepCols names 'a', which is not in the data"):
        selector.fit(to_spark(spark, create_signal_table().drop(columns="a")))


def test_groups_with_time_are_validated_on_later_rows_and_compared_by_group(spark):
    noise = [f"noise{i}" for i in range(8)]
    customers = create_normal_table(60, [*noise, "level"], 2).rename_axis("customer").reset_index()
    table = pd.concat([customers] * 40, ignore_index=True).join(
        create_normal_table(2400, ["a", "error"], 1)
    )
    frame = to_spark(spark, table.eval("y = a + level + 0.3 * error").assign(day=table.index // 60))
    by_time = create_regression_selector(["a", *noise], timeCol="day").fit(frame)
    by_both = create_regression_selector(["a", *noise], timeCol="day", groupCol="customer").fit(
        frame
    )
    np.testing.assert_allclose(by_both.history.foldScores[0], by_time.history.foldScores[0])
    assert len(by_time.selectedCols) > 2
    assert by_both.selectedCols == ["a"]


@pytest.mark.usefixtures("small_samples")
def test_a_race_eliminates_no_candidate_with_an_undersampled_rare_value(spark):
    table = create_signal_table(9000).assign(flag=lambda t: 1.0 * (t.id % 150 == 0))
    table["common"] = np.array(["odd", "even"])[table.id % 2]
    table["level"] = table.common.mask(table.flag > 0, "rare")
    selector = create_classification_selector(
        ["a", "noise1", "common", "flag", "level"], numFeatures=1
    )
    report = selector.fit(to_spark(spark, table)).report()
    assert report.rowsScored.tolist() == [9000, 1000, 1000, 9000, 9000]


@slow
def test_xgboost_finds_a_rare_flag_in_a_table_that_is_raced(spark):
    xgboost = pytest.importorskip("xgboost.spark")
    frame = spark.range(420_000, numPartitions=2).selectExpr(
        "randn(1) AS weak", "randn(2) AS noise", "double(id % 3333 = 0) AS flag"
    )
    rate = "if(flag = 1, 0.9, 0.02 * exp(0.25 * weak))"
    frame = frame.selectExpr("*", f"double(rand(3) < {rate}) AS label")
    selector = create_classification_selector(["weak", "noise", "flag"], numFeatures=1)
    selector.setEstimator(xgboost.SparkXGBClassifier(n_estimators=20, max_depth=2))
    selector.setEvaluator(MulticlassClassificationEvaluator(metricName="logLoss"))
    assert selector.fit(frame).selectedCols == ["flag"]
