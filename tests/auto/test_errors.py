"""A wrong Param fails before any job, and a wrong label or table right after the read."""

import re

import pytest
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.clustering import KMeans
from pyspark.ml.evaluation import ClusteringEvaluator, MulticlassClassificationEvaluator
from pyspark.ml.regression import GeneralizedLinearRegression, LinearRegression
from pyspark.sql import functions as F

from sparkfs import AutoSelector, DevianceEvaluator
from sparkfs._spark import memory
from sparkfs.auto import stages
from sparkfs.auto.holdout import Holdout
from tests.auto.tables import CANDIDATES, create_table
from tests.tables import assemble_vector, to_spark

FOREIGN_PARAMS = re.compile("numFolds|engine|maxRowsPerFit|labelType|direction")


@pytest.fixture(scope="module")
def data(spark):
    return to_spark(spark, create_table(300))


def test_the_params_and_schema_are_checked_before_any_job(data, subtests):
    frame = data.withColumn("day", F.current_date()).where("raise_error(string(id)) IS NULL")
    cases = [
        (frame, {"labelCol": "lable"}, "Did you mean 'label'"),
        (frame, {"labelCol": "day"}, "label column 'day' has type date"),
        (frame, {"excludeCols": ["noize"]}, "matches no column. Did you mean 'noise'"),
        (frame, {"excludeCols": ["a"], "keepCols": ["a"]}, "'a', which is not a candidate"),
        (frame, {"keepCols": ["a", "b"], "numFeatures": 1}, "Increase numFeatures"),
        (frame, {"timeCol": "t", "holdoutFraction": 0.2}, "timeCol names 't'"),
        (frame, {"estimator": KMeans()}, "KMeans, which has no labelCol"),
        (frame, {"evaluator": ClusteringEvaluator()}, "default model cannot use"),
        (frame, {"evaluator": DevianceEvaluator(family="poisson")}, "Set estimator too"),
        (frame, {"labelCol": "y", "estimator": LinearRegression(labelCol="a")}, "Set just one"),
        (frame.select("day", "label"), {}, "no candidate among its columns, 'day', 'label'"),
        (frame.select("a", "a", "label"), {}, "'a', which matches 2 columns"),
        (
            assemble_vector(frame, CANDIDATES),
            {"featuresCol": "features", "excludeCols": ["a"]},
            "Assemble the Vector without",
        ),
    ]
    for dataset, params, message in cases:
        with subtests.test(message), pytest.raises((TypeError, ValueError), match=message):
            AutoSelector(**params).fit(dataset)


@pytest.mark.parametrize(
    ("label_sql", "create_params", "message"),
    [
        ("concat('u', id)", dict, "300 classes in 300 rows"),
        ("'yes'", dict, "only one value, 'yes'"),
        ("double(NULL)", dict, "no rows to fit on"),
        ("id = 7", dict, "only one class.*rarest has 1 row"),
        ("label", lambda: {"timeCol": "half"}, "2 distinct times"),
        ("label", lambda: {"groupCol": "half"}, "a fold has no rows"),
        ("y", lambda: {"estimator": LogisticRegression()}, "300 classes.*a regressor"),
        ("concat('c', id % 3)", lambda: {"estimator": LinearRegression()}, "holds strings"),
        (
            "y",
            lambda: {"estimator": GeneralizedLinearRegression(family="poisson")},
            "poisson family needs values of 0 or more",
        ),
        (
            "id % 3 + 1",
            lambda: {"evaluator": MulticlassClassificationEvaluator(metricLabel=1)},
            "metricLabel could be a class or its index",
        ),
        (
            "id < 150 AND label = 1",
            lambda: {"timeCol": "id", "holdoutFraction": 0.2},
            "held-out rows have only one class",
        ),
    ],
)
def test_a_wrong_label_fails_before_the_first_stage(
    data, monkeypatch, label_sql, create_params, message
):
    monkeypatch.delattr(stages, "screen_candidates")
    frame = data.selectExpr(*CANDIDATES, "id", "id % 2 AS half", f"{label_sql} AS label")
    with pytest.raises((TypeError, ValueError), match=message) as error:
        AutoSelector(**create_params()).fit(frame)
    assert not FOREIGN_PARAMS.search(str(error.value))


@pytest.mark.parametrize(
    ("label_sql", "message"),
    [("concat('u', id)", "300 classes"), ("1", "only one value"), ("int(NULL)", "no rows")],
)
def test_a_wrong_label_fails_before_the_holdout_is_drawn(data, monkeypatch, label_sql, message):
    monkeypatch.delattr(Holdout, "mark_test_rows")
    with pytest.raises(ValueError, match=message):
        AutoSelector(holdoutFraction=0.2).fit(data.selectExpr("a", f"{label_sql} AS label"))


@pytest.mark.parametrize("holdout_fraction", [None, pytest.param(0.2, marks=pytest.mark.slow)])
def test_a_table_without_a_usable_column_names_each_cause(data, holdout_fraction):
    frame = data.selectExpr("id", "1 AS one", "label")
    with pytest.raises(ValueError, match=r"No column.*'id' \(identifier\); 'one' \(constant\)"):
        AutoSelector(holdoutFraction=holdout_fraction).fit(frame)


def test_the_memory_error_names_no_param_of_another_selector(data, monkeypatch):
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 1000)
    with pytest.raises(ValueError, match="number of candidates, or provide more memory"):
        AutoSelector(inputCols=CANDIDATES).fit(data)
