"""The scorer for xgboost.spark against its real fits, and against xgboost on plain arrays."""

import numpy as np
import pytest
from pyspark.ml.evaluation import BinaryClassificationEvaluator, RegressionEvaluator

from sparkfs._estimators.param_support import UnsupportedEstimatorError
from sparkfs._estimators.spec import EstimatorSpec
from sparkfs._estimators.tree_learners import create_tree_learner
from sparkfs._models.tree.base import ColumnSpec
from sparkfs.sequential.scorers.factory import find_engine
from tests.models.tree.array_model import ArrayModel
from tests.sequential.scorers.test_tree import (
    MIXED,
    assert_same_scores,
    compute_fold_scores,
    create_single_step_selector,
    create_tree_table,
)
from tests.sequential.test_selector import create_normal_table, create_regression_selector
from tests.tables import to_spark

xgboost = pytest.importorskip("xgboost")
Classifier = pytest.importorskip("xgboost.spark").SparkXGBClassifier
Regressor = pytest.importorskip("xgboost.spark").SparkXGBRegressor

# With a bin for each value, no result depends on the order in which xgboost sketches the rows.
SMALL = {"n_estimators": 4, "max_depth": 3, "max_bin": 4096}


@pytest.fixture(scope="module")
def frame(spark):
    table = create_tree_table(800)
    return to_spark(spark, table.assign(margin=table.b / 2), 1).localCheckpoint()


@pytest.mark.slow
@pytest.mark.classic
@pytest.mark.parametrize(
    ("estimator_class", "estimator_params", "metric", "params"),
    [
        (Classifier, {"base_margin_col": "margin"}, "logLoss", {"weightCol": "w"}),
        (
            Classifier,
            {"label_col": "grade", "missing": 0.0},
            "f1",
            {"categoricalEncoding": "dummy"},
        ),
        (Regressor, {"label_col": "count", "objective": "count:poisson", "eta": 0.5}, "mae", {}),
    ],
)
def test_scores_match_xgboost_spark(frame, estimator_class, estimator_params, metric, params):
    selector = create_single_step_selector(
        estimator_class(**SMALL, **estimator_params), metric, MIXED, handleInvalid="keep", **params
    )
    assert_same_scores(selector, frame, "xgboost", 1e-5)


def test_a_base_margin_reaches_the_fit(frame):
    def compute_auc(**estimator_params):
        selector = create_single_step_selector(
            Classifier(**SMALL, **estimator_params), "areaUnderROC", ["noise"]
        )
        return compute_fold_scores(selector, frame, "xgboost").mean()

    assert compute_auc() < 0.6 < compute_auc(base_margin_col="a")


def compute_upper_quartile_gradients(margins, matrix):
    """The gradient of the pinball loss, with a constant Hessian."""
    return np.where(matrix.get_label() > margins, -0.75, 0.25), np.ones(len(margins))


def test_a_custom_objective_is_used(frame, on_both_paths):
    estimator_params = SMALL | {"base_score": 1000.0}
    estimator = Regressor(label_col="y", obj=compute_upper_quartile_gradients, **estimator_params)
    selector = create_single_step_selector(estimator, "rmse", ["a"], numFolds=1)

    table = create_tree_table(800)
    matrix = xgboost.DMatrix(table[["a"]], table.y)
    booster = xgboost.train(
        {name: estimator_params[name] for name in ("max_depth", "max_bin", "base_score")},
        matrix,
        estimator_params["n_estimators"],
        obj=compute_upper_quartile_gradients,
    )
    expected = np.sqrt(np.mean((booster.predict(matrix) - table.y) ** 2))
    assert compute_fold_scores(selector, frame, "xgboost").item() == pytest.approx(expected, 1e-5)


@pytest.mark.slow
@pytest.mark.classic
def test_xgboost_spark_selects_nothing_for_a_noise_label(spark):
    table = create_normal_table(400, ["a", "b", "y"])
    selector = create_regression_selector(
        ["a", "b"], estimator=Regressor(label_col="y", n_estimators=20)
    )
    selector.setParams(engine="spark", validationIndicatorCol="held")
    with pytest.warns(UserWarning, match="selected none"):
        model = selector.fit(to_spark(spark, table.assign(held=table.index >= 200), 1))
    assert model.selectedCols == []


def test_sparse_indicators_fit_as_dense_ones_do(spark):
    table = create_tree_table(800)
    codes = table.many.astype("category").cat.codes.to_numpy()
    values, label = np.c_[table.holed, codes], table.label.to_numpy()
    columns = [ColumnSpec(), ColumnSpec(12, slot_id_by_code=np.arange(12) - 1)]
    model = ArrayModel.fit(create_tree_learner(Classifier(**SMALL), 2), columns, values, label)

    dense = np.c_[table.holed, np.eye(12)[codes, 1:]]
    reference = xgboost.XGBClassifier(**SMALL, importance_type="total_gain").fit(dense, label)
    margins = reference.predict(dense, output_margin=True)
    np.testing.assert_allclose(model.predict(values)[0], margins, atol=1e-5)
    column_importances = np.add.reduceat(reference.feature_importances_, [0, 1])
    np.testing.assert_allclose(model.compute_importances(), column_importances, atol=1e-5)


def test_the_estimator_spec_reads_xgboost_params(spark):
    estimator = Classifier(weight_col="w", base_margin_col="m", pred_contrib_col="parts")
    estimator_spec = EstimatorSpec(estimator, RegressionEvaluator())
    assert estimator_spec.is_classification
    assert not EstimatorSpec(Regressor(), RegressionEvaluator()).is_classification
    assert estimator_spec.list_input_columns(["label", "m", "parts", "w", "x"]) == [
        "label",
        "m",
        "w",
    ]
    with pytest.raises(ValueError, match="give these columns as inputCols"):
        EstimatorSpec(
            Classifier(features_col=["a", "b"]), RegressionEvaluator()
        ).list_input_columns(["a"])


@pytest.mark.parametrize(
    "params",
    [{"iteration_range": (0, 2)}, {"early_stopping_rounds": 5}, {"feature_types": ["c"]}],
)
def test_unsupported_params_have_no_fast_scorer(spark, params):
    with pytest.raises(UnsupportedEstimatorError, match=next(iter(params))):
        find_engine(EstimatorSpec(Classifier(**params), BinaryClassificationEvaluator()))
