import logging
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.classification import DecisionTreeClassifier, LogisticRegression
from pyspark.ml.feature import StringIndexer
from pyspark.ml.linalg import Vectors
from pyspark.ml.regression import DecisionTreeRegressor, GBTRegressor

from sparkfs import BorutaSelector, BorutaSelectorModel
from sparkfs._spark.context import FitContext
from tests import datasets
from tests.tables import CANDIDATES, count_jobs, create_signal_table, to_spark

RELEVANT = ["a", "copy", "b"]


def fit_boruta(spark, table, label="label", partitions=None, **params):
    roles = {label, params.get("weightCol"), params.get("groupCol"), params.get("timeCol")}
    params.setdefault("inputCols", [name for name in table if name not in roles])
    return BorutaSelector(labelCol=label, **params).fit(to_spark(spark, table, partitions))


def create_mixed_table(row_count=2000):
    rng = np.random.default_rng(0)
    level = rng.integers(30, size=row_count)
    is_missing = rng.random(row_count) < 0.2
    x = rng.normal(size=row_count)
    label = 1.2 * (level % 3 == 0) + 1.2 * is_missing + x - 0.6 > rng.logistic(size=row_count)
    return pd.DataFrame(
        {
            "level": [f"level {i}" for i in level],
            "holed": np.where(rng.random(row_count) < 0.1, np.nan, x),
            "gap": np.where(is_missing, np.nan, rng.normal(size=row_count)),
            "empty": np.nan,
            "id": [f"row {i}" for i in range(row_count)],
            "shadow_x": rng.normal(size=row_count),
            "colour": rng.choice(["red", "green", None], row_count),
            "label": label,
        }
    )


@pytest.mark.parametrize("importance", ["gain", "permutation"])
def test_strings_missing_values_and_empty_columns(spark, importance):
    model = fit_boruta(spark, create_mixed_table(), importance=importance)
    assert model.confirmedCols == model.selectedCols == ["level", "holed", "gap"]
    assert {"empty", "id"} <= set(model.rejectedCols)
    assert not model.report().likelyLeak.any()
    assert model.report().reason[3].startswith("Empty")
    ranked = model.report().sort_values("rank")
    assert ranked["rank"].tolist() == list(range(1, 8))
    assert ranked.selected.tolist() == [True] * 3 + [False] * 4
    assert ranked.importance[:3].is_monotonic_decreasing


def test_selection_is_independent_of_level_names_and_indexing(spark):
    table = create_mixed_table()[["level", "shadow_x", "label"]]
    table["level"] = table.level.str[::-1]
    frame = StringIndexer(inputCol="level", outputCol="index").fit(to_spark(spark, table))
    selector = BorutaSelector(inputCols=["level", "index", "shadow_x"])
    assert selector.fit(frame.transform(to_spark(spark, table))).confirmedCols == ["level", "index"]


@pytest.mark.parametrize(
    ("label", "label_type"),
    [
        (lambda y: y > 0, "categorical"),
        (lambda y: np.where(y > 0, 7.5, -1.5), "categorical"),
        (lambda y: pd.cut(y, 4, labels=list("wxyz")).astype(str), "categorical"),
        (lambda y: np.exp(5 * y), "continuous"),
    ],
)
def test_label_type_is_inferred(spark, caplog, label, label_type):
    table = create_signal_table()
    with caplog.at_level(logging.INFO, "sparkfs"):
        model = fit_boruta(spark, table.assign(label=label(table.y)), inputCols=CANDIDATES)
    assert model.confirmedCols == RELEVANT
    assert f"as {label_type}" in caplog.text


@pytest.mark.parametrize("is_string", [False, True])
def test_over_a_thousand_classes(spark, is_string):
    rng = np.random.default_rng(0)
    label = np.arange(12_000) % 1200
    table = pd.DataFrame({"twin": label % 40 * 1.0, "noise": rng.normal(size=12_000)})
    table["label"] = [f"c{k}" for k in label] if is_string else label
    assert fit_boruta(spark, table, labelType="categorical", numTrees=8).confirmedCols == ["twin"]
    if is_string:
        with pytest.raises(ValueError, match="over 1,000 different strings"):
            fit_boruta(spark, table)


