"""The default stopping criterion on weak signals, duplicate rows, rare classes and no label."""

import re
import threading
import time

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.classification import DecisionTreeClassifier, RandomForestClassifier
from pyspark.ml.clustering import KMeans
from pyspark.ml.evaluation import ClusteringEvaluator, Evaluator, MulticlassClassificationEvaluator
from pyspark.ml.feature import VarianceThresholdSelector
from pyspark.ml.regression import LinearRegression

from sparkfs import SequentialFeatureSelector
from sparkfs._spark.context import FitContext
from tests.sequential.test_selector import (
    create_classification_selector,
    create_normal_table,
    create_regression_selector,
)
from tests.tables import create_signal_table, to_spark

pytestmark = pytest.mark.usefixtures("on_both_paths")
# MLlib fits run on the executors wherever the rows are cached.
driver_only = pytest.mark.parametrize("on_both_paths", ["driver"], indirect=True)


def parse_gains(reason):
    """Return the gain and the required gain that ``reason`` states."""
    return [
        float(x)
        for x in re.search(r"gained (\S+); the significance threshold is (\S+)\.$", reason).groups()
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"direction": "backward"},
        {"numFolds": 1},
        {"groupCol": "g"},
        {"timeCol": "t"},
        {"timeCol": "year"},
    ],
    ids=str,
)
def test_a_weak_significant_signal_is_selected_and_its_gain_reported(spark, params):
    table = create_normal_table(60_000, ["x", "noise", "e"]).eval("y = 0.04 * x + e")
    table = table.assign(t=table.index, g=table.index // 100, year=table.index % 4)
    model = create_regression_selector(["x", "noise"], **params).fit(to_spark(spark, table))
    assert model.selectedCols == ["x"]
    (gain, required_gain), (noise_gain, noise_required_gain) = map(
        parse_gains, model.report().reason
    )
    assert gain == pytest.approx(0.04**2 / 2, rel=0.3)
    assert gain > required_gain >= 0
    assert noise_gain <= noise_required_gain


class NegativeSquaredError(Evaluator):
    def __init__(self, scale=1.0, shift=0.0):
        super().__init__()
        self.scale, self.shift = scale, shift

    def _evaluate(self, dataset):
        return self.shift - self.scale * dataset.selectExpr("avg(pow(y - prediction, 2))").head()[0]


@pytest.mark.slow
@driver_only
def test_scaling_or_shifting_a_metric_changes_no_selection(spark):
    table = create_normal_table(600, list("abc")).eval("y = (a + b + 0.3 * c) / 100")
    for evaluator in (NegativeSquaredError(), NegativeSquaredError(scale=1e4, shift=1.0)):
        selector = create_regression_selector(list("ab"), evaluator=evaluator)
        assert selector.fit(to_spark(spark, table)).selectedCols == list("ab")


@pytest.mark.slow
def test_both_engines_report_the_same_required_gain(spark):
    frame = to_spark(spark, create_signal_table(300))
    fast, mllib = (
        create_regression_selector(["b"], engine=e).fit(frame).report().reason[0]
        for e in ("auto", "spark")
    )
    assert parse_gains(mllib) == parse_gains(fast)


@pytest.mark.slow
def test_relevant_columns_are_selected_despite_a_class_of_thirty_rows(spark):
    table = create_normal_table(6000, [f"x{i}" for i in range(12)])
    total = table.iloc[:, :10].sum(axis=1)
    table["label"] = np.where(table.index < 30, 2.0, 1.0 * (total > 0))
    selector = create_classification_selector(
        list(table)[:12],
        evaluator=MulticlassClassificationEvaluator(),
        direction="backward",
    )
    assert selector.fit(to_spark(spark, table)).selectedCols == list(table)[:10]


@pytest.mark.parametrize("positive_count", [3, 30])
def test_the_signal_of_a_rare_class_is_selected(spark, positive_count):
    table = create_normal_table(4000, ["a", "noise"]).assign(
        label=lambda t: 1.0 * (t.index < positive_count)
    )
    table["a"] += 3 * table.label
    assert create_classification_selector(["a", "noise"]).fit(
        to_spark(spark, table)
    ).selectedCols == ["a"]


def test_an_oversampled_row_is_not_both_trained_on_and_scored_on(spark):
    table = create_normal_table(600, ["a", "noise", "e"]).eval("label = 1.0 * (a + 0.5 * e > 1)")
    table = pd.concat([table, table[table.label == 1].sample(900, replace=True, random_state=0)])
    selector = create_classification_selector(
        ["a", "noise"], estimator=DecisionTreeClassifier(maxDepth=12)
    )
    model = selector.setParams(numFeatures=1, numFolds=2).fit(to_spark(spark, table))
    assert model.selectedCols == ["a"]
    assert model.report().score[1] == pytest.approx(0.5, abs=0.1)


@pytest.mark.slow
def test_a_deep_tree_keeps_no_noise_of_an_oversampled_table(spark):
    table = create_normal_table(1500, ["a", "n1", "n2", "n3", "e"]).eval(
        "label = 1.0 * (a + 0.5 * e > 1)"
    )
    table = table.loc[table.index.repeat(np.where(table.label == 1, 10, 1))]
    selector = create_classification_selector(
        list(table)[:4], estimator=DecisionTreeClassifier(maxDepth=15)
    )
    assert selector.fit(to_spark(spark, table)).selectedCols == ["a"]


def test_chance_duplicates_are_distributed_over_the_folds(spark):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(2, size=(40_000, 5)), columns=list("abcde"))
    table["label"] = 1.0 * (rng.random(40_000) < 0.3 + 0.03 * table.a)
    assert create_classification_selector(list("abcde")).fit(
        to_spark(spark, table)
    ).selectedCols == ["a"]


