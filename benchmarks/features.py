"""The selectors that the surface benchmark times, with default Params and with each option."""

from functools import partial

from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.regression import GBTRegressor, GeneralizedLinearRegression

from benchmarks import targets
from sparkfs import (
    BorutaSelector,
    CorrelationFilter,
    DevianceEvaluator,
    QualityFilter,
    StabilitySelector,
)

SUBSAMPLE_COUNT = 4
"""The default is 20. Each subsample costs the same, and the "stages" suite times all 20."""


def create_imputing_selector(learner, **params):
    return targets.create_forward_selector(learner, 5, handleInvalid="impute").setParams(**params)


def create_glm_selector(family, **params):
    common_params = {"labelCol": "amount", "family": family, **params}
    link = {"linkPower": 0.0} if family == "tweedie" else {"link": "log"}
    estimator = GeneralizedLinearRegression(**common_params, **link)
    return create_imputing_selector(
        "Poisson", estimator=estimator, evaluator=DevianceEvaluator(**common_params)
    )


def create_xgboost_selector():
    from xgboost.spark import SparkXGBClassifier

    return create_imputing_selector(
        "GBT", estimator=SparkXGBClassifier(n_estimators=5, max_depth=3)
    )


def create_regression_evaluator(metric, label="y"):
    return RegressionEvaluator(labelCol=label, metricName=metric)


MAIN_SELECTORS = {
    "Quality": QualityFilter,
    "Pearson": CorrelationFilter,
    "Spearman": partial(CorrelationFilter, method="spearman"),
    "linear": partial(create_imputing_selector, "linear"),
    "logistic": partial(create_imputing_selector, "logistic"),
    "GBT": partial(create_imputing_selector, "GBT"),
    "recursive": partial(create_imputing_selector, "GBT", direction="recursive"),
    "Boruta": BorutaSelector,
    "Stability": lambda: StabilitySelector(
        selector=create_imputing_selector("linear"), numSamples=SUBSAMPLE_COUNT
    ),
}

SCORER_SELECTORS = {
    name: partial(create_imputing_selector, name)
    for name in ("lasso", "elastic net", "multinomial", "Poisson", "tree", "forest")
}
SCORER_SELECTORS["XGBoost, 5 trees"] = create_xgboost_selector
DEFAULT_SELECTORS = MAIN_SELECTORS | SCORER_SELECTORS

ROLE_SQL = {
    "weight": "1 + twenty",
    "store": "pmod(xxhash64(y), 5000)",
    "day": "pmod(xxhash64(y), 730)",
    "fold": "int(pmod(xxhash64(y), 3))",
    "holdout": "pmod(xxhash64(y), 4) = 0",
    "amount": "exp(y / 6)",
}
"""The SQL of the columns that only options read."""

OPTIONS = {
    "Quality": {
        "maxDominant": {"maxDominant": 0.95, "maxMissing": 0.5},
        "drift": {"timeCol": "day"},
        "information value": {"labelCol": "label"},
    },
    "Pearson": {
        "keep=label": {"keep": "label"},
        "maxVif": {"maxVif": 5},
        "weightCol": {"weightCol": "weight"},
        "outputCol": {"outputCol": "features"},
    },
    "linear": {
        "backward": {"direction": "backward"},
        "recursive": {"direction": "recursive"},
        "floating": {"floating": True},
        "default stop": {"numFeatures": None},
        "mae": lambda: create_imputing_selector(
            "linear", evaluator=create_regression_evaluator("mae")
        ),
        "timeCol": {"timeCol": "day"},
        "groupCol": {"groupCol": "store"},
        "foldCol": {"foldCol": "fold"},
        "validationIndicatorCol": {"validationIndicatorCol": "holdout"},
    },
    "logistic": {
        "backward to 25": {"direction": "backward", "numFeatures": 25},
        "ranked": {"direction": "ranked"},
        "recursive": {"direction": "recursive"},
        "floating": {"floating": True},
        "default stop": {"numFeatures": None},
        "groupCol": {"groupCol": "store"},
        "weightCol": {"weightCol": "weight"},
    },
    "Poisson": {
        "rmse for DevianceEvaluator": lambda: create_imputing_selector(
            "Poisson", evaluator=create_regression_evaluator("rmse", "count")
        ),
        "gamma": partial(create_glm_selector, "gamma"),
        "Tweedie": partial(create_glm_selector, "tweedie", variancePower=1.5),
    },
    "GBT": {
        "GBTRegressor": lambda: create_imputing_selector(
            "GBT",
            estimator=GBTRegressor(labelCol="y"),
            evaluator=create_regression_evaluator("rmse"),
        ),
        "maxRowsPerFit=20,000": {"maxRowsPerFit": 20_000},
    },
    "Boruta": {
        "continuous label": {"labelCol": "y"},
        "20 classes": {"labelCol": "twenty", "labelType": "categorical"},
        "weightCol": {"weightCol": "weight"},
        "groupCol": {"groupCol": "store"},
        "permutation": {"importance": "permutation"},
    },
}
"""For each key of `DEFAULT_SELECTORS`, each option's Params or its selector factory."""


def create_option_selector(selector_name, option):
    return option() if callable(option) else DEFAULT_SELECTORS[selector_name]().setParams(**option)
