"""The fast scorers against real MLlib fits, and the MLlib scorer itself."""

import logging
import threading
from contextlib import suppress

import numpy as np
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.classification import DecisionTreeClassifier, LogisticRegression
from pyspark.ml.evaluation import (
    BinaryClassificationEvaluator,
    MulticlassClassificationEvaluator,
    RegressionEvaluator,
)
from pyspark.ml.feature import Bucketizer, StandardScaler, StringIndexer
from pyspark.ml.linalg import Matrices, Vectors
from pyspark.ml.regression import (
    DecisionTreeRegressor,
    GeneralizedLinearRegression,
    LinearRegression,
)
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder, TrainValidationSplit

from sparkfs import DevianceEvaluator
from sparkfs._core.collection import DriverCollection, PartitionedCollection
from sparkfs._estimators.param_support import UnsupportedEstimatorError, get_param_values
from sparkfs._estimators.spec import EstimatorSpec
from sparkfs._models.linear.training import TrainingData
from sparkfs.sequential.scorers.factory import FACTORY_BY_ENGINE, find_engine
from tests.sequential.test_selector import (
    create_classification_selector,
    create_regression_selector,
)
from tests.tables import assemble_vector, create_signal_table, to_spark


@pytest.fixture(scope="module")
def frame(spark):
    table = create_signal_table(300)
    table["a"] = 40 * table.a + 25
    table["w"] = 1.0 + table.id % 5
    table["kind"] = np.select([table.b > 0.5, table.b < -0.5], ["high", "low"], None)
    table["holed"] = table.b.where(table.id % 7 > 0)
    table["constant"], table["twin"], table["leak"] = 2.5, table.a, 3 * table.label
    rng = np.random.default_rng(0)
    table["three"] = 1.0 * np.digitize(table.y + rng.normal(size=len(table)), [-1, 1])
    table["count"] = 1.0 * rng.poisson(np.exp(0.3 * table.b + 0.1 * table.w))
    table["amount"], table["exposure"] = rng.gamma(5, np.exp(0.2 * table.b)), table.w / 50
    table["answer"] = np.where(table.label == 1, "yes", "no")
    return to_spark(spark, table, 1).localCheckpoint()


