"""The MLlib scorer's outputs for racing and recursive elimination, against scikit-learn."""

import re
import threading

import numpy as np
import pytest
from pyspark.ml import Estimator, Pipeline
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.evaluation import (
    BinaryClassificationEvaluator,
    MulticlassClassificationEvaluator,
    RegressionEvaluator,
)
from pyspark.ml.feature import StandardScaler
from pyspark.ml.param import Param, Params
from pyspark.ml.param.shared import HasFeaturesCol, HasLabelCol
from pyspark.ml.regression import DecisionTreeRegressor, LinearRegression
from sklearn import linear_model, metrics

from sparkfs._data.batch import Batch
from sparkfs._validation.fit_scorer import Fit
from sparkfs._validation.folds import Folds
from sparkfs._validation.scorer import Moves
from sparkfs.sequential.scorers import predictions
from sparkfs.sequential.scorers.factory import MLlibFactory
from tests.sequential.test_selector import create_regression_selector
from tests.tables import create_signal_table, get_slot_names, to_spark

COLUMNS = ["a", "b", "noise1"]
ALL_CANDIDATES = frozenset(range(3))


class CustomEvaluator(RegressionEvaluator):
    """A subclass, which the scorer must call because no built-in metric may replace it."""


def create_scorer_and_rows(context, table, estimator, evaluator, columns=COLUMNS):
    """Return a holdout's scorer, training rows, validation rows and their jackknife groups."""
    selector = create_regression_selector(columns, estimator=estimator, evaluator=evaluator)
    frame = to_spark(context.spark, table.assign(held=table.id % 2 == 0))
    selector.setValidationIndicatorCol("held")
    input_table = selector._open_table(
        context, selector._create_input_spec(frame, [frame.schema[c] for c in columns])
    )
    folds = Folds.from_validation_column().use_row_jackknife()
    config = selector._create_search_config(len(columns), [], None)
    estimator_spec = selector._get_estimator_spec()
    assembler = selector._create_assembler(input_table)
    factory = MLlibFactory("spark", input_table, estimator_spec, folds, assembler, config)
    rows = Batch.concatenate([batch for _, batch in input_table.batches.collect()])
    train, validation = (rows.select_rows(folds.assign_parts(rows) == part) for part in (0, 1))
    return factory.create_scorer(), train, validation, folds.assign_jackknife_groups(validation)


def create_mse_evaluator(evaluator_class=RegressionEvaluator, **params):
    return evaluator_class(labelCol="y", metricName="mse", **params)


