"""SequentialFeatureSelector's searches and folds, against a textbook, scikit-learn and mlxtend."""

import logging

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.evaluation import (
    BinaryClassificationEvaluator,
    MulticlassClassificationEvaluator,
    RegressionEvaluator,
)
from pyspark.ml.regression import (
    GBTRegressor,
    GeneralizedLinearRegression,
    LinearRegression,
    RandomForestRegressor,
)
from sklearn import feature_selection, linear_model, model_selection

from sparkfs import SequentialFeatureSelector, SequentialFeatureSelectorModel
from tests import datasets
from tests.tables import CANDIDATES, assemble_vector, create_signal_table, get_slot_names, to_spark

# An Introduction to Statistical Learning, chapter 6.
HITTERS_FORWARD = (
    "CRBI Hits PutOuts Division AtBat Walks CWalks CRuns CAtBat Assists League Runs Errors HmRun "
    "CHits RBI NewLeague Years CHmRun"
)
HITTERS_BACKWARD = (
    "CHmRun Years NewLeague RBI CHits HmRun Errors Runs League Assists CAtBat CRBI CWalks "
    "Division Walks AtBat PutOuts Hits"
)


def create_regression_selector(columns=CANDIDATES, label="y", **params):
    defaults = {
        "estimator": LinearRegression(labelCol=label),
        "evaluator": RegressionEvaluator(labelCol=label),
    }
    return SequentialFeatureSelector(inputCols=columns, **defaults | params)


def create_classification_selector(columns=CANDIDATES, **params):
    defaults = {"estimator": LogisticRegression(), "evaluator": BinaryClassificationEvaluator()}
    return SequentialFeatureSelector(inputCols=columns, **defaults | params)


def create_normal_table(row_count, names, seed=0):
    return pd.DataFrame(
        np.random.default_rng(seed).normal(size=(row_count, len(names))), columns=names
    )


def test_hitters_orders_match_the_book(spark):
    table = datasets.load_rdataset("ISLR/Hitters")
    frame, columns = to_spark(spark, table), list(table.columns.drop("Salary"))
    forward = create_regression_selector(columns, "Salary", numFolds=1, numFeatures=19).fit(frame)
    assert " ".join(forward.history.feature) == HITTERS_FORWARD
    backward = create_regression_selector(
        columns, "Salary", numFolds=1, numFeatures=1, direction="backward"
    )
    assert " ".join(backward.fit(frame).history.feature) == HITTERS_BACKWARD


@pytest.mark.parametrize(
    ("name", "label", "direction", "size"),
    [
        ("openintro/bdims", "wgt", "forward", 6),
        ("modeldata/concrete", "compressive_strength", "backward", 5),
        ("ISLR/Hitters", "Salary", "forward", 7),
        ("modeldata/wa_churn", "partner", "forward", 4),
    ],
)
def test_same_subsets_and_scores_as_scikit_learn_and_mlxtend(
    spark, monkeypatch, name, label, direction, size
):
    from mlxtend.feature_selection import SequentialFeatureSelector as Mlxtend

    # mlxtend 0.25 compares versions as strings, so it treats scikit-learn 1.10 as older than 1.4.
    monkeypatch.setattr("mlxtend.feature_selection.utilities.sklearn_version", "1.9", raising=False)

    table = (
        datasets.load_rdataset(name)
        .select_dtypes("number")
        .dropna()
        .rename(columns={label: "label"})
    )
    x, fold = table.drop(columns="label"), np.arange(len(table)) % 3
    if table.label.nunique() == 2:
        selector, scoring, sign = create_classification_selector(list(x)), "roc_auc", 1
        model = linear_model.LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-8)
    else:
        selector, scoring, sign = (
            create_regression_selector(list(x), "label"),
            "neg_root_mean_squared_error",
            -1,
        )
        model = linear_model.LinearRegression()
    selector.setParams(foldCol="fold", numFeatures=size, direction=direction)
    fitted = selector.fit(to_spark(spark, table.assign(fold=fold)))

    common_params = {"cv": list(model_selection.PredefinedSplit(fold).split()), "scoring": scoring}
    sklearn = feature_selection.SequentialFeatureSelector(
        model, n_features_to_select=size, direction=direction, **common_params
    )
    assert fitted.selectedCols == list(x.columns[sklearn.fit(x, table.label).get_support()])
    mlxtend = Mlxtend(model, k_features=size, forward=direction == "forward", **common_params)
    best = mlxtend.fit(x, table.label).subsets_[size]
    assert set(fitted.selectedCols) == set(best["feature_names"])
    np.testing.assert_allclose(
        fitted.history.foldScores.iloc[-1], sign * best["cv_scores"], atol=1e-5
    )