def create_slow_case(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_engines_agree(selector, frame, engine, tolerance):
    fast = selector.fit(frame)
    mllib = selector.copy().setParams(engine="spark", racing=False).fit(frame)
    assert (fast.engineUsed, mllib.engineUsed) == (engine, "spark")
    assert fast.history.feature.tolist() == mllib.history.feature.tolist()
    scores = [model.history.foldScores.tolist() for model in (fast, mllib)]
    np.testing.assert_allclose(*scores, atol=tolerance)
    np.testing.assert_allclose(fast.report().score, mllib.report().score, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator_params", "evaluator_params", "params"),
    [
        ({}, {}, {"direction": "backward", "numFeatures": 1}),
        ({"regParam": 0.5}, {"metricName": "mae"}, {"weightCol": "w"}),
        ({"regParam": 2, "standardization": False, "weightCol": "w"}, {"metricName": "r2"}, {}),
        ({"regParam": 0.3, "fitIntercept": False}, {"metricName": "r2", "throughOrigin": True}, {}),
        ({"fitIntercept": False}, {"metricName": "mse", "weightCol": "w"}, {"timeCol": "id"}),
        ({"regParam": 0.1}, {}, {"inputCols": ["kind", "holed"], "handleInvalid": "impute"}),
        ({}, {}, {"inputCols": ["kind", "a"], "categoricalEncoding": "index", "groupCol": "w"}),
        (
            {},
            {},
            {"inputCols": ["kind", "a", "constant"], "direction": "backward", "numFeatures": 1},
        ),
    ],
)
def test_least_squares_matches_mllib(frame, estimator_params, evaluator_params, params):
    selector = create_regression_selector(["b", "a"], numFolds=2, numFeatures=2).setParams(
        estimator=LinearRegression(labelCol="y", **estimator_params),
        evaluator=RegressionEvaluator(labelCol="y", **evaluator_params),
        **params,
    )
    assert_engines_agree(selector, frame, "leastSquares", 3e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator_params", "metric", "params"),
    [
        ({}, "areaUnderROC", {"inputCols": ["kind", "a"]}),
        ({"regParam": 0.1}, "areaUnderPR", {"weightCol": "w"}),
        ({"regParam": 0.2, "standardization": False, "weightCol": "w"}, "logLoss", {}),
        (
            {"regParam": 0.05, "fitIntercept": False},
            "logLoss",
            {"direction": "backward", "numFeatures": 1},
        ),
        ({"threshold": 0.3}, "accuracy", {"numFeatures": 1}),
        ({}, "f1", {"weightCol": "w", "numFeatures": 1}),
        ({}, "areaUnderROC", {"inputCols": ["constant", "a", "leak"], "numFeatures": 1}),
    ],
)
def test_logistic_matches_mllib(frame, estimator_params, metric, params):
    is_binary = metric.startswith("area")
    evaluator_class = (
        BinaryClassificationEvaluator if is_binary else MulticlassClassificationEvaluator
    )
    selector = create_classification_selector(["b", "a"], numFolds=2, numFeatures=2).setParams(
        estimator=LogisticRegression(**estimator_params),
        evaluator=evaluator_class(metricName=metric),
        **params,
    )
    assert_engines_agree(selector, frame, "logistic", 1e-4)


def create_single_step_selector(estimator, evaluator, **params):
    """Return a selector that scores two subsets on two folds."""
    selector = create_regression_selector(
        ["kind", "a", "b"], keepCols=["kind", "a"], numFolds=2, numFeatures=3
    )
    return selector.setParams(estimator=estimator, evaluator=evaluator, **params)


@pytest.mark.parametrize(
    ("estimator_params", "params"),
    [
        ({"regParam": 0.2, "elasticNetParam": 0.5}, {"weightCol": "w"}),
        create_slow_case({"regParam": 0.3, "elasticNetParam": 1, "standardization": False}, {}),
        create_slow_case({"regParam": 0.1, "elasticNetParam": 1, "fitIntercept": False}, {}),
        create_slow_case({"regParam": 0.5}, {"categoricalEncoding": "dummy"}),
    ],
)
def test_the_lasso_matches_mllib(frame, estimator_params, params):
    estimator = LinearRegression(labelCol="y", tol=1e-10, **estimator_params)
    selector = create_single_step_selector(estimator, RegressionEvaluator(labelCol="y"), **params)
    assert_engines_agree(selector, frame, "leastSquares", 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("label", "estimator_params", "params"),
    [
        ("three", {"regParam": 0.05, "elasticNetParam": 0.3}, {"weightCol": "w"}),
        ("three", {}, {}),
        ("three", {"regParam": 0.1, "fitIntercept": False}, {"categoricalEncoding": "dummy"}),
        ("label", {"regParam": 0.1, "family": "multinomial"}, {}),
        ("label", {"regParam": 0.03, "elasticNetParam": 1}, {}),
        ("label", {"regParam": 0.03, "elasticNetParam": 0.5, "standardization": False}, {}),
    ],
)
def test_multinomial_and_elastic_net_match_mllib(frame, label, estimator_params, params):
    evaluator = MulticlassClassificationEvaluator(labelCol=label, metricName="logLoss")
    selector = create_single_step_selector(
        LogisticRegression(labelCol=label, **estimator_params), evaluator, **params
    )
    assert_engines_agree(selector, frame, "logistic", 1e-4)


@pytest.mark.slow
def test_a_class_that_only_the_metadata_has_makes_the_model_multinomial(frame):
    indexer = StringIndexer(inputCol="answer", outputCol="target", handleInvalid="keep")
    evaluator = MulticlassClassificationEvaluator(labelCol="target", metricName="logLoss")
    selector = create_single_step_selector(
        LogisticRegression(labelCol="target", regParam=0.2), evaluator
    )
    assert_engines_agree(selector, indexer.fit(frame).transform(frame), "logistic", 1e-3)


@pytest.mark.parametrize(
    ("label", "estimator_params"),
    [
        ("count", {"family": "poisson", "offsetCol": "exposure", "regParam": 0.3}),
        create_slow_case("count", {"family": "poisson", "link": "sqrt"}),
        create_slow_case(
            "count", {"family": "tweedie", "variancePower": 1.5, "linkPower": 0, "regParam": 1}
        ),
        create_slow_case("count", {"family": "tweedie", "variancePower": 1.2}),
        create_slow_case("amount", {"family": "gamma", "regParam": 0.5}),
        create_slow_case("amount", {"family": "gamma", "link": "log"}),
        create_slow_case("count", {"family": "poisson", "fitIntercept": False}),
        create_slow_case("amount", {"family": "gaussian", "link": "log", "regParam": 0.1}),
        create_slow_case(
            "amount", {"family": "gaussian", "offsetCol": "exposure", "regParam": 0.5}
        ),
        create_slow_case("label", {"family": "binomial", "regParam": 0.2}),
        create_slow_case(
            "label", {"family": "binomial", "link": "cloglog", "offsetCol": "exposure"}
        ),
    ],
)
def test_glms_match_mllib(frame, label, estimator_params):
    family = {
        name: estimator_params[name]
        for name in ("family", "variancePower")
        if name in estimator_params
    }
    selector = create_single_step_selector(
        GeneralizedLinearRegression(labelCol=label, **estimator_params),
        DevianceEvaluator(labelCol=label, **family),
        weightCol="w",
        categoricalEncoding="dummy",
    )
    is_plain = estimator_params["family"] == "gaussian" and "link" not in estimator_params
    assert_engines_agree(selector, frame, "leastSquares" if is_plain else "glm", 1e-4)


def test_a_low_max_iter_uses_the_fast_scorer_and_is_logged(frame, caplog):
    selector = create_classification_selector(
        ["b", "a"], estimator=LogisticRegression(maxIter=10, tol=1e-3)
    )
    with caplog.at_level(logging.INFO, "sparkfs"):
        assert selector.fit(frame).engineUsed == "logistic"
    assert "The fit converges, and ignores maxIter=10 and tol=0.001" in caplog.text


@pytest.mark.parametrize(
    ("estimator_params", "message"),
    [
        ({"family": "gamma"}, "'count' holds 0, but the gamma family needs values above 0"),
        ({"family": "binomial"}, "binomial family needs values from 0 to 1"),
        ({"family": "poisson", "link": "logit"}, "no GLM with family='poisson' and link='logit'"),
    ],
)
def test_an_invalid_glm_is_rejected(frame, estimator_params, message):
    estimator = GeneralizedLinearRegression(labelCol="count", **estimator_params)
    with pytest.raises(ValueError, match=message):
        create_single_step_selector(estimator, RegressionEvaluator(labelCol="count")).fit(frame)


@pytest.mark.slow
def test_sparse_rows_are_scored_on_the_driver_though_dense_ones_would_not_fit(spark, monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.poisson(0.02, (600, 300)).astype(float)
    x[:, 7] = rng.poisson(1, 600)
    labels = (1.0 * (x[:, 7] + rng.normal(size=600) > 1)).tolist()
    vectors = (Vectors.sparse(300, np.flatnonzero(row), row[row != 0]) for row in x)
    sparse_frame = spark.createDataFrame(zip(vectors, labels, strict=True), ["features", "label"])
    selector = create_classification_selector(None, numFeatures=1)
    expected = selector.fit(sparse_frame).report()

    original_init, collection_types = TrainingData.__init__, []

    def record_collection_type(self, *args, **kwargs):
        original_init(self, *args, **kwargs)
        arguments = (*args, *kwargs.values())
        collection_types.extend(type(a) for a in arguments if isinstance(a, PartitionedCollection))

    monkeypatch.setattr(TrainingData, "__init__", record_collection_type)
    spark.conf.set("spark.sparkfs.maxDriverBytes", x.nbytes // 4)
    try:
        model = selector.fit(sparse_frame)
    finally:
        spark.conf.unset("spark.sparkfs.maxDriverBytes")
    assert (model.selectedFeatures, collection_types) == ([7], [DriverCollection])
    np.testing.assert_allclose(model.report().score, expected.score, atol=1e-4)


@pytest.mark.parametrize("estimator", [LinearRegression, DecisionTreeRegressor])
def test_every_engine_rejects_a_label_outside_the_domain_of_the_deviance(frame, estimator):
    evaluator = DevianceEvaluator(labelCol="count", family="gamma")
    with pytest.raises(ValueError, match="'count' holds 0, but the gamma family needs"):
        create_single_step_selector(estimator(labelCol="count"), evaluator).fit(frame)


def test_slots_of_a_vector_match_mllib(frame):
    selector = create_regression_selector(None, numFolds=2, numFeatures=1, handleInvalid="impute")
    bucketed = Bucketizer(splits=[-999, -20, 0, 50, 999], inputCol="a", outputCol="nominal")
    data = assemble_vector(bucketed.transform(frame), ["holed", "nominal"])
    assert_engines_agree(selector, data, "leastSquares", 3e-6)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    "create_selector", [create_regression_selector, create_classification_selector]
)
def test_constant_duplicate_and_separating_candidates(frame, create_selector, direction):
    columns = ["constant", "a", "twin", "leak", "kind"]
    size = 5 if direction == "forward" else 1
    history = create_selector(columns, numFeatures=size, direction=direction).fit(frame).history
    assert len(history) >= 4
    assert np.isfinite(history.foldScores.tolist()).all()


NON_DEFAULT_VALUES = {
    "loss": "huber",
    "solver": "l-bfgs",
    "thresholds": [0.2, 0.8],
    "lowerBoundsOnCoefficients": Matrices.dense(1, 1, [0.0]),
    "upperBoundsOnCoefficients": Matrices.dense(1, 1, [1.0]),
    "lowerBoundsOnIntercepts": Vectors.dense(0.0),
    "upperBoundsOnIntercepts": Vectors.dense(1.0),
    "epsilon": 2.0,
}
# Input columns, Spark's parallelism settings, and Params that the tests above cover.
NOT_IN_THE_OBJECTIVE = {
    "featuresCol",
    "labelCol",
    "weightCol",
    "aggregationDepth",
    "maxBlockSizeInMB",
    "maxIter",
    "tol",
    "family",
    "threshold",
}


@pytest.mark.parametrize(
    ("estimator", "evaluator"),
    [(LinearRegression, RegressionEvaluator), (LogisticRegression, BinaryClassificationEvaluator)],
)
@pytest.mark.usefixtures("spark")
def test_no_param_of_an_estimator_is_ignored(estimator, evaluator):
    def create_objective(stage):
        factory_class = FACTORY_BY_ENGINE[find_engine(EstimatorSpec(stage, default_evaluator))]
        return factory_class.create_objective(get_param_values(stage))

    stage, default_evaluator = estimator(regParam=0.1), evaluator()
    baseline = create_objective(stage)
    for param in stage.params:
        is_unread = param.name.endswith("Col") and not default_evaluator.hasParam(param.name)
        if param.name in NOT_IN_THE_OBJECTIVE or is_unread:
            continue
        value = NON_DEFAULT_VALUES.get(param.name)
        if value is None:
            current_value = stage.getOrDefault(param)
            value = {bool: not current_value, str: "other", float: 0.25}[type(current_value)]
        with suppress(UnsupportedEstimatorError):
            assert create_objective(stage.copy({param: value})) != baseline, param.name


def test_a_subclass_falls_back_to_mllib_and_the_cause_is_logged(frame, caplog):
    class CustomRegression(LinearRegression):
        pass

    selector = create_regression_selector(
        ["a", "b"], estimator=CustomRegression(labelCol="y"), numFeatures=1, numFolds=2
    )
    with caplog.at_level(logging.INFO, "sparkfs"):
        assert selector.fit(frame).engineUsed == "spark"
    assert "about 6 MLlib fits, because no fast scorer exists for CustomRegression" in caplog.text


@pytest.mark.slow
def test_a_pipeline_is_fitted_on_each_training_fold(frame):
    sizes = []

    class Scaler(StandardScaler):
        def _fit(self, dataset):
            sizes.append(dataset.count())
            return super()._fit(dataset)

    pipeline = Pipeline(
        stages=[
            Scaler(inputCol="features", outputCol="scaled"),
            StringIndexer(inputCol="answer", outputCol="target", stringOrderType="alphabetAsc"),
            LogisticRegression(featuresCol="scaled", labelCol="target", maxIter=3),
        ]
    )
    evaluator = BinaryClassificationEvaluator(labelCol="target")
    selector = create_classification_selector(
        ["noise1", "a"], estimator=pipeline, evaluator=evaluator
    )
    selector.setParams(numFeatures=1, numFolds=2, racing=False)
    assert selector.fit(frame).selectedCols == ["a"]
    assert sizes == [150] * 4


def test_a_tree_takes_indexed_levels(frame):
    selector = create_classification_selector(
        ["constant", "kind"], estimator=DecisionTreeClassifier(maxDepth=2)
    )
    assert selector.setParams(categoricalEncoding="index", numFolds=2).fit(frame).selectedCols == [
        "kind"
    ]


@pytest.mark.slow
@pytest.mark.parametrize("tuner", [CrossValidator, TrainValidationSplit])
def test_a_tuner_tunes_within_each_subset(frame, tuner):
    ridge, evaluator = LinearRegression(labelCol="y"), RegressionEvaluator(labelCol="y")
    grid = ParamGridBuilder().addGrid(ridge.regParam, [100.0, 0.0]).build()
    tuned = tuner(estimator=ridge, estimatorParamMaps=grid, evaluator=evaluator, seed=1)
    selector = create_regression_selector(["a"], numFolds=1, numFeatures=1)
    expected = selector.fit(frame).history.score[0]
    assert selector.setEstimator(tuned).fit(frame).history.score[0] == pytest.approx(expected)


def test_an_outer_grid_reaches_the_nested_estimator(frame):
    selector = create_regression_selector(["a", "b"], numFeatures=1)
    penalty = selector.getEstimator().regParam
    models = Pipeline(stages=[selector]).fit(frame, [{penalty: 0.0}, {penalty: 50.0}])
    baseline, regularized = (model.stages[0] for model in models)
    assert regularized.getEstimator().getRegParam() == 50
    assert regularized.history.score[0] > 1.2 * baseline.history.score[0]
    assert selector.getEstimator().getRegParam() == 0


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_failure_stops_the_remaining_fits(frame, failure):
    calls, thread_count = [], threading.active_count()

    class FailingRegressor(DecisionTreeRegressor):
        def _fit(self, dataset):
            calls.append(1)
            raise failure("injected failure")

    columns = ["a", "b", "copy", "noise1", "noise2"]
    selector = create_regression_selector(
        columns,
        estimator=FailingRegressor(labelCol="y"),
        keepCols=["a"],
        numFolds=40,
        parallelism=2,
    )
    with (
        pytest.warns(UserWarning, match="MLlib fits"),
        pytest.raises(failure, match="injected failure"),
    ):
        selector.fit(frame)
    assert len(calls) < 10
    assert threading.active_count() <= thread_count + 1
