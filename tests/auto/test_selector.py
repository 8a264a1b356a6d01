"""AutoSelector on raw tables: its candidates, labels, selections and messages."""

import logging
import warnings

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.linalg import Vectors
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder
from pyspark.sql import functions as F
from sklearn.metrics import roc_auc_score

from sparkfs import AutoSelector, AutoSelectorModel, StabilitySelector
from tests.auto.tables import CANDIDATES, SIGNAL, create_table
from tests.tables import get_slot_names, to_spark


@pytest.fixture(scope="module")
def data(spark):
    return to_spark(spark, create_table())


@pytest.fixture(scope="module")
def raw_data(data):
    return data.selectExpr(
        "id",
        "concat('u', id) AS user",
        "date_add(date'2024-01-01', int(id % 90)) AS day",
        "string(date_add(date'2020-01-01', int(id % 70))) AS signup",
        "a",
        "2 * a + 1 AS a_scaled",
        "noise",
        "b",
        "'EUR' AS currency",
        "double(NULL) AS unused",
        "string(round(noise * noise, 3)) AS amount",
        "array(string(id)) AS tags",
        "y AS wx_future",
        "if(label = 1, 'yes', 'no') AS label",
    )


@pytest.mark.connect
def test_a_raw_table_needs_only_a_label(raw_data, caplog, tmp_path):
    with (
        caplog.at_level(logging.INFO, "sparkfs"),
        pytest.warns(UserWarning, match="'amount' look numeric.*try_cast"),
    ):
        model = AutoSelector(excludeCols=["wx_*"]).fit(raw_data)
    report = model.report().set_index("feature")
    assert model.selectedCols == SIGNAL
    assert report[["stage", "reasonCode"]].apply(" ".join, axis=1).to_dict() == {
        "id": "quality identifier",
        "user": "quality identifier",
        "signup": "quality date",
        "a": "elimination topRanked",
        "a_scaled": "correlation redundant",
        "noise": "boruta rejected",
        "b": "elimination topRanked",
        "currency": "quality constant",
        "unused": "quality empty",
        "amount": "quality numericString",
    }
    assert sorted(report["rank"]) == list(range(1, 11))
    assert report["rank"]["noise"] == 3
    assert model.droppedCols == ["a_scaled", "noise", "currency", "unused"]
    assert model.transform(raw_data).columns == [
        name for name in raw_data.columns if name not in model.droppedCols
    ]
    for cause in (
        "'id', 'user' (identifier)",
        "'signup' (date)",
        "'currency' (constant)",
        "'unused' (empty)",
        "'day', of type date",
        "'tags', of type array<string>",
    ):
        assert f"Cannot use {cause}" in caplog.text
    assert "wx_future" not in caplog.text

    scores = model.history.set_index("size").score
    assert model.scores == {
        "metric": "areaUnderROC",
        "candidates": scores[3],
        "selected": scores[2],
    }
    model.save(str(tmp_path / "model"))
    loaded = AutoSelectorModel.load(str(tmp_path / "model"))
    assert (loaded.scores, loaded.droppedCols) == (model.scores, model.droppedCols)
    assert loaded.getExcludeCols() == ["wx_*"]


THREE_CLASSES = "(int(y > -0.7) + int(y > 0.7))"


@pytest.mark.parametrize(
    ("label_sql", "metric"),
    [
        ("y > 0", "areaUnderROC"),
        ("if(y > 0, 1, -1)", "areaUnderROC"),
        ("decimal(label)", "areaUnderROC"),
        ("if(id % 7 = 0, NULL, if(y > 0, 'yes', 'no'))", "areaUnderROC"),
        ("collate(if(y > 0, if(id % 2 = 0, 'yes', 'YES'), 'no'), 'UTF8_LCASE')", "areaUnderROC"),
        (f"{THREE_CLASSES} + 1", "logLoss"),
        (f"if(id = 5, 'rare', concat('c', {THREE_CLASSES}))", "logLoss"),
        ("cast(y AS decimal(8, 3))", "rmse"),
        ("if(id % 7 = 0, double('NaN'), y)", "rmse"),
        ("y * 1e70", "rmse"),
    ],
)
def test_any_label_type_gets_a_suitable_metric(data, label_sql, metric):
    frame = data.selectExpr(*CANDIDATES, f"{label_sql} AS target")
    model = AutoSelector(labelCol="target").fit(frame)
    assert (model.selectedCols, model.scores["metric"]) == (SIGNAL, metric)