@pytest.mark.parametrize("direction", ["forward", "backward", "ranked"])
def test_every_relevant_column_is_selected(spark, direction):
    table = create_normal_table(300, list("abc")).eval("y = a + b + c")
    selector = create_regression_selector(list("abc"), direction=direction, minImprovement=0.01)
    assert selector.fit(to_spark(spark, table)).selectedCols == list("abc")


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_the_default_size_selects_the_signal_and_drops_the_noise(spark, direction):
    model = create_regression_selector(["noise1", "b", "a", "noise2"], direction=direction).fit(
        to_spark(spark, create_signal_table())
    )
    assert model.selectedCols == ["b", "a"]
    report = model.report()
    assert report.reason.str.contains("rmse").all()
    assert report.sort_values("rank").feature.tolist()[:2] == ["a", "b"]
    assert report.rowsScored.tolist() == [400] * 4


def test_history_has_fold_scores_also_after_a_load(spark, tmp_path):
    table = create_normal_table(200, ["noise", "b", "a"]).eval("y = 3 * a + b")
    create_regression_selector(["noise", "b", "a"]).fit(to_spark(spark, table)).save(
        str(tmp_path / "m")
    )
    model = SequentialFeatureSelectorModel.load(str(tmp_path / "m"))
    accepted_steps = model.history.head(model.selectedStep)
    assert accepted_steps.feature.tolist() == ["a", "b"]
    assert accepted_steps.score.tolist() == [
        np.mean(scores) for scores in accepted_steps.foldScores
    ]
    assert accepted_steps.foldScores[1] == [0, 0, 0]


def test_the_best_noise_column_is_not_selected_despite_its_auc(spark):
    names = [f"x{i}" for i in range(20)]
    table = create_normal_table(300, names).assign(label=np.arange(300) % 2.0)
    with pytest.warns(UserWarning, match="selected none"):
        model = create_classification_selector(names).fit(to_spark(spark, table))
    assert model.history.score[0] > 0.55


@pytest.mark.slow
def test_a_forest_keeps_columns_that_lower_its_error_a_little_each(spark):
    names = [f"x{i}" for i in range(8)]
    table = create_normal_table(400, [*names, "e"]).eval("y = 0.3 * (x0 + x1 + x2) + e")
    selector = create_regression_selector(names, estimator=RandomForestRegressor(labelCol="y"))
    selected = selector.fit(to_spark(spark, table)).selectedCols
    # Any fourth column helps, since a split then tries two columns and not one.
    assert selected[:3] == names[:3]
    assert len(selected) <= 4


def test_pure_noise_selects_nothing(spark):
    frame = to_spark(spark, create_signal_table())
    with pytest.warns(UserWarning, match="selected none"):
        assert create_regression_selector(["noise1", "noise2"]).fit(frame).selectedCols == []


@pytest.mark.parametrize(
    "create_selector", [create_regression_selector, create_classification_selector]
)
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_the_first_of_two_identical_columns_is_selected(spark, create_selector, direction):
    frame = to_spark(spark, create_signal_table().eval("twin = a"))
    for columns in (["a", "twin", "noise1"], ["twin", "noise1", "a"]):
        model = create_selector(columns, numFeatures=1, direction=direction).fit(frame)
        assert model.selectedCols == columns[:1]


def test_ranked_tries_each_once_in_rank_order(spark):
    frame = to_spark(spark, create_signal_table())
    selector = create_regression_selector(direction="ranked", numFolds=1, minImprovement=0.1)
    assert selector.fit(frame).history.feature.tolist() == ["a", "b"]
    worst_first = selector.setDescending(False).fit(frame).history.feature.tolist()
    assert worst_first[0].startswith("noise")
    assert worst_first[1:] == ["b", "copy", "a"]