@pytest.mark.parametrize(
    "evaluator_class", [RegressionEvaluator, pytest.param(CustomEvaluator, marks=pytest.mark.slow)]
)
def test_leave_one_group_out_scores_match_scikit_learn(fit_context, evaluator_class):
    evaluator = create_mse_evaluator(evaluator_class, weightCol="w")
    table = create_signal_table().assign(w=lambda t: 1.0 + t.id % 3)
    scorer, train, validation, groups = create_scorer_and_rows(
        fit_context, table, LinearRegression(labelCol="y"), evaluator
    )
    fitted = linear_model.LinearRegression().fit(train.values[:, :2], train.label)
    losses = (fitted.predict(validation.values[:, :2]) - validation.label) ** 2

    def compute_mean_loss(rows):
        return np.average(losses[rows], weights=validation.roles["score_weight"][rows])

    expected = [compute_mean_loss(groups != group_id) for group_id in range(-1, 24)]
    subset = frozenset([0, 1])
    np.testing.assert_allclose(scorer.score_fits([Fit(subset, 0)], has_jackknife=True), [expected])
    np.testing.assert_allclose(scorer.score_jackknife(subset), [expected[1:]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("create_evaluator", "reference"),
    [
        (BinaryClassificationEvaluator, metrics.roc_auc_score),
        (lambda: MulticlassClassificationEvaluator(metricName="logLoss"), metrics.log_loss),
        (
            lambda: MulticlassClassificationEvaluator(metricName="accuracy"),
            lambda y, p: np.mean(y == (p > 0.5)),
        ),
    ],
)
def test_jackknife_classifier_scores_match_scikit_learn(fit_context, create_evaluator, reference):
    table = create_signal_table(2000)
    scorer, train, validation, groups = create_scorer_and_rows(
        fit_context, table, LogisticRegression(), create_evaluator()
    )
    fitted = linear_model.LogisticRegression(alpha=0, tol=1e-9)
    p = fitted.fit(train.values[:, :1], train.label).predict_proba(validation.values[:, :1])[:, 1]
    expected = [reference(validation.label[groups != b], p[groups != b]) for b in range(24)]
    actual = scorer.score_jackknife(frozenset([0]))
    np.testing.assert_allclose(actual, [expected], atol=1e-4)


@pytest.mark.parametrize(
    ("evaluator_class", "max_cell_count"),
    [
        (RegressionEvaluator, 1 << 28),
        pytest.param(RegressionEvaluator, 1, marks=pytest.mark.slow, id="on a sample"),
        pytest.param(CustomEvaluator, 1 << 28, marks=pytest.mark.slow),
    ],
)
def test_shuffling_adds_twice_the_variance_of_an_effect(
    fit_context, monkeypatch, evaluator_class, max_cell_count
):
    monkeypatch.setattr(predictions, "_MAX_VARIANT_VALUES", max_cell_count)
    table = create_signal_table(6000).assign(kind=lambda t: np.array(list("xyz"))[t.id % 3])
    table["y"] += 3.0 * (table.kind == "y")
    columns, estimator = ["a", "kind", "b", "noise1"], LinearRegression(labelCol="y", regParam=1e-9)
    scorer, *_ = create_scorer_and_rows(
        fit_context, table, estimator, create_mse_evaluator(evaluator_class), columns
    )
    base_score, *shuffled = scorer.score_shuffled(frozenset(range(4))).ravel()
    assert base_score == pytest.approx(scorer.score([Moves(frozenset(range(4)))])[0, 0])
    np.testing.assert_allclose(
        shuffled - base_score, 2 * np.array([9, 2, 4, 0]), rtol=0.12, atol=1e-3
    )


def test_the_empty_subset_of_a_pipeline_predicts_the_training_mean(fit_context):
    stages = [
        StandardScaler(inputCol="features", outputCol="scaled"),
        DecisionTreeRegressor(featuresCol="scaled", labelCol="y"),
    ]
    scorer, train, validation, _ = create_scorer_and_rows(
        fit_context, create_signal_table(), Pipeline(stages=stages), create_mse_evaluator()
    )
    expected = np.mean((validation.label - train.label.mean()) ** 2)
    assert scorer.score([Moves(frozenset())]).item() == pytest.approx(expected)


def test_model_importances_are_returned_only_by_models_that_have_them(fit_context):
    tree_scorer, *_ = create_scorer_and_rows(
        fit_context,
        create_signal_table(),
        DecisionTreeRegressor(labelCol="y"),
        create_mse_evaluator(),
    )
    scores, (a, b, noise) = tree_scorer.compute_model_importances(ALL_CANDIDATES)
    assert a > b > 10 * noise
    assert 0 < scores[0] < 0.3 * create_signal_table().y.var()
    linear_scorer, *_ = create_scorer_and_rows(
        fit_context, create_signal_table(), LinearRegression(labelCol="y"), create_mse_evaluator()
    )
    assert linear_scorer.compute_model_importances(ALL_CANDIDATES) is None


class LightGBMRegressor(Estimator, HasFeaturesCol, HasLabelCol):
    """A stub with the preconditions of SynapseML's estimator, whose jars are not installed."""

    slotNames = Param(Params._dummy(), "slotNames", "")
    referenceDataset = Param(Params._dummy(), "referenceDataset", "")
    fit_lock = threading.Lock()

    def _fit(self, dataset):
        names = [name.replace(" ", "_") for name in get_slot_names(dataset)]
        assert not re.search(r'[",:\[\]{}]', "".join(names))
        assert len(set(names)) == len(names)
        assert not self.isSet("referenceDataset")
        assert self.fit_lock.acquire(blocking=False), "Another fit is running."
        try:
            return LinearRegression(labelCol=self.getLabelCol(), regParam=0.01).fit(dataset)
        finally:
            self.fit_lock.release()


@pytest.mark.slow
def test_lightgbm_gets_safe_slot_names_a_clean_copy_and_one_fit_at_a_time(spark):
    cities = np.array(["Portland, OR", "Portland: OR", "Portland__OR"])
    table = create_signal_table().assign(city=lambda t: cities[np.digitize(t.a, [-0.5, 0.5])])
    lightgbm = LightGBMRegressor()._set(labelCol="y", referenceDataset=b"bins")
    selector = create_regression_selector(
        ["noise1", "city"],
        estimator=Pipeline(stages=[lightgbm]),
        categoricalEncoding="onehot",
        numFeatures=1,
        numFolds=2,
        parallelism=4,
    )
    assert selector.fit(to_spark(spark, table)).selectedCols == ["city"]
    assert lightgbm.isSet("referenceDataset")
