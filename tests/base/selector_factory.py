"""A quick configuration of every selector."""

from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.regression import LinearRegression

import sparkfs

SELECTOR_NAMES = [
    "QualityFilter",
    "CorrelationFilter",
    "BorutaSelector",
    "SequentialFeatureSelector",
    "StabilitySelector",
    "AutoSelector",
]


def create_selector(name, **params):
    """Create the selector ``name``, which reads the numeric column ``label``."""
    linear_params = {"estimator": LinearRegression(), "evaluator": RegressionEvaluator()}
    defaults = {
        "QualityFilter": {"labelCol": "label"},
        "CorrelationFilter": {"keep": "label"},
        "BorutaSelector": {"maxIter": 20, "numTrees": 16},
        "SequentialFeatureSelector": linear_params | {"minImprovement": 0.05},
        "StabilitySelector": {
            "selector": sparkfs.BorutaSelector(maxIter=20, numTrees=8),
            "numSamples": 2,
        },
        "AutoSelector": linear_params,
    }
    return getattr(sparkfs, name)(**defaults[name] | params)