def test_keeps_signals_that_no_single_column_shows(spark):
    rng, row_count = np.random.default_rng(0), 6000
    table = pd.DataFrame(rng.normal(size=(row_count, 6)), columns=[*"uvmxz", "before"])
    difference, codes = rng.normal(size=row_count), rng.integers(0, 300, row_count)
    is_missing = rng.random(row_count) < 0.3
    table["after"] = table.before + 0.25 * difference
    table["town"] = [f"t{code}" for code in codes]
    table["m"] = table.m.mask(is_missing)
    table["label"] = (
        2 * difference
        + 1.5 * np.sign(table.u * table.v)
        + 2.5 * is_missing
        + 1.5 * rng.normal(size=300)[codes]
        + 0.5 * rng.normal(size=row_count)
    )
    selected_names = AutoSelector().fit(to_spark(spark, table)).selectedCols
    assert selected_names == ["u", "v", "m", "before", "after", "town"]


def select_from_noise(spark, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(500, 9))).add_prefix("x")
    table["text"] = rng.choice(list("abcdefgh"), 500)
    table["label"] = rng.normal(size=500) if seed % 2 else rng.random(500) < 0.3
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "AutoSelector selected none")
        return AutoSelector(seed=seed).fit(to_spark(spark, table)).selectedCols


@pytest.mark.parametrize("seed", range(4))
def test_selects_nothing_from_noise(spark, seed):
    assert select_from_noise(spark, seed) == []


@pytest.mark.outside_ci
def test_rarely_selects_from_noise_over_many_seeds(spark):
    selections = {seed: select_from_noise(spark, seed) for seed in range(40)}
    false_selections = {seed: names for seed, names in selections.items() if names}
    assert len(false_selections) <= 2, false_selections


@pytest.mark.parametrize(("size", "expected_size"), [(1, 1), (3, 2), (50, 2)])
def test_num_features_is_never_padded_with_noise(data, size, expected_size):
    selected_names = AutoSelector(numFeatures=size).fit(data.drop("y")).selectedCols
    assert len(selected_names) == expected_size
    assert set(selected_names) <= set(SIGNAL)


def test_max_score_loss_trades_score_for_size(data):
    frame = data.selectExpr(*CANDIDATES, "y + 2 * a AS label")
    assert AutoSelector().fit(frame).selectedCols == SIGNAL
    assert AutoSelector(maxScoreLoss=0.5).fit(frame).selectedCols == ["a"]


def test_a_leak_is_a_warning_and_heads_the_report(data):
    frame = data.withColumnRenamed("y", "<y>")
    with pytest.warns(UserWarning, match="Likely leak: each of '<y>'.*excludeCols"):
        model = AutoSelector().fit(frame)
    assert model.report().query("likelyLeak").feature.tolist() == ["<y>"]
    assert model._repr_html_().startswith("<p><strong>Likely leak: each of &#x27;&lt;y&gt;")


def test_an_array_with_no_fixed_length_is_logged_and_passed_through(data, caplog):
    frame = data.selectExpr("a", "sequence(0, id % 3) AS tags", "label")
    with caplog.at_level(logging.INFO, "sparkfs"):
        model = AutoSelector().fit(frame)
    assert "Cannot use 'tags', an array with no fixed length" in caplog.text
    assert model.transform(frame).columns == frame.columns


def test_a_shared_sentinel_is_a_warning_and_makes_no_duplicate(data):
    sql = "if(id % 10 = 0, 999999999, {0}) AS {0}"
    frame = data.selectExpr(*map(sql.format, SIGNAL), "label")
    with pytest.warns(UserWarning, match=r"'a', 'b'.*missingValues=\[999999999\]"):
        assert AutoSelector().fit(frame).selectedCols == SIGNAL
    assert AutoSelector(missingValues=[999999999]).fit(frame).selectedCols == SIGNAL


def test_oversampled_rows_with_new_ids_are_no_evidence(spark, on_both_paths):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(400, 5)), columns=["signal", *"wxyz"])
    table["label"] = table.signal + rng.normal(size=400) > 0
    table = pd.concat([table] * 4).assign(id=range(1600), key=[f"k{i}" for i in range(1600)])
    model = AutoSelector().fit(to_spark(spark, table))
    assert model.selectedCols == ["signal"]
    assert model.scores["candidates"] < roc_auc_score(table.label, table.signal) + 0.01


def test_keep_cols_overrides_the_screening(raw_data):
    frame = raw_data.select("id", "signup", "a", "a_scaled", "b", "label")
    model = AutoSelector(keepCols=["id", "signup", "a_scaled"], outputCol="out").fit(frame)
    assert model.selectedCols == ["id", "signup", "a_scaled", "b"]
    assert get_slot_names(model.transform(frame), "out")[-2:] == ["a_scaled", "b"]


def test_exclude_cols_narrows_input_cols(data):
    frame = data.selectExpr("a AS x", "y AS X", "b", "label")
    selector = AutoSelector(inputCols=["x", "X", "gone", "B"], excludeCols=["X", "absent"])
    model = selector.setAllowMissingColumns(True).fit(frame)
    assert [model.getInputCols()[i] for i in model.selectedFeatures] == ["x", "B"]
    assert model.transform(frame).columns == frame.columns