def test_floating_removes_a_surrogate_but_never_a_required_column(spark):
    table = create_normal_table(600, list("bcdef")).eval("y = b + c + d").eval("a = y + 0.8 * e")
    selector = create_regression_selector(
        list("abcdf"), numFeatures=5, keepCols=["f"], floating=True
    )
    history = selector.fit(to_spark(spark, table)).history
    assert history.feature[0] == "a"
    assert history.query("action == 'remove'").feature.tolist() == ["a"]


def test_a_string_or_vector_column_is_one_candidate(spark):
    table = create_signal_table()
    table["kind"] = np.array(["x", "y", "z"])[table.id % 3]
    table.loc[0, "kind"] = "once"
    table["y"] += 20.0 * (table.kind == "y")
    frame = assemble_vector(to_spark(spark, table), ["a", "b"], "pair")
    model = create_regression_selector(["noise1", "kind", "pair"], outputCol="out").fit(frame)
    assert model.selectedCols == ["kind", "pair"]
    assert get_slot_names(model.transform(frame), "out")[-3:] == ["kind___missing", "a", "b"]


def test_tied_candidates_cause_a_warning(spark):
    table = create_signal_table().assign(label=lambda t: 1.0 * (t.id % 40 == 0))
    selector = create_classification_selector(
        evaluator=MulticlassClassificationEvaluator(), numFeatures=1
    )
    with pytest.warns(UserWarning, match="tie on f1.*areaUnderPR"):
        assert selector.fit(to_spark(spark, table)).selectedCols == ["a"]


def test_skip_drops_incomplete_rows_for_all_subsets_and_warns(spark):
    table = create_signal_table()
    table.loc[:99, "noise1"] = np.nan
    with pytest.raises(ValueError, match="missing values.*'noise1'.*handleInvalid"):
        create_regression_selector().fit(to_spark(spark, table))
    with pytest.warns(UserWarning, match="excludes 100 of 400 rows"):
        skipped = create_regression_selector(handleInvalid="skip").fit(to_spark(spark, table))
    pd.testing.assert_frame_equal(
        skipped.history, create_regression_selector().fit(to_spark(spark, table.dropna())).history
    )


def test_unlabelled_rows_are_counted_in_the_log(spark, caplog):
    table = create_signal_table()
    table.loc[:6, "y"] = np.nan
    with caplog.at_level(logging.INFO, "sparkfs"):
        create_regression_selector().fit(to_spark(spark, table))
    assert "7 of 400 rows" in caplog.text


def test_three_positives_are_enough_for_three_folds(spark):
    table = create_normal_table(2000, ["a"]).assign(label=lambda t: 1.0 * (t.index < 3))
    frame = to_spark(spark, table)
    assert not np.isnan(
        create_classification_selector(["a"], numFeatures=1).fit(frame).history.score[0]
    )
    with pytest.raises(ValueError, match="only one class.*rarest has 3 rows.*lower numFolds"):
        create_classification_selector(["a"], numFolds=4).fit(frame)


