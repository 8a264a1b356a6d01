"""The scorers for trees against real MLlib fits."""

import logging

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.classification import DecisionTreeClassifier, GBTClassifier, RandomForestClassifier
from pyspark.ml.evaluation import (
    BinaryClassificationEvaluator,
    MulticlassClassificationEvaluator,
    RegressionEvaluator,
)
from pyspark.ml.feature import OneHotEncoder, StringIndexer
from pyspark.ml.regression import DecisionTreeRegressor, GBTRegressor, RandomForestRegressor

from sparkfs import SequentialFeatureSelector
from sparkfs._estimators.param_support import UnsupportedEstimatorError
from sparkfs._estimators.spec import EstimatorSpec
from sparkfs._estimators.tree_learners import create_tree_learner
from sparkfs._models.tree.base import ColumnSpec
from sparkfs.sequential.scorers.factory import find_engine
from tests.models.tree.array_model import ArrayModel
from tests.tables import assemble_vector, count_jobs, get_slot_names, to_spark

slow = pytest.mark.slow
NUMBERS, MIXED = ["a", "b", "count"], ["a", "holed", "few", "many"]


def create_tree_table(row_count=2000):
    """``few`` has 3 levels and ``many`` 12. ``label`` has two classes, and ``grade`` four."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["a", "b", "noise"])
    few_codes, many_codes = rng.integers(3, size=row_count), rng.integers(12, size=row_count)
    table["count"] = rng.poisson(np.where(rng.random(row_count) < 0.6, 0, 40)).astype(float)
    signal = (
        table.a + np.sin(2 * table.b) + table["count"] / 40 + (few_codes == 1) + np.cos(many_codes)
    )
    noisy = signal + rng.logistic(size=row_count) / 2
    return table.assign(
        few=np.array(["x", "y", None])[few_codes],
        many=[f"level {level}" for level in many_codes],
        holed=table.b.where(rng.random(row_count) > 0.1),
        w=rng.uniform(0.2, 3, row_count),
        y=1000 + noisy,
        label=1.0 * (noisy > 1),
        grade=1.0 * np.digitize(noisy, [-0.5, 0.7, 2]),
        id=np.arange(row_count),
    )


@pytest.fixture(scope="module")
def frame(spark):
    return to_spark(spark, create_tree_table(), 2).localCheckpoint()


def create_evaluator(estimator, metric, **params):
    evaluator_class = MulticlassClassificationEvaluator
    if metric.startswith("area"):
        evaluator_class = BinaryClassificationEvaluator
    elif metric in ("rmse", "mae", "r2"):
        evaluator_class = RegressionEvaluator
    return evaluator_class(metricName=metric, labelCol=estimator.getLabelCol(), **params)


def create_single_step_selector(estimator, metric, columns, evaluator_params=None, **params):
    """Return a selector whose only step scores the subset of all ``columns``."""
    selector = SequentialFeatureSelector(
        estimator=estimator,
        evaluator=create_evaluator(estimator, metric, **evaluator_params or {}),
        keepCols=columns[1:],
        numFeatures=len(columns),
        numFolds=2,
        handleInvalid="impute",
    )
    return selector.setParams(**{"inputCols": columns} | params)


def compute_fold_scores(selector, frame, engine):
    model = selector.copy().setEngine("spark" if engine == "spark" else "auto").fit(frame)
    scores = np.array(model.history.foldScores.tolist())
    assert model.engineUsed == engine
    assert np.isfinite(scores).any()
    return scores


def assert_same_scores(selector, frame, engine, tolerance=1e-6):
    mllib_scores = compute_fold_scores(selector, frame, "spark")
    np.testing.assert_allclose(
        compute_fold_scores(selector, frame, engine), mllib_scores, atol=tolerance
    )


def create_case(estimator_class, estimator_params, metric, columns, marks=slow, **params):
    name = f"{estimator_class.__name__}-{'-'.join(estimator_params)}-{metric}-{'-'.join(params)}"
    return pytest.param(
        estimator_class, estimator_params, metric, columns, params, id=name, marks=marks
    )


ENGINES = {"Dec": "decisionTree", "Ran": "randomForest", "GBT": "gbt"}
GRADE, Y, INDEX = {"labelCol": "grade"}, {"labelCol": "y"}, {"categoricalEncoding": "index"}
# In a small node, two splits often partition the rows identically, and MLlib's rounding error
# breaks the tie.
SMALL_GBT = {"maxIter": 4, "maxDepth": 3, "minInstancesPerNode": 10}
DETERMINISTIC_FOREST = {"numTrees": 2, "bootstrap": False, "featureSubsetStrategy": "all"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator_class", "estimator_params", "metric", "columns", "params"),
    [
        create_case(DecisionTreeClassifier, {}, "areaUnderROC", MIXED, marks=()),
        create_case(DecisionTreeClassifier, GRADE, "logLoss", MIXED, marks=(), **INDEX),
        create_case(DecisionTreeClassifier, {"maxDepth": 8}, "areaUnderPR", MIXED, **INDEX),
        create_case(DecisionTreeClassifier, {"maxDepth": 0}, "logLoss", NUMBERS),
        create_case(DecisionTreeClassifier, {"maxBins": 300}, "f1", NUMBERS, timeCol="id"),
        create_case(DecisionTreeClassifier, {"thresholds": [0.8, 0.2]}, "accuracy", NUMBERS),
        create_case(
            DecisionTreeClassifier, GRADE | {"impurity": "entropy"}, "logLoss", MIXED, **INDEX
        ),
        create_case(DecisionTreeClassifier, {"minInfoGain": 0.02}, "logLoss", MIXED, weightCol="w"),
        create_case(
            DecisionTreeClassifier,
            {},
            "areaUnderROC",
            MIXED,
            evaluator_params={"rawPredictionCol": "probability"},
            categoricalEncoding="dummy",
        ),
        create_case(DecisionTreeRegressor, Y | {"minInstancesPerNode": 30}, "rmse", MIXED, **INDEX),
        create_case(
            DecisionTreeRegressor,
            Y | {"minWeightFractionPerNode": 0.04, "minInfoGain": 0.05},
            "mae",
            MIXED,
            weightCol="w",
        ),
        create_case(RandomForestClassifier, DETERMINISTIC_FOREST, "areaUnderROC", NUMBERS),
        create_case(
            RandomForestRegressor, DETERMINISTIC_FOREST | Y | {"maxDepth": 4}, "r2", NUMBERS
        ),
        create_case(GBTClassifier, SMALL_GBT, "areaUnderROC", MIXED, marks=(), weightCol="w"),
        create_case(GBTClassifier, SMALL_GBT | {"stepSize": 0.5}, "logLoss", MIXED, **INDEX),
        create_case(GBTClassifier, SMALL_GBT | {"thresholds": [0.3, 0.7]}, "f1", NUMBERS),
        create_case(GBTRegressor, SMALL_GBT | Y, "rmse", MIXED, **INDEX),
        create_case(
            GBTRegressor, SMALL_GBT | Y | {"lossType": "absolute"}, "mae", NUMBERS, weightCol="w"
        ),
    ],
)
def test_scores_match_mllib(frame, estimator_class, estimator_params, metric, columns, params):
    estimator = estimator_class()
    estimator = estimator.copy(
        {estimator.getParam(name): value for name, value in estimator_params.items()}
    )
    selector = create_single_step_selector(estimator, metric, columns, **params)
    assert_same_scores(selector, frame, get_engine_name(estimator))


@slow
def test_edges_come_from_all_rows_when_the_tables_sample_is_smaller(frame, monkeypatch):
    selector = create_single_step_selector(
        DecisionTreeClassifier(), "logLoss", NUMBERS, weightCol="w"
    )
    expected = compute_fold_scores(selector, frame, "decisionTree")
    monkeypatch.setattr("sparkfs._data.table._SAMPLE_SIZE_RANGE", (300, 300))
    np.testing.assert_array_equal(compute_fold_scores(selector, frame, "decisionTree"), expected)


@slow
def test_nominal_and_binary_slots_of_a_vector_match_mllib(frame):
    indexer = StringIndexer(inputCols=["few", "many"], outputCols=["i", "j"], handleInvalid="keep")
    indexed = indexer.fit(frame).transform(frame)
    encoded = OneHotEncoder(inputCol="i", outputCol="hot").fit(indexed).transform(indexed)
    data = assemble_vector(encoded, ["a", "j", "hot"])
    selector = create_single_step_selector(
        DecisionTreeClassifier(**GRADE), "logLoss", get_slot_names(data)
    )
    assert_same_scores(selector.setParams(inputCols=None), data, "decisionTree")


@slow
@pytest.mark.parametrize(
    ("estimator", "metric"),
    [
        (lambda: RandomForestClassifier(numTrees=8, maxDepth=3, **GRADE), "logLoss"),
        (lambda: RandomForestRegressor(numTrees=8, maxDepth=3, subsamplingRate=0.1, **Y), "rmse"),
        (lambda: GBTClassifier(maxIter=3, maxDepth=2, subsamplingRate=0.1), "logLoss"),
    ],
)
def test_random_models_score_as_mllibs_do_over_seeds(frame, estimator, metric):
    def score_seeds(engine, seeds):
        selectors = (
            create_single_step_selector(estimator().setSeed(seed), metric, MIXED) for seed in seeds
        )
        return np.array(
            [compute_fold_scores(selector, frame, engine).mean() for selector in selectors]
        )

    mllib_scores = score_seeds("spark", [0, 1])
    fast_scores = score_seeds(get_engine_name(estimator()), range(8))
    assert len(set(fast_scores)) == len(fast_scores)
    assert np.abs(mllib_scores - fast_scores.mean()).max() < 4 * fast_scores.std()


def get_engine_name(estimator):
    return ENGINES[type(estimator).__name__[:3]]


@slow
@pytest.mark.parametrize(
    "estimator",
    [
        lambda: DecisionTreeClassifier(),
        lambda: RandomForestClassifier(**DETERMINISTIC_FOREST, **GRADE),
        lambda: GBTRegressor(**SMALL_GBT, **Y, weightCol="w"),
    ],
)
def test_importances_match_mllib(frame, estimator):
    estimator, table = estimator(), create_tree_table()
    label = table[estimator.getLabelCol()].to_numpy()
    learner = create_tree_learner(
        estimator, 0 if estimator.getLabelCol() == "y" else int(label.max()) + 1
    )
    weights = table.w.to_numpy() if estimator.isSet("weightCol") else None
    model = ArrayModel.fit(learner, [ColumnSpec()] * 3, table[NUMBERS].to_numpy(), label, weights)
    expected = estimator.fit(assemble_vector(frame, NUMBERS)).featureImportances.toArray()
    np.testing.assert_allclose(model.compute_importances(), expected, atol=1e-6)


def create_gbt_selector(**params):
    estimator = GBTClassifier(maxIter=5, subsamplingRate=0.8, featureSubsetStrategy="sqrt")
    selector = create_single_step_selector(
        estimator, "areaUnderROC", ["noise", *MIXED], keepCols=[]
    )
    return selector.setParams(**{"numFeatures": 2} | params)


@pytest.mark.slow
@pytest.mark.parametrize("params", [{}, {"maxRowsPerFit": 600}])
def test_executors_give_the_drivers_scores_exactly(spark, frame, request, params):
    driver_scores = compute_fold_scores(create_gbt_selector(**params), frame, "gbt")
    request.getfixturevalue("on_executors")
    executor_scores = compute_fold_scores(
        create_gbt_selector(**params), frame.repartition(3), "gbt"
    )
    np.testing.assert_array_equal(executor_scores, driver_scores)


@slow
@pytest.mark.classic
def test_the_job_count_of_an_exact_step_ignores_the_fold_count(spark, frame, on_executors):
    def count_fit_jobs(fold_count):
        selector = create_gbt_selector(numFolds=fold_count, numFeatures=1, racing=False)
        return count_jobs(spark, lambda: selector.fit(frame))

    assert count_fit_jobs(6) == count_fit_jobs(2)


def test_max_rows_per_fit_is_logged_only_when_it_applies(frame, caplog):
    scores = {}
    for max_row_count in (300, 1100):
        caplog.clear()
        with caplog.at_level(logging.INFO, "sparkfs"):
            scores[max_row_count] = compute_fold_scores(
                create_gbt_selector(maxRowsPerFit=max_row_count), frame, "gbt"
            )
        assert caplog.text.count(f"a sample of at most {max_row_count:,} rows") == (
            max_row_count == 300
        )
    np.testing.assert_array_equal(
        scores[1100], compute_fold_scores(create_gbt_selector(), frame, "gbt")
    )
    assert 0 < np.abs(scores[300] - scores[1100])[-1].max() < 0.15


@pytest.mark.parametrize(
    ("params", "reason"),
    [
        ({"validationIndicatorCol": "held"}, "validationIndicatorCol=held"),
        ({"maxDepth": 31}, "maxDepth=31"),
        ({"featureSubsetStrategy": "1.5"}, "featureSubsetStrategy=1.5"),
        ({"lossType": "squared"}, "lossType=squared"),
    ],
)
def test_unsupported_params_have_no_fast_scorer(spark, params, reason):
    estimator = GBTClassifier().setParams(**params)
    with pytest.raises(UnsupportedEstimatorError, match=reason):
        find_engine(EstimatorSpec(estimator, BinaryClassificationEvaluator()))


@slow
@pytest.mark.parametrize(
    ("estimator_params", "params", "reason"),
    [
        ({"maxBins": 8}, INDEX, "'many' has 14 levels, more than maxBins=8"),
        ({}, {"handleInvalid": "keep"}, "passes NaN"),
        (GRADE, {}, "takes two classes"),
    ],
)
def test_data_that_mllib_rejects_falls_back_to_mllib(
    frame, caplog, estimator_params, params, reason
):
    selector = create_single_step_selector(
        GBTClassifier(**estimator_params), "accuracy", MIXED, **params
    )
    with (
        caplog.at_level(logging.INFO, "sparkfs"),
        pytest.raises(Exception, match="maxBins|NaN|[Ll]abel"),
    ):
        selector.fit(frame)
    assert reason in caplog.text
