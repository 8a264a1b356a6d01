"""featureGroups, in each selector that supports it."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.evaluation import MulticlassClassificationEvaluator, RegressionEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import Matrices
from pyspark.ml.regression import DecisionTreeRegressor, LinearRegression
from sklearn.linear_model import LinearRegression as ReferenceRegression
from sklearn.linear_model import LogisticRegression as ReferenceClassifier
from sklearn.metrics import log_loss, root_mean_squared_error

from sparkfs import (
    AutoSelector,
    BorutaSelector,
    SequentialFeatureSelector,
    StabilitySelector,
    writeReport,
)
from tests.tables import collect_vectors, get_slot_names, to_spark

pytestmark = pytest.mark.connect

NAMES = ["Sequential", "Boruta", "Auto", "Stability"]
GROUPS = {"web": ["web_*", "embedding"], "crm": ["crm_plan", "profile.age"], "ads": ["ads_*"]}
INPUT_NAMES = ["ads_a", "crm_plan", "web_a", "solo", "ads_b", "profile.age", "embedding", "noise"]
SELECTED_NAMES = ["crm_plan", "web_a", "solo", "profile.age", "embedding"]


@pytest.fixture(scope="module")
def table():
    rng, row_count = np.random.default_rng(0), 600
    names = ["ads_a", "web_a", "solo", "age", "e0", "e1", "noise"]
    table = pd.DataFrame(rng.normal(size=(row_count, len(names))), columns=names)
    table["crm_plan"] = rng.choice(["basic", "plus", "pro"], row_count)
    table["ads_b"] = rng.choice(["x", "y"], row_count)
    table["town"] = [f"t{i}" for i in rng.integers(70, size=row_count)]
    signal = 3 * (table.crm_plan == "pro") + 2 * table.e1 + table.solo
    table["label"] = signal + 0.3 * rng.normal(size=row_count)
    table["flag"] = 1.0 * (signal - 1 > 1.5 * rng.logistic(size=row_count))
    return table.assign(id=np.arange(row_count), fold=np.arange(row_count) % 3)


@pytest.fixture(scope="module")
def data(spark, table):
    frame = to_spark(spark, table)
    return frame.selectExpr("*", "struct(age) AS profile", "array(e0, e1) AS embedding")


def create_sequential(**params):
    defaults = {"estimator": LinearRegression(), "evaluator": RegressionEvaluator()}
    return SequentialFeatureSelector(**defaults | params)


def create_selector(name, featureGroups=GROUPS, **params):
    if name == "Stability":
        inner = create_sequential(featureGroups=featureGroups, numFeatures=3)
        return StabilitySelector(selector=inner, numSamples=2, **params)
    if name == "Boruta":
        return BorutaSelector(featureGroups=featureGroups, numTrees=16, **params)
    create = AutoSelector if name == "Auto" else create_sequential
    return create(featureGroups=featureGroups, **params)


@pytest.fixture(scope="module", params=NAMES)
def model(request, data):
    return create_selector(request.param, inputCols=INPUT_NAMES, outputCol="out").fit(data)


def test_groups_are_selected_whole_and_reported_by_column(model):
    assert (model.selectedGroups, model.droppedGroups) == (["web", "crm"], ["ads"])
    assert (model.selectedCols, model.selectedFeatures) == (SELECTED_NAMES, [1, 2, 3, 5, 6])
    report = model.report()
    assert report.feature.tolist() == INPUT_NAMES
    assert report.group.tolist() == ["ads", "crm", "web", "solo", "ads", "crm", "web", "noise"]
    assert (report.groupby("group")[["rank", "reason"]].nunique() == 1).all(axis=None)
    assert sorted(set(report["rank"])) == [1, 2, 3, 4, 5]
    if "feature" in model.history:
        assert {"web", "crm", "solo"} <= set(model.history.feature) <= set(report.group)
    else:
        assert model.history["size"].tolist() == [5, 3, 2, 1, 0]
    assert model.plot().axes


def test_transform_needs_no_dropped_group_and_keeps_the_input_order(model, data, table):
    out = model.transform(data.drop("ads_a", "ads_b", "noise", "label"))
    assert get_slot_names(out, "out")[5:8] == ["web_a", "solo", "profile.age"]
    expected = table[["web_a", "solo", "age", "e0", "e1"]]
    np.testing.assert_array_equal(collect_vectors(out, "out")[:, 5:], expected)


def test_a_model_is_saved_and_copied_with_its_groups(model, tmp_path):
    model.save(str(tmp_path / "model"))
    for other in (type(model).load(tmp_path / "model"), model.copy()):
        assert (other.selectedGroups, other.droppedGroups) == (["web", "crm"], ["ads"])
        pd.testing.assert_frame_equal(other.report(), model.report())
        stage = other.getSelector() if other.hasParam("selector") else other
        assert list(stage.getFeatureGroups().items()) == list(GROUPS.items())


@pytest.mark.parametrize("name", NAMES)
def test_bad_groups_are_refused_before_any_job(name, data):
    frame = data.where("raise_error(string(id)) IS NULL")
    for groups, params, message in [
        ({"g": ["ads_*"], "h": ["ADS_A"]}, {}, "'ads_a' in both 'g' and 'h'"),
        ({"g": ["ads_a"], "h": []}, {}, r"featureGroups\['h'\] is empty"),
        ({"g": ["zz_*"]}, {}, r"featureGroups.*'zz_\*', which matches no candidate"),
        ({"g": ["ads_c"]}, {}, "featureGroups.*'ads_c'.*Did you mean"),
        ({"g": ["solo"]}, {"inputCols": ["noise"]}, "'solo', which is not a candidate"),
        ({"Solo": ["noise"], "g": ["solo"]}, {}, "like the candidate 'solo'"),
        ({"g": ["solo"]}, {"keepCols": ["h"]}, "keepCols names 'h'"),
        ({"g": ["solo"]}, {"featuresCol": "features"}, "whole columns, not slots"),
    ]:
        with pytest.raises(ValueError, match=message):
            create_selector(name, groups, **params).fit(frame)
    for groups in (["solo"], {"g": "solo"}, {1: ["solo"]}):
        with pytest.raises(TypeError, match="featureGroups.* must be a"):
            create_selector(name, groups)


@pytest.mark.parametrize("required_name", ["ads", "ads_b"])
def test_members_are_the_default_candidates_and_keep_cols_keeps_a_group(data, required_name):
    selector = create_sequential(featureGroups=GROUPS, keepCols=[required_name], numFeatures=2)
    model = selector.fit(data)
    assert model.getInputCols() == ["web_a", "embedding", *GROUPS["crm"], "ads_a", "ads_b"]
    assert (model.selectedGroups, selector.getInputCols()) == (["web", "ads"], None)
    assert model.report().reasonCode.tolist()[-2:] == ["keepCols"] * 2


def test_members_that_an_earlier_stage_dropped_are_ignored(data):
    selector = create_selector("Boruta", allowMissingColumns=True)
    model = selector.fit(data.drop("ads_a", "ads_b", "profile"))
    assert (model.selectedCols, model.droppedGroups) == (
        ["web_a", "embedding", "crm_plan"],
        ["ads"],
    )


def compute_reference_score(table, columns, is_binary):
    x, scores = pd.get_dummies(table[columns], dtype=float), []
    for fold in range(3):
        is_test = table.fold == fold
        if is_binary:
            reference = ReferenceClassifier(alpha=0, tol=1e-10, max_iter=1000)
            reference.fit(x[~is_test], table.flag[~is_test])
            scores.append(log_loss(table.flag[is_test], reference.predict_proba(x[is_test])))
        else:
            reference = ReferenceRegression().fit(x[~is_test], table.label[~is_test])
            predictions = reference.predict(x[is_test])
            scores.append(root_mean_squared_error(table.label[is_test], predictions))
    return np.mean(scores)


@pytest.mark.parametrize("direction", ["forward", "backward", "ranked", "recursive"])
@pytest.mark.parametrize("engine", ["leastSquares", "logistic"])
def test_linear_scores_of_interleaved_mixed_groups_match_scikit_learn(
    data, table, engine, direction
):
    groups = {"g": ["crm_plan", "e1", "ads_b"], "h": ["noise", "solo"], "i": ["ads_a", "age"]}
    params = {}
    if is_binary := engine == "logistic":
        params["estimator"] = LogisticRegression(labelCol="flag")
        params["evaluator"] = MulticlassClassificationEvaluator(
            labelCol="flag", metricName="logLoss"
        )
    else:
        groups["h"].append("town")  # A string this wide is solved separately.
        params["estimator"] = LinearRegression(regParam=1e-9)
    names = sorted(name for members in groups.values() for name in members)
    model = create_sequential(
        inputCols=names,
        featureGroups=groups,
        direction=direction,
        numFeatures=2,
        foldCol="fold",
        **params,
    ).fit(data)
    assert (model.engineUsed, model.selectedGroups) == (engine, ["g", "h"])
    score = model.history.set_index("step").score[model.selectedStep]
    expected = compute_reference_score(table, model.selectedCols, is_binary)
    assert score == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("engine", ["auto", pytest.param("spark", marks=pytest.mark.slow)])
def test_a_group_is_shuffled_whole(spark, engine):
    """a and b are not adjacent, and the loss from shuffling both is known."""
    frame = spark.range(600, numPartitions=1).selectExpr(
        "double(rand(1) < 0.7) a",
        "randn(2) c",
        "double(rand(3) < 0.7) b",
        "randn(4) d",
        "id % 2 fold",
    )
    frame = frame.selectExpr("*", "3 * a + 3 * b + double(c > 0) AS label")
    selector = create_sequential(
        estimator=DecisionTreeRegressor(maxDepth=3),
        direction="recursive",
        numFeatures=2,
        foldCol="fold",
        numFolds=2,
        engine=engine,
    )
    model = (
        selector.copy().setParams(inputCols=[*"acbd"], featureGroups={"g": ["a", "b"]}).fit(frame)
    )
    assert model.engineUsed == {"auto": "decisionTree", "spark": "spark"}[engine]
    assert (model.selectedCols, model.report()["rank"].tolist()) == ([*"acb"], [1, 2, 1, 3])
    # Shuffling a and b raises the error from 0 to the deviation of 3 (a + b - a' - b').
    loss = float(model.report().reason[0].removesuffix(".").split()[-1])
    assert loss == pytest.approx(3 * np.sqrt(4 * 0.7 * 0.3), rel=0.1)


def test_racing_projects_whole_groups(spark, small_samples):
    names = [f"x{i}" for i in range(24)]
    frame = spark.range(6000).selectExpr(
        *(f"randn({7 * i + 1}) AS {n}" for i, n in enumerate(names))
    )
    frame = frame.selectExpr("*", "double(2 * x13 + x2 + randn(999) > 0) AS label")
    selector = create_sequential(
        inputCols=names,
        featureGroups={f"g{i}": names[i::12] for i in range(10)},
        estimator=LogisticRegression(),
        evaluator=MulticlassClassificationEvaluator(metricName="logLoss"),
        numFeatures=2,
    )
    model = selector.fit(frame)
    assert model.history.feature.tolist() == ["g1", "g2"]
    assert model.report().rowsScored.min() < 6000
    expected = selector.setRacing(False).fit(frame).history.score
    np.testing.assert_allclose(model.history.score, expected, rtol=1e-4)


@pytest.mark.slow
def test_positional_params_refer_to_the_slots_in_input_order(data):
    """Only the second slot, e1, may have a non-zero coefficient."""
    bounds = Matrices.dense(1, 3, [0, 9, 0])
    estimator = LogisticRegression(
        labelCol="flag",
        lowerBoundsOnCoefficients=Matrices.dense(1, 3, [0, 0, 0]),
        upperBoundsOnCoefficients=bounds,
        maxIter=5,
    )
    model = create_sequential(
        inputCols=["solo", "e1", "noise"],
        featureGroups={"g": ["solo", "noise"], "h": ["e1"]},
        estimator=estimator,
        evaluator=MulticlassClassificationEvaluator(labelCol="flag", metricName="logLoss"),
        numFeatures=1,
        numFolds=1,
    ).fit(data)
    assert model.selectedGroups == ["h"]


def test_auto_selector_screens_members_but_keeps_duplicates_across_groups(data):
    frame = data.selectExpr(
        *("label", "solo AS a_solo", "noise AS a_noise", "solo AS b_solo", "e1 AS b_e1"),
        *("-e1 AS b_copy", "id AS b_id", "0 AS b_zero", "crm_plan", "array(age, ads_a) AS pair"),
        "string(date_add(date'2020-01-01', int(id % 200))) AS b_day",
    )
    frame = VectorAssembler(inputCols=["a_solo"], outputCol="features").transform(frame)
    model = AutoSelector(featureGroups={"a": ["a_*"], "b": ["b_*"]}, keepCols=["b"]).fit(frame)
    assert (model.selectedCols, model.droppedGroups) == (["b_solo", "b_e1", "crm_plan"], ["a"])
    codes = model.report().set_index("feature").reasonCode
    expected_codes = ["keepCols", "redundant", "identifier", "constant", "date"]
    assert codes[["b_solo", "b_copy", "b_id", "b_zero", "b_day"]].tolist() == expected_codes
    assert model.history["size"][0] == 4
    assert {"b_id", "b_day"} <= set(model.transform(frame).columns)


def test_exclude_cols_also_excludes_the_members_of_a_group(data):
    groups = {"main": ["solo", "e1"], "ads": ["ads_*"]}
    selector = AutoSelector(featureGroups=groups, excludeCols=["e1", "ads_?"])
    model = selector.fit(data.select("solo", "e1", "ads_a", "ads_b", "label"))
    assert (model.selectedCols, model.selectedGroups) == (["solo"], ["main"])
    assert model.getFeatureGroups() == groups


def test_auto_selector_counts_the_members_in_keep_cols_as_one_group(data):
    selector = AutoSelector(featureGroups=GROUPS, numFeatures=1, keepCols=["ads_a", "ads_b"])
    selector.setInputCols(INPUT_NAMES).validate(data.schema)
    with pytest.raises(ValueError, match="numFeatures=1, but keepCols names 2"):
        selector.setKeepCols(["ads_a", "solo"]).validate(data.schema)


@pytest.mark.slow
def test_a_report_is_written_for_groups(data, tmp_path):
    model = create_selector("Boruta").fit(data)
    writeReport(model, tmp_path, data.where("id < 300"), data.where("id >= 300"))
    assert "profile.age" in (tmp_path / "report.html").read_text()