def test_history_and_report_agree_and_it_stops_early(spark):
    model = fit_boruta(spark, create_signal_table(), inputCols=CANDIDATES)
    history, report = model.history, model.report().set_index("feature")
    by_feature = history.groupby("feature", sort=False)
    assert history.hit.equals(history.importance > history.shadowThreshold)
    assert by_feature.hit.sum().tolist() == report.hits.tolist()
    assert by_feature.size().tolist() == report.rounds.tolist()
    np.testing.assert_allclose(by_feature.importance.median(), report.importance)
    assert history["round"].max() < 100
    assert model.tentativeCols == []
    assert len(model.plot().axes) == 2


def test_fixed_trials_run_every_feature_to_the_end(spark):
    model = fit_boruta(
        spark, create_signal_table(), inputCols=CANDIDATES, fixedTrials=True, maxIter=30
    )
    assert model.report().rounds.tolist() == [30] * 5
    assert model.confirmedCols == RELEVANT


@pytest.mark.parametrize(
    ("tentative", "selected"),
    [("resolve", [*RELEVANT, "id"]), ("keep", [*CANDIDATES, "id"]), ("drop", ["id"])],
)
def test_too_few_rounds_leave_all_tentative(spark, tentative, selected):
    params = {"inputCols": [*CANDIDATES, "id"], "keepCols": ["id"], "tentative": tentative}
    with pytest.warns(UserWarning, match="Nothing can be decided.*raise it to 10"):
        model = fit_boruta(spark, create_signal_table(), maxIter=3, **params)
    assert len(model.tentativeCols) == 6
    assert model.selectedCols == selected


def test_looser_tests_decide_sooner_and_percentile_lowers_the_threshold(spark):
    strict, loose = (
        fit_boruta(spark, create_signal_table(), inputCols=CANDIDATES, **params).history
        for params in ({}, {"correction": "none", "alpha": 0.1, "percentile": 90})
    )
    assert loose.shadowThreshold[0] < strict.shadowThreshold[0]
    assert loose.groupby("feature").size().min() == 4
    assert strict.groupby("feature").size().min() == 9


def test_copies_of_the_label_and_a_column_filled_for_positives_are_leaks(spark, caplog):
    table = create_signal_table()[["a", "noise1", "label"]]
    table = table.assign(one=table.label, two=table.label, three=table.label)
    table["refund"] = table.pop("noise1").where(table.label == 1)
    report = fit_boruta(spark, table).report()
    assert set(report.decision) == {"confirmed"}
    assert report.feature[report.likelyLeak].tolist() == ["one", "two", "three", "refund"]
    assert report.reason.str.contains("leak").equals(report.likelyLeak)
    assert "Likely leak: each of 'one', 'two', 'three', 'refund'" in caplog.text


def test_an_amount_that_is_above_zero_only_in_positives_is_a_leak(spark, on_both_paths):
    table, rng = create_signal_table()[["a", "label"]], np.random.default_rng(0)
    table["refund"] = rng.lognormal(size=400) * table.label * (rng.random(400) < 0.85)
    assert fit_boruta(spark, table, numTrees=8).report().likelyLeak.tolist() == [False, True]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_constant_columns_are_rejected(spark):
    table = pd.DataFrame({f"c{i}": float(i) for i in range(5)} | {"label": np.arange(50) % 2})
    with pytest.warns(UserWarning, match="selected none"):
        model = fit_boruta(spark, table)
    assert len(model.rejectedCols) == 5
    assert model.transform(to_spark(spark, table)).columns == ["label"]


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*selected none")
@pytest.mark.parametrize("importance", ["gain", "permutation"])
def test_two_rows_confirm_nothing(spark, importance):
    table = pd.DataFrame({"x": [1.0, 2.0], "s": ["u", "v"], "label": [0, 1]})
    assert fit_boruta(spark, table, importance=importance).rejectedCols == ["x", "s"]