def create_hooked_estimator(action):
    """Return a LinearRegression that calls ``action(dataset)`` before a fit on the empty subset."""

    class HookedRegression(LinearRegression):
        def _fit(self, dataset):
            if dataset.select("features").distinct().count() == 1:
                action(dataset)
            return super()._fit(dataset)

    return HookedRegression(labelCol="y")


def test_a_failed_job_for_the_empty_subset_is_raised(spark):
    failing = create_hooked_estimator(
        lambda rows: rows.where("raise_error('disk full' || y) IS NULL").count()
    )
    with pytest.raises(Exception, match="disk full"):
        create_regression_selector(["noise1"], estimator=failing).fit(
            to_spark(spark, create_signal_table())
        )


@pytest.mark.classic
def test_a_cancelled_job_for_the_empty_subset_is_raised(spark):
    context = spark.sparkContext

    def run_cancelled_job(_):
        timer = threading.Timer(1, context.cancelAllJobs)
        timer.start()
        context.parallelize([5], 1).foreach(time.sleep)

    with pytest.raises(Exception, match="cancelled"):
        create_regression_selector(
            ["noise1"], estimator=create_hooked_estimator(run_cancelled_job), parallelism=1
        ).fit(to_spark(spark, create_signal_table()))


@pytest.mark.slow
def test_the_empty_subset_is_scored_in_a_pipeline_that_drops_constants(spark):
    stages = [
        VarianceThresholdSelector(outputCol="z"),
        LinearRegression(featuresCol="z", labelCol="y"),
    ]
    selector = create_regression_selector(
        ["a"], estimator=Pipeline(stages=stages), minImprovement=100.0, numFolds=2
    )
    with pytest.warns(UserWarning, match="selected none"):
        assert selector.fit(to_spark(spark, create_signal_table())).selectedCols == []


@pytest.mark.parametrize("group_count", [3, 5, 8])
def test_all_signals_are_selected_with_few_groups(spark, group_count):
    table = create_normal_table(5000, ["a", "b", "c", "e"]).assign(
        g=lambda t: t.index % group_count
    )
    table["y"] = table.eval("a + 0.5 * b + 0.3 * c + e") + np.sin(2 * table.g)
    assert (
        create_regression_selector(list("abc"), groupCol="g")
        .fit(to_spark(spark, table))
        .droppedCols
        == []
    )


def test_an_unconverged_logistic_fit_warns(spark, monkeypatch):
    monkeypatch.setattr("sparkfs._models.linear.fitting.MAX_PASSES", 1)
    with pytest.warns(UserWarning, match="had not converged.*regParam"):
        create_classification_selector(["a"], numFeatures=1).fit(
            to_spark(spark, create_signal_table())
        )


def test_a_binary_evaluator_rejects_three_classes_before_any_fit(spark):
    class NeverFittedClassifier(DecisionTreeClassifier):
        def _fit(self, dataset):
            pytest.fail("The estimator was fitted before the class count was checked.")

    frame = to_spark(spark, create_signal_table().eval("label = id % 3"))
    with pytest.raises(ValueError, match="3 classes.*MulticlassClassificationEvaluator"):
        create_classification_selector(estimator=NeverFittedClassifier()).fit(frame)


@pytest.mark.slow
@driver_only
def test_clustering_needs_no_label(spark):
    table = create_normal_table(300, ["blob", "two"]).assign(
        two=lambda t: t.two + 20 * (t.index % 2)
    )
    selector = SequentialFeatureSelector(
        inputCols=list(table), estimator=KMeans(maxIter=3), evaluator=ClusteringEvaluator()
    )
    assert selector.setNumFolds(1).fit(to_spark(spark, table)).selectedCols == ["two"]


def test_forest_scores_are_independent_of_the_core_count(spark, monkeypatch):
    monkeypatch.setattr("sparkfs.sequential.scorers.mllib.MLLIB_PARTITION_BYTES", 10_000)
    forest = RandomForestClassifier(numTrees=2, maxDepth=2)
    selector = create_classification_selector(["a"], estimator=forest, numFeatures=1, numFolds=2)
    frame, original_init = to_spark(spark, create_signal_table()), FitContext.__init__
    expected = selector.fit(frame).history.foldScores[0]

    def init_with_one_task(self, *args):
        original_init(self, *args)
        self.core_count = self.max_tasks = 1

    monkeypatch.setattr(FitContext, "__init__", init_with_one_task)
    assert selector.fit(frame).history.foldScores[0] == pytest.approx(expected, rel=1e-12)
    assert not forest.isSet("seed")
