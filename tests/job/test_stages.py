"""Tests of the stages in a job file, and of top."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import PipelineModel
from pyspark.ml.regression import GBTRegressor

from tests.job.conftest import build_job, create_churn_table, load_selection
from tests.job.test_fit_and_apply import CONF

pytestmark = pytest.mark.slow


def load_last_stage(directory):
    return PipelineModel.load(str(directory / "model")).stages[-1]


@pytest.mark.parametrize(
    ("estimator", "evaluator"),
    [
        ("'GBTClassifier', maxDepth = 2", "'BinaryClassificationEvaluator'"),
        ("'RandomForestClassifier'", "'BinaryClassificationEvaluator'"),
        ("'DecisionTreeRegressor', maxDepth = 3", "'RegressionEvaluator'"),
        (
            "'SparkXGBClassifier', n_estimators = 10, max_depth = 2",
            "'BinaryClassificationEvaluator'",
        ),
        (
            "'xgboost.spark.SparkXGBRegressor', max_depth = 1, label_col = 'churn'",
            "'RegressionEvaluator'",
        ),
        (
            "'GeneralizedLinearRegression', family = 'binomial'",
            "'DevianceEvaluator', family = 'binomial'",
        ),
    ],
)
def test_a_string_label_uses_the_fast_scorers(sparkfs, estimator, evaluator):
    if "XGB" in estimator:
        pytest.importorskip("xgboost")
    stage = f"""
        [[stages]]
        type = "SequentialFeatureSelector"
        direction = "recursive"
        numFeatures = 2
        estimator = {{ type = {estimator} }}
        evaluator = {{ type = {evaluator} }}
    """
    sparkfs(sparkfs.write_job(build_job(stage=stage)))
    assert load_selection(sparkfs.directory / "out")["ranked"] == ["tenure", "plan"]
    assert load_last_stage(sparkfs.directory / "out").engineUsed != "spark"


@pytest.mark.parametrize("name", ["auto", "boosted", "glm"])
def test_examples_run(sparkfs, name):
    text = (CONF / f"{name}.toml").read_text(encoding="utf-8")
    table = create_churn_table(800).drop(columns="months")
    table = table.assign(log_years=0.0) if name == "glm" else table
    table.to_csv(sparkfs.directory / "churn.csv", index=False)
    sparkfs(sparkfs.write_job(text))
    assert load_selection(sparkfs.directory / "selection")["selected"] == ["tenure", "plan"]


def create_ranked_table(kind, row_count=1500):
    """Create a table with effects a > b > c, missing values in c, and a label of `kind`."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(row_count, 4)), columns=["noise", "c", "b", "a"])
    y = 3 * table.a + 2 * np.sign(table.b) + table.c + 0.3 * rng.normal(size=row_count)
    table["b"] = np.where(table.b > 0, "up", "down")
    table["c"] = table.c.where(rng.uniform(size=row_count) > 0.1)
    labels = {"amount": y, "flag": y > 0, "classes": pd.qcut(y, 3, ["low", "mid", "high"])}
    return table.assign(y=labels[kind])


@pytest.mark.parametrize("kind", ["amount", "flag", "classes"])
def test_top_selects_the_highest_ranked_for_each_label_type(sparkfs, kind):
    create_ranked_table(kind).to_csv(sparkfs.directory / "t.csv", index=False)
    sparkfs("fit --input @t.csv --label y --top 2 --output @out")
    assert load_selection(sparkfs.directory / "out")["ranked"] == ["a", "b"]

    job = 'input = {path = "t.csv", label = "y"}\noutput = {path = "named", top = 2}'
    sparkfs(sparkfs.write_job(f"{job}\n[[stages]]\ntype = 'BorutaSelector'"))
    actual = load_selection(sparkfs.directory / "named")
    assert actual["ranked"] == ["a", "b"]
    assert actual["stages"][-1]["dropped"] == ["c"]
    assert load_last_stage(sparkfs.directory / "named").engineUsed != "spark"