def test_time_folds_train_on_the_past(spark):
    table = create_signal_table(240).sample(frac=1, random_state=0)
    table["day"] = (pd.Timestamp("2024-01-01") + pd.to_timedelta(table.id // 20, "D")).dt.date
    model = create_regression_selector(["a"], timeCol="day", numFeatures=1).fit(
        to_spark(spark, table)
    )
    table = table.sort_values("id")
    splits = model_selection.TimeSeriesSplit(3)
    expected = model_selection.cross_val_score(
        linear_model.LinearRegression(),
        table[["a"]],
        table.y,
        cv=splits,
        scoring="neg_root_mean_squared_error",
    )
    np.testing.assert_allclose(model.history.foldScores[0], -expected)


def test_a_validation_indicator_gives_one_fixed_holdout(spark):
    table = create_signal_table().assign(held=lambda t: t.id >= 300)
    frame = to_spark(spark, table)
    model = create_regression_selector(["noise1", "b", "a"], validationIndicatorCol="held").fit(
        frame
    )
    assert model.selectedCols == ["b", "a"]
    train, validation = table[~table.held], table[table.held]
    errors = (
        linear_model.LinearRegression().fit(train[["a"]], train.y).predict(validation[["a"]])
        - validation.y
    )
    np.testing.assert_allclose(model.history.foldScores[0], [np.sqrt(np.mean(errors**2))])
    early_stopping_gbt = GBTRegressor(labelCol="y", validationIndicatorCol="held")
    with pytest.raises(ValueError, match="estimator reads 'held' too"):
        create_regression_selector(estimator=early_stopping_gbt, validationIndicatorCol="held").fit(
            frame
        )


def test_group_folds_prevent_leakage_through_an_identifier(spark):
    table = create_normal_table(12, ["y"]).rename_axis("customer").reset_index()
    table = pd.concat([table] * 5).assign(name=lambda t: "c" + t.customer.astype(str))
    table["y"] += 0.01 * np.arange(60) / 60
    frame = to_spark(spark, table)
    ungrouped_rmse, grouped_rmse = (
        create_regression_selector(["name"], numFeatures=1, groupCol=group)
        .fit(frame)
        .history.score[0]
        for group in (None, "customer")
    )
    assert grouped_rmse > 0.8 * table.y.std() > 2 * ungrouped_rmse


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({"foldCol": "seven"}, ValueError, "holds 7.*from 0 to 2"),
        ({"foldCol": "seven", "groupCol": "id"}, ValueError, "only one"),
        ({"foldCol": "a"}, ValueError, "fold column 'a' is among the candidates"),
        ({"timeCol": "seven"}, ValueError, "2 distinct times"),
        ({"groupCol": "seven"}, ValueError, "a fold has no rows"),
        ({"numFeatures": 9}, ValueError, "from 1 to 5"),
        ({"estimator": None}, ValueError, "estimator is not set"),
        ({"direction": "ranked", "floating": True}, ValueError, "floating"),
        ({"direction": "recursive", "floating": True}, ValueError, "floating.*not 'recursive'"),
        ({"dropFraction": 1}, ValueError, "strictly between 0 and 1"),
        ({"validationIndicatorCol": "seven"}, TypeError, "must be boolean"),
        ({"validationIndicatorCol": "never"}, ValueError, "is False in every row"),
        ({"validationIndicatorCol": "never", "timeCol": "id"}, ValueError, "only one"),
    ],
)
def test_invalid_params_raise_descriptive_errors(spark, params, error, message):
    frame = to_spark(
        spark, create_signal_table().assign(seven=lambda t: 7 * (t.id % 2), never=False)
    )
    with pytest.raises(error, match=message):
        create_regression_selector(**params).fit(frame)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"count": 1e70 * np.arange(400)}, "label 'count' is too large.*other units"),
        ({"exposure": [np.nan, 1.0] * 200}, "offset column 'exposure' is missing.*200 rows"),
    ],
)
def test_a_glm_rejects_an_oversized_label_or_a_missing_offset(spark, change, message):
    table = create_signal_table().assign(count=np.arange(400) % 5, exposure=0.0).assign(**change)
    glm = GeneralizedLinearRegression(family="poisson", labelCol="count", offsetCol="exposure")
    with pytest.raises(ValueError, match=message):
        create_regression_selector(label="count", estimator=glm).fit(to_spark(spark, table))


def test_estimator_and_evaluator_must_agree_on_the_label(spark):
    with pytest.raises(ValueError, match="agree on the label.*'y', 'label'"):
        create_regression_selector(evaluator=RegressionEvaluator()).fit(
            to_spark(spark, create_signal_table())
        )


@pytest.mark.parametrize(
    ("label", "reported_values"), [("2 * label - 1", "-1.0, 1.0"), ("2e7 * label", "0.0, 2")]
)
def test_a_classifier_needs_class_indices(spark, label, reported_values):
    frame = to_spark(spark, create_signal_table().eval(f"label = {label}"))
    with pytest.raises(ValueError, match=f"{reported_values}.*StringIndexer"):
        create_classification_selector().fit(frame)


@pytest.mark.slow
@pytest.mark.parametrize(
    "create_selector", [create_regression_selector, create_classification_selector]
)
def test_executors_give_the_drivers_history(spark, request, create_selector):
    table = create_signal_table()
    table["kind"] = np.where(table.noise1 + table.a > 0, "up", None)
    table = pd.concat([table, table.head(30), table.head(5)])
    selector = create_selector(["kind", "a", "b"], numFeatures=2)
    expected = selector.fit(to_spark(spark, table)).history
    request.getfixturevalue("on_executors")
    actual = selector.fit(to_spark(spark, table, 3)).history
    assert actual.feature.tolist() == expected.feature.tolist()
    np.testing.assert_allclose(actual.foldScores.tolist(), expected.foldScores.tolist(), rtol=1e-9)
