"""Racing and recursive elimination on Spark, and slow, oversized or interrupted searches."""

import ast
import re
import warnings

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.evaluation import MulticlassClassificationEvaluator, RegressionEvaluator
from pyspark.ml.functions import array_to_vector
from pyspark.ml.regression import DecisionTreeRegressor, LinearRegression

from sparkfs import SequentialFeatureSelectorModel
from sparkfs._spark import memory
from sparkfs._spark.context import Progress
from sparkfs.sequential.scorers import factory
from tests.sequential.test_selector import (
    create_classification_selector,
    create_normal_table,
    create_regression_selector,
)
from tests.tables import CANDIDATES, assemble_vector, create_signal_table, to_spark

slow = pytest.mark.slow


def create_mae_selector(*args, **params):
    return create_regression_selector(
        *args, evaluator=RegressionEvaluator(labelCol="y", metricName="mae"), **params
    )


@pytest.mark.usefixtures("small_samples")
@pytest.mark.parametrize(
    ("create_selector", "params"),
    [
        (create_mae_selector, {}),
        (create_classification_selector, {"groupCol": "id"}),
        pytest.param(
            create_classification_selector, {"timeCol": "id", "numFeatures": None}, marks=slow
        ),
        pytest.param(create_mae_selector, {"engine": "spark", "numFolds": 2}, marks=slow),
    ],
)
def test_a_race_takes_the_exact_path_and_reports_its_samples(spark, create_selector, params):
    table = create_signal_table(9000).assign(kind=lambda t: np.array(list("xyz"))[t.id % 3])
    selector = create_selector(
        ["noise1", "kind", "b", "noise2", "a"], **{"numFeatures": 2} | params
    )
    raced = selector.fit(to_spark(spark, table))
    exact = selector.setRacing(False).fit(to_spark(spark, table, 3))
    assert raced.history.feature.tolist() == exact.history.feature.tolist()
    assert raced.selectedCols == exact.selectedCols == ["b", "a"]
    np.testing.assert_allclose(*(m.history.foldScores.tolist() for m in (raced, exact)), rtol=1e-5)
    assert raced.report()["rank"][[4, 2]].tolist() == [1, 2]
    # The default criterion also scores the tied noise columns.
    if selector.isSet("numFeatures"):
        n = 500 if "engine" in params else 1000  # MLlib fits start on one fold of the sample.
        assert raced.report().rowsScored.tolist() == [n, n, 9000, n, 9000]
        assert f"on {n:,} held-out rows, significantly worse" in raced.report().reason[0]
    assert (exact.report().rowsScored == 9000).all()


@pytest.mark.slow
@pytest.mark.usefixtures("small_samples", "on_executors")
def test_trees_race_on_the_slots_of_a_vector_on_the_executors(spark):
    table = create_signal_table(5000).assign(w=lambda t: 1.0 + t.id % 2)
    frame = assemble_vector(to_spark(spark, pd.concat([table, table.head(500)])), CANDIDATES)
    tree = DecisionTreeRegressor(labelCol="y")
    selector = create_regression_selector(None, estimator=tree, numFeatures=2, weightCol="w")
    raced = selector.fit(frame)
    exact = selector.setRacing(False).fit(frame)
    assert raced.selectedCols == exact.selectedCols == ["a", "b"]
    assert raced.history.score.iloc[-1] == pytest.approx(exact.history.score.iloc[-1])
    assert raced.report().rowsScored.min() == 1000 // 3