@pytest.mark.parametrize(
    "stage",
    [
        "type = 'AutoSelector'",
        "type = 'StabilitySelector'\nnumSamples = 2\n[stages.selector]\ntype = 'AutoSelector'",
    ],
    ids=["direct", "nested"],
)
def test_a_named_auto_selector_indexes_the_label_and_excludes_columns(sparkfs, stage):
    table = create_churn_table().replace({"Yes": 1, "No": -1})
    table.to_csv(sparkfs.directory / "churn.csv", index=False)
    job = f"""
        input = {{ path = "churn.csv", label = "churn" }}
        output = {{ path = "out", top = 1 }}
        [[stages]]
        {stage}
        estimator = "LogisticRegression"
        excludeCols = ["mon*"]
    """
    log = sparkfs(sparkfs.write_job(job)).err
    assert "Candidates (4): customer_id, tenure, plan, noise" in log
    assert log.index("Selector: reading the data") < log.index(
        "The classes of 'churn', indexed from 0"
    )
    first, last = load_selection(sparkfs.directory / "out")["stages"]
    assert first["dropped"] == ["customer_id", "noise"]
    assert (last["selected"], last["dropped"]) == (["tenure"], ["plan"])


def test_exclude_removes_a_member_of_an_auto_selectors_group(sparkfs):
    stage = "featureGroups = { main = ['tenure', 'months'], keys = ['customer_id'] }"
    job = build_job(stage=stage).replace("CorrelationFilter", "AutoSelector")
    log = sparkfs(sparkfs.write_job(job.replace('"*_id"', '"*_id", "months"'))).err
    assert "Candidates (3): tenure, plan, noise" in log
    assert load_selection(sparkfs.directory / "out")["selected"] == ["tenure", "plan"]


def test_top_and_the_report_treat_binomial_proportions_as_numbers(sparkfs, on_both_paths):
    table = create_ranked_table("amount").assign(
        y=lambda rows: (1 / (1 + np.exp(-rows.y / 3))).round(3)
    )
    table.rename(columns={"y": "churn", "c": "c_id"}).to_csv(
        sparkfs.directory / "t.csv", index=False
    )
    stage = """
        [[stages]]
        type = "SequentialFeatureSelector"
        numFeatures = 2
        estimator = { type = "GeneralizedLinearRegression", family = "binomial" }
        evaluator = { type = "DevianceEvaluator", family = "binomial" }
    """
    job = build_job("t.csv", source="holdout = 0.2", stage=stage)
    sparkfs(sparkfs.write_job(job.replace("[output]", "[output]\ntop = 1")))
    result = load_selection(sparkfs.directory / "out")
    assert result["selected"] == ["a"]
    assert result["holdout"]["metric"] == "deviance"  # The user's evaluator, not that of top.
    assert isinstance(load_last_stage(sparkfs.directory / "out").getEstimator(), GBTRegressor)


def test_top_does_not_pad_the_list_with_noise(sparkfs):
    job = '[input]\npath = "churn.csv"\nlabel = "churn"\n[output]\npath = "out"\ntop = 4'
    captured = sparkfs(sparkfs.write_job(job))
    selected = load_selection(sparkfs.directory / "out")["selected"]
    assert {"tenure", "plan"} <= set(selected) <= {"tenure", "months", "plan"}
    assert f"The top 4 were requested, but only {len(selected)} passed" in captured.err


@pytest.mark.classic
def test_the_input_is_read_once_for_all_stages(sparkfs, spark):
    read_row_count = spark.sparkContext.accumulator(0)

    def count_rows(batches):
        for batch in batches:
            read_row_count.add(len(batch))
            yield batch

    data = spark.createDataFrame(create_ranked_table("flag"))
    data.mapInArrow(count_rows, data.schema).createOrReplaceTempView("counted")
    sparkfs("fit --table counted --label y --top 2 --holdout 0.2 --output @out")
    assert read_row_count.value == 1500
