"""Checks that a fast scorer implements a stage's Params.

An unknown Param, such as one from a later Spark version, causes a fallback to MLlib unless it has
its default value.
"""

from collections.abc import Callable
from typing import Any

from pyspark.ml.param import Params

from sparkfs._spark.compat import get_default_values

SPARK_ENGINE = "spark"
"""The value of ``engine`` that forces real Spark fits."""

OUTPUT_PARAMS = ("predictionCol", "rawPredictionCol", "probabilityCol")
COLUMN_PARAMS = ("featuresCol", "labelCol", "weightCol", *OUTPUT_PARAMS)

type ParamValidators = dict[str, Callable[[Any, Any], bool]]
"""For each supported Param, a predicate of (value, stage) that accepts its supported values."""


class UnsupportedEstimatorError(Exception):
    """A fast scorer cannot reproduce MLlib's result. The message gives the reason."""


def get_param_values(stage: Params) -> dict[str, Any]:
    return {param.name: value for param, value in stage.extractParamMap().items()}


def allow_any_value(*names: str) -> ParamValidators:
    """Return validators for Params that are implemented in full, or that change no result."""
    return dict.fromkeys(names, lambda value, stage: True)


def check_params(stage: Params, validators: ParamValidators) -> None:
    defaults = get_default_values(stage)
    for name, value in sorted(get_param_values(stage).items()):
        if name in defaults and value == defaults[name]:
            continue
        if name not in validators or not validators[name](value, stage):
            raise UnsupportedEstimatorError(f"no fast scorer implements {name}={value}")
