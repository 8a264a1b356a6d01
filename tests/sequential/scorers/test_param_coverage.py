"""Fails when MLlib or xgboost adds an unclassified Param.

Decide whether the new Param refers to slots by index (`SLOT_PARAMS`, `UNSUPPORTED_PARAMS`), and
whether a fast scorer implements it (`ScorerFactory.param_validators`). If neither, list it here.
"""

import inspect

import pytest
from pyspark.ml import Estimator, classification, regression
from pyspark.ml.evaluation import BinaryClassificationEvaluator, RegressionEvaluator
from pyspark.ml.linalg import Matrices, Vectors

from sparkfs._estimators.param_support import UnsupportedEstimatorError
from sparkfs._estimators.slot_params import UNSUPPORTED_PARAMS
from sparkfs._estimators.spec import EstimatorSpec
from sparkfs._estimators.tree_learners import create_tree_learner
from sparkfs._models.slot_params import SLOT_PARAMS
from sparkfs.sequential.scorers.factory import FACTORY_BY_ENGINE, find_engine

xgboost_spark = pytest.importorskip("xgboost.spark")

XGBOOST_FALLBACKS = {
    "callbacks": [print],
    "device": "cuda",
    "early_stopping_rounds": 5,
    "feature_types": ["c"],
    "features_cols": ["a"],
    "iteration_range": (0, 2),
    "max_cat_threshold": 8,
    "max_cat_to_onehot": 8,
    "qid_col": "query",
    "validationIndicatorCol": "held",
    "xgb_model": "booster",
}
FALLBACK_VALUES = {
    "LinearRegression": {"loss": "huber", "epsilon": 2.0},
    "GeneralizedLinearRegression": {"solver": "other"},
    "LogisticRegression": {
        "thresholds": [0.2, 0.8],
        "lowerBoundsOnCoefficients": Matrices.dense(1, 1, [0.0]),
        "upperBoundsOnCoefficients": Matrices.dense(1, 1, [1.0]),
        "lowerBoundsOnIntercepts": Vectors.dense(0.0),
        "upperBoundsOnIntercepts": Vectors.dense(1.0),
    },
    "GBTClassifier": {"validationIndicatorCol": "held"},
    "GBTRegressor": {"validationIndicatorCol": "held"},
    "SparkXGBClassifier": XGBOOST_FALLBACKS,
    "SparkXGBRegressor": XGBOOST_FALLBACKS,
}
"""For each Param that a fast scorer does not implement, a value other than its default."""

SLOT_INDEPENDENT_PARAMS = {
    *("aggregationDepth", "blockSize", "censorCol", "classifier", "factorSize", "featuresCol"),
    *("fitIntercept", "fitLinear", "initStd", "isotonic", "labelCol", "maxBlockSizeInMB"),
    *("maxIter", "miniBatchFraction", "modelType", "parallelism", "predictionCol"),
    *("probabilityCol", "quantileProbabilities", "quantilesCol", "rawPredictionCol", "regParam"),
    *("seed", "smoothing", "solver", "standardization", "stepSize", "threshold", "thresholds"),
    *("tol", "weightCol"),
}
"""Of the estimators with no fast scorer. Their Spark fits get these Params unchanged."""

ESTIMATOR_CLASSES = [
    member
    for module in (classification, regression, xgboost_spark)
    for name in module.__all__
    if inspect.isclass(member := getattr(module, name))
    and issubclass(member, Estimator)
    and name != "SparkXGBRanker"  # It has the regressor's Params.
]


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
@pytest.mark.usefixtures("spark")
def test_every_param_is_classified(estimator_class):
    estimator = estimator_class()
    if estimator.hasParam("variancePower"):
        estimator.setFamily("poisson")
    is_classifier = estimator.hasParam("rawPredictionCol")
    evaluator = BinaryClassificationEvaluator() if is_classifier else RegressionEvaluator()
    names = {param.name for param in estimator.params}
    try:
        factory_class = FACTORY_BY_ENGINE[find_engine(EstimatorSpec(estimator, evaluator))]
    except UnsupportedEstimatorError:
        assert names - {*SLOT_INDEPENDENT_PARAMS, *SLOT_PARAMS, *UNSUPPORTED_PARAMS} == set()
        return

    fallbacks = FALLBACK_VALUES.get(estimator_class.__name__, {})
    assert names - factory_class.param_validators.keys() == set(fallbacks)
    for name, value in fallbacks.items():
        changed = estimator_class()
        changed.set(changed.getParam(name), value)
        with pytest.raises(UnsupportedEstimatorError, match=name):
            factory_class.check_support(EstimatorSpec(changed, evaluator))


@pytest.mark.usefixtures("spark")
def test_the_arguments_of_xgboost_train_are_classified():
    """xgboost.spark routes any keyword with one of these names to ``train``, not to the booster."""
    arguments = set(inspect.signature(pytest.importorskip("xgboost").train).parameters)
    params = {param.name for param in xgboost_spark.SparkXGBRegressor().params}
    extra = arguments - params - {"params", "dtrain", "evals", "evals_result"}
    estimator = xgboost_spark.SparkXGBRegressor(**dict.fromkeys(extra, print))
    trees = create_tree_learner(estimator, class_count=0)
    assert extra.isdisjoint(trees.params)
    assert trees.custom_objective is print