@pytest.mark.connect
@pytest.mark.parametrize("holdout_fraction", [None, pytest.param(0.2, marks=pytest.mark.slow)])
def test_infers_candidates_with_any_legal_name(data, holdout_fraction):
    names = ["*", "${env:HOME}", "it's `a.b`", "", "c0", "the label", "held_out"]
    frame = data.selectExpr("a", "noise", "b", "1", "id", "label", "1 + id % 2").toDF(*names)
    selector = AutoSelector(labelCol="the label", weightCol="held_out")
    model = selector.setHoldoutFraction(holdout_fraction).fit(frame)
    assert model.transform(frame).columns == ["*", "it's `a.b`", "c0", "the label", "held_out"]


def test_rescales_extreme_columns(data):
    frame = data.selectExpr("a * 1e200 AS a", "noise", "bigint(b * 50) + (1L << 60) AS b", "label")
    assert AutoSelector(holdoutFraction=0.2).fit(frame).selectedCols == SIGNAL


@pytest.mark.filterwarnings("ignore:AutoSelector selected none", "ignore:Likely leak")
@pytest.mark.parametrize("row_count", [3, 6, 20])
def test_a_tiny_table_gives_a_model(spark, row_count):
    table = create_table(row_count)[[*CANDIDATES, "y"]]
    model = AutoSelector(labelCol="y").fit(to_spark(spark, table))
    assert model.report().feature.tolist() == CANDIDATES
    assert np.isfinite(model.scores["selected"])


def test_named_candidates_that_are_all_unusable_give_an_empty_model(data, tmp_path):
    with pytest.warns(UserWarning, match="selected none"):
        AutoSelector(inputCols=["id"]).fit(data).save(str(tmp_path / "model"))
    model = AutoSelectorModel.load(str(tmp_path / "model"))
    assert np.isnan(model.scores["selected"])
    assert model.plot().axes


@pytest.mark.slow
@pytest.mark.parametrize("width", [40, 12_000])
def test_selects_the_slots_of_a_sparse_vector(spark, width):
    rows = [
        (Vectors.sparse(width, {3: row.a, 17: row.noise, width - 1: row.b}), str(row.label > 0))
        for row in create_table().itertuples()
    ]
    frame = spark.createDataFrame(rows, ["features", "label"])
    model = AutoSelector(holdoutFraction=0.2).fit(frame)
    assert model.selectedFeatures == [3, width - 1]
    assert model.transform(frame).head().features.size == 2


@pytest.mark.slow
def test_the_driver_and_the_executors_give_equal_models(spark, raw_data, request):
    frame = raw_data.drop("amount", "wx_future").withColumn("plan", F.expr("concat('p', id % 3)"))
    selector = AutoSelector(holdoutFraction=0.2)
    expected = selector.fit(frame)
    request.getfixturevalue("on_executors")
    actual = selector.fit(frame.repartition(3))
    pd.testing.assert_frame_equal(actual.report(), expected.report())
    assert actual.scores == pytest.approx(expected.scores)


@pytest.mark.classic
@pytest.mark.parametrize("holdout_fraction", [None, pytest.param(0.2, marks=pytest.mark.slow)])
def test_reads_the_input_once(spark, data, holdout_fraction, on_both_paths):
    read_count = spark.sparkContext.accumulator(0)

    def count_rows(batches):
        for batch in batches:
            read_count.add(batch.num_rows)
            yield batch

    frame = data.selectExpr(*CANDIDATES, "id", "if(label = 1, 'yes', 'no') AS label")
    selector = AutoSelector(holdoutFraction=holdout_fraction, outputCol="features")
    assert selector.fit(frame.mapInArrow(count_rows, frame.schema)).selectedCols == SIGNAL
    assert read_count.value == 600


def test_runs_inside_a_stability_selector(data):
    frame = data.withColumn("label", F.expr("if(y > 0, 'yes', 'no')"))
    inner_selector = AutoSelector(excludeCols=["y*"], featureGroups={"main": [CANDIDATES[0], "y"]})
    selector = StabilitySelector(
        inputCols=[*CANDIDATES, "y"], selector=inner_selector, numSamples=2
    )
    assert selector.fit(frame).report().frequency.tolist() == [1, 0, 1]
    assert selector.getSelector().getExcludeCols() == ["y*"]
    with pytest.raises(ValueError, match="does not support holdoutFraction"):
        selector.setInputCols(CANDIDATES).setSelector(AutoSelector(holdoutFraction=0.2)).fit(frame)


@pytest.mark.slow
def test_a_cross_validator_tunes_it(data):
    selector = AutoSelector(outputCol="features")
    tuner = CrossValidator(
        estimator=Pipeline(stages=[selector, LogisticRegression(maxIter=3)]),
        estimatorParamMaps=ParamGridBuilder().addGrid(selector.numFeatures, [1, 2]).build(),
        evaluator=BinaryClassificationEvaluator(),
        numFolds=2,
    )
    assert tuner.fit(data.drop("y")).bestModel.stages[0].selectedCols == SIGNAL