def test_groups_and_weights(spark):
    rng = np.random.default_rng(0)
    customers = pd.DataFrame(rng.normal(size=(600, 8))).add_prefix("x").assign(who=range(600))
    has_full_weight = customers.who < 300
    customers["label"] = customers.x0.where(has_full_weight, customers.x1) > rng.normal(size=600)
    table = pd.concat([customers.assign(w=np.where(has_full_weight, 1, 1e-6))] * 10)
    names = [f"x{i}" for i in range(8)]
    grouped = fit_boruta(spark, table, inputCols=names, groupCol="who")
    assert grouped.confirmedCols == ["x0", "x1"]
    assert not grouped.report().likelyLeak.any()
    assert fit_boruta(
        spark, table, inputCols=names, groupCol="who", weightCol="w"
    ).confirmedCols == ["x0"]


def test_sparse_vectors(spark):
    rng = np.random.default_rng(0)
    x = rng.lognormal(size=(1000, 30)) * (rng.random((1000, 30)) < 0.05)
    label = rng.random(1000) < 0.2 + 0.7 * (x[:, 3] + x[:, 20] > 0)
    rows = [
        (Vectors.sparse(30, np.flatnonzero(row), row[row > 0]), bool(y))
        for row, y in zip(x, label, strict=True)
    ]
    model = BorutaSelector().fit(spark.createDataFrame(rows, ["features", "label"]))
    assert model.selectedFeatures == [3, 20]


@pytest.mark.slow
@pytest.mark.parametrize("max_rows", [300, 150_000], ids=["many samples", "one sample"])
def test_every_path_and_row_order_gives_the_same_history(spark, request, monkeypatch, max_rows):
    table = create_mixed_table().assign(w=np.arange(2000) % 3 + 1.0, g=np.arange(2000) // 2)
    params = {"maxRowsPerTree": max_rows, "maxIter": 14, "weightCol": "w", "groupCol": "g"}
    expected = fit_boruta(spark, table, seed=-5, **params).history
    assert not expected.equals(fit_boruta(spark, table, **params).history)

    def check_history():
        actual = fit_boruta(
            spark, table.sort_values("label"), partitions=3, seed=-5, **params
        ).history
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)

    initialize = FitContext.__init__

    def initialize_as_cluster(self, *args):
        initialize(self, *args)
        self.is_local, self.core_count, self.max_tasks = False, 9, 3

    with monkeypatch.context() as patch:
        patch.setattr(FitContext, "__init__", initialize_as_cluster)
        check_history()
    request.getfixturevalue("on_executors")
    check_history()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["auto", "spark"])
def test_spark_classifier_on_strings_missing_values_groups_and_weights(spark, engine):
    table = create_mixed_table(1000).assign(w=2.0, g=np.arange(1000))
    table["label"] = np.where(table.level.str.endswith(("0", "7")) | table.gap.isna(), "yes", "no")
    tree = DecisionTreeClassifier(maxDepth=3, labelCol="label")
    params = {"alpha": 0.3, "correction": "none", "weightCol": "w", "groupCol": "g"}
    model = fit_boruta(spark, table, estimator=tree, engine=engine, **params)
    assert model.confirmedCols == ["level", "gap"]