@pytest.mark.parametrize("engine", ["auto", pytest.param("spark", marks=slow)])
def test_recursive_elimination_shows_the_score_at_each_size(spark, engine, tmp_path):
    table = create_normal_table(600, list("abcdefgh")).eval("y = 3 * h + 2 * c + f + 0.1 * a")
    selector = create_regression_selector(
        list("bcdefgh"), direction="recursive", engine=engine, keepCols=["b"]
    )
    selector.setParams(numFeatures=3, dropFraction=0.5, numFolds=2)
    selector.fit(to_spark(spark, table)).save(str(tmp_path / "model"))
    model = SequentialFeatureSelectorModel.load(str(tmp_path / "model"))
    assert model.selectedCols == list("bch")
    assert model.history["size"].tolist() == [7, 4, 3]
    assert model.history.action.tolist() == ["start", "remove", "remove"]
    np.testing.assert_allclose(model.history.score, [0.1, 0.1, 1], rtol=0.15)
    report = model.report().sort_values("rank").set_index("feature")
    assert list(report.index[:4]) == list("bhcf")
    assert report.reason["h"] == "Kept: rank 2 of 7."
    assert report.reason["f"].startswith(
        "Removed at step 2, as the least important of the 4 remaining"
    )
    assert report.reasonCode[:4].tolist() == ["keepCols", "topRanked", "topRanked", "removed"]


@pytest.mark.parametrize(
    ("direction", "param"), [("forward", "keepCols"), ("backward", "inputCols")]
)
def test_an_interrupted_search_warns_with_the_params_to_resume(
    spark, monkeypatch, direction, param
):
    frame, report_status = to_spark(spark, create_signal_table()), Progress.report_status
    selector = create_regression_selector(direction=direction, numFeatures=3)
    uninterrupted = selector.fit(frame)

    def raise_interrupt(self, activity):
        if activity.startswith(("added", "removed")):
            raise KeyboardInterrupt
        report_status(self, activity)

    with monkeypatch.context() as patched:
        patched.setattr(Progress, "report_status", raise_interrupt)
        with (
            pytest.warns(UserWarning, match="after step 1") as caught_warnings,
            pytest.raises(KeyboardInterrupt),
        ):
            selector.fit(frame)
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            with pytest.raises(KeyboardInterrupt):
                selector.fit(frame)
    names = ast.literal_eval(re.search(rf"{param}=(\[.*\])", str(caught_warnings[-1].message))[1])
    resumed = selector.setParams(**{param: names}).fit(frame)
    assert resumed.selectedCols == uninterrupted.selectedCols
    assert len(resumed.history) == len(uninterrupted.history) - 1


def test_a_recursive_search_warns_if_no_candidate_changes_the_score(spark):
    table = create_signal_table().assign(label=lambda t: 1.0 * (t.id % 40 == 0))
    regularized, f1 = LogisticRegression(regParam=1.0), MulticlassClassificationEvaluator()
    selector = create_classification_selector(estimator=regularized, evaluator=f1, numFeatures=1)
    with pytest.warns(UserWarning, match="tie on f1"):
        selector.setDirection("recursive").fit(to_spark(spark, table))


def test_a_search_too_large_for_the_driver_is_rejected(spark, monkeypatch):
    assert 1e8 < memory.get_memory_limit() < 1e14
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 3e7)
    names = [f"x{j}" for j in range(400)]
    table = pd.DataFrame(
        {"y": np.arange(30.0), "v": create_normal_table(30, names).to_numpy().tolist()}
    )
    frame = to_spark(spark, table).select("y", array_to_vector("v").alias("features"))
    with pytest.raises(ValueError, match=r"about \d+ MB of memory.*has 30 MB.*'recursive'"):
        create_regression_selector(None, direction="backward", numFeatures=2).fit(frame)


def test_a_long_fallback_warns_of_its_cause(spark):
    frame, huber = (
        to_spark(spark, create_signal_table()),
        LinearRegression(labelCol="y", loss="huber"),
    )
    selector = create_regression_selector(estimator=huber, numFeatures=2, numFolds=11)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        with pytest.raises(UserWarning, match="about 110 MLlib fits, because.*loss=huber"):
            selector.fit(frame)


def test_the_estimated_remaining_time_is_reported_once(monkeypatch):
    messages, completed_fits = [], []
    monkeypatch.setattr(factory.time, "monotonic", lambda: 3.0 * len(completed_fits))
    on_fit = factory.FitTimeEstimator(624, lambda: completed_fits.append(1), messages.append)
    for _ in range(100):
        on_fit()
    (message,) = messages
    assert "about 30 minutes more" in message
