"""The report's importances, against scikit-learn's refits and permutation importance."""

import numpy as np
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.feature import StandardScaler
from pyspark.ml.regression import DecisionTreeRegressor, LinearRegression
from scipy import stats
from sklearn import inspection, linear_model, model_selection, tree

from sparkfs import AutoSelector, SequentialFeatureSelectorModel
from tests.sequential.test_selector import create_normal_table, create_regression_selector
from tests.tables import to_spark

NAMES, SCORING = list("abcd"), "neg_root_mean_squared_error"


@pytest.fixture(scope="module")
def table():
    table = create_normal_table(3000, [*NAMES, "y"])
    table[NAMES] = 1.0 * (table[NAMES] > 0)
    return table.assign(fold=table.index % 3).eval("y = y + 4 * a + 2 * b + 0.5 * c")


def fit_recursive(spark, table, **params):
    selector = create_regression_selector(NAMES, direction="recursive", foldCol="fold", **params)
    return selector.setNumFeatures(2).fit(to_spark(spark, table))


def compute_permutation_importances(estimator, table):
    x, y = table[["a", "b"]], table.y
    result = inspection.permutation_importance(
        estimator.fit(x, y), x, y, scoring=SCORING, random_state=0
    )
    return result.importances_mean


@pytest.mark.parametrize("engine", ["auto", pytest.param("spark", marks=pytest.mark.slow)])
def test_a_linear_model_reports_the_refit_loss_of_the_last_ranking(spark, table, engine, tmp_path):
    def score_folds(names):
        folds = model_selection.PredefinedSplit(table.fold)
        return model_selection.cross_val_score(
            linear_model.LinearRegression(), table[names], table.y, cv=folds, scoring=SCORING
        )

    fit_recursive(spark, table, engine=engine).save(str(tmp_path / "model"))
    report = SequentialFeatureSelectorModel.load(str(tmp_path / "model")).report()
    losses = [
        score_folds(list(subset)) - score_folds(list(subset.replace(name, "")))
        for name, subset in zip(NAMES, ["ab", "ab", "abc", "abcd"], strict=True)
    ]
    np.testing.assert_allclose(report.importance, np.mean(losses, axis=1), rtol=1e-5)
    np.testing.assert_allclose(report.importanceError, stats.sem(losses, axis=1), rtol=1e-5)


def test_a_tree_reports_permutation_importance(spark, table):
    expected = compute_permutation_importances(tree.DecisionTreeRegressor(), table)
    model = fit_recursive(spark, table, estimator=DecisionTreeRegressor(labelCol="y"))
    np.testing.assert_allclose(model.report().importance[:2], expected, rtol=0.1)


@pytest.mark.slow
def test_a_ranking_in_other_units_is_replaced_by_shuffling_the_selection(spark, table):
    stages = [StandardScaler(inputCol="features", outputCol="x")]
    stages.append(LinearRegression(featuresCol="x", labelCol="y"))
    report = fit_recursive(spark, table, estimator=Pipeline(stages=stages)).report()
    expected = compute_permutation_importances(linear_model.LinearRegression(), table)
    np.testing.assert_allclose(report.importance, [*expected, np.nan, np.nan], rtol=0.1)


def test_auto_selector_reports_importances_except_for_screened_columns(spark, table):
    table = table.assign(y=table.y - 0.5 * table.c, d=1.0)
    report = AutoSelector(labelCol="y", inputCols=NAMES).fit(to_spark(spark, table)).report()
    expected = compute_permutation_importances(tree.DecisionTreeRegressor(), table)
    np.testing.assert_allclose(report.importance, [*expected, 0, np.nan], rtol=0.1, atol=0.01)
    assert report.importanceError[:2].between(0, 0.1, inclusive="neither").all()