@pytest.mark.slow
def test_spark_regressor_sets_the_label_and_shadows_cross_partitions(spark):
    # Each partition holds one value of x, so a shuffle within partitions would copy it.
    frame = spark.range(0, 400, numPartitions=4).selectExpr("id div 100 AS x", "id div 100 AS y")
    booster = GBTRegressor(labelCol="y", maxIter=1, maxDepth=2)
    model = BorutaSelector(inputCols=["x"], estimator=booster, alpha=0.3, engine="spark").fit(frame)
    assert model.history.importance.tolist() == [1.0, 1.0]
    assert not booster.isSet("seed")


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        (lambda: {"estimator": LogisticRegression()}, TypeError, "no featureImportances"),
        (lambda: {"estimator": GBTRegressor(), "numTrees": 5}, ValueError, "only the built-in"),
        (lambda: {"estimator": GBTRegressor(validationIndicatorCol="v")}, ValueError, "Unset val"),
        (lambda: {"engine": "spark"}, ValueError, "no estimator"),
        (lambda: {"estimator": GBTRegressor(), "labelType": "categorical"}, ValueError, "needs a"),
        (
            lambda: {"estimator": GBTRegressor(labelCol="y"), "labelCol": "a"},
            ValueError,
            "just one",
        ),
        (lambda: {"estimator": DecisionTreeRegressor(), "labelCol": "s"}, TypeError, "strings"),
        (lambda: {"labelType": "continuous", "labelCol": "s"}, TypeError, "strings"),
        (lambda: {"groupCol": "b"}, ValueError, "'b'"),
        (lambda: {"timeCol": "b"}, ValueError, "'b'"),
        (lambda: {"timeCol": "s"}, TypeError, "numbers, dates or times"),
        (
            lambda: {"timeCol": "id", "estimator": GBTRegressor(), "engine": "spark"},
            ValueError,
            "timeCol='id' requires the built-in forest or fast fits.*engine is 'spark'",
        ),
    ],
)
def test_bad_combinations_fail_before_any_job(spark, params, error, message):
    frame = to_spark(spark, create_signal_table().assign(s="text"))

    def assert_fit_raises():
        with pytest.raises(error, match=message):
            BorutaSelector(inputCols=["b"], **params()).fit(frame)

    assert count_jobs(spark, assert_fit_raises) == 0


def test_too_many_candidates_raise(spark):
    rows = [(Vectors.sparse(262_144, range(n), [1] * n), n) for n in (0, 20_001)]
    frame = spark.createDataFrame(rows, ["features", "label"])
    with pytest.raises(ValueError, match=r"20,001 of the 262,144 slots vary.*at most 20,000.*MB"):
        BorutaSelector().fit(frame)


def test_history_and_decisions_round_trip(spark, tmp_path):
    model = fit_boruta(spark, create_signal_table(), inputCols=CANDIDATES)
    model.save(str(tmp_path / "model"))
    loaded = BorutaSelectorModel.load(str(tmp_path / "model"))
    pd.testing.assert_frame_equal(loaded.history, model.history, check_exact=True)
    assert loaded.rejectedCols == ["noise1", "noise2"]


def test_importing_the_selectors_does_not_import_numba():
    code = "import sys; from sparkfs import *; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_ozone_gives_the_papers_result(spark):
    model = fit_boruta(spark, datasets.load_csv("ozone").dropna(), "V4")
    assert model.confirmedCols == datasets.OZONE_CONFIRMED


def test_age_is_confirmed_on_titanic(spark):
    names = ["Pclass", "Sex", "Age", "SibSp", "Parch", "Fare", "PassengerId"]
    model = fit_boruta(spark, datasets.load_csv("titanic")[[*names, "Survived"]], "Survived")
    assert model.confirmedCols == names[:-1]


def test_madelon_gives_the_papers_result(spark):
    assert (
        fit_boruta(spark, datasets.load_csv("madelon"), "Class").selectedCols
        == datasets.MADELON_CONFIRMED
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "label", "relevant", "irrelevant"),
    [
        ("adult", "income", ["age", "occupation", "relationship"], []),
        ("telco", "Churn", ["tenure", "Contract", "TotalCharges"], ["customerID", "gender"]),
        ("houses", "SalePrice", ["OverallQual", "Neighborhood", "GrLivArea"], ["Id", "MoSold"]),
    ],
)
def test_real_tables_need_no_preparation(spark, name, label, relevant, irrelevant):
    model = fit_boruta(spark, datasets.load_csv(name), label)
    assert set(relevant) <= set(model.confirmedCols)
    assert set(irrelevant) <= set(model.rejectedCols)
    assert not model.report().likelyLeak.any()
